"""A key sees all of a transform."""

import functools
import logging

import nibabel as nib
import numpy as np
import pytest
import torch
import torchio as tio
from caches import Scale, above, assert_follows_change, assert_same_off_cold_and_warm, entries, hits, tag
from helpers import (
    AFFINE,
    frozen,
    make_queue,
    python,
    stream,
)
from scripts import SCRIPTS, digests, from_script

from patchq import ArgumentError, cacheable

LEVEL = 5


def landmarks(top):
    return tio.HistogramStandardization({"image": np.linspace(0, top, 13)})


@pytest.mark.parametrize(
    "transforms",
    [
        (tio.Clamp(0, 500), tio.Clamp(0, 600)),
        (tio.Flip(0), tio.Flip(0, include=["image"])),
        (
            tio.Compose([tio.Flip(0), tio.Pad((1, 0, 0, 0, 0, 0))]),
            tio.Compose([tio.Pad((1, 0, 0, 0, 0, 0)), tio.Flip(0)]),
        ),
        (above(3), above(500)),
        (tio.ZNormalization(lambda x: x > 5), tio.ZNormalization(lambda x: x > x.mean())),
        (
            tio.ZNormalization(functools.partial(torch.gt, other=3)),
            tio.ZNormalization(functools.partial(torch.gt, other=99)),
        ),
        (landmarks(100), landmarks(50)),
        (cacheable(Scale(2), 1), cacheable(Scale(3), 1)),
    ],
    ids=["parameter", "include", "order", "captured value", "code", "partial", "array", "vouched parameter"],
)
def test_the_heads_parameters_are_in_the_key(subjects, folder, transforms):
    dataset = tio.SubjectsDataset(subjects, transforms[0])
    assert_follows_change(folder, functools.partial(make_queue, dataset), lambda: dataset.set_transform(transforms[1]))


def test_a_global_that_a_lambda_reads_is_in_the_key(subjects, folder, monkeypatch):
    make = functools.partial(make_queue, subjects, transform=tio.ZNormalization(lambda x: x > LEVEL))
    assert_follows_change(folder, make, lambda: monkeypatch.setitem(globals(), "LEVEL", 700))


@pytest.mark.parametrize("form", [str, lambda path: path, tio.ScalarImage], ids=["text", "path", "image"])
def test_a_resample_target_is_in_the_key(subjects, folder, tmp_path, form):
    def write(shape):
        nib.save(nib.Nifti1Image(np.zeros(shape, np.uint8), AFFINE), tmp_path / "target.nii")

    write((8, 8, 8))
    make = functools.partial(make_queue, subjects, transform=tio.Resample(form(tmp_path / "target.nii")))
    assert_follows_change(folder, make, lambda: write((5, 5, 5)))


def test_versions_are_in_the_key(subjects, folder, monkeypatch):
    for count, version in enumerate(["a", "b"], 1):
        list(make_queue(subjects, transform=cacheable(tag, version), cache_dir=folder))
        assert len(entries(folder)) == 3 * count
    monkeypatch.setattr(tio, "__version__", "99.0.0")
    list(make_queue(subjects, transform=cacheable(tag, "a"), cache_dir=folder))
    assert len(entries(folder)) == 9


def test_a_cacheable_transform_runs_once_though_it_counts_its_calls(subjects, folder):
    queue = make_queue(subjects, transform=cacheable(scale := Scale(2), 1), cache_dir=folder)
    stream(queue, 3)
    assert scale.calls == 3
    with pytest.raises(ArgumentError, match="random"):
        cacheable(tio.RandomFlip(), 1)


def test_a_transform_that_reaches_a_tangle_of_objects_is_still_cached(subjects, folder, workers):
    scale, tangle = Scale(2), [Scale(n) for n in range(30)]
    for other in (scale, *tangle):
        other.friends, other.logger = list(tangle), logging.getLogger("user")
    assert_same_off_cold_and_warm(subjects, folder, workers, transform=cacheable(scale, 1))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("source", SCRIPTS.values(), ids=SCRIPTS)
@pytest.mark.slow
def test_an_edited_script_misses_and_an_unchanged_one_hits(subjects, folder, tmp_path, source):
    numbers = [2]

    def make(**options):
        return make_queue(subjects, transform=from_script(source, numbers[-1], tmp_path), **options)

    assert_follows_change(folder, make, lambda: numbers.append(3))


@pytest.mark.slow
def test_a_key_is_the_same_in_another_process(tmp_path):
    script = "import sys; from scripts import digests; print(digests(sys.argv[1]))"
    assert python("-c", script, tmp_path).splitlines()[-1] == str(digests(tmp_path))


class Trainee(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def preprocess(self, subject):
        return Scale(2)(subject)


@pytest.mark.parametrize("every", ["epoch", "patch"])
def test_a_key_that_keeps_changing_is_noticed_and_does_not_fill_the_disk(subjects, folder, every):
    model, served = Trainee(), []
    transform = tio.Compose([tio.Flip(0), cacheable(model.preprocess, 1)])
    queue = make_queue(subjects, 1, transform=transform, cache_dir=folder)
    with pytest.warns(UserWarning, match="Trainee.preprocess is no longer cached") as caught:
        for _ in range(6):
            for patch in queue:
                served.append(frozen(patch))
                model.weight.data += every == "patch"
            model.weight.data += 1
    assert len(caught) == 1 and len(entries(folder)) <= 3 * 3 and hits(queue) == 3
    assert served == stream(make_queue(subjects, 1, transform=transform), 6)


@pytest.mark.filterwarnings("error")
def test_a_change_now_and_then_is_cached(subjects, folder):
    queue = make_queue(subjects, transform=cacheable(scale := Scale(1), 1), cache_dir=folder)
    for scale.factor in (2, 3, 4):
        stream(queue, 2)
        assert hits(queue) == 3

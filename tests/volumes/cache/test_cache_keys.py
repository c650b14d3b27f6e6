"""A key sees all of a transform."""

import functools
import logging
import re
import types
from pathlib import Path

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


def from_script(source, number, folder):
    """What a script makes, as it is with `number` for N. Its module `settings` has that number too."""
    np.save(folder / "factor.npy", number)
    (settings := types.ModuleType("settings")).FACTOR = number
    names = {"__name__": "script", "settings": settings, "FILE": folder / "factor.npy", "Scale": Scale}
    imports = "import collections, dataclasses, functools, re, torch, numpy as np, pandas as pd, SimpleITK as sitk"
    exec(
        "\n".join([imports, "def times(s, n): return Scale(float(n))(s)", re.sub(r"\bN\b", str(number), source)]),
        names,
    )
    return cacheable(names["step"], 1)


HOLDER = (
    "class Holder:\n def __init__(self, held): self.held = held\n def __call__(self, s): return times(s, self.held{})\n"
)
CALL = "\n def __call__(self, s): return times(s, self.n)\n"
SCRIPTS = {
    "slots": "@dataclasses.dataclass(slots=True)\nclass A:\n n: int" + CALL + "step = A(N)",
    "data frame": HOLDER.format(".x[0]") + "step = Holder(pd.DataFrame({'x': [N], 'name': ['a']}))",
    "wrapped C++": HOLDER.format(".GetOffset()[0]") + "step = Holder(sitk.TranslationTransform(3, (N, 0, 0)))",
    "array of objects": HOLDER.format("[0]") + "step = Holder(np.array([N, None]))",
    "deque": HOLDER.format("[0]") + "step = Holder(collections.deque([N]))",
    "pattern": HOLDER.format(".pattern") + "step = Holder(re.compile('N'))",
    "weights": HOLDER.format(".weight.detach()") + "step = Holder(torch.nn.PReLU(init=N))",
    "one of two seen before": HOLDER.format("[2].factor")
    + "a, b = Scale(2), Scale(3)\nstep = Holder([a, b, [a, b][N - 2]])",
    "forward": "class A(torch.nn.Module):\n def forward(self, s): return times(s, N)\nstep = A()",
    "a base's method": "class A:\n @property\n def n(self): return N\nclass B(A):" + CALL + "step = B()",
    "class attribute": "class A:\n n = N" + CALL + "step = A()",
    "named tuple": "class A(collections.namedtuple('A', 'x')):\n n = N" + CALL + "step = A(0)",
    "global": "mean = N\nstep = lambda s: times(s, mean)",
    "another class's value": "class Config:\n n = N\nstep = lambda s: times(s, Config.n)",
    "helper": "@functools.cache\ndef helper(): return N\nstep = torch.no_grad()(lambda s: times(s, helper()))",
    "library function": "f = [np.sin, np.cos][N - 2]\nstep = lambda s: times(s, f(1))",
    "module of settings": "step = lambda s: times(s, settings.FACTOR)",
    "module as a value": HOLDER.format(".FACTOR") + "step = Holder(settings)",
    "module by getattr": "name = 'FACTOR'\nstep = lambda s: times(s, getattr(settings, name))",
    "named file": "step = lambda s: times(s, np.load(FILE))",
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("source", SCRIPTS.values(), ids=SCRIPTS)
@pytest.mark.slow
def test_an_edited_script_misses_and_an_unchanged_one_hits(subjects, folder, tmp_path, source):
    numbers = [2]

    def make(**options):
        return make_queue(subjects, transform=from_script(source, numbers[-1], tmp_path), **options)

    assert_follows_change(folder, make, lambda: numbers.append(3))


def digests(folder):
    return [from_script(source, 2, Path(folder)).parameters().digest for source in SCRIPTS.values()]


@pytest.mark.slow
def test_a_key_is_the_same_in_another_process(tmp_path):
    script = "import sys; from test_cache_keys import digests; print(digests(sys.argv[1]))"
    assert python("-c", script, tmp_path, cwd=Path(__file__).parent).splitlines()[-1] == str(digests(tmp_path))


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

"""What a queue says of its steps: where each runs, what each took, and what is safe to do about it."""

import time
import warnings

import pytest
import torch
import torchio as tio
from augmentations import has_fast_forms
from helpers import make_queue, make_subjects
from torch.utils.data import ConcatDataset

from patchq import Queue, cacheable
from patchq.core.visit_log import VisitLog
from patchq.plan.visits import Visit
from patchq.serving.engine import engine_of
from patchq.transforms.kernels.deferred import Deferred
from patchq.transforms.placement import Where
from patchq.transforms.step_runner import StepRunner

FLIP, AFFINE, NOISE, GAMMA = tio.RandomFlip(), tio.RandomAffine(), tio.RandomNoise(), tio.RandomGamma()


def mine(subject):
    return subject


class OwnNoise(tio.RandomNoise):
    pass


class OwnDataset(tio.SubjectsDataset):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


@has_fast_forms
def test_explain_says_where_each_step_runs_and_why(tmp_path, capsys):
    either = tio.OneOf([tio.RandomAffine(image_interpolation="lanczos"), tio.RandomLabelsToImage()])
    steps = [tio.ToCanonical(), cacheable(mine, "1"), mine, tio.ZNormalization(), OwnNoise(), either, FLIP]
    on_patches = tio.Compose([FLIP, tio.OneOf([NOISE, AFFINE]), tio.RandomElasticDeformation()])
    rows = make_queue(transform=tio.Compose(steps), patch_transform=on_patches, cache_dir=tmp_path).explain()
    unknown, fused = "mine cannot be cached: it is not known to be deterministic", rows[8].reason
    assert rows == (
        ("ToCanonical", "cached", "it is deterministic"),
        ("mine", "cached", "it is marked cacheable()"),
        ("mine", "volume, in TorchIO", f"{unknown}; it has no fast form"),
        ("ZNormalization", "volume, fast", "it comes after mine"),
        ("OwnNoise", "volume, in TorchIO", "it is random; it is a subclass of RandomNoise"),
        ("RandomAffine", "volume, in TorchIO", "it is in a random OneOf; its interpolation is lanczos"),
        ("RandomLabelsToImage", "volume, in TorchIO", "it is in a random OneOf; it has no fast form"),
        ("RandomFlip", "volume, fast", "it is random"),
        ("RandomFlip", "fused", fused),
        ("RandomNoise", "bare patch", "only TorchIO's own flips, affine and elastic steps are fused"),
        ("RandomAffine", "fused", fused),
        ("RandomElasticDeformation", "bare patch", "it comes after RandomNoise"),
    )
    printed = capsys.readouterr().out.splitlines()
    assert [" ".join(line.split()) for line in printed[1:]] == [" ".join(row) for row in rows]
    assert not list(tmp_path.iterdir())


@has_fast_forms
def test_the_steps_that_explain_leaves_to_torchio_are_those_that_run_there(monkeypatch):
    steps = [tio.Clamp(0, 9), tio.Contour(), AFFINE, mine, OwnNoise(), tio.RandomBlur(keep={"image": "raw"})]
    queue, called, original = make_queue(1, transform=tio.Compose(steps)), [], StepRunner._call
    monkeypatch.setattr(StepRunner, "_call", lambda run, step: called.append(step) or original(run, step))
    queue[0]
    assert called == [step for step, row in zip(steps, queue.explain(), strict=True) if "TorchIO" in row.where]
    assert len(called) == 4 and queue.explain()[0].reason.startswith("cache_dir is not set")


@has_fast_forms
@pytest.mark.parametrize(
    ("options", "deferred"),
    [({}, ["RandomAffine", "RandomGamma"]), ({"patch_transform": FLIP}, []), ({"sampler": lambda one: [one]}, [])],
)
def test_the_steps_that_the_plan_defers_are_those_that_wait_for_the_patches(options, deferred):
    subjects = [tio.Subject(image=tio.ScalarImage(tensor=torch.rand(1, 48, 48, 48)))]
    queue = make_queue(subjects, transform=tio.Compose([NOISE, tio.ZNormalization(), AFFINE, GAMMA]), **options)
    maker, visit = engine_of(queue).setup().maker, Visit(0, [0], quota=1, seed=0, key=(0,))
    image = maker.source.load(visit, VisitLog(), demand=maker.demand(visit)).volume.voxels["image"]
    waiting = [one.step for one in (image.warp, *image.operations)] if isinstance(image, Deferred) else []
    planned = [one.name for one in maker.source.plans.of(visit).placements() if one.where is Where.DEFERRED]
    assert planned == waiting == deferred


def test_explain_names_each_kind_of_dataset_once():
    subjects, shared = make_subjects(2), tio.Compose([mine])
    datasets = [kind(subjects, shared) for kind in (tio.SubjectsDataset, OwnDataset) * 2]
    rows = Queue(ConcatDataset(datasets), 4, 2, tio.UniformSampler(4)).explain()
    assert [row.step for row in rows] == ["mine", "OwnDataset.__getitem__"]
    assert str(make_queue().explain()) == "There are no transforms."


@pytest.mark.parametrize(
    ("steps", "late"),
    [
        ([NOISE, FLIP, tio.OneOf([AFFINE, tio.RandomAffine(0.2)])], "RandomAffine comes after RandomNoise"),
        ([FLIP, tio.Compose([mine], p=0.5), tio.Affine(1, 5, 0)], "Affine comes after mine"),
        ([tio.OneOf([NOISE, AFFINE]), GAMMA], None),
        ([AFFINE, NOISE, FLIP], None),
    ],
)
def test_a_resampling_that_comes_late_gives_one_warning(steps, late):
    queue = make_queue(1, patch_transform=tio.Compose(steps))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert len([*queue, *queue]) == 2 * len(queue)
    said = [str(one.message).partition(" in patch_transform")[0] for one in caught if "pads" in str(one.message)]
    assert said == ([late] if late else [])


CACHE, MOVE, VOUCH = "Set cache_dir", "If each patch may have a draw of its own", "If it is deterministic"


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        (
            [tio.ZNormalization(), tio.RandomMotion(), AFFINE, NOISE],
            {},
            {"ZNormalization": CACHE, "RandomAffine": MOVE, "RandomNoise": MOVE},
        ),
        ([tio.ZNormalization(), mine, FLIP], {"cache_dir": "unused"}, {"mine": VOUCH, "RandomFlip": MOVE}),
        ([tio.RandomMotion(), AFFINE, tio.ZNormalization()], {}, {}),
        ([NOISE, AFFINE], {}, {"RandomAffine": MOVE}),
        ([FLIP, NOISE], {"patch_transform": AFFINE}, {}),
        ([NOISE, tio.RandomElasticDeformation(), NOISE], {}, {}),
        ([AFFINE], {"sampler": lambda subject: [subject]}, {}),
    ],
)
def test_a_remedy_is_offered_only_where_it_is_safe(steps, options, expected):
    queue = make_queue(transform=tio.Compose(steps), **options)
    remedies = engine_of(queue).setup().remedies
    assert {name: remedy.partition(",")[0] for name, remedy in remedies.items()} == expected


def test_stats_time_each_step_and_the_advice_names_the_slowest(workers):
    def pause(subject):
        time.sleep(0.1)
        return subject

    transform = tio.Compose([FLIP, tio.Lambda(lambda data: data), pause, GAMMA])
    queue = make_queue(3, transform=transform, patch_transform=NOISE, num_workers=workers)
    list(queue)
    steps, figures = queue.stats.steps, queue.stats.to_dict()
    assert set(steps["transform"]) == {"RandomFlip", "Lambda", pause.__qualname__, "RandomGamma"}
    assert (
        0.3 <= steps["transform"][pause.__qualname__] < sum(steps["transform"].values()) < figures["transform_seconds"]
    )
    assert 0 < steps["patch_transform"]["RandomNoise"] < figures["patch_transform_seconds"]
    assert f"\n  {pause.__qualname__} " in str(queue.stats)
    assert f"{pause.__qualname__}. Raise num_workers from {workers}" in queue.stats.advice


def test_the_advice_names_a_datasets_own_code():
    queue = Queue(OwnDataset(make_subjects(3)), 4, 1, tio.UniformSampler(4))
    list(queue)
    assert "is OwnDataset.__getitem__. Move its work into the transform" in queue.stats.advice

"""A step gives the same patches with any workers and any cache, whatever state it has or its user has given it."""

import contextlib
import types

import numpy as np
import pytest
import torch
import torchio as tio
from caches import assert_same_off_cold_and_warm, entries, hits
from helpers import frozen, make_queue, make_subjects, stream

from patchq import cacheable


class OwnResize(tio.Resize):
    pass


class OwnDataset(tio.SubjectsDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


def calling(step):
    return lambda subject: step(subject)


RESIZING = {
    "alone": lambda subjects, resize: tio.SubjectsDataset(subjects, resize),
    "nested": lambda subjects, resize: tio.SubjectsDataset(subjects, tio.OneOf([tio.Compose([resize])])),
    "in a function": lambda subjects, resize: tio.SubjectsDataset(subjects, calling(resize)),
    "cacheable": lambda subjects, resize: tio.SubjectsDataset(subjects, cacheable(resize, 1)),
    "in a dataset's own code": OwnDataset,
}


@pytest.mark.parametrize("kind", [tio.Resize, OwnResize])
@pytest.mark.parametrize("make_dataset", RESIZING.values(), ids=RESIZING)
def test_resize_keeps_each_subjects_own_size_where_it_is_told_to(make_dataset, kind, workers, folder):
    subjects = [make_subjects(1, shape=(12, 12, depth))[0] for depth in (6, 12, 9, 15)]
    dataset = make_dataset(subjects, resize := kind((6, 6, -1)))
    for cache_dir in (None, folder, folder):
        patches = list(make_queue(dataset, samples_per_volume=1, num_workers=workers, cache_dir=cache_dir))
        assert [patch.spacing for patch in patches] == [(4, 3, 3)] * 4
    assert resize.target_shape.tolist() == [6, 6, -1]


def test_a_step_on_patches_keeps_nothing_from_the_patch_before(workers):
    steps = tio.Compose([lambda patch: tio.Pad((0, 0, patch["index"]))(patch), tio.Resize((2, 2, -1))])
    for patch in make_queue(patch_transform=steps, num_workers=workers):
        assert patch.spatial_shape == (2, 2, 4 + 2 * patch["index"])


def test_a_users_own_transform_keeps_its_state():
    class Counter(tio.Transform):
        def apply_transform(self, subject):
            self.calls += 1
            return subject

    (counter := Counter()).calls = 0
    list(make_queue(transform=counter))
    assert counter.calls == 6


def apply_transform(self, subject):
    subject["image"].set_data(torch.full_like(subject["image"].data, 7))
    return subject


def replaced(step):
    step.apply_transform = types.MethodType(apply_transform, step)
    return step


STEPS = [tio.RandomAffine, tio.RandomFlip, tio.RandomNoise, lambda: tio.Flip(0), lambda: tio.Compose([tio.Flip(0)])]


@pytest.mark.parametrize("make", STEPS)
@pytest.mark.parametrize("place", ["transform", "patch_transform"])
@pytest.mark.parametrize("where", ["on the object", "on the class"])
def test_a_replaced_method_is_called(monkeypatch, folder, make, place, where, workers):
    step = replaced(make()) if where == "on the object" else make()
    if where == "on the class":
        monkeypatch.setattr(type(step), "apply_transform", apply_transform)
    queue = make_queue(2, num_workers=workers, cache_dir=folder, **{place: step})
    assert {float(value) for patch in queue for value in patch.image.data.unique()} == {7}
    assert {row.where for row in queue.explain()} <= {"volume, in TorchIO", "bare patch", "cached"}


@pytest.mark.slow
def test_a_replaced_method_reaches_workers_that_are_not_forked():
    options = {"transform": replaced(tio.RandomFlip()), "num_workers": 1, "multiprocessing_context": "forkserver"}
    assert {float(value) for patch in make_queue(2, **options) for value in patch.image.data.unique()} == {7}


def test_replaced_draws_are_used_in_the_fused_resampling():
    step = tio.RandomFlip(0, flip_probability=0)
    step.get_params = lambda probability: [True] * 3
    queue = make_queue(patch_transform=step)
    assert [frozen(patch.image.data) for patch in queue] == [frozen(patch.image.data.flip(1)) for patch in make_queue()]
    assert [row.where for row in queue.explain()] == ["fused"]


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_each_default_dtype_has_its_own_entries_and_reaches_running_workers(subjects, folder, workers):
    noise = tio.Noise(0, 1, seed=3)
    queue, plain = (
        make_queue(subjects, transform=noise, cache_dir=folder, num_workers=workers),
        make_queue(subjects, transform=noise),
    )
    for turn, dtype in enumerate([torch.float32, torch.float64] * 2):
        with default_dtype(dtype):
            patches = list(queue)
            assert stream(patches) == stream(plain) and patches[0].image.data.dtype == dtype
            # The first two turns may have a hit too, on an entry that a worker has built for the next epoch.
            assert len(entries(folder)) == (6 if turn else 3) and (turn < 2 or hits(queue) == 3)


def test_volumes_that_are_only_read_share_their_entries_under_any_default_dtype(subjects, folder):
    assert_same_off_cold_and_warm(subjects, folder)
    with default_dtype(torch.float64):
        assert_same_off_cold_and_warm(subjects, folder)
    assert len(entries(folder)) == 3


def on_the_image(step):
    def apply(subject):
        subject["image"].set_data(torch.as_tensor(step(subject["image"].data)).as_subclass(torch.Tensor))
        return subject

    return apply


def shifting(generator):
    return on_the_image(lambda data: data + generator.random())


def random_steps():
    from monai import transforms

    return {
        "adapter": lambda: tio.MonaiAdapter(transforms.RandShiftIntensityd("image", 500, prob=1)),
        "rarely, in a function": lambda: on_the_image(transforms.Compose([transforms.RandShiftIntensity(5, prob=0.3)])),
        "a generator of its own": lambda: shifting(np.random.default_rng(0)),
    }


@pytest.mark.parametrize("name", ["adapter", "rarely, in a function", "a generator of its own"])
def test_a_random_step_inside_cacheable_is_not_cached(subjects, folder, name, workers):
    def make(**options):
        steps = [tio.Flip(0), cacheable(random_steps()[name](), 1), random_steps()[name]()]
        return make_queue(subjects, transform=tio.Compose(steps), **options)

    with pytest.warns(UserWarning, match=r"is random.*out of cacheable\(\)"):
        served = stream(queue := make(cache_dir=folder, num_workers=workers), 3)
    assert served == stream(make(), 3) and len(entries(folder)) == 3
    assert workers or hits(queue) == 3  # A worker may first meet the draw in any epoch.


@pytest.mark.filterwarnings("error:.*is random")
def test_a_step_that_holds_random_parts_and_does_not_use_them_is_cached(subjects, folder):
    from monai import transforms

    class Module:
        def __init__(self):
            self.fixed = transforms.Compose([transforms.ShiftIntensity(5)])
            self.augment = transforms.RandShiftIntensity(5)

        def preprocess(self, subject):
            return on_the_image(self.fixed)(subject)

    assert_same_off_cold_and_warm(subjects, folder, transform=cacheable(Module().preprocess, 1))

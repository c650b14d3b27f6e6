"""MONAI's flips, turns, shifts and scales of a patch, which are done in its one copy."""

from collections import Counter

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import AFFINE, arrays, frozen, make_queue, make_subjects, stream
from hypothesis import given, settings
from hypothesis import strategies as st

from patchq import ForegroundSampler, SubjectsLoader
from patchq.core.records import Patch
from patchq.core.voxels import tensor_of
from patchq.data.subjects.convert import volume_of
from patchq.transforms.monai_views import viewed, viewing_steps

monai = pytest.importorskip("monai")
T = monai.transforms
BOTH = ["image", "label"]
STEPS = [
    *(lambda axes=axes: T.RandFlipd(BOTH, 0.5, axes) for axes in (0, 2, -2, (0, 1), None)),
    *(lambda axes=axes: T.RandRotate90d(BOTH, 0.7, 3, axes) for axes in ((0, 1), (2, 0), (1, -1))),
    lambda: T.RandFlipd("label", 0.5, 1),
    lambda: T.RandShiftIntensityd("image", (-3, 40), prob=0.7),
    lambda: T.RandScaleIntensityd("image", 0.3, prob=0.7),
]


class Given(np.random.RandomState):
    """Gives MONAI a step's two draws."""

    def __init__(self, chance, amount):
        self.rand = lambda: chance
        self.randint = lambda count: int(amount * count)
        self.uniform = lambda low, high: low + (high - low) * amount


@settings(max_examples=150)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5), st.sampled_from(["f4", "i2"]), st.integers(0, 10**6))
def test_the_voxels_and_affines_are_monais_for_the_same_draws(makers, dtype, seed):
    (image, label), steps = arrays(0), viewing_steps(T.Compose([make() for make in makers]))
    images = {"image": tio.ScalarImage(tensor=image.astype(dtype)[None], affine=AFFINE)}
    subject = tio.Subject(**images, label=tio.LabelMap(tensor=label[None], affine=AFFINE))
    draws = np.random.default_rng(seed).random((len(makers), 2))
    patch = viewed(Patch(0, *volume_of(subject)), steps, draws.ravel().tolist())
    theirs = {name: monai.data.MetaTensor(subject[name].data, torch.tensor(AFFINE)) for name in BOTH}
    theirs["image"] = theirs["image"].float()
    for step, own in zip(steps, draws.tolist(), strict=True):
        theirs = step.set_random_state(state=Given(*own))(theirs)
    for name in BOTH:
        assert frozen(tensor_of(patch.voxels[name])) == frozen(theirs[name].as_tensor().contiguous())
        assert torch.equal(tensor_of(patch.voxels[name], (1, 2, 3), (1, 4, 3, 2)), theirs[name][:, 1:5, 2:5, 3:5])
        assert np.allclose(patch.metadata.images[name].affine, theirs[name].affine)


def usual():
    return T.Compose(
        [T.RandFlipd(BOTH, 0.25, 0), T.RandRotate90d(BOTH, 0.6), T.RandShiftIntensityd("image", 0.4, prob=0.5)]
    )


def test_each_patch_lies_where_its_affine_says_and_the_odds_are_the_steps_own():
    volume, turns, shifts = arrays(0)[0], Counter(), []
    for batch in SubjectsLoader(make_queue(1, 50, 2000, patch_transform=usual()), 50):
        for data, affine in zip(batch["image"]["data"].numpy(), batch["image"]["affine"], strict=True):
            matrix = np.linalg.solve(AFFINE, affine).round().astype(int)
            difference = (
                data.ravel() - volume[tuple(matrix[:3, :3] @ np.indices((4, 4, 4)).reshape(3, -1) + matrix[:3, 3:])]
            )
            assert np.ptp(difference) < 1e-3
            turns[np.linalg.det(matrix) < 0, abs(matrix[0, 0]) == 0] += 1
            shifts.append(difference[0])
    odds = {(False, False): 0.45, (False, True): 0.3, (True, False): 0.15, (True, True): 0.1}
    assert {kind: count / 2000 for kind, count in turns.items()} == pytest.approx(odds, abs=0.03)
    assert np.quantile(shifts, [0, 0.125, 0.3, 0.7, 0.875, 1]) == pytest.approx([-0.4, -0.2, 0, 0, 0.2, 0.4], abs=0.05)


@pytest.mark.parametrize("size", [4, (14, 4, 4)])
def test_the_stream_depends_on_neither_the_cache_nor_the_workers(tmp_path, size):
    def served(**options):
        return stream(make_queue(subjects, sampler=ForegroundSampler(size), patch_transform=usual(), **options), 2)

    subjects = make_subjects(3, tmp_path)
    assert (
        served()
        == served(cache_dir=tmp_path / "a")
        == served(cache_dir=tmp_path / "b", cache_compression=True, num_workers=2)
    )


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [T.RandFlipd(name, 0.5).set_random_state(1) for name in BOTH],
        lambda: [T.RandFlipd(BOTH, 0.5, lazy=True)],
        lambda: [T.RandFlipd(BOTH, 0.5, 3)],
        lambda: [T.RandShiftIntensityd("image", 1, channel_wise=True)],
        lambda: [T.RandFlipd(BOTH, 0.5), T.RandGaussianNoised("image")],
        lambda: [T.OneOf([T.RandFlipd(BOTH, 0.5)])],
        lambda: [type("Own", (T.RandFlipd,), {})(BOTH, 0.5)],
    ],
)
def test_any_other_pipeline_is_left_to_monai(steps):
    assert viewing_steps(tio.Compose(steps())) == [] and len(viewing_steps(tio.Compose([usual()]))) == 3

"""Given the same seed, each fast form of a trainer's step gives batchgeneratorsv2's values."""

import copy
import importlib.metadata

import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from stock import case, nnUNetTrainer, pipeline_for, variant

from patchq.core.isolation.scope import isolated
from patchq.core.voxels import ORIGIN, Box
from patchq.nnunet.training import filters
from patchq.nnunet.training.forms import FORMS
from patchq.nnunet.training.pipeline import Pipeline
from patchq.nnunet.training.sample import BoxReader, Sample

SIZES = {"cube": (12, 12, 12), "odd": (11, 13, 13), "thick": (7, 24, 24), "2d": (20, 24)}
KINDS = {"default": nnUNetTrainer, "DA5": variant("DA5")}
ALL_STEPS = {
    "scales": [[1, 1, 1], [1, 0.5, 0.5], [0.5, 0.25, 0.3]],
    "use_mask_for_norm": [True, False],
    "is_cascaded": True,
    "foreground_labels": [1, 2, 3],
    "regions": [(1, 2), 2],
}
HAS_OTHER_RIM = importlib.metadata.version("batchgeneratorsv2") < "0.3.6"
"""Those releases choose the label at the rim of the crop by another rule."""


def leaves(step):
    """The steps inside containers."""
    inner = [step.transform] if hasattr(step, "transform") else getattr(step, "list_of_transforms", None)
    inner = getattr(step, "transforms", inner)
    return [step] if inner is None else [leaf for one in inner for leaf in leaves(one)]


def of_class(name, size=(12, 12, 12), kind=KINDS["DA5"]):
    return next(one for one in leaves(pipeline_for(size, kind)[0]) if type(one).__name__ == f"{name}Transform")


def composed(*steps):
    return type(pipeline_for((8, 8))[0])(list(steps))


def scan(seed, size):
    """A normalised scan of two channels. Its label is -1 where it is dark, and its previous stage has specks."""
    image, label, _ = case(seed, (1, *size)[-3:], channels=2)
    previous = np.where(np.random.default_rng(seed).random(label.shape) < 0.01, 3, np.roll(label, 1, axis=2))
    return (image - 200) / 60, np.stack([np.where(image[0] < 170, -1, label.astype(int)), previous]).astype(np.int16)


def both_ways(step, seed, image, labels, around=None, is_2d=False):
    """Return the data after a step's own code, and after patchq's. `around` may overhang the scan."""
    around = around or Box(ORIGIN, image.shape[1:])
    sample = Sample(image, [labels[:1], labels[1]], around, is_2d, BoxReader(), {})
    wide = Box(tuple(50 + first for first in around.start), around.size)
    padded = (np.pad(one, [(0, 0), *[(50, 50)] * 3], constant_values=fill) for one, fill in ((image, 0), (labels, -1)))
    crops = (torch.from_numpy(one[wide.slices][:, 0] if is_2d else one[wide.slices]).clone() for one in padded)
    return run(step, seed, dict(zip(("image", "segmentation"), crops, strict=True)), sample)


def run(step, seed, data, sample=None):
    if sample is None:
        sample = Sample(None, [], None, data["image"].ndim == 3, BoxReader(), {})
        sample._unread, sample.data = None, copy.deepcopy(data)
    with isolated(np.random.SeedSequence(seed)):
        Pipeline(step).run(sample)
    with isolated(np.random.SeedSequence(seed)):
        return copy.deepcopy(step)(**copy.deepcopy(data)), sample.data


def assert_same(expected, made, unlike=0.0):
    """`unlike` is the fraction of voxels that may lie at a tie."""
    for name in ("image", "segmentation"):
        assert type(made[name]) is type(expected[name])
        for one, other in zip(
            *(data[name] if isinstance(data[name], list) else [data[name]] for data in (expected, made)), strict=True
        ):
            assert (one.shape, one.dtype) == (other.shape, other.dtype)
            assert ((one.double() - other.double()).abs() > 5e-4).double().mean() <= unlike


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_step_after_the_warp_gives_its_own_values(kind, size):
    scales = [one[-len(size) :] for one in ALL_STEPS["scales"]]
    steps = leaves(pipeline_for(size, kind, **ALL_STEPS | {"scales": scales})[0])
    steps = [one for one in steps if not any(word in type(one).__name__ for word in ("Spatial", "DTo", "Noise"))]
    changing = set()
    for seed in range(8):
        data = both_ways(composed(), seed, *scan(seed, size), is_2d=len(size) == 2)[0]
        for step in steps:
            vars(step).update({"benchmark": False} if hasattr(step, "benchmark") else {})
            expected, made = run(step, seed, data)
            assert_same(expected, made)
            if any(isinstance(one, list) or not torch.equal(one, data[name]) for name, one in expected.items()):
                changing.add(type(step).__name__)
            data = expected
    assert changing >= {type(one).__name__ for one in steps} & FORMS.keys()
    assert not any("because" in name for name in Pipeline(composed(*steps)).as_they_are)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GaussianBlur", {"synchronize_channels": True, "p_per_channel": 1}),
        ("SimulateLowResolution", {"allowed_channels": [1], "synchronize_axes": False, "scale": (0.3, 1)}),
        ("Gamma", {"p_retain_stats": 0.5, "p_invert_image": 0.5, "p_per_channel": 0.5}),
        ("Sharpening", {"p_clamp_intensities": 1}),
        ("RemoveLabel", {"label_value": 3, "set_to": 7, "segmentation_channels": [1]}),
    ],
)
def test_other_settings_give_their_own_values_too(name, settings):
    vars(step := of_class(name)).update(settings)
    assert Pipeline(step).fast == [name]
    for seed in range(8):
        assert_same(*both_ways(step, seed, *scan(seed, (9, 10, 11))))


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mode_seg": "nearest", "mode_image": "nearest", "p_rot_per_axis": 1},
        {"border_mode_seg": "zeros"},
        {"random_crop": True, "rotation": lambda image, dim: float(image.mean()) + dim},
    ],
    ids=["usual", "nearest", "zeros", "random"],
)
def test_a_warp_gives_its_own_values_also_beyond_the_scan(size, settings):
    transform, initial = pipeline_for(size, KINDS["DA5"])
    initial = [n + (n - p) % 2 for n, p in zip(initial, size, strict=True)]  # Ties have a test of their own.
    head = composed(
        *(one for one in transform.transforms if any(word in type(one).__name__ for word in ("Spatial", "DTo")))
    )
    vars(next(one for one in head.transforms if hasattr(one, "rotation"))).update(
        p_rotation=0.7, p_scaling=0.5, **settings
    )
    assert (Pipeline(head).fast, Pipeline(head).as_they_are) == (["Spatial"], [])
    both = []
    for seed in range(12):
        start = (0 if len(size) == 2 else -(seed % 3), -5 * (seed % 2), 4 * (seed % 4))
        image, labels = scan(seed, initial)
        image[1] = 1
        both.append(both_ways(head, seed, image, labels, Box(start, (1, *initial)[-3:]), len(size) == 2))
    images, labels = ([torch.stack([pair[side][name] for pair in both]) for side in (0, 1)] for name in both[0][1])
    assert ((images[0] - images[1]).abs() > 1e-3).double().mean() <= 0.001 * ("mode_image" in settings)
    is_compared = (images[0][:, 1:] > 0.999) | (not HAS_OTHER_RIM)
    assert ((labels[0] != labels[1]) & is_compared).double().mean() <= (0.005 if HAS_OTHER_RIM else 0.001)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_where_every_voxel_lies_between_two_neither_side_is_favoured(mode):
    vars(step := of_class("Spatial", (6, 6, 6))).update(p_rotation=1, rotation=0, p_scaling=0, mode_seg=mode)
    places, offsets = np.indices((30, 9, 9))[:1].repeat(2, 0), []
    for first in range(20):
        made = both_ways(step, 0, places.astype("f"), places.astype("h"), Box((first, 0, 0), (9, 9, 9)))[1]
        offsets += (made["segmentation"] - made["image"]).round(decimals=2).unique().tolist()
    assert sorted(offsets) == [-0.5] * 10 + [0.5] * 10


def test_a_warp_may_follow_a_step_of_the_users():
    vars(warp := of_class("Spatial")).update(p_rotation=1, p_rot_per_axis=1)
    steps = composed(lambda image, segmentation: {"image": image.flip(1) + 1, "segmentation": segmentation}, warp)
    assert_same(*both_ways(steps, 0, *scan(0, (16, 17, 18))), unlike=0.02 if HAS_OTHER_RIM else 0.002)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Spatial", {"padding_mode_image": "border"}),
        ("Spatial", {"mode_image": "bicubic", "patch_size": (8, 8)}),
        ("Gamma", {"of_a_later_release": 1}),
        ("Mirror", {"allowed_axes": (1, 1)}),
    ],
)
def test_a_setting_that_a_form_does_not_know_leaves_the_step_as_it_is(name, settings):
    vars(step := of_class(name)).update(settings)
    assert Pipeline(step).as_they_are == [f"{name} (because of its {next(iter(settings))})"]


def test_a_subclass_and_unusual_data_run_as_they_are():
    own = of_class("Gamma")
    own.__class__ = type("Own", (type(own),), {"_apply_to_image": lambda _, image, **__: -image})
    image, labels = scan(0, (6, 7, 8))
    assert np.array_equal(both_ways(own, 0, image, labels)[1]["image"], -image)

    def with_target(image, segmentation):
        return {"image": image.double(), "segmentation": segmentation, "regression_target": image + 1}

    for seed in range(4):
        expected, made = both_ways(composed(with_target, of_class("Mirror"), of_class("Gamma")), seed, image, labels)
        assert all(torch.equal(expected[name], made[name]) for name in expected)


def test_an_elastic_warp_deforms_as_often_as_it_should():
    vars(step := of_class("Spatial", (6, 6, 6))).update(p_rotation=0, p_scaling=0, p_elastic_deform=0.3)
    step.elastic_deform_magnitude = (1, 2)
    image, labels = scan(0, (6, 6, 6))
    deformed = sum(not np.array_equal(both_ways(step, seed, image, labels)[1]["image"], image) for seed in range(100))
    assert 17 < deformed < 43


@pytest.mark.parametrize("is_shared", [True, False])
def test_the_noise_has_the_deviation_that_the_step_draws(is_shared):
    vars(step := of_class("GaussianNoise")).update(synchronize_channels=is_shared)
    expected, made = (one["image"] for one in both_ways(step, 1, np.zeros((2, 30, 30, 30), "f"), scan(0, (30,) * 3)[1]))
    assert all(
        stats.ks_2samp(one.ravel(), other.ravel()).pvalue > 0.001 for one, other in zip(expected, made, strict=True)
    )
    assert abs(np.corrcoef(made.flatten(1))[0, 1]) < 0.02


@pytest.mark.parametrize("size", [(1, 1, 1), (2, 2, 2), (1, 5, 5), (7, 7, 7)], ids=str)
def test_the_median_is_scipys_for_any_values(size):
    values = np.random.default_rng(0).choice(np.float32([-np.inf, -3e38, -1, -1e-40, 0, 1e-40, 2, 2.5]), (7, 20, 31))
    filters.median(made := values.copy(), size)
    assert np.array_equal(made, ndimage.median_filter(values, size))

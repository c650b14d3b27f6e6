"""Given the same draws, `Augment` gives batchgeneratorsv2's values, and its draws have that library's distribution."""

import functools
import math

import numpy as np
import plain
import pytest
import torch
from scipy import stats
from scipy.spatial.transform import Rotation
from stock import case, pipeline_for, run_with_draws

from patchq.core.voxels import ORIGIN, Box
from patchq.nnunet import draws
from patchq.nnunet.draws import ChannelDraw, Recipe
from patchq.nnunet.intensity import change_intensities
from patchq.nnunet.spatial import Cut

pytestmark = pytest.mark.usefixtures("one_thread")

SIZES = {"cube": (12, 16, 14), "odd": (11, 13, 9), "thick": (5, 18, 16), "2d": (20, 24), "long 2d": (12, 30)}


def in_3d(size):
    return (1, *size)[-3:]


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_augment_chooses_nnunets_rules_for_a_patch_size(size):
    steps = pipeline_for(size)[0].transforms
    spatial, own = next(one for one in steps if hasattr(one, "rotation")), Recipe.for_size(in_3d(size), ())
    assert (own.fixed_axis, own.rotation.chance) == (0 if len(spatial.patch_size) == 2 else None, spatial.p_rotation)
    assert own.rotation.range == pytest.approx(spatial.rotation)


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_the_same_draws_give_the_same_patch(size):
    transform, initial = pipeline_for(size)
    for step in transform.transforms:  # The noise has other random numbers, and a test of its own.
        if hasattr(step, "apply_probability"):
            step.apply_probability = 0.5 * ("Noise" not in type(step.transform).__name__)
        elif hasattr(step, "p_rotation"):
            step.p_rotation = step.p_scaling = 0.5
    np.random.seed(0)
    used = set()
    for seed in range(40):
        image, label, _ = case(seed, in_3d(initial), channels=2)
        image, label = (image - 200) / 60, np.random.randint(0, 4, label.shape) * (seed % 2) + label * (1 - seed % 2)
        label = label.astype(np.int16)
        expected, expected_label, drawn = run_with_draws(
            transform, image.reshape(2, *initial), label.reshape(1, *initial)
        )
        whole = Box(ORIGIN, label.shape)
        cut = Cut.of(drawn.matrix, drawn.flips, in_3d(size), whole, whole)
        cut.fill(made := np.empty((2, *cut.size), np.float32), lambda box, image=image: image[box.slices])
        cut.fill(voted := np.empty((1, *cut.size), np.int16), lambda box, label=label: label[None][box.slices], -1)
        for channel, own in zip(made, drawn.channels, strict=True):
            change_intensities(channel, own, drawn.flips)
            used |= {name for name, strength in own._asdict().items() if strength is not None}
        np.testing.assert_allclose(made.reshape(expected.shape), expected, atol=2e-3, rtol=0)
        assert np.abs(made.reshape(expected.shape) - expected).mean() < 1e-5
        theirs = expected_label.reshape(cut.size)
        differs = voted[0].clip(0) != theirs
        if differs.any():  # nnU-Net compares the shares in float16.
            shares = plain.warp_shares(label[cut.box.slices[1:]], cut.matrix, cut.size, -1)
            ties = np.minimum(plain.shortfall(theirs, *shares), plain.shortfall(theirs - (theirs == 0), *shares))
            assert ties[differs].max() < 1e-3
    assert used == set(ChannelDraw._fields) - {"noise"}


def test_the_noise_is_normal_with_nnunets_deviation():
    step = next(one.transform for one in pipeline_for((8, 8, 8))[0].transforms if hasattr(one, "transform"))
    drawn = step.get_parameters(image=(zeros := torch.zeros(1, 50, 50, 50)))
    change_intensities(own := np.zeros((50, 50, 50), np.float32), ChannelDraw(noise=(drawn["sigmas"], 3)), ())
    assert stats.ks_2samp(own.ravel(), step.apply({"image": zeros}, **drawn)["image"].ravel()).pvalue > 0.01
    assert abs(np.corrcoef(own.ravel()[1:], own.ravel()[:-1])[0, 1]) < 0.01


def numbers_in(drawn):
    """Every choice in a draw, by name. A step that is left out gives NaN."""
    matrix = np.eye(3) if drawn.matrix is None else drawn.matrix
    scales = np.linalg.norm(matrix, axis=0)
    angles = [0] * 3 if drawn.matrix is None else Rotation.from_matrix(matrix / scales).as_euler("xyz")
    found = {f"scale {axis}": math.nan if abs(n - 1) < 1e-9 else n for axis, n in enumerate(scales)}
    found |= {f"angle {axis}": math.nan if abs(n) < 1e-9 else n for axis, n in enumerate(angles)}
    found |= {f"flip {axis}": 1 if axis in drawn.flips else math.nan for axis in range(3)}
    for name, first, second in zip(ChannelDraw._fields, *drawn.channels, strict=True):
        one, other = (np.nan if n is None else n[0] if name == "noise" else n for n in (first, second))
        one, other = (n if hasattr(n, "__len__") else [n] * 3 for n in (one, other))
        found |= {name: one[2], f"{name} across channels": one[2] - other[2], f"{name} across axes": one[2] - one[1]}
    return found


@functools.cache
def stock_draws(size):
    transform, initial = pipeline_for(size)
    np.random.seed(0)
    torch.manual_seed(0)
    image, label = np.random.rand(2, *initial).astype(np.float32), np.zeros((1, *initial), np.int16)
    return [numbers_in(run_with_draws(transform, image, label)[2]) for _ in range(4000)]


def unlike_nnunets(size):
    """Return the choices whose frequency or values differ from nnU-Net's."""
    random, recipe = np.random.default_rng(0), Recipe.for_size(in_3d(size), (0, 1, 2)[-len(size) :])
    both = stock_draws(size), [numbers_in(draws.draw(random, recipe, 2)) for _ in range(4000)]
    unlike = []
    for name in both[0][0]:
        values = [np.float32([one[name] for one in rows if not math.isnan(one[name])]) for rows in both]
        chances = [stats.fisher_exact([[len(one), 4000 - len(one)] for one in values])[1]]
        chances += [stats.ks_2samp(*values, method="asymp").pvalue] if all(map(len, values)) else []
        unlike += [name] if min(chances) < 1e-4 else []
    return unlike


@pytest.mark.slow
@pytest.mark.parametrize("size", [(6, 6, 6), (4, 14, 14), (8, 14)], ids=str)
def test_the_draws_have_nnunets_distribution(size):
    assert unlike_nnunets(size) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change", "found"),
    [
        ("ROTATION_CHANCE", 0.26, "angle 0"),
        ("SCALING", {"chance": 0.26}, "scale 0"),
        ("NOISE", {"chance": 0.15}, "noise"),
        ("BLUR", {"each_channel": 0.75}, "blur"),
        ("BRIGHTNESS", {"chance": 0.1}, "brightness"),
        ("CONTRAST", {"range": (0.75, 1.5)}, "contrast"),
        ("LOW_RESOLUTION", {"chance": 0.35}, "low_resolution"),
        ("INVERTED_GAMMA", {"chance": 0.15}, "inverted_gamma"),
        ("GAMMA", {"chance": 0.24}, "gamma"),
    ],
)
def test_one_changed_probability_is_noticed(name, change, found, monkeypatch):
    monkeypatch.setattr(draws, name, getattr(draws, name)._replace(**change) if isinstance(change, dict) else change)
    assert found in unlike_nnunets((6, 6, 6))

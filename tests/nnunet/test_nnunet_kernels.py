"""The recipe's kernels equal their plain references."""

import numpy as np
import plain
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from patchq.core.voxels import ORIGIN, Box
from patchq.nnunet import kernels, resizing
from patchq.nnunet.spatial import Cut

shapes, seeds = st.tuples(*[st.integers(1, 19)] * 3), st.integers(0, 1 << 30)


def blobs(random, shape):
    """Four classes, in areas that are large enough to have an inside."""
    return np.stack([ndimage.gaussian_filter(random.random(shape), 2) for _ in range(4)]).argmax(0).astype(np.int16)


@given(shapes, shapes, seeds, st.sampled_from([None, 0, 1, 2]), st.sampled_from("CF"))
def test_a_warp_reads_all_that_it_needs_and_interpolates_and_votes(shape, size, seed, fixed_axis, order):
    random = np.random.default_rng(seed)
    image, label = np.asarray(random.random(shape, np.float32), order=order), blobs(random, shape)
    is_free = np.arange(3) != fixed_axis
    turn = Rotation.from_euler("xyz", random.uniform(-3, 3, 3) * (is_free.all() | ~is_free)).as_matrix()
    turn = turn.round(12) * np.where(is_free, random.uniform(0.7, 1.4), 1)
    start, flips = random.integers(-8, 12, 3), tuple(np.flatnonzero(random.random(3) < 0.5).tolist())
    cut = Cut.of(turn, flips, size, Box.between(start, start + size), Box(ORIGIN, shape))
    cut.fill(warped := np.full((1, *size), np.nan, np.float32), lambda box: image[None][box.slices])
    cut.fill(voted := np.full((1, *size), 99, np.int16), lambda box: label[None][box.slices], -1)
    middle = np.subtract(size, 1) / 2
    matrix = np.column_stack([turn, start + middle - turn @ middle])
    assert np.flip(warped[0], flips) == pytest.approx(plain.warp_image(image, matrix, size), abs=2e-5)
    assert plain.shortfall(np.flip(voted[0], flips), *plain.warp_shares(label, matrix, size, -1)).max() < 1e-4


@given(shapes, shapes, seeds)
def test_a_resize_is_scipys_zoom(shape, new_shape, seed):
    random = np.random.default_rng(seed)
    image, label = random.random(shape, np.float32), blobs(random, shape)
    zoomed = ndimage.zoom(image, np.divide(new_shape, shape), order=3, mode="nearest", grid_mode=True)
    expected = zoomed.clip(image.min(), image.max())
    assert resizing.resized_image(image.copy(), new_shape, None) == pytest.approx(expected, abs=1e-5)
    voted = resizing.resized_label(label, new_shape, None)
    assert plain.shortfall(voted, *plain.resize_shares(label, new_shape)).max() < 1e-4


@given(shapes, seeds)
def test_the_outside_is_what_filling_the_holes_leaves(shape, seed):
    mask = np.random.default_rng(seed).random(shape) < 0.1 + seed % 10 / 10
    assert np.array_equal(resizing.outside_of(mask), ~ndimage.binary_fill_holes(mask))


@given(shapes, seeds)
def test_a_filter_runs_along_each_axis(shape, seed):
    random = np.random.default_rng(seed)
    image = random.random(shape, np.float32)
    indices = tuple(random.integers(0, n, (n, random.integers(1, 8)), np.uint32) for n in shape)
    weights = tuple(random.random(one.shape, np.float32) for one in indices)
    kernels.filter_axes(image, indices, weights, out := np.empty_like(image))
    assert out == pytest.approx(plain.filter_axes(image, indices, weights), rel=1e-5)


@pytest.mark.parametrize("count", [1, 1023, 3_000_001])
@pytest.mark.parametrize("mean", [0, 1e6])
def test_moments_keep_their_precision(count, mean):
    values = np.random.default_rng(0).normal(mean, 3, count).astype(np.float32)
    assert kernels.moments(values) == pytest.approx(plain.moments(values), rel=1e-5, abs=1e-6)


@given(shapes, seeds, st.tuples(*[st.booleans()] * 3), st.sampled_from("CF"))
def test_a_crop_is_mirrored_and_padded(shape, seed, flips, order):
    random = np.random.default_rng(seed)
    source, start = np.asarray(random.random(shape, np.float32), order=order), tuple(random.integers(0, 3, 3).tolist())
    kernels.place(source, start, flips, -1, out := np.empty(np.add(shape, 2), np.float32))
    assert np.array_equal(out, plain.place(source, start, flips, -1, out.shape))


def test_scaled_values_are_raised_in_place():
    values = np.linspace(3, 7, 2500, dtype=np.float32)
    expected = plain.raise_scaled(values, 7, -0.25, 0.8)
    kernels.raise_scaled(values, *np.float32([7, -0.25, 0.8]))
    assert values == pytest.approx(expected, abs=1e-6)

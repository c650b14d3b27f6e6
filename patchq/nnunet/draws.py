"""The odds and ranges of nnU-Net's default augmentation, and one patch's random choices."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from patchq.core.voxels import Array, Triple


class Odds(NamedTuple):
    """How often a step happens, the range of its strength, and how often it then applies to each channel."""

    chance: float
    range: tuple[float, float]
    each_channel: float = 1


SCALING = Odds(0.2, (0.7, 1.4))
NOISE = Odds(0.1, (0, 0.1))
BLUR = Odds(0.2, (0.5, 1), 0.5)
BRIGHTNESS = Odds(0.15, (0.75, 1.25))
CONTRAST = Odds(0.15, (0.75, 1.25))
LOW_RESOLUTION = Odds(0.25, (0.5, 1), 0.5)
INVERTED_GAMMA = Odds(0.1, (0.7, 1.5))
GAMMA = Odds(0.3, (0.7, 1.5))
ROTATION_CHANCE = 0.2

THICK = 3
"""How many times as coarse or as short as the others an axis must be, for nnU-Net to treat it apart."""


class Recipe(NamedTuple):
    """The parts of the augmentation that depend on the patch, or that a user may choose."""

    rotation: Odds
    """The range is in radians."""
    fixed_axis: int | None
    """The axis of a thick or 2D patch. It is not turned, scaled or lowered in resolution."""
    mirror: tuple[int, ...]

    @classmethod
    def for_size(cls, size: Triple, mirror: tuple[int, ...]) -> Recipe:
        fixed: int | None = None
        if 1 in size:
            plane = np.delete(size, fixed := size.index(1))
            degrees = 15 if plane.max() / plane.min() > 1.5 else 180
        elif max(size) / min(size) > THICK:
            fixed, degrees = 0 if max(size) / size[0] > THICK else size.index(min(size)), 180
        else:
            degrees = 30
        return cls(Odds(ROTATION_CHANCE, (-math.radians(degrees), math.radians(degrees))), fixed, mirror)


class ChannelDraw(NamedTuple):
    """The strength of each intensity step for one channel, in the steps' order. None leaves a step out."""

    noise: tuple[float, int] | None = None
    """The standard deviation, and the seed."""
    blur: tuple[float, ...] | None = None
    brightness: float | None = None
    contrast: float | None = None
    low_resolution: tuple[float, ...] | None = None
    inverted_gamma: float | None = None
    gamma: float | None = None


class Draw(NamedTuple):
    """All the random choices for one patch."""

    matrix: Array | None
    """The 3×3 matrix from a voxel's offset from the patch's centre to its offset in the source. None is a crop."""
    flips: tuple[int, ...]
    channels: list[ChannelDraw]


def draw(random: np.random.Generator, recipe: Recipe, channels: int) -> Draw:
    def happens(odds: Odds) -> list[bool]:
        return ((random.random() < odds.chance) & (random.random(channels) < odds.each_channel)).tolist()  # type: ignore[no-any-return]

    def around_one(odds: Odds) -> list[float | None]:
        """Draw a factor for each channel. It is below 1 half of the time."""
        halves = [(odds.range[0], 1), (1, odds.range[1])]
        return [random.uniform(*halves[random.integers(2)]) if does else None for does in happens(odds)]

    def in_plane(scale: float) -> tuple[float, ...]:
        return tuple(1.0 if axis == recipe.fixed_axis else scale for axis in range(3))

    matrix = None
    if random.random() < recipe.rotation.chance:
        angles = [random.uniform(*recipe.rotation.range) * (recipe.fixed_axis in (None, axis)) for axis in range(3)]
        matrix = Rotation.from_euler("xyz", angles).as_matrix().round(12)  # A fixed axis then has exactly 1.
    if random.random() < SCALING.chance:
        matrix = (np.eye(3) if matrix is None else matrix) * in_plane(random.uniform(*SCALING.range))
    deviation = random.uniform(*NOISE.range)  # nnU-Net calls it the variance. All channels share it.
    steps = zip(
        [(deviation, int(random.integers(1 << 32))) if does else None for does in happens(NOISE)],
        [tuple(random.uniform(*BLUR.range, 3).tolist()) if does else None for does in happens(BLUR)],
        around_one(BRIGHTNESS),
        around_one(CONTRAST),
        [in_plane(random.uniform(*LOW_RESOLUTION.range)) if does else None for does in happens(LOW_RESOLUTION)],
        around_one(INVERTED_GAMMA),
        around_one(GAMMA),
        strict=True,
    )
    flips = tuple(axis for axis in recipe.mirror if random.random() < 0.5)
    return Draw(matrix, flips, [ChannelDraw(*own) for own in steps])

"""The compiled loops of noise and gamma, in float32. They agree with torch's to a few units in the last place.

The logarithm, the exponential and the sine are series written out here, because a loop that calls the C library's
takes one voxel at a time.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from patchq.core.voxels import Array
from patchq.transforms.kernels.compiling import compiled, helper

f32, i32, u32 = np.float32, np.int32, np.uint32

_ROOT_HALF = f32(math.sqrt(0.5)).view(i32)
_LOG_TWO = math.log(2)
_ATANH = tuple(f32(2 / n) for n in (1, 3, 5, 7, 9))
_EXP = tuple(f32(_LOG_TWO**n / math.factorial(n)) for n in range(8))
_SINE = tuple(f32((-1) ** (n // 2) * math.tau**n / math.factorial(n)) for n in range(1, 13, 2))

_WORDS, _SHIFT = 624, 397  # The constants of the Mersenne Twister.
GROUP = 16
"""The number of uniform values that torch turns into normal values at a time."""


@helper
def _series(coefficients: Any, x: Any) -> Any:
    total = coefficients[-1]
    for n in range(len(coefficients) - 2, -1, -1):
        total = total * x + coefficients[n]
    return total


@helper
def _log2(x: Any) -> Any:
    """Return the base-2 logarithm of a number that is above 0 and not subnormal."""
    bits = i32(f32(x).view(i32) - _ROOT_HALF)
    near_one = i32((bits & 0x7FFFFF) + _ROOT_HALF).view(f32)
    ratio = (near_one - f32(1)) / (near_one + f32(1))
    return f32(i32(bits >> 23)) + ratio * _series(_ATANH, ratio * ratio) * f32(1 / _LOG_TWO)


@helper
def _exp2(x: Any) -> Any:
    x = min(max(x, f32(-160)), f32(160))
    whole = np.rint(x)
    half = i32(i32(whole) >> 1)  # In two factors, the result overflows and underflows as it should.
    first, second = i32((half + 127) << 23), i32((i32(whole) - half + 127) << 23)
    return _series(_EXP, x - whole) * first.view(f32) * second.view(f32)


@helper
def _sine(turns: Any) -> Any:
    """Return the sine of an angle in turns, from -1/4 to 1/4."""
    return turns * _series(_SINE, turns * turns)


@compiled
def raise_to(values: Array, exponent: Any, out: Array) -> None:
    """Raise each value's magnitude to a power above 0, and keep its sign."""
    for v in range(len(values)):
        value = values[v]
        size = abs(value)
        is_tiny = size < f32(2.0**-100)
        log = _log2(size * f32(2.0**64) if is_tiny else size) - (f32(64) if is_tiny else f32(0))
        power = math.copysign(_exp2(exponent * log), value)
        out[v] = power if (size > f32(0)) & (size < f32(np.inf)) else value


def fill_normal(seed: int, mean: Any, std: Any, out: Array) -> None:
    """Fill `out` as `normal_` does with a generator of this seed. `out` must have at least `GROUP` values.

    torch draws one uniform number for each value. In each group, the first half gives the Box-Muller radii and the
    second half gives the angles. If values are left over, torch draws one more group for the last `GROUP` values.
    """
    # In a kernel, each kind of `np.empty` would be compiled too.
    state, uniform, pairs = np.empty(_WORDS + 1, u32), np.empty(2 * _WORDS, f32), np.empty((2, _WORDS // 2), f32)
    _fill_normal(seed, mean, std, state, uniform, pairs, out)


@compiled
def _fill_normal(seed: int, mean: Any, std: Any, state: Array, uniform: Array, pairs: Array, out: Array) -> None:
    state[0] = seed
    for n in range(1, _WORDS):
        state[n] = u32(1812433253) * (state[n - 1] ^ (state[n - 1] >> u32(30))) + u32(n)
    whole = len(out) - len(out) % GROUP
    for start in range(0, len(out), _WORDS):
        _draw(state, uniform[:_WORDS])
        _to_normal(uniform, mean, std, pairs, out[start : min(start + _WORDS, whole)])
    if whole < len(out):
        _draw(state, uniform[_WORDS:])
        _to_normal(uniform[len(out) % _WORDS :], mean, std, pairs, out[len(out) - GROUP :])


@helper
def _draw(state: Array, out: Array) -> None:
    """Fill `out` with the Mersenne Twister's next `_WORDS` numbers, as fractions of 24 bits, as torch does."""
    turn = _WORDS - _SHIFT
    for n in range(turn):
        state[n] = _twisted(state[n], state[n + 1], state[n + _SHIFT])
    state[_WORDS] = state[0]
    for n in range(_SHIFT):
        state[n + turn] = _twisted(state[n + turn], state[n + turn + 1], state[n])
    for n in range(_WORDS):
        word = u32(state[n] ^ (state[n] >> u32(11)))
        word = u32(word ^ ((word << u32(7)) & u32(0x9D2C5680)))
        word = u32(word ^ ((word << u32(15)) & u32(0xEFC60000)))
        out[n] = f32(i32((word ^ (word >> u32(18))) & u32(0xFFFFFF))) * f32(2.0**-24)


@helper
def _twisted(word: Any, following: Any, far: Any) -> Any:
    joined = u32((word & u32(0x80000000)) | (following & u32(0x7FFFFFFF)))
    return u32(far ^ (joined >> u32(1)) ^ (u32(0x9908B0DF) if joined & u32(1) else u32(0)))


@helper
def _to_normal(uniform: Array, mean: Any, std: Any, pairs: Array, out: Array) -> None:
    half, first, second = GROUP // 2, pairs[0], pairs[1]
    for group in range(len(out) // GROUP):
        for n in range(half):
            at, source = np.uint64(group * half + n), np.uint64(group * GROUP + n)
            first[at], second[at] = uniform[source], uniform[source + np.uint64(half)]
    for n in range(len(out) // 2):
        radius = std * np.sqrt(f32(-2 * _LOG_TWO) * _log2(f32(1) - first[n]))
        turns = f32(0.5) - second[n]  # Its sine is the angle's, and its cosine the negative of the angle's.
        sine = _sine(math.copysign(min(abs(turns), f32(0.5) - abs(turns)), turns))
        first[n], second[n] = radius * _sine(abs(turns) - f32(0.25)) + mean, radius * sine + mean
    for group in range(len(out) // GROUP):
        for n in range(half):
            at, target = np.uint64(group * half + n), np.uint64(group * GROUP + n)
            out[target], out[target + np.uint64(half)] = first[at], second[at]

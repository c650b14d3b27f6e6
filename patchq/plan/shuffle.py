"""Shuffles that depend only on a key.

A saved state is a position in these orders, so they are part of the state format. They use a hash of our own, because
NumPy and torch may change their random streams in any release.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_SORTED_UP_TO = 4096  # A Feistel network mixes a few bits poorly, and sorting this many costs nothing.
_ROUNDS = 8
_BLOCK = 4096


def key_of(*parts: int | str) -> int:
    """Hash `parts` to 64 bits."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def permuted(positions: Ints, size: int, key: int) -> Ints:
    """Return the values at `positions` in a permutation of `range(size)`. The cost grows only with `positions`."""
    if size <= _SORTED_UP_TO:
        return np.argsort(hashed(np.arange(size, dtype=np.uint64), key), kind="stable")[positions]
    bits = (size - 1).bit_length()
    keys = [key_of(key, turn) for turn in range(_ROUNDS)]
    values = _feistel(positions.astype(np.uint64), bits, keys)
    # The network permutes the next power of two. Following its cycles back into range keeps it a bijection.
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = _feistel(values[outside], bits, keys)
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def permutation(size: int, key: int) -> Ints:
    """Return the whole permutation that `permuted` takes its values from."""
    return permuted(np.arange(size), size, key)


def mixed_after(size: int, capacity: int, key: int, delivered: int = 0) -> tuple[list[int], Iterator[int]]:
    """Pass `range(size)` through a buffer that gives out a random item and refills at once.

    Return the items that are in the buffer after `delivered` items have left, and the order in which the rest leave.
    """
    capacity = min(size, capacity)
    refills = min(delivered, size - capacity)
    # A place in the buffer holds the latest item that arrived there, so only the last turns matter.
    latest, step = np.arange(capacity, dtype=np.int64), max(_BLOCK, capacity)
    for end in range(refills, 0, -step):
        turns = np.arange(max(0, end - step), end, dtype=np.int64)
        places = hashed(turns.astype(np.uint64), key) % np.uint64(capacity)
        np.maximum.at(latest, places.astype(np.int64), capacity + turns)
        if latest.min() >= capacity:
            break
    departures = _departures(held := latest.tolist(), refills, size, key)
    for _ in itertools.islice(departures, delivered - refills):
        pass
    return held.copy(), departures


def _departures(held: list[int], turn: int, size: int, key: int) -> Iterator[int]:
    """Take items out of the buffer from this turn on, and keep `held` up to date."""
    arrivals = iter(range(turn + len(held), size))
    for first in range(turn, size, _BLOCK):
        for draw in hashed(np.arange(first, min(first + _BLOCK, size), dtype=np.uint64), key).tolist():
            leaving = held[place := draw % len(held)]
            if (arrival := next(arrivals, None)) is None:
                held[place] = held[-1]
                held.pop()
            else:
                held[place] = arrival
            yield leaving


def hashed(values: NDArray[np.uint64], key: int) -> NDArray[np.uint64]:
    """Hash each value with SplitMix64."""
    bits = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return np.asarray(bits ^ (bits >> np.uint64(31)))


def _feistel(values: NDArray[np.uint64], bits: int, keys: list[int]) -> NDArray[np.uint64]:
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << bits - bits // 2) - 1)
    high, low = values >> low_bits, values & low_mask
    for high_key, low_key in zip(keys[::2], keys[1::2], strict=True):
        high ^= hashed(low, high_key) & high_mask
        low ^= hashed(high, low_key) & low_mask
    return np.asarray(high << low_bits | low)

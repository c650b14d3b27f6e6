"""Work out `subject_weights`: how many patches each subject gives in an epoch, and where its visits lie.

Rounding each epoch's shares to patches would open a volume for only a patch or two. Rounding them to visits at random
would leave some subjects out by chance. So a *block* of epochs is shared out once, and is then halved until one epoch
is left. Each halving gives each subject half of its patches, rounded to whole visits.
"""

from __future__ import annotations

import bisect

import numpy as np
from numpy.typing import NDArray

from patchq.plan.patch_sequence import PatchSequence, Section
from patchq.plan.shuffle import Ints, hashed, key_of

Weights = NDArray[np.float64]

_CYCLES = 16  # A block is as long as this many cycles of the dataset, since it cuts one visit of each subject short.
_MOST_HALVINGS = 20  # A block's length must be exact in a float.
_SECTION = 1 << 16  # Visits that are put in order at a time, at the least.


def weighted(counts: Ints, weights: Weights, length: int, epoch: int, key: int, *, shuffle: bool) -> PatchSequence:
    """Return one epoch's sequence of `length` patches. A whole visit to a subject gives that subject's count."""
    subjects = np.flatnonzero((weights > 0) & (counts > 0))
    sizes = np.minimum(counts[subjects], length)
    halvings = min(_MOST_HALVINGS, (_CYCLES * int(sizes.sum()) // length).bit_length())
    patches = _shared_out(length << halvings, weights[subjects], key_of(key, "block", epoch >> halvings))
    for level in reversed(range(halvings)):
        subjects, sizes, patches = (values[patches > 0] for values in (subjects, sizes, patches))
        first = _first_half(patches, sizes, key_of(key, level, epoch >> level + 1))
        patches = patches - first if epoch >> level & 1 else first
    key_or_none = key_of(key, "spread", epoch) if shuffle else None
    return _Spread(counts, subjects[patches > 0], patches[patches > 0], sizes[patches > 0], key_or_none)


def _shared_out(total: int, weights: Weights, key: int) -> Ints:
    """Divide `total` by the weights. The shares are rounded without bias, and add up to `total`."""
    ends = np.cumsum(weights / weights.max())
    rounded = np.minimum(ends / ends[-1] * total + _fractions(np.zeros(1, np.int64), key), total).astype(np.int64)
    return np.asarray(np.diff(rounded, prepend=0))


def _first_half(patches: Ints, sizes: Ints, key: int) -> Ints:
    """Return each subject's patches in the first half. The total is exactly half, and each is half within one visit."""
    pairs, rest = np.divmod(patches, 2 * sizes)
    in_both = np.maximum(0, rest - sizes)
    # What is left of each subject goes to one half or the other: lay it all end to end, and cut in the middle.
    order = np.argsort(hashed(np.arange(len(patches), dtype=np.uint64), key))
    ends = np.cumsum((rest - 2 * in_both)[order])
    first = pairs * sizes + in_both
    first[order] += np.diff(np.minimum(ends, ends[-1] // 2), prepend=0)
    return first


class _Spread(PatchSequence):
    """A sequence that spreads each subject's visits evenly through the epoch.

    Each visit gets a time from 0 to 1, so that a subject with n visits has one in each nth of the epoch. The visits are
    sorted by their times, and the sections are equal spans of time.
    """

    def __init__(self, counts: Ints, subjects: Ints, patches: Ints, sizes: Ints, key: int | None) -> None:
        super().__init__(counts, subjects.tobytes(), patches.tobytes(), key)
        self._subjects, self._patches, self._sizes, self._key = subjects, patches, sizes, key
        self._visits = -(-patches // sizes)
        self._visits_before = np.cumsum(self._visits) - self._visits
        self._section_count = 1 + int(self._visits.sum()) // max(_SECTION, 8 * len(subjects))

    def _section_at(self, place: int) -> Section:
        number = bisect.bisect_right(range(self._section_count), place, key=self._first_place) - 1
        before = self._turns_before(number)
        inside = self._turns_before(number + 1) - before
        owners = np.repeat(np.arange(len(inside)), inside)
        turns = np.arange(len(owners)) + (before + inside - np.cumsum(inside))[owners]
        lengths = np.minimum(self._sizes[owners], self._patches[owners] - turns * self._sizes[owners])
        order = np.argsort(self._times(owners, turns), kind="stable")
        return Section.of(self._subjects[owners[order]], lengths[order], self._first_place(number), int(before.sum()))

    def _first_place(self, section: int) -> int:
        return int(np.minimum(self._turns_before(section) * self._sizes, self._patches).sum())

    def _turns_before(self, section: int) -> Ints:
        """Return how many of each subject's visits come before a section."""
        if section in (0, self._section_count):
            return self._visits * bool(section)
        time, owners = section / self._section_count, np.arange(len(self._visits))
        sure = np.maximum(0, (time * self._visits).astype(np.int64) - 1)  # Only the next three visits are in doubt.
        early = [(sure + n < self._visits) & (self._times(owners, sure + n) < time) for n in range(3)]
        return np.asarray(sure + np.sum(early, axis=0))

    def _times(self, owners: Ints, turns: Ints) -> NDArray[np.float64]:
        within = 0.5 if self._key is None else _fractions(self._visits_before[owners] + turns, self._key)
        return np.asarray((turns + within) / self._visits[owners])


def _fractions(numbers: Ints, key: int) -> NDArray[np.float64]:
    return (hashed(numbers.astype(np.uint64), key) >> np.uint64(11)) * 2.0**-53

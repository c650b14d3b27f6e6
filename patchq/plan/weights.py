"""`subject_weights`: how many patches each subject gives in an epoch, and where its visits lie.

Rounding each epoch's shares to patches would open a volume for a patch or two, and rounding them to visits at
random would starve some subjects by chance. So a *block* of epochs is shared out once, and halved until one epoch is
left. Each halving gives each subject half of its patches, rounded to whole visits.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from patchq.plan.line import Line, end_to_end
from patchq.plan.shuffle import Ints, hashed, key_of

Weights = NDArray[np.float64]

_CYCLES = 16  # A block is as long as this many cycles of the dataset, since it cuts one visit of each subject short.
_MOST_HALVINGS = 20  # A block's length must be exact in a float.


def weighted(counts: Ints, weights: Weights, length: int, epoch: int, key: int, *, shuffle: bool) -> Line:
    """One epoch's line of `length` patches. A whole visit to a subject has its count of them."""
    subjects = np.flatnonzero((weights > 0) & (counts > 0))
    sizes = np.minimum(counts[subjects], length)
    halvings = min(_MOST_HALVINGS, (_CYCLES * int(sizes.sum()) // length).bit_length())
    patches = _shared_out(length << halvings, weights[subjects], key_of(key, "block", epoch >> halvings))
    for level in reversed(range(halvings)):
        subjects, sizes, patches = (values[patches > 0] for values in (subjects, sizes, patches))
        first = _first_half(patches, sizes, key_of(key, level, epoch >> level + 1))
        patches = patches - first if epoch >> level & 1 else first
    owners, lengths = _spread(patches, sizes, key_of(key, "spread", epoch) if shuffle else None)
    return end_to_end(subjects[owners], lengths)


def _shared_out(total: int, weights: Weights, key: int) -> Ints:
    """Each one's share of `total`, rounded up or down without bias, so that they add up to it."""
    ends = np.cumsum(weights / weights.max())
    rounded = np.minimum(ends / ends[-1] * total + _fractions(1, key), total).astype(np.int64)
    return np.asarray(np.diff(rounded, prepend=0))


def _first_half(patches: Ints, sizes: Ints, key: int) -> Ints:
    """Exactly half of all `patches`, and to within one visit half of each subject's."""
    pairs, rest = np.divmod(patches, 2 * sizes)
    in_both = np.maximum(0, rest - sizes)
    # What is left of each subject goes to one half or the other: lay it all end to end, and cut in the middle.
    order = np.argsort(hashed(np.arange(len(patches), dtype=np.uint64), key))
    ends = np.cumsum((rest - 2 * in_both)[order])
    first = pairs * sizes + in_both
    first[order] += np.diff(np.minimum(ends, ends[-1] // 2), prepend=0)
    return first


def _spread(patches: Ints, sizes: Ints, key: int | None) -> tuple[Ints, Ints]:
    """Each visit's owner and length, in order. A subject with n visits has one in each nth of the epoch."""
    visits = -(-patches // sizes)
    owners = np.repeat(np.arange(len(patches)), visits)
    turns = np.arange(len(owners)) - (np.cumsum(visits) - visits)[owners]
    lengths = np.minimum(sizes[owners], patches[owners] - turns * sizes[owners])
    times = (turns + (0.5 if key is None else _fractions(len(owners), key))) / visits[owners]
    order = np.argsort(times, kind="stable")
    return owners[order], lengths[order]


def _fractions(count: int, key: int) -> NDArray[np.float64]:
    return (hashed(np.arange(count, dtype=np.uint64), key) >> np.uint64(11)) * 2.0**-53

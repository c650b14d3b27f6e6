"""Split items among ranks. The cost grows only with one rank's share."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Literal, TypeVar

import numpy as np
from torch.utils.data import DistributedSampler

from patchq.core.errors import one_of, whole_number
from patchq.plan.shuffle import Ints, key_of, permuted
from patchq.plan.world import World

T = TypeVar("T")

_BLOCK = 16384


def even_part(size: int, world: World) -> range:
    """Return this rank's contiguous part of `range(size)`. The first ranks get the longer parts."""
    length, longer = divmod(size, world.size)
    start = world.rank * length + min(world.rank, longer)
    return range(start, start + length + (1 if world.rank < longer else 0))


def take_shard(iterable: Iterable[T], rank: int, world_size: int) -> list[T]:
    """Return every `world_size`-th item from item `rank` on, padded to the same length on all ranks.

    It reads the items once and keeps only this rank's share. A rank that is one item short repeats its last item,
    and a rank with no items gets the last item of all.

    Args:
        iterable: The same items on every rank. It needs no length.
        rank: This rank.
        world_size: The number of ranks.

    Raises:
        ArgumentError: If `rank` is not from 0 to `world_size - 1`.

    Example:
        >>> take_shard(iter(range(1, 11)), rank=1, world_size=3)
        [2, 5, 8, 8]
    """
    world = World(rank, world_size)
    share: list[T] = []
    seen = 0
    for item in iterable:
        if seen % world.size == world.rank:
            share.append(item)
        seen += 1
    if len(share) * world.size < seen:
        share.append(share[-1] if share else item)
    return share


class ShardSampler(DistributedSampler[int]):
    """A `DistributedSampler` that computes only its own rank's indices.

    Args:
        dataset: Anything with a length.
        num_replicas: The number of ranks. By default the job's size, which is looked up when needed.
        rank: This rank. By default this process's rank in the job.
        shuffle: Whether each epoch has its own order.
        seed: The order's seed, the same on every rank.
        drop_last: Cut the longer ranks by one item, instead of padding the shorter ones.
        layout: `"strided"` deals items out in turn, and `"contiguous"` gives each rank one contiguous part.
        pad: Whether a short rank repeats its last item. `False` serves each item exactly once.
        static: Keep each rank's items for all epochs, and shuffle within them.

    Raises:
        ArgumentError: If `rank`, `num_replicas` or `layout` is out of range.

    Example:
        >>> list(ShardSampler(range(10), 3, 1, shuffle=False, layout="contiguous"))
        [4, 5, 6, 6]
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        layout: Literal["strided", "contiguous"] = "strided",
        pad: bool = True,
        static: bool = False,
    ) -> None:
        # The parent's constructor wants a process group now. Frameworks only need the class.
        one_of("layout", layout, "strided", "contiguous")
        self.dataset = dataset  # type: ignore[assignment]
        self._size = None if num_replicas is None else whole_number("num_replicas", num_replicas, 1, sys.maxsize)
        self._rank = None if rank is None else whole_number("rank", rank)
        if self._rank is not None and self._size is not None:
            World(self._rank, self._size)
        self.shuffle, self.seed, self.drop_last = shuffle, seed, drop_last
        self.layout, self.pad, self.static = layout, pad, static
        self.epoch = 0

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return World.detect().size if self._size is None else self._size

    @property
    def rank(self) -> int:  # type: ignore[override]
        return World.detect().rank if self._rank is None else self._rank

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return self._length(World(self.rank, self.num_replicas))

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return sum(self._length(World(rank, self.num_replicas)) for rank in range(self.num_replicas))

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        world, epoch = World(self.rank, self.num_replicas), self.epoch
        length = self._length(world)
        blocks = (np.arange(first, min(first + _BLOCK, length)) for first in range(0, length, _BLOCK))
        return (index for turns in blocks for index in self._items(turns, world, epoch).tolist())

    @property
    def _count(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def _length(self, world: World) -> int:
        if self.drop_last:
            return self._count // world.size
        return -(-self._count // world.size) if self.pad else len(self._places(world))

    def _places(self, world: World) -> range:
        """Return the positions that belong to a rank, in the order of all items."""
        if self.layout == "strided":
            return range(world.rank, self._count, world.size)
        return even_part(self._count, world)

    def _items(self, turns: Ints, world: World, epoch: int) -> Ints:
        own = self._places(world) or range(self._count - 1, self._count)
        turns = np.minimum(turns, len(own) - 1)
        if self.shuffle and self.static:
            turns = permuted(turns, len(own), key_of("within", self.seed, epoch, world.rank))
        places = own.start + own.step * turns
        if not self.shuffle:
            return places
        return permuted(places, self._count, key_of("shard", self.seed, 0 if self.static else epoch))


def share_of(sampler: ShardSampler, rank: int, epoch: int) -> Ints:
    """Return the indices that `sampler` gives on `rank` in `epoch`."""
    world = World(rank, sampler.num_replicas)
    return sampler._items(np.arange(sampler._length(world)), world, epoch)


def owned_by(sampler: ShardSampler, rank: int) -> Ints:
    """Return every item that a static `sampler` may give on `rank`."""
    world = World(rank, sampler.num_replicas)
    return sampler._items(np.arange(max(1, len(sampler._places(world)))), world, 0)

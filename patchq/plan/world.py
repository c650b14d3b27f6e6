"""This process's rank, and the number of ranks in the job."""

from __future__ import annotations

import contextlib
from contextvars import ContextVar
from dataclasses import dataclass

from patchq.core.context import holding
from patchq.core.errors import ArgumentError, whole_number
from patchq.core.launchers import rank_and_size


@dataclass(frozen=True)
class World:
    """One rank among `size` ranks. Pass it as a queue's `shard` to get that rank's share.

    Args:
        rank: The rank, from 0 to `size - 1`.
        size: The number of ranks.

    Raises:
        ArgumentError: If either is out of range, or is not an integer.

    Example:
        >>> World(rank=1, size=4)
        World(rank=1, size=4)
    """

    rank: int
    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", whole_number("The world size", self.size, 1))
        object.__setattr__(self, "rank", whole_number("The rank", self.rank))
        if self.rank >= self.size:
            raise ArgumentError(f"The rank must be below the world size, {self.size}, not {self.rank}.")

    @classmethod
    def detect(cls) -> World:
        """Return this process's world, from the process group or else the variables of torchrun, `mpirun` or `srun`."""
        return _assumed.get() or cls(*rank_and_size())


_assumed: ContextVar[World | None] = ContextVar("assumed_world", default=None)


def assume(world: World) -> contextlib.AbstractContextManager[None]:
    """Let `World.detect` find `world` in a block, to plan for a job that is not running."""
    return holding(_assumed, world)

"""What a queue asks of the training framework that has taken its loader."""

from __future__ import annotations

from typing import Protocol

from patchq.plan.world import World
from patchq.serving.batches.chain import Batching


class Stream(Protocol):
    """The part of a queue's engine that a framework may use."""

    def batches_left(self, batching: Batching) -> int | None: ...

    def skip_batches(self, count: int, batching: Batching) -> None: ...


class Framework:
    """A framework that would give TorchIO's queue a `DistributedSampler` for the ranks of `world`."""

    splits_evaluation = False
    """Whether its loops can handle the unequal steps of a sharded evaluation."""

    def __init__(self, world: World | None) -> None:
        self.world = world if world is not None and world.size > 1 else None

    @property
    def is_running(self) -> bool:
        return True

    def before_pass(self, stream: Stream, batching: Batching) -> None:
        """Prepare for a pass that is about to begin."""

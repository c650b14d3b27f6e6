"""What a queue asks of the training framework that has taken its loader."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Protocol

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

    def before_set_epoch(self) -> bool:
        """Tell whether the framework itself is starting an epoch. That is never a request for the same patches."""
        return False

    def after_set_epoch(self, stream: Stream) -> None:
        """Act on an epoch that the framework itself has started."""

    def tracked(self, batches: Iterator[Any], is_last: Callable[[int], bool], *, was_split: bool) -> Iterator[Any]:
        """Return a loader's batches as the framework needs them. The queue `was_split` if the user has split it."""
        return batches


def running(framework: Framework | None) -> Framework | None:
    return framework if framework is not None and framework.is_running else None


class SplitOnly(Framework):
    """A framework as the sources of a mix see it. It splits them, and knows nothing of their own epochs."""

    def __init__(self, whole: Framework) -> None:
        super().__init__(whole.world)
        self._whole, self.splits_evaluation = whole, whole.splits_evaluation

    @property
    def is_running(self) -> bool:
        return self._whole.is_running

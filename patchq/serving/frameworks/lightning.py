"""Lightning's `Trainer`. It splits a loader over the ranks, sets its epoch, saves its state and counts its batches."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from patchq.core.errors import StateError
from patchq.core.pickles import held_in_pickles
from patchq.plan.world import World
from patchq.serving.batches.chain import Batching
from patchq.serving.frameworks.base import Framework, Stream
from patchq.serving.frameworks.callers import caller


@held_in_pickles
class EpochSampler:
    """The `sampler` of a loader over a queue. Frameworks call its `set_epoch`, which passes the epoch on."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)

    def set_epoch(self, epoch: int) -> None:
        self._queue.set_epoch(epoch)


class Lightning(Framework):
    """A trainer that has taken a loader over a queue, for training or for one of its other loops."""

    splits_evaluation = True

    def __init__(self, trainer: Any, loader: Any, queue: Any) -> None:
        connector = trainer._accelerator_connector
        ranks = connector.use_distributed_sampler and connector.is_distributed and trainer.distributed_sampler_kwargs
        super().__init__(World(ranks["rank"], ranks["num_replicas"]) if ranks else None)
        self._trainer, self._loader = weakref.ref(trainer), weakref.ref(loader)
        self._is_epoch_new = False
        self.is_for_training = caller("loops.fit_loop", "setup_data", depth=15) is not None
        if self.is_for_training and loader is not queue:
            _equip(loader, queue, trainer.fit_loop)

    @property
    def is_running(self) -> bool:
        return (trainer := self._trainer()) is not None and trainer.state.status == "running"

    def before_set_epoch(self) -> bool:
        if is_own := self.is_for_training and caller("loops.fit_loop", "on_advance_start", depth=10) is not None:
            self._load_skipped_states()
        return is_own

    def _load_skipped_states(self) -> None:
        """Load the loaders' states from a checkpoint at an epoch's end. Lightning saves them there, and skips them."""
        loop = self._fit_loop
        states, loop._combined_loader_states_to_load = _states_to_load(loop), []
        for loader, state in zip(_stateful(loop), states, strict=False):
            if state.keys() & {"settings", "sources"} and isinstance(getattr(loader, "sampler", None), EpochSampler):
                with contextlib.suppress(StateError):  # A new epoch is right with other settings too.
                    loader.load_state_dict(state)

    def after_set_epoch(self, stream: Stream) -> None:
        loop, self._is_epoch_new = self._fit_loop, True
        progress, loader = loop.epoch_loop.batch_progress, self._loader()
        if loop.restarting and progress.is_last_batch:  # Lightning must first see that the saved epoch is complete.
            self._set_total(progress.current.ready)
        else:
            size, drop_last = getattr(loader, "batch_size", None) or 1, getattr(loader, "drop_last", False)
            self._count_batches(stream, Batching(size, drop_last))

    def before_pass(self, stream: Stream, batching: Batching) -> None:
        if not (self._is_epoch_new and caller("loops.training_epoch_loop", "advance", depth=30)):
            return
        self._is_epoch_new, loop = False, self._fit_loop
        done = loop.epoch_loop.batch_progress.current.ready
        if done and len(loop._combined_loader.flattened) == 1 and stream.batches_left(batching) is None:
            stream.skip_batches(done, batching)  # The checkpoint has no state of this loader.
        self._count_batches(stream, batching)

    @property
    def _fit_loop(self) -> Any:
        return self._trainer().fit_loop  # type: ignore[union-attr]

    def _count_batches(self, stream: Stream, batching: Batching) -> None:
        """Tell the trainer this epoch's length. It would keep the first epoch's, and cut the longer ones."""
        loop, loader = self._fit_loop, self._loader()
        combined, limit = loop._combined_loader, loop.trainer.limit_train_batches
        if not (places := [place for place, one in enumerate(combined.flattened) if one is loader]):
            return
        left, is_alone = stream.batches_left(batching), len(combined.flattened) == 1
        count = len(loader)  # type: ignore[arg-type]
        if is_alone and left is not None:  # On another number of ranks, the rest has another length.
            count = loop.epoch_loop.batch_progress.current.ready + left
        count = min(count, limit) if isinstance(limit, int) else max(min(count, 1), int(count * limit))
        for place in places:
            combined.limits[place] = count
        with contextlib.suppress(TypeError, NotImplementedError):  # Another of the loaders has no length.
            self._set_total(count if is_alone else len(combined))

    def _set_total(self, count: int) -> None:
        loop = self._fit_loop
        if count == loop.max_batches == loop._data_fetcher.length:
            return
        loop.max_batches = loop._data_fetcher.length = count
        if isinstance(interval := loop.trainer.val_check_interval, float) and loop.trainer.val_check_batch is not None:
            loop.trainer.val_check_batch = max(1, int(count * interval))


def calling_trainer(queue: Any, present: Framework | None) -> Framework | None:
    """Return the framework of a queue whose length is being asked. A trainer asks for it when it takes a loader."""
    asked = caller("pytorch.utilities.data", "has_len_all_ranks", depth=11)
    asked = asked or caller("pytorch_lightning.utilities.data", "has_len_all_ranks", depth=11)
    if asked is None or getattr(loader := asked["dataloader"], "dataset", loader) is not queue:
        return present
    loop = (caller("", "setup_data", depth=15) or {}).get("self")
    if loop is None:
        return present
    found = Lightning(loop.trainer, loader, queue)
    is_training = isinstance(present, Lightning) and present.is_for_training and present.is_running
    return present if is_training and not found.is_for_training else found


def _equip(loader: Any, queue: Any, loop: Any) -> None:
    """Let a stock loader pass the epoch and the checkpoint on to the queue, as `SubjectsLoader` does."""
    if not isinstance(loader.sampler, EpochSampler):
        vars(loader).update(sampler=EpochSampler(queue))
    # Lightning refuses a checkpoint that has states of some loaders and not of others.
    has_room = not (states := _states_to_load(loop)) or len(_stateful(loop)) < len(states)
    if has_room and not hasattr(loader, "state_dict"):
        vars(loader).update(state_dict=queue.state_dict, load_state_dict=queue.load_state_dict)


def _states_to_load(loop: Any) -> list[dict[str, Any]]:
    return list(getattr(loop, "_combined_loader_states_to_load", ()))


def _stateful(loop: Any) -> list[Any]:
    return [one for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]

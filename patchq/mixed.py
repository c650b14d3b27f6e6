"""`MixedLoader`, which gives a fixed number of rows from each of several queues."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from patchq.core.errors import ArgumentError, error_like, whole_number
from patchq.loader import SubjectsLoader
from patchq.queue import Queue
from patchq.serving.batches.chain import Batching
from patchq.serving.engine import engine_of
from patchq.serving.frameworks import accelerate, recognising
from patchq.serving.frameworks.lightning import EpochSampler
from patchq.serving.mixing import checks
from patchq.serving.mixing.mix import Mix
from patchq.serving.mixing.source import Source


class MixedLoader(DataLoader[dict[str, Any]]):
    """Gives one batch of each queue at every step, each of exactly its size, on every rank.

    Each source is its queue's own stream, epoch after epoch, and continues where the last step stopped.

    Args:
        queues: The sources, by their names. Each has its own sampler, transforms, cache and workers.
        batch_size: The rows from each source: one number for all, or a number for each name.
        steps: The length of an epoch on each rank. By default the whole batches that the longest source has.
        merge: Give one batch in place of a dict of them. It has the rows in the order of the names, and each row's name
            as "source". The sources must have the same images.
        device: Move each batch to this device, one batch ahead.
        pin_memory: Deliver batches in pinned memory.

    Raises:
        ArgumentError: If the names differ, a source is empty or is given twice, only some sources are sharded, or the
            sources cannot be merged.
        SubjectError: While iterating, if a subject fails or patches cannot share a batch.

    Example:
        >>> import patchq
        >>> subjects, sampler = patchq.load_subjects("data_samples"), patchq.ForegroundSampler(8)
        >>> queues = {"few": Queue(subjects[:1], 8, 3, sampler), "many": Queue(subjects[1:], 8, 2, sampler)}
        >>> loader = MixedLoader(queues, {"few": 2, "many": 4})
        >>> len(loader), {(len(step["few"]["location"]), len(step["many"]["location"])) for step in loader}
        (5, {(2, 4)})
    """

    dataset: Mix

    def __init__(
        self,
        queues: Mapping[str, Queue],
        batch_size: int | Mapping[str, int],
        *,
        steps: int | None = None,
        merge: bool = False,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
    ) -> None:
        sizes = _sizes_for(queues, batch_size)
        sources = [
            Source(name, SubjectsLoader(queues[name], size, device=device, pin_memory=pin_memory))
            for name, size in sizes.items()
        ]
        checks.require_even_ranks(sources)
        if merge:
            checks.require_alike(sources)
        mix = Mix(sources, None if steps is None else whole_number("steps", steps, 1))
        super().__init__(mix, sum(sizes.values()))
        self.queues, self._merges = dict(queues), bool(merge)
        vars(self).update(sampler=EpochSampler(mix), num_workers=sum(queue.num_workers for queue in queues.values()))
        self.use_stateful_dataloader = True  # Accelerate then saves the loader's state with the rest.

    def __len__(self) -> int:
        self.dataset.follow(recognising.asking_for_length(self.dataset, self.dataset.framework))
        return len(self.dataset)

    def __iter__(self) -> Iterator[dict[str, Any]]:  # type: ignore[override]
        mix = self.dataset
        steps = (self._merged(step) for step in mix) if self._merges else iter(mix)
        if mix.framework is None:
            return steps
        was_split = mix.steps is not None or any(engine_of(queue).is_split_by_user for queue in self.queues.values())
        return mix.framework.tracked(steps, lambda _: mix.is_over, was_split=was_split)

    def __enter__(self) -> MixedLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def epoch(self) -> int:
        """The current epoch: the one that was last set or begun."""
        return self.dataset.place.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve `epoch`. Do not set the epochs of the queues themselves.

        Args:
            epoch: The epoch's number. For the next epoch, the sources continue. For any other, they go to where whole
                epochs would have brought them. A position that was just loaded is kept in its own epoch.

        Raises:
            ArgumentError: If `epoch` is negative or not an integer.
        """
        self.dataset.set_epoch(whole_number("epoch", epoch))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved position.

        Args:
            state_dict: What `state_dict()` returned. Under sharding, any rank's state works on every rank.

        Raises:
            StateError: If it is damaged, has other sources, or does not fit one of the queues.
        """
        self.dataset.load(state_dict)

    def state_dict(self) -> dict[str, Any]:
        """Return the position of all sources after the last delivered step, as a dict of JSON types."""
        return self.dataset.state()

    def close(self) -> None:
        """End the workers of all sources. The next step starts them again."""
        for queue in self.queues.values():
            queue.close()

    @property
    def sampler(self) -> Any:
        """The loader's sampler. Fabric reads it when it would split a loader, and so tells the sources to split."""
        self.dataset.follow(recognising.asking_for_sampler(self.dataset.framework))
        return vars(self)["sampler"]

    @sampler.setter
    def sampler(self, value: Any) -> None:
        vars(self).update(sampler=value)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Always true, so that Accelerate leaves the loader as it is. It asks in `prepare`."""
        if (prepared := accelerate.preparing()) is not None:
            for source in self.dataset.sources:
                source.loader._take_from_accelerate(*prepared)
            self.dataset.follow(prepared[0])
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """Do nothing. Accelerate sets this on all that it has prepared."""

    def _after_batches(self, count: int) -> Iterable[Any]:
        """Return the rest of the epoch after its first `count` steps, for Accelerate's `skip_first_batches`."""
        if count >= len(self) and self.epoch and self.dataset.batches_left(Batching()) is None:  # It is over already.
            return []
        self.dataset.skip_batches(count, Batching())
        return self

    def _merged(self, step: dict[str, Any]) -> dict[str, Any]:
        sources = self.dataset.sources
        batch = sources[0].rejoined(list(step.values()), list(map(repr, step)))
        return {**batch, checks.SOURCE: [source.name for source in sources for _ in range(source.size)]}


def _sizes_for(queues: Any, batch_size: Any) -> dict[str, int]:
    """Check the queues and their batch sizes, and return each one's size."""
    is_mapping = isinstance(queues, Mapping) and all(isinstance(name, str) for name in queues)
    if not (is_mapping and queues and all(isinstance(queue, Queue) for queue in queues.values())):
        message = 'queues must map names to patchq queues, as {"labelled": one, "unlabelled": other} does.'
        raise error_like(ArgumentError, TypeError, message)
    for name, queue in queues.items():
        if (first := next(other for other in queues if queues[other] is queue)) != name:
            raise ArgumentError(f"{first!r} and {name!r} are one queue. Make a queue for each, or one larger batch.")
    sizes = batch_size if isinstance(batch_size, Mapping) else dict.fromkeys(queues, batch_size)
    if sizes.keys() != queues.keys():
        raise ArgumentError(f"batch_size names {list(sizes)}, and queues names {list(queues)}. Give both the same.")
    return {name: whole_number(f"The batch_size of {name!r}", sizes[name], 1) for name in queues}

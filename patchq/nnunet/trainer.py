"""`nnUNetTrainerPatchq`, which is nnU-Net's trainer with patchq's loader and final validation."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

from patchq.nnunet import insides
from patchq.nnunet.plans import has_usual_export
from patchq.nnunet.training.batches import BatchMaker
from patchq.nnunet.training.stream import BatchStream
from patchq.nnunet.training.validation import validate

_STATE = "patchq_stream"
"""The key in a checkpoint's `init_args` under which the seed and the two streams' positions are saved."""


class nnUNetTrainerPatchq(nnUNetTrainer):  # type: ignore[misc]
    """nnU-Net's trainer, with the same batches for a fraction of the CPU time.

    It reads nnU-Net's preprocessed folder in place. Cases come evenly, a worker that dies is replaced, and a resumed
    run continues its stream exactly. Each step of the pipeline runs in a fast form if it has one, and otherwise as it
    is. The log says which.

    Its checkpoints load in nnU-Net where patchq is not installed.

    To use it, set `nnUNet_extTrainer` to the folder that `patchq nnunet` prints, and pass `-tr nnUNetTrainerPatchq`.
    """

    _patchq_state: dict[str, list[int]] | None = None
    """The seeds and the positions that the latest loaders follow."""
    _patchq_streams: Iterable[BatchStream] = ()

    def get_dataloaders(self) -> tuple[Any, Any]:
        if (own := self._patchq_replaced("get_dataloaders")) is not None:
            return own()  # type: ignore[no-any-return]
        workers, (seed, rows, job_size) = get_allowed_n_proc_DA(), self._patchq_share()
        # nnU-Net saves these arguments, and restores them when it resumes. The streams keep the positions up to date.
        state = self.my_init_kwargs.setdefault(_STATE, {"seeds": [seed, seed + 1], "positions": [0, 0]})
        self._patchq_close()
        streams = []
        for number, loader in enumerate(insides.loaders_of(self, len(rows))):
            maker, count = (
                BatchMaker(loader, state["seeds"][number]),
                min(workers, max(1, workers // 2)) if number else workers,
            )
            streams.append(stream := BatchStream(maker, state["positions"], number, rows, job_size, count, self.device))
            purpose = "validation" if number else "training"
            self.print_to_log_file(f"patchq: {stream.num_processes} workers for {purpose}. {maker.pipeline}")
        self._patchq_state, self._patchq_streams = state, weakref.WeakSet([*self._patchq_streams, *streams])
        return streams[0], streams[1]

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        own = self._patchq_replaced("perform_actual_validation")
        if own is None and not has_usual_export(self.configuration_manager.configuration):
            self.print_to_log_file("patchq: nnU-Net validates, because the plans resample logits in their own way.")
            own = super().perform_actual_validation
        if own is not None:
            return own(save_probabilities)  # type: ignore[no-any-return]
        self.set_deep_supervision_enabled(False)
        self.network.eval()
        try:
            validate(self, save_probabilities)
        finally:
            self.set_deep_supervision_enabled(True)

    def save_checkpoint(self, filename: str) -> None:
        if self._patchq_state is not None:  # A checkpoint that was loaded since has not moved the running loaders.
            self.my_init_kwargs[_STATE] = self._patchq_state
        # nnU-Net saves the name of the trainer's class, and imports that class to predict.
        own = type(self)
        self.__class__ = type(_builder_of(own).__name__, (own,), {})
        try:
            super().save_checkpoint(filename)
        finally:
            self.__class__ = own

    def on_train_end(self) -> None:
        super().on_train_end()
        self._patchq_close()

    def _patchq_close(self) -> None:
        for stream in self._patchq_streams:
            stream.close()

    def _patchq_replaced(self, name: str) -> Any:
        """Return a method if another base of this trainer has its own version of it, which patchq must not hide."""
        if (method := getattr(super(), name)).__func__ is getattr(nnUNetTrainer, name):
            return None
        self.print_to_log_file(f"patchq: {method.__qualname__} runs as it is.")
        return method

    def _patchq_share(self) -> tuple[int, range, int]:
        """Return a new seed that all ranks share, this rank's rows in the whole job's batch, and that batch's size."""
        ranks: list[Any] = [(int(torch.randint(1 << 62, (), device="cpu")), self.batch_size)]
        if self.is_ddp:
            dist.all_gather_object(ranks := ranks * dist.get_world_size(), ranks[0])
        sizes = [size for _, size in ranks]
        first = sum(sizes[: dist.get_rank() if self.is_ddp else 0])
        return ranks[0][0], range(first, first + self.batch_size), sum(sizes)


def _builder_of(trainer: type) -> type:
    """Return the trainer without patchq that builds the same network, or else this trainer itself."""
    method = "build_network_architecture"  # Prediction uses nothing else of a trainer.
    owner = next(kind for kind in trainer.__mro__ if method in vars(kind))
    is_plain = issubclass(owner, nnUNetTrainer) and not issubclass(owner, nnUNetTrainerPatchq)
    return owner if is_plain and isinstance(inspect.getattr_static(owner, method), staticmethod) else trainer

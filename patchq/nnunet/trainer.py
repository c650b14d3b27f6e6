"""`nnUNetTrainerPatchq`, which is nnU-Net's trainer with patchq's loader. Only this module needs nnU-Net."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

from patchq.nnunet.batches import BatchMaker
from patchq.nnunet.pipelines import OtherRecipe, Pipeline, pipeline_of
from patchq.nnunet.stream import BatchStream

_STATE = "patchq_stream"
"""The key in a checkpoint's `init_args` under which the seed and the two streams' positions are saved."""


class nnUNetTrainerPatchq(nnUNetTrainer):  # type: ignore[misc]
    """nnU-Net's trainer, with the same batches for a fraction of the CPU time.

    It reads nnU-Net's preprocessed folder in place. Cases come evenly, a worker that dies is replaced, and a resumed
    run continues its stream exactly. A subclass whose pipeline patchq does not reproduce gets nnU-Net's own loader, and
    the log says why.

    Its checkpoints load in nnU-Net where patchq is not installed.

    To use it, set `nnUNet_extTrainer` to the folder that `patchq nnunet` prints, and pass `-tr nnUNetTrainerPatchq`.
    """

    dataset_class: Any
    _patchq_state: dict[str, list[int]] | None = None
    """The seeds and the positions that the latest loaders follow."""
    _patchq_streams: Iterable[BatchStream] = ()

    def get_dataloaders(self) -> tuple[Any, Any]:
        try:
            transforms, pipelines, initial_size = self._patchq_pipelines()
        except OtherRecipe as reason:
            self.print_to_log_file(f"patchq: using nnU-Net's own loader, because {reason}.")
            return super().get_dataloaders()  # type: ignore[no-any-return]
        self.dataset_class = self.dataset_class or infer_dataset_class(self.preprocessed_dataset_folder)
        size, workers = self.configuration_manager.patch_size, get_allowed_n_proc_DA()
        seed, rows, job_size = self._patchq_share()
        # nnU-Net saves these arguments, and restores them when it resumes. The streams keep the positions up to date.
        state = self.my_init_kwargs.setdefault(_STATE, {"seeds": [seed, seed + 1], "positions": [0, 0]})
        self._patchq_close()
        options = {
            name: getattr(self, name) for name in ("oversample_foreground_percent", "probabilistic_oversampling")
        }
        streams = []
        for number, dataset in enumerate(self.get_tr_and_val_datasets()):
            sizes = size if number else initial_size, size
            placer = nnUNetDataLoader(
                dataset, len(rows), *sizes, self.label_manager, transforms=transforms[number], **options
            )
            maker = BatchMaker(dataset, placer, pipelines[number], state["seeds"][number])
            count = min(workers, max(1, workers // 2)) if number else workers
            streams.append(BatchStream(maker, state["positions"], number, rows, job_size, count, self.device))
        self._patchq_state, self._patchq_streams = state, weakref.WeakSet([*self._patchq_streams, *streams])
        self.print_to_log_file(f"patchq: making the batches, with {streams[0].num_processes} workers for training.")
        return streams[0], streams[1]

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

    def _patchq_pipelines(self) -> tuple[list[Any], list[Pipeline], Any]:
        """Return the transforms for training and validation, what they do, and the box that a training patch sees."""
        if self.is_cascaded:
            raise OtherRecipe("patchq does not reproduce the cascade")
        if (other := super().get_dataloaders.__func__) is not nnUNetTrainer.get_dataloaders:
            raise OtherRecipe(f"{other.__qualname__} makes loaders of its own")
        size, scales, labels = (
            self.configuration_manager.patch_size,
            self._get_deep_supervision_scales(),
            self.label_manager,
        )
        rotation, is_thick, initial_size, mirror = self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        options = {
            "is_cascaded": False,
            "foreground_labels": labels.foreground_labels,
            "ignore_label": labels.ignore_label,
        }
        options["regions"] = labels.foreground_regions if labels.has_regions else None
        masks = self.configuration_manager.use_mask_for_norm
        training = self.get_training_transforms(
            size, rotation, scales, mirror, is_thick, use_mask_for_norm=masks, **options
        )
        transforms, pipelines = [training, self.get_validation_transforms(scales, **options)], []
        for name, transform in zip(("training", "validation"), transforms, strict=True):
            try:
                pipelines.append(pipeline_of(transform, list(size)))
            except OtherRecipe as reason:
                raise OtherRecipe(f"patchq does not reproduce the {name} pipeline: {reason}") from None
        recipe, sees = pipelines[0].recipe, list(initial_size)
        if sees != list(size) if recipe is None else (len(size) == 3 and recipe.fixed_axis == 0 and sees[0] != size[0]):
            raise OtherRecipe(f"the training pipeline does not cut its {sees} crops to the patch size")
        return transforms, pipelines, initial_size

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

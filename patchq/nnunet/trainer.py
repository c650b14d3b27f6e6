"""`nnUNetTrainerPatchq`, which is nnU-Net's trainer with patchq's loader. Only this module needs nnU-Net."""

from __future__ import annotations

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

    To use it, set `nnUNet_extTrainer` to the folder that `patchq nnunet` prints, and pass `-tr nnUNetTrainerPatchq`.
    """

    dataset_class: Any

    def get_dataloaders(self) -> tuple[Any, Any]:
        try:
            pipelines, initial_size = self._patchq_pipelines()
        except OtherRecipe as reason:
            self.print_to_log_file(f"patchq: using nnU-Net's own loader, because {reason}.")
            return super().get_dataloaders()  # type: ignore[no-any-return]
        self.dataset_class = self.dataset_class or infer_dataset_class(self.preprocessed_dataset_folder)
        size, workers = self.configuration_manager.patch_size, get_allowed_n_proc_DA()
        seed, rows, job_size = self._patchq_share()
        saved = self.my_init_kwargs.get(_STATE) or {"seeds": [seed, seed + 1], "positions": [0, 0]}
        options = {
            name: getattr(self, name) for name in ("oversample_foreground_percent", "probabilistic_oversampling")
        }
        streams = []
        for number, dataset in enumerate(self.get_tr_and_val_datasets()):
            placer = nnUNetDataLoader(
                dataset, len(rows), size if number else initial_size, size, self.label_manager, **options
            )
            maker = BatchMaker(dataset, placer, pipelines[number], saved["seeds"][number])
            count = min(workers, max(1, workers // 2)) if number else workers
            streams.append(BatchStream(maker, saved["positions"][number], rows, job_size, count, self.device))
        self.print_to_log_file(f"patchq: making the batches, with {streams[0].num_processes} workers for training.")
        return streams[0], streams[1]

    def save_checkpoint(self, filename: str) -> None:
        if streams := self._patchq_streams():
            state = {"seeds": [one.maker.seed for one in streams], "positions": [one.position for one in streams]}
            self.my_init_kwargs[_STATE] = state  # nnU-Net saves these arguments, and restores them when it resumes.
        super().save_checkpoint(filename)

    def on_train_end(self) -> None:
        super().on_train_end()
        for stream in self._patchq_streams():
            stream.close()

    def _patchq_streams(self) -> list[BatchStream]:
        streams = [self.dataloader_train, self.dataloader_val]
        return streams if all(isinstance(one, BatchStream) for one in streams) else []

    def _patchq_pipelines(self) -> tuple[list[Pipeline], Any]:
        """Return the pipelines for training and validation, and the size of the box that a training patch sees."""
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
        pipelines = []
        for name, transform in (
            ("training", training),
            ("validation", self.get_validation_transforms(scales, **options)),
        ):
            try:
                pipelines.append(pipeline_of(transform, list(size)))
            except OtherRecipe as reason:
                raise OtherRecipe(f"patchq does not reproduce the {name} pipeline: {reason}") from None
        recipe, sees = pipelines[0].recipe, list(initial_size)
        if sees != list(size) if recipe is None else (len(size) == 3 and recipe.fixed_axis == 0 and sees[0] != size[0]):
            raise OtherRecipe(f"the training pipeline does not cut its {sees} crops to the patch size")
        return pipelines, initial_size

    def _patchq_share(self) -> tuple[int, range, int]:
        """Return a new seed that all ranks share, this rank's rows in the whole job's batch, and that batch's size."""
        ranks: list[Any] = [(int(torch.randint(1 << 62, (), device="cpu")), self.batch_size)]
        if self.is_ddp:
            dist.all_gather_object(ranks := ranks * dist.get_world_size(), ranks[0])
        sizes = [size for _, size in ranks]
        first = sum(sizes[: self.local_rank])
        return ranks[0][0], range(first, first + self.batch_size), sum(sizes)

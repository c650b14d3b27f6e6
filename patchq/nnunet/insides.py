"""Every use of nnU-Net's insides, other than deriving from its trainer. This module needs nnU-Net installed.

It serves nnU-Net 2.8.1, and the changes that follow it: `load_case` without the properties, and `get_bbox` with the
case's name in place of its foreground locations.
"""

from __future__ import annotations

import inspect
import os
from typing import Any

import blosc2
from batchgenerators.utilities.file_and_folder_operations import load_pickle
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class, nnUNetDatasetBlosc2

from patchq.core.voxels import Box

_MOST_OPEN = 32  # Cases. Each holds up to three descriptors.
_MOST_LOCATIONS = 32 << 20  # Bytes of foreground locations that one process keeps.


def loaders_of(trainer: Any, rows: int) -> list[Any]:
    """Return nnU-Net's loaders for training and for validation, as its trainer makes them, but without workers."""
    trainer.dataset_class = trainer.dataset_class or infer_dataset_class(trainer.preprocessed_dataset_folder)
    configuration, labels, scales = (
        trainer.configuration_manager,
        trainer.label_manager,
        trainer._get_deep_supervision_scales(),
    )
    rotation, is_thick, initial_size, mirror = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    size, masks = configuration.patch_size, configuration.use_mask_for_norm
    about_labels = {
        "is_cascaded": trainer.is_cascaded,
        "foreground_labels": labels.foreground_labels,
        "regions": labels.foreground_regions if labels.has_regions else None,
        "ignore_label": labels.ignore_label,
    }
    transforms = (
        trainer.get_training_transforms(
            size, rotation, scales, mirror, is_thick, use_mask_for_norm=masks, **about_labels
        ),
        trainer.get_validation_transforms(scales, **about_labels),
    )
    options = {name: getattr(trainer, name) for name in ("oversample_foreground_percent", "probabilistic_oversampling")}
    return [
        nnUNetDataLoader(dataset, rows, seen, size, labels, transforms=transform, **options)
        for dataset, seen, transform in zip(
            trainer.get_tr_and_val_datasets(), (initial_size, size), transforms, strict=True
        )
    ]


class Cases:
    """The preprocessed cases of one of nnU-Net's loaders. Opening a case takes as long as making a 2D patch."""

    def __init__(self, loader: Any) -> None:
        self._loader, self.dataset = loader, loader._data
        self.names, self.folder = self.dataset.identifiers, self.dataset.source_folder
        self._arguments = list(inspect.signature(loader.get_bbox).parameters)
        self._is_stock = type(self.dataset) is nnUNetDatasetBlosc2
        self._open: dict[str, tuple[Any, ...]] = {}
        self._locations: dict[str, Any] = {}
        self._location_bytes = 0

    def placed(self, key: str, row: int) -> tuple[Any, list[Any], Box]:
        """Return a case's scan, its label and any label of the previous stage, and the box for this row of a batch."""
        is_foreground = self._loader.get_do_oversample(row)
        scan, label, previous, *properties = self._opened(key) if self._is_stock else self.dataset.load_case(key)
        known = {"identifier": key, "data_shape": scan.shape[1:], "force_fg": is_foreground, "class_locations": None}
        if "class_locations" in self._arguments and (is_foreground or self._loader.has_ignore):
            known["class_locations"] = properties[0]["class_locations"] if properties else self._locations_of(key)
        ends = self._loader.get_bbox(*(known[name] for name in self._arguments if name in known))
        return scan, [label] if previous is None else [label, previous], Box.between(*ends)

    def _opened(self, key: str) -> tuple[Any, ...]:
        """Do what `load_case` does, but leave the properties. With a hundred classes they are larger than a patch."""
        if (case := self._open.get(key)) is None:
            previous = self.dataset.folder_with_segs_from_previous_stage
            stems = (
                os.path.join(self.folder, key),
                os.path.join(self.folder, f"{key}_seg"),
                previous and os.path.join(previous, key),
            )
            options = {"mode": "r", "dparams": {"nthreads": 1}, **self.dataset.mmap_kwargs}
            case = tuple(stem and blosc2.open(f"{stem}.b2nd", **options) for stem in stems)
            if len(self._open) < _MOST_OPEN:
                self._open[key] = case
        return case

    def _locations_of(self, key: str) -> Any:
        if (locations := self._locations.get(key)) is None:
            locations = load_pickle(os.path.join(self.folder, f"{key}.pkl"))["class_locations"]
            size = sum(getattr(one, "nbytes", 0) for one in locations.values())
            if self._location_bytes + size <= _MOST_LOCATIONS:
                self._locations[key], self._location_bytes = locations, self._location_bytes + size
        return locations

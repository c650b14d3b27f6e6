"""Every use of nnU-Net's insides, other than deriving from its trainer. This module needs nnU-Net installed.

It serves nnU-Net 2.8.1, and the changes that follow it: `load_case` without the properties, and `get_bbox` with the
case's name in place of its foreground locations.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import blosc2
import nibabel
import numpy as np
import torch
from batchgenerators.utilities.file_and_folder_operations import load_pickle, save_pickle
from nnunetv2.configuration import default_num_processes
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, infer_dataset_class, nnUNetDatasetBlosc2
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from patchq.core.errors import ArgumentError, described
from patchq.core.grids import Grid
from patchq.core.system import usable_cores
from patchq.core.voxels import Array, Box
from patchq.data.datasets.description import json_object
from patchq.data.files.headers import itk_header
from patchq.data.files.members import has_plain_name
from patchq.nnunet.fitting import spacing_of
from patchq.nnunet.predicting.segmenter import Trained
from patchq.nnunet.resizing import nonzero_box
from patchq.prediction.saving import written_whole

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


class SavedModel:
    """The plans and the checkpoints in a trained model's folder."""

    def __init__(self, folder: Path, checkpoints: list[Path]) -> None:
        self._folder, self._checkpoints = folder, list(map(_checkpoint_in, checkpoints))
        self._description = json_object(folder / "dataset.json", None)
        self._plans = PlansManager(json_object(folder / "plans.json", None))
        self.configuration: str = self._checkpoints[0]["init_args"]["configuration"]

    @property
    def previous_stage(self) -> str | None:
        return cast(str | None, self._plans.get_configuration(self.configuration).previous_stage_name)

    @property
    def tiff_spacing(self) -> list[float] | None:
        is_tiff = self._plans.plans["image_reader_writer"] == "Tiff3DIO"
        return list(self._plans.original_median_spacing_after_transp) if is_tiff else None

    def trained(self, device: torch.device, mirror: bool) -> Trained:
        """Build the networks and find the writer. The checkpoints are let go."""
        checkpoints, self._checkpoints = self._checkpoints, []
        # The labels are turned back before they are saved.
        self._writer = recursive_find_reader_writer_by_name(
            self._plans.plans["image_reader_writer"].removesuffix("WithReorient")
        )
        configuration, labels = (
            self._plans.get_configuration(self.configuration),
            self._plans.get_label_manager(self._description),
        )
        channels = determine_num_input_channels(self._plans, configuration, self._description)
        try:
            build, networks = (
                recursive_find_trainer_class_by_name(checkpoints[0]["trainer_name"]).build_network_architecture,
                [],
            )
            plans = [self._plans, configuration]
            if "plans_manager" not in inspect.signature(build).parameters:  # A trainer for an earlier nnU-Net.
                plans = [
                    getattr(configuration, f"network_arch_{n}")
                    for n in ("class_name", "init_kwargs", "init_kwargs_req_import")
                ]
            for checkpoint in checkpoints:
                with torch.random.fork_rng(devices=[]):
                    networks.append(
                        build(*plans, channels, labels.num_segmentation_heads, enable_deep_supervision=False)
                    )
                networks[-1].load_state_dict(checkpoint["network_weights"])
        except (RuntimeError, ImportError, LookupError) as error:
            cause = f"The network of {self._folder} cannot be built ({described(error)})."
            raise ArgumentError(
                f"{cause} Use the nnU-Net, the trainer and the plans that it was trained with."
            ) from error
        axes = checkpoints[0].get("inference_allowed_mirroring_axes") if mirror else None
        return _trained([network.to(device) for network in networks], configuration, labels, axes)

    def postprocessing(self, file: Path | None) -> Callable[[Array], Array]:
        try:
            steps = [] if file is None else list(zip(*load_pickle(str(file)), strict=True))
        except Exception as error:  # A damaged pickle fails in many ways.
            raise ArgumentError(f"{file} cannot be read ({described(error)}). Copy it again, or remove it.") from error
        return functools.partial(_postprocessed, steps)

    def save_as_nnunet_does(self, labels: Array, path: Path, scan: Path, grid: Grid) -> bool:
        """Write (D, H, W) labels with nnU-Net's header. Return False if it cannot write this format."""
        name = self._writer.__name__
        endings = (*self._writer.supported_file_endings, *[".nii"] * (name == "SimpleITKIO"))
        if not (path.name.endswith(endings) and scan.name.endswith(endings) and has_plain_name(path)):
            return False
        properties: dict[str, Any] = {"spacing": spacing_of(grid.affine)[::-1]}
        if name == "NibabelIO":
            properties["nibabel_stuff"] = {"original_affine": nibabel.load(scan).affine}
        elif name == "SimpleITKIO":
            if (header := itk_header(scan)) is None or header.GetDimension() > 3:
                return False
            geometry = header.GetSpacing(), header.GetOrigin(), header.GetDirection()
            properties["sitk_stuff"] = dict(zip(("spacing", "origin", "direction"), geometry, strict=True))
        self._writer().write_seg(labels, str(path), properties)
        return True


def _checkpoint_in(file: Path) -> dict[str, Any]:
    try:
        checkpoint: dict[str, Any] = torch.load(str(file), "cpu", weights_only=False, mmap=True)
        checkpoint["init_args"]["configuration"]
    except Exception as error:  # A damaged pickle fails in many ways.
        raise ArgumentError(
            f"{file} is not a whole checkpoint of nnU-Net 2 ({described(error)}). Copy it again."
        ) from error
    return checkpoint


def _trained(networks: list[Any], configuration: Any, labels: Any, mirror: Any) -> Trained:
    regions = list(map(int, labels.regions_class_order)) if labels.has_regions else None
    previous = [] if configuration.previous_stage_name is None else labels.foreground_labels
    return Trained(networks, configuration.patch_size, mirror or (), regions, previous)


def _postprocessed(steps: list[tuple[Any, dict[str, Any]]], labels: Array) -> Array:
    """Run the saved steps. nnU-Net's own step gives the same in the box around its labels, and is much faster there."""
    for function, options in steps:
        box: tuple[slice, ...] = ()
        if function.__name__ == "remove_all_but_largest_component_from_segmentation":
            values = np.hstack(chosen if isinstance(chosen := options["labels_or_regions"], list) else [chosen])
            box = nonzero_box(functools.reduce(np.logical_or, (labels == int(one) for one in values))).slices[1:]
        labels[box] = function(labels[box], **options)
    return labels


class Validation:
    """The cases of a trainer's final validation, and the files that nnU-Net makes of them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._plans, self._labels = trainer, trainer.plans_manager, trainer.label_manager
        self._configuration, self.folder = trainer.configuration_manager, trainer.preprocessed_dataset_folder
        self.trained = _trained(
            [trainer.network], self._configuration, self._labels, trainer.inference_allowed_mirroring_axes
        )
        self._dataset = (trainer.dataset_class or infer_dataset_class(self.folder))(
            self.folder, trainer.do_split()[1], trainer.folder_with_segs_from_previous_stage
        )
        self.keys: list[str] = self._dataset.identifiers
        self._results = Path(trainer.output_folder, "validation")
        self._results.mkdir(exist_ok=True)

    def load(self, key: str) -> tuple[list[Array], dict[str, Any]]:
        """Return a case's scan and any label of the previous stage, and its properties."""
        scan, _, previous, *properties = self._dataset.load_case(key)
        images = [scan[:]] if previous is None else [scan[:], previous[:][None].astype(np.int16)]
        return images, properties[0] if properties else self._dataset.get_properties(key)

    def geometry(self, properties: dict[str, Any]) -> tuple[list[int], list[float], list[float]]:
        """Return a case's shape before it was resampled, its spacing now, and its spacing before."""
        own = [float(properties["spacing"][axis]) for axis in self._plans.transpose_forward]
        shape = list(map(int, properties["shape_after_cropping_and_before_resampling"]))
        return shape, [own[0], *self._configuration.spacing][-3:], own

    def next_stages(self, key: str) -> dict[str, tuple[int, ...]]:
        """Return the case's shape in each next stage of a cascade that has been preprocessed."""
        shapes = {}
        for stage in self._configuration.next_stage_names or ():
            folder = Path(self.folder).with_name(self._plans.get_configuration(stage).data_identifier)
            if (folder / f"{key}.pkl").is_file():
                shapes[stage] = tuple(self._class_of(stage)(str(folder), [key]).load_case(key)[0].shape[1:])
            else:
                self._trainer.print_to_log_file(f"{key} is left out of {stage}. Preprocess that, and run with --val.")
        return shapes

    def save(self, key: str, result: Array, properties: dict[str, Any]) -> None:
        """Save a case's labels. If the result holds logits, save its probabilities too."""
        box, shape, axes = (
            properties["bbox_used_for_cropping"],
            properties["shape_before_cropping"],
            self._plans.transpose_backward,
        )
        with written_whole(self._results / (key + self._trainer.dataset_json["file_ending"])) as draft:
            if result.ndim == 4:
                probabilities = self._labels.apply_inference_nonlin(result)
                result = np.asarray(self._labels.convert_probabilities_to_segmentation(probabilities))
                whole = np.asarray(self._labels.revert_cropping_on_probabilities(probabilities, box, shape))
                np.savez_compressed(draft.with_name(f"{key}.npz"), probabilities=whole.transpose(0, *np.add(axes, 1)))
                save_pickle(properties, str(draft.with_name(f"{key}.pkl")))
            labels = np.zeros(shape, self._label_dtype)
            labels[tuple(slice(*ends) for ends in box)] = result
            self._plans.image_reader_writer_class().write_seg(labels.transpose(axes), str(draft), properties)

    def save_for(self, stage: str, key: str, labels: Array) -> None:
        """Save the labels that a next stage trains on."""
        (folder := Path(self._trainer.output_folder_base, "predicted_next_stage", stage)).mkdir(
            parents=True, exist_ok=True
        )
        labels, options = labels.astype(self._label_dtype), {}
        if (kind := self._class_of(stage)) is nnUNetDatasetBlosc2:
            sizes = comp_blosc2_params((1, *labels.shape), tuple(self._configuration.patch_size), labels.itemsize)
            options = {
                name: list(map(int, size[1:])) for name, size in zip(("blocks_seg", "chunks_seg"), sizes, strict=True)
            }
        with written_whole(folder / key) as draft:
            kind.save_seg(labels, str(draft), **options)

    def summarise(self, ranks: int) -> None:
        """Write summary.json, and log the scores."""
        trainer, labels = self._trainer, self._labels
        scores = compute_metrics_on_folder(
            os.path.join(trainer.preprocessed_dataset_folder_base, "gt_segmentations"),
            str(self._results),
            str(self._results / "summary.json"),
            self._plans.image_reader_writer_class(),
            trainer.dataset_json["file_ending"],
            labels.foreground_regions if labels.has_regions else labels.foreground_labels,
            labels.ignore_label,
            num_processes=min(default_num_processes * ranks, usable_cores(), len(self.keys)),
        )
        for label, own in scores["mean"].items():
            trainer.logger.log_summary(f"final_val/class_{label}_dice", own["Dice"])
        trainer.logger.log_summary("final_val/foreground_dice", dice := scores["foreground_mean"]["Dice"])
        trainer.print_to_log_file("Validation complete")  # Users' scripts look for these two lines.
        trainer.print_to_log_file("Mean Validation Dice: ", dice)

    @property
    def _label_dtype(self) -> type:
        return np.uint8 if max(self._labels.all_labels) < 255 else np.uint16

    def _class_of(self, stage: str) -> Any:
        return infer_dataset_class(
            str(Path(self.folder).with_name(self._plans.get_configuration(stage).data_identifier))
        )

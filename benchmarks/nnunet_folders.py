"""Make nnU-Net's folders with nnU-Net itself. The tests use these functions too.

nnU-Net is imported late, so that it is not in the memory of a contestant that does not need it.
"""

import importlib
import json
import multiprocessing.dummy
import multiprocessing.pool
import os
import shutil
from pathlib import Path
from unittest import mock

import nibabel as nib
import numpy as np
import torch

NAME = "Dataset001_Trial"


def use(root: Path) -> None:
    os.environ.update({f"nnUNet_{kind}": str(root / kind) for kind in ("raw", "preprocessed", "results")})


def plans_file(root: Path) -> Path:
    return root / "preprocessed" / NAME / "nnUNetPlans.json"


def plan(root: Path, cases, channels=("MRI",), **description) -> None:
    """Write a raw dataset, and plan it. A case is (C, W, H, D) voxels, a (W, H, D) label and an affine."""
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner

    raw, highest, count = root / "raw" / NAME, 0, 0
    for folder in ("imagesTr", "labelsTr"):
        (raw / folder).mkdir(parents=True)
    for count, (image, label, affine) in enumerate(cases, 1):
        for number, channel in enumerate(image):
            nib.save(nib.Nifti1Image(channel, affine), raw / f"imagesTr/case{count:02}_{number:04}.nii.gz")
        nib.save(nib.Nifti1Image(label.astype(np.uint8), affine), raw / f"labelsTr/case{count:02}.nii.gz")
        highest = max(highest, int(label.max()))
    labels = {"background": 0} | {f"class {value}": value for value in range(1, highest + 1)}
    usual = {"channel_names": dict(enumerate(channels)), "labels": labels, "numTraining": count}
    (raw / "dataset.json").write_text(json.dumps({**usual, "file_ending": ".nii.gz", **description}))
    use(root)
    shutil.copytree(raw / "labelsTr", plans_file(root).with_name("gt_segmentations"))
    extractor = DatasetFingerprintExtractor(NAME, 1)
    extractor.num_foreground_voxels_for_intensitystats = 3e6
    with on_threads(), mock.patch.dict(os.environ, nnUNet_n_proc_DA="1"):
        extractor.run()
        ExperimentPlanner(NAME).plan_experiment()


def configure(root: Path, name: str, *, parent: str = "3d_fullres", preprocessed: bool = False, **changes) -> None:
    """Add a configuration to the plans. It uses its parent's cases, unless it is `preprocessed` itself."""
    plans = json.loads(plans_file(root).read_text())
    own = {"data_identifier": f"nnUNetPlans_{name}"} if preprocessed else {}
    plans["configurations"][name] = {"inherits_from": parent, **own, **changes}
    plans_file(root).write_text(json.dumps(plans))
    if preprocessed:
        preprocess(root, name)


def preprocess(root: Path, configuration: str = "3d_fullres") -> None:
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

    use(root)
    with on_threads():
        DefaultPreprocessor(verbose=False).run(NAME, configuration, "nnUNetPlans", 1)


def trainer_for(kind, root: Path, configuration: str = "3d_fullres", fold="all"):
    """Return a trainer that can make its loaders. It has no network yet."""
    use(root)
    plans, description = (
        json.loads(plans_file(root).with_name(f"{n}.json").read_text()) for n in ("nnUNetPlans", "dataset")
    )
    trainer = kind({**plans, "continue_training": False}, configuration, fold, description, torch.device("cpu"))
    Path(trainer.log_file).unlink(missing_ok=True)  # Trainers that are made in the same second would share it.
    trainer._set_batch_size_and_oversample()
    return trainer


def save_model(trainer, fold=0) -> Path:
    """Save a trainer's network as one fold of a trained model, and return the model's folder."""
    (folder := Path(trainer.output_folder_base, f"fold_{fold}")).mkdir(parents=True, exist_ok=True)
    trainer.save_checkpoint(str(folder / "checkpoint_final.pth"))
    for name, content in (("plans", trainer.plans_manager.plans), ("dataset", trainer.dataset_json)):
        folder.with_name(f"{name}.json").write_text(json.dumps(content))
    return folder.parent


def variant(module: str, name: str = "", folder: str = "data_augmentation"):
    """Return one of nnU-Net's other trainers. Its own search for them needs torchvision."""
    package = f"nnunetv2.training.nnUNetTrainer.variants.{folder}"
    return getattr(importlib.import_module(f"{package}.nnUNetTrainer{module}"), f"nnUNetTrainer{name or module}")


def with_labels_as_previous_stage(root: Path, configuration: str, kind) -> None:
    """Let a cascade's trainer find each case's own label, moved a little, as the result of its previous stage."""
    trainer = trainer_for(kind, root, configuration)
    (previous := Path(trainer.folder_with_segs_from_previous_stage)).mkdir(parents=True, exist_ok=True)
    trainer.do_split()
    dataset = trainer.dataset_class(trainer.preprocessed_dataset_folder)
    for key in dataset.identifiers:
        label = dataset.load_case(key)[1]
        moved = np.roll(label[0].clip(0), 1, axis=1).astype(np.uint8)
        dataset.save_seg(moved, str(previous / key), label.chunks[1:], label.blocks[1:])


def on_threads():
    """nnU-Net spawns a pool of processes, which take longer to import it than to do this work."""
    return mock.patch("multiprocessing.get_context", lambda _: multiprocessing.dummy)

"""Tiny trained models, and what nnU-Net itself predicts with them."""

import json
import shutil

import nibabel as nib
import numpy as np
import torch
from stock import case, folders, nnUNetTrainer

from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor  # isort: skip

from patchq.nnunet.trainer import nnUNetTrainerPatchq

REGIONS = {
    "labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "inner": 3},
    "regions_class_order": [1, 2, 3],
}


def planned(root, spacing=(1, 1, 1), **description):
    """Three cases of two channels, and small configurations for them."""
    shapes = [(26, 30, 22), (30, 24, 28), (24, 28, 26)]
    folders.plan(root, [scan(seed, shape, spacing) for seed, shape in enumerate(shapes)], ("MRI", "CT"), **description)
    plans = json.loads(folders.plans_file(root).read_text())["configurations"]
    for name, parent, size in (("3d", "3d_fullres", [12, 16, 16]), ("slices", "2d", [16, 20])):
        network, axes = plans[parent]["architecture"], len(size)
        network["arch_kwargs"] |= {"n_stages": 3, "features_per_stage": [6] * 3, "kernel_sizes": [[3] * axes] * 3}
        network["arch_kwargs"] |= {
            "strides": [[n] * axes for n in (1, 2, 2)],
            "n_conv_per_stage": 1,
            "n_conv_per_stage_decoder": 1,
        }
        folders.configure(
            root, name, parent=parent, patch_size=size, batch_size=2, architecture=network, preprocessed=True
        )
    return root


def scan(seed, shape, spacing=(1, 1, 1)):
    """Each class has its own brightness, and there is a rim of zeros to be cropped."""
    image, label, affine = case(seed, shape, spacing, channels=2)
    image += 200.0 * label
    image[:, :2], image[:, :, -1:] = 0, 0
    return image, label, affine


def trained(root, configuration, folds=(0,), steps=70, kind=nnUNetTrainer):
    """Return the folder of a model that has learnt a little. Each further fold has learnt some steps more."""
    torch.manual_seed(0)
    (trainer := folders.trainer_for(kind, root, configuration)).initialize()
    (loading := folders.trainer_for(nnUNetTrainerPatchq, root, configuration)).oversample_foreground_percent = 0.7
    batches = loading.get_dataloaders()[1]
    trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    trainer.optimizer = torch.optim.Adam(trainer.network.parameters(), 0.03)
    for number, fold in enumerate(folds):
        for _ in range(5 if number else steps):
            trainer.train_step(next(batches))
        folder = folders.save_model(trainer, fold)
    return folder


def with_plans(model, folder, configuration=None, **changes):
    """Return a copy of a model with other plans."""
    plans = json.loads(shutil.copytree(model, folder).joinpath("plans.json").read_text())
    (plans["configurations"][configuration] if configuration else plans).update(changes)
    (folder / "plans.json").write_text(json.dumps(plans))
    return folder


def saved(folder, name, image, affine, ending=".nii.gz"):
    """Write a case's channels, and return their files."""
    folder.mkdir(exist_ok=True)
    files = [folder / f"{name}_{number:04}{ending}" for number in range(len(image))]
    for channel, file in zip(image, files, strict=True):
        nib.save(nib.Nifti1Image(channel, affine), file)
    return files


def by_nnunet(model, files, output, previous=None, mirror=True, folds=None):
    """Write nnU-Net's labels to `output` and the dataset's ending."""
    output.parent.mkdir(exist_ok=True)
    predictor = nnUNetPredictor(use_mirroring=mirror, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), folds)
    options = {"folder_with_segs_from_prev_stage": previous and str(previous)}
    predictor.predict_from_files_sequential([list(map(str, files))], [str(output)], **options)
    return output.with_name(output.name + predictor.dataset_json["file_ending"])


def assert_same_labels(ours, theirs):
    """99.9% of the voxels are equal, and each class has a Dice of 0.99."""
    assert ours.shape == theirs.shape and ours.dtype == theirs.dtype and len(np.unique(theirs)) > 2
    assert (ours == theirs).mean() >= 0.999
    for value in np.union1d(ours, theirs):
        sizes = (ours == value).sum() + (theirs == value).sum()
        assert sizes < 200 or 2 * ((ours == value) & (theirs == value)).sum() >= 0.99 * sizes


def assert_same_nifti(*files):
    ours, theirs = map(nib.load, files)
    assert_same_labels(np.asarray(ours.dataobj), np.asarray(theirs.dataobj))
    for field, value in theirs.header.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(ours.header[field], value, atol=1e-5, err_msg=field)
        else:
            assert np.array_equal(ours.header[field], value), field

"""The features of `benchmarks.features` that need nnU-Net. `benchmarks.nnunet` has far larger inputs."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import nnunet_folders as folders
from benchmarks.feature_work import Feature, Round, in_a_new_python
from benchmarks.scans import HIPPOCAMPUS, Scans, scaled

FIRST_SCAN = {
    "patchq": """
import patchq.nnunet

patchq.nnunet.Preprocess.from_plans("{plans}", "finer")(patchq.load_subjects("{raw}")[0])
""",
    "nnU-Net": """
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

plans, files = PlansManager("{plans}"), (["{raw}/imagesTr/case01_0000.nii.gz"], "{raw}/labelsTr/case01.nii.gz")
DefaultPreprocessor(False).run_case(*files, plans, plans.get_configuration("finer"), "{raw}/dataset.json")
""",
}


class OneLayer(torch.nn.Conv3d):
    def __init__(self, input_channels, num_classes, **_):
        super().__init__(input_channels, num_classes, 1)


def planned(scans: Scans, size: float) -> Path:
    """Plan and preprocess eight scans of a hippocampus's size. Return the folder of the raw scans."""
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    arrays = (scans.arrays(scaled(HIPPOCAMPUS, size), seed) for seed in range(8))
    folders.plan(scans.folder, [(image[None], label, np.eye(4)) for image, label in arrays])
    folders.preprocess(scans.folder)
    return scans.folder / "raw" / folders.NAME


def trainer(scans: Scans, size: float) -> list[Round]:
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    from patchq.nnunet.trainer import nnUNetTrainerPatchq

    planned(scans, size)
    loaders = (
        folders.trainer_for(kind, scans.folder).get_dataloaders()[0] for kind in (nnUNetTrainerPatchq, nnUNetTrainer)
    )
    return [lambda loader=loader: [next(loader)["data"].shape for _ in range(20)] for loader in loaders]


def predictor(scans: Scans, size: float) -> list[Round]:
    """From files to files, with a network that costs little. nnU-Net is fastest without its workers."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    from patchq.nnunet import Predictor

    inputs = [[str(file)] for file in sorted((planned(scans, size) / "imagesTr").iterdir())]
    network = {"network_class_name": f"{__name__}.OneLayer", "arch_kwargs": {}, "_kw_requires_import": []}
    folders.configure(scans.folder, "timed", architecture=network)
    (trained := folders.trainer_for(nnUNetTrainer, scans.folder, "timed")).enable_deep_supervision = False
    trained.initialize()
    model, stems = folders.save_model(trained), [str(scans.folder / f"labels{number}") for number in range(len(inputs))]
    theirs = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    theirs.initialize_from_trained_model_folder(str(model), [0])
    return [
        partial(
            Predictor(model, mirror=False, device="cpu").predict_files, inputs, [f"{stem}.nii.gz" for stem in stems]
        ),
        partial(theirs.predict_from_files_sequential, inputs, stems),
    ]


def first_preprocess(scans: Scans, size: float) -> list[Round]:
    """From a new Python with no compiled code to one preprocessed scan."""
    places = {"raw": planned(scans, size), "plans": folders.plans_file(scans.folder)}
    folders.configure(scans.folder, "finer", spacing=[0.9] * 3)
    return [in_a_new_python(scans.folder, "-c", one.format(**places), compiled=False) for one in FIRST_SCAN.values()]


FEATURES = {
    "trainer": Feature(trainer, "nnUNetTrainer"),
    "predictor": Feature(predictor, "nnUNetPredictor"),
    "first-preprocess": Feature(first_preprocess, "DefaultPreprocessor"),
}

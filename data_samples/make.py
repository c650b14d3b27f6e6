"""Make the sample subjects from the MNI152 template that nilearn ships: python data_samples/make.py"""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
import torchio as tio

HERE = Path(__file__).parent
SUBJECTS = 12


def template(kind: str) -> tio.ScalarImage:
    name = f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz"
    image = tio.ScalarImage(str(files("nilearn.datasets.data") / name))
    image.set_data(image.data.float() / image.data.max())
    return image


def main() -> None:
    torch.manual_seed(0)
    brain = tio.Resample(3, antialias=True)(tio.Subject({kind: template(kind) for kind in ("t1", "gm", "wm")}))
    vary = tio.Compose(
        [
            tio.RandomAffine(scales=0.08, degrees=8, translation=4),
            tio.RandomElasticDeformation(max_displacement=8),
            tio.RandomBiasField(0.15, include=["t1"]),
            tio.RandomGamma(0.2, include=["t1"]),
        ]
    )
    cases = []
    for number in range(1, SUBJECTS + 1):
        subject = vary(brain)
        t1, gm, wm = (subject[kind].data for kind in ("t1", "gm", "wm"))
        voxels = (t1 + 0.02 * torch.randn(t1.shape) * (t1 > 0.02)).clamp(min=0)
        made = {
            "image": tio.ScalarImage(tensor=(255 * voxels / voxels.max()).byte(), affine=subject.t1.affine),
            "label": tio.LabelMap(tensor=torch.stack([1 - gm - wm, gm, wm]).argmax(0).byte(), affine=subject.t1.affine),
        }
        cases.append({key: f"./{key}sTr/brain_{number:02}.nii.gz" for key in made})
        for key, image in made.items():
            (HERE / f"{key}sTr").mkdir(exist_ok=True)
            image.save(HERE / cases[-1][key])
        print(cases[-1]["image"], np.bincount(made["label"].numpy().ravel()))
    description = {
        "name": "MNI152 tissue samples",
        "description": "Deformed copies of one template, not scans of people. See README.md.",
        "licence": "See LICENSE in this folder.",
        "tensorImageSize": "3D",
        "modality": {"0": "T1"},
        "labels": {"0": "background", "1": "grey matter", "2": "white matter"},
        "numTraining": len(cases),
        "numTest": 0,
        "training": cases,
        "test": [],
    }
    (HERE / "dataset.json").write_text(json.dumps(description, indent=2) + "\n")


if __name__ == "__main__":
    main()

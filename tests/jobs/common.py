"""What the distributed jobs share. Each takes a folder, and writes one JSON line a record for each rank."""

import json
import multiprocessing
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import torchio as tio

multiprocessing.set_start_method("fork", force=True)  # The jobs give workers local functions, and have no main guard.

FOLDER = Path(sys.argv[1])
UNEVEN = [1, 2, 3, 4, 5, 6, 7, 20]


def note(rank, **record):
    with open(FOLDER / f"rank{rank}.jsonl", "a") as file:
        file.write(json.dumps(record) + "\n")


def dataset(counts, opened=lambda index: None):
    def read(path):
        opened(int(path.name.split(".")[0].split("_")[1]))
        return np.asarray(nib.load(path).dataobj)[None], np.eye(4)

    images = [tio.ScalarImage(FOLDER / f"image_{index}.nii.gz", reader=read) for index in range(len(counts))]
    subjects = [tio.Subject(image=image, index=i, num_samples=counts[i]) for i, image in enumerate(images)]
    return tio.SubjectsDataset(subjects)


def identities(batch):
    """The subject as its voxels tell it, and the place, of each patch."""
    subjects = (batch["image"]["data"].flatten(1)[:, 0] // 10_000).int().tolist()
    return [[subject, *start] for subject, start in zip(subjects, batch["location"][:, :3].tolist(), strict=True)]

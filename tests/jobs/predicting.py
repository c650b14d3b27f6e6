"""Predicts through a DDP wrapper with buffers, between training steps, and writes each result once."""

import torch
import torchio as tio
from predictions import neighbourly, scan

from patchq import predict


def write_predictions(folder):
    torch.set_num_threads(1)  # torchrun sets that only for several ranks.
    subjects = [scan((20 + 9 * index, 22, 30), seed=index) for index in range(5)]  # Each has its own number of windows.
    preprocess = tio.Compose([tio.Resample(2), tio.ZNormalization()])
    model = torch.nn.parallel.DistributedDataParallel(neighbourly().append(torch.nn.BatchNorm3d(3, momentum=0)))
    for name, count, output in [("labels", 5, "labels"), ("logits", 5, "logits"), ("lone", 1, "logits")]:
        model(torch.rand(2, 1, 4, 4, 4)).sum().backward()
        dataset, mirror = tio.SubjectsDataset(subjects[:count], preprocess), (0,) if count == 1 else ()
        for index, image in predict(model, dataset, 8, mirror=mirror, output=output, shard=True, num_workers=1):
            (path := folder / f"{name}_{index}.nii.gz").touch(exist_ok=False)
            image.save(path)
    model(torch.rand(2, 1, 4, 4, 4)).sum().backward()

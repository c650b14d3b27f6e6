"""Predicts through a DDP wrapper with buffers, between training steps, and writes each result once."""

import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torchio as tio
from common import FOLDER
from predictions import neighbourly

from patchq import predict

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
torch.set_num_threads(1)  # torchrun sets that only for several ranks.
subjects = [tio.Subject(image=tio.ScalarImage(FOLDER / f"image_{index}.nii.gz")) for index in range(5)]
preprocess = tio.Compose([tio.ToCanonical(), tio.Resample(2), tio.ZNormalization()])
model = torch.nn.parallel.DistributedDataParallel(neighbourly().append(torch.nn.BatchNorm3d(3, momentum=0)))

for name, count, output in [("labels", 5, "labels"), ("logits", 5, "logits"), ("lone", 1, "logits")]:
    model(torch.rand(2, 1, 4, 4, 4)).sum().backward()
    dataset, options = tio.SubjectsDataset(subjects[:count], preprocess), {"mirror": (0,)} if count == 1 else {}
    for index, image in predict(model, dataset, 8, output=output, shard=True, num_workers=1, **options):
        path = Path(sys.argv[2]) / f"{name}_{index}.nii.gz"
        path.touch(exist_ok=False)
        image.save(path)
model(torch.rand(2, 1, 4, 4, 4)).sum().backward()
dist.destroy_process_group()

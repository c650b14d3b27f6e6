"""Trains with each rank's batches on its own device, under the backend that is named, and notes what arrived."""

import datetime
import os
import sys

import torch
import torch.distributed as dist
import torchio as tio
from common import UNEVEN, dataset, identities, note
from ranks import end_the_job

from patchq import Queue, SubjectsLoader

backend = sys.argv[2]
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if backend == "nccl" else torch.device("cpu")
if backend == "nccl":
    torch.cuda.set_device(device)
dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv3d(1, 1, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), 1e-6)

# The workers are forked after the backend has started its threads.
with Queue(dataset(UNEVEN), 6, 4, tio.UniformSampler(32), shard=True, num_workers=1) as queue:
    for epoch in range(2):
        patches, devices = [], set()
        for batch in SubjectsLoader(queue, 2, device=device):
            model(batch["image"]["data"]).mean().backward()
            optimizer.step()
            patches += identities(batch)
            devices |= {str(batch["image"]["data"].device), str(batch["location"].device)}
        weights = [one.item() for one in model.parameters()]
        note(dist.get_rank(), case=backend, epoch=epoch, patches=patches, devices=list(devices), weights=weights)
del model  # If it outlives the process group, gloo can deadlock when it is freed.
end_the_job()

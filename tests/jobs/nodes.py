"""Trains from a bucket, as one of two nodes that have a cache each. It saves at every step, and resumes by itself."""

import datetime
import json
import os
import sys
import time

import torch
import torch.distributed as dist
import torchio as tio
from common import FOLDER, identities, note
from ranks import end_the_job

from patchq import Queue, SubjectsLoader, load_subjects

url, options, hangs_at = sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4])
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
rank, checkpoint = dist.get_rank(), FOLDER / "checkpoint.pt"
dataset = tio.SubjectsDataset(load_subjects(url, storage_options=options), tio.Clamp(out_min=0))
cache = {"cache_dir": FOLDER / f"cache{os.environ['GROUP_RANK']}", "cache_limit": "1MB"}
queue = Queue(dataset, 5, 3, tio.UniformSampler(4), num_workers=1, seed=0, shard=True, static=True, **cache)
loader = SubjectsLoader(queue, batch_size=2)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv3d(1, 1, 1))
optimizer, step = torch.optim.SGD(model.parameters(), 1e-12), 0
if checkpoint.exists():
    weights, position, step = torch.load(checkpoint)
    model.load_state_dict(weights)
    loader.load_state_dict(position)

for epoch in range(queue.epoch, 3):
    queue.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        model(batch["image"]["data"]).square().mean().backward()
        optimizer.step()
        note(rank, step=(step := step + 1), patches=identities(batch), weight=model.module.weight.item())
        position = loader.state_dict()
        if rank == 0:
            torch.save([model.state_dict(), position, step], checkpoint)
        dist.barrier()
        if step == hangs_at:
            (FOLDER / f"hangs{rank}").touch()
            time.sleep(200)
queue.close()
end_the_job()

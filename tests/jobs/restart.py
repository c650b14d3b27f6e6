"""Trains twice from one seed: unbroken, then with rank 1 killed in mid-epoch and restarted by torchrun."""

import datetime
import os
import signal

import torch
import torch.distributed as dist
import torchio as tio
from common import FOLDER, UNEVEN, dataset, note

from patchq import Queue, SubjectsLoader

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
limit = datetime.timedelta(seconds=60)
# The agent's store outlives an attempt, and still holds the dead ranks' addresses.
store, rank, size = next(dist.rendezvous("env://", timeout=limit))
dist.init_process_group(
    "gloo", store=dist.PrefixStore(f"try{attempt}", store), rank=rank, world_size=size, timeout=limit
)


def train(name):
    torch.manual_seed(0)
    model = torch.nn.Conv3d(1, 1, 3)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    queue = Queue(dataset(UNEVEN), 6, 4, tio.UniformSampler(4), num_workers=1, shard=True, seed=attempt)
    queue.subjects_dataset.set_transform(tio.RandomNoise(std=100))
    parts = {"model": model, "optimizer": optimizer, "loader": SubjectsLoader(queue, batch_size=2)}
    if (checkpoint := FOLDER / f"{name}.pt").exists():
        for key, state in torch.load(checkpoint).items():
            parts[key].load_state_dict(state)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for epoch in range(queue.epoch, 3):
        queue.set_epoch(epoch)
        for step, batch in enumerate(parts["loader"]):
            optimizer.zero_grad()
            parallel(batch["image"]["data"] / 1e4).square().mean().backward()
            if (name, attempt, rank, epoch, step) == ("broken", 0, 1, 1, 7):
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
            if rank == 0 and step % 5 == 0:
                torch.save({key: part.state_dict() for key, part in parts.items()}, checkpoint)
    note(rank, case=name, attempt=attempt, weights=model.weight.flatten().tolist())


if not attempt:
    train("unbroken")
train("broken")
dist.destroy_process_group()

"""Trains under DistributedDataParallel in several set-ups, and notes what each rank served and opened."""

import datetime

import torch
import torch.distributed as dist
import torchio as tio
from common import UNEVEN, dataset, identities, note
from ranks import end_the_job
from torch.utils.data import DistributedSampler

from patchq import Queue, ShardSampler, SubjectsLoader

early = Queue(dataset(UNEVEN), 6, 4, tio.UniformSampler(4), shard=True, num_workers=1)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv3d(1, 1, 1))


def train(case, queue, loader_class=SubjectsLoader, peek=False):
    loader = loader_class(queue, batch_size=2)
    for _ in range(3):
        if peek and rank == 0:
            queue[0], next(iter(loader))
        patches = []
        for batch in loader:
            model(batch["image"]["data"]).mean().backward()
            patches += identities(batch)
        note(rank, case=case, epoch=queue.epoch, patches=patches, lengths=[queue.num_subjects, len(queue)])
    queue.close()


def queue_of(case, counts, sampler=None, **options):
    subjects = dataset(counts, lambda index: note(rank, case=f"{case} opened", index=index))
    return Queue(subjects, 6, 4, tio.UniformSampler(4), sampler and sampler(subjects), seed=rank, **options)


train("sampler", queue_of("sampler", [4] * 10, DistributedSampler))
train("peek", queue_of("peek", [4] * 12, DistributedSampler, num_workers=1), tio.SubjectsLoader, peek=True)
train("static", queue_of("static", [4] * 12, lambda s: ShardSampler(s, static=True), num_workers=1))
train("shard", early, peek=True)
train("pad", queue_of("pad", UNEVEN, DistributedSampler, uneven="pad"))
train("drop", queue_of("drop", UNEVEN, ShardSampler, uneven="drop"))
end_the_job()

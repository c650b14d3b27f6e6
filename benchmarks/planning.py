"""The cost of sharding and planning at scale: python -m benchmarks.planning"""

import collections
import multiprocessing
import re
import time
import timeit
from functools import partial
from pathlib import Path

import torch
import torchio as tio
from torch.utils.data import DistributedSampler

from patchq import Queue, ShardSampler, World
from patchq.testing import assert_even_epoch


def peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def one_epoch(kind: type) -> tuple[float, int]:
    collections.deque(kind(range(100_000), 64, 3), 0)  # Pages the code in.
    Path("/proc/self/clear_refs").write_text("5")
    before, began = peak_bytes(), time.perf_counter()
    collections.deque(kind(range(10_000_000), 64, 3), 0)
    return time.perf_counter() - began, max(4096, peak_bytes() - before)


def main() -> None:
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        (slow, large), (fast, small) = pool.map(one_epoch, [DistributedSampler, ShardSampler], chunksize=1)
    print("10 million items on 64 ranks")
    print(f"  DistributedSampler {slow * 1e3:.0f} ms, {large / 2**20:.0f} MiB")
    print(f"  ShardSampler {fast * 1e3:.0f} ms (1/{slow / fast:.0f}), {small / 2**20:.1f} MiB (1/{large / small:.0f})")

    image = tio.ScalarImage(tensor=torch.zeros(1, 2, 2, 2))
    dataset = tio.SubjectsDataset([tio.Subject(image=image) for _ in range(100_000)])
    theirs = tio.Queue(dataset, 32, 8, tio.UniformSampler(1), start_background=False)
    weights = torch.rand(100_000, generator=torch.Generator().manual_seed(0))

    def queue(**options: object) -> Queue:
        return Queue(dataset, 32, 8, tio.UniformSampler(1), shard=World(5, 1024), **options)

    def plan_next(queue: Queue, reweigh: bool = False) -> None:
        queue.set_epoch(queue.epoch + 1)
        if reweigh:
            queue.subject_weights = weights.roll(queue.epoch)
        queue.plan()

    plain, weighted, late = queue(), queue(subject_weights=weights), queue(subject_weights=weights)
    late.set_epoch(10**12)
    fixed = {length: queue(subject_weights=weights, patches_per_epoch=length) for length in (1024, 512_000)}
    calls = {
        "len(tio.Queue)": theirs.__len__,
        "a new epoch's plan": partial(plan_next, plain),
        "len()": plain.__len__,
        "a weighted epoch's plan": partial(plan_next, weighted),
        "with new weights each time": partial(plan_next, weighted, reweigh=True),
        "at epoch 10**12": partial(plan_next, late),
        **{f"of {length:,} patches": partial(plan_next, one) for length, one in fixed.items()},
    }
    print("100,000 subjects on 1,024 ranks")
    for name, call in calls.items():
        print(f"  {name} {min(timeit.repeat(call, number=3, repeat=3)) / 3 * 1e3:.3f} ms")

    few = tio.SubjectsDataset(dataset.dry_iter()[:5000])
    began = time.perf_counter()
    assert_even_epoch(lambda *_: Queue(few, 32, 8, tio.UniformSampler(1), shard=True), 512)
    print(f"assert_even_epoch, 5,000 subjects on 512 ranks {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()

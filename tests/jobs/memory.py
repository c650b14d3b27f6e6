"""Print how much a full buffer adds to the memory of the process that holds it, and the queue's own bound."""

import gc
import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch
import torchio as tio
from helpers import AFFINE, make_queue, make_subjects, worker_pids

from patchq import SubjectsLoader


def same(patch):
    return patch


TEMPLATE = tio.ScalarImage(tensor=torch.zeros(1, 100, 100, 100), affine=AFFINE)
CASES = {
    "large": (
        200,
        150,
        make_subjects(100, shape=(40,) * 3),
        {"samples_per_volume": 8, "sampler": tio.UniformSampler(38)},
    ),
    "tiny": (40_000, 50, 50, {"samples_per_volume": 1000}),
    "transformed": (1500, 50, 10, {"samples_per_volume": 200, "patch_transform": same}),
    "template": (60, 10, 40, {"samples_per_volume": 2, "transform": tio.Resample(TEMPLATE)}),
}


def used(queue):
    """Its private memory, and all the shared memory."""
    process = Path("/proc", str(worker_pids()[0] if queue.num_workers else os.getpid()))
    status = dict(line.split()[:2] for line in (process / "status").read_text().splitlines() if line.startswith("Rss"))
    slots = [link.stat().st_blocks for link in (process / "fd").iterdir() if "patchq-slots" in os.path.realpath(link)]
    return 1024 * (int(status["RssAnon:"]) + int(status["RssShmem:"])) + 512 * sum(slots)


def peak(max_length, steps, subjects, options):
    with make_queue(subjects, max_length, num_workers=int(sys.argv[1]), **options) as queue:
        most = 0
        for step, _ in enumerate(itertools.islice(SubjectsLoader(queue, 4), steps)):
            time.sleep(0.3 if step == 1 else 0)
            most = max(most, used(queue))
        return most, queue.get_max_memory()


gc.set_threshold(700)  # Python's default, which sitecustomize.py has raised.
for name, (max_length, *rest) in CASES.items():
    if not os.fork():  # Memory that one case has freed would hide the next one's.
        (base, _), (most, bound) = peak(1, *rest), peak(max_length, *rest)
        print(json.dumps([name, most - base, bound]), flush=True)
        os._exit(0)
    os.wait()

"""Run a function on the ranks of a real gloo process group. The ranks are forked, so a job starts at once."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import free_port
from torch.nn.parallel import DistributedDataParallel

from patchq import PatchqError


def on_ranks(work, size=2, *, joined=True):
    """Return what `work(rank)` gives on each rank. If a rank raises an error of patchq's, that is raised here.

    Unless the ranks are `joined`, `work` must make the group, as a framework does.
    """
    with tempfile.TemporaryDirectory() as folder:
        arguments = (work, size, free_port(), Path(folder), joined)
        ranks = [multiprocessing.get_context("fork").Process(target=_run, args=(n, *arguments)) for n in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
        files = [Path(folder, str(rank)) for rank in range(size)]
        assert all(file.exists() for file in files), "A rank hung."
        results = [pickle.loads(file.read_bytes()) for file in files]
    for kind in (PatchqError, AssertionError):  # A refusal on one rank breaks the others' connections.
        for error in (result for result in results if isinstance(result, kind)):
            raise error
    return results


def _run(rank, work, size, port, folder, joined):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.chdir(folder)
    torch.set_num_threads(1)
    try:
        if joined:
            dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
        result = work(rank)
        dist.barrier()
        dist.destroy_process_group()
    except PatchqError as error:
        result = error
    except BaseException:
        result = AssertionError(traceback.format_exc())
    (folder / str(rank)).write_bytes(pickle.dumps(result))


def trained_on(batches):
    """Take a step of DistributedDataParallel for each batch, and return the batches."""
    model, seen = DistributedDataParallel(torch.nn.Linear(1, 1)), []
    for batch in batches:
        model(torch.ones(1)).sum().backward()
        seen.append(batch)
    return seen


def subjects_in(*runs):
    """Count each subject's patches in these lists of batches."""
    return Counter(int(index) for batches in runs for batch in batches for index in batch["index"])

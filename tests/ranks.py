"""Run a function on the ranks of a real gloo process group. The ranks are forked, so a job starts at once."""

import datetime
import gc
import multiprocessing
import os
import pickle
import tempfile
import threading
import traceback
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import LOOPBACK, free_port
from torch.nn.parallel import DistributedDataParallel
from tqdm import TMonitor

from patchq import PatchqError

_ended_groups = []
"""Gloo can deadlock if a DistributedDataParallel is freed with the last reference to its group. This keeps another."""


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
    os.environ.update(LOOPBACK, CUDA_VISIBLE_DEVICES="")
    os.chdir(folder)
    torch.set_num_threads(1)
    try:
        if joined:
            dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
        result = work(rank)
        dist.barrier()
        end_the_job()
    except PatchqError as error:
        result = error
    except BaseException:
        result = AssertionError(traceback.format_exc())
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    if dist.is_initialized():
        dist.destroy_process_group()


def end_the_job(seconds=20):
    """End the process group, and fail if a thread is still alive. Every rank of every job calls this last.

    Gloo aborts the process if one of its threads is still at work when Python ends.
    """
    if dist.is_initialized():
        if multiprocessing.parent_process():  # A forked rank ends without freeing anything.
            _ended_groups.append(dist.group.WORLD)
        dist.destroy_process_group()
    if _other_threads():
        gc.collect()  # A helper thread ends when its owner is freed.
    for thread in _other_threads():
        thread.join(seconds)
    assert not _other_threads(), f"These threads outlive the job: {_other_threads()}"


def _other_threads():
    """tqdm keeps one thread until Python ends, and fsspec keeps those of its event loop."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    return [one for one in others if not (isinstance(one, TMonitor) or one.name.startswith(("fsspecIO", "asyncio_")))]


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

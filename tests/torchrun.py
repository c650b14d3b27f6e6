"""Run a script under torchrun, on 127.0.0.1.

A cold job is the command that users type. In a warm one, torchrun and its ranks are forked from this process, and so
import nothing again. That saves several seconds for each rank.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch
import torchio as tio
from helpers import LOOPBACK, free_port, kill_children, make_queue, python
from torch.distributed import run

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def cold_job(ranks, script, *arguments, **options):
    """Return the job's output."""
    return python("-m", "torch.distributed.run", *_placement(ranks), script, *arguments, **options)


def warm_job(ranks, script, *arguments, **options):
    """Return the job's output."""
    with running_warm(ranks, script, *arguments, **options) as job:
        return job.finish()


class Job:
    def __init__(self, agent, log):
        self.agent, self.log = agent, log

    def finish(self, seconds=200):
        self.agent.join(seconds)
        output = self.log.read_text("utf-8")
        assert self.agent.exitcode == 0, output
        return output


@contextlib.contextmanager
def running_warm(ranks, script, *arguments, launch=(), port=None, env=None, cwd="."):
    """A job on the CPU that is ended when the block is left. `launch` has further options for torchrun."""
    _load_what_ranks_need()
    command = [*_placement(ranks, port), *launch, "--run-path", "--start-method", "fork", script, *arguments]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "output")
        given = list(map(str, command)), Path(script).parent, env or {}, cwd, log
        (agent := multiprocessing.get_context("fork").Process(target=_be_the_agent, args=given)).start()
        try:
            yield Job(agent, log)
        finally:
            if agent.is_alive():
                kill_children(agent.pid)
            agent.kill()
            agent.join()


def _placement(ranks, port=None):
    address = ("--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", port or free_port())
    return "--nproc-per-node", ranks, *address


@functools.cache
def _load_what_ranks_need():
    importlib.import_module("torch._dynamo")  # Every optimizer imports it.
    list(make_queue(1, patch_transform=tio.RandomAffine()))  # This starts Numba.


def _be_the_agent(command, scripts_folder, env, cwd, log):
    sys.stdout = sys.stderr = open(log, "a", buffering=1, encoding="utf-8")  # noqa: SIM115
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    os.environ.update(LOOPBACK | NO_GPU | env)
    os.chdir(cwd)
    sys.path.insert(0, str(scripts_folder))
    torch.set_num_threads(1)  # Its threads do not survive a fork.
    run.main(command)

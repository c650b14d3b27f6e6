"""Read this process's rank from the job's launcher: torchrun, `mpirun` or Slurm's `srun`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

import torch.distributed as dist

from patchq.core.errors import ArgumentError

# Slurm numbers its batch, external and interactive pseudo-steps from here up.
_SLURM_PSEUDO_STEPS = 0xFFFFFFF0


def rank_and_size() -> tuple[int, int]:
    """Return this process's rank and the number of ranks, from the process group or else from the environment."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    for rank, size in _launchers():
        if os.environ.get(rank) and os.environ.get(size):
            return _variable(rank), _variable(size)
    return 0, 1


def ranks_on_node() -> int:
    """Return the number of ranks that share this machine's memory, as far as the launcher tells."""
    names = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"]
    for name in names if _in_interactive_shell() else [*names, "SLURM_STEP_TASKS_PER_NODE"]:
        if found := re.match(r"\d+", os.environ.get(name, "")):  # Slurm writes "4(x2),3".
            return max(1, int(found.group()))
    # Lightning's launcher sets neither, but node 0 of a job on one machine holds every rank.
    return max(1, rank_and_size()[1]) if os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost") else 1


def _launchers() -> Iterator[tuple[str, str]]:
    """Yield the names of the rank and size variables. The innermost launcher is first, as `srun` may start `mpirun`."""
    yield "RANK", "WORLD_SIZE"
    yield "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"
    yield "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"
    if "MPI_LOCALNRANKS" in os.environ:  # MPICH and Intel MPI. Slurm may set their other variables for any step.
        yield "PMI_RANK", "PMI_SIZE"
    if _in_interactive_shell():
        return
    yield "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process.
    if (step := os.environ.get("SLURM_STEP_ID", "")).isdigit() and int(step) < _SLURM_PSEUDO_STEPS:
        yield "SLURM_PROCID", "SLURM_NTASKS"


def _in_interactive_shell() -> bool:
    """Tell whether this process runs in a shell from `srun --pty`, and so is alone.

    `srun -n 8 --pty bash` is a step of 8 tasks, but only the first has the terminal and runs a command. A step that is
    started from that shell inherits its variables, but its tasks have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    task = os.environ.get("SLURM_TASK_PID")
    try:
        return task != str(os.getpid()) and os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:
        return True


def _variable(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ArgumentError(f"The variable {name} must be an integer, not {os.environ[name]!r}.") from None

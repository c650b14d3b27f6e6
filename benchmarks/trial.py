"""One contestant on one workload, in a process of its own. Prints one line of JSON."""

import contextlib
import importlib
import itertools
import json
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil
import torch

from benchmarks.contestants import CONTESTANTS, Epoch, nnunet_preprocess
from benchmarks.memory import family
from benchmarks.pinning import copying_for_pinning
from benchmarks.workloads import WORKLOADS, Workload, volumes

WAIT_SECONDS = 12
LIBRARIES = {"patchq": "patchq", "MONAI": "monai", "nnU-Net": "nnunetv2.training.dataloading.data_loader"}


class Timing(NamedTuple):
    """One epoch. A wait runs from asking for a batch to having it, and includes dropping the one before."""

    seconds: float
    waits: list[float]
    cpu: list[float]
    """The CPU time of the trainer's process, with all its threads, for each step."""

    def after(self, steps: int, work: Workload) -> "Timing":
        spent = sum(self.waits[:steps]) + steps * work.step
        return Timing(self.seconds - spent, self.waits[steps:], self.cpu[steps:])


def bytes_read() -> int:
    return sum(process.io_counters().read_bytes for process in family(os.getpid()))


def run_epoch(epoch: Epoch, work: Workload) -> Timing:
    began = asked = time.perf_counter()
    waits, cpu = [], [time.process_time()]
    for images in epoch():
        waits.append(time.perf_counter() - asked)
        assert tuple(images.shape) == (work.batch, work.channels, *work.patch)
        if work.step:
            time.sleep(work.step)
        cpu.append(time.process_time())
        asked = time.perf_counter()
    waits[-1] += time.perf_counter() - asked
    assert len(waits) * work.batch == work.subjects * work.per_volume
    return Timing(time.perf_counter() - began, waits, [b - a for a, b in itertools.pairwise(cpu)])


def summary(timed: list[Timing], work: Workload) -> dict:
    seconds, steps = sum(one.seconds for one in timed), sum(len(one.waits) for one in timed)
    waited, cpu = sum(sum(one.waits) for one in timed), sum(sum(one.cpu) for one in timed)
    return {"rate": steps * work.batch / seconds, "waited": waited / seconds, "cpu": cpu / steps}


def evict(scratch: Path) -> None:
    for path in scratch.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warmed_up(make: Callable[[], Epoch], work: Workload) -> tuple[Epoch, dict]:
    began = time.perf_counter()
    epoch = make()
    set_up = time.perf_counter() - began
    first = run_epoch(epoch, work)
    return epoch, {"first batch": set_up + first.waits[0], "first epoch": set_up + first.seconds}


def waits(make: Callable[[], Epoch], work: Workload) -> dict:
    (epoch, figures), timed = warmed_up(make, work), []
    while sum(one.seconds for one in timed) < WAIT_SECONDS:
        timed.append(run_epoch(epoch, work))
    return summary(timed, work) | figures


def run_laps(make: Callable[[], Epoch], work: Workload, scratch: Path, laps: str) -> NoReturn:
    """Print the first epoch's figures, and then note the end of each further one until killed."""
    epoch, figures = warmed_up(make, work)
    # A first epoch that filled a cache says little of the next.
    figures["epoch"] = run_epoch(epoch, work).seconds if disk_use(scratch) else figures["first epoch"]
    os.sync()
    with open(laps, "w", buffering=1) as file:
        print(json.dumps(figures | {"disk": disk_use(scratch)}), flush=True)
        while True:
            run_epoch(epoch, work)
            print(time.monotonic(), file=file)


def disk_use(scratch: Path) -> int:
    return sum(path.stat().st_size for path in scratch.iterdir())


def cold(make: Callable[[], Epoch], work: Workload, scratch: Path) -> dict:
    """Mapped pages cannot be evicted, so each epoch runs in a fork that has mapped none. The first fills the cache."""
    timed, read = [], []
    for _ in range(4):
        evict(scratch)
        reader, writer = os.pipe()
        if not (child := os.fork()):
            epoch, before = make(), bytes_read()
            os.write(writer, json.dumps([run_epoch(epoch, work), bytes_read() - before]).encode())
            leave()
        os.close(writer)
        os.waitpid(child, 0)
        time.sleep(0.5)  # For its children to go too.
        timing, count = json.loads(os.read(reader, 1 << 16))
        timed.append(Timing(*timing))
        read.append(count)
    timed = timed[1:]
    figures = {
        "first batch": sum(one.waits[0] for one in timed) / 3,
        "read": sum(read[1:]) / 3 / (work.subjects * work.per_volume),
    }
    if not work.step:
        return summary(timed, work) | figures
    # Each fork starts its workers and fills its buffer anew, which a job does once. That wait is shown by itself.
    filled = work.max_length // work.batch
    figures["start-up"] = sum(sum(one.waits[:filled]) for one in timed) / 3
    figures["waited from the second batch"] = summary([one.after(1, work) for one in timed], work)["waited"]
    return summary([one.after(filled, work) for one in timed], work) | figures


def main(name: str, contestant: str, workers: str, data: str, folder: str, laps: str = "") -> None:
    warnings.simplefilter("ignore")
    work, scratch = WORKLOADS[name], Path(folder)
    pairs = volumes(Path(data), work)
    if workers == "preprocess":
        return nnunet_preprocess(pairs, work, scratch)
    contestant, _, commit = contestant.partition(" at ")
    if commit:
        sys.path.insert(0, str(Path(data, commit)))
    library = importlib.import_module(LIBRARIES.get(contestant.split()[0].strip(","), "torchio"))  # Not timed.
    if "compressed" in contestant:
        importlib.import_module("blosc2")
    assert commit in library.__file__

    def make() -> Epoch:
        return CONTESTANTS[contestant](pairs, work, int(workers), scratch)

    if laps:
        run_laps(make, work, scratch, laps)
    with copying_for_pinning() if work.pinned and not torch.cuda.is_available() else contextlib.nullcontext():
        result = cold(make, work, scratch) if work.evict else waits(make, work)
    print(json.dumps(result | {"disk": disk_use(scratch)}), flush=True)
    leave()


def leave() -> None:
    """End without waiting for any contestant's workers."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A DataLoader raises from its handler.
    for process in family(os.getpid())[1:]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])

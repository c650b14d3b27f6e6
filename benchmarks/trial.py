"""One contestant on one workload, in a process of its own. Prints one line of JSON."""

import importlib
import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path

from benchmarks.contestants import CONTESTANTS, Epoch, nnunet_preprocess
from benchmarks.memory import family
from benchmarks.workloads import BATCH, PATCH, PER_VOLUME, WORKLOADS, Workload, volumes

SECONDS = 4
LIBRARIES = {"patchq": "patchq", "MONAI": "monai", "nnU-Net": "nnunetv2.training.dataloading.data_loader"}


def bytes_read() -> int:
    return sum(process.io_counters().read_bytes for process in family(os.getpid()))


def run_epoch(epoch: Epoch, work: Workload) -> tuple[float, float, float]:
    """The seconds in all, to the first batch, and spent waiting."""
    began = asked = time.perf_counter()
    waits = []
    for images in epoch():
        waits.append(time.perf_counter() - asked)
        assert tuple(images.shape) == (BATCH, 1, PATCH, PATCH, PATCH)
        if work.step:
            time.sleep(work.step)
        asked = time.perf_counter()
    assert len(waits) * BATCH == work.subjects * PER_VOLUME
    return time.perf_counter() - began, waits[0], sum(waits)


def evict(scratch: Path) -> None:
    for path in scratch.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(name: str, contestant: str, workers: str, data: str, folder: str) -> None:
    warnings.simplefilter("ignore")
    work, scratch = WORKLOADS[name], Path(folder)
    pairs, patches = volumes(Path(data), work), work.subjects * PER_VOLUME
    if workers == "preprocess":
        return nnunet_preprocess(pairs, work, scratch)
    importlib.import_module(LIBRARIES.get(contestant.split()[0], "torchio"))  # Imports are not timed.
    if work.evict:
        # Mapped pages cannot be evicted, so each epoch runs in a fork that has mapped none.
        times, read = [], 0
        for turn in range(4):
            evict(scratch)
            reader, writer = os.pipe()
            if not (child := os.fork()):
                epoch = CONTESTANTS[contestant](pairs, work, int(workers), scratch)
                before = bytes_read()
                os.write(writer, json.dumps([run_epoch(epoch, work)[0], bytes_read() - before]).encode())
                leave()
            os.close(writer)
            os.waitpid(child, 0)
            seconds, count = json.loads(os.read(reader, 1024))
            if turn:
                times, read = [*times, seconds], read + count
        result = {"rate": patches * len(times) / sum(times), "read": read / len(times) / patches}
    else:
        began = time.perf_counter()
        epoch = CONTESTANTS[contestant](pairs, work, int(workers), scratch)
        set_up = time.perf_counter() - began
        warm_up, first_batch, _ = run_epoch(epoch, work)
        print("timing", flush=True)
        timed = [run_epoch(epoch, work)]
        while sum(seconds for seconds, _, _ in timed) < (6 if work.step else SECONDS):
            timed.append(run_epoch(epoch, work))
        seconds, _, waited = map(sum, zip(*timed, strict=True))
        result = {"rate": patches * len(timed) / seconds, "waited": waited / seconds}
        result |= {"first batch": set_up + first_batch, "first epoch": set_up + warm_up}
        print("timed", flush=True)
        began = time.perf_counter()
        while time.perf_counter() - began < 2 and timed[0][0] < SECONDS:
            run_epoch(epoch, work)
    print(json.dumps(result | {"disk": sum(path.stat().st_size for path in scratch.iterdir())}), flush=True)
    leave()


def leave() -> None:
    """End without waiting for any contestant's workers."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A DataLoader raises from its handler.
    for process in family(os.getpid())[1:]:
        process.kill()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])

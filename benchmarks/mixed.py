"""Two cached sources in a `MixedLoader`, beside one queue with the same rows in a batch: python -m benchmarks.mixed"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torchio as tio

import patchq
from benchmarks.contestants import composed, torchio_parts
from benchmarks.workloads import WORKLOADS, volumes

WORK = WORKLOADS["cached"]
ROWS = 2
"""From each source. The short source has three such batches in an epoch."""
TURNS, TURN_SECONDS = 9, 0.5
STEP_SECONDS, STEPS = 0.1, 120


def loaders(data: Path, cache: Path, workers: int) -> dict:
    """Both have `workers` in all, and a buffer of 16 batches."""
    subjects, steps, _, sampler = torchio_parts(volumes(data, WORK), WORK)

    def queue(own: list, each: int, parts: int) -> patchq.Queue:
        dataset, length = tio.SubjectsDataset(own, composed(steps)), 32 * ROWS // parts
        return patchq.Queue(dataset, length, each, sampler, num_workers=workers // parts, cache_dir=cache)

    def mix(**options: bool) -> patchq.MixedLoader:
        queues = {"short": queue(subjects[:1], 3 * ROWS, 2), "long": queue(subjects[1:], WORK.per_volume, 2)}
        return patchq.MixedLoader(queues, ROWS, **options)

    (single := queue(subjects, WORK.per_volume, 1)).prepare()
    return {"one queue": patchq.SubjectsLoader(single, 2 * ROWS), "mixed": mix(), "merged": mix(merge=True)}


def endless(loader: object) -> object:
    steps = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in itertools.islice(steps, 70):
        pass
    return steps


def rate(steps: object) -> float:
    began = time.perf_counter()
    for count, _ in enumerate(steps, 1):
        if (seconds := time.perf_counter() - began) > TURN_SECONDS:
            return count * 2 * ROWS / seconds


def waited(steps: object) -> float:
    waits = 0.0
    began = asked = time.perf_counter()
    for _ in itertools.islice(steps, STEPS):
        waits += time.perf_counter() - asked
        time.sleep(STEP_SECONDS)
        asked = time.perf_counter()
    return waits / (asked - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="keep the volumes here for the next run")
    args, best = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        for workers in (0, 2):
            streams = {
                name: endless(one)
                for name, one in loaders(args.data or Path(folder), Path(folder, "cache"), workers).items()
            }
            turns = [list(map(rate, streams.values())) for _ in range(TURNS)]
            for (name, steps), rates in zip(streams.items(), zip(*turns, strict=True), strict=True):
                best[name] = max(best.get(name, 0), median := statistics.median(rates))
                wait = f" | waited {waited(steps):.2%}" if workers else ""
                print(f"{name} | {workers} workers | {median:.0f} patches a second{wait}", flush=True)
    print("Over one queue:", *(f"{name} {best[name] / best['one queue']:.2f}" for name in ("mixed", "merged")))


if __name__ == "__main__":
    main()

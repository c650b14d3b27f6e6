"""A long run with workers killed at random, and the cost of more subjects: python -m benchmarks.soak"""

import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
import torchio as tio

from benchmarks.memory import memory_of
from patchq import Queue, SubjectsLoader

EPOCHS, SUBJECTS, PER_VOLUME, WARM_UP = 200, 50, 20, 20


def make_loader(folder: Path, count: int) -> SubjectsLoader:
    subjects = []
    for index in range(count):
        if not (path := folder / f"{index}.nii.gz").exists():
            nib.save(nib.Nifti1Image(np.full((48, 48, 48), index, np.int16), np.eye(4)), path)
        subjects.append(tio.Subject(image=tio.ScalarImage(path)))
    return SubjectsLoader(Queue(subjects, 100, PER_VOLUME, tio.UniformSampler(24), num_workers=2, seed=0), 10)


def run_epoch(loader: SubjectsLoader, kill_at: int = -1) -> int:
    """Checks each subject's count by its voxels, and returns the number of workers killed."""
    served, kills = Counter(), 0
    for step, batch in enumerate(loader):
        served.update(batch["image"]["data"][:, 0, -1, -1, -1].tolist())
        if step == kill_at:
            random.choice(psutil.Process().children(recursive=True)).kill()  # A worker, or the batch process.
            kills += 1
    assert served == dict.fromkeys(range(loader.dataset.num_subjects), PER_VOLUME)
    return kills


def soak(folder: Path) -> None:
    loader, samples, kills = make_loader(folder, SUBJECTS), [], 0
    for _ in range(EPOCHS):
        kills += run_epoch(loader, random.randrange(2 * len(loader)))
        samples.append((memory_of(os.getpid()).total, psutil.Process().num_fds()))
    loader.dataset.close()
    # A new worker shares more pages with the trainer than an old one, so compare medians.
    early, late = (statistics.median(m for m, _ in part) for part in (samples[WARM_UP:][:40], samples[-40:]))
    print(f"{EPOCHS * SUBJECTS * PER_VOLUME:,} patches in {EPOCHS} exact epochs, with {kills} processes killed")
    print(f"  memory {early / 2**20:.1f} MiB after warm-up, {late / 2**20:.1f} at the end ({late / early - 1:+.2%})")
    print(f"  descriptors {sorted({count for _, count in samples})}")


def measure(folder: Path, count: int, results: multiprocessing.SimpleQueue) -> None:
    loader = make_loader(folder, count)
    run_epoch(loader)
    began = time.perf_counter()
    for _ in range(epochs := 10 * SUBJECTS // count):
        run_epoch(loader)
    results.put(((time.perf_counter() - began) / (epochs * count * PER_VOLUME), memory_of(os.getpid()).total))
    loader.dataset.close()


def scale(folder: Path) -> None:
    context, figures = multiprocessing.get_context("fork"), {SUBJECTS: [], 10 * SUBJECTS: []}
    for count in [*figures] * 3:
        process = context.Process(target=measure, args=(folder, count, results := context.SimpleQueue()))
        process.start()
        process.join()
        figures[count].append(results.get())
    for count, runs in figures.items():
        seconds, memory = map(statistics.median, zip(*runs, strict=True))
        print(f"{count} subjects: {seconds * 1e3:.3f} ms a patch, {memory / 2**20:.1f} MiB")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    random.seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        soak(Path(temporary))
        scale(Path(temporary))

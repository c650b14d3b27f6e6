"""Each of the tutorial's steps on one core, in TorchIO and through its fast form: python -m benchmarks.steps"""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import SimpleITK as sitk
import torch
import torchio as tio

from benchmarks.contestants import torchio_parts
from benchmarks.workloads import WORKLOADS, volumes
from patchq.transforms.step_runner import StepRunner
from patchq.transforms.steps import leaf_steps

REPEATS = 3


def fast(step: tio.Transform, subject: tio.Subject) -> tio.Subject:
    (run := StepRunner(subject)).apply(step)
    return run.subject()


def seconds(apply: Callable[[tio.Subject], tio.Subject], subject: tio.Subject, seed: int) -> float:
    own = copy.deepcopy(subject)
    torch.manual_seed(seed)
    began = time.perf_counter()
    apply(own)
    return time.perf_counter() - began


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    work = replace(WORKLOADS["tutorial"], subjects=2)
    (subject, _), steps, _, _ = torchio_parts(volumes(folder, work), work)
    subject.load()
    print("step | TorchIO ms | patchq ms")
    for step in leaf_steps(tio.Compose(steps)):
        step.probability = step.flip_probability = 1
        result = fast(step, copy.deepcopy(subject))  # This also compiles what the step needs.
        runs = [[seconds(way, subject, seed) for way in (step, partial(fast, step))] for seed in range(REPEATS)]
        print(" | ".join([step.name, *(f"{statistics.median(times) * 1e3:.0f}" for times in zip(*runs, strict=True))]))
        subject = result


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

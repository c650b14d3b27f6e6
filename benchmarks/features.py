"""Each feature beside its peer, on a small input and one ten times as large: python -m benchmarks.features [NAME ...]

The figures are CPU time on one thread, with that of any child process. The two sides take turns.
"""

import argparse
import contextlib
import io
import os
import resource
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import SimpleITK as sitk
import threadpoolctl
import torch

from benchmarks import feature_nnunet, feature_work
from benchmarks.feature_work import STEP_NAMES, Round
from benchmarks.scans import Scans

FEATURES = feature_work.FEATURES | feature_nnunet.FEATURES
TURNS, TURN_SECONDS, ENOUGH_SECONDS = 5, 0.1, 4


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def turn(work: Round) -> float:
    """Return the CPU seconds of one round."""
    began, rounds = cpu_seconds(), 0
    while (spent := cpu_seconds() - began) < TURN_SECONDS:
        work()
        rounds += 1
    return spent / rounds


def race(sides: list[Round]) -> list[float]:
    """Return each side's median seconds. A first round compiles the kernels and fills the caches, and is not timed."""
    for work in sides:
        work()
    turns = []
    while len(turns) < (3 if sum(map(sum, turns)) > ENOUGH_SECONDS else TURNS):
        turns.append([turn(work) for work in sides])
    return list(map(statistics.median, zip(*turns, strict=True)))


def run(name: str, scans: Scans, large: bool) -> float | None:
    """Print a feature's row, and return its ratio on the input that it is named for."""
    feature, times = FEATURES[name], {}
    for size in sorted([feature.size, feature.other_size] if large else [feature.size]):
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stderr(quiet := io.StringIO()),
            contextlib.redirect_stdout(quiet),
        ):
            times[size] = race(feature.sides(scans.into(Path(folder)), size))
    cells = [
        f"{size:g}: {ours * 1e3:.4g} ms" + "".join(f", {one * 1e3:.4g} ms ({one / ours:.2f}×)" for one in theirs)
        for size, (ours, *theirs) in times.items()
    ]
    growth = [f"{times[max(times)][0] / times[min(times)][0]:.1f}"] if len(times) > 1 else []
    print(" | ".join([name, feature.peer or "none", *cells, *growth]), flush=True)
    ours, *theirs = times[feature.size]
    return theirs[0] / ours if theirs else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of other-steps, {', '.join(FEATURES)}")
    parser.add_argument("--hippocampus", type=Path, help="Decathlon's Task04. Otherwise parts of a head stand for it.")
    parser.add_argument("--one-size", action="store_true", help="leave out each feature's second input")
    args = parser.parse_args()
    names = [one for name in args.names or FEATURES for one in (STEP_NAMES if name == "other-steps" else [name])]
    if unknown := set(names) - set(FEATURES):
        parser.error(f"unknown features: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # As after pip, a new Python finds its modules compiled.
    os.environ.update(OMP_NUM_THREADS="1", ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS="1")
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    print("feature | peer | each size: patchq, the peer (ratio) | patchq's growth at ten times the size")
    with tempfile.TemporaryDirectory() as folder:
        scans = Scans.of_the_template(Path(folder), args.hippocampus)
        ratios = {name: run(name, scans, not args.one_size) for name in names}
    if ratios.keys() >= set(STEP_NAMES):
        print(f"other-steps | tio.Queue | {statistics.geometric_mean(ratios[name] for name in STEP_NAMES):.2f}×")


if __name__ == "__main__":
    main()

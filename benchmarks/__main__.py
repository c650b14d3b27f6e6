"""Run the workloads side by side: python -m benchmarks [WORKLOAD ...]"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.race import Runner, race
from benchmarks.workloads import QUICK, WORKLOADS, volumes

MIB = 1 << 20
COLUMNS = {
    "rate": ("patches/s", "{:.1f}".format),
    "waited": ("waited", "{:.2%}".format),
    "cpu": ("trainer's CPU ms a batch", lambda seconds: f"{seconds * 1e3:.2f}"),
    "first batch": ("first batch s", "{:.2f}".format),
    "start-up": ("waited until the buffer is full, s", "{:.2f}".format),
    "waited from the second batch": ("waited from the second batch", "{:.2%}".format),
    "first epoch": ("first epoch s", "{:.1f}".format),
    "read": ("MiB read a patch", lambda size: f"{size / MIB:.1f}"),
    "peak": ("peak MiB", lambda size: f"{size / MIB:.0f}"),
    "private": ("private MiB", lambda size: f"{size / MIB:.0f}"),
    "disk": ("disk MiB", lambda size: f"{size / MIB:.0f}"),
}


def trial(name: str, contestant: str, workers: int | str, data: Path) -> list:
    """The command that runs one contestant, with a folder made for its files."""
    work = WORKLOADS[name]
    scratch = data / "scratch" / f"{contestant} {workers}"
    if contestant == "nnU-Net":
        scratch = data / f"nnunet_{work.zoom}_{work.subjects}_{work.resampled:d}"
    scratch.mkdir(parents=True, exist_ok=True)
    os.sync()
    return [sys.executable, "-m", "benchmarks.trial", name, contestant, str(workers), data, scratch]


def show(results: dict[tuple[str, int], dict]) -> None:
    columns = {key: column for key, column in COLUMNS.items() if key in next(iter(results.values()))}
    print(" | ".join(["contestant", "workers", *(heading for heading, _ in columns.values())]))
    for (contestant, workers), result in results.items():
        print(" | ".join([contestant, str(workers), *(form(result[key]) for key, (_, form) in columns.items())]))


def one_by_one(name: str, contestants: list[str], data: Path) -> None:
    """For the workloads that sleep or wait for the disk, which would go on while they were stopped."""
    results = {}
    for contestant in contestants:
        for workers in WORKLOADS[name].worker_counts:
            done = subprocess.run(trial(name, contestant, workers, data), check=True, stdout=subprocess.PIPE, text=True)
            results[contestant, workers] = json.loads(done.stdout.splitlines()[-1])
            shutil.rmtree(data / "scratch", ignore_errors=True)
    show(results)


def in_turns(name: str, contestants: list[str], data: Path) -> None:
    """The first contestant races each of the others, since all at once would not fit in memory."""
    work, (first, *peers) = WORKLOADS[name], contestants
    results: dict[tuple[str, int], dict] = {}

    def started(contestant: str, stack: contextlib.ExitStack) -> list[Runner]:
        commands = [trial(name, contestant, workers, data) for workers in work.worker_counts]
        return [stack.enter_context(Runner(one, data / "scratch" / f"{contestant} {one[5]}.laps")) for one in commands]

    def record(contestant: str, runners: list[Runner], rates: list[float]) -> None:
        for workers, runner, rate in zip(work.worker_counts, runners, rates, strict=True):
            results[contestant, workers] = runner.figures | runner.memory() | {"rate": rate}

    with contextlib.ExitStack() as whole:
        ours, our_rates, ratios = started(first, whole), [], []
        results |= {(first, workers): {} for workers in work.worker_counts}
        for peer in peers:
            with contextlib.ExitStack() as stack:
                rates = race(ours + (theirs := started(peer, stack)), work)
                our_rates.append(rates[: len(ours)])
                record(peer, theirs, rates[len(ours) :])
            ratios.append(f"{peer} {max(our_rates[-1]) / max(rates[len(ours) :]):.2f}×")
        record(first, ours, list(map(statistics.mean, zip(*our_rates or [race(ours, work)], strict=True))))
    show(results)
    if ratios:
        print(f"{first}'s best rate over: {', '.join(ratios)}")


def unpack(commit: str, data: Path) -> None:
    """Put that commit's package where a trial looks for it."""
    (data / commit).mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", commit, "patchq"], check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", data / commit], input=archive, check=True)


def run(name: str, data: Path, only: list[str], commits: list[str]) -> None:
    work = WORKLOADS[name]
    volumes(data, work)
    contestants = [contestant for contestant in work.contestants if not only or contestant in only]
    contestants[1:1] = [f"{contestants[0]} at {commit}" for commit in commits]
    if "nnU-Net" in contestants:  # Its preprocessing is a step of its own, and is not timed.
        command = trial(name, "nnU-Net", "preprocess", data)
        if not (command[-1] / f"case{work.subjects - 1}.pkl").exists():
            subprocess.run(command, check=True)
    shutil.rmtree(data / "scratch", ignore_errors=True)
    (data / "scratch").mkdir()
    print(f"\n{name}", flush=True)
    (one_by_one if work.step or work.evict else in_turns)(name, contestants, data)
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--data", type=Path, help="keep the volumes here, on a real disk, for the next run")
    parser.add_argument("--only", action="append", default=[], metavar="CONTESTANT")
    parser.add_argument("--against", action="append", default=[], metavar="COMMIT", help="run its patchq too")
    parser.add_argument("--quick", action="store_true", help="the main workloads, each against its first peer")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as temporary:
        data = args.data or Path(temporary)
        for commit in args.against:
            unpack(commit, data)
        for name in args.workloads or (QUICK if args.quick else WORKLOADS):
            only = args.only or (list(WORKLOADS[name].contestants[:2]) if args.quick else [])
            run(name, data, only, args.against)


if __name__ == "__main__":
    main()

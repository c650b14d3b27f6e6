"""Run the workloads side by side: python -m benchmarks [WORKLOAD ...]"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from benchmarks.memory import memory_of
from benchmarks.workloads import WORKLOADS, volumes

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


def trial(name: str, contestant: str, workers: int | str, data: Path, scratch: Path) -> dict:
    """Memory is sampled from here: seldom while epochs are timed, then often, as short ones are run again."""
    scratch.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "benchmarks.trial", name, contestant, str(workers), data, scratch]
    samples, result, over, pause = [], {}, threading.Event(), [0.5]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:

        def sample() -> None:
            while not over.wait(pause[0]):
                with contextlib.suppress(psutil.Error, OSError):
                    samples.append(memory_of(process.pid))

        for line in process.stdout:
            if line == "timing\n":
                threading.Thread(target=sample).start()
            elif line == "timed\n":
                pause[0] = 0.01
            elif line.startswith("{"):
                result = json.loads(line)
        over.set()
    if process.returncode:
        raise SystemExit(f"{contestant} failed on {name}.")
    if not samples:
        return result
    return result | {"peak": max(s.total for s in samples), "private": max(s.private for s in samples)}


def row(contestant: str, workers: int, result: dict) -> str:
    cells = [show(result[key]) for key, (_, show) in COLUMNS.items() if key in result]
    return " | ".join([contestant, str(workers), *cells])


def unpack(commit: str, data: Path) -> None:
    """Put that commit's package where a trial looks for it."""
    (data / commit).mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", commit, "patchq"], check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", data / commit], input=archive, check=True)


def run(name: str, data: Path, only: list[str], commits: list[str]) -> None:
    work = WORKLOADS[name]
    volumes(data, work)
    contestants = [contestant for contestant in work.contestants if not only or contestant in only]
    contestants[1:1] = [f"patchq at {commit}" for commit in commits]
    best: dict[str, float] = {}
    for contestant in contestants:
        scratch = data / "scratch"
        if contestant == "nnU-Net":  # Its preprocessing is a step of its own, and is not timed.
            scratch = data / f"nnunet_{work.zoom}_{work.subjects}"
            if not (scratch / f"case{work.subjects - 1}.pkl").exists():
                trial(name, contestant, "preprocess", data, scratch)
        for workers in work.worker_counts:
            shutil.rmtree(data / "scratch", ignore_errors=True)
            os.sync()
            result = trial(name, contestant, workers, data, scratch)
            if not best:
                headings = [heading for key, (heading, _) in COLUMNS.items() if key in result]
                print(f"\n{name}\ncontestant | workers | {' | '.join(headings)}")
            best[contestant] = max(best.get(contestant, 0), result["rate"])
            print(row(contestant, workers, result), flush=True)
    if (ours := best.pop("patchq", None)) and not work.step:
        print("patchq's best rate over: " + ", ".join(f"{other} {ours / rate:.2f}×" for other, rate in best.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--data", type=Path, help="keep the volumes here, on a real disk, for the next run")
    parser.add_argument("--only", action="append", default=[], metavar="CONTESTANT")
    parser.add_argument("--against", action="append", default=[], metavar="COMMIT", help="run its patchq too")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as temporary:
        data = args.data or Path(temporary)
        for commit in args.against:
            unpack(commit, data)
        for name in args.workloads or WORKLOADS:
            run(name, data, args.only, args.against)


if __name__ == "__main__":
    main()

"""Run the workloads side by side: python -m benchmarks [WORKLOAD ...]"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from benchmarks.memory import Memory, memory_of
from benchmarks.workloads import WORKLOADS, volumes

MIB = 1 << 20


def trial(name: str, contestant: str, workers: int | str, data: Path, scratch: Path) -> dict:
    """Memory is sampled from here: seldom while epochs are timed, then often, as short ones are run again."""
    scratch.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "benchmarks.trial", name, contestant, str(workers), data, scratch]
    samples, result, over, pause = [Memory(0, 0)], {}, threading.Event(), [0.5]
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
    return result | {"peak": max(s.total for s in samples), "private": max(s.private for s in samples)}


def row(contestant: str, workers: int, result: dict, name: str) -> str:
    cells = [contestant, workers, f"{result['rate']:.1f}"]
    if WORKLOADS[name].evict:
        cells += [f"{result['read'] / MIB:.1f}"]
    else:
        cells += [f"{result['first batch']:.2f}", f"{result['first epoch']:.1f}", f"{result['waited']:.1%}"]
        cells += [f"{result['peak'] / MIB:.0f}", f"{result['private'] / MIB:.0f}"]
    return " | ".join(map(str, [*cells, f"{result['disk'] / MIB:.0f}"]))


def run(name: str, data: Path, only: list[str]) -> None:
    work = WORKLOADS[name]
    volumes(data, work)
    middle = "MiB read a patch" if work.evict else "first batch s | first epoch s | waited | peak MiB | private MiB"
    print(f"\n{name}\ncontestant | workers | patches/s | {middle} | disk MiB", flush=True)
    best = {}
    for contestant in filter(lambda contestant: contestant in (only or work.contestants), work.contestants):
        scratch = data / "scratch"
        if contestant == "nnU-Net":  # Its preprocessing is a step of its own, and is not timed.
            scratch = data / f"nnunet_{work.zoom}_{work.subjects}"
            if not (scratch / f"case{work.subjects - 1}.pkl").exists():
                trial(name, contestant, "preprocess", data, scratch)
        for workers in (0, 2):
            shutil.rmtree(data / "scratch", ignore_errors=True)
            result = trial(name, contestant, workers, data, scratch)
            best[contestant] = max(best.get(contestant, 0), result["rate"])
            print(row(contestant, workers, result, name), flush=True)
    if ours := best.pop("patchq", None):
        print("patchq's best rate over: " + ", ".join(f"{other} {ours / rate:.2f}×" for other, rate in best.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--data", type=Path, help="keep the volumes here, on a real disk, for the next run")
    parser.add_argument("--only", action="append", default=[], metavar="CONTESTANT")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as temporary:
        for name in args.workloads or WORKLOADS:
            run(name, args.data or Path(temporary), args.only)


if __name__ == "__main__":
    main()

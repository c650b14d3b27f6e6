"""Time contestants in turns, so that a machine whose speed drifts treats them alike.

Each runs epochs without end in processes of its own, which are stopped whenever it is not its turn.
"""

import contextlib
import json
import signal
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.memory import Memory, family, memory_of
from benchmarks.workloads import Workload

ROUNDS = 12
SECONDS = 4
"""The least that each runs in one race."""
SLICE = 0.35
"""The longest that one runs before its memory is looked at."""


class Runner:
    """One contestant at one number of workers. It has made its first epoch when it is built."""

    def __init__(self, command: list, laps: Path) -> None:
        self._laps = laps
        self._turns: list[tuple[float, float]] = []
        self._samples: list[Memory] = []
        self._process = subprocess.Popen([*command, laps], stdout=subprocess.PIPE, text=True)
        line = next((line for line in self._process.stdout if line.startswith("{")), None)
        if line is None:
            raise SystemExit(f"This failed: {command}")
        self._family: set[psutil.Process] = set()
        self._stop()
        self._began = time.monotonic()
        self.figures = json.loads(line)

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGKILL)
        self._process.communicate()

    def run(self, seconds: float, at_once: float = SLICE) -> None:
        for _ in range(slices := max(1, round(seconds / at_once))):
            began = time.monotonic()
            self._signal(signal.SIGCONT)
            time.sleep(seconds / slices)
            self._turns.append((began, self._stop()))
            if self._process.poll() is not None:
                raise SystemExit(f"This failed: {self._process.args}")
            self._samples.append(memory_of(self._process.pid))

    def restart_clock(self) -> None:
        """Count from the next epoch that begins, unless it has not run yet and one is beginning now."""
        if self._turns:
            self._began, self._turns = None, []

    def epochs(self) -> tuple[int, float]:
        """The whole epochs since the clock was started, and the seconds that it ran for them."""
        ends = [end for end in map(float, self._laps.read_text().split()) if end > self._turns[0][0]]
        marks = ends if self._began is None else [self._began, *ends]
        if len(marks) < 2:
            return 0, 0.0
        seconds = sum(max(0, min(end, marks[-1]) - max(began, marks[0])) for began, end in self._turns)
        return len(marks) - 1, seconds

    def memory(self) -> dict[str, int]:
        """The peaks so far, and over two more seconds in which it is looked at often."""
        self.run(2, at_once=0.025)
        return {"peak": max(s.total for s in self._samples), "private": max(s.private for s in self._samples)}

    def _stop(self) -> float:
        """Returns the time at which it stopped. Looking for new children takes a while, so that comes after."""
        self._signal(signal.SIGSTOP)
        stopped = time.monotonic()
        while (now := set(family(self._process.pid))) != self._family:
            self._family = now
            self._signal(signal.SIGSTOP)
        return stopped

    def _signal(self, number: int) -> None:
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def race(runners: list[Runner], work: Workload) -> list[float]:
    """Each one's patches a second. A slow one gets longer turns, so that all finish at about the same time."""
    turns = [max(SECONDS, work.epochs * runner.figures["epoch"]) / ROUNDS for runner in runners]
    for runner in runners:
        runner.restart_clock()
    rounds = 0
    while rounds < ROUNDS or any(runner.epochs()[0] < work.epochs for runner in runners):
        for runner, seconds in zip(runners, turns, strict=True):
            runner.run(seconds)
        rounds += 1
    return [count * work.subjects * work.per_volume / seconds for count, seconds in map(Runner.epochs, runners)]

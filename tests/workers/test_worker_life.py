"""What users' code finds in a worker, and what becomes of the commands that it runs there."""

import os
import signal
import subprocess
import time

import psutil
import pytest
import torch
import torchio as tio
from commands import Command
from helpers import alive, eventually, make_queue, make_subjects, running, stream, worker_pids
from torch.utils.data import get_worker_info

from patchq import SubjectError, SubjectsLoader, WorkerError
from patchq.workers import starting

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_command_gets_the_signals_that_the_trainer_handles(number):
    def run(subject):
        subject["codes"] = [subprocess.call(["sh", "-c", line]) for line in (f"kill -{number:d} $$", "exit 3")]
        return subject

    before = signal.signal(number, lambda *_: None)
    try:
        assert make_queue(1, transform=run, num_workers=1)[0]["codes"] == [-number, 3]
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("ending", ["close", "timeout", "worker killed", "batch process killed"])
def test_commands_end_with_their_worker(tmp_path, ending):
    command = Command(tmp_path / "pids", wait=ending == "timeout")
    with make_queue(1, transform=command, num_workers=1, timeout=1 if command.wait else None) as queue:
        if command.wait:
            with pytest.raises(SubjectError, match="timeout"):
                queue[0]
        else:
            queue[0]
            assert all(map(alive, command.pids()))
        pids = command.pids()[:3]
        if ending == "close":
            queue.close()
        elif "killed" in ending:
            os.kill(worker_pids()[0] if "batch" in ending else psutil.Process(pids[0]).ppid(), signal.SIGKILL)
        eventually(lambda: not any(map(alive, pids)), 10)


def test_commands_end_with_a_trainer_that_is_killed(tmp_path):
    script = """
import sys, time
from commands import Command
from helpers import make_queue
queue = make_queue(1, transform=Command(sys.argv[1]), num_workers=1)
print(queue[0]["index"], flush=True)
time.sleep(100)
"""
    with running("-c", script, tmp_path / "pids") as trainer:
        assert trainer.stdout.readline() == "0\n"
        pids = Command(tmp_path / "pids").pids()
        assert all(map(alive, pids))
        trainer.kill()
        eventually(lambda: not any(map(alive, pids)), 10)


def mark_dataset(number):
    get_worker_info().dataset.mark = 100 + number


class Marked(tio.SubjectsDataset):
    def __getitem__(self, index):
        subject, info = super().__getitem__(index), get_worker_info()
        subject.update(worker=(info.id, info.num_workers, self.mark), seed=info.seed, dtype=torch.rand(1).dtype)
        return subject


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_have_torchs_info_their_own_dataset_and_the_default_dtype(method):
    queue = make_queue(Marked(make_subjects(6)), num_workers=2, multiprocessing_context=method)
    torch.set_default_dtype(torch.float64)
    try:
        patches = list(SubjectsLoader(queue, None, worker_init_fn=mark_dataset))
    finally:
        torch.set_default_dtype(torch.float32)
    assert {patch["worker"] for patch in patches} == {(0, 2, 100), (1, 2, 101)}
    assert len({patch["seed"] for patch in patches}) == 2 and {patch["dtype"] for patch in patches} == {torch.float64}


def test_a_transform_may_use_a_queue_of_its_own():
    def nested(subject):
        subject["inner"] = make_queue(1)[0]["location"].tolist()
        return subject

    assert stream(make_queue(2, transform=nested, num_workers=1)) == stream(make_queue(2, transform=nested))


def test_a_start_that_hangs_once_is_tried_again_and_one_that_always_does_is_an_error(tmp_path):
    def hang_once(number):
        if not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            time.sleep(100)

    def loader(init):
        return SubjectsLoader(make_queue(2), None, num_workers=1, timeout=1, worker_init_fn=init)

    assert stream(loader(hang_once)) == stream(make_queue(2))
    with pytest.raises(WorkerError, match="did not start within the timeout of 1 s") as caught:
        list(loader(lambda number: time.sleep(100)))
    assert isinstance(caught.value, TimeoutError)


@pytest.mark.parametrize("shape", [(8, 8, 8), (100, 100, 100)], ids=["fits the pipe", "fills it"])
def test_the_timeout_covers_imports_that_hang(monkeypatch, tmp_path, shape):
    (script := tmp_path / "script.py").write_text("import time; time.sleep(100)")
    monkeypatch.setattr("__main__.__spec__", None)
    monkeypatch.setattr("__main__.__file__", str(script), raising=False)
    monkeypatch.setattr(starting, "IMPORT_TIME", 0.1)
    queue = make_queue(make_subjects(1, shape=shape), num_workers=1, timeout=0.5, multiprocessing_context="spawn")
    with pytest.raises(WorkerError, match="did not start within the timeout"):
        queue[0]

"""Real worker processes: how they start, fail and end."""

import gc
import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
import SimpleITK as sitk
import torch
import torchio as tio
from helpers import (
    Log,
    alive,
    eventually,
    frozen,
    make_queue,
    make_subjects,
    python,
    running,
    served,
    stream,
    worker_pids,
)

from patchq import ArgumentError, SubjectError, WorkerError
from patchq.core import machine
from patchq.serving import budget
from patchq.workers import pool, starting

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_the_stream_is_the_same_under_every_start_method(tmp_path, method):
    # Large enough for torch and ITK to use their threads here, before any fork.
    subjects = make_subjects(3, tmp_path, shape=(50, 48, 46))
    transform = tio.Compose([tio.Resample(2), tio.ZNormalization(), tio.RandomAffine(), tio.ZNormalization()])
    options = {"transform": transform, "patch_transform": tio.RandomAffine(), "sampler": tio.LabelSampler(3)}
    sitk.SmoothingRecursiveGaussian(sitk.Image([64] * 3, sitk.sitkFloat32)), torch.rand(1 << 22).sum()
    expected = stream(make_queue(subjects, **options), 2)
    queue = make_queue(subjects, num_workers=2, multiprocessing_context=method, cache_dir=tmp_path / "c", **options)
    assert stream(queue, 2) == expected


def test_a_transform_that_cannot_be_pickled_is_named():
    def local_step(subject):
        return subject

    queue = make_queue(transform=tio.Compose([tio.Flip(0), local_step]), num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(WorkerError, match="local_step cannot be pickled"):
        list(queue)


def test_a_worker_that_cannot_start_says_why():
    script = """
from helpers import make_queue
def only_in_main(subject): return subject
try: list(make_queue(transform=only_in_main, num_workers=1, multiprocessing_context="spawn"))
except Exception as error: print(type(error).__name__, error)
"""
    assert re.search(r"(?s)WorkerError A worker could not start.*only_in_main", python("-c", script))


def fail_on_two(subject):
    return subject if subject["index"] != 2 else {}["no such key"]


def test_an_error_arrives_with_rank_subject_file_and_traceback(tmp_path):
    queue = make_queue(make_subjects(4, tmp_path), transform=fail_on_two, num_workers=2)
    pattern = r"(?s)Subject 2 \(.*image_2.nii.gz.*\) on rank 0: KeyError: 'no such key'.*in fail_on_two"
    with pytest.raises(KeyError, match=pattern) as caught:
        list(queue)
    assert isinstance(caught.value, SubjectError)


def test_killed_workers_are_replaced_and_the_stream_is_unchanged():
    queue, got = make_queue(12, 3, 7, transform=tio.RandomNoise(), num_workers=2), []
    for _ in range(2):
        for patch in queue:
            got.append(frozen(patch))
            if len(got) % 17 == 1:
                os.kill(worker_pids()[-1 if len(got) % 2 else 0], signal.SIGKILL)
    assert got == stream(make_queue(12, 3, 7, transform=tio.RandomNoise()), 2)


class Trouble:
    def __init__(self, action, once=None):
        self.action, self.once = action, once

    def __call__(self, subject):
        if subject["index"] == 1 and not (self.once and self.once.exists()):
            if self.once:
                self.once.touch()
            self.action()
        return subject


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal SIGKILL, 3 times.*out of memory"),
        (lambda: os._exit(7), "exit code 7"),
        (lambda: time.sleep(100), "timeout of 2 s"),
    ],
    ids=["killed", "exits", "stuck"],
)
def test_a_subject_that_kills_or_blocks_its_worker_follows_on_error(tmp_path, action, message):
    options = {"subjects": 3, "num_workers": 2, "timeout": 2}
    assert stream(make_queue(transform=Trouble(action, tmp_path / "once"), **options)) == stream(make_queue(3))
    with pytest.raises(SubjectError, match=f"Subject 1 on rank 0: .*{message}"):
        list(make_queue(transform=Trouble(action), **options))
    with pytest.warns(UserWarning, match=message):
        counts = served(make_queue(transform=Trouble(action), on_error="skip", **options))
    assert counts.total() == 9 and 1 not in counts


def test_a_workers_exit_code_is_known_though_the_trainer_handles_sigchld():
    before = signal.signal(signal.SIGCHLD, lambda *_: None)  # As any DataLoader with workers leaves it.
    try:
        with pytest.raises(SubjectError, match="exit code 7"):
            list(make_queue(3, transform=Trouble(lambda: os._exit(7)), num_workers=1))
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_slow_trainer_is_not_a_timeout(tmp_path):
    log = Log(tmp_path / "log")
    patches = iter(
        make_queue(transform=log, num_workers=1, timeout=1, subject_sampler=torch.utils.data.RandomSampler(range(6)))
    )
    next(patches)
    time.sleep(1.5)
    assert len(list(patches)) == 17 and len(log.pids()) == 1


def test_a_long_wait_logs_what_it_waits_for(monkeypatch, caplog):
    monkeypatch.setattr(starting, "LONG_WAIT", 0.5)
    list(make_queue(2, transform=Trouble(lambda: time.sleep(1.5)), num_workers=1))
    assert re.search(r"Waiting for worker 0 .* on Subject 1 on rank 0", caplog.text)


def test_a_stuck_visit_that_is_no_longer_wanted_does_not_block(monkeypatch, tmp_path):
    monkeypatch.setattr(pool, "_GRACE", 0.2)
    stuck = Trouble(lambda: time.sleep(1000), tmp_path / "once")
    queue = make_queue(2, transform=stuck, num_workers=1, shuffle_subjects=False, shuffle_patches=False)
    next(iter(queue))
    eventually(stuck.once.exists)
    assert served(queue) == {0: 3, 1: 3}


def grow(patch):
    return tio.Pad(10 * patch["index"])(patch)


def test_slots_grow_for_larger_patches():
    options = {"patch_transform": grow, "shuffle_subjects": False}
    assert stream(make_queue(num_workers=2, **options), 2) == stream(make_queue(**options), 2)


@pytest.mark.parametrize("ending", ["close", "with", "collected", "error"])
def test_workers_and_shared_memory_end_with_the_queue(ending):
    gc.collect()
    descriptors = psutil.Process().num_fds()
    queue = make_queue(20, 1, 1, num_workers=2, subject_sampler=[0, 1, 2], transform=fail_on_two)
    queue[0]
    pids = worker_pids()
    if ending == "close":
        queue.close()
    elif ending == "with":
        with queue:
            assert all(map(alive, pids))
    elif ending == "error":
        with pytest.raises(SubjectError):
            list(queue)
    else:
        del queue
    assert not any(map(alive, pids)) and psutil.Process().num_fds() <= descriptors


TRAINER = """
import sys, time
from helpers import make_queue, worker_pids
queue = make_queue(num_workers=2, multiprocessing_context=sys.argv[1])
while True:
    for patch in queue:
        if queue.epoch == 1:
            print(*worker_pids(), flush=True)
            time.sleep(100)
"""


@pytest.mark.parametrize(
    ("method", "number"),
    [("fork", signal.SIGINT), ("fork", signal.SIGKILL), ("spawn", signal.SIGKILL), ("forkserver", signal.SIGKILL)],
)
def test_nothing_outlives_the_trainer(method, number):
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{TRAINER}"
    with running("-c", script, method) as trainer:
        pids = list(map(int, trainer.stdout.readline().split()))
        family = [child.pid for child in psutil.Process(trainer.pid).children(recursive=True)]
        assert len(pids) == 3 and set(pids) <= set(family)
        assert not any("/dev/shm" in file.path for file in psutil.Process(trainer.pid).open_files())
        for pid in [*pids, trainer.pid] if number == signal.SIGINT else [trainer.pid]:
            os.kill(pid, number)  # The trainer comes last, since it ends the others.
        eventually(lambda: not any(map(alive, [trainer.pid, *family])))
        assert trainer.stdout.read().count("KeyboardInterrupt") == (number == signal.SIGINT)


def test_a_large_buffer_needs_few_descriptors_and_no_dev_shm(tmp_path):
    script = """
import os, resource, sys, psutil, torchio as tio
from helpers import make_queue, make_subjects
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
subjects = make_subjects(300, sys.argv[1], shape=(26, 26, 26))
for cache_dir in (None, sys.argv[1] + "/cache"):
    queue = make_queue(subjects, 2000, 8, tio.UniformSampler(24), num_workers=2, cache_dir=cache_dir)
    most = 0
    for count, _ in enumerate(queue, 1):
        most = max(most, queue.num_patches)
        if count == 200:
            assert not [region for region in psutil.Process().memory_maps() if "/dev/shm" in region.path]
            assert not [file for file in psutil.Process().open_files() if "/dev/shm" in file.path]
    print(count, most > 1900)
"""
    assert python("-c", script, tmp_path).split()[-4:] == ["2400", "True"] * 2


def test_a_buffer_that_cannot_fit_is_refused_with_the_length_that_would(monkeypatch, workers):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(budget, "memory_limit", lambda: 4 * 100 * 3000)
    with pytest.raises(MemoryError, match=r"4 rank.*max_length=(\d+) fits") as caught:
        next(iter(make_queue(6, 500, 100, num_workers=workers)))
    fitting = int(re.search(r"max_length=(\d+) fits", str(caught.value))[1])
    assert len(list(make_queue(6, fitting, 100, num_workers=workers))) == 600
    with pytest.raises(ArgumentError):
        next(iter(make_queue(6, fitting + 1, 100, num_workers=workers)))


def test_a_buffer_larger_than_the_machine_is_refused_before_it_fills():
    queue = make_queue(make_subjects(2, shape=(128,) * 3), 10**7, 10**7, tio.UniformSampler(128), num_workers=1)
    with pytest.raises(MemoryError, match="TiB"):
        next(iter(queue))


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}),
        ("3:cpu:/x\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_tightest_control_group_sets_the_limit(tmp_path, groups, files):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(text)
    assert machine.memory_limit(tmp_path) == 4096

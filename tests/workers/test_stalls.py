"""A batch process that is stuck is waited for only so long, and `close()` works at any moment."""

import contextlib
import os
import re
import signal
import threading
import time

import pytest
import torch
import torchio as tio
from helpers import alive, frozen, make_queue, make_subjects, stream, worker_pids

from patchq import SubjectsLoader, WorkerError
from patchq.workers import starting

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("points", [1, 200_000], ids=["between messages", "in the middle of one"])
def test_a_batch_process_that_stops_is_replaced_after_the_timeout(caplog, points):
    subjects = make_subjects(6)
    for subject in subjects:
        subject["points"] = torch.arange(points)
    batches = iter(SubjectsLoader(make_queue(subjects, num_workers=1, timeout=1), 2))
    first = frozen(next(batches))
    time.sleep(0.5)
    os.kill(stopped := worker_pids()[0], signal.SIGSTOP)
    assert [first, *stream(batches)] == stream(SubjectsLoader(make_queue(subjects), 2))
    assert "exceeded the timeout of 1 s for one batch. Trying again" in caplog.text and not alive(stopped)


class SlowToCopy:
    """Only the batch process copies a subject's items. So this stands for its storage."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __deepcopy__(self, memo):
        time.sleep(self.seconds)
        return self


def slow_loader(seconds, **options):
    (subject,) = make_subjects(1)
    subject["slow"] = SlowToCopy(seconds)
    return SubjectsLoader(make_queue([subject], samples_per_volume=1, num_workers=1, **options))


def test_a_batch_process_that_is_always_stuck_is_an_error():
    with pytest.raises(WorkerError, match=r"timeout of 0\.5 s for one batch, 2 times.*cache_dir") as caught:
        list(slow_loader(100, timeout=0.5))
    assert isinstance(caught.value, TimeoutError)


def test_without_a_timeout_the_log_says_what_is_awaited(monkeypatch, caplog):
    monkeypatch.setattr(starting, "LONG_WAIT", 0.5)
    assert len(list(slow_loader(1.5))) == 1
    assert re.search(r"Waiting for the process that makes the batches \(pid \d+\).* on one batch", caplog.text)


def sleepy(seconds):
    return lambda subject: time.sleep(seconds) or subject


def test_a_batch_may_take_longer_than_the_timeout_while_each_subject_does_not(monkeypatch, caplog):
    monkeypatch.setattr(starting, "LONG_WAIT", 2)
    queue = make_queue(10, 10, 1, transform=sleepy(0.4), num_workers=1, timeout=1)
    assert stream(SubjectsLoader(queue, 10)) == stream(SubjectsLoader(make_queue(10, 10, 1), 10))
    assert caplog.messages == []


@contextlib.contextmanager
def handling(handler, *delays):
    """Call the handler on SIGUSR1, and send that signal after each delay."""
    main, before = threading.main_thread().ident, signal.signal(signal.SIGUSR1, lambda *_: handler())
    timers = [threading.Timer(delay, signal.pthread_kill, (main, signal.SIGUSR1)) for delay in delays]
    try:
        for timer in timers:
            timer.start()
        yield
    finally:
        for timer in timers:
            timer.cancel()
            timer.join()
        signal.signal(signal.SIGUSR1, before)


def test_close_in_a_signal_handler_ends_the_processes_at_once_and_the_pass_goes_on(caplog, tmp_path):
    def signal_once(subject):
        if not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            time.sleep(0.3)  # The trainer is waiting for its batch by then.
            os.kill(trainer, signal.SIGUSR1)
            time.sleep(100)
        return subject

    trainer, queue, survivors = os.getpid(), make_queue(2, transform=signal_once, num_workers=1), []

    def preempted():
        pids = worker_pids()
        queue.close()
        survivors.append((len(pids), list(filter(alive, pids))))

    with handling(preempted):
        assert stream(SubjectsLoader(queue, 2)) == stream(SubjectsLoader(make_queue(2), 2))
    assert survivors == [(2, [])] and caplog.messages == []


@pytest.mark.parametrize("num_workers", [0, 1])
def test_close_in_a_signal_handler_at_any_moment_leaves_the_stream_as_it_is(num_workers, caplog):
    options = {"subjects": make_subjects(20, shape=(30, 30, 30)), "sampler": tio.UniformSampler(26)}
    queue, calls = make_queue(transform=sleepy(0.02), num_workers=num_workers, **options), []
    with handling(lambda: calls.append(queue.close()), *(0.01 + 0.083 * n for n in range(12))):
        served = stream(SubjectsLoader(queue, 2), 3)
    assert served == stream(SubjectsLoader(make_queue(**options), 2), 3)
    assert len(calls) > 5 and caplog.messages == []

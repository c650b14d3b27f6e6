"""The map that `prepare`, `check`, `fit`, `predict` and the trainer share."""

import contextlib
import itertools
import os
import signal

import numpy as np
import pytest
from helpers import alive, eventually

from patchq import SubjectError
from patchq.workers.ordered_map import OrderedMap, Task
from patchq.workers.pool import WorkerOptions


class Filling(Task):
    """Answers with its process and an array full of the request. It leaves a file for each request that it has seen."""

    def __init__(self, folder, before=lambda request: None):
        self.folder, self.before = folder, before

    def make(self, request):
        self.before(request)
        (self.folder / str(request)).touch()
        return os.getpid(), np.full(1000, request)

    def name(self, request):
        return f"Request {request}"

    def sent(self, answer, put):
        return answer[0], *put(answer[1:])


def mapped(task, requests, workers, **options):
    def receive(answer, slots):
        return answer[0], slots.take(answer[1])

    return contextlib.closing(OrderedMap(task, requests, workers, WorkerOptions("fork"), receive=receive, **options))


@pytest.mark.parametrize("early", [False, True])
def test_an_endless_map_keeps_its_order_and_stays_within_its_bound(tmp_path, workers, early):
    with mapped(Filling(tmp_path), itertools.count(), workers, ahead=2, early=early) as tickets:
        kept = [ticket.result()[1] for ticket in itertools.islice(tickets, 50)]
        eventually(lambda: len(list(tmp_path.iterdir())) == 50 + 2 * workers)
    assert [set(array) for array in kept] == [{request} for request in range(50)]
    assert len(list(tmp_path.iterdir())) == 50 + 2 * workers


def test_the_others_go_on_while_the_first_request_is_slow_and_all_end_with_the_last(tmp_path):
    def before(request):
        if request == 0:
            eventually((tmp_path / "9").exists)

    with mapped(Filling(tmp_path, before), range(10), 2) as tickets:
        answers = [next(tickets).result() for _ in range(10)]
        assert [array[0] for _, array in answers] == list(range(10))
        assert not any(alive(pid) for pid, _ in answers) and list(tickets) == []


def test_a_failure_or_a_crash_fails_only_its_own_request(tmp_path, workers):
    def before(request):
        if request == 1:
            raise SubjectError("It is bad.")
        if request == 3 and workers:
            os.kill(os.getpid(), signal.SIGKILL)

    with mapped(Filling(tmp_path, before), range(5), workers) as tickets:
        results = [str(ticket.error).split(".")[0] if ticket.error else ticket.answer[1][0] for ticket in tickets]
    assert results[:3] == [0, "It is bad", 2] and results[4] == 4
    assert str(results[3]).startswith("Request 3: Its worker ended" if workers else "3")

"""What ranks draw, and what a queue leaves on its subject sampler."""

import copy
import os
import pickle
import subprocess

import pytest
import torch
from helpers import make_queue, served
from torch.utils.data import DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from patchq import World
from patchq.core.launchers import ranks_on_node
from patchq.plan.world import assume


class Subclass(RandomSampler):
    pass


RANDOM = {
    "random": lambda **options: RandomSampler(range(20), **options),
    "subset": lambda **options: SubsetRandomSampler(range(5, 20), **options),
    "weighted": lambda **options: WeightedRandomSampler([5] * 5 + [1] * 15, 12, **options),
    "subclass": lambda **options: Subclass(range(20), **options),
}


def plans(make_sampler, ranks=3):
    """Each rank's subjects in each of two epochs."""
    drawn = []
    for rank in range(ranks):
        with assume(World(rank, ranks)):
            queue = make_queue(20, 4, 1, subject_sampler=make_sampler(rank))
            for epoch in range(2):
                queue.set_epoch(epoch)
                drawn.append(tuple(queue.plan().subjects))
    return drawn


@pytest.mark.parametrize("seeded", [False, True], ids=["global generator", "own generator"])
@pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)
def test_each_rank_draws_its_own_from_torchs_random_samplers(make, seeded):
    def sampler(rank):
        return make(generator=torch.Generator().manual_seed(1) if seeded else None)

    assert len(set(plans(sampler))) == 6 and plans(sampler) == plans(sampler)
    assert plans(sampler)[:2] == plans(sampler, ranks=1)


def test_a_sampler_of_unknown_class_keeps_the_draw_that_its_ranks_split():
    class Splitting(RandomSampler):
        def __init__(self, rank):
            super().__init__(range(20))
            self.rank = rank

        def __iter__(self):
            return iter(list(super().__iter__())[self.rank :: 2])

    first, _, second, _ = plans(Splitting, ranks=2)
    assert sorted(first + second) == list(range(20))


def test_a_step_that_is_started_from_an_interactive_shell_is_a_job(monkeypatch):
    variables = {"PROCID": 0, "STEP_NUM_TASKS": 8, "STEP_TASKS_PER_NODE": 8, "PTY_PORT": 1}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    ends, found = os.openpty(), []
    for stdin in (ends[1], subprocess.PIPE):
        with subprocess.Popen(["sleep", "100"], stdin=stdin) as task:
            monkeypatch.setenv("SLURM_TASK_PID", str(task.pid))
            found.append((World.detect().size, ranks_on_node()))
            task.kill()
    list(map(os.close, ends))
    assert found == [(1, 1), (8, 8)]


class Private:
    """Keeps no `epoch` that could be polled."""

    def __init__(self):
        self.first = 0

    def set_epoch(self, epoch):
        self.first = epoch % 5

    def __iter__(self):
        return iter([self.first, self.first + 1])

    def __len__(self):
        return 2


class Doubling(DistributedSampler):
    def set_epoch(self, epoch):
        super().set_epoch(2 * epoch)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
@pytest.mark.parametrize(
    "make", [lambda: DistributedSampler(range(6), 2, 0), lambda: Doubling(range(6), 2, 0), Private]
)
def test_a_queue_leaves_no_trace_on_its_subject_sampler(make, clone):
    queue = make_queue(subject_sampler=(sampler := make()))
    assert pickle.dumps(sampler) == pickle.dumps(make())
    other, plain = clone(sampler), make()
    other.set_epoch(3), plain.set_epoch(3)
    assert (vars(other), vars(sampler), queue.epoch) == (vars(plain), vars(make()), 0)
    for _ in range(3):
        sampler.set_epoch(3)
        assert (served(queue), queue.epoch) == (dict.fromkeys(plain, 3), 3)


def test_a_subclass_does_not_mistake_the_queues_own_call_for_its_users():
    make_queue(subject_sampler=DistributedSampler(range(6), 2, 0))
    queue = make_queue(subject_sampler=Doubling(range(6), 2, 0))
    assert [(list(queue), queue.epoch)[1] for _ in range(4)] == [0, 1, 2, 3]


def test_a_copy_of_a_queue_hears_its_own_sampler():
    queue = make_queue(subject_sampler=Private())
    other = copy.deepcopy(queue)
    other.subject_sampler.set_epoch(4)
    assert (queue.epoch, other.epoch) == (0, 4)


def test_indices_may_count_from_the_end():
    assert served(make_queue(subject_sampler=[-1, 0, -6])) == {5: 3, 0: 6}

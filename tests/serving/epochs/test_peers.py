"""Real ranks that disagree are refused, and ranks that only differ are served."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
import torchio as tio
from helpers import make_queue, make_subjects, stream
from ranks import on_ranks, subjects_in, trained_on
from states import saved
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, RandomSampler

from patchq import ArgumentError, ShardSampler, StateError, SubjectsLoader

pytestmark = pytest.mark.slow

EVERY_SUBJECT = dict.fromkeys(range(8), 3)
UNEQUAL = [2, 2, 2, 8]


def loader_of(subjects=8, batch_size=2, **options):
    return SubjectsLoader(make_queue(subjects, **options), batch_size)


def rotated(rank):
    return make_subjects(8)[rank:] + make_subjects(8)[:rank]


DISAGREEMENTS = {
    "counts": (lambda rank: loader_of(UNEQUAL, subject_sampler=DistributedSampler(UNEQUAL)), "unequal lengths"),
    "own lists": (lambda rank: loader_of(make_subjects(5)[rank::2], shard=False), "unequal lengths"),
    "own indices": (lambda rank: loader_of(subject_sampler=[[0, 1], []][rank]), "unequal lengths"),
    "batch sizes": (lambda rank: loader_of(batch_size=2 + rank, shard=True), "unequal lengths"),
    "order of files": (lambda rank: loader_of(rotated(rank), shard=True), "dataset files"),
    "a missing subject": (lambda rank: loader_of(8 - rank, subject_sampler=ShardSampler(range(7))), "dataset size"),
    "order_seed": (lambda rank: loader_of(shard=True, order_seed=rank), "order_seed: . on rank"),
    "sampler's seed": (lambda rank: loader_of(subject_sampler=DistributedSampler(range(8), seed=rank)), r"\.seed"),
    "weights": (lambda rank: loader_of(2, shard=True, subject_weights=[1, 1 + rank]), "subject_weights"),
    "evaluation's seed": (lambda rank: loader_of(shard=True, evaluation=True, seed=rank), "seed: . on rank"),
}


@pytest.mark.parametrize(("make", "cause"), DISAGREEMENTS.values(), ids=DISAGREEMENTS)
def test_ranks_that_disagree_are_refused_before_they_hang(make, cause):
    with pytest.raises(ArgumentError, match=cause):
        on_ranks(lambda rank: trained_on(make(rank)))


def test_ranks_are_compared_in_a_loop_that_never_communicates():
    with pytest.raises(ArgumentError, match="same subjects in the same order"):
        on_ranks(lambda rank: list(loader_of(rotated(rank), shard=True)))


def test_weights_that_only_one_rank_changes_in_a_later_epoch_are_refused():
    def work(rank):
        loader = loader_of(2, shard=True, subject_weights=(weights := [1, 1]))
        trained_on(loader)
        weights[0] += rank
        trained_on(loader)

    with pytest.raises(ArgumentError, match="subject_weights"):
        on_ranks(work)


def test_unequal_lengths_that_the_user_keeps_are_served_under_join():
    def work(rank):
        loader = loader_of(UNEQUAL, subject_sampler=DistributedSampler(UNEQUAL), uneven="keep")
        model, batches = DistributedDataParallel(torch.nn.Linear(1, 1)), []
        with model.join():
            for batch in loader:
                model(torch.ones(1)).sum().backward()
                batches.append(batch)
        return batches

    assert subjects_in(*on_ranks(work)) == dict(enumerate(UNEQUAL))


def test_unequal_lengths_are_served_in_an_evaluation_and_with_equal_steps():
    def work(rank):
        evaluation = list(loader_of([1, 2], batch_size=1, shard=True, evaluation=True))
        return evaluation, trained_on(loader_of(make_subjects([3, 4])[rank : rank + 1], shard=False))

    evaluations, trainings = zip(*on_ranks(work), strict=True)
    assert (subjects_in(*evaluations), subjects_in(*trainings)) == ({0: 1, 1: 2}, {0: 3, 1: 4})


def test_ranks_may_have_their_own_seeds_and_their_own_copies_of_the_files(tmp_path):
    def work(rank):
        (folder := tmp_path / f"node {rank}").mkdir()
        return trained_on(loader_of(make_subjects(8, folder), shard=True, seed=rank))

    assert subjects_in(*on_ranks(work)) == EVERY_SUBJECT


@pytest.mark.parametrize("options", [{}, {"shard": False}, {"shard": True}], ids=str)
@pytest.mark.filterwarnings("ignore:Each of the 2 ranks")
def test_a_queue_that_only_rank_0_uses_meets_nobody(options):
    def work(rank):
        if rank == 0:
            list(loader_of(3, **options))
        loader = loader_of(shard=True)
        return trained_on(batch for batch in loader if rank or list(loader_of(5, **options)))

    assert subjects_in(*on_ranks(work)) == EVERY_SUBJECT


LOOKS = {
    "one batch": lambda loader: next(iter(loader)),
    "three batches": lambda loader: list(itertools.islice(loader, 3)),
    "five patches": lambda loader: list(itertools.islice(loader.dataset, 5)),
    "by index": lambda loader: [loader.dataset[index] for index in range(5)],
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_a_look_on_rank_0_leaves_the_ranks_together(look):
    def work(rank):
        loader, epochs = loader_of(shard=True), []
        for _ in range(3):
            if rank == 0:
                look(loader)
            loader.dataset.order_seed += 1
            epochs.append(trained_on(loader))
        return epochs

    assert [subjects_in(*epoch) for epoch in zip(*on_ranks(work), strict=True)] == [EVERY_SUBJECT] * 3


def test_a_state_that_rank_0_saves_after_a_peek_takes_no_batch_from_the_others():
    def work(rank):
        trained_on(loader := loader_of(shard=True))
        if rank == 0:
            next(iter(loader))
        dist.broadcast_object_list(states := [saved(loader)])
        (resumed := loader_of(shard=True)).load_state_dict(states[0])
        return trained_on(resumed)

    assert subjects_in(*on_ranks(work)) == EVERY_SUBJECT


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_whole_pass_on_rank_0_alone_is_refused_unless_the_epoch_is_set(sets_epoch):
    def work(rank):
        loader, epochs = loader_of(shard=True), []
        for epoch in range(3):
            if sets_epoch:
                loader.set_epoch(epoch)
            epochs.append(trained_on(loader))
            if rank == 0:
                list(loader)
        return epochs

    if sets_epoch:
        assert [subjects_in(*epoch) for epoch in zip(*on_ranks(work), strict=True)] == [EVERY_SUBJECT] * 3
    else:
        with pytest.raises(ArgumentError, match=r"different epochs.*set_epoch"):
            on_ranks(work)


def test_ranks_that_all_break_early_advance_together():
    def work(rank):
        loader = loader_of(shard=True)
        return [(trained_on(itertools.islice(loader, 2)), loader.dataset.epoch)[1] for _ in range(3)]

    assert on_ranks(work) == [[0, 1, 2]] * 2


class Shuffling:
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def __iter__(self):
        return iter(self.rng.sample(range(8), 8))

    def __len__(self):
        return 8


OWN_ORDERS = {
    "shard": lambda rank: {"shard": True},
    "every subject": lambda rank: {"shard": False},
    "random": lambda rank: {"subject_sampler": RandomSampler(range(8))},
    "one generator": lambda rank: {
        "subject_sampler": RandomSampler(range(8), generator=torch.Generator().manual_seed(1))
    },
    "own generators": lambda rank: {"subject_sampler": Shuffling(rank)},
}


def resumed_from_rank_0(first, resumed):
    trained_on(first)
    trained_on(itertools.islice(batches := iter(first), 2))
    dist.broadcast_object_list(states := [saved(first)])
    resumed.load_state_dict(states[0])
    return stream(resumed, 2), stream(batches) + stream(first)


@pytest.mark.parametrize("order", OWN_ORDERS.values(), ids=OWN_ORDERS)
def test_the_state_of_rank_0_resumes_ranks_with_seeds_of_their_own(order):
    def work(rank):
        options = {"patch_transform": tio.RandomNoise()}
        return resumed_from_rank_0(*(loader_of(seed=10 * run + rank, **order(rank), **options) for run in (1, 2)))

    for resumed, unbroken in on_ranks(work):
        assert resumed == unbroken


def test_the_state_of_rank_0_is_refused_by_a_rank_that_cannot_draw_its_order_again():
    with pytest.raises(StateError, match="Rank 1 cannot work out its own order"):
        on_ranks(lambda rank: resumed_from_rank_0(*(loader_of(subject_sampler=Shuffling(run)) for run in (1, 2))))

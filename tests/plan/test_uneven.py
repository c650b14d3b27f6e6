"""`uneven`, and the helpers with which users test their own epochs."""

import os

import pytest
import torch
import torch.distributed as dist
import torchio as tio
from helpers import make_queue, make_subjects, served
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from patchq import ArgumentError, ShardSampler, SubjectsLoader, World
from patchq.testing import assert_even_epoch, simulate_epoch

COUNTS = [1, 2, 3, 4, 5, 6, 7, 20]
SAMPLERS = [
    DistributedSampler,
    lambda *where: DistributedSampler(*where, shuffle=False),
    ShardSampler,
    lambda *where: ShardSampler(*where, static=True, layout="contiguous"),
    lambda *where: ShardSampler(*where, pad=False),
]


def nameless(values):
    """Subjects that have no file and no item but their image."""
    return [tio.Subject(image=tio.ScalarImage(tensor=torch.full((1, 4, 4, 4), value))) for value in values]


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=9).filter(any),
    st.integers(1, 4),
    st.sampled_from(SAMPLERS),
    st.sampled_from(["pad", "drop"]),
)
def test_pad_and_drop_give_one_length_for_every_rank_and_epoch(counts, ranks, sampler, uneven):
    lengths = set()
    for rank in range(ranks):
        queue = make_queue(counts, subject_sampler=sampler(counts, ranks, rank), uneven=uneven)
        for epoch in range(4):
            queue.set_epoch(epoch)
            try:
                plan = queue.plan()
            except ArgumentError:
                assert uneven == "drop" and (0 in counts or len(counts) < ranks)
                return
            changes = [count - counts[index] for index, count in zip(plan.subjects, plan.counts, strict=True)]
            if any(counts[index] for index in queue.subject_sampler):
                assert min(changes) >= 0 if uneven == "pad" else max(changes) <= 0
            lengths.add(len(queue))
        assert served(queue).total() == len(queue)
    assert len(lengths) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_without_a_process_group_unequal_lengths_are_served_with_a_warning_unless_they_are_kept():
    queue = make_queue(COUNTS, subject_sampler=DistributedSampler(COUNTS, 2, 0, shuffle=False))
    with pytest.warns(UserWarning, match=r"rank 0: 16, rank 1: 32.*shard=True.*uneven=\"pad\""):
        next(iter(queue))
    queue = make_queue(COUNTS, subject_sampler=queue.subject_sampler, uneven="keep")
    assert len(queue) == len(list(queue)) == 16


def test_simulation_reads_no_voxels_and_agrees_with_the_real_stream(tmp_path):
    subjects = make_subjects(COUNTS, tmp_path)
    for file in tmp_path.iterdir():
        file.unlink()
    ranks = simulate_epoch(lambda rank, size: SubjectsLoader(make_queue(subjects, shard=True), 5), 3, epoch=2)
    assert [(rank.rank, rank.patches, rank.steps) for rank in ranks] == [(r, 16, 4) for r in range(3)]
    real = make_queue(COUNTS, shard=World(1, 3))
    real.set_epoch(2)
    assert served(real) == dict(zip(ranks[1].subjects, ranks[1].counts, strict=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda rank, size: make_queue([3, 4, 0, 4], shard=True),
        lambda rank, size: make_queue(COUNTS, subject_sampler=ShardSampler(COUNTS), uneven="pad"),
        lambda rank, size: make_queue(COUNTS, subject_sampler=DistributedSampler(COUNTS, size, rank), uneven="drop"),
        lambda rank, size: make_queue(make_subjects(6)[rank::size], shard=False),
        lambda rank, size: make_queue(subject_sampler=DistributedSampler(range(6))),
        lambda rank, size: make_queue(subject_sampler=DistributedSampler(range(6)) if dist.is_initialized() else None),
        lambda rank, size: make_queue(make_subjects(6)[dist.get_rank() :: int(os.environ["WORLD_SIZE"])], shard=False),
        lambda rank, size: make_queue(subject_sampler=range(rank, 6, size)),
        lambda rank, size: make_queue(subject_sampler=WeightedRandomSampler([1] * 6, 4)),
        lambda rank, size: make_queue(nameless(range(6))[rank::size], shard=False),
        lambda rank, size: make_queue(nameless([0] * 6)[rank::size], shard=False),
    ],
)
def test_an_even_epoch_passes(make):
    assert assert_even_epoch(make, 2, epoch=1) is None
    assert not dist.is_initialized() and "RANK" not in os.environ


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda rank, size: make_queue(nameless(range(4))[rank : rank + 2], shard=False), "Duplicated: Subject 0"),
        (lambda rank, size: make_queue(shard=True, order_seed=rank), "different subjects or orders"),
        (lambda rank, size: make_queue(make_subjects(6)[:: 1 - 2 * rank], shard=True), "Missing"),
        (lambda rank, size: make_queue(make_subjects(6)[:: 1 - 2 * rank], shard=True, patches_per_epoch=8), "orders"),
        (lambda rank, size: make_queue(COUNTS, subject_sampler=RandomSampler(COUNTS, True, 3)), "numbers of steps"),
    ],
)
def test_ranks_that_disagree_fail(make, fault):
    with pytest.raises(AssertionError, match=fault):
        assert_even_epoch(make, 2)


def test_ranks_whose_own_folders_have_the_same_file_names_pass(tmp_path):
    def make(rank, size):
        (tmp_path / str(rank)).mkdir()
        return make_queue(make_subjects(2, tmp_path / str(rank)), shard=False)

    assert assert_even_epoch(make, 2) is None


@pytest.mark.parametrize(
    ("counts", "sampler", "message"),
    [
        (COUNTS, lambda r: DistributedSampler(COUNTS, 2, r, False), r"(?s)different numbers of steps.*1 +4 +32 +32"),
        ([2] * 5, lambda r: DistributedSampler(range(5), 2, r, False), r"Duplicated: Subject 0\."),
        ([2] * 5, lambda r: DistributedSampler(range(5), 2, r, False, drop_last=True), r"Missing: Subject 4\."),
        ([2] * 2, lambda r: None, "Duplicated: Subject 0; Subject 1"),
    ],
)
def test_an_uneven_epoch_fails_with_the_cause_and_a_table(counts, sampler, message):
    with pytest.raises(AssertionError, match=message):
        assert_even_epoch(lambda rank, size: make_queue(counts, subject_sampler=sampler(rank)), 2)

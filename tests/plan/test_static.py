"""`static=True`: each rank keeps its subjects, and the epochs stay even and exact."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torchio as tio
from caches import entries, hits
from helpers import make_queue, make_subjects, served, stream
from hypothesis import assume, given
from hypothesis import strategies as st
from states import assert_resumes_at_every_step, saved

from patchq import ArgumentError, ShardSampler, StateError, SubjectsLoader, World
from patchq.testing import assert_even_epoch, simulate_epoch

pytestmark = pytest.mark.filterwarnings("ignore:.*has a weight and 0 patches")

COUNTS = st.lists(st.integers(0, 7), min_size=1, max_size=12).filter(any)


def maker(subjects, **options):
    return lambda rank, size: make_queue(subjects, shard=World(rank, size), static=True, **options)


def tally(ranks):
    return [Counter(np.repeat(rank.subjects, rank.counts).tolist()) for rank in ranks]


@given(COUNTS, st.integers(1, 6), st.booleans())
def test_each_rank_keeps_its_subjects_and_every_patch_is_served_once(counts, size, shuffle):
    make = maker(make_subjects(counts), shuffle_subjects=shuffle)
    epochs = [simulate_epoch(make, size, epoch) for epoch in range(3)]
    for epoch, ranks in enumerate(epochs):
        assert_even_epoch(make, size, epoch)
        assert {rank.patches for rank in ranks} == {-(-sum(counts) // size)}
        assert [set(rank.subjects) for rank in ranks] == [set(rank.subjects) for rank in epochs[0]]
    assert sum(len(rank.subjects) for rank in epochs[0]) < np.count_nonzero(counts) + size


def test_each_epoch_has_a_new_order_and_another_seed_deals_anew():
    subjects = make_subjects(20)
    first, second = (simulate_epoch(maker(subjects), 2, epoch)[0].subjects for epoch in range(2))
    assert first != second and sorted(first) == sorted(second) != list(range(10))
    assert set(simulate_epoch(maker(subjects, order_seed=1), 2)[0].subjects) != set(first)


def test_ranks_that_share_a_subject_serve_different_patches_of_it():
    class Numbering(tio.UniformSampler):
        def __call__(self, subject):
            for number, patch in enumerate(super().__call__(subject)):
                patch["number"] = number
                yield patch

    make = maker(make_subjects([4, 5, 3]), sampler=Numbering(4))
    patches = [(patch["index"], patch["number"]) for rank in range(4) for patch in make(rank, 4)]
    assert sorted(patches) == [(index, n) for index, count in enumerate([4, 5, 3]) for n in range(count)]


@given(COUNTS, st.integers(1, 4), st.integers(1, 30))
def test_a_fixed_length_goes_evenly_through_each_ranks_own_subjects(counts, size, length):
    assume(sum(counts) % size == 0)
    subjects, each, own = make_subjects(counts), -(-length // size), sum(counts) // size
    assert_even_epoch(make := maker(subjects, patches_per_epoch=length), size)
    epochs = [tally(simulate_epoch(make, size, epoch)) for epoch in range(own)]  # So many epochs are `each` cycles.
    for rank, cycle in enumerate(tally(simulate_epoch(maker(subjects), size))):
        assert sum((epoch[rank] for epoch in epochs), Counter()) == {index: n * each for index, n in cycle.items()}


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_weights_hold_over_the_whole_job(size):
    weights = [5, 0, 1, 1, 2, 0.5, 0.5]
    make = maker(make_subjects([2] * 7), subject_weights=weights, patches_per_epoch=420)
    assert_even_epoch(make, size)
    epochs = [tally(simulate_epoch(make, size, epoch)) for epoch in range(4)]
    total = sum(itertools.chain(*epochs), Counter())
    assert [total[index] / 4 for index in range(7)] == pytest.approx([42 * weight for weight in weights], abs=2)
    assert all(list(map(set, epoch)) == list(map(set, epochs[0])) for epoch in epochs)
    assert sum(map(len, epochs[0])) < 6 + size and not total[1]


@pytest.mark.parametrize("options", [{}, {"patches_per_epoch": 7}, {"subject_weights": [3, 1, 1, 2]}], ids=str)
def test_every_step_resumes(options):
    subjects = make_subjects([3, 2, 4, 2])
    assert_resumes_at_every_step(lambda seed: SubjectsLoader(maker(subjects, seed=seed, **options)(1, 2), 2))


def test_another_world_finishes_the_epoch_and_then_has_its_own_deal():
    make = maker(make_subjects(8))
    queues = [make(rank, 2) for rank in range(2)]
    before = [patch for queue in queues for patch in itertools.islice(queue, 3)]
    others = [make(rank, 3) for rank in range(3)]
    for queue in others:
        queue.load_state_dict(saved(queues[0]))
    assert served([*before, *itertools.chain(*others)]) == dict.fromkeys(range(8), 3)
    assert [served(queue) for queue in others] == tally(simulate_epoch(make, 3, epoch=1))


def test_a_state_of_the_other_kind_is_refused():
    next(iter(queue := make_queue(4, shard=World(0, 2))))
    with pytest.raises(StateError, match="static"):
        maker(4)(0, 2).load_state_dict(saved(queue))


@pytest.mark.parametrize(
    "options", [{}, {"patches_per_epoch": 9}, {"subject_weights": [1] * 6}, {"evaluation": True}], ids=str
)
def test_prepare_fills_only_this_ranks_part(tmp_path, folder, options):
    queue = maker(make_subjects(6, tmp_path), cache_dir=folder, **options)(1, 2)
    queue.prepare()
    assert len(entries(folder)) == 3
    for _ in range(3):
        stream(queue)
        assert hits(queue) == queue.num_subjects


def test_the_test_helper_sees_ranks_that_deal_differently():
    subjects = make_subjects(8)
    with pytest.raises(AssertionError, match="Missing: Subject"):
        assert_even_epoch(lambda rank, size: maker(subjects, patches_per_epoch=4, order_seed=rank)(rank, size), 2)


def test_it_needs_shards():
    with pytest.raises(ArgumentError, match="Pass shard=True too"):
        make_queue(static=True)
    with pytest.raises(ArgumentError, match=r"ShardSampler\(dataset, static=True\)"):
        make_queue(subject_sampler=ShardSampler(range(6), 2, 0), static=True)
    with pytest.raises(TypeError, match="static must be True or False"):
        make_queue(shard=True, static="no")

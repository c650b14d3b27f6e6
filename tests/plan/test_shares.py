"""Epochs of a fixed length, and weighted ones: each subject's share, on any number of ranks."""

import copy
import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import Log, frozen, make_queue, make_subjects, served, stream, worker_pids
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from states import assert_resumes_at_every_step, saved
from torch.utils.data import DistributedSampler

from patchq import ArgumentError, StateError, SubjectsLoader, World
from patchq.testing import assert_even_epoch, simulate_epoch

pytestmark = pytest.mark.filterwarnings("ignore:.*has a weight and 0 patches")

COUNTS = st.lists(st.integers(0, 7), min_size=1, max_size=9).filter(any)
WEIGHT = st.sampled_from([0, 1, 3]) | st.floats(0.01, 50)


@st.composite
def cases(draw, longest=80):
    """Counts, and the arguments of a fixed length, of weights, or of both."""
    counts = draw(COUNTS)
    weights = draw(st.none() | st.lists(WEIGHT, min_size=len(counts), max_size=len(counts)))
    assume(weights is None or np.dot(weights, counts))
    length = draw(st.integers(1, longest) if weights is None else st.none() | st.integers(1, longest))
    return counts, {"subject_weights": weights, "patches_per_epoch": length}


def shares(queue, epoch):
    queue.set_epoch(epoch)
    plan = queue.plan()
    return np.bincount(plan.subjects, plan.counts, len(queue.subjects_dataset))


def line(queue, epoch):
    queue.set_epoch(epoch)
    return np.repeat(queue.plan().subjects, queue.plan().counts).tolist()


@given(COUNTS, st.integers(1, 80), st.sampled_from([False, True]), st.sampled_from([0, 10**15]))
def test_epochs_are_the_next_stretches_of_reshuffled_cycles(counts, length, shard, first):
    total, subjects = sum(counts), make_subjects(counts)
    fixed, plain = (make_queue(subjects, shard=shard, patches_per_epoch=n) for n in (length, None))
    stretches = [line(fixed, first * total + epoch) for epoch in range(8)]
    cycles = itertools.chain.from_iterable(line(plain, epoch) for epoch in itertools.count(first * length))
    assert stretches == [list(itertools.islice(cycles, length)) for _ in range(8)] and len(fixed) == length


@pytest.mark.parametrize("shard", [None, World(1, 3)])
def test_the_datasets_own_length_changes_nothing(shard):
    queues = [make_queue([3, 1, 4, 2], shard=shard, patches_per_epoch=length) for length in (10, None)]
    assert stream(queues[0], 3) == stream(queues[1], 3)


def test_a_grid_goes_on_from_where_the_last_epoch_stopped():
    (subject,) = make_subjects(1)
    grid = tio.GridSampler(subject, 6)
    queue = make_queue([subject], 1, len(grid), grid, patches_per_epoch=3)
    locations = [patch["location"].tolist() for _ in range(len(grid)) for patch in queue]
    assert locations == grid.locations.tolist() * 3


@pytest.mark.slow
@given(cases().filter(lambda case: case[1]["subject_weights"]), st.booleans(), st.sampled_from([0, 2**60]))
def test_weights_are_met_to_within_a_visit_in_each_epoch_and_over_many(case, shard, first):
    counts, options = case
    queue, length = make_queue(counts, shard=shard, **options), options["patches_per_epoch"] or sum(counts)
    weights = np.array(options["subject_weights"]) * np.sign(counts)
    due, got = length * weights / weights.sum(), np.array([shares(queue, first + epoch) for epoch in range(64)])
    assert (got.sum(axis=1) == length).all() and not got[:, weights == 0].any()
    assert (abs(got - due) <= counts).all()
    # A block of epochs is exact to the patch, and a part of one to the visit.
    assert (abs(got.sum(axis=0) - 64 * due) <= np.add(counts, max(1, 64 * length // (16 * sum(counts))))).all()


def test_no_first_epoch_is_biased():
    counts, weights = [1, 7, 4, 4, 2], np.array([0.02, 1, 3, 0.5, 9])
    queue = make_queue(counts, subject_weights=weights, patches_per_epoch=11)
    got = []
    for queue.seed in range(1500):
        got.append(shares(queue, 0))
    assert (abs(np.mean(got, axis=0) - 11 * weights / weights.sum()) < 4 * np.std(got, axis=0) / 1500**0.5).all()


def test_short_weighted_epochs_make_whole_visits_and_starve_no_subject():
    queue = make_queue(256, samples_per_volume=8, subject_weights=[1] * 256, patches_per_epoch=64)
    got = np.array([shares(queue, epoch) for epoch in range(64)])
    assert set(got.flat) == {0, 8} and (got[:32].sum(axis=0) == 8).all() and not np.array_equal(got[:32], got[32:])
    queue.subject_weights = np.random.default_rng(0).uniform(0.5, 2, 256)
    assert sum(np.count_nonzero(shares(queue, epoch)) for epoch in range(100)) < 1.15 * 100 * 8


def test_a_subjects_visits_are_spread_through_the_epoch_and_have_their_own_draws():
    options = {"subject_weights": [8] + [1] * 24, "shuffle_patches": False, "patches_per_epoch": 32}
    queue = make_queue(25, samples_per_volume=1, transform=tio.RandomNoise(), **options)
    places = []
    for epoch in range(200):
        queue.set_epoch(epoch)
        places.append(np.flatnonzero(np.equal(queue.plan().subjects, 0)))
    assert np.allclose(np.mean(places, axis=0), np.arange(8) * 4 + 1.5, atol=0.6) and np.diff(places).max() < 20
    assert len({frozen(patch.applied_transforms[0]) for _ in range(2) for patch in queue if patch["index"] == 0}) == 16


@given(cases(), st.integers(1, 9), st.integers(0, 50))
def test_ranks_take_equal_steps_and_serve_one_ranks_line_between_them(case, size, epoch):
    counts, options = case
    subjects = make_subjects(counts)

    def make(rank, size):
        return make_queue(subjects, shard=True, seed=rank, **options)

    assert_even_epoch(make, size, epoch)
    whole, ranks = line(make(0, 1), epoch), simulate_epoch(make, size, epoch)
    for rank, part in zip(ranks, np.array_split(whole, size), strict=True):
        own = np.repeat(rank.subjects, rank.counts).tolist()
        assert len(own) == -(-len(whole) // size) and own[: len(part)] == part.tolist() and own[-1] in whole


@pytest.mark.parametrize("differs", [{"order_seed": 5}, {"subject_weights": range(12)}])
def test_assert_even_epoch_finds_ranks_that_disagree(differs):
    def make(rank, size):
        options = {"patches_per_epoch": 18, "subject_weights": [1] * 12} | (differs if rank else {})
        return make_queue(12, shard=True, **options)

    with pytest.raises(AssertionError, match=r"Missing: Subject \d+.*\nDuplicated: Subject \d+"):
        assert_even_epoch(make, 2)


@settings(max_examples=20)
@given(cases(longest=12), st.sampled_from([None, World(0, 2), World(2, 3)]), st.sampled_from([None, 2]))
def test_the_rest_of_the_stream_is_bit_identical_from_every_step(case, shard, batch_size):
    counts, options = case
    assume(options["patches_per_epoch"] or sum(counts) < 15)
    subjects = make_subjects(counts)
    assert_resumes_at_every_step(
        lambda seed: SubjectsLoader(make_queue(subjects, 3, seed=seed, shard=shard, **options), batch_size)
    )


@pytest.mark.slow
@settings(max_examples=25)
@given(cases(longest=24), st.integers(1, 4), st.integers(1, 4))
def test_another_number_of_ranks_serves_what_was_left_from_every_step(case, before, after):
    counts, options = case
    subjects, length = make_subjects(counts), options["patches_per_epoch"] or sum(counts)

    def job(size):
        return [make_queue(subjects, 3, shard=World(rank, size), **options) for rank in range(size)]

    first = job(before)
    passes, rest = [iter(queue) for queue in first], [stream(queue) for queue in job(before)]
    for step in range(1, -(-length // before)):
        for patches in passes:
            next(patches)
        for queue in (second := job(after)):
            queue.load_state_dict(saved(first[-1]))
        streams, left = [stream(queue) for queue in second], Counter(p for own in rest for p in own[step:])
        got = Counter(itertools.chain(*streams))
        assert len(set(map(len, streams))) == 1
        assert (left - got).total() <= -length % before and (got - left).total() < after  # Each world's padding.


@pytest.mark.parametrize("replace", ["assigned", "in a list", "in a tensor"])
def test_weights_are_replaced_between_epochs_and_the_workers_stay(workers, replace):
    weights = torch.tensor([1.0, 1, 0, 0], requires_grad=True) if replace == "in a tensor" else [1, 1, 0, 0]
    queue = make_queue(4, subject_weights=weights, num_workers=workers)
    patches = iter(queue)
    first, pids = [next(patches), next(patches)], workers and worker_pids()
    if replace == "assigned":
        queue.subject_weights = np.array([0, 0, 3, 1])
    elif replace == "in a list":
        weights[:] = 0, 0, 3, 1
    else:
        weights.data[:] = torch.tensor([0, 0, 3, 1])
    assert len(queue) == 12 and served([*first, *patches]) == {0: 6, 1: 6}
    (fresh := make_queue(4, subject_weights=[0, 0, 3, 1])).set_epoch(1)
    assert stream(second := list(queue)) == stream(fresh) and served(second) == {2: 9, 3: 3}
    assert pids == (workers and worker_pids())


def test_a_cursor_finishes_its_epoch_under_the_old_weights():
    queue = make_queue(2, subject_weights=[1, 0])
    first = queue[0]
    queue.subject_weights = [0, 1]
    assert [patch["index"] for patch in [first, *(queue[0] for _ in range(11))]] == [0] * 6 + [1] * 6


@pytest.mark.parametrize("shard", [None, World(1, 2)])
def test_a_state_or_a_copy_keeps_the_weights_that_its_epoch_began_with(shard):
    def make(weights):
        return make_queue(4, subject_weights=weights, shard=shard, patches_per_epoch=20)

    patches = iter(queue := make([5, 1, 0, 2]))
    for _ in range(3):
        next(patches)
    queue.subject_weights = [0, 0, 1, 0]
    state, copies = saved(queue), [copy.deepcopy(queue), pickle.loads(pickle.dumps(queue))]
    rest = stream(patches) + stream(queue)
    for resumed in (make([0, 0, 1, 0]), *copies):
        resumed.load_state_dict(resumed.state_dict() if resumed in copies else state)
        assert saved(resumed) == state and stream(resumed, 2) == rest


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"patches_per_epoch": 9}, {}, "subject_weights: True in the state, None here"),
        ({"patches_per_epoch": 8, "subject_weights": [1, 2]}, {}, "patches_per_epoch: 9 in the state, 8 here"),
        ({"patches_per_epoch": 9, "subject_weights": [1, 2]}, {"subject_weights": [1]}, "damaged"),
        ({"patches_per_epoch": 9, "subject_weights": [1, 2]}, {"subject_weights": None}, "damaged"),
        ({"patches_per_epoch": 9, "subject_weights": [1, 2]}, {"delivered": 10}, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(options, change, message):
    state = saved(make_queue(2, shard=True, patches_per_epoch=9, subject_weights=[1, 2]))
    with pytest.raises(StateError, match=message):
        make_queue(2, shard=True, **options).load_state_dict(state | change)


def test_a_subject_of_weight_0_is_never_opened(tmp_path, workers):
    subjects, log = make_subjects(4, tmp_path), Log(tmp_path / "log")
    (tmp_path / "image_0.nii.gz").unlink()
    options = {"subject_weights": [0, 1, 2, 0], "patches_per_epoch": 7, "cache_dir": tmp_path / "cache"}
    queue = make_queue(subjects, transform=log, shard=World(1, 2), num_workers=workers, **options)
    queue.prepare()
    assert queue.check().ok and queue.get_max_memory() and len(stream(queue, 6)) == 24
    assert set(log.indices()) == {1, 2}


def test_a_weight_with_no_patches_to_give_is_announced():
    with pytest.warns(UserWarning, match="Subject 1 has a weight and 0 patches"):
        assert served(make_queue([2, 0, 2], subject_weights=[1, 5, 1])) == {0: 2, 2: 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subject_weights": [1, 2]}, "has 2 numbers, and the dataset has 3"),
        ({"subject_weights": [1, -2, 1]}, "Subject 1 has -2.0"),
        ({"subject_weights": torch.tensor([1, 1, torch.nan])}, "Subject 2 has nan"),
        ({"subject_weights": [np.inf, 1, 1]}, "Subject 0 has inf"),
        ({"subject_weights": [0, 0, 0]}, "0 for every subject,"),
        ({"subject_weights": [0, 0, 1]}, "0 for every subject that has any patches"),
        ({"subject_weights": {0: 1, 1: 1, 2: 1}}, "flat list of numbers"),
        ({"subject_weights": ["1", "2", "3"]}, "flat list of numbers"),
        ({"subject_weights": np.ones((3, 1))}, "flat list of numbers"),
        ({"patches_per_epoch": 0}, "at least 1"),
        ({"patches_per_epoch": 2.5}, "an integer"),
        ({"patches_per_epoch": 10**12}, "at most 1000000000"),
        ({"patches_per_epoch": 4, "subject_sampler": [0]}, "cannot go with patches_per_epoch.*shard=True"),
        ({"subject_weights": [1] * 3, "subject_sampler": DistributedSampler(range(3), 2, 0)}, "cannot go with subj"),
    ],
)
def test_bad_arguments_are_refused_when_given_and_when_replaced(options, message):
    with pytest.raises(ArgumentError, match=message):
        make_queue([2, 2, 0], **options)
    vars(queue := make_queue([2, 2, 0])).update(options)
    with pytest.raises(ArgumentError, match=message):
        len(queue)


@pytest.mark.parametrize("scale", [1e308, 5e-324])
def test_only_the_ratios_of_weights_count(scale):
    assert shares(make_queue(3, subject_weights=[scale, 0, scale], patches_per_epoch=12), 0).tolist() == [6, 0, 6]

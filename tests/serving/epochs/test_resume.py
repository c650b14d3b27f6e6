"""Saved states: a resumed queue serves the rest of the same stream."""

import itertools
import json
import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import ROOT, Log, frozen, make_queue, make_subjects, stream
from hypothesis import assume, given
from hypothesis import strategies as st
from states import OwnSampler, assert_resumes_at_every_step, saved
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from patchq import ShardSampler, StateError, SubjectsLoader, World
from patchq.serving.engine import engine_of

COUNTS = [1, 2, 0, 4, 5, 3]


CASES = {
    "alone": dict,
    "shard": lambda: {"shard": World(1, 2), "patch_transform": tio.RandomNoise()},
    "distributed": lambda: {"subject_sampler": DistributedSampler(COUNTS, 2, 1), "uneven": "pad"},
    "shard sampler": lambda: {"subject_sampler": ShardSampler(COUNTS, 2, 0, static=True), "uneven": "drop"},
    "own generator": lambda: {"subject_sampler": RandomSampler(COUNTS), "sampler": OwnSampler(4)},
    "list": lambda: {"subject_sampler": [4, 1, 4], "shuffle_patches": False},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize(("batch_size", "drop_last"), [(None, False), (2, False), (2, True)])
def test_the_rest_of_the_stream_is_bit_identical(case, batch_size, drop_last):
    def make(seed):
        queue = make_queue(COUNTS, 4, transform=tio.RandomNoise(), seed=seed, **case())
        return SubjectsLoader(queue, batch_size, drop_last=drop_last)

    assert_resumes_at_every_step(make)


@pytest.mark.slow
def test_resuming_does_not_depend_on_workers_or_the_cache(tmp_path):
    subjects = make_subjects(COUNTS, tmp_path)
    assert_resumes_at_every_step(
        lambda seed: SubjectsLoader(make_queue(subjects, seed=seed, num_workers=1), 3),
        lambda seed: SubjectsLoader(make_queue(subjects, seed=seed, num_workers=2, cache_dir=tmp_path / "cache"), 3),
    )


def test_finished_subjects_are_not_read_again(tmp_path):
    queue = make_queue(10, 4, 2)
    before = Counter(patch["index"] for patch in itertools.islice(queue, 13))
    resumed = make_queue(10, 4, 2, transform=(log := Log(tmp_path / "log")))
    resumed.load_state_dict(saved(queue))
    assert len(resumed) == 20 and len(list(resumed)) == 7
    assert sorted(log.indices()) == [index for index in range(10) if before[index] < 2]


def test_a_loaded_position_survives_set_epoch_and_a_peek_but_only_once():
    queue = make_queue()
    queue.set_epoch(2)
    whole = stream(queue)
    queue.set_epoch(2)
    list(itertools.islice(queue, 5))
    resumed = make_queue()
    resumed.load_state_dict(saved(queue))
    next(iter(resumed))
    resumed.set_epoch(2)
    assert stream(resumed) == whole[5:]
    resumed.set_epoch(2)
    assert stream(resumed) == whole


@pytest.mark.parametrize(
    "split",
    [lambda r: {"shard": World(r, 3)}, lambda r: {"subject_sampler": DistributedSampler(range(6), 3, r)}],
    ids=["shard", "sampler"],
)
def test_one_ranks_state_restores_every_rank(split):
    queues = [make_queue(**split(rank)) for rank in range(3)]
    passes = list(map(iter, queues))
    for patches in passes:
        list(itertools.islice(patches, 2))
    state = saved(queues[1])
    for rank, patches in enumerate(passes):
        resumed = make_queue(seed=99, **split(rank))
        resumed.load_state_dict(state)
        assert stream(resumed) == stream(patches)


def test_a_sampler_that_cannot_be_asked_again_is_resumed_from_the_state():
    def make(seed):
        return make_queue(subject_sampler=RandomSampler(range(6), generator=torch.Generator().manual_seed(seed)))

    patches = iter(queue := make(1))
    list(itertools.islice(patches, 4))
    (resumed := make(2)).load_state_dict(saved(queue))
    assert stream(resumed, 3) == stream(patches) + stream(queue, 2)


def test_another_ranks_state_is_refused_where_it_cannot_be_exact(monkeypatch):
    list(itertools.islice(queue := make_queue(shard=False), 4))
    state = saved(queue)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(StateError, match="Rank 1 cannot work out its own order"):
        make_queue(shard=False, seed=5).load_state_dict({**state, "world_size": 2})
    (same_seed := make_queue(shard=False)).load_state_dict({**state, "world_size": 2})
    assert stream(same_seed) == stream(make_queue(shard=False))[4:]


@pytest.mark.slow
@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=8).filter(any),
    st.lists(st.tuples(st.integers(1, 5), st.floats(0, 0.99)), min_size=2, max_size=3),
)
def test_other_numbers_of_ranks_serve_exactly_what_was_left(counts, worlds):
    subjects = make_subjects(counts, shape=(40, 40, 6))

    def queues(size, state=None):
        made = [make_queue(subjects, 3, transform=tio.RandomNoise(), shard=World(r, size)) for r in range(size)]
        for queue in made if state else ():
            queue.load_state_dict(state)
        return made

    def identity(patch):
        return patch["index"], patch.image.data.numpy().tobytes()

    def real_patches(queue):
        """In plan order, the padding is last."""
        padding = sum(n >= visit.quota for visit in engine_of(queue).schedule().visits for n in visit.numbers)
        queue.shuffle_patches = False
        return list(map(identity, queue))[: len(queue) - padding]

    wanted = Counter(patch for queue in queues(worlds[0][0]) for patch in real_patches(queue))
    assert Counter(index for index, _ in wanted.elements()) == +Counter(dict(enumerate(counts)))
    got, state = Counter(), None
    for turn, (size, fraction) in enumerate(worlds, 1):
        ranks, left = queues(size, state), (wanted - got).total()
        rests = [list(map(identity, queue)) for queue in queues(size, state)]
        (length,) = set(map(len, rests))
        assert length <= -(-left // size) + (state is not None and state["world_size"] == size)
        steps = length if turn == len(worlds) else int(fraction * length)
        if turn == 1:  # An epoch that has not begun is laid out afresh.
            assume(length > 1)
            steps = max(steps, 1)
        got += Counter(patch for rest in rests for patch in rest[:steps])
        list(itertools.islice(ranks[-1], steps))
        state = saved(ranks[-1])
    assert not wanted - got
    assert (got - wanted).total() <= sum(size - 1 for size, _ in worlds)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subjects": 7}, "dataset size: 6 in the state, 7 here"),
        ({"subjects": make_subjects(6)[::-1]}, "dataset files"),
        ({"subjects": [3, 3, 3, 3, 3, 4]}, "patch counts"),
        ({"max_length": 9}, "max_length: 5 in the state, 9 here"),
        ({"order_seed": 1}, "order_seed"),
        ({"sampler": tio.UniformSampler(3)}, "patch_size"),
        ({"subject_sampler": DistributedSampler(range(6), 2, 0, seed=1)}, "subject_sampler.seed"),
        ({"subject_sampler": DistributedSampler(range(6), 3, 0)}, "world size.*2 in the state, 3 here"),
    ],
)
def test_a_state_from_another_queue_is_refused_with_what_differs(change, message):
    options = {"subject_sampler": DistributedSampler(range(6), 2, 0)}
    list(itertools.islice(queue := make_queue(**options), 3))
    with pytest.raises(StateError, match=message):
        make_queue(**{**options, **change}).load_state_dict(saved(queue))


@pytest.mark.parametrize("damage", [{"version": 2}, {"delivered": -1}, {"delivered": 99}, {"earlier_worlds": 3}])
def test_a_damaged_or_newer_state_is_refused(damage):
    queue = make_queue(shard=True)
    with pytest.raises(StateError):
        queue.load_state_dict({**saved(queue), **damage})


def test_a_state_is_small_and_survives_moving_the_dataset(tmp_path):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    list(itertools.islice(queue := make_queue(make_subjects(30, tmp_path / "a"), shard=True), 9))
    moved = make_queue(make_subjects(30, tmp_path / "b"), shard=True)
    moved.load_state_dict(saved(queue))
    assert len(list(moved)) == 81 and len(json.dumps(saved(queue))) < 600


def test_a_version_1_state_still_resumes():
    fixture = json.loads((ROOT / "tests/fixtures/state_v1.json").read_text())
    for rank, expected in enumerate(fixture["rest_on_two_ranks"]):
        queue = make_queue([1, 2, 3, 4, 5, 6, 7, 20], 6, shard=World(rank, 2))
        queue.load_state_dict(fixture["state"])
        assert [patch["index"] for patch in queue] == expected


CHANGES = {
    "max_length": 9,
    "samples_per_volume": 4,
    "shuffle_patches": False,
    "shuffle_subjects": False,
    "seed": 5,
    "shard": True,
    "subject_sampler": [0, 1, 2, 3, 4, 5],
}


def in_mid_epoch(**options):
    """A queue, and the iterator over the rest of its epoch."""
    patches = iter(queue := make_queue(**options))
    list(itertools.islice(patches, 7))
    return queue, patches


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_state_keeps_the_settings_that_its_position_was_reached_under(name, copied):
    queue, patches = in_mid_epoch()
    before = saved(queue)
    setattr(queue, name, CHANGES[name])
    assert saved(pickle.loads(pickle.dumps(queue)) if copied else queue) == before
    (resumed := make_queue()).load_state_dict(before)
    assert stream(resumed) == stream(patches)
    make_queue(**{name: CHANGES[name]}).load_state_dict(saved(queue))  # At an epoch's end, the new ones count.


@pytest.mark.parametrize("name", CHANGES)
def test_an_argument_changed_after_a_load_counts_from_the_next_epoch(name, workers):
    queue, patches = in_mid_epoch()
    (resumed := make_queue(num_workers=workers)).load_state_dict(state := saved(queue))
    next(iter(resumed))
    for one in (queue, resumed):
        setattr(one, name, CHANGES[name])
    resumed.set_epoch(0)
    assert saved(resumed) == {**state, "last_set_epoch": 0} and len(resumed) == 18
    assert stream(resumed, 2) == stream(patches) + stream(queue)


def test_a_change_after_a_load_that_keeps_the_order_counts_at_once():
    queue, _ = in_mid_epoch(shard=True)
    _, patches = in_mid_epoch(shard=True, seed=4, sampler=tio.UniformSampler(2))
    queue.load_state_dict(saved(queue))
    queue.seed, queue.sampler = 4, tio.UniformSampler(2)
    assert stream(queue) == stream(patches)


def test_a_state_may_be_loaded_before_the_world_is_known(monkeypatch):
    queue, patches = in_mid_epoch(shard=World(1, 2))
    (resumed := make_queue(shard=True)).load_state_dict(saved(queue))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert stream(resumed) == stream(patches)


def test_a_list_that_changes_in_mid_epoch_does_not_change_the_state():
    queue, _ = in_mid_epoch(subject_sampler=(indices := [0, 1, 2, 3]))
    indices.reverse()
    with pytest.raises(StateError, match="indices"):
        make_queue(subject_sampler=indices).load_state_dict(saved(queue))


def test_a_loaded_position_does_not_pass_to_another_dataset_or_a_changed_copy():
    queue, _ = in_mid_epoch()
    queue.load_state_dict(saved(queue))
    (other := pickle.loads(pickle.dumps(queue))).max_length = 9
    with pytest.raises(StateError, match="max_length"):
        list(other)
    for queue.subjects_dataset in (make_subjects(6)[::-1], make_subjects(7)):
        with pytest.raises(StateError, match="dataset has changed"):
            list(queue)
    queue.set_epoch(1)
    assert len(list(queue)) == 21


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_position_outside_its_epoch_is_refused(case):
    list(itertools.islice(queue := make_queue(COUNTS, **case()), 1))
    for damage in ({"delivered": 40}, {"earlier_worlds": [[1, 40]]}):
        with pytest.raises(StateError, match="outside its epoch"):
            queue.load_state_dict({**saved(queue), **damage})


class Stateful:
    """A subject sampler whose `draw` may use and change what it holds."""

    def __init__(self, held, draw):
        self.held, self.draw = held, draw

    def __iter__(self):
        return iter(self.draw(self.held))

    def __len__(self):
        return 6


STATEFUL = {
    "torch": lambda seed: WeightedRandomSampler([1] * 6, 6, generator=torch.Generator().manual_seed(seed)),
    "random": lambda seed: Stateful(random.Random(seed), lambda rng: rng.sample(range(6), 6)),
    "NumPy": lambda seed: Stateful(np.random.default_rng(seed), lambda rng: rng.permutation(6)),
    "old NumPy": lambda seed: Stateful(np.random.RandomState(seed), lambda rng: rng.permutation(6)),
    "shuffled in place": lambda _: Stateful(list(range(6)), lambda order: random.shuffle(order) or order),
    "a counter": lambda _: Stateful([], lambda calls: calls.append(0) or np.roll(range(6), len(calls))),
}


@pytest.mark.parametrize("sampler", STATEFUL.values(), ids=STATEFUL)
def test_a_subject_sampler_that_keeps_state_resumes_at_every_step(sampler):
    def make(seed):
        loader = SubjectsLoader(make_queue(seed=seed, subject_sampler=sampler(seed)), 6)
        assert len(loader) == 3
        return loader

    assert_resumes_at_every_step(make)


def test_a_subject_sampler_with_its_own_generator_gives_the_order_that_it_gives_alone():
    plain, queue = STATEFUL["torch"](1), make_queue(6, 1, 1, subject_sampler=STATEFUL["torch"](1))
    assert [[patch["index"] for patch in queue] for _ in range(3)] == [list(plain) for _ in range(3)]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, "a sampler's"])
@pytest.mark.parametrize("done", [0, 4])
def test_weights_that_training_has_changed_are_resumed_and_can_still_be_changed_in_place(kind, done):
    def start():
        if kind == "a sampler's":
            sampler = WeightedRandomSampler([1.0] * 4, 4)
            return make_queue(4, subject_sampler=sampler), sampler.weights
        return make_queue(4, subject_weights=(weights := kind([1.0] * 4))), weights

    (queue, weights), (resumed, restarted) = start(), start()
    list(queue)
    weights[0] = 0
    list(itertools.islice(patches := iter(queue), done))
    weights[1] = 0
    resumed.load_state_dict(saved(queue))
    assert stream(resumed, 2) == stream(patches) + stream(queue)
    restarted[2] = 0
    assert {patch["index"] for patch in resumed} == {3}


def test_other_weights_in_the_restarted_script_are_meant():
    list(queue := make_queue(3, subject_weights=[1, 1, 1]))
    queue.subject_weights = [1, 0, 0]
    (resumed := make_queue(3, subject_weights=[0, 0, 1])).load_state_dict(saved(queue))
    assert {patch["index"] for patch in resumed} == {2}


def test_weights_that_training_has_added_are_resumed():
    list(queue := make_queue(3))
    queue.subject_weights = [1, 0, 0]
    (resumed := make_queue(3)).load_state_dict(saved(queue))
    assert stream(resumed) == stream(queue)


def picky(patch):
    if patch["location"].sum() % 22 == 0:
        raise ValueError("bad patch")
    return patch


@pytest.mark.filterwarnings("ignore:Skipping a subject")
@pytest.mark.parametrize(("seed", "workers"), [(0, 0), (1, 0), (2, 0), (3, 0), (3, 2)])
@pytest.mark.slow
def test_a_resume_after_skips_in_mid_visit_is_the_unbroken_run(seed, workers):
    def make(**options):
        return make_queue(16, 10, 3, seed=seed, patch_transform=picky, on_error="skip", **options)

    queue, resumed = make(), make(num_workers=workers)
    patches, states = zip(*((frozen(patch), saved(queue)) for patch in queue), strict=True)
    assert queue.stats.to_dict()["skipped_subjects"] > 0
    for step in range(1, len(patches), 3):
        resumed.load_state_dict(states[step - 1])
        assert stream(resumed) == list(patches[step:]), step

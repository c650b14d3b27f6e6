"""`evaluation=True`: the same patches in every pass, on any number of ranks."""

import itertools
from collections import Counter

import pytest
import torch
import torchio as tio
from helpers import frozen, make_queue, make_subjects, stream
from hypothesis import given, settings
from hypothesis import strategies as st
from states import OwnSampler, assert_resumes_at_every_step, saved
from torch.utils.data import DistributedSampler, RandomSampler

from patchq import ArgumentError, ForegroundSampler, Queue, ShardSampler, SubjectsLoader, World
from patchq.testing import assert_even_epoch, simulate_epoch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RANDOM = {"transform": tio.RandomNoise(), "patch_transform": tio.RandomAffine()}


def evaluation(subjects=4, **options):
    return make_queue(subjects, **{"evaluation": True, "seed": None, **options})


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=5).filter(any),
    st.integers(1, 8),
    st.sampled_from([{}, RANDOM, {"sampler": OwnSampler(4)}, {"sampler": ForegroundSampler(4)}]),
    st.integers(0, 9),
)
def test_any_number_of_ranks_serves_one_ranks_patches_once(counts, size, options, epoch):
    subjects = make_subjects(counts)
    whole = list(evaluation(subjects, **options))
    assert [patch["index"] for patch in whole] == [i for i, count in enumerate(counts) for _ in range(count)]

    def passes(split):
        queues = [evaluation(subjects, **options, **split(rank)) for rank in range(size)]
        for rank, queue in enumerate(queues):
            queue.set_epoch(epoch * rank)  # Ranks need not be in step.
        streams = [stream(queue) for queue in queues]
        assert streams == [stream(queue) for queue in queues] and list(map(len, streams)) == list(map(len, queues))
        assert_even_epoch(lambda rank, _: queues[rank], size, epoch)
        return streams

    sharded = passes(lambda rank: {"shard": World(rank, size)})
    assert list(itertools.chain(*sharded)) == stream(whole) and len(sharded[0]) - len(sharded[-1]) in (0, 1)
    dealt = passes(lambda rank: {"subject_sampler": ShardSampler(subjects, size, rank, pad=False)})
    assert Counter(itertools.chain(*dealt)) == Counter(stream(whole))


def test_a_patch_depends_on_the_seed_the_index_and_its_number_alone(tmp_path, workers):
    subjects = make_subjects(3, tmp_path)
    state = torch.get_rng_state()
    whole = stream(evaluation(subjects, **RANDOM))
    assert torch.equal(state, torch.get_rng_state()) and len(set(whole)) == 9
    others = {"max_length": 2, "order_seed": 7, "shuffle_subjects": True, "cache_dir": tmp_path / "cache", "seed": 0}
    assert stream(evaluation(subjects, num_workers=workers, **others, **RANDOM), 3) == whole * 3
    fewer = evaluation(subjects, samples_per_volume=2, subject_sampler=[2, 0], **RANDOM)
    assert stream(fewer) == whole[6:8] + whole[:2]
    assert not set(stream(evaluation(subjects, seed=1, **RANDOM))) & set(whole)


def test_passes_that_end_early_or_overlap_change_nothing_and_give_no_warning(workers):
    loader = SubjectsLoader(evaluation(6, shard=World(1, 2), num_workers=workers), batch_size=2)
    whole = stream(loader)
    for steps in (1, 2, 3, 1, 1, 2):
        assert stream(itertools.islice(loader, steps)) == whole[:steps]
    assert [frozen(pair) for pair in zip(loader, loader, strict=True)] == [("tuple", (b, b)) for b in whole]
    loader.set_epoch(0), stream(loader, 2), loader.set_epoch(1)
    assert stream(loader) == whole


def test_a_rank_may_have_no_patches(workers):
    queue = evaluation([2], shard=World(2, 3), num_workers=workers)
    loader = SubjectsLoader(queue, batch_size=2)
    assert (len(queue), len(loader), queue.num_subjects, stream(loader, 2)) == (0, 0, 0, [])
    report = queue.check()
    assert report.ok and [rank.patches for rank in report.ranks] == [1, 1, 0]
    assert [rank.steps for rank in simulate_epoch(lambda *_: evaluation([2], shard=True), 3)] == [1, 1, 0]


def test_a_pass_resumes_from_every_step_and_on_other_ranks_without_padding():
    assert_resumes_at_every_step(lambda seed: evaluation([3, 0, 4], shard=World(0, 2), seed=seed))
    first = [evaluation([3, 4, 4], shard=World(rank, 2)) for rank in range(2)]
    done = [patch for queue in first for patch in stream(itertools.islice(queue, 2))]
    for queue in (second := [evaluation([3, 4, 4], shard=World(rank, 3)) for rank in range(3)]):
        queue.load_state_dict(saved(first[1]))
    rest = [stream(queue) for queue in second]
    assert list(map(len, rest)) == [3, 2, 2]
    assert Counter(itertools.chain(done, *rest)) == Counter(stream(evaluation([3, 4, 4])))


class ByIndex(Queue):
    def __getitem__(self, index):
        return super().__getitem__(index)


# A subclass is read by a stock loader, which ends the pass while it fills a short last batch.
@pytest.mark.parametrize(("kind", "batch_size"), [(Queue, 1), (Queue, 2), (Queue, 3), (ByIndex, 1)])
@pytest.mark.parametrize("by_subjects", [False, True])
def test_any_ranks_state_resumes_every_rank_at_every_step(kind, batch_size, by_subjects):
    subjects = make_subjects([2, 6, 1, 1, 3])

    def make(rank):
        split = (
            {"subject_sampler": ShardSampler(subjects, 3, rank, pad=False)}
            if by_subjects
            else {"shard": World(rank, 3)}
        )
        return SubjectsLoader(kind(subjects, 5, 1, tio.UniformSampler(4), evaluation=True, **split), batch_size)

    wholes = [stream(make(rank)) for rank in range(3)]
    for saver, rank in itertools.product(range(3), repeat=2):
        for steps, _ in enumerate(loader := make(saver), 1):
            (resumed := make(rank)).load_state_dict(saved(loader))
            is_over = steps == max(map(len, wholes))
            assert stream(resumed, 2) == (wholes[rank] if is_over else wholes[rank][steps:]) + wholes[rank]
        assert (saved(loader)["epoch"], saved(loader)["delivered"]) == (1, 0)


def test_the_cursor_goes_on_into_the_next_pass_from_a_state_past_this_ranks_end():
    first, second = (evaluation([3], shard=World(rank, 2)) for rank in range(2))
    next(iter(first))
    second.load_state_dict(saved(first))
    assert [frozen(second[0])] == stream(evaluation([3], shard=World(1, 2)))


def test_drop_last_is_refused_and_fails_the_assertion():
    def make(rank, size):
        return SubjectsLoader(evaluation(3, shard=True), batch_size=2, drop_last=True)

    with pytest.raises(ArgumentError, match="drop_last would leave out 1 of"):
        list(make(0, 1))
    assert len(list(SubjectsLoader(evaluation(3), batch_size=3, drop_last=True))) == 3
    with pytest.raises(AssertionError, match=r"Missing: Subject 1\."):
        assert_even_epoch(make, 2)


def test_the_assertion_fails_if_every_rank_evaluates_every_subject():
    with pytest.raises(AssertionError, match="Duplicated: Subject 0; Subject 1"):
        assert_even_epoch(lambda *_: evaluation(2), 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patches_per_epoch": 5}, "Remove patches_per_epoch"),
        ({"subject_weights": [1] * 4}, "Remove subject_weights"),
        ({"on_error": "skip"}, "Remove on_error"),
        ({"subject_sampler": ShardSampler(range(4), 2, 0, pad=False), "uneven": "pad"}, "Remove uneven"),
        ({"subject_sampler": ShardSampler(range(4), 3, 0)}, "pad=False"),
        ({"subject_sampler": ShardSampler(range(4), 3, 0, drop_last=True, pad=False)}, "repeat or drop"),
        ({"subject_sampler": DistributedSampler(range(4), 3, 0, shuffle=False)}, "this DistributedSampler may"),
        ({"subject_sampler": RandomSampler(range(4))}, "this RandomSampler may"),
        ({"subject_sampler": [1, 3, -1]}, "gives index 3 more than once"),
        ({"evaluation": "yes"}, "True or False"),
    ],
)
def test_what_would_repeat_or_drop_a_patch_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        evaluation(**options)

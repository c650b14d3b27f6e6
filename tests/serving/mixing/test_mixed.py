"""Every step has exactly the rows asked for, and each source's rows are its queue's own stream."""

import copy
import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import Log, eventually, frozen, make_queue, make_subjects, stream
from hypothesis import given, settings
from hypothesis import strategies as st
from mixes import make_mix, make_queues, own_stream, rows, rows_of
from states import assert_resumes_at_every_step, saved
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from patchq import ArgumentError, MixedLoader, Queue, StateError, SubjectError, SubjectsLoader, World
from patchq.testing import assert_even_epoch, simulate_epoch

SOURCES = st.lists(
    st.tuples(st.lists(st.integers(0, 4), min_size=1, max_size=4).filter(any), st.integers(1, 6)),
    min_size=1,
    max_size=3,
)
WORLDS = st.integers(1, 3).flatmap(lambda size: st.builds(World, st.integers(0, size - 1), st.just(size)))


def assert_own_streams(sources, steps, world, workers):
    counts, sizes = zip(*sources, strict=True)
    queues, alone = (make_queues(counts=counts, shard=world, num_workers=n) for n in (workers, 0))
    sizes = dict(zip(queues, sizes, strict=True))
    with MixedLoader(queues, sizes, steps=steps) as loader:
        served = [step for _ in range(3) for step in loader]
    longest = max(-(-sum(own) // world.size) // size for own, size in sources)
    assert len(served) == 3 * len(loader) == 3 * (steps or longest or 1) and loader.epoch == 2
    for name, size in sizes.items():
        assert {len(step[name]["image"]["data"]) for step in served} == {size}
        assert rows_of(name, served) == own_stream(alone[name], len(served) * size)


@pytest.mark.slow
@given(SOURCES, st.none() | st.integers(1, 5), WORLDS)
def test_each_sources_rows_are_its_queues_own_stream(sources, steps, world):
    assert_own_streams(sources, steps, world, 0)


@pytest.mark.slow
@settings(max_examples=15)
@given(SOURCES, st.none() | st.integers(1, 5), WORLDS, st.integers(1, 2))
def test_they_are_with_workers_too(sources, steps, world, workers):
    assert_own_streams(sources, steps, world, workers)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"steps": 3}, {"merge": True}, {"shard": World(1, 2)}, {"batch_size": 7}, {"patches_per_epoch": 7}],
    ids=str,
)
def test_every_step_resumes(options):
    assert_resumes_at_every_step(lambda seed: make_mix(seed, **options))


@pytest.mark.slow
def test_every_step_resumes_with_workers():
    assert_resumes_at_every_step(lambda seed: make_mix(seed, steps=3, num_workers=1))


@pytest.mark.slow
def test_a_source_with_a_sampler_that_draws_resumes():
    def make(seed):
        sampler = RandomSampler(range(3), True, 2, torch.Generator().manual_seed(0))
        return MixedLoader(
            {"drawn": make_queue([9, 30, 2], subject_sampler=sampler, seed=seed), "plain": make_queue(seed=seed)}, 4
        )

    assert_resumes_at_every_step(make)


def test_another_number_of_ranks_serves_the_rest_of_each_sources_epoch():
    def ranks(size):
        return [make_mix(batch_size=1, counts=([4, 4], [6] * 3), shard=World(rank, size)) for rank in range(size)]

    before = ranks(2)
    served = [step for loader in before for step in itertools.islice(loader, 3)]
    for loader in (after := ranks(3)):
        loader.load_state_dict(saved(before[0]))
    rest = [list(loader) for loader in after]
    assert list(map(len, rest)) == [4] * 3
    assert Counter(int(step["long"]["index"]) for step in itertools.chain(served, *rest)) == dict.fromkeys(range(3), 6)


@pytest.mark.slow
def test_the_workers_go_on_into_the_short_sources_next_epoch_and_make_nothing_twice(tmp_path):
    log = Log(tmp_path / "log")
    with MixedLoader({"short": make_queue([3, 2], transform=log, num_workers=1)}, 2, steps=20) as loader:
        for _ in itertools.islice(steps := iter(loader), 2):
            pass
        eventually(lambda: len(log.rows()) == 4)  # Before the first epoch's last patch is taken.
        list(steps)
    assert 16 <= len(log.rows()) <= 18 and len(log.pids()) == 1


def test_a_pass_that_ends_early_loses_no_row():
    loader = make_mix()
    served = [step for count in (1, 1, 2, 4, 3) for step in itertools.islice(loader, count)]
    assert rows_of("short", served) == own_stream(make_queues()["short"], 22) and loader.epoch == 2


def test_set_epoch_goes_on_replays_and_jumps():
    expected, loader = [stream(unbroken) for unbroken in [make_mix()] * 6], make_mix()
    next(iter(loader))
    for epoch in (0, 1, 1, 2, 5, 3, 4, 0):
        loader.set_epoch(epoch)
        assert stream(loader) == expected[epoch] and loader.epoch == epoch
    (fresh := make_mix()).set_epoch(4)
    (resumed := make_mix(9)).load_state_dict(saved(fresh))
    assert stream(fresh, 2) == stream(resumed, 2) == expected[4] + expected[5]


@pytest.mark.parametrize("done", [2, 4])
def test_the_usual_loop_resumes_from_the_epoch_that_it_has_saved(done):
    expected, loader, resumed = stream(make_mix(), 3), make_mix(), make_mix(9)
    loader.set_epoch(0)
    list(itertools.islice(loader, done))
    resumed.load_state_dict(saved(loader))
    served = [frozen(step) for epoch in range(2) for step in resumed.set_epoch(epoch) or resumed]
    assert served == expected[done : done + len(served)] and len(served) >= 6


@pytest.mark.slow
@pytest.mark.parametrize("fails_in", range(1, 14, 3))
def test_a_step_that_fails_takes_no_row_from_any_source(fails_in):
    calls = itertools.count(1)

    def fail_once(patch):
        assert next(calls) != fails_in
        return patch

    def make(step):
        short = make_queues()["short"]
        return MixedLoader({"short": short, "long": make_queue(6, 1, patch_transform=step)}, {"short": 2, "long": 4})

    loader, served, expected = make(fail_once), [], stream(make(lambda patch: patch))
    with pytest.raises(SubjectError):
        served.extend(map(frozen, loader))
    (resumed := make(lambda patch: patch)).load_state_dict(saved(loader))
    assert served + stream(resumed) == served + stream(loader) == expected


def test_a_copy_and_a_closed_loader_go_on_where_they_were(workers):
    expected, loader = stream(make_mix(), 2), make_mix(num_workers=workers)
    served = list(map(frozen, itertools.islice(steps := iter(loader), 2)))
    for other in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        with other:
            assert served + stream(other, 2) == expected
    loader.close()
    assert served + stream(steps) + stream(loader) == expected


def test_each_source_keeps_its_own_patches_and_a_subclass_its_own_method():
    class Doubling(Queue):
        def __getitem__(self, index):
            (patch := super().__getitem__(index))["index"] *= 2
            return patch

    def make():
        scans = [tio.Subject(scan=one["image"], index=one["index"]) for one in make_subjects(2)]
        return {
            "a": make_queue(sampler=tio.LabelSampler(3)),
            "b": Doubling(scans, 4, 3, tio.UniformSampler((5, 4, 1)), seed=0),
        }

    served = list(MixedLoader(make(), 4))
    assert rows_of("b", served) == own_stream(make()["b"], 16) and 2 in served[0]["b"]["index"]
    assert (served[0]["a"]["image"]["data"].shape, served[0]["b"]["scan"]["data"].shape) == (
        (4, 1, 3, 3, 3),
        (4, 1, 5, 4, 1),
    )


def test_merged_rows_are_in_the_order_of_the_names():
    for merged, apart in zip(make_mix(merge=True), make_mix(), strict=True):
        assert merged.pop("source") == ["short"] * 2 + ["long"] * 4 and rows([merged]) == rows(apart.values())
        assert isinstance(merged["image"]["affine"], np.ndarray)


def test_merging_promotes_dtypes_and_keeps_items_that_only_one_source_has():
    subjects = [
        tio.Subject(image=tio.ScalarImage(tensor=torch.full((1, 4, 4, 4), one)), **items)
        for one, items in ((3, {"age": 40}), (0.5, {"site": "b"}))
    ]
    (batch,) = MixedLoader(
        {name: make_queue([one], 1, 1) for name, one in zip("ab", subjects, strict=True)}, 1, merge=True
    )
    assert batch["image"]["data"][:, 0, 0, 0, 0].tolist() == [3, 0.5]
    assert (batch["age"], batch["site"]) == ([40, None], [None, "b"])


def test_batches_are_moved_to_the_device(workers):
    for merge in (False, True):
        with MixedLoader(make_queues(num_workers=workers), 4, merge=merge, device="meta") as loader:
            batches = [batch for step in loader for batch in ([step] if merge else step.values())]
        assert {(batch["image"]["data"].device.type, len(batch["location"])) for batch in batches} == {
            ("meta", 4 + 4 * merge)
        }


@pytest.mark.parametrize("epoch", [0, 3])
def test_the_simulation_has_what_each_rank_serves(epoch):
    def make(rank, size):
        return make_mix(shard=World(rank, size), batch_size={"short": 2, "long": 2})

    assert_even_epoch(make, 2, epoch)
    for rank in simulate_epoch(make, 2, epoch):
        loader = make(rank.rank, 2)
        *_, steps = (list(loader) for _ in range(epoch + 1))
        served = {name: Counter(torch.cat([step[name]["index"] for step in steps]).tolist()) for name in steps[0]}
        assert {name: dict(zip(one.subjects, one.counts, strict=True)) for name, one in rank.sources.items()} == served
        assert (rank.steps, rank.patches) == (4, 16) and rank.subjects[-1] == 2 + rank.sources["long"].subjects[-1]


def test_the_assertion_names_the_source_that_is_uneven():
    def make(rank, size):
        return MixedLoader(
            {"a": make_queue(shard=True), "b": make_queue(shard=True, order_seed=rank)}, 2, steps=3 + rank
        )

    with pytest.raises(AssertionError, match=r"(?s)different numbers of steps.\nIn 'b': The ranks split different"):
        assert_even_epoch(make, 2)


def scans_only():
    return [tio.Subject(image=one["image"]) for one in make_subjects(2)]


BAD = {
    "must map names to patchq queues": lambda q: MixedLoader([q], 2),
    "must map names to patchq": lambda q: MixedLoader({"a": SubjectsLoader(q)}, 2),
    "queues must map": lambda q: MixedLoader({}, 2),
    r"batch_size names \['b'\], and queues names \['a'\]": lambda q: MixedLoader({"a": q}, {"b": 2}),
    "batch_size of 'a' must be at least 1": lambda q: MixedLoader({"a": q}, {"a": 0}),
    "steps must be at least 1": lambda q: MixedLoader({"a": q}, 2, steps=0),
    "'a' and 'b' are one queue": lambda q: MixedLoader({"a": q, "b": q}, 2),
    "'b' has no patches": lambda q: MixedLoader({"a": q, "b": make_queue(subject_sampler=[])}, 2),
    "'b' is sharded and 'a' is not": lambda q: MixedLoader({"a": q, "b": make_queue(shard=True)}, 2),
    "'b' is sharded and": lambda q: MixedLoader(
        {"a": q, "b": make_queue(subject_sampler=DistributedSampler(range(6), 2, 0))}, 2
    ),
    "'a' is for World": lambda q: MixedLoader({n: make_queue(shard=World(0, s)) for n, s in (("a", 2), ("b", 3))}, 2),
    "unequal lengths in 'a'": lambda q: MixedLoader(
        {"a": make_queue([1, 5], subject_sampler=DistributedSampler(range(2), 2, 0))}, 2
    ),
    r"images \['image', 'label'\] and \['image'\]": lambda q: MixedLoader(
        {"a": q, "b": make_queue(scans_only())}, 2, merge=True
    ),
    "the patch sizes": lambda q: MixedLoader({"a": q, "b": make_queue(sampler=tio.UniformSampler(5))}, 2, merge=True),
    'an item "source"': lambda q: MixedLoader(
        {"a": make_queue([tio.Subject(**scans_only()[0], source=1)])}, 2, merge=True
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_at_once(message):
    with pytest.raises(ArgumentError, match=message):
        BAD[message](make_queue())


def test_their_innocent_neighbours_are_served():
    def without_label(subject):
        return tio.Subject(image=subject["image"])

    copied = {"a": make_queue(shard=World(0, 2)), "b": make_queue(shard=False)}
    padded = {"a": make_queue([1, 5], subject_sampler=DistributedSampler(range(2), 2, 0), uneven="pad")}
    cropped = make_queue(sampler=tio.UniformSampler(6), transform=without_label, patch_transform=tio.Crop(1))
    assert [len(list(MixedLoader(queues, 2))) for queues in (copied, padded)] == [9, 2]
    assert len(list(MixedLoader({"a": make_queue(scans_only()), "b": cropped}, 2, merge=True))) == 9


def test_a_sampler_that_never_gives_a_patch_does_not_hang():
    queue = make_queue([0, 3], subject_sampler=WeightedRandomSampler([1, 0], 2))
    with pytest.raises(ArgumentError, match="'a' gives no subject that has patches"):
        next(iter(MixedLoader({"a": queue}, 2)))


def test_a_difference_that_only_a_batch_shows_is_named():
    queues = {"a": make_queue(), "b": make_queue(patch_transform=tio.Crop(1))}
    with pytest.raises(SubjectError, match=r"'a' and 'b' cannot share a batch.*1×4×4×4.*1×2×2×2"):
        next(iter(MixedLoader(queues, 2, merge=True)))


def test_a_state_that_does_not_fit_changes_nothing():
    next(iter(other := make_mix(counts=([3, 2], [4] * 6))))
    loader, state = make_mix(), saved(other)
    for message, wrong in {
        "In the source 'long'": state,
        "not the state of a MixedLoader": state["sources"]["long"],
        "has the sources": state | {"sources": {"short": state["sources"]["short"]}},
        "damaged": state | {"step": -1},
    }.items():
        with pytest.raises(StateError, match=message):
            loader.load_state_dict(wrong)
    assert stream(loader) == stream(make_mix())

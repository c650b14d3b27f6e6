"""An epoch's visits are worked out as they are needed, so its length costs neither time nor memory."""

import itertools
import json
import tracemalloc
from unittest import mock

import pytest
from helpers import make_queue, make_subjects, stream
from hypothesis import given, settings
from hypothesis import strategies as st

from patchq import ArgumentError, World
from patchq.plan import visits, weights


def fail_on_three(subject):
    if subject["index"] == 3:
        raise ValueError("It is the third.")
    return subject


pytestmark = pytest.mark.filterwarnings("ignore:Skipping", "ignore:.*has a weight and 0", "ignore:Rank . has gone on")


@settings(max_examples=50)
@given(
    counts=st.lists(st.integers(0, 4), min_size=1, max_size=3).map(lambda counts: [1, 2, 3, 1, *counts]),
    length=st.integers(1, 150),
    is_weighted=st.booleans(),
    shuffles=st.booleans(),
    worlds=st.none() | st.lists(st.integers(1, 4), min_size=2, max_size=2),
    delivered=st.integers(0, 30),
    skips=st.booleans(),
)
@pytest.mark.slow
def test_a_long_epoch_is_served_as_a_listed_one_is(counts, length, is_weighted, shuffles, worlds, delivered, skips):
    subjects = make_subjects(counts)
    options = {"patches_per_epoch": length + 30 * skips, "shuffle_subjects": shuffles}
    options |= {"subject_weights": [3, 1, 2, 1, 0.5, 9, 0.1][: len(counts)]} if is_weighted else {}
    options |= {"transform": fail_on_three, "on_error": "skip"} if skips and not worlds else {}

    def run():
        first, second = (
            make_queue(subjects, shard=size and World(size - 1, size), **options) for size in worlds or [None, None]
        )
        first.set_epoch(2)
        begun = [first.plan(), first.num_subjects, stream(itertools.islice(first, delivered))]
        second.load_state_dict(first.state_dict())
        return [*begun, second.plan(), second.num_subjects, stream(second)]

    listed = run()
    with mock.patch.object(visits, "_MOST_LISTED", 0), mock.patch.object(weights, "_SECTION", 1):
        assert run() == listed


def test_workers_go_from_one_long_epoch_into_the_next(monkeypatch):
    options = {"patches_per_epoch": 101, "subject_weights": [1, 2, 3, 4, 5, 6], "shard": World(1, 2)}
    listed = stream(make_queue(**options), 3)
    monkeypatch.setattr(visits, "_MOST_LISTED", 0)
    assert stream(make_queue(num_workers=2, **options), 3) == listed


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, [1, 3]])
def test_the_longest_epoch_begins_and_resumes_near_its_end_in_little_memory(weights, workers):
    def make(shard):
        options = {"patches_per_epoch": 10**9, "subject_weights": weights, "shard": shard, "num_workers": workers}
        return make_queue(2, samples_per_volume=1, **options)

    tracemalloc.start()
    try:
        queue = make(World(0, 2))
        assert len(queue) == queue.num_subjects == 5 * 10**8
        assert {patch["index"] for patch in itertools.islice(queue, 40)} == {0, 1}
        state = json.loads(json.dumps(queue.state_dict())) | {"delivered": 5 * 10**8 - 30}
        queue.load_state_dict(state)
        (other := make(World(2, 3))).load_state_dict(state)
        assert [sum(1 for _ in one) for one in (queue, other)] == [30, 20]
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(ArgumentError, match="at most 1000000000"):
        make_queue(patches_per_epoch=10**9 + 1)

"""Which epoch a pass serves."""

import itertools

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import Log, eventually, frozen, make_queue, make_subjects, served, stream
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from patchq import SubjectsLoader


def epoch_stream(epoch, **kwargs):
    queue = make_queue(**kwargs)
    queue.set_epoch(epoch)
    return stream(queue)


def test_each_pass_is_the_next_epoch_and_tells_the_sampler(workers):
    sampler = DistributedSampler(range(6), 2, 0)
    queue = make_queue(subject_sampler=sampler, num_workers=workers)
    for epoch in range(3):
        assert stream(queue) == epoch_stream(epoch, subject_sampler=DistributedSampler(range(6), 2, 0))
        assert queue.epoch == sampler.epoch == epoch


@pytest.mark.parametrize("target", ["queue", "loader", "loader.sampler", "sampler"])
def test_set_epoch_decides_the_next_pass_even_with_the_same_value(target, workers):
    sampler = DistributedSampler(range(12), 2, 0)
    queue = make_queue(12, subject_sampler=sampler, num_workers=workers)
    loader = SubjectsLoader(queue, batch_size=None)
    setter = {"queue": queue, "loader": loader, "loader.sampler": loader.sampler, "sampler": sampler}[target]
    for epoch in (5, 5, 6, 2):
        setter.set_epoch(epoch)
        assert queue.epoch == epoch
        assert stream(loader) == epoch_stream(epoch, subjects=12, subject_sampler=DistributedSampler(range(12), 2, 0))


def test_an_epoch_set_on_the_sampler_before_the_queue_exists_counts():
    sampler = DistributedSampler(range(6), 2, 0)
    sampler.set_epoch(4)
    assert make_queue(subject_sampler=sampler).epoch == 4


def test_an_iterator_changes_nothing_until_its_first_next():
    queue = make_queue()
    iterators = [iter(queue), iter(SubjectsLoader(queue))]
    queue.set_epoch(3)
    assert stream(iterators[0]) == epoch_stream(3)


def test_nothing_leaks_after_break_or_drop_last(workers):
    queue = make_queue(num_workers=workers)
    list(itertools.islice(queue, 7))
    assert stream(queue) == epoch_stream(1)
    assert len(list(SubjectsLoader(queue, batch_size=4, drop_last=True))) == 4
    assert len(list(tio.SubjectsLoader(queue, batch_size=4, drop_last=True))) == 4
    assert stream(queue) == epoch_stream(4)


PEEKS = {
    "item": lambda queue: [queue[0]],
    "items": lambda queue: [queue[i] for i in range(5)],
    "patch": lambda queue: [next(iter(queue))],
    "patchq loader": lambda queue: next(iter(SubjectsLoader(queue, batch_size=4, collate_fn=list))),
    "torchio loader": lambda queue: next(iter(tio.SubjectsLoader(queue, batch_size=4)))["index"],
    "stock loader": lambda queue: next(iter(DataLoader(queue, batch_size=4)))["index"],
    "item and batch": lambda queue: (queue[0], next(iter(SubjectsLoader(queue, 4)))["index"], queue[0])[1],
}
NOISE = {"patch_transform": tio.RandomNoise()}


def assert_is_epoch_with_new_draws(queue, epoch, seen):
    """The pass is the epoch, but for the draws of its first `seen` patches."""
    (plain := make_queue(**NOISE)).set_epoch(epoch)
    patches, wanted = list(queue), list(plain)
    assert [patch["index"] for patch in patches] == [patch["index"] for patch in wanted]
    assert stream(patches[seen:]) == stream(wanted[seen:]) and not {*stream(patches[:seen])} & {*stream(wanted)}


@pytest.mark.parametrize("peek", PEEKS.values(), ids=PEEKS)
def test_a_peek_does_not_use_up_its_epoch(peek, workers):
    queue = make_queue(num_workers=workers, **NOISE)
    for epoch in range(2):
        assert_is_epoch_with_new_draws(queue, epoch, seen=len(peek(queue)))


@pytest.mark.parametrize("peek", PEEKS.values(), ids=PEEKS)
def test_a_peek_leaves_no_trace_on_an_epoch_that_is_set_again(peek):
    (queue := make_queue()).set_epoch(2)
    peek(queue)
    queue.set_epoch(2)
    assert stream(queue, 2) == epoch_stream(2) + epoch_stream(3)


@pytest.mark.parametrize("peek", PEEKS.values(), ids=PEEKS)
def test_a_peek_in_mid_pass_disturbs_neither_the_pass_nor_its_position(peek, workers):
    queue = make_queue(num_workers=workers, **NOISE)
    patches = iter(queue)
    first, seen = stream(itertools.islice(patches, 7)), len(peek(queue))
    (resumed := make_queue(**NOISE)).load_state_dict(queue.state_dict())
    assert first + stream(patches) == first + stream(resumed) == epoch_stream(0, **NOISE)
    for one in (queue, resumed):
        assert_is_epoch_with_new_draws(one, 1, seen)


def test_a_peek_before_a_break_does_not_move_the_state():
    patches = iter(queue := make_queue())
    list(itertools.islice(patches, 7))
    next(iter(queue))
    patches.close()
    assert (queue.state_dict()["epoch"], queue.state_dict()["delivered"]) == (0, 7)


def test_passes_abandoned_again_and_again_advance():
    queue = make_queue()
    assert [(next(iter(queue)), queue.epoch)[1] for _ in range(5)] == [0, 0, 1, 2, 3]


def test_an_epoch_of_one_batch_still_advances():
    queue = make_queue(1)
    assert [(list(SubjectsLoader(queue, batch_size=8)), queue.epoch)[1] for _ in range(3)] == [0, 1, 2]


def test_indexing_reads_one_cursor_that_rolls_on(workers):
    queue = make_queue(num_workers=workers)
    assert [frozen(queue[10**6]) for _ in range(36)] == epoch_stream(0) + epoch_stream(1)


def test_replacements_take_effect_at_the_next_pass(workers):
    queue = make_queue(num_workers=workers)
    list(queue)
    queue.subjects_dataset.set_transform(tio.Clamp(0, 1))
    assert {float(patch.image.data.max()) for patch in queue} == {1}
    queue.sampler = tio.UniformSampler(2)
    assert {patch.spatial_shape for patch in queue} == {(2, 2, 2)}
    queue.samples_per_volume = 1
    assert served(queue) == dict.fromkeys(range(6), 1)
    queue.subjects_dataset = make_subjects(2)
    assert (len(queue), served(queue), queue.epoch) == (2, {0: 1, 1: 1}, 4)
    queue.subject_sampler = [1]
    assert served(queue) == {1: 1}


def test_refresh_takes_in_changes_made_in_place(workers):
    subjects, clamp = make_subjects([1, 1]), tio.Clamp(0, 1)
    queue = make_queue(subjects, transform=clamp, num_workers=workers)
    list(queue)
    clamp.out_max, subjects[1]["num_samples"] = 0.5, 4
    queue.refresh()
    patches = list(queue)
    assert served(patches) == {0: 1, 1: 4} and {float(patch.image.data.max()) for patch in patches} == {0.5}


def test_a_list_of_indices_may_change_between_epochs(workers):
    indices = [0, 1]
    queue = make_queue(subject_sampler=indices, num_workers=workers)
    list(queue)
    indices[:] = [4, 5]
    assert served(queue) == {4: 3, 5: 3}


def test_closing_in_mid_pass_loses_nothing(workers):
    queue = make_queue(num_workers=workers)
    patches = iter(queue)
    first = stream(itertools.islice(patches, 5))
    queue.close()
    assert queue.num_patches == 0
    assert first + stream(patches) == epoch_stream(0)


@pytest.mark.parametrize("drop_last", [False, True])
def test_workers_persist_and_fill_the_buffer_across_the_epoch_boundary(tmp_path, drop_last):
    log = Log(tmp_path / "log")
    loader = SubjectsLoader(make_queue(10, 30, 3, transform=log, num_workers=2), batch_size=4, drop_last=drop_last)
    list(loader)
    eventually(lambda: len(log.indices()) == 20)
    list(loader)
    eventually(lambda: len(log.indices()) >= 30)
    assert sorted(log.indices()) == sorted([*range(10)] * 3) and len(log.pids()) == 2


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_indices_changed_in_place_count_from_the_next_pass(kind, workers):
    indices = kind([0, 1])
    queue = make_queue(4, samples_per_volume=1, subject_sampler=indices, shuffle_patches=False, num_workers=workers)
    for changed in ([3, 2], [1, 1]):
        indices[:] = kind(changed)
        assert [patch["index"] for patch in queue] == changed


def test_a_new_seed_or_rank_reaches_an_epoch_whose_length_was_asked(monkeypatch):
    def make(seed):
        return make_queue(12, subject_sampler=RandomSampler(range(12)), seed=seed)

    plans = [(queue := make(0)).plan()]
    queue.seed = 1
    plans.append(queue.plan())
    assert plans[1] == make(1).plan()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert queue.plan() == make(1).plan() not in plans and plans[0] != plans[1]

"""Passes that overlap."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torchio as tio
from helpers import Log, frozen, make_queue, served, stream

from patchq import SubjectsLoader

NOISE = {"patch_transform": tio.RandomNoise()}
"""It makes every patch unlike any other, unless it is the same draw."""


def epoch_stream(epoch, **options):
    (queue := make_queue(**options)).set_epoch(epoch)
    return stream(queue)


@pytest.mark.parametrize("count", [2, 3])
def test_passes_side_by_side_differ_and_read_each_volume_about_once(tmp_path, workers, count):
    queue = make_queue(12, 12, 4, transform=(log := Log(tmp_path / "log")), num_workers=workers, **NOISE)
    loader = SubjectsLoader(queue, batch_size=None)
    steps = list(zip(*[loader] * count, strict=True))
    assert len(steps) == 48 and len({frozen(patch) for step in steps for patch in step}) == 48 * count
    assert stream(step[0] for step in steps) == epoch_stream(
        0, subjects=12, max_length=12, samples_per_volume=4, **NOISE
    )
    assert len(log.indices()) <= count * (36 if workers else 18)
    assert not set(stream(loader)) & {frozen(patch) for step in steps for patch in step}


def test_a_pass_that_ends_last_does_not_bring_back_the_epoch_of_one_inside_it(workers):
    queue = make_queue(num_workers=workers)
    outer = iter(queue)
    first, inner = stream(itertools.islice(outer, 5)), stream(queue)
    assert [first + stream(outer), inner, stream(queue)] == list(map(epoch_stream, range(3)))


def test_a_cursor_beside_a_pass_goes_on_and_leaves_its_state_alone(tmp_path):
    queue, looks = make_queue(transform=(log := Log(tmp_path / "log")), **NOISE), []
    for step, _ in enumerate(queue, 1):
        if 1 < step < 18:
            looks.append(frozen(queue[0]))
            assert (queue.state_dict()["epoch"], queue.state_dict()["delivered"]) == (0, step)
    assert len(set(looks)) == 16 and len(log.indices()) <= 18


@pytest.mark.filterwarnings("ignore:A queue without workers")
def test_two_threads_that_iterate_get_distinct_patches(workers):
    queue, barrier = make_queue(10, num_workers=workers, **NOISE), threading.Barrier(2, timeout=60)

    def read(_):
        return [(barrier.wait(), frozen(patch))[1] for patch in queue]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(read, range(2))
    assert len(first) == len(second) == 30 and len({*first, *second}) == 60


@pytest.mark.filterwarnings("ignore:A queue without workers")
def test_threads_that_index_share_one_cursor(workers):
    queue = make_queue(num_workers=workers)
    with ThreadPoolExecutor(4) as pool:
        patches = list(pool.map(queue.__getitem__, range(36)))
    assert Counter(stream(patches)) == Counter(epoch_stream(0) + epoch_stream(1))


def test_the_workers_of_a_second_pass_end_with_it():
    queue, before = make_queue(num_workers=1), set(psutil.Process().children())
    assert served(patch for patch, _ in zip(queue, queue, strict=False)) == dict.fromkeys(range(6), 3)
    assert len(set(psutil.Process().children()) - before) == 1

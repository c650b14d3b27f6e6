"""Without workers, a batch's memory is filled again only when the caller has let go of it."""

import collections
import itertools
import tracemalloc

import pytest
import torch
import torchio as tio
from helpers import frozen, make_queue, make_subjects, stream

from patchq import SubjectsLoader

PATCH = 4 * 64**3  # The bytes of its image, which are enough to be reused.


def make_loader(batch_size=2, **options):
    subjects = make_subjects(3, shape=(68, 68, 68))
    return SubjectsLoader(make_queue(subjects, sampler=tio.UniformSampler(64), **options), batch_size)


@pytest.mark.parametrize("name", ["image", "label"])
@pytest.mark.parametrize(
    "view",
    [
        lambda data: data[1, 0, 3:],
        lambda data: data.numpy()[1:].T,
        torch.Tensor.detach,
        torch.Tensor.untyped_storage,
        torch.from_dlpack,
    ],
    ids=["slice", "array", "detached", "storage", "dlpack"],
)
@pytest.mark.slow
def test_memory_is_not_reused_while_any_view_of_it_lives(view, name):
    def contents(held):
        is_storage = isinstance(held, torch.UntypedStorage)
        return frozen(torch.empty(0, dtype=torch.uint8).set_(held) if is_storage else held)

    batches = iter(make_loader())
    before = contents(held := view(next(batches)[name]["data"]))
    collections.deque(batches, 0)
    assert contents(held) == before


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 1, 2, 4])
def test_the_stream_is_the_same_whether_batches_are_held_or_overwritten_and_dropped(batch_size):
    loader, got = make_loader(batch_size), []
    for batch in itertools.chain(loader, loader):
        got.append(frozen(batch))
        batch["image"]["data"].zero_(), batch["label"]["data"].fill_(9)
    loader = make_loader(batch_size)
    assert got == stream([*loader, *loader]) == stream(make_loader(batch_size, num_workers=2), 2)


def test_a_dropped_batch_is_filled_again_and_close_frees_it(tmp_path):
    subjects = make_subjects(3, tmp_path, (68, 68, 68))
    queue = make_queue(subjects, sampler=tio.UniformSampler(64), cache_dir=tmp_path / "cache")
    loader = SubjectsLoader(queue, 1)
    collections.deque(loader, 0)
    queue.close()
    tracemalloc.start()
    try:
        # Each bytearray would take the place of a batch that had been freed.
        seen = [(batch["image"]["data"].data_ptr(), bytearray(PATCH)) for batch in loader]
        assert len({address for address, _ in seen}) == 2 < len(seen)
        del seen
        assert tracemalloc.get_traced_memory()[0] > PATCH
        queue.close()
        assert tracemalloc.get_traced_memory()[0] < PATCH
    finally:
        tracemalloc.stop()

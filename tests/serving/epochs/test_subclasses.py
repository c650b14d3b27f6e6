"""Users' subclasses mean what they did under `tio.Queue`."""

import itertools
import queue as queues
import threading

import pytest
import torch
import torchio as tio
from helpers import frozen, make_queue, make_subjects, served, stream
from torch.utils.data import DataLoader

from patchq import ArgumentError, Queue, SubjectsLoader, World


def make(kind, **options):
    options = {"seed": 0, "patch_transform": tio.Compose([tio.RandomNoise()]), **options}
    return kind(make_subjects(6), 5, 3, tio.UniformSampler(4), **options)


def marked(patch):
    patch["marks"] = patch.get("marks", 0) + 1
    return patch


class ByItem(Queue):
    def __getitem__(self, index):
        return marked(super().__getitem__(index))


class ByIterator(Queue):
    def __iter__(self):
        return map(marked, super().__iter__())


class Indexing(ByItem):
    def __iter__(self):
        return (self[index] for index in range(len(self)))


class Wrapping(ByItem):
    def __iter__(self):
        yield from super().__iter__()


LOADERS = {
    "none": lambda queue: queue,
    "patchq": lambda queue: SubjectsLoader(queue, 4),
    "patchq, dropping": lambda queue: SubjectsLoader(queue, 4, drop_last=True, device="cpu"),
    "patchq, unbatched": lambda queue: SubjectsLoader(queue, None),
    "patchq, own collation": lambda queue: SubjectsLoader(queue, 4, collate_fn=tuple),
    "torchio": lambda queue: tio.SubjectsLoader(queue, batch_size=4),
    "stock": lambda queue: DataLoader(queue, 4, collate_fn=list, drop_last=True),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("kind", [ByItem, ByIterator, Wrapping])
def test_an_override_runs_once_for_each_patch_and_the_stream_is_otherwise_the_same(kind, loader):
    plain = make(Queue, patch_transform=tio.Compose([tio.RandomNoise(), marked]))
    source, state = loader(make(kind)), torch.get_rng_state()
    next(iter(source)), next(iter(loader(plain)))
    got = stream(source, 2)
    assert torch.equal(torch.get_rng_state(), state) or not isinstance(source, SubjectsLoader)
    assert got == stream(loader(plain), 2)


def test_an_iterator_that_indexes_runs_the_override_once(workers):
    batches = list(SubjectsLoader(make(Indexing, num_workers=workers), 6))
    assert [batch["marks"].tolist() for batch in batches] == [[1] * 6] * 3


@pytest.mark.parametrize("world", [World(0, 1), World(1, 2)])
def test_a_subclass_resumes(workers, world):
    loader, resumed = (SubjectsLoader(make(ByItem, num_workers=workers, shard=world), 2) for _ in range(2))
    batches = iter(loader)
    next(batches), next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert stream(resumed, 2) == stream(batches) + stream(loader)


def test_an_override_that_takes_two_patches_for_one_never_gets_the_same_twice(workers):
    class Mixing(Queue):
        def __getitem__(self, index):
            return super().__getitem__(index), super().__getitem__(index)

    queue, patches = make(Mixing, num_workers=workers), []
    for epoch in range(3):
        queue.set_epoch(epoch)
        patches += itertools.chain(*SubjectsLoader(queue, None))
    assert served(patches) == dict.fromkeys(range(6), 18) and len(set(stream(patches))) == 108


@pytest.mark.parametrize("length", [7, 40])
@pytest.mark.parametrize("name", ["__len__", "iterations_per_epoch"])
def test_a_subclass_decides_the_length_and_resumes_in_it(name, length):
    kind = type("Fixed", (Queue,), {name: (lambda self: length) if name == "__len__" else length})
    loader, resumed = (SubjectsLoader(make(kind), None) for _ in range(2))
    patches, states = zip(*((frozen(p), loader.state_dict()) for _ in range(2) for p in loader), strict=True)
    assert len(set(patches)) == len(patches) == 2 * len(loader) == 2 * length and loader.dataset.epoch == 1
    resumed.load_state_dict(states[length - 3])
    assert stream(resumed, 2) == list(patches[length - 2 :])


def test_a_subclass_that_prefetches_on_a_thread_gives_each_epochs_patches_once():
    class Prefetching(Queue):
        def __getitem__(self, index):
            if not hasattr(self, "ready"):
                self.ready = queues.Queue(4)
                threading.Thread(target=self.fetch, daemon=True).start()
            return self.ready.get(timeout=60)

        def fetch(self):
            for _ in range(54):
                self.ready.put(Queue.__getitem__(self, 0))

    assert stream(SubjectsLoader(make(Prefetching, num_workers=1), 3), 3) == stream(SubjectsLoader(make(Queue), 3), 3)


def test_an_override_may_take_its_patches_from_the_queues_iterator():
    class Delegating(Queue):
        def __getitem__(self, index):
            self._cursor = getattr(self, "_cursor", None) or super().__iter__()
            return next(self._cursor)

    expected = stream(make(Queue))
    assert stream(make(Delegating)) == expected and frozen(make(Delegating)[0]) == expected[0]


def test_overrides_that_are_never_called_are_refused_and_those_that_may_be_doubled_are_named():
    class Counting(Queue):
        def _get_subject_num_samples(self, subject):
            return 1

    class Both(Queue):
        def __getitem__(self, index):
            return marked(super().__getitem__(index))

        def __iter__(self):
            return map(marked, super().__iter__())

    class Helped(Queue):
        def __getitem__(self, index):
            return self._fill(super().__getitem__(index))

        def _fill(self, patch):
            return marked(patch)

    with pytest.raises(ArgumentError, match="Counting defines _get_subject_num_samples"):
        list(SubjectsLoader(make(Counting)))
    assert {patch["marks"] for patch in make(Helped)} == {1}
    with pytest.warns(UserWarning, match="keep only __getitem__"):
        assert {patch["marks"] for patch in make(Both)} == {2}


def test_a_loaders_own_collation_and_a_samplers_replaced_method_are_used():
    class Counting(SubjectsLoader):
        _collate = staticmethod(len)

    assert list(Counting(make_queue(), 8)) == [8, 8, 2]
    sampler, weights = tio.LabelSampler(3), torch.zeros(1, 12, 11, 10)
    weights[0, 2, 2, 2] = 1
    sampler.get_probability_map = lambda subject: weights
    assert {tuple(patch["location"].tolist()) for patch in make_queue(sampler=sampler)} == {(1, 1, 1, 4, 4, 4)}

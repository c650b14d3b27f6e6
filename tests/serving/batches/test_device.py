"""`device=` and `pin_memory`. The meta device stands for a GPU here, and test_cuda.py has a real one."""

import collections
import contextlib
import dataclasses
import threading
import types
from collections.abc import Mapping

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import eventually, frozen, make_queue, make_subjects, needs_cuda, stream

from benchmarks.pinning import copying_for_pinning
from patchq import SubjectError, SubjectsLoader

DEVICES = ["meta", pytest.param("cuda", marks=needs_cuda)]


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    data: object
    name: str = "kept"


class ReadOnly(Mapping):
    def __init__(self, first, second):
        self._items = {"data": first, "other": second}

    __getitem__ = lambda self, key: self._items[key]  # noqa: E731
    __iter__ = lambda self: iter(self._items)  # noqa: E731
    __len__ = lambda self: 2  # noqa: E731


class Movable:
    def __init__(self, data):
        self.data = data

    def to(self, device):
        return Movable(self.data.to(device))


class MovedInPlace(Movable):
    def to(self, device):
        self.data = self.data.to(device)


Pair = collections.namedtuple("Pair", "data other")
CONTAINERS = {
    "dataclass": (Record, Record, lambda batch: batch.data),
    "named tuple": (lambda data: Pair(data, 1), Pair, lambda batch: batch.data),
    "user dict": (lambda data: collections.UserDict(data=data), collections.UserDict, lambda batch: batch["data"]),
    "proxy": (lambda data: types.MappingProxyType({0: data}), types.MappingProxyType, lambda batch: batch[0]),
    "read-only": (lambda data: ReadOnly(data, 1), dict, lambda batch: batch["data"]),
    "own to": (Movable, Movable, lambda batch: batch.data),
    "own to, in place": (MovedInPlace, MovedInPlace, lambda batch: batch.data),
    "nested": (lambda data: [Record({"x": (Movable(data),)})], list, lambda batch: batch[0].data["x"][0].data),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("wrap", "kind", "unwrap"), CONTAINERS.values(), ids=CONTAINERS)
def test_the_device_reaches_into_any_container(device, wrap, kind, unwrap):
    def collate(patches):
        return wrap(torch.stack([patch.image.data for patch in patches]))

    batches = SubjectsLoader(make_queue(), 4, device=device, collate_fn=collate)
    for batch, plain in zip(batches, SubjectsLoader(make_queue(), 4), strict=True):
        data, expected = unwrap(batch), plain["image"]["data"]
        assert type(batch) is kind and (data.device.type, data.shape) == (device, expected.shape)
        assert device == "meta" or torch.equal(data.cpu(), expected)


def test_a_to_that_is_not_for_devices_warns_and_leaves_the_object():
    class Length:
        def to(self, unit):
            return unit.lower()

    with pytest.warns(UserWarning, match="Length in the batch is not moved"):
        batch = next(iter(SubjectsLoader(make_queue(), device="meta", collate_fn=lambda _: (Length(), torch.ones(1)))))
    assert type(batch[0]) is Length and batch[1].is_meta


@pytest.mark.parametrize("collate_fn", [None, list])
def test_a_device_gets_the_tensors_and_the_state_counts_only_what_was_delivered(collate_fn, workers):
    loader = SubjectsLoader(make_queue(num_workers=workers), batch_size=4, device="meta", collate_fn=collate_fn)
    batches = iter(loader)
    first = next(batches)
    image = (first[0] if collate_fn else first)["image"]
    assert image["data"].is_meta and isinstance(image["affine"], np.ndarray)
    assert loader.state_dict()["delivered"] == 4 and len(list(batches)) == 4
    assert stream(SubjectsLoader(make_queue(), 4, device="cpu"), 2) == stream(SubjectsLoader(make_queue(), 4), 2)


def test_an_error_that_is_met_ahead_waits_for_its_turn(workers):
    subjects = make_subjects(2) + make_subjects(1, shape=(3, 3, 3))
    queue = make_queue(subjects, num_workers=workers, shuffle_subjects=False, shuffle_patches=False)
    batches = iter(SubjectsLoader(queue, 3, device="cpu"))
    assert [next(batches)["index"].tolist() for _ in range(2)] == [[0, 0, 0], [1, 1, 1]]
    with pytest.raises(SubjectError, match="Subject 2"):
        next(batches)
    assert queue.state_dict()["delivered"] == 6


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_pin_memory_without_cuda_warns_and_goes_on():
    with pytest.warns(UserWarning, match="pin_memory"):
        assert stream(SubjectsLoader(make_queue(), 4, pin_memory=True)) == stream(SubjectsLoader(make_queue(), 4))


class Witness:
    """Notes the thread that pins it."""

    def pin_memory(self):
        self.thread = threading.current_thread()
        return self


@pytest.mark.parametrize("device", [None, "cpu"])
def test_with_workers_a_helper_thread_pins_the_next_batch_while_the_trainer_works(device):
    witnesses = []

    def collate(patches):
        witnesses.append(Witness())
        return witnesses[-1], patches[0]["location"]

    with copying_for_pinning():
        loader = SubjectsLoader(make_queue(num_workers=2), 4, collate_fn=collate, pin_memory=True, device=device)
        batches = iter(loader)
        assert next(batches)[0] is witnesses[0]
        eventually(lambda: hasattr(witnesses[1], "thread"))
        assert loader.state_dict()["delivered"] == 4 and [witness for witness, _ in batches] == witnesses[1:]
    (helper,) = {witness.thread for witness in witnesses}
    assert helper is not threading.main_thread()
    eventually(lambda: not helper.is_alive())


@pytest.mark.parametrize("batch_size", [None, 2])
def test_pinned_batches_are_the_plain_ones_and_an_error_waits_for_its_turn(batch_size):
    def make(**options):
        subjects = make_subjects(4, shape=(30, 30, 30)) + make_subjects(1, shape=(3, 3, 3))
        order = {"shuffle_subjects": False, "shuffle_patches": False}
        return SubjectsLoader(make_queue(subjects, sampler=tio.UniformSampler(26), **order), batch_size, **options)

    def until_the_error(loader):
        served = []
        with pytest.raises(SubjectError, match="Subject 4"):
            served.extend(frozen(batch["image"]["data"]) for batch in loader)
        return served, loader.state_dict()["delivered"]

    plain = until_the_error(make())
    with copying_for_pinning():
        assert until_the_error(make(num_workers=2, pin_memory=True)) == plain and plain[1] == 12


@pytest.mark.parametrize("device", DEVICES)
def test_a_tensor_that_cannot_be_pinned_is_still_moved(device, workers):
    def collate(patches):
        row = patches[0]["location"]
        return row.expand(5, 6), row.to_sparse(), row.to(device), row

    with copying_for_pinning() if device == "meta" else contextlib.nullcontext():
        loader = SubjectsLoader(make_queue(num_workers=workers), collate_fn=collate, pin_memory=True, device=device)
        *others, row = next(iter(loader))
    assert [(one.device.type, one.shape[-1]) for one in (*others, row)] == [(device, 6)] * 4
    assert device == "meta" or all((one.to_dense() == row).all() for one in others)

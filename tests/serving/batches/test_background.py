"""With workers, batches are made ahead in shared memory, and are still the caller's own."""

import collections
import ctypes
import errno
import gc
import itertools
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torchio as tio
from helpers import Log, eventually, frozen, make_loader, make_queue, make_subjects, python, stream, worker_pids

from patchq import SubjectsLoader, WorkerError
from patchq.core import system
from patchq.data.files import watching
from patchq.workers import shared_blocks


def mapped_blocks():
    return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "patchq-block" in line}


@pytest.fixture(autouse=True)
def _no_blocks_left_over():
    gc.collect()


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.slow
def test_whole_epochs_can_be_held_even_after_the_queue_has_closed(tmp_path, batch_size, cached):
    subjects, descriptors = make_subjects(8, tmp_path, (30, 30, 30)), psutil.Process().num_fds()
    loader = make_loader(2, batch_size, subjects, cache_dir=tmp_path / "cache" if cached else None)
    held = [*loader, *loader]
    loader.dataset.close()
    assert stream(held) == stream(make_loader(0, batch_size, subjects), 2)
    assert len(mapped_blocks()) == len(held) and psutil.Process().num_fds() <= descriptors
    del held
    assert not mapped_blocks()


@pytest.mark.parametrize("batch_size", [None, 4, 40])
@pytest.mark.parametrize("side", [42, 24], ids=["large labels", "small labels"])
@pytest.mark.slow
def test_keeping_the_labels_keeps_no_image(batch_size, side):
    subjects = make_subjects(8, shape=(44, 44, 44))
    for subject in subjects:
        subject.image.set_data(subject.image.data.double().repeat(2, 1, 1, 1))

    def labels(workers):
        with (loader := make_loader(workers, batch_size, subjects, sampler=tio.UniformSampler(side))).dataset:
            return [batch["label"]["data"] for batch in loader]

    kept = labels(2)
    maps = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if "patchq-block" in line]
    mapped = sum(int(end, 16) - int(start, 16) for start, end in (span.split("-") for span in maps))
    assert stream(kept) == stream(labels(0)) and mapped <= 2 * sum(label.nbytes for label in kept)


def test_more_tensors_than_there_may_be_blocks_or_open_files_are_copied(monkeypatch):
    def refuse_every_third(*arguments, calls=itertools.count(), send=socket.send_fds):  # noqa: B008
        if not next(calls) % 3:
            raise OSError(errno.ETOOMANYREFS, "Too many references")
        return send(*arguments)

    monkeypatch.setattr(shared_blocks, "_MOST_IN_AN_ITEM", 3)
    monkeypatch.setattr(socket, "send_fds", refuse_every_third)
    loaders = [SubjectsLoader(make_loader(workers).dataset, 7, collate_fn=list) for workers in (2, 0)]
    assert stream(list(loaders[0])) == stream(loaders[1])


def test_past_the_limit_on_maps_held_batches_are_copies(monkeypatch):
    monkeypatch.setattr(shared_blocks, "_MOST_KEPT", 3)
    held = list(make_loader(2))
    assert stream(held) == stream(make_loader(0)) and len(mapped_blocks()) < 12 < len(held)


@pytest.mark.parametrize(
    "view",
    [
        lambda data: data[1, 0, 3:],
        torch.Tensor.numpy,
        torch.Tensor.detach,
        torch.Tensor.untyped_storage,
        torch.from_dlpack,
    ],
    ids=["slice", "array", "detached", "storage", "dlpack"],
)
@pytest.mark.slow
def test_memory_is_not_reused_while_any_view_of_it_lives(view):
    def contents(held):
        return bytes(held.tolist()[::997]) if isinstance(held, torch.UntypedStorage) else frozen(held)

    batches = iter(make_loader(2))
    before = contents(held := view(next(batches)["image"]["data"]))
    collections.deque(batches, 0)
    assert contents(held) == before


def test_memory_is_reused_once_batches_are_dropped_whatever_was_done_to_them():
    loader, got, seen = make_loader(2), [], set()
    for batch in itertools.chain(loader, loader):
        got.append(frozen(batch))
        batch["image"]["data"].zero_(), batch["location"].zero_(), batch["image"]["affine"].fill(0)
        seen |= mapped_blocks()
    assert got == stream(make_loader(0), 2) and 1 < len(seen) <= 5


def test_a_fork_keeps_its_batch_after_the_trainer_has_dropped_it():
    context, batches = multiprocessing.get_context("fork"), iter(make_loader(2))
    held, finished = [next(batches)], context.Event()
    before = frozen(held)
    child = context.Process(target=lambda: os._exit(finished.wait(60) and frozen(held) == before))
    child.start()
    held.clear()
    collections.deque(batches, 0)
    finished.set()
    child.join(60)
    assert child.exitcode == 1


def test_a_larger_batch_gets_a_larger_block():
    def run(workers):
        queue = make_loader(workers).dataset
        return [stream(SubjectsLoader(queue, size)) for size in (1, 7, 2, 12)]

    assert run(2) == run(0)


def calls_in_the_trainer(loader):
    """The modules whose functions run in this process in the middle of an epoch, and the number of calls."""
    list(loader)
    batches, modules = iter(loader), collections.Counter()
    for _ in range(5):
        next(batches)

    def count(frame, event, _):
        # Files that were read ahead are checked once each, and how many there are depends on timing.
        if event == "call" and all(one.f_globals is not vars(watching) for one, _ in traceback.walk_stack(frame)):
            modules[frame.f_globals["__name__"]] += 1

    sys.setprofile(count)
    try:
        for _ in range(5):
            next(batches)
    finally:
        sys.setprofile(None)
    return set(modules), modules.total()


@pytest.mark.parametrize("options", [{}, {"patch_transform": tio.RandomFlip()}], ids=["cached", "augmented"])
@pytest.mark.slow
def test_the_trainer_does_no_work_for_each_patch(tmp_path, options):
    subjects = make_subjects(4, tmp_path)
    options = {"cache_dir": tmp_path / "cache", "num_workers": 2, "sampler": tio.LabelSampler(3), **options}
    (modules, few), (_, many) = (
        calls_in_the_trainer(SubjectsLoader(make_queue(subjects, 4 * size, 3 * size, **options), size))
        for size in (1, 40)
    )
    assert many < few + 60  # One call for each patch would add 195.
    loading = ("torchio", "patchq.volumes.cache", "patchq.patches.sampling", "patchq.serving.batches.batcher")
    assert [name for name in modules if name.startswith(loading)] == []
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_batches_are_ready_before_they_are_asked_for_but_count_only_when_delivered():
    loader, expected = make_loader(2), stream(make_loader(0), 2)
    batches = iter(loader)
    got = stream(itertools.islice(batches, len(loader) - 1))
    time.sleep(1)
    state = loader.state_dict()
    for pid in (stopped := worker_pids()):
        os.kill(pid, signal.SIGSTOP)
    try:
        got += [*stream(batches), frozen(next(iter(loader)))]  # The second is the next epoch's first.
    finally:
        for pid in stopped:
            os.kill(pid, signal.SIGCONT)
    assert got == expected[: len(loader) + 1] and (state["epoch"], state["delivered"]) == (0, 38)


def test_a_slow_subject_does_not_hold_up_batches_that_are_made(tmp_path):
    log = Log(tmp_path / "log")

    def stuck_on_the_fourth(subject):
        log(subject)
        time.sleep(100 * (subject["index"] == 3))
        return subject

    options = {"shuffle_subjects": False, "shuffle_patches": False}
    batches = iter(make_loader(1, 1, transform=stuck_on_the_fourth, **options))
    got = list(itertools.islice(batches, 8))
    eventually(lambda: 3 in log.indices())
    got += itertools.islice(batches, 7)
    assert stream(got) == stream(make_loader(0, 1, **options))[:15]


@pytest.mark.slow
def test_the_batch_process_may_be_killed_at_any_step(caplog):
    loader, held = make_loader(2), []
    for batch in itertools.chain(loader, loader):
        held.append(batch)
        if len(held) % 9 == 1:
            os.kill(worker_pids()[0], signal.SIGKILL)
    assert stream(held) == stream(make_loader(0), 2)
    assert "makes the batches ended with signal SIGKILL" in caplog.text


def test_a_batch_process_that_keeps_dying_is_an_error_and_not_a_hang():
    def kill_the_parent(subject):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(100)

    with pytest.raises(WorkerError, match="SIGKILL, 3 times"):
        list(make_loader(1, transform=kill_the_parent, multiprocessing_context="fork"))


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("cached", [False, True])
def test_what_pickle_cannot_name_arrives_as_the_same_object(tmp_path, batch_size, cached):
    class Local(tio.Subject):
        pass

    class Note:
        pass

    subjects = [Local(**s, weigh=lambda x: x, note=Note()) for s in make_subjects(2, tmp_path)]
    options = {"transform": tio.ZNormalization(lambda x: x > 3), "cache_dir": tmp_path / "cache" if cached else None}
    for item in SubjectsLoader(make_queue(subjects, num_workers=1, **options), batch_size):
        rows = zip(*(item[key] if batch_size else [item[key]] for key in ("index", "weigh", "note")), strict=True)
        assert all(weigh is subjects[index]["weigh"] and type(note) is Note for index, weigh, note in rows)
        assert batch_size or item.applied_transforms[0][1]["masking_method"] is options["transform"].masking_method


class WithHandle(tio.Subject):
    """Its lock can be neither copied nor pickled, so each copy makes its own."""

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


@pytest.mark.parametrize("options", [{}, {"patch_transform": tio.RandomFlip()}], ids=["cropped", "transformed"])
def test_a_subclass_is_copied_and_pickled_in_its_own_way(workers, options):
    subjects = [WithHandle(**subject) for subject in make_subjects(2)]
    for subject in subjects:
        subject.lock = threading.Lock()
    patches = list(make_queue(subjects, num_workers=workers, **options))
    assert len({id(patch.lock) for patch in patches}) == 6 and {type(patch) for patch in patches} == {WithHandle}
    assert [row[1:] for row in stream(patches)] == [row[1:] for row in stream(make_queue(2, **options))]


class Reusing(tio.UniformSampler):
    def _generate_patches(self, subject, num_patches=None):
        location = torch.zeros(6, dtype=torch.int64)
        for patch in super()._generate_patches(subject, num_patches):
            patch["location"] = location.copy_(patch["location"])
            yield patch


def test_a_sampler_may_reuse_a_tensor_from_patch_to_patch(workers):
    subjects = make_subjects(3)
    for patch in list(make_queue(subjects, sampler=Reusing(4), num_workers=workers)):
        i, j, k = patch["location"][:3]
        assert np.array_equal(patch.image.data, subjects[patch["index"]].image.data[:, i : i + 4, j : j + 4, k : k + 4])


@pytest.mark.slow
def test_shared_memory_is_memory_on_a_python_without_memfd_create():
    script = """
import os; vars(os).pop("memfd_create", None)
from helpers import make_loader, stream, worker_pids
held = list(loader := make_loader(2))
assert stream(held) == stream(make_loader(0))
folder = f"/proc/{worker_pids()[0]}/fd/"
print(open("/proc/self/maps").read(), *(os.readlink(folder + name) for name in os.listdir(folder)))
"""
    output = python("-c", script)
    assert "/memfd:patchq-block" in output and "/memfd:patchq-slots" in output


def test_shared_memory_works_on_a_system_without_memfd_create(monkeypatch):
    class Libc(ctypes.CDLL):
        memfd_create = None

    monkeypatch.setattr(ctypes, "CDLL", Libc)
    monkeypatch.setattr(system, "_from_libc", system._from_libc.__wrapped__)
    held = list(make_loader(2, multiprocessing_context="fork"))
    assert stream(held) == stream(make_loader(0))
    assert mapped_blocks() and "/memfd:patchq-block" not in Path("/proc/self/maps").read_text()

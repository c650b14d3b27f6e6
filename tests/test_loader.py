"""`SubjectsLoader`, over a queue and over other datasets."""

import itertools
import traceback

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import Log, frozen, make_queue, make_subjects, stream
from torch.utils.data import DataLoader

from patchq import ArgumentError, SubjectError, SubjectsLoader


def numbers_as_tensors(value):
    """TorchIO's own layout, which its oldest releases lack."""
    if isinstance(value, dict):
        return {key: numbers_as_tensors(item) for key, item in value.items()}
    return torch.tensor(value) if isinstance(value, list) and isinstance(value[0], int | float) else value


def varied_subjects(folder):
    subjects = make_subjects(4, folder)
    for i, subject in enumerate(subjects):
        subject.update(name=f"s{i}", age=i / 2, sick=bool(i % 2), vector=torch.ones(2) * i, array=np.arange(3) + i)
        subject.update(meta={"site": "a", "year": 2000 + i}, tags=["x", i])
    subjects[2]["image"] = tio.ScalarImage(
        tensor=subjects[2].image.data.to(torch.int16), affine=subjects[2].image.affine
    )
    subjects[1]["label"] = tio.LabelMap(tensor=subjects[1].label.data.double(), affine=subjects[1].label.affine)
    return subjects


@pytest.mark.parametrize(("batch_size", "drop_last"), [(1, False), (5, False), (5, True), (64, False)])
def test_batches_are_exactly_what_torchio_collates(tmp_path, batch_size, drop_last, workers):
    subjects, options = varied_subjects(tmp_path), {"batch_size": batch_size, "drop_last": drop_last}
    ours = SubjectsLoader(make_queue(subjects, num_workers=workers), shuffle=True, **options)
    theirs = tio.SubjectsLoader(make_queue(subjects), **options)
    batches = [batch for _ in range(2) for batch in ours]
    assert stream(batches) == stream(numbers_as_tensors(batch) for _ in range(2) for batch in theirs)
    assert len(batches) == 2 * len(ours)
    assert batches[0]["image"]["affine"].shape == (min(batch_size, 12), 4, 4)


def test_a_plain_data_loader_works():
    batches = DataLoader(make_queue(), batch_size=4)
    for batch, ours in zip(batches, SubjectsLoader(make_queue(), batch_size=4), strict=True):
        assert torch.equal(batch["image"][tio.DATA], ours["image"][tio.DATA])


def test_collate_fn_gets_patches_of_its_own(workers):
    loader = SubjectsLoader(make_queue(num_workers=workers), batch_size=4, collate_fn=tuple)
    assert stream([patch for batch in list(loader) for patch in batch]) == stream(make_queue())


def test_a_key_that_only_some_subjects_have_becomes_a_list():
    subjects = make_subjects(2)
    subjects[1]["age"] = 40
    (batch,) = SubjectsLoader(make_queue(subjects, 1, 1, shuffle_subjects=False), batch_size=2)
    assert batch["age"] == [None, 40]


def test_patches_that_cannot_share_a_batch_are_named(tmp_path):
    subjects = make_subjects(2, tmp_path)
    subjects[1]["image"] = tio.ScalarImage([subjects[1].image.path] * 2)
    with pytest.raises(SubjectError, match=r"image_0.*image_1.*1×4×4×4 and 2×4×4×4"):
        list(SubjectsLoader(make_queue(subjects, 1, 1, shuffle_subjects=False), batch_size=2))


def as_plain_tensors(patch):
    for name in ("image", "label"):
        patch[name] = patch[name].data.repeat(1, 8, 8, 8)
    return patch


def test_a_patch_transform_may_replace_images_with_plain_tensors(workers):
    batches = SubjectsLoader(make_queue(patch_transform=as_plain_tensors, num_workers=workers), 4)
    for batch, plain in zip(batches, SubjectsLoader(make_queue(), 4), strict=True):
        assert frozen(batch["image"]) == frozen(plain["image"]["data"].repeat(1, 1, 8, 8, 8))


def test_the_way_from_the_loader_to_the_reader_enters_no_class_twice(tmp_path):
    owners = []

    def reader(path):
        frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_globals["__name__"].startswith("patchq")]
        owners[:] = [key for key, _ in itertools.groupby(type(frame.f_locals.get("self")) for frame in frames)]
        return torch.zeros(1, 4, 4, 4), np.eye(4)

    subject = tio.Subject(image=tio.ScalarImage(make_subjects(1, tmp_path)[0].image.path, reader=reader))
    list(SubjectsLoader(make_queue([subject]), device="cpu"))
    classes = [owner for owner in owners if owner is not type(None)]
    assert classes[-1] is SubjectsLoader and len(set(classes)) == len(classes) > 5


def test_worker_options_go_to_a_queue_that_has_none(tmp_path):
    log = Log(tmp_path / "log")
    queue = make_queue(transform=log)
    options = {"num_workers": 2, "persistent_workers": False, "prefetch_factor": 1, "timeout": 100}
    loader = SubjectsLoader(queue, worker_init_fn=lambda number: (tmp_path / f"w{number}").touch(), **options)
    assert len(list(loader)) == len(list(loader)) == 18
    assert (queue.num_workers, queue.timeout, len(log.pids())) == (2, 100, 2)
    assert sorted(file.name for file in tmp_path.glob("w*")) == ["w0", "w1"]
    assert queue.get_max_memory() < make_queue(num_workers=2).get_max_memory()
    assert SubjectsLoader(make_queue(num_workers=1), num_workers=4, persistent_workers=True).dataset.num_workers == 1


def test_a_sampler_is_refused_with_the_fix():
    with pytest.raises(ArgumentError, match="shard=True"):
        SubjectsLoader(make_queue(), sampler=range(3))


def test_over_anything_else_it_is_torchios_loader():
    grid = tio.GridSampler(make_subjects(1)[0], 6)
    expected = stream(tio.SubjectsLoader(grid, batch_size=3))
    assert stream(SubjectsLoader(grid, 3, num_workers=1)) == stream(SubjectsLoader(grid, 3, device="cpu")) == expected

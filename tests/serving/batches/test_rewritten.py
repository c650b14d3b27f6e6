"""Files that are rewritten between epochs, as pseudo-labels are, after workers have read ahead."""

import contextlib
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
import torchio as tio
from helpers import AFFINE, SHAPE, Log, eventually, make_queue, make_subjects, served

from patchq import SubjectsLoader


def write(folder, index, value):
    data = np.full(SHAPE, value, np.uint8)
    nib.save(nib.Nifti1Image(data, AFFINE), folder / f"label_{index}.nii.gz")
    np.save(folder / f"label_{index}.npy", data)


def by_torchio(folder):
    return lambda s: s.update(label=tio.LabelMap(folder / f"label_{s['index']}.nii.gz")) or s


def by_numpy(folder):
    return lambda s: s.label.set_data(torch.from_numpy(np.load(folder / f"label_{s['index']}.npy")[None])) or s


def labels(patches):
    return {(patch["index"], int(patch["label"].data.max())) for patch in patches}


def read_ahead(queue, log, visits):
    list(queue)
    eventually(lambda: len(log.indices()) >= visits)
    time.sleep(0.3)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("reader", [None, by_torchio, by_numpy])
@pytest.mark.slow
def test_what_was_read_ahead_is_dropped_if_its_file_has_changed(tmp_path, reader, cached):
    subjects, log = make_subjects(5, tmp_path), Log(tmp_path / "log")
    for index in range(5):
        write(tmp_path, index, 1)
    if reader is not None:
        subjects = [tio.Subject(image=s.image, label=tio.LabelMap(s.image.path), index=s["index"]) for s in subjects]
    transform = tio.Compose([log] if reader is None else [reader(tmp_path), log])
    queue = make_queue(subjects, 15, transform=transform, num_workers=2, cache_dir=tmp_path / "c" if cached else None)
    read_ahead(queue, log, 10)
    write(tmp_path, 3, 9)
    patches = list(queue)
    assert labels(patches) == {(0, 1), (1, 1), (2, 1), (3, 9), (4, 1)} and served(patches) == dict.fromkeys(range(5), 3)


def test_boxes_in_a_cache_entry_are_dropped_too(tmp_path):
    queue = make_queue(make_subjects(3, tmp_path), 9, transform=tio.Flip(0), num_workers=1, cache_dir=tmp_path / "c")
    loader = SubjectsLoader(queue, 3)
    for value in (7, 8):
        list(loader)
        time.sleep(0.5)
        for index in range(3):
            write(tmp_path, index, value)
        assert {int(n) for batch in loader for n in batch["label"]["data"].unique()} == {value}


def test_a_file_that_was_half_written_when_it_was_read_ahead_is_no_error(tmp_path):
    queue = make_queue(make_subjects(2, tmp_path), 1, 4, num_workers=1, shuffle_subjects=False)
    patches = iter(queue)
    next(patches)
    (tmp_path / "label_0.nii.gz").write_bytes(b"")
    list(patches)
    time.sleep(0.5)
    write(tmp_path, 0, 9)
    assert (0, 9) in labels(queue)


def test_a_volume_that_a_peek_left_open_is_read_again(tmp_path):
    queue = make_queue(make_subjects(1, tmp_path), 1, 50, num_workers=1)
    next(iter(queue))
    write(tmp_path, 0, 9)
    assert labels(queue) == {(0, 9)}


def test_what_was_read_ahead_is_kept_if_nothing_has_changed(tmp_path):
    log = Log(tmp_path / "log")
    subjects = make_subjects(4, tmp_path)
    for index in range(4):
        write(tmp_path, index, 1)
    queue = make_queue(subjects, 12, transform=tio.Compose([by_numpy(tmp_path), log]), num_workers=2)
    read_ahead(queue, log, 8)
    read_ahead(queue, log, 12)
    assert len(log.indices()) == 12


def through_a_temporary_file(subject):
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", np.zeros(1))
        np.load(f"{folder}/x.npy")
    return subject


class RemovesItsFileLater:
    def __call__(self, subject):
        self.file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        Path(self.file.name).read_bytes()
        return subject


@pytest.mark.parametrize("step", [through_a_temporary_file, RemovesItsFileLater(), "x.nii beside x.nii.gz"])
@pytest.mark.slow
def test_what_was_read_ahead_is_kept_though_a_temporary_file_has_gone(tmp_path, step):
    log, subjects = Log(tmp_path / "log"), make_subjects(4, tmp_path)
    if isinstance(step, str):
        for subject in subjects:
            nib.save(nib.load(subject.image.path), subject.image.path.with_suffix(""))
    queue = make_queue(
        subjects, 12, transform=tio.Compose([log] if isinstance(step, str) else [step, log]), num_workers=2
    )
    read_ahead(queue, log, 8)
    read_ahead(queue, log, 12)
    assert len(log.indices()) == 12


def test_a_lasting_file_that_is_removed_is_a_change(tmp_path):
    def relabel_if_there(subject):
        with contextlib.suppress(FileNotFoundError):
            by_numpy(tmp_path)(subject)
        return subject

    log = Log(tmp_path / "log")
    write(tmp_path, 0, 9)
    time.sleep(0.05)
    queue = make_queue(1, transform=tio.Compose([relabel_if_there, log]), num_workers=1)
    read_ahead(queue, log, 2)
    (tmp_path / "label_0.npy").unlink()
    assert labels(queue) <= {(0, 0), (0, 1), (0, 2)}


def test_boxes_are_dropped_after_a_change_deep_in_a_folder(tmp_path):
    (chunk := tmp_path / "store/0/0/label.npy").parent.mkdir(parents=True)
    label = tio.LabelMap(tmp_path / "store", reader=lambda store: (np.load(store / "0/0/label.npy"), np.eye(4)))
    queue = make_queue([tio.Subject(label=label, index=0)], num_workers=1, cache_dir=tmp_path / "cache")
    for value in (1, 2, 3):
        np.save(chunk, np.full((1, *SHAPE), value, np.uint8))
        assert labels(queue) == {(0, value)}
        time.sleep(0.5)

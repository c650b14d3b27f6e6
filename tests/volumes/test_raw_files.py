"""A queue reads only its patches from uncompressed NIfTI files, and nothing else shows that."""

import errno
import os

import numpy as np
import pytest
import torchio as tio
from helpers import arrays, frozen, make_queue
from layouts import describe, nifti

from patchq import ForegroundSampler, SubjectError, load_subjects
from patchq.data.files import nifti as whole_files
from patchq.data.files.stores import raw_nifti

SHAPE, SLICE = (20, 18, 30), (8, 6, 1)


def subjects_in(folder, ending=".nii", label_dtype=np.uint8):
    subjects = []
    for index in range(3):
        image, label = arrays(index, SHAPE)
        image[4, 4] = np.nan
        image, label = (
            nifti(folder / f"{kind}Tr/{index}{ending}", data)
            for kind, data in (("images", image), ("labels", label.astype(label_dtype)))
        )
        subjects.append(tio.Subject(image=tio.ScalarImage(image), label=tio.LabelMap(label)))
    return subjects


def patches_of(queue):
    images = ({name: (p[name].data, p[name].affine) for name in ("image", "label")} | {"at": p.location} for p in queue)
    return frozen(list(images))


@pytest.fixture
def read_whole(monkeypatch):
    """The folders of the files that this process reads whole."""
    folders, original = set(), whole_files._bytes_of
    monkeypatch.setattr(
        whole_files, "_bytes_of", lambda path, end: folders.add(path.parent.name) or original(path, end)
    )
    return folders


BOTH = {"imagesTr", "labelsTr"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, set()),
        ({"num_workers": 2}, set()),
        ({"patch_transform": tio.Compose([tio.RandomFlip(), tio.RandomNoise()])}, set()),
        ({"sampler": tio.LabelSampler(SLICE)}, {"labelsTr"}),
        ({"sampler": ForegroundSampler((24, 6, 1), pad_value="minimum")}, {"labelsTr"}),
        ({"patch_transform": tio.RandomAffine()}, BOTH),
        ({"transform": tio.RandomFlip()}, BOTH),
        ({"sampler": tio.UniformSampler(16)}, BOTH),
    ],
)
def test_the_patches_are_those_of_the_compressed_files(tmp_path, read_whole, options, expected):
    options = {"sampler": tio.UniformSampler(SLICE), **options}
    served = patches_of(make_queue(subjects_in(tmp_path / "raw"), **options))
    assert read_whole == expected
    assert served == patches_of(make_queue(subjects_in(tmp_path / "packed", ".nii.gz"), **options))


def test_labels_are_judged_as_ever_and_again_after_a_change(tmp_path):
    subjects_in(tmp_path)
    describe(tmp_path, labels={"0": "background", "1": "one", "2": "two"})
    queue = make_queue(load_subjects(tmp_path), sampler=tio.UniformSampler(SLICE))
    assert len(list(queue)) == 9
    (label := arrays(0, SHAPE)[1])[0, 0, 0] = 7
    nifti(tmp_path / "labelsTr/1.nii", label)
    with pytest.raises(SubjectError, match=r"1\.nii.*the value 7"):
        list(queue)
    nifti(tmp_path / "labelsTr/1.nii", label / 2)
    with pytest.raises(SubjectError, match=r"1\.nii.*fractional"):
        list(queue)


def test_a_truncated_file_is_refused_wherever_the_patches_lie(tmp_path):
    os.truncate(path := subjects_in(tmp_path)[1]["image"].path, path.stat().st_size - 4)
    with pytest.raises(SubjectError, match=r"1\.nii is truncated"):
        list(make_queue(load_subjects(tmp_path), sampler=tio.UniformSampler(SLICE)))


def test_a_visit_outlasts_a_renaming_and_a_passing_fault_but_not_a_rewriting(tmp_path, monkeypatch):
    def begun():
        queue = make_queue(subjects_in(tmp_path)[:1], 1, sampler=tio.UniformSampler(SLICE), shuffle_patches=False)
        next(patches := iter(queue))
        return patches

    expected, path = patches_of(begun()), tmp_path / "imagesTr/0.nii"
    patches = begun()
    nifti(tmp_path / "new.nii", np.zeros(SHAPE, np.float32)).replace(path)
    assert patches_of(patches) == expected

    def fail_once(_):
        monkeypatch.undo()
        raise OSError(errno.ESTALE, "Stale file handle")

    patches = begun()
    monkeypatch.setattr(raw_nifti._OpenFile, "version", fail_once)
    assert patches_of(patches) == expected

    patches = begun()
    nifti(path, np.zeros((9, 9, 9), np.float32))
    with pytest.raises(SubjectError, match=r"0\.nii was written to while.*rename it"):
        list(patches)

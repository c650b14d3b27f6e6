"""A source is known by its content: a copy hits, and a changed file never does."""

import functools
import os
import shutil
import time

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torchio as tio
from caches import Scale, assert_follows_change, assert_same_off_cold_and_warm, entries, hits, tag
from helpers import (
    AFFINE,
    arrays,
    make_queue,
    make_subjects,
    stream,
    write_dicom,
)

from patchq import cacheable
from patchq.data.files.watching import watching
from patchq.volumes.cache.keys import sources


def test_a_source_rewritten_with_the_same_size_and_mtime_is_noticed(tmp_path, folder):
    path = tmp_path / "image.nii"
    nib.save(nib.Nifti1Image(arrays(0)[0], AFFINE), path)

    def change():
        stat = path.stat()
        nib.save(nib.Nifti1Image(arrays(1)[0], AFFINE), path)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    assert_follows_change(folder, functools.partial(make_queue, [tio.Subject(im=tio.ScalarImage(path))]), change)


@pytest.mark.parametrize(("header", "data"), [("a.mhd", "a.raw"), ("a.nhdr", "a.raw"), ("a.hdr", "a.img")])
def test_a_detached_headers_data_file_is_noticed(tmp_path, folder, header, data):
    sitk.WriteImage(sitk.GetImageFromArray(arrays(0)[0]), tmp_path / header)
    make = functools.partial(make_queue, [tio.Subject(im=tio.ScalarImage(tmp_path / header))])
    assert_follows_change(folder, make, lambda: arrays(1)[0].tofile(tmp_path / data))


def test_each_file_of_a_dicom_folder_is_noticed(tmp_path, folder):
    write_dicom(tmp_path / "series", "1.2.3", range(4))
    make = functools.partial(make_queue, [tio.Subject(im=tio.ScalarImage(tmp_path / "series"))])
    assert_follows_change(folder, make, lambda: write_dicom(tmp_path / "series", "1.2.3", [2], offset=9))


def scaled_reader(factor):
    return lambda path: (np.asarray(nib.load(path).dataobj)[None] * factor, np.eye(4))


def test_the_reader_is_in_the_key(subjects, folder):
    image = tio.ScalarImage(subjects[0].image.path, reader=scaled_reader(1))
    make = functools.partial(make_queue, [tio.Subject(image=image)])
    assert_follows_change(folder, make, lambda: setattr(image, "reader", scaled_reader(2)))


def test_voxels_in_memory_are_in_the_key(folder):
    subjects = make_subjects(1)
    make = functools.partial(make_queue, subjects, transform=tio.Flip(0))
    assert_follows_change(folder, make, lambda: subjects[0].image.data.numpy().__iadd__(1))


def subjects_in(folder, **options):
    pairs = zip(sorted(folder.glob("image_*")), sorted(folder.glob("label_*")), strict=True)
    return [tio.Subject(image=tio.ScalarImage(a, **options), label=tio.LabelMap(b), index=0) for a, b in pairs]


def copied(old, new):
    shutil.copytree(old, new, copy_function=shutil.copyfile)
    return new


def with_other_permissions(old, new):
    for path in old.iterdir():
        path.chmod(0o400)
    return old


@pytest.mark.parametrize("move", [copied, lambda old, new: old.rename(new), with_other_permissions])
@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (tio.Compose([tio.Resample(2), tio.Clamp(0, 99, keep={"image": "raw"})]), {}),
        (cacheable(tag, 1), {}),
        (
            None,
            {
                "reader": scaled_reader(2),
            },
        ),
    ],
    ids=["stock", "vouched", "reader"],
)
def test_a_dataset_that_has_moved_hits_and_carries_its_present_paths(
    tmp_path, folder, move, transform, options, workers
):
    (old := tmp_path / "old").mkdir()
    make_subjects(3, old)
    make = functools.partial(make_queue, transform=transform)
    if options:
        make = lambda given, **more: make_queue([tio.Subject(image=one.image) for one in given], **more)  # noqa: E731
    list(make(subjects_in(old, **options), cache_dir=folder))
    subjects = subjects_in(new := move(old, tmp_path / "new"), **options)
    patches = list(queue := make(subjects, cache_dir=folder, num_workers=workers))
    assert stream(patches) == stream(make(subjects)) and hits(queue) == len(entries(folder)) == 3
    assert {patch.image.path.parent for patch in patches} == {new}


def test_subjects_with_the_same_files_share_an_entry_and_keep_their_names(subjects, folder, tmp_path, workers):
    twin = shutil.copyfile(subjects[0].image.path, tmp_path / "twin.nii.gz")
    pair = [tio.Subject(image=tio.ScalarImage(path)) for path in (subjects[0].image.path, twin)]
    assert_same_off_cold_and_warm(pair, folder, workers, transform=tio.Flip(0))
    assert len(entries(folder)) == 1


def scale_by_stem(subject):
    return Scale(len(subject.image["stem"]))(subject)


def scale_by_folder(subject):
    return Scale(len(subject.image.path.parent.name))(subject)


@pytest.mark.parametrize(("step", "twin"), [(scale_by_stem, "a.nii.gz"), (scale_by_folder, "b/image_0.nii.gz")])
def test_code_that_goes_by_a_files_place_gets_an_entry_for_each(subjects, folder, tmp_path, step, twin):
    (tmp_path / "b").mkdir()
    paths = subjects[0].image.path, shutil.copyfile(subjects[0].image.path, tmp_path / twin)
    assert_same_off_cold_and_warm(
        [tio.Subject(image=tio.ScalarImage(p)) for p in paths], folder, transform=cacheable(step, 1)
    )


def test_a_link_that_is_turned_and_a_file_rewritten_within_one_tick_are_noticed(tmp_path, folder):
    images = [nib.Nifti1Image(np.full((4, 4, 4), number, np.float32), AFFINE) for number in range(20)]
    paths, link = [tmp_path / f"{number}.nii" for number in range(20)], tmp_path / "link.nii"
    for image, path in zip(images, paths, strict=True):
        nib.save(image, path)
        os.utime(path, (1e9, 1e9))

    def served():
        return int(make_queue([tio.Subject(image=tio.ScalarImage(link))], cache_dir=folder)[0].image.data.max())

    for number, path in enumerate(paths):
        link.unlink(missing_ok=True)
        link.symlink_to(path)
        assert served() == number
    digests = set()
    for image in images:
        link.write_bytes(image.to_bytes())
        digests.add(sources.content_of(sources.stamps_of(link), folder))
    assert len(digests) == 20


def test_a_file_is_read_for_its_digest_once_in_all_processes(subjects, folder, monkeypatch):
    time.sleep(0.05)  # A file is not remembered within the tick in which it was written.
    list(make_queue(subjects, cache_dir=folder))
    sources._remembered.cache_clear()
    monkeypatch.setattr(sources, "_hashed", lambda stamps: pytest.fail(f"{stamps} was read again."))
    list(queue := make_queue(subjects, cache_dir=folder))
    for note in folder.glob("*.source"):
        note.unlink()
    list(queue)
    assert hits(queue) == 3


def test_a_note_that_was_cut_short_is_not_believed(subjects, folder):
    time.sleep(0.05)
    wanted = stream(make_queue(subjects, cache_dir=folder))
    notes = list(folder.glob("*.source"))
    assert len(notes) == 6
    for note in notes:
        note.write_bytes(note.read_bytes()[:-9])
    sources._remembered.cache_clear()
    assert stream(queue := make_queue(subjects, cache_dir=folder)) == wanted and hits(queue) == 3


def read_store(store):
    return np.load(f"{store}/level/voxels.npy")[None], np.eye(4)


def read_beside(header):
    return np.load(f"{header}.npy")[None], np.eye(4)


@pytest.mark.parametrize(("reader", "voxels"), [(read_store, "scan/level/voxels.npy"), (read_beside, "scan.npy")])
def test_subjects_whose_paths_only_point_to_their_voxels_never_share_an_entry(tmp_path, folder, reader, voxels):
    subjects = []
    for index in range(2):
        (path := tmp_path / str(index) / voxels).parent.mkdir(parents=True)
        np.save(path, arrays(index)[0])
        (scan := tmp_path / str(index) / "scan").touch()
        subjects.append(tio.Subject(image=tio.ScalarImage(scan, reader=reader)))
    assert_same_off_cold_and_warm(subjects, folder)


def test_using_the_cache_does_not_look_like_a_change_to_the_data(tmp_path):
    """Work done ahead is dropped when a file that it read has changed, and the cache touches its own files."""
    subjects, reads = make_subjects(2, tmp_path), {}
    time.sleep(0.05)
    with watching(reads):
        list(make_queue(subjects, cache_dir=tmp_path / "cache"))
    assert list((tmp_path / "cache").glob("*.source"))
    assert {name for name in reads if name.startswith(str(tmp_path))} == set(map(str, tmp_path.glob("*.nii.gz")))


def read_chunks(store):
    chunks = [np.load(path) + int(path.stem) for path in sorted(store.rglob("*.npy"))]
    return np.sum(chunks, axis=0)[None], np.eye(4)


@pytest.fixture
def store(tmp_path):
    for name in ("store/1.npy", "store/a/2.npy", "store/a/b/c/3.npy", "elsewhere/4.npy"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, arrays(0)[0])
    (tmp_path / "store/a/loop").symlink_to(tmp_path / "store")
    return tmp_path / "store"


CHANGES = {
    "rewritten": lambda store: np.save(store / "a/b/c/3.npy", arrays(1)[0]),
    "added": lambda store: np.save(store / "a/b/5.npy", arrays(1)[0]),
    "removed": lambda store: (store / "a/b/c/3.npy").unlink(),
    "renamed": lambda store: (store / "a/2.npy").rename(store / "a/7.npy"),
    "renamed at the top": lambda store: (store / "1.npy").rename(store / "8.npy"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("role", ["the image's path", "the reader's argument"])
def test_a_change_at_any_depth_of_a_folder_is_noticed(store, tmp_path, change, role):
    reader = cacheable(read_chunks, 1)
    image = tio.ScalarImage(store, reader=reader)
    if role == "the reader's argument":
        image = tio.ScalarImage(tmp_path / "elsewhere/4.npy", reader=lambda _: reader(store))
    (inside := store / "a/cache").mkdir()
    assert_follows_change(inside, functools.partial(make_queue, [tio.Subject(image=image)]), lambda: change(store))


def test_a_change_behind_a_link_to_a_folder_is_noticed(store, tmp_path, folder):
    (store / "link").symlink_to(tmp_path / "elsewhere")
    image = tio.ScalarImage(store, reader=lambda path: (np.load(path / "link/4.npy")[None], np.eye(4)))
    make = functools.partial(make_queue, [tio.Subject(image=image)])
    assert_follows_change(folder, make, lambda: np.save(tmp_path / "elsewhere/4.npy", arrays(1)[0]))


def test_a_file_that_is_read_from_a_folder_too_large_to_hash_is_followed(store, subjects, folder, monkeypatch):
    monkeypatch.setattr(sources, "MOST_IN_A_NAMED_FOLDER", 3)
    image = tio.ScalarImage(subjects[0].image.path, reader=lambda _: (np.load(store / "a/2.npy")[None], np.eye(4)))
    make = functools.partial(make_queue, [tio.Subject(image=image)])
    assert_follows_change(folder, make, lambda: np.save(store / "a/2.npy", arrays(1)[0]))


def test_a_subfolder_of_a_dicom_folder_is_no_part_of_the_series(tmp_path, folder):
    write_dicom(tmp_path / "series", "1.2.3", range(4))
    list(queue := make_queue([tio.Subject(image=tio.ScalarImage(tmp_path / "series"))], cache_dir=folder))
    write_dicom(tmp_path / "series/other", "1.2.4", range(2))
    list(queue)
    assert hits(queue) == 1

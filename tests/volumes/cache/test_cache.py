"""The cache never changes a patch."""

import logging
import os
import resource
import warnings

import numpy as np
import psutil
import pytest
import torch
import torchio as tio
from caches import above, assert_same_off_cold_and_warm, entries, hits, in_processes, tag
from helpers import (
    SHARED,
    frozen,
    make_queue,
    make_subjects,
    needs_scans,
    stream,
)

from patchq import ArgumentError, ForegroundSampler, SubjectError, SubjectsLoader, cacheable, load_subjects
from patchq.core import system
from patchq.volumes.cache import container, upkeep


def halve_in_place(subject):
    subject.image.data.div_(2)
    return subject


class Scribbler(tio.UniformSampler):
    def _generate_patches(self, subject, num_patches=None):
        return super()._generate_patches(halve_in_place(subject))


CASES = {
    "no transform": {},
    "head": {"transform": tio.Compose([tio.ToCanonical(), above(3)]), "sampler": tio.LabelSampler(3)},
    "resampled": {"transform": tio.Compose([tio.Resample(1.7), tio.ZNormalization(), tio.CropOrPad(12)])},
    "head and rest": {"transform": tio.Compose([tio.Resample(2), tio.RandomAffine(), tio.ZNormalization()])},
    "rest in place": {"transform": tio.Compose([tio.Flip(0), halve_in_place, tio.RandomNoise()])},
    "sampler in place": {"sampler": Scribbler(4)},
    "kept copy": {"transform": tio.Clamp(0, 99, keep={"image": "raw"}), "sampler": tio.WeightedSampler(4, "raw")},
    "one-hot": {"transform": tio.OneHot(3), "sampler": tio.LabelSampler(3, None, {1: 1, 2: 3})},
    "vouched": {"transform": tio.Compose([cacheable(tag, 1), tio.Pad(1)])},
    "padded": {"sampler": ForegroundSampler((4, 4, 14))},
    "augmented": {"patch_transform": tio.Compose([halve_in_place, tio.RandomAffine()])},
    "fused": {"patch_transform": tio.RandomAffine(), "sampler": ForegroundSampler((4, 4, 14))},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:RandomAffine comes after")
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_the_stream_is_the_same_off_cold_and_warm(subjects, folder, options, workers, compression):
    assert_same_off_cold_and_warm(subjects, folder, workers, cache_compression=compression, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8, torch.int64, torch.complex64])
def test_voxels_keep_their_dtype(folder, dtype, compression):
    subject = tio.Subject(image=tio.ScalarImage(tensor=(torch.rand(2, 5, 5, 5) * 100).to(dtype)))
    assert_same_off_cold_and_warm(
        [subject], folder, transform=tio.Crop((1, 0, 0, 0, 0, 0)), cache_compression=compression
    )


@needs_scans
@pytest.mark.parametrize("name", ["ct", "hippocampus"])
@pytest.mark.slow
def test_real_scans_give_the_same_stream(folder, name, compression):
    if name == "ct":
        subjects = [
            tio.Subject(ct=tio.ScalarImage(SHARED / "ct/ct.nii.gz"), label=tio.LabelMap(SHARED / "ct/label.nii.gz"))
        ]
    else:
        subjects = load_subjects(SHARED / name)[::6]
    transform = tio.Compose([tio.ToCanonical(), tio.ZNormalization()])
    assert_same_off_cold_and_warm(
        subjects, folder, 2, transform=transform, sampler=tio.LabelSampler(16), cache_compression=compression
    )


def test_attributes_are_live_and_samplers_share_the_voxels(subjects, folder):
    list(make_queue(subjects, cache_dir=folder, sampler=tio.LabelSampler(3)))
    for subject in subjects:
        subject.update(num_samples=2, site=range(3))
    queue = make_queue(subjects, cache_dir=folder, sampler=tio.LabelSampler(5))
    assert stream(queue) == stream(make_queue(subjects, sampler=tio.LabelSampler(5)))
    assert hits(queue) == len(entries(folder)) == 3


class Settings:
    level = 3


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (tio.RandomFlip(), "RandomFlip is random"),
        (tio.Flip(0, p=0.5), "Flip is random"),
        (tio.Compose([tio.Flip(0)], p=0.5), "Compose is random"),
        (tio.Lambda(lambda x: x + torch.rand(1)), "Lambda cannot be cached"),
        (halve_in_place, "halve_in_place cannot be cached"),
        (tio.ZNormalization(lambda x: torch.rand(x.shape) > 0.5), "it uses rand"),
        (tio.ZNormalization(lambda x: x > Settings.level), "depends on test_cache.Settings"),
    ],
)
def test_the_log_says_once_what_ended_the_head(subjects, folder, caplog, transform, reason):
    options = {"transform": tio.Compose([tio.ToCanonical(), transform])}
    with caplog.at_level(logging.INFO, "patchq"):
        assert stream(make_queue(subjects, cache_dir=folder, **options), 2) == stream(
            make_queue(subjects, **options), 2
        )
    (message,) = caplog.messages
    assert "after ToCanonical" in message and reason in message


def test_a_dataset_with_its_own_getitem_is_never_bypassed(subjects, folder, caplog):
    class Own(tio.SubjectsDataset):
        def __getitem__(self, index):
            return halve_in_place(super().__getitem__(index))

    assert stream(make_queue(Own(subjects), cache_dir=folder)) == stream(make_queue(Own(subjects)))
    assert "Own has its own __getitem__" in caplog.text and not entries(folder)


def attach_settings(subject):
    subject["settings"] = Settings()
    return subject


def test_a_result_that_needs_pickle_is_served_but_not_stored(subjects, folder):
    with pytest.warns(UserWarning, match="holds a Settings"):
        patches = list(make_queue(subjects, transform=cacheable(attach_settings, 1), cache_dir=folder))
    assert isinstance(patches[0]["settings"], Settings) and not entries(folder)


def test_a_full_disk_gives_one_warning_and_entries_are_still_used(subjects, folder, workers):
    list(make_queue(subjects[:1], cache_dir=folder))
    expected = stream(make_queue(subjects), 2)

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            assert stream(queue := make_queue(subjects, cache_dir=folder, num_workers=workers), 2) == expected
        assert sum("Cannot write to the cache" in str(warning.message) for warning in caught) == hits(queue) == 1

    assert in_processes(fill_the_disk, 1) == [0]
    assert len(entries(folder)) == 1 and not list(folder.glob("*.part"))


def test_a_folder_that_cannot_be_made_gives_one_warning(subjects, recwarn):
    assert stream(make_queue(subjects, cache_dir=subjects[0].image.path / "cache"), 2) == stream(
        make_queue(subjects), 2
    )
    assert sum("Cannot write to the cache" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:40] + b"x" + data[41:],
        lambda data: data[:-400] + b"broken" + data[-394:],
    ],
    ids=["empty", "short", "header", "voxels"],
)
def test_a_broken_entry_is_rebuilt(subjects, folder, damage):
    queue, plain = (make_queue(subjects, sampler=tio.LabelSampler(3), cache_dir=where) for where in (folder, None))
    assert stream(queue) == stream(plain)
    for path in folder.glob("*.patchq"):
        path.write_bytes(damage(path.read_bytes()))
    assert stream(queue) == stream(plain) and hits(queue) == 0
    assert stream(queue) == stream(plain) and hits(queue) == 3


def test_removing_entries_under_a_running_job_changes_nothing(subjects, folder, workers):
    queue, got = make_queue(subjects, cache_dir=folder, num_workers=workers), []
    for _ in range(3):
        for patch in queue:
            got.append(frozen(patch))
            upkeep.remove(folder)
    assert got == stream(make_queue(subjects), 3)


@pytest.mark.slow
def test_maps_and_descriptors_stay_bounded(tmp_path, folder):
    process, queue = psutil.Process(), make_queue(make_subjects(300, tmp_path), 8, 1, cache_dir=folder)
    descriptors = process.num_fds()
    assert len(list(SubjectsLoader(queue, 10))) == 30
    assert process.num_fds() <= descriptors + 1  # The lock that keeps other jobs from evicting.
    assert 0 < sum(str(folder) in region.path for region in process.memory_maps()) <= 128 + 8


def test_prepare_fills_the_cache_and_names_what_fails(subjects, folder, capsys):
    queue = make_queue(subjects, cache_dir=folder, transform=tio.ZNormalization(), sampler=tio.LabelSampler(3))
    queue.prepare()
    assert "KiB in all" in capsys.readouterr().err
    files = sorted(folder.glob("*.patchq"))
    list(queue)
    assert hits(queue) == 3 and sorted(folder.glob("*.patchq")) == files and len(files) == 6
    subjects[1].image.path.unlink()
    with pytest.raises(SubjectError, match=r"(?s)1 of 3 subjects failed.*image_1.nii.gz"):
        queue.prepare()
    with pytest.raises(ArgumentError, match="cache_dir"):
        make_queue().prepare()


@pytest.mark.slow
@pytest.mark.parametrize("can_ask", [True, False], ids=["RWF_NOWAIT", "without"])
def test_the_disk_is_asked_for_each_patchs_bytes_and_not_for_the_volume(folder, compression, can_ask, monkeypatch):
    data = torch.randint(1000, (1, 96, 128, 512)).float()
    options = {"samples_per_volume": 1, "sampler": tio.UniformSampler(20), "transform": tio.Clamp(0)}
    queue = make_queue(
        [tio.Subject(image=tio.ScalarImage(tensor=data))], cache_dir=folder, cache_compression=compression, **options
    )
    list(queue)
    (entry,), asked = entries(folder), []
    monkeypatch.setattr(
        os, "posix_fadvise", lambda _, first, length, advice: asked.append(slice(first, first + length))
    )
    if can_ask:
        list(queue)
        assert asked == []
        monkeypatch.setattr(system, "is_in_memory", lambda *_: False)
    else:
        monkeypatch.setattr(system, "_from_libc", lambda _: None)
    queue.set_epoch(5)
    wanted, whole = stream(queue), np.fromfile(entry, np.uint8)
    assert 0 < sum(span.stop - span.start for span in asked) < len(whole) / 5

    # With every other voxel's bytes wiped, the entry gives the same patch.
    file, stat = container.read(entry), entry.stat()
    voxels, wiped = max(file.blobs, key=len), whole.copy()
    wiped[voxels.ctypes.data - file.address :][: len(voxels)] = 0
    for span in asked:
        wiped[span] = whole[span]
    wiped.tofile(entry)
    os.utime(entry, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    queue.set_epoch(5)
    assert stream(queue) == wanted and np.array_equal(np.fromfile(entry, np.uint8), wiped)

"""The cache never changes a patch and is never stale."""

import functools
import logging
import multiprocessing
import os
import resource
import signal
import warnings

import nibabel as nib
import numpy as np
import psutil
import pytest
import SimpleITK as sitk
import torch
import torchio as tio
from helpers import (
    AFFINE,
    SHARED,
    Log,
    arrays,
    frozen,
    make_queue,
    make_subjects,
    needs_scans,
    stream,
    write_dicom,
)
from typer.testing import CliRunner

from patchq import ArgumentError, ForegroundSampler, SubjectError, SubjectsLoader, cacheable, load_subjects
from patchq.cache import folder as cache
from patchq.cli import app

LEVEL = 5


@pytest.fixture
def subjects(tmp_path):
    return make_subjects(3, tmp_path)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def entries(folder):
    return sorted(path for path in folder.glob("*.patchq") if path.name.count(".") == 1)


def hits(queue):
    return queue.stats.to_dict()["cache_hits"]


def assert_same_off_cold_and_warm(subjects, folder, workers=0, **options):
    expected = stream(make_queue(subjects, **options), 2)
    for _ in ("cold", "warm"):
        queue = make_queue(subjects, cache_dir=folder, num_workers=workers, **options)
        assert stream(queue, 2) == expected
    assert hits(queue) == len(subjects)


def halve_in_place(subject):
    subject.image.data.div_(2)
    return subject


class Scribbler(tio.UniformSampler):
    def _generate_patches(self, subject, num_patches=None):
        return super()._generate_patches(halve_in_place(subject))


def tag(subject):
    subject["peak"] = subject.image.data.max().numpy()[()] + subject["index"]
    subject["shape then"] = {1: subject.image.data.shape, "affine": subject.image.affine}
    return subject


def above(level):
    return tio.ZNormalization(masking_method=lambda x: x > level)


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


@pytest.mark.filterwarnings("ignore:RandomAffine comes after")
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_the_stream_is_the_same_off_cold_and_warm(subjects, folder, options, workers):
    assert_same_off_cold_and_warm(subjects, folder, workers, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8, torch.int64, torch.complex64])
def test_voxels_keep_their_dtype(folder, dtype):
    subject = tio.Subject(image=tio.ScalarImage(tensor=(torch.rand(2, 5, 5, 5) * 100).to(dtype)))
    assert_same_off_cold_and_warm([subject], folder, transform=tio.Crop((1, 0, 0, 0, 0, 0)))


@needs_scans
@pytest.mark.parametrize("name", ["ct", "hippocampus"])
def test_real_scans_give_the_same_stream(folder, name):
    if name == "ct":
        subjects = [
            tio.Subject(ct=tio.ScalarImage(SHARED / "ct/ct.nii.gz"), label=tio.LabelMap(SHARED / "ct/label.nii.gz"))
        ]
    else:
        subjects = load_subjects(SHARED / name)
    transform = tio.Compose([tio.ToCanonical(), tio.ZNormalization()])
    assert_same_off_cold_and_warm(subjects, folder, 2, transform=transform, sampler=tio.LabelSampler(16))


def assert_follows_change(folder, make, change):
    """After `change`, the cached stream is the new uncached one, and is cached again."""
    before = stream(make(cache_dir=folder))
    change()
    expected = stream(make())
    assert stream(make(cache_dir=folder)) == expected != before
    assert stream(queue := make(cache_dir=folder)) == expected and hits(queue) == queue.num_subjects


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


class Scale:
    def __init__(self, factor):
        self.factor, self.calls = factor, 0

    def __call__(self, subject):
        self.calls += 1
        subject.image.set_data(subject.image.data * self.factor)
        return subject


def landmarks(top):
    return tio.HistogramStandardization({"image": np.linspace(0, top, 13)})


@pytest.mark.parametrize(
    "transforms",
    [
        (tio.Clamp(0, 500), tio.Clamp(0, 600)),
        (tio.Flip(0), tio.Flip(0, include=["image"])),
        (
            tio.Compose([tio.Flip(0), tio.Pad((1, 0, 0, 0, 0, 0))]),
            tio.Compose([tio.Pad((1, 0, 0, 0, 0, 0)), tio.Flip(0)]),
        ),
        (above(3), above(500)),
        (tio.ZNormalization(lambda x: x > 5), tio.ZNormalization(lambda x: x > x.mean())),
        (
            tio.ZNormalization(functools.partial(torch.gt, other=3)),
            tio.ZNormalization(functools.partial(torch.gt, other=99)),
        ),
        (landmarks(100), landmarks(50)),
        (cacheable(Scale(2), 1), cacheable(Scale(3), 1)),
    ],
    ids=["parameter", "include", "order", "captured value", "code", "partial", "array", "vouched parameter"],
)
def test_the_heads_parameters_are_in_the_key(subjects, folder, transforms):
    dataset = tio.SubjectsDataset(subjects, transforms[0])
    assert_follows_change(folder, functools.partial(make_queue, dataset), lambda: dataset.set_transform(transforms[1]))


def test_a_global_that_a_lambda_reads_is_in_the_key(subjects, folder, monkeypatch):
    make = functools.partial(make_queue, subjects, transform=tio.ZNormalization(lambda x: x > LEVEL))
    assert_follows_change(folder, make, lambda: monkeypatch.setitem(globals(), "LEVEL", 700))


@pytest.mark.parametrize("form", [str, lambda path: path, tio.ScalarImage], ids=["text", "path", "image"])
def test_a_resample_target_is_in_the_key(subjects, folder, tmp_path, form):
    def write(shape):
        nib.save(nib.Nifti1Image(np.zeros(shape, np.uint8), AFFINE), tmp_path / "target.nii")

    write((8, 8, 8))
    make = functools.partial(make_queue, subjects, transform=tio.Resample(form(tmp_path / "target.nii")))
    assert_follows_change(folder, make, lambda: write((5, 5, 5)))


def test_versions_are_in_the_key(subjects, folder, monkeypatch):
    for count, version in enumerate(["a", "b"], 1):
        list(make_queue(subjects, transform=cacheable(tag, version), cache_dir=folder))
        assert len(entries(folder)) == 3 * count
    monkeypatch.setattr(tio, "__version__", "99.0.0")
    list(make_queue(subjects, transform=cacheable(tag, "a"), cache_dir=folder))
    assert len(entries(folder)) == 9


def test_attributes_are_live_and_samplers_share_the_voxels(subjects, folder):
    list(make_queue(subjects, cache_dir=folder, sampler=tio.LabelSampler(3)))
    for subject in subjects:
        subject.update(num_samples=2, site=range(3))
    queue = make_queue(subjects, cache_dir=folder, sampler=tio.LabelSampler(5))
    assert stream(queue) == stream(make_queue(subjects, sampler=tio.LabelSampler(5)))
    assert hits(queue) == len(entries(folder)) == 3


def test_a_vouched_transform_runs_once_though_it_counts_its_calls(subjects, folder):
    queue = make_queue(subjects, transform=cacheable(scale := Scale(2), 1), cache_dir=folder)
    stream(queue, 3)
    assert scale.calls == 3
    with pytest.raises(ArgumentError, match="random"):
        cacheable(tio.RandomFlip(), 1)


def test_a_transform_that_reaches_a_tangle_of_objects_is_still_cached(subjects, folder, workers):
    scale, tangle = Scale(2), [Scale(n) for n in range(30)]
    for other in (scale, *tangle):
        other.friends, other.logger = list(tangle), logging.getLogger("user")
    assert_same_off_cold_and_warm(subjects, folder, workers, transform=cacheable(scale, 1))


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


def in_processes(target, count):
    processes = [multiprocessing.get_context("fork").Process(target=target) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def test_four_processes_build_each_entry_once(tmp_path, folder):
    subjects, log, barrier = make_subjects(8, tmp_path), Log(tmp_path / "log"), multiprocessing.Barrier(4)
    expected = stream(make_queue(subjects))

    def race():
        barrier.wait(60)
        assert stream(make_queue(subjects, transform=cacheable(log, 1), cache_dir=folder)) == expected

    assert in_processes(race, 4) == [0] * 4
    assert sorted(log.indices()) == list(range(8))


def test_a_writer_killed_in_mid_write_leaves_nothing_in_the_way(subjects, folder):
    def die_writing():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
        list(make_queue(subjects, cache_dir=folder))

    assert in_processes(die_writing, 1) == [-signal.SIGXFSZ]
    assert [part.stat().st_size for part in folder.glob("*.part")] == [6000] and not entries(folder)
    assert_same_off_cold_and_warm(subjects, folder)
    assert not list(folder.glob("*.part"))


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
            cache.clear(folder)
    assert got == stream(make_queue(subjects), 3)


def test_maps_and_descriptors_stay_bounded(tmp_path, folder):
    process, queue = psutil.Process(), make_queue(make_subjects(300, tmp_path), 8, 1, cache_dir=folder)
    descriptors = process.num_fds()
    assert len(list(SubjectsLoader(queue, 10))) == 30
    assert process.num_fds() <= descriptors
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


def test_the_command_shows_and_clears_only_its_own_files(subjects, folder):
    list(make_queue(subjects, cache_dir=folder, sampler=tio.LabelSampler(3)))
    strangers = [folder / "notes.txt", folder / f"{'0' * 40}.patchq", folder / "copy.patchq"]
    for path in strangers:
        path.write_text("mine")
    shown = CliRunner().invoke(app, ["cache", "info", str(folder)]).output
    assert "3 entries" in shown and "image_2.nii.gz" in shown
    assert "Removed 3 entries" in CliRunner().invoke(app, ["cache", "clear", str(folder)]).output
    assert sorted(folder.iterdir()) == sorted(strangers)

"""Patches from a storage are those from the disk, in every format and through every interface."""

import itertools
import json
import multiprocessing
import os

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import torchio as tio
from caches import entries, hits
from helpers import START_METHODS, arrays, eventually, make_queue, worker_pids, write_dicom
from PIL import Image
from storages import DOWNLOAD, patches
from typer.testing import CliRunner

from benchmarks import servers
from patchq import SubjectError, SubjectsLoader, load_subjects, predict
from patchq.cli import app
from patchq.nnunet import Preprocess
from patchq.volumes import foresight

pytestmark = pytest.mark.slow


def write(folder, ending, index):
    image = arrays(index)[0]
    if ending == "":
        write_dicom(folder / f"case{index}", "1.2.3", range(6), offset=index)
    elif ending == ".png":
        Image.fromarray(np.uint8(image[..., :3] % 251)).save(folder / f"case{index}.png")
    elif ending == ".npy":
        np.save(folder / f"case{index}.npy", image)
    else:
        sitk.WriteImage(sitk.GetImageFromArray(image), folder / f"case{index}{ending}", index > 0)


@pytest.mark.parametrize("ending", [".nii", ".nrrd", ".nhdr", ".mha", ".mhd", ".hdr", ".tif", ".png", ".npy", ""])
def test_each_format(storage, folder, ending):
    for index in range(2):
        write(storage.disk, ending, index)
    remote, local = storage.upload().both(patterns={"image": "case{number}" + ending})
    expected = patches(local, sampler=(sampler := tio.UniformSampler((4, 4, 1))))
    assert patches(remote, sampler=sampler) == patches(remote, sampler=sampler, cache_dir=folder) == expected
    storage.proxy.requests()
    assert patches(remote, sampler=sampler, cache_dir=folder) == expected
    asked = [storage.disk / line.partition(f"{storage.name}/")[2] for line in storage.proxy.requests("^GET")]
    assert not any(path.is_file() for path in asked)
    assert torch.equal(remote[1]["image"].data, local[1]["image"].data)  # TorchIO alone loads it too.


@pytest.mark.parametrize("method", START_METHODS)
def test_any_workers_and_start_method(storage, folder, method):
    remote, local = storage.with_scans(5).both()
    transform = tio.Compose([tio.ZNormalization(), tio.Crop(1), tio.RandomFlip()])
    options = {"transform": transform, "sampler": tio.LabelSampler(4)}
    own = {"num_workers": 1 if method == "spawn" else 2, "multiprocessing_context": method, "cache_dir": folder}
    assert patches(remote, 2, **options, **own) == patches(local, 2, **options)


def test_batches_name_the_url_after_a_cache_and_torchios_own_crop(storage, folder, workers):
    subjects = storage.with_scans(2).load()
    for _ in ("cold", "warm"):
        queue = make_queue(subjects, patch_transform=tio.Crop(1), cache_dir=folder, num_workers=workers)
        paths = {path for batch in SubjectsLoader(queue, 2) for path in batch["image"]["path"]}
        assert paths == {f"{storage.url}/imagesTr/case_{index}.nii.gz" for index in range(2)}


def test_a_reader_of_your_own_gets_a_file(storage):
    remote, local = storage.with_scans(2).both()
    for subject in (*remote, *local):
        subject["image"].reader = lambda path: (nib.load(path).get_fdata()[None] * 2, nib.load(path).affine)
    assert patches(remote) == patches(local)


@pytest.mark.parametrize("cached", [False, True], ids=["uncached", "cached"])
@pytest.mark.parametrize("is_listed", [True, False], ids=["folder", "list"])
def test_a_changed_object_is_read_again_and_no_other(storage, folder, workers, cached, is_listed):
    remote, local = storage.with_scans(4, "imagesTr/{}.nii", "labelsTr/{}.nii").both()
    if not is_listed:
        cases = [{name: image["path"] for name, image in subject.items()} for subject in remote]
        remote = load_subjects(cases, storage_options=storage.options)
    queue, expected = make_queue(remote, num_workers=workers, cache_dir=folder if cached else None), make_queue(local)
    assert patches(queue, 2) == patches(expected, 2)
    for changed in range(3):
        storage.save(f"imagesTr/{changed}.nii", arrays(7)[0])  # Its size stays the same.
        storage.upload().proxy.requests()
        assert patches(queue) == patches(expected)
        if cached:
            assert {line.rpartition("/")[2] for line in storage.proxy.requests(DOWNLOAD)} == {f"{changed}.nii"}
    queue.close()


def test_the_workers_stay_while_nothing_changes(storage):
    with make_queue(storage.with_scans().load(), num_workers=1) as queue:
        assert len({tuple(worker_pids()) for _ in range(3) for _ in queue}) == 1


def test_a_warm_epoch_of_a_small_bucket_costs_one_listing_of_each_folder(bucket, folder):
    list(queue := make_queue(bucket.with_scans(6).load(), cache_dir=folder))
    bucket.proxy.requests()
    list(queue)
    assert hits(queue) == 6 and ["list-type" in line for line in bucket.proxy.requests()] == [True, True]


def test_a_server_without_etags_is_known_by_its_times(tmp_path, site, folder):
    with servers.web_server(site.with_scans(2).disk, simple=True) as port:
        queue, expected = (
            make_queue(load_subjects(f"http://127.0.0.1:{port}"), cache_dir=folder),
            load_subjects(site.disk),
        )
        assert patches(queue, 2) == patches(expected, 2) and hits(queue) == 2
        os.utime(site.disk / "imagesTr/case_0.nii.gz", (1e9, 1e9))
        list(queue)
        assert hits(queue) == 1


def test_files_of_one_size_and_time_are_not_taken_for_each_other(site, folder):
    site.with_scans(3, "imagesTr/{}.nii", "labelsTr/{}.nii")
    for file in site.copy.rglob("*.nii"):
        os.utime(file, (1e9, 1e9))
    remote, local = site.both()
    assert patches(remote, 2, cache_dir=folder) == patches(local, 2)


def test_later_visits_are_downloaded_during_this_one_within_the_bound(storage, monkeypatch):
    subjects, seen = storage.with_scans(10).load(), []

    def note(subject):
        if len(seen) < 2:
            multiprocessing.Event().wait(0.5)
        seen.append(len(storage.proxy.requests(DOWNLOAD)))
        return subject

    list(make_queue(subjects, transform=note))
    assert 2 * foresight.VISITS_AHEAD <= sum(seen[:2]) <= 2 * (2 + foresight.VISITS_AHEAD) and sum(seen) == 20
    monkeypatch.setattr(foresight, "BYTES_AHEAD", 100)
    seen.clear()
    list(make_queue(subjects, transform=note))
    assert all(sum(seen[:visits]) <= 2 * (visits + 1) for visits in range(11)) and sum(seen) == 20


@pytest.mark.usefixtures("impatient")
def test_check_in_the_middle_of_a_pass_does_not_wait_for_its_downloads(storage, capsys):
    remote, local = storage.with_scans().both()
    storage.proxy.inject("stall", "^GET .*labelsTr/case_3")
    first = iter(queue := make_queue(remote, 1, shuffle_subjects=False))
    next(first)
    assert queue.check().ok
    assert [one["image"].data.sum() for one in first] == [
        one["image"].data.sum() for one in make_queue(local, 1, shuffle_subjects=False)
    ][1:]


@pytest.mark.parametrize("count", [1, 2])
def test_workers_download_further_ahead_than_they_make_patches_and_nothing_twice(storage, count):
    seen = []
    with make_queue(storage.with_scans(30).load(), 1, num_workers=count, shuffle_subjects=False) as queue:
        list(itertools.islice(queue, 4 * count))
        eventually(
            lambda: seen.extend(storage.proxy.requests(DOWNLOAD)) or len(seen) >= 2 * count * foresight.VISITS_AHEAD
        )
    assert len(seen) == len(set(seen))


def test_prepare_downloads_each_object_once(storage, folder):
    (queue := make_queue(storage.with_scans().load(), cache_dir=folder, num_workers=1)).prepare()
    assert len(entries(folder)) == 4 and len(storage.proxy.requests(DOWNLOAD)) == 8
    queue.prepare()
    list(queue)
    assert hits(queue) == 4 and not storage.proxy.requests(DOWNLOAD)


def test_predict_gives_the_disks_result_from_one_download(storage, workers, one_thread):
    model = torch.nn.Conv3d(1, 3, 1)
    results = []
    for subjects in storage.with_scans(3).both():
        dataset = tio.SubjectsDataset(subjects, tio.Compose([tio.Resample(2), tio.ZNormalization()]))
        images = predict(model, dataset, 8, num_workers=workers, progress=False, output="logits")
        results.append([(index, image.data.tolist(), image.affine.tolist()) for index, image in images])
    assert results[0] == results[1] and len(storage.proxy.requests(DOWNLOAD)) == 6


def test_fitting_gives_the_disks_settings(storage):
    remote, local = (Preprocess.fit(subjects, ct=[0]) for subjects in storage.with_scans(3).both())
    assert repr(remote) == repr(local)


def test_check_finds_what_it_finds_on_the_disk(storage, capsys):
    storage.with_scans(5).save("imagesTr/case_1.nii.gz", np.where(arrays(1)[1], np.nan, arrays(1)[0]))
    (cut := storage.disk / "imagesTr/case_2.nii.gz").write_bytes(cut.read_bytes()[:900])
    (storage.upload().disk / "labelsTr/case_3.nii.gz").unlink()
    storage.remove("labelsTr/case_3.nii.gz")
    remote, local = (make_queue(subjects, num_workers=1).check().to_dict() for subjects in storage.both())
    assert json.dumps(remote).replace(storage.url, "") == json.dumps(local).replace(str(storage.disk), "")
    assert [problem["kind"] for problem in remote["problems"]] == ["NaN", "damaged", "missing"]


def test_the_command_checks_a_url(site):
    result = CliRunner().invoke(app, ["check", site.with_scans(2).url, "--patch-size", "4", "--num-workers", "1"])
    assert result.exit_code == 0 and "No problems in 2 subjects" in result.output


def test_a_header_cannot_lead_to_a_file_of_this_machine(storage, tmp_path):
    write(storage.disk, ".mhd", 0)
    (storage.disk / "case0.raw").rename(elsewhere := tmp_path / "private.raw")
    (header := storage.disk / "case0.mhd").write_text(header.read_text().replace("case0.raw", str(elsewhere)))
    with pytest.raises(SubjectError, match=f"{storage.url}/case0.mhd has its voxels in private.raw"):
        patches(storage.upload().load(patterns={"image": "{case}.mhd"}))

"""`load_subjects` takes a URL wherever it takes a path, and lists it with few requests."""

import json
import subprocess
import sys

import pytest
import torchio as tio
from helpers import arrays, make_queue
from storages import DOWNLOAD, patches

from patchq import ArgumentError, SubjectError, World, load_subjects

pytestmark = pytest.mark.slow


def names(subjects, start):
    return [
        {k: v["path"].replace(str(start), "") if isinstance(v, tio.Image) else v for k, v in s.items()}
        for s in subjects
    ]


def assert_lists_as_the_disk(storage, name="", **options):
    remote, local = storage.both(name, **options)
    assert not storage.proxy.requests(DOWNLOAD)
    assert storage.url in remote[0]["image"]["path"]
    assert patches(remote) == patches(local) and len(remote) == len(local)
    return remote


def test_a_decathlon_folder(storage):
    remote, local = storage.with_scans().both()
    assert names(remote, storage.url) == names(local, storage.disk)
    assert remote[1]["image"]["path"] == f"{storage.url}/imagesTr/case_1.nii.gz"
    assert_lists_as_the_disk(storage)


def test_an_nnunet_folder_with_two_channels_and_its_description(storage):
    for index in range(3):
        storage.save(f"imagesTr/case_{index}_0001.nii.gz", arrays(9)[0])
    described = {"channel_names": {"0": "a", "1": "b"}, "file_ending": ".nii.gz", "numTraining": 3}
    (storage.disk / "dataset.json").write_text(json.dumps(described | {"labels": {"background": 0, "a": 1, "b": 2}}))
    storage.with_scans(3, "imagesTr/case_{}_0000.nii.gz")
    assert assert_lists_as_the_disk(storage)[0]["image"].shape == (2, 12, 11, 10)
    (storage.disk / "dataset.json").write_text(json.dumps(described | {"labels": {"background": 0, "a": 1}}))
    with pytest.raises(SubjectError, match=f"{storage.url}/dataset.json"):
        patches(storage.upload().load())


def test_a_table_with_relative_paths_and_an_empty_cell(storage):
    rows = "image;label;age\n../scans/a 0+é.nii;../masks/0.nii;40\n../scans/a 1+é.nii;;51\n"
    (storage.disk / "lists").mkdir()
    (storage.disk / "lists/cases.csv").write_text(rows, "windows-1252")
    storage.with_scans(2, "scans/a {}+é.nii", "masks/{}.nii")
    assert [one["age"] for one in assert_lists_as_the_disk(storage, "lists/cases.csv", missing="zeros")] == [40, 51]


def test_a_datalist_with_a_further_image(storage):
    keys = {"image": "imagesTr", "label": "labelsTr", "t2": "imagesTr"}
    cases = [{key: f"./{folder}/case_{n}.nii.gz" for key, folder in keys.items()} for n in range(4)]
    (storage.disk / "list.json").write_text(json.dumps({"training": cases}))
    assert isinstance(assert_lists_as_the_disk(storage.with_scans(), "list.json")[0]["t2"], tio.ScalarImage)


def test_patterns(storage):
    storage.with_scans(3, "site a/s{}/ct.nii.gz", "site a/s{}/seg.nii.gz")
    patterns = {"image": "{site}/{case}/ct.nii.gz", "label": "{site}/{case}/seg*"}
    subjects = assert_lists_as_the_disk(storage, patterns=patterns)
    assert [(one["site"], one["case"]) for one in subjects] == [("site a", f"s{n}") for n in range(3)]


def test_urls_in_a_local_table_a_list_a_pattern_and_as_the_root(storage, tmp_path):
    expected, options = patches(load_subjects(storage.with_scans(2).disk)), {"storage_options": storage.options}
    relative = [{"image": f"imagesTr/case_{n}.nii.gz", "label": f"labelsTr/case_{n}.nii.gz"} for n in range(2)]
    mixed = [{"image": f"{storage.url}/{one['image']}", "label": str(storage.disk / one["label"])} for one in relative]
    (table := tmp_path / "cases.csv").write_text("\n".join(["image,label", *(",".join(o.values()) for o in mixed)]))
    assert patches(load_subjects(table, **options)) == patches(load_subjects(mixed, **options)) == expected
    assert patches(load_subjects(relative, root=storage.url, **options)) == expected
    patterns = {"image": f"{storage.url}/imagesTr/{{case}}.nii.gz", "label": "labelsTr/{case}.nii.gz"}
    subjects = load_subjects(storage.disk, patterns=patterns, **options)
    assert [one["image"]["path"] for one in subjects] == [one["image"] for one in mixed]


@pytest.mark.parametrize("layout", ["folders", "patterns", "datalist"])
def test_listing_needs_a_request_for_each_page_and_not_for_each_file(bucket, layout):
    count = 1100 if layout == "folders" else 150
    files = ("imagesTr/{}.nii", "labelsTr/{}.nii") if layout == "folders" else ("{}/anat/ct.nii", "{}/anat/seg.nii")
    cases = [dict(zip(("image", "mask"), (file.format(n) for file in files), strict=True)) for n in range(count)]
    bucket.files.pipe({f"{bucket.name}/{file}": b"x" for case in cases for file in case.values()})
    bucket.files.pipe(f"{bucket.name}/list.json", json.dumps({"training": cases}).encode())
    patterns = {"image": "{case}/anat/ct.nii", "label": "{case}/anat/seg.nii"} if layout == "patterns" else None
    assert len(bucket.load("list.json" * (layout == "datalist"), patterns=patterns)) == count
    assert len(bucket.proxy.requests()) < (15 if layout == "folders" else 30)


def test_lengths_need_no_request_and_a_rank_downloads_only_its_part(storage):
    subjects = storage.with_scans(6).load()
    storage.proxy.requests()
    queue = make_queue(subjects, shard=World(1, 2))
    assert (len(queue), queue.num_subjects, bool(queue.state_dict()), storage.proxy.requests()) == (9, 3, True, [])
    own = [f"/{kind}Tr/case_{index}.nii.gz" for index in queue.plan().subjects for kind in ("images", "labels")]
    list(queue)
    assert sorted(storage.proxy.requests(DOWNLOAD)) == sorted(f"GET /{storage.name}{file}" for file in own)


def test_a_state_from_the_disk_resumes_in_the_storage(storage):
    remote, local = map(make_queue, storage.with_scans().both())
    next(iter(local))
    remote.load_state_dict(local.state_dict())
    assert patches(remote) == patches(load_subjects(storage.disk))[1:]


def test_what_is_missing_is_named(storage):
    storage.with_scans(2, "a/{}.nii.gz", "b/{}.nii.gz")
    with pytest.raises(FileNotFoundError, match=f"{storage.url}/nowhere does not exist"):
        storage.load("nowhere")
    with pytest.raises(ArgumentError, match=r"It holds files such as a/0.nii.gz.*patterns="):
        storage.load()


def test_wrong_arguments_are_refused(tmp_path):
    with pytest.raises(ArgumentError, match=r"s4://scans cannot be opened .*Protocol not known"):
        load_subjects("s4://scans")
    with pytest.raises(TypeError, match="storage_options must be a dict of fsspec's options, not a str"):
        load_subjects(tmp_path, storage_options="secret")
    with pytest.raises(ArgumentError, match="the cache must be a folder"):
        make_queue(cache_dir="s3://scans/cache")


def test_importing_patchq_loads_no_cloud_library():
    code = "import sys, torchio; before = set(sys.modules); import patchq; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120).stdout.split()
    assert "patchq.queue" in loaded
    assert not {"fsspec", "s3fs", "aiohttp", "botocore", "tenacity", "zarr"} & set(loaded)

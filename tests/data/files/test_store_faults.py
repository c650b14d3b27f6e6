"""A store that changes, lacks a part or names its axes is read rightly, or refused."""

import json
import os
import pickle
import shutil
import time
import zipfile

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import make_queue
from stores import h5py, store, zarr

from patchq import ArrayReader, Queue, SubjectError, load_subjects, predict
from patchq.core.voxels import tensor_of
from patchq.data.files.stores import zarr_stores
from patchq.data.files.stores.array_reader import StoredVoxels, boxes_of
from patchq.data.subjects.base_dataset import BaseDataset
from patchq.volumes.stores import reading_for

DATA = np.arange(1, 961, dtype=np.int16).reshape(8, 10, 12)
CHANGED = "was changed, moved or deleted while it was being read"


def subject(path, *key, **options):
    return tio.Subject(image=tio.ScalarImage(path, reader=ArrayReader(*key, **options)))


def served(path, *key, size=DATA.shape, **options):
    (patch,) = make_queue([subject(path, *key)], 1, 1, tio.UniformSampler(size), **options)
    return patch.image


def in_a_visit(path):
    """The rest of a visit, whose patches are the whole volume."""
    next(patches := iter(make_queue([subject(path)], 1, 4, tio.UniformSampler(DATA.shape))))
    time.sleep(0.02)  # Files' times move in ticks.
    return (patch.image.numpy()[0] for patch in patches)


def hdf5(path, data=DATA, **attributes):
    with h5py.File(path, "w") as file:
        file["raw"] = data
        file["raw"].attrs.update(attributes)
    return path


def virtual(folder):
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    layout[:4] = h5py.VirtualSource(hdf5(folder / "0.h5", DATA[:4]).name, "raw", (4, 10, 12))
    layout[4:] = h5py.VirtualSource(str(hdf5(folder / "1.h5")), "raw", DATA.shape)[4:]
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_virtual_dataset("raw", layout)
    return folder / "a.h5"


def linked(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file["raw"] = h5py.ExternalLink(hdf5(folder / "1.h5").name, "raw")
    return folder / "a.h5"


def last_file(path):
    files = [one for one in path.rglob("*") if one.is_file() and one.name[0].isdigit()] if path.is_dir() else [path]
    return max(files)


@pytest.mark.parametrize("kind", ["npy", "b2nd", "hdf5-plain", "zarr2", "zarr2-flat", "zarr3-sharded", "ome-0.5"])
@pytest.mark.parametrize("change", ["moved", "a file lost", "rewritten"])
def test_a_store_that_changes_in_a_visit_is_refused(tmp_path, kind, change):
    rest = in_a_visit(path := store(kind, tmp_path / "a", DATA))
    if change == "moved":
        path.rename(tmp_path / "b")
    elif change == "a file lost":
        last_file(path).unlink()
    else:
        store(kind, tmp_path / "a", DATA / 1000)
    with pytest.raises(SubjectError, match=CHANGED):
        list(rest)


@pytest.mark.parametrize("make", [lambda folder: hdf5(folder / "1.h5"), virtual, linked])
def test_an_hdf5_file_or_its_source_that_is_cut_in_a_visit_is_refused(tmp_path, make):
    rest = in_a_visit(make(tmp_path))
    os.truncate(tmp_path / "1.h5", 2500)
    with pytest.raises(SubjectError, match=rf"1\.h5 {CHANGED}"):
        list(rest)


def test_a_store_that_changes_on_its_way_to_another_process_is_refused(tmp_path):
    sent = pickle.dumps(StoredVoxels(ArrayReader(), [store("npy", tmp_path / "a", DATA)]))
    assert np.array_equal(tensor_of(pickle.loads(sent))[0], DATA)
    store("npy", tmp_path / "a", DATA / 2)
    with pytest.raises(SubjectError, match=CHANGED):
        tensor_of(pickle.loads(sent))


@pytest.mark.parametrize("kind", ["zarr2-flat", "zarr3"])
def test_chunks_that_were_never_written_are_filled_while_other_things_change(tmp_path, kind):
    sparse = DATA * (np.arange(12) < 3).astype(np.int16)
    rest = in_a_visit(path := store(kind, tmp_path / "a", sparse))
    last_file(path).chmod(0o444)
    store(kind, tmp_path / "b", DATA)
    assert [np.array_equal(patch, sparse) for patch in rest] == [True] * 3


@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "zarr3-sharded"])
@pytest.mark.parametrize("with_tensorstore", [True, False])
def test_an_empty_chunk_file_is_damage(tmp_path, monkeypatch, kind, with_tensorstore):
    monkeypatch.setattr(zarr_stores, "_may_use_tensorstore", with_tensorstore)
    os.truncate(last_file(path := store(kind, tmp_path / "a", DATA)), 0)
    with pytest.raises(SubjectError, match="damaged or truncated"):
        served(path)


@pytest.mark.parametrize("options", [{}, {"locking": False}, {"swmr": True}])
def test_the_trainer_may_read_an_hdf5_file_in_a_visit(tmp_path, options):
    rest = in_a_visit(linked(tmp_path))
    for name in ("a.h5", "1.h5"):
        with h5py.File(tmp_path / name, "r", **options) as file:
            assert file["raw"].shape == DATA.shape
    assert [np.array_equal(patch, DATA) for patch in rest] == [True] * 3


def test_an_hdf5_file_that_this_process_is_writing_is_read_as_it_sees_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw"], file["mask"] = DATA, DATA % 2
        images = {key: tio.ScalarImage(file.filename, reader=ArrayReader(key)) for key in file}
        for patch in make_queue([tio.Subject(images)] * 3, 1, 2, tio.UniformSampler(DATA.shape)):
            assert np.array_equal([patch["raw"].numpy()[0], patch["mask"].numpy()[0]], [DATA, DATA % 2])
            time.sleep(0.01)


@pytest.mark.parametrize("name", ["0.h5", "1.h5"])
@pytest.mark.parametrize(
    "spoil",
    [os.unlink, lambda file: os.truncate(file, 2100), lambda file: hdf5(file, DATA[:2]), lambda f: h5py.File(f, "w")],
    ids=["deleted", "cut", "smaller", "emptied"],
)
def test_a_virtual_dataset_needs_all_of_each_source(tmp_path, name, spoil):
    path = virtual(tmp_path)
    assert np.array_equal(served(path).numpy()[0], DATA)
    spoil(tmp_path / name)
    with pytest.raises(SubjectError, match=f"virtual dataset, whose source 'raw' in .*{name} is missing"):
        served(path)


def test_a_virtual_dataset_may_be_moved_with_its_sources(tmp_path):
    (tmp_path / "old").mkdir()
    virtual(tmp_path / "old")
    assert np.array_equal(served(shutil.move(tmp_path / "old", tmp_path / "new") / "a.h5").numpy()[0], DATA)


def test_an_hdf5_arrays_raw_file_must_be_whole(tmp_path):
    DATA.tofile(raw := tmp_path / "a.raw")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", DATA.shape, DATA.dtype, external=[(str(raw), 0, h5py.h5f.UNLIMITED)])
    assert np.array_equal(served(path).numpy()[0], DATA)
    os.truncate(raw, 1000)
    with pytest.raises(SubjectError, match=r"a\.raw, which is missing or cut short"):
        served(path)


def test_an_external_link_is_an_array_even_if_it_is_broken_and_a_second_name_is_not(tmp_path):
    with h5py.File(path := linked(tmp_path), "r+") as file:
        file["alias"], file["loop"] = h5py.SoftLink("/raw"), h5py.SoftLink("/")
    assert np.array_equal(served(path).numpy()[0], DATA)
    with h5py.File(path, "r+") as file:
        file["mask"] = 0 * DATA
    for _ in range(2):
        with pytest.raises(SubjectError, match=r"several arrays\. Choose among 'mask', 'raw'"):
            served(path)
        (tmp_path / "1.h5").unlink(missing_ok=True)
    with pytest.raises(FileNotFoundError, match=r"in 1\.h5, which is missing"):
        served(path, "raw")


@pytest.mark.parametrize("make", [virtual, linked])
@pytest.mark.parametrize(("transform", "workers"), [(None, 1), (tio.Clamp(0, 2000), 0)])
def test_the_cache_the_index_and_reading_ahead_see_a_new_source(tmp_path, make, transform, workers):
    label = tio.LabelMap(make(tmp_path), reader=ArrayReader())
    hdf5(tmp_path / "0.h5", 0 * DATA[:4])
    options = {"transform": transform, "num_workers": workers, "cache_dir": tmp_path / "cache"}
    queue = make_queue([tio.Subject(label=label)], 2, 2, tio.LabelSampler(1), **options)
    for place in ([5, 1, 2], [7, 8, 9]):
        time.sleep(0.1)  # The workers read ahead.
        with h5py.File(tmp_path / "1.h5", "r+") as file:
            file["raw"][...] = 0
            file["raw"][tuple(place)] = 1
        assert [patch["location"][:3].tolist() for patch in queue] == [place] * 2


TWO = np.stack([DATA, -DATA])


@pytest.mark.parametrize(
    ("names", "data", "wanted"),
    [
        ("zyxc", np.moveaxis(TWO, 0, 3), TWO),
        (["z", "Channel", "y", "x"], np.moveaxis(TWO, 0, 1), TWO),
        (["z", "y", "x", "echo"], np.moveaxis(TWO, 0, 3), TWO),
        ("tczyx", TWO[None], TWO),
        ("zyxt", np.moveaxis(TWO, 0, 3), TWO),
        ("yxc", DATA, np.moveaxis(DATA, 2, 0)[..., None]),
        ("zyx", DATA, DATA[None]),
        (["dim_0", "dim_1", "dim_2", "dim_3"], TWO, TWO),
    ],
)
@pytest.mark.parametrize("way", ["dimension_names", "_ARRAY_DIMENSIONS", "labels", "axistags"])
def test_the_names_of_the_axes_tell_where_the_channels_are(tmp_path, way, names, data, wanted):
    path, names = tmp_path / "a.zarr", list(names)
    if way == "dimension_names":
        zarr.create_array(path, data=data, dimension_names=names)
    elif way == "_ARRAY_DIMENSIONS":
        zarr.create_array(path, data=data, zarr_format=2, attributes={way: names})
    elif way == "axistags":
        path = hdf5(tmp_path / "a.h5", data, axistags=json.dumps({"axes": [{"key": name} for name in names]}))
    else:
        with h5py.File(path := hdf5(tmp_path / "a.h5", data), "r+") as file:
            for axis, name in zip(file["raw"].dims, names, strict=True):
                axis.label = name
    assert np.array_equal(subject(path).image.numpy(), wanted)
    assert np.array_equal(served(path, size=wanted.shape[1:]).numpy(), wanted)


def test_an_element_size_is_the_spacing_of_a_scan_and_of_a_mask_without_one(tmp_path):
    scan = subject(hdf5(tmp_path / "a.h5", element_size_um=[2000, 500, 250]))
    scan.add_image(tio.LabelMap(hdf5(tmp_path / "l.h5", DATA % 2), reader=ArrayReader()), "label")
    for transform in (None, tio.RandomFlip()):  # With a transform, the volume is read whole.
        (patch,) = make_queue([scan], 1, 1, tio.UniformSampler(4), transform)
        assert patch.image.spacing == patch.label.spacing == (2, 0.5, 0.25)
    with pytest.raises(SubjectError, match=r"element_size_um .* not three numbers above 0"):
        served(path := hdf5(tmp_path / "b.h5", element_size_um=[0, 1, 1]))
    assert subject(path, spacing=3).image.spacing == (3, 3, 3) and served(path, allow=["spacing"]).spacing == (1, 1, 1)


def test_an_ome_level_has_its_scale_at_any_depth(tmp_path):
    level = {"path": "a/b/c/d", "coordinateTransformations": [{"type": "scale", "scale": [3, 0.5, 0.5]}]}
    group = zarr.create_group(path := tmp_path / "a.zarr", zarr_format=2)
    group.attrs["multiscales"] = [{"axes": list("zyx"), "datasets": [level]}]
    group.create_array(level["path"], data=DATA)
    assert served(path).spacing == served(path / level["path"]).spacing == (3, 0.5, 0.5)


@pytest.mark.parametrize("shape", [(12, 10, 8, 4), (20, 30, 30, 1), (6, 30, 30, 3)])
def test_channels_that_are_evidently_last_are_refused(tmp_path, shape):
    np.save(tmp_path / "a.npy", data := np.random.default_rng(0).random(shape))
    np.save(tmp_path / "l.npy", np.ones(shape[:3], np.uint8))
    subjects = load_subjects([{"image": "a.npy", "label": "l.npy"}], root=tmp_path)
    with pytest.raises(SubjectError, match=r"channels seem to be last.*channels_last=True"):
        list(make_queue(subjects, 1, 1, tio.UniformSampler(1)))
    assert np.array_equal(served(tmp_path / "a.npy", size=shape[1:], allow=["ambiguous"]).numpy(), data)


def test_a_monai_step_that_names_the_axis_of_the_channels_gets_the_array_as_it_is_stored(tmp_path):
    steps = pytest.importorskip("monai.transforms")
    np.save(path := tmp_path / "a.npy", data := np.random.default_rng(0).random((12, 10, 8, 4)))

    def read(**options):
        transform = tio.Compose([steps.Compose([steps.EnsureChannelFirstd("image", **options)])])
        with reading_for(BaseDataset.of(tio.SubjectsDataset([subject(path)], transform))):
            return subject(path).image.numpy()

    assert np.array_equal(read(channel_dim=-1), data)
    with pytest.raises(SubjectError, match="channels seem to be last"):
        read()


@pytest.mark.parametrize("shape", [(3, 30, 30, 1), (14, 30, 30, 2), (20, 30, 30, 10), (40, 20, 20, 20), (4, 4, 4, 3)])
def test_many_channels_or_few_slices_are_read_as_they_are(tmp_path, shape):
    np.save(tmp_path / "a.npy", data := np.random.default_rng(0).random(shape))
    assert np.array_equal(served(tmp_path / "a.npy", size=shape[1:]).numpy(), data)


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8"])
def test_nan_becomes_zero_and_infinity_is_refused_unless_they_are_allowed(tmp_path, dtype):
    (data := DATA.astype(dtype))[0, 0, :2] = np.nan, np.finfo(dtype).max
    path = store("npy", tmp_path / "a", data)
    assert np.array_equal(served(path).numpy()[0], np.nan_to_num(data))
    assert tensor_of(StoredVoxels(ArrayReader(), [path, path]).as_stored()).isnan().sum() == 2
    data[1, 1, 1] = -np.inf
    with pytest.raises(SubjectError, match=r'a\.npy has infinite voxels.*allow=\["NaN"\]'):
        served(store("npy", tmp_path / "a", data))
    assert np.array_equal(served(path, allow=["NaN"]).numpy()[0], data, equal_nan=True)


@pytest.mark.parametrize("shape", [(8, 10, 13), (100_000,) * 3])
def test_a_numpy_file_with_fewer_voxels_than_its_header_says_is_refused_when_it_is_opened(tmp_path, shape):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<i2", "fortran_order": False, "shape": shape})
        file.write(DATA.tobytes())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "a.npy")
    for name in ("a.npy", "a.npz"):
        with pytest.raises(SubjectError, match=r"cannot be opened .*it is truncated"):
            served(tmp_path / name, size=1)


def test_absurd_sizes_are_refused_from_the_metadata(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(10**6,) * 3, chunks=(10**5,) * 3, dtype="u1")
    with pytest.raises(MemoryError, match="Save it with smaller chunks"):
        served(tmp_path / "a.zarr")
    zarr.create_array(tmp_path / "b.zarr", shape=(10**6,) * 3, chunks=(32,) * 3, dtype="u1", fill_value=3)
    assert (served(tmp_path / "b.zarr").data == 3).all()
    with pytest.raises(SubjectError, match="can be read from end to end"):
        boxes_of(StoredVoxels(ArrayReader(), [tmp_path / "b.zarr"]))


def test_only_a_queue_is_told_of_samplers_and_patch_transforms(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(10**5,) * 3, chunks=(32,) * 3, dtype="u1")
    dataset = tio.SubjectsDataset([subject(tmp_path / "a.zarr")], tio.Clamp(0, 1))
    with pytest.raises(SubjectError, match="Give predict a dataset without one") as caught:
        next(predict(torch.nn.Identity(), dataset, 4, progress=False))
    assert "sampler" not in str(caught.value) and "patch_transform" not in str(caught.value)
    queue = Queue(dataset, 1, 1, tio.UniformSampler(4), cache_dir=tmp_path / "cache")
    for use in (queue.prepare, lambda: queue[0]):
        with pytest.raises(SubjectError, match="Move Clamp to patch_transform"):
            use()

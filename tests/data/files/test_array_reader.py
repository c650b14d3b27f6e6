"""One conformance suite for every kind of store, and what is particular to each."""

import pickle
import subprocess
import sys

import blosc2
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import torchio as tio
from helpers import make_queue
from stores import KINDS, h5py, held_subject, store, stored_subject, write_ome, zarr

from patchq import ArgumentError, ArrayReader, ForegroundSampler, SubjectError, load_subjects
from patchq.data.files.stores import array_reader, zarr_stores

SHAPE = (9, 11, 7)
DATA = np.arange(2 * np.prod(SHAPE)).reshape(2, *SHAPE)
FORMS = {
    "little-endian": DATA[0].astype("<i2"),
    "big-endian": DATA[0].astype(">i2"),
    "big-endian floats": DATA[0].astype(">f4"),
    "Fortran": np.asfortranarray(DATA[0], np.float32),
    "channels": DATA.astype(np.float64),
    "Fortran channels": np.asfortranarray(DATA, np.int32),
    "uint16": (DATA[0] + 60000).astype(np.uint16),
    "bool": DATA[0] % 3 == 0,
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def read(path, *arguments, **options):
    return tio.ScalarImage(path, reader=ArrayReader(*arguments, **options))


def assert_same_patches(stored, held, sampler, count=12):
    ours, theirs = (list(make_queue([one], count, count, sampler)) for one in (stored, held))
    for found, wanted in zip(ours, theirs, strict=True):
        assert torch.equal(found["location"], wanted["location"]) and found.image.data.dtype == wanted.image.data.dtype
        assert torch.equal(found.image.data, wanted.image.data)
        assert np.array_equal(found.image.affine, wanted.image.affine)
    return ours


@pytest.mark.slow
@every_kind
@pytest.mark.parametrize("form", FORMS)
def test_values_come_whole_and_in_boxes_as_from_memory(tmp_path, kind, form):
    stored, held = stored_subject(kind, tmp_path, image=FORMS[form]), held_subject(image=FORMS[form])
    assert_same_patches(stored, held, tio.UniformSampler((5, 4, 3)))
    assert stored.image.data.dtype == held.image.data.dtype and torch.equal(stored.image.data, held.image.data)


@pytest.mark.slow
@every_kind
@pytest.mark.parametrize("size", [SHAPE, (8, 10, 6), (12, 5, 8)])
@pytest.mark.parametrize("pad_value", [-7, "minimum"])
def test_edges_and_padding(tmp_path, kind, size, pad_value):
    data = (DATA + 5).astype(np.int16)
    sampler = ForegroundSampler(size, foreground=0, pad_value=pad_value)
    patches = assert_same_patches(stored_subject(kind, tmp_path, image=data), held_subject(image=data), sampler, 40)
    locations = torch.stack([patch["location"] for patch in patches])
    assert (locations.amin(0)[:3] <= 0).all() and (locations.amax(0)[3:] >= torch.tensor(SHAPE)).all()


@pytest.mark.slow
@every_kind
def test_damage_names_the_subject_and_the_store(tmp_path, kind):
    data = np.random.default_rng(0).integers(0, 9, (24, 20, 18)).astype(np.int16)
    subjects = [stored_subject(kind, tmp_path, index, image=data) for index in range(2)]
    path = subjects[1].image.path
    files = [path] if path.is_file() else [one for one in path.rglob("*") if one.is_file() and one.name.isdigit()]
    file = max(files or path.glob("0.*"), key=lambda one: one.stat().st_size)
    whole = file.read_bytes()
    middle = len(whole) * 3 // 4
    file.write_bytes(whole[:middle] + bytes(400) + whole[middle + 400 :] if kind == "hdf5" else whole[:middle])
    queue = make_queue(subjects, 1, 1, tio.UniformSampler(data.shape))
    with pytest.raises(SubjectError, match=rf"Subject 1 .*: .*{path.name} cannot be .* copy or export it again"):
        list(queue)
    assert [(problem.kind, problem.subject) for problem in queue.check().problems] == [("damaged", 1)]
    with pytest.warns(UserWarning, match=path.name):
        assert [patch["index"] for patch in make_queue(subjects, 1, 1, queue.sampler, on_error="skip")] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "zarr" in kind or "ome" in kind])
def test_zarr_reads_the_same_where_tensorstore_cannot_run(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(zarr_stores, "_may_use_tensorstore", False)
    for number, data in enumerate(FORMS.values()):
        stored = stored_subject(kind, tmp_path, number, image=data)
        assert_same_patches(stored, held_subject(image=data), tio.UniformSampler(5), 3)


@pytest.mark.parametrize("kind", ["npy", "hdf5", "zarr3", "b2nd"])
def test_channels_may_be_last_and_spacing_may_be_given(tmp_path, kind):
    path = store(kind, tmp_path / "a", np.moveaxis(DATA, 0, -1).copy())
    image = read(path, spacing=(0.5, 1, 2), channels_last=True)
    held = tio.Subject(image=tio.ScalarImage(tensor=DATA, affine=np.diag([0.5, 1, 2, 1])))
    assert_same_patches(tio.Subject(image=image), held, tio.UniformSampler(5))


def test_several_stores_are_an_images_channels(tmp_path):
    paths = [store("hdf5", tmp_path / "a", DATA[0].astype(np.int16)), store("zarr3", tmp_path / "b", DATA[1] / 2)]
    held = held_subject(image=DATA / np.reshape([1, 2], (2, 1, 1, 1)))
    assert_same_patches(tio.Subject(image=read(paths)), held, tio.UniformSampler(5))
    with pytest.raises(SubjectError, match=r"a\.h5 is 9×11×7 and .*c\.npy is 8×11×7"):
        list(make_queue([tio.Subject(image=read([paths[0], store("npy", tmp_path / "c", DATA[0, 1:])]))]))


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_an_ome_image_has_its_levels_spacing_and_origin_in_millimetres(tmp_path, version):
    data = np.arange(2 * 8 * 12 * 16, dtype=np.float32).reshape(1, 2, 8, 12, 16)
    options = {"scale": {"z": 40, "y": 20, "x": 10}, "translation": {"z": 500, "y": 0, "x": -100}}
    units = dict.fromkeys("zyx", "micrometer")
    path = write_ome(tmp_path / "a.ome.zarr", data, "tczyx", version, levels=[2], axes_units=units, **options)
    finest, coarse = (level["path"] for level in zarr_stores._node(path).multiscale["datasets"])
    for image in (read(path), read(path, finest), read(path / finest), read(path, channels_last=True)):
        assert np.array_equal(image.numpy(), data[0])
        np.testing.assert_allclose([image.spacing, image.origin], [(0.04, 0.02, 0.01), (0.5, 0, -0.1)])
    assert read(path, coarse).shape == (2, 4, 6, 8)
    np.testing.assert_allclose(read(path, coarse).spacing, (0.08, 0.04, 0.02))
    np.testing.assert_allclose(read(path, spacing=3).spacing, (3, 3, 3))


@pytest.mark.parametrize(
    ("axes", "shape", "cause"),
    [("tzyx", (3, 4, 4, 4), "a time series of 3 volumes"), ("cyx", (3, 8, 8), "the axes c, y, x")],
)
def test_an_ome_image_that_is_no_volume_gets_its_cause(tmp_path, axes, shape, cause):
    with pytest.raises(SubjectError, match=cause):
        read(write_ome(tmp_path / "a.zarr", np.zeros(shape, np.uint8), axes)).load()


@pytest.mark.parametrize("ending", [".npz", ".h5", ".zarr"])
def test_a_key_chooses_among_arrays_and_an_error_lists_them(tmp_path, ending):
    path, arrays = tmp_path / f"case{ending}", {"ct": DATA[0], "masks/liver": DATA[1]}
    if ending == ".npz":
        np.savez(path, **arrays)
    elif ending == ".h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    else:
        for name, data in arrays.items():
            zarr.open_group(path).create_array(name, data=data)
    assert np.array_equal(read(path, "masks/liver").numpy()[0], DATA[1])
    for key, cause in [(None, "holds several arrays"), ("mr", "has no array 'mr'"), ("masks", "has no array 'masks'")]:
        with pytest.raises(SubjectError, match=f"{cause}. Choose among 'ct', 'masks/liver'"):
            read(path, key).load()


@pytest.mark.parametrize("kind", ["npy", "npz", "hdf5-plain", "zarr2"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.zeros((4, 4)), r"shape \(4, 4\), and a volume has three axes"),
        (np.zeros((2, 2, 4, 4, 4)), r"shape \(2, 2, 4, 4, 4\)"),
        (np.full((4, 4, 4), b"abc"), "which torch has no dtype for"),
        (np.full((4, 4, 4), 1 << 63, np.uint64), "does not fit in int64"),
    ],
)
def test_an_array_that_is_no_volume_gets_its_cause(tmp_path, kind, data, cause):
    if kind == "hdf5-plain":
        with h5py.File(path := tmp_path / "a.h5", "w") as file:
            file["volume"] = data
    else:
        path = store(kind, tmp_path / "a", data)
    with pytest.raises(SubjectError, match=cause):
        read(path).load()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled_or_evaluated(tmp_path):
    objects = np.full((2, 2, 2), Trap(tmp_path / "sprung"), object)
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", objects)
    store("zarr2-flat", tmp_path / "a", np.ones((2, 2, 2)))
    header = tmp_path / "a.zarr" / ".zarray"
    header.write_text(header.read_text().replace('"filters": null', '"filters": [{"id": "pickle"}]'))
    (tmp_path / "a.zarr" / "0.0.0").write_bytes(pickle.dumps(objects))
    (blosc2.open(str(store("b2nd", tmp_path / "b", DATA[0])), mode="r") + 1).save(urlpath=str(tmp_path / "a.b2nd"))
    causes = {"npy": "object values", "npz": "object values", "zarr": "pickled objects", "b2nd": "no stored array"}
    for ending, cause in causes.items():
        with pytest.raises(SubjectError, match=cause):
            read(tmp_path / f"a.{ending}").load()
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("kind", "module", "extra"), [("hdf5", "h5py", "hdf5"), ("zarr3", "tensorstore", "zarr")])
def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch, kind, module, extra):
    path = store(kind, tmp_path / "a", DATA[0])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"needs {module}.*patchq\[{extra}\]"):
        read(path).load()


@pytest.mark.slow
def test_patchq_imports_no_stores_library():
    code = "import patchq, sys; assert not {'h5py', 'zarr', 'tensorstore'} & set(sys.modules)"
    hidden = "import sys; sys.modules['h5py'] = None; import nibabel; del sys.modules['h5py']; "  # nibabel tries it.
    subprocess.run([sys.executable, "-c", hidden + code], check=True)


def test_a_url_and_a_missing_reader_get_their_fixes(tmp_path):
    with pytest.raises(FileNotFoundError, match="list it with patchq"):
        ArrayReader()("s3://bucket/a.zarr")
    for kind in ("hdf5", "ome-0.5"):
        with pytest.raises(SubjectError, match=r"Give its image reader=patchq\.ArrayReader"):
            list(make_queue([tio.Subject(image=tio.ScalarImage(store(kind, tmp_path / "a", DATA[0])))]))


@pytest.mark.parametrize("options", [{"key": 0}, {"spacing": (1, 2)}, {"spacing": 0}, {"spacing": "1"}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ArgumentError, match=f"{next(iter(options))} must be"):
        ArrayReader(**options)


def test_an_hdf5_file_that_is_open_already_is_read(tmp_path):
    with h5py.File(path := store("hdf5", tmp_path / "a", DATA[0])):
        assert np.array_equal(read(path).numpy()[0], DATA[0])


@pytest.mark.parametrize("layout", ["table.csv", "list.json", "."])
def test_load_subjects_gives_arrays_their_reader(tmp_path, layout):
    label = (DATA[1] % 3).astype(np.uint8)
    for folder, data in [("imagesTr", DATA[0]), ("labelsTr", label)]:
        (tmp_path / folder).mkdir()
        store("ome-0.5", tmp_path / folder / "a", data), store("hdf5", tmp_path / folder / "b", data)
    (tmp_path / "table.csv").write_text("ct,seg\nimagesTr/a.zarr,labelsTr/a.zarr\nimagesTr/b.h5,labelsTr/b.h5\n")
    cases = [f'{{"image": "imagesTr/{name}", "label": "labelsTr/{name}"}}' for name in ("a.zarr", "b.h5")]
    (tmp_path / "list.json").write_text(f'{{"training": [{", ".join(cases)}]}}')
    subjects = load_subjects(tmp_path / layout)
    assert [row.where for row in make_queue(subjects).explain()] == ["boxes"] and len(subjects) == 2
    for image, mask in map(dict.values, subjects):
        assert np.array_equal(image.numpy()[0], DATA[0]) and np.array_equal(mask.numpy()[0], label)
        assert (type(image), type(mask)) == (tio.ScalarImage, tio.LabelMap)


def test_tables_that_worked_without_the_reader_still_do(tmp_path):
    """ITK has an HDF5 format of its own, and a column of arrays beside ordinary scans stays text."""
    for name in ("a.h5", "a.nii"):
        sitk.WriteImage(sitk.GetImageFromArray(DATA[0].astype(np.int16)), tmp_path / name)
    (tmp_path / "table.csv").write_text("image,features\na.nii,a.npy\na.h5,b.npy\n")
    patches = make_queue(load_subjects(tmp_path / "table.csv"), 2, 1, tio.UniformSampler(SHAPE[::-1]))
    found = {patch["features"]: patch.image.numpy()[0].T for patch in patches}
    assert np.array_equal(found["a.npy"], DATA[0]) and np.array_equal(found["b.npy"], DATA[0])


def test_an_empty_cell_beside_arrays_gives_zeros(tmp_path):
    store("zarr3", tmp_path / "a", DATA[0])
    (tmp_path / "table.csv").write_text("t1,t2,label\na.zarr,,\n")
    subjects = load_subjects(tmp_path / "table.csv", channels=["t1", "t2"], missing="zeros")
    (patch,) = make_queue(subjects, 1, 1, tio.UniformSampler(SHAPE))
    assert np.array_equal(patch.image.numpy(), [DATA[0], 0 * DATA[0]]) and not patch.label.data.any()


@pytest.mark.parametrize("kind", ["hdf5", "npy"])
def test_boxes_cover_a_store_once_in_whole_chunks(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(array_reader, "_PIECE", 150)
    voxels, covered = array_reader.StoredVoxels(ArrayReader(), [store(kind, tmp_path / "a", DATA[0])]), 0 * DATA[:1]
    for box in array_reader.boxes_of(voxels):
        covered[box.slices] += 1
        assert np.prod(box.size) <= 150 and not np.mod(box.start, voxels.chunks).any()
    assert (covered == 1).all()

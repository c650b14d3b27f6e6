"""The fast NIfTI reader, against TorchIO's own."""

import gzip
import warnings

import nibabel as nib
import numpy as np
import pytest
import torchio as tio
from helpers import frozen, make_queue, make_subjects
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layouts import scaled, whole
from scipy.spatial.transform import Rotation

from patchq import SubjectError
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import Box, tensor_of
from patchq.data.files.gzipped import unpacked
from patchq.data.files.stores.raw_nifti import raw_nifti
from patchq.data.subjects.reader_hook import checked_reads

FIELDS = {
    "scl_slope": [1, 0, np.nan, 0.37, -2, 1e-20, 1 + 1e-7, 3e38, np.inf],
    "scl_inter": [0, np.nan, -1024, 1e-20, 0.1, np.inf],
    "qform_code": [0, 1, 2],
    "sform_code": [0, 1, 2],
    "xyzt_units": [0, 1, 2, 3, 10],
    "intent_code": [0, 1002, 1005, 1006, 1007],
    "bitpix": [8, 64],
    "pixdim": [[1, -1, 2, 3, 1, 1, 1, 1], [-1, 1, 0, 1, 0, 0, 0, 0], [1, 1, 1, 1, -2, 1, 1, 1]],
    "magic": [b"ni1", b""],
}


def nifti_bytes(seed, dtype, order, shape, offset, has_nan, changes):
    rng, affine, head = np.random.default_rng(seed), np.eye(4), nib.Nifti1Header(endianness=order)
    affine[:3, :3] = Rotation.from_rotvec(rng.normal(0, 1, 3)).as_matrix() * rng.choice([-1.3, 0.7, 2], 3)
    affine[:3, 3] = rng.normal(0, 50, 3)
    head.set_data_shape(shape)
    head.set_data_dtype(dtype)
    head.set_qform(affine, 1)
    head.set_sform(affine, 2)
    for field, value in {"vox_offset": offset, **dict(changes)}.items():
        head[field] = value
    stored = head.get_data_dtype()
    if stored.kind == "f":
        data = rng.normal(0, 100, shape).astype(stored)
        data.flat[:2] = (np.nan, -np.inf) if has_nan else (0, -0.0)
    else:
        data = np.frombuffer(rng.bytes(np.prod(shape) * stored.itemsize), stored)
    return head.binaryblock.ljust(offset, b"\0") + data.tobytes()


FILES = st.builds(
    nifti_bytes,
    st.integers(0, 10**6),
    st.sampled_from(["i2", "u1", "f4", "u2", "i1", "i4", "u4", "i8", "f8"]),
    st.sampled_from("<>"),
    st.sampled_from(
        [(5, 4, 6), (5, 4), (5, 4, 1), (1, 4, 6), (5, 4, 3, 1), (5, 4, 3, 2), (5, 4, 1, 3), (5, 4, 3, 1, 1)]
    ),
    st.sampled_from([352, 368, 353, 0]),
    st.booleans(),
    st.lists(st.sampled_from([(field, value) for field, values in FIELDS.items() for value in values]), max_size=3),
)


def outcome(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return frozen(tio.ScalarImage(path).read_and_check(path))
        except Exception:
            return None


@settings(max_examples=200)
@given(FILES, st.sampled_from([".nii", ".nii.gz"]))
def test_any_header_gives_torchios_voxels_dtype_and_affine(tmp_path_factory, content, ending):
    path = tmp_path_factory.mktemp("nifti") / f"a{ending}"
    path.write_bytes(gzip.compress(content) if ending.endswith("gz") else content)
    expected = outcome(path)
    with checked_reads(VisitLog()):
        assert outcome(path) == expected


@settings(max_examples=200)
@given(FILES, st.lists(st.floats(0, 1, exclude_max=True), min_size=6, max_size=6))
def test_a_box_of_an_uncompressed_file_is_that_box_of_torchios_voxels(tmp_path_factory, content, draws):
    (path := tmp_path_factory.mktemp("nifti") / "a.nii").write_bytes(content)
    assume((voxels := raw_nifti(path)) is not None and voxels.layout.dtype != np.uint64)
    data, affine = tio.ScalarImage(path).read_and_check(path)
    low, high = np.sort((np.reshape(draws, (2, 3)) * data.shape[1:]).astype(int), axis=0)
    box = Box.between(low, high + 1)
    assert frozen(tensor_of(voxels, box.start, (len(data), *box.size))) == frozen(data[box.slices])
    assert frozen(voxels.affine) == frozen(affine)


VECTORS = np.arange(72).reshape(4, 3, 2, 1, 3)


@pytest.mark.parametrize("scaling", [(2, 0), (1, 5)])
@pytest.mark.parametrize(
    ("data", "intent"),
    [
        (VECTORS.astype("i2"), "vector"),
        (VECTORS.astype("f4"), "vector"),
        (VECTORS.astype("f4"), "displacement vector"),
        (VECTORS[..., 0, 0].astype("c8"), "none"),
        (VECTORS[..., 0, :].astype("u1").view([("R", "u1"), ("G", "u1"), ("B", "u1")])[..., 0], "none"),
    ],
)
def test_scaled_vectors_are_refused_before_itk_reads_them(tmp_path, data, intent, scaling):
    """ITK would scale a third of the values. For integers it also damages the heap, and then crashes or hangs."""
    with pytest.raises(SubjectError, match=r"a\.nii has several values in each voxel and a scl_slope"):
        whole(scaled(tmp_path / "a.nii", data, *scaling, intent), (4, 3, 2))


@pytest.mark.filterwarnings("ignore:Error loading image with SimpleITK")
@pytest.mark.parametrize(("intent", "slope"), [("vector", 1), ("vector", 0), ("symmetric matrix", 2)])
def test_vectors_that_torchio_reads_rightly_are_read(tmp_path, intent, slope):
    image = whole(scaled(tmp_path / "a.nii", VECTORS.astype("i2"), slope, 0, intent), (4, 3, 2)).image
    assert np.array_equal(image.numpy(), np.moveaxis(VECTORS[..., 0, :], 3, 0) * (slope or 1))


@pytest.mark.parametrize(("version", "reads"), [("1.2.1", 0), ("1.3.0", 2)])
def test_itk_reads_an_ordinary_files_voxels_only_under_an_unknown_release(tmp_path, monkeypatch, version, reads):
    paths, original = [], tio.data.io._read_sitk
    monkeypatch.setattr(tio, "__version__", version)
    monkeypatch.setattr(tio.data.io, "_read_sitk", lambda path: paths.append(path) or original(path))
    list(make_queue(make_subjects(1, tmp_path)))
    assert len(paths) == reads


@given(st.lists(st.binary(max_size=60), min_size=1, max_size=5), st.integers(2, 90), st.sampled_from(["", "a name"]))
def test_gzip_members_unpack_wherever_the_blocks_end(tmp_path_factory, parts, block, name):
    with open(path := tmp_path_factory.mktemp("gzip") / "a.gz", "wb") as file:
        for part in parts:
            with gzip.GzipFile(name, "wb", fileobj=file) as member:
                member.write(part * 9)
    assert b"".join(unpacked(path, block=block)) == b"".join(part * 9 for part in parts)

"""The fast reader of compressed NRRD and MetaImage files, against TorchIO's own."""

import gzip

import numpy as np
import pytest
import SimpleITK as sitk
import torchio as tio
from helpers import frozen
from layouts import whole

from patchq.data.files.packed import read_packed

SHAPE = (7, 6, 5)


def assert_read_as_by_torchio(path):
    ours, theirs = whole(tio.Subject(image=tio.ScalarImage(path)), SHAPE)["image"], tio.ScalarImage(path)
    assert frozen([ours.data, ours.affine]) == frozen([theirs.data.contiguous(), theirs.affine])


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8"])
def test_an_ordinary_file_is_read_without_itks_decoder(tmp_path, ending, dtype):
    image = sitk.GetImageFromArray(np.random.default_rng(0).uniform(-120, 120, SHAPE[::-1]).astype("i1").astype(dtype))
    image.SetSpacing((0.7, 1.3, 2))
    image.SetOrigin((5, -7, 11))
    image.SetDirection((0, 0.6, 0.8, 1, 0, 0, 0, 0.8, -0.6))
    sitk.WriteImage(image, path := tmp_path / f"a{ending}", useCompression=True)
    assert read_packed(path) is not None
    assert_read_as_by_torchio(path)


@pytest.mark.parametrize(
    ("lines", "dtype", "skipped"),
    [("endian: big", ">i2", b""), ("endian: little\nbyte skip: 4", "<i2", b"1234"), ("endian:  BIG", ">i2", b"")],
)
def test_an_unusual_file_is_left_to_itk(tmp_path, lines, dtype, skipped):
    header = f"NRRD0004\ntype: short\ndimension: 3\nsizes: 7 6 5\nencoding: gzip\n{lines}\n\n"
    (path := tmp_path / "a.nrrd").write_bytes(
        header.encode() + gzip.compress(skipped + np.arange(210).astype(dtype).tobytes())
    )
    assert read_packed(path) is None
    assert_read_as_by_torchio(path)

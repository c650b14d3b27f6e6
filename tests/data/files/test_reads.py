"""A read is right or refused: compressed streams, and the files of one image."""

import gzip
import shutil
import warnings

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torch
import torchio as tio
from helpers import AFFINE, SHAPE, make_queue
from layouts import IMAGE, nifti, shifted, whole
from PIL import Image

from patchq import SubjectError


def said(read):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read()
    return [str(one.message) for one in caught if one.category in (UserWarning, RuntimeWarning)]


@pytest.mark.parametrize(
    ("name", "data_file"),
    [("a.mha",) * 2, ("a.mhd", "a.zraw"), ("a.nrrd",) * 2, ("a.nhdr", "a.raw.gz"), ("a.tif",) * 2, ("a.png",) * 2],
)
def test_a_damaged_compressed_stream_is_refused_before_it_is_cached(tmp_path, name, data_file):
    data = np.random.default_rng(0).integers(1, 99, (1 if name == "a.png" else 20, 64, 64), np.uint8)
    if name == "a.tif":
        tifffile.imwrite(tmp_path / name, data, compression="zlib")
    else:
        sitk.WriteImage(sitk.GetImageFromArray(data.squeeze()), tmp_path / name, useCompression=True)
    assert np.array_equal(whole(tmp_path / name, data.shape[::-1]).image.numpy()[0], data.T)
    good = (tmp_path / data_file).read_bytes()
    middle = len(good) * 2 // 3
    for bad in (
        good[:middle] + bytes(200) + good[middle + 200 :],
        good[:middle].ljust(len(good), b"\0"),
        good[:middle],
    ):
        (tmp_path / data_file).write_bytes(bad)
        with warnings.catch_warnings(), pytest.raises(SubjectError, match=f"{name}|{data_file}"):
            warnings.simplefilter("ignore")
            whole(tmp_path / name, (8, 8, 1), cache_dir=tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*.patchq"))


def test_a_compressed_file_with_a_very_long_header_is_read(tmp_path):
    image = sitk.GetImageFromArray(np.zeros(SHAPE, np.float32).T)
    for number in range(1500):
        image.SetMetaData(f"Segment{number}_Tags", "x" * 100)
    sitk.WriteImage(image, tmp_path / "a.nrrd", useCompression=True)
    assert not whole(tmp_path / "a.nrrd").image.data.any()


def test_a_jpeg_that_ends_early_is_refused(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)).save(path := tmp_path / "a.jpg")
    assert torch.equal(whole(path, (64, 64, 1)).image.data, tio.ScalarImage(path).data)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(SubjectError, match="JPEG stream ends early"):
        whole(path, (64, 64, 1))


def test_channels_that_lie_apart_are_refused_unless_by_rounding_alone(tmp_path):
    def stacked(offset, **options):
        files = [nifti(tmp_path / "a.nii", IMAGE), nifti(tmp_path / "b.nii", IMAGE + 1, shifted(offset, 0, 0))]
        assert np.array_equal(whole(tio.Subject(a=tio.ScalarImage(files)), **options).a.numpy(), [IMAGE, IMAGE + 1])

    with pytest.raises(SubjectError, match=r"b\.nii and .*a\.nii are channels of one image.*apart.*ambiguous"):
        stacked(1)
    assert not said(lambda: stacked(0.001)) and not said(lambda: stacked(1, allow=["ambiguous"]))


@pytest.mark.parametrize("turn", [[[0, -1], [1, 1], [2, 1]], [[2, 1], [0, -1], [1, 1]]], ids=["flipped", "transposed"])
def test_a_channel_that_is_stored_in_another_orientation_is_turned(tmp_path, turn):
    nib.save(nib.load(nifti(tmp_path / "a.nii", IMAGE)).as_reoriented(np.array(turn)), tmp_path / "b.nii")
    image = whole(tio.Subject(a=tio.ScalarImage([tmp_path / "a.nii", tmp_path / "b.nii"]))).a
    assert np.array_equal(image.numpy(), [IMAGE, IMAGE]) and np.allclose(image.affine, AFFINE, atol=1e-4)


def test_a_warm_cache_gives_the_same_warnings_with_the_present_paths(tmp_path, compression):
    options = {"cache_dir": tmp_path / "cache", "cache_compression": compression, "transform": tio.RescaleIntensity()}
    cold = said(lambda: whole(nifti(tmp_path / "here/flat.nii", 0 * IMAGE), **options))
    assert any("Rescaling image" in text for text in cold)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    queue = make_queue([tio.Subject(image=tio.ScalarImage(tmp_path / "there/flat.nii"))], **options)
    assert said(lambda: list(queue)) == [text.replace("/here/", "/there/") for text in cold]
    assert queue.stats.to_dict()["cache_hits"] == 1


def test_channels_of_different_shapes_are_named(tmp_path):
    files = [tmp_path / "a.nii", tmp_path / "b.nii"]
    nifti(files[0], IMAGE), nifti(files[1], IMAGE[1:])
    with pytest.raises(SubjectError, match=r"b\.nii is 11×11×10 and .*a\.nii is 12×11×10.*Resample"):
        make_queue([tio.Subject(image=tio.ScalarImage(files))])[0]


@pytest.mark.parametrize("length", [600, 65_000])
def test_a_long_gzip_header_is_no_damage(tmp_path, length):
    nifti(tmp_path / "plain.nii", IMAGE)
    packed = gzip.compress((tmp_path / "plain.nii").read_bytes())
    extra = length.to_bytes(2, "little") + bytes(length)
    (tmp_path / "a.nii.gz").write_bytes(packed[:3] + b"\x0c" + packed[4:10] + extra + b"a.nii\0" + packed[10:])
    assert np.array_equal(whole(tmp_path / "a.nii.gz").image.numpy()[0], IMAGE)

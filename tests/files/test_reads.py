"""A read is right or says so: DICOM series, compressed streams, and the files of one image."""

import gzip
import shutil
import warnings

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
import torch
import torchio as tio
from helpers import AFFINE, SHAPE, make_queue
from layouts import IMAGE, frames_at, items, nifti, series, shifted, whole
from PIL import Image
from pydicom import uid

from patchq import SubjectError, predict
from patchq.cache import container
from patchq.cache.folder import Cache
from patchq.cache.prefix import CachedPrefix, versions
from patchq.legacy.cache_v1 import FingerprintV1
from patchq.stats import Metrics

DEPTH = SHAPE[2]


def said(read):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read()
    return [str(one.message) for one in caught if one.category in (UserWarning, RuntimeWarning)]


@pytest.mark.parametrize("slopes", [[1] + [0.0005] * 9, [1] * 9 + [100_000], [0.5, 1, 2, 3, 0.25] * 2, [1, 2] * 5])
def test_each_slice_has_its_own_slope(tmp_path, slopes):
    ours, theirs = whole(series(tmp_path / "s", IMAGE, slopes=slopes)).image, tio.ScalarImage(tmp_path / "s")
    assert np.allclose(ours.numpy()[0], IMAGE * slopes, rtol=1e-9) and np.array_equal(ours.affine, theirs.affine)
    if np.allclose(theirs.numpy()[0], IMAGE * slopes):
        assert torch.equal(ours.data, theirs.data) and ours.data.dtype == theirs.data.dtype


@pytest.mark.parametrize(
    ("options", "doubt"),
    [
        (
            {"heights": [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]},
            "lacks a slice, or its slices are unevenly spaced: 004.dcm and 005",
        ),
        ({"heights": [0, 2, 3, 4, 5, 6, 7, 8, 9, 10]}, "000.dcm and 001.dcm are 2 mm apart"),
        ({"heights": [0, 1, 2, 3, 4] * 2}, "several slices at one position, such as 000.dcm and 005.dcm"),
        ({"shear": 0.3}, "tilted gantry"),
        ({"heights": np.round(np.arange(DEPTH) * 0.625, 1).tolist()}, None),
        ({"heights": list(range(DEPTH))[::-1]}, None),
    ],
)
def test_slices_that_are_not_evenly_stacked_are_named(tmp_path, options, doubt):
    ours = said(lambda: whole(series(tmp_path / "s", IMAGE, **options)))
    assert len(ours) == bool(doubt) and all(doubt in text for text in ours)


@pytest.mark.parametrize("damage", [b"", bytes(5000)], ids=["empty", "zeros"])
def test_an_empty_last_slice_is_named_whatever_it_is_called(tmp_path, damage):
    (series(tmp_path / "s", IMAGE, name="IM{}") / "IM9").write_bytes(damage)
    with pytest.warns(UserWarning, match="IM9 is empty or unreadable"):
        whole(tmp_path / "s", (12, 11, 9))


@pytest.mark.parametrize("preamble", [True, False])
def test_other_objects_beside_a_series_are_left_alone(tmp_path, preamble):
    folder = series(tmp_path / "s", IMAGE, series_uid="1.2.9")
    series(folder, IMAGE[:, :, :1], name="RD.dcm", series_uid="1.2.1", Modality="RTDOSE", SOPClassUID=uid.RTDoseStorage)
    structures = pydicom.Dataset()
    structures.update({"SOPClassUID": uid.RTStructureSetStorage, "SOPInstanceUID": "1.5", "Modality": "RTSTRUCT"})
    structures.save_as(folder / "RS.dcm", implicit_vr=True, little_endian=True, enforce_file_format=preamble)
    nifti(folder / "label.nii", IMAGE)
    assert not said(lambda: np.testing.assert_array_equal(whole(folder).image.numpy()[0], IMAGE))
    ((_, labels),) = predict(lambda x: x, [tio.Subject(image=tio.ScalarImage(folder))], 8, progress=False)
    assert labels.spatial_shape == SHAPE


def test_frames_with_slopes_of_their_own_are_not_read_in_silence(tmp_path):
    data = pydicom.dcmread(series(tmp_path / "s", IMAGE[:, :, :1]) / "000.dcm")
    data.set_pixel_data(IMAGE.T[:2].astype("<u2"), "MONOCHROME2", 16)
    data.PerFrameFunctionalGroupsSequence = [pydicom.Dataset(), pydicom.Dataset()]
    for slope, frame in enumerate(data.PerFrameFunctionalGroupsSequence, 1):
        frame.PixelValueTransformationSequence = [pydicom.Dataset()]
        frame.PixelValueTransformationSequence[0].update({"RescaleSlope": slope, "RescaleIntercept": 0})
    data.save_as(tmp_path / "frames.dcm")
    with pytest.warns(UserWarning, match="scales each frame differently"):
        whole(tmp_path / "frames.dcm", (12, 11, 1))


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


def doubtful(folder):
    """A subject with a gap in its series, a channel elsewhere, and an image that cannot be rescaled."""
    images = {"ct": folder / "s", "mr": [folder / "t1.nii", folder / "t2.nii"], "flat": folder / "flat.nii"}
    if not folder.exists():
        folder.mkdir()
        series(folder / "s", IMAGE, [0, 1, 2, 3, 4, 6, 7, 8, 9, 10])
        for path, data, affine in zip(
            [*images["mr"], images["flat"]], (IMAGE, IMAGE, 0 * IMAGE), (AFFINE, shifted(0, 3, 0), AFFINE), strict=True
        ):
            nifti(path, data, affine)
    return tio.Subject({name: tio.ScalarImage(path) for name, path in images.items()})


def test_channels_that_differ_by_rounding_alone_get_no_word_of_ours(tmp_path):
    files = [nifti(tmp_path / "a.nii", IMAGE), nifti(tmp_path / "b.nii", IMAGE, shifted(0.001, 0, 0))]
    assert not any("channels of one" in text for text in said(lambda: whole(tio.Subject(a=tio.ScalarImage(files)))))


def test_a_warm_cache_gives_the_same_warnings_with_the_present_paths(tmp_path, compression):
    options = {"cache_dir": tmp_path / "cache", "cache_compression": compression}
    transform = tio.Compose([tio.CopyAffine("flat"), tio.RescaleIntensity()])
    cold = said(lambda: whole(doubtful(tmp_path / "here"), transform=transform, **options))
    for part in ("lacks a slice", "t2.nii and", "Rescaling image"):
        assert any(part in text for text in cold)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    queue = make_queue([doubtful(tmp_path / "there")], transform=transform, **options)
    assert sorted(said(lambda: list(queue))) == sorted(text.replace("/here/", "/there/") for text in cold)
    assert queue.stats.to_dict()["cache_hits"] == 1


@pytest.mark.parametrize("slopes", [None, [1] + [0.0005] * 9], ids=["read right", "misread"])
def test_an_entry_of_the_first_format_gets_its_warnings_unless_it_may_hold_a_wrong_read(tmp_path, slopes):
    subject = tio.Subject(image=tio.ScalarImage(series(tmp_path / "s", IMAGE, [*range(9), 10], slopes)))
    whole(series(tmp_path / "other", 0 * IMAGE + 7), cache_dir=tmp_path)
    (entry,) = tmp_path.glob("*.patchq")
    sevens = container.read(entry)  # They show that it was used.
    no_steps = FingerprintV1(versions(1), []).digest().encode()
    key = CachedPrefix([], []).with_subject(FingerprintV1(no_steps), subject).digest()
    Cache(tmp_path, False).store(key, sevens.value, sevens.blobs, Metrics(), None)
    with pytest.warns(UserWarning, match="lacks a slice"):
        assert np.allclose(whole(subject, cache_dir=tmp_path).image.numpy()[0], IMAGE * slopes if slopes else 7)


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize(
    ("heights", "doubt"),
    [
        ((0, 2, 4, 6), None),
        ((6, 4, 2, 0), None),
        ((0, 2, 4, 10), "frame 3 and frame 4 are 6 mm apart"),
        ((0, 2, 0, 2), "several slices at one position, such as frame 1 and frame 3"),
        ((0, 4, 2, 6), "frames out of order"),
    ],
)
def test_frames_get_the_warnings_that_slices_get(tmp_path, heights, doubt, in_folder):
    path = frames_at(tmp_path, heights)
    ours = said(lambda: whole(path.parent if in_folder else path, (12, 11, 1)))
    assert len(ours) == bool(doubt) and all(doubt in text for text in ours)


@pytest.mark.parametrize("place", ["its file", "its folder", "no ending"])
@pytest.mark.parametrize(
    ("facts", "message"),
    [
        (
            {"Modality": "SEG", "SegmentSequence": items(SegmentNumber=1) * 2},
            "DICOM SEG of 2 segments.*segimage2itkimage",
        ),
        ({"Modality": "RTSTRUCT"}, "DICOM RTSTRUCT.*dcmrtstruct2nii"),
    ],
)
def test_a_dicom_object_that_is_no_label_map_is_called_by_its_name(tmp_path, facts, message, place):
    path = frames_at(tmp_path, (0, 2, 0, 2), **facts)
    path = (
        path.parent if place == "its folder" else path.rename(path.with_name("IM1")) if place == "no ending" else path
    )
    with pytest.raises(SubjectError, match=message):
        whole(path, (12, 11, 1))
    own = tio.Subject(label=tio.LabelMap(path, reader=lambda _: (np.ones((1, 4, 4, 4), np.uint8), np.eye(4))))
    assert make_queue([own], sampler=tio.UniformSampler(4))[0].label.data.all()


def test_one_segment_is_read_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="is a DICOM SEG"):
        whole(frames_at(tmp_path, (0, 2), Modality="SEG", SegmentSequence=items(SegmentNumber=1)), (12, 11, 2))


def test_a_folder_of_masks_is_called_by_its_name(tmp_path):
    nifti(tmp_path / "liver.nii.gz", IMAGE)
    with pytest.raises(SubjectError, match=r"a folder of images or masks, such as liver\.nii\.gz"):
        whole(tmp_path)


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

"""A DICOM folder or file gives the scan that the user means, in its place, or a refusal."""

import numpy as np
import pydicom
import pytest
import torch
import torchio as tio
from helpers import SHAPE, make_queue
from layouts import IMAGE, frames_at, items, nifti, series, whole
from pydicom import uid
from scipy.spatial.transform import Rotation

from patchq import SubjectError, predict

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DEPTH = SHAPE[2]
ONE = IMAGE[:, :, :1]
CORONAL = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
LOCALIZER = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}
CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage}
SEG = {"Modality": "SEG", "SegmentSequence": items(SegmentNumber=1)}


def edit(file, **tags):
    (data := pydicom.dcmread(file)).update(tags)
    data.save_as(file)
    return file


def assert_is_the_scan(folder, affine=None):
    image = whole(folder).image
    assert np.array_equal(image.numpy()[0], IMAGE)
    assert image.affine == pytest.approx(np.diag([-1, -1, 1, 1]) if affine is None else affine)


@pytest.mark.parametrize("slopes", [[1] + [0.0005] * 9, [1] * 9 + [100_000], [0.5, 1, 2, 3, 0.25] * 2, [1, 2] * 5])
def test_each_slice_has_its_own_slope(tmp_path, slopes):
    ours, theirs = whole(series(tmp_path / "s", IMAGE, slopes=slopes)).image, tio.ScalarImage(tmp_path / "s")
    assert np.allclose(ours.numpy()[0], IMAGE * slopes, rtol=1e-9) and np.array_equal(ours.affine, theirs.affine)
    if np.allclose(theirs.numpy()[0], IMAGE * slopes):
        assert torch.equal(ours.data, theirs.data) and ours.data.dtype == theirs.data.dtype


@pytest.mark.parametrize(
    ("options", "last_slice", "cause"),
    [
        ({"heights": [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]}, {}, "lacks a slice, or .* unevenly spaced: 004.dcm and 005"),
        ({"heights": [0, 2, 3, 4, 5, 6, 7, 8, 9, 10]}, {}, "000.dcm and 001.dcm are 2 mm apart"),
        ({"heights": [0, 1, 2, 3, 4] * 2}, {}, "several slices at one position, such as 000.dcm and 005.dcm"),
        ({"shear": 0.1}, {}, "tilted gantry"),
        ({}, {"ImageOrientationPatient": [0, 1, 0, -1, 0, 0]}, "different orientations"),
        ({}, {"PixelSpacing": [1, 1.1]}, "different pixel spacings"),
        ({}, {"ImagePositionPatient": None}, "009.dcm has no position"),
        ({"PixelSpacing": None}, {}, "has no pixel spacing"),
        ({"EchoNumbers": 1}, {"EchoNumbers": 2}, "mixes 2 phases or echoes"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]}, {}, "a mosaic"),
    ],
)
def test_slices_that_form_no_volume_are_refused_unless_allowed(tmp_path, options, last_slice, cause):
    edit(series(tmp_path / "s", IMAGE, **options) / "009.dcm", **last_slice)
    for _ in range(2):
        with pytest.raises(SubjectError, match=rf'{cause}.*allow=\["ambiguous"\]'):
            whole(tmp_path / "s")
        assert whole(tmp_path / "s", allow=["ambiguous"]).image.data.sum() == IMAGE.astype(int).sum()


@pytest.mark.parametrize("heights", [np.round(np.arange(DEPTH) * 0.625, 1).tolist(), list(range(DEPTH))[::-1], [7]])
@pytest.mark.parametrize("angles", [(0, 0, 0), (20, 35, 50)], ids=["axial", "oblique"])
def test_a_sound_series_is_read_as_torchio_reads_it(tmp_path, heights, angles):
    axes = Rotation.from_euler("xyz", angles, degrees=True).as_matrix().T
    folder = series(tmp_path / "s", IMAGE[:, :, : len(heights)], PixelSpacing=[0.5, 0.75])
    for file, height in zip(sorted(folder.iterdir()), heights, strict=True):
        position = np.round(axes[2] * height - 80, 2).tolist()
        edit(file, ImagePositionPatient=position, ImageOrientationPatient=axes[:2].ravel().round(6).tolist())
    (theirs := tio.ScalarImage(folder)).load()
    ours = whole(folder, theirs.spatial_shape).image
    assert torch.equal(ours.data, theirs.data) and np.array_equal(ours.affine, theirs.affine)


def test_a_scan_that_is_saved_as_a_secondary_capture_lies_where_it_says(tmp_path):
    series(tmp_path / "s", IMAGE, np.arange(DEPTH) * 3, PixelSpacing=[0.5, 2], **CAPTURE)
    assert_is_the_scan(tmp_path / "s", np.diag([-2, -0.5, 3, 1]))


@pytest.mark.parametrize(
    ("count", "tags"),
    [
        (3, LOCALIZER),
        (1, {**LOCALIZER, **CORONAL, "series_uid": "1.2.3"}),
        (1, CORONAL),
        (3, {"SeriesDescription": "AAHead_Scout"}),
        (2, {**CAPTURE, "ImagePositionPatient": None}),
        (2, CAPTURE),
        (1, {"Modality": "RTDOSE", "SOPClassUID": uid.RTDoseStorage}),
    ],
    ids=["scout", "localizer inside", "unnamed scout", "MR scout", "dose report", "capture", "dose"],
)
def test_the_scan_is_read_and_not_what_lies_beside_it(tmp_path, count, tags):
    series(series(tmp_path / "s", IMAGE), 0 * IMAGE[:8, :8, :count], name="0-{}.dcm", **{"series_uid": "1.1", **tags})
    assert_is_the_scan(tmp_path / "s")


@pytest.mark.parametrize("count", [1, 4])
def test_two_real_series_are_both_named(tmp_path, count):
    series(series(tmp_path / "s", IMAGE), IMAGE[:, :, :count], name="b{}.dcm", series_uid="1.1")
    with pytest.raises(SubjectError, match=rf"2 DICOM series: 1\.2\.3 \(10 files\), 1\.1 \({count} files\)"):
        whole(tmp_path / "s")
    assert np.array_equal(whole(tmp_path / "s", allow=["ambiguous"]).image.numpy()[0], IMAGE)


@pytest.mark.parametrize("preamble", [True, False])
def test_other_files_beside_a_series_are_left_alone(tmp_path, preamble):
    folder = series(tmp_path / "s", IMAGE, name="IM{}")
    for name, kind, modality in [
        ("RS.dcm", uid.RTStructureSetStorage, "RTSTRUCT"),
        ("IM10", uid.EnhancedSRStorage, "SR"),
    ]:
        (data,) = items(SOPClassUID=kind, SOPInstanceUID="1.5", Modality=modality)
        data.save_as(folder / name, implicit_vr=True, little_endian=True, enforce_file_format=preamble)
    (data,) = items(SOPClassUID=uid.MediaStorageDirectoryStorage, SOPInstanceUID="1.6")
    data.save_as(folder / "DICOMDIR", implicit_vr=True, little_endian=True, enforce_file_format=True)
    for name, text in {"README": "Words", "LOCKFILE": "", "notes1.txt": "", ".DS_Store": "\0", "._IM1": "\0"}.items():
        (folder / name).write_text(text)
    nifti(folder / "label.nii", IMAGE)
    assert_is_the_scan(folder)
    ((_, labels),) = predict(lambda x: x, [tio.Subject(image=tio.ScalarImage(folder))], 8, progress=False)
    assert labels.spatial_shape == SHAPE


@pytest.mark.parametrize("name", ["IM{}", "{}.dcm", "a{}.ima"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_an_empty_or_cut_last_slice_is_named_whatever_it_is_called(tmp_path, name, is_compressed):
    file = series(tmp_path / "s", IMAGE, name=name) / name.format(9)
    if is_compressed:
        (data := pydicom.dcmread(file)).compress(uid.RLELossless)
        data.save_as(file)
    assert_is_the_scan(tmp_path / "s")
    good = file.read_bytes()
    for damaged in (b"", bytes(5000), good[:140], good[:300], good[:520], good[:-20]):
        file.write_bytes(damaged)
        with pytest.raises(SubjectError, match=f"{file.name} is (damaged|empty)"):
            whole(tmp_path / "s", (12, 11, 9))


def test_pixel_data_that_is_too_short_is_never_filled_up(tmp_path):
    for file in (series(tmp_path / "s", IMAGE) / "004.dcm", frames_at(tmp_path / "f", (0, 2, 4))):
        edit(file, PixelData=pydicom.dcmread(file).PixelData[:-20])
        for path in (file, file.parent):
            with pytest.raises(SubjectError, match="fewer pixels than its header says"):
                whole(path, (1, 1, 1), allow=["ambiguous"])


def test_slices_of_two_sizes_are_named(tmp_path):
    series(series(tmp_path / "s", IMAGE), ONE[:8], [10], name="last.dcm", InstanceNumber=11)
    with pytest.raises(SubjectError, match=r"last\.dcm has 8×11 pixels and 000\.dcm has 12×11"):
        whole(tmp_path / "s")


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize("heights", [(0, 2, 4, 6), (6, 4, 2, 0), (4, 0, 6, 2)])
@pytest.mark.parametrize("slopes", [(1,) * 4, (3,) * 4, (1, 0.5, 7, 2)])
def test_each_frame_has_its_own_place_and_slope(tmp_path, heights, slopes, in_folder):
    data = pydicom.dcmread(path := frames_at(tmp_path, heights))
    for frame, slope in zip(data.PerFrameFunctionalGroupsSequence, slopes, strict=True):
        frame.PixelValueTransformationSequence = items(RescaleSlope=slope, RescaleIntercept=-5)
    data.save_as(path)
    image = whole(path := path.parent if in_folder else path, (12, 11, 4)).image
    stored = [heights.index(height) for height in image.affine[2, 2] * np.arange(4) + image.affine[2, 3]]
    assert np.array_equal(image.numpy()[0], (IMAGE[:, :, :4] * np.array(slopes, float) - 5)[:, :, stored])
    ((_, result),) = predict(
        lambda x: x, [tio.Subject(image=tio.ScalarImage(path))], 8, output="values", progress=False
    )
    assert np.allclose(result.data, image.data, atol=0.01) and np.array_equal(result.affine, image.affine)


@pytest.mark.parametrize(
    ("heights", "facts", "cause"),
    [
        ((0, 2, 4, 10), {}, "frame 3 of frames.dcm and frame 4 of frames.dcm are 6 mm apart"),
        ((0, 2, 0, 2), {}, "several slices at one position"),
        ((0, 2, 4), {"PerFrameFunctionalGroupsSequence": [], "FrameTime": 30}, "several time points"),
        ((0, 2, 6), SEG, "DICOM SEG that seems to leave out frames"),
        ((0, 4, 8), {**SEG, "SliceThickness": 2}, "DICOM SEG that seems to leave out frames"),
    ],
)
def test_frames_that_form_no_volume_are_refused(tmp_path, heights, facts, cause):
    with pytest.raises(SubjectError, match=f"{cause}.*ambiguous"):
        whole(frames_at(tmp_path, heights, **facts), (12, 11, 1))


@pytest.mark.parametrize("slices", [(1, 2, 3), (7, 1, 2, 5), (2, 4, 6)])
def test_a_segment_lies_on_its_own_slices(tmp_path, slices):
    mask = np.isin(np.arange(DEPTH), slices) & (np.median(IMAGE) < IMAGE)
    bits = np.packbits(mask.T[list(slices)], bitorder="little").tobytes()
    pixels = {"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0, "PixelData": bits + bytes(len(bits) % 2)}
    label = tio.LabelMap(frames_at(tmp_path, slices, SpacingBetweenSlices=1, **SEG, **pixels))
    subject = tio.Subject(image=tio.ScalarImage(series(tmp_path / "ct", IMAGE)), label=label)
    assert np.array_equal(whole(subject, transform=tio.Resample("image")).label.numpy()[0], mask)


@pytest.mark.parametrize("place", ["its file", "its folder", "no ending"])
@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({**SEG, "SegmentSequence": items(SegmentNumber=1) * 2}, "DICOM SEG of 2 segments.*segimage2itkimage"),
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


def test_a_folder_of_masks_is_called_by_its_name(tmp_path):
    nifti(tmp_path / "liver.nii.gz", IMAGE)
    with pytest.raises(SubjectError, match=r"a folder of images or masks, such as liver\.nii\.gz"):
        whole(tmp_path)

"""What a picture says of itself is used: its axes, its spacing, its series and its turn."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torchio as tio
from layouts import describe, whole
from PIL import Image, ImageOps

from patchq import SubjectError, load_subjects, predict

STACK = np.random.default_rng(0).integers(0, 200, (5, 32, 48)).astype(np.uint8)
SIZES = {"PhysicalSizeX": 250, "PhysicalSizeY": 500, "PhysicalSizeZ": 2, "PhysicalSizeZUnit": "mm"}


def imagej(**metadata):
    return {"imagej": True, "resolution": (4, 2), "metadata": {"axes": "ZYX", **metadata}}


@pytest.mark.parametrize(
    ("axes", "kind"),
    [
        *((axes, kind) for axes in ("ZYX", "CYX", "TYX", "ZCYX", "TZYX") for kind in ("ome", "imagej")),
        *((axes, "shaped") for axes in ("XYZ", "YXC", "CZYX", "ZYXC")),
    ],
)
def test_a_tiffs_axes_mean_what_it_says(tmp_path, axes, kind):
    data = np.stack([STACK, STACK + 1]) if len(axes) == 4 else STACK
    tifffile.imwrite(tmp_path / "a.tif", data, photometric="minisblack", metadata={"axes": axes}, **{kind: True})
    names = axes.replace("T", "C")
    names = "".join(name for name in "CZ" if name not in names) + names
    expected = np.einsum(f"{names}->CXYZ", data if data.ndim == 4 else data[None])
    assert np.array_equal(whole(tmp_path / "a.tif", expected.shape[1:]).image.numpy(), expected)


def test_time_points_of_channels_are_no_slices(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([STACK] * 2), imagej=True, metadata={"axes": "TCYX"})
    with pytest.raises(SubjectError, match=r"the axes TCYX.*ambiguous"):
        whole(tmp_path / "a.tif", (1, 1, 1))
    assert whole(tmp_path / "a.tif", (48, 32, 2), allow=["ambiguous"]).image.shape == (5, 48, 32, 2)


@pytest.mark.parametrize(
    ("options", "spacing"),
    [
        ({"ome": True, "metadata": {"axes": "ZYX", **SIZES}}, (0.25, 0.5, 2)),
        ({"ome": True, "metadata": {"axes": "ZYX"}}, (1, 1, 1)),
        (imagej(unit="micron", spacing=3), (0.00025, 0.0005, 0.003)),
        (imagej(unit="\\u00B5m", zunit="nm", spacing=3000), (0.00025, 0.0005, 0.003)),
        (imagej(unit="cm"), (2.5, 5, 10)),
        (imagej(spacing=3), (0.25, 0.5, 3)),
        (imagej(unit="inch"), (1, 1, 1)),
        ({"resolution": (72, 72)}, (1, 1, 1)),
    ],
)
def test_a_tiffs_spacing_is_in_millimetres(tmp_path, options, spacing):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, **options)
    assert whole(path, (48, 32, 5)).image.spacing == pytest.approx(spacing)
    ((_, labels),) = predict(lambda x: x, [tio.Subject(image=tio.ScalarImage(path))], 8, progress=False)
    assert labels.spacing == pytest.approx(spacing) and labels.spatial_shape == (48, 32, 5)


def test_an_unknown_unit_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **imagej(unit="furlong"))
    with pytest.raises(SubjectError, match="unknown unit 'furlong'"):
        whole(tmp_path / "a.tif", (1, 1, 1))


@pytest.mark.parametrize("ending", [".jpg", ".png", ".bmp", ".tif"])
def test_a_print_resolution_is_no_spacing(tmp_path, ending):
    Image.fromarray(STACK[0]).save(tmp_path / f"a{ending}", dpi=(300, 300))
    assert whole(tmp_path / f"a{ending}", (1, 1, 1)).image.spacing == (1, 1, 1)


@pytest.mark.parametrize("ending", [".png", ".tif"])
def test_a_spacing_that_itk_has_saved_is_kept(tmp_path, ending):
    (image := sitk.GetImageFromArray(STACK[0])).SetSpacing((0.5, 0.25))
    sitk.WriteImage(image, tmp_path / f"a{ending}")
    assert whole(tmp_path / f"a{ending}", (1, 1, 1)).image.spacing == pytest.approx((0.5, 0.25, 1))


@pytest.mark.parametrize("order", [("image", "label"), ("label", "image")])
def test_a_mask_without_a_spacing_lies_on_its_picture(tmp_path, order):
    tifffile.imwrite(tmp_path / "image.tif", STACK, ome=True, metadata={"axes": "ZYX", **SIZES})
    tifffile.imwrite(tmp_path / "label.tif", STACK // 100)
    (subject,) = load_subjects([{name: tmp_path / f"{name}.tif" for name in order}])
    label = whole(subject, (24, 32, 5), transform=tio.Resample((0.5, 0.5, 2))).label
    assert label.spacing == pytest.approx((0.5, 0.5, 2)) and label.data.any()


def test_a_case_with_a_spacing_file_is_read_as_nnunet_reads_it(tmp_path):
    describe(tmp_path, file_ending=".tif", channel_names={"0": "x"}, labels={"background": 0, "cell": 1}, numTraining=1)
    tifffile.imwrite(tmp_path / "imagesTr/a_0000.tif", STACK, ome=True, metadata={"axes": "CYX", **SIZES})
    tifffile.imwrite(tmp_path / "labelsTr/a.tif", STACK // 100, imagej=True)
    (tmp_path / "imagesTr/a.json").write_text(json.dumps({"spacing": [7, 3, 2]}))
    patch = whole(load_subjects(tmp_path)[0], (48, 32, 5))
    assert np.array_equal(patch.image.numpy()[0], STACK.T) and np.array_equal(patch.label.numpy()[0], STACK.T // 100)
    assert patch.spacing == pytest.approx((2, 3, 7))


@pytest.mark.parametrize(
    ("first", "other", "ome"), [(STACK, STACK, False), (STACK, STACK[:2, 2:], False), (STACK[0], STACK[1], True)]
)
def test_a_second_series_is_not_lost(tmp_path, first, other, ome):
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=ome) as file:
        file.write(first), file.write(other)
    with pytest.raises(SubjectError, match=r"holds 2 series.*ambiguous"):
        whole(tmp_path / "a.tif", (1, 1, 1))


@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize(
    ("small", "options"),
    [(STACK[0, :16, :16], {}), (STACK[0, ::2, ::2], {"subfiletype": 1}), (STACK[:, ::2, ::2], {})],
    ids=["thumbnail", "marked", "level"],
)
def test_a_thumbnail_or_a_pyramid_level_is_no_second_series(tmp_path, small, options, comes_first):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for data, own in [(STACK, {}), (small, options)][:: -1 if comes_first else 1]:
            file.write(data, **own)
    assert np.array_equal(whole(tmp_path / "a.tif", (48, 32, 5)).image.numpy()[0], STACK.T)


def save_turned(path, turn):
    (exif := Image.Exif())[0x112] = turn
    Image.fromarray(STACK[0]).save(path, exif=exif)
    return path


@pytest.mark.parametrize("turn", range(9))
def test_a_photograph_is_turned_as_a_viewer_turns_it(tmp_path, turn):
    with Image.open(path := save_turned(tmp_path / "a.jpg", turn)) as picture:
        upright = np.array(ImageOps.exif_transpose(picture), int).T
    assert np.abs(whole(path, (*upright.shape, 1)).image.numpy()[0, ..., 0] - upright).max() <= 1


def test_a_photograph_past_pillows_own_limit_is_turned_too(tmp_path, monkeypatch):
    expected = whole(save_turned(tmp_path / "a.jpg", 6), (32, 48, 1)).image.numpy()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal(whole(save_turned(tmp_path / "b.jpg", 6), (32, 48, 1)).image.numpy(), expected)
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_turn_that_programs_disagree_on_is_refused(tmp_path, name):
    with pytest.raises(SubjectError, match="EXIF orientation 3"):
        whole(save_turned(tmp_path / name, 3), (48, 32, 1))
    assert np.array_equal(whole(tmp_path / name, (48, 32, 1), allow=["ambiguous"]).image.numpy()[0].T, STACK[:1])
    assert np.array_equal(whole(save_turned(tmp_path / name, 1), (48, 32, 1)).image.numpy()[0].T, STACK[:1])

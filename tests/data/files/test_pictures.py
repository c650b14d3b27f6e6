"""Pictures have the voxels that nnU-Net reads, and a cache keeps exactly the entries that ITK read rightly."""

import struct
import warnings

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torchio as tio
from layouts import whole
from PIL import Image

from patchq import Queue, SubjectError, load_subjects, predict
from patchq.data.files.pictures.reading import itk_misreads

STACK = np.random.default_rng(0).integers(0, 120, (5, 32, 48))
GREY, COLOURS = STACK[0].astype(np.uint8), np.moveaxis(STACK[:4], 0, -1).astype(np.uint8)


def tiff(data, expected=None, **options):
    return ".tif", lambda path: tifffile.imwrite(path, data, **options), data.T[None] if expected is None else expected


def picture(ending, data, expected=None, mode=None):
    made = Image.fromarray(data) if mode is None else Image.fromarray(data).convert(mode)
    return ending, made.save, np.atleast_3d(data if expected is None else expected(made)).T[..., None]


def slice_by_slice(path):
    for plane in STACK.astype(np.uint8):
        tifffile.imwrite(path, plane, append=True)


def with_a_spare_byte(path):
    """Save a BMP of 32 bits a pixel. Whether Pillow would save the fourth byte as alpha depends on its version."""
    rows = COLOURS[::-1, :, [2, 1, 0, 3]].tobytes()
    path.write_bytes(struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(rows), 54, 40, 48, 32, 1, 32) + rows)


HYPERSTACK = np.stack([STACK, STACK + 1], 1).astype(np.uint16)
KINDS = {
    **{dtype: tiff(STACK.astype(dtype)) for dtype in "u1 i1 u2 i2 u4 i4 i8 f2 f4 f8 >u2".split()},  # noqa: SIM905
    **{method: tiff(STACK.astype("u2"), compression=method) for method in ("zlib", "lzw", "packbits")},
    "bool": tiff(STACK > 60),
    "tiled": tiff(STACK.astype("u1"), tile=(16, 16)),
    "big": tiff(STACK.astype("u1"), bigtiff=True),
    "ImageJ": tiff(STACK.astype("u1"), imagej=True, metadata={"axes": "ZYX"}),
    "ImageJ with one page": tiff(STACK.astype("u1"), imagej=True, truncate=True, metadata={"axes": "ZYX"}),
    "ImageJ with channels": tiff(HYPERSTACK, HYPERSTACK.transpose(1, 3, 2, 0), imagej=True, metadata={"axes": "ZCYX"}),
    "no description": tiff(STACK.astype("u1"), metadata=None),
    "three slices as planes": tiff(STACK[:3].astype("u1"), photometric="rgb", planarconfig="separate"),
    "a palette": tiff(STACK.astype("u1"), colormap=np.arange(768, dtype="u2").reshape(3, 256) * 80),
    "one slice": tiff(GREY, GREY.T[None, ..., None]),
    "colours": tiff(COLOURS[..., :3], COLOURS[..., :3].T[..., None]),
    "slice by slice": (".tif", slice_by_slice, STACK.T[None]),
    **{f"grey{ending}": picture(ending, GREY) for ending in (".png", ".bmp")},
    **{f"1-bit{ending}": picture(ending, GREY > 60) for ending in (".png", ".bmp")},
    **{f"RGB{ending}": picture(ending, COLOURS[..., :3]) for ending in (".png", ".bmp")},
    **{f"palette{e}": picture(e, COLOURS[..., :3], lambda made: made.convert("RGB"), "P") for e in (".png", ".bmp")},
    "spare byte.bmp": (".bmp", with_a_spare_byte, COLOURS[..., :3].T[..., None]),
    "RGBA.png": picture(".png", COLOURS),
    "large grey.png": picture(".png", np.tile(GREY, (32, 24))),
    "large RGB.png": picture(".png", np.tile(COLOURS[..., :3], (16, 16, 1))),
    "16-bit.png": picture(".png", GREY.astype("u2") * 500),
    "16-bit RGB.png": (
        ".png",
        lambda path: sitk.WriteImage(sitk.GetImageFromArray(COLOURS[..., :3].astype("u2") * 500, True), path),
        COLOURS[..., :3].T[..., None].astype(int) * 500,
    ),
}


@pytest.fixture(params=KINDS)
def saved(request, tmp_path):
    ending, save, expected = KINDS[request.param]
    save(path := tmp_path / f"a{ending}")
    return path, expected


@pytest.mark.slow
def test_a_picture_has_its_saved_voxels_in_a_queue_and_outside(saved):
    path, expected = saved
    (subject,) = load_subjects([{"image": path}])
    patch = whole(path, expected.shape[1:])
    assert np.array_equal(patch.image.numpy(), expected) and np.array_equal(subject.image.numpy(), expected)
    ((_, labels),) = predict(
        lambda x: x[:, :1], [tio.Subject(image=tio.ScalarImage(path))], 8, output="values", progress=False
    )
    assert labels.numpy()[0] == pytest.approx(expected[0].astype(float), rel=1e-4)


def test_itks_header_is_trusted_only_for_a_picture_that_itk_reads_rightly(saved):
    path, expected = saved
    ours = whole(path, expected.shape[1:]).image
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            (theirs := tio.ScalarImage(path)).load()
        except RuntimeError:
            theirs = None
    is_right = theirs is not None and np.array_equal(theirs.numpy(), expected)
    assert itk_misreads(path) != is_right
    assert not is_right or (theirs.data.dtype == ours.data.dtype and np.array_equal(theirs.affine, ours.affine))


@pytest.mark.filterwarnings("ignore")
def test_a_cut_picture_is_refused_or_whole(saved):
    path, expected = saved
    data, refused = path.read_bytes(), 0
    for length in np.linspace(8, len(data) - 1, 9).astype(int):
        path.write_bytes(data[:length])
        try:
            found = whole(path, (1, 1, 1), transform=tio.Lambda(lambda x: x * 0 + float(np.array_equal(x, expected))))
        except SubjectError as error:
            refused += path.name in str(error)
        else:
            assert found.image.data.all(), length
    assert refused >= 7


def test_a_time_series_of_channels_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([HYPERSTACK] * 2), imagej=True)
    with pytest.raises(SubjectError, match="the axes TZCYX"):
        whole(tmp_path / "a.tif")
    own = tio.ScalarImage(
        tmp_path / "a.tif", reader=lambda path: (tifffile.imread(path)[0, :, :1].T[..., 0, :][None], np.eye(4))
    )
    assert np.array_equal(
        Queue([tio.Subject(image=own)], 1, 1, tio.UniformSampler((48, 32, 5)))[0].image.numpy()[0], STACK.T
    )


def test_the_cache_sees_a_change_in_another_file_of_an_ome_tiff(tmp_path):
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    sizes = 'DimensionOrder="XYZCT" Type="uint8" SizeX="5" SizeY="4" SizeZ="2" SizeC="1" SizeT="1"'

    def save(z, value):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image><Pixels {sizes}>{planes}</Pixels></Image></OME>'
        tifffile.imwrite(tmp_path / f"{z}.ome.tif", np.full((4, 5), value, np.uint8), description=xml, metadata=None)

    save(0, 1)
    for value in (2, 3):
        save(1, value)
        patch = whole(tmp_path / "0.ome.tif", (5, 4, 2), cache_dir=tmp_path / "cache")
        assert patch.image.data[0, 0, 0].tolist() == [1, value]

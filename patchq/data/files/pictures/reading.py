"""Read TIFF with tifffile, and PNG and BMP with Pillow, as nnU-Net does. ITK misreads several ordinary kinds."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from patchq.core.errors import SubjectError
from patchq.core.voxels import Array
from patchq.data.files.dicom.headers import has_frames
from patchq.data.files.gzipped import COPY_AGAIN, DEFLATE_AT_BEST
from patchq.data.files.members import PICTURES, Stamp, extension, has_plain_name, name_for_itk, stamps
from patchq.data.files.pictures import tiffs
from patchq.data.files.pictures.pillow_limit import any_size
from patchq.data.files.pictures.streams import require_all_blocks, require_all_rows
from patchq.data.files.stores.array_reader import WIDENED

TIFFS = (".tif", ".tiff")
_WIDENED = {**WIDENED, "float16": "float32"}
_ITK_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32")
_LARGE_PNG = 1 << 20  # Bytes of pixels. ITK needs longer to open a PNG than imagecodecs does, but unpacks it faster.
_ORIENTATION = 0x112  # The tag in EXIF and in TIFF.
_FLIPS = {2: (1,), 3: (1, 2), 4: (2,), 6: (1,), 7: (1, 2), 8: (2,)}  # From 5 on, the axes are swapped first.


class Picture(NamedTuple):
    """The facts in a picture's header."""

    format: str
    layout: tiffs.Layout
    voxel_bytes: int
    is_whole: bool
    """Whether the file can hold all that its header promises. A compressed stream is checked when it is read."""
    itk_misreads: bool
    spacing: tiffs.Spacing | None = None
    """The spacing that the file states, in millimetres."""
    doubts: tuple[str, ...] = ()
    """What would be wrong with the voxels, each as the end of a sentence about the file."""
    turn: int = 1
    """The EXIF orientation that is applied."""
    is_decoded_by_itk: bool = False
    is_plain_png: bool = False
    """Whether it has 8 bits of grey or colour and nothing else. libpng then gives Pillow's pixels, and is faster."""

    @property
    def channels(self) -> int:
        return self.layout.shape[self.layout.order[0]]


def picture_in(path: Path) -> Picture | None:
    """Return a picture's facts. Return None for a file that is left to ITK."""
    return _picture_in(path, stamps(path)) if extension(path) in PICTURES and os.path.isfile(path) else None


def itk_misreads(path: Path) -> bool:
    """Tell whether ITK may give wrong voxels or a wrong grid for a file."""
    if not has_plain_name(path):
        return True
    return has_frames(path) if (picture := picture_in(path)) is None else picture.itk_misreads


def read_picture(path: Path, picture: Picture) -> Array:
    """Return a picture's (C, W, H, D) voxels."""
    import tifffile  # Imported late, like Pillow, since most datasets do not need it.

    if len(picture.layout.shape) > 4:
        raise SubjectError(f"{path} {picture.doubts[0]}")
    if picture.format == "PNG":
        require_all_rows(path, stamps(path))
    if picture.format == "TIFF":
        with tifffile.TiffFile(path) as tiff:
            slices = [part.asarray(maxworkers=1) for part in tiffs.parts_of(tiff)]
        data = np.stack(slices) if slices[1:] else slices[0]
    elif picture.is_decoded_by_itk:
        with name_for_itk(path) as name:
            data = sitk.GetArrayFromImage(sitk.ReadImage(str(name), imageIO=f"{picture.format}ImageIO"))
    elif picture.is_plain_png:
        import imagecodecs

        data = imagecodecs.png_decode(path.read_bytes())
    else:
        with _opened(path) as opened:
            data = np.array(opened.convert("RGB") if opened.mode == "P" else opened)
    if picture.format == "JPEG":
        require_all_blocks(path, data[-1, -1])
    shape = picture.layout.shape if picture.format == "TIFF" else (*picture.layout.shape[:3], -1)
    data = data.reshape(shape).transpose(picture.layout.order)
    if picture.turn != 1:
        data = np.flip(data.swapaxes(1, 2) if picture.turn >= 5 else data, _FLIPS.get(picture.turn, ())).copy()
    return np.asarray(data, _WIDENED.get(data.dtype.name))


def _opened(path: Path) -> Any:
    """Open a picture. `Image.open` would give another format for a JPEG that holds a second picture."""
    from PIL import BmpImagePlugin, JpegImagePlugin, PngImagePlugin

    for kind in (PngImagePlugin.PngImageFile, JpegImagePlugin.JpegImageFile):
        with contextlib.suppress(SyntaxError), any_size():  # It is of another format.
            return kind(path)
    return BmpImagePlugin.BmpImageFile(path)


@functools.lru_cache(maxsize=1 << 16)
def _picture_in(path: Path, _version: tuple[Stamp, ...]) -> Picture | None:
    import tifffile

    with open(path, "rb") as file:
        is_tiff = (start := file.read(2)) in (b"II", b"MM")
    try:
        with tifffile.TiffFile(path) if is_tiff else _opened(path) as opened:
            return _tiff(opened) if is_tiff else _plane(path, opened)
    except Exception as error:  # A damaged header fails in many ways.
        if isinstance(error, OSError) and error.errno:
            raise
        if is_tiff or start == b"BM":  # ITK would fill up a BMP that is cut short.
            raise SubjectError(f"{path} is truncated or damaged ({error}). {COPY_AGAIN}") from error
        return None


def _plane(path: Path, picture: Any) -> Picture:
    """Return the facts of a PNG, a BMP or a JPEG."""
    channels, pixels = 3 if picture.mode == "P" else len(picture.getbands()), picture.width * picture.height
    codec, _, _, coding = picture.tile[0]
    is_deep, turn, spacing = ";16" in str(coding), _turn(picture), None
    most_in_a_byte: float  # Pixels.
    if picture.format == "PNG":
        is_odd, most_in_a_byte = picture.mode == "1" or "transparency" in picture.info, 8 * DEFLATE_AT_BEST
        spacing = _png_spacing(path, picture.tile[0][2])
    elif picture.format == "BMP":  # ITK gives colours for grey, and a fourth channel for the spare byte of a pixel.
        is_odd, most_in_a_byte = coding[0] not in ("BGR", "P"), 8 if codec == "raw" else math.inf
    else:
        is_odd, most_in_a_byte = turn != 1 or "dpi" in picture.info, 1024
    is_png = picture.format == "PNG"
    is_plain = is_png and coding in ("L", "RGB") and not (is_odd or picture.info.get("interlace"))
    has_deep_colours = is_png and is_deep and channels > 1  # Pillow would drop their low half.
    return Picture(
        picture.format,
        tiffs.layout_of("YXS", (picture.height, picture.width, channels)),
        channels * pixels * (1 + is_deep),
        pixels <= most_in_a_byte * path.stat().st_size,
        is_odd,
        spacing,
        () if picture.format == "JPEG" else _about_turn(turn),
        turn if picture.format == "JPEG" else 1,
        picture.format == "JPEG" or has_deep_colours or (is_plain and channels * pixels > _LARGE_PNG),
        is_plain,
    )


def _turn(picture: Any) -> int:
    from PIL import Image

    with contextlib.suppress(Exception):  # Viewers ignore damaged EXIF data too.
        (exif := Image.Exif()).load(picture.info["exif"])
        return int(exif[_ORIENTATION]) if exif[_ORIENTATION] in range(1, 9) else 1
    return 1


def _about_turn(turn: int) -> tuple[str, ...]:
    """Return the doubt about a PNG or TIFF that is stored turned. Programs agree only on turning a JPEG."""
    doubt = (
        f"has the EXIF orientation {int(turn)}. Some programs turn such a picture and others, like nnU-Net, do not, so "
        "its mask may fit either way. Save it without the tag, turned as its mask is."
    )
    return (doubt,) if 2 <= turn <= 8 else ()


def _png_spacing(path: Path, header_size: int) -> tiffs.Spacing | None:
    """Return the size of a pixel in the sCAL chunk, where ITK saves a spacing. The dpi are in another chunk."""
    with open(path, "rb") as file:
        if b"sCAL" not in file.read(header_size):
            return None
    reader = sitk.ImageFileReader()
    with name_for_itk(path) as name:
        reader.SetFileName(str(name))
        reader.ReadImageInformation()
    x, y = reader.GetSpacing()
    return None if x == y == 1 else (x, y, 1)


def _tiff(tiff: Any) -> Picture:
    parts = tiffs.parts_of(tiff)
    (axes, shape), first = tiffs.axes_of(parts), parts[0].keyframe
    turn = first.tags.valueof(_ORIENTATION, 1)
    doubts = (*tiffs.doubts_about(tiff, parts), *_about_turn(turn))
    if len(axes) > 4:
        layout = tiffs.Layout(shape, tiffs.STACK)
        doubts = (f"has the axes {axes}, and at most four are read. Save each time point apart.",)
    else:
        layout = tiffs.layout_of(axes, shape)
    spacing = tiffs.spacing_of(tiff, parts[0], layout.shape[layout.order[3]])
    is_plain = first.dtype.name in _ITK_DTYPES and first.bitspersample == 8 * first.dtype.itemsize
    is_plain &= not first.is_tiled and first.photometric in (1, 2) and turn == 1
    is_plain &= math.prod(shape) // first.size == len(tiff.pages) and spacing is None and first.resolution == (1, 1)
    is_plain &= axes in ("YX", "YXS", "QYX", "IYX", "ZYX", "QYXS", "IYXS", "ZYXS")
    voxel_bytes = math.prod(shape) * first.dtype.itemsize
    return Picture("TIFF", layout, voxel_bytes, tiffs.is_whole(tiff, parts), not is_plain, spacing, doubts)

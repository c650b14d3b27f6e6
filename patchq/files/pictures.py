"""Read TIFF with tifffile, and PNG and BMP with Pillow, as nnU-Net does. ITK misreads several ordinary kinds."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from patchq.errors import SubjectError
from patchq.files.array_reader import WIDENED
from patchq.files.gzipped import COPY_AGAIN
from patchq.files.members import Stamp, extension, stamps
from patchq.voxels import Array

TIFFS = (".tif", ".tiff")
_WIDENED = {**WIDENED, "float16": "float32"}
_ITK_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32")


class Picture(NamedTuple):
    """The facts in a picture's header."""

    channels: int
    voxel_bytes: int
    is_whole: bool
    """Whether the file holds all that its header promises. Only a TIFF is checked before it is read."""
    itk_misreads: bool


def picture_in(path: Path) -> Picture | None:
    """Return a picture's facts. Return None for a file that is left to ITK."""
    is_picture = extension(path) in (*TIFFS, ".png", ".bmp") and os.path.isfile(path)
    return _picture_in(path, stamps(path)) if is_picture else None


def itk_misreads(path: Path) -> bool:
    """Tell whether a file is a picture that ITK gives wrong voxels for. A cache may hold such voxels."""
    return (picture := picture_in(path)) is not None and picture.itk_misreads


def read_picture(path: Path) -> Array:
    """Return the (C, W, H, D) voxels of a file for which `picture_in` has facts."""
    import tifffile  # Both libraries are imported late, since most datasets do not need them.
    from PIL import Image

    if extension(path) in TIFFS:
        with tifffile.TiffFile(path) as tiff:
            parts, axes = _parts_of(tiff)
            slices = [part.asarray(maxworkers=1) for part in parts]
        data = np.stack(slices) if slices[1:] else slices[0]
    else:
        with Image.open(path) as picture:
            picture.verify()
        with Image.open(path) as picture:
            data = np.array(picture.convert("RGB") if picture.mode == "P" else picture)
        axes = "YXS"[: data.ndim]
    if len(axes) > 4:
        raise SubjectError(f"{path} has the axes {axes}, and at most four are read. Save each time point apart.")
    channel = _channel_axis(axes)
    data = data[None] if channel is None else np.moveaxis(data, channel, 0)
    data = data[:, None] if data.ndim == 3 else data
    return np.asarray(data.transpose(0, 3, 2, 1), _WIDENED.get(data.dtype.name))


@functools.lru_cache(maxsize=1 << 16)
def _picture_in(path: Path, _version: tuple[Stamp, ...]) -> Picture | None:
    import tifffile
    from PIL import Image

    try:
        if extension(path) in TIFFS:
            with tifffile.TiffFile(path) as tiff:
                return _tiff(tiff)
        with Image.open(path) as picture:
            return _png_or_bmp(picture)
    except Exception as error:  # A damaged header fails in many ways.
        if isinstance(error, OSError) and error.errno:
            raise
        with open(path, "rb") as file:
            is_tiff = file.read(2) in (b"II", b"MM")
        if is_tiff and extension(path) in TIFFS:
            raise SubjectError(f"{path} is truncated or damaged ({error}). {COPY_AGAIN}") from error
        return None


def _png_or_bmp(picture: Any) -> Picture | None:
    channels = 3 if picture.mode == "P" else len(picture.getbands())
    if picture.format not in ("PNG", "BMP") or (channels > 1 and ";16" in str(picture.tile[0][3])):
        return None  # Pillow would drop the low half of 16-bit colours.
    is_odd = picture.mode == "1" or "transparency" in picture.info
    if picture.format == "BMP":  # ITK gives colours for grey, and a fourth channel for the spare byte of a pixel.
        is_odd = picture.tile[0][3][0] not in ("BGR", "P")
    return Picture(channels, channels * picture.width * picture.height, True, is_odd)


def _tiff(tiff: Any) -> Picture:
    parts, axes = _parts_of(tiff)
    shape, first = (len(parts), *parts[0].shape)[-len(axes) :], parts[0].keyframe
    channel, pages = _channel_axis(axes), math.prod(shape) // first.size
    is_plain = first.dtype.name in _ITK_DTYPES and first.bitspersample == 8 * first.dtype.itemsize
    is_plain &= not first.is_tiled and first.photometric in (1, 2) and first.tags.valueof("Orientation", 1) == 1
    is_plain &= pages == len(tiff.pages) and channel == (len(axes) - 1 if first.samplesperpixel > 1 else None)
    channels = 1 if channel is None else shape[channel]
    return Picture(channels, math.prod(shape) * first.dtype.itemsize, _is_whole(tiff, parts[0], pages), not is_plain)


def _is_whole(tiff: Any, series: Any, pages: int) -> bool:
    """Tell whether a TIFF has all that it promises. tifffile only logs that it has lost pages."""
    pieces = [list(zip(page.dataoffsets, page.databytecounts, strict=False)) for page in tiff.pages]
    ends = [sum(piece) for own in pieces for piece in own] + [
        series.dataoffset + series.nbytes if series.dataoffset else 0
    ]
    shapes = [described["shape"] for described in tiff.shaped_metadata or () if "shape" in described]
    has_all = pages >= (tiff.imagej_metadata or {}).get("images", 0) and series.size >= math.prod([*shapes, ()][0])
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    is_last = tiff.filehandle.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize)
    return bool(has_all and is_last and max(ends) <= tiff.filehandle.size and all(page.shape for page in tiff.pages))


def _parts_of(tiff: Any) -> tuple[list[Any], str]:
    """Return the series that make the image, and its axes. Slices that were saved one by one are a series each."""
    first, *others = tiff.series
    alike = [
        one for one in others if (one.shape, one.dtype) == (first.shape, first.dtype) and first.axes in ("YX", "YXS")
    ]
    return [first, *alike], "Z" * bool(alike) + first.axes


def _channel_axis(axes: str) -> int | None:
    """Return the axis of the channels. As in nnU-Net, three axes are a stack unless the last one holds colours."""
    if len(axes) > 3:
        return next((axes.index(name) for name in "SC" if name in axes), 0)
    return 2 if axes == "YXS" else None

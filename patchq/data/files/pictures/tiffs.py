"""Find what a TIFF says of itself: which series is its image, what its axes mean, and how large a voxel is."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

Spacing = tuple[float, float, float]

STACK = (0, 3, 2, 1)
"""The `order` of a plain stack of slices."""

_MILLIMETRES = {
    **dict.fromkeys(("µm", "μm", "\\u00b5m", "um", "micron", "microns", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("å", "\\u00c5", "angstrom"), 1e-7),
    **dict.fromkeys(("mm", "millimeter", "millimetre", "pixel", "pixels", "px", "reference frame", ""), 1.0),
    "pm": 1e-9,
    "cm": 10.0,
    "m": 1e3,
    "meter": 1e3,
}


class Layout(NamedTuple):
    """How the array of a TIFF becomes (C, W, H, D) voxels: it gets this shape, and its axes are put in this order."""

    shape: tuple[int, ...]
    order: tuple[int, ...]


def parts_of(tiff: Any) -> list[Any]:
    """Return the series that make the image. Slices that were saved one by one are a series each."""
    main = max(tiff.series, key=lambda one: (not one.keyframe.is_reduced, _pixels(one)))
    if main.axes not in ("YX", "YXS") or main.kind == "ome":
        return [main]
    return [one for one in tiff.series if (one.shape, one.dtype) == (main.shape, main.dtype)]


def axes_of(parts: list[Any]) -> tuple[str, tuple[int, ...]]:
    """Return the names and the lengths of the image's axes. Q and I are axes whose meaning the file does not say."""
    axes, shape = "Q" * (len(parts) > 1) + parts[0].axes, (len(parts),) * (len(parts) > 1) + parts[0].shape
    page = parts[0].keyframe
    # tifffile saves three or four slices as planes of colour, unless it is told their axes.
    is_guess = page.software.startswith("tifffile") and parts[0].kind != "ome" and '"axes"' not in page.description
    axes = "CYX" if axes == "SYX" and not is_guess else axes
    kept = [place for place, name in enumerate(axes) if len(axes) <= 3 or shape[place] > 1 or name in "YX"]
    return "".join(axes[place] for place in kept), tuple(shape[place] for place in kept)


def layout_of(axes: str, shape: tuple[int, ...]) -> Layout:
    """Return the layout of at most four axes. Channels and time points become channels, as in a 4D NIfTI."""
    padded = "-" * (4 - len(axes)) + axes
    if set(axes) <= set("QISYX") or not {"X", "Y"} <= set(axes):
        # As in nnU-Net, three such axes are a stack, unless the last one holds colours.
        channel = padded.index("S") if "S" in axes and (len(axes) == 4 or axes == "YXS") else 0
        depth, height, width = (place for place in range(4) if place != channel)
    else:
        height, width = padded.index("Y"), padded.index("X")
        others = (place for place in range(4) if place not in (height, width))
        channel, depth = sorted(others, key=lambda place: "SCT-QIZ".find(padded[place]))
    return Layout((1,) * (4 - len(axes)) + shape, (channel, width, height, depth))


def doubts_about(tiff: Any, parts: list[Any]) -> Iterator[str]:
    """Yield what would be wrong with the image, as the end of a sentence about the file."""
    if others := [one for one in tiff.series if one not in parts and not _is_preview(one, parts[0])]:
        yield f"holds {1 + len(others)} series, and only one could be read. Save each series in its own file."
    axes = axes_of(parts)[0]
    if len(axes) == 4 and not set(axes) & set("QIZ"):
        yield f"has the axes {axes}, so channels or time points would be read as slices. Save each one apart."
    for unit in {unit for _, unit in _sizes(tiff, parts[0]).values()} - _MILLIMETRES.keys():
        yield f"gives its spacing in the unknown unit {unit!r}. Save it with the unit mm, µm or nm."


def spacing_of(tiff: Any, series: Any, depth: int) -> Spacing | None:
    """Return the spacing in millimetres, or None if the file states none. A print resolution is no spacing."""
    if not (sizes := _sizes(tiff, series)):
        return None
    unit = next(iter(sizes.values()))[1]
    stated = (sizes.get(axis, (1, unit if axis != "Z" or depth > 1 else "mm")) for axis in "XYZ")
    x, y, z = (size * _MILLIMETRES.get(unit, 1) for size, unit in stated)
    return x, y, z


def _sizes(tiff: Any, series: Any) -> dict[str, tuple[float, str]]:
    """Return the size of a voxel and its unit, for each axis that has them."""
    page, sizes = series.keyframe, dict[str, tuple[Any, Any]]()
    ratios = {axis: page.tags.valueof(f"{axis}Resolution") for axis in "XY"}
    steps = {axis: ratio[1] / ratio[0] for axis, ratio in ratios.items() if isinstance(ratio, tuple) and ratio[0]}
    if tiff.is_ome:
        with contextlib.suppress(ElementTree.ParseError, IndexError):
            images = ElementTree.fromstring(tiff.ome_metadata).findall(".//{*}Pixels")
            pixels: Any = max(images, key=lambda one: int(one.get("SizeX", 0)) * int(one.get("SizeY", 0)), default={})
            sizes = {a: (pixels.get(f"PhysicalSize{a}"), pixels.get(f"PhysicalSize{a}Unit", "µm")) for a in "XYZ"}
    elif tiff.is_imagej:
        notes = tiff.imagej_metadata
        unit = notes.get("unit", "")
        is_for_print = str(unit).startswith("inch") or (not unit and page.resolutionunit != 1)
        if not is_for_print and (unit or "spacing" in notes or set(steps.values()) - {1}):
            steps["Z"] = notes.get("spacing")
            sizes = {axis: (step, notes.get(f"{axis.lower()}unit", unit)) for axis, step in steps.items()}
    elif page.software == "InsightToolkit" and set(steps.values()) - {1}:  # ITK saves a spacing in this way.
        sizes = {axis: (step * 25.4, "mm") for axis, step in steps.items()}
    found = {axis: (abs(float(size or 0)), str(unit).strip().lower()) for axis, (size, unit) in sizes.items()}
    return {axis: one for axis, one in found.items() if 0 < one[0] < math.inf}


def _pixels(series: Any) -> int:
    return int(series.keyframe.imagewidth * series.keyframe.imagelength)


def _is_preview(series: Any, main: Any) -> bool:
    """Tell whether a series is a thumbnail or a level of a pyramid. Not every program marks them."""
    page, large = series.keyframe, main.keyframe
    if page.is_reduced or page.is_mask or series.name.lower() in ("thumbnail", "label", "macro"):
        return True
    is_one_plane = series.size == page.size
    width = page.imagelength * large.imagewidth / large.imagelength
    is_to_scale = abs(page.imagewidth - width) <= 1 + large.imagewidth / large.imagelength
    return 2 * _pixels(series) <= _pixels(main) and (is_one_plane or is_to_scale)


def is_whole(tiff: Any, parts: list[Any]) -> bool:
    """Tell whether a TIFF has all that it promises. tifffile fills a lost page or strip with zeros."""
    main, notes = parts[0], tiff.imagej_metadata or {}
    planes = max(notes.get("images", 0), math.prod(notes.get(name, 1) for name in ("channels", "slices", "frames")))
    shapes = [described["shape"] for described in tiff.shaped_metadata or () if "shape" in described]
    if len(parts) * main.size // main.keyframe.size < planes or tiff.series[0].size < math.prod([*shapes, ()][0]):
        return False
    if main.kind == "ome" and any(page is None for page in main):
        return False
    if main.dataoffset and main.dataoffset + main.nbytes > tiff.filehandle.size:
        return False
    if not all(_has_its_pieces(page, tiff.filehandle.size) for page in tiff.pages):
        return False
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    return bool(tiff.filehandle.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize))


def _has_its_pieces(page: Any, file_size: int) -> bool:
    """Tell whether a page has each of its strips or tiles."""
    model = page.keyframe
    pieces = [(start, size) for start, size in zip(page.dataoffsets, page.databytecounts, strict=False) if start * size]
    if not page.shape or len(pieces) < math.prod(model.chunked) or max(map(sum, pieces)) > file_size:
        return False
    is_raw = model.compression == 1 and isinstance(model.bitspersample, int) and not model.is_subsampled
    return not is_raw or 8 * sum(size for _, size in pieces) >= model.size * model.bitspersample

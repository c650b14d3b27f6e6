"""Read the facts that are needed about one DICOM file, without its pixels."""

from __future__ import annotations

import functools
import math
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from patchq.data.files.members import Stamp, extension, has_known_members, stamps

Numbers = tuple[float, ...]

_SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"
_DEFLATED = "1.2.840.10008.1.2.1.99"
_PIXEL_DATA = (0x7FE00008, 0x7FE00009, 0x7FE00010)
_UNDEFINED_LENGTH = 0xFFFFFFFF  # Compressed pixels have it.
_GROUPS = ("PlanePosition", "PlaneOrientation", "PixelMeasures", "PixelValueTransformation", "FrameContent")
_REPEATS = ("NumberOfEnergyWindows", "NumberOfTimeSlots", "NumberOfPhases")


class Plane(NamedTuple):
    """One slice: a file, or one frame of a file. A fact that the file lacks is None."""

    file: Path
    frame: int | None
    scaling: tuple[float, float]
    """The slope and the intercept."""
    position: Numbers | None = None
    orientation: Numbers | None = None
    spacing: Numbers | None = None
    """The distance between rows, and then between columns."""
    phase: tuple[Numbers | None, ...] = ()
    """The echo and the time point."""
    step: float | None = None
    """The distance between slices that the file states."""
    thickness: float | None = None

    @property
    def name(self) -> str:
        return self.file.name if self.frame is None else f"frame {self.frame + 1} of {self.file.name}"


class Header(NamedTuple):
    """The facts about one file. A fact that the file lacks is None."""

    file: Path
    has_preamble: bool = False
    kind: str | None = None
    """The SOP class, if enough of the file is intact to be sure of it."""
    modality: str | None = None
    series: str = ""
    number: float = 0
    segments: int = 0
    size: tuple[int, int] | None = None
    """The columns and the rows."""
    planes: tuple[Plane, ...] = ()
    """The frames. Frames that do not say where they lie count as one plane."""
    pixel_type: tuple[Any, ...] = ()
    voxel_bytes: int = 0
    is_whole: bool = True
    has_frames: bool = False
    is_enhanced: bool = False
    is_localizer: bool = False
    may_be_an_extra: bool = False
    """Whether its class or its description suggests a report or a scout. Some programs save real scans so."""
    instead_of_slices: str | None = None
    """What the file holds, if ITK would take that for slices wrongly."""


def may_be_dicom(path: Path) -> bool:
    return extension(path) == ".dcm" or not has_known_members(path) or path.is_dir()


def has_frames(path: Path) -> bool:
    """Tell whether `path` is a DICOM file of frames, such as a SEG or an enhanced scan."""
    return may_be_dicom(path) and path.is_file() and _has_frames(path, stamps(path))


@functools.lru_cache(maxsize=1 << 14)
def _has_frames(file: Path, _version: tuple[Stamp, ...]) -> bool:
    return header_of(file).has_frames


def header_of(file: Path) -> Header:
    with open(file, "rb") as stream:
        start = stream.read(132)
    header = Header(file, has_preamble=start[128:] == b"DICM")
    if not header.has_preamble and start[:2] not in (b"\x02\0", b"\x08\0"):  # The groups that an object can begin with.
        return header
    import pydicom  # Imported here, since it takes a fifth of a second and most datasets do not need it.

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pydicom warns of non-standard values that ITK accepts.
        try:
            data = pydicom.dcmread(file, force=True, defer_size=1 << 10)
            kind = data.file_meta.get("MediaStorageSOPClassUID") or data.get("SOPClassUID")
            if kind and (kind.type == "SOP Class" or "SOPClassUID" in data):
                header = header._replace(
                    kind=str(kind), modality=data.get("Modality"), is_enhanced="Enhanced" in kind.name
                )
            if data.get("Rows") and data.get("Columns") and "SpectroscopyData" not in data:
                return _with_pixels(_with_purpose(header, data), data)
        except OSError as error:
            if error.errno:
                raise
        except Exception:  # A damaged header fails in many ways. Whether that matters depends on the other files.
            pass
    return header


def _with_purpose(header: Header, data: Any) -> Header:
    image_type, instead = str(data.get("ImageType")).upper(), None
    if "MOSAIC" in image_type:
        instead = "a mosaic of slices"
    elif _number("NumberOfFrames", data, default=1) > 1 and (
        _number("FrameTime", data) or "FrameTimeVector" in data or any(_number(one, data) > 1 for one in _REPEATS)
    ):
        instead = "several time points or energy windows"
    is_named = re.search("scout|locali[sz]er|topogram|survey|report", str(data.get("SeriesDescription")).lower())
    return header._replace(
        series=str(data.get("SeriesInstanceUID") or ""),
        number=_number("InstanceNumber", data),
        segments=len(data.get("SegmentSequence") or []) * (data.get("SegmentationType") != "LABELMAP"),
        is_localizer=bool(re.search("LOCALIZER|SCREEN SAVE", image_type)),
        may_be_an_extra=bool(is_named) or f"{header.kind}.".startswith(f"{_SECONDARY_CAPTURE}."),
        instead_of_slices=instead,
    )


def _with_pixels(header: Header, data: Any) -> Header:
    frames, bits = int(_number("NumberOfFrames", data) or 1), int(_number("BitsAllocated", data, default=16))
    values = frames * data.Rows * data.Columns * int(_number("SamplesPerPixel", data, default=1))
    needed = values * bits // 8
    if data.get("PhotometricInterpretation") == "YBR_FULL_422":
        needed = needed * 2 // 3
    # `values` leaves large elements on the disk. pydicom drops compressed pixels whose end is missing.
    pixels: Any = next((element for element in data.values() if element.tag in _PIXEL_DATA), None)
    if is_whole := pixels is not None and pixels.length != 0:
        is_deflated = data.file_meta.get("TransferSyntaxUID") == _DEFLATED
        room = math.inf if is_deflated else header.file.stat().st_size - pixels.value_tell
        is_whole = pixels.length == _UNDEFINED_LENGTH or min(pixels.length, room) >= needed
    planes = _planes(header.file, data, frames)
    return header._replace(
        size=(data.Columns, data.Rows),
        planes=planes,
        pixel_type=(bits, data.get("BitsStored"), data.get("PixelRepresentation")),
        voxel_bytes=values * max(1, bits // 8),
        is_whole=is_whole and (planes[0].frame is None or len(planes) == frames),
        has_frames=frames > 1 or planes[0].frame is not None,
    )


def _planes(file: Path, data: Any, frames: int) -> tuple[Plane, ...]:
    def items(group: Any) -> list[Any]:
        return [item for name in _GROUPS for item in group.get(f"{name}Sequence") or []]

    shared = [*(item for group in data.get("SharedFunctionalGroupsSequence") or [] for item in items(group)), data]
    if each := data.get("PerFrameFunctionalGroupsSequence"):
        return tuple(_plane(file, number, *items(group), *shared) for number, group in enumerate(each[:frames]))
    first = _plane(file, None, *shared)
    if frames == 1 or not (first.position and first.orientation):
        return (first,)
    if (offsets := _numbers("GridFrameOffsetVector", frames, data)) is None:
        return (first,)
    moves = np.outer(np.subtract(offsets, offsets[0]), np.cross(first.orientation[:3], first.orientation[3:]))
    return tuple(first._replace(frame=n, position=tuple(move + first.position)) for n, move in enumerate(moves))


def _plane(file: Path, frame: int | None, *places: Any) -> Plane:
    """Make a plane. Each fact comes from the first of the `places` that has it."""
    if orientation := _numbers("ImageOrientationPatient", 6, *places):
        axes = np.reshape(orientation, (2, 3))
        orientation = orientation if np.abs(axes @ axes.T - np.eye(2)).max() < 0.05 else None
    spacing = _numbers("PixelSpacing", 2, *places) or _numbers("NominalScannedPixelSpacing", 2, *places)
    phases = ("EchoNumbers", "TemporalPositionIdentifier", "TemporalPositionIndex")
    return Plane(
        file,
        frame,
        (_number("RescaleSlope", *places) or 1, _number("RescaleIntercept", *places)),
        _numbers("ImagePositionPatient", 3, *places),
        orientation,
        spacing if spacing and min(spacing) > 0 else None,
        tuple(_numbers(keyword, 1, *places) for keyword in phases),
        abs(_number("SpacingBetweenSlices", *places)) or None,
        abs(_number("SliceThickness", *places)) or None,
    )


def _number(keyword: str, *places: Any, default: float = 0) -> float:
    return (_numbers(keyword, 1, *places) or (default,))[0]


def _numbers(keyword: str, count: int, *places: Any) -> Numbers | None:
    try:
        values = np.array(next((place.get(keyword) for place in places if keyword in place), None), float).ravel()
    except (ValueError, TypeError, OverflowError):
        return None
    return tuple(values.tolist()) if len(values) == count and np.isfinite(values).all() else None

"""Read a folder of DICOM slices: find the volume's files, warn about doubtful ones, and get the true voxel values."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from patchq.errors import SubjectError
from patchq.files.gzipped import COPY_AGAIN
from patchq.files.members import IMAGE_FILE, Stamp, extension, has_known_members, members, stamps

_NOT_SCANS = ("RTDOSE", "RTIMAGE", "SEG", "DOC", "PR")  # Modalities that may have pixels.
_UNEVEN = 0.2  # In slice steps. A lost slice moves another by at least a third, and rounding by much less.


class Series(NamedTuple):
    """The facts in the headers of a DICOM folder."""

    files: tuple[str, ...]
    """The slices of the volume, in order."""
    warnings: tuple[str, ...] = ()
    is_first: bool = True
    """Whether this is the series that ITK would choose by itself."""
    scalings: int = 1
    """The number of different slopes and intercepts among the slices."""

    @property
    def itk_may_misread(self) -> bool:
        return not self.is_first or self.scalings > 1


class _Header(NamedTuple):
    """The few facts that are needed about one file. A fact that the file lacks is None."""

    kind: str | None = None
    """The SOP class, if enough of the file is intact to be sure of it."""
    modality: str | None = None
    has_preamble: bool = False
    position: tuple[float, ...] | None = None
    orientation: tuple[float, ...] | None = None
    scalings: frozenset[tuple[Any, ...]] = frozenset()
    """The slope and intercept of the file, or of each of its frames."""
    frames: tuple[_Header, ...] = ()
    """The position and the orientation of each frame, if the file has several."""
    segments: int = 0


def series_in(folder: Path) -> Series:
    """Return a folder's series, or raise if a slice is damaged. The headers are read again only if a file changes."""
    return _series_in(folder, stamps(folder))


def read_series(series: Series) -> sitk.Image:
    """Read a series. ITK rounds all slices to the first one's type, so they stay floats if that would lose values."""
    reader = sitk.ImageSeriesReader()
    reader.SetFileNames(series.files)
    if series.scalings == 1:
        return reader.Execute()
    reader.SetOutputPixelType(sitk.sitkFloat64)
    exact = reader.Execute()
    narrow = sitk.Cast(exact, sitk.ReadImage(series.files[0]).GetPixelID())
    return narrow if np.array_equal(sitk.GetArrayViewFromImage(narrow), sitk.GetArrayViewFromImage(exact)) else exact


@functools.lru_cache(maxsize=1024)
def frame_warnings(file: Path, _version: tuple[Stamp, ...]) -> tuple[str, ...]:
    """Return the warnings about a DICOM volume that is stored in one file."""
    return tuple(_about_frames(file, _header(file)))


def require_a_scan(path: Path) -> list[str]:
    """Raise an error for contours, several segments or a folder of other files. Return a warning for one segment."""
    file, header = _first_object(path, stamps(path)) if _may_be_dicom(path) else (path, _Header())
    if header.modality == "RTSTRUCT":
        raise SubjectError(
            f"{file} is a DICOM RTSTRUCT, which holds contours and no voxels. "
            "Convert it to a label map, for example with dcmrtstruct2nii or plastimatch."
        )
    if header.modality == "SEG":
        fix = "Convert it to a label map, for example with dcmqi's segimage2itkimage."
        if header.segments > 1:
            raise SubjectError(f"{file} is a DICOM SEG of {header.segments} segments, whose frames are no stack. {fix}")
        return [f"{file} is a DICOM SEG. Its frames are stacked as slices, though it may leave out empty ones. {fix}"]
    if path.is_dir() and not series_in(path).files:
        names = [one.name for one in members(path) if IMAGE_FILE.search(one.name) and extension(one) != ".dcm"]
        if names := [name for name in names if not name.startswith(".")]:
            raise SubjectError(
                f"{path} is a folder of images or masks, such as {names[0]}, and only a DICOM series is read from a "
                "folder. Give each file its own column or pattern, or merge them into one file."
            )
    return []


def has_frames(path: Path) -> bool:
    """Tell whether a file or a folder holds a DICOM object of several frames, such as a SEG or an enhanced scan."""
    return _may_be_dicom(path) and bool(_first_object(path, stamps(path))[1].frames)


def _may_be_dicom(path: Path) -> bool:
    return extension(path) == ".dcm" or not has_known_members(path)


@functools.lru_cache(maxsize=1 << 14)
def _first_object(path: Path, _version: tuple[Stamp, ...]) -> tuple[Path, _Header]:
    """Return a file with its header. For a folder it is the first file that is a scan, or else the first object."""
    found = path, _Header()
    for file in members(path) if path.is_dir() else [path]:
        if (header := _header(file)).kind is not None:
            if header.modality not in (*_NOT_SCANS, "RTSTRUCT", "RTPLAN", "SR"):
                return file, header
            found = (file, header) if found[1].modality not in ("SEG", "RTSTRUCT") else found
    return found


@functools.lru_cache(maxsize=1024)
def _series_in(folder: Path, _version: tuple[Stamp, ...]) -> Series:
    reader = sitk.ImageSeriesReader
    found = {uid: reader.GetGDCMSeriesFileNames(str(folder), uid) for uid in reader.GetGDCMSeriesIDs(str(folder))}
    if not (found := {uid: files for uid, files in found.items() if files}):
        return Series(())
    headers = {file.name: _header(file) for file in members(folder) if not file.name.startswith(".")}
    firsts = {uid: headers.get(Path(files[0]).name, _Header()) for uid, files in found.items()}
    scans = [uid for uid in found if firsts[uid].modality not in _NOT_SCANS] or list(found)
    files = found[scans[0]]
    slices = {name: headers.get(name, _Header()) for name in (Path(file).name for file in files)}
    listed = {Path(file).name for series in found.values() for file in series}
    kinds = {firsts[uid].kind for uid in scans}
    doubts = [doubt for name in headers.keys() - listed for doubt in _left_out(folder / name, headers[name], kinds)]
    if len(scans) > 1:
        names = ", ".join(f"{uid} ({len(found[uid])} files)" for uid in scans)
        doubts.append(
            f"{folder} holds {len(scans)} DICOM series, and only the first is read: {names}. "
            "Give each series its own folder."
        )
    doubts += [*_misplaced(folder, slices), *_about_frames(Path(files[0]), firsts[scans[0]])]
    scalings = len({header.scalings for header in slices.values()})
    return Series(files, tuple(sorted(doubts)), scans[0] == next(iter(found)), scalings)


def _left_out(file: Path, header: _Header, kinds: set[str | None]) -> Iterator[str]:
    """Check a file that ITK left out.

    It may be a damaged slice, or a report or structure set, which has another class.
    """
    if header.kind is not None and header.kind not in kinds:
        return
    if file.suffix.lower() == ".dcm" or (header.kind is not None and header.has_preamble):
        raise SubjectError(
            f"{file} is damaged: it is truncated or unreadable, and the volume would lack this slice. {COPY_AGAIN}"
        )
    with open(file, "rb") as stream:
        is_blank = not stream.read(1024).strip(b"\0")
    if is_blank or header.kind is not None or header.has_preamble:
        yield f"{file} is empty or unreadable. If it is a slice, the volume lacks it: copy it again. If not, remove it."


def _misplaced(folder: Path, slices: dict[str, _Header]) -> Iterator[str]:
    """Yield a warning if the slices are not evenly and squarely stacked, which ITK assumes."""
    names, first = list(slices), next(iter(slices.values()))
    if len(names) < 2 or first.orientation is None or any(one.position is None for one in slices.values()):
        return
    positions = np.array([one.position for one in slices.values()])
    normal = np.cross(first.orientation[:3], first.orientation[3:])
    heights = positions @ normal
    order = np.argsort(heights, kind="stable")
    steps, even = np.diff(heights[order]), np.linspace(heights.min(), heights.max(), len(names))
    if steps.min() < 1e-4:
        one, other = (names[place] for place in order[steps.argmin() :][:2])
        yield (
            f"{folder} has several slices at one position, such as {one} and {other}, and they are stacked as if they "
            "were apart. Remove the copies, or give each echo or time point its own folder."
        )
    elif not folder.is_dir() and len(set(np.diff(order))) > 1:
        yield f"{folder} has its frames out of order, and they are stacked as they are stored. Convert it to NIfTI."
    elif np.abs(heights[order] - even).max() > _UNEVEN * (even[1] - even[0]):
        one, other = (names[place] for place in order[steps.argmax() :][:2])
        yield (
            f"{folder} lacks a slice, or its slices are unevenly spaced: {one} and {other} are {steps.max():.3g} mm "
            f"apart, and the closest {steps.min():.3g} mm. They are read as evenly spaced. Copy the series again, or "
            "convert it with a tool that resamples."
        )
    elif (aside := np.linalg.norm(np.cross(positions[-1] - positions[0], normal))) > max(1, 0.01 * steps.sum()):
        yield (
            f"{folder} has slices that shift sideways by {aside:.3g} mm in all, as with a tilted gantry. They are "
            "stacked squarely, which shears the volume. Convert it with a tool that corrects the tilt."
        )


def _about_frames(file: Path, header: _Header) -> Iterator[str]:
    if header.frames and header.modality != "SEG":
        yield from _misplaced(file, {f"frame {number}": one for number, one in enumerate(header.frames, 1)})
    if len(header.scalings) > 1:
        yield f"{file} scales each frame differently, and ITK scales all alike. Convert it to NIfTI."


def _header(file: Path) -> _Header:
    import pydicom  # Imported here, since it takes a fifth of a second and most datasets do not need it.

    with open(file, "rb") as stream:
        start = stream.read(132)
    has_preamble = start[128:] == b"DICM"
    if not has_preamble and start[:2] not in (b"\x02\0", b"\x08\0"):  # The groups that an object can begin with.
        return _Header()
    header = _Header(has_preamble=has_preamble)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pydicom warns of non-standard values that ITK accepts.
        try:
            data = pydicom.dcmread(file, stop_before_pixels=True, force=True, defer_size=1 << 20)
            kind = data.file_meta.get("MediaStorageSOPClassUID") or data.get("SOPClassUID")
            if kind and (kind.type == "SOP Class" or "SOPClassUID" in data):
                header = header._replace(kind=str(kind), modality=data.get("Modality"))
            frames = data.get("PerFrameFunctionalGroupsSequence") or []
            scaled = [one for frame in frames for one in frame.get("PixelValueTransformationSequence") or []] or [data]
            scalings = {(_numbers(one, "RescaleSlope", 1), _numbers(one, "RescaleIntercept", 1)) for one in scaled}
            return header._replace(
                position=_numbers(data, "ImagePositionPatient", 3),
                orientation=_numbers(data, "ImageOrientationPatient", 6),
                scalings=frozenset(scalings),
                frames=tuple(_frame(frame, *data.get("SharedFunctionalGroupsSequence") or []) for frame in frames),
                segments=len(data.get("SegmentSequence") or []) * (data.get("SegmentationType") != "LABELMAP"),
            )
        except OSError as error:
            if error.errno:
                raise
        except Exception:  # A damaged header fails in many ways. Whether that matters depends on what ITK made of it.
            pass
    return header


def _frame(*groups: Any) -> _Header:
    """Return where a frame lies, from its own functional groups and then the shared ones."""

    def find(sequence: str, keyword: str, count: int) -> tuple[float, ...] | None:
        return next((_numbers(item, keyword, count) for group in groups for item in group.get(sequence) or []), None)

    position = find("PlanePositionSequence", "ImagePositionPatient", 3)
    return _Header(position=position, orientation=find("PlaneOrientationSequence", "ImageOrientationPatient", 6))


def _numbers(data: Any, keyword: str, count: int) -> tuple[float, ...] | None:
    try:
        values = np.array(data.get(keyword), float).ravel()
    except ValueError:
        return None
    return tuple(values.tolist()) if len(values) == count and np.isfinite(values).all() else None

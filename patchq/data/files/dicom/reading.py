"""Read a DICOM folder or file: choose the scan among its objects, refuse a doubtful one, and get the true values."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import SimpleITK as sitk

from patchq.core.errors import SubjectError, error_like, first_few
from patchq.core.grids import agree
from patchq.core.refusals import refuse
from patchq.core.voxels import Array, dimensions
from patchq.data.files.dicom.headers import Header, Plane, header_of, may_be_dicom
from patchq.data.files.dicom.stacks import CONVERT_SEG, Stack, are_parallel, stack_of
from patchq.data.files.gzipped import COPY_AGAIN
from patchq.data.files.integrity import require_room
from patchq.data.files.members import IMAGE_FILE, Stamp, extension, members, name_for_itk, stamps, with_plain_names

T = TypeVar("T")

_NOT_SCANS = ("RTDOSE", "RTIMAGE", "SEG", "DOC", "PR")  # Modalities that may have pixels.


class _Series(NamedTuple):
    """What is needed to read the scan of a folder or a file."""

    first: Header
    stack: Stack
    voxel_bytes: int
    itk_can_scale: bool
    """Whether all slices have one slope, intercept and pixel type, and ITK knows where to find them."""
    has_frames: bool


def read_dicom(path: Path) -> sitk.Image | None:
    """Read the scan in a DICOM folder or file. Return None for a file of another format."""
    if not may_be_dicom(path) or (series := _series_in(path, stamps(path))) is None:
        return None
    for doubt in series.stack.doubts:
        refuse("ambiguous", doubt)
    require_room(path, series.voxel_bytes)
    stack = series.stack
    if series.has_frames and stack.planes[0].frame is not None:
        return _placed(_read_frames(series), stack.affine)
    image = _read_slices(series) if path.is_dir() and not series.has_frames else _read_file(series.first.file)
    if stack.affine is None or series.has_frames:
        return image
    # ITK's grid stays where it is right. ITK ignores the position or the spacing in some classes of file.
    theirs, ours = np.eye(4), stack.affine.copy()
    theirs[:3] = np.c_[np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()]
    if len(stack.planes) == 1:
        ours[:, 2] *= image.GetSpacing()[2] / np.linalg.norm(ours[:, 2])
    return image if agree(image.GetSize(), ours, theirs) else _placed(image, ours)


@functools.lru_cache(maxsize=1024)
def _series_in(path: Path, _version: tuple[Stamp, ...]) -> _Series | None:
    headers = [header_of(file) for file in members(path) if file == path or not file.name.startswith(".")]
    _require_voxels(path, headers)
    if not (candidates := _scans_among(headers)):
        return None
    slices = sorted(candidates[0], key=lambda header: header.number)
    first, planes = slices[0], [plane for header in slices for plane in header.planes]
    for header in slices:
        _require_a_slice(header, first)
    doubts = [doubt for header in headers if header.size is None for doubt in _left_out(header, slices)]
    if len(candidates) > 1:
        names = first_few(f"{one[0].series} ({len(one)} files)" for one in candidates)
        doubts.append(f"{path} holds {len(candidates)} DICOM series: {names}. Give each series its own folder.")
    if what := first.instead_of_slices:
        doubts.append(f"{first.file} holds {what}, and no stack of slices. Convert it, for example with dcm2niix.")
    if len(slices) > 1 and any(header.has_frames and header.planes[0].frame is None for header in slices):
        raise SubjectError(f"{path} holds several DICOM files with frames that have no positions. Name one file.")
    stack = stack_of(path, planes, is_segmentation=first.modality == "SEG")
    voxel_bytes = sum(header.voxel_bytes for header in slices)
    kept = tuple(Plane(plane.file, plane.frame, plane.scaling) for plane in stack.planes)  # The cache stays small.
    scalings = {(header.pixel_type, plane.scaling) for header in slices for plane in header.planes}
    is_hidden = planes[0].frame is not None and planes[0].scaling != (1, 0) and not first.is_enhanced
    return _Series(
        first._replace(planes=()),
        stack._replace(planes=kept, doubts=(*doubts, *stack.doubts)),
        voxel_bytes * (stack.places[-1] + 1) // len(planes) if stack.places else voxel_bytes,
        len(scalings) == 1 and not is_hidden,
        any(header.has_frames for header in slices),
    )


def _require_voxels(path: Path, headers: list[Header]) -> None:
    """Raise an error for contours, or for a folder or a DICOM file without a scan."""
    if any(header.size and header.modality not in ("RTSTRUCT", "RTDOSE") for header in headers):
        return
    for header in headers:
        if header.modality == "RTSTRUCT":
            raise SubjectError(
                f"{header.file} is a DICOM RTSTRUCT, which holds contours and no voxels. "
                "Convert it to a label map, for example with dcmrtstruct2nii or plastimatch."
            )
    if any(header.size for header in headers):
        return
    for file in (header.file for header in headers if path.is_dir()):
        if IMAGE_FILE.search(file.name) and extension(file) != ".dcm":
            raise SubjectError(
                f"{path} is a folder of images or masks, such as {file.name}, and only a DICOM series is read from a "
                "folder. Give each file its own column or pattern, or merge them into one file."
            )
    if path.is_dir() or headers[0].kind:
        message = f"{path} holds no DICOM pixels, or is truncated. Name a scan's file or its own folder."
        raise error_like(SubjectError, FileNotFoundError if path.is_dir() else RuntimeError, message)


def _scans_among(headers: list[Header]) -> list[list[Header]]:
    """Return the files of each series that the user may mean, with the longest series first."""
    images = [header for header in headers if header.size]
    images = _without(images, lambda header: header.modality in _NOT_SCANS)
    images = _without(images, lambda header: header.is_localizer)
    images = _without(images, lambda header: header.may_be_an_extra and header.planes[0].position is None)
    images.sort(key=lambda header: header.series)
    found = [list(files) for _, files in itertools.groupby(images, lambda header: header.series)]
    found.sort(key=lambda files: (-len(_planes_of(files)), not files[0].may_be_an_extra))
    longest = _planes_of(found[0]) if found else []

    def is_extra(files: list[Header]) -> bool:
        """Tell whether a series is a report or a scout. A scout without a name shows single planes of other views."""
        planes = _planes_of(files)
        pairs = itertools.combinations([longest[0], *planes], 2)
        is_scout = longest[0].position is not None and len(planes) <= 3 and not any(are_parallel(*p) for p in pairs)
        return len(planes) < len(longest) and (files[0].may_be_an_extra or (is_scout and not files[0].has_frames))

    return _without(found, is_extra)


def _planes_of(files: list[Header]) -> list[Plane]:
    return [plane for header in files for plane in header.planes]


def _without(items: list[T], is_unwanted: Callable[[T], bool]) -> list[T]:
    """Leave out the unwanted items, unless there are no others."""
    return [item for item in items if not is_unwanted(item)] or items


def _require_a_slice(header: Header, first: Header) -> None:
    if not header.is_whole:
        raise SubjectError(
            f"{header.file} is damaged: it is truncated, or holds fewer pixels than its header says. {COPY_AGAIN}"
        )
    if header.segments > 1:
        raise SubjectError(
            f"{header.file} is a DICOM SEG of {header.segments} segments, whose frames are no stack. {CONVERT_SEG}"
        )
    if header.size != first.size:
        raise SubjectError(
            f"{header.file} has {dimensions(header.size or ())} pixels and {first.file.name} has "
            f"{dimensions(first.size or ())}, so they are no slices of one volume. Give each size its own folder."
        )


def _left_out(header: Header, slices: Sequence[Header]) -> Iterator[str]:
    """Check a file without pixels. It may be a damaged slice, a report, or no DICOM at all, such as a README."""
    file, model = header.file, slices[0].file
    if header.kind is not None and header.kind != slices[0].kind:
        return
    if file.suffix.lower() == ".dcm" or header.kind is not None:
        raise SubjectError(
            f"{file} is damaged: it is truncated or unreadable, and the volume would lack this slice. {COPY_AGAIN}"
        )
    with open(file, "rb") as stream:
        is_blank = not stream.read(1024).strip(b"\0")
    endings = [one.suffix if one.suffix[1:2].isalpha() else "" for one in (file, model)]
    may_be_a_slice = endings[0] == endings[1] and (bool(endings[0]) or re.search(r"\d", file.name) is not None)
    is_named_alike = re.sub(r"\d+", "0", file.name) == re.sub(r"\d+", "0", model.name)
    if header.has_preamble or is_named_alike or (is_blank and may_be_a_slice):
        yield f"{file} is empty or unreadable. If it is a slice, the volume lacks it: copy it again. If not, remove it."


def _read_file(file: Path) -> sitk.Image:
    with name_for_itk(file) as name:
        return sitk.ReadImage(str(name), imageIO="GDCMImageIO")


def _read_slices(series: _Series) -> sitk.Image:
    """Read a series. ITK rounds all slices to the first one's type, so they stay floats if that would lose values."""
    files, reader = [plane.file for plane in series.stack.planes], sitk.ImageSeriesReader()
    reader.SetImageIO("GDCMImageIO")
    with with_plain_names(files) as names:
        reader.SetFileNames(list(map(str, names)))
        if series.itk_can_scale:
            return reader.Execute()
        reader.SetOutputPixelType(sitk.sitkFloat64)
        exact = reader.Execute()
    narrow = sitk.Cast(exact, _read_file(files[0]).GetPixelID())
    return narrow if np.array_equal(sitk.GetArrayViewFromImage(narrow), sitk.GetArrayViewFromImage(exact)) else exact


def _read_frames(series: _Series) -> sitk.Image:
    """Read frames into their places. ITK would keep the stored order, and scale all frames as the first."""
    import pydicom

    planes, places = series.stack.planes, series.stack.places or range(len(series.stack.planes))
    columns, rows = series.first.size or (0, 0)

    @functools.cache
    def frames_in(file: Path) -> Array:
        if series.first.pixel_type[0] == 1 or not series.itk_can_scale:  # ITK reads a set bit as 255.
            frames = pydicom.dcmread(file, force=True).pixel_array
        else:
            frames = sitk.GetArrayFromImage(_read_file(file))
        count = sum(plane.file == file for plane in planes)
        return np.reshape(frames, (count, rows, columns, -1))

    first = frames_in(planes[0].file)
    volume = np.zeros((places[-1] + 1, *first.shape[1:]), first.dtype if series.itk_can_scale else np.float32)
    for place, plane in zip(places, planes, strict=True):
        frame, (slope, intercept) = frames_in(plane.file)[plane.frame or 0], plane.scaling
        volume[place] = frame if series.itk_can_scale else frame * float(slope) + intercept
    is_colour = volume.shape[3] > 1
    return sitk.GetImageFromArray(volume if is_colour else volume[..., 0], isVector=is_colour)


def _placed(image: sitk.Image, affine: Array | None) -> sitk.Image:
    if affine is not None:
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
        image.SetSpacing(spacing.tolist())
        image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
        image.SetOrigin(affine[:3, 3].tolist())
    return image

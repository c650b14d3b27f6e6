"""Check a subject's images for implausible values, and for values that the dataset's description does not declare."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from patchq.adapter.convert import files_of
from patchq.datasets.description import Description
from patchq.errors import first_few
from patchq.files.array_reader import pieces_of
from patchq.files.members import PICTURES, extension, text_header
from patchq.records import Volume
from patchq.refusals import Finding
from patchq.tools.census import class_counts, classes_in
from patchq.voxels import Array, Voxels, values_of

UNDECLARED_CHANNELS = "undeclared channels"
_FEW, _MANY = 8, 256  # Values in a mask.


class Declared(NamedTuple):
    """The label values and the number of channels that a description declares for every subject."""

    file: Path
    label_values: frozenset[int] | None
    channels: int | None

    @classmethod
    def by(cls, description: Description) -> Declared:
        return cls(description.file, description.label_values, description.channels)


def implausible_findings(
    volume: Volume, declared: Declared | None, probability_map: str | None
) -> dict[tuple[str, str], Finding]:
    """Return the findings by kind and image name. Images that were made in memory are not checked."""
    found: dict[tuple[str, str], Finding] = {}
    for name, image in volume.metadata.images.items():
        if files := files_of(image):
            voxels = volume.voxels[name]
            if image.is_label:
                findings = list(_of_label(name, voxels, files, declared if name == "label" else None))
            else:
                findings = [] if name == probability_map else list(_of_intensities(name, voxels))
            found |= {(finding.kind, name): finding for finding in findings}
    return found | {(finding.kind, "image"): finding for finding in _channels(volume, declared)}


def _of_label(name: str, voxels: Voxels, files: list[Path], declared: Declared | None) -> Iterator[Finding]:
    values = None if declared is None else declared.label_values
    channels = voxels.shape[0]
    if channels > 1 and len(files) == 1:
        if extension(files[0]) in PICTURES and any(piece.max() > 1 for piece in pieces_of(voxels)):
            yield Finding(
                "label of colours",
                f"{files[0]} is read as {channels} channels of colour, and not as one class for each pixel. "
                "Save it in grey, with each class's number as its value.",
                name,
            )
        elif values is not None or any(_has_layers(files[0], values_of(piece)) for piece in pieces_of(voxels)):
            yield Finding(
                "label of layers",
                f"{files[0]} has {channels} layers, and each is taken for one class whatever it holds. "
                "Export the segments as one label map, or as one channel of 0 and 1 for each.",
                name,
            )
    elif channels == 1 and values is not None and (stray := sorted(classes_in(voxels).keys() - values)):
        assert declared is not None
        yield Finding(
            "undeclared label",
            f"The label has the value{'s' * (len(stray) > 1)} {first_few(stray)}, and {declared.file} declares only "
            f"{first_few(sorted(values))}. Change the other values with tio.RemapLabels, or declare them.",
            first_few(stray),
        )


def _has_layers(file: Path, data: Array) -> bool:
    """Tell whether each channel is a label map of its own. 3D Slicer saves overlapping segments that way."""
    if extension(file) in (".nrrd", ".nhdr") and b"_Layer:=1" in text_header(file):
        return True
    return bool(data.max() > 1) and any(len(class_counts(layer[None]).keys() - {0}) > 1 for layer in data)


def _of_intensities(name: str, voxels: Voxels) -> Iterator[Finding]:
    values: Any = ()
    changing = inside = count = 0
    for piece in pieces_of(voxels):
        flat = values_of(piece).ravel("K")
        if flat.dtype.kind == "c" or len(np.unique(flat[:: 1 + len(flat) // 2048])) > _MANY:
            return
        changes = flat[1:] != flat[:-1]
        values = np.union1d(values, np.append(flat[1:][changes], flat[0]))
        if len(values) > _MANY:
            return
        # Away from the background, a scan's neighbours mostly differ and a mask's mostly agree.
        away = (flat[1:] != values[0]) & (flat[:-1] != values[0])
        changing, inside = changing + int(np.count_nonzero(changes & away)), inside + int(np.count_nonzero(away))
        count += int(np.count_nonzero(changes))
    is_noisy, is_flat = count > math.prod(voxels.shape) / 2, changing < 0.2 * inside
    if not is_noisy and np.isfinite(values).all() and 1 < len(values) <= (_MANY if is_flat else _FEW):
        yield Finding(
            "mask as intensities",
            f"{name!r} is an intensity image, and has only {len(values)} values, in regions, as a mask does. "
            f"Transforms would blur and rescale it. If it is a label map, load it as one: labels=[{name!r}], "
            f"--labels {name}, or tio.LabelMap.",
            name,
        )


def _channels(volume: Volume, declared: Declared | None) -> Iterator[Finding]:
    images = volume.metadata.images
    if declared is None or not declared.channels or "image" not in images:
        return
    own, in_all = images["image"].shape[0], sum(image.shape[0] for image in images.values() if not image.is_label)
    if declared.channels not in (own, in_all):
        yield Finding(
            UNDECLARED_CHANNELS,
            f"The image has {own} channel{'s' * (own > 1)}, and {declared.file} names {declared.channels}. "
            "Add or remove the channels' files, or correct the description.",
            str(own),
        )

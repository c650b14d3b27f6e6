"""Check a subject's images for implausible values, and for values that the dataset's description does not declare."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from patchq.core.errors import first_few
from patchq.core.records import Volume
from patchq.core.refusals import Finding
from patchq.core.voxels import Array, Voxels, values_of
from patchq.data.datasets.description import Description
from patchq.data.files.members import PICTURES, extension, text_header
from patchq.data.files.stores.array_reader import pieces_of
from patchq.data.subjects.convert import files_of
from patchq.volumes.classes import class_counts, classes_in

MASK, UNDECLARED_CHANNELS = "mask as intensities", "undeclared channels"
Found = tuple[str, Finding, Any]
"""An image's name, a finding about it, and the values that the finding is about."""

_FEW, _MANY = 8, 256  # Values in a mask.


class Declared(NamedTuple):
    """The label values and the number of channels that a description declares for every subject."""

    file: Path
    label_values: frozenset[int] | None
    channels: int | None

    @classmethod
    def by(cls, description: Description) -> Declared:
        return cls(description.file, description.label_values, description.channels)


def implausible_findings(volume: Volume, declared: Declared | None, *, seeks_masks: bool) -> Iterator[Found]:
    """Yield the findings about a volume. Images that were made in memory are not checked."""
    for name, image in volume.metadata.images.items():
        if (files := files_of(image)) and image.is_label:
            yield from _of_label(name, volume.voxels[name], files, declared if name == "label" else None)
        elif files and seeks_masks and (values := mask_values(volume.voxels[name])) and len(values) > 1:
            message = (
                f"{name!r} is an intensity image, and has only {len(values)} values, in regions, as a mask does. "
                f"Transforms would blur and rescale it. If it is a label map, load it as one: labels=[{name!r}], "
                f"--labels {name}, or tio.LabelMap."
            )
            yield name, Finding(MASK, message, name), values
    yield from (("image", finding, None) for finding in _channels(volume, declared))


def _of_label(name: str, voxels: Voxels, files: list[Path], declared: Declared | None) -> Iterator[Found]:
    values = None if declared is None else declared.label_values
    channels, kind = voxels.shape[0], extension(files[0])
    if kind in (".jpg", ".jpeg") and _has_ringing(voxels):
        message = (
            f"{files[0]} is a JPEG, whose lossy compression has put false classes around each edge. Save the label as "
            "a PNG, or put a threshold first in the transform."
        )
        yield name, Finding("lossy label", message, name), None
    elif channels > 1 and len(files) == 1:
        if kind in PICTURES and any(piece.max() > 1 for piece in pieces_of(voxels)):
            message = (
                f"{files[0]} is read as {channels} channels of colour, and not as one class for each pixel. "
                "Save it in grey, with each class's number as its value."
            )
            yield name, Finding("label of colours", message, name), None
        elif values is not None or any(_has_layers(files[0], values_of(piece)) for piece in pieces_of(voxels)):
            message = (
                f"{files[0]} has {channels} layers, and each is taken for one class whatever it holds. "
                "Export the segments as one label map, or as one channel of 0 and 1 for each."
            )
            yield name, Finding("label of layers", message, name), None
    elif channels == 1 and declared is not None and values is not None and (stray := _not_among(values, voxels)):
        message = (
            f"The label has the value{'s' * (len(stray) > 1)} {first_few(stray)}, and {declared.file} declares only "
            f"{first_few(sorted(values))}. Change the other values with tio.RemapLabels, or declare them."
        )
        yield name, Finding("undeclared label", message, first_few(stray)), stray


def _not_among(values: frozenset[int], label: Voxels) -> list[int]:
    """Return a label's classes that are not among the `values`. Its range mostly shows that there are none."""
    bounds = [bound for piece in map(values_of, pieces_of(label)) for bound in (piece.min(), piece.max())]
    is_narrow = np.isfinite(bounds).all() and float(max(bounds)) - float(min(bounds)) < len(values)
    if is_narrow and values.issuperset(range(round(float(min(bounds))), round(float(max(bounds))) + 1)):
        return []
    return sorted(classes_in(label).keys() - values)


def _has_ringing(label: Voxels) -> bool:
    """Tell whether a JPEG's values are more than a few classes that lie far apart, or 0 and 1."""
    values = np.unique(np.concatenate([np.unique(values_of(piece)) for piece in pieces_of(label)]))
    return len(values) > 2 and (len(values) > _FEW or np.diff(values).min() < 2) and values[-1] > len(values)


def _has_layers(file: Path, data: Array) -> bool:
    """Tell whether each channel is a label map of its own. 3D Slicer saves overlapping segments that way."""
    if extension(file) in (".nrrd", ".nhdr") and b"_Layer:=1" in text_header(file):
        return True
    return bool(data.max() > 1) and any(len(class_counts(layer[None]).keys() - {0}) > 1 for layer in data)


def mask_values(voxels: Voxels) -> list[float] | None:
    """Return an image's values if it has only a few, in regions, as a mask does. Otherwise return None."""
    values: Any = ()
    changing = inside = count = 0
    for piece in pieces_of(voxels):
        flat = values_of(piece).ravel("K")
        if flat.dtype.kind == "c" or len(np.unique(flat[:: 1 + len(flat) // 2048])) > _MANY:
            return None
        changes = flat[1:] != flat[:-1]
        values = np.union1d(values, np.append(flat[1:][changes], flat[0]))
        if len(values) > _MANY:
            return None
        # Away from the background, a scan's neighbours mostly differ and a mask's mostly agree.
        away = (flat[1:] != values[0]) & (flat[:-1] != values[0])
        changing, inside = changing + int(np.count_nonzero(changes & away)), inside + int(np.count_nonzero(away))
        count += int(np.count_nonzero(changes))
    is_noisy, is_flat = count > math.prod(voxels.shape) / 2, changing < 0.2 * inside
    is_mask = not is_noisy and np.isfinite(values).all() and len(values) <= (_MANY if is_flat else _FEW)
    return list(values.tolist()) if is_mask else None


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

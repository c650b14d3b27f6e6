"""Find a scan's original grid, and the steps that make it impossible to return to that grid."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torchio as tio

from patchq.adapter.reader_hook import checked_reads
from patchq.adapter.steps import (
    MarkedDeterministic,
    applies_to,
    children_of,
    is_random,
    name_of,
    random_monai_parts,
    steps_of,
)
from patchq.adapter.stores import opened, stored_images
from patchq.adapter.subjects import added_to_files, images_of, is_loaded, loads_as_usual, paths_of, shallow_copy
from patchq.files.headers import itk_header
from patchq.files.pictures import itk_misreads
from patchq.isolation.object_graph import reachable
from patchq.records import Grid, Metadata
from patchq.stats import Metrics

_MOVING = ("Flip", "Affine", "ElasticDeformation", "AffineElasticDeformation", "Swap")


def grid_of(subject: tio.Subject, name: str) -> Grid:
    """Return the grid of a subject's image, from the file's header if possible. The subject stays unloaded."""
    subject = shallow_copy(subject)
    image = images_of(subject)[name]
    if not loads_as_usual(subject):
        subject.load()
    elif name in stored_images(subject):
        _, width, height, depth = (voxels := opened(image)).shape
        return Grid((width, height, depth), voxels.affine)
    elif not is_loaded(image):
        image.path = paths_of(image)[0]  # Each further file is a channel on the same grid.
        if added_to_files(image) is not None or not _header_has_grid(image.path):
            with checked_reads(Metrics()):
                image.load()
    image = images_of(subject)[name]
    return Grid(image.spatial_shape, np.array(image.affine, np.float64))


def _header_has_grid(path: Path) -> bool:
    """Tell whether TorchIO finds the same grid in a header as in the loaded file. For one slice, it may not."""
    header = None if path.is_dir() or itk_misreads(path) else itk_header(path)
    return header is not None and header.GetDimension() >= 3 and min(header.GetSize()[:3]) > 1


def subject_in_files(transformed: Metadata) -> tio.Subject | None:
    """Return the unloaded images that a transformed subject was read from, or None if none has a path."""
    images = {
        name: (tio.LabelMap if image.is_label else tio.ScalarImage)(path, reader=image.attributes["reader"])
        for name, image in transformed.images.items()
        if (path := image.attributes.get("path"))
    }
    return tio.Subject(images) if images else None


def may_add_images(transform: Any) -> bool:
    """Tell whether a transform may give a subject an image of a new name."""
    return any(
        not type(step).__module__.startswith("torchio.")
        or step.keep is not None
        or isinstance(step, tio.Compose | tio.OneOf)
        or step.name in ("LabelsToImage", "MonaiAdapter", "Lambda")
        for step in steps_of(transform)
    )


def begins_with_copy_affine(transform: Any) -> bool:
    return any(isinstance(step, tio.CopyAffine) for step in steps_of(transform)[:1])


def warnings_for_transform(transform: Any) -> Iterator[str]:
    """Yield a warning for each random MONAI transform that a transform holds, also inside a function."""
    if (monai := sys.modules.get("monai.transforms")) is None:
        return
    for _, found in reachable("", transform, (monai.Randomizable,), (tio.Subject, tio.Image)):
        for step in random_monai_parts(found):
            yield (
                f"{name_of(step)} in the dataset's transform is random, so the model sees an augmented scan. If it "
                "moves voxels, the result is misplaced too. Give predict a dataset with the preprocessing alone."
            )


def faults_in_transform(transform: Any, names: Collection[str]) -> Iterator[str]:
    """Yield a message for each step that `predict` cannot undo on these images, with the reason and the fix."""
    if isinstance(transform, MarkedDeterministic):
        yield from faults_in_transform(transform.transform, names)
    elif isinstance(transform, tio.Compose) and transform.probability == 1:
        for child in children_of(transform):
            yield from faults_in_transform(child, names)
    elif is_random(transform):
        yield f"{name_of(transform)} is random. Give predict a dataset with the preprocessing alone."
    elif isinstance(transform, tio.Transform):
        kinds = [kind.__name__ for kind in type(transform).__mro__ if kind.__module__.startswith("torchio.")]
        if fault := _fault(kinds[0], vars(transform), names, type(transform).__name__):
            yield f"{name_of(transform)} {fault}"


def faults_in_history(history: list[Any], names: Collection[str]) -> Iterator[str]:
    """Yield the same messages for steps that have run. This also finds the steps inside users' own code."""
    return (f"{kind} {fault}" for kind, arguments in history if (fault := _fault(kind, arguments, names, kind)))


def _fault(kind: str, arguments: Mapping[str, Any], names: Collection[str], recorded_as: str) -> str | None:
    if not (moved := [name for name in names if applies_to(arguments, name)]):
        return None
    lost = "so the result could not be put back on the scan's grid."
    if kind in _MOVING:
        return f"moves the voxels and not the affine, {lost} Remove it, or use ToOrientation or Resample."
    if kind == "CopyAffine" and recorded_as != kind and arguments.get("target") not in moved:
        return f"replaces the affine of {moved[0]!r} under another name, {lost} Use tio.CopyAffine itself."
    if kind == "ToReferenceSpace" or (kind == "Resample" and arguments.get("pre_affine_name") is not None):
        return f"replaces the affine of {moved[0]!r}, {lost} Give predict images that have that affine already."
    return None

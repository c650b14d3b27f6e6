"""Find a scan's original grid, and the steps that make it impossible to return to that grid."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torchio as tio
from torchio.data.io import read_image

from patchq.core.grids import Grid
from patchq.core.machine import memory_for_one_process
from patchq.core.records import Metadata
from patchq.core.visit_log import VisitLog
from patchq.data.files.headers import itk_header
from patchq.data.files.pictures.reading import itk_misreads
from patchq.data.files.remote.downloads import on_disk
from patchq.data.files.stores.arrays import is_array_file
from patchq.data.subjects.access import (
    added_to_files,
    images_of,
    is_loaded,
    load,
    loads_as_usual,
    own_reader,
    paths_of,
    shallow_copy,
    voxels,
)
from patchq.data.subjects.monai_objects import leaves_of
from patchq.data.subjects.reader_hook import checked_reads
from patchq.transforms import monai_steps
from patchq.transforms.steps import (
    MarkedDeterministic,
    applies_to,
    children_of,
    is_deterministic,
    is_random,
    is_stock,
    name_of,
    random_monai_parts,
    steps_of,
)
from patchq.volumes.stores import opened, stored_images

_MOVING = ("Flip", "Affine", "ElasticDeformation", "AffineElasticDeformation", "Swap")
# MONAI's usual preprocessing, which leaves the voxels in place or keeps the affine true.
_PLAIN_MONAI = re.compile(
    r"(LoadImage|Ensure\w+|To(Tensor|Numpy)|CastToType|\w+Intensity\w*|\w*(Crop|Pad)\w*|Orientation|Spacing)d"
)
ONLY_PREPROCESSING = "Give predict a dataset with the preprocessing alone."


def grid_of(subject: tio.Subject, name: str) -> Grid:
    """Return the grid of a subject's image, from the file's header if possible. The subject stays unloaded."""
    subject = shallow_copy(subject)
    image = images_of(subject)[name]
    if not loads_as_usual(subject):
        subject.load()
    elif name in stored_images(subject):
        _, width, height, depth = (stored := opened(image)).shape
        return Grid((width, height, depth), stored.affine)
    elif not is_loaded(image):
        image.path = paths_of(image)[0]  # Each further file is a channel on the same grid.
        with on_disk(image.path) as file:
            if added_to_files(image) is not None or not _header_has_grid(file):
                with checked_reads(VisitLog()):
                    image.load()
            elif file is not image.path:
                image = tio.ScalarImage(file, reader=own_reader(image) or read_image)
            return Grid(image.spatial_shape, np.array(image.affine, np.float64))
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


def begins_with_copy_affine(transform: Any) -> bool:
    return any(isinstance(step, tio.CopyAffine) for step in steps_of(transform)[:1])


def loaded_voxels(subject: tio.Subject, name: str) -> torch.Tensor | None:
    """Return the voxels of one image, or None for a store that is too large. The subject stays unloaded."""
    subject = shallow_copy(subject)
    if name in stored_images(subject) and 16 * math.prod(opened(subject[name]).shape) > memory_for_one_process():
        return None
    load(subject := tio.Subject({name: subject[name]}) if loads_as_usual(subject) else subject)
    return cast(torch.Tensor, voxels(subject[name]))


def steps_that_load_arrays(subject: tio.Subject, transform: Any) -> list[Any]:
    """Return MONAI's loading steps at the start of a transform, if they may give an array other axes."""
    steps = list(itertools.takewhile(monai_steps.only_loads, _parts(transform)))
    files = (path for image in images_of(subject).values() for path in paths_of(image))
    return steps if steps and any(map(is_array_file, files)) else []


def unknown_steps(transform: Any) -> list[str]:
    """Return the names of the steps that may move voxels in a way that nothing records."""
    return [
        name_of(step)
        for step in _parts(transform)
        if not (is_stock(step) and (is_deterministic(step) or is_random(step)))
        and not (type(step).__module__.startswith("monai.") and _PLAIN_MONAI.fullmatch(type(step).__name__))
    ]


def random_steps(transform: Any) -> list[str]:
    """Return the names of TorchIO's and MONAI's random steps in a transform."""
    if isinstance(transform, MarkedDeterministic):
        return random_steps(transform.transform)
    if isinstance(transform, tio.Compose) and transform.probability == 1:
        return [name for child in children_of(transform) for name in random_steps(child)]
    if is_random(transform):
        return [name_of(transform)]
    return [name_of(part) for part in random_monai_parts(transform) if getattr(part, "prob", 1)]


def _parts(transform: Any) -> list[Any]:
    if isinstance(transform, MarkedDeterministic):
        return _parts(transform.transform)
    leaves = [] if transform is None else leaves_of(transform)
    return [part for leaf in leaves for part in (_parts(leaf) if isinstance(leaf, MarkedDeterministic) else [leaf])]


def faults_in_transform(transform: Any, names: Collection[str]) -> Iterator[str]:
    """Yield a message for each step that `predict` cannot undo on these images, with the reason and the fix."""
    for step in (step for step in _parts(transform) if isinstance(step, tio.Transform)):
        kinds = [kind.__name__ for kind in type(step).__mro__ if kind.__module__.startswith("torchio.")]
        if fault := _fault(kinds[0], vars(step), names, type(step).__name__):
            yield f"{name_of(step)} {fault}"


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

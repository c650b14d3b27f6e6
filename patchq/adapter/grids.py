"""Find a scan's original grid, and the steps that make it impossible to return to that grid."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torchio as tio

from patchq.adapter.reader_hook import checked_reads
from patchq.adapter.steps import MarkedDeterministic, children_of, is_random, name_of
from patchq.adapter.subjects import added_to_files, images_of, is_loaded, loads_as_usual, paths_of, shallow_copy
from patchq.errors import SubjectError, error_like
from patchq.files.headers import itk_header
from patchq.records import Grid, ImageMetadata
from patchq.stats import Metrics

_MOVING = ("Flip", "Affine", "ElasticDeformation", "AffineElasticDeformation", "Swap")


def grid_of(subject: tio.Subject, name: str) -> Grid:
    """Return the grid of a subject's image, from the file's header if possible. The subject stays unloaded."""
    subject = shallow_copy(subject)
    if name not in (images := images_of(subject)):
        raise missing_image(name, images)
    if not loads_as_usual(subject):
        subject.load()
    elif not is_loaded(image := images[name]):
        image.path = paths_of(image)[0]  # Each further file is a channel on the same grid.
        if added_to_files(image) is not None or image.path.is_dir() or itk_header(image.path) is None:
            with checked_reads(Metrics()):
                image.load()
    return Grid(images[name].spatial_shape, np.array(images[name].affine, np.float64))


def grid_in_file(image: ImageMetadata) -> Grid | None:
    """Return the grid of the file that a transformed image was read from, or None if it has no path."""
    if not (path := image.attributes.get("path")):
        return None
    return grid_of(tio.Subject(image=tio.ScalarImage(path, reader=image.attributes["reader"])), "image")


def missing_image(name: str, images: Mapping[str, Any]) -> SubjectError:
    return error_like(SubjectError, KeyError, f"It has no image {name!r}, only {list(images)}. Set image_name.")


def image_on(grid: Grid, data: torch.Tensor, *, is_label: bool) -> tio.Image:
    return (tio.LabelMap if is_label else tio.ScalarImage)(tensor=data, affine=grid.affine)


def faults_in_transform(transform: Any, image_name: str) -> Iterator[str]:
    """Yield a message for each step that `predict` cannot undo, with the reason and the fix."""
    if isinstance(transform, MarkedDeterministic):
        yield from faults_in_transform(transform.transform, image_name)
    elif isinstance(transform, tio.Compose) and transform.probability == 1:
        for child in children_of(transform):
            yield from faults_in_transform(child, image_name)
    elif is_random(transform):
        yield f"{name_of(transform)} is random. Give predict a dataset with the preprocessing alone."
    elif isinstance(transform, tio.Transform):
        kinds = [kind.__name__ for kind in type(transform).__mro__ if kind.__module__.startswith("torchio.")]
        if fault := _fault(kinds[0], vars(transform), image_name):
            yield f"{name_of(transform)} {fault}"


def faults_in_history(history: list[Any], image_name: str) -> Iterator[str]:
    """Yield the same messages for steps that have run. This also finds the steps inside users' own code."""
    return (f"{kind} {fault}" for kind, arguments in history if (fault := _fault(kind, arguments, image_name)))


def _fault(kind: str, arguments: Mapping[str, Any], image_name: str) -> str | None:
    include, exclude = arguments.get("include"), arguments.get("exclude")
    if (include is not None and image_name not in include) or image_name in (exclude or ()):
        return None
    lost = "so the result could not be put back on the scan's grid."
    if kind in _MOVING:
        return f"moves the voxels and not the affine, {lost} Remove it, or use ToOrientation or Resample."
    if kind == "CopyAffine" and arguments.get("target") != image_name:
        return f"replaces the affine of {image_name!r}, {lost} Use CopyAffine({image_name!r})."
    if kind == "ToReferenceSpace" or (kind == "Resample" and arguments.get("pre_affine_name") is not None):
        return f"replaces the affine of {image_name!r}, {lost} Give predict images that have that affine already."
    return None

"""Explain why two images of a subject lie in different spaces, and give the fix that keeps the label correct.

`CopyAffine` trusts the voxels and replaces the header, and `Resample` trusts the header. Each one ruins the label where
the other is right, so the fix depends on the cause.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from patchq.core.grids import agree, corners
from patchq.core.records import ImageMetadata, Volume
from patchq.core.voxels import Array, Voxels, dimensions, tensor_of
from patchq.data.files.geometry import conflicting_forms
from patchq.data.files.stores.array_reader import boxes_of
from patchq.data.subjects.convert import files_of


class _ComparedImage(NamedTuple):
    """One of the two images that are compared."""

    name: str
    image: ImageMetadata
    voxels: Voxels

    @property
    def shape(self) -> tuple[int, ...]:
        return self.image.shape[1:]

    @property
    def affine(self) -> Array:
        return self.image.affine

    @property
    def blankness(self) -> int:
        """How much geometry the image lacks: 2 if saved from a bare array, 1 if it has only a spacing, or else 0."""
        axes = np.abs(self.affine[:3, :3])
        if self.affine[:3, 3].any() or (axes != np.diag(axes.diagonal())).any():
            return 0
        return 2 if (axes.diagonal() == 1).all() else 1

    def conflicting_forms(self) -> list[Array]:
        """Return the file's qform and sform, if they disagree and the image still lies where one of them says."""
        forms = [form for file in files_of(self.image)[:1] for form in conflicting_forms(file, self.shape)]
        return forms if any(agree(self.shape, form, self.affine) for form in forms) else []


def explain_mismatch(volume: Volume, first: str, second: str) -> str:
    sides = (_ComparedImage(name, volume.metadata.images[name], volume.voxels[name]) for name in (first, second))
    scan, other = sorted(sides, key=lambda side: side.image.is_label)
    if scan.shape == other.shape:
        gap = np.abs(scan.affine - other.affine)
        bases, axes = np.linalg.norm(gap[:3, 3]), gap[:3, :3].max()
        of_axes = f", and their axes differ by {axes:.3g} mm a voxel" if axes else ""
        facts = f"The origins of {first!r} and {second!r} are {bases:.2g} mm apart{of_axes}."
        return f"{facts} {_wrong_header(scan, other) or _other_grid(scan, other)}"
    facts = f"{scan.name!r} is {dimensions(scan.shape)} and {other.name!r} is {dimensions(other.shape)}."
    return f"{facts} {_lost_geometry(scan, other) or _other_grid(scan, other)}"


def _wrong_header(scan: _ComparedImage, other: _ComparedImage) -> str | None:
    """For two images of one shape, return the reason to think that their voxels match, or None."""
    if agree(scan.shape, scan.affine, other.affine):
        return f"That is only rounding. {_add('CopyAffine', scan)}"
    for one, two in ((scan, other), (other, scan)):
        if any(agree(one.shape, form, two.affine) for form in one.conflicting_forms()):
            return (
                f"The qform and the sform of {files_of(one.image)[0]} disagree, and {two.name!r} has the one that "
                f"TorchIO does not read, so the voxels match. {_add('CopyAffine', scan)}"
            )
    blank, placed = sorted((other, scan), key=lambda side: -side.blankness)
    if blank.blankness == 0 or _cover_same_box(scan, other):
        return None
    if blank.blankness == placed.blankness:
        return "Neither has a position of its own. If the one was made on the other's voxels, as is likely: " + _add(
            "CopyAffine", scan
        )
    return f"{blank.name!r} has no geometry, as if it was saved from a bare array. {_add('CopyAffine', placed)}"


def _lost_geometry(scan: _ComparedImage, other: _ComparedImage) -> str | None:
    """For two images of different shapes, return the reason why no transform can align them, or None."""
    blank, placed = sorted((other, scan), key=lambda side: -side.blankness)
    is_transposed = sorted(scan.shape) == sorted(other.shape)
    if not blank.blankness or _cover_same_box(scan, other) or (placed.blankness and not is_transposed):
        return None
    order = " Its axes seem to be in another order, as between SimpleITK's arrays and nibabel's." * is_transposed
    return (
        f"{blank.name!r} has no geometry, so no transform can place it.{order} "
        f"Save it again with the shape and the affine of {placed.name!r}."
    )


def _other_grid(scan: _ComparedImage, other: _ComparedImage) -> str:
    for side in (scan, other):
        if side.conflicting_forms():
            return (
                f"The qform and the sform of {files_of(side.image)[0]} disagree, so its place is in doubt. "
                "Save it with the right one as both, and check again."
            )
    inside, what = _share_inside(other, scan), "foreground" if other.image.is_label else "voxels"
    if inside == 0 or (other.image.is_label and inside < 0.5):
        return (
            f"Only {inside:.0%} of the {what} of {other.name!r} lies within {scan.name!r}, so resampling would lose "
            "it. Check that the files are of one scan, and then fix the header or register them."
        )
    if other.image.is_label and inside < 1:
        return (
            f"They are on different grids, and {1 - inside:.2%} of the foreground lies outside {scan.name!r}. "
            f"If they match in a viewer: {_add('Resample', other)}"
        )
    return f"They are on different grids. If they match in a viewer: {_add('Resample', scan)}"


def _add(transform: str, target: _ComparedImage) -> str:
    return f"Add tio.{transform}({target.name!r}) to the transform."


def _cover_same_box(one: _ComparedImage, other: _ComparedImage) -> bool:
    """Tell whether two images cover the same part of the world to within a voxel, which is never an accident."""
    ours, theirs = (corners(side.shape, side.affine) for side in (one, other))
    gap = np.abs([ours.min(0) - theirs.min(0), ours.max(0) - theirs.max(0)]).max()
    return bool(gap <= 0.51 * max(np.linalg.norm(side.affine[:3, :3], axis=0).max() for side in (one, other)))


def _share_inside(one: _ComparedImage, other: _ComparedImage) -> float:
    """Return the share of `one` that lies inside `other`. For a label, only its foreground counts."""
    to_other, inside, total = np.linalg.pinv(other.affine) @ one.affine, 0, 0
    step = 1 if one.image.is_label else 1 + one.shape[0] // 16
    for start, size in boxes_of(one.voxels):
        data = tensor_of(one.voxels, start, (one.image.shape[0], *size)) if one.image.is_label else None
        for plane in range(-start[0] % step, size[0], step):
            mask = np.ones(size[1:], bool) if data is None else (data[:, plane] != 0).any(0).numpy()
            places = np.argwhere(mask) @ to_other[:3, 1:3].T + to_other[:3] @ [start[0] + plane, *start[1:], 1]
            inside += int(((places >= -0.5) & (places <= np.subtract(other.shape, 0.5))).all(axis=1).sum())
            total += len(places)
    return inside / total if total else 1

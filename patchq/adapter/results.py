"""Make the images that `predict` yields.

TorchIO saves a NIfTI file with one affine, and without its shear. Viewers would then show the result beside a scan
whose sform is another matrix, or is sheared. So the result of such a scan saves itself with the scan's own matrices.
"""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
import torchio as tio

from patchq.files.geometry import Forms, agree
from patchq.files.members import extension
from patchq.records import Grid


class _KeepsForms:
    """The `save` method of an image that has its scan's qform and sform. Checkpoints may hold its pickle."""

    scan: tuple[Grid, Forms] | None = None

    def save(self: Any, path: str | Path, squeeze: bool | None = None) -> None:
        (shape, affine), forms = self.scan or (((), self.affine), None)
        is_nifti = extension(Path(path)) in (".nii", ".hdr", ".img")
        if forms is None or not is_nifti or shape != self.spatial_shape or not agree(shape, affine, self.affine):
            warnings.warn(
                f"{path} is saved without the scan's sform or shear, so viewers may show it in another place. To "
                "keep them, save the result as NIfTI, before any spatial transform.",
                stacklevel=2,
            )
            return tio.Image.save(self, path, squeeze)  # type: ignore[no-any-return]
        data = np.moveaxis(self.numpy(), 0, -1)
        file = nibabel.Nifti1Image(data[..., 0] if len(self.data) == 1 else data[..., None, :], None, dtype=data.dtype)
        file.header.set_intent("none" if len(self.data) == 1 else "vector")
        file.header.set_xyzt_units("mm")
        file.set_qform(forms.qform, forms.qform_code)
        file.set_sform(forms.sform, forms.sform_code)
        nibabel.save(file, path)


class LabelMapWithForms(_KeepsForms, tio.LabelMap):  # type: ignore[misc]
    """A label map that is saved with its scan's qform and sform."""


class ScalarImageWithForms(_KeepsForms, tio.ScalarImage):  # type: ignore[misc]
    """An image that is saved with its scan's qform and sform."""


def image_on(grid: Grid, forms: Forms | None, data: torch.Tensor) -> tio.Image:
    """Return a result as an image. Integers are labels."""
    if forms is None:
        return (tio.ScalarImage if data.is_floating_point() else tio.LabelMap)(tensor=data, affine=grid.affine)
    image = (ScalarImageWithForms if data.is_floating_point() else LabelMapWithForms)(tensor=data, affine=grid.affine)
    image.scan = grid, forms
    return image

"""Make the images that `predict` yields.

They are TorchIO's images with another `save`, since TorchIO's own may lose classes or misplace them.
"""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch
import torchio as tio

from patchq.core.grids import Grid, agree
from patchq.core.pickles import held_in_pickles
from patchq.data.files.geometry import Forms, forms_to_keep
from patchq.data.files.members import NIFTI, extension
from patchq.prediction.saving import save


class _KeepsForms:
    """The `save` method of a result."""

    scan: tuple[Grid, Forms] | None = None
    """The scan's grid with its qform and sform, if one affine without shear cannot say all that they do."""

    def save(self: Any, path: str | Path, squeeze: bool | None = None) -> None:
        (shape, affine), forms = self.scan or (((), self.affine), None)
        if shape != self.spatial_shape or not agree(shape, affine, self.affine):
            forms = forms_to_keep(self.spatial_shape, self.affine, [])
        save(self.data, self.affine, forms, Path(path).expanduser(), squeeze)
        if (
            forms is not None
            and extension(Path(path)) not in NIFTI
            and not agree(self.spatial_shape, forms.sform, self.affine)
        ):
            warnings.warn(
                f"{path} is saved without the scan's sform or shear. It lies where TorchIO reads the scan, but some "
                "viewers show the scan in another place. To keep both of its matrices, save the result as NIfTI.",
                stacklevel=2,
            )


@held_in_pickles
class LabelMapWithForms(_KeepsForms, tio.LabelMap):  # type: ignore[misc]
    """A label map that is saved with all its classes, and with its scan's qform and sform."""


@held_in_pickles
class ScalarImageWithForms(_KeepsForms, tio.ScalarImage):  # type: ignore[misc]
    """An image that is saved with its scan's qform and sform."""


def image_on(grid: Grid, forms: Forms | None, data: torch.Tensor) -> tio.Image:
    """Return a result as an image. Integers are labels."""
    image = (ScalarImageWithForms if data.is_floating_point() else LabelMapWithForms)(tensor=data, affine=grid.affine)
    image.scan = None if forms is None else (grid, forms)
    return image

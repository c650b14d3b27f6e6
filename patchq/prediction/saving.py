"""Save an image so that the file holds the same values in the same place, or refuse to save it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk
import torch
from torchio.data import io

from patchq.core.errors import ArgumentError, described
from patchq.core.grids import agree
from patchq.core.voxels import Array
from patchq.data.files.geometry import Forms
from patchq.data.files.members import NIFTI, PICTURES, extension, has_plain_name
from patchq.data.files.reading import read_scan

_PICTURE_DTYPES = (np.uint8, np.uint16, np.int16, np.float32)  # BMP has the first, PNG two, and TIFF all.
_WITH_CHANNELS = (".nrrd", ".nhdr", ".mha", ".mhd", ".h5", ".hdf5", ".vtk")
_FIX = "Save it as NIfTI (.nii.gz), which holds any result."


def save(data: torch.Tensor, affine: Array, forms: Forms | None, path: Path, squeeze: bool | None) -> None:
    """Save (C, W, H, D) voxels. `forms` are the matrices for a NIfTI file, if the affine is not enough."""
    kind, voxels = extension(path), data.numpy()
    channels_last = np.moveaxis(voxels, 0, -1)
    if not has_plain_name(path.absolute()):  # ITK would abort the process.
        raise ArgumentError(f"The name {str(path)!r} is not valid UTF-8. Choose another name.")
    if kind in NIFTI and forms is not None:
        _save_with_forms(channels_last, forms, path)
    elif kind in NIFTI and "".join(path.suffixes[-2:]).endswith((kind, f"{kind}.gz")):  # ITK may refuse capitals.
        io.write_image(data, affine, path, squeeze)
    elif kind in (".mgz", ".mgh"):
        narrowed = _narrowed(channels_last, path, np.uint8, np.int16, np.int32, np.float32)
        nibabel.save(nibabel.MGHImage(narrowed[..., 0] if len(data) == 1 else narrowed, affine), path)
    elif kind in (".npy", ".npz"):
        with open(path, "wb") as file:
            (np.save if kind == ".npy" else np.savez_compressed)(file, voxels[0] if len(data) == 1 else voxels)
    elif kind in (".jpg", ".jpeg"):
        raise ArgumentError(f"{path} is not saved, since JPEG is lossy and would change the values. Save it as PNG.")
    else:
        _save_and_compare(voxels, affine, path, squeeze)


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yield a path to write to. After the block, that file takes the place of `path`, with any files beside it."""
    with tempfile.TemporaryDirectory(prefix=".patchq-", dir=path.parent) as folder:
        yield (draft := Path(folder, path.name))
        for file in sorted(Path(folder).iterdir(), key=draft.__eq__):  # The file itself comes last.
            with open(file, "rb+") as opened:
                os.fsync(opened)
            os.replace(file, path.with_name(file.name))


def _save_with_forms(voxels: Array, forms: Forms, path: Path) -> None:
    is_single = voxels.shape[-1] == 1
    file = nibabel.Nifti1Image(voxels[..., 0] if is_single else voxels[..., None, :], None, dtype=voxels.dtype)
    file.header.set_intent("none" if is_single else "vector")
    file.header.set_xyzt_units("mm")
    file.set_qform(forms.qform, forms.qform_code)
    file.set_sform(forms.sform, forms.sform_code)
    nibabel.save(file, path)


def _narrowed(voxels: Array, path: Path, *dtypes: type) -> Array:
    """Return the voxels in the first of a format's `dtypes` that holds them all."""
    for dtype in [voxels.dtype] if voxels.dtype in dtypes else dtypes:
        with np.errstate(invalid="ignore"):
            if np.array_equal(narrow := voxels.astype(dtype), voxels, equal_nan=True):
                return narrow
    raise ArgumentError(
        f"{path} is not saved, since its format has at most {np.dtype(dtypes[-1])} values, and the result has "
        f"{voxels.dtype} values from {voxels.min():g} to {voxels.max():g}. {_FIX}"
    )


def _save_and_compare(voxels: Array, affine: Array, path: Path, squeeze: bool | None) -> None:
    """Let ITK write a file, and keep it only if it reads the same. Its writers drop what their format cannot hold."""
    is_picture = (kind := extension(path)) in PICTURES
    if is_picture:
        voxels = _narrowed(voxels, path, *_PICTURE_DTYPES[: {".bmp": 1, ".png": 2}.get(kind)])
    if kind in (".png", ".bmp") and voxels.shape[3] > 1:
        raise ArgumentError(
            f"{path} is not saved, since its format is 2D and the result has {voxels.shape[3]} slices. {_FIX}"
        )
    if len(voxels) > 1 and not (is_picture or kind in _WITH_CHANNELS):
        raise ArgumentError(f"{path} is not saved, since its format cannot hold {len(voxels)} channels. {_FIX}")
    with written_whole(path) as draft:
        try:
            image = io.nib_to_sitk(voxels, affine, force_3d=not (is_picture if squeeze is None else squeeze))
            # Compressing a small DICOM file corrupts the process's memory.
            sitk.WriteImage(image, str(draft), is_picture or kind in _WITH_CHANNELS)
            found, found_affine = read_scan(draft)
        except Exception as error:  # Each writer fails in its own way.
            cause = described(error).splitlines()[-1]
            raise ArgumentError(f"{path} cannot be written in this format ({cause}). {_FIX}") from error
        if not np.array_equal(found.numpy(), voxels, equal_nan=True):
            raise ArgumentError(
                f"{path} is not saved, since its format would change the values or the channels. {_FIX}"
            )
        if not (is_picture or image.GetDimension() == 2 or agree(voxels.shape[1:], affine, found_affine)):
            raise ArgumentError(
                f"{path} is not saved, since its format would lose the orientation or the shear. {_FIX}"
            )

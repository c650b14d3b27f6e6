"""Choose how a file is read. A new format is added here, and its ending in members.py."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchio.data import io

from patchq.core.pickles import held_in_pickles
from patchq.core.refusals import refuse
from patchq.data.files.dicom.reading import read_dicom
from patchq.data.files.integrity import verify
from patchq.data.files.members import PICTURES, extension, is_shadowed, members, name_for_itk, with_plain_names
from patchq.data.files.nifti import read_nifti, require_readable_scaling
from patchq.data.files.packed import read_packed
from patchq.data.files.pictures.reading import picture_in, read_picture
from patchq.data.files.remote.downloads import on_disk
from patchq.data.files.remote.urls import Url
from patchq.data.files.stores.arrays import is_array_file, is_zarr
from patchq.data.files.streams import verify_checksums


def needs_our_reader(path: Path) -> bool:
    """Tell whether TorchIO alone would misread a file, so that its image needs `read_scan` outside a queue too."""
    return extension(path) in PICTURES or isinstance(path, Url)


@held_in_pickles
def read_scan(path: Path) -> tuple[torch.Tensor, Any]:
    """Read a file as TorchIO does, but a picture's voxels as nnU-Net does."""
    if isinstance(path, Url):
        with on_disk(path) as file:
            return read_scan(file)
    if (picture := picture_in(path := Path(path))) is None:
        with name_for_itk(path) as name:
            data, affine = io.read_image(name)
        return data[None] if data.ndim == 3 else data, affine  # TorchIO would take a side of 3 voxels for colours.
    x, y, z = picture.spacing or (1.0, 1.0, 1.0)
    return torch.from_numpy(read_picture(path, picture)), np.diag([-x, -y, z, 1])


def is_array(path: Path) -> bool:
    """Tell whether a path is an array that exists, and that only an `ArrayReader` can read."""
    return is_array_file(path) and (is_zarr(path) or path.is_file())


def require_readable(path: Path) -> None:
    """Refuse a scan that is cut short, or that would be misread. This looks only at its header and its size."""
    if not path.is_dir():
        verify(path)
    require_readable_scaling(path)


def read_checked(path: Path, *, own_readers: bool) -> tuple[torch.Tensor, Any]:
    """Read a file as TorchIO does, but without its known mistakes, and with its checksums verified."""
    if (series := read_dicom(path)) is not None:
        data, affine = io.sitk_to_nib(series, keepdim=True)
        return torch.as_tensor(io.check_uint_to_int(data)), affine
    if is_shadowed(path):
        verify_checksums(path)  # Here, so that an error names the file and not its link.
        with with_plain_names(files := members(path), always=True) as links:
            return read_checked(links[files.index(path)], own_readers=own_readers)
    if own_readers and (found := read_nifti(path)) is not None:
        return torch.from_numpy(io.check_uint_to_int(found[0])), found[1]
    if own_readers and (packed := read_packed(path)) is not None:
        return torch.from_numpy(io.check_uint_to_int(packed[0])), io.get_ras_affine_from_sitk(packed[1])
    verify_checksums(path)
    if (picture := picture_in(path)) is not None and len(picture.layout.shape) == 4:
        for doubt in picture.doubts:
            refuse("ambiguous", f"{path} {doubt}")
    return read_scan(path)


def states_spacing(path: Path, affine: Any) -> bool | None:
    """Tell whether a picture or an array has a spacing of its own. Return None for a format that always has one."""
    if (picture := picture_in(path)) is not None:
        return picture.spacing is not None
    return not np.array_equal(affine, np.eye(4)) if is_array_file(path) else None

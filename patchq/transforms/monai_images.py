"""Give a subject's images the axes, the affine and the range of values that MONAI's own loader would give them."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchio as tio

from patchq.core.errors import SubjectError
from patchq.data.files.headers import itk_header
from patchq.data.files.members import PICTURES, Stamp, extension, stamps
from patchq.data.files.remote.downloads import on_disk
from patchq.data.files.stores.array_reader import ArrayReader
from patchq.data.files.stores.arrays import is_array_file
from patchq.data.subjects import access

SPATIAL = ("monai.transforms.spatial", "monai.transforms.croppad")
"""The modules of the steps that move voxels."""
_SOURCE = "patchq_source"  # The key in a MetaTensor's metadata for the name of the image that it was made from.
_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16)
_ADD_CHANNELS = "Add EnsureChannelFirstd for it, after LoadImaged and before any spatial step."


class MonaiImages:
    """Converts one subject to MONAI's dictionary and back. A picture has two spatial axes there."""

    def __init__(self, subject: tio.Subject) -> None:
        self._subject, self._images = subject, access.images_of(subject)
        flat = [image for image in self._images.values() if access.voxels(image).shape[3] == 1]
        files = [path for image in flat for path in access.paths_of(image)[:1]]
        is_slice = any(
            kind == "Crop" and any(np.ravel(given["cropping"])[4:]) for kind, given in subject.applied_transforms
        )
        self.is_2d = len(flat) == len(self._images) and not is_slice and any(map(_has_two_axes, files))
        # TorchIO takes a picture's axes for LPS, and MONAI for RAS.
        is_picture = self.is_2d and any(extension(path) in PICTURES for path in files)
        self._world = np.diag([-1.0, -1, 1, 1]) if is_picture else np.eye(4)
        self._loaded: set[str] = set()
        self._as_stored: dict[str, tuple[torch.Size, int | None]] = {}
        """The images that still have their file's axes, each with its shape and its channel axis."""

    def dictionary(self) -> dict[str, Any]:
        """Return the subject with its channels first. Labels are widened, so that -1 does not become 255."""
        from monai.data import MetaTensor

        data = dict(self._subject.items())
        for name, image in self._images.items():
            voxels = access.voxels(image)
            wide = torch.promote_types(voxels.dtype, torch.int32 if access.is_label(image) else torch.float32)
            voxels = (voxels[..., 0] if self.is_2d else voxels).to(wide, copy=True)
            meta = {"original_channel_dim": 0, "filename_or_obj": image["path"], _SOURCE: name}
            data[name] = MetaTensor(voxels, torch.tensor(self._world @ image.affine), meta)
        return data

    def load(self, step: Any, data: dict[str, Any]) -> None:
        """Do what `LoadImaged` does after it has read the files: leave the axes as they are stored."""
        reader = step._loader.readers[-1]
        is_reversed = getattr(reader, "reverse_indexing", None) is (type(reader).__name__ == "ITKReader")
        if getattr(reader, "converter", None) is not None or is_reversed:
            raise SubjectError(
                f"LoadImaged has a {type(reader).__name__} that converts or transposes the image, and patchq reads "
                "the files itself. Do that in a step of its own, or give the tio.Image a reader."
            )
        said = (getattr(one, "channel_dim", None) for one in step._loader.readers)
        axis = next((one for one in said if isinstance(one, int)), None)
        for name in filter(self._images.__contains__, step.keys):
            self._loaded.add(name)
            self._store(name, data, axis)
            if step._loader.ensure_channel_first:
                self._put_channels_first(name, data)

    def ensure_channel_first(self, step: Any, data: dict[str, Any]) -> None:
        """Do what `EnsureChannelFirstd` does. An image that has its channels first already stays as it is."""
        axis = step.adjuster.input_channel_dim
        for name in filter(self._images.__contains__, step.keys):
            if isinstance(axis, int) and (self.is_stored(name) or self._is_array_as_stored(name, data)):
                self._as_stored[name] = data[name].shape, axis
            self._put_channels_first(name, data)

    def before(self, step: Any, data: dict[str, Any]) -> None:
        """Prepare for any other step. Users' functions get the floats that they were written for."""
        module, names = type(step).__module__, getattr(step, "keys", self._images)
        if module.startswith(SPATIAL):
            for name in (name for name in names if name in self._as_stored):
                raise SubjectError(
                    f"{name!r} does not have its channels first, so {type(step).__name__} would take its first axis "
                    f"for them. {_ADD_CHANNELS}"
                )
        if not module.startswith("monai.") or "Lambda" in type(step).__name__:
            for name in (name for name in self._loaded if name in names and name in data):
                data[name] = data[name].float() if data[name].dtype == torch.int32 else data[name]

    def after(self, data: dict[str, Any]) -> None:
        """Notice the images that a step has given other axes."""
        self._as_stored = {
            name: stored for name, stored in self._as_stored.items() if np.shape(data.get(name, ())) == stored[0]
        }

    def is_stored(self, name: str) -> bool:
        return name in self._as_stored

    def subject(self, data: dict[str, Any]) -> tio.Subject:
        from monai.data import MetaTensor

        for name in list(self._as_stored):
            self._put_channels_first(name, data)
        items, axes = dict(data), 3 if self.is_2d else 4
        for name, value in data.items():
            if isinstance(value, MetaTensor) and value.pending_operations:
                raise SubjectError(
                    f"MONAI has left lazy steps on {name!r} undone. Put them in a Compose with lazy=True."
                )
            if isinstance(value, MetaTensor) and (name in self._images or value.ndim in (axes, 4)):
                like = self._images.get(name if name in self._images else value.meta.get(_SOURCE, ""))
                items[name] = self._image(name, value, like)
        return access.assemble(type(self._subject), items, access.attributes_of(self._subject))

    def _image(self, name: str, value: Any, like: tio.Image | None) -> tio.Image:
        voxels, affine = value.as_tensor().cpu(), value.affine.cpu().numpy().astype(np.float64)
        if self.is_2d and voxels.ndim == 3:
            voxels = voxels[..., None]
        if voxels.ndim != 4:
            raise SubjectError(
                f"The MONAI transform gives {name!r} the shape {tuple(value.shape)}, and it needs a channel axis and "
                f"{'two' if self.is_2d else 'three'} more. Remove the step that adds or drops an axis."
            )
        if len(affine) == 3:
            affine = np.insert(np.insert(affine, 2, 0, axis=1), 2, [0, 0, 1, 0], axis=0)
        if like is None:
            return tio.ScalarImage(tensor=voxels, affine=self._world @ affine)
        dtype = access.voxels(like).dtype
        if voxels.dtype == torch.int32 and dtype in _NARROW and _fits(voxels, dtype):
            voxels = voxels.to(dtype)
        return access.assemble(type(like), {**like, "data": voxels, "affine": self._world @ affine}, vars(like))

    def _store(self, name: str, data: dict[str, Any], said: int | None) -> None:
        """Give an image its file's axes. MONAI stacks several files as channels, and has a file's channels last."""
        image, value = self._images[name], data[name]
        if name in self._as_stored or len(access.paths_of(image)) > 1:
            return
        if self._is_array_as_stored(name, data):
            if not (axis := said):
                return
        elif len(value) == 1:
            data[name], axis = _with_voxels(value, value.as_tensor()[0]), None
        else:
            data[name], axis = _with_voxels(value, value.as_tensor().movedim(0, -1)), -1
        self._as_stored[name] = data[name].shape, axis

    def _is_array_as_stored(self, name: str, data: dict[str, Any]) -> bool:
        """Tell whether an image is a whole array whose first stored axis was taken for its channels."""
        image = self._images[name]
        reader, files = access.own_reader(image) or ArrayReader(), access.paths_of(image)
        is_array = len(files) == 1 and is_array_file(files[0]) and isinstance(reader, ArrayReader)
        if not is_array or reader.channels_last:
            return False
        with on_disk(files[0]) as file:
            return bool(tuple(reader.open(file).shape) == np.shape(data.get(name, ())))

    def _put_channels_first(self, name: str, data: dict[str, Any]) -> None:
        if name in self._as_stored:
            (_, axis), voxels = self._as_stored.pop(name), data[name].as_tensor()
            data[name] = _with_voxels(data[name], voxels[None] if axis is None else voxels.movedim(axis, 0))


def _fits(voxels: torch.Tensor, dtype: torch.dtype) -> bool:
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return not voxels.numel() or all(low <= bound <= high for bound in map(int, torch.aminmax(voxels)))


def _with_voxels(value: Any, voxels: torch.Tensor) -> Any:
    return type(value)(voxels, meta=value.meta, applied_operations=value.applied_operations)


def _has_two_axes(path: Path) -> bool:
    if extension(path) in PICTURES:
        return True
    with on_disk(path) as file:
        return os.path.isfile(file) and _header_has_two_axes(file, stamps(file))


@functools.lru_cache(maxsize=1 << 16)
def _header_has_two_axes(path: Path, _version: tuple[Stamp, ...]) -> bool:
    return (header := itk_header(path)) is not None and header.GetDimension() == 2

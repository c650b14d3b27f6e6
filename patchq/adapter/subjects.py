"""How TorchIO's subjects and images are put together inside.

They are dicts whose items are mirrored as attributes. Their constructors check files and their transforms copy
whole volumes, so the hot paths build them from here instead.
"""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchio as tio
from torchio.data.io import read_image

from patchq.errors import SubjectError, error_like

HISTORY = "applied_transforms"
STOCK_IMAGES = (tio.ScalarImage, tio.LabelMap, tio.Image)


def require_subject(value: Any, maker: str) -> tio.Subject:
    if not isinstance(value, tio.Subject):
        raise error_like(SubjectError, TypeError, f"{maker} must return a tio.Subject, not a {type(value).__name__}.")
    return value


def images_of(subject: tio.Subject) -> dict[str, tio.Image]:
    return {name: value for name, value in subject.items() if isinstance(value, tio.Image)}


def paths_of(image: tio.Image) -> list[Path]:
    return [] if image.path is None else [image.path] if isinstance(image.path, Path) else list(image.path)


def lazy_image(kind: Any, path: Path | list[Path]) -> tio.Image:
    """An image whose files need not exist yet. Older TorchIO has no way to skip that check."""
    image = kind(os.sep)
    image.path = path
    image.update(path=str(path), stem=tio.utils.get_stem(path))
    return image


def voxels(image: tio.Image) -> Any:
    """A loaded image's data, with none of TorchIO's checks."""
    return dict.__getitem__(image, "data")


def is_loaded(image: tio.Image) -> bool:
    return bool(image._loaded)


def loads_as_usual(subject: tio.Subject) -> bool:
    """Whether no class in `subject` has its own way to load."""
    return type(subject).load is tio.Subject.load and all(
        type(image).load is tio.Image.load and type(image).read_and_check is tio.Image.read_and_check
        for image in images_of(subject).values()
    )


def load(subject: tio.Subject) -> None:
    """`subject.load()`, leaving the voxels in the file's memory order. Reordering them costs a third more."""
    if loads_as_usual(subject):
        for image in images_of(subject).values():
            if not is_loaded(image) and isinstance(image.path, Path):
                data, affine = image.read_and_check(image.path)
                image.set_data(data)
                image.affine = affine
                image._loaded = True
    subject.load()


def make_contiguous(subject: tio.Subject) -> None:
    for image in images_of(subject).values():
        if is_loaded(image):
            image["data"] = contiguous(voxels(image))


def contiguous(data: torch.Tensor) -> torch.Tensor:
    if data.is_contiguous():
        return data
    if data.stride(1) != 1 or data.numel() < 1 << 20:
        return data.contiguous()
    # From a file's order. A few planes at a time stay in the processor's cache.
    out = torch.empty(data.shape, dtype=data.dtype)
    for j in range(0, data.shape[2], 4):
        out[:, :, j : j + 4] = data[:, :, j : j + 4]
    return out


def assemble(kind: Any, items: Mapping[str, Any], attributes: Mapping[str, Any]) -> Any:
    """A subject or an image of class `kind`, without its constructor."""
    made = kind.__new__(kind)
    dict.update(made, items)
    vars(made).update({**items, **attributes} if issubclass(kind, tio.Subject) else attributes)
    return made


def extras_of(subject: tio.Subject) -> dict[str, Any]:
    """The attributes that are not items, history included. A deleted image lingers among them: drop it."""
    return {k: v for k, v in vars(subject).items() if k not in subject and not isinstance(v, tio.Image)}


def with_voxels(subject: tio.Subject, convert: Callable[[Any], Any] = lambda data: data) -> tio.Subject:
    """A shallow copy whose loaded images hold `convert(data)`."""
    items = dict(subject.items())
    for name, image in images_of(subject).items():
        fields = {**image, "data": convert(voxels(image))} if is_loaded(image) else {**image}
        items[name] = assemble(type(image), fields, vars(image))
    return assemble(type(subject), items, extras_of(subject))


def detached(subject: tio.Subject, convert: Callable[[Any], Any]) -> tio.Subject:
    """A deep copy whose images hold `convert(data)`."""
    loaded = [voxels(image) for image in images_of(subject).values() if is_loaded(image)]
    return copy.deepcopy(with_voxels(subject), {id(data): convert(data) for data in loaded})


def patch_template(image: tio.Image) -> tuple[dict[str, Any], dict[str, Any]]:
    """The items and attributes that TorchIO's `Crop` gives a patch of `image`, voxels and affine aside."""
    keys: Any = image if _crop_habits()[0] or type(image) not in STOCK_IMAGES else ("path", "stem", "type")
    items = {"data": None, "affine": None} | {key: image[key] for key in keys if key not in ("data", "affine")}
    return items, {**vars(image), "reader": read_image}


def crop_record(cropping: tuple[int, ...]) -> tuple[str, dict[str, Any]]:
    """The history entry of a sampler's `Crop`."""
    return "Crop", {**_crop_habits()[1], "cropping": cropping}


def history_entry(transform: tio.Transform) -> tuple[str, dict[str, Any]]:
    """What `transform` would add to a history if it ran."""
    return transform.name, transform._get_reproducing_arguments()


@functools.cache
def _crop_habits() -> tuple[bool, dict[str, Any]]:
    """Whether this TorchIO's `Crop` keeps an image's extra items, and what it records."""
    image = tio.ScalarImage(tensor=np.zeros((1, 1, 1, 1), np.float32), extra=1)
    with torch.random.fork_rng(devices=[]):
        cropped = tio.Crop(0)(tio.Subject(image=image))
    return "extra" in cropped["image"], cropped.applied_transforms[-1][1]

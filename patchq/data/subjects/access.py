"""Build and take apart TorchIO's subjects and images.

Both are dicts whose items are also attributes. Their constructors check files, and TorchIO's transforms copy whole
volumes. So the code that must be fast uses the functions here.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchio as tio
from torchio.data.io import read_image

from patchq.core.errors import SubjectError, error_like
from patchq.core.voxels import contiguous
from patchq.data.files.reading import needs_our_reader, read_scan
from patchq.data.files.remote.urls import was_a_url
from patchq.data.subjects.history import shared_arrays
from patchq.data.subjects.readers import Reader

HISTORY = "applied_transforms"
STOCK_IMAGES = (tio.ScalarImage, tio.LabelMap, tio.Image)

_IMAGE_FIELDS = ("data", "affine", "path", "stem", "type", "reader", "check_nans", "_loaded")


class ImageFacts(NamedTuple):
    """Everything that decides what an image holds, except the contents of its files."""

    keys: list[Any]
    path: str
    settings: tuple[Any, ...]
    contents: list[Any] | None
    """The voxels and the affine, if the image is loaded."""
    extras: list[tuple[Any, Any]]
    """The items and attributes that the user has added."""


def torchio_version() -> str:
    return str(tio.__version__)


def torchio_release() -> tuple[int, ...]:
    """Return the major and minor numbers of TorchIO's version."""
    return tuple(map(int, torchio_version().split(".")[:2]))


def new_subject(items: Mapping[str, Any]) -> tio.Subject:
    return tio.Subject(items)


def lazy_image(path: Path | list[Path], *, is_label: bool, reader: Any = None) -> tio.Image:
    """Make an image whose files need not exist yet. Older TorchIO has no option to skip that check."""
    paths = path if isinstance(path, list) else [path]
    reader = reader or (read_scan if any(map(needs_our_reader, paths)) else read_image)
    image = (tio.LabelMap if is_label else tio.ScalarImage)(os.sep, reader=reader)
    image.path = path
    image.update(path=str(path), stem=tio.utils.get_stem(path))
    return image


def require_subject(value: Any, maker: str) -> tio.Subject:
    if not isinstance(value, tio.Subject):
        raise error_like(SubjectError, TypeError, f"{maker} must return a tio.Subject, not a {type(value).__name__}.")
    return value


def images_of(subject: tio.Subject) -> dict[str, tio.Image]:
    return {name: value for name, value in subject.items() if isinstance(value, tio.Image)}


def paths_of(image: tio.Image) -> list[Path]:
    return [] if image.path is None else [image.path] if isinstance(image.path, Path) else list(image.path)


def voxels(image: tio.Image) -> Any:
    """Return a loaded image's data, with none of TorchIO's checks."""
    return dict.__getitem__(image, "data")


def is_loaded(image: tio.Image) -> bool:
    return bool(image._loaded)


def own_reader(image: tio.Image) -> Any:
    """Return the reader that the user gave an image, or None."""
    is_stock = image.reader is read_image or image.reader is read_scan
    return None if is_stock or isinstance(image.reader, Reader) else image.reader


def added_to_files(image: tio.Image) -> Reader | None:
    """Return the reader that `load_subjects` gave an image, or None."""
    return image.reader if isinstance(image.reader, Reader) else None


def is_label(image: tio.Image) -> bool:
    return bool(image["type"] == tio.LABEL)


def fix_for_missing(image: tio.Image) -> str:
    unlabelled = ' If the subject has no label, pass missing="zeros" to load_subjects.'
    if any(map(was_a_url, paths_of(image))):
        return "TorchIO takes a URL for a path on this machine. List such subjects with patchq.load_subjects."
    return "Restore it, or drop the subject." + unlabelled * is_label(image)


def is_reserved(name: str) -> bool:
    """Tell whether an item of this name would hide something that a subject needs."""
    return name in (HISTORY, tio.LOCATION) or callable(getattr(tio.Subject, name, None))


def facts_of(image: tio.Image) -> ImageFacts:
    added = added_to_files(image)
    return ImageFacts(
        list(image),
        image["path"],
        (image["type"], image.check_nans, *([] if added is None else [added.zeros, added.spacing])),
        [image["data"], image["affine"]] if is_loaded(image) else None,
        [item for item in (*image.items(), *vars(image).items()) if item[0] not in _IMAGE_FIELDS],
    )


def loads_as_usual(subject: tio.Subject) -> bool:
    """Tell whether a subject and all its images load with TorchIO's own methods."""
    return type(subject).load is tio.Subject.load and all(
        type(image).load is tio.Image.load and type(image).read_and_check is tio.Image.read_and_check
        for image in images_of(subject).values()
    )


def is_stock(subject: tio.Subject) -> bool:
    """Tell whether loading and copying a subject runs none of the user's code."""
    return type(subject) is tio.Subject and all(
        (type(value) in STOCK_IMAGES and own_reader(value) is None) or type(value) in (str, int, float)
        for value in subject.values()
    )


def read_file(image: tio.Image, path: Path) -> tuple[Any, Any]:
    """Return the voxels and the affine in one of an image's files."""
    data, affine = image.read_and_check(path)
    return data, affine


def load(subject: tio.Subject) -> None:
    """Load a subject, and leave its voxels in the file's memory order. Reordering them would cost a third more."""
    if loads_as_usual(subject):
        for image in images_of(subject).values():
            if not is_loaded(image) and isinstance(image.path, Path):
                data, affine = read_file(image, image.path)
                image.set_data(data)
                image.affine = affine
                image._loaded = True
    subject.load()


def make_contiguous(subject: tio.Subject) -> None:
    for image in images_of(subject).values():
        if is_loaded(image):
            image["data"] = contiguous(voxels(image))


def assemble(kind: Any, items: Mapping[str, Any], attributes: Mapping[str, Any]) -> Any:
    """Build a subject or an image of class `kind` without calling its constructor."""
    made = kind.__new__(kind)
    dict.update(made, items)
    vars(made).update({**items, **attributes} if issubclass(kind, tio.Subject) else attributes)
    return made


def attributes_of(subject: tio.Subject) -> dict[str, Any]:
    """Return the attributes that are not items, with the history. Deleted images linger there, and are left out."""
    return {k: v for k, v in vars(subject).items() if k not in subject and not isinstance(v, tio.Image)}


def image_attributes(image: tio.Image) -> dict[str, Any]:
    """Return an image's attributes without its reader, which is code. `stock_image` rebuilds the image."""
    return {name: value for name, value in vars(image).items() if name != "reader"}


def stock_image(kind: Any, items: Mapping[str, Any], attributes: Mapping[str, Any]) -> tio.Image:
    return assemble(kind, items, {**attributes, "reader": read_image})


def python_classes_in(subject: tio.Subject) -> list[Any]:
    """Return TorchIO's own subject and image classes, followed by the classes that `subject` uses."""
    return [tio.Subject, *STOCK_IMAGES, type(subject), *map(type, images_of(subject).values())]


def only_images(subject: tio.Subject, source: tio.Subject) -> tio.Subject:
    """Return only what TorchIO's transforms have made from `source`: the images and the added history."""
    history = subject.applied_transforms[len(source.applied_transforms) :]
    return assemble(tio.Subject, images_of(subject), {HISTORY: history})


def shallow_copy(subject: tio.Subject) -> tio.Subject:
    """Return a subject with new image objects. They share their voxels and other values with the old ones."""
    items = dict(subject.items())
    for name, image in images_of(subject).items():
        items[name] = assemble(type(image), {**image}, vars(image))
    return assemble(type(subject), items, attributes_of(subject))


def with_voxels(subject: tio.Subject, tensors: Mapping[str, torch.Tensor], affine: Any = None) -> tio.Subject:
    """Return a subject whose images have these voxels, and this affine if one is given. It has its own history."""
    items = dict(subject.items())
    for name, data in tensors.items():
        changes = {"data": data} if affine is None else {"data": data, "affine": affine.copy()}
        items[name] = assemble(type(subject[name]), {**subject[name], **changes}, vars(subject[name]))
    return assemble(type(subject), items, {**attributes_of(subject), HISTORY: list(subject.applied_transforms)})


def deep_copy(subject: tio.Subject, convert: Callable[[torch.Tensor], torch.Tensor] | None = None) -> tio.Subject:
    """Copy a subject. The copy shares the large arrays in the history, and the voxels unless `convert` is given."""
    loaded = [voxels(image) for image in images_of(subject).values() if is_loaded(image)]
    kept = {id(array): array for array in shared_arrays(subject.applied_transforms)}
    kept |= {id(data): data if convert is None else convert(data) for data in loaded}
    return copy.deepcopy(shallow_copy(subject), kept)


def history_entry(transform: tio.Transform) -> tuple[str, dict[str, Any]]:
    """Return the entry that `transform` would add to a history if it ran."""
    return transform.name, transform._get_reproducing_arguments()

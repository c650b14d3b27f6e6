"""Convert between TorchIO's subjects and patchq's own records."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchio as tio
from torchio.data.io import read_image

from patchq.core.pickles import held_in_pickles
from patchq.core.records import ImageMetadata, Metadata, Patch, Volume
from patchq.core.voxels import Array, ArrayVoxels, Layout, Triple, Voxels, padding_for, tensor_of
from patchq.data.files.remote.urls import Url
from patchq.data.subjects import access
from patchq.data.subjects.access import HISTORY, assemble, attributes_of, history_entry, images_of, voxels
from patchq.data.subjects.history import with_shared_arrays


def volume_of(subject: tio.Subject, instead: Mapping[str, Voxels] | None = None) -> Volume:
    """Return a loaded subject as a `Volume` that shares its values and voxels. `instead` replaces some voxels."""
    arrays: dict[str, Voxels] = {name: ArrayVoxels.of(voxels(image)) for name, image in images_of(subject).items()}
    arrays.update(instead or {})
    return Volume(metadata_of(subject, {name: (data.shape, data.dtype) for name, data in arrays.items()}), arrays)


def metadata_of(
    subject: tio.Subject, layouts: Mapping[str, Layout], cut_from: tuple[int, ...] | None = None
) -> Metadata:
    """Return everything in a subject except its voxels. `layouts` gives each image's shape and dtype."""
    items = dict(subject.items())
    for name, (shape, dtype) in layouts.items():
        image = items[name]
        own = {**image, "data": None}, {**vars(image)}
        items[name] = ImageMetadata(shape, dtype, image["affine"], image["type"] == tio.LABEL, type(image), *own)
    attributes = attributes_of(subject)
    history = with_shared_arrays(attributes.pop(HISTORY))
    return Metadata(type(subject), items, attributes, history, cut_from)


def subject_of(metadata: Metadata, data: Mapping[str, Any], start: Triple | None = None) -> tio.Subject:
    """Build a subject that holds `data` and shares the values in `metadata`. For a crop, pass its `start`."""
    items, history = dict(metadata.items), list(metadata.history)
    for name, image in metadata.images.items():
        moved = {} if start is None else {"affine": _moved(image.affine, start)}
        items[name] = assemble(image.kind, {**image.items, "data": data[name], **moved}, image.attributes)
    if start is not None:
        items[tio.LOCATION] = torch.from_numpy(np.array(box_of(metadata, start), np.int64))
        history.append(_crop_entry(metadata, start))
    return assemble(metadata.kind, items, {**metadata.attributes, HISTORY: history})


def whole_subject(volume: Volume) -> tio.Subject:
    """Build a subject for users' code. It shares its voxels with the volume, and nothing else."""
    return access.deep_copy(
        subject_of(volume.metadata, {name: tensor_of(data) for name, data in volume.voxels.items()})
    )


def box_of(crops: Metadata, start: Triple) -> tuple[int, ...]:
    """Return a crop's `location`."""
    (i, j, k), (_, di, dj, dk) = start, next(iter(crops.images.values())).shape
    return i, j, k, i + di, j + dj, k + dk


def location_of(patch: Patch) -> list[int] | None:
    """Return a patch's `location` in its volume, or None if the patch has none."""
    if patch.start is not None:
        return list(box_of(patch.metadata, patch.start))
    location = patch.metadata.items.get(tio.LOCATION)
    return None if location is None else list(location.tolist())


def stem_of(metadata: Metadata) -> str:
    """Return the name of the first image's first file, without its ending. An image in memory gives ""."""
    stem = next(iter(metadata.images.values())).items["stem"]
    return str(stem[0] if isinstance(stem, list) else stem)


def files_of(image: ImageMetadata) -> list[Path]:
    """Return the files that an image was read from. An image that was made in memory has none."""
    path = image.attributes.get("path")
    return [] if path is None else [path] if isinstance(path, Path) else list(path)


def crops_of(volume: Metadata, size: Triple, fills: Mapping[str, tuple[float, ...]]) -> Metadata:
    """Return the metadata that all patches of this `size` share, as a TorchIO sampler would give it.

    A smaller volume is padded first. An image is padded with zeros, or with its `fills`: one value, or one for each
    channel.
    """
    items, history = {**volume.items, tio.LOCATION: None}, volume.history
    for name, image in volume.images.items():
        keeps_extras = _crop_behaviour()[0] or image.kind not in access.STOCK_IMAGES
        kept = image.items if keeps_extras else {key: image.items[key] for key in ("path", "stem", "type")}
        own, attributes = {"data": None, "affine": image.affine, **kept}, {**image.attributes, "reader": read_image}
        shape = image.shape[1:]
        items[name] = ImageMetadata(
            (image.shape[0], *size), image.dtype, image.affine, image.is_label, image.kind, own, attributes
        )
    if any(padding := [n for pair in padding_for(shape, size) for n in pair]):
        history = [*history, *map(history_entry, _pads(tuple(padding), fills))]
    return Metadata(volume.kind, items, volume.attributes, history, shape)


def with_values_of(source: tio.Subject, stored: Volume) -> Volume:
    """Combine stored images with the other values that their source has now. It undoes `access.only_images`."""
    attributes = attributes_of(source)
    history = with_shared_arrays(attributes.pop(HISTORY)) + stored.metadata.history
    items = dict(source.items()) | stored.metadata.items
    return Volume(Metadata(type(source), items, attributes, history), stored.voxels)


def with_paths_of(source: tio.Subject, stored: Volume, then: Mapping[str, str]) -> Volume:
    """Give stored images the paths that their sources have now. `then` has the paths from when they were stored."""
    now = images_of(source)
    has_urls = any(isinstance(path, Url) for image in now.values() for path in access.paths_of(image))
    if not has_urls and all(image["path"] == then.get(name, image["path"]) for name, image in now.items()):
        return stored
    items = dict(stored.metadata.items)
    for name, image in stored.metadata.images.items():
        # A transform may have kept a copy under another name.
        if known := [now[key] for key in (name, *now) if key in now and then[key] == image.items["path"]]:
            own = {key: known[0][key] for key in ("path", "stem")}
            attributes = {**image.attributes, "path": known[0].path}
            items[name] = replace(image, items={**image.items, **own}, attributes=attributes)
    return stored._replace(metadata=replace(stored.metadata, items=items))


def with_item(volume: Volume, name: str, value: Any) -> Volume:
    """Return the volume with one more item, unless it already has an item of that name."""
    if name in volume.metadata.items:
        return volume
    return volume._replace(metadata=replace(volume.metadata, items={**volume.metadata.items, name: value}))


def in_same_space(one: ImageMetadata, other: ImageMetadata) -> bool:
    """Tell whether two images of one shape agree in their affines, by TorchIO's tolerances."""
    first, second = (tio.ScalarImage(tensor=np.zeros((1, 1, 1, 1), np.uint8), affine=i.affine) for i in (one, other))
    try:
        tio.Subject(first=first, second=second).check_consistent_space()
    except RuntimeError:
        return False
    return True


@held_in_pickles
@dataclass(frozen=True)
class ChannelFloors:
    """A `padding_mode` that raises each channel to at least its value."""

    values: tuple[float, ...]

    def __call__(self, line: Array, widths: Any, axis: int, options: Any) -> None:
        if axis == 0:  # NumPy calls this for every line along every axis. Those along the first hold the channels.
            line[...] = np.maximum(line, self.values)


def _pads(padding: tuple[int, ...], fills: Mapping[str, tuple[float, ...]]) -> list[tio.Transform]:
    """Return steps that pad every image with 0, and then pad some images again with their `fills`.

    One `Pad` for each value would be simpler. It could not be inverted, because TorchIO's inverse of a `Pad` crops
    every image.
    """
    steps = [tio.Pad(padding)]
    for values in filter(any, dict.fromkeys(fills.values())):
        names = [name for name in fills if fills[name] == values]
        steps += [tio.Crop(padding, include=names), tio.Pad(padding, padding_mode=min(values), include=names)]
        if len(set(values)) > 1:  # TorchIO pads all channels alike. These values are the channels' minima.
            steps.append(tio.Pad(0, padding_mode=ChannelFloors(values), include=names))
    return steps


def _moved(affine: Array, start: Triple) -> Array:
    moved = affine.copy()
    moved[:3, 3] += affine[:3, :3].dot(start)
    return moved


def _crop_entry(crops: Metadata, start: Triple) -> tuple[str, dict[str, Any]]:
    """Return the entry that a sampler's `Crop` adds to a patch's history."""
    assert crops.cut_from is not None
    box = box_of(crops, start)
    cropping = tuple(max(n, 0) for axis in range(3) for n in (box[axis], crops.cut_from[axis] - box[3 + axis]))
    return "Crop", {**_crop_behaviour()[1], "cropping": cropping}


@functools.cache
def _crop_behaviour() -> tuple[bool, dict[str, Any]]:
    """Return whether this TorchIO's `Crop` keeps an image's extra items, and the arguments that it records."""
    image = tio.ScalarImage(tensor=np.zeros((1, 1, 1, 1), np.float32), extra=1)
    with torch.random.fork_rng(devices=[]):
        cropped = tio.Crop(0)(tio.Subject(image=image))
    return "extra" in cropped["image"], cropped.applied_transforms[-1][1]

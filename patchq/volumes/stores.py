"""Find a subject's images that stay in their stores, and are read box by box."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch

from patchq.core.records import Volume
from patchq.data.files import watching
from patchq.data.files.members import extension
from patchq.data.files.remote.downloads import is_downloaded
from patchq.data.files.remote.urls import Url
from patchq.data.files.stores.array_reader import ArrayReader, StoredVoxels
from patchq.data.files.stores.axes import channels_seem_last, leaving_channels_to_a_step, refuse_channels_last
from patchq.data.files.stores.raw_nifti import NiftiVoxels, raw_nifti
from patchq.data.subjects import Image, Subject, access
from patchq.data.subjects.base_dataset import BaseDataset
from patchq.data.subjects.convert import volume_of
from patchq.transforms.kernels.deferred import PatchDemand
from patchq.transforms.plan import TransformPlan
from patchq.transforms.steps import MarkedDeterministic, name_of


def stored_images(subject: Subject | None) -> dict[str, Image]:
    """Return the images that an `ArrayReader` has yet to read. A subclass with its own `__call__` does not count."""
    images = {} if subject is None else access.images_of(subject)
    unread = {name: one for name, one in images.items() if not access.is_loaded(one)}
    arrays = {name: one for name, one in unread.items() if type(one.reader).__call__ is ArrayReader.__call__}
    return {name: one for name, one in arrays.items() if not any(map(is_downloaded, access.paths_of(one)))}


def opened(image: Image) -> StoredVoxels:
    for path in (paths := access.paths_of(image)):
        if not isinstance(path, Url):  # That would list a whole store, however large.
            watching.note(path)
    return StoredVoxels(image.reader, paths)


def reading_for(base: BaseDataset) -> contextlib.AbstractContextManager[None]:
    """Return the context to load a dataset's subjects in. One of its MONAI steps may say where the channels are."""
    return leaving_channels_to_a_step() if _names_channel_axis(base.transform) else contextlib.nullcontext()


def _names_channel_axis(step: Any) -> bool:
    held = getattr(step, "__dict__", {})
    if "adjuster" in held:
        return isinstance(getattr(step.adjuster, "input_channel_dim", None), int)
    if "_loader" in held:
        return any(isinstance(getattr(one, "channel_dim", None), int) for one in getattr(step._loader, "readers", ()))
    inner = [step.transform] if isinstance(step, MarkedDeterministic) else held.get("transforms")
    return isinstance(inner, list | tuple) and any(map(_names_channel_axis, inner))


def why_read_whole(subject: Subject, plan: TransformPlan) -> str | None:
    """Return why a subject's `stored_images` cannot be read box by box, with the fix. Return None if they can.

    Only a queue has a sampler and a patch_transform, so the fixes for `predict` differ.
    """
    images, patch_plan = stored_images(subject).values(), plan.patch_plan
    if not plan.base.stock:
        fix = "move that work to patch_transform" if patch_plan else "do that work in the model"
        return f"{plan.base.getter_name} loads it. Use a tio.SubjectsDataset, and {fix}"
    if names := ", ".join(map(name_of, plan.steps)):
        fix = "Give predict a dataset without one, and normalise each window in the model"
        return f"the dataset has a transform. {f'Move {names} to patch_transform' if patch_plan else fix}"
    if patch_plan and not patch_plan.knows_sampler:
        return "the sampler is a class of your own. Use one of TorchIO's samplers, or patchq.ForegroundSampler"
    if not access.loads_as_usual(subject):
        return "its class loads images in its own way. Use TorchIO's classes, and override ArrayReader.open"
    if any(image.check_nans for image in images):
        return "check_nans is set. Leave it unset"
    if any(extension(path) == ".npz" for image in images for path in access.paths_of(image)):
        return "a .npz file cannot be read in pieces. Save it as .npy"
    return None


def raw_files(
    subject: Subject | None, plan: TransformPlan, demand: PatchDemand, followed: str | None
) -> dict[str, NiftiVoxels]:
    """Open the images that are best read box by box. There are none unless all are in uncompressed NIfTI files.

    An image that the sampler may follow is left out, since that needs all of it.
    """
    if subject is None or plan.steps or not (plan.patch_plan and plan.patch_plan.reads_only_the_patch):
        return {}
    opened = {}
    for name, image in access.images_of(subject).items():
        is_plain = not (access.is_loaded(image) or access.own_reader(image) or access.added_to_files(image))
        paths = [path for path in access.paths_of(image) if is_plain and not isinstance(path, Url)]
        if len(paths) != 1 or len(access.paths_of(image)) != 1 or (voxels := raw_nifti(paths[0])) is None:
            return {}
        if (access.is_label(image) and voxels.dtype.is_floating_point) or voxels.layout.dtype.name == "uint64":
            return {}  # Its values may need rounding, or may not fit.
        is_followed = demand.follows_an_image and (name == followed or access.is_label(image))
        if not is_followed and 2 * demand.patches * math.prod(demand.size[1:]) <= math.prod(voxels.shape[2:]):
            watching.note(paths[0])
            opened[name] = voxels
    loads_plainly = plan.base.stock and access.loads_as_usual(subject) and access.torchio_release() <= (1, 2)
    return opened if loads_plainly and not any(one.check_nans for one in access.images_of(subject).values()) else {}


def volume_in_stores(subject: Subject, stored: Mapping[str, StoredVoxels | NiftiVoxels]) -> Volume:
    """Return a subject as a volume with these voxels. Its other images are loaded.

    An array that states no spacing lies on the grid of an array of its shape that does, as a mask on its scan's.
    """
    subject = access.shallow_copy(subject)
    grids = {voxels.shape[1:]: voxels.affine for voxels in reversed([*stored.values()]) if voxels.has_geometry}
    shapes = {voxels.shape[1:] for voxels in stored.values()}
    for name, voxels in stored.items():
        if (
            isinstance(voxels, StoredVoxels)
            and voxels.shape[:3] in shapes - {voxels.shape[1:]}
            and not channels_seem_last(voxels.shape)
        ):
            refuse_channels_last(voxels.paths[0], voxels.shape)  # Only the other images' shape shows it.
        subject[name].set_data(torch.zeros(1, 1, 1, 1, device="cpu"))
        affine = (voxels.affine if voxels.has_geometry else grids.get(voxels.shape[1:], voxels.affine)).copy()
        subject[name].affine, subject[name]._loaded = affine, True
    access.load(subject)
    return volume_of(subject, stored)

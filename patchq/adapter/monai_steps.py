"""Run MONAI's dictionary transforms on a subject. MONAI is imported only if the user has given us its objects."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torchio as tio

from patchq.adapter import subjects
from patchq.errors import SubjectError

_SOURCE = "patchq_source"  # The key in a MetaTensor's metadata for the name of the image that it was made from.

_CROPPER_FIX = (
    "The queue's sampler cuts the patches. Remove it, and pass sampler=patchq.ForegroundSampler(spatial_size, "
    "foreground=pos / (pos + neg)) or a TorchIO sampler, with samples_per_volume=num_samples."
)
DATASET_FIX = "Pass tio.SubjectsDataset(patchq.load_subjects(your list of dicts), transform=your transform)."


def monai_kinds(thing: Any) -> set[str]:
    """Return the names of MONAI's classes among an object's class and its bases."""
    if "monai" not in sys.modules:
        return set()
    return {kind.__name__ for kind in type(thing).__mro__ if kind.__module__.startswith("monai.")}


def _leaves(step: Any) -> list[Any]:
    if isinstance(step, tio.Compose) or "Compose" in monai_kinds(step):
        return [leaf for child in step.transforms for leaf in _leaves(child)]
    return [step]


def takes_dicts(step: Any) -> bool:
    """Tell whether a step is one of MONAI's dictionary transforms, or a `Compose` of MONAI's that holds one."""
    return bool(monai_kinds(step)) and any("MapTransform" in monai_kinds(leaf) for leaf in _leaves(step))


def misplaced_objects(sampler: Any, transforms: list[Any]) -> Iterator[str]:
    """Yield a message for each of MONAI's croppers that a queue cannot use."""
    if "Transform" in (kinds := monai_kinds(sampler)) or "Randomizable" in kinds:
        yield f"The sampler is MONAI's {type(sampler).__name__}. {_CROPPER_FIX}"
    for leaf in (leaf for transform in transforms for leaf in _leaves(transform)):
        if "MultiSampleTrait" in monai_kinds(leaf):
            yield f"MONAI's {type(leaf).__name__} makes several patches from one subject. {_CROPPER_FIX}"


def gives_dicts(dataset: Any) -> bool:
    """Tell whether a dataset is one of MONAI's, with nothing in it that could make a subject."""
    if "Dataset" not in monai_kinds(dataset) or not isinstance(data := getattr(dataset, "data", None), list | tuple):
        return False
    steps = [] if dataset.transform is None else _leaves(dataset.transform)
    return all(type(case) is dict for case in data) and all(type(one).__module__.startswith("monai.") for one in steps)


def call(step: Any, subject: Any) -> Any:
    """Call a step on a subject, through a dictionary if the step needs one."""
    if not (takes_dicts(step) and isinstance(subject, tio.Subject)):
        try:
            return step(subject)
        except Exception as error:
            if not (type(step).__module__.startswith("monai.transforms") and isinstance(subject, tio.Subject)):
                raise
            raise SubjectError(
                f"MONAI's {type(step).__name__} failed on a subject ({error}). Use dictionary transforms, whose names "
                "end in d, so that the image and the label move together."
            ) from error
    from monai.data import get_track_meta, set_track_meta

    subjects.load(subject := subjects.shallow_copy(subject))
    data, was_tracking = {**subject, **_tensors_of(subject)}, get_track_meta()
    set_track_meta(True)
    try:
        return _subject_of(_run(step, data), subject)
    finally:
        set_track_meta(was_tracking)


def _tensors_of(subject: tio.Subject) -> dict[str, Any]:
    """Return the images as MONAI's loader would give them, with the channels first. Labels keep their dtype."""
    from monai.data import MetaTensor

    tensors = {}
    for name, image in subjects.images_of(subject).items():
        data = subjects.voxels(image)
        data = data.to(
            data.dtype if subjects.is_label(image) else torch.promote_types(data.dtype, torch.float32), copy=True
        )
        meta = {"original_channel_dim": 0, "filename_or_obj": image["path"], _SOURCE: name}
        tensors[name] = MetaTensor(data, torch.tensor(image.affine), meta)
    return tensors


def _run(step: Any, data: dict[str, Any]) -> dict[str, Any]:
    """Run a transform. A plain `Compose` runs step by step, so that a step cannot lose the affines for the next."""
    from monai.data import MetaTensor
    from monai.transforms import Compose

    if _has_been_done(step):
        return data
    if type(step) is Compose and step.lazy is False and not any(getattr(one, "lazy", False) for one in _leaves(step)):
        for child in step.transforms:
            data = _run(child, data)
        return data
    if type(step) is Compose:  # Its lazy steps share one resampling.
        result = step(
            dict(data), start=next((n for n, one in enumerate(step.transforms) if not _has_been_done(one)), 0)
        )
    else:
        result = step(dict(data))
    if not isinstance(result, Mapping):
        raise SubjectError(f"MONAI's {type(step).__name__} gave a {type(result).__name__}. {_CROPPER_FIX}")
    result = dict(result)
    for name, before in data.items():
        if isinstance(before, MetaTensor) and name in result and not isinstance(after := result[name], MetaTensor):
            if np.shape(after)[1:] != before.shape[1:]:
                raise SubjectError(
                    f"{type(step).__name__} changes the shape of {name!r} and drops its affine. Return a MetaTensor."
                )
            result[name] = MetaTensor(after.copy() if isinstance(after, np.ndarray) else after, meta=before.meta)
    return result


def _has_been_done(step: Any) -> bool:
    """Tell whether a step only loads the images or puts their channels first."""
    return type(step).__module__.startswith("monai.") and type(step).__name__ in ("LoadImaged", "EnsureChannelFirstd")


def _subject_of(data: dict[str, Any], before: tio.Subject) -> tio.Subject:
    from monai.data import MetaTensor

    images, items = subjects.images_of(before), dict(data)
    for name, value in data.items():
        if isinstance(value, MetaTensor) and value.pending_operations:
            raise SubjectError(f"MONAI has left lazy steps on {name!r} undone. Put them in a Compose with lazy=True.")
        if isinstance(value, MetaTensor) and (name in images or value.ndim == 4):
            if value.ndim != 4:
                raise SubjectError(
                    f"The MONAI transform gives {name!r} the shape {tuple(value.shape)}, and a subject's images have "
                    "a channel axis and three more. Remove the step that adds or drops an axis."
                )
            like = images.get(name if name in images else value.meta.get(_SOURCE, ""))
            made = {"data": value.as_tensor().cpu(), "affine": value.affine.cpu().numpy().astype(np.float64)}
            if like is None:
                items[name] = tio.ScalarImage(tensor=made["data"], affine=made["affine"])
            else:
                items[name] = subjects.assemble(type(like), {**like, **made}, vars(like))
    return subjects.assemble(type(before), items, subjects.attributes_of(before))

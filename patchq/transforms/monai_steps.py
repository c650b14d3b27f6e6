"""Run MONAI's dictionary transforms on a subject. MONAI is imported only if the user has given us its objects."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torchio as tio

from patchq.core.errors import SubjectError, described
from patchq.core.isolation.object_graph import reachable
from patchq.core.refusals import refuse
from patchq.data.subjects import access
from patchq.data.subjects.monai_objects import leaves_of, monai_kinds
from patchq.transforms.monai_images import SPATIAL, MonaiImages

_CROPPER_FIX = (
    "The queue's sampler cuts the patches. Remove it, and pass sampler=patchq.ForegroundSampler(spatial_size, "
    "foreground=pos / (pos + neg)) or a TorchIO sampler, with samples_per_volume=num_samples."
)


def _kinds_in(step: Any) -> set[str]:
    return {kind for leaf in leaves_of(step) for kind in monai_kinds(leaf)}


def takes_dicts(step: Any) -> bool:
    """Tell whether a step is one of MONAI's dictionary transforms, or a `Compose` of MONAI's that holds one."""
    return bool(monai_kinds(step)) and "MapTransform" in _kinds_in(step)


def misplaced_objects(sampler: Any, transforms: list[Any]) -> Iterator[str]:
    """Yield a message for each of MONAI's croppers that a queue cannot use."""
    if "Transform" in (kinds := monai_kinds(sampler)) or "Randomizable" in kinds:
        yield f"The sampler is MONAI's {type(sampler).__name__}. {_CROPPER_FIX}"
    for leaf in (leaf for transform in transforms for leaf in leaves_of(transform)):
        if "MultiSampleTrait" in monai_kinds(leaf):
            yield f"MONAI's {type(leaf).__name__} makes several patches from one subject. {_CROPPER_FIX}"


def call(step: Any, subject: Any) -> Any:
    """Call a step on a subject, through a dictionary if the step needs one."""
    if not (takes_dicts(step) and isinstance(subject, tio.Subject)):
        if isinstance(step, tio.Lambda) and isinstance(subject, tio.Subject):
            _require_one_draw(step, subject)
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

    access.load(subject := access.shallow_copy(subject))
    images, was_tracking = MonaiImages(subject), get_track_meta()
    set_track_meta(True)
    try:
        return images.subject(_run(step, images.dictionary(), images))
    except Exception as error:
        if not images.is_2d or isinstance(error, SubjectError):
            raise
        raise SubjectError(
            f"MONAI's {type(step).__name__} failed on a 2D picture ({described(error.__cause__ or error)}). As in "
            "MONAI, a picture has two spatial axes, so give each step two sizes and not three."
        ) from error
    finally:
        set_track_meta(was_tracking)


def _require_one_draw(step: tio.Lambda, subject: tio.Subject) -> None:
    """Refuse a random spatial transform that `tio.Lambda` calls for each image in turn."""
    if "monai" in sys.modules and len(access.images_of(subject)) > 1 and (name := _random_move_in(step)):
        refuse(
            "random step",
            f"tio.Lambda calls MONAI's {name} for each image in turn, so the images would no longer match. Use its "
            "dictionary form, whose name ends in d, without tio.Lambda.",
        )


@functools.lru_cache(maxsize=16)  # It is asked for each patch.
def _random_move_in(step: tio.Lambda) -> str | None:
    from monai.transforms import Randomizable

    held = reachable("", step.function, (Randomizable,), (tio.Subject, tio.Image))
    kinds = (type(leaf) for _, found in held for leaf in leaves_of(found) if isinstance(leaf, Randomizable))
    return next((kind.__name__ for kind in kinds if kind.__module__.startswith(SPATIAL)), None)


def _run(step: Any, data: dict[str, Any], images: MonaiImages) -> dict[str, Any]:
    """Run a transform. A plain `Compose` runs step by step, so that a step cannot lose the affines for the next."""
    from monai.data import MetaTensor
    from monai.transforms import Compose

    if only_loads(step):
        (images.load if type(step).__name__ == "LoadImaged" else images.ensure_channel_first)(step, data)
        return data
    if type(step) is Compose:
        is_lazy = step.lazy is not False or any(getattr(one, "lazy", False) for one in leaves_of(step))
        # Lazy steps share one resampling, so they run together.
        lazy = (n for n, child in enumerate(step.transforms) if is_lazy and "LazyTrait" in _kinds_in(child))
        loading = (n for n, child in enumerate(step.transforms, 1) if any(map(only_loads, leaves_of(child))))
        start = max([next(lazy, len(step.transforms)), *loading])
        for child in step.transforms[:start]:
            data = _run(child, data, images)
        if start == len(step.transforms):
            return data
        images.before(step.transforms[start], data)
        result = step(dict(data), start=start)
    else:
        images.before(step, data)
        result = step(dict(data))
    if not isinstance(result, Mapping):
        raise SubjectError(f"MONAI's {type(step).__name__} gave a {type(result).__name__}. {_CROPPER_FIX}")
    result = dict(result)
    for name, before in data.items():
        if isinstance(before, MetaTensor) and name in result and not isinstance(after := result[name], MetaTensor):
            if np.shape(after)[1:] != before.shape[1:] and not images.is_stored(name):
                raise SubjectError(
                    f"{type(step).__name__} changes the shape of {name!r} and drops its affine. Return a MetaTensor."
                )
            result[name] = MetaTensor(after.copy() if isinstance(after, np.ndarray) else after, meta=before.meta)
    images.after(result)
    return result


def only_loads(step: Any) -> bool:
    """Tell whether a step only loads the images or puts their channels first."""
    return type(step).__module__.startswith("monai.") and type(step).__name__ in ("LoadImaged", "EnsureChannelFirstd")

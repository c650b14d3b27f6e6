"""Run `patch_transform` on one patch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torchio as tio

from patchq.core.voxels import copied
from patchq.data.subjects import access
from patchq.data.subjects.access import HISTORY, assemble, attributes_of, history_entry, images_of
from patchq.transforms.fast.drawing import can_be_fused, happens, leaves, spatial_step, stands_still
from patchq.transforms.fast.warp import Recipe, Surroundings, warp
from patchq.transforms.kernels.deferred import Timer
from patchq.transforms.own_steps import reads_surroundings
from patchq.transforms.step_runner import StepRunner
from patchq.transforms.steps import applies_to

FUSED = "the fused resampling"


def augment(transform: Any, patch: tio.Subject, around: Surroundings | None, timed: Timer = nullcontext) -> tio.Subject:
    """Return a transformed copy of a patch. If `around` is None, the borders are padded as in TorchIO."""
    steps = leaves(transform)
    if around is None:
        patch = access.deep_copy(patch, copied)
    elif (first := list(itertools.islice(steps, 1))) and reads_surroundings(first[0]):
        with timed(first[0].name):
            patch = around.apply(first[0], patch)
    else:
        with timed(FUSED):
            patch, steps = _fused(patch, itertools.chain(first, steps), around)
    run = StepRunner(patch, timed, on_patch=True)
    for step in steps:
        run.apply(step)
    return run.subject()


def _fused(patch: tio.Subject, steps: Iterator[Any], around: Surroundings) -> tuple[tio.Subject, Iterator[Any]]:
    """Draw the first spatial steps and apply them in one resampling. Return the patch and the remaining steps."""
    images = images_of(patch)
    recipes = {name: Recipe(name, ()) for name in images}
    history = list(patch.applied_transforms)
    for transform in steps:
        if not can_be_fused(transform):
            steps = itertools.chain([transform], steps)
            break
        if not happens(transform):
            continue
        kept = {copy: recipes[name] for name, copy in (transform.keep or {}).items()}
        if (step := spatial_step(transform, next(iter(images.values())))) is not None:
            history.append(history_entry(step))
            for name, recipe in recipes.items():
                if applies_to(vars(step), name) and not stands_still(step):
                    recipes[name] = Recipe(recipe.source, (*recipe.steps, step))
        recipes.update(kept)
    made, items = warp(patch, recipes, around), dict(patch.items())
    for name, recipe in recipes.items():
        image = images[recipe.source]
        items[name] = assemble(type(image), {**image, "data": made[name]}, vars(image))
    return assemble(type(patch), items, {**attributes_of(patch), HISTORY: history}), steps

"""Take a trainer's pipeline step by step. A step runs through its fast form if it has one, and otherwise as it is."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from patchq.nnunet.training import warping
from patchq.nnunet.training.forms import FORMS
from patchq.nnunet.training.sample import Sample

Run = Callable[[Sample], None]

_IN_PLANE = ["Convert3DTo2DTransform", "SpatialTransform", "Convert2DTo3DTransform"]
_CONTAINERS = {
    "ComposeTransforms": {"transforms"},
    "RandomTransform": {"transform", "apply_probability"},
    "OneOfTransform": {"list_of_transforms"},
}


class Pipeline:
    """A transform of batchgeneratorsv2, ready to run on samples."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self.fast: list[str] = []
        self.as_they_are: list[str] = []
        self.run = self._in_order([] if transform is None else [transform])

    def __str__(self) -> str:
        fast, others = (", ".join(dict.fromkeys(names)) or "none" for names in (self.fast, self.as_they_are))
        return f"Steps in a fast form: {fast}. Steps that run as they are: {others}."

    def _in_order(self, steps: list[Any]) -> Run:
        runs = []
        while steps:
            if list(map(_stock_name, steps[:3])) == _IN_PLANE and not (
                _obstacle(steps[1]) or vars(steps[0]) or vars(steps[2])
            ):
                runs.append(self._warp(steps[1], steps[:3]))
                steps = steps[3:]
            else:
                runs.append(self._step(steps[0]))
                steps = steps[1:]
        return functools.partial(_run_all, runs)

    def _step(self, step: Any) -> Run:
        name = _stock_name(step)
        if name in _CONTAINERS and vars(step).keys() == _CONTAINERS[name]:
            if name == "ComposeTransforms":
                return self._in_order(list(step.transforms))
            if name == "RandomTransform":
                return functools.partial(_run_perhaps, step, self._step(step.transform))
            return functools.partial(_run_one, list(map(self._step, step.list_of_transforms)), None)
        if (obstacle := _obstacle(step)) is not None:
            self.as_they_are.append(_short_name(step) + obstacle)
            return functools.partial(_run_as_they_are, [step])
        if name == "SpatialTransform":
            return self._warp(step, [step])
        self.fast.append(_short_name(step))
        return functools.partial(_run_fast, functools.partial(FORMS[name].apply, step), [step])

    def _warp(self, step: Any, steps: list[Any]) -> Run:
        """`steps` are the step itself, or the three that warp a thick patch in its plane."""
        self.fast.append(_short_name(step))
        fast = functools.partial(_run_fast, functools.partial(warping.warp, step, in_plane=len(steps) > 1), steps)
        if (chance := min(1, step.p_elastic_deform)) <= 0:
            return fast
        self.as_they_are.append(f"{_short_name(step)} (when it deforms)")
        vars(elastic := copy.copy(step)).update(p_elastic_deform=1)
        deforming = functools.partial(_run_as_they_are, [elastic if one is step else one for one in steps])
        return functools.partial(_run_one, [deforming, fast], [chance, 1 - chance])


def _run_all(runs: list[Run], sample: Sample) -> None:
    for run in runs:
        run(sample)


def _run_perhaps(step: Any, run: Run, sample: Sample) -> None:
    if step.get_parameters()["apply_transform"]:
        run(sample)


def _run_one(runs: list[Run], chances: list[float] | None, sample: Sample) -> None:
    runs[np.random.choice(len(runs), p=chances)](sample)


def _run_fast(form: Run, steps: list[Any], sample: Sample) -> None:
    (form if sample.is_usual else functools.partial(_run_as_they_are, steps))(sample)


def _run_as_they_are(steps: list[Any], sample: Sample) -> None:
    for step in steps:
        sample.data = step(**sample.data)


def _stock_name(step: Any) -> str:
    """Return the name of a step's class, or "" if the class is not batchgeneratorsv2's own."""
    return type(step).__name__ if type(step).__module__.startswith("batchgeneratorsv2.") else ""


def _short_name(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__)).removesuffix("Transform")


def _obstacle(step: Any) -> str | None:
    """Return None if a step's fast form can be used. Otherwise return the reason for the log, which may be empty."""
    if (form := FORMS.get(_stock_name(step))) is None:
        return ""
    setting = min(vars(step).keys() - form.settings.split(), default=None) or form.unusual(step)
    return None if setting is None else f" (because of its {setting})"

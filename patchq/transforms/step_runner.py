"""Run steps on a volume or a patch, one by one. A step runs through its fast form if it has one, or else in TorchIO."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torchio as tio

from patchq.core.records import Volume
from patchq.data.subjects import access
from patchq.data.subjects.convert import volume_of
from patchq.transforms import monai_steps, noticing_draws
from patchq.transforms.constants import constants_of, narrow_images
from patchq.transforms.fast import forms
from patchq.transforms.fast.drawing import happens, leaves
from patchq.transforms.fast.lazy_subject import LazySubject
from patchq.transforms.kernels.deferred import PatchDemand, Timer
from patchq.transforms.steps import leaf_steps, name_of


class StepRunner:
    """Applies a transform's steps to one subject. No other object may share the subject's voxels.

    A patch may share its other values with its volume. They are copied before any step that could change them.
    """

    def __init__(
        self,
        subject: tio.Subject,
        timed: Timer = nullcontext,
        demand: PatchDemand | None = None,
        on_patch: bool = False,
    ) -> None:
        self._lazy = LazySubject(subject, timed, demand)
        self._on_patch = self._shares_values = on_patch
        self._is_private = True
        """Whether no other code holds the subject. A step that ran in TorchIO may have kept its result."""

    def subject(self) -> tio.Subject:
        """Return the subject after the steps so far, with all its voxels computed."""
        return self._lazy.compute()

    def volume(self) -> Volume:
        """Return the subject as a `Volume`. If there is a patch demand, its last steps are not computed yet."""
        subject = self._lazy.compute(None if self._lazy.demand is None else ())
        access.load(subject)
        return volume_of(subject, self._lazy.deferred)

    def latest(self) -> tio.Subject:
        """Return the subject and compute nothing. An image whose last steps are deferred has older voxels."""
        return self._lazy.subject

    def apply(self, step: Any) -> None:
        for part in filter(constants_of, leaf_steps(step)):
            for name, dtype in narrow_images(part, self.subject()).items():
                self._make_private()
                self._lazy.subject[name]["data"] = access.voxels(self._lazy.subject[name]).to(dtype)
        if monai_steps.takes_dicts(step) or all(
            forms.why_no_fast_form(part, self._on_patch) and not monai_steps.takes_dicts(part)
            for part in leaf_steps(step)
        ):
            return self._call(step)
        if getattr(step, "copy", True):
            self._make_private()
        with np.errstate(all="raise", under="ignore"):  # As in any call of a TorchIO transform.
            for leaf in leaves(step):
                if forms.why_no_fast_form(leaf, self._on_patch) or not forms.can_use_fast_forms(self._lazy.subject):
                    self._call(leaf)
                elif happens(leaf):
                    with self._lazy.timed(leaf.name):
                        self._make_private()
                        forms.FORMS[type(leaf)](leaf, self._lazy)

    def _call(self, step: Any) -> None:
        subject, role = self.subject(), "patch transform" if self._on_patch else "transform"
        with self._lazy.timed(name := name_of(step)):
            if self._shares_values:  # This step may change them in place.
                subject, self._shares_values = access.deep_copy(subject), False
            with noticing_draws.watched(step):
                made = monai_steps.call(step, subject)
            self._lazy.subject = access.require_subject(made, f"The {role} {name}")
        self._is_private = False

    def _make_private(self) -> None:
        if not self._is_private:
            self._lazy.subject, self._is_private = access.deep_copy(self._lazy.subject, torch.clone), True

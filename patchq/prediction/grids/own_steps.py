"""Refuse a scan that the user's own steps have made at random, or have moved without its affine."""

from __future__ import annotations

import contextlib

import torch

from patchq.core.errors import first_few
from patchq.core.grids import agree, is_same_grid
from patchq.core.records import Volume
from patchq.core.refusals import is_allowed, refuse
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import Array, tensor_of
from patchq.data.subjects import Subject, access
from patchq.plan.visits import Visit
from patchq.prediction.grids import original
from patchq.prediction.grids.misplacement import is_misplaced
from patchq.prediction.grids.origins import Origin
from patchq.prediction.grids.way_back import WayBack
from patchq.transforms import monai_steps
from patchq.transforms.step_runner import StepRunner
from patchq.volumes.source import VolumeSource

_FIRST_TRIES = 8  # A step may do its work in only some of its calls.


def visit_of(index: int, seed: int = 0) -> Visit:
    return Visit(index, (), quota=0, seed=seed, key=(index,))


class OwnSteps:
    """Tests what the steps that patchq does not know have done to each subject."""

    def __init__(self, source: VolumeSource, image_names: list[str]) -> None:
        self._source, self._names, self._tries = source, image_names, _FIRST_TRIES

    def untransformed(self, index: int) -> Subject | None:
        """Return a subject before its transform. An array has its channels where MONAI's first steps say they are."""
        (base, _), subject = self._source.catalogue.locate(index), self._source.catalogue.subjects[index]
        for step in [] if subject is None else original.steps_that_load_arrays(subject, base.transform):
            with self._loading(index):
                subject = monai_steps.call(step, subject)
        return subject

    def require_repeatable(self, index: int, volume: Volume, drawing: list[str]) -> None:
        """Load a subject with other seeds if steps have drawn. A step may set its own seed, or not use its draws."""
        if not drawing or is_allowed("random step"):
            return
        for seed in range(1, 1 + self._tries):
            again = self._source.load(visit_of(index, seed), VisitLog(), thorough=True).volume
            if not all(_is_same(volume, again, name) for name in self._names):
                return refuse("random step", f"{drawing[0]} is random. {original.ONLY_PREPROCESSING}")
        self._tries = 1

    def require_in_place(self, index: int, volume: Volume, origin: Origin, way: WayBack) -> None:
        """Compare the transformed images with the scans that they were made from."""
        base, _ = self._source.catalogue.locate(index)
        unknown = original.unknown_steps(base.transform) if base.stock else [base.getter_name]
        if not unknown or origin.source is None or is_allowed("orientation"):
            return
        for name in self._names:
            scan = origin.scan_of(name)
            with self._loading(index):
                voxels = original.loaded_voxels(origin.source, scan)

            def transformed(marked: Array, name: str = name, scan: str = scan) -> Array | None:
                return self._transformed(index, origin.source, {scan: torch.from_numpy(marked)}, name, volume)

            own = way if name == self._names[0] else origin.way_back([name])[0]
            made = _array(tensor_of(volume.voxels[name]))
            if voxels is not None and is_misplaced(_array(voxels), made, own, transformed if base.stock else None):
                refuse(
                    "orientation",
                    f"After {first_few(unknown)}, the voxels of {name!r} are not where its affine says, so the result "
                    "would be misplaced. Make each step that moves the voxels set the affine to match, or use "
                    "tio.ToOrientation, tio.Resample and tio.CropOrPad.",
                )

    def _transformed(
        self, index: int, source: Subject, voxels: dict[str, torch.Tensor], name: str, like: Volume
    ) -> Array | None:
        """Return an image that is made from these voxels, or None if they make a step fail or choose another grid."""
        with contextlib.suppress(Exception), self._loading(index):
            access.load(subject := access.deep_copy(source, torch.clone))
            running = StepRunner(access.with_voxels(subject, voxels))
            for step in self._source.plans.of(visit_of(index)).steps:
                running.apply(step)
            made = running.volume()
            if agree(*made.metadata.images[name].grid, like.metadata.images[name].affine):
                return _array(tensor_of(made.voxels[name]))
        return None

    def _loading(self, index: int) -> contextlib.AbstractContextManager[None]:
        return self._source.reader.loading(visit_of(index), VisitLog(), thorough=False)


def _array(voxels: torch.Tensor) -> Array:
    """Return voxels in a dtype that SciPy can interpolate."""
    is_odd = voxels.dtype in (torch.bool, torch.float16, torch.bfloat16)
    return (voxels.abs() if voxels.is_complex() else voxels.float() if is_odd else voxels).numpy()


def _is_same(one: Volume, other: Volume, name: str) -> bool:
    first, second = (tensor_of(volume.voxels[name]) for volume in (one, other))
    return (
        (first.shape, first.dtype) == (second.shape, second.dtype)
        and is_same_grid(one.metadata.images[name].grid, other.metadata.images[name].grid)
        and torch.allclose(first, second, equal_nan=True)
    )

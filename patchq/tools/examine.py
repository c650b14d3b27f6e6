"""Find every problem of one subject."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import nibabel
import numpy as np
import torch

from patchq.adapter.convert import volume_of
from patchq.adapter.reader_hook import checked_reads
from patchq.adapter.steps import steps_of
from patchq.adapter.subjects import images_of, is_loaded, paths_of, read_file
from patchq.cache.blocks import pack
from patchq.cache.head import Head
from patchq.errors import SubjectError, described
from patchq.files.members import extension
from patchq.pipeline.memory import Footprint, widest_footprint
from patchq.plan.schedule import Visit
from patchq.records import Volume
from patchq.sampling.centres import ByClass, Labelled, Weighted
from patchq.sampling.space import common_shape, require_fit
from patchq.stats import Metrics
from patchq.visits.maker import OpenVisit, PatchMaker, VisitHandler
from patchq.voxels import contiguous, tensor_of
from patchq.workers.slots import Slots

_PATCHES_TRIED = 4


@dataclass
class Findings:
    """What examining one subject has shown."""

    problems: list[tuple[str, str]] = field(default_factory=list)
    """The kind and the message of each."""
    channels: dict[str, int] | None = None
    patch_shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    reshaped: set[str] = field(default_factory=set)
    """The images that the patch transform has reshaped in any patch."""
    volume_bytes: int = 0
    footprint: Footprint | None = None

    @contextlib.contextmanager
    def catching(self, kind: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            while isinstance(error.__cause__, SubjectError):  # Without the subject's name, which is shown apart.
                error = error.__cause__
            named = isinstance(error, SubjectError)
            self.problems.append((kind, str(error) if named else described(error)))


class Examiner(VisitHandler):
    """Reads, transforms and samples one subject in a worker, and notes all that is wrong with it."""

    def __init__(self, maker: PatchMaker, compression: bool) -> None:
        super().__init__(maker)
        self._compression = compression

    def run(self, request: Visit, slots: Slots, cancelled: Callable[[], bool]) -> Findings:
        found, metrics, failure = Findings(), Metrics(), Findings()
        loaded = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Error loading image with SimpleITK")
            with failure.catching("transform"):
                loaded = self.maker.source.load(request, metrics, private=True, thorough=True)
            if loaded is None:
                # The first bad file hides any other.
                self._read_each_file(request, found)
                found.problems = found.problems or failure.problems
                return found
        found.problems += [("ambiguous", warning) for warning in dict.fromkeys(metrics.warnings)]
        volume, images = loaded.volume, loaded.volume.metadata.images
        found.channels = {name: image.shape[0] for name, image in images.items()}
        found.volume_bytes = self._packed_size(request, volume) if self._compression else volume.metadata.nbytes
        if self._can_be_sampled(volume, found):
            with found.catching("sampling"):
                tries = 1 if self.maker.patch_transform is None else min(request.quota, _PATCHES_TRIED)
                numbers = range(tries if self.maker.rule is not None else request.quota)
                for patch in OpenVisit(self.maker, request, loaded, metrics).patches(numbers, metrics):
                    found.footprint = widest_footprint(self.maker, patch)
                    found.patch_shapes.append({name: image.shape for name, image in patch.metadata.images.items()})
                    found.reshaped.update(patch.reshaped)
        for name, image in images.items():
            found.problems += _bad_values(name, tensor_of(volume.voxels[name]), image.is_label)
        if not any(kind == "NaN" for kind, _ in found.problems):
            found.problems += _hidden_nans(self.maker.source.catalogue.files(request.subject))
        return found

    def _packed_size(self, visit: Visit, volume: Volume) -> int:
        """That of the volume after the head, since a random step such as noise changes it several times over."""
        loader = self.maker.source.loader
        steps = steps_of(loader.catalogue.locate(visit.subject)[0].transform)
        if loader.stock_subject(visit) is not None and len((head := Head.of(steps)).steps) < len(steps):
            volume = volume_of(loader.after_head(visit, head, Metrics(), thorough=False))
        return sum(pack(contiguous(tensor_of(voxels))).nbytes for voxels in volume.voxels.values())

    def _read_each_file(self, visit: Visit, found: Findings) -> None:
        source = self.maker.source.catalogue.subjects[visit.subject]
        for image in [] if source is None else images_of(source).values():
            for path in [] if is_loaded(image) else paths_of(image):
                if not path.exists():
                    found.problems.append(("missing", f"{path} does not exist. Restore it, or drop the subject."))
                    continue
                with found.catching("damaged"), checked_reads(Metrics(), thorough=True):
                    read_file(image, path)

    def _can_be_sampled(self, volume: Volume, found: Findings) -> bool:
        rule, before = self.maker.rule, len(found.problems)
        with found.catching("mismatched"):
            common_shape(volume.metadata)
        if rule is not None:
            with found.catching("too small"):
                require_fit(rule, next(iter(volume.voxels.values())).shape[1:])
        placeable = len(found.problems) == before
        if rule is not None and rule.pad_value is not None:
            return placeable  # It is made for empty labels.
        followed = None
        with contextlib.suppress(SubjectError):
            followed = rule.image_name(volume.metadata) if isinstance(rule, Labelled | ByClass) else None
        for name, image in volume.metadata.images.items():
            if not image.is_label:
                continue
            if not (data := tensor_of(volume.voxels[name])).any():
                message = f"The label {name!r} is empty. Drop the subject, or use patchq.ForegroundSampler."
                found.problems.append(("empty label", message))
            elif name == followed and placeable:
                assert isinstance(rule, Weighted)
                with found.catching("border-only label"):
                    rule.index(data)
        return len(found.problems) == before


def _bad_values(name: str, data: torch.Tensor, is_label: bool) -> Iterator[tuple[str, str]]:
    if not data.is_floating_point():
        return
    finite = data.isfinite()
    if count := data.numel() - int(finite.sum()):
        yield (
            "NaN",
            f"{name!r} has {count:,} NaN or infinite voxels. Replace them, with torch.nan_to_num for one.",
        )
    if is_label and (fractional := finite & (data != torch.round(data))).any():
        yield (
            "fractional label",
            f"The label {name!r} has fractional values, such as {float(data[fractional][0]):.4g}. "
            "Resample labels with nearest-neighbour interpolation.",
        )


def _hidden_nans(files: list[str]) -> Iterator[tuple[str, str]]:
    """ITK's NIfTI reader turns them into 0, so only another reader can see them."""
    for file in files:
        count = 0
        if extension(Path(file)) in (".nii", ".hdr", ".img"):
            with contextlib.suppress(Exception):  # TorchIO has read it, so nibabel's objections do not matter.
                if (image := nibabel.load(file)).get_data_dtype().kind == "f":
                    count = int(np.count_nonzero(~np.isfinite(np.asarray(image.dataobj))))
        if count:
            yield "NaN", f"{file} has {count:,} NaN or infinite voxels, which TorchIO reads as 0. Replace them."

"""Find every problem of one subject."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from patchq.core.errors import SubjectError, described
from patchq.core.records import Volume
from patchq.core.refusals import Finding, recording
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import contiguous, tensor_of
from patchq.data.files.remote.downloads import on_disk
from patchq.data.files.remote.folders import exists
from patchq.data.files.stores.array_reader import ArrayReader, StoredVoxels, pieces_of
from patchq.data.subjects.access import (
    added_to_files,
    fix_for_missing,
    images_of,
    is_loaded,
    load,
    own_reader,
    paths_of,
    read_file,
    shallow_copy,
)
from patchq.data.subjects.convert import volume_of
from patchq.data.subjects.reader_hook import checked_reads
from patchq.patches.maker import PatchMaker, VisitTask
from patchq.patches.modes import mode_for
from patchq.patches.sampling.centres import ByClass, Labelled, OnGrid, Weighted
from patchq.patches.sampling.indexes import index_for
from patchq.patches.sampling.space import common_shape, require_fit
from patchq.plan.visits import Visit
from patchq.serving.budget import Footprint, widest_footprint
from patchq.tools.check.causes import missing_file
from patchq.tools.check.census import Sample, samples_of
from patchq.volumes.bad_values import SERVED_AS_ZERO, count_not_finite, hidden_nans, not_finite
from patchq.volumes.cache.compression import pack
from patchq.volumes.implausible import MASK
from patchq.volumes.judging import Doubt

_PATCHES_TRIED = 4


@dataclass
class Findings:
    """The results of examining one subject."""

    problems: list[Finding] = field(default_factory=list)
    samples: dict[str, Sample] = field(default_factory=dict)
    channels: dict[str, int] | None = None
    patch_shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    reshaped: set[str] = field(default_factory=set)
    """The images that the patch transform has reshaped in any patch."""
    spacing: float | None = None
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
            self.problems.append(Finding(kind, str(error) if named else described(error)))


class Examiner(VisitTask):
    """Reads, transforms and samples one subject in a worker, and records everything that is wrong with it."""

    def __init__(self, maker: PatchMaker, compression: bool) -> None:
        super().__init__(maker)
        self._compression = compression

    def make(self, request: Visit) -> Findings:
        with self.maker.naming_subject(request), self.maker.source.foresight.files_of(request):
            return self._findings(request)

    def _findings(self, request: Visit) -> Findings:
        with recording(lets_all_pass=True) as refusals:
            found = self._examine(request)
        found.problems = sorted(dict.fromkeys([*refusals, *found.problems]), key=lambda one: one.kind != "NaN")
        if found.channels is not None and not any(finding.kind == "NaN" for finding in found.problems):
            found.problems += hidden_nans(self.maker.source.catalogue.paths(request.subject))
        found.problems = [one for one in found.problems if one.kind not in self.maker.source.allow]
        return found

    def _examine(self, request: Visit) -> Findings:
        found, log, failure = Findings(), VisitLog(), Findings()
        loaded = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Error loading image with SimpleITK")
            with failure.catching("transform"):
                loaded = self.maker.source.load(request, log, private=True, thorough=True)
            if loaded is None:
                # The first bad file hides any other.
                self._read_each_file(request, found)
                found.problems = found.problems or failure.problems
                return found
        found.problems += [Finding("ambiguous", warning, warning) for warning in dict.fromkeys(log.warnings)]
        stored = {name: image for name, image in loaded.volume.voxels.items() if isinstance(image, StoredVoxels)}
        for name, voxels in stored.items():
            with failure.catching("damaged"):
                if count := sum(map(count_not_finite, pieces_of(voxels.as_stored()))):
                    found.problems.append(not_finite(name, count, SERVED_AS_ZERO))
        if failure.problems:
            return failure
        volume, images = loaded.volume, loaded.volume.metadata.images
        found.channels = {name: image.shape[0] for name, image in images.items()}
        if not stored:
            found.volume_bytes = self._packed_size(request, volume) if self._compression else volume.metadata.nbytes
        zeros = self._zeros(request)
        named = self.maker.rule.name if isinstance(self.maker.rule, Weighted) else None
        found.samples = samples_of(volume, volume.metadata.label_among(named, "label"), zeros)
        found.problems += self._masks(request, volume)
        if self._can_be_sampled(volume, found, zeros):
            with found.catching("sampling"):
                tries = 1 if self.maker.patch_transform is None else min(request.quota, _PATCHES_TRIED)
                numbers: Sequence[int] = range(tries if self.maker.rule is not None else request.quota)
                numbers = [*numbers, request.quota - 1] if isinstance(self.maker.rule, OnGrid) else numbers
                for patch in mode_for(self.maker, request, loaded, log).patches(numbers, log):
                    found.footprint = widest_footprint(self.maker, patch)
                    found.patch_shapes.append({name: image.shape for name, image in patch.metadata.images.items()})
                    found.reshaped.update(patch.reshaped)
        return found

    def _zeros(self, visit: Visit) -> dict[str, tuple[bool, ...]]:
        """Return, for each image, which channels are zeros that stand for missing files."""
        source = self.maker.source.catalogue.subjects[visit.subject]
        readers = {name: added_to_files(image) for name, image in ({} if source is None else images_of(source)).items()}
        return {name: reader.zeros for name, reader in readers.items() if reader is not None and reader.parts}

    def _masks(self, visit: Visit, volume: Volume) -> list[Finding]:
        """Return the intensity images that look like masks. Training refuses only one that its transform changes."""
        judge, plan = self.maker.source.judge, self.maker.source.plans.of(visit)
        doubts = judge.problems_in(volume, visit.subject, masks=True)
        masks = [one for one in doubts if one.kind == MASK and one.image != judge.probability_map]
        source = self.maker.source.catalogue.subjects[visit.subject]
        if masks and (plan.steps or not plan.base.stock):  # The transform may have made the mask.
            in_files: list[Doubt] = []
            with contextlib.suppress(Exception), checked_reads(VisitLog()):  # Its dataset may load it in another way.
                load(source := shallow_copy(source))
                in_files = judge.problems_in(volume_of(source), visit.subject, masks=True)
            masks = [one for one in in_files if one[:2] in [mask[:2] for mask in masks]]
        return [Finding(one.kind, one.message, one.cause) for one in masks]

    def _packed_size(self, visit: Visit, volume: Volume) -> int:
        """Return the compressed size after the cached steps only. Later noise would make it several times as large."""
        if (source := self.maker.source).plans.of(visit).prefix.obstacle is not None:
            volume = volume_of(source.reader.cached_part(visit, VisitLog(), thorough=False, traced=False).subject)
        return sum(pack(contiguous(tensor_of(voxels))).nbytes for voxels in volume.voxels.values())

    def _read_each_file(self, visit: Visit, found: Findings) -> None:
        source = self.maker.source.catalogue.subjects[visit.subject]
        images = [image for image in ({} if source is None else images_of(source)).values() if not is_loaded(image)]
        for path, image in {path: one for one in images for path in paths_of(one)}.items():
            if _is_missing(path):
                found.problems.append(missing_file(path, fix_for_missing(image)))
                continue
            with found.catching("damaged"), checked_reads(VisitLog(), thorough=True):
                if isinstance(reader := own_reader(image), ArrayReader):
                    with on_disk(path) as file:
                        StoredVoxels(reader, [file])
                else:
                    read_file(image, path)

    def _can_be_sampled(self, volume: Volume, found: Findings, zeros: Mapping[str, tuple[bool, ...]]) -> bool:
        rule, before = self.maker.rule, len(found.problems)
        with found.catching("mismatched"):
            common_shape(volume)
        if rule is not None:
            with found.catching("too small"):
                require_fit(rule, next(iter(volume.voxels.values())).shape[1:])
        placeable = len(found.problems) == before
        if rule is not None and rule.pad_value is not None:
            return placeable  # This sampler accepts empty labels.
        followed = None
        with contextlib.suppress(SubjectError):
            followed = rule.image_name(volume.metadata) if isinstance(rule, Labelled | ByClass) else None
        for name, image in volume.metadata.images.items():
            if not image.is_label or (name in zeros and name != followed):
                continue
            if not any(piece.any() for piece in pieces_of(volume.voxels[name])):
                message = f"The label {name!r} is empty. Drop the subject, or use patchq.ForegroundSampler."
                found.problems.append(Finding("empty label", message))
            elif name == followed and placeable:
                assert isinstance(rule, Weighted)
                with found.catching("border-only label"):
                    index_for(rule, volume.voxels[name], None, None, VisitLog())
        return len(found.problems) == before


def _is_missing(path: Path) -> bool:
    with contextlib.suppress(SubjectError):  # Its storage does not answer, which reading it reports.
        return not exists(path)
    return False

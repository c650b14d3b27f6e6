"""The cases that `Predictor` is given: their files, their results' paths, and how they are read."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from patchq.core.errors import ArgumentError, SubjectError, naming_subject
from patchq.core.records import Volume
from patchq.core.refusals import allowing, refuse
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import Array
from patchq.data.datasets.cases import Cases, Choices, subjects_of
from patchq.data.datasets.catalogue import Catalogue
from patchq.data.datasets.folders import image_names, tiff_spacings
from patchq.data.files.members import IMAGE_FILE, extension
from patchq.data.files.pictures.reading import TIFFS, picture_in
from patchq.data.subjects import Subject
from patchq.data.subjects.convert import volume_of, whole_subject
from patchq.nnunet.preprocess import Prepared, Preprocess, prepared
from patchq.prediction.grids.own_steps import visit_of
from patchq.prediction.results import image_on
from patchq.volumes.source import VolumeSource
from patchq.workers.ordered_map import Put, Task
from patchq.workers.slots import Slots


class Case(NamedTuple):
    """The files of one scan's channels, and the path of its result."""

    files: list[Path]
    output: Path

    @property
    def name(self) -> str:
        return f"The case {', '.join(map(str, self.files))}"


def cases_of(inputs: Any, outputs: Any) -> list[Case]:
    """Check the arguments of `predict_files`."""
    for name, value in (("inputs", inputs), ("outputs", outputs)):
        if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable):
            raise ArgumentError(f"{name} must be a list with an item for each case, not {value!r}.")
    inputs, outputs = [[one] if isinstance(one, str | os.PathLike) else list(one) for one in inputs], list(outputs)
    if len(inputs) != len(outputs) or not all(inputs):
        raise ArgumentError(
            f"Each case needs files and one output. There are {sum(map(bool, inputs))} cases with files, "
            f"and {len(outputs)} outputs."
        )
    cases = [
        Case(list(map(_absolute, files)), _absolute(output)) for files, output in zip(inputs, outputs, strict=True)
    ]
    taken = {file.resolve() for case in cases for file in case.files}
    for _, output in cases:
        if not IMAGE_FILE.search(output.name):
            raise ArgumentError(f"The output {output} has no ending of a format. End it in .nii.gz, for example.")
        if output.resolve() in taken:
            raise ArgumentError(f"The output {output} would overwrite a scan or another result. Choose another path.")
        taken.add(output.resolve())
    return cases


def cases_in(scans: Path, results: Path) -> list[Case]:
    """List a folder's scans, or one scan. `CASE_0000.nii.gz` and its further channels give `CASE.nii.gz`."""
    channels: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for file in sorted(scans / name for name in image_names(scans)) if scans.is_dir() else [scans]:
        if (ending := IMAGE_FILE.search(file.name)) is None:
            raise ArgumentError(f"{file} is not in a format that nnU-Net reads. Convert it to .nii.gz, for example.")
        numbered = re.fullmatch(r"(.+)_(\d{4})", stem := file.name[: ending.start()])
        channels[(numbered[1] if numbered else stem) + ending[0]].append((int(numbered[2]) if numbered else 0, file))
    if not channels:
        raise ArgumentError(f"{scans} has no scan. Pass the folder that holds files such as CASE_0000.nii.gz.")
    if results.resolve() == scans.resolve():
        raise ArgumentError(f"The results would lie among the scans in {scans}. Choose another folder for them.")
    inputs = [_in_order(name, found) for name, found in channels.items()]
    return cases_of(inputs, [results / name for name in channels])


def _in_order(name: str, found: list[tuple[int, Path]]) -> list[Path]:
    """Return a case's files, or else its missing one. Then only this case fails, and its error names that file."""
    if len(numbered := dict(found)) < len(found):
        raise ArgumentError(f"{found[0][1]} and {found[1][1].name} would both give {name}. Rename or remove one.")
    if (gap := min({*range(len(found) + 1)} - numbered.keys())) < len(found):
        return [found[0][1].with_name(IMAGE_FILE.sub(rf"_{gap:04}\g<0>", name))]
    return [numbered[number] for number in range(gap)]


def _absolute(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"A file must be given as a path, not as {path!r}.")
    return Path(path).expanduser().absolute()


class Read(NamedTuple):
    """A case that is ready for the first network."""

    prepared: Prepared
    warnings: list[str]


class CaseReader(Task):
    """Reads and preprocesses cases, with the checks that a queue makes."""

    def __init__(self, preprocess: Preprocess, tiff_spacing: Sequence[float] | None, allow: frozenset[str]) -> None:
        """If the model was trained on 3D TIFFs, `tiff_spacing` is their usual spacing."""
        self._preprocess, self._tiff_spacing, self._allow = preprocess, tiff_spacing, allow

    def make(self, case: Case) -> Read:
        with naming_subject(lambda: case.name), allowing(self._allow):
            volume = self._volume(case, log := VisitLog())
            return Read(prepared(self._preprocess, volume), log.warnings)

    def with_labels(self, case: Case, preprocess: Preprocess, labels: Array) -> Prepared:
        """Preprocess a case for a cascade, with the (D, H, W) labels of its previous stage."""
        subject = whole_subject(volume := self._volume(case, VisitLog()))
        subject["label"] = image_on(volume.metadata.images["image"].grid, None, torch.from_numpy(labels.T[None]))
        return prepared(preprocess, volume_of(subject))

    def _volume(self, case: Case, log: VisitLog) -> Volume:
        for file in (file for file in case.files if not file.exists()):
            raise SubjectError(f"{file} does not exist. Give the case a file for each channel, numbered from _0000.")
        return VolumeSource(Catalogue([self._subject(case)], 1), None, allow=self._allow).load(visit_of(0), log).volume

    def _subject(self, case: Case) -> Subject:
        (listed := Cases(case.files[0], [case.name])).add_images("image", [case.files])
        if self._tiff_spacing and extension(first := case.files[0]) in TIFFS:
            listed.spacings = tiff_spacings(listed, None) or {first: self._spacing_without_note(first)}
        return subjects_of(listed, Choices())[0]

    def _spacing_without_note(self, file: Path) -> tuple[float, float, float]:
        """nnU-Net takes a spacing of 1 then. That is right only if it did so in the training too."""
        if set(self._tiff_spacing or ()) != {1}:
            if (picture := picture_in(file)) is not None and picture.spacing is not None:
                return picture.spacing
            note = re.sub(r"_\d{4}$", "", file.stem)
            refuse(
                "spacing",
                f'It states no spacing, which the model needs. Put it in {note}.json, as in {{"spacing": [2, 1, 1]}}.',
            )
        return 1.0, 1.0, 1.0

    def name(self, case: Case) -> str:
        return case.name

    def sent(self, read: Read, put: Put) -> Read:
        arrays: Any = dict(zip(read.prepared.arrays, put(read.prepared.arrays.values()), strict=True))
        return read._replace(prepared=read.prepared._replace(arrays=arrays))


def received(read: Read, slots: Slots) -> Read:
    arrays = {name: slots.take(array) for name, array in read.prepared.arrays.items()}
    return read._replace(prepared=read.prepared._replace(arrays=arrays))

"""Judge a subject's voxels. Training, `predict` and `check` all load their subjects through this.

A problem in the files is only a *doubt* at first, since the dataset's transform may be there to mend it. It is refused
if it is still there after the transform.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from patchq.core.records import Volume
from patchq.core.refusals import is_allowed, refuse, report
from patchq.core.voxels import ArrayVoxels
from patchq.data.datasets import described
from patchq.data.datasets.catalogue import Catalogue
from patchq.data.files.members import stamps
from patchq.data.files.remote.downloads import look_of
from patchq.data.files.remote.urls import Url
from patchq.data.subjects import Subject
from patchq.data.subjects.access import images_of, is_label, is_loaded, own_reader, paths_of, voxels
from patchq.data.subjects.convert import files_of, volume_of
from patchq.volumes import bad_values
from patchq.volumes.implausible import MASK, Declared, implausible_findings, mask_values

NAN, FRACTIONAL = "NaN", "fractional label"

_MOST_READ = 1 << 28


class Doubt(NamedTuple):
    """A problem of one image. A cache entry stores it as a list."""

    kind: str
    image: str
    message: str
    """It is empty if the problem is mended, and never refused."""
    cause: str | None = None
    values: Any = None
    """The values that the problem is about, if a rule needs them."""


class Judge:
    """Finds, mends and refuses the problems of one dataset's subjects."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._listed = catalogue, described.listed
        self.probability_map: str | None = None
        """The image that the sampler follows, which may look like a mask."""
        self.weight_map: str | None = None
        """The image whose values the sampler takes as weights. It may be a label map with fractions."""
        self.ignored: Collection[float] = ()
        """The label values that the sampler was told to ignore, which need no other declaration."""
        self._sound: dict[int, list[Any]] = {}
        """The subjects that were found sound, with the marks of their files and tensors then."""
        self._sound_stores: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sound": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        described.listed.update(self._listed)  # A worker that is not forked has read no description.

    def as_read(self, subject: Subject, index: int, *, is_source: bool = True) -> list[Doubt]:
        """Return the doubts about a subject that has just been read. Round a label that has errors from saving.

        It `is_source` if it is the listed subject, with no step applied. A sound one is then looked at only once.
        """
        images = images_of(subject)
        if not all(map(is_loaded, images.values())):
            return []
        marks = _marks_of(self._catalogue.subjects[index]) if is_source else None
        if marks is not None and _are_same(marks, self._sound.get(index, [])):
            return []
        volume = volume_of(subject)
        doubts = [Doubt(NAN, name, "") for name, image in images.items() if bad_values.count_not_finite(voxels(image))]
        for name, image in volume.metadata.images.items():
            values = bad_values.values_if_fractional(volume.voxels[name]) if image.is_label else None
            if values is not None and bad_values.are_whole_numbers(values, files_of(image)):
                images[name]["data"] = voxels(images[name]).round() + 0  # The sum turns -0 into 0.
                doubts.append(Doubt(FRACTIONAL, name, ""))
        doubts += self.problems_in(volume_of(subject) if doubts else volume, index, masks=_has_no_target(volume))
        if marks is not None and not doubts:
            self._sound[index] = marks
        return doubts

    def settle_nans(self, subject: Subject, doubts: list[Doubt] | None, *, after_users_code: bool) -> None:
        """Replace the files' NaNs with 0, as NIfTI's reader does. Refuse any other value that is not finite.

        With None for the `doubts`, it is not known what the files had.
        """
        masked = None if doubts is None else {doubt.image for doubt in doubts if doubt.kind == NAN}
        for name, image in images_of(subject).items():
            is_masked = masked is None or name in masked
            if is_allowed(NAN) or not ((is_masked or after_users_code) and is_loaded(image)):
                continue
            if not (count := bad_values.count_not_finite(data := voxels(image))):
                continue
            if is_masked and count < data.numel() and not data.isinf().any():
                image["data"] = data.nan_to_num(0.0)
                report(bad_values.not_finite(name, count, bad_values.SERVED_AS_ZERO))
                continue
            fix = "Replace them first in the dataset's transform, for example with torch.nan_to_num."
            made = "The transform has made them. Look for a division by zero, or a normalisation with an empty mask."
            refuse(NAN, bad_values.not_finite(name, count, fix if is_masked else made).message)

    def require_finite(self, subject: Subject, *, after_users_code: bool) -> None:
        """Refuse NaNs that a transform has made. A stock step makes them from a bad mean, and so in every voxel."""
        images = (voxels(image) for image in images_of(subject).values() if is_loaded(image))
        if after_users_code or not all(map(bad_values.is_finite_at_its_centre, images)):
            self.settle_nans(subject, [], after_users_code=True)

    def require_whole_labels(self, subject: Subject, names: Iterable[str]) -> None:
        """Refuse these label maps if a transform has mixed their classes. Round those that are only a little off."""
        images = {name: one for name, one in images_of(subject).items() if is_label(one) and is_loaded(one)}
        for name in (name for name in names if name in images and name != self.weight_map):
            data = voxels(images[name])
            values = bad_values.values_if_fractional(ArrayVoxels.of(data)) if data.is_floating_point() else None
            if values is not None and bad_values.are_whole_numbers(values, []):
                images[name]["data"] = data.round() + 0
            elif values is not None and len(data) == 1 and (values.round() == values).any():
                refuse(
                    FRACTIONAL,
                    f"The transform has put fractions between the classes of the label {name!r}. Interpolate it by the "
                    "nearest neighbour: label_interpolation='nearest' in TorchIO, or mode='nearest' for its key in "
                    "MONAI. A lazy Compose takes that mode only from its overrides.",
                )

    def still_there(self, volume: Volume, doubts: list[Doubt], index: int) -> list[Doubt]:
        """Return the doubts that the dataset's transform has not mended."""
        if not (open_doubts := [doubt for doubt in doubts if doubt.message and doubt.image in volume.voxels]):
            return []
        left = {doubt[:2]: doubt for doubt in self.problems_in(volume, index, masks=False)}
        for doubt in (doubt for doubt in open_doubts if doubt.kind == MASK):  # It does harm only if it is changed.
            now = mask_values(volume.voxels[doubt.image])
            if not volume.metadata.images[doubt.image].is_label and not (now and set(now) <= set(doubt.values)):
                left[doubt[:2]] = doubt
        return [left[doubt[:2]] for doubt in open_doubts if doubt[:2] in left]

    def unexplained(self, doubts: Iterable[Doubt]) -> list[Doubt]:
        """Return the problems that the sampler's arguments do not explain."""
        return [
            doubt
            for doubt in doubts
            if not (doubt.kind == MASK and doubt.image == self.probability_map)
            and not (doubt.kind == FRACTIONAL and doubt.image == self.weight_map)
            and not (doubt.kind == "undeclared label" and set(doubt.values) <= set(self.ignored))
        ]

    def refuse(self, doubts: Iterable[Doubt]) -> None:
        for doubt in self.unexplained(doubts):
            refuse(doubt.kind, doubt.message, cause=doubt.cause)

    def is_sound(self, volume: Volume, index: int) -> bool:
        """Tell whether `as_read` would find nothing in a volume that has no NaN and no fraction in a label."""
        marks = _marks_of(self._catalogue.subjects[index]) or []
        if not _are_same(marks, self._sound.get(index, [])):
            if self.problems_in(volume, index, masks=_has_no_target(volume)):
                return False
            self._sound[index] = marks
        return True

    def of_stores(self, volume: Volume, index: int, *, thorough: bool) -> list[Doubt]:
        """Return the problems of a volume that stays in its stores. Its labels are read for that once, unless huge."""
        labels = (volume.metadata.images[name] for name in volume.metadata.labels)
        if not thorough and (index in self._sound_stores or any(label.nbytes > _MOST_READ for label in labels)):
            return []
        if not (doubts := self.problems_in(volume, index, masks=False)):
            self._sound_stores.add(index)
        return doubts

    def problems_in(self, volume: Volume, index: int, *, masks: bool) -> list[Doubt]:
        """Return a volume's problems, but for NaNs. With `masks`, look for a mask among its intensity images too."""
        images, found = volume.metadata.images, []
        for name in volume.metadata.labels:
            findings = bad_values.fractional_label(name, volume.voxels[name], files_of(images[name]))
            found += [Doubt(finding.kind, name, finding.message) for finding in findings]
        description = described.description_of(self._catalogue.files(index))
        declared = None if description is None else Declared.by(description)
        others = implausible_findings(volume, declared, seeks_masks=masks)
        return found + [Doubt(one.kind, name, one.message, one.cause, values) for name, one, values in others]


def _has_no_target(volume: Volume) -> bool:
    """Beside a label map, a mask among the intensities is an ordinary input."""
    return len(volume.voxels) > 1 and not volume.metadata.labels


def _marks_of(source: Subject) -> list[Any] | None:
    """Return values that change when a subject's voxels do, or None if a reader of the user's own makes them."""
    marks: list[Any] = []
    for image in images_of(source).values():
        if is_loaded(image):
            data = voxels(image)
            marks += [weakref.ref(data), 0 if data.is_inference() else data._version]
        elif own_reader(image) is None:
            marks += [_version_of(path) for path in paths_of(image)]
        else:
            return None
    return marks


def _version_of(path: Path) -> object:
    """A URL whose storage tells no version gets a value that equals no other."""
    return look_of(path).digest or object() if isinstance(path, Url) else stamps(path)


def _are_same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(
        a is b if isinstance(a, weakref.ref) else a == b for a, b in zip(now, before, strict=True)
    )

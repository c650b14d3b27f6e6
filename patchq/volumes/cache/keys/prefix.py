"""The part of a transform that can be cached, and the key of its result for one subject."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy
import scipy
import SimpleITK
import torch

from patchq.core.isolation.modules import nested_code
from patchq.data.files.members import has_known_members
from patchq.data.files.stores.array_reader import ArrayReader
from patchq.data.subjects import Image, Subject
from patchq.data.subjects.access import attributes_of, images_of, loads_as_usual, own_reader, paths_of, torchio_version
from patchq.transforms.steps import is_deterministic, is_random, name_of, steps_of
from patchq.volumes.cache.keys.fingerprint import CannotBeSeen, Fingerprint, IsRandom, NotCacheable
from patchq.volumes.cache.keys.sources import tree_of

_ASKS_FOR_THE_FOLDER = frozenset(
    "path PATH parent parents parts dirname split replace with_name with_stem with_suffix".split()  # noqa: SIM905
)


def versions(own: int) -> list[str]:
    """Return the versions in every key. Any of these libraries may change a voxel's last bit in a new release."""
    installed = [torchio_version(), *(library.__version__ for library in (torch, numpy, scipy, SimpleITK, nibabel))]
    return [str(own), *(version.partition("+")[0] for version in installed)]


class Key(NamedTuple):
    """The name of a subject's entry."""

    name: str
    in_place: str | None
    """If a user's code makes the entry: a key that also holds the subject's paths, for an entry with other inputs."""
    unjudged: str | None = None
    """The name that an earlier release has given the entry, without judging the subject."""


@dataclass(frozen=True, eq=False)
class CachedPrefix:
    """The first steps of a transform, up to the first step that cannot be cached."""

    steps: list[Any]
    fingerprints: list[Fingerprint]
    """The fingerprint of each step."""
    ending: str = ""
    """A message that says which step ended the prefix, and why."""
    could_be_marked: bool = False
    """Whether `cacheable` could make the prefix longer."""
    warning: str = ""
    """A warning, if the prefix ends at a step that cannot be cached although it is wrapped in `cacheable`."""
    _named_trees: dict[Path, bytes | None] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, steps: list[Any], changing: Collection[int] = ()) -> CachedPrefix:
        """Return the prefix of these steps. It also ends before any step whose `id` is in `changing`."""
        fingerprints: list[Fingerprint] = []
        for length, step in enumerate(steps):
            if is_random(step) or id(step) in changing:
                why = "is random" if is_random(step) else "keeps changing"
                return cls(steps[:length], fingerprints, f"{name_of(step)} {why}")
            try:
                if not is_deterministic(step):
                    raise NotCacheable("it is not known to be deterministic")
                fingerprints.append(Fingerprint(step))
            except (IsRandom, CannotBeSeen) as reason:
                warning = f"{name_of(step)} is not cached, because {reason}. {reason.fix}"
                why = "is random" if isinstance(reason, IsRandom) else "cannot be hashed"
                return cls(steps[:length], fingerprints, f"{name_of(step)} {why}", warning=warning)
            except (NotCacheable, OSError) as reason:
                return cls(
                    steps[:length], fingerprints, f"{name_of(step)} cannot be cached: {reason}", could_be_marked=True
                )
        return cls(steps, fingerprints)

    def __str__(self) -> str:
        cached = ", ".join(map(name_of, self.steps))
        text = f"Caching the volumes after {cached}." if cached else "Caching the volumes as they are read."
        if self.ending:
            text += f" {self.ending}, so it and what follows run at every visit."
        if self.could_be_marked:
            text += " If it is deterministic, wrap it in patchq.cacheable()."
        return text

    @functools.cached_property
    def sees_attributes(self) -> bool:
        """Whether a step may read a subject's other items. TorchIO's own transforms read only the images."""
        return any(one.seen.has_marked_step for one in self.fingerprints)

    @functools.cached_property
    def digest(self) -> str:
        return Fingerprint(versions(2), [one.digest() for one in self.fingerprints]).digest()

    def key(self, subject: Subject, notes: Path) -> Key:
        """Return the key of a subject's entry. Raises `NotCacheable`, or `OSError` if a file is missing."""
        fingerprint = self.with_subject(Fingerprint(self.digest.encode(), notes=notes), subject)
        images, met = images_of(subject).values(), [one.seen for one in (*self.fingerprints, fingerprint)]
        readers = [reader for reader in map(own_reader, images) if reader is not None]
        is_users = self.sees_attributes or bool(readers)  # Their code may use a file's path.
        if not all(map(_is_its_content, images)) or (is_users and any(s.words & _ASKS_FOR_THE_FOLDER for s in met)):
            fingerprint.add(_places_of(images))
        elif is_users:
            fingerprint.add(ascii([image["stem"] for image in images]).encode())
        if self.has_other_dtype(subject):
            fingerprint.add(torch.get_default_dtype())
        if trees := self._trees(subject, fingerprint, notes):
            fingerprint.add(trees)
        unjudged = fingerprint.digest()
        fingerprint.add(b"judged")
        name = fingerprint.digest()
        if not self.sees_attributes and all(type(reader) is ArrayReader for reader in readers):
            return Key(name, None, unjudged)
        fingerprint.add(_places_of(images))
        return Key(name, fingerprint.digest())

    def keyed_code(self, subject: Subject) -> set[types.CodeType]:
        """Return the code that a subject's key holds."""
        readers = Fingerprint(list(map(own_reader, images_of(subject).values())), strict=False)
        things = (thing for one in (*self.fingerprints, readers) for thing in one.seen.objects.values())
        return {code for thing in things if type(thing) is types.FunctionType for code in nested_code(thing.__code__)}

    def has_other_dtype(self, subject: Subject) -> bool:
        """Tell whether a default dtype other than float32 may change the result. A key names only such a dtype."""
        if torch.get_default_dtype() is torch.float32:
            return False
        return bool(self.steps) or any(map(own_reader, images_of(subject).values()))

    def _trees(self, subject: Subject, fingerprint: Fingerprint, notes: Path) -> list[bytes]:
        """Describe each folder that users' code is given. TorchIO's own reader enters no subfolder."""
        opened = [image for image in images_of(subject).values() if self.sees_attributes or own_reader(image)]
        trees = [tree_of(path, notes, is_source=True) for one in opened for path in paths_of(one) if path.is_dir()]
        for folder in (folder for one in (*self.fingerprints, fingerprint) for folder in one.seen.folders):
            if folder not in self._named_trees:
                self._named_trees[folder] = tree_of(folder, notes, is_source=False)
            trees.append(self._named_trees[folder])
        return [tree for tree in trees if tree is not None]  # In a larger folder, the files that are used are traced.

    def with_subject(self, fingerprint: Fingerprint, subject: Subject) -> Fingerprint:
        if not loads_as_usual(subject):
            raise NotCacheable("its class loads images in its own way")
        fingerprint.add(type(subject).__qualname__.encode())
        for name, image in images_of(subject).items():
            fingerprint.add(name.encode())
            fingerprint.add_image(image, is_source=True)
        if self.sees_attributes:
            plain = [(k, v) for k, v in subject.items() if not isinstance(v, Image)]
            fingerprint.add([list(subject), plain, attributes_of(subject)])
        return fingerprint

    @functools.cached_property
    def objects(self) -> dict[str, Any]:
        """The functions and images that a stored history may refer to, by their digests."""
        things = {key: thing for one in self.fingerprints for key, thing in one.seen.objects.items()}.values()
        return {Fingerprint(thing, strict=False).digest(): thing for thing in things}


class PrefixWatch:
    """Keeps one transform's prefix up to date.

    It stops caching a step that keeps changing, which would fill the disk.
    """

    def __init__(self, changing: Iterable[Any] = ()) -> None:
        self._changing = {id(step): step for step in changing}
        self.warnings = list(map(_keeps_changing, self._changing.values()))
        self.is_due = False
        """Whether the transform may have changed since the prefix was worked out."""
        self._epoch: int | None = None
        self._prefix = CachedPrefix([], [])
        self._changed: set[int] = set()
        """The steps that have changed since the last epoch that found them unchanged."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PrefixWatch, (list(self._changing.values()),)

    def prefix(self, transform: Any, epoch: int, *, again: bool) -> CachedPrefix:
        """Return the prefix. It is worked out once an epoch, and whenever `again` is set."""
        if again or self.is_due or epoch != self._epoch:
            if self._epoch is not None and epoch > self._epoch + 1:  # Nothing has changed in the epochs between.
                self._changed = set()
            before = {
                id(step): one.digest() for step, one in zip(self._prefix.steps, self._prefix.fingerprints, strict=True)
            }
            prefix = CachedPrefix.of(steps_of(transform), self._changing)
            pairs = zip(prefix.steps, prefix.fingerprints, strict=True)
            changed = {id(step): step for step, one in pairs if before.get(id(step)) not in (None, one.digest())}
            if twice := {key: step for key, step in changed.items() if key in self._changed}:
                self._changing |= twice
                self.warnings += map(_keeps_changing, twice.values())
                prefix = CachedPrefix.of(steps_of(transform), self._changing)
            self.warnings += [prefix.warning] if prefix.warning not in ("", *self.warnings) else []
            self._changed = changed.keys() | (self._changed if epoch == self._epoch else set())
            self._prefix, self._epoch, self.is_due = prefix, epoch, False
        return self._prefix


def _places_of(images: Collection[Image]) -> bytes:
    return ascii([list(map(os.path.abspath, paths_of(image))) for image in images]).encode()


def _is_its_content(image: Image) -> bool:
    """Tell whether the hashed files hold all of an image's voxels. TorchIO's reader takes a folder as DICOM."""
    return all(has_known_members(path) or (own_reader(image) is None and path.is_dir()) for path in paths_of(image))


def _keeps_changing(step: Any) -> str:
    return (
        f"{name_of(step)} is no longer cached, since its state keeps changing and each change would store the dataset "
        "again. If it is a method of a model, move it to a function or an object that holds only its own parameters."
    )

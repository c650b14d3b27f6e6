"""The key of the cached steps' result for one subject."""

from __future__ import annotations

import functools
import types
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import nibabel
import numpy
import scipy
import SimpleITK
import torch

from patchq.core.isolation.modules import nested_code
from patchq.data.files.members import has_known_members
from patchq.data.files.remote.urls import absolute_name
from patchq.data.files.stores.array_reader import ArrayReader
from patchq.data.subjects import Image, Subject
from patchq.data.subjects.access import attributes_of, images_of, loads_as_usual, own_reader, paths_of, torchio_version
from patchq.transforms.plan import Obstacle, TransformPlan
from patchq.transforms.steps import name_of
from patchq.volumes.cache.keys.fingerprint import CannotBeSeen, Fingerprint, IsRandom, NotCacheable
from patchq.volumes.cache.keys.sources import tree_of

_ASKS_FOR_THE_FOLDER = frozenset(
    "path PATH parent parents parts dirname split replace with_name with_stem with_suffix".split()  # noqa: SIM905
)

_of_plans: WeakKeyDictionary[TransformPlan, CachedPrefix] = WeakKeyDictionary()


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


def hash_step(step: Any) -> Fingerprint | Obstacle:
    """Return the fingerprint of a deterministic step, or the reason why it has none."""
    try:
        return Fingerprint(step)
    except (IsRandom, CannotBeSeen) as reason:
        warning = f"{name_of(step)} is not cached, because {reason}. {reason.fix}"
        return Obstacle("is random" if isinstance(reason, IsRandom) else "cannot be hashed", warning=warning)
    except (NotCacheable, OSError) as reason:
        return Obstacle(f"cannot be cached: {reason}", could_be_marked=True)


@dataclass(frozen=True, eq=False)
class CachedPrefix:
    """The steps that a plan caches, and the keys of their results."""

    steps: list[Any]
    fingerprints: list[Fingerprint]
    """The fingerprint of each step."""
    _named_trees: dict[Path, bytes | None] = field(default_factory=dict)

    @classmethod
    def of(cls, plan: TransformPlan) -> CachedPrefix:
        if plan not in _of_plans:
            _of_plans[plan] = cls(plan.prefix.steps, plan.prefix.fingerprints)
        return _of_plans[plan]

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


def _places_of(images: Collection[Image]) -> bytes:
    return ascii([list(map(absolute_name, paths_of(image))) for image in images]).encode()


def _is_its_content(image: Image) -> bool:
    """Tell whether the hashed files hold all of an image's voxels. TorchIO's reader takes a folder as DICOM."""
    return all(has_known_members(path) or (own_reader(image) is None and path.is_dir()) for path in paths_of(image))

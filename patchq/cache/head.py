"""The part of a transform that can be cached, and the key of its result for one subject."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import nibabel
import numpy
import scipy
import SimpleITK
import torch

from patchq.adapter import Image, Subject
from patchq.adapter.steps import is_fixed, is_random, name_of
from patchq.adapter.subjects import attributes_of, images_of, loads_as_usual, torchio_version
from patchq.cache.container import VERSION
from patchq.cache.fingerprint import Fingerprint, Uncertain


def _versions() -> list[str]:
    """Any of these may change a voxel's last bit, and the cache must never change a patch."""
    installed = [torchio_version(), *(library.__version__ for library in (torch, numpy, scipy, SimpleITK, nibabel))]
    return [str(VERSION), *(version.partition("+")[0] for version in installed)]


@dataclass(frozen=True)
class Head:
    """A transform's steps up to the first that cannot be cached."""

    steps: list[Any]
    fingerprint: Fingerprint
    ending: str
    """Which transform ended the head, and why."""
    vouchable: bool
    """Whether `cacheable` could make it longer."""

    @classmethod
    def of(cls, steps: list[Any]) -> Head:
        if all(map(is_fixed, steps)):
            with contextlib.suppress(Uncertain, OSError):  # The usual case, for which one fingerprint is enough.
                return cls._cut(steps, "", vouchable=False)
        for length, step in enumerate(steps):
            if is_random(step):
                return cls._cut(steps[:length], f"{name_of(step)} is random", vouchable=False)
            try:
                if not is_fixed(step):
                    raise Uncertain("it is not known to be deterministic")
                Fingerprint(step)
            except (Uncertain, OSError) as reason:
                return cls._cut(steps[:length], f"{name_of(step)} cannot be cached: {reason}", vouchable=True)
        return cls._cut(steps, "", vouchable=False)

    @classmethod
    def _cut(cls, steps: list[Any], ending: str, vouchable: bool) -> Head:
        return cls(steps, Fingerprint(_versions(), steps), ending, vouchable)

    def __str__(self) -> str:
        cached = ", ".join(map(name_of, self.steps))
        text = f"Caching the volumes after {cached}." if cached else "Caching the volumes as they are read."
        if self.ending:
            text += f" {self.ending}, so it and what follows run at every visit."
        if self.vouchable:
            text += " If it is deterministic, wrap it in patchq.cacheable()."
        return text

    @property
    def sees_attributes(self) -> bool:
        """TorchIO's own transforms touch only images, so a subject's other items can stay out of the cache."""
        return self.fingerprint.vouched

    def key(self, subject: Subject) -> str:
        """Raises `Uncertain`, or `OSError` if a file is missing."""
        if not loads_as_usual(subject):
            raise Uncertain("its class loads images in its own way")
        fingerprint = Fingerprint(self._digest.encode(), type(subject).__qualname__.encode())
        for name, image in images_of(subject).items():
            fingerprint.add(name.encode())
            fingerprint.add_image(image)
        if self.sees_attributes:
            plain = [(k, v) for k, v in subject.items() if not isinstance(v, Image)]
            fingerprint.add([list(subject), plain, attributes_of(subject)])
        return fingerprint.digest()

    @functools.cached_property
    def _digest(self) -> str:
        return self.fingerprint.digest()

    @functools.cached_property
    def objects(self) -> dict[str, Any]:
        """What a stored history may refer to, by digest."""
        distinct = {id(thing): thing for thing in self.fingerprint.objects}.values()
        return {Fingerprint(thing, strict=False).digest(): thing for thing in distinct}

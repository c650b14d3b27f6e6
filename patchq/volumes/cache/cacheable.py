"""`cacheable`, which marks a user's transform as deterministic so that its result is cached."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from patchq.core.errors import ArgumentError
from patchq.core.isolation.generators import noting_draws
from patchq.core.isolation.tracing import is_tracing, tracing
from patchq.core.pickles import held_in_pickles
from patchq.data.datasets.catalogue import files_in
from patchq.data.subjects import Image, Subject
from patchq.transforms import monai_steps
from patchq.transforms.steps import MarkedDeterministic, is_random, name_of, random_monai_parts
from patchq.volumes.cache.keys.fingerprint import Fingerprint


@held_in_pickles
class TransformDigest(NamedTuple):
    """The fingerprint of a transform that is marked as deterministic."""

    digest: str
    words: set[str]
    opaque: list[str]


@held_in_pickles
class Cacheable(MarkedDeterministic):
    """A transform that its user has marked as deterministic, with the version that the user gave it."""

    _last_digest = ""
    """The transform's digest after its latest call."""
    _was_called = False
    _drew_from = ""
    """The path of a random generator in the transform that a call has used, or ""."""

    def __init__(self, transform: Callable[..., Any], version: str | int) -> None:
        self.transform, self.version = transform, version

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.parameters()
        try:
            with noting_draws(name_of(self), self.transform, opaque=(Subject, Image)) as drawn:
                is_step = len(args) == 1 and not kwargs
                with self._traced_once(args[0] if args else None):
                    result = monai_steps.call(self.transform, *args) if is_step else self.transform(*args, **kwargs)
            self._drew_from = next(iter(drawn), self._drew_from)
            return result
        finally:
            self._last_digest = Fingerprint(self.transform, strict=False).digest()

    def __repr__(self) -> str:
        return f"cacheable({self.transform!r}, version={self.version!r})"

    def random_part(self) -> str:
        """Return the name of a part that is known to be random, or an empty string."""
        return next(map(name_of, random_monai_parts(self.transform)), self._drew_from)

    def parameters(self) -> TransformDigest:
        """Return the transform's fingerprint. It follows the user's changes, but not the transform's own changes."""
        now = Fingerprint(self.transform, strict=False)
        if now.digest() != self._last_digest:
            self._last_digest = now.digest()
            self._as_given = TransformDigest(now.digest(), now.seen.words, now.seen.opaque)
        return self._as_given

    def _traced_once(self, argument: Any) -> contextlib.AbstractContextManager[Any]:
        """Trace the first call even if it builds no entry, since the transform may keep what it reads then."""
        was_called, self._was_called = self._was_called, True
        if was_called or is_tracing():
            return contextlib.nullcontext()
        own = files_in(argument) if isinstance(argument, Subject) else [argument] * isinstance(argument, os.PathLike)
        return tracing(map(os.fspath, own))


def cacheable(transform: Callable[..., Any], version: str | int) -> Callable[..., Any]:
    """Mark your own transform as deterministic, so that its result is cached.

    An entry is built again when the transform's state changes, or the code that it runs, or a file or an environment
    variable that it reads. Change `version` when anything else changes, such as a database. You can also wrap a reader
    or a masking method. A transform is not cached if it draws from a generator of its own, as MONAI's random ones do,
    or if it holds an object that cannot be pickled.

    Args:
        transform: Any callable, a TorchIO transform of your own included.
        version: A string or a number, which is part of the key.

    Raises:
        ArgumentError: If `transform` is not callable or is one of TorchIO's random ones, or `version` is of
            another type.

    Example:
        >>> import torchio as tio
        >>> halve = cacheable(tio.Lambda(lambda voxels: voxels / 2), version=1)
        >>> transform = tio.Compose([halve, tio.ZNormalization(), tio.RandomFlip()])  # The first two are cached.
        >>> halve.version
        1
    """
    if not callable(transform):
        raise ArgumentError(f"cacheable() needs a callable, not {transform!r}.")
    if not isinstance(version, str | int | float):
        raise ArgumentError(f"The version must be a string or a number, not {version!r}.")
    if is_random(transform):
        raise ArgumentError(f"{name_of(transform)} is random: caching it would repeat one draw in every epoch.")
    return Cacheable(transform, version)

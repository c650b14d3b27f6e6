"""`cacheable`, which marks a user's transform as deterministic so that its result is cached."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from patchq.adapter import Image, Subject, monai_steps
from patchq.adapter.steps import MarkedDeterministic, is_random, name_of, random_monai_parts
from patchq.cache.fingerprint import Fingerprint
from patchq.errors import ArgumentError
from patchq.isolation.generators import noting_draws
from patchq.legacy.cache_v1 import FingerprintV1


class Parameters(NamedTuple):
    """The fingerprint of a transform that is marked as deterministic."""

    digest: str
    legacy_digest: str | None
    """The digest in cache format version 1, or None if that digest misses a part of the transform."""
    words: set[str]
    opaque: list[str]


class Cacheable(MarkedDeterministic):
    """A transform that its user has marked as deterministic, with the version that the user gave it."""

    _left_at = ""
    """The transform's digest after its latest call. Pickles of earlier releases lack it."""
    _drew_from = ""
    """The path of a random generator in the transform that a call has used, or ""."""

    def __init__(self, transform: Callable[..., Any], version: str | int) -> None:
        self.transform, self.version = transform, version

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.parameters()
        try:
            with noting_draws(name_of(self), self.transform, opaque=(Subject, Image)) as drawn:
                is_step = len(args) == 1 and not kwargs
                result = monai_steps.call(self.transform, *args) if is_step else self.transform(*args, **kwargs)
            self._drew_from = next(iter(drawn), self._drew_from)
            return result
        finally:
            self._left_at = Fingerprint(self.transform, strict=False).digest()

    def __repr__(self) -> str:
        return f"cacheable({self.transform!r}, version={self.version!r})"

    def random_part(self) -> str:
        """Return the name of a part that is known to be random, or an empty string."""
        return next(map(name_of, random_monai_parts(self.transform)), self._drew_from)

    def parameters(self) -> Parameters:
        """Return the transform's fingerprint. It follows the user's changes, but not the transform's own changes."""
        now = Fingerprint(self.transform, strict=False)
        if now.digest() != self._left_at:
            legacy, parts = FingerprintV1(self.transform, strict=False), list(dict.fromkeys(now.seen.opaque))
            self._left_at = now.digest()
            self._parameters = Parameters(
                now.digest(),
                None if legacy.seen.blind else legacy.digest(),
                now.seen.words,
                [_unseen(name_of(self), parts)] if parts else [],
            )
        return self._parameters


def cacheable(transform: Callable[..., Any], version: str | int) -> Callable[..., Any]:
    """Mark your own transform as deterministic, so that its result is cached.

    The cache key holds the transform's state and code, and the globals, helpers and files that they name. A warning
    names any part that the key cannot hold. Change `version` when such a part changes. You can also wrap a reader or
    a masking method.
    A transform that is seen to draw from a generator of its own, as MONAI's random ones do, is not cached.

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


def _unseen(name: str, parts: list[str]) -> str:
    more = f", and {len(parts) - 3} more parts" if len(parts) > 3 else ""
    return (
        f"The cache's key for {name} cannot see {'; '.join(parts[:3])}{more}. If that changes the result, change the "
        "version that you give cacheable(), or you will get the old voxels."
    )

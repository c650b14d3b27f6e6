"""A user's word that a transform is deterministic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from patchq.adapter import Image, Subject
from patchq.adapter.steps import MarkedDeterministic, is_random, name_of, random_monai_parts
from patchq.cache.fingerprint import Fingerprint
from patchq.errors import ArgumentError
from patchq.isolation.generators import noting_draws
from patchq.legacy.cache_v1 import FingerprintV1


class Parameters(NamedTuple):
    """What a fingerprint has made of a vouched transform."""

    digest: str
    legacy_digest: str | None
    """That of format version 1, unless it was blind to a part."""
    words: set[str]
    opaque: list[str]


class Cacheable(MarkedDeterministic):
    """A transform that its user has vouched for, with the version that they gave it."""

    _left_at = ""
    """Its digest after its latest call. A released pickle has none."""
    _drew_from = ""
    """A generator of its own that a call has been seen to draw from."""

    def __init__(self, transform: Callable[..., Any], version: str | int) -> None:
        self.transform, self.version = transform, version

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.parameters()
        try:
            with noting_draws(name_of(self), self.transform, opaque=(Subject, Image)) as drawn:
                result = self.transform(*args, **kwargs)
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
        """They follow the user's changes, but not the transform's own bookkeeping."""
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
    """Vouch that `transform` always gives the same result for the same subject, so that it can be cached.

    Its state, its code and the globals, helpers and files that those name are part of the cache key. A warning names
    any part that is not: change `version` when that changes. It also wraps readers and masking methods.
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

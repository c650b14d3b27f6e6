"""A user's word that a transform is deterministic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from patchq.adapter.steps import Vouched, is_random, name_of
from patchq.cache.fingerprint import Fingerprint
from patchq.errors import ArgumentError


class Parameters(NamedTuple):
    """What a fingerprint has made of a vouched transform."""

    digest: str
    legacy_digest: str | None
    """That of format version 1, unless it was blind to a part."""
    words: set[str]
    opaque: list[str]


class Cacheable(Vouched):
    """A transform that its user has vouched for, with the version that they gave it."""

    _left_at = ""
    """Its digest after its latest call. A released pickle has none."""

    def __init__(self, transform: Callable[..., Any], version: str | int) -> None:
        self.transform, self.version = transform, version

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.parameters()
        try:
            return self.transform(*args, **kwargs)
        finally:
            self._left_at = Fingerprint(self.transform, strict=False).digest()

    def __repr__(self) -> str:
        return f"cacheable({self.transform!r}, version={self.version!r})"

    def parameters(self) -> Parameters:
        """They follow the user's changes, but not the transform's own bookkeeping."""
        now = Fingerprint(self.transform, strict=False)
        if now.digest() != self._left_at:
            legacy, parts = Fingerprint(self.transform, strict=False, legacy=True), list(dict.fromkeys(now.seen.opaque))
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

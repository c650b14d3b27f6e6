"""A bucket or a server, with the secrets that open it. They stay here, so that no subject or patch holds them."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from patchq.core.errors import without_secrets
from patchq.core.pickles import held_in_pickles, is_for_a_child


class Signature(NamedTuple):
    """The parts of a URL that are never shown."""

    login: str = ""
    query: str = ""


@dataclass
class Access:
    """What is needed to make requests to a storage."""

    options: Mapping[str, Any] = field(default_factory=dict)
    signatures: list[Signature] = field(default_factory=lambda: [Signature()])
    """Each URL has the number of its own."""


class Storage:
    """The storage at one `origin`, such as "s3://bucket", as one call of `load_subjects` has met it."""

    def __init__(self, origin: str, access: Access | None, token: str | None = None) -> None:
        """`access` is None for a storage whose secrets were left out of a pickle."""
        self.origin, self.access, self._token = origin, access, token or secrets.token_hex(8)
        self.protocol = origin.partition(":")[0]
        self.is_web = self.protocol in ("http", "https")
        self.listings: list[tuple[str, bool]] = []
        """A few listings that show the versions of all the subjects' files: each folder, and whether at all depths."""
        known[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        access = self.access if is_for_a_child() or self.access == Access() else None
        return storage_from_pickle, (self.origin, self._token, access, self.listings)

    def censored(self, text: str) -> str:
        """Remove this storage's secrets from a library's message."""
        for value in _texts_in({} if self.access is None else self.access.options):
            text = text.replace(value, "...")
        return without_secrets(re.sub(r"\?\S*=\S*", "", text))


known: dict[str, Storage] = {}
"""The storages that this process has met, by their tokens."""


@held_in_pickles
def storage_from_pickle(origin: str, token: str, access: Access | None, listings: list[tuple[str, bool]]) -> Storage:
    storage = known.get(token) or Storage(origin, access, token)
    storage.access, storage.listings = storage.access or access, listings
    return storage


held_in_pickles(Access)
held_in_pickles(Signature)


def _texts_in(options: Mapping[str, Any]) -> list[str]:
    """Return the options' values that may be secrets. An address helps to find a fault, and is none."""
    nested = [text for value in options.values() if isinstance(value, Mapping) for text in _texts_in(value)]
    return nested + [value for value in options.values() if isinstance(value, str) and value[3:] and "://" not in value]

"""Refuse data that would give a wrong result, unless the user has allowed that kind of problem.

Training, `predict` and `check` all load data through code that calls `refuse`, so they judge it by the same rules.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from patchq.core.context import holding
from patchq.core.errors import ArgumentError, PatchqError, SubjectError, as_shown, error_like

KINDS = (
    *("ambiguous", "description", "table"),
    *("NaN", "fractional label", "undeclared label", "undeclared channels", "mask as intensities"),
    *("label of colours", "label of layers", "lossy label", "spacing", "orientation"),
    *("empty label", "patch_transform", "random step", "probabilities"),
)
"""The kinds of problem that a user may intend. docs/data.md says what is served for each."""


class Finding(NamedTuple):
    """One problem of one subject or dataset."""

    kind: str
    message: str
    cause: str | None = None
    """A key for the cause. `check` reports the findings of one kind with the same cause as one."""


class _Rules(NamedTuple):
    """The kinds that are let through in a block, and the lists that record them."""

    allowed: frozenset[str]
    lets_all_pass: bool
    records: tuple[list[Finding], ...]


_rules = ContextVar("rules", default=_Rules(frozenset(), False, ()))  # noqa: B039


def allowed_kinds(allow: Any) -> frozenset[str]:
    """Check a user's `allow` argument, and return its kinds."""
    kinds = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
    for kind in (kind for kind in kinds if not isinstance(kind, str) or kind not in KINDS):
        message = f"allow takes a list of the kinds {', '.join(map(repr, KINDS))}, and not {kind!r}."
        raise error_like(ArgumentError, ValueError if isinstance(kind, str) else TypeError, message)
    return frozenset(kinds)


def refuse(kind: str, message: str, *, error: type[PatchqError] = SubjectError, cause: str | None = None) -> None:
    """Raise an error, unless this kind is allowed or `check` is listing all problems. Then the caller goes on."""
    assert kind in KINDS
    rules = _rules.get()
    if not (rules.lets_all_pass or kind in rules.allowed):
        raise error_like(error, ValueError, f'{message} If this is intended, pass allow=["{kind}"].')
    for record in rules.records:
        record.append(Finding(kind, as_shown(message), cause))


def report(finding: Finding) -> None:
    """Tell `check` of a problem that is mended, and so is never refused. The user may not know of it."""
    if (rules := _rules.get()).lets_all_pass:
        for record in rules.records:
            record.append(finding)


def is_allowed(kind: str) -> bool:
    return kind in _rules.get().allowed


def allowing(kinds: frozenset[str]) -> contextlib.AbstractContextManager[None]:
    """Allow these kinds too in a block."""
    if kinds <= (rules := _rules.get()).allowed:
        return contextlib.nullcontext()
    return holding(_rules, rules._replace(allowed=rules.allowed | kinds))


@contextlib.contextmanager
def recording(*, lets_all_pass: bool = False) -> Iterator[list[Finding]]:
    """Yield a list that gets each problem that is let through in the block."""
    rules, found = _rules.get(), list[Finding]()
    with holding(_rules, _Rules(rules.allowed, rules.lets_all_pass or lets_all_pass, (*rules.records, found))):
        yield found

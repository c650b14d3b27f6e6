"""Whether one of TorchIO's objects still runs its class's code."""

from __future__ import annotations

from typing import Any


def has_replaced_methods(thing: Any) -> bool:
    """Whether its user has assigned a function in place of one of its class's methods."""
    return any(callable(getattr(type(thing), name, None)) for name in vars(thing))

"""Detect the methods that users have replaced in TorchIO's objects."""

from __future__ import annotations

from collections.abc import Container
from typing import Any


def has_replaced_methods(thing: Any, harmless: Container[str] = ()) -> bool:
    """Tell whether the user has replaced any method of an object, other than the `harmless` ones."""
    kind = type(thing)
    on_the_object = any(callable(getattr(kind, name, None)) and name not in harmless for name in vars(thing))
    return on_the_object or is_patched_class(kind)


def is_patched_class(kind: type) -> bool:
    """Tell whether one of TorchIO's own transform classes has been given another `apply_transform`."""
    method = getattr(kind, "apply_transform", None) if kind.__module__.startswith("torchio.") else None
    return method is not None and not getattr(method, "__globals__", {}).get("__name__", "").startswith("torchio.")

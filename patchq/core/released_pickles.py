"""Open the pickles of the releases before 0.4, which users' checkpoints hold.

They name each class by the file that it was in, and a queue's pickle holds the queue's private objects.
"""

from __future__ import annotations

import enum
import sys
import types
from collections.abc import Callable
from typing import Any

from patchq.core.pickles import held_in_pickles

Attributes = dict[str, Any]

_NAMES = {
    "adapter.convert": "ChannelFloors",
    "adapter.readers": "Reader read_scan",
    "adapter.results": "LabelMapWithForms ScalarImageWithForms",
    "cache.vouching": "Cacheable cacheable Parameters=_Dropped",
    "datasets.listing": "load_subjects",
    "errors": "ArgumentError PatchqError StateError SubjectError WorkerError error_like also=error_like",
    "files.array_reader": "ArrayReader",
    "files.geometry": "Forms",
    "inference.outputs": "NotANumber",
    "loader": "_EpochSampler=EpochSampler",
    "passes.clock": "Clock=_Private",
    "passes.epoch_hook": "EpochWatch=_Private WatchedOrder=_Private",
    "passes.progress": "PassState=_PassState Progress=_Private",
    "patches.foreground": "ForegroundSampler",
    "plan.clock": "Clock=_Private Lap=_Private Pass=_Private Position=_Private",
    "plan.epoch_hook": "EpochWatch=_Private",
    "plan.order": "SubjectOrder=_Private _EpochWatch=FirstWatch",
    "prediction": "predict _NoSuchImage",
    "records": "Grid",
    "sampling.foreground": "ForegroundSampler",
    "stats": "Stats Metrics=_Private Tally=_Private Work=_Private",
    "tools.check": "Problem Report",
    "tools.figures": "ChannelFigures ClassFigures ImageFigures Spread",
    "visits.cacheable": "Cacheable cacheable Parameters=_Dropped",
    "volumes.fingerprint": "Cacheable cacheable",
    "volumes.folders": "load_subjects",
}
"""The names that each old module no longer has. After a `=` comes today's object, if that has another name."""


class _Private:
    """Stands for a private object. An upgrade turns its attributes into plain values."""


class _Dropped:
    """Stands for a value that is now worked out again when it is needed."""

    def __new__(cls, *_: Any) -> _Dropped:
        return super().__new__(cls)


_PassState = enum.Enum("_PassState", "STARTED PEEK CLAIMED ABANDONED FINISHED")


@held_in_pickles
class FirstWatch(_Private):
    """The first release put this in place of a subject sampler's `set_epoch`. It removes itself at the next call."""

    sampler: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        vars(self.sampler).pop("set_epoch", None)
        return self.sampler.set_epoch(*args, **kwargs)


def _queue(old: Attributes) -> Attributes:
    """Upgrade a queue. It had fewer arguments, and the first release kept its private objects on the queue itself."""
    if "_patchq" not in old:
        old["_patchq"] = {name: old.pop(f"_{name}") for name in ("clock", "order", "prefetch_factor", "worker_init_fn")}
    if isinstance((private := old["_patchq"])["clock"], _Private):
        order = private["order"] and _order(vars(private["order"]), old["subject_sampler"])
        old["_patchq"] = private | {"clock": _clock(vars(private["clock"])), "order": order}
    added = {"patches_per_epoch": None, "subject_weights": None, "evaluation": False, "cache_compression": False}
    return added | {"allow": (), "static": False, "cache_limit": None} | old


def _clock(old: Attributes) -> Attributes:
    upcoming = old["_next"] and vars(old["_next"])
    (latest,) = (old[name] for name in ("_lap", "_pass", "latest") if name in old)
    return {
        "latest": _progress(vars(latest)),
        "next": upcoming,
        "pending": None,
        "as_set": upcoming or {"epoch": 0},
        "last_set": old.get("_last_set"),
        "sets_often": False,
        "times_set": old.get("_times_set", 0),
        "last_replay": 0,
        "furthest": old.get("_furthest", (-1, 0)),
        "redraws": {},
        "redraws_as_set": {},
    }


def _progress(old: Attributes) -> Attributes:
    """Upgrade the record of a pass. Two releases had flags in place of a state. A pickled pass is never open."""
    if "state" in old:
        state = old["state"].name
    else:
        is_claimed = old.get("has_claim") or old["served"] > (old["batch_size"] or old["served"])
        state = "FINISHED" if old["exhausted"] else "ABANDONED" if is_claimed else "PEEK"
    kept = {name: old[name] for name in ("length", "batch_size", "served", "times_set") if name in old}
    short_passes = int(bool(old.get("after_glance") or old.get("follows_short_pass")))
    return kept | {
        "start": vars(old["start"]),
        "state": state,
        "can_redraw": False,
        "short_passes_before": short_passes,
    }


def _order(old: Attributes, sampler: Any) -> Attributes | None:
    if old["sampler"] is not sampler:  # The user had just given the queue another one.
        return None
    watch = old["_watch"] and (old["_watch"].epoch, old["_watch"]._attribute, old["_watch"].calls != old["_calls_seen"])
    return {"draws": {name: old[name] for name in ("drawn", "drawn_for") if name in old}, "watch": watch}


def _stats(old: Attributes) -> Attributes:
    if "log" in old:
        return old
    if "_tally" in old:
        totals = dict(vars(old["_tally"]))
        return {"log": vars(totals.pop("metrics")), **totals}
    totals = {name.removeprefix("_"): value for name, value in old.items()}
    return {"log": vars(totals.pop("work")) | {"skipped": dict.fromkeys(totals.pop("skipped"), "")}, **totals}


_UPGRADES: dict[str, Callable[[Attributes], Attributes]] = {
    "Queue": _queue,
    "Stats": _stats,
    "Cacheable": lambda old: {name: one for name, one in old.items() if not isinstance(one, _Dropped)},
    "ForegroundSampler": lambda old: {"class_weights": None, "ignore": None, "pad_value": 0, "pad_label": 0} | old,
    "Problem": lambda old: {"subjects": [] if old["subject"] is None else [old["subject"]]} | old,
    "Report": lambda old: {"images": {}} | old,
}
"""For each class whose attributes have changed, a function that gives today's. It leaves today's as they are."""


def register(package_name: str) -> None:
    """Make each old name lead to its object, and make each class upgrade its old attributes."""
    package = sys.modules[package_name]
    for path, names in _NAMES.items():
        module = f"{package_name}.{path}"
        for missing in (module.rpartition(".")[0], module):
            sys.modules.setdefault(missing, types.ModuleType(missing))
        for old, _, new in (name.partition("=") for name in names.split()):
            setattr(sys.modules[module], old, globals().get(new) or getattr(package, new or old))
    for name, upgrade in _UPGRADES.items():
        _upgrade_when_loaded(getattr(package, name), upgrade)


def _upgrade_when_loaded(kind: Any, upgrade: Callable[[Attributes], Attributes]) -> None:
    restore = getattr(kind, "__setstate__", lambda self, attributes: self.__dict__.update(attributes))
    kind.__setstate__ = lambda self, attributes: restore(self, upgrade(dict(attributes)))

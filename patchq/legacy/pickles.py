"""Open the pickles of earlier releases, which users' checkpoints hold.

A pickle finds a class by its module and its name, and restores its attributes by their names. So a class that can be in
a pickle needs a line in `_MOVED` when it moves, and a function in `_UPGRADES` when its attributes change.
"""

from __future__ import annotations

import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

from patchq.stats import Metrics, Tally

Attributes = dict[str, Any]

_MOVED = {
    "cache.vouching.Cacheable": "visits.cacheable:Cacheable",
    "cache.vouching.Parameters": "legacy.pickles:Dropped",
    "cache.vouching.cacheable": "visits.cacheable:cacheable",
    "errors.also": "errors:error_like",
    "loader._EpochSampler": "passes.frameworks.lightning:EpochSampler",
    "patches.foreground.ForegroundSampler": "sampling.foreground:ForegroundSampler",
    "plan.clock.Clock": "passes.clock:Clock",
    "plan.clock.Lap": "passes.progress:Progress",
    "plan.clock.Pass": "passes.progress:Progress",
    "plan.clock.Position": "plan.position:Position",
    "plan.epoch_hook.EpochWatch": "passes.epoch_hook:EpochWatch",
    "plan.order.SubjectOrder": "passes.epoch_hook:WatchedOrder",
    "plan.order._EpochWatch": "passes.epoch_hook:EpochWatch",
    "stats.Work": "stats:Metrics",
    "visits.cacheable.Parameters": "legacy.pickles:Dropped",
    "volumes.fingerprint.Cacheable": "visits.cacheable:Cacheable",
    "volumes.fingerprint.cacheable": "visits.cacheable:cacheable",
    "volumes.folders.load_subjects": "datasets.listing:load_subjects",
}


class Dropped:
    """Stands for an object that a pickle holds, and that is now worked out again when it is needed."""

    def __new__(cls, *_: Any) -> Dropped:
        return super().__new__(cls)


def _queue(old: Attributes) -> Attributes:
    """Upgrade a queue. Earlier releases had fewer arguments, and the first kept its private attributes on the queue."""
    if "_patchq" not in old:
        old["_patchq"] = {name: old.pop(f"_{name}") for name in ("clock", "order", "prefetch_factor", "worker_init_fn")}
    added = {"patches_per_epoch": None, "subject_weights": None, "evaluation": False, "cache_compression": False}
    return added | {"allow": ()} | old


def _clock(old: Attributes) -> Attributes:
    """Upgrade a clock. Its latest pass had two other names, and it had no redraws."""
    renamed = {"latest" if name in ("_lap", "_pass") else name: value for name, value in old.items()}
    new = vars(_find("passes.clock:Clock")())
    new["_as_set"] = old["_next"] or new["_next"], new["_redraws"]
    return {name: renamed.get(name, value) for name, value in new.items()}


def _progress(old: Attributes) -> Attributes:
    """Upgrade the record of a pass, which had flags in place of a state. A pickled pass is never open."""
    new = vars(_find("passes.progress:Progress")(old["start"], old["length"], old["batch_size"]))
    if "state" not in old:
        is_claimed = old.get("has_claim") or old["served"] > (old["batch_size"] or old["served"])
        state = "FINISHED" if old["exhausted"] else "ABANDONED" if is_claimed else "PEEK"
        new["state"] = _find("passes.progress:PassState")[state]
    new["can_redraw"] = False
    new["short_passes_before"] = int(bool(old.get("after_glance") or old.get("follows_short_pass")))
    return {name: old.get(name, value) for name, value in new.items()}


def _stats(old: Attributes) -> Attributes:
    """Upgrade a `Stats`. The first release kept the totals in the `Stats` itself."""
    if "_tally" in old:
        return old
    totals = {name.removeprefix("_"): value for name, value in old.items()}
    metrics = Metrics(**vars(totals.pop("work")), skipped=dict.fromkeys(totals.pop("skipped"), ""))
    return {"_tally": Tally(**totals, metrics=metrics)}


_UPGRADES: dict[str, Callable[[Attributes], Attributes]] = {
    "queue:Queue": _queue,
    "passes.clock:Clock": _clock,
    "passes.progress:Progress": _progress,
    "stats:Stats": _stats,
    "visits.cacheable:Cacheable": lambda old: {name: one for name, one in old.items() if not isinstance(one, Dropped)},
    "tools.check:Problem": lambda old: {"subjects": [] if old["subject"] is None else [old["subject"]]} | old,
    "tools.check:Report": lambda old: {"images": {}} | old,
}


def register() -> None:
    """Make each old name lead to its object, and make each class upgrade its old attributes."""
    for old, new in _MOVED.items():
        module, name = f"patchq.{old}".rsplit(".", 1)
        for missing in (module.rpartition(".")[0], module):
            sys.modules.setdefault(missing, types.ModuleType(missing))
        setattr(sys.modules[module], name, _find(new))
    for name, upgrade in _UPGRADES.items():
        _upgrade_when_loaded(_find(name), upgrade)


def _upgrade_when_loaded(kind: Any, upgrade: Callable[[Attributes], Attributes]) -> None:
    restore = getattr(kind, "__setstate__", lambda self, attributes: self.__dict__.update(attributes))
    kind.__setstate__ = lambda self, attributes: restore(self, upgrade(dict(attributes)))


def _find(name: str) -> Any:
    return pkgutil.resolve_name(f"patchq.{name}")

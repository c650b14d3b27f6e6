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

from patchq.core.stats import Tally, VisitLog

Attributes = dict[str, Any]

_MOVED = {
    "stats.Metrics": "core.stats:VisitLog",
    "adapter.readers.Reader": "data.subjects.readers:Reader",
    "adapter.readers.read_scan": "data.subjects.readers:read_scan",
    "datasets.listing.load_subjects": "data.datasets.listing:load_subjects",
    "errors.ArgumentError": "core.errors:ArgumentError",
    "errors.error_like": "core.errors:error_like",
    "files.array_reader.ArrayReader": "data.files.stores.array_reader:ArrayReader",
    "passes.clock.Clock": "serving.epochs.clock:Clock",
    "passes.epoch_hook.EpochWatch": "serving.epochs.epoch_hook:EpochWatch",
    "passes.epoch_hook.WatchedOrder": "serving.epochs.epoch_hook:WatchedOrder",
    "passes.progress.PassState": "serving.epochs.progress:PassState",
    "passes.progress.Progress": "serving.epochs.progress:Progress",
    "prediction.predict": "prediction.predicting:predict",
    "sampling.foreground.ForegroundSampler": "patches.sampling.foreground:ForegroundSampler",
    "stats.Stats": "core.stats:Stats",
    "stats.Tally": "core.stats:Tally",
    "tools.check.Problem": "tools.check.report:Problem",
    "tools.check.Report": "tools.check.report:Report",
    "tools.figures.ChannelFigures": "tools.check.figures:ChannelFigures",
    "tools.figures.ClassFigures": "tools.check.figures:ClassFigures",
    "tools.figures.ImageFigures": "tools.check.figures:ImageFigures",
    "tools.figures.Spread": "tools.check.figures:Spread",
    "visits.cacheable.Cacheable": "volumes.cache.cacheable:Cacheable",
    "visits.cacheable.cacheable": "volumes.cache.cacheable:cacheable",
    "cache.vouching.Cacheable": "volumes.cache.cacheable:Cacheable",
    "cache.vouching.Parameters": "core.pickles:Dropped",
    "cache.vouching.cacheable": "volumes.cache.cacheable:cacheable",
    "errors.also": "core.errors:error_like",
    "loader._EpochSampler": "serving.frameworks.lightning:EpochSampler",
    "patches.foreground.ForegroundSampler": "patches.sampling.foreground:ForegroundSampler",
    "plan.clock.Clock": "serving.epochs.clock:Clock",
    "plan.clock.Lap": "serving.epochs.progress:Progress",
    "plan.clock.Pass": "serving.epochs.progress:Progress",
    "plan.clock.Position": "plan.position:Position",
    "plan.epoch_hook.EpochWatch": "serving.epochs.epoch_hook:EpochWatch",
    "plan.order.SubjectOrder": "serving.epochs.epoch_hook:WatchedOrder",
    "plan.order._EpochWatch": "serving.epochs.epoch_hook:EpochWatch",
    "stats.Work": "core.stats:VisitLog",
    "visits.cacheable.Parameters": "core.pickles:Dropped",
    "volumes.fingerprint.Cacheable": "volumes.cache.cacheable:Cacheable",
    "volumes.fingerprint.cacheable": "volumes.cache.cacheable:cacheable",
    "volumes.folders.load_subjects": "data.datasets.listing:load_subjects",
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
    new = vars(_find("serving.epochs.clock:Clock")())
    new["_as_set"] = old["_next"] or new["_next"], new["_redraws"]
    return {name: renamed.get(name, value) for name, value in new.items()}


def _progress(old: Attributes) -> Attributes:
    """Upgrade the record of a pass, which had flags in place of a state. A pickled pass is never open."""
    new = vars(_find("serving.epochs.progress:Progress")(old["start"], old["length"], old["batch_size"]))
    if "state" not in old:
        is_claimed = old.get("has_claim") or old["served"] > (old["batch_size"] or old["served"])
        state = "FINISHED" if old["exhausted"] else "ABANDONED" if is_claimed else "PEEK"
        new["state"] = _find("serving.epochs.progress:PassState")[state]
    new["can_redraw"] = False
    new["short_passes_before"] = int(bool(old.get("after_glance") or old.get("follows_short_pass")))
    return {name: old.get(name, value) for name, value in new.items()}


def _stats(old: Attributes) -> Attributes:
    """Upgrade a `Stats`. The first release kept the totals in the `Stats` itself."""
    if "_tally" in old:
        return old
    totals = {name.removeprefix("_"): value for name, value in old.items()}
    log = VisitLog(**vars(totals.pop("work")), skipped=dict.fromkeys(totals.pop("skipped"), ""))
    return {"_tally": Tally(**totals, log=log)}


_UPGRADES: dict[str, Callable[[Attributes], Attributes]] = {
    "queue:Queue": _queue,
    "serving.epochs.clock:Clock": _clock,
    "serving.epochs.progress:Progress": _progress,
    "core.stats:Stats": _stats,
    "core.stats:Tally": lambda old: {"log" if name == "metrics" else name: one for name, one in old.items()},
    "volumes.cache.cacheable:Cacheable": lambda old: {
        name: one for name, one in old.items() if not isinstance(one, Dropped)
    },
    "tools.check.report:Problem": lambda old: {"subjects": [] if old["subject"] is None else [old["subject"]]} | old,
    "tools.check.report:Report": lambda old: {"images": {}} | old,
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

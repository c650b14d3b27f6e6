"""Where released versions kept the classes and functions that users' pickles name.

A pickle finds a class by its module and name, so each of these must resolve for ever.
"""

from __future__ import annotations

import importlib
import sys
import types

_MOVED = {
    "patchq.errors.also": "patchq.errors.error_like",
    "patchq.patches.foreground.ForegroundSampler": "patchq.sampling.foreground.ForegroundSampler",
    "patchq.plan.clock.Lap": "patchq.plan.clock.Pass",
    "patchq.plan.clock.Position": "patchq.plan.position.Position",
    "patchq.plan.order._EpochWatch": "patchq.plan.epoch_hook.EpochWatch",
    "patchq.stats.Work": "patchq.stats.Metrics",
    "patchq.volumes.fingerprint.Cacheable": "patchq.cache.vouching.Cacheable",
    "patchq.volumes.fingerprint.cacheable": "patchq.cache.vouching.cacheable",
    "patchq.volumes.folders.load_subjects": "patchq.datasets.listing.load_subjects",
}


def register() -> None:
    """Make each old name lead to the object's present place."""
    for old, new in _MOVED.items():
        (old_module, old_name), (module, name) = old.rsplit(".", 1), new.rsplit(".", 1)
        moved = getattr(importlib.import_module(module), name)
        package = old_module.rpartition(".")[0]
        for missing in (package, old_module):
            sys.modules.setdefault(missing, types.ModuleType(missing))
        setattr(sys.modules[old_module], old_name, moved)

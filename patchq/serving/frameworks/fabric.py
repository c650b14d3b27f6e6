"""Lightning's Fabric, which splits a loader in `setup_dataloaders`."""

from __future__ import annotations

from patchq.core.errors import ArgumentError
from patchq.plan.world import World
from patchq.serving.frameworks.base import Framework
from patchq.serving.frameworks.callers import caller


def calling_fabric() -> Framework | None:
    """Return the framework, if Fabric is reading a loader's `sampler` in order to replace it."""
    if (found := caller("fabric.fabric", "_requires_distributed_sampler", depth=4)) is None:
        return None
    ranks = found["self"].strategy.distributed_sampler_kwargs
    return Framework(World(ranks["rank"], ranks["num_replicas"]))


def refuse_stock_loader() -> None:
    """Refuse a stock loader over a queue that is not split. It does not show whether Fabric was told to split it."""
    found = caller("fabric.wrappers", "__iter__", depth=13)
    if found is not None and not hasattr(found["self"]._dataloader, "set_epoch"):
        raise ArgumentError(
            "Fabric splits TorchIO's queue over the ranks, and cannot split this one through a stock loader, so each "
            "rank would serve every subject. Use patchq.SubjectsLoader, or pass shard=True or shard=False to the queue."
        )

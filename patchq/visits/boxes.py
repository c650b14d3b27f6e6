"""Compute a volume's deferred steps: whole where that is needed or cheaper, and otherwise in each patch's box."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

from patchq.isolation.scope import steady
from patchq.records import Patch, Volume
from patchq.stats import Metrics
from patchq.transforms.deferred import Deferred, Demand, computed
from patchq.voxels import ArrayVoxels, Box, Voxels, copy_box


def deferred_in(voxels: Mapping[str, Voxels]) -> dict[str, Deferred]:
    return {name: image for name, image in voxels.items() if isinstance(image, Deferred)}


def ready_to_sample(volume: Volume, demand: Demand, needed: Collection[str], metrics: Metrics) -> Volume:
    """The volume with the images that are `needed` whole computed, and any that boxes would be slower for."""
    images = deferred_in(volume.voxels)
    whole = {name: images[name] for name in demand.whole_images(images, needed)}
    return volume._replace(voxels=volume.voxels | _computed(whole, None, metrics))


def cut(patch: Patch, demand: Demand, metrics: Metrics) -> Patch:
    """A crop of a volume that has deferred images, with voxels of its own."""
    made = _computed(deferred_in(patch.voxels), Box(patch.corner, demand.size), metrics)
    images = patch.metadata.images.items()
    own = {name: made.get(name) or copy_box(patch.voxels[name], patch.corner, image.shape) for name, image in images}
    return patch._replace(voxels=own, is_cut=True)


def _computed(images: dict[str, Deferred], box: Box | None, metrics: Metrics) -> dict[str, Voxels]:
    with metrics.timing("transform"), steady():
        results = computed(images, box, functools.partial(metrics.timing, "transform"))
    return {name: ArrayVoxels.of(data) for name, data in results.items()}

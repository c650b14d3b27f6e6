"""`Augment`, nnU-Net's default augmentation as a TorchIO transform."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from patchq.core.errors import ArgumentError
from patchq.core.voxels import Array, Box, Voxels, values_in
from patchq.data.subjects import Subject
from patchq.data.subjects.access import images_of, is_label, with_voxels
from patchq.nnunet.draws import Recipe, draw
from patchq.nnunet.intensity import change_intensities
from patchq.nnunet.normalising import MASKED
from patchq.nnunet.spatial import Cut
from patchq.prediction.mirror import checked_axes, spatial_axes
from patchq.transforms.own_steps import SurroundedStep


class Augment(SurroundedStep):
    """nnU-Net's default augmentation, for a queue's `patch_transform`.

    It turns, scales and mirrors the patch in one resampling that sees the volume around it. Then it may add noise,
    blur, and change the brightness, contrast, resolution and gamma. The odds and the ranges are nnU-Net's, and suit
    normalised intensities. Intensity images become float32, and label maps keep their dtype.

    Args:
        mirror: The axes that are each flipped half of the time: of 0, 1 and 2, or of "LR", "AP" and "IS".
        keep_zeros: Hold the voxels that were 0 in every channel at 0. With None, this is done for the channels to
            which `Preprocess` has given a masked z-score.

    Raises:
        ArgumentError: If `mirror` has anything but those axes.

    Example:
        >>> import patchq
        >>> subjects, sampler = patchq.load_subjects("data_samples"), patchq.ForegroundSampler(16)
        >>> patch = next(iter(patchq.Queue(subjects, 8, 2, sampler, patch_transform=Augment(mirror=(1, 2)))))
        >>> patch["image"].shape, patch["image"].data.dtype
        ((1, 16, 16, 16), torch.float32)
    """

    def __init__(
        self, *, mirror: int | str | Iterable[int | str] | None = (0, 1, 2), keep_zeros: bool | None = None
    ) -> None:
        super().__init__()
        if not isinstance(keep_zeros, bool | np.bool_ | None):
            raise ArgumentError(f"keep_zeros must be True, False or None, not {keep_zeros!r}.")
        self.mirror = tuple(checked_axes(() if mirror is None else mirror))
        self.keep_zeros = None if keep_zeros is None else bool(keep_zeros)
        self.args_names = ["mirror", "keep_zeros"]

    def apply_around(self, patch: Subject, sources: Mapping[str, Voxels], place: Box, extent: Box) -> Subject:
        images = images_of(patch)
        scans = [name for name, image in images.items() if not is_label(image)]
        mirror = tuple(spatial_axes(self.mirror, next(iter(images.values())).affine))
        random = np.random.default_rng(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
        drawn = draw(random, Recipe.for_size(place.size, mirror), sum(sources[name].shape[0] for name in scans))
        cut = Cut.of(drawn.matrix, drawn.flips, place.size, place, extent)

        @functools.cache
        def read(name: str, box: Box) -> Array:
            return values_in(sources[name], *box)

        made = {}
        for name in images:
            dtype = read(name, cut.box or place).dtype if name not in scans else np.float32
            made[name] = np.empty((sources[name].shape[0], *place.size), np.float32 if dtype == np.float16 else dtype)
            cut.fill(made[name], functools.partial(read, name), None if name in scans else 0)
        channels = [channel for name in scans for channel in made[name]]
        for channel, own in zip(channels, drawn.channels, strict=True):
            change_intensities(channel, own, drawn.flips)
        if masked := self._masked(patch, {name: len(made[name]) for name in scans}):
            kept = np.empty((1, *place.size), bool)
            cut.fill(kept, lambda box: np.any([read(name, box)[n] != 0 for name, n in masked], axis=0)[None], 0)
            for name, number in masked:
                np.copyto(made[name][number], 0, where=~kept[0])
        dtypes = {name: torch.float32 if name in scans else sources[name].dtype for name in images}
        return with_voxels(patch, {name: torch.from_numpy(data).to(dtypes[name]) for name, data in made.items()})

    def _masked(self, patch: Subject, counts: Mapping[str, int]) -> list[tuple[str, int]]:
        """Return the channels whose common zeros stay 0, each as its image's name and its number there."""
        if self.keep_zeros is not None:
            return [(name, number) for name, count in counts.items() for number in range(count) if self.keep_zeros]
        # A subclass of `Preprocess` has another name in the history, and the same arguments.
        found = [given["channels"] for _, given in patch.applied_transforms if {"channels", "reading"} <= given.keys()]
        if not found or len(found[-1]) != counts.get("image"):
            return []
        return [("image", number) for number, how in enumerate(found[-1]) if how["scheme"] == MASKED]

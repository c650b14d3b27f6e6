"""The work that every contestant does, and the volumes that it is done on."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import nibabel as nib
import numpy as np


@dataclass(frozen=True)
class Workload:
    contestants: tuple[str, ...]
    subjects: int = 16
    zoom: int = 1
    label: bool = True
    preprocess: bool = False
    augment: tuple[str, ...] = ()
    only_the_import: bool = False
    """patchq gets TorchIO's own arguments: every transform in the dataset, and no cache."""
    cached_alone: bool = False
    """As `only_the_import`, with a cache."""
    tutorial: bool = False
    """The transforms are those of TorchIO's tutorial."""
    heavy: bool = False
    """Preprocess with a resampling and a masked normalisation."""
    resampled: bool = False
    """Resample after normalising, which makes nearly every value distinct."""
    patch: tuple[int, int, int] = (96, 96, 96)
    batch: int = 2
    channels: int = 1
    """The image is its file this many times over."""
    pinned: bool = False
    """Ask for pinned batches. Without a GPU, a plain copy stands for the pinning."""
    evict: bool = False
    """Drop the cache's files from the page cache before each epoch."""
    step: float = 0
    """Seconds that the trainer sleeps for each batch."""
    epochs: int = 1
    """The fewest that are timed."""

    @property
    def per_volume(self) -> int:
        return 4 * self.batch

    @property
    def max_length(self) -> int:
        return 16 * self.batch

    @property
    def worker_counts(self) -> tuple[int, ...]:
        return (2,) if self.step else (0, 2)


CACHING = ("patchq", "tio.Queue", "nnU-Net", "MONAI CacheDataset", "MONAI PersistentDataset", "copy limit")
AUGMENTING = ("patchq", "tio.Queue", "tio.Queue, on patches")
PACKED = ("patchq, compressed", "nnU-Net")
PORTED = tuple(f"patchq, stage {stage}" for stage in (2, 3, 4))
USUAL = ("flip", "affine", "noise", "gamma")
WORKLOADS = {
    "plain": Workload(("patchq", "tio.Queue"), label=False),
    "label": Workload(("patchq", "tio.Queue")),
    "cached": Workload(CACHING, preprocess=True),
    "large": Workload(CACHING, subjects=4, zoom=2, preprocess=True),
    "cached-cold": Workload(("patchq", "nnU-Net"), preprocess=True, evict=True),
    "large-cold": Workload(("patchq", "nnU-Net"), subjects=4, zoom=2, preprocess=True, evict=True),
    "augment": Workload((*AUGMENTING, "nnU-Net", "MONAI CacheDataset"), subjects=8, preprocess=True, augment=USUAL),
    "elastic": Workload(
        AUGMENTING, subjects=2, preprocess=True, augment=("flip", "affine", "elastic", "noise", "gamma")
    ),
    "dropin": Workload(("patchq", "tio.Queue"), subjects=8, preprocess=True, augment=USUAL, only_the_import=True),
    "dropin-heavy": Workload(
        ("patchq", "tio.Queue"),
        subjects=4,
        preprocess=True,
        heavy=True,
        augment=("bias field", "noise", "flip", "affine", "elastic"),
        only_the_import=True,
    ),
    "tutorial": Workload(("patchq", "tio.Queue", *PORTED), label=False, tutorial=True, only_the_import=True, epochs=3),
    "dropin-large": Workload(
        ("patchq", "tio.Queue"),
        subjects=4,
        zoom=2,
        label=False,
        preprocess=True,
        augment=("flip", "affine", "gamma"),
        cached_alone=True,
    ),
    "compressed": Workload(PACKED, preprocess=True),
    "compressed-large": Workload(PACKED, subjects=4, zoom=2, preprocess=True),
    "compressed-cold": Workload(PACKED, preprocess=True, evict=True),
    "compressed-large-cold": Workload(PACKED, subjects=4, zoom=2, preprocess=True, evict=True),
    "compressed-augment": Workload(PACKED, subjects=8, preprocess=True, augment=USUAL),
    "compressed-resampled": Workload(PACKED, subjects=4, preprocess=True, resampled=True),
    "waits-files": Workload(("patchq", "tio.Queue"), step=0.1),
    "waits-cached": Workload(("patchq",), preprocess=True, patch=(128, 128, 128), step=0.05),
    "waits-pinned": Workload(("patchq",), preprocess=True, patch=(128, 128, 128), step=0.05, channels=4, pinned=True),
    "waits-augment": Workload(("patchq",), preprocess=True, augment=("flip", "affine", "noise"), step=0.06),
    "waits-cold": Workload(("patchq",), zoom=2, preprocess=True, evict=True, step=0.1),
    "waits-slices": Workload(("patchq",), preprocess=True, patch=(160, 160, 1), batch=64, step=0.05),
}
QUICK = ("plain", "label", "cached", "large", "augment", "dropin", "compressed", "waits-cached", "waits-pinned")
"""With the first peer of each alone, they take about a quarter of an hour."""


def volumes(folder: Path, workload: Workload) -> list[tuple[Path, Path]]:
    """The MNI152 template as int16 with each subject's own noise in every voxel, and labels from its tissue maps."""
    pairs = [
        (folder / f"image_{workload.zoom}_{number}.nii.gz", folder / f"label_{workload.zoom}_{number}.nii.gz")
        for number in range(workload.subjects)
    ]
    if pairs[-1][1].exists():
        return pairs
    folder.mkdir(parents=True, exist_ok=True)
    t1, gm, wm = (
        nib.load(str(files("nilearn.datasets.data") / f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz"))
        for kind in ("t1", "gm", "wm")
    )
    grey, white = (tissue.get_fdata() / tissue.get_fdata().max() for tissue in (gm, wm))
    image = (t1.get_fdata() * 1000 / t1.get_fdata().max()).astype(np.float32)
    label = np.argmax([1 - grey - white, grey, white], axis=0).astype(np.uint8)
    for axis in range(3):
        image, label = image.repeat(workload.zoom, axis), label.repeat(workload.zoom, axis)
    affine = t1.affine @ np.diag([1 / workload.zoom] * 3 + [1])
    for number, (image_path, label_path) in enumerate(pairs):
        if label_path.exists():
            continue
        noise = 20 * np.random.default_rng(number).standard_normal(image.shape, np.float32)
        nib.save(nib.Nifti1Image((image + noise).astype(np.int16), affine), image_path)
        nib.save(nib.Nifti1Image(label, affine), label_path)
    return pairs

"""Each contestant, set up as its documentation advises. Each returns a function that gives one epoch's images."""

import math
import random
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchio as tio

from benchmarks.workloads import Workload

Pairs = list[tuple[Path, Path]]
Epoch = Callable[[], Iterable[torch.Tensor]]


def torchio_parts(pairs: Pairs, work: Workload) -> tuple[list, list, list, tio.data.PatchSampler]:
    files = [([image] * work.channels if work.channels > 1 else image, label) for image, label in pairs]
    subjects = [tio.Subject(image=tio.ScalarImage(image), label=tio.LabelMap(label)) for image, label in files]
    steps = {
        "flip": tio.RandomFlip((0, 1, 2)),
        "affine": tio.RandomAffine(0.1, 10),
        "elastic": tio.RandomElasticDeformation(),
        "noise": tio.RandomNoise(),
        "gamma": tio.RandomGamma(),
        "bias field": tio.RandomBiasField(),
    }
    normalise = (
        [tio.Resample(1.1), tio.ZNormalization(tio.ZNormalization.mean)] if work.heavy else [tio.ZNormalization()]
    )
    normalise += [tio.Resample(1.1)] if work.resampled else []
    if work.tutorial:
        return subjects, tutorial_steps(pairs), [], tio.UniformSampler(work.patch)
    return (
        subjects,
        [tio.ToCanonical(), *normalise] if work.preprocess else [],
        [steps[name] for name in work.augment],
        tio.LabelSampler(work.patch) if work.label else tio.UniformSampler(work.patch),
    )


def tutorial_steps(pairs: Pairs) -> list:
    landmarks = tio.HistogramStandardization.train([image for image, _ in pairs[:2]], progress=False)
    return [
        tio.ToCanonical(),
        tio.CropOrPad((192, 240, 192)),
        tio.RandomMotion(p=0.2),
        tio.HistogramStandardization({"image": landmarks}),
        tio.RandomBiasField(p=0.3),
        tio.ZNormalization(tio.ZNormalization.mean),
        tio.RandomNoise(p=0.5),
        tio.RandomFlip(),
        tio.OneOf({tio.RandomAffine(): 0.8, tio.RandomElasticDeformation(): 0.2}),
        tio.OneHot(),
    ]


def composed(steps: list) -> tio.Compose | None:
    return tio.Compose(steps) if steps else None


def ported(steps: list, stage: int) -> tuple[list, list]:
    """The tutorial's steps for the dataset and for patches, at a stage of the port in docs/augmentation.md."""
    canonical, crop, motion, histogram, bias, normalise, noise, flip, warp, _ = steps
    if stage >= 3:
        steps = [canonical, crop, histogram, motion, bias, normalise, *steps[6:]]
    return (steps[:6], [flip, warp, noise, tio.OneHot(3)]) if stage >= 4 else (steps, [])


def with_patchq(pairs: Pairs, work: Workload, workers: int, scratch: Path, stage: int = 1, **more: bool) -> Epoch:
    import patchq

    subjects, preprocess, augment, sampler = torchio_parts(pairs, work)
    options = {"cache_dir": scratch if work.preprocess else None, "patch_transform": composed(augment)}
    if stage > 1:
        preprocess, augment = ported(preprocess, stage)
        options = {"cache_dir": scratch, "patch_transform": composed(augment)}
    elif work.only_the_import or work.cached_alone:
        options, preprocess = {"cache_dir": scratch} if work.cached_alone else {}, preprocess + augment
    dataset = tio.SubjectsDataset(subjects, composed(preprocess))
    loader = patchq.SubjectsLoader(
        patchq.Queue(dataset, work.max_length, work.per_volume, sampler, num_workers=workers, **options, **more),
        work.batch,
        pin_memory=work.pinned,
    )
    return lambda: (batch["image"][tio.DATA] for batch in loader)


def with_torchio(pairs: Pairs, work: Workload, workers: int, scratch: Path, on_patches: bool = False) -> Epoch:
    subjects, preprocess, augment, sampler = torchio_parts(pairs, work)
    dataset = tio.SubjectsDataset(subjects, composed(preprocess if on_patches else preprocess + augment))
    # A sampler runs in the trainer's process, as does anything else that is done to a tio.Queue's patches.
    queue = tio.Queue(dataset, work.max_length, work.per_volume, sampler, num_workers=workers)
    collate = partial(transform_and_collate, tio.Compose(augment)) if on_patches else None
    loader = tio.SubjectsLoader(queue, batch_size=work.batch, collate_fn=collate)
    return lambda: (batch["image"][tio.DATA] for batch in loader)


def transform_and_collate(transform: tio.Compose, patches: list[tio.Subject]) -> dict:
    return tio.SubjectsLoader._collate([transform(patch) for patch in patches])


def with_monai(pairs: Pairs, work: Workload, workers: int, scratch: Path, in_memory: bool) -> Epoch:
    from monai import data
    from monai import transforms as t

    keys, rotation = ["image", "label"], [math.radians(10)] * 3
    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    steps = [
        t.LoadImaged(keys, ensure_channel_first=True, dtype=None),
        t.Orientationd(keys, axcodes="RAS"),
        t.NormalizeIntensityd("image"),
        t.CastToTyped(keys, (torch.float32, torch.uint8)),
        t.FgBgToIndicesd("label"),
        t.EnsureTyped(keys, track_meta=False),
        t.RandCropByPosNegLabeld(keys, "label", work.patch, pos=1, neg=0, num_samples=work.per_volume, **indices),
    ]
    if work.augment:
        affine = {"rotate_range": rotation, "scale_range": [0.1] * 3, "mode": ("bilinear", "nearest")}
        steps += [t.RandFlipd(keys, 0.5, axis) for axis in range(3)]
        steps += [t.RandAffined(keys, work.patch, 1, cache_grid=True, **affine)]
        steps += [t.RandGaussianNoised("image", 1), t.RandAdjustContrastd("image", 1)]
    items = [dict(zip(keys, pair, strict=True)) for pair in pairs]
    if in_memory:
        dataset = data.CacheDataset(items, t.Compose(steps), num_workers=2, copy_cache=False, progress=False)
    else:
        dataset = data.PersistentDataset(items, t.Compose(steps), scratch)
    data.set_track_meta(not in_memory)
    # A MONAI batch is one volume's patches, so it is split, at no cost, and mixes no subjects.
    loader = data.DataLoader(dataset, workers, batch_size=1, shuffle=True, persistent_workers=workers > 0)
    return lambda: (part for batch in loader for part in batch["image"].split(work.batch))


def preprocessed(pair: tuple[Path, Path], work: Workload) -> tuple[np.ndarray, np.ndarray]:
    (subject,), preprocess, _, _ = torchio_parts([pair], work)
    subject = tio.Compose(preprocess)(subject)
    return np.ascontiguousarray(subject.image.numpy()), np.ascontiguousarray(subject.label.numpy())


def nnunet_preprocess(pairs: Pairs, work: Workload, scratch: Path) -> None:
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
    from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2

    for number, pair in enumerate(pairs):
        image, label = preprocessed(pair, work)
        label = label.astype(np.int16)
        properties = {"class_locations": DefaultPreprocessor._sample_foreground_locations(label, [1, 2])}
        (blocks, chunks), (label_blocks, label_chunks) = (
            comp_blosc2_params(array.shape, work.patch, array.itemsize) for array in (image, label)
        )
        name = str(scratch / f"case{number}")
        nnUNetDatasetBlosc2.save_case(image, label, properties, name, chunks, blocks, label_chunks, label_blocks)


def nnunet_transforms(work: Workload) -> Callable:
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms

    angle = math.radians(10)
    # Nearest-neighbour labels, like the others': nnU-Net's own default is slower.
    affine = {
        "p_rotation": 1,
        "rotation": (-angle, angle),
        "p_scaling": 1,
        "scaling": (0.9, 1.1),
        "mode_seg": "nearest",
    }
    return ComposeTransforms(
        [
            SpatialTransform(work.patch, 0, False, **affine),
            GaussianNoiseTransform((0, 0.1), p_per_channel=1, synchronize_channels=True),
            GammaTransform((0.7, 1.5), p_invert_image=0, synchronize_channels=False, p_per_channel=1, p_retain_stats=0),
            MirrorTransform((0, 1, 2)),
        ]
    )


def with_nnunet(pairs: Pairs, work: Workload, workers: int, scratch: Path) -> Epoch:
    from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
    from nnunetv2.training.data_augmentation.compute_initial_patch_size import get_patch_size
    from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    final, angles = work.patch, (-math.radians(10), math.radians(10))
    first = get_patch_size(final, angles, angles, angles, (0.9, 1.1)) if work.augment else final
    labels = LabelManager({"background": 0, "grey": 1, "white": 2}, None)
    transforms = nnunet_transforms(work) if work.augment else None
    loader = nnUNetDataLoader(
        nnUNetDatasetBlosc2(str(scratch)), work.batch, first, final, labels, 1, transforms=transforms
    )
    if workers:
        loader = NonDetMultiThreadedAugmenter(loader, None, workers, num_cached=6, wait_time=0.002)
    return lambda: (next(loader)["data"] for _ in range(len(pairs) * work.per_volume // work.batch))


def copy_limit(pairs: Pairs, work: Workload, workers: int, scratch: Path) -> Epoch:
    """Nothing but copying crops out of RAM into new batches: by NumPy, or with `workers`, by torch's threads."""
    arrays = [preprocessed(pair, work) for pair in pairs]
    volumes = [tuple(map(torch.from_numpy, pair)) for pair in arrays] if workers else arrays
    empty = torch.empty if workers else np.empty

    def epoch() -> Iterable[torch.Tensor]:
        for _ in range(len(pairs) * work.per_volume // work.batch):
            batch = [empty((work.batch, 1, *work.patch), dtype=array.dtype) for array in volumes[0]]
            for row, volume in enumerate(random.choices(volumes, k=work.batch)):
                starts = [random.randint(0, n - p) for n, p in zip(volume[0].shape[1:], work.patch, strict=True)]
                box = (slice(None), *(slice(start, start + p) for start, p in zip(starts, work.patch, strict=True)))
                for out, array in zip(batch, volume, strict=True):
                    out[row] = array[box]
            yield batch[0]

    return epoch


CONTESTANTS: dict[str, Callable[[Pairs, Workload, int, Path], Epoch]] = {
    "patchq": with_patchq,
    **{f"patchq, stage {stage}": partial(with_patchq, stage=stage) for stage in (2, 3, 4)},
    "patchq, compressed": partial(with_patchq, cache_compression=True),
    "tio.Queue": with_torchio,
    "tio.Queue, on patches": partial(with_torchio, on_patches=True),
    "MONAI CacheDataset": partial(with_monai, in_memory=True),
    "MONAI PersistentDataset": partial(with_monai, in_memory=False),
    "nnU-Net": with_nnunet,
    "copy limit": copy_limit,
}

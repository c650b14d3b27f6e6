"""The work of each feature in `benchmarks.features`: patchq's side first, and then the peer's."""

import itertools
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import torch
import torchio as tio
from monai import data as monai_data
from monai import transforms as t
from monai.inferers import sliding_window_inference

import patchq
from benchmarks.scans import Scans, scaled, subjects_of

Round = Callable[[], object]
KEYS = ["image", "label"]


class Feature(NamedTuple):
    sides: Callable[[Scans, float], list[Round]]
    peer: str
    size: float = 1
    other_size: float = 10


def epoch_of(library, subjects, sampler, each: int, transform=None, batch: int = 4, **options) -> Round:
    queue = library.Queue(tio.SubjectsDataset(subjects, transform), max(32, each), each, sampler, **options)
    loader = library.SubjectsLoader(queue, batch_size=batch)
    return lambda: [batch["image"][tio.DATA].shape for batch in loader]


def both_queues(*arguments, **options) -> list[Round]:
    return [epoch_of(library, *arguments, **options) for library in (patchq, tio)]


def one_step(step: Callable[[], tio.Transform], scans: Scans, size: float) -> list[Round]:
    return both_queues(scans.in_memory(scaled((96, 112, 80), size), 2), tio.UniformSampler(32), 8, step())


STEPS = {
    "RandomAffineElasticDeformation": tio.RandomAffineElasticDeformation,
    "RandomAffine-bspline": partial(tio.RandomAffine, image_interpolation="bspline"),
    "RandomAnisotropy": tio.RandomAnisotropy,
    "RandomBlur": tio.RandomBlur,
    "RandomSpike": tio.RandomSpike,
    "RandomSwap": tio.RandomSwap,
    "Resample": partial(tio.Resample, 1.2),
    "Resize": partial(tio.Resize, 80),
    "RemapLabels": partial(tio.RemapLabels, {1: 2, 2: 1}),
    "RemoveLabels": partial(tio.RemoveLabels, [1]),
    "SequentialLabels": tio.SequentialLabels,
    "KeepLargestComponent": tio.KeepLargestComponent,
    "Mask": partial(tio.Mask, "label"),
    "Pad": partial(tio.Pad, 8),
    "Crop": partial(tio.Crop, 8),
    "EnsureShapeMultiple": partial(tio.EnsureShapeMultiple, 32),
}
STEP_NAMES = list(STEPS)


def monai_steps(keeps_metadata: bool, scans: Scans, size: float) -> list[Round]:
    """The port of docs/monai.md. MONAI is fastest if it keeps no metadata, and so no affines. By default it does."""
    pairs, patch = scans.files(scaled((160, 192, 160), size), 8, ".nii"), (96, 96, 96)
    cases = [dict(zip(KEYS, map(str, pair), strict=True)) for pair in pairs]
    fixed = [t.LoadImaged(KEYS, ensure_channel_first=True, dtype=None), t.NormalizeIntensityd("image")]

    def usual() -> list:
        flips = [t.RandFlipd(KEYS, 0.1, axis) for axis in range(3)]
        return [*flips, t.RandRotate90d(KEYS, 0.1), t.RandShiftIntensityd("image", 0.1, prob=0.5)]

    options = {"cache_dir": scans.folder / "cache", "patch_transform": t.Compose(usual())}
    transform = patchq.cacheable(t.Compose(fixed), version=1)
    ours = epoch_of(
        patchq, patchq.load_subjects(cases), patchq.ForegroundSampler(96, foreground=0.5), 4, transform, **options
    )
    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    cropper = t.RandCropByPosNegLabeld(KEYS, "label", patch, num_samples=4, **indices)
    steps = [*fixed, t.FgBgToIndicesd("label"), t.EnsureTyped(KEYS, track_meta=keeps_metadata), cropper, *usual()]
    loader = monai_data.DataLoader(monai_data.CacheDataset(cases, t.Compose(steps), copy_cache=False), shuffle=True)

    def theirs() -> None:
        monai_data.set_track_meta(keeps_metadata)
        [batch["image"].shape for batch in loader]
        monai_data.set_track_meta(True)

    return [ours, theirs]


FIRST_BATCH = """
import torchio as tio
from {library} import Queue, SubjectsLoader

subjects = [tio.Subject(image=tio.ScalarImage(image), label=tio.LabelMap(label)) for image, label in {pairs}]
steps = [tio.ZNormalization(), tio.RandomFlip(), tio.RandomAffine(), tio.RandomNoise(), tio.RandomGamma()]
queue = Queue(tio.SubjectsDataset(subjects, tio.Compose(steps)), 32, 8, tio.UniformSampler(32))
next(iter(SubjectsLoader(queue, batch_size=4)))
"""


def in_a_new_python(folder: Path, *arguments: object, compiled: bool = True) -> Round:
    """Without `compiled`, it finds none of Numba's code."""
    variables = {} if compiled else {"NUMBA_CACHE_DIR": str(folder / "numba")}

    def run() -> None:
        shutil.rmtree(folder / "numba", ignore_errors=True)
        subprocess.run(
            [sys.executable, *map(str, arguments)], env=os.environ | variables, check=True, capture_output=True
        )

    return run


def first_batch(compiled: bool, scans: Scans, size: float) -> list[Round]:
    pairs = [tuple(map(str, pair)) for pair in scans.files(scaled((96, 112, 80), size), 4, ".nii.gz")]
    scripts = (FIRST_BATCH.format(library=library, pairs=pairs) for library in ("patchq", "torchio"))
    return [in_a_new_python(scans.folder, "-c", script, compiled=compiled) for script in scripts]


def nii_slices(scans: Scans, size: float) -> list[Round]:
    """nibabel's side only slices and stacks: it makes no subjects, and checks nothing."""
    pairs, side = scans.files(shape := scaled((360, 360, 360), size), 2, ".nii"), 256 if size >= 1 else 128

    def theirs() -> None:
        for pair in pairs:
            arrays = [nib.load(path).dataobj for path in pair]
            starts = [[random.randint(0, n - p) for n, p in zip(shape, (side, side, 1), strict=True)] for _ in range(4)]
            for array in arrays:
                torch.from_numpy(np.stack([array[i : i + side, j : j + side, k : k + 1] for i, j, k in starts]))

    return [epoch_of(patchq, subjects_of(pairs), tio.UniformSampler((side, side, 1)), 4), theirs]


def pictures(scans: Scans, size: float) -> list[Round]:
    pairs = scans.pictures(scaled((384, 384), size), 16)
    return both_queues(subjects_of(pairs), tio.UniformSampler((256, 256, 1)), 1)


def compressed(ending: str, scans: Scans, size: float) -> list[Round]:
    return both_queues(subjects_of(scans.files(scaled((96, 112, 80), size), 2, ending)), tio.UniformSampler(32), 8)


def first_dicom_visit(scans: Scans, size: float) -> list[Round]:
    """Each round reads the series through links of its own, so that nothing is known of it."""
    series, numbers = scans.dicom((256, 256, round(20 * size))), itertools.count()

    def visit(library) -> None:
        folder = shutil.copytree(series, scans.folder / str(next(numbers)), copy_function=os.link)
        epoch_of(library, [tio.Subject(image=tio.ScalarImage(folder))], tio.UniformSampler((64, 64, 16)), 8)()

    return [partial(visit, library) for library in (patchq, tio)]


def hippocampus(scans: Scans, size: float) -> list[Round]:
    subjects = subjects_of(scans.small_files(round(20 * size)))
    return both_queues(subjects, tio.LabelSampler(24), 4, tio.ZNormalization())


def grid_sampler(scans: Scans, size: float) -> list[Round]:
    (subject,) = subjects = scans.in_memory(scaled((96, 112, 80), size), 1)
    return both_queues(subjects, sampler := tio.GridSampler(subject, 32), len(sampler))


def one_by_one(scans: Scans, size: float) -> list[Round]:
    """Each patch is a subject, as in a loop over the queue itself or with a `collate_fn` of one's own."""
    dataset = tio.SubjectsDataset(scans.in_memory(scaled((96, 112, 80), size), 2))
    queues = (library.Queue(dataset, 32, 8, tio.UniformSampler(32)) for library in (patchq, tio))
    return [partial(list, torch.utils.data.DataLoader(queue, 4, collate_fn=len)) for queue in queues]


def mixed(scans: Scans, size: float) -> list[Round]:
    """TorchIO's side zips two loaders."""
    subjects = scans.in_memory(scaled((96, 112, 80), size), 4)

    def queues(library) -> dict:
        halves = {"one": subjects[:2], "other": subjects[2:]}
        return {
            name: library.Queue(tio.SubjectsDataset(own), 32, 8, tio.UniformSampler(32)) for name, own in halves.items()
        }

    ours, theirs = (
        patchq.MixedLoader(queues(patchq), 2),
        [tio.SubjectsLoader(one, batch_size=2) for one in queues(tio).values()],
    )
    return [lambda: sum(map(len, ours)), lambda: sum(map(len, zip(*theirs, strict=True)))]


def start(scans: Scans, size: float) -> list[Round]:
    """From a list of subjects to the first batch."""
    dataset = tio.SubjectsDataset(subjects_of(scans.small_files(round(3000 * size))), tio.ZNormalization())

    def first(library) -> None:
        next(iter(library.SubjectsLoader(library.Queue(dataset, 32, 4, tio.UniformSampler(24)), batch_size=4)))

    return [partial(first, library) for library in (patchq, tio)]


def check(scans: Scans, size: float) -> list[Round]:
    """TorchIO has no such tool, so its side is the loop that its users write."""
    dataset = tio.SubjectsDataset(subjects_of(scans.small_files(round(60 * size))), tio.ZNormalization())

    def theirs() -> None:
        for subject in dataset:
            subject.check_consistent_space()
            subject["image"].data.isfinite().all(), subject["label"].count_labels()

    return [lambda: patchq.Queue(dataset, 32, 4, tio.LabelSampler(24)).check(), theirs]


def check_command(scans: Scans, size: float) -> list[Round]:
    scans.small_files(round(60 * size))
    return [in_a_new_python(scans.folder, "-m", "patchq", "check", scans.folder, "--patch-size", 24)]


def prepare(scans: Scans, size: float) -> list[Round]:
    pairs, cache = scans.small_files(round(60 * size)), scans.folder / "cache"
    dataset = tio.SubjectsDataset(subjects_of(pairs), tio.ZNormalization())
    steps = [t.LoadImaged(KEYS, ensure_channel_first=True), t.NormalizeIntensityd("image"), t.FgBgToIndicesd("label")]

    def ours() -> None:
        shutil.rmtree(cache, ignore_errors=True)
        patchq.Queue(dataset, 32, 4, tio.LabelSampler(24), cache_dir=cache).prepare()

    def theirs() -> None:
        shutil.rmtree(cache, ignore_errors=True)
        cases = [dict(zip(KEYS, pair, strict=True)) for pair in pairs]
        [None for _ in monai_data.PersistentDataset(cases, t.Compose(steps), cache)]

    return [ours, theirs]


def predict_small(scans: Scans, size: float) -> list[Round]:
    images = [tio.ScalarImage(image).data.float() for image, _ in scans.small_files(round(20 * size))]
    subjects, network = [tio.Subject(image=tio.ScalarImage(tensor=one)) for one in images], torch.nn.Conv3d(1, 3, 1)

    @torch.no_grad()
    def theirs() -> None:
        for image in images:
            sliding_window_inference(image[None], 32, 1, network, overlap=0.5, mode="gaussian").max(1).indices.byte()

    return [lambda: [labels.shape for _, labels in patchq.predict(network, subjects, 32, progress=False)], theirs]


FEATURES = {
    **{name: Feature(partial(one_step, step), "tio.Queue") for name, step in STEPS.items()},
    "monai-steps": Feature(partial(monai_steps, False), "CacheDataset"),
    "monai-steps-metadata": Feature(partial(monai_steps, True), "CacheDataset"),
    "cold-start": Feature(partial(first_batch, False), "tio.Queue"),
    "warm-start": Feature(partial(first_batch, True), "tio.Queue"),
    "nii-slices": Feature(nii_slices, "nibabel", other_size=0.1),
    "pictures": Feature(pictures, "tio.Queue"),
    "predict-small": Feature(predict_small, "sliding_window_inference"),
    "nrrd": Feature(partial(compressed, ".nrrd"), "tio.Queue"),
    "mha": Feature(partial(compressed, ".mha"), "tio.Queue"),
    "first-dicom-visit": Feature(first_dicom_visit, "tio.Queue"),
    "hippocampus": Feature(hippocampus, "tio.Queue"),
    "grid-sampler": Feature(grid_sampler, "tio.Queue"),
    "one-by-one": Feature(one_by_one, "tio.Queue"),
    "mixed": Feature(mixed, "two of tio.Queue"),
    "start": Feature(start, "tio.Queue", other_size=0.1),
    "check": Feature(check, "a loop over the dataset"),
    "check-command": Feature(check_command, ""),
    "prepare": Feature(prepare, "PersistentDataset"),
}

"""`predict`, which segments whole volumes with a network that was trained on patches."""

from __future__ import annotations

import contextlib
import logging
import numbers
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Literal

import torch
from tqdm.auto import tqdm

from patchq import system
from patchq.adapter import Image
from patchq.adapter.grids import faults_in_transform, image_on
from patchq.config.arguments import MOST_WORKERS
from patchq.datasets.catalogue import Catalogue, replaceable_parts
from patchq.errors import ArgumentError, PatchqError, one_of, whole_number
from patchq.inference.network import Network
from patchq.inference.predictor import Predictor
from patchq.inference.scans import ScanReader, scans_in_order
from patchq.passes.notices import Notices, about_cache, about_torchio
from patchq.plan.world import World
from patchq.sampling.space import patch_size_of
from patchq.visits.source import VolumeSource
from patchq.workers.pool import WorkerOptions

_BAR = "{l_bar}{bar}| {n:.1f}/{total_fmt} subjects [{elapsed}<{remaining}]"


def predict(
    model: Callable[[torch.Tensor], torch.Tensor],
    subjects_dataset: Any,
    patch_size: int | Sequence[int],
    *,
    image_name: str = "image",
    overlap: float = 0.5,
    batch_size: int = 1,
    mirror: int | Iterable[int] = (),
    output: Literal["labels", "logits"] = "labels",
    device: torch.device | str | int | None = None,
    shard: bool | World | None = None,
    num_workers: int = 0,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Generator[tuple[int, Image], None, None]:
    """Predict this rank's subjects, and yield `(index, image)` on the grid that each scan had before the transform.

    The model sees sliding windows, without gradients and in eval mode. Its mode is restored before each yield.

    Args:
        model: Any callable from (B, C, W, H, D) images to (B, classes, W, H, D) logits.
        subjects_dataset: Any dataset that a `Queue` takes. Its transform must be deterministic and keep affines true.
        patch_size: The windows' size: one number or three. A smaller volume is padded with zeros.
        image_name: The image that the model takes.
        overlap: The least share of a window that its neighbour covers too, from 0 to below 1.
        batch_size: Windows in each call of the model.
        mirror: Spatial axes, of 0, 1 and 2. The logits are averaged over every combination of flips along them.
        output: "labels" gives a `tio.LabelMap`, and "logits" a `tio.ScalarImage` with a channel for each class.
        device: The model's device, where the windows are also blended if they fit. By default its parameters' device.
        shard: True gives each subject to one of the job's ranks, a `World` gives that rank's share, and False
            says that every rank has its own subjects already.
        num_workers: Processes that each prepare a subject while the model works. They end with the loop.
        cache_dir: A queue's cache folder. Its entries are used, compressed or not, and missing ones are added.
        progress: Show a bar on rank 0.

    Raises:
        ArgumentError: At once, if an argument or a step of the transform cannot work. While iterating, if the model
            returns anything but logits of its input's size.
        SubjectError: While iterating, if a subject cannot be read or transformed, or does not fit in memory.
        WorkerError: While iterating, if the workers cannot run at all.

    Example:
        >>> import torch, torchio as tio
        >>> subjects = [tio.Subject(image=tio.ScalarImage(tensor=torch.rand(1, 20, 30, 10)))]
        >>> dataset = tio.SubjectsDataset(subjects, transform=tio.Resample(2))
        >>> [(index, labels.shape) for index, labels in predict(torch.nn.Conv3d(1, 3, 1), dataset, 8)]
        [(0, (1, 20, 30, 10))]
    """
    one_of("output", output, "labels", "logits")
    is_share = isinstance(overlap, numbers.Real) and 0 <= float(overlap) < 1
    for name, value, fits, wanted in (
        ("model", model, callable(model) and not isinstance(model, type), "a module or a function"),
        ("overlap", overlap, is_share, "a share from 0 to below 1"),
        ("shard", shard, isinstance(shard, bool | World | None), "True, False, None or a patchq.World"),
        ("cache_dir", cache_dir, isinstance(cache_dir, str | os.PathLike | None), "a path"),
    ):
        if not fits:
            raise ArgumentError(f"{name} must be {wanted}, not {value!r}.")
    flips = mirror if isinstance(mirror, Iterable) else [mirror]
    axes = sorted({whole_number("An axis in mirror", axis, 0, 2) for axis in flips})
    network = Network(model, device, whole_number("batch_size", batch_size, 1), axes)
    predictor = Predictor(network, patch_size_of(patch_size), float(overlap), gives_labels=output == "labels")
    workers = whole_number("num_workers", num_workers, 0, MOST_WORKERS)
    if workers and not system.HAS_WORKERS:
        warnings.warn(system.NO_WORKERS, stacklevel=2)
        workers = 0

    source = _source_of(subjects_dataset, cache_dir, image_name)
    world = shard if isinstance(shard, World) else World.detect()
    indices = range(len(source.catalogue.subjects))
    if shard:
        indices = indices[world.rank :: world.size]
    elif shard is None and world.size > 1:
        warnings.warn(
            f"Each of the {world.size} ranks that calls predict will predict every subject. Pass shard=True to split "
            "them, or shard=False if only one rank calls it, or every rank already has its own subjects.",
            stacklevel=2,
        )
    reader, options = ScanReader(source, image_name, world.rank), WorkerOptions(dataset=subjects_dataset)
    return _predictions(predictor, reader, indices, workers, options, shows_bar=bool(progress) and not world.rank)


def _source_of(dataset: Any, cache_dir: str | os.PathLike[str] | None, image_name: str) -> VolumeSource:
    replaceable_parts(dataset)  # This raises an error if it is not a dataset.
    source = VolumeSource(Catalogue(dataset, 1), cache_dir, compression=None)
    for base in source.catalogue.distinct_bases():
        if faults := list(faults_in_transform(base.transform, image_name)):
            raise ArgumentError("\n".join(["predict cannot use the dataset's transform.", *dict.fromkeys(faults)]))
    for level, message in dict.fromkeys(about_cache(source)):
        logging.getLogger("patchq").log(level, "%s", message)
    for message in about_torchio(source):
        warnings.warn(message, stacklevel=3)
    return source


def _predictions(
    predictor: Predictor, reader: ScanReader, indices: range, workers: int, options: WorkerOptions, *, shows_bar: bool
) -> Generator[tuple[int, Image], None, None]:
    scans, notices = scans_in_order(reader, indices, workers, options), Notices()
    bar = tqdm(total=len(indices), desc="Predicting", bar_format=_BAR, miniters=0, leave=False, disable=not shows_bar)

    def next_image(done: int) -> Image:
        def show(share: float) -> None:
            bar.n = done + share
            bar.update(0)

        scan = next(scans)
        for warning in scan.warnings:
            notices.warn(warning)
        try:
            return image_on(scan.original, predictor.predict(scan, show), is_label=predictor.gives_labels)
        except PatchqError as error:  # The model's own errors pass as they are.
            error.args = (f"{reader.name((indices[done], 0))}: {error}",)
            raise

    with contextlib.closing(scans), bar:
        for done, index in enumerate(indices):
            yield index, next_image(done)

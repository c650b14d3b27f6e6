"""`predict`, which segments whole volumes with a network that was trained on patches."""

from __future__ import annotations

import contextlib
import functools
import logging
import numbers
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Literal, cast

import numpy as np
import torch

from patchq.core import system
from patchq.core.errors import ArgumentError, SubjectError, one_of, whole_number
from patchq.core.pickles import held_in_pickles
from patchq.core.refusals import allowed_kinds, allowing, refuse
from patchq.data.datasets.catalogue import Catalogue, replaceable_parts
from patchq.data.subjects import Image
from patchq.data.subjects.access import images_of
from patchq.patches.sampling.space import patch_size_of
from patchq.plan.world import World
from patchq.prediction.grids.original import ONLY_PREPROCESSING, faults_in_transform, random_steps
from patchq.prediction.mirror import checked_axes
from patchq.prediction.network import Network
from patchq.prediction.one_scan import ScanPredictor, Wanted
from patchq.prediction.outputs import Output
from patchq.prediction.progress import Progress
from patchq.prediction.results import image_on
from patchq.prediction.scans import ScanReader, scans_in_order
from patchq.prediction.windows import Tiling
from patchq.serving.arguments import MOST_WORKERS
from patchq.serving.epochs.notices import Notices
from patchq.transforms.steps import may_add_images
from patchq.volumes.source import VolumeSource
from patchq.workers.pool import WorkerOptions

_Model = Callable[[torch.Tensor], torch.Tensor]


@held_in_pickles
class _NoSuchImage(ArgumentError, SubjectError, KeyError):
    """No subject has `image_name`. It has the classes of the error for a single subject too, which programs catch."""


def predict(
    model: _Model | Sequence[_Model],
    subjects_dataset: Any,
    patch_size: int | Sequence[int],
    *,
    image_name: str | Sequence[str] = "image",
    overlap: float = 0.5,
    batch_size: int = 1,
    mirror: int | str | Iterable[int | str] = (),
    output: Literal["labels", "regions", "logits", "values"] = "labels",
    fill: float | Sequence[float] | None = None,
    device: torch.device | str | int | None = None,
    shard: bool | World | None = None,
    num_workers: int = 0,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_limit: float | str | None = None,
    progress: bool = True,
    allow: Iterable[str] = (),
) -> Generator[tuple[int, Image], None, None]:
    """Predict this rank's subjects, and yield `(index, image)` on the grid that each scan had before the transform.

    The model sees sliding windows, without gradients and in eval mode. Its mode is restored before each yield.

    Args:
        model: Any callable from (B, C, W, H, D) images to (B, classes, W, H, D) logits. The logits of a list of
            models are averaged. If the model ends in a sigmoid or a softmax, a region is where it gives over 0.5.
        subjects_dataset: Any dataset that a `Queue` takes. Its transform must be deterministic and keep affines true.
        patch_size: The windows' size: one number or three. A smaller volume is padded with zeros.
        image_name: The image that the model takes, or a list of images to stack as its channels. The result is on
            the grid of the first one.
        overlap: The least share of a window that its neighbour covers too, from 0 to below 1.
        batch_size: Windows in each call of the model.
        mirror: Spatial axes, of 0, 1 and 2, or of "LR", "AP" and "IS". The logits are averaged over every combination
            of flips along them.
        output: "labels" gives a `tio.LabelMap` with the class of the highest logit. "regions" gives one with a channel
            for each sigmoid head, which is 1 where the logit is above 0. "logits" and "values" give the model's output
            as a `tio.ScalarImage`.
        fill: What "values" and "logits" hold where the scan was cropped: one number, or one for each channel. By
            default values are 0, and logits are those of the background under a softmax.
        device: The model's device, where the windows are also blended if they fit. By default its parameters' device.
        shard: True gives each subject to one of the job's ranks, a `World` gives that rank's share, and False
            says that every rank has its own subjects already.
        num_workers: Processes that each prepare a subject while the model works. They end with the loop.
        cache_dir: A queue's cache folder. Its entries are used, compressed or not, and missing ones are added.
        cache_limit: The most that the cache's folder may hold, as for a `Queue`.
        progress: Show a bar on rank 0.
        allow: The kinds of problem that you intend, as their errors name them, such as ["random step"].

    Raises:
        ArgumentError: At once, if an argument or a step of the transform cannot work. While iterating, if the model
            returns anything but logits of its input's size, or is still in training mode.
        SubjectError: While iterating, if a subject cannot be read or transformed, or does not fit in memory.
        WorkerError: While iterating, if the workers cannot run at all.

    Example:
        >>> import torch, torchio as tio
        >>> subjects = [tio.Subject(image=tio.ScalarImage(tensor=torch.rand(1, 20, 30, 10)))]
        >>> dataset = tio.SubjectsDataset(subjects, transform=tio.Resample(2))
        >>> [(index, labels.shape) for index, labels in predict(torch.nn.Conv3d(1, 3, 1), dataset, 8)]
        [(0, (1, 20, 30, 10))]
    """
    one_of("output", output, "labels", "regions", "logits", "values")
    is_ensemble = isinstance(model, list | tuple) or type(model) is torch.nn.ModuleList
    models: list[Any] = list(cast(Any, model)) if is_ensemble else [model]
    names: list[Any] = list(image_name) if isinstance(image_name, list | tuple) else [image_name]
    fills = None if fill is None else np.ravel(np.array(fill, object)).tolist()
    are_models = models and all(callable(one) and not isinstance(one, type) for one in models)
    are_numbers = fills is None or (fills and all(isinstance(one, numbers.Real) for one in fills))
    is_share = isinstance(overlap, numbers.Real) and 0 <= float(overlap) < 1
    for name, value, fits, wanted in (
        ("model", model, are_models, "a module, a function or a list of them"),
        ("image_name", image_name, names and all(isinstance(one, str) for one in names), "a name or a list of names"),
        ("fill", fill, are_numbers, "a number, or one for each channel"),
        ("fill", fill, fill is None or output in ("logits", "values"), f"None with output={output!r}"),
        ("overlap", overlap, is_share, "a share from 0 to below 1"),
        ("shard", shard, isinstance(shard, bool | World | None), "True, False, None or a patchq.World"),
        ("cache_dir", cache_dir, isinstance(cache_dir, str | os.PathLike | None), "a path"),
    ):
        if not fits:
            raise ArgumentError(f"{name} must be {wanted}, not {value!r}.")
    allowed = allowed_kinds(allow)
    network = Network(models, device, whole_number("batch_size", batch_size, 1), output)
    predictor = ScanPredictor(network, Tiling(patch_size_of(patch_size), float(overlap)), checked_axes(mirror))
    workers = whole_number("num_workers", num_workers, 0, MOST_WORKERS)
    if workers and not system.HAS_WORKERS:
        warnings.warn(system.NO_WORKERS, stacklevel=2)
        workers = 0

    with allowing(allowed):
        source = _source_of(subjects_dataset, cache_dir, cache_limit, names, allowed)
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
    reader, options = ScanReader(source, names, world.rank), WorkerOptions(dataset=subjects_dataset)
    shows_bar = bool(progress) and not world.rank
    return _predictions(predictor, Output(output, fills), reader, indices, workers, options, shows_bar=shows_bar)


def _source_of(
    dataset: Any, cache_dir: str | os.PathLike[str] | None, cache_limit: Any, names: list[str], allow: frozenset[str]
) -> VolumeSource:
    replaceable_parts(dataset)  # This raises an error if it is not a dataset.
    source = VolumeSource(Catalogue(dataset, 1), cache_dir, compression=None, allow=allow, cache_limit=cache_limit)
    bases, subjects = source.catalogue.distinct_bases(), source.catalogue.subjects
    for base in bases:
        if faults := list(faults_in_transform(base.transform, names)):
            raise ArgumentError("\n".join(["predict cannot use the dataset's transform.", *dict.fromkeys(faults)]))
        for name in random_steps(base.transform):
            message = f"{name} is random, so the model would see an augmented scan. {ONLY_PREPROCESSING}"
            refuse("random step", message, error=ArgumentError)
    if subjects and all(base.stock and not may_add_images(base.transform) for base in bases):
        known = list(dict.fromkeys(name for subject in subjects for name in images_of(subject)))
        if missing := [name for name in names if name not in known]:
            raise _NoSuchImage(f"The dataset has no image {missing[0]!r}, only {known}. Set image_name.")
    for level, message in dict.fromkeys(source.plans.about_cache()):
        logging.getLogger("patchq").log(level, "%s", message)
    for message in dict.fromkeys(source.plans.about_torchio()):
        warnings.warn(message, stacklevel=3)
    return source


def _predictions(
    predictor: ScanPredictor,
    output: Output,
    reader: ScanReader,
    indices: range,
    workers: int,
    options: WorkerOptions,
    *,
    shows_bar: bool,
) -> Generator[tuple[int, Image], None, None]:
    reader.source.begin(lambda: indices)
    scans, notices = scans_in_order(reader, indices, workers, options), Notices()
    bar = Progress(len(indices), is_shown=shows_bar)

    def next_image(done: int) -> Image:
        scan = next(scans).result()
        for warning in scan.warnings:
            notices.warn(warning)
        try:
            with allowing(reader.allow):
                (result,) = predictor.predict(
                    scan.images, [Wanted(scan.way, output)], functools.partial(bar.show, done)
                )
        except SubjectError as error:  # The model's own errors pass as they are.
            error.args = (f"{reader.name(indices[done])}: {error}",)
            raise
        for warning in predictor.network.warnings():
            notices.warn(warning)
        return image_on(scan.way.scan, scan.forms, result)

    with contextlib.closing(reader.source), contextlib.closing(scans), contextlib.closing(bar):
        for done, index in enumerate(indices):
            yield index, next_image(done)

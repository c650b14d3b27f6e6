"""`Predictor`, a trained nnU-Net as one object."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from patchq.core import grids
from patchq.core.errors import ArgumentError, SubjectError, error_like, naming_subject
from patchq.core.refusals import allowed_kinds, allowing
from patchq.core.shared_work import sharing_work
from patchq.core.voxels import Array
from patchq.data.files.geometry import forms_to_keep
from patchq.data.files.reading import require_readable
from patchq.data.files.streams import verify_checksums
from patchq.nnunet.plans import settings_in
from patchq.nnunet.predicting import model_folder as folders
from patchq.nnunet.predicting.cases import Case, CaseReader, cases_of, received
from patchq.nnunet.predicting.segmenter import Segmenter, Target
from patchq.nnunet.preprocess import Prepared, Preprocess
from patchq.nnunet.resizing import coarse_axis
from patchq.plan.world import World
from patchq.prediction.progress import Progress
from patchq.prediction.results import image_on
from patchq.prediction.saving import written_whole
from patchq.serving.epochs.notices import Notices
from patchq.workers.ordered_map import OrderedMap, spare_cores
from patchq.workers.pool import WorkerOptions

if TYPE_CHECKING:
    from patchq.nnunet.insides import SavedModel

_PathLike = str | os.PathLike[str]
_USE_NNUNET = "Predict with nnUNetv2_predict."


class _Stage(NamedTuple):
    """One model with its preprocessing. A cascade has several."""

    preprocess: Preprocess
    segmenter: Segmenter


class Predictor:
    """A trained nnU-Net, which gives the labels of `nnUNetv2_predict`. It needs nnU-Net installed.

    A cascade runs its previous stage first, from the folder beside its own. A postprocessing that nnU-Net has saved in
    the folder is applied. Use only models that you trust: as in nnU-Net, opening one can run code.

    Args:
        model_folder: The folder with `plans.json`, `dataset.json` and the `fold_` folders.
        folds: The folds whose logits are averaged. With None, every numbered fold that is there, or else "all".
        checkpoint: The name of the checkpoint in each fold.
        mirror: Average over the flips that the model was trained with.
        device: The networks' device. With None, this rank's GPU if there is one, and otherwise the CPU.
        allow: The kinds of problem in the scans that are intended, as for a `Queue`.

    Raises:
        ArgumentError: If nnU-Net is not installed, a file is missing or damaged, or the plans have steps of their own.

    Example:
        >>> Predictor("nowhere")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        patchq.ArgumentError: ...nowhere has no plans.json...
    """

    def __init__(
        self,
        model_folder: _PathLike,
        *,
        folds: int | str | Iterable[int | str] | None = None,
        checkpoint: str = "checkpoint_final.pth",
        mirror: bool = True,
        device: torch.device | str | int | None = None,
        allow: Iterable[str] = (),
    ) -> None:
        folder = Path(os.path.abspath(os.path.expanduser(model_folder)))
        names, self._allow = folders.chosen_folds(folder, folds, checkpoint), allowed_kinds(allow)
        self._device = _device_of(device)
        self._make_again = functools.partial(
            type(self), folder, folds=names, checkpoint=checkpoint, mirror=mirror, device=device, allow=[*self._allow]
        )
        if importlib.util.find_spec("nnunetv2") is None:
            raise error_like(ArgumentError, ImportError, "nnU-Net builds the network. Install it: pip install nnunetv2")
        self._stages: list[_Stage] = []
        self._model = self._load(folder, names, checkpoint, bool(mirror))
        self._postprocess = self._model.postprocessing(saved := folders.postprocessing_in(folder, names))
        self._reader = CaseReader(self._stages[0].preprocess, self._model.tiff_spacing, self._allow)
        logging.getLogger("patchq").info("Folds %s on %s, with %s.", names, self._device, saved or "no postprocessing")

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make_again, ()

    def predict_files(self, inputs: Iterable[Sequence[_PathLike]], outputs: Iterable[_PathLike]) -> None:
        """Predict each case, and save its labels on the scan's own grid. A result is written whole or not at all.

        Under torchrun, call it on every rank with the same lists. The ranks share the cases, and wait for each other.

        Args:
            inputs: For each case, the files of its channels in order.
            outputs: For each case, the path of its result. The ending chooses the format. Missing folders are made.

        Raises:
            ArgumentError: At once, if the lists do not match, or an output would overwrite a scan or another output.
            SubjectError: After all other cases are done, if any case has failed. It has the cause for each.

        Example:
            >>> def segment(folder):
            ...     Predictor(folder).predict_files([["t1.nii.gz", "t2.nii.gz"]], ["labels.nii.gz"])
        """
        predict_cases(self, cases_of(inputs, outputs), skips_existing=False)

    def _load(self, folder: Path, folds: list[str], checkpoint: str, mirror: bool) -> SavedModel:
        """Add a model's stage, after any stages before it."""
        from patchq.nnunet.insides import SavedModel

        model = SavedModel(folder, [folder / f"fold_{fold}" / checkpoint for fold in folds])
        preprocess = Preprocess(**settings_in(folder / "plans.json", model.configuration, _USE_NNUNET, exports=True))
        if model.previous_stage is not None:
            previous = folders.previous_stage(folder, model.configuration, model.previous_stage)
            has_same_folds = all((previous / f"fold_{fold}" / checkpoint).is_file() for fold in folds)
            self._load(
                previous,
                folders.chosen_folds(previous, folds if has_same_folds else None, checkpoint),
                checkpoint,
                mirror,
            )
        self._stages.append(_Stage(preprocess, Segmenter(model.trained(self._device, mirror), self._device)))
        return model

    def _labels(self, case: Case, scan: Prepared, show: Callable[[float], None]) -> Array:
        """Return a case's labels, with the axes in nnU-Net's order: (D, H, W)."""
        labels = np.empty(0)
        for number, (preprocess, segmenter) in enumerate(self._stages):
            scan = self._reader.with_labels(case, preprocess, labels) if number else scan
            target = Target(scan.cropped_shape, coarse_axis(scan.new_spacing, scan.spacing))
            progress = functools.partial(lambda before, fraction: show((before + fraction) / len(self._stages)), number)
            (cropped,) = segmenter.predict(list(scan.arrays.values()), [target], progress)
            scan.arrays.clear()
            labels = np.zeros(scan.grid.shape[::-1], cropped.dtype)
            grids.turned(labels.T[None][scan.box.slices], scan.turn)[0] = cropped
        return labels

    def _save(self, case: Case, labels: Array, grid: grids.Grid) -> None:
        with naming_subject(lambda: case.name), written_whole(case.output) as draft:
            if not self._model.save_as_nnunet_does(labels := self._postprocess(labels), draft, case.files[0], grid):
                image_on(grid, forms_to_keep(*grid, case.files), torch.from_numpy(labels.T[None])).save(draft)
            require_readable(draft)  # On a full disk, ITK leaves a short file and says nothing.
            verify_checksums(draft)


def predict_cases(predictor: Predictor, cases: list[Case], *, skips_existing: bool) -> None:
    """Predict this rank's cases. A worker reads the next case, and a thread writes the last one, beside the network."""
    world = World.detect()
    with sharing_work(repr([(case.output.name, len(case.files)) for case in cases]), "predict_files"):
        own = [case for case in cases[world.rank :: world.size] if not (skips_existing and case.output.exists())]
        for folder in {case.output.parent for case in own}:
            folder.mkdir(parents=True, exist_ok=True)
        failures = _failures_among(predictor, own, Progress(len(own), is_shown=not world.rank))
    if failures:
        summary = f"{len(failures)} of {len(own)} cases failed, and the others are saved."
        raise SubjectError("\n\n".join([summary, *map(str, failures)])) from failures[0]


def _failures_among(predictor: Predictor, cases: list[Case], bar: Progress) -> list[BaseException]:
    workers = 0 if len(cases) < 2 else max(1, min(3, spare_cores() // 2))
    scans, notices = (
        OrderedMap(predictor._reader, cases, workers, WorkerOptions(), ahead=1, receive=received),
        Notices(),
    )
    failures: list[BaseException | None] = []
    save: Callable[[], None] | None = None
    with contextlib.closing(scans), contextlib.closing(bar), ThreadPoolExecutor(1, "patchq-write") as writer:
        for done, ticket in enumerate(scans):  # A worker may be forked here, so no thread is writing meanwhile.
            writing = None if save is None else writer.submit(save)
            case, save = cases[done], None
            try:
                scan, doubts = ticket.result()
                for doubt in doubts:
                    notices.warn(doubt)
                with allowing(predictor._allow), _naming(case):
                    labels = predictor._labels(case, scan, functools.partial(bar.show, done))
                save = functools.partial(predictor._save, case, labels, scan.grid)
            except SubjectError as error:
                failures.append(error)
            failures.append(None if writing is None else writing.exception())
        failures.append(None if save is None else writer.submit(save).exception())
    return [error for error in failures if error is not None]


@contextlib.contextmanager
def _naming(case: Case) -> Iterator[None]:
    """Put a case's name into its errors. Any other error, such as a broken GPU's, would fail every case."""
    try:
        yield
    except SubjectError as error:
        error.args = (f"{case.name}: {error}",)
        raise


def _device_of(given: Any) -> torch.device:
    if given is None:
        given = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(given)
        if device.type == "cuda" and device.index is None and torch.cuda.is_available():
            local_rank = os.environ.get("LOCAL_RANK") or World.detect().rank or torch.cuda.current_device()
            device = torch.device("cuda", int(local_rank) % torch.cuda.device_count())
        torch.empty(0, device=device)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ArgumentError(f"The device {given!r} cannot be used: {error}. Choose another, such as 'cpu'.") from None
    return device

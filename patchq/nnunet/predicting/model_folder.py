"""Find the folds, the previous stage and the postprocessing in a trained model's folder."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from patchq.core.errors import ArgumentError, error_like


def folds_in(folder: Path, checkpoint: str) -> list[str]:
    """Return the folds that have this checkpoint. As in nnU-Net, "all" is not mixed with the numbered ones."""
    found = [one.name.removeprefix("fold_") for one in folder.glob("fold_*") if (one / checkpoint).is_file()]
    return sorted(filter(str.isdecimal, found), key=int) or [fold for fold in found if fold == "all"]


def chosen_folds(folder: Path, folds: Any, checkpoint: str) -> list[str]:
    """Check a user's model folder and `folds`, and return the folds' names."""
    for name in ("plans.json", "dataset.json"):
        if not (folder / name).is_file():
            example = "nnUNet_results/Dataset004_Hippocampus/nnUNetTrainer__nnUNetPlans__3d_fullres"
            raise _not_found(f"{folder} has no {name}. Pass the folder that holds the folds, such as {example}.")
    if folds is None:
        names = folds_in(folder, checkpoint)
    else:
        names = list(
            dict.fromkeys(map(str, folds if isinstance(folds, Iterable) and not isinstance(folds, str) else [folds]))
        )
        if not names or not all(re.fullmatch(r"\d+|all", name) for name in names):
            raise ArgumentError(f'folds must be numbers or "all", not {folds!r}.')
    for name in names or ["*"]:
        if not (folder / f"fold_{name}" / checkpoint).is_file():
            found = sorted(one.relative_to(folder).as_posix() for one in folder.glob("fold_*/*.pth")) or "no checkpoint"
            raise _not_found(
                f"{folder} has no fold_{name}/{checkpoint}. It has {found}. "
                "Choose the folds and the checkpoint among those, or finish the training."
            )
    return names


def previous_stage(folder: Path, configuration: str, previous: str) -> Path:
    """Return the folder of a cascade's previous stage, which nnU-Net puts beside the cascade's own."""
    if not (found := folder.with_name(folder.name.removesuffix(configuration) + previous)).is_dir():
        raise _not_found(f"{folder} is a cascade, and needs the model of its {previous} stage. Put that in {found}.")
    return found


def postprocessing_in(folder: Path, folds: list[str]) -> Path | None:
    """Return the saved postprocessing. Among several, it is the one from these folds, or from the most folds."""
    own = [folder, folder / "_".join(["crossval_results_folds", *folds])]
    others = sorted(folder.glob("crossval_results_folds_*"), key=lambda one: (-len(one.name), one.name))
    return next(filter(Path.is_file, (one / "postprocessing.pkl" for one in (*own, *others))), None)


def _not_found(message: str) -> ArgumentError:
    return error_like(ArgumentError, FileNotFoundError, message)

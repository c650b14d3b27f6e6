"""Read the preprocessing in one of nnU-Net's plans files."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from patchq.core.errors import ArgumentError, error_like
from patchq.data.datasets.description import json_object
from patchq.nnunet.normalising import CT_FIGURES, MASKED, SCHEMES

READERS = {
    **dict.fromkeys(("SimpleITKIO", "NibabelIO", "Tiff3DIO"), "stored"),
    **dict.fromkeys(("SimpleITKIOWithReorient", "NibabelIOWithReorient"), "RAS"),
    "NaturalImage2DIO": "pixels",
}
"""The `reading` of `Preprocess` for each of nnU-Net's readers."""
_DEFAULT = {
    "preprocessor_name": "DefaultPreprocessor",
    "resampling_fn_data": "resample_data_or_seg_to_shape",
    "resampling_fn_seg": "resample_data_or_seg_to_shape",
    "resampling_fn_data_kwargs": {"is_seg": False, "order": 3, "order_z": 0, "force_separate_z": None},
    "resampling_fn_seg_kwargs": {"is_seg": True, "order": 1, "order_z": 0, "force_separate_z": None},
}
_DEFAULT_EXPORT = {
    "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
    "resampling_fn_probabilities_kwargs": {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None},
}


def has_usual_export(configuration: dict[str, Any]) -> bool:
    """Tell whether a configuration resamples its logits as patchq does."""
    return all(_setting(configuration, key) == value for key, value in _DEFAULT_EXPORT.items())


def settings_in(path: Path, name: str | None, fix: str, *, exports: bool = False) -> dict[str, Any]:
    """Return the arguments of `Preprocess` for one configuration in a plans file, or in a folder that has one.

    `fix` is the advice for plans with steps of their own. With `exports`, that includes their resampling of logits.
    """
    files = [path / own for own in ("nnUNetPlans.json", "plans.json")] if path.is_dir() else [path]
    if (file := next(filter(Path.is_file, files), None)) is None:
        message = f"{files[0]} does not exist. Pass nnU-Net's nnUNetPlans.json, or a trained model's plans.json."
        raise error_like(ArgumentError, FileNotFoundError, message)
    try:
        plans = json_object(file, None)
        name = _trained_configuration(file, plans) if name is None else name
        return _settings(file, plans, name, _DEFAULT | _DEFAULT_EXPORT if exports else _DEFAULT, fix)
    except ArgumentError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ArgumentError(f"{file} is not a plans file of nnU-Net 2: {cause}. Pass its nnUNetPlans.json.") from error


def _trained_configuration(file: Path, plans: dict[str, Any]) -> str:
    """Return the configuration of the model beside a plans file. Where there is no model, it is "3d_fullres"."""
    folder, names = file.absolute().parent, list(plans["configurations"])
    checkpoints = sorted(folder.glob("fold_*/*.pth"))
    if found := next(filter(None, map(_configuration_in, checkpoints)), None):
        return found
    if named := [name for name in names if folder.resolve().name.endswith(f"__{name}")]:
        return str(max(named, key=len))
    if checkpoints:
        raise ArgumentError(f"{checkpoints[0]} does not tell its configuration. Pass it, as one of {names}.")
    return "3d_fullres"


def _configuration_in(checkpoint: Path) -> str | None:
    """Read a checkpoint's arguments, without reading its weights or running any code that it holds."""
    makers: list[Any] = [np.float32(0).__reduce__()[0], np.empty(0).__reduce__()[0], np.ndarray, np.dtype]
    kinds = [type(np.dtype(code)) for code in "?efdil"]  # nnU-Net's log holds NumPy's numbers.
    with contextlib.suppress(Exception), torch.serialization.safe_globals([*makers, *kinds]):
        return str(torch.load(checkpoint, "cpu", weights_only=True, mmap=True)["init_args"]["configuration"])
    return None


def _settings(file: Path, plans: dict[str, Any], name: str, usual: dict[str, Any], fix: str) -> dict[str, Any]:
    chosen = _inherited(file, plans["configurations"], [name])
    schemes, reader = chosen["normalization_schemes"], plans["image_reader_writer"]
    found: list[tuple[str, Any, list[Any]]] = [(key, _setting(chosen, key), [value]) for key, value in usual.items()]
    found += [("image_reader_writer", reader, list(READERS)), *(("a scheme", one, list(SCHEMES)) for one in schemes)]
    for key, value, known in found:
        if value not in known:
            raise ArgumentError(
                f"In {file}, {key} is {value!r}, and patchq reproduces only {' or '.join(map(repr, known))}. {fix}"
            )
    channels: list[dict[str, Any]] = []
    for number, (scheme, is_masked) in enumerate(
        zip(map(SCHEMES.get, schemes), chosen["use_mask_for_norm"], strict=True)
    ):
        channels.append({"scheme": MASKED if is_masked and scheme == "z-score" else scheme})
        if scheme == "ct":
            figures = plans["foreground_intensity_properties_per_channel"][str(number)]
            channels[-1] |= {key: float(figures[key]) for key in CT_FIGURES}
    spacing, order = list(map(float, chosen["spacing"])), plans["transpose_forward"]
    if len(spacing) not in (2, 3) or not all(0 < n < math.inf for n in spacing) or sorted(order) != [0, 1, 2]:
        raise ValueError(f"it has the spacing {spacing} and the order of axes {order}")
    return {
        "spacing": (None, *spacing)[-3:],
        "axes": tuple(2 - int(axis) for axis in order),  # nnU-Net's arrays are (z, y, x).
        "channels": tuple(channels),
        "reading": READERS[reader],
    }


def _setting(configuration: dict[str, Any], key: str) -> Any:
    """Return a setting. After 2.8.1, nnU-Net writes out that the nearest label wins a tie."""
    if isinstance(value := configuration[key], dict):
        return {name: one for name, one in value.items() if (name, one) != ("seg_tiebreak", "nearest")}
    return value


def _inherited(file: Path, configurations: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Return the last of these configurations, with what it inherits."""
    if (name := names[-1]) not in list(configurations):
        raise ArgumentError(f"{file} has no configuration {name!r}. Choose among {list(configurations)}.")
    if (parent := configurations[name].get("inherits_from")) in names:
        raise ArgumentError(f"In {file}, the configuration {parent!r} inherits from itself. Correct inherits_from.")
    return {**({} if parent is None else _inherited(file, configurations, [*names, parent])), **configurations[name]}

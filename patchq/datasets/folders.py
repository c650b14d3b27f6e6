"""Subjects from the field's two folder layouts, or from a table."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from patchq.adapter import Subject
from patchq.adapter.subjects import lazy_image, new_subject
from patchq.datasets.tables import IMAGE_FILE, decoded, subjects_of_table
from patchq.errors import ArgumentError, error_like


def load_subjects(path: str | os.PathLike[str]) -> list[Subject]:
    """List a dataset's subjects without reading a voxel, in an order that is the same on every rank.

    The subjects have an `image` and a `label`, and from a table any other columns too. A file that is missing is
    reported when its subject is read, or by `check()` together with every other problem.

    Args:
        path: A Medical Segmentation Decathlon folder, an nnU-Net v2 raw folder, or a CSV or TSV table.

    Raises:
        ArgumentError: If `path` does not exist, lists no images, or has a faulty description or row.

    Example:
        >>> subjects = load_subjects("data_samples")
        >>> len(subjects), list(subjects[0])
        (12, ['image', 'label'])
    """
    path = Path(path).expanduser().absolute()
    if not path.exists():
        raise error_like(
            ArgumentError, FileNotFoundError, f"{path} does not exist. Pass a dataset's folder or a table."
        )
    if path.is_file() and path.suffix.lower() != ".json":
        return subjects_of_table(path)
    folder = path if path.is_dir() else path.parent
    description = _description(path if path.is_file() else folder / "dataset.json")
    if "file_ending" in description:
        pairs = _nnunet(folder, description)
    elif isinstance(description.get("training"), list):
        pairs = [_listed(folder, case, "image") for case in description["training"]]
    else:
        pairs = _by_name(folder)
    pairs = [(images, label) for images, label in pairs if not images[0].name.startswith("._")]
    if not pairs:
        raise ArgumentError(
            f"{folder} has no training images. It needs imagesTr and labelsTr folders, as the Decathlon and nnU-Net "
            "lay them out. For any other layout, pass a CSV table with the columns image and label."
        )
    return [
        new_subject(
            {
                "image": lazy_image(images if len(images) > 1 else images[0], is_label=False),
                "label": lazy_image(label, is_label=True),
            }
        )
        for images, label in sorted(pairs)
    ]


Pair = tuple[list[Path], Path]


def _description(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    try:
        description = json.loads(decoded(file))
    except json.JSONDecodeError as error:
        raise ArgumentError(f"{file} is not valid JSON: {error}. Mend that line.") from None
    if not isinstance(description, dict):
        raise ArgumentError(f"{file} must hold a JSON object, not a {type(description).__name__}.")
    return description


def _listed(folder: Path, case: Any, key: str) -> Pair:
    try:
        images = case[key] if isinstance(case[key], list) and case[key] else [case[key]]
        *paths, label = (folder / name.strip().replace("\\", "/") for name in (*images, case["label"]))
    except (KeyError, TypeError, AttributeError):
        message = f'{folder / "dataset.json"} has a case without the paths "{key}" and "label": {case!r}.'
        raise ArgumentError(message) from None
    return paths, label


def _names(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if not name.startswith(".")] if folder.is_dir() else []


def _nnunet(folder: Path, description: dict[str, Any]) -> list[Pair]:
    if isinstance(description.get("dataset"), dict):
        return [_listed(folder, case, "images") for case in description["dataset"].values()]
    ending = str(description["file_ending"]).strip()
    channels: dict[str, int] = defaultdict(int)
    for name in _names(folder / "imagesTr"):
        if match := re.fullmatch(rf"(.+)_(\d{{4}}){re.escape(ending)}", name):
            channels[match[1]] = max(channels[match[1]], int(match[2]) + 1)
        elif name.endswith(ending):
            raise ArgumentError(f"{folder / 'imagesTr' / name} has no channel number. End it in _0000{ending}.")
    labelled = [name.removesuffix(ending) for name in _names(folder / "labelsTr") if name.endswith(ending)]
    least = len(description.get("channel_names") or [0])
    return [
        (
            [folder / "imagesTr" / f"{case}_{number:04}{ending}" for number in range(max(least, channels[case]))],
            folder / "labelsTr" / f"{case}{ending}",
        )
        for case in {*channels, *labelled}
    ]


def _by_name(folder: Path) -> list[Pair]:
    """Either layout, without the help of a dataset.json."""
    images, labels = (
        [name for name in _names(folder / part) if IMAGE_FILE.search(name)] for part in ("imagesTr", "labelsTr")
    )
    numbered = [re.fullmatch(r".+_\d{4}(\..+)", name) for name in images]
    if images and all(numbered) and not set(images) & set(labels) and numbered[0] is not None:
        return _nnunet(folder, {"file_ending": numbered[0][1]})
    return [([folder / "imagesTr" / name], folder / "labelsTr" / name) for name in {*images, *labels}]

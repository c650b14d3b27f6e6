"""A dataset's own description: the dataset.json of nnU-Net and the Decathlon, or a datalist."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from patchq.core.errors import ArgumentError
from patchq.data.datasets.text import text_of
from patchq.data.files.remote.folders import exists

MAX_DEPTH = 100
_REMARK = re.compile(
    r"[\W_]*(comments?|notes?|name|description|reference|licen[cs]e|release|author)?[\W_]*", re.IGNORECASE
)


class Split(NamedTuple):
    """The names under which datasets keep one split."""

    lists: tuple[str, ...]
    count_key: str
    suffixes: tuple[str, ...]
    """The endings of its folders' names, after `images` and `labels`."""


SPLITS = {
    "train": Split(("training",), "numTraining", ("Tr",)),
    "validation": Split(("validation", "val"), "numValidation", ("Va", "Val")),
    "test": Split(("test", "testing"), "numTest", ("Ts",)),
}


@dataclass(frozen=True)
class Description:
    """The content of a description file. It is empty if the file does not exist."""

    file: Path
    content: dict[str, Any]
    repeated: tuple[str, ...] = ()
    """The keys that an object has twice with different values. Only the last value is in `content`."""
    encoding: str = "utf-8"

    @classmethod
    def read(cls, file: Path, encoding: str | None) -> Description:
        if not exists(file):
            return cls(file, {})
        text, encoding = text_of(file, encoding)
        return cls(file, *_parsed(file, text), encoding)

    @property
    def ending(self) -> str | None:
        """The `file_ending`, which only nnU-Net's second version gives."""
        return str(self.content["file_ending"]).strip() if "file_ending" in self.content else None

    @property
    def channels(self) -> int | None:
        names = self.content.get("channel_names") or self.content.get("modality")
        return len(names) if isinstance(names, dict | list) else None

    @property
    def label_values(self) -> frozenset[int] | None:
        """The declared label values, or None. nnU-Net maps names to values, and the Decathlon maps values to names."""
        if not isinstance(labels := self.content.get("labels"), dict) or not labels:
            return None
        regions = [value for region in labels.values() for value in (region if isinstance(region, list) else [region])]
        for values in (regions, labels) if self.ending is not None else (labels, regions):
            if None not in (numbers := list(map(_whole, values))):
                return frozenset({0, *filter(None, numbers)})
        return None

    @property
    def ignore_label(self) -> int | None:
        labels = self.content.get("labels")
        return _whole(labels.get("ignore")) if isinstance(labels, dict) else None

    def listed(self, split: str) -> list[Any] | None:
        """Return the cases of a split, or None if the description does not list them."""
        lists = map(self.content.get, SPLITS[split].lists)
        return max((cases for cases in lists if isinstance(cases, list)), key=len, default=None)

    def faults(self) -> list[str]:
        """Return a message for each way in which the description disagrees with itself."""
        faults = [f"{self.file} has the key {key!r} twice. Join the two, or rename one." for key in self.repeated[:1]]
        if isinstance(labels := self.content.get("labels"), dict) and labels and self.label_values is None:
            faults.append(f'The labels in {self.file} are not whole numbers. Write them as {{"background": 0, ...}}.')
        return faults

    def miscount(self, split: str, found: int) -> list[str]:
        """Return a message if the description's count disagrees with the number of cases `found`."""
        key, held_out = SPLITS[split].count_key, len(self.listed("validation") or ())
        if held_out and self.file.name != "dataset.json":  # A fold's list keeps the counts of the whole dataset.
            return []
        counts = [found, found + held_out * (split == "train")]
        counts += [len(self.listed(split) or ())] if self.ending is None else []  # With macOS's ._ files.
        if (stated := _whole(self.content.get(key))) in (None, 0, *counts):
            return []
        return [
            f"{key} is {stated} in {self.file}, and {found} cases were found. "
            "Copy the dataset again if it is incomplete, or else correct the number."
        ]


def json_object(file: Path, encoding: str | None) -> dict[str, Any]:
    """Return the content of a JSON file that is no list of cases."""
    content, repeated = _parsed(file, text_of(file, encoding).text)
    if repeated:
        raise ArgumentError(f"{file} has the key {repeated[0]!r} twice. Remove one.")
    return content


def _parsed(file: Path, text: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return a JSON object, and the keys whose values are hidden by a repeat. A remark may be repeated."""
    repeated: list[str] = []

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(whole := dict(pairs)) < len(pairs):
            hidden = ((key, value) for key, value in pairs if value is not whole[key] and value != whole[key])
            repeated.extend(key for key, value in hidden if not (isinstance(value, str) and _REMARK.fullmatch(key)))
        return whole

    too_deep = f"{file} is nested more than {MAX_DEPTH} deep. Flatten it."
    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except RecursionError:
        raise ArgumentError(too_deep) from None
    except ValueError as error:
        raise ArgumentError(f"{file} is not valid JSON: {error}. Fix that line.") from None
    if not isinstance(content, dict):
        raise ArgumentError(f"{file} must hold a JSON object, not a {type(content).__name__}.")
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        inner = (part for one in level for part in (one.values() if isinstance(one, dict) else one))
        level = [part for part in inner if isinstance(part, dict | list)]
    if level:
        raise ArgumentError(too_deep)
    return content, tuple(repeated)


def _whole(value: Any) -> int | None:
    """Return a value as an int if it is a whole number, also as a float or as text. Otherwise return None."""
    try:
        return int(number) if (number := float(value)).is_integer() else None
    except (TypeError, ValueError, OverflowError):
        return None

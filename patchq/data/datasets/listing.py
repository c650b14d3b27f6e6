"""Read a dataset's subjects, and its description, from a path."""

from __future__ import annotations

import contextlib
import os
import reprlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from patchq.core.errors import ArgumentError, SubjectError, error_like, one_of
from patchq.core.refusals import Finding, allowed_kinds, allowing, recording
from patchq.data.datasets import described, folders
from patchq.data.datasets.cases import Cases, Choices, refuse_listing, subjects_of
from patchq.data.datasets.catalogue import IGNORE_LABEL, files_in, paths_in
from patchq.data.datasets.datalists import cases_of_list
from patchq.data.datasets.description import SPLITS, Description
from patchq.data.datasets.patterns import cases_of_patterns, suggestion_for
from patchq.data.datasets.rows import column_name
from patchq.data.datasets.tables import cases_of_table
from patchq.data.files.remote.folders import exists, is_file, is_folder, remembering
from patchq.data.files.remote.urls import Places, is_url
from patchq.data.subjects import Subject


@dataclass(frozen=True)
class Listing:
    """A dataset's subjects, with its description if it has one."""

    subjects: list[Subject]
    description: Description | None
    faults: list[Finding]
    """The refusals that were let through."""


def load_subjects(
    path: str | os.PathLike[str] | Sequence[Mapping[str, Any]],
    *,
    patterns: Mapping[str, str] | None = None,
    root: str | os.PathLike[str] | None = None,
    split: Literal["train", "validation", "test"] = "train",
    channels: Iterable[str] | None = None,
    labels: Iterable[str] | None = None,
    missing: Literal["raise", "zeros"] = "raise",
    encoding: str | None = None,
    allow: Iterable[str] = (),
    storage_options: Mapping[str, Any] | None = None,
) -> list[Subject]:
    """List a dataset's subjects without reading a voxel, in an order that is the same on every rank.

    Subjects from a folder have an `image` and a `label`. Subjects from a table or a datalist have every column or
    key. A missing file is reported when its subject is read, or by `check()` together with every other problem.

    Args:
        path: A Medical Segmentation Decathlon folder, an nnU-Net raw folder, a JSON datalist, a CSV or TSV table, or
            a list of dicts. With `patterns`, any folder. It, and any path in it, may be a URL such as `s3://bucket/scans`.
        patterns: A path pattern for each column, such as `{"image": "{case}/ct.nii.gz"}`. The files that match make a
            table, which is joined on the fields and sorted by them. Each field becomes an item, as text.
        root: The folder that a table's or a list's relative paths start at. By default the file's own folder.
        split: "validation" and "test" take the description's list of that name, or else `imagesVa` or `imagesTs`.
        channels: The columns or keys that are stacked, in this order, as the channels of `image`.
        labels: The columns or keys that are label maps whatever their names.
        missing: With "zeros", an empty image cell gives zeros on the subject's grid, and every subject gets a
            `has_<column>` for each column of images.
        encoding: The text encoding of the table or description. By default Unicode, or else Windows-1252.
        allow: The kinds of problem that are intended: "description" for a dataset.json that disagrees with its
            folders, and "table" for a doubtful row or key of a table or a datalist.
        storage_options: fsspec's options for the URLs, such as the endpoint and the credentials.

    Raises:
        ArgumentError: If `path` does not exist, lists no images, lacks a column that is named, is too large, or
            has a faulty description or row. Also if its storage refuses the login, or does not answer.

    Example:
        >>> subjects = load_subjects("data_samples")
        >>> len(subjects), list(subjects[0])
        (12, ['image', 'label'])
    """
    one_of("split", split, *SPLITS)
    one_of("missing", missing, "raise", "zeros")
    choices = Choices(split, _names("channels", channels), _names("labels", labels), missing == "zeros", encoding)
    with allowing(allowed_kinds(allow)):
        return listing_of(path, choices._replace(patterns=patterns), root, storage_options).subjects


def _subjects_of_list(listed: list[Any], choices: Choices) -> list[Subject]:
    if choices.split != "train" or choices.patterns is not None:
        raise ArgumentError("A list of cases has no splits, and takes no patterns. Pass only the cases that you want.")
    if not (cases := cases_of_list(None, listed, choices)).images:
        raise ArgumentError('The list has no case with an image. Give each case as {"image": path, "label": path}.')
    return subjects_of(cases, choices)


def _path(argument: str, path: Any, places: Places) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise error_like(ArgumentError, TypeError, f"{argument} must be a path, not {reprlib.repr(path)}.")
    return places.at(Path(), path).expanduser().absolute()


def listing_of(path: Any, choices: Choices, root: Any = None, storage_options: Any = None) -> Listing:
    places = Places(storage_options)
    path = list(path) if isinstance(path, list | tuple) else _path("path", path, places)
    choices = choices._replace(places=places, root=None if root is None else _path("root", root, places))
    with recording() as passed, remembering() as listings:
        try:
            subjects, description = _read(path, choices)
        except SubjectError as error:  # A request has failed.
            raise error_like(ArgumentError, type(error), str(error)) from None
        if places.storages:
            listings.keep_for(path for subject in subjects for path in paths_in(subject))
    return Listing(subjects, description, passed)


def _read(path: Path | list[Any], choices: Choices) -> tuple[list[Subject], Description | None]:
    if isinstance(path, list):
        return _subjects_of_list(path, choices), None
    if not exists(path):
        raise error_like(
            ArgumentError, FileNotFoundError, f"{path} does not exist. Pass a dataset's folder or a table."
        )
    if choices.patterns is not None and (choices.root is not None or not is_folder(path)):
        raise ArgumentError(f"Patterns start at the folder that you pass, here {path}. Pass a folder, and no root.")
    if choices.patterns is not None or (is_file(path) and path.suffix.lower() != ".json"):
        if choices.split != "train":
            what = "is a table, which has" if is_file(path) else "is read by patterns, which have"
            raise ArgumentError(f"{path} {what} no splits. Pass the {choices.split} cases themselves.")
        channels, labels = (tuple(map(column_name, names)) for names in (choices.channels, choices.labels))
        choices = choices._replace(channels=channels, labels=labels)
        read = cases_of_table if choices.patterns is None else cases_of_patterns
        return subjects_of(read(path, choices), choices), None
    description = Description.read(path if is_file(path) else path / "dataset.json", choices.encoding)
    for fault in description.faults():
        refuse_listing(description.file, fault)
    cases, left_out = _described_cases(description, choices)
    if not cases.places or not cases.images:
        raise ArgumentError(left_out[0] if left_out else _nothing_found(description, choices))
    for fault in left_out or description.miscount(choices.split, len(cases.places)):
        refuse_listing(description.file, fault)
    if description.ending is not None:
        cases.spacings = folders.tiff_spacings(cases, choices.encoding)
    if description.ignore_label is not None and "label" in cases.images:
        cases.columns[IGNORE_LABEL] = [description.ignore_label] * len(cases.places)
    subjects = subjects_of(cases, choices)
    described.remember(description, map(files_in, subjects))
    return subjects, description


def listings_of_files(subjects: Iterable[Sequence[str]]) -> list[Listing]:
    """Return the listings of the dataset folders that contain any of these subjects. Each is given by its files."""
    files, listings = {tuple(own) for own in subjects if own}, []
    splits = {f"images{suffix}": name for name, split in SPLITS.items() for suffix in split.suffixes}
    for folder in sorted({Path(own[0]).parent for own in files if not is_url(own[0])}):
        if (split := splits.get(folder.name)) is None:
            continue
        with warnings.catch_warnings(), recording(lets_all_pass=True), contextlib.suppress(ArgumentError, OSError):
            warnings.simplefilter("ignore")  # They were given when it was loaded, if it was.
            listing = listing_of(folder.parent, Choices(split))
            if not files.isdisjoint(map(files_in, listing.subjects)):
                listings.append(listing)
    return listings


def _described_cases(description: Description, choices: Choices) -> tuple[Cases, list[str]]:
    """Return the cases, and a message if there are files that were left out."""
    content, listed = description.content, description.listed(choices.split)
    if description.ending is None:
        if listed or (listed is not None and choices.split == "train"):
            return cases_of_list(description, listed, choices), []
    elif isinstance(content.get("dataset"), dict) and choices.split == "train":
        return cases_of_list(description, list(content["dataset"].values()), choices, first="images"), []
    elif content.get("channel_names") and not isinstance(content["channel_names"], dict | list | str):
        raise ArgumentError(f'channel_names in {description.file} must name each channel, as {{"0": "CT"}} does.')
    cases = folders.cases_of_folders(description, choices)
    return cases, folders.other_endings(description, choices, cases)


def _nothing_found(description: Description, choices: Choices) -> str:
    images, labels = folders.folders_of(description, choices)
    return (
        f"{images.parent} has no {SPLITS[choices.split].lists[0]} images. It needs {images.name} and {labels.name} "
        f"folders, or a list in {description.file.name}. {suggestion_for(images.parent) * (choices.split == 'train')}"
    ).strip()


def _names(argument: str, names: Iterable[str] | None) -> tuple[str, ...]:
    is_several = isinstance(names, Iterable) and not isinstance(names, str)
    found: tuple[Any, ...] = () if names is None else tuple(names) if is_several else (names,)
    if not all(isinstance(name, str) for name in found) or (argument == "channels" and isinstance(names, set)):
        raise error_like(ArgumentError, TypeError, f"{argument} must be a list of column names, not {names!r}.")
    return found

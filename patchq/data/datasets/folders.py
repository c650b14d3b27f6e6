"""Read the cases in `imagesTr` and `labelsTr` folders, as nnU-Net and the Decathlon name their files."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from pathlib import Path

from patchq.core.errors import ArgumentError
from patchq.data.datasets.cases import Cases, Choices
from patchq.data.datasets.description import SPLITS, Description, json_object
from patchq.data.datasets.patterns import suggestion_for
from patchq.data.files.headers import channels_in
from patchq.data.files.members import IMAGE_FILE, PICTURES, extension
from patchq.data.files.pictures.reading import TIFFS
from patchq.data.files.remote.folders import exists, is_file, is_folder, names_in
from patchq.data.files.stores.arrays import ARRAY_FILE
from patchq.data.subjects.readers import Spacing

Pair = tuple[list[Path], Path]


def folders_of(description: Description, choices: Choices) -> tuple[Path, Path]:
    """Return the folder of the images and the folder of the labels."""
    folder, suffixes = choices.root or description.file.parent, SPLITS[choices.split].suffixes
    suffix = next((one for one in suffixes if is_folder(folder / f"images{one}")), suffixes[0])
    return folder / f"images{suffix}", folder / f"labels{suffix}"


def cases_of_folders(description: Description, choices: Choices) -> Cases:
    images, labels = folders_of(description, choices)
    if (ending := description.ending or _numbered_ending(images, labels)) is None:
        pairs = [([images / name], labels / name) for name in {*image_names(images), *image_names(labels)}]
    else:
        pairs = _numbered(images, labels, ending, description.channels or 1)
    pairs.sort()
    _require_pairs(pairs, images.parent, is_numbered=ending is not None)
    cases = Cases(description.file.parent, [f"case {label.name}" for _, label in pairs])
    cases.add_images("image", [files for files, _ in pairs])
    if choices.split == "train" or image_names(labels):
        cases.add_images("label", [[] if choices.zeros and not _is_there(one) else [one] for _, one in pairs])
    return cases


def _require_pairs(pairs: list[Pair], folder: Path, is_numbered: bool) -> None:
    """Raise an error if there are images and labels, and no case has both."""
    seen: dict[bool, Path] = {}
    for files, label in pairs:
        image, has_label = next(filter(_is_there, files), None), _is_there(label)
        if image is not None and has_label:
            return
        seen.setdefault(has_label, image or label)
    if len(seen) > 1:
        rule = ", without its channel number such as _0000" * is_numbered
        raise ArgumentError(
            f"No label in {folder} pairs with an image: {seen[True].name} has no image, and {seen[False].name} has no "
            f"label. A label must have its image's name{rule}. {suggestion_for(folder)}"
        )


def other_endings(description: Description, choices: Choices, cases: Cases) -> list[str]:
    """Return a message if `cases` lack files for their ending. A file with no channel number or label is no case."""
    images, labels = folders_of(description, choices)
    read = {_stem(file.name) for files in cases.columns["image"] for file in files}
    labelled = set(map(_stem, names_in(labels)))
    stems = {name: stem for name in sorted(names_in(images)) if (stem := _stem(name)) != name and stem not in read}
    if not (left := [name for name, stem in stems.items() if stem in labelled or re.search(r"_\d{4}$", stem)]):
        return []
    files = f"{len(left)} of the files in {images}, such as {left[0]!r}"
    if description.ending is None:
        return [f"{files}, have another ending than the rest, and would be left out. Convert them."]
    cause = f"file_ending is {description.ending!r} in {description.file}, which leaves out {files}."
    return [f"{cause} Correct file_ending, or convert them."]


def _stem(name: str) -> str:
    return ARRAY_FILE.sub("", IMAGE_FILE.sub("", name))


def tiff_spacings(cases: Cases, encoding: str | None) -> dict[Path, Spacing]:
    """Read the spacing of each 3D TIFF from `CASE.json`, as nnU-Net does. An image and its label may share one."""
    spacings: dict[Path, Spacing] = {}
    for cells in zip(*(cases.columns[name] for name in ("image", "label") if name in cases.images), strict=True):
        tiffs = [cell[0] for cell in cells if cell and extension(cell[0]) in TIFFS]
        stems = [re.sub(r"_\d{4}$", "", tiff.stem) if tiff in cells[0] else tiff.stem for tiff in tiffs]
        notes = [tiff.with_name(f"{stem}.json") for tiff, stem in zip(tiffs, stems, strict=True)]
        if found := {note: _spacing(note, encoding) for note in notes if is_file(note)}:
            spacings |= {
                tiff: found.get(note, next(iter(found.values()))) for tiff, note in zip(tiffs, notes, strict=True)
            }
    return spacings


def _spacing(note: Path, encoding: str | None) -> Spacing:
    sizes = json_object(note, encoding).get("spacing")
    is_three = isinstance(sizes, list) and len(sizes) == 3
    if not is_three or not all(isinstance(n, int | float) and 0 < n < math.inf for n in sizes):  # type: ignore[union-attr]
        raise ArgumentError(f'{note} has no "spacing" of three numbers above 0. Write it as {{"spacing": [2, 1, 1]}}.')
    pages, rows, columns = map(float, sizes)  # type: ignore[arg-type]
    return columns, rows, pages


def _is_there(path: Path) -> bool:
    return exists(path, as_link=True)


def image_names(folder: Path) -> set[str]:
    """Return the names of the image files in a folder. An Analyze pair is listed by its header.

    Arrays count only in a folder that has no ordinary images.
    """
    names = set(filter(IMAGE_FILE.search, every := names_in(folder))) or set(filter(ARRAY_FILE.search, every))
    headers = {IMAGE_FILE.sub("", name) for name in names if extension(Path(name)) == ".hdr"}
    return {name for name in names if extension(Path(name)) != ".img" or IMAGE_FILE.sub("", name) not in headers}


def _numbered_ending(images: Path, labels: Path) -> str | None:
    """Return the files' ending if they have channel numbers as in nnU-Net. Otherwise return None."""
    names = image_names(images)
    numbered = [re.fullmatch(r".+_\d{4}(\..+)", name) for name in sorted(names)]
    if not names or not all(numbered) or names & image_names(labels):
        return None
    return Counter(match[1] for match in numbered if match).most_common(1)[0][0]


def _numbered(images: Path, labels: Path, ending: str, channels: int) -> list[Pair]:
    counts: dict[str, int] = defaultdict(int)
    for name in names_in(images):
        if match := re.fullmatch(rf"(.+)_(\d{{4}}){re.escape(ending)}", name):
            counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)
        elif name.endswith(ending):
            raise ArgumentError(f"{images / name} has no channel number. End it in _0000{ending}.")

    def files(case: str, count: int) -> list[Path]:
        return [images / f"{case}_{number:04}{ending}" for number in range(count)]

    if counts and extension(Path(f"a{ending}")) in PICTURES:  # The colours of one file count as channels.
        channels -= sum(channels_in(file) - 1 for file in files(min(counts), counts[min(counts)]))
    labelled = [name.removesuffix(ending) for name in names_in(labels) if name.endswith(ending)]
    return [(files(case, max(1, channels, counts[case])), labels / f"{case}{ending}") for case in {*counts, *labelled}]

"""Read what the subjects' dataset.json says about their preprocessing."""

from __future__ import annotations

import re
from typing import Any

from patchq.core.errors import ArgumentError
from patchq.core.refusals import refuse
from patchq.data.datasets.catalogue import Catalogue
from patchq.data.datasets.described import description_of
from patchq.data.datasets.description import Description
from patchq.data.subjects.access import images_of, paths_of
from patchq.nnunet.normalising import SCHEMES_BY_NAME
from patchq.nnunet.plans import READERS


class Described:
    """The descriptions of a dataset's subjects. A subject that has none is taken to be like the others."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._found: list[tuple[Description, list[str]]] = []
        """Each description, with the names of the files of its subject's `image`."""
        for index, subject in enumerate(catalogue.subjects):
            if (description := description_of(catalogue.files(index))) is not None:
                scan = images_of(subject).get("image")
                self._found.append((description, [] if scan is None else [path.name for path in paths_of(scan)]))

    @property
    def has_ct(self) -> bool:
        return any("ct" in _schemes_in(description) for description, _ in self._found)

    def reading(self) -> str:
        """Return the `reading` of `Preprocess`."""
        readers = {one.file: one.content.get("overwrite_image_reader_writer") or "None" for one, _ in self._found}
        for file, reader in readers.items():
            if reader not in ("None", *READERS):
                message = f"{file} names the reader {reader!r}, and Preprocess reproduces only {', '.join(READERS)}."
                refuse("description", f"{message} Name one of those, or none.", error=ArgumentError)
        readings = {READERS.get(str(reader), "stored") for reader in readers.values()}
        return "RAS" if "RAS" in readings else "pixels" if readings == {"pixels"} else "stored"

    def schemes(self, channels: int) -> list[str]:
        """Return the scheme for each channel of `image`."""
        found = {own: one.file for one, files in self._found if (own := _for_channels(one, files, channels))}
        if len(found) > 1:
            first, second, *_ = (f"{file} asks for the normalisation {list(own)}" for own, file in found.items())
            fix = "Fit each dataset by itself, or pass ct=[] to give every channel a z-score."
            refuse("description", f"{first}, and {second}. {fix}", error=ArgumentError)
        return list(next(iter(found))) if len(found) == 1 else ["z-score"] * channels


def _schemes_in(description: Description) -> list[str]:
    names: Any = description.content.get("channel_names") or description.content.get("modality") or []
    if isinstance(names, dict):
        names = [names[key] for key in (sorted(names, key=int) if all(map(str.isdecimal, names)) else names)]
    names = names if isinstance(names, list) else [names]
    return [SCHEMES_BY_NAME.get(str(name).casefold(), "z-score") for name in names]


def _for_channels(description: Description, files: list[str], channels: int) -> tuple[str, ...]:
    """Return the described schemes of a subject's channels. It may hold only some, as its files' numbers show."""
    schemes = _schemes_in(description)
    numbers = [int(match[1]) for file in files if (match := re.search(r"_(\d{4})\.", file))]
    if description.ending is not None and len(numbers) == channels and max(numbers) < len(schemes):
        return tuple(schemes[number] for number in numbers)
    if len(schemes) == channels:
        return tuple(schemes)
    if len(set(schemes)) > 1:
        refuse(
            "undeclared channels",
            f"{description.file} names {len(schemes)} channels, and the subjects have {channels}, so their "
            "normalisation is unknown. Correct the description, or list the channels that are CT in ct.",
        )
    return tuple(schemes * channels)[:channels] if len(set(schemes)) == 1 else ()

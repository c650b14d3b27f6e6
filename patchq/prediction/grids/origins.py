"""Find the scan that a transformed image was made from, and the way back to it."""

from __future__ import annotations

import functools

from patchq.core.errors import SubjectError
from patchq.core.grids import Grid, is_same_grid
from patchq.core.records import Metadata
from patchq.data.files.geometry import Forms, forms_to_keep
from patchq.data.subjects import Subject
from patchq.data.subjects.access import images_of, is_label, paths_of
from patchq.prediction.grids import original
from patchq.prediction.grids.replay import Move, moves_of
from patchq.prediction.grids.way_back import WayBack


class Origin:
    """A subject before and after its dataset's transform. `source` is None if the dataset hides its subjects."""

    def __init__(self, source: Subject | None, transformed: Metadata, copies_affine_first: bool) -> None:
        self._history = transformed.history[0 if source is None else len(source.applied_transforms) :]
        self._is_hidden, self._copies_affine_first = source is None, copies_affine_first
        source = original.subject_in_files(transformed) if source is None else source
        self.source = source
        self._images, self._transformed = {} if source is None else images_of(source), transformed
        self._grid = functools.cache(lambda name: original.grid_of(source, name))
        self.warnings: list[str] = []

    def way_back(self, names: list[str]) -> tuple[WayBack, Forms | None]:
        """Return the way back to the first of these images, and the forms that its result must be saved with."""
        name, volume = names[0], self._grid_after(names[0])
        if name not in self._images and self._is_hidden and not self._history:
            return WayBack.of(volume, [], volume), forms_to_keep(*volume, [])
        scan = self.scan_of(name)
        for fault in original.faults_in_history(self._history, [*names, scan]):
            raise SubjectError(fault)
        grid, moves = self._grid(scan), self._moves(scan, name)
        grids_before = [grid, *(move.grid for move in moves)]
        if not (self._copies_affine_first or is_same_grid(grids_before[-1], volume)) and any(
            move.replaces_affine and not is_same_grid(before, move.grid)
            for before, move in zip(grids_before, moves, strict=False)
        ):
            raise SubjectError(
                f"CopyAffine and your own code both change the grid of {name!r}, in an order that predict cannot see. "
                "Make tio.CopyAffine the first step of the dataset's transform."
            )
        return WayBack.of(grid, moves, volume), forms_to_keep(*grid, paths_of(self._images[scan]))

    def scan_of(self, name: str) -> str:
        """Return the name of the image in `source` that a transformed image was made from."""
        return name if name in self._images else self._made_from(name, self._grid_after(name))

    def _grid_after(self, name: str) -> Grid:
        return self._transformed.images[name].grid

    def _moves(self, scan: str, name: str) -> list[Move]:
        try:
            return moves_of(self._history, {scan, name}, self._grid(scan), self._grid)
        except KeyError as error:
            raise SubjectError(
                f"CopyAffine takes the affine of {error.args[0]!r}, which the transform has made, so the way back to "
                "the scan is unknown. Copy it from an image that the subject has before the transform."
            ) from None

    def _made_from(self, name: str, volume: Grid) -> str:
        """Choose the scan for an image that the transform has made. It is the first one that ends on the same grid."""
        if not self._images:
            raise SubjectError(
                "The dataset transforms it, and shows neither the subject nor its file, so its own grid is unknown. "
                "Use a tio.SubjectsDataset, or give the dataset a dry_iter() that lists its subjects."
            )
        scans = [scan for scan, image in self._images.items() if not is_label(image)] or list(self._images)
        ends = {scan: [Move(self._grid(scan)), *self._moves(scan, name)][-1].grid for scan in scans}
        first, *others = [scan for scan in scans if is_same_grid(ends[scan], volume)] or scans
        if others := [scan for scan in others if not is_same_grid(self._grid(scan), self._grid(first))]:
            self.warnings.append(
                f"The transform makes {name!r} from images on different grids. The result is on the grid of {first!r}, "
                f"and not of {others[0]!r}. To choose, list the images themselves in image_name."
            )
        return first

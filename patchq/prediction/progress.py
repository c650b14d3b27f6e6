"""The progress bar of a prediction."""

from __future__ import annotations

from tqdm.auto import tqdm

_FORMAT = "{l_bar}{bar}| {n:.1f}/{total_fmt} subjects [{elapsed}<{remaining}]"


class Progress:
    """A bar that moves within each subject too."""

    def __init__(self, subjects: int, *, is_shown: bool) -> None:
        self._bar = tqdm(
            total=subjects, desc="Predicting", bar_format=_FORMAT, miniters=0, leave=False, disable=not is_shown
        )

    def show(self, done: int, fraction: float) -> None:
        self._bar.n = done + fraction
        self._bar.update(0)

    def close(self) -> None:
        self._bar.close()

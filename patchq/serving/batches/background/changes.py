"""Notice that the workers' copies of the user's objects are out of date.

TorchIO forks its workers in each epoch, so they see every change. Ours keep running, and are replaced after a change.
"""

from __future__ import annotations

from patchq.core.isolation.snapshot import Snapshot
from patchq.patches.maker import PatchMaker
from patchq.serving.batches.chain import Batch


class WorkersCopies:
    """The transforms, the sampler, the datasets and the subjects, as they were when the workers started."""

    def __init__(self, maker: PatchMaker) -> None:
        catalogue = maker.source.catalogue
        owners = [base.transform if base.stock else base.dataset for base in catalogue.bases.values()]
        roots = [*owners, maker.sampler, maker.patch_transform]
        self._code = Snapshot([roots], leave_out=catalogue.subject_lists())
        self._subjects = Snapshot(catalogue.subjects)
        self._compared: set[int] | None = None
        """The subjects that have been compared in this pass, or None if the workers have started during it."""

    def begin_pass(self) -> bool:
        """Tell whether a transform, the sampler or a dataset has changed, or is too large to compare."""
        self._compared = set()
        return not self._code.is_whole or self._code.has_changed()

    def are_stale_in(self, batch: Batch | None) -> bool:
        """Tell whether a subject of this batch has changed. Each is compared in its turn, so no pass waits."""
        if self._compared is None:
            return False
        if batch is None or batch.error is not None:
            return self._subjects.has_changed()
        new = {*batch.subjects, *(() if batch.log is None else batch.log.skipped)} - self._compared
        self._compared |= new
        return bool(new) and self._subjects.has_changed(new)

"""What the file checks and the statistics cost: python -m benchmarks.overheads"""

import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

from benchmarks.contestants import with_patchq
from benchmarks.workloads import WORKLOADS, volumes
from patchq.core.stats import Tally
from patchq.core.visit_log import VisitLog
from patchq.data.files.integrity import verify
from patchq.data.files.members import is_shadowed


def main(folder: Path) -> None:
    """Each is timed alone, as the difference between two runs would drown in their noise."""
    log, tally, sizes = VisitLog(), Tally(), WORKLOADS["plain"]

    def bookkeeping() -> None:
        # A visit without a cache times five stages and each patch. A cached one times fewer.
        for _ in range(5 + sizes.per_volume):
            with log.timing("read"):
                pass
        for _ in range(sizes.per_volume // sizes.batch):
            tally.log.add(log.take() or log)
            tally.record(sizes.batch, time.perf_counter(), 1)

    for name in ("plain", "cached"):
        workload = replace(WORKLOADS[name], subjects=4)
        pairs = volumes(folder, workload)
        epoch = with_patchq(pairs, workload, 0, folder / "cache")
        visit = min(timeit.repeat(lambda epoch=epoch: list(map(len, epoch())), number=1)) / len(pairs)
        print(f"{name}: a visit takes {visit * 1e3:.1f} ms")
        print(f"  statistics {timeit.timeit(bookkeeping, number=1000) / 1000 / visit:.2%}")
        if name == "plain":
            checks = timeit.timeit(lambda pair=pairs[0]: [(verify(p), is_shadowed(p)) for p in pair], number=200)
            print(f"  file checks {checks / 200 / visit:.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

"""What the file checks and the statistics cost: python -m benchmarks.overheads"""

import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

from benchmarks.contestants import with_patchq
from benchmarks.workloads import BATCH, PER_VOLUME, WORKLOADS, volumes
from patchq.stats import Stats, Work
from patchq.volumes.files import is_shadowed
from patchq.volumes.integrity import verify


def main(folder: Path) -> None:
    """Each is timed alone, as the difference between two runs would drown in their noise."""
    work, stats = Work(), Stats()

    def bookkeeping() -> None:
        # A visit without a cache times five stages and each patch. A cached one times fewer.
        for _ in range(5 + PER_VOLUME):
            with work.timing("read"):
                pass
        for _ in range(PER_VOLUME // BATCH):
            stats._record(BATCH, time.perf_counter(), 1)

    for name in ("plain", "cached"):
        workload = replace(WORKLOADS[name], subjects=4)
        pairs = volumes(folder, workload)
        epoch = with_patchq(pairs, workload, 0, folder / "cache")
        visit = min(timeit.repeat(lambda epoch=epoch: list(map(len, epoch())), number=1)) / len(pairs)
        print(f"{name}: a visit takes {visit * 1e3:.1f} ms")
        print(f"  statistics {timeit.timeit(bookkeeping, number=1000) / 1000 / visit:.2%}")
        if name == "plain":
            checks = timeit.timeit(lambda pair=pairs[0]: [(verify(p, False), is_shadowed(p)) for p in pair], number=200)
            print(f"  file checks {checks / 200 / visit:.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

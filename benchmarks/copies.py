"""Finding the entries of a freshly copied dataset, beside building them: python -m benchmarks.copies [DATA]"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import torchio as tio

import patchq
from benchmarks.contestants import torchio_parts
from benchmarks.workloads import WORKLOADS, volumes


def first_epoch(pairs: list, cache: Path) -> tuple[float, int]:
    """Its seconds and hits, with one patch a subject."""
    subjects, preprocess, _, sampler = torchio_parts(pairs, WORKLOADS["cached"])
    began = time.perf_counter()
    list(queue := patchq.Queue(tio.SubjectsDataset(subjects, tio.Compose(preprocess)), 1, 1, sampler, cache_dir=cache))
    return time.perf_counter() - began, queue.stats.to_dict()["cache_hits"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        originals = volumes(Path(sys.argv[1]) if sys.argv[1:] else folder / "data", WORKLOADS["cached"])
        first_epoch(originals[:1], folder / "warm-up")
        building, _ = first_epoch(originals, folder / "cache")
        copies = [[Path(shutil.copy(path, folder)) for path in pair] for pair in originals]
        finding, hits = first_epoch(copies, folder / "cache")
    print(f"Building: {building:.2f} s. Finding {hits} of {len(copies)}: {finding:.3f} s, or {finding / building:.1%}.")

"""nnU-Net's loader and preprocessing beside patchq's, in CPU time: python -m benchmarks.nnunet [WORKLOAD ...]"""

import argparse
import contextlib
import io
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from scipy.spatial import KDTree

from benchmarks import nnunet_folders as folders
from benchmarks.memory import family, memory_of
from benchmarks.workloads import Workload, volumes

TURNS = 10


class Work(NamedTuple):
    patch: tuple[int, ...] | None
    """None times the preprocessing."""
    batches: int = 0
    """For nnU-Net. Few would not do, since a third of its patches take nearly all of its time."""
    classes: int = 2
    slice_mm: int = 1
    masked: bool = False
    variant: tuple[str, ...] = ()
    """The module and the name of one of nnU-Net's other trainers."""
    is_cascade: bool = False
    is_validation: bool = False
    rows: int = 2


WORKLOADS = {
    "nnunet-few": Work((128, 128, 128), 100),
    "nnunet-many": Work((112, 128, 112), 50, classes=116),
    "nnunet-thick": Work((40, 224, 192), 200, slice_mm=5),
    "nnunet-da5": Work((112, 128, 112), 30, classes=116, variant=("DA5",)),
    "nnunet-ord0": Work((128, 128, 128), 100, variant=("DAOrd0", "_DASegOrd0")),
    "nnunet-cascade": Work((128, 128, 128), 60, is_cascade=True),
    "nnunet-2d": Work((256, 224), 100, rows=30),
    "nnunet-validation": Work((128, 128, 128), 200, is_validation=True),
    "nnunet-2d-validation": Work((256, 224), 100, is_validation=True, rows=30),
    "nnunet-preprocess": Work(None),
    "nnunet-preprocess-masked": Work(None, masked=True),
}


def prepare(root: Path, work: Work) -> None:
    """Four heads, with their grey and white matter as the classes, or with that tissue split into parcels."""
    cases = []
    for scan, tissues in volumes(root.parent / "volumes", Workload((), subjects=4)):
        image, label = (np.asarray(nib.load(path).dataobj)[:, :, :: work.slice_mm] for path in (scan, tissues))
        if work.classes > 2:
            places = np.argwhere(label)
            label[label > 0] = 1 + KDTree(np.random.default_rng(0).choice(places, work.classes)).query(places)[1]
        cases.append(
            ((image * (label > 0) if work.masked else image)[None], label, np.diag([1.0, 1, work.slice_mm, 1]))
        )
    folders.plan(root, cases)
    changes = {"patch_size": work.patch, "batch_size": work.rows} if work.patch else {"spacing": [1.1] * 3}
    changes |= {"parent": "2d"} if len(work.patch or ()) == 2 else {}
    changes |= {"previous_stage": "3d_fullres"} if work.is_cascade else {}
    folders.configure(root, "timed", preprocessed=bool(work.patch), **changes)
    for contestant in ("nnU-Net", "patchq") if work.is_cascade else ():
        folders.with_labels_as_previous_stage(root, "timed", trainer_of(work, contestant))


def trainer_of(work: Work, contestant: str):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    kind = folders.variant(*work.variant) if work.variant else nnUNetTrainer
    if contestant != "patchq":
        return kind
    from patchq.nnunet.trainer import nnUNetTrainerPatchq

    return type("Patchq", (nnUNetTrainerPatchq, kind), {})


def loading(root: Path, work: Work, contestant: str):
    """Make batches in turns, and yield the number of patches in each turn."""
    batches = work.batches // TURNS * (4 if contestant == "patchq" else 1)
    loader = folders.trainer_for(trainer_of(work, contestant), root, "timed").get_dataloaders()[work.is_validation]
    while True:
        for _ in range(batches):
            assert next(loader)["data"].shape == (work.rows, 1 + work.classes * work.is_cascade, *work.patch)
        yield work.rows * batches


def preprocessing(root: Path, work: Work, contestant: str):
    """Preprocess one scan in each turn, from its files. Each contestant imports only what it needs."""
    raw, file = root / "raw" / folders.NAME, folders.plans_file(root)
    while True:
        if contestant == "patchq":
            import patchq.nnunet

            patchq.nnunet.Preprocess.from_plans(file, "timed")(patchq.load_subjects(raw)[0])
        else:
            from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
            from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

            files, plans = (
                ([f"{raw}/imagesTr/case01_0000.nii.gz"], f"{raw}/labelsTr/case01.nii.gz"),
                PlansManager(str(file)),
            )
            DefaultPreprocessor(False).run_case(*files, plans, plans.get_configuration("timed"), f"{raw}/dataset.json")
        yield 1


def trial(root: Path, work: Work, contestant: str) -> None:
    """Take a turn for each line of input."""
    turns = (loading if work.patch else preprocessing)(root, work, contestant)
    with contextlib.redirect_stdout(io.StringIO()):
        for _ in sys.stdin:
            print(next(turns), file=sys.__stdout__, flush=True)


class Contestant:
    """A process and its workers. They are stopped between their turns, so the machine's drift affects all alike."""

    def __init__(self, root: Path, name: str, contestant: str, workers: int) -> None:
        command = [sys.executable, "-m", "benchmarks.nnunet", "--trial", root, name, contestant]
        env = {**os.environ, "nnUNet_n_proc_DA": str(workers), "OMP_NUM_THREADS": "1"}  # Idle threads would spin.
        self.process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.peak = 0
        for _ in range(2):  # nnU-Net times two ways to blur, and patchq loads its kernels.
            self.turn()
        self.began = self.cpu_seconds()

    def cpu_seconds(self) -> float:
        return sum(sum(one.cpu_times()[:2]) for one in family(self.process.pid))

    def turn(self) -> int:
        self.signal(signal.SIGCONT)
        print(file=self.process.stdin, flush=True)
        while not select.select([self.process.stdout], [], [], 0.05)[0]:
            self.peak = max(self.peak, memory_of(self.process.pid).total >> 20)
        count = int(self.process.stdout.readline())
        self.signal(signal.SIGSTOP)
        return count

    def signal(self, number: int) -> None:
        for one in family(self.process.pid):
            one.send_signal(number)


def race(root: Path, name: str, workers: int) -> str:
    with contextlib.ExitStack() as stack:
        both = []
        for contestant in ("nnU-Net", "patchq"):
            both.append(Contestant(root, name, contestant, workers))
            stack.callback(both[-1].signal, signal.SIGKILL)
        counts = np.sum([[one.turn() for one in both] for _ in range(TURNS if WORKLOADS[name].patch else 3)], axis=0)
        slow, fast = (1000 * (one.cpu_seconds() - one.began) / n for one, n in zip(both, counts, strict=True))
    return f"{name} | {workers} | {slow:.4g} | {fast:.3g} | {slow / fast:.1f} | {both[0].peak} | {both[1].peak}"


def main(names: list[str], counts: list[int]) -> None:
    print("workload | workers | nnU-Net, CPU ms | patchq, CPU ms | ratio | nnU-Net, peak MiB | patchq, peak MiB")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                prepare(root := Path(folder, name), WORKLOADS[name])
            for workers in counts if WORKLOADS[name].patch else (0,):
                print(race(root, name, workers), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--trial"]:
        trial(Path(sys.argv[2]), WORKLOADS[sys.argv[3]], sys.argv[4])
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("names", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
        parser.add_argument("--workers", nargs="+", type=int, default=[0, 2])
        main((arguments := parser.parse_args()).names, arguments.workers)

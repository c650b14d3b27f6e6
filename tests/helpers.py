"""Subjects whose voxels say where they come from, and ways to compare streams."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
import pytest
import SimpleITK as sitk
import torch
import torchio as tio

from patchq import Queue, SubjectsLoader

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("PATCHQ_TEST_DATA", ROOT.parent / "shared" / "data")).resolve()
needs_scans = pytest.mark.skipif(not SHARED.is_dir(), reason="set PATCHQ_TEST_DATA to the folder of real scans")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
START_METHODS = multiprocessing.get_all_start_methods()
if "fork" in START_METHODS:  # Many tests give workers a lambda. The tests of the other start methods name theirs.
    multiprocessing.set_start_method("fork", force=True)
if "forkserver" in START_METHODS:  # Otherwise each of its children would import torch and TorchIO for itself.
    multiprocessing.set_forkserver_preload(["helpers"])
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
SHAPE = (12, 11, 10)
AFFINE = np.array([[0, -1.5, 0, 10], [2, 0, 0, -20], [0, 0, 3, 5], [0, 0, 0, 1]])


def arrays(index, shape=SHAPE):
    """An image in which every voxel of every subject has its own value, and a label with two classes."""
    image = (index * 10_000 + np.arange(np.prod(shape))).reshape(shape).astype(np.float32)
    label = np.zeros(shape, np.uint8)
    label[3:6, 3:7, 3:6], label[6:8, 5:7, 4:7] = 1, 2
    return image, label


def make_subjects(counts, folder=None, shape=SHAPE):
    """`counts` is a number of subjects, or each one's `num_samples`. With a `folder`, they are files."""
    subjects = []
    for index, count in enumerate([None] * counts if isinstance(counts, int) else counts):
        images = {}
        kinds = zip(("image", "label"), (tio.ScalarImage, tio.LabelMap), arrays(index, shape), strict=True)
        for name, kind, data in kinds:
            if folder is None:
                images[name] = kind(tensor=data[None], affine=AFFINE)
            else:
                nib.save(nib.Nifti1Image(data, AFFINE), path := Path(folder) / f"{name}_{index}.nii.gz")
                images[name] = kind(path)
        subjects.append(tio.Subject(**images, index=index, **({} if count is None else {"num_samples": count})))
    return subjects


def make_queue(subjects=6, max_length=5, samples_per_volume=3, sampler=None, transform=None, **kwargs):
    if isinstance(subjects, int) or (isinstance(subjects, list) and not isinstance(subjects[0], tio.Subject)):
        subjects = make_subjects(subjects)
    dataset = tio.SubjectsDataset(subjects, transform) if isinstance(subjects, list) else subjects
    kwargs.setdefault("seed", 0)
    return Queue(dataset, max_length, samples_per_volume, sampler or tio.UniformSampler(4), **kwargs)


def make_loader(workers, batch_size=2, subjects=None, **options):
    """Its patches are large enough for shared memory."""
    options = {"sampler": tio.UniformSampler(26), "num_workers": workers, **options}
    return SubjectsLoader(make_queue(subjects or make_subjects(8, shape=(30, 30, 30)), 6, 5, **options), batch_size)


def served(patches):
    return Counter(patch["index"] for patch in patches)


def frozen(value):
    """A form of a patch or a batch that is equal only if every bit, type and key order is."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value).__name__, str(value.dtype), tuple(value.shape), np.asarray(value).tobytes()
    if isinstance(value, dict):
        history = frozen(value.applied_transforms) if isinstance(value, tio.Subject) else None
        return type(value).__name__, tuple((key, frozen(item)) for key, item in value.items()), history
    if isinstance(value, list | tuple):
        return type(value).__name__, tuple(map(frozen, value))
    return type(value).__name__, repr(value) if callable(value) else value


def stream(source, epochs=1):
    return [frozen(item) for _ in range(epochs) for item in source]


class Log:
    """A transform that notes each call in a file, from whichever process makes it."""

    def __init__(self, path):
        self.path = Path(path)

    def __call__(self, subject):
        with open(self.path, "a") as file:
            file.write(f"{subject['index']} {os.getpid()}\n")
        return subject

    def rows(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def indices(self):
        return [index for index, _ in self.rows()]

    def pids(self):
        return {pid for _, pid in self.rows()}


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def worker_pids():
    """Return the id of the batch process that was started last, and then the ids of its workers."""
    started = [psutil.Process(one.pid) for one in multiprocessing.active_children() if one.name == "patchq-batches"]
    batcher = max(started, key=lambda process: (process.create_time(), process.pid))
    family = [process for process in batcher.children(recursive=True) if not process.children()]
    return [batcher.pid, *(process.pid for process in family if "resource_tracker" not in str(process.cmdline()))]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def kill_children(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


@contextlib.contextmanager
def running(*arguments, **kwargs):
    """A Python process that is ended, with all that it started, when the block is left."""
    env = os.environ | LOOPBACK | kwargs.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}  # ITK may reset the locale.
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes, **kwargs) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_children(process.pid)
            process.kill()


def finish(process, seconds=200):
    output, _ = process.communicate(timeout=seconds)
    assert process.returncode == 0, output
    return output


def python(*arguments, **kwargs):
    with running(*arguments, **kwargs) as process:
        return finish(process)


def write_dicom(folder, series, slices, offset=0):
    folder.mkdir(exist_ok=True)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for number in slices:
        image = sitk.GetImageFromArray(np.arange(64, dtype=np.int16).reshape(8, 8) + 100 * number + offset)
        tags = {"0008|0060": "CT", "0020|000d": "1.2", "0020|000e": series, "0020|0013": str(number)}
        for tag, value in {**tags, "0020|0032": f"0\\0\\{number}", "0020|0037": "1\\0\\0\\0\\1\\0"}.items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"{series}_{number}.dcm"))
        writer.Execute(image)

"""An entry is built again when a file, some code or a variable changes that was used to make it, and only then."""

import cProfile
import functools
import importlib
import json
import os
import pstats
import shutil
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torchio as tio
from caches import Scale, assert_follows_change, assert_same_off_cold_and_warm, entries, hits
from helpers import AFFINE, make_queue, stream

from patchq import cacheable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def text(path, number):
    path.write_text(str(number))


def image(path, number):
    nib.save(nib.Nifti1Image(np.full((2, 2, 2), number, np.float32), AFFINE), path)


def hdf5(path, number):
    with h5py.File(path, "w") as file:
        file["n"] = number


def from_hdf5(path):
    with h5py.File(path) as file:
        return file["n"][()]


def on_a_thread(path):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(path.read_text).result()


READS = {
    "open": ("n.txt", text, lambda path: path.read_text()),
    "NumPy": ("n.npy", np.save, np.load),
    "SimpleITK": ("n.nii", image, lambda path: sitk.ReadImage(f"{path}")[0, 0, 0]),
    "TorchIO": ("n.nii.gz", image, lambda path: tio.ScalarImage(path).data.max()),
    "h5py": ("n.h5", hdf5, from_hdf5),
    "a thread": ("n.txt", text, on_a_thread),
    "existence": ("n", lambda path, number: number == 3 and path.touch(), lambda path: 2 + os.path.exists(path)),
    "a missing file": (
        "n",
        lambda path, n: n == 3 and text(path, n),
        lambda path: path.read_text() if path.is_file() else 2,
    ),
    "a listing": (
        "n",
        lambda path, number: path.with_name(f"n{number}").touch(),
        lambda path: len(os.listdir(path.parent)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("role", ["step", "reader"])
@pytest.mark.parametrize(("name", "write", "read"), READS.values(), ids=READS)
def test_a_file_whose_path_is_built_in_the_call_is_followed(subjects, folder, tmp_path, name, write, read, role):
    (tmp_path / "extra").mkdir()

    def factor(scan):
        return float(read(Path(scan).parent / "extra" / name))

    if role == "step":
        options = {"transform": cacheable(lambda subject: Scale(factor(subject.image.path))(subject), 1)}
    else:
        reader = cacheable(lambda path: (nib.load(path).get_fdata()[None] * factor(path), AFFINE), 1)
        subjects, options = [tio.Subject(image=tio.ScalarImage(one.image.path, reader=reader)) for one in subjects], {}
    write(tmp_path / "extra" / name, 2)
    make = functools.partial(make_queue, subjects, **options)
    assert_follows_change(folder, make, lambda: write(tmp_path / "extra" / name, 3))


def by_sidecar(subject):
    sidecar = Path(f"{subject.image.path}.json")
    return Scale(json.loads(sidecar.read_text()) if sidecar.exists() else 1)(subject)


def test_one_changed_sidecar_builds_only_its_own_subject_again(subjects, folder, workers, compression):
    options = {"transform": cacheable(by_sidecar, 1), "sampler": tio.WeightedSampler(3, "image")}
    for subject in subjects[:2]:
        text(Path(f"{subject.image.path}.json"), 2)
    list(queue := make_queue(subjects, cache_dir=folder, num_workers=workers, cache_compression=compression, **options))
    text(Path(f"{subjects[0].image.path}.json"), 3)
    (plain := make_queue(subjects, **options)).set_epoch(1)
    assert stream(queue) == stream(plain) and len(entries(folder)) == 4


def test_twins_in_two_folders_do_not_share_the_entry_of_one_sidecar(subjects, folder, tmp_path):
    def read(scan):
        return nib.load(scan).get_fdata()[None] * float(np.loadtxt(f"{scan}.txt")), AFFINE

    twins = []
    for number in (2, 3):
        (tmp_path / str(number)).mkdir()
        text(Path(f"{(path := shutil.copy(subjects[0].image.path, tmp_path / str(number)))}.txt"), number)
        twins.append(tio.Subject(image=tio.ScalarImage(path, reader=read)))
    assert_same_off_cold_and_warm(twins, folder)


class Lazy:
    table = None

    def __call__(self, subject):
        if self.table is None:
            self.table = np.load(subject.image.path.parent / "table.npy")
        return Scale(float(self.table))(subject)


@pytest.mark.parametrize("previews", [False, True])
def test_a_file_that_only_the_first_call_reads_counts_for_every_entry(subjects, folder, tmp_path, previews):
    def make(**options):
        dataset = tio.SubjectsDataset(subjects, cacheable(Lazy(), 1))
        if previews:
            dataset[0]
        return make_queue(dataset, **options)

    np.save(tmp_path / "table.npy", 2)
    assert_follows_change(folder, make, lambda: np.save(tmp_path / "table.npy", 3))


def test_a_step_that_keeps_a_file_which_has_changed_since_is_not_cached(subjects, folder, tmp_path):
    np.save(tmp_path / "table.npy", 2)
    list(queue := make_queue(subjects, transform=cacheable(Lazy(), 1), cache_dir=folder))
    np.save(tmp_path / "table.npy", 3)
    with pytest.warns(UserWarning, match=r"table\.npy has changed since"):
        list(queue)
    assert stream(make_queue(subjects, transform=cacheable(Lazy(), 1), cache_dir=folder)) == stream(
        make_queue(subjects, transform=Scale(3.0))
    )


def with_outputs(subject):
    folder = subject.image.path.parent
    with open(folder / "log.txt", "a") as log, tempfile.TemporaryDirectory() as temporary:
        print(subject["index"], os.getpid(), file=log)
        sitk.WriteImage(subject.image.as_sitk(), path := os.path.join(temporary, "step.nii"))
        sitk.WriteImage(sitk.ReadImage(path), folder / "last.nii")
    return subject


def test_logs_outputs_and_temporary_files_are_no_inputs(subjects, folder, workers):
    assert_same_off_cold_and_warm(subjects, folder, workers, transform=cacheable(with_outputs, 1))
    assert len(entries(folder)) == 3


def test_an_environment_variable_is_followed(subjects, folder, monkeypatch):
    step = cacheable(lambda subject: Scale(float(os.environ.get("SITE_FACTOR", 2)))(subject), 1)
    make = functools.partial(make_queue, subjects, transform=step)
    assert_follows_change(folder, make, lambda: monkeypatch.setenv("SITE_FACTOR", "3"))


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a module of the package `site_code`, and forgets the package, as a new run would."""
    (tmp_path / "site_code").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, source):
        (tmp_path / f"site_code/{name}.py").write_text(source)
        for module in [module for module in sys.modules if module.startswith("site_code")]:
            del sys.modules[module]
        importlib.invalidate_caches()

    write("__init__", "")
    yield write
    write("__init__", "")


LATE = {
    "a function": ("from site_code.values import factor", "factor()", "def factor(): return N"),
    "a constant": ("from .values import FACTOR", "FACTOR", "FACTOR = N"),
    "a module": ("from . import values", "values.FACTOR", "FACTOR = N"),
    "importlib": ("import importlib", "importlib.import_module('site_code.values').FACTOR", "FACTOR = N"),
    "getattr": ("import site_code.values as v", "getattr(v, 'FAC' + str(subject and 'TOR'))", "FACTOR = N"),
    "a constructor": ("from . import values", "values.A().n", "class A:\n def __init__(self): self.n = N"),
    "a helper's global": ("from .values import f", "f()", "K = N\ndef g(): return K\ndef f(): return g()"),
}


@pytest.mark.parametrize(("imports", "factor", "values"), LATE.values(), ids=LATE)
def test_code_that_is_imported_in_the_call_is_followed(subjects, folder, write_module, imports, factor, values):
    def make(**options):
        return make_queue(subjects, transform=cacheable(importlib.import_module("site_code.steps").step, 1), **options)

    write_module("steps", f"from caches import Scale\ndef step(subject):\n {imports}\n return Scale({factor})(subject)")
    write_module("values", values.replace("N", "2"))
    assert_follows_change(folder, make, lambda: write_module("values", values.replace("N", "3")))
    write_module("values", f"# A comment changes nothing.\n{values.replace('N', '3')}")
    list(queue := make(cache_dir=folder))
    assert hits(queue) == 3


EARLY = {
    "a constructor": "class A:\n def __init__(self): self.n = N\ndef step(s): return Scale(A().n)(s)",
    "a table that grows": "T = {0: N}\ndef step(s): return Scale(T.setdefault(s['index'], 1))(s)",
    "a global that is set late": "K, M = N, None\ndef step(s):\n global M\n M = M or K\n return Scale(M)(s)",
    "a count of calls": "n, log = 0, []\ndef step(s):\n global n\n n += 1\n log.append(1)\n return Scale(N)(s)",
}


@pytest.mark.parametrize("source", EARLY.values(), ids=EARLY)
def test_an_edit_of_code_that_changes_its_own_globals_is_followed(subjects, folder, write_module, source):
    def make(**options):
        write_module(
            "steps", "from caches import Scale\n" + source.replace("N", number[-1]).replace(f"{number[-1]}one", "None")
        )
        return make_queue(subjects, transform=cacheable(importlib.import_module("site_code.steps").step, 1), **options)

    number = ["2"]
    assert_follows_change(folder, make, lambda: number.append("3"))


def test_a_step_with_a_part_that_cannot_be_hashed_is_served_uncached(subjects, folder):
    scale = Scale(2)
    scale.filter, scale.lock, scale.log = sitk.ResampleImageFilter(), threading.Lock(), sys.__stdout__
    with pytest.warns(UserWarning, match="Scale is not cached.*ResampleImageFilter.*inside the call"):
        assert stream(make_queue(subjects, transform=cacheable(scale, 1), cache_dir=folder), 2) == stream(
            make_queue(subjects, transform=Scale(2)), 2
        )
    del scale.filter
    assert scale.calls == 6
    assert_same_off_cold_and_warm(subjects, folder, transform=cacheable(scale, 1))


def test_a_profiler_goes_on_after_an_entry_is_built(subjects, folder):
    with cProfile.Profile() as profile:
        list(make_queue(subjects, transform=cacheable(by_sidecar, 1), cache_dir=folder))
        entries(folder)
    assert "entries" in pstats.Stats(profile).get_stats_profile().func_profiles

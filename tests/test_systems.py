"""What differs between Pythons, systems and TorchIO's versions. This file runs on Windows too."""

import gc
import re
import socket
import subprocess
import sys
import warnings

import nibabel as nib
import numpy as np
import pytest
import torch
import torchio as tio
from caches import entries, hits
from helpers import AFFINE, ROOT, START_METHODS, frozen, make_queue, make_subjects, stream
from typer.testing import CliRunner

import patchq
from patchq import SubjectsLoader
from patchq.cli import app
from patchq.core import system
from patchq.transforms.fast import forms
from patchq.volumes.cache import locks
from patchq.volumes.cache.keys import code

pytestmark = pytest.mark.filterwarnings("ignore:.*fast forms", "ignore:.*workers on Windows")


def large_batches(**options):
    """They are large enough for shared memory, and their metadata fills the pipe."""
    subjects = make_subjects(4, shape=(34, 34, 34))
    for subject in subjects:
        subject["points"] = torch.arange(50_000.0) + subject["index"]
    with make_queue(subjects, sampler=tio.UniformSampler(32), transform=tio.RandomFlip(), **options) as queue:
        return stream(SubjectsLoader(queue, 2), 2)


@pytest.mark.slow
@pytest.mark.parametrize("method", START_METHODS)
def test_workers_serve_the_same_batches_under_every_start_method(method, caplog):
    assert large_batches(num_workers=2, multiprocessing_context=method, timeout=60) == large_batches()
    assert caplog.messages == []


def test_a_default_timeout_for_sockets_changes_nothing(caplog):
    socket.setdefaulttimeout(60)
    try:
        assert large_batches(num_workers=1) == large_batches()
    finally:
        socket.setdefaulttimeout(None)
    assert caplog.messages == []


def test_workers_serve_where_multiprocessing_waits_for_an_answer_to_each_open_file(monkeypatch, caplog):
    """It does on macOS, and everywhere from Python 3.14."""
    monkeypatch.setattr("multiprocessing.reduction.ACKNOWLEDGE", True, raising=False)
    assert large_batches(num_workers=1, timeout=10) == large_batches() and caplog.messages == []


@pytest.fixture
def no_workers(monkeypatch):
    monkeypatch.setattr(system, "HAS_WORKERS", False)
    monkeypatch.setattr("multiprocessing.process.BaseProcess.start", lambda _: pytest.fail("A process was started."))


def test_where_there_are_no_workers_asking_for_some_gives_one_warning_and_the_same_results(
    no_workers, subjects, folder
):
    steps = {"sampler": tio.LabelSampler(3), "patch_transform": tio.RandomAffine()}
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", module="patchq")
        options = {"num_workers": 2, "timeout": 5, "multiprocessing_context": "fork", "cache_dir": folder}
        (queue := make_queue(subjects, **steps, **options)).prepare()
        served, report = stream(SubjectsLoader(queue, 2), 2), queue.check()
    assert [str(warning.message) for warning in caught if warning.category is UserWarning] == [system.NO_WORKERS]
    assert served == stream(SubjectsLoader(make_queue(subjects, **steps), 2), 2) and hits(queue) == 3
    assert report.ok and [one.value for one in report.images["label"].classes] == [0, 1, 2]


def test_predict_gives_one_warning_there_too(no_workers, subjects, folder):
    def labels(**options):
        dataset = tio.SubjectsDataset(subjects, tio.ToCanonical())
        predictions = patchq.predict(lambda x: torch.cat([x % 2, 1 - x % 2], 1), dataset, 8, progress=False, **options)
        return [frozen(image.data) for _, image in predictions]

    with pytest.warns(UserWarning, match="workers on Windows") as caught:
        found = labels(num_workers=2, cache_dir=folder)
    assert found == [frozen((subject.image.data % 2 == 0).byte()) for subject in subjects]
    assert sum("Windows" in str(warning.message) for warning in caught) == 1


def test_the_check_command_finds_a_cut_file_without_workers(no_workers, subjects, tmp_path):
    (table := tmp_path / "t.csv").write_text("image\n" + "\n".join(f"image_{index}.nii.gz" for index in range(3)))
    subjects[1].image.path.write_bytes(subjects[1].image.path.read_bytes()[:-500])
    result = CliRunner().invoke(app, ["check", str(table), "--patch-size", "4"])
    assert result.exit_code == 1 and "image_1.nii.gz" in result.output and "1 problem in 3" in result.output


def test_the_command_escapes_a_name_that_the_outputs_code_page_lacks(tmp_path):
    (table := tmp_path / "t.csv").write_text("image\n\u809d.nii.gz", "utf-8")
    (tmp_path / "\u809d.nii.gz").write_bytes(b"")
    result = CliRunner(charset="cp1251").invoke(app, ["check", str(table)])
    assert result.exit_code == 1 and r"\u809d.nii.gz" in result.output


def test_a_mapped_cache_follows_its_sources_and_outlives_being_cleared(subjects, folder, compression):
    queue, plain = make_queue(subjects, cache_dir=folder, cache_compression=compression), make_queue(subjects)
    assert stream(queue, 2) == stream(plain, 2) and hits(queue) == 3 and not list(folder.glob("*.lock"))
    nib.save(nib.Nifti1Image(np.ones((12, 11, 10), np.float32), AFFINE), subjects[0].image.path)
    assert stream(queue) == stream(plain) and hits(queue) == 2
    assert CliRunner().invoke(app, ["cache", "clear", str(folder)]).exit_code == 0
    assert stream(queue) == stream(plain)
    del queue
    gc.collect()  # Windows keeps a file for as long as it is mapped.
    assert CliRunner().invoke(app, ["cache", "clear", str(folder)]).exit_code == 0 and not entries(folder)


def test_an_entry_with_a_damaged_block_is_replaced_though_it_is_mapped(folder):
    subjects = [tio.Subject(image=tio.ScalarImage(tensor=torch.rand(1, 20, 20, 20)))]
    options = {"transform": tio.Flip(0), "cache_compression": True}
    list(make_queue(subjects, cache_dir=folder, **options))
    (entry,) = entries(folder)
    with open(entry, "r+b") as file:
        file.seek(-100, 2)
        file.write(b"damage")
    queue = make_queue(subjects, cache_dir=folder, **options)
    assert stream(queue, 3) == stream(make_queue(subjects, **options), 3) and hits(queue) == 1
    assert b"damage" not in entry.read_bytes()


def test_a_lock_has_one_holder_and_leaves_no_file(tmp_path):
    with locks.holding(tmp_path / "entry", 0) as first, locks.holding(tmp_path / "entry", 0.1) as second:
        assert (first, second) == (True, False)
    assert list(tmp_path.iterdir()) == []


def test_a_file_beside_its_unpacked_twin_gives_its_own_voxels(subjects, tmp_path):
    expected = stream(make_queue(subjects))
    nib.save(nib.Nifti1Image(np.zeros((12, 11, 10), np.float32), AFFINE), tmp_path / "image_0.nii")
    assert stream(make_queue(subjects)) == expected


def test_a_state_names_its_files_alike_on_every_system():
    queue = make_queue(patchq.load_subjects(ROOT / "data_samples"))
    assert queue.state_dict()["dataset"]["dataset files (hash)"] == "2662001d9dafc92c"


def test_the_cache_tells_pythons_code_from_installed_code_and_users_code():
    assert list(map(code.kind_of_module, ["json", "typer", "helpers"])) == ["known", "installed", "user"]


def test_only_one_module_asks_which_system_it_is_on():
    asking = re.compile(r"sys\.platform|os\.name\b|hasattr\(os,|fcntl|msvcrt|os\.(register_at_fork|sysconf|sched_)")
    files = (ROOT / "patchq").rglob("*.py")
    assert [file.name for file in files if asking.search(file.read_text("utf-8"))] == ["system.py"]


@pytest.mark.slow
def test_under_torchio_2_the_import_says_what_to_install(tmp_path):
    (tmp_path / "torchio.py").write_text("__version__ = '2.0.0a2'")
    script = f"import sys; sys.path[:0] = {[str(tmp_path), str(ROOT)]}; import patchq"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert re.search(r'ImportError: .*2\.0\.0a2 is installed.*pip install "torchio>=1\.2', done.stderr)


@pytest.mark.parametrize("is_written_for_it", [True, False])
@pytest.mark.parametrize(
    ("options", "has_fast_form"),
    [
        ({"transform": tio.Compose([tio.ZNormalization(), tio.RandomAffine()])}, True),
        ({"patch_transform": tio.OneHot(3)}, True),
        ({"transform": tio.Crop(1), "patch_transform": tio.Compose([tio.RandomFlip(), tio.RandomNoise()])}, False),
    ],
)
def test_a_queue_says_once_if_torchios_version_turns_fast_forms_off(
    monkeypatch, options, has_fast_form, is_written_for_it
):
    monkeypatch.setattr(forms, "WRITTEN_FOR", (9, 9))
    if is_written_for_it:
        monkeypatch.setattr(tio, "__version__", "9.9.0")
        options = {**options, "subject_sampler": []}  # The installed TorchIO may not suit the forms.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stream(make_queue(**options), 2)
    said = [str(warning.message) for warning in caught if "fast forms" in str(warning.message)]
    assert len(said) == (has_fast_form and not is_written_for_it)
    assert all(f"{tio.__version__} is installed" in text and "torchio>=9.9,<9.10" in text for text in said)

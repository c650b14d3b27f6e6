"""`check`, `plot` and `stats`."""

import json
import shutil
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
import torchio as tio
from helpers import AFFINE, ROOT, SHARED, arrays, make_queue, make_subjects, needs_scans, running, stream
from matplotlib import pyplot
from torch.utils.data import DistributedSampler
from typer.testing import CliRunner

from patchq import ForegroundSampler, Queue, SubjectsLoader, load_subjects
from patchq.cli import app


def rewrite(path, change, shift=0):
    image = nib.load(path)
    affine = image.affine.copy()
    affine[0, 3] += shift
    nib.save(nib.Nifti1Image(change(image.get_fdata(dtype=np.float32)), affine), path)


def corner_only(label):
    label[...], label[0, 0, 0] = 0, 1
    return label


def one_nan(image):
    image[5, 5, 5] = np.nan
    return image


FAULTS = {
    "missing": lambda image, label: label.unlink(),
    "damaged": lambda image, label: image.write_bytes(image.read_bytes()[:9000]),
    "mismatched": lambda image, label: rewrite(label, np.asarray, shift=0.0003),
    "empty label": lambda image, label: rewrite(label, np.zeros_like),
    "fractional label": lambda image, label: rewrite(label, lambda data: data * 0.75),
    "NaN": lambda image, label: rewrite(image, one_nan),
    "border-only label": lambda image, label: rewrite(label, corner_only),
    "mixed channels": lambda image, label: rewrite(image, lambda data: np.stack([data, data], -1)),
    "too small": lambda *paths: [rewrite(path, lambda data: data[:, :, 12:20]) for path in paths],
}


def check_json(*arguments):
    """Through a real process, as the report must be alone on its standard output."""
    with running("-m", "patchq", "check", *arguments, "--json", env={"TQDM_DISABLE": "1"}) as process:
        output, _ = process.communicate(timeout=200)
    return process.returncode, json.loads(output)


@pytest.mark.parametrize(
    "dataset", [ROOT / "data_samples", pytest.param(SHARED / "hippocampus", marks=needs_scans)], ids=["samples", "real"]
)
@pytest.mark.slow
def test_check_names_every_planted_fault_and_nothing_else(tmp_path, dataset):
    folder = shutil.copytree(dataset, tmp_path / "[red]data", copy_function=shutil.copyfile)
    for part in (folder, *folder.glob("*Tr")):
        part.chmod(0o755)
    subjects = load_subjects(folder)
    for subject, plant in zip(subjects[2:], FAULTS.values(), strict=False):
        plant(subject.image.path, subject.label.path)
    status, report = check_json(folder, "--patch-size", 16, "--world-size", 8, "--batch-size", 2)
    assert [(problem["subject"], problem["kind"]) for problem in report["problems"]] == list(enumerate(FAULTS, 2))
    assert status == 1 and report["problems"][0]["files"][1] == str(subjects[2].label.path)
    assert [rank["steps"] for rank in report["ranks"]] == [len(subjects) // 2] * 8
    assert str(subjects[3].image.path) in CliRunner().invoke(app, ["check", str(folder), "--patch-size", "16"]).stdout


@pytest.mark.slow
def test_check_passes_a_clean_dataset_and_predicts_its_sizes(tmp_path):
    status, report = check_json(ROOT / "data_samples", "--patch-size", "32,32,16")
    queue = Queue(load_subjects(ROOT / "data_samples"), 64, 8, tio.LabelSampler((32, 32, 16)), cache_dir=tmp_path)
    queue.prepare()
    assert (status, report["problems"]) == (0, [])
    assert report["memory_bytes"] == pytest.approx(queue.get_max_memory(), rel=0.01)  # Subjects' metadata differs.
    assert report["cache_bytes"] == pytest.approx(sum(file.stat().st_size for file in tmp_path.iterdir()), rel=0.02)


@pytest.mark.parametrize(("small", "printed"), [(12, 12), (13, 1)])
def test_many_alike_problems_are_printed_once_and_all_are_kept(small, printed):
    images = [torch.rand(1, 20, 20, 2 + index) for index in range(small)] + [torch.full((1, 20, 20, 20), torch.nan)]
    subjects = [tio.Subject(image=tio.ScalarImage(tensor=image)) for image in images]
    report = Queue(subjects, 8, 2, tio.UniformSampler(16)).check()
    kinds = [(problem.subject, problem.kind) for problem in report.problems]
    assert kinds == list(enumerate(["too small"] * small + ["NaN"]))
    assert str(report).count("too small") == printed and f"NaN: Subject {small}" in str(report)
    assert ("13 subjects (0 1 2 3 4 5 6 7 8 9 10 11 ...)" in str(report)) == (printed == 1)


def test_check_gives_no_size_that_it_could_not_measure():
    queue = Queue([tio.Subject(image=tio.ScalarImage(tensor=torch.rand(1, 8, 8, 8)))], 8, 2, tio.UniformSampler(16))
    text = str(queue.check())
    assert "Patch memory" not in text and "Disk for a cache: about 2.0 KiB." in text


@needs_scans
@pytest.mark.slow
def test_small_real_scans_are_named_and_the_foreground_sampler_serves_them_all():
    subjects = load_subjects(SHARED / "hippocampus")
    small = [index for index, subject in enumerate(subjects) if min(nib.load(subject.image.path).shape) < 32]
    _, report = check_json(SHARED / "hippocampus", "--patch-size", 32)
    assert small and [(p["subject"], p["kind"]) for p in report["problems"]] == [(i, "too small") for i in small]
    queue = Queue(subjects, 16, 2, ForegroundSampler(32), num_workers=2)
    assert queue.check().ok
    network, stems = torch.nn.Conv3d(1, 3, 3, padding=1), []
    for batch in SubjectsLoader(queue, 8):
        torch.nn.functional.cross_entropy(
            network(batch["image"]["data"].float()), batch["label"]["data"][:, 0].long()
        ).backward()
        stems += batch["image"]["stem"]
    assert sorted(stems) == sorted(2 * [subject.image["stem"] for subject in subjects])


def test_check_reports_both_files_of_a_subject_a_failing_transform_and_uneven_ranks(tmp_path):
    subjects = make_subjects([1, 2, 3, 9], tmp_path)
    subjects[0].image.path.write_bytes(b"")
    subjects[0].label.path.unlink()
    rewrite(subjects[1].image.path, np.zeros_like)
    sampler = DistributedSampler(subjects, 2, 0, shuffle=False)
    report = make_queue(subjects, transform=tio.ZNormalization(), subject_sampler=sampler).check()
    found = [(problem.subject, problem.kind) for problem in report.problems]
    assert found == [(0, "damaged"), (0, "missing"), (1, "transform"), (None, "uneven steps")]
    assert [rank.patches for rank in report.ranks] == [4, 11]


@pytest.mark.parametrize("arguments", [["nowhere"], [str(ROOT / "data_samples"), "--patch-size", "0"]])
def test_the_command_refuses_bad_arguments_without_a_traceback(arguments):
    result = CliRunner().invoke(app, ["check", *arguments])
    assert result.exit_code == 2 and "Error" in result.output and "Traceback" not in result.output


def test_plot_shows_the_streams_first_patches_without_disturbing_it(workers):
    options = {"patch_transform": tio.RandomAffine(), "sampler": tio.LabelSampler(5)}
    queue, expected = make_queue(num_workers=workers, **options), list(make_queue(**options))
    patches = iter(queue)
    first = [next(patches), next(patches)]
    axes = np.reshape(queue.plot(3).axes, (2, 3))
    pyplot.close()
    assert stream([*first, *patches]) == stream(expected)
    for patch, above, below in zip(expected, *axes, strict=False):
        image, overlay = (shown.get_array() for shown in above.images)
        assert np.array_equal(image, patch.image.numpy()[0, :, :, 2].T)
        assert np.array_equal(overlay[..., 3] > 0, patch.label.numpy()[0, :, :, 2].T > 0)
        assert np.array_equal(np.add(below.patches[0].get_xy(), 0.5), patch.location[:2])


def slow_reader(path):
    time.sleep(0.05)
    return arrays(0)[0][None], AFFINE


def slow_transform(subject):
    time.sleep(0.05)
    return subject


@pytest.mark.parametrize(
    ("options", "stage", "advice"),
    [
        (
            {"subjects": [tio.Subject(a=tio.ScalarImage(Path(__file__), reader=slow_reader))] * 6},
            "read",
            "Set cache_dir.",
        ),
        ({"transform": slow_transform}, "transform", "is slow_transform. If it is deterministic, wrap it in"),
        ({"patch_transform": slow_transform}, "patch_transform", "is slow_transform. Raise num_workers"),
    ],
)
def test_stats_name_the_stage_that_starves_the_trainer(options, stage, advice, workers):
    queue = make_queue(num_workers=workers, **options)
    list(SubjectsLoader(queue, 2))
    figures = queue.stats.to_dict()
    assert figures[f"{stage}_seconds"] >= 0.3 and figures["wait_share"] > 0.5 and figures["patches"] == 18
    assert advice in str(queue.stats).splitlines()[-1]


@pytest.mark.slow
def test_stats_leave_a_well_fed_trainer_alone_and_verbose_prints_each_epoch(capsys):
    queue = make_queue(num_workers=1, verbose=True)
    list(queue)
    for _ in SubjectsLoader(queue, 6):
        time.sleep(1)
    assert "hardly waits" in queue.stats.advice and queue.stats.to_dict()["buffer_fill"] > 0.3
    assert [line for line in capsys.readouterr().out.splitlines() if "Epoch" in line] == ["Epoch 0", "Epoch 1"]

"""What `check` holds a dataset against, and how it describes it."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torchio as tio
from helpers import SHARED, arrays, make_queue, needs_scans
from layouts import IMAGE, LABEL, checked, describe, nifti, nnunet, problems, shifted, table
from PIL import Image

from patchq import ForegroundSampler, load_subjects


def test_undeclared_values_are_one_problem_unless_the_transform_mends_them(tmp_path):
    nnunet(tmp_path, "abcd")
    for case in "acd":
        nifti(tmp_path / f"labelsTr/{case}.nii.gz", np.where(LABEL == 2, 255, LABEL).astype(np.uint8))
    (problem,) = checked(tmp_path)["problems"]
    assert (problem["kind"], problem["subject"], problem["subjects"]) == ("undeclared label", 0, [0, 2, 3])
    assert "value 255" in problem["message"] and "only 0, 1, 2" in problem["message"]
    subjects = load_subjects(tmp_path)[1:]
    report = make_queue(subjects, transform=tio.ZNormalization()).check()
    assert [one.subjects for one in report.problems] == [[1, 2]] and "2 subjects (1 2)" in str(report)
    assert make_queue(subjects, transform=tio.RemapLabels({255: 2})).check().ok
    assert make_queue(subjects[:1], transform=tio.Compose([tio.RemapLabels({2: 7}), tio.OneHot()])).check().ok


@pytest.mark.parametrize(
    ("keys", "found"),
    [
        ({"numTraining": 480}, "numTraining is 480"),
        ({"numTraining": "2"}, None),
        ({"labels": {"background": 0, "all": [1, 2], "core": [2]}}, None),
        ({"labels": {"0": "background", "1": "one", "2": "two"}}, None),
        ({"labels": {"background": "0", "one": "1"}}, "value 2"),
        ({"labels": {"background": "none"}}, "not whole numbers"),
        ({"channel_names": {"0": "CT"}}, "The image has 2 channels"),
        ({"channel_names": dict.fromkeys("012")}, "Every subject lacks its file number 3"),
    ],
)
def test_the_files_are_held_against_the_description(tmp_path, keys, found):
    messages = [message for _, message in problems(nnunet(tmp_path, channels=2, **keys))]
    assert len(messages) == bool(found) and all(found in message for message in messages)


def test_a_channel_in_another_space_is_named(tmp_path):
    nifti(nnunet(tmp_path, channels=2) / "imagesTr/b_0001.nii.gz", IMAGE, shifted(0, 0, 2))
    (problem,) = checked(tmp_path)["problems"]
    assert problem["subject"] == 1 and "b_0001.nii.gz and" in problem["message"] and "6 mm" in problem["message"]


def test_missing_files_with_one_cause_are_one_problem(tmp_path):
    cases = [{"image": f"imagesTr/{case}_0000.nii.gz", "label": f"labelsTr/{case}.nii.gz"} for case in "abcd"]
    describe(nnunet(tmp_path, "abcd"), training=cases)
    for case in "ab":
        (tmp_path / f"labelsTr/{case}.nii.gz").rename(tmp_path / f"labelsTr/{case}.nrrd")
    (tmp_path / "imagesTr/d_0000.nii.gz").unlink()
    ending, alone = checked(tmp_path)["problems"]
    assert (ending["subjects"], alone["subjects"]) == ([0, 1], [3]) and "the ending .nrrd" in ending["message"]
    shutil.rmtree(tmp_path / "labelsTr")
    folder, _ = checked(tmp_path)["problems"]
    assert folder["subjects"] == [0, 1, 2, 3] and f"no folder {tmp_path / 'labelsTr'}" in folder["message"]


def test_a_label_of_colours_or_layers_is_reported_and_one_of_masks_is_not(tmp_path):
    Image.fromarray(np.arange(120, dtype=np.uint8).reshape(10, 12)).save(tmp_path / "i.png")
    Image.fromarray(np.stack([LABEL[:, :10, 4].T * 100] * 3, -1)).save(tmp_path / "l.png")
    assert [kind for kind, _ in problems(table(tmp_path, ("image", "label"), ("i.png", "l.png")))] == [
        "label of colours"
    ]
    masks = np.stack([LABEL == 1, LABEL == 2], -1).astype(np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(IMAGE), tmp_path / "i.nrrd")
    for data, layer, expected in (
        (masks, 0, []),
        (masks * 255, 0, []),
        (masks, 1, ["label of layers"]),
        (masks + LABEL[..., None], 0, ["label of layers"]),
    ):
        (label := sitk.GetImageFromArray(data, isVector=True)).SetMetaData("Segment1_Layer", str(layer))
        sitk.WriteImage(label, tmp_path / "l.seg.nrrd")
        assert [kind for kind, _ in problems(table(tmp_path, ("image", "label"), ("i.nrrd", "l.seg.nrrd")))] == expected


@pytest.mark.parametrize(
    ("data", "is_mask"),
    [
        (LABEL, True),
        (np.arange(60, dtype=np.float32).reshape(6, 5, 2).repeat(6, 0).repeat(6, 1).repeat(12, 2), True),
        (np.pad(np.random.default_rng(0).integers(1, 60, (8, 8, 8), np.uint8), 8), False),
        (IMAGE, False),
    ],
    ids=["few classes", "many classes", "a small scan in a background", "a scan"],
)
def test_a_mask_that_is_loaded_as_intensities_is_reported_once(tmp_path, data, is_mask):
    nifti(tmp_path / "organs.nii", data)
    path = table(tmp_path, ("organs",), *[("organs.nii",)] * 3)
    assert [(kind, "labels=['organs']" in text) for kind, text in problems(path)] == [
        ("mask as intensities", True)
    ] * is_mask
    assert problems(path, "--labels", "organs", "--sampler", "foreground") == []


def assert_figures_are_numpys(figures, images, labels, tolerance=2e-5):
    """`images` are (C, W, H, D) arrays, and `labels` (W, H, D)."""
    for number, channel in enumerate(figures["image"]["channels"]):
        values = np.concatenate([image[number][label > 0] for image, label in zip(images, labels, strict=True)])
        values = values.astype(float)
        assert channel["voxels"] == len(values)
        assert [channel["mean"], channel["std"]] == pytest.approx([values.mean(), values.std()], rel=1e-9)
        percentiles = [channel["percentile_0_5"], channel["percentile_99_5"]]
        assert percentiles == pytest.approx(np.percentile(values, [0.5, 99.5]).tolist(), rel=tolerance)
    assert len(figures["image"]["channels"]) == len(images[0])
    assert figures["label"]["classes"] == [
        {"value": n, "voxels": sum((one == n).sum() for one in labels), "subjects": sum(n in one for one in labels)}
        for n in np.unique(np.concatenate([np.unique(label) for label in labels]))
    ]
    shapes = [label.shape for label in labels]
    spread = {"min": np.min(shapes, 0), "median": np.median(shapes, 0), "max": np.max(shapes, 0)}
    assert figures["image"]["shape"] == {name: sizes.tolist() for name, sizes in spread.items()}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.float32, np.float64])
def test_the_figures_are_numpys_with_any_number_of_workers(dtype):
    random, images, labels, subjects = np.random.default_rng(0), [], [], []
    for number in range(5):
        shape = random.integers(8, 30, 3)
        images.append((random.normal(0, 3000, (2, *shape)) + 30_000 * (dtype == np.uint16)).astype(dtype))
        labels.append(random.integers(0, number + 1, shape).astype(np.uint8))
        affine = np.diag([1 + number, 2, 3 if number % 2 else -3, 1])
        data = images[-1].astype(np.int32 if dtype == np.uint16 else dtype)
        image = tio.ScalarImage(tensor=data, affine=affine)
        subjects.append(tio.Subject(image=image, label=tio.LabelMap(tensor=labels[-1][None], affine=affine)))
    one, three = (make_queue(subjects, sampler=ForegroundSampler(4), num_workers=n).check().to_dict() for n in (1, 3))
    assert json.dumps(one["images"], allow_nan=False) == json.dumps(three["images"])
    assert_figures_are_numpys(one["images"], images, labels, 1e-12 if np.issubdtype(dtype, np.integer) else 2e-5)
    assert one["images"]["image"]["spacing"] == {"min": [1, 2, 3], "median": [3, 2, 3], "max": [5, 2, 3]}
    assert one["images"]["image"]["orientations"] == {"RAI": 3, "RAS": 2}


def test_the_foreground_leaves_out_the_ignore_label_and_is_everything_without_a_label(tmp_path):
    nnunet(tmp_path, "a", labels={"background": 0, "organ": 1, "ignore": 2})
    assert checked(tmp_path)["images"]["image"]["channels"][0]["mean"] == pytest.approx(IMAGE[LABEL == 1].mean())
    report = make_queue([tio.Subject({"[red]": tio.ScalarImage(tensor=arrays(0)[0][None])})]).check()
    assert report.images["[red]"].channels[0].mean == pytest.approx(IMAGE.mean()) and "[red]  " in str(report)


@pytest.mark.slow
@needs_scans
@pytest.mark.parametrize("name", ["hippocampus", "ct"])
def test_real_scans_have_no_problems_and_numpys_figures(tmp_path, name):
    path = SHARED / name
    if name == "ct":
        path = table(tmp_path, ("image", "label"), (path / "ct.nii.gz", path / "label.nii.gz"))
    report, subjects = checked(path), load_subjects(path)
    images, labels = ([np.asarray(nib.load(one[key].path).dataobj) for one in subjects] for key in ("image", "label"))
    assert report["problems"] == []
    assert_figures_are_numpys(report["images"], [image[None] for image in images], labels)
    if name == "ct":
        swapped = table(tmp_path, ("image", "organs"), (subjects[0].image.path, subjects[0].label.path))
        assert [kind for kind, _ in problems(swapped)] == ["mask as intensities"]


def test_the_command_does_not_report_a_kind_that_is_allowed(tmp_path):
    nifti(tmp_path / "l.nii", LABEL / 3)
    path = table(tmp_path, ("label",), ("l.nii",))
    assert [kind for kind, _ in problems(path, "--sampler", "uniform")] == ["fractional label"]
    assert problems(path, "--sampler", "uniform", "--allow", "NaN,fractional label") == []

"""`load_subjects` on folders and datalists."""

import json
import math
import shutil

import nibabel as nib
import numpy as np
import pytest
import tifffile
import torchio as tio
from helpers import AFFINE, ROOT, SHAPE, arrays, make_queue, make_subjects
from layouts import IMAGE, LABEL, checked, describe, nifti, nnunet, shifted, summary, whole
from PIL import Image

from patchq import ArgumentError, ForegroundSampler, SubjectError, SubjectsLoader, load_subjects, predict


def test_a_decathlon_folder_loads_lazily_in_order_with_or_without_its_json(tmp_path):
    folder = shutil.copytree(ROOT / "data_samples", tmp_path / "task")
    expected = [
        {"image": (tio.ScalarImage, folder / "imagesTr" / name), "label": (tio.LabelMap, folder / "labelsTr" / name)}
        for name in (f"brain_{number:02}.nii.gz" for number in range(1, 13))
    ]
    (folder / "imagesTr/._brain_01.nii.gz").write_bytes(b"\0\5\26\7")
    description = json.loads((folder / "dataset.json").read_text())
    description["training"].append({"image": "./imagesTr/._brain_01.nii.gz", "label": "./labelsTr/._brain_01.nii.gz"})
    description["training"].reverse()
    (folder / "dataset.json").write_text(json.dumps(description), encoding="utf-8-sig")
    assert summary(subjects := load_subjects(folder)) == expected and "data" not in subjects[0].image
    assert summary(load_subjects((folder / "dataset.json").rename(folder / "Fold.JSON"))) == expected
    assert summary(load_subjects(str(folder))) == expected


@pytest.mark.parametrize("described", [True, False])
def test_an_nnunet_folder_stacks_its_channels(tmp_path, described):
    made = make_subjects(4, tmp_path)
    for part in ("imagesTr", "labelsTr"):
        (tmp_path / part).mkdir()
    for case, channels in {"b_7": made[2:], "a_0001": made[:2]}.items():
        for number, subject in enumerate(channels):
            subject.image.save(tmp_path / f"imagesTr/{case}_{number:04}.nrrd")
        channels[0].label.save(tmp_path / f"labelsTr/{case}.nrrd")
    (tmp_path / "imagesTr/._b_7_0000.nrrd").touch()
    if described:
        (tmp_path / "dataset.json").write_text('{"file_ending": ".nrrd", "channel_names": {"0": "T1", "1": "T2"}}')
    first, second = load_subjects(tmp_path)
    assert first.label.path.name == "a_0001.nrrd"
    assert np.array_equal(second.image.numpy(), [arrays(2)[0], arrays(3)[0]])
    (tmp_path / "imagesTr/a_0001_0000.nrrd").unlink()
    with pytest.raises(SubjectError, match=r"a_0001_0000\.nrrd cannot be read"):
        list(make_queue(load_subjects(tmp_path)))


def test_a_path_that_is_no_dataset_says_what_is_expected(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_subjects(tmp_path / "absent")
    with pytest.raises(ArgumentError, match="imagesTr"):
        load_subjects(tmp_path)
    (tmp_path / "dataset.json").write_text('{"training": [}')
    with pytest.raises(ArgumentError, match=r"not valid JSON.*line 1"):
        load_subjects(tmp_path)


def test_the_test_split_comes_from_its_folder_or_its_list_with_or_without_labels(tmp_path):
    nifti(nnunet(tmp_path / "nn", channels=2) / "imagesTs/z_0000.nii.gz", IMAGE)
    nifti(tmp_path / "nn/imagesTs/z_0001.nii.gz", IMAGE + 1)
    (subject,) = load_subjects(tmp_path / "nn", split="test")
    assert list(subject) == ["image"] and np.array_equal(subject.image.numpy(), [IMAGE, IMAGE + 1])
    assert checked(tmp_path / "nn", "--split", "test")["ok"]
    label = nifti(tmp_path / "nn/labelsTs/z.nii.gz", LABEL)
    assert load_subjects(tmp_path / "nn", split="test")[0].label.path == label
    for key, cases in (("test", ["./t/2.nii", "./t/1.nii"]), ("testing", [{"image": "t/2.nii"}, {"image": "t/1.nii"}])):
        subjects = load_subjects(describe(tmp_path, training=[], **{key: cases}), split="test")
        assert summary(subjects) == [{"image": (tio.ScalarImage, tmp_path / f"t/{n}.nii")} for n in (1, 2)]
    with pytest.raises(ArgumentError, match=r"no test images\. It needs imagesTs"):
        load_subjects(ROOT / "data_samples", split="test")


def test_a_datalist_keeps_its_other_images_and_values_in_forms_that_share_a_batch(tmp_path):
    files = {name: nifti(tmp_path / f"{name}.nii", data).name for name, data in (("image", IMAGE), ("label", LABEL))}
    files |= {"pet": nifti(tmp_path / "pet.nii", IMAGE + 1).name, "Tumour_Mask": "label.nii"}
    cases = [
        {**files, "fold": 3, "kg": 70, "site": "Bern", "box": [1, 2], "tags": ["a"], "prior": "absent.nii", "keys": 1},
        {**files, "fold": 4, "box": [3, 4], "tags": ["a", "b"], "prior": "pet.nii", "keys": 2},
    ]
    with pytest.warns(UserWarning), pytest.raises(ArgumentError, match="case 1: prior has no file"):
        load_subjects(describe(tmp_path, training=cases))
    with pytest.warns(UserWarning) as said:
        subjects = load_subjects(tmp_path, allow=["description"])
    assert [str(one.message).split(": ")[1].split()[0] for one in said] == ["tags", "'keys'"]
    (batch,) = SubjectsLoader(
        make_queue(subjects, 2, 1, tio.UniformSampler(SHAPE), shuffle_subjects=False, shuffle_patches=False), 2
    )
    order = batch["fold"].argsort().tolist()
    assert [(batch["site"][n], batch["tags"][n]) for n in order] == [("Bern", '["a"]'), ("", '["a", "b"]')]
    assert batch["kg"][order[0]] == 70 and math.isnan(batch["kg"][order[1]]) and subjects[1]["box"] == [3, 4]
    assert np.array_equal(batch["pet"]["data"][0, 0], IMAGE + 1) and batch["Tumour_Mask"]["type"] == ["label"] * 2
    assert subjects[1]["prior"] == str(tmp_path / "pet.nii")
    with pytest.warns(UserWarning):
        stacked = load_subjects(tmp_path, channels=["pet", "image"], allow=["description"])[0]
    assert "pet" not in stacked and np.array_equal(stacked.image.numpy(), [IMAGE + 1, IMAGE])


@pytest.mark.parametrize(("data", "affine"), [(IMAGE[1:], AFFINE), (IMAGE, shifted(0.01, 0, 0))])
def test_a_further_image_on_another_grid_is_refused_or_stays_a_path(tmp_path, data, affine):
    case = {"image": nifti(tmp_path / "ct.nii", IMAGE).name, "pet": nifti(tmp_path / "pet.nii", data, affine).name}
    (path := tmp_path / "list.json").write_text(json.dumps({"training": [case | {"original_name": "7.nii"}]}))
    with pytest.raises(ArgumentError, match=r'case 1: pet is on another grid.*allow=\["table"\]'):
        load_subjects(path)
    (subject,) = load_subjects(path, allow=["table"])
    nifti(tmp_path / "pet.nii", IMAGE)
    assert [type(value) for value in load_subjects(path)[0].values()] == [tio.ScalarImage, tio.ScalarImage, str]
    assert whole(subject)["pet"] == str(tmp_path / "pet.nii")


def test_unlabelled_cases_of_a_folder_or_a_list_get_zeros_on_request(tmp_path):
    (nnunet(tmp_path / "nn") / "labelsTr/b.nii.gz").unlink()
    cases = [{"image": f"nn/imagesTr/{case}_0000.nii.gz"} for case in "ab"]
    describe(tmp_path, training=[cases[0] | {"label": "nn/labelsTr/a.nii.gz"}, cases[1]])
    with pytest.raises(ArgumentError, match='without the paths "image" and "label"'):
        load_subjects(tmp_path)
    for folder in (tmp_path, tmp_path / "nn"):
        labelled, unlabelled = map(whole, load_subjects(folder, missing="zeros"))
        assert (labelled["has_label"], unlabelled["has_label"]) == (True, False)
        assert np.array_equal([labelled.label.numpy()[0], unlabelled.label.numpy()[0]], [LABEL, 0 * LABEL])


def test_an_analyze_pair_is_one_subject(tmp_path):
    for part, data in (("imagesTr", IMAGE), ("labelsTr", LABEL)):
        nib.save(nib.Nifti1Pair(data, np.eye(4)), describe(tmp_path) / part / "a.hdr")
    (subject,) = load_subjects(tmp_path)
    assert np.array_equal(whole(subject).label.numpy()[0], LABEL)


def test_the_colours_of_one_file_count_as_nnunets_channels_and_a_lost_file_is_still_missed(tmp_path):
    colours = np.random.default_rng(0).integers(0, 255, (10, 12, 4), np.uint8)
    describe(tmp_path, file_ending=".png", channel_names=dict(enumerate("RGBI")))
    Image.fromarray(colours[..., :3]).save(tmp_path / "imagesTr/a_0000.png")
    Image.fromarray(LABEL[:, :10, 4].T).save(tmp_path / "labelsTr/a.png")
    assert [path.name for path in load_subjects(tmp_path)[0].image.path] == ["a_0000.png", "a_0001.png"]
    Image.fromarray(colours[..., 3]).save(tmp_path / "imagesTr/a_0001.png")
    assert np.array_equal(whole(load_subjects(tmp_path)[0], (12, 10, 1)).image.numpy()[..., 0], colours.T)


def test_a_tiffs_spacing_is_read_in_its_arrays_order_and_a_new_one_misses_the_cache(tmp_path):
    describe(tmp_path, file_ending=".tif", channel_names={"0": "cells"})
    tifffile.imwrite(tmp_path / "imagesTr/a_0000.tif", IMAGE.T)
    tifffile.imwrite(tmp_path / "labelsTr/a.tif", LABEL.T)
    for pages in (5, 7):
        (tmp_path / "imagesTr/a.json").write_text(json.dumps({"spacing": [pages, 2, 0.5]}))
        patch = whole((subjects := load_subjects(tmp_path))[0], cache_dir=tmp_path / "cache")
        assert patch.image.spacing == patch.label.spacing == (0.5, 2, pages)
    assert np.array_equal(patch.image.numpy()[0], IMAGE)
    assert next(iter(predict(lambda x: x, subjects, 8, progress=False)))[1].spacing == (0.5, 2, 7)
    (tmp_path / "labelsTr/a.json").write_text('{"spacing": [1, 0, 1]}')
    with pytest.raises(ArgumentError, match=r'labelsTr/a\.json has no "spacing" of three numbers'):
        load_subjects(tmp_path)


def test_nnunets_first_version_and_its_paths_with_variables(tmp_path, monkeypatch):
    old = [{"image": f"./imagesTr/{case}.nii.gz", "label": f"./labelsTr/{case}.nii.gz"} for case in "ab"]
    expected = summary(load_subjects(nnunet(tmp_path / "one", channels=2)))
    assert summary(load_subjects(describe(tmp_path / "one", modality={"0": "T1", "1": "T2"}, training=old))) == expected
    listed = {
        case: {
            "images": [f"$RAW/imagesTr/{case}_000{n}.nii.gz" for n in "01"],
            "label": f"${{RAW}}/labelsTr/{case}.nii.gz",
        }
        for case in "ba"
    }
    describe(tmp_path / "two", file_ending=".nii.gz", dataset=listed)
    with pytest.raises(ArgumentError, match="Set the environment variable RAW"):
        load_subjects(tmp_path / "two")
    monkeypatch.setenv("RAW", str(tmp_path / "one"))
    assert summary(load_subjects(tmp_path / "two")) == expected


@pytest.mark.parametrize(("options", "centres"), [({}, {1}), ({"ignore": ()}, {1, 2}), ({"ignore": 1}, {2})])
def test_the_ignore_label_is_avoided_unless_the_sampler_is_told_otherwise(tmp_path, options, centres):
    subjects = load_subjects(nnunet(tmp_path, labels={"background": 0, "organ": 1, "ignore": 2}))
    sampler = ForegroundSampler(1, foreground=1, **options)
    queues = [make_queue(subjects, 40, 20, sampler, tio.ToCanonical(), cache_dir=tmp_path / "cache") for _ in range(2)]
    for patches in (*queues, sampler(subjects[0], 40)):
        assert {(int(patch.label.data), patch["ignore_label"]) for patch in patches} == {(n, 2) for n in centres}


@pytest.mark.parametrize(
    ("name", "count", "held_out", "is_refused"),
    [
        ("dataset.json", 40, None, True),
        ("dataset.json", 1, None, True),
        ("dataset.json", 40, "validation", True),
        ("list.json", 40, None, True),
        ("dataset.json", "2", None, False),
        ("dataset.json", 2, "validation", False),
        ("dataset.json", 3, "val", False),
        ("fold.json", 80, "validation", False),
        ("list.json", None, None, False),
    ],
)
def test_the_cases_are_held_against_their_count(tmp_path, name, count, held_out, is_refused):
    cases = [{"image": f"{case}.nii"} for case in "abc"]
    content = {"numTraining": count, "training": cases[:2], held_out: cases[2:]}
    (path := tmp_path / name).write_text(json.dumps({key: value for key, value in content.items() if key and value}))
    allow = ["description" if name == "dataset.json" else "table"] * is_refused
    assert [subject.image["stem"] for subject in load_subjects(path, allow=allow)] == ["a", "b"]
    if is_refused:
        with pytest.raises(ArgumentError, match=f"numTraining is {count} .* and 2 cases were found"):
            load_subjects(path)


def test_a_folder_that_lacks_cases_is_refused_and_can_still_be_checked(tmp_path):
    with pytest.raises(ArgumentError, match="numTraining is 40"):
        load_subjects(nnunet(tmp_path, numTraining=40))
    (problem,) = make_queue(load_subjects(tmp_path, allow=["description"])).check().problems
    assert "numTraining is 40" in problem.message


def test_files_of_another_ending_are_refused_if_they_are_cases(tmp_path):
    for name in ("overview.png", "a_0000.nii", "a_0000.json"):
        (nnunet(tmp_path) / "imagesTr" / name).touch()
    assert len(load_subjects(tmp_path)) == 2
    nifti(tmp_path / "imagesTr/c_0000.nii", IMAGE)
    with pytest.raises(ArgumentError, match=r"file_ending is '\.nii\.gz'.* leaves out 1 of .*c_0000\.nii'"):
        load_subjects(tmp_path)
    assert len(load_subjects(tmp_path, allow=["description"])) == 2
    for name in ("dataset.json", "imagesTr/overview.png", "imagesTr/a_0000.nii"):
        (tmp_path / name).unlink()
    with pytest.raises(ArgumentError, match=r"c_0000\.nii', have another ending"):
        load_subjects(tmp_path)
    with pytest.raises(ArgumentError, match=r"file_ending is '\.nrrd'.* leaves out 3 of"):
        load_subjects(describe(tmp_path, file_ending=".nrrd"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("[" * 100_000, "nested more than 100 deep", id="too deep to parse"),
        pytest.param('{"a": ' + "[" * 100 + "]" * 100 + "}", "nested more than 100 deep", id="too deep"),
        pytest.param('{"numTraining": ' + "9" * 5000 + "}", "not valid JSON", id="a vast number"),
        ('{"file_ending": ".nii", "channel_names": 3}', "channel_names in"),
        ('{"training": [3]}', "has a case without"),
        ('{"training": [{"image": "a.nii", "label": 1}]}', "has a case without"),
        ('{"training": [{"fold": 1}]}', "has no training images"),
    ],
)
def test_a_senseless_description_is_named(tmp_path, text, message):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(ArgumentError, match=message) as caught:
        load_subjects(tmp_path)
    assert "dataset.json" in str(caught.value)


def test_a_repeated_key_is_refused_if_it_hides_a_case(tmp_path):
    def describe_with(second):
        cases = ", ".join(f'"a": {{"images": ["{n}_0000.nii"], "label": "{n}.nii"}}' for n in ("a", second))
        remarks = '"_comment": "one", "_comment": "two"'
        (tmp_path / "dataset.json").write_text(f'{{{remarks}, "file_ending": ".nii", "dataset": {{{cases}}}}}')
        return tmp_path

    assert load_subjects(describe_with("a"))[0].label["stem"] == "a"
    with pytest.raises(ArgumentError, match="the key 'a' twice"):
        load_subjects(describe_with("b"))
    assert load_subjects(tmp_path, allow=["description"])[0].label["stem"] == "b"

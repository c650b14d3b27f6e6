"""`load_subjects` with patterns, a root, a validation split and a list of dicts."""

import ast
import json
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torchio as tio
from helpers import ROOT, make_queue
from layouts import IMAGE, LABEL, nifti
from typer.testing import CliRunner

from patchq import ArgumentError, Queue, SubjectError, SubjectsLoader, load_subjects
from patchq.cli import app

KITS = {"image": "{case}/imaging.nii.gz", "label": "{case}/segmentation.nii.gz"}


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def table(subjects, folder):
    def cell(value):
        if not isinstance(value, tio.Image):
            return value
        names = [path.relative_to(folder).as_posix() for path in np.ravel(value.path)]
        return ("label: " if isinstance(value, tio.LabelMap) else "") + " ".join(names)

    return [{name: cell(value) for name, value in subject.items()} for subject in subjects]


def test_files_are_joined_on_their_fields_and_sorted_by_them(tmp_path, monkeypatch):
    touch(
        tmp_path, *(f"{case}/{case}-{kind}.nii" for case in ("10", "007", "b (2)") for kind in ("t1", "t2", "organs"))
    )
    touch(tmp_path, "10/007-t1.nii", "._10/._10-t1.nii", "notes/readme.txt")
    patterns = {name: f"{{case}}/{{case}}-{name.lower()}.nii" for name in ("T1", "T2", "organs")}
    expected = [
        {"image": f"{c}/{c}-t2.nii {c}/{c}-t1.nii", "organs": f"label: {c}/{c}-organs.nii", "case": c}
        for c in ("007", "10", "b (2)")
    ]
    for order in (sorted, lambda names: sorted(names, reverse=True)):
        monkeypatch.setattr(os, "listdir", lambda folder, order=order: order(one.name for one in os.scandir(folder)))
        found = load_subjects(tmp_path, patterns=patterns, channels=["T2", "T1"], labels=["organs"])
        assert table(found, tmp_path) == expected


def test_a_pattern_with_fewer_fields_serves_several_cases(tmp_path):
    touch(tmp_path, "sub-1/ses-a/scan_x.nii", "sub-1/ses-b/scan_y.nii", "sub-2/ses-a/scan_.nii", "m/1.nii", "m/2.nii")
    patterns = {"image": "sub-{sub}/ses-{ses}/scan_*.nii", "mask": str(tmp_path / "m" / "{sub}.nii")}
    found = table(load_subjects(tmp_path, patterns=patterns), tmp_path)
    assert [(one["sub"], one["ses"], one["mask"][-5:]) for one in found] == [
        ("1", "a", "1.nii"),
        ("1", "b", "1.nii"),
        ("2", "a", "2.nii"),
    ]
    touch(tmp_path, "m/3.nii")
    with pytest.raises(ArgumentError, match=r"sub '3': image is missing, since there is no sub-3.ses-\*"):
        load_subjects(tmp_path, patterns=patterns)


def test_a_case_that_lacks_a_file_is_named_or_gets_zeros(tmp_path):
    for name, data in {"a/imaging": IMAGE, "a/segmentation": LABEL, "b/imaging": IMAGE}.items():
        nifti(tmp_path / f"{name}.nii.gz", data)
    with pytest.raises(ArgumentError, match=r"case 'b': label is missing, since there is no b.segmentation.*missing="):
        load_subjects(tmp_path, patterns=KITS)
    first, second = load_subjects(tmp_path, patterns=KITS, missing="zeros")
    assert np.array_equal(first.label.numpy()[0], LABEL) and not second.label.data.any() and not second["has_label"]
    options = [part for pair in KITS.items() for part in ("--patterns", "=".join(pair))]
    result = CliRunner().invoke(
        app, ["check", str(tmp_path), "--patch-size", "4", "--missing", "zeros", "--json", *options]
    )
    assert result.exit_code == 0 and json.loads(result.stdout)["num_subjects"] == 2


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"image": "{case}.nii", "label": "{case}_x_seg.nii"}, r"a_x_seg\.nii matches twice: as image .* and as label"),
        ({"image": "{site}_{case}.nii"}, r"a_x_seg\.nii matches .* twice: as \{'site': 'a_x'"),
        ({"image": "{case:a}*.nii"}, "both match .* for one case"),
        ({"image": "{case}.nrrd"}, r"No file in .* matches '\{case\}\.nrrd'. It holds files such as a\.nii"),
        ({"image": "{one}.nii", "label": "{other}_seg.nii"}, "No pattern has all the fields"),
        ({"image": "{image}.nii"}, "has the name of a column"),
        ({"image": "{location}.nii"}, "TorchIO uses"),
        ({"image": "{case.nii"}, "is wrong"),
        ({"image": "{}.nii"}, "is wrong"),
        ({"image": "{case:(}.nii"}, "is wrong"),
        ({"image": "a.nii", "Image": "a.nii"}, "twice"),
        ("{case}.nii", "must map each column"),
    ],
)
def test_patterns_that_are_ambiguous_or_wrong_get_their_cause(tmp_path, patterns, message):
    touch(tmp_path, "a.nii", "a_x_seg.nii")
    with pytest.raises(ArgumentError, match=message):
        load_subjects(tmp_path, patterns=patterns)
    settled = load_subjects(tmp_path, patterns={"image": "{case:[^_]{1,3}}.nii", "label": "{case}_x_seg.nii"})
    assert table(settled, tmp_path) == [{"image": "a.nii", "label": "label: a_x_seg.nii", "case": "a"}]


@pytest.mark.parametrize(
    "files",
    [
        ("case_{0}/imaging.nii.gz", "case_{0}/segmentation.nii.gz"),
        ("B_{0}/B_{0}_t1.nii.gz", "B_{0}/B_{0}_t2.nii.gz", "B_{0}/B_{0}_seg.nii.gz"),
        ("imagesTr/img{0}.nii.gz", "labelsTr/label{0}.nii.gz"),
        ("volume-{0}.nii", "segmentation-{0}.nii"),
        ("sub-{0}/anat/sub-{0}_T1w.nii.gz", "derivatives/sub-{0}/anat/sub-{0}_mask.nii.gz"),
    ],
    ids=lambda files: files[0],
)
def test_a_folder_that_is_not_understood_shows_patterns_that_read_it(tmp_path, files):
    touch(tmp_path, *(file.format(f"{number:04}") for number in range(1, 30) for file in files))
    with pytest.raises(ArgumentError, match="It holds files such as") as caught:
        load_subjects(tmp_path)
    found = table(
        load_subjects(tmp_path, patterns=ast.literal_eval(re.search(r"patterns=(.*)\.", str(caught.value))[1])),
        tmp_path,
    )
    assert (
        len(found) == 29
        and len(found[0]) == len(files) + 1
        and found[0]["label"] == "label: " + files[-1].format("0001")
    )


def test_a_folder_without_labels_names_the_fix(tmp_path, folder):
    nifti(tmp_path / "imagesTr/a.nii.gz", IMAGE)
    for options in ({}, {"cache_dir": folder}):
        with pytest.raises(SubjectError, match='missing="zeros"'):
            make_queue(load_subjects(tmp_path), **options)[0]


@pytest.mark.parametrize("suffix", ["Va", "Val", None])
def test_the_validation_split_comes_from_a_list_or_from_folders(tmp_path, suffix):
    names = {"image": f"images{suffix}/v.nii", "label": f"labels{suffix}/v.nii"}
    touch(tmp_path, "imagesTr/a.nii", "labelsTr/a.nii", *names.values())
    (tmp_path / "dataset.json").write_text(json.dumps({} if suffix else {"validation": [names]}))
    assert table(load_subjects(tmp_path, split="validation"), tmp_path) == [
        names | {"label": "label: " + names["label"]}
    ]


def test_relative_paths_start_at_the_root(tmp_path):
    data, case = ROOT / "data_samples", {"image": "imagesTr/brain_02.nii.gz", "label": "labelsTr/brain_02.nii.gz"}
    (tmp_path / "t.csv").write_text("image,label\n" + ",".join(case.values()))
    (tmp_path / "t.json").write_text(json.dumps({"training": [case]}))
    for source in (tmp_path / "t.csv", tmp_path / "t.json", [case]):
        assert table(load_subjects(source, root=data), data) == [case | {"label": "label: " + case["label"]}]
    assert (
        CliRunner().invoke(app, ["check", str(tmp_path / "t.csv"), "--root", str(data), "--patch-size", "8"]).exit_code
        == 0
    )


def test_a_list_of_dicts_keeps_its_order_and_its_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        nifti(tmp_path / f"{name}.nii", IMAGE)
    cases = [
        {"image": (Path("b.nii"), "a.nii"), "fold": np.int64(1), "genes": np.arange(3)},
        {"image": ["a.nii", tmp_path / "b.nii"], "fold": 0, "genes": np.ones(3, int)},
    ]
    subjects = load_subjects(cases)
    assert [one["image"] for one in table(subjects, tmp_path)] == ["b.nii a.nii", "a.nii b.nii"]
    (batch,) = SubjectsLoader(make_queue(subjects, 2, 1, shuffle_subjects=False, shuffle_patches=False), batch_size=2)
    assert batch["fold"].tolist() == [1, 0] and batch["genes"].tolist() == [[0, 1, 2], [1, 1, 1]]
    for wrong in ([], ["a.nii"], [{"age": 3}], 3):
        with pytest.raises(ArgumentError, match=r"The list has|must be a path"):
            load_subjects(wrong)
    with pytest.raises(ArgumentError, match="load_subjects"):
        Queue(cases, 1, 1, tio.UniformSampler(4))


@pytest.mark.parametrize("text", ["≥65", "Ã©", "µ", "東京", "Müller"])
@pytest.mark.filterwarnings("error")
def test_valid_utf8_is_read_as_utf8(tmp_path, text):
    (tmp_path / "t.csv").write_text(f"id,image,group\ncase_1,a.nii.gz,{text}\n", "utf-8")
    assert load_subjects(tmp_path / "t.csv")[0]["group"] == text


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.pkl", pickle.dumps([{"image": "a.nii", "age": n} for n in range(99)]), "is a binary file"),
        ("t.parquet", b"PAR1" + np.random.default_rng(0).bytes(4001), "is a binary file"),
        ("t.bin", np.arange(500, dtype="<f4").tobytes(), "is a binary file"),
        ("t.nii.gz", b"\x1f\x8b", "is an image, not a table"),
    ],
    ids=range(4),
)
@pytest.mark.filterwarnings("error")
def test_a_binary_file_is_called_by_its_name(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ArgumentError, match=message):
        load_subjects(tmp_path / name)

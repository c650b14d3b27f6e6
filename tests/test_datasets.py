"""`load_subjects`."""

import json
import math
import shutil

import numpy as np
import pytest
import torchio as tio
from helpers import ROOT, arrays, make_queue, make_subjects

from patchq import ArgumentError, SubjectError, load_subjects


def summary(subjects):
    return [
        {key: (type(v), v.path) if isinstance(v, tio.Image) else v for key, v in subject.items()}
        for subject in subjects
    ]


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


CLEAN = """id,image,label,t2,brain_mask,num_samples,age,site,code
007,a/1.nii.gz,a/l1.nii.gz,a/t1.mha,a/m1.nii,3,61.5,Zürich,01
12,a/2.nii.gz,a/l2.nii.gz,a/t2.mha,a/m2.nii,,40,Bern,2
"""
HEADER, BODY = CLEAN.split("\n", 1)
SAVED = {
    "clean": CLEAN.encode(),
    "semicolons": CLEAN.replace(",", ";").replace("61.5", "61,5").encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without BOM": CLEAN.encode("utf-16-be"),
    "Windows code page": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n  \n").encode(),
    "title": f"Study 12, exported in May\nsep=,\n\n{CLEAN}".encode(),
    "header case and spaces": f"{HEADER.upper().replace(',', ' , ').replace('_', ' ')}\n{BODY}".encode(),
    "spaces and quotes": "\n".join(", ".join(f'"{c}"' for c in r.split(",")) for r in CLEAN.splitlines()).encode(),
    "trailing commas": CLEAN.replace("\n", ",,\n").encode(),
    "pandas": f",{HEADER}\n".encode()
    + "".join(f"{i},{r}\n" for i, r in enumerate(BODY.replace(",3,", ",3.0,").splitlines())).encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
    "macOS litter": f"{CLEAN}0,a/._1.nii.gz,a/._l1.nii.gz\n".encode(),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "table.csv").write_bytes(data)
    images = [
        {
            "image": (tio.ScalarImage, tmp_path / f"a/{n}.nii.gz"),
            "label": (tio.LabelMap, tmp_path / f"a/l{n}.nii.gz"),
            "t2": (tio.ScalarImage, tmp_path / f"a/t{n}.mha"),
            "brain_mask": (tio.LabelMap, tmp_path / f"a/m{n}.nii"),
        }
        for n in (1, 2)
    ]
    assert summary(load_subjects(tmp_path / "table.csv")) == [
        {"id": "007", **images[0], "num_samples": 3, "age": 61.5, "site": "Zürich", "code": "01"},
        {"id": "12", **images[1], "age": 40.0, "site": "Bern", "code": "2"},
    ]


def test_a_number_that_is_missing_is_nan(tmp_path):
    (tmp_path / "table.csv").write_text("image,age\n1.nii,3\n2.nii,\n3.nii,NA")
    first, *others = load_subjects(tmp_path / "table.csv")
    assert first["age"] == 3 and [math.isnan(subject["age"]) for subject in others] == [True, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scan,label\n1.nii,2.nii", "no header row with a column named image"),
        ("image,label\n", "row 1: no subjects"),
        ("image,Label,label\n1.nii,2.nii,3.nii", "row 1: two columns are named label"),
        ("image,label\n\n1.nii,2.nii\n3.nii,", "row 4: label is empty"),
        ("image,label\n1.nii,2.nii\nTotal,1", "row 3: image is 'Total'"),
        ("image,age\n1.nii,61,5", "row 2: '5' lies past the last column"),
        ("image,num_samples\n1.nii,2.5", "row 2: num_samples is '2.5'"),
        ("image,num_samples\n1.nii,1.000", "row 2: num_samples is '1.000'"),
        ("image,num_samples\n1.nii,-1", "row 2: num_samples is '-1'"),
        ("image;volume\n1.nii;1,250", "row 2: the comma in volume '1,250' may mark decimals or thousands"),
        ('image,note\n1.nii,"open\n2.nii,x\n', "row 2: a quote"),
        ("PK\3\4", "Save the table as CSV"),
    ],
)
def test_an_ambiguous_table_gets_its_row_and_cause(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(ArgumentError, match=message):
        load_subjects(tmp_path / "table.csv")


def test_a_path_that_is_no_dataset_says_what_is_expected(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_subjects(tmp_path / "absent")
    with pytest.raises(ArgumentError, match="imagesTr"):
        load_subjects(tmp_path)
    (tmp_path / "dataset.json").write_text('{"training": [}')
    with pytest.raises(ArgumentError, match=r"not valid JSON.*line 1"):
        load_subjects(tmp_path)

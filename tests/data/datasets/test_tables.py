"""`load_subjects` on tables."""

import itertools
import math
import warnings

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import AFFINE, SHAPE, arrays, make_queue, stream
from layouts import IMAGE, LABEL, checked, nifti, series, summary, table, whole

from patchq import ArgumentError, ForegroundSampler, SubjectsLoader, load_subjects, predict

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


@pytest.mark.filterwarnings("error")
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


def test_full_width_digits_and_a_typeset_minus_give_numbers(tmp_path):
    row = "a.nii,\uff16\uff15,\u22121\uff0e5,\uff10\uff17,x\uff11"
    (table := tmp_path / "table.csv").write_text(f"image,age,shift,code,site\n{row}", "utf-8")
    (subject,) = load_subjects(table)
    assert list(subject.values())[1:] == [65, -1.5, "\uff10\uff17", "x\uff11"]


@pytest.mark.parametrize(
    "cells", [("1,250.5", "2,000", "3.5"), ("1.250,5", "2.000", "3,5"), ("1 250,5", "2 000", "3,5")]
)
def test_a_mark_between_thousands_is_read_where_it_is_plain(tmp_path, cells):
    (tmp_path / "table.csv").write_text("image;ml\n" + "".join(f"a.nii;{cell}\n" for cell in cells))
    assert [subject["ml"] for subject in load_subjects(tmp_path / "table.csv")] == [1250.5, 2000, 3.5]


def test_a_number_that_is_missing_is_nan(tmp_path):
    (tmp_path / "table.csv").write_text("image,age\n1.nii,3\n2.nii,\n3.nii,NA")
    first, *others = load_subjects(tmp_path / "table.csv")
    assert first["age"] == 3 and [math.isnan(subject["age"]) for subject in others] == [True, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.nii,2.nii\n3.nii,4.nii", "no header row above a row of image files"),
        ("image,label\n,", "row 1: no subjects"),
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
        pytest.param("PK\3\4", "Save the table as CSV", id="a workbook"),
    ],
)
def test_an_ambiguous_table_gets_its_row_and_cause(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(ArgumentError, match=message):
        load_subjects(tmp_path / "table.csv")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", SAVED)
def test_a_table_with_no_column_named_image_or_label_reads_the_same_too(tmp_path, way):
    data = SAVED[way]
    for encoding, (old, new) in itertools.product(("utf-8", "utf-16-be"), (("image", "flair"), ("label", "seg01"))):
        for case in (str.lower, str.upper):
            data = data.replace(case(old).encode(encoding)[-9:], case(new).encode(encoding)[-9:])
    (tmp_path / "table.csv").write_bytes(data)
    subjects = load_subjects(tmp_path / "table.csv")
    assert [(s["id"], s["flair"].path.name, type(s["seg01"])) for s in subjects] == [
        ("007", "1.nii.gz", tio.LabelMap),
        ("12", "2.nii.gz", tio.LabelMap),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_in_silence(tmp_path, encoding):
    for word, rows in itertools.product(["Zürich", "Москва", "北京", "Łódź", "°±²³", "😀", "a"], (1, 300)):
        (tmp_path / "t.csv").write_text("image,site\n" + "1.nii,Bern\n" * (rows - 1) + f"2.nii,{word}\n", encoding)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert load_subjects(tmp_path / "t.csv")[-1]["site"] == word


def test_a_code_page_is_read_as_windows_1252_and_is_named_if_a_path_is_then_not_found(tmp_path):
    for name, encoding in (("Genève.nii", "cp1252"), ("Казань.nii", "cp1251")):
        (tmp_path / name).touch()
        (path := tmp_path / "t.csv").write_text(f"image\nabsent.nii\n{name}\n", encoding)
        (listed := tmp_path / "t.json").write_text(f'{{"training": [{{"image": "{name}"}}]}}', encoding)
        for source in (path, listed):
            given = None if encoding == "cp1252" else encoding
            assert load_subjects(source, encoding=given)[-1].image.path == tmp_path / name
    for source in (path, listed):
        with pytest.raises(ArgumentError, match=r"does not exist.*encoding, which was read as windows-1252"):
            load_subjects(source)
    for encoding, message in (("utf-8", "is not in utf-8"), ("klingon", "encoding is 'klingon'")):
        with pytest.raises(ArgumentError, match=message):
            load_subjects(path, encoding=encoding)


def test_utf16_without_its_mark_must_be_named(tmp_path):
    (path := tmp_path / "t.csv").write_text(CLEAN, "utf-16-be")
    with pytest.raises(ArgumentError, match=r"UTF-16 without a byte order mark.*encoding="):
        load_subjects(path)
    assert load_subjects(path, encoding="utf-16-be")[0]["site"] == "Zürich"


def stems(folder, text, **options):
    (folder / "t.csv").write_text(text)
    return "".join(subject.image["stem"] for subject in load_subjects(folder / "t.csv", **options))


@pytest.mark.parametrize(
    ("text", "cause", "images"),
    [
        ("id,image\n1,a.nii\n#2,b.nii", "row 3: it starts with #", "ab"),
        ("id,image\n# 1,a.nii\n# 2,b.nii", r"row 2 \(and 1 more\): it starts with #", "ab"),
        ("0,z.nii\nid,image\n1,a.nii", "row 1: it names a file above the header", "a"),
        ("image;ml\na.nii;1,5\nb.nii;1.250", "row 3: the point in ml '1.250' may mark thousands", "ab"),
        ("image,sex,site\na.nii,f,x\nb.nii,y", "row 3: it has fewer cells", "ab"),
        ("image,age,kg\na.nii,3,14\nb.nii,70", "row 3: it has fewer cells", "ab"),
        ("image,,site\na.nii,l.nii,x", "row 2: a column of files has no name", "a"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_row_that_may_be_misread_is_refused_unless_it_is_allowed(tmp_path, text, cause, images):
    with pytest.raises(ArgumentError, match=rf'{cause}.*allow=\["table"\]'):
        stems(tmp_path, text)
    assert stems(tmp_path, text, allow=["table"]) == images


@pytest.mark.parametrize(
    ("text", "images"),
    [
        ("image\na.nii\n# b.nii\n#c.nii", "a"),
        ("id,image\n1,a.nii\n# 2,b.nii\n#checked twice, by two people", "a"),
        ("image,label\na.nii,l.nii\n#b.nii,m.nii\n#c.nii,n.nii\n#d.nii,o.nii", "a#d"),
        ("id,image\n#1,a.nii\n#2,b.nii\n# #3,c.nii", "ab"),
        ("site,image\nBern,a.nii\n#N/A,b.nii", "ab"),
        ("Made from atlas.nii\nid,image\n1,a.nii", "a"),
        ("image;ml\na.nii;1,5\nb.nii;1,250", "ab"),
        ("image,age,note\na.nii,3,moved\nb.nii,4\nc.nii", "abc"),
        ("image\na.nii\n._a.nii", "a"),
        (",image,code,sex\n0,a.nii,007,f\n1,b.nii,12,m\n# The end", "ab"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_rows_whose_meaning_is_plain_are_read_in_silence(tmp_path, text, images):
    (tmp_path / "#d.nii").touch()
    assert stems(tmp_path, text) == images


@pytest.mark.parametrize(
    ("text", "oddity"),
    [
        ("image,kg\na.nii,70\nb.nii,#DIV/0!\nc.nii,8", "row 3: kg is '#DIV/0!', so the numbers"),
        ("image,\na.nii,\nb.nii,moved\nc.nii,", "row 3: a cell gives no item"),
    ],
)
def test_an_odd_value_beside_the_images_only_warns(tmp_path, text, oddity):
    with pytest.warns(UserWarning, match=oddity):
        assert stems(tmp_path, text) == "abc"


def test_the_usual_names_of_a_mask_give_label_maps(tmp_path):
    labels = ["GT", "gt2", "liver_gt", "Ground truth", "GroundTruth", "truth", "annotations", "brainmask", "labelmap"]
    scans = ["image", "t1_masked", "weight", "target", "segment", "mgt"]
    (subject,) = load_subjects(table(tmp_path, labels + scans, ["a.nii"] * len(labels + scans)))
    assert list(map(type, subject.values())) == [tio.LabelMap] * len(labels) + [tio.ScalarImage] * len(scans)


def test_a_wide_table_is_read_and_one_past_a_limit_is_refused(tmp_path):
    header = ["image", *(f"c{n}" for n in range(50_000))]
    (subject,) = load_subjects(table(tmp_path, header, ["a.nii", *range(50_000)]))
    assert (len(subject.keys()), subject["c49999"]) == (50_001, 49_999)
    with pytest.raises(ArgumentError, match="50,000,000 cells"):
        load_subjects(table(tmp_path, header, *[["a.nii"]] * 1001))
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(257 << 20)
    with pytest.raises(ArgumentError, match="larger than the 256"):
        load_subjects(tmp_path / "huge.csv")


@pytest.fixture
def scans(tmp_path):
    """Three modalities and a label."""
    files = [nifti(tmp_path / f"{n}/scan.nii.gz", arrays(n)[0].astype(np.int32)) for n in range(3)]
    return *files, nifti(tmp_path / "truth.nii.gz", LABEL.astype(np.int16))


def test_channels_are_stacked_in_the_order_given_and_labels_are_declared(tmp_path, scans):
    path = table(tmp_path, ("T1", "age", "T2 star", "pet", "tumour"), (scans[0], 3, *scans[1:]))
    (subject,) = load_subjects(path, channels=["T2 star", "t1"], labels="tumour")
    patch = whole(subject)
    assert list(subject) == ["image", "age", "pet", "tumour"] and type(patch["tumour"]) is tio.LabelMap
    assert np.array_equal(patch.image.numpy(), [arrays(1)[0], arrays(0)[0]])
    report = checked(path, "--channels", "t2_star,t1", "--labels", "tumour")
    assert report["ok"] and [len(one["channels"]) for one in report["images"].values()] == [2, 1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": ["t3"]}, "no column or key 't3'. Choose among 'image', 't1'"),
        ({"channels": ["t1"]}, "has a column 'image', and channels makes one"),
        ({"channels": {"t1", "image"}}, "must be a list"),
        ({"labels": [3]}, "must be a list"),
        ({"missing": "zeros"}, "has a column 'has_t1'"),
        ({"allow": ["rows"]}, "allow takes a list"),
        ({"missing": "skip"}, "missing must be"),
        ({"split": "test"}, "has no splits"),
    ],
)
def test_options_that_cannot_be_met_are_refused(tmp_path, options, message):
    with pytest.raises(ArgumentError, match=message):
        load_subjects(table(tmp_path, ("image", "t1", "has_t1"), ("a.nii", "b.nii", 1)), **options)


def test_a_column_of_dicom_folders_needs_no_special_name(tmp_path):
    series(tmp_path / "ct", IMAGE)
    (subject,) = load_subjects(table(tmp_path, ("site", "ct", "label"), ("Bern", "ct", "l.nii")))
    assert subject["site"] == "Bern" and np.array_equal(subject["ct"].numpy()[0], IMAGE)


def test_every_pattern_of_empty_cells_gives_zeros_in_their_places(tmp_path, scans, workers):
    patterns = [pattern for pattern in itertools.product((True, False), repeat=4) if any(pattern)]
    rows = [[n, *(file if has else "" for file, has in zip(scans, one, strict=True))] for n, one in enumerate(patterns)]
    path = table(tmp_path, ("n", "a", "b", "c", "label"), *rows)
    with pytest.raises(ArgumentError, match=r'row 3: label is empty.*missing="zeros"'):
        load_subjects(path)
    subjects = load_subjects(path, channels=["a", "b", "c"], missing="zeros")
    full = torch.from_numpy(np.stack([*(arrays(n)[0] for n in range(3)), LABEL]))
    for cache in (None, tmp_path / "cache", tmp_path / "cache"):
        queue = make_queue(subjects, 16, 1, ForegroundSampler(SHAPE), num_workers=workers, cache_dir=cache)
        (batch,) = SubjectsLoader(queue, len(patterns))
        has = torch.tensor(patterns)[batch["n"]]
        assert torch.equal(torch.stack([batch[f"has_{name}"] for name in ("a", "b", "c", "label")], 1), has)
        assert torch.equal(
            torch.cat([batch["image"]["data"], batch["label"]["data"]], 1), has[..., None, None, None] * full
        )
        assert np.allclose(batch["label"]["affine"], AFFINE)
    assert queue.stats.to_dict()["cache_hits"] == len(patterns)
    assert all(torch.equal(s.image.data.float(), whole(s).image.data.float()) for s in subjects)  # TorchIO agrees.


@pytest.mark.slow
def test_zeros_survive_spawned_workers_and_a_prediction_and_stay_out_of_the_figures(tmp_path, scans):
    path = table(
        tmp_path, ("a", "b", "label"), (scans[0], scans[1], scans[3]), ("", scans[2], scans[3]), (scans[0], "", "")
    )
    subjects = load_subjects(path, channels=["a", "b"], missing="zeros")
    assert stream(make_queue(subjects, num_workers=1, multiprocessing_context="spawn")) == stream(make_queue(subjects))
    for _, result in predict(lambda x: x, subjects, 8, progress=False):
        assert result.spatial_shape == SHAPE and np.allclose(result.affine, AFFINE)
    report = checked(path, "--channels", "a,b", "--missing", "zeros")
    first, second = report["images"]["image"]["channels"]
    assert report["ok"] and first["mean"] == pytest.approx(IMAGE[LABEL > 0].mean())
    assert second["voxels"] == 2 * first["voxels"] and report["images"]["label"]["classes"][0]["subjects"] == 2

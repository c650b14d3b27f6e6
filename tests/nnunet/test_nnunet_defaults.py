"""`Preprocess` and `Augment` use what the data says of itself, and refuse what is absurd. These need no nnU-Net."""

import json
import pickle
import sys

import nibabel as nib
import numpy as np
import pytest
import torch
import torchio as tio
from helpers import make_queue, python
from nibabel.orientations import axcodes2ornt
from PIL import Image
from scipy.spatial.transform import Rotation

import patchq
from patchq.nnunet import Augment, Preprocess, draws

SHAPE = (12, 10, 8)


def voxels(shape=SHAPE):
    image, label = 1 + np.random.default_rng(0).random(shape, np.float32), np.zeros(shape, np.int16)
    label[1:5, 2:6, :4] = 1
    return image, label


def stored_as(code, data, spacing=(1, 1.5, 2)):
    """One scan, which is RAS in `data`, with its axes stored in another way."""
    turn = nib.orientations.ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(code))
    return nib.Nifti1Image(data, np.diag([*spacing, 1.0])).as_reoriented(turn)


def subject(code="RAS", spacing=(1, 1.5, 2), arrays=None, label_code=None):
    image, label = arrays or voxels()
    image, label = stored_as(code, image, spacing), stored_as(label_code or code, label, spacing)
    return tio.Subject(
        image=tio.ScalarImage(tensor=np.array(image.dataobj)[None], affine=image.affine),
        label=tio.LabelMap(tensor=np.array(label.dataobj)[None], affine=label.affine),
    )


def dataset(folder, names, codes=None, **keys):
    """An nnU-Net raw folder with one case. `codes` has the orientation of each channel's file."""
    for part in ("imagesTr", "labelsTr"):
        (folder / part).mkdir(parents=True)
    for number, code in enumerate(codes or ["RAS"] * len(names)):
        nib.save(stored_as(code, voxels()[0]), folder / f"imagesTr/a_{number:04}.nii")
    nib.save(stored_as("RAS", voxels()[1]), folder / "labelsTr/a.nii")
    usual = {"channel_names": dict(enumerate(names)), "labels": {"background": 0, "organ": 1}, "file_ending": ".nii"}
    (folder / "dataset.json").write_text(json.dumps(usual | keys))
    return patchq.load_subjects(folder)


def schemes(*arguments, **options):
    return [how["scheme"] for how in Preprocess.fit(*arguments, **options).channels]


def assert_same(one, other):
    for name in ("image", "label"):
        np.testing.assert_allclose(one[name].data, other[name].data, atol=1e-5)
        np.testing.assert_allclose(one[name].affine, other[name].affine, atol=1e-5)


def test_each_channel_is_normalised_as_its_name_says(tmp_path):
    subjects = dataset(tmp_path, ["T1", "ct", "noNorm"])
    assert schemes(subjects) == ["z-score", "ct", "none"]
    assert schemes(subjects, ct=0) == ["ct", "z-score", "z-score"] and schemes(subjects, ct=[]) == ["z-score"] * 3
    files = subjects[0]["image"].path
    some = tio.Subject(image=tio.ScalarImage([files[2], files[1]]), label=subjects[0]["label"])
    assert schemes([some], allow=["undeclared channels"]) == ["none", "ct"]


@pytest.mark.parametrize("modality", [{"0": "CT"}, ["CT"], "CT"])
def test_a_datalists_modality_counts_too(tmp_path, modality):
    dataset(tmp_path / "raw", ["MRI"])
    cases = [{"image": "raw/imagesTr/a_0000.nii", "label": "raw/labelsTr/a.nii"}]
    (tmp_path / "list.json").write_text(json.dumps({"modality": modality, "training": cases}))
    assert schemes(patchq.load_subjects(tmp_path / "list.json")) == ["ct"]


def test_a_described_ct_needs_labels_on_some_subjects_only(tmp_path):
    [labelled] = dataset(tmp_path, ["CT"])
    bare = tio.Subject(image=labelled["image"])
    assert Preprocess.fit([bare, labelled]).channels == Preprocess.fit([labelled]).channels
    with pytest.raises(patchq.SubjectError, match=r"every label is empty or missing.*ct=\[\]"):
        Preprocess.fit([bare])


def test_descriptions_that_disagree_are_refused(tmp_path):
    ct, t1, t2 = (dataset(tmp_path / name, [name]) for name in ("CT", "T1", "T2"))
    with pytest.raises(patchq.ArgumentError, match=r"CT.dataset.json asks for .*'ct'.*T1.dataset.json"):
        Preprocess.fit(ct + t1)
    assert schemes(t1 + t2) == schemes(ct + t1, ct=[]) == schemes(ct + t1, allow=["description"]) == ["z-score"]


def test_an_unknown_reader_is_refused(tmp_path):
    own, none = (dataset(tmp_path / name, ["T1"], overwrite_image_reader_writer=name) for name in ("OwnIO", "None"))
    with pytest.raises(patchq.ArgumentError, match="names the reader 'OwnIO'"):
        Preprocess.fit(own)
    assert Preprocess.fit(none).reading == Preprocess.fit(own, allow=["description"]).reading == "stored"


def test_each_channels_file_is_turned_by_itself(tmp_path):
    reader = {"overwrite_image_reader_writer": "NibabelIOWithReorient"}
    plain = dataset(tmp_path / "plain", ["T1", "T2"], **reader)
    [mixed] = dataset(tmp_path / "mixed", ["T1", "T2"], ["LPS", "SLA"], **reader)
    assert_same((preprocess := Preprocess.fit(plain))(mixed), preprocess(plain[0]))
    assert_same(Preprocess.fit([mixed])(mixed), preprocess(plain[0]))


def test_a_label_is_turned_by_itself():
    assert_same(Preprocess.fit([odd := subject(label_code="PIL")])(odd), Preprocess.fit([subject()])(subject()))


@pytest.mark.parametrize("fitted_on", [["RAS"], ["LPS"], ["PIL"], ["ASL", "LPS", "LPS"]])
def test_a_scan_gives_the_same_voxels_however_it_is_stored(fitted_on):
    preprocess = pickle.loads(pickle.dumps(Preprocess.fit([subject(code) for code in fitted_on])))
    expected = preprocess(subject(fitted_on[-1]))
    assert preprocess.orientation == fitted_on[-1] and sorted(preprocess.spacing) == [1, 1.5, 2]
    for code in ("RAS", "LPS", "LAS", "SRP"):
        assert_same(made := preprocess(subject(code)), expected)
    assert_same(made.history[-1](subject("ILA")), expected)


def test_predict_puts_a_turned_scans_labels_back():
    image, label = voxels()
    preprocess, scan = Preprocess.fit([subject()]), subject("PIL", arrays=(image + 10 * label, label))
    subjects = tio.SubjectsDataset([scan], transform=preprocess)
    [(_, labels)] = patchq.predict(lambda x: torch.cat([1 - x, x - 1], 1), subjects, 8, progress=False)
    assert torch.equal(labels.data.short(), scan["label"].data)


def test_a_cache_tells_two_orientations_apart(folder):
    for code in ("RAS", "LPS"):
        step = Preprocess.fit([subject(code)])
        [patch] = make_queue([subject()], 1, 1, tio.UniformSampler(SHAPE[::-1]), step, cache_dir=folder)
        assert_same(patch, step(subject()))


@pytest.mark.parametrize(("degrees", "keeps_slices"), [(50, True), (70, True), (90, False)])
def test_oblique_slices_stay_slices(degrees, keeps_slices):
    preprocess, scan = Preprocess.fit([subject(spacing=(1, 1, 6))]), subject(spacing=(1, 1, 6))
    for image in scan.get_images(intensity_only=False):
        image.affine[:3] = Rotation.from_euler("x", degrees, degrees=True).as_matrix() @ image.affine[:3]
    assert (preprocess(scan).spatial_shape == SHAPE[::-1]) == keeps_slices


def test_a_picture_has_no_orientation(tmp_path):
    Image.fromarray(data := (voxels()[0][..., 0] * 100).astype(np.uint8)).save(tmp_path / "a.png")
    picture, array = tio.ScalarImage(tmp_path / "a.png"), tio.ScalarImage(tensor=data.T[None, ..., None].copy())
    both = [tio.Subject(image=image) for image in (picture, array)]
    for preprocess in (Preprocess.fit([one]) for one in both):
        assert torch.equal(*(preprocess(one)["image"].data for one in both))


@pytest.mark.parametrize("spacing", [(1, 1.5, 2), (2, 3, 4)], ids=["kept", "resampled"])
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_a_label_of_minus_one_stays_and_the_outside_is_background(spacing, dtype):
    image, label = voxels()
    label[9:], label[7], image[:3, 7:] = -1, -2, 0
    made = Preprocess.fit([subject()])(subject(spacing=spacing, arrays=(image, label.astype(dtype))))["label"].numpy()
    assert np.unique(made).tolist() == [-2, -1, 0, 1] and not made[0, :, -2:, :2].any()
    assert [(made == value).mean() for value in (-2, -1)] == pytest.approx([1 / 12, 3 / 12])


@pytest.mark.parametrize("spacing", [(1, 1, 1), (1.3, 1.3, 1.3)], ids=["kept", "resampled"])
@pytest.mark.parametrize("has_label", [True, False])
def test_the_outside_of_a_masked_scan_stays_zero(spacing, has_label, folder, monkeypatch):
    monkeypatch.setattr(draws, "NOISE", draws.NOISE._replace(chance=1))
    monkeypatch.setattr(draws, "SCALING", draws.SCALING._replace(chance=0))
    monkeypatch.setattr(draws, "ROTATION_CHANCE", 0)
    ball = np.linalg.norm(np.indices((32,) * 3) - 15.5, axis=0) < 14
    data = torch.from_numpy(np.stack([voxels(ball.shape)[0] * ball] * 2))
    scan = tio.Subject(image=tio.ScalarImage(tensor=data, affine=np.diag([*spacing, 1])))
    if has_label:
        scan.add_image(tio.LabelMap(tensor=data[:1] > 1.5, affine=scan["image"].affine), "label")
    ct = {"scheme": "ct", "mean": 1, "std": 1, "percentile_00_5": 0, "percentile_99_5": 2}

    def corners(first, **options):
        step = Preprocess((1, 1, 1), (2, 1, 0), ({"scheme": first}, ct))
        sampler = tio.UniformSampler(step(scan).spatial_shape)
        queue = make_queue([scan], 4, 4, sampler, step, patch_transform=Augment(**options), cache_dir=folder)
        return torch.stack([patch["image"].data[:, :2, :2, :2].flatten(1) for patch in queue]).movedim(1, 0)

    masked, other = corners("masked z-score")
    assert not masked.any() and other.all()
    assert corners("masked z-score", keep_zeros=False).all() and corners("none").all()


@pytest.mark.parametrize("spacing", [(1000, 1500, 2000), (0.001, 0.0015, 0.002), (1, 1.5, 2000), (1e-3, 1e-3, 1)])
def test_a_spacing_in_other_units_is_refused(spacing):
    with pytest.raises(patchq.SubjectError, match=r"Subject 1: Its spacing is .* that of Subject [02] is 1 × 1.5 × 2"):
        Preprocess.fit([subject(), subject(spacing=spacing), subject()])
    with pytest.raises(patchq.SubjectError, match=r'other units.*allow=\["spacing"\]'):
        Preprocess.fit([subject()])(subject(spacing=spacing))


@pytest.mark.parametrize(
    "spacings",
    [[(0.3, 0.3, 15), (0.5, 0.5, 0.4)], [(4e-6, 4e-6, 4e-5), (8e-6, 8e-6, 5e-5)], [(0.5, 0.5, 0.5), (5, 5, 5)]],
    ids=["thick and thin", "microscopy", "fine and coarse"],
)
def test_an_unusual_spacing_is_served(spacings):
    preprocess = Preprocess.fit(subjects := [subject(spacing=spacing) for spacing in (*spacings, spacings[1])])
    assert all(preprocess(one)["image"].spacing == pytest.approx(preprocess.spacing, rel=0.3) for one in subjects)


def test_an_allowed_spacing_is_fitted_and_served():
    subjects = [subject(), subject(), fine := subject(spacing=(0.01, 0.01, 0.01))]
    step = Preprocess.fit(subjects, allow=["spacing"])
    [patch] = make_queue([fine], 1, 1, tio.UniformSampler(1), step, allow=["spacing"])
    assert patch["image"].shape == (1, 1, 1, 1)


def test_the_advice_for_a_store_that_cannot_fit_suits_fit(tmp_path):
    pytest.importorskip("zarr").create_array(tmp_path / "a.zarr", shape=(1 << 15,) * 3, chunks=(64,) * 3, dtype="u1")
    scan = tio.Subject(image=tio.ScalarImage(tmp_path / "a.zarr", reader=patchq.ArrayReader()))
    with pytest.raises(patchq.SubjectError, match=r"a.zarr holds 32.0 TiB.*Preprocess works on whole scans"):
        Preprocess.fit([scan])


CAPPED = """
import resource, signal, numpy as np, patchq, torch, torchio as tio
from patchq.nnunet import Preprocess
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30,) * 2)
signal.alarm(20)
usual, coarse = (
    tio.Subject(image=tio.ScalarImage(tensor=torch.ones(1, 64, 64, 64), affine=np.diag([n, n, n, 1.0])))
    for n in (1, 10)
)
for call in (lambda: Preprocess.fit([usual])(coarse), lambda: Preprocess.fit([usual, usual, coarse])):
    try:
        call()
    except patchq.SubjectError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It caps the memory as Linux does.")
def test_a_result_that_cannot_fit_is_refused_before_it_is_made():
    assert python("-c", CAPPED).count("spacing of 10 × 10 × 10 mm to 1 × 1 × 1 mm, it would become 640×640×640") == 2

"""Predictions come back on each scan's own grid."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import torchio as tio
from helpers import AFFINE, SHARED, make_subjects, needs_scans, write_dicom
from hypothesis import given
from hypothesis import strategies as st
from predictions import assert_chosen_from, blend, carried_back, neighbourly, predicted, scan
from scipy.spatial.transform import Rotation

from patchq import ArgumentError, SubjectError, cacheable, predict
from patchq.adapter.grids import grid_of

pytestmark = pytest.mark.usefixtures("one_thread")


def turned(degrees, spacing=(1, 1, 1), origin=(0, 0, 0)):
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing, origin
    return affine


def template(image):
    """A grid about the image's centre that is oblique to it."""
    affine = turned((10, -20, 35), (1.7, 1.2, 2.1))
    affine[:3, 3] = (image.affine @ [*(np.array(image.spatial_shape) - 1) / 2, 1])[:3] - affine[:3, :3] @ [5, 6, 4]
    return (11, 13, 9), affine


STEPS = {
    "canonical": lambda image: tio.ToCanonical(),
    "coarser": lambda image: tio.Resample(2.3),
    "finer": lambda image: tio.Resample((0.9, 1.4, 1.1)),
    "resize": lambda image: tio.Resize((9, 12, 7)),
    "crop": lambda image: tio.Crop((1, 0, 0, 1, 0, 0)),
    "pad": lambda image: tio.Pad((0, 2, 3, 1, 0, 4)),
    "crop or pad": lambda image: tio.CropOrPad((7, 14, 8)),
    "template": lambda image: tio.Resample(template(image)),
}


@pytest.mark.filterwarnings("ignore:Output shape")
@given(
    st.tuples(*[st.integers(10, 14)] * 3),
    st.sampled_from([np.eye(4), AFFINE, np.diag([-1.0, -0.8, 2.5, 1]), turned((5, 80, -170), (1.2, 1, 2), (3, -4, 5))]),
    st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3, unique=True),
    st.sampled_from([(6, 6, 6), (4, 9, 9), (9, 4, 9), (9, 9, 4), (8, 8, 1)]),
)
def test_logits_are_interpolated_by_the_affines_and_then_chosen(shape, affine, steps, size):
    model, subject = neighbourly(), scan(shape, affine=affine)
    transform = tio.Compose([STEPS[name](subject.image) for name in steps])
    seen = transform(subject).image
    wanted, depth = carried_back(blend(model, seen.data, size), seen.affine, subject.image)
    logits, labels = (predicted(model, subject, size, transform, batch_size=9, output=o) for o in ("logits", "labels"))
    for image in (logits, labels):
        assert image.spatial_shape == shape and np.array_equal(image.affine, subject.image.affine)
    inside, outside = depth > 0, depth < -2e-3
    assert inside.any()
    torch.testing.assert_close(logits.data[:, inside], wanted[:, inside], atol=5e-3, rtol=0)
    assert_chosen_from(labels.data, logits.data)
    assert not labels.data[0, outside].any() and (logits.data.softmax(0)[0, outside] == 1).all()


def test_reorienting_cropping_and_padding_change_no_value():
    subject = scan(affine=AFFINE @ np.diag([1, 1, -1, 1]))
    transform = tio.Compose([tio.Crop((2, 1, 0, 3, 1, 0)), tio.ToCanonical(), tio.Pad(2)])
    wanted = torch.full_like(subject.image.data, -100)
    wanted[:, :, :10] = 0
    wanted[:, 2:-1, :-3, 1:] = subject.image.data[:, 2:-1, :-3, 1:]
    assert torch.equal(predicted(lambda x: x, subject, 32, transform, output="logits").data, wanted)


@pytest.mark.parametrize("spacing", [(2, 2, 1), 2, 0.5])
def test_a_2d_image_comes_back_from_a_resampling(spacing):
    subject = tio.Subject(image=tio.ScalarImage(tensor=torch.ones(1, 12, 10, 1)))
    assert predicted(lambda x: x + 1, subject, (8, 8, 1), tio.Resample(spacing)).data.all()


def real_scans():
    hippocampus = sorted((SHARED / "hippocampus/imagesTr").glob("h*.nii.gz"))[:1]
    others = ["ct/ct.nii.gz", "formats/nibabel/anatomical.nii", "formats/nibabel/reoriented_anat_moved.nii"]
    return [*hippocampus, *(SHARED / name for name in others)]


@needs_scans
@pytest.mark.parametrize("degrees", [(0, 0, 0), (90, 0, 180), (12, -85, 20)], ids=["as it is", "turned", "oblique"])
@pytest.mark.parametrize("path", real_scans(), ids=lambda path: path.name)
def test_real_scans_reopen_in_the_right_place(path, degrees, tmp_path):
    source = nib.load(path)
    voxels = np.nan_to_num(source.get_fdata(dtype=np.float32))
    if any(degrees):
        nib.save(source := nib.Nifti1Image(voxels, turned(degrees) @ source.affine), path := tmp_path / "turned.nii.gz")
    subject, level = tio.Subject(image=tio.ScalarImage(path)), float(voxels.mean())
    transform = tio.Compose(
        [tio.Crop((3, 1, 0, 2, 1, 2)), tio.ToCanonical(), tio.Resample(0.8 * float(source.header["pixdim"][1]))]
    )
    predicted(lambda x: x - level, subject, 48, transform, overlap=0.25).save(saved := tmp_path / "labels.nii.gz")

    again = nib.load(saved)
    assert again.shape == source.shape and again.get_data_dtype() == np.uint8
    np.testing.assert_allclose(again.affine, source.affine, atol=1e-3)
    ours, theirs = sitk.ReadImage(str(saved)), sitk.ReadImage(str(path))
    for ask in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(ours, ask)(), getattr(theirs, ask)(), atol=1e-3)
    labels, kept = np.asarray(again.dataobj), np.s_[3:-1, :-2, 1:-2]
    seen = kept if tio.__version__ >= "1" else np.s_[2:, :-1, :-1]  # An older Resample rounds its size up.
    assert np.array_equal(sitk.GetArrayFromImage(ours).T, labels) and labels.sum() == labels[seen].sum() > 0

    def errors(shift, axis):
        return (np.roll(labels, shift, axis) != (voxels > level))[kept].mean()

    assert errors(0, 0) < 0.75 * min(errors(shift, axis) for shift in (-1, 1) for axis in range(3))


@needs_scans
@pytest.mark.filterwarnings("ignore:Error loading image")
def test_the_grid_in_a_header_is_that_of_the_loaded_image():
    suffixes, compared = (".nii", ".gz", ".nrrd", ".nhdr", ".mha", ".mgz", ".hdr"), 0
    for path in [*(p for p in SHARED.glob("formats/*/*") if p.suffix in suffixes), SHARED / "formats/torchio_dicom"]:
        try:
            (loaded := tio.ScalarImage(path)).load()
        except (RuntimeError, ValueError):
            continue
        grid, compared = grid_of(tio.Subject(image=tio.ScalarImage(path)), "image"), compared + 1
        assert grid.shape == loaded.spatial_shape, path
        np.testing.assert_allclose(grid.affine, loaded.affine, atol=1e-5, err_msg=str(path))
    assert compared > 15


def read_mirrored(path):
    return np.asarray(nib.load(path).dataobj)[None, ::-1, 1:].copy(), np.diag([2.0, 2, 2, 1])


@pytest.mark.parametrize("kind", ["reader", "channels", "dicom", "loaded"])
def test_other_kinds_of_image_come_back_on_their_grid(kind, tmp_path):
    path = make_subjects(1, tmp_path)[0].image.path
    write_dicom(tmp_path / "dicom", "1.2.3", range(5))

    def make():
        if kind == "loaded":
            return tio.Pad(2)(tio.ScalarImage(path))
        given = {"reader": path, "channels": [path, path], "dicom": tmp_path / "dicom"}[kind]
        return tio.ScalarImage(given, **({"reader": read_mirrored} if kind == "reader" else {}))

    found = predicted(lambda x: x, tio.Subject(image=make()), 16, tio.ToCanonical(), output="logits")
    (wanted := make()).load()
    assert torch.equal(found.data, wanted.data.float()) and np.allclose(found.affine, wanted.affine)


class OwnDataset(torch.utils.data.Dataset):
    """It shows no subjects and no transform."""

    def __init__(self, subjects, transform):
        self.parts = [(subject, transform) for subject in subjects]

    def __len__(self):
        return len(self.parts)

    def __getitem__(self, index):
        subject, transform = self.parts[index]
        return transform(subject)


def test_a_dataset_that_hides_its_subjects_comes_back_by_their_files_or_is_refused(tmp_path):
    subjects = make_subjects(1, tmp_path)
    ((_, found),) = predict(lambda x: x, OwnDataset(subjects, tio.ToCanonical()), 16, output="logits", progress=False)
    assert torch.equal(found.data, subjects[0].image.data)
    with pytest.raises(SubjectError, match="its own grid is unknown"):
        list(predict(lambda x: x, OwnDataset([scan(affine=AFFINE)], tio.ToCanonical()), 16, progress=False))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (tio.RandomNoise(), "RandomNoise is random"),
        (tio.Compose([tio.ToCanonical(), tio.RandomFlip()]), "RandomFlip is random"),
        (tio.OneOf([tio.Pad(1), tio.Crop(1)]), "OneOf is random"),
        (tio.ZNormalization(p=0.5), "ZNormalization is random"),
        (tio.Flip(0), "Flip moves the voxels and not the affine"),
        (type("Mirror", (tio.Flip,), {})(0), "Mirror moves the voxels"),
        (tio.Affine(1, 10, 0), "Affine moves the voxels"),
        (cacheable(tio.Flip(1), "1"), "Flip.* moves the voxels"),
        (tio.CopyAffine("label"), "CopyAffine replaces the affine"),
    ],
)
def test_a_step_that_cannot_be_undone_is_refused_by_name(step, message):
    with pytest.raises(ArgumentError, match=message):
        predict(neighbourly(), tio.SubjectsDataset(make_subjects(1), tio.Compose([tio.Clamp(0), step])), 6)


@pytest.mark.parametrize(("step", "name"), [(tio.Flip(0), "Flip"), (tio.RandomAffine(), "Affine")])
def test_such_a_step_is_found_inside_users_code(step, name):
    with pytest.raises(SubjectError, match=f"(?i)subject 0.*{name} moves the voxels"):
        predicted(neighbourly(), scan(), 6, lambda subject: step(subject))


def test_such_a_step_on_another_image_or_before_the_dataset_is_no_matter():
    subject = tio.Flip(0)(make_subjects(1)[0])
    transform = tio.Compose([tio.Flip(1, include=["label"]), tio.CopyAffine("image")])
    assert torch.equal(predicted(lambda x: x, subject, 16, transform, output="logits").data, subject.image.data)


def test_an_image_that_was_moved_off_the_scan_is_refused():
    def move(subject):
        subject.image.affine = turned((0, 0, 0), origin=(500, 0, 0))
        return subject

    with pytest.raises(SubjectError, match="no voxel in common"):
        predicted(neighbourly(), scan(), 6, move)

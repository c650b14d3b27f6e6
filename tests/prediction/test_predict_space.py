"""Predictions come back on each scan's own grid."""

import copy

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import torchio as tio
from helpers import AFFINE, SHARED, make_subjects, needs_scans, write_dicom
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from predictions import assert_chosen_from, blend, carried_back, neighbourly, predicted, scan
from scipy.spatial.transform import Rotation

from patchq import ArgumentError, SubjectError, cacheable, predict
from patchq.prediction.grids.original import grid_of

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


AFFINES = st.sampled_from(
    [np.eye(4), AFFINE, np.diag([-1.0, -0.8, 2.5, 1]), turned((5, 80, -170), (1.2, 1, 2), (3, -4, 5))]
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Output shape")
@given(
    st.tuples(*[st.integers(10, 14)] * 3),
    AFFINES,
    st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3, unique=True),
    st.sampled_from([(6, 6, 6), (4, 9, 9), (9, 4, 9), (9, 9, 4), (8, 8, 1)]),
)
def test_logits_are_interpolated_by_the_affines_and_then_chosen(shape, affine, steps, size):
    model, subject = neighbourly(), scan(shape, affine=affine)
    subject.add_image(tio.ScalarImage(tensor=torch.ones(1, *shape), affine=affine), "ones")
    transform = tio.Compose([STEPS[name](subject.image) for name in steps])
    seen = transform(subject)
    wanted, depth = carried_back(blend(model, seen.image.data, size), seen.image.affine, subject.image)
    logits, labels = (predicted(model, subject, size, transform, batch_size=9, output=o) for o in ("logits", "labels"))
    for image in (logits, labels):
        assert image.spatial_shape == shape and np.array_equal(image.affine, subject.image.affine)
    # Older TorchIO rounds a resampling's size up, and so pads too.
    real = seen.ones.data * (carried_back(subject.ones.data, affine, seen.ones)[1] >= 0)
    is_far_from_padding = carried_back(-torch.max_pool3d(-real, 3, 1, 1), seen.ones.affine, subject.image)[0]
    inside = (depth > 0.5) & (is_far_from_padding[0] > 0.999)
    torch.testing.assert_close(logits.data[:, inside], wanted[:, inside], atol=5e-3, rtol=0)
    assert_chosen_from(labels.data, logits.data)


def always_one(images):
    return torch.cat([images * 0, images * 0 + 1], 1)


def triples(numbers):
    return st.tuples(*[numbers] * 3)


SIDES = st.tuples(*[st.integers(0, 2)] * 6)
CHAINS = st.lists(
    st.builds(tio.Resample, triples(st.floats(0.6, 3.1)))
    | st.builds(tio.Resize, triples(st.integers(6, 20)))
    | st.builds(tio.Crop, SIDES)
    | st.builds(tio.Pad, SIDES)
    | st.builds(tio.CropOrPad, triples(st.integers(6, 20)))
    | st.builds(tio.ToCanonical),
    min_size=1,
    max_size=4,
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Output shape")
@settings(max_examples=150)
@given(triples(st.integers(12, 31)), triples(st.floats(0.7, 3)), AFFINES, CHAINS)
def test_exactly_the_voxels_that_were_not_cropped_come_back(shape, spacing, orientation, steps):
    """Each of TorchIO's own crops is followed: it removes what lies beyond a side at which it took real voxels."""
    affine = orientation @ np.diag([*(spacing / np.linalg.norm(orientation[:3, :3], axis=0)), 1])
    subject = tio.Subject(image=tio.ScalarImage(tensor=torch.ones(1, *shape), affine=affine))
    world = affine @ np.vstack([np.indices(shape).reshape(3, -1), np.ones(np.prod(shape))])
    ends = affine @ np.array([[-0.5] * 3 + [1], [*np.subtract(shape, 0.5), 1]]).T  # Two corners of the real voxels.
    transformed = subject
    for step in steps:
        assume(min(transformed.spatial_shape) > 4)
        transformed = step(transformed)
    depth, seen = np.full(world.shape[1], np.inf), copy.deepcopy(subject)
    for step in transformed.history:  # Resize and CropOrPad are recorded as the simple steps that they call.
        seen = seen if isinstance(step, tio.Resize | tio.CropOrPad) else step(seen)
        low, high = -0.5, np.subtract(seen.spatial_shape, 0.5)[:, None]
        places, corners = (np.linalg.solve(seen.image.affine, points)[:3] for points in (world, ends))
        if isinstance(step, tio.Crop):
            for inside, taken in [(places - low, low - corners), (high - places, corners - high)]:
                depth = np.vstack([depth, inside[taken.max(axis=1) > 1e-3]]).min(axis=0)
        ends = seen.image.affine @ np.vstack([corners.clip(low, high), [1, 1]])
    assert seen.shape == transformed.shape and np.allclose(seen.image.affine, transformed.image.affine)
    assume((depth > 0.01).any())
    labels = predicted(always_one, subject, 16, tio.Compose(steps)).numpy().ravel()
    assert labels[depth > 0.01].all() and not labels[depth < -0.01].any()


@pytest.mark.parametrize(("length", "spacing", "target"), [(155, 1, 3), (12, 5, 1.5), (101, 0.8, 1.5), (20, 0.9, 2.6)])
def test_what_a_resampling_loses_to_rounding_is_filled_from_the_edge_and_not_from_padding(length, spacing, target):
    image = tio.ScalarImage(tensor=torch.full((1, 9, 9, length), 0.5), affine=np.diag([1, 1, spacing, 1]))
    transform = tio.Compose([tio.Resample(target), tio.Pad(3)])
    found = predicted(lambda x: x, tio.Subject(image=image), 8, transform, output="values", fill=-7)
    torch.testing.assert_close(found.data, image.data)


def test_a_template_that_is_oblique_to_the_scan_crops_it():
    subject = tio.Subject(image=tio.ScalarImage(tensor=torch.ones(1, 20, 22, 24)))
    transform = tio.Resample(template(subject.image))
    seen = transform(subject).image
    depth, labels = carried_back(seen.data, seen.affine, subject.image)[1], predicted(always_one, subject, 6, transform)
    assert labels.data[0, depth > 0].all() and not labels.data[0, depth < -2e-3].any() and (depth < -1).any()


def test_reorienting_cropping_and_padding_change_no_value():
    subject = scan(affine=AFFINE @ np.diag([1, 1, -1, 1]))
    transform = tio.Compose([tio.Crop((2, 1, 0, 3, 1, 0)), tio.ToCanonical(), tio.Pad(2)])
    wanted = torch.full_like(subject.image.data, -100)
    wanted[:, 2:-1, :-3, 1:] = subject.image.data[:, 2:-1, :-3, 1:]
    assert torch.equal(predicted(lambda x: x, subject, 32, transform, output="logits").data, wanted)


def stack(subject):
    both = torch.cat([subject["t2"].data, subject["adc"].data])
    subject.add_image(tio.ScalarImage(tensor=both, affine=subject["t2"].affine), "image")
    return subject


@pytest.mark.parametrize("position", range(3))
def test_an_image_that_the_transform_makes_comes_back_on_the_grid_of_its_sources(position):
    subject, steps = tio.Subject(t2=scan(affine=AFFINE).image, adc=scan(affine=AFFINE, seed=1).image), [tio.Crop(1)]
    steps += [tio.ToCanonical()]
    steps.insert(position, stack)
    found = predicted(lambda x: x[:, 1:], subject, 16, tio.Compose(steps), output="values")
    assert torch.equal(found.data, tio.Pad(1)(tio.Crop(1)(subject.adc.data))) and np.allclose(found.affine, AFFINE)


def test_an_image_that_is_made_from_two_grids_gets_a_warning():
    subject = tio.Subject(t2=scan((12, 12, 12)).image, adc=scan((6, 6, 6), affine=np.diag([2.0, 2, 2, 1])).image)
    with pytest.warns(UserWarning, match="on the grid of 't2', and not of 'adc'"):
        found = predicted(neighbourly(2), subject, 6, tio.Compose([tio.Resample("t2"), stack]))
    assert found.spatial_shape == (12, 12, 12)


@pytest.mark.parametrize("before", [[], [tio.Pad(1)]])
def test_a_scan_that_takes_its_labels_affine_comes_back_voxel_for_voxel(before):
    subject = scan(label=tio.LabelMap(tensor=torch.ones(1, 13, 11, 9), affine=AFFINE))
    transform = tio.Compose([*before, tio.CopyAffine("label"), tio.ToCanonical(), tio.Pad((0, 1, 2))])
    found = predicted(lambda x: x, subject, 32, transform, output="values")
    assert torch.equal(found.data, subject.image.data) and np.array_equal(found.affine, np.eye(4))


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
        (tio.Resample(2, pre_affine_name="to_mni"), "Resample replaces the affine"),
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

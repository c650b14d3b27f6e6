"""Following each piece of `check`'s advice keeps the label."""

import re

import nibabel as nib
import numpy as np
import pytest
import torch
import torchio as tio
from helpers import AFFINE, make_queue
from layouts import IMAGE, LABEL, nifti, shifted

from patchq import Queue

FAR = shifted(-100, 50, 80)


def advice_for(folder, transform=None, label_first=False):
    images = [("image", tio.ScalarImage(folder / "image.nii")), ("label", tio.LabelMap(folder / "label.nii"))]
    subject = tio.Subject(dict(images[::-1] if label_first else images))
    return subject, [one.message for one in make_queue([subject], transform=transform).check().problems]


def followed(folder, label_first=False):
    """The one piece of advice, and the subject after its one transform, with which the check passes."""
    subject, (advice,) = advice_for(folder, label_first=label_first)
    (code,) = re.findall(r"tio\.\w+\(.*?\)(?= )", advice)
    transform = eval(code, {"tio": tio, "torch": torch})
    assert advice_for(folder, transform, label_first)[1] == []
    return advice, transform(subject)


def with_forms(path, data, qform, sform):
    image = nib.Nifti1Image(data, None)
    image.set_qform(qform, 1)
    image.set_sform(sform, 2)
    nib.save(image, path)


MIRRORED = FAR @ [[1, 0, 0, 0], [0, -1, 0, 10], [0, 0, 1, 0], [0, 0, 0, 1]]
FINER = FAR @ [[0.5, 0, 0, -0.25], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
CAUSES = {
    "rounding": (FAR, LABEL, shifted(0.002, 0, 0, affine=FAR), "only rounding"),
    "a bare label": (FAR, LABEL, np.eye(4), "'label' has no geometry"),
    "a label with a spacing alone": (FAR, LABEL, np.diag([2, 1.5, 3, 1]), "'label' has no geometry"),
    "a label with no affine": (FAR, LABEL, None, "'label' has no geometry"),
    "a bare image": (np.eye(4), LABEL, FAR, "'image' has no geometry"),
    "two bare files": (np.eye(4), LABEL, np.diag([-1, -1, 1, 1]), "Neither has a position"),
    "a mirrored grid": (FAR, LABEL[:, ::-1], MIRRORED, "different grids"),
    "a mirrored grid at the origin": (np.eye(4), LABEL[:, ::-1], np.linalg.inv(FAR) @ MIRRORED, "different grids"),
    "a moved grid": (FAR, np.roll(LABEL, -2, 0), shifted(2, 0, 0, affine=FAR), "different grids"),
    "a cropped label": (FAR, LABEL[2:9, 1:8], shifted(2, 1, 0, affine=FAR), "different grids"),
    "a finer label": (FAR, LABEL.repeat(2, 0), FINER, "different grids"),
}


@pytest.mark.parametrize("label_first", [False, True])
@pytest.mark.parametrize(("image_affine", "label", "label_affine", "cause"), CAUSES.values(), ids=CAUSES)
@pytest.mark.slow
def test_each_mismatch_gets_its_cause_and_a_fix_that_keeps_the_label(
    tmp_path, image_affine, label, label_affine, cause, label_first
):
    nifti(tmp_path / "image.nii", IMAGE, image_affine)
    nifti(tmp_path / "label.nii", label, label_affine)
    advice, subject = followed(tmp_path, label_first)
    assert cause in advice and np.array_equal(subject.label.numpy()[0], LABEL)
    assert np.allclose(subject.image.numpy()[0], IMAGE, atol=0.01)
    assert np.allclose(subject.image.affine, FAR if cause.startswith("'image'") else image_affine)


@pytest.mark.parametrize("name", ["image", "label"])
def test_a_qform_that_is_not_the_sform_is_not_taken_for_another_grid(tmp_path, name):
    nifti(tmp_path / "image.nii", IMAGE)
    nifti(tmp_path / "label.nii", LABEL)
    with_forms(tmp_path / f"{name}.nii", {"image": IMAGE, "label": LABEL}[name], shifted(2, 1, 0), AFFINE)
    advice, subject = followed(tmp_path)
    assert f"The qform and the sform of {tmp_path / name}.nii" in advice
    assert np.array_equal(subject.label.numpy()[0], LABEL)


def test_a_label_that_reaches_past_the_image_keeps_its_own_grid(tmp_path):
    nifti(tmp_path / "image.nii", IMAGE[:7])
    nifti(tmp_path / "label.nii", LABEL)
    advice, subject = followed(tmp_path)
    assert "lies outside 'image'" in advice and np.array_equal(subject.label.numpy()[0], LABEL)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda path: nifti(path, LABEL, FAR), "Only 0% of the foreground"),
        (lambda path: nifti(path, LABEL.T, np.eye(4)), "axes seem to be in another order"),
        (lambda path: nifti(path, LABEL[:8], np.eye(4)), "has no geometry, so no transform can place it"),
        (lambda path: with_forms(path, LABEL, shifted(1, 0, 0), shifted(2, 0, 0)), "its place is in doubt"),
        (lambda path: nifti(path, LABEL * np.float32(0.75)), "Make it again from the original"),
    ],
)
def test_no_transform_is_advised_where_each_would_do_harm(tmp_path, save, cause):
    nifti(tmp_path / "image.nii", IMAGE)
    save(tmp_path / "label.nii")
    (advice,) = advice_for(tmp_path)[1]
    assert cause in advice and "tio." not in advice


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_a_label_that_was_scaled_on_saving_is_rounded(tmp_path, dtype):
    nifti(tmp_path / "image.nii", IMAGE)
    nib.save(nib.Nifti1Image(LABEL.astype(float), AFFINE, dtype=dtype), tmp_path / "label.nii")
    subject, advice = advice_for(tmp_path)
    (patch,) = Queue([subject], 1, 1, tio.UniformSampler(LABEL.shape))
    assert advice == [] and np.array_equal(patch.label.numpy()[0], LABEL)


def test_a_label_that_rounding_would_empty_is_sent_to_its_stored_integers(tmp_path):
    nifti(tmp_path / "image.nii", IMAGE)
    (label := nib.Nifti1Image(LABEL, AFFINE)).header.set_slope_inter(0.01, 0)
    nib.save(label, tmp_path / "label.nii")
    (advice,) = advice_for(tmp_path)[1]
    assert "get_unscaled" in advice and "tio." not in advice
    nifti(tmp_path / "label.nii", np.array(nib.load(tmp_path / "label.nii").dataobj.get_unscaled()))
    subject, left = advice_for(tmp_path)
    assert left == [] and np.array_equal(subject.label.numpy()[0], LABEL)

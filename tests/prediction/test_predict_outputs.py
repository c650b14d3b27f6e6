"""predict's inputs and outputs: several images, anatomical axes, regions, values and what fills a cropped part."""

import math
import pickle

import nibabel as nib
import numpy as np
import pytest
import torch
import torchio as tio
from predictions import blend, neighbourly, predicted, scan

from patchq import ArgumentError, SubjectError

pytestmark = pytest.mark.usefixtures("one_thread")
CROP, KEPT = tio.Crop((2, 0, 0, 3, 1, 1)), np.s_[:, 2:, :-3, 1:-1]


def test_images_are_stacked_in_the_order_of_their_names(workers):
    subject = scan(channels=2)
    subject.add_image(tio.ScalarImage(tensor=scan(seed=1).image.data.short()), "adc")
    model, stacked = neighbourly(3), torch.cat([subject.adc.data, subject.image.data])
    found = predicted(model, subject, (6, 6, 12), image_name=("adc", "image"), num_workers=workers, output="logits")
    torch.testing.assert_close(found.data, blend(model, stacked, (6, 6, 12)))


def test_images_must_share_a_grid_and_the_result_is_on_the_first_ones():
    subject = scan((12, 12, 12), adc=scan((6, 6, 6), affine=np.diag([2.0, 2, 2, 1])).image)
    for names in (["image", "adc"], ["adc", "image"]):
        found = predicted(neighbourly(2), subject, 6, tio.Resample("image"), image_name=names)
        assert found.shape == subject[names[0]].shape and np.array_equal(found.affine, subject[names[0]].affine)
        with pytest.raises(SubjectError, match=r"(?is)subject 0.*adc.*Resample"):
            predicted(neighbourly(2), subject, image_name=names)


@pytest.mark.parametrize(("names", "axes"), [("LR", [1]), (("AP", "IS"), [0, 2]), (["superior", "Left", 0], [0, 1])])
def test_anatomical_axes_are_those_of_the_volume_that_the_model_sees(names, axes):
    model, subject = neighbourly(), scan(affine=np.array([[0, -1, 0, 0], [0, 0, 2, 0], [3, 0, 0, 0], [0, 0, 0, 1.0]]))
    found, wanted = (predicted(model, subject, mirror=mirror, output="logits") for mirror in (names, axes))
    assert torch.equal(found.data, wanted.data)
    assert not torch.equal(
        found.data, predicted(model, subject, 6, tio.ToCanonical(), mirror=axes, output="logits").data
    )


def test_regions_overlap_and_are_absent_where_the_scan_was_cropped():
    subject, levels = scan(), torch.tensor([-2.0, 0, 3]).view(3, 1, 1, 1)
    found = predicted(lambda x: x - levels, subject, 6, CROP, output="regions")
    wanted = torch.zeros(3, 13, 11, 9, dtype=torch.uint8)
    wanted[KEPT] = (subject.image.data > levels)[KEPT]
    assert isinstance(found, tio.LabelMap) and found.data.dtype == torch.uint8 and torch.equal(found.data, wanted)


@pytest.mark.parametrize(
    ("output", "fill", "cropped"),
    [
        ("values", None, [0, 0]),
        ("values", -1024, [-1024, -1024]),
        ("values", torch.tensor([1.0, 0]), [1, 0]),
        ("values", math.nan, [math.nan] * 2),
        ("logits", None, [0, -100]),
        ("logits", np.float32(-math.inf), [-math.inf] * 2),
    ],
)
def test_fill_is_what_a_cropped_part_holds(output, fill, cropped):
    subject = scan(channels=2)
    wanted = torch.tensor(cropped).float().view(2, 1, 1, 1).repeat(1, 13, 11, 9)
    wanted[KEPT] = subject.image.data[KEPT]
    found = predicted(lambda x: x, subject, 6, CROP, output=output, fill=fill)
    assert isinstance(found, tio.ScalarImage)
    torch.testing.assert_close(found.data, wanted, equal_nan=True)


def test_a_fill_of_another_length_is_refused():
    with pytest.raises(ArgumentError, match=r"^fill has 2 numbers, and the model gives 3"):
        predicted(neighbourly(), scan(), output="values", fill=(0, 1))


@pytest.mark.parametrize("target", [1, 1.7, 0.6])
def test_a_class_that_is_ruled_out_stays_so(target):
    def model(images):
        return torch.cat([-images, images * 0 - math.inf, images], 1)

    subject, transform = scan(), tio.Resample(target)
    logits, wanted = (predicted(m, subject, 6, transform, output="logits").data for m in (model, lambda x: x))
    assert logits[1].isneginf().all() and torch.allclose(logits[2], wanted[0], atol=1e-5)
    assert torch.equal(predicted(model, subject, 6, transform).data[0].long(), logits.argmax(0))


def forms(kind):
    moved, sheared = np.eye(4), np.eye(4)
    moved[:3, 3], sheared[1, 2] = (20, -10, 5), 0.3
    return {"moved": (np.eye(4), 1, moved, 2), "sheared": (np.eye(4), 1, sheared, 2), "plain": (moved, 1, moved, 1)}[
        kind
    ]


@pytest.mark.filterwarnings("ignore:.*qform")
@pytest.mark.parametrize("output", ["labels", "regions", "values"])
@pytest.mark.parametrize("kind", ["moved", "sheared", "plain"])
def test_a_saved_result_lies_where_its_scan_does_in_every_reader(kind, output, tmp_path):
    qform, qform_code, sform, sform_code = forms(kind)
    file = nib.Nifti1Image(scan().image.numpy()[0], None)
    file.set_qform(qform, qform_code)
    file.set_sform(sform, sform_code)
    nib.save(file, path := tmp_path / "scan.nii.gz")
    found = predicted(neighbourly(), tio.Subject(image=tio.ScalarImage(path)), output=output)
    pickle.loads(pickle.dumps(found)).save(saved := tmp_path / "result.nii.gz")
    np.testing.assert_allclose(nib.load(saved).affine, sform, atol=1e-5)
    again = tio.ScalarImage(saved)
    assert torch.equal(again.data, found.data) and np.allclose(again.affine, tio.ScalarImage(path).affine)
    if kind != "plain":
        with pytest.warns(UserWarning, match="without the scan's sform or shear"):
            found.save(tmp_path / "result.nrrd")


@pytest.mark.parametrize("heads", [2, 8, 9, 19])
def test_any_number_of_regions_are_the_signs_of_the_values(heads):
    torch.manual_seed(heads)
    model, subject = torch.nn.Conv3d(1, heads, 1), tio.Subject(image=tio.ScalarImage(tensor=torch.randn(1, 12, 13, 14)))
    regions, values = (predicted(model, subject, 6, CROP, output=kind).data for kind in ("regions", "values"))
    assert regions.dtype == torch.uint8 and torch.equal(regions, (values > 0).byte())

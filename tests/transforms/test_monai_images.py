"""MONAI's steps see the axes and the values that MONAI's own loader would give them."""

import nibabel as nib
import numpy as np
import pytest
import torch
import torchio as tio
from helpers import make_queue
from PIL import Image

from patchq import SubjectError, load_subjects, predict

T = pytest.importorskip("monai.transforms")
BOTH = ["image", "label"]


def case(folder, ending, shape, channels=()):
    image = np.random.default_rng(0).integers(1, 255, (*shape, *channels), np.uint8)
    files = {name: folder / f"{name}{ending}" for name in BOTH}
    for data, path in zip((image, image.reshape(*shape, -1)[..., 0] % 3), files.values(), strict=True):
        if ending == ".png":
            Image.fromarray(data).save(path)
        else:
            np.save(path, data) if ending == ".npy" else nib.save(nib.Nifti1Image(data, np.eye(4)), path)
    return files


def assert_as_in_monai(files, *steps, wrap=T.Compose):
    wanted = T.Compose([T.LoadImaged(BOTH), *steps])(files)
    size = (*wanted["image"].shape[1:], 1)[:3]
    transform = wrap([T.LoadImaged(BOTH), *steps])
    patch = make_queue(load_subjects([files]), 1, 1, tio.UniformSampler(size), transform)[0]
    for name in BOTH:
        torch.testing.assert_close(patch[name].data.float(), wanted[name].as_tensor().float().reshape(-1, *size))
    return patch


IN_PLANE = {
    "rotate": lambda: T.RandRotated(BOTH, range_x=(0.5, 0.5), prob=1, mode="nearest"),
    "resize": lambda: T.Resized(BOTH, (8, 6), mode="nearest"),
    "pad": lambda: T.SpatialPadd(BOTH, 16),
    "spacing": lambda: T.Spacingd(BOTH, (2, 0.5), mode="nearest"),
    "orientation": lambda: T.Orientationd(BOTH, "LA", labels=None),
    "smooth": lambda: T.GaussianSmoothd("image", 1),
}


@pytest.mark.parametrize("wrap", [T.Compose, tio.Compose], ids=["together", "apart"])
@pytest.mark.parametrize("step", IN_PLANE)
def test_a_picture_has_two_axes(step, wrap, tmp_path):
    files = case(tmp_path, ".png", (10, 12), [3])
    assert_as_in_monai(files, T.EnsureChannelFirstd(BOTH), IN_PLANE[step](), wrap=wrap)


def test_a_patch_of_a_picture_has_two_axes_and_a_slice_of_a_volume_has_three(tmp_path):
    for ending, shape, axes in [(".png", (8, 8), 3), (".nii", (8, 8, 8), 4)]:
        count = T.Lambdad("image", lambda x: x * 0 + x.ndim)
        subjects = load_subjects([case(tmp_path, ending, shape)])
        assert (
            make_queue(subjects, 1, 1, tio.UniformSampler((4, 4, 1)), patch_transform=count)[0].image.data == axes
        ).all()


def test_predict_comes_back_to_a_picture(tmp_path):
    (subject,) = load_subjects([case(tmp_path, ".png", (10, 12))])
    steps = T.Compose([T.Rotate90d(BOTH), T.SpatialPadd(BOTH, (16, 15)), T.Flipd(BOTH, 0)])
    ((_, found),) = predict(
        lambda x: x, tio.SubjectsDataset([subject], steps), (8, 8, 1), output="values", progress=False
    )
    torch.testing.assert_close(found.data, subject.image.data.float())


@pytest.mark.parametrize("wrap", [T.Compose, tio.Compose], ids=["together", "apart"])
def test_an_arrays_channels_are_where_the_step_says(wrap, tmp_path):
    files = case(tmp_path, ".npy", (6, 7, 8), [4])
    steps = [T.EnsureChannelFirstd("image", channel_dim=-1), T.EnsureChannelFirstd("label"), T.Flipd(BOTH, 0)]
    assert_as_in_monai(files, *steps, wrap=wrap)
    dataset = tio.SubjectsDataset(load_subjects([files]), wrap([T.LoadImaged(BOTH), *steps]))
    ((_, found),) = predict(lambda x: x, dataset, 8, output="values", progress=False)
    assert np.array_equal(found.numpy(), np.moveaxis(np.load(files["image"]), -1, 0))


def test_an_image_has_its_files_axes_until_a_step_gives_it_channels(tmp_path):
    files, flip = case(tmp_path, ".nii", (6, 7, 8), [4]), T.Flipd(BOTH, 0)
    regions = T.Lambdad("label", lambda x: torch.stack([x == 1, x > 0]).float())
    assert_as_in_monai(files, T.EnsureChannelFirstd("image"), regions, flip)
    assert_as_in_monai(
        files, T.Transposed("image", (3, 0, 1, 2)), T.ConvertToMultiChannelBasedOnBratsClassesd("label"), flip
    )
    with pytest.raises(SubjectError, match=r"'label' does not have its channels first, so Flipd.*EnsureChannelFirstd"):
        assert_as_in_monai(files, T.EnsureChannelFirstd("image"), flip)


@pytest.mark.parametrize(
    ("step", "dtype"),
    [
        (T.SpatialPadd(BOTH, 9, value=-1), torch.int32),
        (T.SpatialPadd(BOTH, 9, value=255), torch.uint8),
        (T.Lambdad("label", lambda x: x - 1), torch.float32),
    ],
)
def test_a_label_keeps_its_dtype_only_if_that_holds_its_values(step, dtype, tmp_path):
    patch = assert_as_in_monai(case(tmp_path, ".nii", (6, 7, 8)), T.EnsureChannelFirstd(BOTH), step)
    assert patch.label.data.dtype == dtype


def test_a_reader_that_converts_is_refused_and_a_plain_one_is_not(tmp_path):
    subjects, sampler = load_subjects([case(tmp_path, ".png", (8, 8), [3])]), tio.UniformSampler((8, 8, 1))
    assert make_queue(subjects, 1, 1, sampler, T.LoadImaged(BOTH, "PILReader"))[0].image.shape == (3, 8, 8, 1)
    with pytest.raises(SubjectError, match="PILReader that converts"):
        make_queue(subjects, 1, 1, sampler, T.LoadImaged(BOTH, "PILReader", converter=lambda one: one.convert("L")))[0]

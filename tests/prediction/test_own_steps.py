"""A user's step that is random, or leaves the affine behind, is refused. Its harmless neighbours are served."""

import random

import numpy as np
import pytest
import torch
import torchio as tio
from predictions import predicted, scan
from scipy import ndimage

from patchq import ArgumentError, SubjectError, cacheable, predict

pytestmark = pytest.mark.usefixtures("one_thread")
OWN_GENERATOR = np.random.default_rng(0)


def values(transform, subject=None, **options):
    return predicted(lambda x: x, subject or scan(), 16, transform, output="values", **options).data


def on_array(function):
    return tio.Lambda(lambda data: torch.from_numpy(function(data[0].numpy()).copy())[None].float())


RANDOM = {
    "torch": tio.Lambda(lambda data: data + torch.randn_like(data)),
    "numpy": tio.Lambda(lambda data: data + np.random.rand()),
    "sometimes": tio.Lambda(lambda data: data + (random.random() < 0.5)),
    "own generator": tio.Lambda(lambda data: data + OWN_GENERATOR.random()),
    "new generator": tio.Lambda(lambda data: data + np.random.default_rng().random()),
    "hidden": lambda subject: tio.RandomNoise()(subject),
    "hidden p": lambda subject: tio.Clamp(0, p=0.5)(subject),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_a_step_that_draws_is_refused(kind):
    with pytest.raises(SubjectError, match=r'is random.*allow=\["random step"\]'):
        values(RANDOM[kind])


def test_a_random_step_may_be_allowed(workers):
    for step in (tio.RandomNoise(10, 0), tio.Lambda(lambda data: data + 10 + torch.rand(1) / 1e3)):
        found = values(step, allow=["random step"], num_workers=workers)
        assert found.shape == (1, 13, 11, 9) and (found - scan().image.data).std() < 1e-3 and found.mean().abs() > 0.5


def test_a_dataset_that_draws_in_its_own_getitem_is_refused(workers):
    class Noisy(tio.SubjectsDataset):
        def __getitem__(self, index):
            return RANDOM["numpy"](super().__getitem__(index))

    with pytest.raises(SubjectError, match="Noisy is random"):
        list(predict(lambda x: x, Noisy([scan()]), 16, num_workers=workers, progress=False))


def test_draws_that_decide_nothing_are_served_and_torchios_own_cost_no_second_load():
    def nested(subject):
        calls.append(1)
        return tio.Compose([tio.Clamp(0), tio.Lambda(torch.sqrt)])(subject)

    def seeded(data):
        np.random.seed(0)
        return data + np.random.rand()

    calls, data = [], scan().image.data
    torch.testing.assert_close(values(nested), data.clamp(0).sqrt())
    assert calls == [1]
    torch.testing.assert_close(values(tio.Lambda(seeded)), data + np.random.RandomState(0).rand())


def test_monais_random_steps_are_refused_also_inside_a_function():
    monai = pytest.importorskip("monai.transforms")
    with pytest.raises(ArgumentError, match="RandFlipd is random"):
        values(monai.Compose([monai.ScaleIntensityd("image"), monai.RandFlipd("image")]))
    shift = monai.Compose([monai.ScaleIntensity(), monai.RandShiftIntensity(500, prob=1)])
    with pytest.raises(SubjectError, match="Lambda is random"):
        values(tio.Lambda(lambda data: shift(data).as_tensor()))
    assert torch.equal(values(monai.Compose([monai.Flipd("image"), monai.RandFlipd("image", 0)])), scan().image.data)


MOVING = {
    "flip": tio.Lambda(lambda data: data.flip(1) * 2),
    "permute": tio.Lambda(lambda data: data.permute(0, 2, 1, 3)),
    "roll": tio.Lambda(lambda data: data.roll(1, 2)),
    "crop": tio.Lambda(lambda data: data[:, 3:]),
    "subsample": tio.Lambda(lambda data: data[:, ::2, ::2]),
    "rotate": on_array(lambda data: ndimage.rotate(data, 30, reshape=False, order=1)),
    "among others": tio.Compose([tio.Resample(1.3), tio.Lambda(lambda data: data.flip(3)), tio.ZNormalization()]),
}


@pytest.mark.parametrize("kind", MOVING)
def test_a_step_that_leaves_the_affine_behind_is_refused(kind):
    with pytest.raises(SubjectError, match=r"After Lambda, the voxels of 'image' are not where its affine says"):
        values(MOVING[kind], scan((16, 15, 14)))


def test_it_is_refused_from_the_cache_too_and_may_be_allowed(tmp_path):
    flip = cacheable(tio.Lambda(lambda data: data.flip(1)), 1)
    assert torch.equal(values(flip, cache_dir=tmp_path, allow=["orientation"]), scan().image.data.flip(1))
    with pytest.raises(SubjectError, match="not where its affine says"):
        values(flip, cache_dir=tmp_path)


def test_monais_transposition_is_refused_by_name():
    with pytest.raises(SubjectError, match="After Transposed"):
        values(pytest.importorskip("monai.transforms").Transposed("image", (0, 3, 2, 1)))


FILTERS = {
    "window": lambda data: data.clip(0, 1),
    "blur": lambda data: ndimage.gaussian_filter(data, 2),
    "edges": lambda data: ndimage.sobel(data),
    "median": lambda data: ndimage.median_filter(data, 3),
    "mask": lambda data: ndimage.gaussian_filter(data, 1) > 0,
}


@pytest.mark.parametrize("kind", FILTERS)
def test_a_filter_is_served(kind):
    step = on_array(FILTERS[kind])
    assert torch.equal(values(step), step(scan()).image.data)


def test_a_resampling_whose_affine_is_off_by_under_half_a_voxel_is_served():
    def halve(subject):
        data = torch.nn.functional.avg_pool3d(subject.image.data, 2)
        return tio.Subject(image=tio.ScalarImage(tensor=data, affine=np.diag([2, 2, 2, 1])))

    subject = scan((16, 16, 16))
    assert torch.equal(values(halve, subject)[:, ::2, ::2, ::2], halve(subject).image.data)


def test_a_step_that_moves_the_voxels_with_their_affine_is_served():
    def flip(subject):
        affine = subject.image.affine @ [[-1, 0, 0, 12], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
        return tio.Subject(image=tio.ScalarImage(tensor=subject.image.data.flip(1), affine=affine))

    assert torch.equal(values(flip), scan().image.data)

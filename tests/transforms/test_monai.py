"""MONAI's dictionary transforms give in a queue what they give in MONAI."""

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import SHAPE, make_queue, stream

import patchq
from patchq import ArgumentError, ForegroundSampler, SubjectError, SubjectsLoader, cacheable, predict

monai = pytest.importorskip("monai")
T = monai.transforms
BOTH = ["image", "label"]


def usual(**options):
    steps = [
        T.LoadImaged(BOTH),
        T.EnsureChannelFirstd(BOTH, channel_dim="no_channel"),
        T.ScaleIntensityRanged("image", -175, 250, 0, 1),
        T.CropForegroundd(BOTH, "label"),
        T.CenterSpatialCropd(BOTH, 9),
        T.Orientationd(BOTH, "LPS", labels=None),
        T.Spacingd(BOTH, (1.2, 1.3, 2), mode=("bilinear", "nearest")),
    ]
    return T.Compose(steps, overrides={"label": {"mode": "nearest"}}, **options)


def whole_patch(subjects, transform, shape, **options):
    return make_queue(subjects, 1, 1, tio.UniformSampler(shape), transform, **options)[0]


@pytest.mark.parametrize(
    "wrap", [lambda one: one, lambda one: tio.Compose([one, tio.Clamp(-1e9)], p=1 - 1e-9)], ids=["bare", "inside"]
)
@pytest.mark.parametrize("lazy", [False, True])
def test_a_usual_pipeline_gives_monais_voxels_and_affine(subjects, lazy, wrap):
    expected = usual(lazy=lazy)({name: subjects[1][name].path for name in BOTH})
    patch = whole_patch(subjects[1:2], wrap(usual(lazy=lazy)), expected["image"].shape[1:])
    for name in BOTH:
        assert type(patch[name]) is type(subjects[1][name]) and type(patch[name].data) is torch.Tensor
        assert torch.allclose(patch[name].data.float(), expected[name].as_tensor(), atol=1e-4)
        assert np.allclose(patch[name].affine, expected[name].affine, atol=1e-5)


def test_a_lazy_pipeline_that_blurs_the_label_is_refused(subjects):
    lazy = T.Compose([T.Spacingd(BOTH, 1.3, mode=("bilinear", "nearest"))], lazy=True)  # MONAI then ignores the modes.
    with pytest.raises(SubjectError, match=r"fractions between the classes.*overrides"):
        whole_patch(subjects[1:2], lazy, 4)


def test_it_is_cached_when_it_is_marked(subjects, folder):
    transform = tio.Compose([cacheable(usual(), 1), T.RandFlipd(BOTH, 0.5)])
    assert stream(make_queue(subjects, transform=transform, seed=0), 2) == stream(
        queue := make_queue(subjects, transform=transform, seed=0, cache_dir=folder), 2
    )
    assert queue.stats.to_dict()["cache_hits"] == 3
    assert [row.where for row in queue.explain()] == ["cached", "volume, in TorchIO"]


def moves():
    return T.Compose([
        T.EnsureTyped(BOTH, track_meta=False),
        T.RandFlipd(BOTH, 0.5, 0),
        T.OneOf([T.RandRotate90d(BOTH, 1), T.RandAxisFlipd(BOTH, 1)]),
        T.ToNumpyd(BOTH),
    ])  # fmt: skip


@pytest.mark.parametrize("place", ["transform", "patch_transform"])
@pytest.mark.parametrize("make", [moves, lambda: T.RandRotate90d(BOTH, 0.7)], ids=["Compose", "one step"])
def test_image_and_label_move_together_and_the_affine_stays_true(subjects, place, make, workers):
    subject, turns = subjects[0], set()
    options = {place: make(), "seed": 0, "sampler": tio.UniformSampler(6)}
    for patch in make_queue([subject] * 12, 4, 1, num_workers=workers, **options):
        to_scan = np.linalg.solve(subject.image.affine, patch.image.affine)
        places = (to_scan[:3, :3] @ np.indices((6, 6, 6)).reshape(3, -1) + to_scan[:3, 3:]).round().astype(int)
        assert all(np.array_equal(patch[name].numpy().ravel(), subject[name].numpy()[(0, *places)]) for name in BOTH)
        turns.add(to_scan[:3, :3].round().astype(int).tobytes())
    assert len(turns) > 2
    assert stream(make_queue(subjects, **options)) == stream(make_queue(subjects, num_workers=workers, **options))


def test_new_keys_become_images_of_their_sources_kind(subjects):
    copies = T.Compose(
        [T.CopyItemsd(BOTH, names=["view", "other"]), T.ShiftIntensityd("view", 1), T.DeleteItemsd("label")]
    )
    patch = make_queue(subjects, patch_transform=copies)[0]
    assert (type(patch["view"]), type(patch["other"]), "label" in patch) == (tio.ScalarImage, tio.LabelMap, False)
    batch = next(iter(SubjectsLoader(make_queue(subjects, patch_transform=copies), batch_size=2)))
    assert torch.equal(batch["view"][tio.DATA], batch["image"][tio.DATA] + 1)


def test_predict_finds_the_way_back(subjects):
    transform = T.Compose([T.Orientationd(BOTH, "LPS", labels=None), T.Spacingd(BOTH, (1, 0.75, 1), mode="nearest")])
    dataset = tio.SubjectsDataset(subjects[:1], transform)
    ((_, found),) = predict(lambda x: x, dataset, 8, image_name="label", output="values", progress=False)
    assert found.spatial_shape == SHAPE and np.allclose(found.affine, subjects[0].label.affine)
    assert torch.equal(found.data.round(), subjects[0].label.data.float())


def test_a_compose_of_torchios_transforms_still_gets_the_subject(subjects):
    patch = whole_patch(subjects[:1], T.Compose([tio.Flip(0)]), SHAPE)
    assert torch.equal(patch.image.data, subjects[0].image.data.flip(1))


def test_a_dataset_or_a_cropper_gets_an_error_that_shows_the_way(subjects):
    cropper = T.RandCropByPosNegLabeld(BOTH, "label", 4, num_samples=2)
    for options in ({"sampler": cropper}, {"transform": T.Compose([usual(), cropper])}, {"patch_transform": cropper}):
        with pytest.raises(ArgumentError, match=r"RandCropByPosNegLabeld.*ForegroundSampler.*samples_per_volume"):
            make_queue(subjects, **options)
    dataset = monai.data.CacheDataset(
        [{"image": one.image.path} for one in subjects], T.LoadImaged("image"), progress=False
    )
    with pytest.raises(ArgumentError, match=r"MONAI's CacheDataset.*load_subjects"):
        patchq.Queue(dataset, 4, 1, ForegroundSampler(4))
    assert len(list(patchq.Queue(monai.data.Dataset(subjects), 4, 1, ForegroundSampler(4)))) == 3


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (T.RandFlip(1), "Use dictionary transforms"),
        (T.SqueezeDimd("image"), "adds or drops an axis"),
        (T.Lambdad("image", lambda x: np.zeros((1, 2, 2, 2)), track_meta=False), "drops its affine"),
        (T.Flipd(BOTH, lazy=True), "lazy steps"),
    ],
)
def test_a_step_whose_result_would_be_wrong_is_named(subjects, step, message):
    with pytest.raises(SubjectError, match=message):
        make_queue(subjects, patch_transform=step)[0]


def test_a_random_spatial_step_in_a_lambda_is_refused_and_an_intensity_step_is_not(subjects):
    flip, shift = T.RandFlip(0.5), T.RandShiftIntensity((2, 2), prob=1)
    with pytest.raises(SubjectError, match=r"Lambda calls MONAI's RandFlip.*dictionary form"):
        whole_patch(subjects[:1], tio.Lambda(lambda data: flip(data).as_tensor()), SHAPE)
    patch = whole_patch(subjects[:1], tio.Lambda(lambda data: shift(data).as_tensor(), [tio.INTENSITY]), SHAPE)
    assert torch.equal(patch.image.data, subjects[0].image.data + 2)

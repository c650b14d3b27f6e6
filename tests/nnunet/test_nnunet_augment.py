"""`Augment` in a queue. These tests need no nnU-Net."""

import pickle

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import make_queue, make_subjects, python, stream

import patchq
from patchq.nnunet import Augment, draws

INTENSITY = ("NOISE", "BLUR", "BRIGHTNESS", "CONTRAST", "LOW_RESOLUTION", "INVERTED_GAMMA", "GAMMA")


@pytest.fixture
def only_warps(monkeypatch):
    for name in INTENSITY:
        monkeypatch.setattr(draws, name, getattr(draws, name)._replace(chance=0))
    monkeypatch.setattr(draws, "ROTATION_CHANCE", 1)


def with_places(shape):
    """Each voxel of the image holds its own indices, and the label is their sum over 8."""
    places = torch.from_numpy(np.indices(shape)).float()
    return tio.Subject(image=tio.ScalarImage(tensor=places), label=tio.LabelMap(tensor=(places[:1] // 8).byte()))


@pytest.mark.usefixtures("only_warps")
@pytest.mark.parametrize(
    ("size", "fixed_axis"), [((8, 8, 8), None), ((3, 12, 12), 0), ((12, 12, 3), 2), ((9, 1, 9), 1)]
)
def test_it_turns_about_the_patchs_centre_and_sees_the_volume_around_it(size, fixed_axis):
    subject, middle = with_places((48, 48, 48)), torch.zeros(1, 48, 48, 48)
    middle[0, 20:28, 20:28, 20:28] = 1
    subject.add_image(tio.LabelMap(tensor=middle), "middle")
    queue = make_queue([subject], 4, 30, tio.LabelSampler(size, "middle"), patch_transform=Augment(mirror=()))
    beyond = 0
    for patch in queue:
        places, (low, high) = patch["image"].data, patch["location"].reshape(2, 3)
        assert places.mean((1, 2, 3)).tolist() == pytest.approx(((low + high - 1) / 2).tolist(), abs=1e-3)
        steps = torch.stack([places.diff(dim=1 + axis).flatten(1) for axis in range(3) if size[axis] > 1][:1])
        assert steps.std(2).max() < 1e-4  # A border of padding would break the even steps.
        beyond += bool((places.amax((1, 2, 3)) > high).any())
        is_clear = (places[0] % 8 - 7.5).abs() > 0.01
        assert torch.equal(patch["label"].data[0][is_clear], (places[0].round() // 8).byte()[is_clear])
        if fixed_axis is not None:
            slices = places[fixed_axis].movedim(fixed_axis, 0).flatten(1)
            assert torch.allclose(slices, torch.arange(low[fixed_axis], high[fixed_axis]).float()[:, None], atol=1e-4)
    assert beyond > 10


def test_the_stream_follows_the_seed_alone(subjects, workers, folder, compression):
    def patches(seed, **options):
        return stream(make_queue(subjects, samples_per_volume=12, patch_transform=Augment(), seed=seed, **options), 2)

    assert patches(1) == patches(1, num_workers=workers, cache_dir=folder, cache_compression=compression) != patches(2)


def test_it_reads_a_store_as_it_reads_memory(tmp_path):
    subject = with_places((20, 22, 24))
    for name in ("image", "label"):
        np.save(tmp_path / f"{name}.npy", subject[name].numpy())
    stored = tio.Subject(
        {name: type(subject[name])(tmp_path / f"{name}.npy", reader=patchq.ArrayReader()) for name in subject}
    )
    queues = [make_queue([one], 4, 40, patch_transform=Augment(), seed=0) for one in (subject, stored)]
    for one, other in zip(*queues, strict=True):
        assert torch.equal(one["image"].data, other["image"].data) and torch.equal(
            one["label"].data, other["label"].data
        )


@pytest.mark.parametrize(("mirror", "axes"), [((), []), ((1, 2), [1, 2]), ("IS", [2]), (0, [0])])
def test_only_the_chosen_axes_are_mirrored(mirror, axes, only_warps, monkeypatch):
    monkeypatch.setattr(draws, "ROTATION_CHANCE", 0)
    results = [Augment(mirror=mirror)(with_places((9, 9, 9)))["image"].data for _ in range(30)]
    assert [a for a in range(3) if any(one[a].diff(dim=a)[4, 4, 4] < 0 for one in results)] == axes


def test_keep_zeros_holds_only_the_voxels_that_are_zero_in_every_channel(monkeypatch):
    monkeypatch.setattr(draws, "NOISE", draws.NOISE._replace(chance=1))
    data = torch.ones(2, 30, 30, 30)
    data[:, :15] = data[1, 15:] = 0
    subject = tio.Subject(image=tio.ScalarImage(tensor=data), inside=tio.LabelMap(tensor=data[:1].bool()))
    for keeps in (True, False):
        for patch in make_queue([subject], 4, 30, tio.UniformSampler(16), patch_transform=Augment(keep_zeros=keeps)):
            assert torch.equal(patch["image"].data[1] != 0, patch["inside"].data[0] | (not keeps))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float64])
def test_images_become_float32_and_labels_keep_their_dtype(dtype, only_warps):
    places = with_places((9, 9, 9))["image"].data
    results = []
    for kind in (dtype, torch.float32):
        subject = tio.Subject(image=tio.ScalarImage(tensor=places.to(kind)), label=tio.LabelMap(tensor=places.to(kind)))
        results += make_queue([subject], 1, 1, patch_transform=Augment(), seed=0)
        assert torch.equal(subject["image"].data.float(), places)
    assert (results[0]["image"].data.dtype, results[0]["label"].data.dtype) == (torch.float32, dtype)
    assert all(torch.equal(results[0][name].data.float(), results[1][name].data) for name in ("image", "label"))


@pytest.mark.usefixtures("only_warps")
def test_it_sees_the_padding_of_a_small_volume():
    subject = tio.Subject(
        image=tio.ScalarImage(tensor=torch.full((1, 6, 6, 6), 5.0)), label=with_places((6, 6, 6))["label"]
    )
    for patch in make_queue([subject], 2, 5, patchq.ForegroundSampler(20, pad_value=-3), patch_transform=Augment()):
        assert patch["image"].data[0, 10, 10, 10] == pytest.approx(5) and patch["image"].data[
            0, 10, 10, 3
        ] == pytest.approx(-3)


def test_it_composes_and_shows_in_explain_stats_and_plot(subjects):
    both = tio.Compose([pickle.loads(pickle.dumps(Augment())), tio.Lambda(torch.neg, types_to_apply=[tio.INTENSITY])])
    queue, alone = (make_queue(subjects, patch_transform=one, seed=0) for one in (both, tio.Compose([Augment()])))
    assert all(torch.equal(one["image"].data, -other["image"].data) for one, other in zip(queue, alone, strict=True))
    assert [row[:2] for row in queue.explain()] == [("Augment", "fused"), ("Lambda", "bare patch")]
    assert "Augment" in str(queue.stats)
    pytest.importorskip("matplotlib")
    assert queue.plot().axes


@pytest.mark.parametrize(
    "steps", [(tio.RandomFlip(), Augment()), (Augment(), tio.RandomAffine())], ids=["late", "early"]
)
def test_a_second_spatial_step_is_told_that_it_sees_the_bare_patch(steps):
    with pytest.warns(UserWarning, match="Augment must be the first and only spatial step"):
        queue = make_queue(make_subjects(2), patch_transform=tio.Compose(steps))
        assert len(list(queue)) == 6
    assert [row.where for row in queue.explain()] == ["fused", "bare patch"]


@pytest.mark.parametrize("options", [{"mirror": (3,)}, {"mirror": "up"}, {"keep_zeros": "no"}])
def test_wrong_arguments_are_refused(options):
    with pytest.raises(patchq.ArgumentError, match=next(iter(options))):
        Augment(**options)


@pytest.mark.slow
def test_the_transforms_and_the_command_need_no_nnunet():
    code = "import sys; sys.modules['nnunetv2'] = None; import patchq.nnunet, patchq.cli; patchq.cli.app(['nnunet'])"
    assert python("-c", code).strip() == str(patchq.nnunet.__path__[0]) + "/external"

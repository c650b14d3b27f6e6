"""The fast paths against TorchIO's own samplers."""

from collections import Counter

import numpy as np
import pytest
import torch
import torchio as tio
from centres import assert_follows, lesions, starts
from helpers import AFFINE, frozen, make_queue, make_subjects, stream

from patchq import ArgumentError, ForegroundSampler, SubjectError, World
from patchq.core.voxels import ArrayVoxels
from patchq.patches.sampling.centres import Labelled


def weighted_subject():
    rng, shape = np.random.default_rng(0), (7, 8, 6)
    return tio.Subject(
        label=tio.LabelMap(tensor=rng.choice(4, (1, *shape), p=[0.5, 0.3, 0.15, 0.05]).astype(np.uint8)),
        soft=tio.LabelMap(tensor=rng.integers(0, 3, (3, *shape)).astype(np.float32)),
        weights=tio.ScalarImage(tensor=rng.integers(0, 4, (2, *shape)).astype(np.float32) / 3),
    )


SAMPLERS = {
    "uniform": tio.UniformSampler,
    "weighted": lambda size: tio.WeightedSampler(size, "weights"),
    "label": tio.LabelSampler,
    "label channel 0": lambda size: tio.LabelSampler(size, "soft"),
    "classes": lambda size: tio.LabelSampler(size, "label", {0: 1, 2: 3, 1: 0, 9: 5}),
    "channels": lambda size: tio.LabelSampler(size, "soft", {0: 1, 2: 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("size", [(3, 5, 3), (4, 4, 2), (4, 5, 1)], ids=["odd", "even", "2D"])
@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
def test_centres_follow_torchios_probability_map(make, size):
    subject, sampler = weighted_subject(), make(size)
    expected = sampler.get_probability_map(subject)[0].numpy().astype(float)
    tio.WeightedSampler.clear_probability_borders(expected, sampler.patch_size)
    assert_follows(starts(subject, sampler, 3000) + np.array(size) // 2, expected)


def test_centres_are_uniform_over_a_large_plane():
    label = (np.random.default_rng(0).random((1, 1, 150, 170)) < 0.004).astype(np.uint8)
    assert_follows(starts(tio.Subject(label=tio.LabelMap(tensor=label)), tio.LabelSampler(1), 3000), label[0] * 1.0)


class Patient(tio.Subject):
    pass


class Scan(tio.ScalarImage):
    pass


@pytest.mark.parametrize("sampler", [tio.UniformSampler((4, 3, 5)), tio.LabelSampler(3)])
def test_a_patch_is_what_torchios_crop_gives(tmp_path, sampler, workers):
    (plain,) = make_subjects(1, tmp_path)
    label = tio.LabelMap(plain.label.path, note="extra")
    subject = Patient(age=61.5, image=Scan(plain.image.path), name="x", label=label, tags=["a"])
    dataset = tio.SubjectsDataset([subject], tio.Compose([tio.ToCanonical(), tio.ZNormalization()]))
    for patch in make_queue(dataset, sampler=sampler, num_workers=workers):
        expected = sampler.crop(dataset[0], patch["location"][:3].tolist(), sampler.patch_size)
        for name in ("image", "label"):
            assert frozen(dict(sorted(patch[name].items()))) == frozen(dict(sorted(expected[name].items())))
            assert (type(patch[name]), patch[name].path) == (type(expected[name]), expected[name].path)
        assert list(patch.image) == ["data", "affine", "path", "stem", "type"]
        assert (type(patch), list(patch), patch.age, patch.tags) == (Patient, list(expected), 61.5, ["a"])
        assert patch.applied_transforms == expected.applied_transforms
        assert frozen(patch.location) == frozen(expected["location"])


class Corner(tio.UniformSampler):
    def _generate_patches(self, subject, num_patches=None):
        while True:
            yield self.extract_patch(subject, (int(np.random.randint(3)), 0, 0))


def test_a_subclass_keeps_its_own_behaviour_and_is_seeded():
    assert {tuple(p["location"][1:3].tolist()) for p in make_queue(sampler=Corner(4))} == {(0, 0)}
    assert stream(make_queue(sampler=Corner(4))) == stream(make_queue(sampler=Corner(4), num_workers=2))


def test_a_grid_is_served_whole_across_ranks_and_cannot_be_overdrawn(workers):
    subjects = make_subjects(1)
    grid = tio.GridSampler(subjects[0], 6)
    ranks = [make_queue(subjects, 2, len(grid), grid, shard=World(r, 3), num_workers=workers) for r in range(3)]
    assert {tuple(p["location"].tolist()) for rank in ranks for p in rank} == set(map(tuple, grid.locations.tolist()))
    with pytest.raises(SubjectError, match="gave 8 patches, and 9 were asked for"):
        list(make_queue(subjects, 2, 9, grid, num_workers=workers))


class OwnGrid(tio.GridSampler):
    """It is called as it is."""


@pytest.mark.parametrize(("size", "overlap", "count"), [(6, 0, 8), ((6, 5, 10), (2, 2, 0), 9), (4, 2, 7)])
@pytest.mark.parametrize("shard", [None, World(1, 5)])
def test_a_grid_gives_the_patches_of_torchios_own_code(size, overlap, count, shard):
    subjects = make_subjects(2)
    ours, theirs = (kind(subjects[0], size, overlap) for kind in (tio.GridSampler, OwnGrid))
    queues = (make_queue(subjects, 5, count, sampler, tio.RandomFlip(), shard=shard) for sampler in (ours, theirs))
    assert stream(next(queues), 2) == stream(next(queues), 2)


def changed(tmp_path, change):
    subjects = make_subjects(1, tmp_path)
    return tio.SubjectsDataset(subjects, change)


def set_weight(value):
    def change(subject):
        subject.image.data[0, 5, 5, 5] = value
        return subject

    return change


def move_label(subject):
    subject.label.affine[0, 3] += 0.0003
    return subject


@pytest.mark.parametrize(
    ("sampler", "change", "kind", "message"),
    [
        (tio.UniformSampler(11), None, RuntimeError, "12×11×10, smaller than the 11×11×11 patch.*ForegroundSampler"),
        (tio.LabelSampler(4), tio.RemapLabels({1: 0, 2: 0}), RuntimeError, "empty.*ForegroundSampler"),
        (tio.LabelSampler(4, "mask"), None, KeyError, "needs the image 'mask'"),
        (tio.WeightedSampler(4, "image"), set_weight(-1), ValueError, "negative"),
        (tio.WeightedSampler(4, "image"), set_weight(float("nan")), ValueError, "NaN"),
        (tio.UniformSampler(4), move_label, RuntimeError, r"0\.0003 mm apart.*tio\.CopyAffine"),
        (Corner(4), move_label, RuntimeError, r"0\.0003 mm apart.*tio\.CopyAffine"),
    ],
)
def test_a_subject_that_cannot_be_sampled_is_named_with_the_fix(tmp_path, sampler, change, kind, message, workers):
    with pytest.raises(kind, match=rf"Subject 0 \(.*image_0.nii.gz.*\) on rank 0: .*{message}") as caught:
        list(make_queue(changed(tmp_path, change), sampler=sampler, num_workers=workers))
    assert isinstance(caught.value, SubjectError)


@pytest.mark.parametrize("form", ["classes", "float", "one-hot", "regions", "direct"])
@pytest.mark.parametrize("share", [0.33, 1])
def test_foreground_picks_classes_evenly_and_the_rest_uniformly(form, share):
    label, size = lesions(), np.array([4, 3, 2])
    room = np.array(label.shape[1:]) - size
    expected = np.full(room + 1, (1 - share) / np.prod(room + 1))
    for value in (1, 7, 300):
        for centre in (centres := np.argwhere(label[0] == value)):
            expected[tuple(np.clip(centre - size // 2, 0, room))] += share / 3 / len(centres)
    channels = np.concatenate([label == value for value in (0, 1, 7, 300)]).astype(np.uint8)
    data = {"float": label.astype(np.float32), "one-hot": channels, "regions": channels[1:]}.get(form, label)
    subject = tio.Subject(label=tio.LabelMap(tensor=data))
    sampler = ForegroundSampler(size.tolist(), foreground=share)
    if form == "direct":
        assert_follows(np.array([patch["location"][:3].tolist() for patch in sampler(subject, 3000)]), expected)
    else:
        assert_follows(starts(subject, sampler, 3000), expected)


def test_foreground_is_uniform_on_an_empty_label():
    subject = tio.Subject(label=tio.LabelMap(tensor=0 * lesions()))
    assert_follows(starts(subject, ForegroundSampler(5, foreground=1), 1500), np.ones((5, 4, 3)))


def test_foreground_pads_a_small_volume_as_torchio_would(workers):
    subjects = make_subjects(1)
    padded = tio.Pad((0, 0, 0, 1, 2, 3))(subjects[0])
    seen = Counter()
    for patch in make_queue(subjects, 4, 20, ForegroundSampler((4, 12, 15)), num_workers=workers):
        i = int(patch["location"][0])
        seen[i] += 1
        assert patch["location"].tolist() == [i, 0, -2, i + 4, 12, 13]
        assert torch.equal(patch.image.data, padded.image.data[:, i : i + 4])
        assert np.allclose(patch.label.affine[:, 3], AFFINE @ [i, 0, -2, 1])
        assert torch.equal(patch.get_composed_history()(subjects[0]).image.data, patch.image.data)
    assert len(seen) > 3


def test_foreground_works_in_torchios_own_queue_and_checks_its_share():
    queue = tio.Queue(tio.SubjectsDataset(make_subjects(2)), 4, 2, ForegroundSampler(16))
    assert queue[0].spatial_shape == (16, 16, 16)
    with pytest.raises(ArgumentError, match="share from 0 to 1"):
        ForegroundSampler(4, foreground=33)


@pytest.mark.parametrize("density", [0.001, 0.5, 1])
def test_a_large_planes_voxels_are_drawn_in_their_flat_order(density):
    label = np.random.default_rng(0).random((1, 1, 310, 170)) < density
    rule, voxels = Labelled((1, 1, 1), None), np.argwhere(label[0])
    index = rule.index(torch.from_numpy(label))
    for n in np.linspace(0, len(voxels) - 1, 50).astype(int):
        assert rule.place(
            ArrayVoxels(label, torch.from_numpy(label).dtype), index, [0, 0, (n + 0.5) / len(voxels)]
        ) == tuple(voxels[n])

"""A dataset's last steps, computed only where the patches lie."""

import numpy as np
import pytest
import torchio as tio
from augmentations import ROUNDED, SUBJECTS, USUAL, assert_history_replays, has_fast_forms, pipelines, subject_of
from helpers import SHARED, frozen, make_queue, needs_scans, stream
from hypothesis import given, settings
from hypothesis import strategies as st

from patchq import SubjectError, SubjectsLoader
from patchq.transforms.kernels import deferred, resample

pytestmark = [has_fast_forms, pytest.mark.filterwarnings("ignore:The maximum displacement")]

TRAILING = [
    *(tio.RandomFlip((0, 1, 2)), tio.RandomFlip((0, 2), exclude=["label"]), tio.RandomAffine(0.2, 25, 2)),
    *(tio.RandomAffine(include=["image"], default_pad_value="otsu"), ROUNDED[5], tio.RandomNoise(3, 2)),
    *(tio.RandomGamma(), tio.RandomBiasField(), tio.OneHot(), tio.ZNormalization("label"), tio.RandomBlur()),
]
SIZE = (3, 4, 1)


def patches_with(smallest_box, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deferred, "_SMALLEST_BOX", smallest_box)
        try:
            return list(make_queue(*arguments))
        except SubjectError as error:
            return str(error)


@pytest.mark.slow
@settings(max_examples=100)
@given(pipelines(TRAILING), SUBJECTS, st.sampled_from([tio.UniformSampler, tio.LabelSampler, tio.WeightedSampler]))
def test_a_box_has_the_values_of_the_whole_volume(transform, subject, kind):
    size = np.minimum(SIZE, subject.spatial_shape)
    sampler = kind(size, "label") if kind is tio.WeightedSampler else kind(size)
    boxed, whole = (patches_with(smallest, [subject], 3, 3, sampler, transform) for smallest in (1, 10**9))
    if isinstance(whole, str):
        assert boxed == whole
        return
    for ours, theirs in zip(boxed, whole, strict=True):
        assert frozen([ours.location, ours.applied_transforms]) == frozen([theirs.location, theirs.applied_transforms])
        for name, image in theirs.get_images_dict(intensity_only=False).items():
            assert (ours[name].shape, ours[name].data.dtype) == (image.shape, image.data.dtype)
            assert np.allclose(ours[name].numpy(), image.numpy(), rtol=1e-5, atol=1e-5), name


# TorchIO fails to flip an axis of one voxel alone.
FLIPS = [tio.RandomFlip(1), tio.RandomFlip((0, 1, 2), flip_probability=1)]


@settings(max_examples=25)
@given(st.permutations([*FLIPS, *USUAL[1:4], ROUNDED[6], tio.RandomGamma()]), SUBJECTS)
def test_a_boxs_history_replays_in_torchio_on_the_whole_volume(steps, subject):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deferred, "_SMALLEST_BOX", 1)
        sampler = tio.UniformSampler(np.minimum(8, subject.spatial_shape))
        assert_history_replays(subject, tio.Compose([tio.ZNormalization(), *steps]), sampler)


@pytest.fixture
def resampled(monkeypatch):
    """The size of each box that is resampled, and for how many images."""
    calls, original = [], resample.resample

    def noting(mapping, sources, box, flips):
        calls.append((box.size, len(sources)))
        return original(mapping, sources, box, flips)

    monkeypatch.setattr(resample, "resample", noting)
    return calls


WHOLE, PATCH = (70, 60, 50), (8, 8, 8)
TAIL = [tio.RandomFlip((0, 1, 2)), tio.RandomAffine(), tio.RandomGamma()]


@pytest.mark.parametrize(
    ("count", "sampler", "steps", "expected"),
    [
        (2, tio.UniformSampler(8), TAIL, [(PATCH, 2)] * 2),
        (2, tio.LabelSampler(8), TAIL, [(WHOLE, 1), (PATCH, 1), (PATCH, 1)]),
        (9, tio.UniformSampler(8), TAIL, [(WHOLE, 2)]),
        (2, tio.UniformSampler(8), [*TAIL, lambda subject: subject], [(WHOLE, 2)]),
    ],
    ids=["uniform", "label", "many patches", "a user's step"],
)
def test_only_what_the_patches_need_is_resampled(resampled, count, sampler, steps, expected):
    list(make_queue([subject_of(0, shape=WHOLE)], count, count, sampler, tio.Compose(steps)))
    assert resampled == expected


def test_boxes_depend_on_neither_the_cache_nor_the_workers_nor_a_resume(tmp_path):
    def queue(**options):
        subjects = [subject_of(seed, shape=WHOLE) for seed in range(3)]
        transform = tio.Compose([tio.ZNormalization(), *TAIL, tio.RandomNoise(), tio.OneHot()])
        return make_queue(subjects, 2, 3, tio.UniformSampler(8), transform, **options)

    assert stream(queue(cache_dir=tmp_path, num_workers=2), 2) == stream(queue(), 2)
    expected, stopped = list(queue()), queue()
    for _ in zip(range(4), stopped, strict=False):
        pass
    (resumed := queue()).load_state_dict(stopped.state_dict())
    assert frozen(list(resumed)) == frozen(expected[4:])
    assert frozen(next(iter(SubjectsLoader(queue(), 2)))["label"]["data"][1]) == frozen(expected[1].label.data)
    assert queue().get_max_memory() >= 2 * sum(image.data.nbytes for image in expected[0].get_images(False))
    assert len(queue().plot(2).axes) == 4


@pytest.mark.slow
@needs_scans
@pytest.mark.parametrize("sampler", [tio.UniformSampler(16), tio.LabelSampler(16)], ids=["uniform", "label"])
def test_a_real_cts_boxes_replay(resampled, sampler):
    subject = tio.Subject(ct=tio.ScalarImage(SHARED / "ct/ct.nii.gz"), label=tio.LabelMap(SHARED / "ct/label.nii.gz"))
    assert_history_replays(subject, tio.Compose([tio.Clamp(-500, 900), tio.ZNormalization(), *USUAL[:4]]), sampler)
    assert resampled[-1][0] == (16, 16, 16)

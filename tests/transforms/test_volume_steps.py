"""A dataset's transform through the fast forms, against TorchIO's own run of it."""

import copy
import platform
import warnings

import numpy as np
import pytest
import torch
import torchio as tio
from augmentations import (
    BUILT_FROM_PARTS,
    ROUNDED,
    SUBJECTS,
    USUAL,
    assert_history_replays,
    has_fast_forms,
    pipelines,
    subject_of,
)
from helpers import SHARED, frozen, make_queue, make_subjects, needs_scans, stream
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from patchq.transforms.step_runner import StepRunner

pytestmark = pytest.mark.filterwarnings("ignore:The maximum displacement")


def outcome(run, subject, seed):
    """The result or the error, the warnings, and where the generator was left."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = run(copy.deepcopy(subject))
        except Exception as error:
            return repr(error), None, None
    return result, {str(one.message) for one in caught if one.category is RuntimeWarning}, frozen(torch.get_rng_state())


def both(step, subject, seed=0):
    def fast(own):
        (run := StepRunner(own)).apply(step)
        return run.subject()

    (ours, *our_rest), (theirs, *their_rest) = outcome(fast, subject, seed), outcome(step, subject, seed)
    if isinstance(theirs, str) and "negative" in theirs and "stride" in theirs:
        reject()  # TorchIO fails to flip an axis of one voxel alone, and the fast form need not.
    assert our_rest == their_rest
    return ours, theirs


def assert_agree(ours, theirs):
    if isinstance(theirs, str):
        assert ours == theirs
        return
    assert list(ours) == list(theirs) and frozen(ours.applied_transforms) == frozen(theirs.applied_transforms)
    for name, image in theirs.get_images_dict(intensity_only=False).items():
        assert frozen({**ours[name], "data": ours[name].data.dtype}) == frozen({**image, "data": image.data.dtype})
        scale = float(np.nan_to_num(image.numpy(), posinf=0).max())
        close = np.isclose(ours[name].numpy(), image.numpy(), rtol=1e-4, atol=2e-5 * abs(scale), equal_nan=True)
        assert (~close).sum() <= 0.001 * close.size, name  # A point may fall on either side of an edge.


LANDMARKS = np.linspace(0, 10, 13) ** 2
EXACT = [
    *(tio.ZNormalization(mask) for mask in (None, tio.ZNormalization.mean, "label", "Left", 2)),
    *(tio.RescaleIntensity(), tio.RescaleIntensity((-1, 3.3)), tio.RescaleIntensity(percentiles=(1, 99))),
    *(tio.OneHot(), tio.OneHot(7), tio.OneHot(300), tio.OneHot(3), tio.Clamp(10, 60), tio.ToCanonical()),
    *(tio.CropOrPad(11), tio.Resample(1.3), tio.Flip((0, 2)), tio.Affine(1.1, 5, 0), tio.Gamma(1.2)),
    *(tio.RandomFlip((0, 1, 2)), tio.RandomFlip(("LR", "IS"), exclude=["label"]), tio.RandomFlip((0, "AP"))),
    tio.ZNormalization(keep={"image": "raw"}),
    *(tio.HistogramStandardization({name: LANDMARKS}) for name in ("image", "other")),
    tio.HistogramStandardization({"image": LANDMARKS.astype(np.float32)}, "label"),
]


@pytest.mark.slow
@settings(max_examples=300)
@given(pipelines(EXACT), SUBJECTS, st.integers(0, 10**6))
def test_deterministic_steps_and_flips_are_bit_identical_to_torchio(step, subject, seed):
    ours, theirs = both(step, subject, seed)
    assert frozen(ours) == frozen(theirs)


REGRIDDING = [
    *(tio.Resample(spacing) for spacing in (1, 2, 0.5, (0.8, 1.7, 3), 100, "image", "absent")),
    *(tio.Resample(1.5, "nearest", "linear"), tio.Resample(0.9, scalars_only=True), tio.Resample(2, "bspline")),
    *(tio.Resample(((9, 20, 9), np.diag([2, -1, 1.5, 1]))), tio.Resample(1.4, exclude=["image"])),
    *(
        tio.Resize((8, 20, 5)),
        tio.Resize(7, "nearest"),
        tio.RandomAnisotropy(),
        tio.RandomAnisotropy(0, 2, "linear", False),
    ),
    *(
        tio.EnsureShapeMultiple(4),
        tio.EnsureShapeMultiple(5, method="crop"),
        tio.Pad(2, "minimum"),
        tio.RandomSwap(1, 5),
    ),
]
RELABELLING = [
    *(tio.RemapLabels({1: 4, 4: 1}), tio.RemapLabels({7: 1}), tio.RemapLabels({0: 2}, "Left"), tio.RemoveLabels([4])),
    *(tio.SequentialLabels(), tio.SequentialLabels(exclude=["label"]), tio.Mask("label", -1, [4])),
]


@settings(max_examples=250)
@given(st.sampled_from(REGRIDDING + RELABELLING), SUBJECTS, st.booleans(), st.integers(0, 10**6))
def test_new_grids_and_new_labels_are_bit_identical_to_torchio(step, subject, has_floats, seed):
    if has_floats:  # Both kinds of zero, and values that an integer image would cut off.
        subject.label.set_data(subject.label.data * -1.0 * (subject.image.data[:1] - 50).sign())
        subject.image.set_data((subject.image.data - 50) * (subject.label.data != 0))
    ours, theirs = both(step, subject, seed)
    assert frozen(ours) == frozen(theirs)


@has_fast_forms
@pytest.mark.skipif(platform.machine() != "x86_64", reason="ITK may round in another way, and then does the work")
@pytest.mark.parametrize("step", [tio.Resample(1.3), tio.Resize(9), tio.RandomAnisotropy()], ids=lambda s: s.name)
def test_a_grid_along_the_worlds_axes_is_resampled_without_itk(step, monkeypatch):
    ours, _ = both(step, subject := subject_of(0, is_oblique=False))
    monkeypatch.delattr(tio.Image, "as_sitk")
    torch.manual_seed(0)
    (run := StepRunner(subject)).apply(step)
    assert frozen(run.subject()) == frozen(ours)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 70, 33, 97), (1, 300, 40, 32), (1, 300, 260, 1)])
@pytest.mark.parametrize(
    "step", [tio.RandomBlur((1, 6)), tio.RandomAffine(image_interpolation="bspline")], ids=lambda step: step.name
)
def test_a_filter_has_no_seams_on_long_axes(step, shape):
    voxels = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    assert_agree(*both(step, tio.Subject(image=tio.ScalarImage(tensor=voxels))))


@settings(max_examples=300)
@given(st.sampled_from(ROUNDED + BUILT_FROM_PARTS), SUBJECTS, st.integers(0, 10**6))
def test_a_random_step_agrees_with_torchio_to_rounding(step, subject, seed):
    assert_agree(*both(step, subject, seed))


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38, "constant"])
@pytest.mark.parametrize(
    "step",
    [EXACT[0], EXACT[5], EXACT[-3], ROUNDED[0], ROUNDED[5], tio.RandomBlur(), ROUNDED[-5], ROUNDED[-3]],
    ids=lambda s: s.name,
)
def test_odd_voxels_give_torchios_result_warning_or_error(step, value):
    subject = subject_of(0)
    if value == "constant":
        subject.image.data[:] = 7
    else:
        subject.image.data[0, 5, 5, 5], subject.image.data[0, 5, 5, 6] = value, -value
    assert_agree(*both(step, subject))


@pytest.mark.parametrize("step", [tio.RandomAffine(), tio.RandomAffine(check_shape=False), ROUNDED[5]])
@pytest.mark.parametrize("shape", [(14, 13, 12), (9, 9, 9)])
def test_images_on_different_grids_are_each_moved_in_their_own_or_refused(step, shape):
    assert_agree(*both(step, tio.Subject(image=subject_of(0).image, label=subject_of(1, shape=shape).label)))


@pytest.mark.slow
@settings(max_examples=25)
@given(st.permutations([*USUAL, ROUNDED[6]]), st.integers(0, 10**6), st.sampled_from([np.float32, np.int16]))
def test_a_patchs_history_replays_in_torchio(steps, seed, dtype):
    transform = tio.Compose([tio.ToCanonical(), tio.ZNormalization(), *steps])
    assert_history_replays(subject_of(seed, dtype, channels=2), transform, tio.UniformSampler(9))


@needs_scans
@pytest.mark.slow
def test_a_real_cts_history_replays_and_its_fixed_steps_are_exact():
    subject = tio.Subject(ct=tio.ScalarImage(SHARED / "ct/ct.nii.gz"), label=tio.LabelMap(SHARED / "ct/label.nii.gz"))
    subject.load()
    for normalise in EXACT[:2] + EXACT[5:7]:
        ours, theirs = both(tio.Compose([tio.ToCanonical(), tio.Clamp(-500, 900), normalise]), subject)
        assert frozen(ours) == frozen(theirs)
    transform = tio.Compose([tio.ZNormalization(), *USUAL, tio.RandomElasticDeformation()])
    assert_history_replays(subject, transform, tio.LabelSampler(16))


@has_fast_forms
def test_stock_steps_do_not_run_in_torchio_and_all_others_do(monkeypatch):
    class Own(tio.RandomAffine):
        pass

    def calls(*steps):
        called.clear()
        make_queue(1, transform=tio.Compose([tio.Compose(steps, p=0.9999)]))[0]
        return called[:1]

    called, original = [], tio.Transform.__call__
    make_queue(1)[0]
    monkeypatch.setattr(tio.Transform, "__call__", lambda step, data: called.append(step.name) or original(step, data))
    (replaced := tio.RandomGamma()).apply_transform = lambda subject: subject
    assert calls(tio.ZNormalization(), tio.RescaleIntensity(), *USUAL, tio.OneOf([ROUNDED[6]]), tio.OneHot()) == []
    assert calls(USUAL[0], Own()) + calls(USUAL[0], replaced) == ["Own", "RandomGamma"]
    monkeypatch.setattr(tio, "__version__", "1.9.0")
    assert calls(*USUAL) == ["Compose"]


@has_fast_forms
def test_what_a_users_step_keeps_is_not_changed_by_the_steps_after_it():
    kept = make_subjects(1)[0]
    before = frozen(kept)

    def zero_the_label(subject):
        subject.label.data.zero_()
        return subject

    list(
        make_queue(1, transform=tio.Compose([lambda _: kept, tio.RandomNoise(), tio.ZNormalization(), zero_the_label]))
    )
    assert frozen(kept) == before


def test_the_stream_depends_on_neither_the_cache_nor_the_workers(tmp_path):
    subjects, transform = make_subjects(3, tmp_path), tio.Compose([tio.ZNormalization(), *USUAL, ROUNDED[6]])
    cached = make_queue(subjects, transform=transform, cache_dir=tmp_path / "cache", num_workers=2)
    assert stream(cached, 2) == stream(make_queue(subjects, transform=transform), 2)

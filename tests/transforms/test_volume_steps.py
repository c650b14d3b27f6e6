"""A dataset's transform through the fast forms, against TorchIO's own run of it."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import SHARED, frozen, make_queue, make_subjects, needs_scans, stream
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from patchq.data.subjects.access import torchio_release
from patchq.transforms.fast.forms import WRITTEN_FOR
from patchq.transforms.step_runner import StepRunner

pytestmark = pytest.mark.filterwarnings("ignore:The maximum displacement")
has_fast_forms = pytest.mark.skipif(torchio_release() != WRITTEN_FOR, reason="all runs in TorchIO")


def subject_of(seed, dtype=np.float32, shape=(14, 13, 12), channels=1):
    """Anisotropic, oblique, a little sheared and of either handedness, with noise in the image and the label."""
    rng, affine = np.random.default_rng(seed), np.eye(4)
    axes = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3) * rng.uniform(0.7, 2.5, 3)
    affine[:3, :3] = Rotation.from_rotvec(rng.normal(0, 0.2, 3)).as_matrix() @ axes + rng.normal(0, 0.02, (3, 3))
    affine[:3, 3] = rng.normal(0, 5, 3)
    return tio.Subject(
        image=tio.ScalarImage(tensor=rng.uniform(1, 100, (channels, *shape)).astype(dtype), affine=affine),
        label=tio.LabelMap(tensor=rng.choice([0, 1, 4], (1, *shape)).astype(np.uint8), affine=affine),
        name="case",
    )


SUBJECTS = st.builds(
    subject_of,
    st.integers(0, 10**6),
    st.sampled_from([np.float32, np.float64, np.int16, np.uint8, np.int64]),
    st.sampled_from([(14, 13, 12), (15, 17, 1), (1, 9, 10)]),
    st.sampled_from([1, 2]),
)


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
PAD_LABEL = {"default_pad_label": 9} if hasattr(tio.RandomAffine(), "default_pad_label") else {}
ROUNDED = [
    *(tio.RandomAffine(0.2, 25, 2), tio.RandomAffine(center="origin", default_pad_value="otsu", **PAD_LABEL)),
    *(tio.RandomAffine(include=["image"], default_pad_value=-3), tio.RandomAffine(image_interpolation="bspline")),
    tio.RandomAffine(image_interpolation="nearest", label_interpolation="linear", default_pad_value="mean"),
    *(tio.RandomElasticDeformation((5, 6, 7), (3, 2, 4), n) for n in (0, 2)),
    *(tio.RandomElasticDeformation(max_displacement=0), tio.RandomNoise(3, 2, p=0.7), tio.RandomGamma()),
    *(tio.RandomBlur(), tio.RandomBiasField(), tio.RandomBiasField(300)),
    *(tio.RandomMotion(translation=2), tio.RandomMotion(20, 1, 3, "nearest"), tio.RandomGhosting()),
    *(tio.RandomGhosting((0, 2), (1, 2), restore=0.4), tio.RandomGhosting(axes=("LR", 0))),
]


def pipelines(steps):
    def nested(inner):
        several, chance = st.lists(inner, min_size=1, max_size=3), st.sampled_from([1, 0.7])
        return st.builds(tio.Compose, several, p=chance) | st.builds(tio.OneOf, several, p=chance)

    return st.recursive(st.sampled_from(steps), nested, max_leaves=5)


@settings(max_examples=300)
@given(pipelines(EXACT), SUBJECTS, st.integers(0, 10**6))
def test_deterministic_steps_and_flips_are_bit_identical_to_torchio(step, subject, seed):
    ours, theirs = both(step, subject, seed)
    assert frozen(ours) == frozen(theirs)


@settings(max_examples=200)
@given(st.sampled_from(ROUNDED), SUBJECTS, st.integers(0, 10**6))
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


def assert_history_replays(subject, transform, sampler):
    """A patch's history, run by TorchIO on the whole volume, gives that patch."""
    for patch in make_queue([subject], 2, 2, sampler, transform):
        assert len(patch.history) > 2
        expected = patch.get_composed_history()(subject)
        for name in patch.get_images_names():
            assert np.allclose(patch[name].affine, expected[name].affine)
            close = np.isclose(patch[name].numpy(), expected[name].numpy(), rtol=1e-3, atol=1e-3)
            assert patch[name].data.dtype == expected[name].data.dtype and close.mean() > 0.995, name


USUAL = [tio.RandomFlip((0, 1, 2)), tio.RandomAffine(), tio.RandomNoise(), tio.RandomBiasField(), tio.RandomBlur(1)]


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

"""`patch_transform`, against TorchIO where it reads inside the patch, and against the reference elsewhere."""

import copy
import shutil

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import ROOT, SHARED, frozen, make_queue, make_subjects, needs_scans, python, stream
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import resample, source_coordinates, within
from scipy import ndimage
from scipy.spatial.transform import Rotation

from patchq import ForegroundSampler, SubjectError, SubjectsLoader
from patchq.core.records import Patch
from patchq.data.subjects.convert import crops_of, subject_of, volume_of
from patchq.transforms.fast.warp import Surroundings
from patchq.transforms.on_patches import augment

pytestmark = pytest.mark.filterwarnings("ignore:The maximum displacement")
SIZES = st.sampled_from([(12, 12, 12), (9, 14, 11), (16, 13, 1)])


def volume(seed, dtype=np.float32):
    """Anisotropic, oblique and of either handedness, with a label that is noise and so hides no error."""
    rng, affine, shape = np.random.default_rng(seed), np.eye(4), (22, 20, 18)
    axes = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3) * rng.uniform(0.7, 2.5, 3)
    affine[:3] = np.c_[Rotation.from_rotvec(rng.normal(0, 0.3, 3)).as_matrix() @ axes, rng.normal(0, 5, 3)]
    return tio.Subject(
        image=tio.ScalarImage(tensor=rng.uniform(1, 100, (2, *shape)).astype(dtype), affine=affine),
        label=tio.LabelMap(tensor=rng.choice([1, 2, 9], (1, *shape)).astype(np.uint8), affine=affine),
    )


def crop(subject, size, start):
    metadata, voxels = volume_of(subject)
    patch = Patch(0, crops_of(metadata, size, {}), voxels, start, is_cut=False)
    return subject_of(patch.metadata, patch.tensors(), start)


def both(transform, subject, size, seed):
    """The plain patch, and what patchq and TorchIO make of it from one seed."""
    start = np.random.default_rng(seed).integers(0, np.subtract(subject.spatial_shape, size) + 1)
    patch = crop(subject, size, tuple(start.tolist()))
    torch.manual_seed(seed)
    ours, after = augment(transform, patch, Surroundings(volume_of(subject).voxels)), torch.get_rng_state()
    torch.manual_seed(seed)
    theirs = transform(copy.deepcopy(patch))
    assert torch.equal(after, torch.get_rng_state())
    assert frozen(ours.applied_transforms) == frozen(theirs.applied_transforms)
    assert list(ours) == list(theirs)
    for name, image in theirs.get_images_dict(intensity_only=False).items():
        assert (ours[name].data.dtype, ours[name].shape) == (image.data.dtype, image.shape)
        assert np.array_equal(ours[name].affine, image.affine)
    return patch, ours, theirs


def elastic(**kwargs):
    return tio.RandomElasticDeformation(num_control_points=(5, 6, 7), max_displacement=(3, 2, 4), **kwargs)


ONCE = [
    tio.RandomAffine(0.2, 25, 2),
    tio.RandomAffine(0.2, 5, isotropic=True, center="origin"),
    elastic(),
    elastic(locked_borders=0),
    tio.Affine((1.1, 0.9, 1), (5, -10, 20), (1, 0, -1)),
    tio.Compose([tio.RandomFlip((0, 1, 2)), tio.RandomAffine(), tio.RandomFlip(("LR", "Anterior"))]),
    tio.Compose(
        [tio.Flip(1), tio.Compose([tio.OneOf({tio.RandomAffine(): 1, elastic(): 2})], p=0.8), tio.Flip(2, p=0.5)]
    ),
]


@pytest.mark.slow
@settings(max_examples=80)
@given(st.sampled_from(ONCE), SIZES, st.integers(0, 10**6), st.sampled_from([np.float32, np.int16]))
def test_it_matches_torchio_wherever_torchio_reads_inside_the_patch(transform, size, seed, dtype):
    patch, ours, theirs = both(transform, volume(seed, dtype), size, seed)
    inside = within(source_coordinates(ours.history[1:], patch.label), size, 0)
    assert np.allclose(ours.image.numpy()[:, inside], theirs.image.numpy()[:, inside], atol=2e-3)
    assert (ours.label.numpy() != theirs.label.numpy())[0, inside].sum() <= 0.001 * inside.sum()
    assert set(ours.label.data.unique().tolist()) <= {0, 1, 2, 9}


CHAINS = [
    tio.Compose([tio.RandomAffine(0.3, 40, 6), tio.RandomFlip((0, 1, 2)), tio.RandomAffine(0.2, 20)]),
    tio.Compose([tio.RandomAffine(0.3, 40, 6, default_pad_value=-7), elastic(locked_borders=1), tio.Flip(0)]),
    tio.Compose([elastic(), tio.RandomAffine((1.6, 1.9), 10)]),
]


@pytest.mark.slow
@settings(max_examples=40)
@given(st.sampled_from(CHAINS), SIZES, st.integers(0, 10**6))
def test_it_sees_the_real_volume_once_and_pads_only_past_its_edge(transform, size, seed):
    subject = volume(seed)
    patch, ours, _ = both(transform, subject, size, seed)
    steps = ours.history[1:]
    at = source_coordinates(steps, patch.label) + patch.location[:3].numpy().reshape(3, 1, 1, 1)
    # Past its grid ITK drops an elastic displacement to 0, where the kernel continues it.
    elastic_first = isinstance(steps[0], tio.ElasticDeformation)
    known = within(source_coordinates(steps[1:], patch.label), size, -0.5) if elastic_first else slice(None)
    for source, original, result in zip(subject.image.numpy(), patch.image.numpy(), ours.image.numpy(), strict=True):
        pad = -7 if getattr(steps[0], "default_pad_value", None) == -7 else original.min()
        assert np.allclose(result[known], resample(source, at, 1, pad)[known], atol=2e-3)
    expected = resample(subject.label.numpy()[0], at, 0, patch.label.numpy().min() if elastic_first else 0)
    assert (ours.label.numpy()[0] != expected)[known].sum() <= 0.001 * expected.size


@pytest.mark.parametrize("pad", ["minimum", "mean", "otsu", 3.5])
def test_pad_values_are_torchios(pad):
    subject = volume(1)
    _, ours, theirs = both(tio.RandomAffine(0.3, 30, 4, default_pad_value=pad), subject, subject.spatial_shape, 1)
    assert torch.allclose(ours.image.data, theirs.image.data, atol=2e-3) and (ours.label.data == 0).any()


@pytest.mark.parametrize(
    "transform",
    [
        tio.RandomFlip((0, 1, 2), flip_probability=1),
        tio.RandomFlip("IS", flip_probability=1, exclude=["label"]),
        tio.Flip(0, include=["image"], keep={"image": "before"}),
        tio.RandomAffine(p=0),
        tio.RandomAffine(0, 0),
        tio.RandomElasticDeformation(max_displacement=0),
    ],
)
def test_a_draw_that_only_flips_or_does_nothing_is_an_exact_copy(transform):
    subject = volume(2, np.int16)
    _, ours, theirs = both(transform, subject, (7, 8, 9), 2)
    for name, image in theirs.get_images_dict(intensity_only=False).items():
        assert torch.equal(ours[name].data, image.data if not image.data.is_floating_point() else image.data.round())
        ours[name].data.zero_()
    assert subject.image.data.min() > 0


def test_images_may_take_different_steps():
    transform = tio.Compose([tio.RandomAffine((1.3, 1.4), 5, include=["image"]), tio.Flip(1)])
    patch, ours, theirs = both(transform, volume(3), (10, 10, 10), 3)
    assert frozen(ours.label.data) == frozen(patch.label.data.flip(2))
    assert torch.allclose(ours.image.data[:, 2:8, 2:8, 2:8], theirs.image.data[:, 2:8, 2:8, 2:8], atol=2e-3)


@pytest.mark.parametrize("image_interpolation", ["bspline", "lanczos", "nearest"])
def test_other_interpolators_keep_the_meaning(image_interpolation):
    """A centred patch of a rotated volume is a rotated centred patch."""
    subject = volume(4)
    transform = tio.Affine(
        0.9, (9, -14, 20), 1, image_interpolation=image_interpolation, label_interpolation="label_gaussian"
    )
    ours = augment(transform, crop(subject, (8, 8, 6), (7, 6, 6)), Surroundings(volume_of(subject).voxels))
    expected = tio.Crop((7, 6, 6))(transform(subject))
    assert torch.allclose(ours.image.data, expected.image.data, atol=2e-2)
    assert torch.equal(ours.label.data, expected.label.data)


@pytest.mark.slow
def test_no_parameters_make_it_read_outside_the_array(tmp_path):
    script = """
import numpy as np, torch, torchio as tio
from helpers import make_queue
for shape in [(1, 1, 1), (2, 1, 3), (5, 4, 3)]:
    subject = tio.Subject(a=tio.ScalarImage(tensor=torch.ones(1, *shape)), b=tio.LabelMap(tensor=torch.ones(1, *shape)))
    wild = [tio.ElasticDeformation(np.full((4, 4, 4, 3), far), (1, 1, 1)) for far in (np.nan, np.inf, -1e300, 0.49)]
    for transform in [*wild, tio.Affine(1, 0, 1e30), tio.Affine(1e-3, 45, 0), tio.Compose([wild[3], wild[0], wild[1]])]:
        for patch in make_queue([subject], 1, 1, tio.UniformSampler(shape), patch_transform=transform):
            assert (patch.a.data == 1).all()
"""
    assert "Error" not in python("-c", script, env={"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)})


@pytest.mark.slow
def test_numba_is_imported_late_and_works_where_it_cannot_cache(tmp_path):
    shutil.copytree(ROOT / "patchq", tmp_path / "patchq", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "patchq/transforms/kernels/__pycache__").touch()  # No user can make this folder now, root included.
    script = """
import sys, torchio as tio, patchq
from helpers import make_queue
list(make_queue())
assert "numba" not in sys.modules
print(patchq.__file__, len(list(make_queue(patch_transform=tio.RandomAffine()))))
"""
    output = python("-c", script, cwd=tmp_path, env={"HOME": "/dev/null", "XDG_CACHE_HOME": "/dev/null"})
    assert f"{tmp_path}/patchq/__init__.py 18" in output


@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.float64])
@pytest.mark.parametrize("size", [(9, 8, 7), (9, 8, 1)])
@pytest.mark.parametrize(
    "transform",
    [
        tio.RandomNoise(mean=3, std=2),
        tio.RandomGamma(),
        tio.RandomBlur(),
        tio.RandomBiasField(),
        tio.Compose([tio.RandomNoise(p=0.5), tio.RandomGamma(include=["image"]), tio.OneHot(10), tio.RandomBlur()]),
    ],
    ids=["noise", "gamma", "blur", "bias field", "mixed"],
)
def test_intensity_transforms_give_torchios_values(transform, size, dtype):
    subject = volume(5, dtype)
    subject.image.set_data(subject.image.data.round() - 40)
    _, ours, theirs = both(transform, subject, size, 5)
    assert torch.allclose(ours.image.data, theirs.image.data, rtol=1e-5, atol=1e-4)
    assert torch.equal(ours.label.data, theirs.label.data)


def test_each_patch_has_its_own_draw_and_may_change_shape_and_dtype(workers):
    transform = tio.Compose([tio.RandomAffine(), tio.RandomNoise(), tio.OneHot(3), tio.Crop(1)])
    patches = list(make_queue(patch_transform=transform, num_workers=workers))
    assert len({patch.applied_transforms[1][1]["degrees"] for patch in patches}) == 18
    assert stream(patches) == stream(make_queue(patch_transform=transform))
    batch = next(iter(SubjectsLoader(make_queue(patch_transform=transform, num_workers=workers), 2)))
    assert batch["label"]["data"].shape == (2, 3, 2, 2, 2)


class Plain(tio.UniformSampler):
    def extract_patch(self, subject, index_ini):
        return super().extract_patch(subject, (4, 4, 3))


class Negating(Plain):
    def extract_patch(self, subject, index_ini):
        return tio.Lambda(torch.neg, include=["image"])(super().extract_patch(subject, index_ini))


def test_a_users_sampler_gets_the_surroundings_unless_it_changes_its_patches():
    shift = tio.Affine(1, 0, (0, 0, 3), default_pad_value=0)
    (subject,) = subjects = make_subjects(1)
    plain, negated = (
        make_queue(subjects, sampler=kind(4), patch_transform=shift)[0].image.data for kind in (Plain, Negating)
    )
    assert torch.allclose(plain, subject.image.data[:, 4:8, 4:8, 2:6])
    assert torch.allclose(negated[..., 1:], -plain[..., 1:]) and not negated[..., 0].any()


def test_a_padded_patch_is_transformed_as_torchio_would():
    options = {"subjects": 1, "sampler": ForegroundSampler(16)}
    transform = tio.Affine(1.1, (10, 5, 0), 0)
    ours, theirs = make_queue(patch_transform=transform, **options)[0], transform(make_queue(**options)[0])
    assert torch.allclose(ours.image.data, theirs.image.data, atol=1e-2)


def test_a_transform_that_returns_nothing_is_named():
    with pytest.raises(SubjectError, match=r"Subject \d.*<lambda> must return a tio.Subject"):
        list(make_queue(patch_transform=lambda patch: None))


@needs_scans
def test_image_and_label_stay_aligned_on_a_real_ct():
    label = tio.LabelMap(SHARED / "ct/label.nii.gz")
    liver = 5
    subject = tio.Subject(
        ct=tio.ScalarImage(SHARED / "ct/ct.nii.gz"),
        organ=tio.ScalarImage(tensor=(label.data == liver).float(), affine=label.affine),
        label=label,
    )
    subject.load()
    usual = subject.ct.data[label.data == liver].float()
    transform = tio.Compose([tio.RandomFlip(("LR", "AP")), tio.RandomAffine(0.2, 30), tio.RandomElasticDeformation()])
    for patch in make_queue([subject], 4, 6, tio.LabelSampler(40, "label", {liver: 1}), patch_transform=transform):
        mask, blurred = patch.label.numpy()[0] == liver, patch.organ.numpy()[0]
        assert mask[blurred > 0.99].all() and not mask[blurred < 0.01].any()
        assert np.allclose(ndimage.center_of_mass(mask), ndimage.center_of_mass(blurred), atol=0.2)
        assert abs(np.median(patch.ct.numpy()[0][mask]) - usual.median()) < usual.std()

"""Subjects and pipelines on which the fast forms of transforms are compared with TorchIO."""

import numpy as np
import pytest
import torchio as tio
from helpers import make_queue
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from patchq.data.subjects.access import torchio_release
from patchq.transforms.fast.forms import WRITTEN_FOR

has_fast_forms = pytest.mark.skipif(torchio_release() != WRITTEN_FOR, reason="all runs in TorchIO")


def subject_of(seed, dtype=np.float32, shape=(14, 13, 12), channels=1, is_oblique=True):
    """Anisotropic, oblique, a little sheared and of either handedness, with noise in the image and the label."""
    rng, affine = np.random.default_rng(seed), np.eye(4)
    axes = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3) * rng.uniform(0.7, 2.5, 3)
    affine[:3, :3] = Rotation.from_rotvec(rng.normal(0, 0.2, 3)).as_matrix() @ axes + rng.normal(0, 0.02, (3, 3))
    if not is_oblique:  # With round spacings, new voxels lie exactly between two old ones.
        affine[:3, :3] = axes if seed % 2 else (2 * axes).round() / 2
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
    st.booleans(),
)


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
BUILT_FROM_PARTS = [
    *(tio.RandomSpike(), tio.RandomSpike((0, 2)), tio.RandomSpike(intensity=0)),
    tio.Compose([tio.ZNormalization(), tio.RandomSpike()]),
    tio.Compose([tio.RandomFlip((0, 1, 2)), tio.RandomElasticDeformation(5, 2, image_interpolation="bspline")]),
    *(
        tio.RandomAffineElasticDeformation(first, affine, {"max_displacement": 3}, **options)
        for first in (True, False)
        for affine, options in [({"default_pad_value": "mean"}, {}), ({"translation": 2}, {"exclude": ["label"]})]
        if hasattr(tio, "RandomAffineElasticDeformation")
    ),
]


def pipelines(steps):
    def nested(inner):
        several, chance = st.lists(inner, min_size=1, max_size=3), st.sampled_from([1, 0.7])
        return st.builds(tio.Compose, several, p=chance) | st.builds(tio.OneOf, several, p=chance)

    return st.recursive(st.sampled_from(steps), nested, max_leaves=5)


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

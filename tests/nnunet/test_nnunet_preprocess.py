"""`Preprocess` gives the arrays that nnU-Net stores, and `fit` finds what its planner finds."""

import json
import pickle

import blosc2
import nibabel as nib
import numpy as np
import pytest
import torch
import torchio as tio
from helpers import SHARED, needs_scans
from scipy.spatial.transform import Rotation
from stock import case, folders

import patchq
from patchq.nnunet import Preprocess


def real(image, label):
    scan = nib.load(image)
    return np.asarray(scan.dataobj)[None], np.asarray(nib.load(label).dataobj), scan.affine


def respaced(cases, *spacings):
    return [(image, label, np.diag([*size, 1.0])) for (image, label, _), size in zip(cases, spacings, strict=True)]


def hippocampus():
    images = sorted((SHARED / "hippocampus/imagesTr").glob("h*.nii.gz"))
    return [real(path, SHARED / "hippocampus/labelsTr" / path.name) for path in images]


def ct():
    return real(SHARED / "ct/ct.nii.gz", SHARED / "ct/label.nii.gz")


def thick_ct():
    image, label, _ = ct()
    return respaced([(image[..., ::n], label[..., ::n], None) for n in (4, 5)], (3, 3, 12), (2.7, 2.7, 15))


def masked_hippocampus():
    cases = []
    for image, label, affine in hippocampus()[:3]:
        grid = np.meshgrid(*[np.linspace(-1, 1, n) for n in label.shape], indexing="ij")
        cases.append((image * (np.linalg.norm(grid, axis=0) < 0.8), label, affine))
    return respaced(cases, (1, 1, 1), (1.2, 0.9, 1.1), (0.8, 1.3, 0.7))


def oblique(seed):
    image, label, affine = case(seed, spacing=(1 + seed / 7, 0.9, 1.2))
    affine[:3] = Rotation.from_euler("xyz", [95, 10, 170], degrees=True).as_matrix() @ affine[:3]
    return image, label, affine


SPACINGS = [(1, 1, 1), (0.8, 1.3, 1.1), (1.25, 0.7, 0.9)]
DATASETS = {
    "two channels": (lambda: [case(n, spacing=s, channels=2) for n, s in enumerate(SPACINGS)], ("CT", "MRI"), {}),
    "masked": (lambda: [case(n, spacing=s, channels=2, masked=True) for n, s in enumerate(SPACINGS)], ("a", "b"), {}),
    "thick along x": (lambda: [case(n, (7, 40, 36), (4 + n, 1 - n / 9, 1)) for n in range(4)], ("MRI",), {}),
    "other schemes": (
        lambda: [
            (image.clip(0, 255), *rest) for image, *rest in (case(n, spacing=SPACINGS[n], channels=3) for n in (0, 1))
        ],
        ("noNorm", "rescale_to_0_1", "rgb_to_0_1"),
        {},
    ),
    "oblique": (lambda: map(oblique, range(3)), ("MRI",), {}),
    "turned to RAS": (
        lambda: map(oblique, range(3)),
        ("MRI",),
        {"overwrite_image_reader_writer": "NibabelIOWithReorient"},
    ),
    "hippocampus": (hippocampus, ("MRI",), {}),
    "hippocampus, masked": (masked_hippocampus, ("MRI",), {}),
    "ct": (lambda: [ct(), *respaced([ct()], (2.5, 2.5, 3.5))], ("CT",), {}),
    "ct, thick": (thick_ct, ("CT",), {}),
}
REAL = [pytest.param(name, marks=[needs_scans, pytest.mark.slow]) for name in list(DATASETS)[6:]]


@pytest.fixture(scope="module", params=[*list(DATASETS)[:6], *REAL])
def planned(request, tmp_path_factory):
    cases, channels, description = DATASETS[request.param]
    folders.plan(root := tmp_path_factory.mktemp("nnunet"), cases(), channels, **description)
    return root, patchq.load_subjects(root / "raw" / folders.NAME), request.param


@pytest.mark.slow
@pytest.mark.parametrize("configuration", ["3d_fullres", "2d", "coarse"])
def test_it_gives_the_arrays_that_nnunet_stores(planned, configuration):
    root, subjects, _ = planned
    spacing = json.loads(folders.plans_file(root).read_text())["configurations"]["3d_fullres"]["spacing"]
    folders.configure(root, "coarse", spacing=[1.37 * n for n in spacing], data_identifier="nnUNetPlans_coarse")
    folders.preprocess(root, configuration)
    preprocess = Preprocess.from_plans(folders.plans_file(root), configuration)
    for number, subject in enumerate(subjects, 1):
        stem = folders.plans_file(root).with_name(f"nnUNetPlans_{configuration}") / f"case{number:02}"
        image, label = (blosc2.open(f"{stem}{end}.b2nd", mode="r")[:] for end in ("", "_seg"))
        made = preprocess(subject)
        np.testing.assert_allclose(made["image"].numpy(), image, atol=1e-3, rtol=0, strict=True)
        assert (made["label"].numpy() == label.clip(0)).mean() >= 0.999


def test_fit_finds_what_the_planner_finds(planned, workers):
    root, subjects, name = planned
    planners = Preprocess.from_plans(folders.plans_file(root).parent)
    fitted = Preprocess.fit(subjects, num_workers=workers)
    assert (fitted.spacing, fitted.axes) == (pytest.approx(planners.spacing), planners.axes)
    assert fitted.reading == planners.reading
    for own, theirs in zip(fitted.channels, planners.channels, strict=True):
        # nnU-Net's figures come from a random sample of the voxels.
        assert own == pytest.approx(theirs, abs=0.02 * theirs.get("std", 0))
    assert ("masked" in name) == ("masked z-score" in str(fitted))


def test_the_affine_is_true_and_predict_finds_the_way_back(planned):
    root, subjects, _ = planned
    preprocess, subject = Preprocess.from_plans(folders.plans_file(root)), subjects[1]
    image = tio.ScalarImage(subject["image"].path)
    places = np.einsum("ij,j...->i...", image.affine[:3, :3], np.indices(image.spatial_shape))
    places = torch.from_numpy(places + image.affine[:3, 3, None, None, None]).float()
    made = preprocess(tio.Subject(image=image, places=tio.ScalarImage(tensor=places, affine=image.affine)))["places"]
    middle = [n // 2 for n in made.spatial_shape]
    error = np.linalg.solve(made.affine, [*made.data[(slice(None), *middle)].tolist(), 1])[:3] - middle
    assert (np.abs(error) < np.where(np.divide(made.spacing, min(made.spacing)) > 3, 0.7, 0.01)).all()

    def model(patch):
        return torch.cat([0 * patch[:, :1], 0 * patch[:, :1] + 1], dim=1)

    [(_, labels)] = patchq.predict(model, tio.SubjectsDataset([subject], transform=preprocess), 32)
    kept = np.argwhere(image.numpy().any(0))
    expected = np.zeros(image.spatial_shape, bool)
    expected[tuple(map(slice, kept.min(0), kept.max(0) + 1))] = True
    assert np.array_equal(labels.numpy()[0], expected) and np.allclose(labels.affine, image.affine)


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folders.plan(root := tmp_path_factory.mktemp("plans"), DATASETS["two channels"][0](), ("CT", "MRI"))
    return folders.plans_file(root), patchq.load_subjects(root / "raw" / folders.NAME)


def test_it_is_cached_pickled_and_printed(plans, folder):
    path, subjects = plans
    preprocess = Preprocess.from_plans(path)
    assert "Channel 0: ct, mean 3" in str(preprocess) and "Channel 1: z-score" in str(preprocess)
    entries = []
    for step in (preprocess, pickle.loads(pickle.dumps(preprocess)), Preprocess.from_plans(path, "2d")):
        queue = patchq.Queue(
            tio.SubjectsDataset(subjects, transform=step), 4, 1, tio.UniformSampler(8), cache_dir=folder
        )
        assert list(queue.explain()) == [("Preprocess", "cached", "it is deterministic")]
        for patch in queue:
            i, j, k = patch["location"][:3]
            whole = step(next(one for one in subjects if one["image"].path == patch["image"].path))
            assert torch.equal(patch["image"].data, whole["image"].data[:, i : i + 8, j : j + 8, k : k + 8])
        entries.append(len(list(folder.glob("*.patchq"))))
    assert entries == [3, 3, 6]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plans: plans.pop("transpose_forward"), "not a plans file of nnU-Net 2: it lacks 'transpose_forward'"),
        (
            lambda plans: plans["configurations"].pop("3d_fullres"),
            r"no configuration '3d_fullres'. Choose among \['2d'",
        ),
        (lambda plans: plans["configurations"]["3d_fullres"].update(spacing=[1, 0, 1]), "has the spacing"),
        (lambda plans: plans["configurations"]["3d_fullres"].update(inherits_from="3d_fullres"), "from itself"),
        (lambda plans: plans["configurations"]["3d_fullres"].update(resampling_fn_data="torch"), "reproduces only"),
        (lambda plans: plans["configurations"]["3d_fullres"].update(normalization_schemes=["Own"]), "'Own'"),
    ],
)
def test_plans_that_it_cannot_follow_are_refused(plans, change, message, tmp_path):
    change(changed := json.loads(plans[0].read_text()))
    (tmp_path / "plans.json").write_text(json.dumps(changed))
    with pytest.raises(patchq.ArgumentError, match=message):
        Preprocess.from_plans(tmp_path)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ({"scan": torch.ones(2, 4, 4, 4)}, "needs an image named 'image'"),
        ({"image": torch.ones(1, 4, 4, 4)}, "has 1 channels, and Preprocess was made for 2"),
        ({"image": torch.full((2, 4, 4, 4), torch.nan)}, "NaN"),
        ({"image": torch.ones(2, 4, 4, 4), "other": torch.ones(1, 4, 4, 5)}, "4×4×5"),
    ],
)
def test_a_subject_that_does_not_suit_the_plans_is_refused(plans, images, message):
    with pytest.raises(patchq.SubjectError, match=message):
        Preprocess.from_plans(plans[0])(
            tio.Subject({name: tio.ScalarImage(tensor=data) for name, data in images.items()})
        )


def test_fit_names_the_subject_that_is_wrong(plans):
    subjects = plans[1]
    with pytest.raises(patchq.ArgumentError, match=r"ct lists channel 2, and .*case01.* has 2"):
        Preprocess.fit(subjects, ct=2)
    with pytest.raises(patchq.SubjectError, match=r"case02.*has no label map"):
        Preprocess.fit([subjects[0], tio.Subject(image=subjects[1]["image"])], ct=[0])
    mixed = [subjects[0], tio.Subject(image=tio.ScalarImage(subjects[1]["image"].path[0]))]
    with pytest.raises(patchq.SubjectError, match=r"case02.*has 1 channel, and .*dataset.json names 2"):
        Preprocess.fit(mixed)
    with pytest.raises(patchq.SubjectError, match="Give all subjects the same channels"):
        Preprocess.fit(mixed, allow=["undeclared channels"])

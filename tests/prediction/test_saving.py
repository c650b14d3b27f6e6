"""A saved result holds every class in the right place, or nothing is saved."""

import numpy as np
import pytest
import torch
import torchio as tio
from predictions import predicted

from patchq import ArgumentError, load_subjects

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore:Error loading image")]
AFFINE = np.array([[0, 2, 0, 5], [-1, 0, 0, 7], [0, 0, 3, -4], [0, 0, 0, 1.0]])
WITH_GEOMETRY = [".nii.gz", ".hdr", ".mgz", ".nrrd", ".nhdr", ".mha", ".mhd"]


def labels(classes, depth=2, affine=AFFINE):
    values = (torch.arange(20 * 16 * depth) % classes).reshape(1, 20, 16, depth)
    subject = tio.Subject(image=tio.ScalarImage(tensor=values.float(), affine=affine))
    found = predicted(lambda x: -(x - torch.arange(classes).view(1, -1, 1, 1, 1)).abs(), subject, (20, 16, depth))
    assert torch.equal(found.data.long(), values)
    return found


@pytest.mark.parametrize("classes", [3, 300])
@pytest.mark.parametrize(
    ("ending", "depth"),
    [*((ending, 2) for ending in (*WITH_GEOMETRY, ".tif", ".npy", ".npz", ".h5")), (".png", 1), (".tif", 1)],
)
def test_every_class_is_read_again(ending, depth, classes, tmp_path):
    (found := labels(classes, depth)).save(path := tmp_path / f"labels{ending}")
    (again := load_subjects([{"image": path}])[0].image).load()
    assert torch.equal(again.data.long(), found.data.long())
    assert ending not in WITH_GEOMETRY or np.allclose(again.affine, AFFINE, atol=1e-5)


@pytest.mark.parametrize(
    ("ending", "classes", "depth", "cause"),
    [
        (".jpg", 3, 1, "lossy"),
        (".bmp", 300, 1, "at most uint8 values.*0 to 299"),
        (".png", 3, 2, "2D"),
        (".vtk", 3, 2, "orientation"),
        (".zarr", 3, 2, "cannot be written in this format"),
    ],
)
def test_a_format_that_cannot_hold_the_result_is_refused_and_nothing_is_written(
    ending, classes, depth, cause, tmp_path
):
    with pytest.raises(ArgumentError, match=cause):
        labels(classes, depth).save(tmp_path / f"labels{ending}")
    assert not list(tmp_path.iterdir())


def test_a_shear_is_kept_or_refused(tmp_path):
    found = labels(3, affine=AFFINE + np.eye(4, k=1) * [[0], [2], [0], [0]])
    for path in (tmp_path / "labels.mgz", tmp_path / "labels.nrrd"):
        found.save(path)
        assert np.allclose(tio.LabelMap(path).affine, found.affine, atol=1e-5)
    with pytest.raises(ArgumentError, match="shear"):
        found.save(tmp_path / "labels.vtk")


def test_regions_are_saved_only_in_a_format_with_channels(tmp_path):
    subject = tio.Subject(image=tio.ScalarImage(tensor=torch.randn(2, 8, 9, 5)))
    (found := predicted(lambda x: x, subject, output="regions")).save(tmp_path / "regions.nrrd")
    assert torch.equal(tio.LabelMap(tmp_path / "regions.nrrd").data, found.data)
    with pytest.raises(ArgumentError, match="cannot hold 2 channels"):
        found.save(tmp_path / "regions.mrc")

"""The compiled loops for large scans give what torch's own operations give."""

from unittest import mock

import numpy as np
import pytest
import torch
import torchio as tio
from hypothesis import given
from hypothesis import strategies as st
from predictions import assert_chosen_from, neighbourly, predicted, scan

from patchq import SubjectError
from patchq.prediction import kernels, one_scan

pytestmark = pytest.mark.usefixtures("one_thread")


def compiled(*arguments, threads=1, **options):
    with mock.patch.object(one_scan, "_WORTH_COMPILING", 0), mock.patch("torch.get_num_threads", lambda: threads):
        return predicted(*arguments, **options).data


@pytest.mark.slow
@given(
    st.tuples(*[st.integers(1, 14)] * 3),
    st.sampled_from([4, (5, 6, 1), (3, 7, 4)]),
    st.sampled_from([0.6, 1.7, (2.5, 1, 0.8)]),
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([1, -1])] * 3),
    st.integers(2, 9),
    st.integers(1, 3),
)
def test_the_labels_follow_the_interpolated_logits_on_any_grid(shape, size, spacing, axes, signs, classes, threads):
    subject, model = scan(shape, affine=np.diag([*signs, 1.0])[[*axes, 3]]), neighbourly(classes=classes)
    steps = [tio.ToCanonical(), tio.Crop((0, min(shape) // 4, 0)), tio.Resample(spacing)]
    options = model, subject, size, tio.Compose(steps)
    logits = predicted(*options, output="logits").data
    assert_chosen_from(compiled(*options, threads=threads), logits)


def test_a_class_that_wins_at_no_voxel_may_win_between_them():
    logits, out = torch.tensor([[1.0, -3], [0, 0], [0, 0], [-3, 1]]).view(4, 1, 1, 2), np.empty((1, 1, 3), np.uint8)
    still = np.zeros(1, int), np.zeros(1, int), np.zeros(1, "f")
    assert kernels.choose_labels(
        logits, [still, still, (np.zeros(3, int), np.ones(3, int), np.float32([0.1, 0.5, 0.9]))], out
    )
    assert out.ravel().tolist() == [0, 1, 3]


def test_infinities_are_served_and_a_nan_is_refused():
    def ruling_out(x):
        return torch.cat([x, torch.where(x > 0, -torch.inf, 1.0)], 1)

    options = ruling_out, scan(), 6, tio.Resample(1.5)
    assert torch.equal(compiled(*options), predicted(*options).data)
    with pytest.raises(SubjectError, match="gave NaN"):
        compiled(lambda x: torch.cat([x, x.sqrt()], 1), *options[1:])

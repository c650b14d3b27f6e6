"""The compiled noise and gamma, against torch and float64."""

import numpy as np
import pytest
import torch

from patchq.core.voxels import ORIGIN, Box
from patchq.transforms.kernels import intensity, pointwise


def torchs_noise(count, seed):
    return torch.empty(count).normal_(0.5, 2, generator=torch.Generator().manual_seed(seed))


def noise(count, seed):
    zeros = torch.zeros(1, 1, 1, count)
    return intensity.Noise(zeros.shape, 0.5, 2, seed).add(zeros, Box(ORIGIN, (1, 1, count))).flatten()


@pytest.mark.parametrize("count", [1, 15, 16, 17, 609, 623, 624, 625, 1247, 1248, 1_000_003])
def test_noise_is_torchs_for_any_length(count):
    for seed in (0, 2**31 - 1):
        assert torch.allclose(noise(count, seed), torchs_noise(count, seed), rtol=0, atol=1e-5)


def test_the_compiled_noise_is_used_only_if_torch_draws_the_same(monkeypatch):
    assert intensity._draws_as_torch_does()
    monkeypatch.setattr(intensity, "_draws_as_torch_does", intensity._draws_as_torch_does.__wrapped__)
    monkeypatch.setattr(pointwise, "fill_normal", lambda seed, mean, std, out: out.fill(0))
    assert torch.equal(noise(100, 3), torchs_noise(100, 3))


@pytest.mark.parametrize("exponent", [0.01, 0.74, 1, 1.35, 20])
def test_gamma_is_right_over_all_of_float32(exponent):
    bits = np.random.default_rng(0).integers(0, 2**32, 200_000, np.uint32)
    odd = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 3.4e38], np.float32)
    values = np.concatenate([odd, bits.view(np.float32)])
    with np.errstate(all="ignore"):
        expected = np.copysign(np.abs(values.astype(float)) ** np.float32(exponent), values).astype(np.float32)
    result = intensity.gamma(torch.from_numpy(values).view(1, 1, 1, -1), [exponent]).flatten().numpy()
    assert np.allclose(result, expected, rtol=2e-5, atol=3e-45, equal_nan=True)

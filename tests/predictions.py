"""A model that looks at neighbours, and whole-volume prediction written the plain way."""

import itertools
import math

import numpy as np
import torch
import torchio as tio
from scipy.ndimage import map_coordinates

from patchq import predict


def neighbourly(channels=1, classes=3):
    """Its zero padding makes every window's answer differ at the edges, and it is not symmetric."""
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Conv3d(channels, 4, 3, padding=1), torch.nn.Tanh(), torch.nn.Conv3d(4, classes, 3, padding=1)
    )


def scan(shape=(13, 11, 9), channels=1, affine=None, seed=0, **items):
    data = 5 * torch.randn(channels, *shape, generator=torch.Generator().manual_seed(seed))
    return tio.Subject(image=tio.ScalarImage(tensor=data, affine=np.eye(4) if affine is None else affine), **items)


def predicted(model, subject, patch_size=6, transform=None, **options):
    ((index, image),) = predict(model, tio.SubjectsDataset([subject], transform), patch_size, progress=False, **options)
    assert index == 0
    return image


def _starts(length, width, overlap):
    step = max(1, int(width * (1 - overlap) + 1e-9))
    return np.linspace(0, length - width, math.ceil((length - width) / step) + 1).round().astype(int)


@torch.no_grad()
def blend(model, data, size, overlap=0.5, mirror=()):
    """The logits of a (C, W, H, D) volume, from a sum and a count of its full size."""
    extra = [max(0, p - n) for n, p in zip(data.shape[1:], size, strict=True)]
    padded = torch.from_numpy(np.pad(data.float().numpy(), [(0, 0), *((e // 2, e - e // 2) for e in extra)]))
    offsets = np.indices(size) - (np.reshape(size, (3, 1, 1, 1)) - 1) / 2
    bell = torch.from_numpy(np.exp(-((offsets / (np.reshape(size, (3, 1, 1, 1)) / 8)) ** 2).sum(0) / 2))
    flips = [[2 + a for a in axes] for n in range(len(mirror) + 1) for axes in itertools.combinations(mirror, n)]
    total, count = None, torch.zeros(padded.shape[1:], dtype=torch.float64)
    for corner in itertools.product(*(_starts(n, p, overlap) for n, p in zip(padded.shape[1:], size, strict=True))):
        box = (..., *(slice(start, start + p) for start, p in zip(corner, size, strict=True)))
        logits = sum(model(padded[box][None].flip(dims)).flip(dims)[0] for dims in flips) / len(flips)
        total = torch.zeros(len(logits), *count.shape, dtype=torch.float64) if total is None else total
        total[box] += logits * bell
        count[box] += bell
    inside = (slice(e // 2, e // 2 + n) for e, n in zip(extra, data.shape[1:], strict=True))
    return (total / count)[(..., *inside)].float()


def carried_back(logits, affine, original):
    """The logits at each of the original's voxels, and how far inside the volume that is, in voxels."""
    matrix = np.linalg.inv(affine) @ original.affine
    places = np.einsum("ij,jwhd->iwhd", matrix[:3, :3], np.indices(original.spatial_shape))
    places += matrix[:3, 3].reshape(3, 1, 1, 1)
    depth = np.minimum(places + 0.5, np.reshape(logits.shape[1:], (3, 1, 1, 1)) - 0.5 - places).min(0)
    values = [map_coordinates(channel.numpy(), places, order=1, mode="nearest") for channel in logits]
    return torch.from_numpy(np.stack(values)), torch.from_numpy(depth)


def assert_chosen_from(labels, logits):
    """Each label is that of the highest logit, to rounding."""
    assert (logits.gather(0, labels.long())[0] >= logits.amax(0) - 1e-4).all()

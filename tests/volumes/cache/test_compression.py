"""Compressed entries: every bit comes back, from the blocks that are needed alone."""

import collections
import functools
import os

import numpy as np
import pytest
import torch
import torchio as tio
from caches import assert_same_off_cold_and_warm, entries
from helpers import (
    frozen,
    make_queue,
    stream,
)
from hypothesis import given
from hypothesis import strategies as st

from patchq import ArgumentError, ForegroundSampler, predict
from patchq.core.machine import pretty_size
from patchq.core.voxels import bits_of, tensor_of
from patchq.volumes.cache import compression

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.uint8, torch.int16, torch.int64]


def scans(shape=(70, 66, 45), count=2):
    noise = torch.Generator().manual_seed(0)
    images = [torch.randint(-100, 100, (1, *shape), generator=noise).short() for _ in range(count)]
    return [
        tio.Subject(image=tio.ScalarImage(tensor=data), label=tio.LabelMap(tensor=(data > 90).byte()))
        for data in images
    ]


@given(
    st.tuples(st.integers(1, 2), *[st.sampled_from([1, 5, 32, 33, 70])] * 3),
    st.sampled_from([*DTYPES, torch.complex64, torch.complex128, torch.bool]),
    st.sampled_from([1, 300, None]),
    st.data(),
)
def test_any_box_of_any_bits_comes_back(shape, dtype, distinct, data):
    random, count = np.random.default_rng(0), int(np.prod(shape))
    raw = random.integers(2 if dtype is torch.bool else 256, size=(distinct or count, dtype.itemsize), dtype=np.uint8)
    image = (
        torch.from_numpy(raw[random.integers(len(raw), size=count)]).view(dtype).reshape(shape)
    )  # With NaNs of all kinds.
    voxels = compression.PackedVoxels(compression.pack(image))
    for _ in range(3):
        start = [data.draw(st.integers(0, n - 1)) for n in shape[1:]]
        size = [data.draw(st.integers(1, n - first)) for n, first in zip(shape[1:], start, strict=True)]
        box = image[(slice(None), *(slice(first, first + n) for first, n in zip(start, size, strict=True)))]
        assert bits_of(tensor_of(voxels, tuple(start), box.shape)).tobytes() == bits_of(box).tobytes()


@pytest.mark.parametrize("distinct", [1 << 16, (1 << 16) + 1])
def test_the_most_values_that_codes_can_stand_for(distinct):
    image = (torch.arange(90**3) % distinct - 7.5).reshape(1, 90, 90, 90)
    packed = compression.pack(image)
    assert len(packed.values) == (distinct if distinct == 1 << 16 else 0)
    assert torch.equal(tensor_of(compression.PackedVoxels(packed)), image)


WARPS = {
    "none": None,
    "affine": tio.Compose([tio.RandomFlip((0, 1, 2)), tio.RandomAffine(0.3, 40, 15)]),
    "far away": tio.RandomAffine(0, 0, (200, 300)),
    "elastic": tio.Compose(
        [tio.RandomAffine(), tio.RandomElasticDeformation(4, 6, locked_borders=0), tio.RandomAffine()]
    ),
    "bspline": tio.RandomAffine(image_interpolation="bspline", label_interpolation="label_gaussian"),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The maximum displacement")
@pytest.mark.parametrize("warp", WARPS.values(), ids=WARPS)
@pytest.mark.parametrize(("shape", "size"), [((70, 66, 45), 10), ((200, 190, 1), (12, 12, 1)), ((70, 66, 8), 10)])
def test_a_warp_gives_the_same_bits_from_the_part_that_it_reaches(folder, warp, shape, size):
    options = {"sampler": ForegroundSampler(size), "transform": tio.ZNormalization(), "patch_transform": warp}
    assert_same_off_cold_and_warm(scans(shape), folder, cache_compression=True, **options)


@pytest.mark.parametrize("warp", [None, tio.RandomAffine()], ids=["crop", "warp"])
def test_only_the_blocks_that_a_patch_needs_are_unpacked(folder, monkeypatch, warp):
    options = {"transform": tio.ZNormalization(), "patch_transform": warp, "cache_compression": True}
    list(queue := make_queue(scans((160, 128, 128), 1), 1, 1, tio.LabelSampler(16), cache_dir=folder, **options))
    unpacked, unpack = [], compression.PackedVoxels._unpack
    monkeypatch.setattr(
        compression.PackedVoxels, "_unpack", lambda self, *given: unpacked.append(self.dtype) or unpack(self, *given)
    )
    list(queue)
    counts = collections.Counter(unpacked)
    assert 1 <= counts[torch.float32] <= 12 and counts[torch.uint8] <= 12  # Of 80 and 40.


@pytest.mark.parametrize("place", [-1, -3000, 4100], ids=["label", "image", "table"])
@pytest.mark.parametrize("warp", [None, tio.Compose([tio.RandomAffine(), tio.RandomNoise()])], ids=["crop", "warp"])
def test_a_bit_that_rots_is_noticed_and_mended(folder, workers, warp, place):
    options = {"sampler": tio.UniformSampler((40, 40, 20)), "transform": tio.ZNormalization(), "patch_transform": warp}
    make = functools.partial(make_queue, scans((40, 40, 20), 1), **options)
    wanted = stream(make(cache_dir=folder, cache_compression=True))
    (entry,) = entries(folder)
    stat, rotten = entry.stat(), bytearray(entry.read_bytes())
    rotten[place] ^= 1
    entry.write_bytes(rotten)
    os.utime(entry, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert stream(make(cache_dir=folder, cache_compression=True, num_workers=workers)) == wanted == stream(make())
    assert entry.read_bytes()[place] == rotten[place] ^ 1


def test_check_and_prepare_estimate_the_size_after_the_head(folder, capsys):
    transform = tio.Compose([tio.ZNormalization(), tio.RandomNoise()])
    queue = make_queue(scans(), transform=transform, cache_dir=folder, cache_compression=True)
    estimate = queue.check().cache_bytes
    queue.prepare()
    size = sum(path.stat().st_size for path in entries(folder))
    assert (
        estimate == pytest.approx(size, rel=0.05)
        and size < make_queue(scans(), transform=transform).check().cache_bytes / 3
    )
    assert f"about {pretty_size(size)} in all" in capsys.readouterr().err


def test_each_setting_has_its_own_entries_and_predict_uses_either(folder):
    dataset = tio.SubjectsDataset(scans(), tio.ZNormalization())

    def logits(**options):
        return [
            frozen(image.data)
            for _, image in predict(lambda x: x, dataset, 48, output="logits", progress=False, **options)
        ]

    list(make_queue(dataset, cache_dir=folder, cache_compression=True))
    assert logits(cache_dir=folder) == logits(cache_dir=folder, num_workers=1) == logits() and len(entries(folder)) == 2
    list(make_queue(dataset, cache_dir=folder))
    assert len(entries(folder)) == 4
    with pytest.raises(ArgumentError, match="cache_compression must be True or False"):
        make_queue(cache_compression="zstd")

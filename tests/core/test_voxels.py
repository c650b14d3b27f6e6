"""Every kind of voxels reads as plain slicing does."""

import pytest
import torch
from helpers import frozen
from hypothesis import given
from hypothesis import strategies as st

from patchq.core.voxels import ArrayVoxels, PaddedVoxels, bits_of, padding_for, tensor_of
from patchq.serving.batches.background.jobs import SlotVoxels
from patchq.volumes.cache import container
from patchq.workers.slots import SLOT_SIZE, SlotNumbers, Slots

SHAPE = (2, 50, 40, 30)


@pytest.fixture(params=["memory", "file order", "mapped", "slot"])
def holding(request, tmp_path):
    slots, numbers = Slots(), SlotNumbers()

    def make(data):
        raw = data.reshape(-1).view(torch.uint8).numpy()
        if request.param == "slot":
            slots.write((slot := numbers.take()).number * SLOT_SIZE + 24, raw)
            return SlotVoxels(slots, slot, 24, SHAPE, data.dtype)
        if request.param == "mapped":
            container.write(tmp_path / "entry", None, [raw])
            data = torch.from_numpy(container.read(tmp_path / "entry").blobs[0]).view(data.dtype).reshape(SHAPE)
        elif request.param == "file order":
            data = data.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
        return ArrayVoxels.of(data)

    yield make
    slots.close()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64], ids=str)
def test_any_box_reads_as_a_slice_of_the_padded_image(holding, dtype):
    data = torch.randn(SHAPE).round(decimals=1).to(dtype)
    voxels = holding(data)
    assert (tuple(voxels.shape), voxels.dtype) == (SHAPE, dtype) and torch.equal(tensor_of(voxels), data)

    @given(st.tuples(*[st.integers(1, 60)] * 3), st.randoms(use_true_random=False))
    def check(size, random):
        padding = padding_for(SHAPE[1:], size)
        padded = torch.nn.functional.pad(data, [n for pair in reversed(padding) for n in pair], value=1)
        corner = [random.randint(0, n - p) for n, p in zip(padded.shape[1:], size, strict=True)]
        expected = padded[(slice(None), *(slice(c, c + p) for c, p in zip(corner, size, strict=True)))]
        start = tuple(c - before for c, (before, _) in zip(corner, padding, strict=True))
        overhung = PaddedVoxels(voxels, torch.ones((), dtype=dtype))
        whole = tensor_of(overhung, tuple(-before for before, _ in padding), padded.shape)
        assert frozen(bits_of(whole)) == frozen(bits_of(padded))
        assert frozen(bits_of(tensor_of(overhung, start, (2, *size)))) == frozen(bits_of(expected))
        if not any(after for _, after in padding):
            voxels.read(start, bits_of(out := torch.empty((2, *size), dtype=dtype)))
            assert torch.equal(out, expected)

    check()

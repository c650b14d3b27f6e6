"""Batches on their way to a real GPU. They are large enough for shared memory, and for a copy to take a while."""

import itertools

import pytest
import torch
import torchio as tio
from helpers import make_queue, make_subjects, needs_cuda, stream

from patchq import SubjectsLoader
from patchq.serving.batches.device import _copy_stream

pytestmark = needs_cuda

BUSY = 200_000_000  # GPU clock cycles, which take about a tenth of a second.


def make_loader(workers=0, patch_transform=None, **options):
    subjects = make_subjects(4, shape=(140, 140, 140))
    queue = make_queue(subjects, 8, 4, tio.UniformSampler(128), num_workers=workers, patch_transform=patch_transform)
    return SubjectsLoader(queue, 2, **options)


def voxels(batch):
    return [batch[name]["data"] for name in ("image", "label")]


def assert_are_the_plain_voxels(found, **options):
    for copies, batch in zip(found, make_loader(**options), strict=True):
        assert all(torch.equal(copy.cpu(), plain) for copy, plain in zip(copies, voxels(batch), strict=True))


@pytest.fixture(params=["default stream", "own stream"])
def trainers_stream(request):
    """The memory that the copies will get holds other values, so that a read too early or too late is seen."""
    with torch.cuda.stream(_copy_stream(torch.device("cuda", torch.cuda.current_device()))):
        torch.full((1 << 28,), 255, dtype=torch.uint8, device="cuda")
    # Later allocations then take no memory from the driver, which would synchronise the streams.
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "own stream" else None):
        torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        yield
    torch.cuda.synchronize()


def test_batches_are_pinned_and_stay_as_they_were_while_shared_blocks_are_reused(workers):
    batches = list(make_loader(workers, pin_memory=True))
    assert all(data.is_pinned() for batch in batches for data in voxels(batch))
    assert stream(batches) == stream(make_loader())


def test_the_trainer_waits_for_a_copy_that_is_late(workers, trainers_stream):
    """This fails without `wait_event`: the trainer's stream then reads each batch before its copy has begun."""
    copy_stream, found = _copy_stream(torch.device("cuda", torch.cuda.current_device())), []
    for batch in make_loader(workers, device="cuda"):
        found.append([data.clone() for data in voxels(batch)])
        with torch.cuda.stream(copy_stream):
            torch.cuda._sleep(BUSY)
    assert_are_the_plain_voxels(found)


def test_a_dropped_batch_is_not_overwritten_while_a_busy_trainer_still_needs_it(workers, trainers_stream):
    """This fails without `record_stream`: a later copy then gets the batch's memory before the clone has run."""
    found = []
    for batch in make_loader(workers, device="cuda"):
        torch.cuda._sleep(4 * BUSY)
        found.append([data.clone() for data in voxels(batch)])
    assert_are_the_plain_voxels(found)


def test_a_tensor_that_collate_fn_computes_on_the_gpu_is_whole(workers, trainers_stream):
    def collate(patches):
        stacked = [torch.stack([patch[name].data for patch in patches]).cuda() for name in ("image", "label")]
        torch.cuda._sleep(BUSY)
        return [data + 0 for data in stacked]

    batches = make_loader(workers, device="cuda", collate_fn=collate)
    assert_are_the_plain_voxels([[data.clone() for data in batch] for batch in batches])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_reaches_neither_the_transforms_nor_the_copies(workers, dtype):
    steps = tio.Compose([tio.RandomAffine(), tio.RandomBlur(), tio.RandomBiasField()])
    with torch.autocast("cuda", dtype), torch.autocast("cpu"):
        found = list(map(voxels, make_loader(workers, steps, device="cuda")))
    assert {data.dtype for data in itertools.chain(*found)} == {torch.float32}
    assert_are_the_plain_voxels(found, patch_transform=steps)


def test_later_epochs_reserve_no_more_gpu_memory(workers):
    loader, reserved = make_loader(workers, device="cuda"), []
    for _ in range(12):
        for _ in loader:
            torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[5]

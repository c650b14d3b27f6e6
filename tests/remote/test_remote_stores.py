"""A Zarr store in a storage is read box by box, and the boxes of a slow store are read at the same time."""

import threading
import time

import ngff_zarr
import numpy as np
import pytest
import torch
import torchio as tio
import zarr
from caches import hits
from helpers import make_queue
from storages import patches

from benchmarks import servers
from patchq import ArrayReader, ForegroundSampler, SubjectError, load_subjects, predict

pytestmark = pytest.mark.slow

PATTERNS = {"image": "{case}/ct.zarr", "label": "{case}/seg.zarr"}
CHUNK = r"^GET [^?]*ct\.zarr.*[/.]\d+[/.]\d+( |$)"


def with_stores(storage, shape=(32, 32, 32), place=4, **options):
    image, label = np.arange(np.prod(shape), dtype=np.int32).reshape(shape), np.zeros(shape, np.uint8)
    label[place : place + 5, 9:14, 18:23] = 1
    for name, data in (("ct", image), ("seg", label)):
        zarr.create_array(storage.disk / f"a/{name}.zarr", data=data, chunks=(8, 8, 8), overwrite=True, **options)
    return storage.upload()


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"shards": (16, 32, 32)}], ids=str)
def test_the_patches_are_those_from_the_disk(storage, workers, options):
    remote, local = with_stores(storage, **options).both(patterns=PATTERNS)
    sampling = {"sampler": ForegroundSampler(6), "samples_per_volume": 10}
    assert patches(remote, 2, num_workers=workers, **sampling) == patches(local, 2, **sampling)


def test_a_server_that_knows_no_ranges_gives_the_same_from_shards(site):
    local = load_subjects(with_stores(site, shards=(16, 32, 32)).disk, patterns=PATTERNS)
    with servers.web_server(site.disk, simple=True) as port:
        assert patches(load_subjects(f"http://127.0.0.1:{port}", patterns=PATTERNS)) == patches(local)


def test_only_the_chunks_of_the_patches_are_read(storage):
    boxes = [one["location"].tolist() for one in make_queue(with_stores(storage).load(patterns=PATTERNS))]
    wanted = sum(np.prod([(box[axis + 3] - 1) // 8 - box[axis] // 8 + 1 for axis in range(3)]) for box in boxes)
    assert len(storage.proxy.requests(CHUNK)) == wanted < 25


def test_an_ome_image_keeps_its_spacing_through_predict(bucket, one_thread):
    image = ngff_zarr.to_ngff_image(
        np.random.default_rng(0).random((12, 16, 20), np.float32), "zyx", dict.fromkeys("zyx", 2)
    )
    ngff_zarr.to_ngff_zarr(str(bucket.disk / "a.ome.zarr"), ngff_zarr.to_multiscales(image, [], chunks=8))
    model, both = torch.nn.Conv3d(1, 3, 1), bucket.upload().both(patterns={"image": "{case}.ome.zarr"})
    ((_, remote),), ((_, local),) = (predict(model, subjects, 8, progress=False) for subjects in both)
    assert torch.equal(remote.data, local.data) and remote.spacing == local.spacing == (2, 2, 2)


@pytest.mark.parametrize("transform", [None, tio.RescaleIntensity()], ids=["boxes", "whole"])
def test_a_changed_store_is_read_again(bucket, folder, workers, transform):
    remote, local = with_stores(bucket).both(patterns=PATTERNS)
    options = {"sampler": tio.LabelSampler(4), "transform": transform}
    queue, expected = make_queue(remote, cache_dir=folder, num_workers=workers, **options), make_queue(local, **options)
    # Two workers begin the first two epochs' visits at once, and either of them may fill the cache.
    assert patches(queue, 3) == patches(expected, 3) and hits(queue) == (transform is not None)
    bucket.remove("a/seg.zarr")
    with_stores(bucket, place=20)
    assert patches(queue) == patches(expected)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("fault", [500, "drop", "cut", "stall"])
def test_a_broken_chunk_is_read_again_and_never_becomes_zeros(storage, fault):
    remote, local = with_stores(storage).both(patterns=PATTERNS)
    storage.proxy.inject(fault, CHUNK, times=2)
    assert patches(remote) == patches(local) and len(storage.proxy.requests(f" {fault}$")) == 2
    storage.proxy.inject(403, CHUNK, times=10**6)
    with pytest.raises(SubjectError, match="was refused"):
        patches(remote)


def test_a_store_that_is_removed_during_a_visit_is_not_served_as_zeros(storage):
    served = iter(make_queue(with_stores(storage).load(patterns=PATTERNS), 1, 20))
    next(served)
    storage.remove("a/ct.zarr")
    with pytest.raises(SubjectError, match=r"ct\.zarr was changed, moved or deleted"):
        list(served)


class Slow:
    """Waits in each read, and notes the most reads that were open at once."""

    open = most = 0
    lock = threading.Lock()

    def __getitem__(self, box):
        with self.lock:
            type(self).open += 1
            type(self).most = max(self.most, self.open)
        time.sleep(0.05)
        with self.lock:
            type(self).open -= 1
        return super().__getitem__(box)


class OwnArray:
    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, box):
        return self._array[box]


@pytest.mark.parametrize(("base", "most"), [(zarr.Array, range(2, 9)), (OwnArray, [1])], ids=["zarr", "unknown"])
def test_boxes_of_a_slow_store_overlap_if_its_library_allows_threads(site, base, most):
    kind = type("Slowed", (Slow, base), {"__module__": base.__module__})

    class Reader(ArrayReader):
        def open(self, path):
            array = zarr.open_array(path)
            return kind(array if base is OwnArray else array.async_array)

    subjects = load_subjects(with_stores(site).disk, patterns={"image": PATTERNS["image"]})
    expected = patches(subjects, samples_per_volume=12)
    subjects[0]["image"].reader = Reader()
    assert patches(subjects, samples_per_volume=12) == expected and kind.most in most

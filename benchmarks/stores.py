"""Patches from Zarr and HDF5, beside bare reads of such boxes: python -m benchmarks.stores [speed] [memory]"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import tensorstore
import torch
import torchio as tio
import zarr

import patchq

SIDE, CHUNK, PATCH = 704, 64, 96
PATCHES, TURNS = 64, 5


def write_stores(folder: Path) -> dict[str, Path]:
    """A smooth int16 volume with noise in every voxel, which packs as a scan does."""
    layout = {"shape": (SIDE,) * 3, "chunks": (CHUNK,) * 3, "dtype": "i2"}
    blosc = zarr.codecs.BloscCodec(cname="zstd", clevel=3, shuffle="shuffle")
    paths = {"Zarr": folder / "a.zarr", "HDF5, gzip": folder / "gzip.h5", "HDF5, plain": folder / "plain.h5"}
    with h5py.File(paths["HDF5, gzip"], "w") as packed, h5py.File(paths["HDF5, plain"], "w") as plain:
        arrays = [
            zarr.create_array(paths["Zarr"], shards=(4 * CHUNK,) * 3, compressors=blosc, **layout),
            packed.create_dataset("raw", compression="gzip", compression_opts=1, shuffle=True, **layout),
            plain.create_dataset("raw", **layout),
        ]
        wave, random = np.sin(np.arange(SIDE, dtype=np.float32) / 40), np.random.default_rng(0)
        for first in range(0, SIDE, 4 * CHUNK):
            slab = (800 * wave[first : first + 4 * CHUNK, None, None] * wave[:, None] * wave).astype(np.int16)
            slab += random.integers(-30, 30, slab.shape, np.int16)
            for array in arrays:
                array[first : first + 4 * CHUNK] = slab
    return paths


def bare_reads(path: Path) -> None:
    """The array is opened once, and its boxes are only read."""
    if path.is_dir():
        array = tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}).result()
    else:
        array = h5py.File(path)["raw"]
    for start in np.random.default_rng().integers(0, SIDE - PATCH + 1, (PATCHES, 3)).tolist():
        np.asarray(array[tuple(slice(first, first + PATCH) for first in start)])


def speed(folder: Path) -> None:
    torch.set_num_threads(1)  # As under torchrun. Idle threads would spin, and count as CPU time.
    print("store | patches a visit | bare, ms | patchq, ms | ratio")
    for name, path in write_stores(folder).items():
        # Each visit gets the store under a new name, so that it finds no chunks from an earlier visit.
        links = [folder / f"{number}-{path.name}" for number in range(16)]
        for link in links:
            link.symlink_to(path)
        subjects = [tio.Subject(image=tio.ScalarImage(link, reader=patchq.ArrayReader())) for link in links]
        for count in (8, 64):
            queue = patchq.Queue(subjects, 16, count, tio.UniformSampler(PATCH), patches_per_epoch=PATCHES)
            loader = patchq.SubjectsLoader(queue, batch_size=2)
            costs: list[list[float]] = [[], []]
            for _ in range(1 + TURNS):
                began = time.process_time()
                bare_reads(path)
                between = time.process_time()
                assert sum(len(batch["location"]) for batch in loader) == PATCHES
                costs[0].append(between - began)
                costs[1].append(time.process_time() - between)
            bare, ours = (1000 * statistics.median(one[1:]) / PATCHES for one in costs)
            print(f"{name} | {count} | {bare:.1f} | {ours:.1f} | {bare / ours:.2f}", flush=True)


def write_sparse(folder: Path, side: int) -> None:
    """An empty volume with a few labelled blobs."""
    random = np.random.default_rng(0)
    image, label = (
        zarr.create_array(folder / f"{name}.zarr", shape=(side,) * 3, chunks=(CHUNK,) * 3, dtype=dtype, overwrite=True)
        for name, dtype in [("image", "i2"), ("label", "u1")]
    )
    for number, start in enumerate(random.integers(0, side - 150, (20, 3)).tolist()):
        box = tuple(slice(first, first + 150) for first in start)
        image[box], label[box] = random.integers(1, 1000, (150,) * 3), 1 + number % 3


def train(folder: Path) -> str:
    image, label = (folder / f"{name}.zarr" for name in ("image", "label"))
    reader = patchq.ArrayReader()
    subject = tio.Subject(image=tio.ScalarImage(image, reader=reader), label=tio.LabelMap(label, reader=reader))
    queue = patchq.Queue([subject], 8, 16, patchq.ForegroundSampler(PATCH), patch_transform=tio.RandomAffine())
    model, seconds, labelled = torch.nn.Conv3d(1, 4, 4, stride=4), [], 0
    for _ in range(3):
        began = time.perf_counter()
        for batch in patchq.SubjectsLoader(queue, batch_size=2):
            labels = batch["label"][tio.DATA][:, 0].long()
            logits = model(batch["image"][tio.DATA].float())  # It is small, so that the memory is the loader's.
            torch.nn.functional.cross_entropy(logits, labels[:, ::4, ::4, ::4]).backward()
            labelled += int(labels.flatten(1).any(1).sum())
        seconds.append(time.perf_counter() - began)
    assert labelled > 5
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} | {seconds[0]:.0f} | {seconds[-1]:.1f}"


def memory(folder: Path) -> None:
    print("side | peak MiB of the process | first epoch, with the index, s | a later epoch, s", flush=True)
    for side in (1024, 2048, 4096):
        for job in ("--write", "--train"):  # Each in a new process, since a child inherits its parent's peak.
            subprocess.run([sys.executable, "-m", "benchmarks.stores", job, folder, str(side)], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_sparse(Path(sys.argv[2]), int(sys.argv[3]))
    elif sys.argv[1:2] == ["--train"]:
        print(f"{sys.argv[3]} | {train(Path(sys.argv[2]))}")
    else:
        for part in (memory, speed):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                with tempfile.TemporaryDirectory() as temporary:
                    part(Path(temporary))

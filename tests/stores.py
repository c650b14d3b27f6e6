"""Arrays in every kind of store, written by each format's own library."""

import warnings

import blosc2
import numpy as np
import pytest
import torchio as tio

from patchq import ArrayReader

h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr", "3")

CHUNK = (4, 5, 3)
ENDINGS = {"npy": ".npy", "npz": ".npz", "b2nd": ".b2nd", "hdf5": ".h5", "hdf5-plain": ".h5"}
ENDINGS |= dict.fromkeys(["zarr2", "zarr2-flat", "zarr3", "zarr3-sharded", "ome-0.4", "ome-0.5"], ".zarr")
KINDS = list(ENDINGS)
LAZY_KINDS = [kind for kind in KINDS if kind != "npz"]


def store(kind, stem, data, chunk=CHUNK):
    """Write an array, and return its path. The store keeps the array's byte order and memory order if it can."""
    path, chunks = stem.with_suffix(ENDINGS[kind]), (1,) * (data.ndim - 3) + tuple(chunk)[-data.ndim :]
    chunks, is_fortran = tuple(map(min, chunks, data.shape)), not data.flags.c_contiguous
    if kind == "npy":
        np.save(path, data)
    elif kind == "npz":
        np.savez_compressed(path, volume=data)
    elif kind == "b2nd":
        blosc2.asarray(np.ascontiguousarray(data), urlpath=str(path), mode="w", chunks=chunks, blocks=chunks)
    elif kind.startswith("hdf5"):
        with h5py.File(path, "w") as file:
            packing = {"chunks": chunks, "compression": "gzip"} if kind == "hdf5" else {}
            file.create_dataset("scans/volume", data=data, **packing)
            file["scans/spacing"] = [1, 2, 3]
    elif kind.startswith("zarr2"):
        separator = {"name": "v2", "separator": "." if kind.endswith("flat") else "/"}
        options = {"zarr_format": 2, "order": "F" if is_fortran else "C", "chunk_key_encoding": separator}
        zarr.create_array(path, shape=data.shape, dtype=data.dtype, chunks=chunks, overwrite=True, **options)[:] = data
    elif kind.startswith("zarr3"):
        options = {"shards": tuple(2 * n for n in chunks)} if kind.endswith("sharded") else {}
        if data.dtype.byteorder == ">":
            options["serializer"] = zarr.codecs.BytesCodec(endian="big")
        if is_fortran:
            options["filters"] = [zarr.codecs.TransposeCodec(order=range(data.ndim)[::-1])]
        zarr.create_array(path, shape=data.shape, dtype=data.dtype, chunks=chunks, overwrite=True, **options)[:] = data
    else:
        write_ome(path, data.astype(data.dtype.newbyteorder("=")), "czyx"[-data.ndim :], kind[4:], chunks)
    return path


def write_ome(path, data, axes, version="0.5", chunks=4, levels=(), **options):
    import ngff_zarr

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        image = ngff_zarr.to_ngff_image(data, dims=list(axes), **options)
        method = ngff_zarr.Methods.ITKWASM_BIN_SHRINK
        scales = ngff_zarr.to_multiscales(image, scale_factors=list(levels), chunks=chunks, method=method, cache=False)
        ngff_zarr.to_ngff_zarr(str(path), scales, version=version, overwrite=True)
    return path


def stored_subject(kind, folder, index=0, **arrays):
    return _subject(
        index,
        {
            name: {"path": store(kind, folder / f"{name}{index}", data), "reader": ArrayReader()}
            for name, data in arrays.items()
        },
    )


def held_subject(index=0, **arrays):
    """The same subject in memory."""
    native = {name: data.astype(data.dtype.newbyteorder("=")) for name, data in arrays.items()}
    return _subject(index, {name: {"tensor": data.reshape(-1, *data.shape[-3:])} for name, data in native.items()})


def _subject(index, images):
    made = {name: (tio.LabelMap if name == "label" else tio.ScalarImage)(**how) for name, how in images.items()}
    return tio.Subject(made, index=index)


class Noting(ArrayReader):
    """A reader that notes the shape of each read, in this process."""

    reads = []  # noqa: RUF012

    def open(self, path):
        return _Noted(super().open(path), self.note)

    def note(self, values):
        self.reads.append(values.shape)


class _Noted:
    def __init__(self, array, note):
        self.array, self.shape, self.dtype, self.chunks, self.note = array, array.shape, array.dtype, array.chunks, note

    def __getitem__(self, box):
        self.note(values := np.asarray(self.array[box]))
        return values

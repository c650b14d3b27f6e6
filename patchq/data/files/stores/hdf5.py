"""Open an array in an HDF5 file without reading it, and find the other files that hold its voxels."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchq.core.errors import SubjectError, error_like
from patchq.data.files.stores.arrays import KEPT_UNPACKED, library, only_key


def open_hdf5(path: Path, key: str | None) -> Any:
    h5py = library("h5py", "hdf5", path)
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")  # It adds filters such as Blosc to h5py.
    file = _file(h5py, path)
    if key is None or not isinstance(file.get(key), h5py.Dataset):
        found = dict(_arrays_in(h5py, file, "", set()))
        if key not in found:
            key = only_key(path, key, [name for name, one in found.items() if one is None or one >= 3] or list(found))
        if found[key] is None:
            target = file.get(key, getlink=True)
            message = f"{path} has a link from {key!r} to {target.path!r} in {target.filename}, which is missing."
            raise error_like(SubjectError, FileNotFoundError, f"{message} Restore that file.")
    if (array := file[key]).id.get_create_plist().get_nfilters():
        return array
    # With a cache, HDF5 reads whole chunks even if they are not packed. That is slower than reading only the box.
    del array
    (access := h5py.h5p.create(h5py.h5p.DATASET_ACCESS)).set_chunk_cache(521, 1 << 20, 0.75)
    return h5py.Dataset(h5py.h5d.open(file.id, key.encode(), access), readonly=True)


def _file(h5py: Any, path: Path) -> Any:
    """Open a file so that neither this process nor another is kept from opening it in any way."""
    for other in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        with contextlib.suppress(OSError, ValueError):
            if other.get_intent() & h5py.h5f.ACC_RDWR and os.path.samefile(other.name, path):
                h5py.h5f.flush(other)  # What this process has written may not be on the disk yet.
                return h5py.File(other.reopen())
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    # A process's handles of one file must agree in their mode and their locking, unless their drivers differ.
    # With nothing to log, this driver reads as the default one does.
    access.set_fapl_log(b"", 0, 0)
    access.set_file_locking(False, True)
    access.set_cache(0, 10007, KEPT_UNPACKED, 0)
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, access))


def _arrays_in(h5py: Any, group: Any, prefix: str, seen: set[Any]) -> Iterator[tuple[str, int | None]]:
    """Yield each array's name and number of axes. A broken link to another file may be an array, and has None."""
    seen.add(group.id)
    links = {name: group.get(name, getlink=True) for name in group}
    for name in sorted(links, key=lambda name: (isinstance(links[name], h5py.SoftLink), name)):
        if (member := group.get(name)) is None:
            yield from [(prefix + name, None)] if isinstance(links[name], h5py.ExternalLink) else []
        elif isinstance(member, h5py.Group) and member.id not in seen:
            yield from _arrays_in(h5py, member, f"{prefix}{name}/", seen)
        elif isinstance(member, h5py.Dataset) and member.id not in seen:
            seen.add(member.id)
            yield prefix + name, member.ndim


def files_of(array: Any, within: tuple[Any, ...] = ()) -> list[Path]:
    """Return the files that hold an HDF5 array, and none for any other array.

    Raise an error if a part of it is lost, since HDF5 would fill that part with zeros.
    """
    if (h5py := sys.modules.get("h5py")) is None or not isinstance(array, h5py.Dataset):
        return []
    files = [own := Path(os.fsdecode(h5py.h5f.get_name(array.id)))]
    if array.id in within:
        raise SubjectError(f"{own} holds a virtual dataset that is its own source. Make it again.")
    left = array.size * array.dtype.itemsize
    for name, offset, size in array.external or ():
        raw = Path(os.fsdecode(array.id.get_access_plist().get_efile_prefix()), name)
        if (needed := min(size, left)) and (not raw.is_file() or raw.stat().st_size < offset + needed):
            raise SubjectError(f"{own} keeps its voxels in {raw}, which is missing or cut short. Restore that file.")
        files, left = [*files, raw] if needed else files, left - needed
    sources: dict[tuple[str, str], Any] = {}
    for part in array.virtual_sources() if array.is_virtual else ():
        if "%b" in part.file_name + part.dset_name:  # Such a dataset ends where its numbered sources do.
            continue
        file_name, name = (text.replace("%%", "%") for text in (part.file_name, part.dset_name))
        if (file_name, name) not in sources:
            sources[file_name, name] = None
            with contextlib.suppress(OSError):
                source = _file(h5py, own if file_name == "." else _source_file(array, own, file_name)).get(name)
                if isinstance(source, h5py.Dataset):
                    sources[file_name, name] = source.shape
                    files += files_of(source, (*within, array.id))
        if (shape := sources[file_name, name]) is None or not _holds(h5py, shape, part):
            raise SubjectError(
                f"{own} holds a virtual dataset, whose source {name!r} in {file_name} is missing, damaged or cut "
                "short. Restore that file."
            )
    return list(dict.fromkeys(files))


def _source_file(array: Any, own: Path, name: str) -> Path:
    """Return the file that HDF5 takes for a source of a virtual dataset."""
    if (path := Path(name)).is_absolute() and not path.exists():
        path = Path(path.name)
    given = [*os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep), array.id.get_access_plist().get_virtual_prefix()]
    folders: list[Any] = [*map(os.fsdecode, filter(None, given)), own.parent, "", own.resolve().parent]
    return next((file for folder in folders if (file := Path(folder, path)).exists()), path)


def _holds(h5py: Any, shape: tuple[int, ...], part: Any) -> bool:
    """Tell whether a source of this shape has all the voxels that a virtual dataset takes from it."""
    for space in (part.vspace, part.src_space):
        is_regular = space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
        if is_regular and any(h5py.h5s.UNLIMITED in sizes for sizes in space.get_regular_hyperslab()):
            return True  # It grows with its source.
    if part.src_space.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(math.prod(shape) == part.vspace.get_select_npoints())
    last = (part.src_space.get_select_bounds() or [()])[-1]
    return all(index < size for index, size in zip(last, shape, strict=False))

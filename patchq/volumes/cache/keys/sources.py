"""Identify an image by the contents of its files, and hash each file only once."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import re
import time
from pathlib import Path

import xxhash

from patchq.core import system
from patchq.data.files import trees
from patchq.data.files.members import members
from patchq.volumes.cache import notes

Stamps = tuple[tuple[str, int, int, int, int], ...]
"""Each file's path, inode, size, modification time and change time."""

MOST_HASHED = 1 << 28
"""The most bytes that are hashed of the files that a transform names. Further files are known by their stamps."""
MOST_IN_A_NAMED_FOLDER = 10_000


def stamps_of(path: Path) -> Stamps:
    return tuple(_stamp(file, os.stat(file)) for file in members(path))


def tree_of(folder: Path, cache: Path, *, is_source: bool) -> bytes | None:
    """Return a digest of what `members` leaves out of a folder: the names of its files, and all in its subfolders.

    Return None for a large folder that is not an image's source.
    """
    found = list(itertools.islice(trees.walk(folder, cache), None if is_source else MOST_IN_A_NAMED_FOLDER + 1))
    if not is_source and len(found) > MOST_IN_A_NAMED_FOLDER:
        return None
    files = {name: stat for name, stat in found if trees.is_file(stat)}
    deep = tuple(_stamp(folder / name, stat) for name, stat in files.items() if "/" in name)
    is_hashed = deep and (is_source or sum(size for _, _, size, *_ in deep) <= MOST_HASHED)
    facts = ascii([list(files), content_of(deep, cache) if is_hashed else deep])
    return xxhash.xxh3_128_digest(facts.encode())


def _stamp(file: Path, stat: os.stat_result) -> tuple[str, int, int, int, int]:
    return os.path.abspath(file), stat.st_ino, stat.st_size, stat.st_mtime_ns, system.change_time(stat)


def content_of(stamps: Stamps, folder: Path | None) -> str:
    """Return a digest of these files. This process remembers it, and a note in the cache `folder` tells others."""
    # A file that was changed within the present tick of its clock may change again and keep its times.
    now = time.time_ns()
    is_fresh = any(abs(now - changed) < (2e7 if changed % 10**9 else 2e9) for *_, changed in stamps)
    return _hashed(stamps) if is_fresh else _remembered(stamps, folder)


@functools.lru_cache(maxsize=1 << 16)
def _remembered(stamps: Stamps, folder: Path | None) -> str:
    if folder is None:
        return _hashed(stamps)
    real = [(os.path.realpath(name), *rest) for name, *rest in stamps]
    note = folder / f"{hashlib.sha256(ascii(real).encode()).hexdigest()[:40]}.patchq.source"
    if re.fullmatch(rb"[0-9a-f]{32}", found := notes.read(note) or b""):
        return found.decode()
    notes.write(note, (digest := _hashed(stamps)).encode())
    return digest


def _hashed(stamps: Stamps) -> str:
    digest = xxhash.xxh3_128()
    for name, *_ in stamps:
        with open(name, "rb", buffering=0) as file:
            while chunk := file.read(1 << 18):
                digest.update(chunk)
            digest.update(file.tell().to_bytes(8, "little"))
    return digest.hexdigest()

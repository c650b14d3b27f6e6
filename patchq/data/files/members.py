"""Find the files on disk that make up one image."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from patchq.core import system

_NIFTI = re.compile(r"(.*)\.(nii|hdr|img)(\.gz)?", re.IGNORECASE | re.DOTALL)
_DATA_FILE = re.compile(rb"^(?:data ?file *:|ElementDataFile *=) *(.*?)\r?$", re.IGNORECASE | re.MULTILINE)
_NOT_UTF8 = re.compile("[\ud800-\udfff]")  # Python keeps such bytes of a name as surrogates.

_KNOWN = frozenset(
    """.nii .hdr .img .nrrd .nhdr .mha .mhd .mgh .mgz .par .rec .head .brik .mnc .gipl .mrc .vtk .dcm .tif .tiff .png
    .jpg .jpeg .bmp .npy .npz .pt""".split()  # noqa: SIM905
)
IMAGE_FILE = re.compile(
    r"\.(nii|hdr|img|nrrd|nhdr|mha|mhd|mgz|mgh|mnc|gipl|mrc|vtk|dcm|tiff?|png|jpe?g|bmp)(\.gz)?$",
    re.IGNORECASE,
)
NIFTI = (".nii", ".hdr", ".img")
PICTURES = (".png", ".bmp", ".jpg", ".jpeg", ".tif", ".tiff")
"""The formats that hold colours."""

Stamp = tuple[str, int, int, int]


@functools.lru_cache(maxsize=1 << 16)  # It is asked several times at every visit.
def extension(path: Path | str) -> str:
    """Return the format's suffix in lower case, without `.gz`."""
    return os.path.splitext(os.path.basename(path).lower().removesuffix(".gz"))[1]


def members(path: Path) -> list[Path]:
    """Return every file that is read for the image at `path`. A header comes before its data."""
    kind = extension(path)
    if kind in (".hdr", ".img"):
        return _pair(path)
    if kind in (".nhdr", ".nrrd", ".mhd", ".mha"):
        return [path, *_data_files(path)]
    if kind in (".par", ".rec", ".head", ".brik"):
        return sorted(path.parent.glob(glob.escape(path.name.rsplit(".", 1 + _zipped(path))[0]) + ".*"))
    if kind in (".tif", ".tiff") and path.stem.lower().endswith(".ome"):
        return _ome_files(path)
    if os.path.isdir(path):
        return sorted(file for file in path.iterdir() if file.is_file())
    return [path]


def has_known_members(path: Path) -> bool:
    """Tell whether a format's `members` are sure to hold its voxels. Other formats may only point to them."""
    return extension(path) in _KNOWN


def stamps(path: Path) -> tuple[Stamp, ...]:
    """Return values that change whenever the image does. The change time catches copies that keep the mtime."""
    stats = ((os.path.abspath(file), os.stat(file)) for file in members(path))
    return tuple((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)


def is_shadowed(path: Path) -> bool:
    """Tell whether another NIfTI file has the same stem. ITK may then read the other file's voxels."""
    if not (match := _NIFTI.fullmatch(str(path))):
        return False
    own = {str(file).lower() for file in members(path)}
    endings = [kind + zipped for kind in (".nii", ".hdr", ".img") for zipped in ("", ".gz")]
    others = [ending for ending in endings if (match[1] + ending).lower() not in own]
    return any(os.path.exists(match[1] + cased) for other in others for cased in (other, other.upper()))


def has_plain_name(path: Path) -> bool:
    """Tell whether a path is valid UTF-8. SimpleITK aborts the process on any other."""
    return not _NOT_UTF8.search(str(path))


@contextlib.contextmanager
def with_plain_names(files: list[Path], *, always: bool = False) -> Iterator[list[Path]]:
    """Yield the files, or links to them in a new folder if a name is not plain."""
    if not always and all(map(has_plain_name, files)):
        yield files
        return
    with tempfile.TemporaryDirectory(prefix="patchq-") as folder:
        names = [_NOT_UTF8.sub(lambda match: f"_{ord(match[0]):x}", file.name) for file in files]
        for file, name in zip(files, names, strict=True):
            for one in {name, file.name}:  # A detached header gives the old name of its data.
                system.link_or_copy(file, Path(folder, one))
        yield [Path(folder, name) for name in names]


@contextlib.contextmanager
def name_for_itk(path: Path) -> Iterator[Path]:
    """Yield a name under which SimpleITK can be given the image file at `path`."""
    if has_plain_name(path):
        yield path
        return
    with with_plain_names(files := members(path)) as names:
        yield names[files.index(path)]


def text_header(path: Path) -> bytes:
    """Return the text at the start of an NRRD or MetaImage file."""
    with open(path, "rb") as file:
        lines = [file.readline()]
        last = rb"\r?\n" if lines[0].startswith(b"NRRD") else rb"(?i)\s*ElementDataFile *= *LOCAL\s*"
        while lines[-1] and not re.fullmatch(last, lines[-1]) and b"\0" not in lines[-1]:
            lines.append(file.readline())
    return b"".join(lines)


def _zipped(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def _pair(path: Path) -> list[Path]:
    match = _NIFTI.fullmatch(str(path))
    assert match is not None
    is_header = match[2].lower() == "hdr"
    other = ".img" if is_header else ".hdr"
    endings = [other + ".gz", other] if match[3] else [other, other + ".gz"]
    cased = [e.upper() for e in endings] + endings if match[2].isupper() else endings + [e.upper() for e in endings]
    partner = [Path(match[1] + ending) for ending in cased if os.path.exists(match[1] + ending)][:1]
    return [path, *partner] if is_header else [*partner, path]


def _data_files(path: Path) -> list[Path]:
    header = text_header(path)
    if not (match := _DATA_FILE.search(header)):
        return []
    value = os.fsdecode(match[1]).strip()
    if value.upper() == "LOCAL":
        return []
    if value.split()[:1] == ["LIST"]:
        return [path.parent / line.strip() for line in os.fsdecode(header[match.end() :]).splitlines() if line.strip()]
    if numbered := re.fullmatch(r"(.*?)%\d*d(\S*)(?: +-?\d+)*", value):
        pattern = f"{glob.escape(str(path.parent / (numbered[1] + '_')))[:-1]}*{glob.escape(numbered[2])}"
        return sorted(map(Path, glob.glob(pattern)))
    return [path.parent / value]


def _ome_files(path: Path) -> list[Path]:
    """Return an OME-TIFF, and the other files that hold its planes."""
    import tifffile

    with contextlib.suppress(Exception):  # Reading the file will name its damage.
        named = ElementTree.fromstring(tifffile.tiffcomment(path) or "").iterfind(".//{*}UUID[@FileName]")
        others = {path.parent / one.attrib["FileName"] for one in named} - {path}
        return [path, *sorted(filter(os.path.isfile, others))]
    return [path]

"""A file with fewer voxels than its header says is never filled up, and no file can end the process."""

import io
import json
import os
import re
import struct
import subprocess
import sys
import zlib

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from layouts import IMAGE, frames_at, series, whole
from PIL import Image

from patchq import SubjectError

NOISE = np.random.default_rng(0).integers(1, 100, (64, 64), np.uint8)


def png(width, height, rows, bits=8, colours=0, interlaced=False):
    head = struct.pack(">IIBBxxB", width, height, bits, colours, interlaced)
    chunks = [b"IHDR" + head, b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def interlaced(lost):
    passes = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
    rows = [row for x, y, across, down in passes for row in NOISE[y::down, x::across]]
    return png(64, 64, rows[: len(rows) - lost], interlaced=True)


def saved(kind, data=NOISE, **options):
    Image.fromarray(data).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff(lost, **options):
    tifffile.imwrite(file := io.BytesIO(), NOISE[: 64 - 16 * lost], metadata=None, **options)
    file.seek(0)
    with tifffile.TiffFile(file) as opened:
        opened.pages[0].tags["ImageLength"].overwrite(64)
        if "rowsperstrip" not in options and "tile" not in options:
            opened.pages[0].tags["RowsPerStrip"].overwrite(64)
    return file.getvalue() + bytes(2000)


def ome(lost):
    tifffile.imwrite(file := io.BytesIO(), np.stack([NOISE] * 2), ome=True, metadata={"axes": "ZYX"})
    return file.getvalue().replace(b'SizeZ="2"', b'SizeZ="%d"' % (2 + lost))


def jpeg(lost, **options):
    """Its last block is mid-grey, as the decoder's filling is."""
    data = saved("JPEG", np.pad(NOISE[: 56 - 8 * lost], ((0, 8), (0, 0)), constant_values=128), quality=100, **options)
    return re.sub(rb"(?s)(\xff[\xc0\xc2]\0.\x08)..", b"\\1\0\x40", data, count=1)


def nrrd(encoding, sizes="64 64", extra=""):
    head = f"NRRD0004\ntype: uchar\ndimension: {len(sizes.split())}\nsizes: {sizes}\nencoding: {encoding}\n"
    return f"{head}{extra}\n".encode()


def mha(lines, sizes="64 64"):
    head = f"ObjectType = Image\nNDims = {len(sizes.split())}\nDimSize = {sizes}\nElementType = MET_UCHAR\n{lines}\n"
    return f"{head}ElementDataFile = LOCAL\n".encode()


def vtk(encoding, sizes="64 64 1"):
    head = f"# vtk DataFile Version 3.0\nx\n{encoding}\nDATASET STRUCTURED_POINTS\nDIMENSIONS {sizes}\nSPACING 1 1 1\n"
    return f"{head}ORIGIN 0 0 0\nPOINT_DATA 4096\nSCALARS s unsigned_char 1\nLOOKUP_TABLE default\n".encode()


def raw(lost):
    return NOISE.tobytes()[: NOISE.size - lost]


def text(lost):
    return " ".join(map(str, raw(lost))).encode()


def packed_mha(lost):
    stream = zlib.compress(raw(0))
    return mha(f"BinaryData = True\nCompressedData = True\nCompressedDataSize = {len(stream) - 99 * lost}") + stream


SHORT = {
    "rows.png": lambda lost: png(64, 64, NOISE[: 64 - lost]),
    "interlaced.png": interlaced,
    "deep.png": lambda lost: png(64, 64, NOISE[: 64 - lost].repeat(3, 1).astype(">u2"), 16, 2),
    "rows.bmp": lambda lost: saved("BMP")[: -64 * lost or None],
    "strips.tif": lambda lost: tiff(lost, rowsperstrip=16, compression="zlib"),
    "tiles.tif": lambda lost: tiff(lost, tile=(16, 16)),
    "raw.tif": tiff,
    "packed.tif": lambda lost: tiff(lost, compression="lzw"),
    "planes.ome.tif": ome,
    "blocks.jpg": jpeg,
    "restarts.jpg": lambda lost: jpeg(lost, restart_marker_rows=1),
    "progressive.jpg": lambda lost: jpeg(lost, progressive=True),
    "text.nrrd": lambda lost: nrrd("ascii") + text(lost),
    "hex.nrrd": lambda lost: nrrd("hex") + raw(lost).hex().encode(),
    "tail.nrrd": lambda lost: nrrd("raw", extra="byte skip: -1\n") + raw(lost),
    "text.mha": lambda lost: mha("BinaryData = False") + text(lost) + b"\n",
    "packed.mha": packed_mha,
    "text.vtk": lambda lost: vtk("ASCII") + text(lost),
    "raw.vtk": lambda lost: vtk("BINARY") + raw(lost),
}


@pytest.mark.parametrize("name", SHORT)
def test_a_short_file_is_refused_and_a_whole_one_is_read(tmp_path, name):
    (path := tmp_path / name).write_bytes(SHORT[name](0))
    assert np.abs(whole(path, (64, 64, 1)).image.numpy()[0, :, :56, 0] - NOISE[:56].T.astype(int)).max() <= (
        2 * name.endswith("jpg")
    )
    path.write_bytes(SHORT[name](1))
    with pytest.raises(SubjectError, match=f"{name}.*(truncated|corrupted)"):
        whole(path, (1, 1, 1), allow=["ambiguous"])


CAPPED = """
import json, os, resource, signal, sys
import patchq, torchio as tio
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30,) * 2)
signal.alarm(60)
outcomes = {}
for name in os.listdir():
    subjects = [tio.Subject(image=tio.ScalarImage(name))]
    try:
        (patch,) = patchq.Queue(subjects, 1, 1, tio.UniformSampler((12, 11, 1)))
        ((_, result),) = patchq.predict(lambda x: x, subjects, 16, output="values", progress=False)
        outcomes[name] = round(float(result.data.sum()))
    except patchq.PatchqError as error:
        outcomes[name] = str(error)
print(json.dumps(outcomes))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The cap and such names need Linux.")
def test_no_header_and_no_name_can_end_a_process_that_has_little_memory(tmp_path):
    (folder := tmp_path / "files").mkdir()
    huge = {
        "text.nrrd": nrrd("ascii", "1500 1500 1500") + text(0),
        "packed.nrrd": nrrd("gzip", "1200 1200 1200") + bytes(2_000_000),
        "text.mha": mha("BinaryData = False", "1500 1500 1500") + text(0),
        "text.vtk": vtk("ASCII", "1500 1500 1500") + text(0),
        "a.png": png(60_000, 60_000, NOISE),
        "a.jpg": saved("JPEG").replace(b"\x08\0\x40\0\x40", b"\x08\xf0\0\xf0\0"),
        "a.bmp": saved("BMP").replace(struct.pack("<ii", 64, 64), struct.pack("<ii", 60_000, 60_000)),
    }
    for name, content in huge.items():
        (folder / name).write_bytes(content)
    tifffile.imwrite(folder / "a.tif", NOISE, compression="zlib", metadata=None)
    with tifffile.TiffFile(folder / "a.tif", mode="r+") as opened:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            opened.pages[0].tags[tag].overwrite(60_000)
    (data := pydicom.dcmread(frames_at(tmp_path, (0, 2)))).compress(pydicom.uid.RLELossless)
    data.Rows = data.Columns = 30_000
    data.save_as(folder / "a.dcm")
    names = [f"\udce9{ending}" for ending in (".nii.gz", ".nrrd", ".mhd", ".tif")]
    for name in names:
        sitk.WriteImage(sitk.GetImageFromArray(IMAGE.T.astype("u2")), plain := folder / f"b{name[1:]}")
        plain.rename(folder / name)
    series(folder / "\udce9", IMAGE, name="\udce8{}.dcm")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run([sys.executable, "-c", CAPPED], cwd=folder, env=environment, capture_output=True, check=True)
    outcomes = json.loads(done.stdout)
    for name in (*huge, "a.tif", "a.dcm"):
        assert re.search("header promises|by its header", outcomes[name]), outcomes[name]
    for name in (*names, "\udce9"):
        assert outcomes[name] == pytest.approx(IMAGE.astype("u2").sum(), rel=1e-4), ascii(outcomes[name])

"""Small datasets on disk, and what `check` says of them."""

import json
import struct
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import torchio as tio
from helpers import AFFINE, SHAPE, arrays, make_queue
from pydicom import uid
from typer.testing import CliRunner

from patchq.cli import app

IMAGE, LABEL = arrays(0)


def nifti(path, data, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(data, affine, dtype=data.dtype), path)
    return path


def table(folder, *rows):
    (folder / "table.csv").write_text("\n".join(",".join(map(str, row)) for row in rows), encoding="utf-8")
    return folder / "table.csv"


def describe(folder, **keys):
    for part in ("imagesTr", "labelsTr"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "dataset.json").write_text(json.dumps(keys))
    return folder


def nnunet(folder, cases="ab", channels=1, **keys):
    """Channel c of the nth case has the image of `arrays(10 * n + c)`."""
    for number, case in enumerate(cases):
        for channel in range(channels):
            nifti(folder / f"imagesTr/{case}_{channel:04}.nii.gz", arrays(10 * number + channel)[0])
        nifti(folder / f"labelsTr/{case}.nii.gz", LABEL)
    usual = {
        "file_ending": ".nii.gz",
        "channel_names": dict.fromkeys(map(str, range(channels)), "MR"),
        "labels": {"background": 0, "one": 1, "two": 2},
        "numTraining": len(cases),
    }
    return describe(folder, **usual | keys)


def series(folder, stored, heights=None, slopes=None, *, name="{:03}.dcm", series_uid="1.2.3", shear=0, **tags):
    """A DICOM slice for each plane of the (W, H, D) integers."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(stored.shape[2]):
        height = number if heights is None else heights[number]
        data = pydicom.Dataset()
        data.file_meta = pydicom.dataset.FileMetaDataset()
        data.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        data.update(
            {
                "SOPClassUID": uid.CTImageStorage,
                "SOPInstanceUID": f"{series_uid}.{number}",
                "Modality": "CT",
                "StudyInstanceUID": "1.2",
                "SeriesInstanceUID": series_uid,
                "InstanceNumber": number + 1,
                "ImagePositionPatient": [0, shear * height, height],
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "PixelSpacing": [1, 1],
                "RescaleIntercept": 0,
                "RescaleSlope": 1 if slopes is None else slopes[number],
                **tags,
            }
        )
        data.set_pixel_data(stored[:, :, number].T.astype("<u2"), "MONOCHROME2", 16, generate_instance_uid=False)
        data.save_as(folder / name.format(number), enforce_file_format=True)
    return folder


def whole(subject, shape=SHAPE, **options):
    """A subject as a queue serves it."""
    subject = tio.Subject(image=tio.ScalarImage(subject)) if isinstance(subject, Path) else subject
    (patch,) = make_queue([subject], 1, 1, tio.UniformSampler(shape), **options)
    return patch


def checked(path, *options):
    """The report of `patchq check`, as JSON."""
    arguments = ["check", str(path), "--patch-size", "4,4,1", "--num-workers", "1", "--json", *options]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code < 2, result.output
    return json.loads(result.stdout)


def problems(path, *options):
    return [(problem["kind"], problem["message"]) for problem in checked(path, *options)["problems"]]


def shifted(*offset, affine=AFFINE):
    """`affine`, moved by so many voxels."""
    return affine @ nib.affines.from_matvec(np.eye(3), offset)


def summary(subjects):
    return [
        {key: (type(v), v.path) if isinstance(v, tio.Image) else v for key, v in subject.items()}
        for subject in subjects
    ]


def items(**values):
    (made := pydicom.Dataset()).update(values)
    return [made]


def frames_at(folder, heights, **facts):
    """Save one enhanced DICOM file, with a frame at each height."""
    data = pydicom.dcmread(series(folder / "s", IMAGE[:, :, :1]) / "000.dcm")
    data.set_pixel_data(IMAGE.T[: len(heights)].astype("<u2"), "MONOCHROME2", 16)
    (plane,) = items(PlaneOrientationSequence=items(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]))
    each = [items(PlanePositionSequence=items(ImagePositionPatient=[0, 0, z]))[0] for z in heights]
    data.update({"SharedFunctionalGroupsSequence": [plane], "PerFrameFunctionalGroupsSequence": each, **facts})
    (folder / "one").mkdir()
    data.save_as(path := folder / "one" / "frames.dcm")
    return path


def scaled(path, data, slope, intercept=0, intent="vector"):
    """Save a NIfTI file with these stored values, and with a scaling in its header."""
    (image := nib.Nifti1Image(data, np.eye(4), dtype=data.dtype)).header.set_intent(intent)
    struct.pack_into("<2f", content := bytearray(image.to_bytes()), 112, slope, intercept)
    path.write_bytes(content)
    return path

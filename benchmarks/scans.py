"""Inputs of any size and format, made from the MNI152 template."""

from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
import torch
import torchio as tio
from torch.nn.functional import interpolate

from benchmarks.workloads import Workload, volumes

HIPPOCAMPUS = (35, 50, 35)
Pairs = list[tuple[Path, Path]]


def scaled(shape: tuple[int, ...], size: float) -> tuple[int, ...]:
    """Return a shape with `size` times the voxels."""
    return tuple(round(side * size ** (1 / len(shape))) for side in shape)


def subjects_of(pairs: Pairs) -> list[tio.Subject]:
    return [tio.Subject(image=tio.ScalarImage(image), label=tio.LabelMap(label)) for image, label in pairs]


@dataclass(frozen=True)
class Scans:
    """Makes scans, and writes them into one folder."""

    head: tuple[torch.Tensor, torch.Tensor]
    hippocampus: Path | None
    folder: Path

    @classmethod
    def of_the_template(cls, folder: Path, hippocampus: Path | None) -> "Scans":
        (pair,) = volumes(folder, Workload((), subjects=1))
        image, label = (torch.from_numpy(nib.load(path).get_fdata(dtype="f"))[None, None] for path in pair)
        return cls((image, label), hippocampus, folder)

    def into(self, folder: Path) -> "Scans":
        return replace(self, folder=folder)

    def arrays(self, shape: tuple[int, ...], seed: int = 0, dtype: str = "float32") -> tuple[np.ndarray, np.ndarray]:
        """Return the head at this shape with noise of its own, and its tissues as a label."""
        image, label = (interpolate(one, shape)[0, 0].numpy() for one in self.head)
        noise = 20 * np.random.default_rng(seed).standard_normal(shape, np.float32)
        return (image + noise).astype(dtype), label.astype(np.uint8)

    def in_memory(self, shape: tuple[int, ...], count: int) -> list[tio.Subject]:
        pairs = (self.arrays(shape, seed) for seed in range(count))
        return [
            tio.Subject(image=tio.ScalarImage(tensor=a[None]), label=tio.LabelMap(tensor=b[None])) for a, b in pairs
        ]

    def files(self, shape: tuple[int, ...], count: int, ending: str, dtype: str = "int16") -> Pairs:
        """Write a Decathlon's folders. Every format but .nii is compressed."""
        pairs = [self._places(f"case{number}{ending}") for number in range(count)]
        for seed, paths in enumerate(pairs):
            for array, path in zip(self.arrays(shape, seed, dtype), paths, strict=True):
                sitk.WriteImage(sitk.GetImageFromArray(array.T), path, useCompression=ending != ".nii")
        return pairs

    def small_files(self, count: int) -> Pairs:
        """Write hippocampus scans. Beyond 60, the scans repeat in files of their own."""
        if self.hippocampus is None:
            sources = self.into(self.folder / "sources").files(HIPPOCAMPUS, min(count, 60), ".nii.gz", "float32")
        else:
            images = sorted(self.hippocampus.glob("imagesTr/h*.nii.gz"))[:60]
            sources = [(image, self.hippocampus / "labelsTr" / image.name) for image in images]
        pairs = [self._places(f"case{number}.nii.gz") for number in range(count)]
        for number, paths in enumerate(pairs):
            for source, path in zip(sources[number % len(sources)], paths, strict=True):
                path.write_bytes(source.read_bytes())
        return pairs

    def pictures(self, shape: tuple[int, ...], count: int) -> Pairs:
        """Write colour PNGs and their masks."""
        from PIL import Image

        image, label = self.arrays((*shape, count + 8))
        pairs = [self._places(f"case{number}.png") for number in range(count)]
        for plane, (picture, mask) in enumerate(pairs, 3):
            Image.fromarray((image[..., plane - 1 : plane + 2] / 4).clip(0, 255).astype(np.uint8)).save(picture)
            Image.fromarray(label[..., plane]).save(mask)
        return pairs

    def dicom(self, shape: tuple[int, ...]) -> Path:
        """Write one CT series, with a file for each slice."""
        (folder := self.folder / "series").mkdir()
        (writer := sitk.ImageFileWriter()).KeepOriginalImageUIDOn()
        for number, plane in enumerate(self.arrays(shape, dtype="int16")[0].T):
            picture = sitk.GetImageFromArray(plane)
            tags = {"0008|0060": "CT", "0020|000d": "1.2.3", "0020|000e": "1.2.3.4", "0020|0013": number}
            for tag, value in (tags | {"0020|0032": f"0\\0\\{number}", "0020|0037": "1\\0\\0\\0\\1\\0"}).items():
                picture.SetMetaData(tag, str(value))
            writer.SetFileName(str(folder / f"{number}.dcm"))
            writer.Execute(picture)
        return folder

    def _places(self, name: str) -> tuple[Path, Path]:
        for part in ("imagesTr", "labelsTr"):
            (self.folder / part).mkdir(parents=True, exist_ok=True)
        return self.folder / "imagesTr" / name, self.folder / "labelsTr" / name

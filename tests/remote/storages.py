"""A folder on the disk, and its copy in a bucket or on a web server."""

import os
import secrets
import shutil

import nibabel as nib
import s3fs
import torchio as tio
from helpers import AFFINE, arrays, frozen, make_queue

from benchmarks.servers import Proxy, s3_options
from patchq import load_subjects

DOWNLOAD = r"^GET [^?]*\.(nii|dcm)\b"


class Storage:
    options = None

    def __init__(self, disk, folder, port, proxy):
        self.disk, self.name = disk, f"data-{secrets.token_hex(4)}"
        self.proxy = Proxy(proxy.port, self.name)  # An earlier test's downloads may still be trying again.
        disk.mkdir()

    def save(self, name, voxels):
        (path := self.disk / name).parent.mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(voxels, AFFINE), path)

    def with_scans(self, count=4, image="imagesTr/case_{}.nii.gz", label="labelsTr/case_{}.nii.gz"):
        for index in range(count):
            for name, voxels in zip((image, label), arrays(index), strict=True):
                self.save(name.format(index), voxels)
        return self.upload()

    def load(self, name="", **options):
        return load_subjects(f"{self.url}/{name}", storage_options=self.options, **options)

    def both(self, name="", **options):
        """Return the subjects from the storage, and those from the disk."""
        return self.load(name, **options), load_subjects(self.disk / name, **options)


class Bucket(Storage):
    def __init__(self, disk, folder, port, proxy):
        super().__init__(disk, folder, port, proxy)
        self.url, self.options = f"s3://{self.name}", s3_options(proxy.port)
        self.files = s3fs.S3FileSystem(**s3_options(port), use_listings_cache=False)
        self.files.mkdir(self.name)

    def upload(self):
        files = [path for path in self.disk.rglob("*") if path.is_file()]
        self.files.pipe({f"{self.name}/{path.relative_to(self.disk)}": path.read_bytes() for path in files})
        return self

    def remove(self, name):
        self.files.rm(f"{self.name}/{name}", recursive=True)


class Site(Storage):
    def __init__(self, disk, folder, port, proxy):
        super().__init__(disk, folder, port, proxy)
        self.url, self.copy = f"http://127.0.0.1:{proxy.port}/{self.name}", folder / self.name

    def upload(self):
        def replace(file, copy):  # A worker may be downloading it.
            os.replace(shutil.copy2(file, self.copy.with_suffix(".part")), copy)

        shutil.copytree(self.disk, self.copy, copy_function=replace, dirs_exist_ok=True)
        return self

    def remove(self, name):
        (shutil.rmtree if (self.copy / name).is_dir() else type(self.copy).unlink)(self.copy / name)


def patches(source, epochs=1, **options):
    """Return everything in a queue's patches but their paths. `source` is a queue, or its subjects."""
    queue = make_queue(source, **options) if isinstance(source, list) else source
    served = []
    for patch in (patch for _ in range(epochs) for patch in queue):
        for image in patch.values():
            if isinstance(image, tio.Image):
                del image["path"]
        served.append(frozen(patch))
    if queue is not source:
        queue.close()
    return served

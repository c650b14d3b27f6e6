"""No silent misread, and what `on_error` does about it."""

import errno
import faulthandler
import gzip
import os
import sys
import warnings
from collections import Counter

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torchio as tio
from helpers import AFFINE, SHARED, frozen, make_queue, make_subjects, needs_scans, served, stream, write_dicom

from patchq import SubjectError, World
from patchq.data.files import integrity

pytestmark = pytest.mark.filterwarnings("ignore:Error loading image with SimpleITK")
VOXELS = np.random.default_rng(0).integers(0, 2000, (20, 21, 22)).astype(np.int16)


@pytest.fixture(params=[False, True], ids=["uncached", "cached"])
def read(request, tmp_path):
    """The whole image at a path, as a queue serves it."""

    def read(path, shape=VOXELS.shape, dataset=tio.SubjectsDataset):
        subjects = dataset([tio.Subject(image=tio.ScalarImage(path))])
        cache_dir = tmp_path / "cache" if request.param else None
        return make_queue(subjects, 1, 1, tio.UniformSampler(shape), cache_dir=cache_dir)[0].image

    return read


def write(path, voxels=VOXELS, compress=False):
    """Returns the file that holds the voxels."""
    lower = path.with_name(path.name.lower())
    if lower.suffix in (".mgz", ".mgh"):
        nib.save(nib.MGHImage(voxels, np.eye(4)), lower)
    elif lower.name.startswith("two"):
        nib.save(nib.Nifti2Image(voxels, np.eye(4)), lower)
    else:
        sitk.WriteImage(sitk.GetImageFromArray(voxels.T), lower, compress)
    lower.rename(path)
    return max((file for file in path.parent.iterdir() if file.is_file()), key=lambda file: file.stat().st_size)


NAMES = "a.nii a.nii.gz A.NII A.NII.GZ a.nii.GZ two.nii two.nii.gz a.hdr a.img a.img.gz a.mgz a.mgh a.nrrd a.nhdr a.mha"
FORMATS = [(name, False) for name in f"{NAMES} a.mhd a.gipl a.gipl.gz a.vtk a.mrc a.tif".split()]
FORMATS += [(name, True) for name in ("a.nrrd", "a.nhdr", "a.mha", "a.mhd", "a.tif")]


@pytest.mark.parametrize(("name", "compress"), FORMATS)
def test_a_truncated_file_of_any_format_is_named(tmp_path, read, name, compress):
    data = write(path := tmp_path / name, compress=compress)
    assert np.array_equal(read(path).numpy()[0], VOXELS)
    whole = data.read_bytes()
    for length in (len(whole) - 300, len(whole) // 2, 100, 0):
        data.write_bytes(whole[:length])
        with pytest.raises(SubjectError, match=rf"Subject 0 \(.*{name}\) on rank 0: "):
            read(path)


def test_a_datasets_own_getitem_is_checked_too_and_torchio_is_left_as_it_was(tmp_path, read):
    class Own(tio.SubjectsDataset):
        def __getitem__(self, index):
            return tio.ToCanonical()(tio.Subject(image=tio.ScalarImage(tmp_path / "a.nii")))

    path = write(tmp_path / "a.nii")
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(SubjectError, match=r"a\.nii is truncated"):
        read(path, dataset=Own)
    assert tio.ScalarImage(path).data.shape == (1, *VOXELS.shape)


def test_healthy_gzip_files_of_any_make_are_read(tmp_path, read):
    plain = write(tmp_path / "a.nii").read_bytes()
    for name, data in {
        "members": b"".join(gzip.compress(plain[i : i + 5000]) for i in range(0, len(plain) + 5000, 5000)),
        "padded": gzip.compress(plain) + bytes(512),
        "followed": gzip.compress(plain) + b"not gzip",
        "longer": gzip.compress(plain + b"trailing"),
    }.items():
        (path := tmp_path / f"{name}.nii.gz").write_bytes(data)
        assert np.array_equal(read(path).numpy()[0], VOXELS)
    (path := tmp_path / "cut.nii.gz").write_bytes(gzip.compress(plain[:5000]) + gzip.compress(plain[5000:10000]))
    with pytest.raises(SubjectError, match="truncated"):
        read(path)


def header(shape):
    head = nib.Nifti1Header()
    head.set_data_shape(shape)
    head.set_data_dtype(np.uint8)
    head.set_data_offset(352)
    return head.binaryblock + bytes(4)


@pytest.mark.slow
def test_a_file_over_4_gib_unpacked_is_judged_by_its_true_size(tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "memory_for_one_process", lambda: 1 << 40)
    plane = gzip.compress(bytes(4096 * 4096))
    (path := tmp_path / "big.nii.gz").write_bytes(gzip.compress(header((4096, 4096, 257))) + plane * 257)
    integrity.verify(path)
    monkeypatch.setattr(integrity, "memory_for_one_process", lambda: 1 << 32)
    with pytest.raises(MemoryError, match=r"big.nii.gz holds 4.0 GiB"):
        integrity.verify(path)
    # The trailer holds the size modulo 4 GiB, which this file's one plane matches.
    path.write_bytes(gzip.compress(header((4096, 4096, 257)) + bytes(4096 * 4096)))
    with pytest.raises(SubjectError, match="truncated"):
        integrity.verify(path)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha"])
def test_a_header_that_claims_too_much_is_refused_before_allocation(tmp_path, read, name):
    data = write(path := tmp_path / name).read_bytes()
    if "nii" in name:
        data = header((30000,) * 3) + bytes(100)
    path.write_bytes(gzip.compress(data) if name.endswith("gz") else data.replace(b"20 21 22", b"30000 30000 30000"))
    with pytest.raises(SubjectError, match=r"promises \d\d,000,000,000,\d+ bytes"):
        read(path)


@pytest.mark.parametrize("name", ["a.nii", "two.nii", "a.mgh", "a.gipl"])
def test_a_flipped_bit_in_a_gzip_file_is_found_by_every_read_and_by_check(tmp_path, read, name):
    data = bytearray(gzip.compress(write(tmp_path / name).read_bytes(), compresslevel=0))
    data[5000] ^= 1
    (path := tmp_path / ("b.mgz" if name == "a.mgh" else f"b{name}.gz")).write_bytes(data)
    queue = make_queue([tio.Subject(image=tio.ScalarImage(path))])
    assert [(problem.kind, problem.files) for problem in queue.check().problems] == [("damaged", [str(path)])]
    with pytest.raises(SubjectError, match=rf"{path.name} is damaged"):
        read(path)


@pytest.mark.parametrize(
    ("wanted", "other"),
    [("x.nii.gz", "x.nii"), ("X.NII.GZ", "X.NII"), ("x.img.gz", "x.img"), ("x.hdr", "x.nii"), ("x.nii", "x.hdr")],
)
def test_a_file_beside_its_namesake_gives_its_own_voxels(tmp_path, read, wanted, other):
    write(tmp_path / other, VOXELS + 1)
    write(tmp_path / wanted)
    image = read(tmp_path / wanted)
    assert np.array_equal(image.numpy()[0], VOXELS) and image.path == tmp_path / wanted


def test_a_cut_dicom_slice_is_refused(tmp_path, read):
    write_dicom(tmp_path / "e", "1.2.3", range(5))
    (tmp_path / "e/notes.txt").write_text("harmless")
    assert read(tmp_path / "e", (8, 8, 5)).shape == (1, 8, 8, 5)
    whole = (file := tmp_path / "e/1.2.3_2.dcm").read_bytes()
    for length in (len(whole) - 20, 300, 0):
        file.write_bytes(whole[:length])
        with pytest.raises(SubjectError, match=r"1\.2\.3_2\.dcm is damaged"):
            read(tmp_path / "e", (8, 8, 4))


PUBLIC = [path for path in sorted(SHARED.glob("formats/*/*")) if path.suffix not in (".raw", ".dcm")]


@needs_scans
@pytest.mark.parametrize("path", [*PUBLIC, SHARED / "formats/torchio_dicom"], ids=lambda path: path.name)
def test_public_files_read_as_torchio_reads_them(read, path):
    try:
        (expected := tio.ScalarImage(path)).load()
    except Exception as error:
        with pytest.raises(type(error), match=path.name):
            read(path)
        return
    for _ in range(2):
        image = read(path, expected.spatial_shape)
        assert frozen([image.data, image.affine]) == frozen([expected.data, expected.affine])


def test_torchios_reader_is_wrapped_only_while_a_visit_runs(tmp_path):
    subjects, original = make_subjects(2, tmp_path), tio.Image.read_and_check
    cut_short(subjects[1])

    def load_another(subject):
        tio.ScalarImage(subjects[1].image.path).load()
        return subject

    assert len(list(make_queue(subjects[:1]))) == 3 and tio.Image.read_and_check is original
    with pytest.raises(SubjectError, match=r"image_1\.nii\.gz is truncated"):
        list(make_queue(subjects[:1], transform=load_another))
    assert tio.Image.read_and_check is original and original.__module__.startswith("torchio")


def cut_short(subject):
    subject.image.path.write_bytes(subject.image.path.read_bytes()[:700])


@pytest.mark.parametrize("cached", [False, True])
def test_skip_fills_only_the_failed_subjects_places(tmp_path, workers, cached):
    subjects = make_subjects([3, 1, 9, 2, 3, 4, 0], tmp_path)
    healthy_queue = make_queue(subjects, 4)
    healthy = [patch for _ in range(2) for patch in healthy_queue]
    cut_short(subjects[2])
    subjects[4].label.path.unlink()
    queue = make_queue(subjects, 4, on_error="skip", num_workers=workers, cache_dir=tmp_path / "c" if cached else None)
    with pytest.warns(UserWarning, match="Skipping") as caught:
        patches = [patch for _ in range(2) for patch in queue]
    assert sorted(str(w.message).split("Subject ")[1][0] for w in caught if "Skipping" in str(w.message)) == ["2", "4"]
    assert queue.stats.to_dict()["skipped_subjects"] == 2
    for before, after in zip(healthy, patches, strict=True):
        assert after["index"] in (0, 1, 3, 5) if before["index"] in (2, 4) else frozen(after) == frozen(before)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert stream(patches) == stream(make_queue(subjects, 4, on_error="skip"), 2)


@pytest.mark.filterwarnings("ignore:Skipping")
def test_skip_keeps_to_the_ranks_own_subjects_and_to_failures_in_mid_visit(workers):
    def picky(patch):
        if patch["index"] == bad and patch["location"][0] > 5:
            raise ValueError("no")
        return patch

    options = {"subjects": 8, "samples_per_volume": 12, "shard": World(1, 2), "on_error": "skip"}
    own = make_queue(**options).plan().subjects
    bad = own[1]
    patches = list(make_queue(patch_transform=picky, num_workers=workers, **options))
    assert len(patches) == 48 and served(patches)[bad] < 12 and served(patches).keys() <= set(own)
    assert stream(patches) == stream(make_queue(patch_transform=picky, **options))


@pytest.mark.filterwarnings("ignore:Skipping")
def test_skip_raises_when_over_half_of_the_subjects_fail(tmp_path, workers):
    subjects = make_subjects(4, tmp_path)
    cut_short(subjects[0]), cut_short(subjects[1])
    assert served(make_queue(subjects, on_error="skip", num_workers=workers)).keys() == {2, 3}
    cut_short(subjects[2])
    with pytest.raises(SubjectError, match=r"3 of this rank's 4 subjects.*truncated"):
        list(make_queue(subjects, on_error="skip", num_workers=workers))


@pytest.mark.parametrize(("code", "tries"), [(errno.EIO, 3), (errno.ESTALE, 3), (errno.EACCES, 1)])
def test_only_a_passing_io_error_is_retried(tmp_path, code, tries):
    calls = Counter()

    def flaky(path):
        calls[path] += 1
        if calls[path] < 3:
            raise OSError(code, "try again")
        return VOXELS[None], AFFINE

    queue = make_queue([tio.Subject(image=tio.ScalarImage(write(tmp_path / "a.nii"), reader=flaky))])
    if tries == 1:
        with pytest.raises(PermissionError, match=r"a\.nii cannot be read"):
            list(queue)
    else:
        assert len(list(queue)) == 3
    assert calls.total() == tries


@pytest.fixture
def no_crash_dump():
    """Forked workers inherit pytest's handler, which would print every frame of a crash that is meant to happen."""
    was_enabled = faulthandler.is_enabled()
    faulthandler.disable()
    yield
    if was_enabled:
        faulthandler.enable(sys.__stderr__)


@pytest.mark.slow
@pytest.mark.usefixtures("no_crash_dump")
def test_a_file_that_crashes_its_reader_is_named_with_the_signal(tmp_path):
    subjects = make_subjects(3, tmp_path)
    subjects[1] = tio.Subject(image=tio.ScalarImage(subjects[1].image.path, reader=lambda _: os.abort()), index=1)
    with pytest.raises(SubjectError, match=r"Subject 1 \(.*image_1.nii.gz\) on rank 0: .*signal SIGABRT"):
        list(make_queue(subjects, num_workers=2))
    with pytest.warns(UserWarning, match="image_1.nii.gz"):
        counts = served(make_queue(subjects, num_workers=2, on_error="skip"))
    assert counts.total() == 9 and counts.keys() == {0, 2}
    assert [(p.kind, p.subject) for p in make_queue(subjects).check().problems] == [("crash", 1)]

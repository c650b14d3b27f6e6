"""The cache is private, stays out of git, and leaves a reserve on its disk."""

import os
import shutil
import stat
import subprocess

import pytest
import torchio as tio
from caches import entries, hits
from helpers import make_queue, stream

from patchq import ArgumentError
from patchq.volumes.cache import disk


@pytest.fixture(autouse=True, params=[0, 0o022, 0o077], ids=oct)
def umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def fill(subjects, folder, **options):
    list(queue := make_queue(subjects, sampler=tio.LabelSampler(3), cache_dir=folder, **options))
    return queue


def test_new_folders_and_all_files_are_private(subjects, tmp_path, workers):
    fill(subjects, folder := tmp_path / "new/cache", num_workers=workers).close()
    assert len(entries(folder)) == 3 and set(map(mode, folder.iterdir())) == {0o600}
    assert mode(folder) == mode(folder.parent) == 0o700


@pytest.mark.parametrize(
    ("given", "kept", "files"),
    [(0o755, 0o700, 0o600), (0o2770, 0o2770, 0o660), (0o775, 0o775, 0o660), (0o1777, 0o1777, 0o600)],
    ids=["mkdir's", "a group's", "a group's, open to read", "like /tmp"],
)
def test_a_folder_that_exists_is_shared_only_if_it_is_writable_for_a_group(subjects, folder, given, kept, files):
    folder.mkdir()
    folder.chmod(given)
    fill(subjects, folder)
    assert mode(folder) == kept and set(map(mode, folder.iterdir())) == {files}


def test_open_entries_of_an_earlier_release_are_closed_when_they_are_used(subjects, folder, tmp_path):
    fill(subjects, tmp_path / "first")
    shutil.copytree(tmp_path / "first", folder, ignore=shutil.ignore_patterns(".gitignore"))
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    assert hits(fill(subjects, folder)) == 3
    assert mode(folder) == 0o700 and set(map(mode, folder.iterdir())) == {0o600}


@pytest.mark.parametrize("inside", ["cache", "."])
def test_git_sees_no_file_of_the_cache_and_every_file_of_the_user(subjects, tmp_path, inside):
    subprocess.run(["git", "init", "-q", project := tmp_path / "project"], check=True, timeout=60)
    project.chmod(0o755)
    for name, text in {"train.py": "", ".gitignore": "*.log", "run.log": ""}.items():
        (project / name).write_text(text)
    fill(subjects, project / inside)
    command = ["git", "-C", project, "ls-files", "--others", "--exclude-standard"]
    assert subprocess.check_output(command, text=True, timeout=60).split() == [".gitignore", "train.py"]
    assert mode(project) == 0o755 and len(entries(project / inside)) == 3


def test_a_nearly_full_disk_gets_no_entry_until_there_is_room_again(subjects, folder, monkeypatch):
    fill(subjects[:1], folder)
    queue, plain, before = make_queue(subjects, cache_dir=folder), make_queue(subjects), set(folder.iterdir())
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="nearly full"):
        patch.setattr(disk, "reserve", lambda total: total)
        assert stream(queue) == stream(plain) and hits(queue) == 1 and set(folder.iterdir()) == before
    assert stream(queue, 2) == stream(plain, 2) and hits(queue) == 3


def test_an_entry_is_stored_only_if_the_reserve_is_free_after_it(folder):
    folder.mkdir()
    usage = shutil.disk_usage(folder)
    assert not disk.has_room(folder, usage.free - disk.reserve(usage.total) // 2)
    assert [disk.reserve(size << 30) for size in (20, 4000)] == [1 << 30, 4 << 30]


def test_an_empty_name_does_not_put_scans_into_the_working_folder():
    with pytest.raises(ArgumentError, match="cache_dir is empty"):
        make_queue(cache_dir="")

"""Jobs that share a cache never wait without end, and its upkeep is safe beside them."""

import datetime
import errno
import fcntl
import multiprocessing
import os
import re
import resource
import signal

import psutil
import pytest
import torchio as tio
from caches import assert_same_off_cold_and_warm, entries, hits, in_processes
from helpers import (
    Log,
    eventually,
    make_queue,
    make_subjects,
    stream,
)
from typer.testing import CliRunner

from patchq import cacheable
from patchq.cli import app
from patchq.volumes.cache import container, locks, upkeep


def test_four_processes_build_each_entry_once(tmp_path, folder):
    subjects, log, barrier = make_subjects(8, tmp_path), Log(tmp_path / "log"), multiprocessing.Barrier(4)
    expected = stream(make_queue(subjects))

    def race():
        barrier.wait(60)
        assert stream(make_queue(subjects, transform=cacheable(log, 1), cache_dir=folder)) == expected

    assert in_processes(race, 4) == [0] * 4
    assert sorted(log.indices()) == list(range(8))


def test_a_writer_killed_in_mid_write_leaves_nothing_in_the_way(subjects, folder):
    def die_writing():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
        list(make_queue(subjects, cache_dir=folder))

    assert in_processes(die_writing, 1) == [-signal.SIGXFSZ]
    assert [part.stat().st_size for part in folder.glob("*.part")] == [6000] and not entries(folder)
    assert_same_off_cold_and_warm(subjects, folder)
    assert not list(folder.glob("*.part"))


def test_a_stopped_jobs_lock_is_waited_for_only_a_while(subjects, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE", 0.3)
    expected = stream(make_queue(subjects))

    def stop_and_go_on():
        write = container.write
        container.write = lambda *given: (os.kill(os.getpid(), signal.SIGSTOP), write(*given))
        assert stream(make_queue(subjects, cache_dir=folder)) == expected

    (job := multiprocessing.get_context("fork").Process(target=stop_and_go_on)).start()
    try:
        eventually(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
        with pytest.warns(UserWarning, match="held a lock .* for 0.3 s"):
            assert stream(make_queue(subjects, cache_dir=folder)) == expected
        assert upkeep.remove(folder, dry_run=True)[0] == 3 and upkeep.remove(folder)[0] == 2
        list(make_queue(subjects, cache_dir=folder))
        os.kill(job.pid, signal.SIGCONT)
        job.join(60)
        assert job.exitcode == 0
    finally:
        job.kill()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_the_cache_works_where_flock_does_not(subjects, folder, monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", refusing(number))
    wanted = stream(make_queue(subjects))

    def fill():
        assert stream(make_queue(subjects, cache_dir=folder)) == wanted

    assert in_processes(fill, 3) == [0] * 3
    assert stream(queue := make_queue(subjects, cache_dir=folder)) == wanted and hits(queue) == 3
    assert upkeep.remove(folder)[0] == 3 and list(folder.iterdir()) == [folder / ".gitignore"]


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("was_broken", [False, True])
def test_a_second_builder_keeps_the_first_ones_files(subjects, folder, monkeypatch, has_links, was_broken):
    """On NFS a lock may hold on one node only, and replacing a file that another node has mapped gives it SIGBUS."""
    options = {"subjects": subjects[:1], "sampler": tio.LabelSampler(3)}
    if was_broken:
        list(make_queue(cache_dir=folder, **options))
        for path in folder.glob("*.patchq"):
            path.write_bytes(b"")
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOLCK))
    if not has_links:
        monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    fsync, firsts = os.fsync, {}

    def let_another_node_finish(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        list(make_queue(cache_dir=folder, **options))
        firsts.update({path: open(path, "rb") for path in folder.glob("*.patchq")})  # noqa: SIM115

    monkeypatch.setattr(os, "fsync", let_another_node_finish)
    assert stream(make_queue(cache_dir=folder, **options)) == stream(make_queue(**options))
    assert len(firsts) == 2 and not list(folder.glob("*.part"))
    for path, file in firsts.items():
        with file:
            assert os.path.samestat(os.fstat(file.fileno()), path.stat()) and path.stat().st_size


@pytest.mark.filterwarnings("error:Cannot write")
def test_a_mount_that_cannot_set_times_caches_and_still_notices_damage(subjects, folder, monkeypatch):
    monkeypatch.setattr(os, "utime", refusing(errno.EPERM))
    assert_same_off_cold_and_warm(subjects, folder)
    entry = entries(folder)[0]
    entry.write_bytes(entry.read_bytes()[:-400] + b"broken" + entry.read_bytes()[-394:])
    assert stream(queue := make_queue(subjects, cache_dir=folder)) == stream(make_queue(subjects)) and hits(queue) == 2


def test_the_command_shows_and_clears_only_its_own_files(subjects, folder):
    list(make_queue(subjects, cache_dir=folder, sampler=tio.LabelSampler(3)))
    strangers = [folder / "notes.txt", folder / f"{'0' * 40}.patchq", folder / "copy.patchq"]
    for path in strangers:
        path.write_text("mine")
    shown = CliRunner().invoke(app, ["cache", "info", str(folder)]).output
    assert "3 entries" in shown and "image_2.nii.gz" in shown
    assert "Removed 3 entries" in CliRunner().invoke(app, ["cache", "clear", str(folder)]).output
    assert sorted(folder.iterdir()) == sorted([*strangers, folder / ".gitignore"])


def cache_command(*arguments):
    return CliRunner().invoke(app, ["cache", *map(str, arguments)])


def age(folder, days):
    for path in folder.iterdir():
        os.utime(path, (then := path.stat().st_mtime - days * 86400, then))


def test_info_groups_by_transform_and_prune_keeps_what_is_used(subjects, folder):
    def flipped(axis):
        return make_queue(subjects, transform=tio.Flip(axis), sampler=tio.LabelSampler(3), cache_dir=folder)

    stream(running := flipped(0))
    stream(flipped(1))
    age(folder, 10)
    wanted = stream(running)
    old, new = re.findall(
        r"Flip \(\w{8}\): 3 entries, [\d.]+ KiB, last used (\S+)", cache_command("info", folder).output
    )
    assert (datetime.date.fromisoformat(new) - datetime.date.fromisoformat(old)).days in (9, 10, 11)

    before = sorted(folder.iterdir())
    assert "Removed 0 entries" in cache_command("prune", folder, "--unused-days", 11).output
    assert "Would remove 3 entries" in cache_command("prune", folder, "--unused-days", 9, "--dry-run").output
    assert sorted(folder.iterdir()) == before
    assert "Removed 3 entries" in cache_command("prune", folder, "--unused-days", 9).output
    running.set_epoch(1)
    assert stream(running) == wanted and hits(running) == 3 and len(list(folder.glob("*.patchq"))) == 6


@pytest.mark.parametrize("options", [(), ("--unused-days", "-1"), ("--unused-days", "nan")])
def test_prune_needs_a_number_of_days(subjects, folder, options):
    list(make_queue(subjects, cache_dir=folder))
    assert cache_command("prune", folder, *options).exit_code == 2 and len(entries(folder)) == 3

"""`cache_limit`: the cache fills and then keeps, and evicts only what no running job can use."""

import contextlib
import os
import shutil
import signal

import pytest
import torch
import torchio as tio
from caches import entries, hits, in_processes
from helpers import make_queue, make_subjects, stream

from patchq import ArgumentError, World, predict
from patchq.serving.engine import engine_of
from patchq.volumes.cache import claims, container, upkeep
from patchq.volumes.cache.room import limit_in_bytes

SHAPE = (24, 24, 24)
ENTRY = 5 * 24**3 + 4096
"""The bytes of an entry: a float, a label and the header's page."""


def room_for(count):
    return int((count + 0.5) * ENTRY)


def size_of(folder):
    sizes = {}
    for path in folder.iterdir() if folder.exists() else ():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


@pytest.fixture
def scans(tmp_path):
    (tmp_path / "scans").mkdir()
    return make_subjects(8, tmp_path / "scans", SHAPE)


@pytest.fixture
def job(scans, folder):
    """Each `kind` of job has a transform of its own, and so entries of its own."""

    def make(kind=0, count=4, subjects=scans, **options):
        options = {"cache_dir": folder, "cache_limit": count and room_for(count)} | options
        return make_queue(subjects, transform=tio.Clamp(out_min=kind), **options)

    return make


def test_it_fills_and_then_keeps_with_the_same_patches(job, folder, workers):
    queue, expected = (
        job(num_workers=workers, sampler=tio.LabelSampler(4)),
        job(count=None, cache_dir=None, sampler=tio.LabelSampler(4)),
    )
    assert stream(queue) == stream(expected)
    kept = {path: path.stat().st_mtime_ns for path in entries(folder)}
    for _ in range(3):
        assert stream(queue) == stream(expected) and queue.stats.to_dict()["cache_hit_rate"] == 0.5
    assert {path: path.stat().st_mtime_ns for path in entries(folder)} == kept and len(kept) == 4
    assert size_of(folder) <= room_for(4) and "50%" in str(queue.stats)
    assert queue.stats.to_dict()["cache_misses"] == 0


@pytest.mark.parametrize("limit", [0, 200, ENTRY - 1])
def test_a_limit_below_one_entry_holds_too(job, folder, limit):
    with (
        pytest.warns(UserWarning, match="larger than the whole cache_limit")
        if limit > 200
        else contextlib.nullcontext()
    ):
        assert stream(job(cache_limit=limit)) == stream(job(count=None, cache_dir=None))
    assert size_of(folder) <= limit


def test_one_subject_that_is_too_large_does_not_keep_the_others_out(job, scans, tmp_path):
    queue = job(subjects=[*make_subjects(1, tmp_path, (48, 48, 48)), *scans[:3]], shuffle_subjects=False)
    with pytest.warns(UserWarning, match="larger than the whole cache_limit"):
        stream(queue, 2)
    assert hits(queue) == 3


@pytest.mark.parametrize("count", [4, None], ids=["limited", "unlimited"])
def test_a_running_jobs_entries_stay_and_go_when_it_has_ended(job, scans, folder, workers, count):
    stream(first := job(0, count, scans[:4], num_workers=workers), 2)
    kept = entries(folder)
    stream(second := job(1), 2)
    assert hits(second) == 0 and entries(folder) == kept
    first.close()
    stream(second, 2)
    assert hits(second) == 4 and not set(kept) & set(entries(folder)) and size_of(folder) <= room_for(4)


def test_a_job_that_was_dropped_without_closing_has_ended(job):
    stream(job(0, None), 2)
    stream(job(1))
    stream(last := job(2), 2)
    assert hits(last) == 4


def test_a_job_protects_the_entries_that_it_has_not_reached_yet(job, scans, folder):
    stream(job(0, subjects=scans[:4]))
    kept = entries(folder)
    validation = job(0, subjects=scans[:4])
    stream(job(1))
    assert entries(folder) == kept and len(stream(validation)) == 12 and hits(validation) == 4


def test_entries_of_a_moved_dataset_are_protected_once_they_are_used(job, folder, tmp_path):
    stream(job(0, subjects=make_subjects(4, tmp_path, SHAPE)))
    (moved := tmp_path / "moved").mkdir()
    subjects = [
        tio.Subject({k: type(v)(shutil.copy(v.path, moved)) for k, v in one.get_images_dict(False).items()})
        for one in make_subjects(4, tmp_path, SHAPE)
    ]
    stream(again := job(0, subjects=subjects))
    stream(job(1))
    stream(again)
    assert hits(again) == 4


def test_only_as_much_is_evicted_as_is_needed_and_the_longest_unused_first(job, scans, folder):
    stream(job(0, subjects=scans[:4]))
    for age, path in enumerate(before := entries(folder)):
        os.utime(path, (1e9 - age, 1e9 - age))
    stream(job(1, subjects=scans[:1]))
    assert [path.exists() for path in before] == [True, True, True, False]


def test_the_entry_of_a_changed_file_makes_room_for_the_new_one(job, scans, folder):
    stream(queue := job(subjects=scans[:4]))
    shutil.copy(scans[7]["image"].path, scans[0]["image"].path)
    stream(queue, 2)
    assert hits(queue) == len(entries(folder)) == 4


def test_a_lower_limit_shrinks_the_folder_and_spares_other_files(job, scans, folder):
    stream(job(0, None))
    (own := folder / "notes.txt").write_bytes(bytes(ENTRY))
    stream(job(0, 3, scans[:1]))
    assert own.exists() and len(entries(folder)) == 2 and size_of(folder) <= room_for(3)


def test_static_shards_of_another_world_replace_the_old_part(job):
    stream(job(shard=World(0, 2), static=True))
    stream(other := job(shard=World(1, 2), static=True), 2)
    assert hits(other) == 4


@pytest.mark.slow
def test_several_jobs_with_workers_never_exceed_it(job, folder):
    def work():
        torch.set_num_threads(1)
        for kind in range(3):
            with job(kind + os.getpid() % 2, 3, num_workers=2, seed=os.getpid()) as queue:
                stream(queue)
            assert size_of(folder) <= room_for(3)

    assert in_processes(work, 4) == [0] * 4
    # Closing may end a worker that has made room for the next epoch and not yet filled it. A later job gets that room.
    stream(last := job(9, 3), 2)
    assert hits(last) == len(entries(folder)) == 3 and size_of(folder) <= room_for(3)
    assert not list(folder.glob("*.part"))


@pytest.mark.slow
def test_what_a_killed_job_has_left_counts_and_is_evicted(job, folder, monkeypatch):
    def killed_while_writing():
        torch.set_num_threads(1)
        monkeypatch.setattr(
            container.os, "fsync", lambda _: len(entries(folder)) < 3 or os.kill(os.getpid(), signal.SIGKILL)
        )
        stream(job(0))

    assert in_processes(killed_while_writing, 1) == [-signal.SIGKILL]
    assert len(list(folder.glob("*.part"))) == len(list(folder.glob("*.claims"))) == 1 and size_of(folder) > 4 * ENTRY
    stream(queue := job(1), 2)
    assert hits(queue) == 4 and size_of(folder) <= room_for(4) and not list(folder.glob("*.part"))


def test_a_job_on_another_node_counts_as_running_until_it_has_been_quiet_for_a_day(job, scans, folder):
    stream(first := job(0, subjects=scans[:4]))
    content = (file := next(folder.glob(f"*{claims.ENDING}"))).read_bytes()
    first.close()
    file.write_bytes(content[:8] + b"far node" + content[16:])
    stream(second := job(1), 2)
    assert hits(second) == 0
    os.utime(file, (1e9, 1e9))
    stream(second, 2)
    assert hits(second) == 4


def test_the_ledger_stands_in_for_a_count_that_would_take_long(job, folder, monkeypatch):
    monkeypatch.setattr("patchq.volumes.cache.room._COUNTING_SHARE", 1e-12)
    stream(job(0), 2)
    stream(queue := job(1), 2)
    assert hits(queue) == 4 and size_of(folder) <= room_for(4)


def test_the_commands_list_only_entries_and_leave_a_running_jobs_claims(job, folder):
    stream(queue := job())
    assert [len(group) for group in upkeep.survey(folder).values()] == [4]
    assert upkeep.remove(folder)[0] == 4 and len(list(folder.glob(f"*{claims.ENDING}"))) == 1
    stream(queue, 2)
    assert hits(queue) == 4


@pytest.mark.slow
def test_prepare_stops_when_the_cache_is_full(job, folder, tmp_path):
    subjects = make_subjects(14, tmp_path, SHAPE)
    subjects[-1]["image"].path.unlink()  # It would be reported if it were reached.
    job(count=3, subjects=subjects, num_workers=1).prepare()
    assert len(entries(folder)) == 3


def test_predict_keeps_the_limit(scans, folder, one_thread):
    results = predict(torch.nn.Conv3d(1, 2, 1), scans, 24, cache_dir=folder, cache_limit=room_for(2), progress=False)
    assert len(list(results)) == 8 and len(entries(folder)) == 2 and not list(folder.glob("*.claims"))


def test_the_advice_names_the_limit(job):
    stream(queue := job(count=1), 2)
    engine_of(queue).stats._tally.log.seconds["read"] = 100
    assert "Raise cache_limit" in queue.stats.advice


def test_sizes_are_read_as_people_write_them(job):
    texts = ["200GB", "200 gb", "1.5 TiB", "64k", "123", "5 B", 2e9, float("inf")]
    assert list(map(limit_in_bytes, texts)) == [200 * 10**9, 200 * 10**9, 3 << 39, 64_000, 123, 5, 2 * 10**9, None]
    for wrong in ("much", "1,5GB", "-1GB", "", -1, float("nan"), True, [1]):
        with pytest.raises(ArgumentError, match="cache_limit must be a number of bytes"):
            job(cache_limit=wrong)
    with pytest.raises(ArgumentError, match="Pass cache_dir too"):
        job(cache_dir=None)

"""A fault that may pass is tried again, one that will not is named at once, and no secret or file is left behind."""

import logging
import os
import pickle
import random
import signal
import stat
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
import s3fs
import torchio as tio
from caches import entries
from helpers import arrays, eventually, kill_children, make_queue, running
from storages import DOWNLOAD, patches

from benchmarks.servers import KEY, SECRET, s3_options
from patchq import ArgumentError, SubjectError, SubjectsLoader, load_subjects
from patchq.data.files.remote import scratch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("impatient")]

SCAN = r"^GET [^?]*imagesTr/1\.nii"


def with_plain_scans(storage, count=3):
    """Nothing in an uncompressed file shows that some of its bytes are wrong."""
    return storage.with_scans(count, "imagesTr/{}.nii", "labelsTr/{}.nii")


@pytest.mark.parametrize("fault", [429, 500, 503, "drop", "cut", "short", "stall"])
def test_a_download_is_tried_again_and_only_the_whole_one_is_served_and_cached(storage, folder, fault):
    remote, local = with_plain_scans(storage).both()
    storage.proxy.inject(fault, SCAN, times=2)
    assert patches(remote, 2, cache_dir=folder) == patches(local, 2)
    assert [line.endswith(f" {fault}") for line in storage.proxy.requests(SCAN)] == [True, True, False]


@pytest.mark.parametrize("fault", [429, 500, "drop"])
def test_listings_and_versions_are_tried_again(storage, fault, workers):
    with_plain_scans(storage).proxy.inject(fault, times=2)
    remote, local = storage.both()
    storage.proxy.inject(fault, "^HEAD", times=2)
    assert patches(remote, num_workers=workers) == patches(local)
    assert len(storage.proxy.requests(f" {fault}$")) == 4


@pytest.mark.parametrize("fault", [500, "cut", "short", "stall"])
def test_a_lasting_fault_ends_in_an_error_and_nothing_of_it_is_cached(storage, folder, fault):
    remote, local = with_plain_scans(storage).both()
    storage.proxy.inject(fault, SCAN, times=10**6)
    with pytest.raises(SubjectError, match=rf"Subject 1 .*{storage.url}/imagesTr/1.nii could not be read in several"):
        patches(remote, cache_dir=folder, shuffle_subjects=False)
    assert len(entries(folder)) == 1
    storage.proxy.inject(None)
    assert patches(remote, cache_dir=folder) == patches(local)


def test_an_outage_that_has_ended_before_a_visit_does_not_fail_it(storage):
    remote, local = with_plain_scans(storage).both()
    storage.proxy.inject(500, SCAN, times=10**6)
    next(served := iter(make_queue(remote, 1, shuffle_subjects=False)))
    time.sleep(1.5)  # The trainer is away for longer than the tries last.
    storage.proxy.inject(None)
    assert patches(served) == patches(local, max_length=1, shuffle_subjects=False)[1:]


def test_one_object_that_keeps_failing_can_be_skipped_and_an_outage_cannot(site):
    queue = make_queue(with_plain_scans(site, 12).load(), on_error="skip")
    site.proxy.inject(500, SCAN, times=10**6)
    with pytest.warns(UserWarning, match="Skipping"):
        assert len(list(queue)) == 36
    site.proxy.inject(500, "^GET", times=10**6)
    with pytest.warns(UserWarning, match="Skipping"), pytest.raises(ConnectionError, match="their storage is down"):
        list(queue)


def test_trying_again_takes_no_draw_from_the_global_generator(storage):
    subject = with_plain_scans(storage).load()[1]
    storage.proxy.inject(500, SCAN, times=2)
    before = random.getstate()
    subject.load()
    assert random.getstate() == before and len(storage.proxy.requests(SCAN)) == 3


def test_a_missing_object_is_named_at_once_and_can_be_skipped(storage, folder):
    subjects = with_plain_scans(storage).load()
    storage.remove("imagesTr/1.nii")
    with pytest.raises(FileNotFoundError, match=rf"Subject 1 .*: {storage.url}/imagesTr/1.nii does not exist"):
        patches(subjects, cache_dir=folder)
    assert len(storage.proxy.requests(r"^HEAD .*imagesTr/1\.nii")) <= 2  # Ahead of its visit, and at it.
    with pytest.warns(UserWarning, match="Skipping"):
        assert len(patches(subjects, on_error="skip")) == 9


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_tried_again(storage, status):
    subjects = with_plain_scans(storage).load()
    storage.proxy.inject(status, SCAN, times=10**6)
    with pytest.raises(PermissionError, match=f"Access to {storage.url}/imagesTr/1.nii was refused"):
        patches(subjects)
    assert len(storage.proxy.requests(SCAN)) <= 2  # Ahead of its visit, and at it.


def test_a_wrong_login_is_named_at_once_and_is_not_shown(bucket):
    with pytest.raises(ArgumentError, match=r"was refused .* Check the credentials") as caught:
        load_subjects(bucket.url, storage_options=bucket.options | {"secret": "hunter2-wrong"})
    assert isinstance(caught.value, PermissionError) and len(bucket.proxy.requests()) == 1
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)[2:])


@pytest.mark.filterwarnings("ignore:A subject is not cached, because its files")
def test_an_object_that_is_replaced_during_its_download_is_not_cached_as_the_old_one(bucket, folder):
    remote, local = with_plain_scans(bucket, 10).both()
    original = (last := bucket.disk / "imagesTr/9.nii").read_bytes()
    first = iter(make_queue(remote, 1, cache_dir=folder, shuffle_subjects=False))
    next(first)  # The pass has listed the old version.
    bucket.save("imagesTr/9.nii", arrays(0)[0])
    bucket.upload()
    assert list(first)[-1]["image"].data.max() < 10_000
    last.write_bytes(original)
    bucket.upload()
    assert patches(remote, cache_dir=folder) == patches(local)


def test_no_secret_reaches_a_message_a_state_a_batch_a_log_or_the_cache(bucket, folder, workers, caplog, capfd):
    signer = s3fs.S3FileSystem(**s3_options(bucket.proxy.port), config_kwargs={"signature_version": "s3v4"})
    rows = [[signer.url(f"{bucket.name}/{kind}Tr/{n}.nii") for kind in ("images", "labels")] for n in range(3)]
    (table := bucket.disk.parent / "signed.csv").write_text("\n".join(map(",".join, [["scan", "label"], *rows])))
    secrets = [SECRET, KEY, *(url.rpartition("Signature=")[2] for row in rows for url in row)]
    with_plain_scans(bucket)
    caplog.set_level(logging.DEBUG, "fsspec")
    for subjects in (load_subjects(table), bucket.load()):
        bucket.proxy.inject(500, SCAN)
        queue = make_queue(subjects, cache_dir=folder, num_workers=workers)
        written = [
            list(SubjectsLoader(queue, 2)),
            list(queue),
            queue.state_dict(),
            queue,
            repr(subjects[0]),
            queue.stats,
        ]
        for fault in (403, 404, 400):
            bucket.proxy.inject(fault, SCAN, times=10**6)
            with pytest.raises(SubjectError, match=r"imagesTr/1\.nii") as caught:
                patches(subjects, num_workers=workers)
            written += traceback.format_exception(caught.value)
        written += [file.read_bytes() for file in folder.iterdir()] + [caplog.text, *capfd.readouterr()]
        assert len(entries(folder)) >= 3 and [one for one in secrets if one.encode() in pickle.dumps(written)] == []


def test_a_new_signature_finds_the_old_entries_and_another_query_does_not(site, folder):
    def downloads(query):
        list(make_queue(load_subjects([{"image": f"{site.url}/imagesTr/0.nii?{query}"}]), cache_dir=folder))
        return site.proxy.requests(DOWNLOAD)

    assert with_plain_scans(site) and downloads("id=1&sig=a%2Bb") == [f"GET /{site.name}/imagesTr/0.nii?id=1&sig=a%2Bb"]
    assert not downloads("id=1&sig=other") and downloads("id=2&sig=other")


@pytest.mark.parametrize("case", [{"image": 3}, {"label": "x.nii"}, {"image": "{}", "note": ["{}"]}], ids=str)
def test_a_faulty_list_does_not_show_its_urls_secrets(case):
    url = "https://me:hunter2@127.0.0.1:9/a.nii?token=hunter2"
    with pytest.raises(ArgumentError) as caught:
        load_subjects([{"image": url, "label": url}, {"first": url, **case}])
    assert "nter2" not in repr(caught.value)


def test_a_pickle_in_another_program_says_that_it_has_no_credentials(bucket, tmp_path):
    (file := tmp_path / "queue.pickle").write_bytes(pickle.dumps(make_queue(bucket.with_scans(2).load())))
    assert len(list(pickle.loads(file.read_bytes()))) == 6
    code = f"import pickle; queue = pickle.load(open({str(file)!r}, 'rb')); print(len(queue)); list(queue)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stdout == "6\n" and "Call load_subjects again in this process" in done.stderr


def test_a_url_given_to_torchio_itself_gets_the_fix():
    (subject := tio.Subject(image=tio.ScalarImage(os.sep)))["image"].path = Path("s3://scans/a.nii.gz")
    with pytest.raises(SubjectError, match=r"List such subjects with patchq\.load_subjects"):
        list(make_queue([subject]))


def test_downloads_are_private_and_are_gone_after_their_visits(storage):
    files, folder = [], Path(scratch._own_folder(os.getpid()))
    of_other_tests = set(folder.iterdir())

    def note(subject):
        files.extend(file for own in set(folder.iterdir()) - of_other_tests for file in own.glob("*"))
        assert {stat.S_IMODE(file.parent.parent.stat().st_mode) for file in files} == {0o700}
        return subject

    queue = make_queue(storage.with_scans(6).load(), 1, transform=note)
    next(iter(queue))
    queue.close()
    list(queue)
    assert len(files) >= 14
    eventually(lambda: not any(file.exists() for file in files))


@pytest.mark.parametrize("count", [0, 2])
def test_downloads_are_gone_after_a_kill(site, tmp_path, count):
    (temporary := tmp_path / "temporary").mkdir()
    (left := temporary / f"of-a-killed-container{scratch.ENDING}").mkdir()
    os.utime(left, (1e9, 1e9))
    code = (
        "import time, patchq, helpers\n"
        f"subjects = patchq.load_subjects({site.with_scans(6).url!r})\n"
        f"list(helpers.make_queue(subjects, transform=lambda subject: time.sleep(200), num_workers={count}))"
    )
    with running("-c", code, env={"TMPDIR": str(temporary)}) as job:
        eventually(lambda: list(temporary.rglob("*.nii.gz")), 100)
        os.kill(job.pid, signal.SIGSTOP)
        kill_children(job.pid)
        os.killpg(job.pid, signal.SIGKILL)
        eventually(lambda: not list(temporary.glob(f"*{scratch.ENDING}")))

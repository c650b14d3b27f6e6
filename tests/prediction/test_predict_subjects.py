"""predict's subjects come through the queue's machinery: workers, the cache, the file checks and ranks."""

import os
import signal

import pytest
import torch
import torchio as tio
from helpers import Log, alive, eventually, frozen, make_queue, make_subjects
from predictions import neighbourly, scan

from patchq import SubjectError, World, cacheable, predict

pytestmark = pytest.mark.usefixtures("one_thread")
PREPROCESS = [tio.ToCanonical(), tio.Resample(2), tio.ZNormalization()]


def results(dataset, **options):
    found = predict(neighbourly(), dataset, 8, output="logits", progress=False, **options)
    return [(index, frozen(image.data), frozen(image.affine)) for index, image in found]


def dataset_in(folder, *steps, count=5):
    return tio.SubjectsDataset(make_subjects(count, folder), tio.Compose([*steps, *PREPROCESS]))


@pytest.mark.parametrize("num_workers", [1, 2, 7])
def test_workers_change_nothing_and_the_subjects_stay_unloaded(tmp_path, num_workers):
    subjects = [scan((20, 17, 15)), scan((5, 9, 6))]
    dataset = tio.SubjectsDataset([*subjects, *make_subjects(3, tmp_path)], tio.Compose(PREPROCESS))
    assert results(dataset, num_workers=num_workers) == results(dataset)
    assert not dataset.dry_iter()[-1].image._loaded


@pytest.mark.parametrize("ending", ["end", "close", "drop", "error"])
def test_workers_prepare_the_next_subject_and_end_with_the_loop(tmp_path, ending):
    log, model = Log(tmp_path / "log"), neighbourly()
    found = predict(model, dataset_in(tmp_path, log), 8, num_workers=1, progress=False)
    next(found)
    eventually(lambda: log.indices() == [0, 1])
    (worker,) = log.pids()
    assert worker != os.getpid() and alive(worker)
    if ending == "end":
        assert [next(found)[0] for _ in range(4)] == [1, 2, 3, 4]
    elif ending == "close":
        found.close()
    elif ending == "drop":
        del found
    else:
        model.append(torch.nn.Flatten())
        with pytest.raises(ValueError, match="must return"):
            next(found)
    assert not alive(worker)


def test_workers_need_no_shared_memory(tmp_path, file_size_limit):
    dataset = dataset_in(tmp_path)
    assert results(dataset, num_workers=2) == results(dataset)


def test_a_killed_worker_is_replaced(tmp_path):
    log = Log(tmp_path / "log")
    dataset, found = dataset_in(tmp_path, log), []
    for index, image in predict(neighbourly(), dataset, 8, output="logits", num_workers=1, progress=False):
        found.append((index, frozen(image.data), frozen(image.affine)))
        if index == 1:
            os.kill(log.rows()[-1][1], signal.SIGKILL)
    assert len(log.pids()) == 2 and found == results(dataset)


@pytest.mark.parametrize("first", ["queue", "predict"])
def test_a_queue_and_predict_share_their_cache_entries(tmp_path, workers, first):
    log, options = Log(tmp_path / "log"), {"cache_dir": tmp_path / "cache", "num_workers": workers}
    dataset = dataset_in(tmp_path, cacheable(log, "1"))
    training = tio.SubjectsDataset(dataset.dry_iter(), tio.Compose([dataset._transform, tio.RandomFlip()]))
    with make_queue(training, **options) as queue:
        if first == "queue":
            queue.prepare()
        cached = results(dataset, **options)
        list(queue)
    assert sorted(log.indices()) == [0, 1, 2, 3, 4] and cached == results(dataset)


def test_a_damaged_file_is_named_in_its_turn(tmp_path, workers):
    dataset, path = dataset_in(tmp_path), tmp_path / "image_2.nii.gz"
    path.write_bytes(path.read_bytes()[:-300])
    found = predict(neighbourly(), dataset, 8, num_workers=workers, progress=False)
    assert [next(found)[0], next(found)[0]] == [0, 1]
    with pytest.raises(SubjectError, match=r"(?is)subject 2.*image_2.nii.gz.*(truncated|damaged)"):
        next(found)


def test_image_name_chooses_the_image_and_a_wrong_one_lists_them(workers):
    subjects = make_subjects(1)
    ((_, labels),) = predict(lambda x: x - 1.5, subjects, 8, image_name="label", num_workers=workers, progress=False)
    assert torch.equal(labels.data, (subjects[0].label.data == 2).byte())
    with pytest.raises(SubjectError, match=r"no image 't1', only \['image', 'label'\]. Set image_name"):
        results(subjects, image_name="t1", num_workers=workers)
    with pytest.raises(SubjectError, match=r"(?i)subject 1.*no image 'label', only \['image'\]"):
        results([*subjects, scan()], image_name="label", num_workers=workers)


def test_indices_are_those_of_the_dataset_that_was_given(tmp_path):
    dataset = dataset_in(tmp_path)
    whole, part = results(dataset), results(torch.utils.data.Subset(dataset, [3, 1]))
    assert part == [(0, *whole[3][1:]), (1, *whole[1][1:])]


@pytest.mark.parametrize("size", [2, 3, 7])
def test_each_subject_goes_to_one_rank_which_opens_no_other(tmp_path, size):
    log = Log(tmp_path / "log")
    dataset = dataset_in(tmp_path, log)
    shares = [results(dataset, shard=World(rank, size)) for rank in range(size)]
    assert sorted(log.indices()) == [0, 1, 2, 3, 4] and max(map(len, shares)) - min(map(len, shares)) == 1
    assert sorted(result for share in shares for result in share) == results(dataset)


def test_a_job_that_does_not_say_whether_to_shard_is_warned(monkeypatch, recwarn):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [[result[0] for result in results(make_subjects(3), shard=shard)] for shard in (True, False)] == [
        [1],
        [0, 1, 2],
    ]
    assert not recwarn
    with pytest.warns(UserWarning, match="will predict every subject"):
        assert len(results(make_subjects(3))) == 3

"""A change in place takes effect at the next pass, with or without workers. Without one, the workers stay."""

import types

import h5py
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import torchio as tio
from caches import Scale, entries
from helpers import Log, eventually, make_queue, make_subjects, served, stream
from torch.utils.data import DistributedSampler, Subset, WeightedRandomSampler

from patchq import cacheable
from patchq.core.isolation import snapshot

OFFSET = 0
SETTINGS = types.SimpleNamespace(table={"offsets": [0] * 3000})


def add(subject, offset):
    subject.image.set_data(subject.image.data + offset)
    return subject


class ByClassAttribute:
    offset = 0

    def __call__(self, subject):
        return add(subject, self.offset)


class OwnDataset(tio.SubjectsDataset):
    offset = 0

    def __getitem__(self, index):
        return add(super().__getitem__(index), self.offset)


def each_change(patch):
    """By name: a queue's arguments, and a change to them in place. `patch` is pytest's `monkeypatch`."""
    clamp, subjects, table = tio.Clamp(0, 1e6), make_subjects(4), np.zeros(4, np.float32)
    compose, noise, model = tio.Compose([tio.Flip(0)]), tio.RandomNoise(), torch.nn.Linear(1, 1)
    uniform, labels = tio.UniformSampler(4), tio.LabelSampler(3, None, {0: 1, 1: 0})
    indices, dataset, weighted = [0, 1], OwnDataset(subjects), WeightedRandomSampler([1.0, 0, 0, 0], 4)
    distributed = DistributedSampler(subjects, 2, 0, shuffle=False)
    subjects[2]["meta"] = subjects[3]["meta"] = {"site": ["a"]}
    own = {"subjects": subjects}
    return {
        "a parameter": ({"transform": tio.Compose([clamp])}, lambda: setattr(clamp, "out_max", 7)),
        "a probability": ({"patch_transform": noise}, lambda: setattr(noise, "probability", 0)),
        "a new step": ({"transform": compose}, lambda: compose.transforms.append(tio.Clamp(0, 7))),
        "a global": ({"transform": lambda one: add(one, OFFSET)}, lambda: patch.setitem(globals(), "OFFSET", 1)),
        "deep in a long list": (
            {"transform": lambda one: add(one, SETTINGS.table["offsets"][2500])},
            lambda: SETTINGS.table["offsets"].__setitem__(2500, SETTINGS.table["offsets"][2500] + 1),
        ),
        "a class attribute": ({"transform": ByClassAttribute()}, lambda: patch.setattr(ByClassAttribute, "offset", 1)),
        "an array": ({"transform": lambda one: add(one, float(table[2]))}, lambda: table.fill(1)),
        "a model": ({"transform": lambda one: add(one, model.bias.item())}, lambda: model.bias.data.add_(1)),
        "a patch size": ({"sampler": uniform}, lambda: uniform.patch_size.fill(2)),
        "class shares": ({"sampler": labels}, lambda: labels.label_probabilities_dict.update({0: 0, 1: 1})),
        "a dataset's attribute": ({"subjects": dataset}, lambda: setattr(dataset, "offset", 1)),
        "a subset": ({"subjects": Subset(tio.SubjectsDataset(subjects), indices)}, lambda: indices.__setitem__(1, 3)),
        "a replaced subject": (own, lambda: subjects.__setitem__(1, make_subjects(9)[8])),
        "set_data": (own, lambda: subjects[3].label.set_data(subjects[3].label.data + 1)),
        "voxels by torch": (own, lambda: subjects[3].label.data.add_(1)),
        "voxels by NumPy": (own, lambda: subjects[3].label.data.numpy().fill(5)),
        "an affine": (own, lambda: [image.affine.__setitem__((0, 3), 9) for image in subjects[1].get_images(False)]),
        "a new item": (own, lambda: subjects[0].update(weight=2)),
        "an item that subjects share": (
            {**own, "subject_sampler": [3]},
            lambda: subjects[2]["meta"]["site"].append("b"),
        ),
        "a count as an item": (own, lambda: subjects[0].update(num_samples=7)),
        "a sampler's weights": ({**own, "subject_sampler": weighted}, lambda: weighted.weights.copy_(torch.eye(4)[2])),
        "a sampler's setting": ({**own, "subject_sampler": distributed}, lambda: setattr(distributed, "shuffle", True)),
    }


@pytest.mark.parametrize("name", each_change(None))
def test_the_next_pass_is_that_of_a_queue_built_after_the_change(name, workers, monkeypatch):
    options, change = each_change(monkeypatch)[name]

    def epoch_1(queue):
        queue.set_epoch(1)
        return len(queue), stream(queue)

    list(queue := make_queue(**options, num_workers=workers))
    before = epoch_1(make_queue(**options))
    queue.set_epoch(1)
    len(queue)
    change()
    assert (len(queue), stream(queue)) == epoch_1(make_queue(**options)) != before


def test_a_count_that_is_changed_as_an_attribute_counts_as_in_torchio():
    queue = make_queue(subjects := make_subjects([2, 2]))
    subjects[1].num_samples = 5
    assert len(queue) == 7 and served(queue) == {0: 2, 1: 5}


def test_the_length_holds_while_its_pass_is_served():
    patches = iter(queue := make_queue(subjects := make_subjects([2, 2])))
    next(patches)
    subjects[1]["num_samples"] = 5
    assert (len(queue), 1 + len(list(patches)), len(queue)) == (4, 4, 7)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_the_workers_are_replaced_after_a_change_and_only_then(tmp_path, method):
    log, clamp = Log(tmp_path / "log"), tio.Clamp(0, 9)
    transform = tio.Compose([cacheable(Scale(2), 1), clamp, tio.RandomAffine(), log])
    queue = make_queue(transform=transform, num_workers=1, cache_dir=tmp_path / "cache", multiprocessing_context=method)
    for _ in range(3):
        clamp.out_max = float("9")  # Another object with the same value.
        list(queue)
    assert len(log.pids()) == 1
    clamp.out_max = 3
    assert max(float(patch.image.data.max()) for patch in queue) <= 3 and len(log.pids()) == 2


@pytest.mark.slow
def test_an_object_that_is_too_large_to_compare_gets_new_workers_for_each_pass(monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_OBJECTS", 50)
    boxes = [[0] for _ in range(100)]
    list(queue := make_queue(1, transform=lambda one: add(one, -1e6 * boxes[-1][0]), num_workers=1))
    boxes[-1][0] = 1
    assert all(patch.image.data.max() < 0 for patch in queue)


@pytest.mark.slow
def test_a_subject_that_failed_in_the_read_ahead_and_was_mended_is_served(tmp_path):
    def picky(subject):
        Log(tmp_path / "log")(subject)
        # With an assert the function would name pytest's modules, and the queue would search them all for generators.
        if not subject["is ready"] and len(Log(tmp_path / "log").rows()) >= 2:
            raise ValueError("It is not ready.")
        return subject

    (subject,) = make_subjects(1)
    subject["is ready"] = False
    list(queue := make_queue([subject], transform=picky, num_workers=1))
    eventually(lambda: len(Log(tmp_path / "log").rows()) == 2)
    subject["is ready"] = True
    assert served(queue) == {0: 3}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_cached_step_that_changes_in_every_epoch_does_not_fill_the_disk(subjects, folder, method):
    step = cacheable(scale := Scale(1), 1)
    queue = make_queue(subjects, transform=step, cache_dir=folder, num_workers=1, multiprocessing_context=method)
    with pytest.warns(UserWarning, match="Scale is no longer cached"):
        for scale.factor in (1, 2, 3, 4):
            assert {int(patch.image.data.max()) // scale.factor // 10_000 for patch in queue} == {0, 1, 2}
    assert len(entries(folder)) <= 3 * 3


def write_itk(path, value):
    sitk.WriteImage(sitk.GetImageFromArray(np.full((2, 2), value, np.int16)), path)


def write_hdf5(path, value):
    with h5py.File(path, "w") as file:
        file["value"] = value


def read_hdf5(path):
    with h5py.File(path, locking=False) as file:
        return int(file["value"][()])


UNSEEN_READS = {
    "a.nrrd": (write_itk, lambda path: sitk.ReadImage(str(path))[0, 0]),
    "a.h5": (write_hdf5, read_hdf5),
    "a.flag": (lambda path, value: path.touch() if value == 2 else None, lambda path: 1 + path.exists()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNSEEN_READS)
def test_work_read_ahead_is_dropped_when_a_file_changes_that_python_never_opened(tmp_path, name):
    (write, read), log = UNSEEN_READS[name], Log(tmp_path / "log")

    def step(subject):
        subject["value"] = read(tmp_path / name)
        return log(subject)

    write(tmp_path / name, 1)
    queue = make_queue(2, 6, transform=step, num_workers=1)
    assert {patch["value"] for patch in queue} == {1}
    eventually(lambda: len(log.rows()) == 4)
    write(tmp_path / name, 2)
    assert {patch["value"] for patch in queue} == {2}

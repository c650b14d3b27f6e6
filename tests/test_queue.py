"""The promises, and the faults of tio.Queue that patchq must not repeat."""

import copy
import gc
import pickle
import random
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import Log, arrays, eventually, frozen, make_queue, make_subjects, served, stream
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset, WeightedRandomSampler, random_split

from patchq import ArgumentError, PatchqError, Queue, SubjectsLoader, World

counts_lists = st.lists(st.integers(0, 7), min_size=1, max_size=9).filter(any)


def check_exactly_once(counts, max_length, ranks, workers):
    total, everyone = sum(counts), Counter()
    for rank in range(ranks):
        with make_queue(counts, max_length, shard=World(rank, ranks), num_workers=workers) as queue:
            for epoch in range(2):
                own = Counter()
                for patch in queue:
                    assert queue.num_patches <= max_length
                    assert int(patch.image.data.min()) // 10_000 == patch["index"]
                    own[patch["index"]] += 1
                plan = queue.plan()
                assert (queue.epoch, len(queue), own.total()) == (epoch, -(-total // ranks), len(queue))
                assert own == dict(zip(plan.subjects, plan.counts, strict=True))
                assert queue.num_subjects == len(own)
            everyone += own
    wanted = +Counter(dict(enumerate(counts)))
    assert not wanted - everyone and everyone.keys() == wanted.keys()
    assert (everyone - wanted).total() == -total % ranks


@pytest.mark.slow
@given(counts_lists, st.integers(1, 12), st.integers(1, 5))
def test_each_subject_gives_exactly_its_count_within_the_bound(counts, max_length, ranks):
    check_exactly_once(counts, max_length, ranks, workers=0)


@settings(max_examples=15)
@given(counts_lists, st.integers(1, 12), st.integers(1, 2), st.integers(1, 3))
@pytest.mark.slow
def test_workers_keep_the_counts_and_the_bound(counts, max_length, ranks, workers):
    check_exactly_once(counts, max_length, ranks, workers)


@given(counts_lists, st.integers(1, 12), st.integers(1, 4), st.integers(0, 3))
@pytest.mark.filterwarnings("ignore:In epoch")
def test_lengths_come_from_the_ranks_own_subjects(counts, max_length, ranks, epoch):
    subjects = make_subjects(counts)
    for rank in range(ranks):
        sampler = DistributedSampler(subjects, ranks, rank)
        queue = make_queue(subjects, max_length, subject_sampler=sampler)
        sampler.set_epoch(epoch)
        indices = list(sampler)
        assert (queue.num_subjects, queue.plan().subjects) == (len(indices), indices)
        assert queue.iterations_per_epoch == len(queue) == sum(counts[i] for i in indices)
        assert served(queue) == Counter(i for i in indices for _ in range(counts[i]))


@pytest.mark.parametrize(("n", "max_length", "each"), [(2, 3, 2), (38, 300, 8), (1, 1, 2), (2, 2, 300)])
def test_any_buffer_size_gives_every_subject_its_count(n, max_length, each, workers):
    queue = make_queue(n, max_length, each, num_workers=workers)
    assert served(queue) == served(queue) == dict.fromkeys(range(n), each)


def test_a_subject_with_no_patches_is_never_opened(tmp_path, workers):
    log = Log(tmp_path / "log")
    assert served(make_queue([2, 0], 2, transform=log, num_workers=workers)) == {0: 2}
    assert set(log.indices()) == {0}


def test_lengths_and_plans_read_no_voxel(tmp_path):
    subjects = make_subjects(10, tmp_path)
    for file in tmp_path.iterdir():
        file.unlink()
    queue = make_queue(subjects, 8, 4, subject_sampler=DistributedSampler(subjects, 2, 1), num_workers=2)
    assert (queue.num_subjects, len(queue), queue.plan().counts) == (5, 20, [4] * 5)
    assert "iterations_per_epoch=20" in repr(queue)


@pytest.mark.parametrize(("counts", "length"), [([1, 2, 3, 4, 5, 6, 7, 20], 24), ([2] * 5, 5)])
def test_shard_gives_equal_lengths_and_no_repeats(counts, length):
    ranks = [served(make_queue(counts, shard=World(rank, 2))) for rank in range(2)]
    assert [rank.total() for rank in ranks] == [length, length]
    assert ranks[0] + ranks[1] == dict(enumerate(counts))


@pytest.mark.parametrize("split", ["shard", "sampler", "none"])
def test_ranks_with_one_seed_draw_their_own_locations_and_noise(monkeypatch, split):
    def draws(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        options = {"shard": {"shard": True}, "sampler": {"subject_sampler": [0]}, "none": {"shard": False}}[split]
        patches = list(make_queue(1, 8, 8, transform=tio.RandomNoise(), shuffle_patches=False, **options))
        return [patch["location"].tolist() for patch in patches], patches[0].applied_transforms[0][1]["seed"]

    (places, noise), (other_places, other_noise) = draws(0), draws(1)
    assert places != other_places and noise != other_noise


def test_a_weighted_subject_sampler_is_drawn_once_an_epoch(workers):
    weights = WeightedRandomSampler([1.0] * 8, 6)
    queue = make_queue([1, 2, 3, 4, 5, 6, 7, 20], subject_sampler=weights, num_workers=workers)
    assert len({len(queue) for _ in range(10)}) == 1
    assert len(queue) == len(list(queue))
    weights.weights = torch.eye(8, dtype=torch.double)[2]
    assert served(queue) == {2: 18} and len(queue) == 18


@pytest.mark.parametrize("loader", [DataLoader, tio.SubjectsLoader])
def test_workers_of_a_stock_loader_are_refused(loader):
    batches = iter(loader(make_queue(), num_workers=2))
    with pytest.raises(ArgumentError, match="num_workers=0"):
        next(batches)
    batches._shutdown_workers()  # Or a later collection does, with a long wait and a traceback.


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda queue: pickle.loads(pickle.dumps(queue))])
def test_a_copy_of_a_used_queue_goes_on_by_itself(clone, workers):
    queue = make_queue(subject_sampler=DistributedSampler(range(6), 2, 0), num_workers=workers)
    list(queue)
    twin = clone(queue)
    assert stream(twin, 2) == stream(queue, 2)
    twin.subject_sampler.set_epoch(7)
    assert twin.epoch == 7


def replace_image(subject):
    subject["image"] = tio.ScalarImage(tensor=-subject["image"].data - 1, affine=subject["image"].affine)
    return subject


class OwnSampler(tio.UniformSampler):
    pass


@pytest.mark.parametrize("sampler", [tio.UniformSampler(4), OwnSampler(4)])
@pytest.mark.parametrize("transform", [replace_image, tio.Compose([replace_image, tio.Crop(1)])])
def test_patches_come_from_an_image_that_a_transform_replaced(sampler, transform):
    for patch in make_queue(sampler=sampler, transform=transform):
        assert patch["image"].data.max() < 0 and patch.image is patch["image"]


@pytest.mark.parametrize("loader", [SubjectsLoader, tio.SubjectsLoader, DataLoader])
def test_a_batch_forms_when_only_some_subjects_have_num_samples(loader):
    (batch,) = loader(make_queue([1, None, 2]), batch_size=6)
    assert {int(i): int(n) for i, n in zip(batch["index"], batch["num_samples"], strict=True)} == {0: 1, 1: 3, 2: 2}


def test_a_subject_sampler_needs_no_shuffle_flag_but_refuses_true():
    assert served(make_queue(subject_sampler=range(2, 4))) == {2: 3, 3: 3}
    with pytest.raises(ValueError, match="shuffle_subjects"):
        make_queue(subject_sampler=range(2), shuffle_subjects=True)


def test_a_subject_sampler_without_a_length_fails_when_the_length_is_asked():
    queue = make_queue(subject_sampler=iter([0, 1]), start_background=False)
    for ask in (len, lambda queue: queue.num_subjects):
        with pytest.raises(ValueError, match="__len__"):
            ask(queue)


def test_without_shuffling_patches_come_in_subject_order(workers):
    queue = make_queue(4, 5, 3, shuffle_subjects=False, shuffle_patches=False, num_workers=workers)
    assert [patch["index"] for patch in queue] == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_batches_mix_subjects():
    batches = list(SubjectsLoader(make_queue(20, 32, 8), batch_size=4))
    assert np.mean([len(set(batch["index"].tolist())) for batch in batches]) > 2.8


def test_several_ranks_are_never_sharded_unasked(monkeypatch, recwarn):
    queue = make_queue(5, 4, 2)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert served(queue) == served(queue) == served(make_queue(5, 4, 2, shard=False)) == dict.fromkeys(range(5), 2)
    (warning,) = recwarn
    assert all(text in str(warning.message) for text in ("shard=True", "10 patches", "each rank 5"))


def noisy(subject):
    subject.image.set_data(subject.image.data + torch.rand(1) + np.random.rand() + random.random())
    return subject


def test_the_trainers_generators_and_threads_are_left_alone(workers):
    queue = make_queue(transform=noisy, patch_transform=noisy, sampler=OwnSampler(4), num_workers=workers)

    def states():
        return frozen([torch.get_rng_state(), np.random.get_state(), random.getstate(), torch.get_num_threads()])

    before = states()
    assert len(set(stream(SubjectsLoader(queue), 2))) == 36
    assert states() == before


def test_the_seed_decides_the_stream_and_defaults_to_torchs():
    def after_seeding(seed):
        torch.manual_seed(seed)
        return stream(make_queue(transform=noisy, seed=None))

    assert after_seeding(1) == after_seeding(1) != after_seeding(2)


def test_under_sharding_only_order_seed_decides_the_order():
    def order(**seeds):
        return [patch["index"] for patch in make_queue(12, shard=World(0, 2), **seeds)]

    assert order(seed=1) == order(seed=2) != order(seed=1, order_seed=1)


def test_the_caller_owns_its_patches(workers):
    subjects = make_subjects(6)
    subjects[0]["notes"] = ["original"]
    kept = [patch for _ in range(3) for patch in make_queue(subjects, 2, num_workers=workers)]
    for patch in kept:
        i, j, k = patch["location"][:3]
        assert np.array_equal(patch.image.data[0], arrays(patch["index"])[0][i : i + 4, j : j + 4, k : k + 4])
        assert patch.image.data.untyped_storage().nbytes() == 4**3 * 4
        patch.image.data.zero_()
        patch.get("notes", []).clear()
    assert subjects[0]["notes"] == ["original"] and np.array_equal(subjects[1].image.data[0], arrays(1)[0])


def test_a_volume_leaves_memory_with_its_last_patch():
    volumes = []

    def watch(subject):
        volumes.append(weakref.ref(subject.image.data))
        return subject

    gc.disable()
    try:
        for _ in make_queue(6, 100, 3, transform=watch):
            assert sum(volume() is not None for volume in volumes) <= 1
    finally:
        gc.enable()
    assert len(volumes) == 6 and not any(volume() is not None for volume in volumes)


def test_workers_open_only_a_fixed_number_of_subjects_ahead(tmp_path):
    log = Log(tmp_path / "log")
    queue = make_queue(40, 8, 4, transform=log, num_workers=2)
    next(iter(queue))
    eventually(lambda: len(log.indices()) >= 6)
    assert set(log.indices()) == set(queue.plan().subjects[:6])


class Doubling(tio.SubjectsDataset):
    def __getitem__(self, index):
        subject = super().__getitem__(index)
        subject["index"] *= 2
        return subject


class Bare(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return make_subjects(2)[index]


def test_every_kind_of_dataset_works(workers):
    subjects = make_subjects([1, 2, 3, 4])
    whole = tio.SubjectsDataset(subjects)
    part, _ = random_split(whole, [2, 2])
    for dataset, expected in [
        (subjects, {0: 1, 1: 2, 2: 3, 3: 4}),
        (Doubling(subjects), {0: 1, 2: 2, 4: 3, 6: 4}),
        (part, {i: i + 1 for i in part.indices}),
        (Subset(Subset(Doubling(subjects), [3, 1, 0]), [0, 2]), {6: 4, 0: 1}),
        (ConcatDataset([Subset(whole, [1]), Doubling(subjects[2:])]), {1: 2, 4: 3, 6: 4}),
        (tio.SubjectsDataset(subjects[:1], load_getitem=False), {0: 1}),
        (Bare(), {0: 5, 1: 5}),
    ]:
        queue = Queue(dataset, 4, 5, tio.UniformSampler(4), num_workers=workers)
        assert served(queue) == expected and len(queue) == sum(expected.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_length": 0}, "max_length must be at least 1"),
        ({"max_length": 2.5}, "max_length must be an integer"),
        ({"samples_per_volume": -1}, "samples_per_volume"),
        ({"samples_per_volume": 0}, "0 patches"),
        ({"subjects": [2, -1]}, "Subject 1: num_samples must be at least 0"),
        ({"subjects": [2, "3"]}, "Subject 1: num_samples must be an integer"),
        ({"subjects": ()}, "empty"),
        ({"subjects": ("a.nii",)}, "not a tio.Subject"),
        ({"subjects": iter([])}, "subjects_dataset"),
        ({"subject_sampler": [0, 6]}, "index 6, out of range"),
        ({"subject_sampler": [0.5]}, "integer indices"),
        ({"subject_sampler": [0], "shard": True}, "only one"),
        ({"subject_sampler": [0], "uneven": "pad"}, "DistributedSampler"),
        ({"sampler": tio.UniformSampler}, "patch sampler"),
        ({"sampler": tio.LabelSampler(4, label_probabilities={1: -1})}, "label_probabilities"),
        ({"num_workers": -1}, "num_workers"),
        ({"shard": 2}, "shard"),
        ({"uneven": "trim"}, "uneven"),
        ({"on_error": "ignore"}, "on_error"),
        ({"timeout": 0}, "timeout"),
        ({"multiprocessing_context": "thread"}, "multiprocessing_context"),
        ({"patch_transform": [tio.RandomFlip()]}, "callable"),
    ],
)
def test_a_bad_argument_is_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        make_queue(**arguments)
    assert isinstance(caught.value, PatchqError)

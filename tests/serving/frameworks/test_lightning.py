"""Lightning's trainer and Fabric split, resume and count a queue as they would TorchIO's."""

import itertools
from pathlib import Path

import lightning
import pytest
import torch
import torchio as tio
from helpers import frozen, make_queue, make_subjects
from ranks import on_ranks, subjects_in
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from trainers import Recorder, assert_resumes, fit

from patchq import ArgumentError, SubjectsLoader, World

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*treespec")

NOISE = {"patch_transform": tio.RandomNoise()}
"""It makes every patch unlike any other, unless it is the same draw."""
EVERY_SUBJECT = dict.fromkeys(range(6), 3)
LOADERS = pytest.mark.parametrize("kind", [SubjectsLoader, tio.SubjectsLoader], ids=["patchq", "stock"])


@pytest.mark.slow
@LOADERS
def test_the_trainer_splits_a_queue_that_has_no_split_of_its_own(kind):
    def work(rank):
        queue = make_queue(seed=rank)
        model = fit(kind(queue, batch_size=3), kind(make_queue(), batch_size=3), devices=2, strategy="ddp")
        return model.batches_of(0), model.batches_of(2), [batch for _, batch in model.validated[:3]], len(queue)

    *epochs, afterwards = zip(*on_ranks(work, joined=False), strict=True)
    assert [subjects_in(*ranks) for ranks in epochs] == [EVERY_SUBJECT] * 3 and afterwards == (18, 18)


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "queue"), [({"use_distributed_sampler": False}, {}), ({}, {"shard": False})])
def test_the_trainer_does_not_split_when_told_not_to(trainer, queue):
    def work(rank):
        return fit(SubjectsLoader(make_queue(**queue), 3), devices=2, strategy="ddp", **trainer).batches_of(0)

    assert list(map(subjects_in, on_ranks(work, joined=False))) == [EVERY_SUBJECT] * 2


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_resumes_on_two_and_finishes_its_epoch_on_one(tmp_path):
    def run(seed, **options):
        return fit(SubjectsLoader(make_queue(seed=seed, **NOISE), 3), **options)

    def work(rank):
        ranks = {"devices": 2, "strategy": "ddp"}
        unbroken, resumed = run(rank, folder=tmp_path, **ranks), run(5, checkpoint=tmp_path / "step=4.ckpt", **ranks)
        assert resumed.steps() == unbroken.steps()[4:]
        return unbroken.batches_of(1)[:1]

    before, alone = on_ranks(work, joined=False), run(5, checkpoint=tmp_path / "step=4.ckpt")
    assert subjects_in(*before, alone.batches_of(1)) == subjects_in(alone.batches_of(2)) == EVERY_SUBJECT


@pytest.mark.slow
@LOADERS
@pytest.mark.parametrize("every", ["step", "epoch"])
def test_every_checkpoint_resumes_bit_for_bit(tmp_path, kind, every):
    assert_resumes(lambda seed: [kind(make_queue(seed=seed, **NOISE), batch_size=6)], tmp_path, every)


@pytest.mark.slow
@pytest.mark.parametrize("every", ["step", "epoch"])
@pytest.mark.parametrize("validates", [False, True])
def test_epochs_of_varying_lengths_are_served_whole_validated_and_resumed(tmp_path, every, validates):
    def queue_of(seed):
        return make_queue([1, 2, 3, 9], seed=seed, subject_sampler=RandomSampler(range(4), True, 2), **NOISE)

    def loaders(seed):
        return [SubjectsLoader(queue_of(seed), 2), SubjectsLoader(make_queue(1), 3)][: 1 + validates]

    model, plain = assert_resumes(loaders, tmp_path, every, max_epochs=5), SubjectsLoader(queue_of(0), 2)
    epochs = [list(map(frozen, plain)) for _ in range(5)]
    assert min(map(len, epochs)) < len(epochs[0]) or len(epochs[0]) < max(map(len, epochs))
    assert [list(map(frozen, model.batches_of(epoch))) for epoch in range(5)] == epochs
    assert [epoch for epoch, _ in model.validated] == list(range(5)) * validates


@pytest.mark.slow
def test_a_count_that_a_hook_raises_is_served_in_that_epoch(monkeypatch):
    subjects = make_subjects([1, 1])
    hook = lambda model: subjects[0].update(num_samples=1 + 2 * model.current_epoch)  # noqa: E731
    monkeypatch.setattr(Recorder, "on_train_epoch_start", hook)
    model = fit(SubjectsLoader(make_queue(subjects)))
    assert [subjects_in(model.batches_of(epoch)) for epoch in range(3)] == [{0: n, 1: 1} for n in (1, 3, 5)]


@pytest.mark.slow
@pytest.mark.parametrize("every", ["step", "epoch"])
def test_a_limit_on_the_batches_reaches_every_subject_of_a_fixed_order(tmp_path, every):
    def loaders(seed):
        return [SubjectsLoader(make_queue(seed=seed, shuffle_subjects=False, shuffle_patches=False), 3)]

    model = assert_resumes(loaders, tmp_path, every, limit_train_batches=2)
    assert [int(batch["index"][0]) for _, batch in model.trained] == list(range(6))


@pytest.mark.slow
@pytest.mark.parametrize("every", ["step", "epoch"])
@pytest.mark.parametrize("split", [{"shard": World(0, 2)}, {"subject_sampler": DistributedSampler(range(6), 2, 0)}])
def test_a_loader_that_the_trainer_restarts_gives_fresh_data_and_resumes(tmp_path, split, every):
    def loaders(seed):
        for sampler in filter(None, [split.get("subject_sampler")]):
            sampler.epoch = 0
        return [{"restarted": SubjectsLoader(make_queue(seed=seed, **split, **NOISE), 3), "long": DataLoader(range(8))}]

    assert len({batch for _, batch in assert_resumes(loaders, tmp_path, every).steps()}) == 24


@pytest.mark.slow
def test_a_second_trainer_gets_new_patches():
    loader = SubjectsLoader(make_queue(**NOISE), 6)
    assert len({batch for _ in range(2) for _, batch in fit(loader).steps()}) == 18


@pytest.mark.slow
def test_a_checkpoint_without_a_loaders_state_resumes_from_its_step(tmp_path):
    """TorchIO's queue leaves such checkpoints."""
    unbroken = fit(tio.SubjectsLoader(make_queue(**NOISE), batch_size=6), folder=tmp_path)
    checkpoint = torch.load(path := Path(tmp_path, "step=4.ckpt"))
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, path)
    assert fit(tio.SubjectsLoader(make_queue(**NOISE), batch_size=6), checkpoint=path).steps() == unbroken.steps()[4:]


@pytest.mark.slow
def test_a_checkpoint_at_an_epochs_end_may_go_on_with_another_dataset(tmp_path):
    fit(SubjectsLoader(make_queue(), 6), folder=tmp_path, every="epoch", max_epochs=1)
    resumed = fit(SubjectsLoader(make_queue(2), 6), checkpoint=tmp_path / "step=3.ckpt")
    assert [subjects_in(resumed.batches_of(epoch)) for epoch in range(3)] == [{}, {0: 3, 1: 3}, {0: 3, 1: 3}]


def under_fabric(kind, queue, **options):
    def work(rank):
        (fabric := lightning.Fabric(accelerator="cpu", devices=2)).launch()
        loader = fabric.setup_dataloaders(kind(make_queue(**queue), batch_size=3), **options)
        return list(itertools.islice(loader, len(loader)))

    return subjects_in(*on_ranks(work, joined=False))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Each of the 2 ranks")
def test_fabric_splits_a_queue_unless_told_not_to_and_refuses_where_that_is_unknown():
    assert under_fabric(SubjectsLoader, {}) == under_fabric(tio.SubjectsLoader, {"shard": True}) == EVERY_SUBJECT
    assert under_fabric(SubjectsLoader, {}, use_distributed_sampler=False) == dict.fromkeys(range(6), 6)
    with pytest.raises(ArgumentError, match=r"Fabric splits.*shard=True"):
        under_fabric(tio.SubjectsLoader, {})

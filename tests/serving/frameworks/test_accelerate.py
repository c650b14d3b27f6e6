"""A loader that Accelerate has prepared behaves as Accelerate's own loaders do."""

import itertools

import accelerate
import pytest
import torch
import torchio as tio
from helpers import make_queue, stream
from ranks import on_ranks, subjects_in

from patchq import ArgumentError, SubjectsLoader

pytestmark = pytest.mark.slow

NOISE = {"patch_transform": tio.RandomNoise()}


def train_one_epoch(queue, **options):
    """Return the batches, and the share of a one-epoch schedule that has passed."""
    accelerator, model = accelerate.Accelerator(cpu=True, **options), torch.nn.Linear(1, 1)
    loader, optimizer = SubjectsLoader(queue, 3), torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps := len(loader))
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    batches = []
    for batch in loader:
        accelerator.backward(model(torch.ones(1)).sum())
        optimizer.step(), schedule.step(), batches.append(batch)
    return batches, schedule.state_dict()["last_epoch"] / steps


@pytest.mark.parametrize(("queue", "options"), [({}, {}), ({"shard": True}, {"step_scheduler_with_optimizer": False})])
def test_the_epoch_is_split_once_and_its_schedule_ends_with_it(queue, options):
    batches, shares = zip(*on_ranks(lambda rank: train_one_epoch(make_queue(**queue), **options)), strict=True)
    assert subjects_in(*batches) == dict.fromkeys(range(6), 3) and shares == (1, 1)


def test_a_schedule_that_would_end_early_is_refused():
    with pytest.raises(ArgumentError, match="step_scheduler_with_optimizer=False"):
        on_ranks(lambda rank: train_one_epoch(make_queue(shard=True)))


def test_split_batches_needs_a_split_of_the_users_own():
    config = accelerate.DataLoaderConfiguration(split_batches=True)
    with pytest.raises(ArgumentError, match="split_batches"):
        on_ranks(lambda rank: train_one_epoch(make_queue(), dataloader_config=config))
    assert on_ranks(lambda rank: train_one_epoch(make_queue(shard=True), dataloader_config=config)[1]) == [1, 1]


def test_a_stock_loader_that_would_drop_patches_is_refused():
    def work(rank):
        config = accelerate.DataLoaderConfiguration(dispatch_batches=False)
        return list(
            accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(tio.SubjectsLoader(make_queue()))
        )

    with pytest.raises(ArgumentError, match="Accelerate is splitting a queue"):
        on_ranks(work)


def test_an_epochs_last_batch_ends_an_accumulation(workers):
    def work(rank):
        accelerator, steps = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4), []
        loader = accelerator.prepare(SubjectsLoader(make_queue(num_workers=workers), 2))
        next(iter(loader))
        for number, _ in itertools.chain(enumerate(loader, 1), enumerate(loader, 1)):
            with accelerator.accumulate():
                steps += [number] * accelerator.sync_gradients
        return steps, accelerator.gradient_state.in_dataloader

    assert on_ranks(work) == [([4, 5, 4, 5], False)] * 2


@pytest.mark.parametrize("loads", [False, True], ids=["skipping alone", "after load_state"])
@pytest.mark.parametrize("done", [0, 2, 3])
def test_skip_first_batches_gives_the_rest_of_the_epoch(tmp_path, done, loads):
    def start():
        accelerator = accelerate.Accelerator(cpu=True)
        return accelerator, accelerator.prepare(SubjectsLoader(make_queue(num_workers=1, **NOISE), 3))

    def work(rank):
        (accelerator, loader), (again, resumed) = start(), start()
        list(itertools.islice(batches := iter(loader), done))
        if loads:
            accelerator.save_state(tmp_path)
            accelerator.wait_for_everyone()
            again.load_state(tmp_path)
        assert stream(again.skip_first_batches(resumed, done)) == stream(batches)
        assert stream(resumed) == stream(loader)
        assert list(again.skip_first_batches(torch.utils.data.DataLoader(range(3)), 2)) == [2]

    assert on_ranks(work) == [None, None]


def test_the_function_skip_first_batches_is_refused_since_it_would_skip_twice():
    def work(rank):
        loader = accelerate.Accelerator(cpu=True).prepare(SubjectsLoader(make_queue(), 3))
        return list(accelerate.skip_first_batches(loader, 1))

    with pytest.raises(ArgumentError, match=r"accelerator\.skip_first_batches"):
        on_ranks(work)


def test_peeks_at_a_prepared_stock_loader_replay_nothing():
    def work(rank):
        config = accelerate.DataLoaderConfiguration(dispatch_batches=False)
        stock = tio.SubjectsLoader(make_queue(**NOISE), batch_size=2)
        loader = accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(stock)
        return len(set(stream(next(iter(loader)) for _ in range(4))))

    assert on_ranks(work, 1) == [4]

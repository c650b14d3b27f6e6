"""A mix on real ranks: by itself, under Lightning, Fabric and Accelerate, and in the example."""

import itertools
import re

import accelerate
import lightning
import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, eventually, frozen, stream
from mixes import make_mix, make_queues, own_stream, rows_of
from ranks import on_ranks, trained_on
from torchrun import running_warm, warm_job
from trainers import assert_resumes, fit

from patchq import ArgumentError, World

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*treespec")]


def assert_split_streams(steps, rank):
    queues = make_queues(shard=World(rank, 2))
    for name, size in (("short", 2), ("long", 4)):
        assert rows_of(name, steps) == own_stream(queues[name], len(steps) * size)
    return len(steps)


def test_a_look_on_one_rank_does_not_bring_the_ranks_apart(workers):
    def work(rank):
        loader, steps = make_mix(shard=True, num_workers=workers, steps=4), []
        for looked_at in (1, 2, 1):
            list(itertools.islice(loader, looked_at * (rank == 0)))
            steps += trained_on(loader)
        return assert_split_streams(steps, rank), loader.epoch

    assert on_ranks(work) == [(12, 2)] * 2


@pytest.mark.parametrize("epoch", [0, 1, 2])
def test_nor_does_it_before_any_set_epoch(epoch):
    def work(rank):
        loader = make_mix(shard=True, steps=4)
        list(itertools.islice(loader, rank == 0))
        loader.set_epoch(epoch)
        return stream(loader) == stream(make_mix(shard=True, steps=4), epoch + 1)[-4:]

    assert on_ranks(work) == [True, True]


def test_rank_0s_state_resumes_every_rank():
    def work(rank):
        loader, resumed = make_mix(rank, shard=True, steps=5), make_mix(7, shard=True, steps=5)
        trained_on(itertools.islice(steps := iter(loader), 3))
        dist.broadcast_object_list(state := [loader.state_dict()])
        resumed.load_state_dict(state[0])
        return stream(resumed, 2) == stream(steps) + stream(loader)

    assert on_ranks(work) == [True, True]


def test_ranks_that_split_a_source_differently_are_refused():
    with pytest.raises(ArgumentError, match="order_seed"):
        on_ranks(lambda rank: trained_on(make_mix(shard=True, order_seed=rank)))


def test_lightning_splits_all_sources():
    def work(rank):
        model = fit(make_mix(), devices=2, strategy="ddp")
        return assert_split_streams([step for _, step in model.trained], rank)

    assert on_ranks(work, joined=False) == [6, 6]


@pytest.mark.parametrize("every", ["step", "epoch"])
@pytest.mark.parametrize("limit", [1.0, 2])
def test_every_checkpoint_of_lightning_resumes_bit_for_bit(tmp_path, every, limit):
    model = assert_resumes(lambda seed: [make_mix(seed)], tmp_path, every, limit_train_batches=limit)
    steps = [step for _, step in model.trained]
    assert rows_of("short", steps) == own_stream(make_queues()["short"], 2 * 3 * (4 if limit == 1 else limit))


def test_fabric_splits_all_sources_and_saves_their_position(tmp_path):
    def work(rank):
        (fabric := lightning.Fabric(accelerator="cpu", devices=2)).launch()
        loader, resumed = mixes = make_mix(), make_mix(7)
        first, second = fabric.setup_dataloaders(*mixes)
        steps = trained_on(itertools.chain(first, itertools.islice(first, 1)))
        fabric.save(tmp_path / "state", {"loader": loader})
        fabric.load(tmp_path / "state", {"loader": resumed})
        return assert_split_streams(steps + list(second) + list(second), rank)

    assert on_ranks(work, joined=False) == [6, 6]


@pytest.mark.parametrize("loads", [False, True], ids=["skipping alone", "after load_state"])
def test_accelerate_splits_resumes_and_ends_an_accumulation(tmp_path, loads):
    def start():
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        return accelerator, accelerator.prepare(make_mix(steps=3))

    def work(rank):
        (accelerator, loader), (again, resumed), synced = start(), start(), []
        steps = list(itertools.islice(batches := iter(loader), 2))
        if loads:
            accelerator.save_state(tmp_path)
            accelerator.wait_for_everyone()
            again.load_state(tmp_path)
        batches.close()
        steps += again.skip_first_batches(resumed, 2)
        for step in resumed:
            with again.accumulate():
                steps.append(step), synced.append(again.sync_gradients)
        return assert_split_streams(steps, rank), synced

    assert on_ranks(work) == [(6, [False, True, True])] * 2


def test_the_mean_teacher_learns_and_is_bit_identical_after_a_rank_is_killed(tmp_path):
    script = (
        ROOT / "examples/train_mean_teacher.py",
        "--epochs",
        2,
        "--patch-size",
        16,
        "--save-every",
        3,
        "--checkpoint",
    )
    start, _, learnt = map(float, re.findall(r"Dice ([\d.]+)", warm_job(2, *script, "unbroken.pt", cwd=tmp_path)))
    with running_warm(
        2, *script, checkpoint := tmp_path / "killed.pt", launch=("--max-restarts", 1), cwd=tmp_path
    ) as job:
        eventually(lambda: checkpoint.exists() and torch.load(checkpoint)["loader"]["step"], 120)
        max(psutil.Process(job.agent.pid).children(), key=lambda one: (one.create_time(), one.pid)).kill()
        assert job.finish().count("start: Dice") == 2
    unbroken, killed = (torch.load(tmp_path / name) for name in ("unbroken.pt", "killed.pt"))
    assert [frozen(dict(killed[name])) == frozen(dict(unbroken[name])) for name in ("student", "teacher")] == [True] * 2
    assert learnt > start + 0.2

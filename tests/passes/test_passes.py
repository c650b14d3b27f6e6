"""Passes that overlap, that are restarted, and that leave a rank behind."""

import itertools
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import lightning
import psutil
import pytest
import torch
import torchio as tio
from helpers import Log, frozen, make_queue, served, stream
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from patchq import SubjectsLoader, World

NOISE = {"patch_transform": tio.RandomNoise()}
"""It makes every patch unlike any other, unless it is the same draw."""


def epoch_stream(epoch, **options):
    (queue := make_queue(**options)).set_epoch(epoch)
    return stream(queue)


@pytest.mark.parametrize("count", [2, 3])
def test_passes_side_by_side_differ_after_the_first_batch_and_read_each_volume_about_once(tmp_path, workers, count):
    queue = make_queue(12, 12, 4, transform=(log := Log(tmp_path / "log")), num_workers=workers, **NOISE)
    loader = SubjectsLoader(queue, batch_size=None)
    steps = list(zip(*[loader] * count, strict=True))
    assert len(steps) == 48 and len({frozen(patch) for step in steps[1:] for patch in step}) == 47 * count
    assert stream(step[0] for step in steps) == epoch_stream(
        0, subjects=12, max_length=12, samples_per_volume=4, **NOISE
    )
    assert len(log.indices()) <= count * (36 if workers else 18)
    assert not set(stream(loader)) & {frozen(patch) for step in steps for patch in step}


def test_a_pass_that_ends_last_does_not_bring_back_the_epoch_of_one_inside_it(workers):
    queue = make_queue(num_workers=workers)
    outer = iter(queue)
    first, inner = stream(itertools.islice(outer, 5)), stream(queue)
    assert [first + stream(outer), inner, stream(queue)] == list(map(epoch_stream, range(3)))


def test_a_cursor_beside_a_pass_goes_on_and_leaves_its_state_alone(tmp_path):
    queue, looks = make_queue(transform=(log := Log(tmp_path / "log")), **NOISE), []
    for step, _ in enumerate(queue, 1):
        if 1 < step < 18:
            looks.append(frozen(queue[0]))
            assert (queue.state_dict()["epoch"], queue.state_dict()["delivered"]) == (0, step)
    assert len(set(looks)) >= 15 and len(log.indices()) <= 18


@pytest.mark.filterwarnings("ignore:A queue without workers")
def test_two_threads_that_iterate_get_distinct_patches(workers):
    queue, barrier = make_queue(10, num_workers=workers, **NOISE), threading.Barrier(2, timeout=60)

    def read(_):
        return [(barrier.wait(), frozen(patch))[1] for patch in queue]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(read, range(2))
    assert len(first) == len(second) == 30 and len({*first, *second}) >= 59


@pytest.mark.filterwarnings("ignore:A queue without workers")
def test_threads_that_index_share_one_cursor(workers):
    queue = make_queue(num_workers=workers)
    with ThreadPoolExecutor(4) as pool:
        patches = list(pool.map(queue.__getitem__, range(36)))
    assert Counter(stream(patches)) == Counter(epoch_stream(0) + epoch_stream(1))


SLIPS = {
    "two peeks": lambda loader: [next(iter(loader)) for _ in range(2)],
    "three peeks": lambda loader: [next(iter(loader)) for _ in range(3)],
    "a few batches": lambda loader: list(itertools.islice(loader, 2)),
    "a few batches and a peek": lambda loader: (list(itertools.islice(loader, 2)), next(iter(loader))),
}
SPLITS = {
    "shard": lambda: {"shard": World(0, 2)},
    "sampler": lambda: {"subject_sampler": DistributedSampler(range(6), 2, 0)},
}


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize("slip", SLIPS.values(), ids=SLIPS)
def test_a_rank_that_may_have_left_its_peers_says_so(slip, split):
    slip(loader := SubjectsLoader(make_queue(**split()), 2))
    with pytest.warns(UserWarning, match=r"Rank 0 has gone on to epoch [12].*set_epoch"):
        list(loader)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("slip", SLIPS.values(), ids=SLIPS)
def test_a_rank_that_is_alone_or_is_told_its_epoch_says_nothing(slip):
    for options in ({}, {"subject_sampler": RandomSampler(range(6))}):
        slip(loader := SubjectsLoader(make_queue(**options), 2))
        list(loader)
    slip(loader := SubjectsLoader(make_queue(shard=World(0, 2)), None))
    loader.set_epoch(0)
    for epoch in range(2):
        next(iter(loader))
        assert stream(loader) == epoch_stream(epoch, shard=World(0, 2))


def test_a_loop_that_sets_an_epoch_that_it_has_had_already_is_told():
    queue = make_queue()
    queue.set_epoch(0)
    list(queue), list(queue)
    queue.set_epoch(1)
    with pytest.warns(UserWarning, match="Epoch 1 is being served again"):
        assert stream(queue) == epoch_stream(1)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, frozen(batch.get("short", batch))))
        return self.weight**2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loaders, folder, checkpoint=None, **saving):
    """The epoch and the batch of each step, and the texts of the warnings."""
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=saver, **quiet)
        trainer.fit(model := Recorder(), loaders, ckpt_path=checkpoint)
    return model.seen, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
def test_a_loader_that_lightning_cycles_gives_fresh_data_and_resumes(tmp_path, split, workers):
    def loaders():
        short = SubjectsLoader(make_queue(num_workers=workers, **split(), **NOISE), 3)
        return {"short": short, "long": DataLoader(range(8))}

    unbroken, said = fit(loaders(), tmp_path, every_n_train_steps=1)
    assert len({batch for _, batch in unbroken}) == 24 and not [text for text in said if "set_epoch" in text]
    for step in (8, 10, 11, 13, 14):  # The end of an epoch, and the middles and the ends of its first two rounds.
        assert fit(loaders(), tmp_path / "again", tmp_path / f"step={step}.ckpt")[0] == unbroken[step:], step


def test_lightning_resumed_with_a_stock_loader_warns_unless_the_queue_was_told(tmp_path):
    def warned(checkpoint=None, epoch=0):
        (queue := make_queue()).set_epoch(epoch)
        _, said = fit(tio.SubjectsLoader(queue, batch_size=6), tmp_path / str(bool(checkpoint)), checkpoint)
        return sum("use patchq.SubjectsLoader" in text for text in said)

    assert [warned(), warned(tmp_path / "False/step=3.ckpt"), warned(tmp_path / "False/step=3.ckpt", 1)] == [0, 1, 0]


def test_the_workers_of_a_second_pass_end_with_it():
    queue, before = make_queue(num_workers=1), set(psutil.Process().children())
    assert served(patch for patch, _ in zip(queue, queue, strict=False)) == dict.fromkeys(range(6), 3)
    assert len(set(psutil.Process().children()) - before) == 1

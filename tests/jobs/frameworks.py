"""Runs each framework with its default settings, straight through and again from its own checkpoints."""

import logging
import os
import sys

import accelerate
import lightning
import torch
import torchio as tio
from common import FOLDER, UNEVEN, dataset, identities, note
from ranks import end_the_job
from torch.utils.data import DistributedSampler

from patchq import ArgumentError, Queue, SubjectsLoader

logging.disable(logging.INFO)
rank = int(os.environ["RANK"])


def make_loader(split, seed, kind=SubjectsLoader):
    subjects = dataset(UNEVEN if split == "shard" else [6] * 8)
    options = {"shard": True} if split == "shard" else {"subject_sampler": DistributedSampler(subjects, 2, rank)}
    return kind(Queue(subjects, 6, 4, tio.UniformSampler(4), num_workers=1, seed=seed, **options), batch_size=4)


class Model(lightning.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.conv = case, torch.nn.Conv3d(1, 1, 1)

    def training_step(self, batch):
        note(rank, case=self.case, epoch=self.current_epoch, patches=identities(batch))
        return self.conv(batch["image"]["data"]).mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            note(rank, case=f"{self.case} validation", epoch=self.current_epoch, patches=identities(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-9)


def with_trainer(split):
    def fit(case, seed, checkpoint=None, callbacks=None):
        options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, max_epochs=3, callbacks=callbacks, default_root_dir=FOLDER / case, **options
        )
        trainer.fit(Model(case), make_loader(split, seed), make_loader(split, 0), ckpt_path=checkpoint)

    folder, saver = FOLDER / f"trainer-{split}", lightning.pytorch.callbacks.ModelCheckpoint
    savers = [saver(folder, "{step}", every_n_train_steps=2, save_top_k=-1), saver(folder, "{epoch}", save_top_k=-1)]
    fit(f"trainer {split}", 0, callbacks=savers)
    # From the end of an epoch Lightning restores the epoch but no loader state, so the seed must be the same.
    for done, name, seed in [(8, "step=8", 1), (12, "step=12", 1), (6, "epoch=0", 0)]:
        fit(f"trainer {split} from {done}", seed, folder / f"{name}.ckpt")


def loop(case, loader, first_epoch, save):
    step = 0
    for epoch in range(first_epoch, 3):
        for batch in loader:
            note(rank, case=case, epoch=epoch, patches=identities(batch))
            if (step := step + 1) in (8, 12):
                save(step)


def with_fabric(split):
    fabric = lightning.Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    loader = fabric.setup_dataloaders(make_loader(split, 0))
    if rank == 0:
        next(iter(loader))
    loop(f"fabric {split}", loader, 0, lambda step: fabric.save(FOLDER / f"{step}.pt", {"loader": loader}))
    for done in (8, 12):
        loader = fabric.setup_dataloaders(make_loader(split, 1))
        fabric.load(FOLDER / f"{done}.pt", {"loader": loader})
        loop(f"fabric {split} from {done}", loader, loader.dataset.epoch, lambda step: None)


def with_accelerate(split):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(make_loader(split, 0))
    loop(f"accelerate {split}", loader, 0, lambda step: accelerator.save_state(FOLDER / f"{split}{step}"))
    accelerator.wait_for_everyone()
    for done in (8, 12):
        accelerator = accelerate.Accelerator(cpu=True)
        loader = accelerator.prepare(make_loader(split, 1))
        accelerator.load_state(FOLDER / f"{split}{done}")
        loop(f"accelerate {split} from {done}", loader, loader.dataset.epoch, lambda step: None)
    for dispatch in (False, True):
        stock = make_loader(split, 0, tio.SubjectsLoader)
        stock = accelerate.data_loader.prepare_data_loader(stock, dispatch_batches=dispatch, put_on_device=True)
        try:
            if rank == 0 or not dispatch:  # The dispatcher reads on rank 0 alone.
                next(iter(stock))
        except ArgumentError as error:
            note(rank, case=f"refused {split}", message=str(error))


for framework in {"lightning": (with_trainer, with_fabric), "accelerate": (with_accelerate,)}[sys.argv[2]]:
    for split in ("shard", "sampler"):
        framework(split)
end_the_job()

"""Scores one checkpoint in a plain loop and under Lightning, between weighted epochs, and then predicts."""

import datetime
import logging
import sys
import warnings
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import torchio as tio
from common import FOLDER, UNEVEN, dataset, identities, note
from predicting import write_predictions
from ranks import end_the_job

from patchq import Queue, ShardSampler, SubjectsLoader

logging.disable(logging.INFO)
warnings.filterwarnings("error", module="patchq")
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
rank, subjects = dist.get_rank(), dataset([*UNEVEN, 1])
SPLITS = {"shard": {"shard": True}, "sampler": {"subject_sampler": ShardSampler(subjects, pad=False)}}


def loader(**options):
    return SubjectsLoader(Queue(subjects, 6, 4, tio.UniformSampler(4), patch_transform=tio.RandomFlip(), **options), 4)


class Model(lightning.LightningModule):
    """It does not learn, so every pass scores the checkpoint. DDP broadcasts its buffer."""

    def __init__(self, case):
        super().__init__()
        self.case, self.conv = case, torch.nn.Conv3d(1, 2, 3)
        self.conv.load_state_dict(torch.load(FOLDER / "checkpoint.pt"))
        self.register_buffer("period", torch.tensor(97.0))

    def forward(self, images):
        return self.conv(images % self.period)

    def sums_of(self, batch):
        """Patches, and voxels of class 1 weighted by their values. Integers add up alike in any order."""
        images = batch["image"]["data"]
        return torch.stack(
            [torch.tensor(len(images)), (self(images).argmax(1) * images[:, 0, 1:3, 1:3, 1:3].long()).sum()]
        )

    def training_step(self, batch):
        note(rank, case=f"{self.case} training", epoch=self.current_epoch, patches=identities(batch))
        return self(batch["image"]["data"]).mean()

    def on_validation_start(self):
        self.sums = torch.zeros(2, dtype=torch.int64)

    def validation_step(self, batch):
        self.sums += self.sums_of(batch)

    def on_validation_end(self):
        dist.all_reduce(self.sums)
        note(rank, case="sanity" if self.trainer.sanity_checking else self.case, sums=self.sums.tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


for name, split in SPLITS.items():
    model, validation = Model(f"plain {name}"), loader(evaluation=True, **split)
    for _ in range(2):
        dist.all_reduce(sums := sum(map(model.sums_of, validation)))
        note(rank, case=model.case, sums=sums.tolist())

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=dist.get_world_size(), max_epochs=3, enable_checkpointing=False, **quiet
    )
    training = loader(shard=True, patches_per_epoch=24, subject_weights=[0, 1, 0, 1, 0, 1, 0, 0, 1])
    model, validation = Model(f"lightning {name}"), loader(evaluation=True, num_workers=1, **split)
    trainer.fit(model, training, validation)
    trainer.validate(model, validation, verbose=False)

write_predictions(Path(sys.argv[2]))
end_the_job()

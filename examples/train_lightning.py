"""Train with Lightning on 2 devices: python examples/train_lightning.py [CHECKPOINT]

Lightning sets the epoch, and keeps the loader's position in its own checkpoints.
"""

import sys
from pathlib import Path

import lightning
import torch
import torchio as tio
from unet import UNet, dice_and_cross_entropy

from patchq import ForegroundSampler, Queue, SubjectsLoader, load_subjects


class Segmenter(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = UNet(channels=1, classes=3)

    def training_step(self, batch: dict) -> torch.Tensor:
        images = batch["image"][tio.DATA]
        loss = dice_and_cross_entropy(self.model(images), batch["label"][tio.DATA])
        self.log("loss", loss, prog_bar=True, batch_size=len(images))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


if __name__ == "__main__":
    lightning.seed_everything(0)
    subjects = load_subjects(Path(__file__).parent.parent / "data_samples")
    dataset = tio.SubjectsDataset(subjects, transform=tio.ZNormalization())
    queue = Queue(dataset, 64, 8, ForegroundSampler(24), num_workers=1, shard=True)
    trainer = lightning.Trainer(devices=2, max_epochs=2, log_every_n_steps=4)
    trainer.fit(Segmenter(), SubjectsLoader(queue, batch_size=4), ckpt_path=sys.argv[1] if sys.argv[1:] else None)
    if torch.distributed.is_initialized():  # Lightning leaves a gloo group open, which can abort the exit.
        torch.distributed.destroy_process_group()

"""Run Lightning's trainer, and record the batches that it gets."""

import lightning
import torch
from helpers import frozen


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.validated = torch.nn.Parameter(torch.ones(())), [], []

    def training_step(self, batch):
        self.trained.append((self.current_epoch, batch.get("restarted", batch)))
        return self.weight**2

    def validation_step(self, batch):
        self.validated.append((self.current_epoch, batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def steps(self):
        return [(epoch, frozen(batch)) for epoch, batch in self.trained]

    def batches_of(self, epoch):
        return [batch for own, batch in self.trained if own == epoch]


def fit(*loaders, folder=None, checkpoint=None, every="step", **options):
    saving = {"every_n_train_steps": 1} if every == "step" else {}
    savers = [lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)] if folder else []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options = {"max_epochs": 3, "enable_checkpointing": bool(folder), **quiet, **options}
    lightning.Trainer(accelerator="cpu", callbacks=savers, **options).fit(
        model := Recorder(), *loaders, ckpt_path=checkpoint
    )
    return model


def assert_resumes(loaders, folder, every="step", **options):
    """Resume from every checkpoint with another seed, and return the unbroken run."""
    unbroken = fit(*loaders(0), folder=folder, every=every, **options)
    checkpoints = list(folder.glob("*.ckpt"))
    assert len(checkpoints) >= 3
    for path in checkpoints:
        done = int(path.stem.removeprefix("step="))
        assert fit(*loaders(1), checkpoint=path, **options).steps() == unbroken.steps()[done:], path.name
    return unbroken

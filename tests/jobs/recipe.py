"""Validates the module of the docs' Lightning recipe on ranks that have different numbers of patches."""

import os
import re
from pathlib import Path

import lightning
import torch
import torchio as tio
from common import note
from ranks import end_the_job

from patchq import Queue, SubjectsLoader, load_subjects

recipe = re.search(r"class Segmenter.*?\n\n\n", Path("docs/recipes.md").read_text("utf-8"), re.DOTALL)[0]
exec(recipe, names := {"lightning": lightning, "torch": torch, "tio": tio})
torch.manual_seed(0)
model = names["Segmenter"]()


def make_queue(shard):
    return Queue(load_subjects("data_samples")[:3], 8, 5, tio.UniformSampler(16), shard=shard, evaluation=True)


losses = [model.training_step(batch).item() for batch in SubjectsLoader(make_queue(False))]
trainer = lightning.Trainer(accelerator="cpu", devices=2, logger=False, enable_progress_bar=False)
(result,) = trainer.validate(model, SubjectsLoader(queue := make_queue(True), 4), verbose=False)
note(os.environ["RANK"], case="recipe", logged=result["loss"], mean=sum(losses) / len(losses), patches=len(queue))
end_the_job()

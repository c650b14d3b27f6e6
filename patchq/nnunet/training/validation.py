"""The validation of whole scans after a training run."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch.distributed as dist

from patchq.core.errors import naming_subject
from patchq.nnunet.insides import Validation
from patchq.nnunet.predicting.segmenter import Segmenter, Target
from patchq.nnunet.resizing import coarse_axis

_CASES_BETWEEN_BARRIERS = 20  # Otherwise a rank might wait at the end for longer than NCCL allows.


def validate(trainer: Any, saves_probabilities: bool) -> None:
    """Predict this rank's cases. Save their labels, those for a cascade's next stages, and nnU-Net's summary."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if trainer.is_ddp else (0, 1)
    job = Validation(trainer)
    segmenter, writing = Segmenter(job.trained, trainer.device), list[Future[None]]()
    with ThreadPoolExecutor(1, "patchq-write") as writer:
        for done, key in enumerate(job.keys[rank::ranks], 1):
            trainer.print_to_log_file(f"predicting {key}")
            with naming_subject(lambda key=key: f"Case {key} in {job.folder}"):  # type: ignore[misc]
                images, properties = job.load(key)
                shape, spacing, own_spacing = job.geometry(properties)
                stages = job.next_stages(key)
                targets = [Target(shape, coarse_axis(spacing, own_spacing), saves_probabilities)]
                targets += [Target(one, coarse_axis(spacing, spacing)) for one in stages.values()]
                result, *others = segmenter.predict(
                    [np.require(one, requirements="W") for one in images], targets, lambda _: None
                )
            for future in writing:
                future.result()
            writing = [writer.submit(job.save, key, result, properties)]
            writing += [writer.submit(job.save_for, stage, key, one) for stage, one in zip(stages, others, strict=True)]
            if ranks > 1 and done % _CASES_BETWEEN_BARRIERS == 0 and done <= len(job.keys) // ranks:
                dist.barrier()
        for future in writing:
            future.result()
    if ranks > 1:
        dist.barrier()
    if rank == 0:
        job.summarise(ranks)

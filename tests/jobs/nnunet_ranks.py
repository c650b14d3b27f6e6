"""Train with nnUNetTrainerPatchq on gloo ranks, and note each batch. Then resume, note the next ones, and validate."""

from unittest import mock

import torch
import torch.distributed as dist
from common import FOLDER, note
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as module
from ranks import end_the_job

from benchmarks import nnunet_folders as folders
from patchq.nnunet.trainer import nnUNetTrainerPatchq


class Noting(nnUNetTrainerPatchq):
    def get_dataloaders(self):
        with mock.patch.object(self, "local_rank", 0):  # As on two nodes, where it counts within a node.
            return super().get_dataloaders()

    def train_step(self, batch):
        sums = batch["data"].flatten(1).sum(1).tolist()
        note(self.local_rank, epoch=self.current_epoch, keys=batch["keys"].tolist(), sums=sums)
        return super().train_step(batch)


def train(epochs, checkpoint=None):
    trainer = folders.trainer_for(Noting, FOLDER, "small")
    trainer.device, trainer.grad_scaler = torch.device("cpu"), None  # nnU-Net takes a GPU for granted under DDP.
    trainer.oversample_foreground_percent = 0.33
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = epochs, 3, 1
    if checkpoint:
        trainer.load_checkpoint(checkpoint)
    trainer.run_training()
    if checkpoint:
        trainer.inference_allowed_mirroring_axes = None
        with folders.on_threads():
            trainer.perform_actual_validation()
    dist.barrier()
    return f"{trainer.output_folder}/checkpoint_final.pth"


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
with mock.patch.object(
    module, "DDP", lambda network, **_: torch.nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)
):
    train(2, train(1))
end_the_job()

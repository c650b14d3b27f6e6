"""Lets nnU-Net find the trainer by its name."""

from patchq.nnunet.trainer import nnUNetTrainerPatchq

__all__ = ["nnUNetTrainerPatchq"]

"""The batches and the final validation of `nnUNetTrainerPatchq`."""

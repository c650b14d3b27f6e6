"""Predicting with a trained nnU-Net, for `Predictor` and for the trainer's final validation."""

"""Draw many patches, and compare their places with the probabilities that a sampler promises."""

import numpy as np
import torch
from helpers import make_queue
from scipy import stats

from patchq import SubjectsLoader


def starts(subject, sampler, count):
    batches = SubjectsLoader(make_queue([subject], 1, count, sampler), batch_size=500)
    return torch.cat([batch["location"][:, :3] for batch in batches]).numpy()


def assert_follows(drawn, probabilities):
    counts = np.zeros(probabilities.shape)
    np.add.at(counts, tuple(drawn.T), 1)
    possible = probabilities > 0
    assert not counts[~possible].any()
    assert stats.chisquare(counts[possible], probabilities[possible] / probabilities.sum() * len(drawn)).pvalue > 1e-4


def lesions():
    """A large class, a class of one voxel, and a class in the very corner."""
    label = np.zeros((1, 9, 8, 7), np.int16)
    label[0, 2:5, 2:5, 2:4], label[0, 6, 5, 5], label[0, 0, 0, 0] = 1, 7, 300
    return label

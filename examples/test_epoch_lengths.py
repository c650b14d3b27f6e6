"""Copy this file to test your own epochs: it starts no process and reads no voxel."""

import pytest
import torch
import torchio as tio
from torch.utils.data import DistributedSampler

from patchq import Queue, SubjectsLoader
from patchq.testing import assert_even_epoch, simulate_epoch


def make_dataset(counts):
    image = tio.ScalarImage(tensor=torch.zeros(1, 8, 8, 8))
    return tio.SubjectsDataset([tio.Subject(image=image, num_samples=count) for count in counts])


def with_sampler(dataset):
    def make_queue(rank, world_size):
        return Queue(dataset, 16, 4, tio.UniformSampler(4), DistributedSampler(dataset, world_size, rank))

    return make_queue


def test_each_rank_counts_its_own_subjects():
    ranks = simulate_epoch(with_sampler(make_dataset([4] * 10)), world_size=2)
    assert [(len(rank.subjects), rank.patches) for rank in ranks] == [(5, 20), (5, 20)]


def test_a_distributed_sampler_cannot_balance_unequal_subjects():
    with pytest.raises(AssertionError, match="different numbers of steps"):
        assert_even_epoch(with_sampler(make_dataset([1, 2, 3, 4, 5, 6, 7, 20])), world_size=2)


@pytest.mark.parametrize("world_size", [2, 3, 8])
@pytest.mark.parametrize("epoch", [0, 1])
def test_shard_balances_them(world_size, epoch):
    def make_loader(rank, world_size):
        queue = Queue(make_dataset([1, 2, 3, 4, 5, 6, 7, 20]), 16, 4, tio.UniformSampler(4), shard=True)
        return SubjectsLoader(queue, batch_size=2)

    assert_even_epoch(make_loader, world_size, epoch)

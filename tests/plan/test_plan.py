"""Sharding and shuffling, with no queue."""

import itertools
import weakref
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import DataLoader, DistributedSampler

from patchq import ArgumentError, ShardSampler, World, take_shard
from patchq.plan.shuffle import key_of, mixed_after, permutation, permuted


def shares(size, ranks, epoch=0, **kwargs):
    samplers = [ShardSampler(range(size), ranks, rank, **kwargs) for rank in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    result = [list(sampler) for sampler in samplers]
    assert list(map(len, result)) == list(map(len, samplers))
    return result


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("strided", [[1, 4, 7, 10], [2, 5, 8, 8], [3, 6, 9, 9]]),
        ("contiguous", [[1, 2, 3, 4], [5, 6, 7, 7], [8, 9, 10, 10]]),
    ],
)
def test_layouts_of_ten_items_on_three_ranks(layout, expected):
    assert [[i + 1 for i in share] for share in shares(10, 3, shuffle=False, layout=layout)] == expected


@given(st.integers(0, 40), st.integers(1, 9), st.sampled_from(["strided", "contiguous"]), st.booleans(), st.booleans())
def test_shards_cover_the_items_and_pad_only_with_their_own_last(size, ranks, layout, shuffle, static):
    options = {"layout": layout, "shuffle": shuffle, "static": static, "epoch": 3}
    exact = shares(size, ranks, pad=False, **options)
    assert sorted(itertools.chain(*exact)) == list(range(size))
    for own, padded in zip(exact, shares(size, ranks, **options), strict=True):
        assert len(padded) == -(-size // ranks)
        assert not own or padded in (own, [*own, own[-1]])
        assert set(padded) <= set(range(size))
    assert shares(size, ranks, drop_last=True, **options) == [own[: size // ranks] for own in exact]


def test_static_shards_keep_their_items_and_reshuffle_them():
    first, second = (shares(60, 3, epoch, static=True) for epoch in (0, 1))
    assert list(map(sorted, first)) == list(map(sorted, second))
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert sorted(shares(60, 3, 0)[0]) != sorted(shares(60, 3, 1)[0])


def test_a_shard_of_a_trillion_items_is_lazy_and_fits_a_data_loader():
    sampler = ShardSampler(range(10**12), 64, 5)
    assert isinstance(sampler, DistributedSampler)
    batch = next(iter(DataLoader(range(10**12), batch_size=100, sampler=sampler)))
    assert len(set(batch.tolist())) == 100 and batch.max() > 10**11


@pytest.mark.parametrize("size", [1, 2, 3, 7, 4096, 4097, 8192, 8193, 100_003])
def test_the_permutation_is_a_bijection_that_can_be_read_anywhere(size):
    whole = permutation(size, key_of(size))
    assert np.array_equal(np.sort(whole), np.arange(size))
    assert np.array_equal(permuted(np.arange(0, size, 3), size, key_of(size)), whole[::3])


def test_every_order_of_four_items_is_equally_likely():
    orders = Counter(tuple(permutation(4, key_of(key))) for key in range(6000))
    assert len(orders) == 24 and stats.chisquare(list(orders.values())).pvalue > 1e-3


def test_a_large_permutation_is_well_mixed():
    size = 5000
    pairs = np.array([permuted(np.arange(2), size, key_of(key)) for key in range(3000)])
    assert stats.chisquare(np.histogram2d(*pairs.T, bins=8, range=[(0, size)] * 2)[0].ravel()).pvalue > 1e-3
    whole = permutation(size, 1)
    assert stats.chisquare(np.histogram2d(np.arange(size), whole, bins=10)[0].ravel()).pvalue > 1e-3
    assert stats.chisquare(np.bincount(np.diff(whole) % 16)).pvalue > 1e-3


@given(st.integers(0, 200), st.integers(1, 50))
def test_mixing_serves_each_patch_once_from_within_the_window(size, window):
    order = list(mixed_after(size, window, 7)[1])
    assert sorted(order) == list(range(size))
    assert all(place < turn + window for turn, place in enumerate(order))


@given(st.integers(0, 200) | st.just(20_000), st.integers(1, 50) | st.just(900), st.floats(0, 1.1))
def test_mixing_goes_on_from_any_point(size, window, share):
    order, delivered = list(mixed_after(size, window, 7)[1]), int(share * size)
    buffered, rest = mixed_after(size, window, 7, delivered)
    assert list(rest) == order[delivered:]
    assert sorted(buffered) == sorted(place for place in order[delivered:] if place < delivered + window)


@given(st.integers(0, 30), st.integers(1, 8))
def test_take_shard_agrees_with_the_sampler(size, ranks):
    assert [take_shard(iter(range(size)), r, ranks) for r in range(ranks)] == shares(size, ranks, shuffle=False)


def test_take_shard_holds_only_its_own_share():
    living = weakref.WeakSet()

    class Item:
        pass

    def items():
        for _ in range(100):
            assert len(living) <= 11
            living.add(item := Item())
            yield item

    assert len(take_shard(items(), 3, 10)) == 10


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=2 WORLD_SIZE=4", (2, 4)),
        pytest.param("SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1), id="a batch script without srun"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290", (0, 1)),
        ("SLURM_PROCID=3 SLURM_NTASKS=8 SLURM_STEP_ID=0", (3, 8)),
        ("SLURM_PROCID=1 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2", (1, 2)),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=8", (0, 1)),
        ("SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1", (2, 8)),
        pytest.param(
            "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", (3, 4), id="mpirun"
        ),
        ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALNRANKS=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", (3, 4)),
        ("RANK=5 WORLD_SIZE=16 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", (5, 16)),
        ("RANK=5 WORLD_SIZE=16 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", (5, 16)),
    ],
)
def test_the_world_is_found_when_it_is_needed(monkeypatch, variables, expected):
    sampler = ShardSampler(range(32))
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert World.detect() == World(*expected)
    assert (sampler.rank, sampler.num_replicas) == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda: World(2, 2),
        lambda: World(-1, 2),
        lambda: World(0, 0),
        lambda: ShardSampler(range(3), 2, 2),
        lambda: ShardSampler(range(3), layout="striped"),
        lambda: take_shard([], 1, 1),
    ],
)
def test_an_impossible_world_is_refused(call):
    with pytest.raises(ArgumentError):
        call()

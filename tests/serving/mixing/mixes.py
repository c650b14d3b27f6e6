"""Mixes of small queues, and their rows in a form that can be compared with a queue's own stream."""

import itertools

import torchio as tio
from helpers import frozen, make_queue, make_subjects

from patchq import MixedLoader, SubjectsLoader

NOISE = {"patch_transform": tio.RandomNoise()}
"""It makes every patch unlike any other, unless it is the same draw."""


def make_queues(seed=0, counts=([3, 2], [3] * 6), **options):
    """By default a source of 5 patches and one of 18."""
    pairs = zip(("short", "long", "third"), counts, strict=False)
    return {name: make_queue(make_subjects(own), seed=seed + len(name), **NOISE | options) for name, own in pairs}


def make_mix(seed=0, batch_size=None, steps=None, merge=False, **options):
    return MixedLoader(make_queues(seed, **options), batch_size or {"short": 2, "long": 4}, steps=steps, merge=merge)


def row_of(batch, row):
    return {key: row_of(value, row) if isinstance(value, dict) else value[row] for key, value in batch.items()}


def rows(batches):
    return [frozen(row_of(batch, row)) for batch in batches for row in range(len(batch["location"]))]


def rows_of(name, steps):
    return rows(step[name] for step in steps)


def own_stream(queue, count):
    """Return the first rows that a queue gives alone, epoch after epoch."""
    epochs = itertools.chain.from_iterable(itertools.repeat(SubjectsLoader(queue, 3)))
    return list(itertools.islice((row for batch in epochs for row in rows([batch])), count))

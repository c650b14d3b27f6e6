"""No loop gets the same patch twice unless it asks, and none loses a patch."""

import itertools
import pickle
import random
from collections import Counter

import pytest
import torch
import torchio as tio
from helpers import make_queue, make_subjects, served, stream
from states import saved
from torch.utils.data import DistributedSampler, RandomSampler

from patchq import SubjectsLoader, World


class Stamp:
    """Gives each patch a number that only the same random draw repeats, and the present `version`."""

    version = 0

    def __call__(self, patch):
        patch.update(draw=int(torch.randint(1 << 62, ())), version=self.version)
        return patch


def loader_of(subjects=6, batch_size=2, **options):
    return SubjectsLoader(make_queue(subjects, patch_transform=Stamp(), **options), batch_size, collate_fn=list)


def draws(batches):
    return [patch["draw"] for batch in batches for patch in batch]


def are_distinct(values):
    return len(set(values)) == len(values) > 0


ORDERS = {
    "shuffled": dict,
    "in order": lambda: {"shuffle_subjects": False},
    "shard": lambda: {"shard": World(1, 2)},
    "distributed": lambda: {"subject_sampler": DistributedSampler(range(6), 2, 0)},
    "own generator": lambda: {"subject_sampler": RandomSampler(range(6), generator=torch.Generator().manual_seed(0))},
}
each_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)


def restarting(loader):
    while True:
        yield from loader


def short_queue_restarted(loader):
    for epoch in range(4):
        loader.set_epoch(epoch)
        yield from itertools.islice(restarting(loader), 13)


def iterator_kept_across_epochs(loader):
    batches = restarting(loader)
    for epoch in range(4):
        loader.set_epoch(epoch)
        yield from itertools.islice(batches, 7)


def peek_after_each_epoch(loader):
    for epoch in range(3):
        loader.set_epoch(epoch)
        yield from (*loader, next(iter(loader)))


LOOPS = {
    "restarted": short_queue_restarted,
    "kept iterator": iterator_kept_across_epochs,
    "peek after each epoch": peek_after_each_epoch,
    "next(iter())": lambda loader: (next(iter(loader)) for _ in range(8)),
    "break": lambda loader: (batch for _ in range(5) for batch in itertools.islice(loader, 2)),
    "zip": lambda loader: (batch for _ in range(2) for pair in zip(loader, loader, strict=True) for batch in pair),
    "index, then iterate": lambda loader: ([loader.dataset[0] for _ in range(5)], *loader),
}


@pytest.mark.slow
@each_order
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_loop_gets_no_patch_twice(loop, order):
    assert are_distinct(draws(loop(loader_of(**order()))))


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_loop_gets_the_same_patches_from_workers(loop):
    assert draws(loop(loader_of(num_workers=2, shuffle_subjects=False))) == draws(
        loop(loader_of(shuffle_subjects=False))
    )


def test_an_epoch_that_a_further_pass_has_reached_keeps_its_order_and_gets_new_draws():
    loader, plain = loader_of(shard=World(0, 2)), loader_of(shard=World(0, 2))
    loader.set_epoch(0)
    _, further = list(loader), list(loader)
    loader.set_epoch(1), plain.set_epoch(1)
    again = list(loader)
    assert draws(further) == draws(plain) and are_distinct(draws(further + again))
    assert [list(map(served, batches)) for batches in (again, further)] == [list(map(served, further))] * 2


def test_setting_the_same_epoch_again_replays_it_with_its_further_passes():
    loader, runs = loader_of(), []
    loader.set_epoch(0)
    list(loader), list(loader)
    for _ in range(2):
        loader.set_epoch(1)
        loader.sampler.set_epoch(1)
        runs.append(draws(loader) + draws(loader))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("split", [{}, {"shard": World(0, 1)}, {"subject_sampler": range(6)}], ids=str)
def test_passes_that_end_early_go_on_through_a_fixed_order(split, sets_epoch):
    queue, subjects = make_queue(shuffle_subjects=False, shuffle_patches=False, **split), []
    for epoch in range(9):
        if sets_epoch:
            queue.set_epoch(epoch)
        subjects += [patch["index"] for patch in itertools.islice(queue, 4)]
    assert subjects == [index for index in range(6) for _ in range(3)] * 2
    list(itertools.islice(queue, 4))
    assert [patch["index"] for patch in queue][:3] == [1, 1, 2] and queue.plan().counts == [2, 3, 3, 3, 3, 3, 1]
    assert [patch["index"] for patch in queue][:3] == [0, 0, 0]


def test_an_evaluation_is_the_same_after_any_loop():
    loader = loader_of(evaluation=True)
    wanted = draws(loader)
    for loop in LOOPS.values():
        list(loop(loader))
        assert draws(loader) == wanted


@pytest.mark.slow
@each_order
@pytest.mark.parametrize("keeps_iterator", [False, True])
def test_a_short_queue_inside_a_long_epoch_resumes_at_every_step(order, keeps_iterator):
    def run(loader, first_step):
        batches = restarting(loader)
        for step in range(first_step, 28):
            if step == first_step or not step % 7:
                loader.set_epoch(step // 7)
                batches = batches if keeps_iterator else restarting(loader)
            yield draws([next(batches)]), saved(loader)

    steps = list(run(loader_of(batch_size=4, **order()), 0))
    for done, (_, state) in enumerate(steps, 1):
        # Until a second epoch is set, a state cannot tell this loop from one that sets only its first. And at an
        # epoch's end, it cannot tell that the loop keeps its iterator.
        if done not in (6, 7) and (done % 7 or not keeps_iterator):
            (resumed := loader_of(batch_size=4, seed=5, **order())).load_state_dict(state)
            assert [got for got, _ in run(resumed, done)] == [got for got, _ in steps[done:]], done


class RandomLoop:
    """Does what scripts do to one rank's loader, in a random order, and checks each patch that it gets."""

    def __init__(self, seed, workers):
        self.random, self.workers, self.seen, self.epoch = random.Random(seed), workers, set(), 0
        self.subjects = make_subjects([3, 1, 4, 2, 0, 5])
        self.order, self.batch_size = self.random.choice(list(ORDERS)), self.random.choice([1, 2, 3])
        self.loader, self.version = self.start(), 0
        self.loader.set_epoch(0)

    def start(self):
        return loader_of(self.subjects, self.batch_size, num_workers=self.workers, **ORDERS[self.order]())

    def take(self, batches):
        patches = [patch for batch in batches for patch in batch]
        new = draws([patches])
        assert len(set(new) - self.seen) == len(new), "A patch was served twice."
        assert all(patch["version"] == self.version for patch in patches), "A patch is older than a change."
        self.seen.update(new)
        return served(patches)

    def planned(self):
        """The present epoch's counts, from a new queue that has made no pass."""
        if self.order == "own generator":
            return +Counter({subject["index"]: subject["num_samples"] for subject in self.subjects})
        (queue := make_queue(self.subjects, **ORDERS[self.order]())).set_epoch(self.loader.dataset.epoch)
        plan = queue.plan()
        return sum(
            (Counter({index: count}) for index, count in zip(plan.subjects, plan.counts, strict=True)), Counter()
        )

    def whole_pass(self):
        assert self.take(self.loader) == self.planned(), "A patch was lost."

    def peek(self):
        self.take([next(iter(self.loader))])

    def index(self):
        self.take([[self.loader.dataset[0] for _ in range(self.random.randint(1, 4))]])

    def break_early(self):
        self.take(itertools.islice(self.loader, self.random.randint(2, 4)))

    def zip_with_itself(self):
        self.take(itertools.chain(*zip(self.loader, self.loader, strict=False)))

    def set_epoch(self):
        self.epoch += self.random.choice([1, 1, 3])
        self.loader.set_epoch(self.epoch)

    def resume_in_a_pass(self):
        before, wanted = self.take(itertools.islice(batches := iter(self.loader), 2)), self.planned()
        state, is_over = saved(self.loader), before == wanted
        self.loader.dataset.close()
        del batches
        self.loader = self.start()
        self.loader.dataset.patch_transform.version = self.version
        self.loader.load_state_dict(state)
        if self.random.random() < 0.5:
            self.loader.set_epoch(self.epoch)
        assert is_over or before + self.take(self.loader) == wanted, "A resume lost a patch."

    def copy(self):
        self.loader.dataset.close()
        self.loader, self.subjects = pickle.loads(pickle.dumps((self.loader, self.subjects)))

    def change_the_transform(self):
        self.version = self.loader.dataset.patch_transform.version = self.version + 1
        self.whole_pass()

    def change_a_count(self):
        self.random.choice(self.subjects)["num_samples"] = self.random.randint(1, 5)
        self.whole_pass()


ACTIONS = [name for name in vars(RandomLoop) if name not in ("start", "take", "planned") and not name.startswith("_")]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:In epoch .* the ranks have from")
def test_a_random_loop_neither_repeats_nor_loses_a_patch(workers):
    for seed in range(3 if workers else 30):
        loop = RandomLoop(seed, workers)
        for action in (actions := loop.random.choices(ACTIONS, k=25)):
            try:
                getattr(loop, action)()
            except AssertionError as error:
                raise AssertionError(f"Seed {seed}, {loop.order}, in {action} of {actions}") from error
        loop.loader.dataset.close()


@pytest.mark.parametrize("kind", [tio.SubjectsLoader, SubjectsLoader])
def test_a_pass_after_a_cursor_keeps_its_length_under_drop_last(kind):
    queue = make_queue()
    looks = stream(queue[0] for _ in range(5))
    assert [len(batch["index"]) for batch in kind(queue, batch_size=4, drop_last=True)] == [4] * 4 and len(looks) == 5

"""Any sequence of what users do to a queue, against a plain model.

The model knows which epoch and which settings each patch must come from. A new queue, read straight through,
says what that patch is. A patch that has been served before gets other draws, so only its subject is compared.
"""

import functools
import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import AFFINE, SHAPE, make_queue, make_subjects
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from patchq import StateError, SubjectsLoader

pytestmark = pytest.mark.slow

SUBJECTS, BATCH = 4, 2
ARGUMENTS = {"max_length": (5, 8), "samples_per_volume": (3, 2), "shuffle_patches": (True, False)}


def identity(patch):
    return patch["index"], *patch["location"].tolist()


@functools.cache
def epoch_of(epoch, arguments):
    """The epoch's batches, as lists of identities."""
    (queue := make_queue(SUBJECTS, **dict(arguments))).set_epoch(epoch)
    return list(SubjectsLoader(queue, BATCH, collate_fn=lambda patches: list(map(identity, patches))))


@dataclass
class Place:
    """An epoch, the arguments that it is served under, and the batches that have been delivered."""

    epoch: int
    arguments: tuple | None = None
    done: int = 0


@dataclass
class Reading:
    """An open iterator."""

    batches: object
    place: Place
    labels: list
    """Each subject's label when the pass began. None of its patches may be older."""
    is_redrawn: bool
    """Whether the arguments have changed since a part of its epoch was served, so that all of it gets other draws."""


class Machine(RuleBasedStateMachine):
    workers = 0

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.subjects, self.labels = make_subjects(SUBJECTS, self.folder.name), [2] * SUBJECTS
        for index in range(SUBJECTS):
            self.rewrite(index)
        self.arguments = {name: values[0] for name, values in ARGUMENTS.items()}
        self.start_a_queue()
        self.upcoming = Place(0)
        """Where the next pass starts."""
        self.reached = Place(0)
        self.after_peek, self.saved, self.furthest, self.has_changed = False, None, None, False

    def start_a_queue(self):
        self.queue = make_queue(self.subjects, num_workers=self.workers, **self.arguments)
        self.loader, self.open = SubjectsLoader(self.queue, BATCH, collate_fn=list), []

    def teardown(self):
        self.queue.close()
        self.folder.cleanup()

    def begin(self):
        place = replace(self.upcoming, arguments=self.upcoming.arguments or tuple(self.arguments.items()))
        was_begun = self.furthest is not None and self.furthest[0] >= place.epoch
        return Reading(iter(self.loader), place, list(self.labels), was_begun and self.has_changed)

    def take(self, reading, count):
        """Compare up to `count` batches. Returns whether the pass is over."""
        place, expected = reading.place, epoch_of(reading.place.epoch, reading.place.arguments)
        for wanted in expected[place.done :][:count]:
            patches = next(reading.batches)
            got, at = list(map(identity, patches)), (place.epoch, place.done)
            is_new = self.furthest is None or at > self.furthest
            assert (
                got == wanted
                if is_new and not reading.is_redrawn
                else [one[0] for one in got] == [one[0] for one in wanted]
            )
            self.furthest = max(self.furthest or at, at)
            for patch in patches:
                assert reading.labels[patch["index"]] <= int(patch.label.data.max()) <= self.labels[patch["index"]]
            place.done += 1
        if is_over := place.done == len(expected):
            assert next(reading.batches, None) is None
        return is_over

    def go_on(self, reading, count):
        """Take batches from a pass that is more than a peek."""
        self.after_peek = False
        self.upcoming = Place(max(self.upcoming.epoch, reading.place.epoch + 1))
        if self.take(reading, count):
            self.open, self.reached = [other for other in self.open if other is not reading], self.upcoming
        else:
            self.reached = replace(reading.place)

    @precondition(lambda self: len(self.open) < 2)
    @rule(count=st.sampled_from([2, 3, 99]))
    def open_an_iterator(self, count):
        self.open.append(reading := self.begin())
        self.go_on(reading, count)

    @precondition(lambda self: self.open)
    @rule(which=st.sampled_from([0, -1]), count=st.sampled_from([1, 2, 99]))
    def iterate(self, which, count):
        self.go_on(self.open[which], count)

    @precondition(lambda self: self.open)
    @rule()
    def break_out(self):
        self.open.pop().batches.close()

    @precondition(lambda self: not self.after_peek and (not self.open or self.reached == self.open[-1].place))
    @rule()
    def peek(self):
        reading = self.begin()
        if reading.place.done + 1 < len(epoch_of(reading.place.epoch, reading.place.arguments)):
            self.take(reading, 1)
            reading.batches.close()
            self.after_peek, self.reached = True, self.reached if self.open else reading.place

    @rule(epoch=st.integers(0, 3))
    def set_epoch(self, epoch):
        while self.open:
            self.break_out()
        self.loader.set_epoch(epoch)
        self.upcoming = self.reached = self.upcoming if self.upcoming.epoch == epoch else Place(epoch)
        self.after_peek = False

    @rule()
    def save(self):
        arguments = self.reached.arguments or tuple(self.arguments.items())
        self.saved = json.dumps(self.loader.state_dict()), replace(self.reached), arguments

    @precondition(lambda self: self.saved)
    @rule(in_a_new_queue=st.booleans(), as_saved=st.booleans(), then_change=st.sampled_from([None, *ARGUMENTS]))
    def load(self, in_a_new_queue, as_saved, then_change):
        state, place, arguments = self.saved
        if as_saved:
            self.arguments = dict(arguments)
            vars(self.queue).update(self.arguments)
        if dict(arguments) != self.arguments:
            with pytest.raises(StateError, match="other settings"):
                self.loader.load_state_dict(json.loads(state))
            return
        while self.open:
            self.break_out()
        if in_a_new_queue:
            self.queue.close()
            self.start_a_queue()
        self.loader.load_state_dict(json.loads(state))
        self.upcoming, self.reached, self.after_peek = replace(place), replace(place), False
        if then_change:
            self.change_an_argument(then_change)

    @rule()
    def close(self):
        self.queue.close()

    @rule(name=st.sampled_from(list(ARGUMENTS)))
    def change_an_argument(self, name):
        self.has_changed = True
        (self.arguments[name],) = set(ARGUMENTS[name]) - {self.arguments[name]}
        setattr(self.queue, name, self.arguments[name])

    @rule(index=st.integers(0, SUBJECTS - 1))
    def rewrite(self, index):
        self.labels[index] += 1
        path = Path(self.folder.name, f"label_{index}.nii.gz")
        nib.save(
            nib.Nifti1Image(np.full(SHAPE, self.labels[index], np.uint8), AFFINE), new := path.with_stem("new.nii")
        )
        new.replace(path)

    @invariant()
    def the_state_names_the_first_patch_not_delivered(self):
        state = self.queue.state_dict()
        assert (state["epoch"], state["delivered"]) == (self.reached.epoch, self.reached.done * BATCH)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_sequence_of_uses_serves_what_the_model_says(workers):
    machine = type("Machine", (Machine,), {"workers": workers})
    run_state_machine_as_test(machine, settings=settings(max_examples=20 if workers else 60, stateful_step_count=30))

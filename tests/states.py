"""Save a queue's state, and check that every saved step resumes."""

import json

import torchio as tio
from helpers import frozen, stream


def saved(source):
    return json.loads(json.dumps(source.state_dict()))


def assert_resumes_at_every_step(make, make_again=None):
    """Restore after each step of two epochs, the last included, and compare the rest up to a third's end."""
    loader = make(seed=1)
    items, states = [], [saved(loader)]
    for epoch in range(3):
        for item in loader:
            items.append(frozen(item))
            states += [saved(loader)] * (epoch < 2)
    for step, state in enumerate(states):
        resumed = (make_again or make)(seed=2)
        resumed.load_state_dict(state)
        assert saved(resumed) == state
        assert stream(resumed, 3 - state["epoch"]) == items[step:], f"after step {step}"


class OwnSampler(tio.UniformSampler):
    pass

"""Programs written for a release keep working, and what they stored keeps opening."""

import io
import json
import pickle
from pathlib import Path

import pytest
import released
import torch
from caches import hits
from helpers import ROOT, make_queue, python
from released import FIXTURES
from torch.utils.data import DistributedSampler

import patchq
import patchq.nnunet
from patchq import SubjectError

FIRST, *LATER = RELEASES = "b21a78c", "fef8666", "a044f8e"
FACTS = {release: json.loads((FIXTURES / release / "facts.json").read_text()) for release in RELEASES}

NEW_DEFAULTS = ("uneven",)
"""The arguments whose defaults have changed. Each has its upgrade step in the changelog."""

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fast forms")]


def each(kind):
    cases = [(release, name) for release in RELEASES for name in FACTS[release][kind]]
    return pytest.mark.parametrize(("release", "name"), cases)


def has_its_keys(release):
    """A key holds bytecode and TorchIO's attributes, so under other versions the release too would miss its entries."""
    return all(released.environment()[name] == FACTS[release]["environment"][name] for name in ("torchio", "python"))


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_call_still_means_the_same(release):
    now = released.signatures()
    for name, before in FACTS[release]["signatures"].items():
        positional = [row for row in before if row[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(positional)] == positional, name
        assert [row for row in before if row not in now[name] and row[0] not in NEW_DEFAULTS] == [], name
        assert all(row[2] is not None or row[1].startswith("VAR") for row in now[name] if row not in before), name


@each("states")
def test_a_released_state_resumes(release, name, workers):
    facts = FACTS[release]
    assert released.resumed(name, facts["states"][name], num_workers=workers) == facts["resumed"][name]


@each("pickles")
def test_a_released_pickle_opens_whole_and_can_be_saved_again(release, name):
    _, show = released.public_objects()[name]
    opened = pickle.loads(released.pickle_of(name, FIXTURES / release).read_bytes())
    assert show(pickle.loads(pickle.dumps(opened))) == show(opened) == FACTS[release]["pickles"][name]


def test_released_pickles_open_before_patchq_is_imported():
    script = "import pickle, sys; print(*(pickle.load(open(file, 'rb')).foreground for file in sys.argv[1:]))"
    files = [FIXTURES / release / "ForegroundSampler.pickle" for release in reversed(RELEASES)]
    assert python("-c", script, *files).split()[-3:] == ["0.9"] * 3


def test_a_sampler_of_the_first_release_can_replay_an_epoch_of_a_new_queue():
    sampler = pickle.loads(released.pickle_of("ShardSampler of a queue", FIXTURES / FIRST).read_bytes())
    queue, epochs = released.queue_of(lambda: {"subject_sampler": sampler}), []
    for _ in range(2):
        sampler.set_epoch(4)
        epochs.append(released.digest(queue))
    assert epochs[0] == epochs[1] and queue.epoch == 4


@pytest.mark.parametrize("name", released.public_objects())
def test_todays_pickles_name_no_file_of_the_package(name):
    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    (make, show), modules, file = released.public_objects()[name], set(), io.BytesIO()
    pickle.dump(made := make(), file, torch.serialization.DEFAULT_PROTOCOL)
    assert show(Noting(io.BytesIO(file.getvalue())).load()) == show(made)
    assert {one for one in modules if one.startswith("patchq.")} <= {"patchq.nnunet", "patchq.testing"}


def test_a_queues_pickle_holds_only_public_classes_and_remembers_a_set_epoch():
    queue = make_queue(subject_sampler=DistributedSampler(range(6), 2, 0))
    next(iter(queue))
    queue.subject_sampler.set_epoch(7)
    data = pickle.dumps(queue, protocol=0)
    assert [line for line in data.split(b"cpatchq")[1:] if not line.startswith(b"\nQueue\n")] == []
    assert pickle.loads(data).epoch == queue.epoch == 7


def test_the_old_names_hide_no_module_and_export_nothing():
    names = patchq.core.released_pickles._NAMES
    files = [Path(ROOT, "patchq", *name.split(".")).with_suffix(".py") for name in names]
    assert [file.name for file in files if file.exists()] == ["loader.py"]
    assert [name for name in dir(patchq) if name[0].isupper() and name not in patchq.__all__] == []


@each("cached")
def test_a_queue_finds_and_uses_released_cache_entries(release, name):
    patches, used = released.from_cache(name, FIXTURES / release / "cache", FACTS[release]["environment"])
    assert patches == FACTS[release]["cached"][name]
    if name == "vouched":  # The releases did not record what a user's step had read.
        assert used == 0
    elif has_its_keys(release):
        assert used == 2


@pytest.mark.parametrize("release", LATER)
def test_a_released_entry_is_judged_as_its_files_would_be(release):
    def served(name):
        (patch,) = queue = released.one_scan(name, folder)
        return patch.image.data.sum().item(), hits(queue)

    with released.copy_of_cache(FIXTURES / release / "cache", FACTS[release]["environment"]) as folder:
        assert served("sound.nrrd") == (8, 1) or not has_its_keys(release)
        assert [served(name) for name in ("sound.nrrd", "masked.nrrd", "masked.nrrd")][1:] == [(7, 0), (7, 1)]
        with pytest.raises(SubjectError, match="6 mm apart"):
            served("uneven.dcm")

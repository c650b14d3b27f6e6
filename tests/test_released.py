"""Programs written for a release keep working, and what they stored keeps opening. released.py records it."""

import importlib
import json
import pickle
import re
import shutil
import subprocess
import tarfile

import pytest
import released
from helpers import ROOT, make_subjects, python, stream
from released import CACHED, EXACT, FIXTURES, LIBRARIES, ROUNDED, STATES, digest

RELEASE = "b21a78c"
FACTS = json.loads((FIXTURES / RELEASE / "facts.json").read_text())


def needs_same(*names):
    here, then = released.environment(), FACTS["environment"]
    other = [name for name in names or then if here[name] != then[name]]
    return pytest.mark.skipif(bool(other), reason=f"recorded with another {', '.join(other)}")


same_torchio = needs_same("torchio")  # Histories and pickles hold its transforms' arguments.


def test_every_released_call_still_means_the_same():
    now = released.signatures()
    for name, before in FACTS["signatures"].items():
        positional = [row for row in before if row[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(positional)] == positional, name
        assert [row for row in before if row not in now[name]] == [], name
        assert all(row[2] is not None or row[1].startswith("VAR") for row in now[name] if row not in before), name


@pytest.mark.parametrize("cached", [False, True], ids=["read", "cached"])
@pytest.mark.parametrize(
    "name",
    [*(pytest.param(n, marks=same_torchio) for n in EXACT), *(pytest.param(n, marks=needs_same()) for n in ROUNDED)],
)
def test_streams_are_the_released_ones_bit_for_bit(tmp_path, monkeypatch, name, cached, workers):
    if name == "on the volume":  # The release ran these steps in TorchIO. test_volume_steps.py holds the fast forms.
        monkeypatch.setattr("patchq.adapter.augment.forms.WRITTEN_FOR", (0, 0))
    options = {"num_workers": workers, "cache_dir": tmp_path if cached else None}
    assert released.stream_digests((EXACT | ROUNDED)[name], **options) == FACTS["streams"][name]


@same_torchio
@pytest.mark.filterwarnings("ignore:The epoch's length varies")
@pytest.mark.parametrize("name", STATES)
def test_a_released_state_resumes(name, workers):
    queue = released.queue_of(EXACT[name], num_workers=workers)
    queue.load_state_dict(FACTS["states"][name]["state"])
    assert queue.state_dict() == FACTS["states"][name]["state"]
    assert digest([*queue, *queue]) == FACTS["states"][name]["rest"]


@same_torchio
@pytest.mark.parametrize("name", FACTS["pickles"])
def test_a_released_pickle_opens_whole(name):
    opened = pickle.loads((FIXTURES / RELEASE / f"{name.replace(' ', '_')}.pickle").read_bytes())
    _, show = released.public_objects()[name]
    assert show(pickle.loads(pickle.dumps(opened))) == show(opened) == FACTS["pickles"][name]


def test_a_released_pickle_opens_before_patchq_is_imported():
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).foreground)"
    assert python("-c", script, FIXTURES / RELEASE / "ForegroundSampler.pickle").split()[-1] == "0.9"


@needs_same("torchio", "python")  # A key holds a vouched transform's bytecode.
@pytest.mark.parametrize("name", CACHED)
def test_a_queue_finds_and_uses_released_cache_entries(tmp_path, monkeypatch, name):
    for library in LIBRARIES:  # Their versions are in the key.
        monkeypatch.setattr(importlib.import_module(library), "__version__", FACTS["environment"][library])
    folder = shutil.copytree(FIXTURES / RELEASE / "cache", tmp_path / "cache")
    before = sorted(folder.glob("*.patchq"))
    queue = released.cached_queue(CACHED[name], folder)
    assert digest(queue) == FACTS["cached"][name]
    assert queue.stats.to_dict()["cache_hits"] == 2 and sorted(folder.glob("*.patchq")) == before


@needs_same("torchio")
@pytest.mark.parametrize("compression", [False, True])
def test_a_queue_finds_and_uses_entries_of_format_2(tmp_path, monkeypatch, compression):
    for library in LIBRARIES:
        monkeypatch.setattr(importlib.import_module(library), "__version__", FACTS["environment"][library])
    folder = shutil.copytree(FIXTURES / "cache_v2", tmp_path / "cache")
    queue = released.queue_of_files(cache_dir=folder, cache_compression=compression)
    assert stream(queue) == stream(released.queue_of_files()) and queue.stats.to_dict()["cache_hits"] == 1


SCRIPT = """
import sys, numpy as np, patchq, torchio as tio
LEVEL = float(sys.argv[3])
class Shift:
    def __init__(self, by): self.by = by
    def __call__(self, subject):
        subject.image.set_data(subject.image.data + np.float32(self.by))
        return subject
subjects = [tio.Subject(image=tio.ScalarImage(path)) for path in sys.argv[4:]]
for transform in [
    tio.Compose([tio.ToCanonical(), tio.ZNormalization(lambda x: x > x.mean()), tio.Resample(sys.argv[4])]),
    patchq.cacheable(Shift(2), 1),
    patchq.cacheable(tio.Lambda(lambda x: x + LEVEL), 1),
]:
    dataset = tio.SubjectsDataset(subjects, transform)
    queues = [
        patchq.Queue(dataset, 4, 1, tio.UniformSampler(4), num_workers=workers, seed=0, cache_dir=folder)
        for workers, folder in [(1, sys.argv[2]), (0, None)]
    ]
    for a, b in zip(*map(list, queues)):
        assert a.image.data.equal(b.image.data) and len(a.history) == len(b.history)
    print("hits", queues[0].stats.to_dict()["cache_hits"], patchq.__file__.startswith(sys.argv[1]))
"""


def test_entries_that_the_release_makes_of_files_are_used_unless_their_key_was_blind(tmp_path):
    """Such a key holds the files' paths and times, so no fixture can stand for it."""
    archive = ["git", "-C", ROOT, "archive", "-o", tmp_path / "old.tar", RELEASE, "patchq"]
    if not shutil.which("git") or subprocess.run(archive, capture_output=True).returncode:
        pytest.skip("needs the project's git history")
    with tarfile.open(tmp_path / "old.tar") as tar:
        tar.extractall(old := tmp_path / "old", filter="data")
    paths = [subject.image.path for subject in make_subjects(3, tmp_path)]
    then, now = (python("-c", SCRIPT, old, tmp_path / "cache", n, *paths, cwd=cwd) for n, cwd in [(1, old), (2, ROOT)])
    assert re.findall(r"hits (.*)", then) == ["0 True"] * 3
    assert re.findall(r"hits (.*)", now) == ["3 False", "3 False", "0 False"]

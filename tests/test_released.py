"""Programs written for a release keep working, and what they stored keeps opening.

Each release is met twice. Its fixtures were stored once, and their facts hold on any machine. And its code, taken from
the git history, runs beside today's with the installed libraries, where the two must agree in every bit.
"""

import functools
import io
import json
import pickle
import re
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import released
import torchio as tio
from caches import hits
from filelock import FileLock
from helpers import ROOT, make_subjects, python
from layouts import frames_at
from released import EXACT, FIXTURES, ROUNDED, digest, portable

from patchq import Queue, SubjectError

FIRST, *LATER = RELEASES = "b21a78c", "fef8666", "a044f8e"
FACTS = {release: json.loads((FIXTURES / release / "facts.json").read_text()) for release in RELEASES}

NEW_DEFAULTS = ("uneven",)
"""The arguments whose defaults have changed. Each has its upgrade step in the changelog."""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*fast forms"),
]


def each(kind):
    cases = [(release, name) for release in RELEASES for name in FACTS[release][kind]]
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture(scope="session")
def code_of(request):
    """Gives the folder with a release's package. It is kept between runs, since Numba's compiled code lies there."""

    def unpack(release):
        folder = request.config.cache.mkdir(f"patchq-{release}")
        with FileLock(folder / "lock"):
            if not (folder / "is whole").exists():
                command = ["git", "-C", ROOT, "archive", "--format=zip", release, "patchq"]
                archive = subprocess.run(command, capture_output=True)
                assert not archive.returncode, f"This test needs commit {release}. Run git fetch --unshallow."
                zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
                (folder / "is whole").touch()
        return folder

    return unpack


@pytest.fixture(scope="session")
def run_here(code_of, tmp_path_factory, worker_id):
    """Gives the folder that a release's code has filled in this run, and its facts. The test processes share it."""
    base = tmp_path_factory.getbasetemp()

    @functools.cache
    def run(release):
        folder = (base if worker_id == "master" else base.parent) / release
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                script = "import sys, released; released.record_here(*sys.argv[1:])"
                python("-c", script, folder, FIXTURES / release, cwd=code_of(release))
        facts = json.loads((folder / "facts.json").read_text())
        assert Path(facts["package"]).is_relative_to(code_of(release))
        return folder, facts

    return run


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_call_still_means_the_same(release):
    now = released.signatures()
    for name, before in FACTS[release]["signatures"].items():
        positional = [row for row in before if row[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(positional)] == positional, name
        assert [row for row in before if row not in now[name] and row[0] not in NEW_DEFAULTS] == [], name
        assert all(row[2] is not None or row[1].startswith("VAR") for row in now[name] if row not in before), name


@pytest.mark.parametrize("cached", [False, True], ids=["read", "cached"])
@pytest.mark.parametrize("name", EXACT | ROUNDED)
def test_streams_are_the_released_ones_bit_for_bit(run_here, tmp_path, name, cached, workers):
    streams = released.streams_of((EXACT | ROUNDED)[name], num_workers=workers, cache_dir=tmp_path if cached else None)
    digests = list(map(digest, streams))
    is_like_the_first = name not in (*released.LATER, "on the volume", "on the patch")  # See the next two tests.
    for release in RELEASES if is_like_the_first else LATER:
        assert digests == run_here(release)[1]["streams"][name], release
        assert name in ROUNDED or portable(digests) == FACTS[release]["streams"][name], release


def test_the_first_releases_steps_on_the_volume_are_torchios_bit_for_bit(run_here, monkeypatch):
    """That release had no fast forms there. test_volume_steps.py compares those with TorchIO."""
    monkeypatch.setattr("patchq.transforms.fast.forms.WRITTEN_FOR", (0, 0))
    streams = released.streams_of(ROUNDED["on the volume"])
    assert list(map(digest, streams)) == run_here(FIRST)[1]["streams"]["on the volume"]


def test_the_first_releases_steps_on_the_patch_agree_to_rounding(run_here):
    """Its noise and gamma ran in torch. All but the intensities is the same, and those to 1e-5 of the largest."""
    digests, values = released.without_intensities(released.streams_of(ROUNDED["on the patch"]))
    digests_then, values_then = run_here(FIRST)[1]["on the patch"]
    assert digests == digests_then
    np.testing.assert_allclose(values, values_then, rtol=0, atol=1e-5 * np.abs(values_then).max())


@each("states")
def test_a_released_state_resumes(run_here, release, name, workers):
    _, here = run_here(release)
    assert released.resumed(name, here["states"][name], num_workers=workers) == here["resumed"][name]
    from_fixture = released.resumed(name, FACTS[release]["states"][name])
    assert from_fixture == here["fixtures"]["resumed"][name]
    assert portable(from_fixture) == FACTS[release]["resumed"][name]


@each("pickles")
def test_a_released_pickle_opens_whole(run_here, release, name):
    (folder, here), (_, show) = run_here(release), released.public_objects()[name]
    for place, facts in ((folder, here), (FIXTURES / release, here["fixtures"])):
        opened = pickle.loads(released.pickle_of(name, place).read_bytes())
        assert show(pickle.loads(pickle.dumps(opened))) == show(opened) == facts["pickles"][name]
    assert portable(here["fixtures"]["pickles"][name]) == FACTS[release]["pickles"][name]


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_pickle_opens_before_patchq_is_imported(release):
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).foreground)"
    assert python("-c", script, FIXTURES / release / "ForegroundSampler.pickle").split()[-1] == "0.9"


@each("cached")
def test_a_queue_finds_and_uses_released_cache_entries(run_here, release, name):
    folder, here = run_here(release)
    used = 0 if name == "vouched" else 2  # The releases did not record what a user's step had read.
    assert released.from_cache(name, folder / "cache", here["environment"]) == (here["cached"][name], used)
    # A key holds bytecode and TorchIO's attributes, so under other versions the release may miss its fixture too.
    patches, hits = released.from_cache(name, FIXTURES / release / "cache", FACTS[release]["environment"])
    assert portable(patches) == FACTS[release]["cached"][name] and hits >= min(used, here["fixtures"]["hits"][name])
    assert hits == used or released.environment() != FACTS[release]["environment"]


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
        patchq.Queue(dataset, 4, 1, tio.UniformSampler(4), seed=0, cache_dir=folder) for folder in (sys.argv[2], None)
    ]
    for a, b in zip(*map(list, queues)):
        assert a.image.data.equal(b.image.data) and len(a.history) == len(b.history)
    print("hits", queues[0].stats.to_dict()["cache_hits"], patchq.__file__.startswith(sys.argv[1]))
"""


@pytest.mark.parametrize("release", RELEASES)
def test_entries_that_a_release_makes_of_files_are_used_unless_a_users_step_made_them(code_of, tmp_path, release):
    """The first release's keys hold the files' paths and times, so no fixture can stand for them."""
    old, paths = code_of(release), [subject.image.path for subject in make_subjects(3, tmp_path)]
    then, now = (python("-c", SCRIPT, old, tmp_path / "cache", n, *paths, cwd=cwd) for n, cwd in [(1, old), (2, ROOT)])
    assert re.findall(r"hits (.*)", then) == ["0 True"] * 3
    assert re.findall(r"hits (.*)", now) == ["3 False", "0 False", "0 False"]


FILL = """
import sys, patchq, torchio as tio
subjects = [tio.Subject(image=tio.ScalarImage(path)) for path in sys.argv[2:]]
list(patchq.Queue(subjects, 1, 1, tio.UniformSampler(1), cache_dir=sys.argv[1]))
"""


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_entry_is_judged_as_its_files_would_be(code_of, tmp_path, release):
    def from_cache(path):
        subjects = [tio.Subject(image=tio.ScalarImage(path))]
        (patch,) = queue = Queue(subjects, 1, 1, tio.UniformSampler(2), cache_dir=tmp_path / "cache")
        return patch.image.data.sum().item(), hits(queue)

    sound, masked = tmp_path / "sound.nrrd", tmp_path / "masked.nrrd"
    for path, first in [(sound, 1), (masked, np.nan)]:
        tio.ScalarImage(tensor=np.float32([first, *[1] * 7]).reshape(1, 2, 2, 2)).save(path)
    uneven = frames_at(tmp_path / "uneven", (0, 2, 4, 10))
    python("-c", FILL, tmp_path / "cache", sound, masked, uneven, cwd=code_of(release))
    assert [from_cache(path) for path in (sound, sound, masked, masked)] == [(8, 1), (8, 1), (7, 0), (7, 1)]
    with pytest.raises(SubjectError, match="6 mm apart"):
        from_cache(uneven)

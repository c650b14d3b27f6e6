"""What a release gave its users: signatures, streams, states, cache entries and pickles.

This file runs on today's code and on each release's, so it uses only public names. test_released.py compares the two.
To add a release's fixtures, run it on that commit's code:

    git archive COMMIT patchq | tar -x -C OLD
    PYTHONPATH=OLD:tests python -P -c "import released; released.record('tests/fixtures/COMMIT')"
"""

import contextlib
import hashlib
import importlib
import inspect
import itertools
import json
import pickle
import platform
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torchio as tio
import typer.main
from helpers import AFFINE, ROOT, frozen, make_queue, make_subjects
from torch.utils.data import DistributedSampler, RandomSampler

import patchq
from patchq import ForegroundSampler, ShardSampler, SubjectsLoader, World, cacheable
from patchq.cli import app

FIXTURES = ROOT / "tests/fixtures"
LIBRARIES = ("torchio", "torch", "numpy", "scipy", "SimpleITK", "nibabel")
COUNTS = [1, 2, 0, 4, 9, 3]
IS_FIRST_RELEASE = not hasattr(patchq, "predict")
HAS_NNUNET = hasattr(patchq, "ArrayReader")  # Both came with the third release.


def environment():
    """The versions that a cache key depends on."""
    versions = {name: importlib.import_module(name).__version__ for name in LIBRARIES}
    return {**versions, "python": ".".join(platform.python_version_tuple()[:2])}


def digest(items):
    """A digest of every bit, and one without what varies with TorchIO's version."""
    whole = [frozen(item) for item in items]
    parts = {"whole": whole, "portable": list(map(_without_torchios_habits, whole))}
    return {name: hashlib.sha256(repr(part).encode()).hexdigest()[:24] for name, part in parts.items()}


def _without_torchios_habits(item):
    """The arguments in a history vary, and so does whether a crop keeps an image's own item, "site"."""
    kind, items, _ = item
    return kind, [
        (key, [row for row in value[1] if row[0] != "site"] if key == "image" else value) for key, value in items
    ]


def portable(facts):
    """The same facts with only the digests that hold under any version of the libraries."""
    if isinstance(facts, dict):
        return facts["portable"] if "portable" in facts else {key: portable(value) for key, value in facts.items()}
    return list(map(portable, facts)) if isinstance(facts, list) else facts


# Signatures


def signatures():
    """Each public callable's parameters, as [name, kind, default]. Other public names have none."""
    things = {name: getattr(patchq, name) for name in patchq.__all__}
    things |= {f"testing.{name}": getattr(patchq.testing, name) for name in patchq.testing.__all__}
    queue = make_queue()
    for owner in (queue, SubjectsLoader(queue), ForegroundSampler(4), ShardSampler([0]), World(0, 1), queue.stats):
        names = [name for name in {**vars(type(owner)), **vars(owner)} if not name.startswith("_")]
        names = [name for name in names if name in vars(type(owner)) or type(owner) is not SubjectsLoader]
        things |= {f"{type(owner).__name__}.{name}": getattr(type(owner), name, None) for name in names}
    found = {name: _parameters(thing) for name, thing in things.items()}
    commands = typer.main.get_command(app).commands
    for name, command in [("check", commands["check"]), *commands["cache"].commands.items()]:
        found[f"command {name}"] = [[one.opts[0], "KEYWORD_ONLY", repr(one.default)] for one in command.params]
    return found


def _parameters(thing):
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(thing).parameters.values()
        return [
            [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)] for one in parameters
        ]
    return []


# Streams


class OwnSampler(tio.UniformSampler):
    pass


class Doubler:
    def __call__(self, subject):
        subject["image"].set_data(subject["image"].data * 2)
        subject["doubled"] = [subject["index"]]
        return subject


def fail_on_three(subject):
    if subject["index"] == 3:
        raise ValueError("no")
    return subject


def varied_subjects(oblique=False):
    subjects = make_subjects(COUNTS)
    tilt = np.eye(4) + np.pad(np.arange(9).reshape(3, 3) / 70, (0, 1)) * oblique
    for i, subject in enumerate(subjects):
        subject.update(name=f"s{i}", age=i / 2, vector=torch.ones(2) * i, meta={"year": 2000 + i}, tags=["x", i])
        data = subject.image.data.to(torch.float64 if i == 1 else torch.float32)
        subject["image"] = tio.ScalarImage(tensor=data, affine=tilt @ AFFINE, site=i)
        subject["label"] = tio.LabelMap(tensor=subject.label.data, affine=tilt @ AFFINE)
        subject.update_attributes()
    subjects[4]["only here"] = 1
    return subjects


def template():
    return tio.ScalarImage(tensor=torch.arange(30.0**3).reshape(1, 30, 30, 30), affine=AFFINE)


EXACT = {
    "uniform": dict,
    "in order": lambda: {"shuffle_patches": False, "shuffle_subjects": False},
    "label": lambda: {"sampler": tio.LabelSampler(3), "transform": tio.Flip(0)},
    "classes": lambda: {"sampler": tio.LabelSampler(3, None, {0: 1, 1: 2, 2: 3})},
    "weighted": lambda: {"sampler": tio.WeightedSampler((3, 3, 1), "label")},
    "foreground": lambda: {"sampler": ForegroundSampler((4, 4, 14), foreground=0.7)},
    "own sampler": lambda: {"sampler": OwnSampler(4), "patch_transform": tio.RandomFlip((0, 1, 2))},
    "own transforms": lambda: {"transform": cacheable(Doubler(), 1), "patch_transform": Doubler()},
    "random flip": lambda: {"transform": tio.Compose([tio.Pad(1), tio.RandomFlip((0, 1, 2))])},
    "shard": lambda: {"shard": World(1, 3)},
    "distributed": lambda: {"subject_sampler": DistributedSampler(COUNTS, 2, 1), "uneven": "pad"},
    "shard sampler": lambda: {"subject_sampler": ShardSampler(COUNTS, 2, 0, static=True), "uneven": "drop"},
    "random subjects": lambda: {"subject_sampler": RandomSampler(COUNTS)},
    "skip": lambda: {"transform": fail_on_three, "on_error": "skip"},
}
"""Cases that only move voxels, and so give the same bits on any machine."""

_OPTIONS = {"foreground": 0.8, "class_weights": {2: 3}, "pad_value": -7}
LATER = {
    "fixed length": lambda: {"patches_per_epoch": 45},
    "fixed length, shard": lambda: {"patches_per_epoch": 47, "shard": World(2, 3)},
    "weights": lambda: {"subject_weights": [3, 0, 0, 1, 2, 0.5], "patches_per_epoch": 30},
    "weights, shard": lambda: {"subject_weights": [3, 0, 0, 1, 2, 0.5], "shard": World(1, 2)},
    "evaluation": lambda: {"evaluation": True, "shard": World(1, 2), "patch_transform": tio.RandomFlip((0, 1, 2))},
    "class weights": lambda: {"sampler": ForegroundSampler((4, 4, 14), **_OPTIONS)},
}
"""Likewise, with the arguments that the first release lacked."""
if not IS_FIRST_RELEASE:
    EXACT |= LATER

_INTENSITY = [tio.RandomNoise(), tio.RandomGamma(), tio.RandomBlur(), tio.RandomBiasField()]
_ELASTIC = tio.RandomElasticDeformation(5, 1)
ROUNDED = {
    "oblique": lambda: {"subjects": varied_subjects(oblique=True), "transform": tio.ZNormalization()},
    "template": lambda: {"transform": tio.Compose([tio.Resample(template()), tio.Flip(0)])},
    "on the volume": lambda: {"transform": tio.Compose([tio.ToCanonical(), tio.RandomAffine(), tio.RandomNoise()])},
    "on the patch": lambda: {"patch_transform": tio.Compose([tio.RandomFlip(), tio.RandomAffine(), *_INTENSITY])},
    "elastic": lambda: {"patch_transform": tio.OneOf([_ELASTIC, tio.RandomAffine(image_interpolation="bspline")])},
}


def streams_of(case, **options):
    """Two epochs of patches, then two of batches."""
    with warnings.catch_warnings(), make_queue(**{"subjects": varied_subjects(), **case(), **options}) as queue:
        warnings.simplefilter("ignore")
        return [[*source, *source] for source in (queue, SubjectsLoader(queue, 3))]


def without_intensities(streams):
    """The digests of the streams with their intensities set to 0, and those intensities."""
    images = [item["image"]["data"] for items in streams for item in items]
    values = torch.cat([data.flatten().double() for data in images]).tolist()
    for data in images:
        data.zero_()
    return list(map(digest, streams)), values


# Stored data

STATES = ["label", "shard", "distributed", "shard sampler", "random subjects"]
CACHED = {
    "label": EXACT["label"],
    "foreground": lambda: {"sampler": ForegroundSampler(4), "transform": tio.Pad(1)},
    "vouched": lambda: {"transform": cacheable(Doubler(), 1)},
}
if not IS_FIRST_RELEASE:  # Since then a key holds a file's content and not its place, so a fixture can have files.
    STATES += ["fixed length", "fixed length, shard", "weights", "weights, shard", "evaluation"]
    CACHED["files"] = lambda: {"subjects": _in_files(), "sampler": ForegroundSampler(4)}
    CACHED["compressed"] = lambda: {**CACHED["files"](), "transform": tio.Flip(0), "cache_compression": True}


if HAS_NNUNET:
    CACHED["Preprocess"] = lambda: {"subjects": _in_files(), "transform": _preprocess()}


def _preprocess():
    """It has a CT channel, so it holds figures. It keeps the scans' spacing, so its result rounds alike anywhere."""
    return importlib.import_module("patchq.nnunet").Preprocess.fit(_in_files(), ct=[0])


def _in_files():
    return patchq.load_subjects(FIXTURES / "scans/table.csv")


def queue_of(case, **options):
    return make_queue(varied_subjects(), **case(), **options)


def in_mid_epoch(case):
    queue = queue_of(case, seed=7)
    queue.set_epoch(2)
    list(itertools.islice(queue, 2))
    return queue


def resumed(name, state, **options):
    """The rest of the state's epoch, and the next one."""
    with queue_of(EXACT[name], **options) as queue:
        queue.load_state_dict(state)
        assert queue.state_dict() == state
        return digest([*queue, *queue])


def cached_queue(name, folder):
    return make_queue(**{"subjects": 2, **CACHED[name]()}, cache_dir=folder)


def from_cache(name, folder, versions):
    """An epoch from a copy of a cache that was written under these versions, and how many of its entries it used."""
    with contextlib.ExitStack() as stack:
        # TorchIO's version stays, since it also decides which of its code is called.
        for library in (name for name in LIBRARIES[1:] if versions[name] != environment()[name]):
            stack.enter_context(mock.patch(f"{library}.__version__", versions[library]))
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "cache")
        patches = list(queue := cached_queue(name, shutil.copytree(folder, copy)))
        for image in (image for patch in patches for image in patch.get_images(intensity_only=False)):
            image["path"] = Path(image["path"]).name  # The checkout may lie anywhere.
        return digest(patches), queue.stats.to_dict()["cache_hits"]


def first_keys_of(report):
    """What the first release's report had."""
    whole = report.to_dict()
    problems = [{key: one[key] for key in ("kind", "subject", "files", "message")} for one in whole["problems"]]
    assert str(report).endswith(repr(report))
    return {key: value for key, value in whole.items() if key != "images"} | {"problems": problems}


def public_objects():
    """Each object to pickle, and a function that shows whether it is whole."""

    def served(source):
        return digest([*source, *source])

    def sampled(sampler):
        torch.manual_seed(0)
        return digest(sampler(make_subjects(1)[0], 5))

    def raised():
        try:
            make_queue(max_length=2.5)
        except patchq.PatchqError as error:
            return error

    def stats():
        list(queue := make_queue())
        return queue.stats

    everything = {"sampler": ForegroundSampler(4), "transform": cacheable(Doubler(), 1), "shard": World(1, 2)}
    weighted = {**LATER["weights, shard"](), "cache_compression": True}
    options = {"transform": tio.Compose([tio.Flip(0), tio.RandomFlip()]), "patch_transform": tio.RandomFlip()}
    later = {
        "Queue with weights": (lambda: in_mid_epoch(lambda: weighted), served),
        "Queue of an evaluation": (lambda: in_mid_epoch(lambda: {"evaluation": True}), served),
        "Queue with a random subject sampler": (lambda: in_mid_epoch(EXACT["random subjects"]), served),
        "ForegroundSampler with options": (lambda: ForegroundSampler((4, 4, 14), ignore=1, **_OPTIONS), sampled),
        "Explanation": (lambda: make_queue(**options).explain(), lambda rows: list(map(list, rows))),
        "Report with figures": (lambda: make_queue().check(), lambda report: json.dumps(report.to_dict())),
        "reader": (_reader_of_zeros, lambda reader: [reader.is_label, list(reader.zeros)]),
        "ranks": (lambda: patchq.testing.simulate_epoch(lambda *_: make_queue(shard=True), 2), repr),
        "predict": (lambda: [patchq.predict, patchq.testing.assert_even_epoch], lambda both: both[0] is patchq.predict),
    }
    if HAS_NNUNET:
        augment = importlib.import_module("patchq.nnunet").Augment
        later |= {
            "Preprocess": (_preprocess, _preprocessed),
            "Augment": (lambda: augment(mirror=(0,), keep_zeros=True), repr),
            "ArrayReader": (lambda: patchq.ArrayReader("raw", spacing=2, channels_last=True), repr),
            "Queue after a peek": (lambda: _peeked(queue_of(dict)), served),
            "Queue after an epoch": (lambda: _after_an_epoch(queue_of(EXACT["shard"])), served),
        }
    return ({} if IS_FIRST_RELEASE else later) | {
        "Queue": (lambda: in_mid_epoch(lambda: everything), served),
        "Queue with a subject sampler": (lambda: in_mid_epoch(EXACT["distributed"]), served),
        "Queue with a loaded state": (lambda: _loaded(in_mid_epoch(dict).state_dict()), served),
        "SubjectsLoader": (lambda: SubjectsLoader(in_mid_epoch(dict), 2, prefetch_factor=3), served),
        "ForegroundSampler": (lambda: ForegroundSampler(4, "label", foreground=0.9), sampled),
        "ShardSampler": (lambda: ShardSampler(range(10), 3, 1, seed=4), list),
        "ShardSampler of a queue": (lambda: in_mid_epoch(EXACT["shard sampler"]).subject_sampler, _next_epoch),
        "World": (lambda: World(1, 3), repr),
        "cacheable": (lambda: cacheable(Doubler(), "a"), lambda step: digest(map(step, make_subjects(2)))),
        "functions": (lambda: [patchq.load_subjects, cacheable, patchq.take_shard], _are_public),
        "Plan": (lambda: make_queue().plan(), repr),
        "Stats": (stats, lambda stats: [stats.to_dict(), str(stats)]),
        "Report": (lambda: make_queue(sampler=tio.UniformSampler(11)).check(), first_keys_of),
        "error": (raised, lambda error: [str(error), isinstance(error, TypeError), type(error).__name__]),
    }


def _peeked(queue):
    next(iter(queue))
    return queue


def _after_an_epoch(queue):
    queue.set_epoch(3)
    list(queue)
    return queue


def _preprocessed(step):
    images = [step(subject)["image"] for subject in _in_files()]
    return [str(step), *([list(image.shape), round(float(image.data.abs().mean()), 3)] for image in images)]


def _loaded(state):
    (queue := queue_of(dict)).load_state_dict(state)
    return queue


def _next_epoch(sampler):
    sampler.set_epoch(sampler.epoch + 1)
    return list(sampler)


def _are_public(functions):
    return [function is getattr(patchq, function.__name__) for function in functions]


def _reader_of_zeros():
    """The reader that `load_subjects` gives an image with a missing channel."""
    (subject, _) = patchq.load_subjects(FIXTURES / "scans/channels.csv", channels=["t1", "t2"], missing="zeros")
    return subject["image"].reader


def pickle_of(name, folder):
    return Path(folder, f"{name.replace(' ', '_').replace(',', '')}.pickle")


def store(folder):
    """Write cache entries and pickles. Return the states, and the versions that all this was made under."""
    (folder / "cache").mkdir(parents=True)
    for name in CACHED:
        with tempfile.TemporaryDirectory() as cache:
            list(cached_queue(name, cache))
            for entry in Path(cache).glob("*.patchq"):
                shutil.copyfile(entry, folder / "cache" / entry.name)
    for name, (make, _) in public_objects().items():
        pickle_of(name, folder).write_bytes(pickle.dumps(make()))
    return {"environment": environment(), "states": {name: in_mid_epoch(EXACT[name]).state_dict() for name in STATES}}


def opened(folder, stored):
    """What this code makes of all that `store` wrote and returned."""
    shows = {name: show for name, (_, show) in public_objects().items()}
    cached = {name: from_cache(name, folder / "cache", stored["environment"]) for name in CACHED}
    return {
        "resumed": {name: resumed(name, state) for name, state in stored["states"].items()},
        "pickles": {name: show(pickle.loads(pickle_of(name, folder).read_bytes())) for name, show in shows.items()},
        "cached": {name: patches for name, (patches, _) in cached.items()},
        "hits": {name: hits for name, (_, hits) in cached.items()},
    }


def record(folder):
    """Write a release's fixtures, with the facts that hold on any machine."""
    write_facts(Path(folder), store(Path(folder)))


def write_facts(folder, stored):
    streams = {name: list(map(digest, streams_of(case))) for name, case in EXACT.items()}
    facts = {**stored, "signatures": signatures(), **portable({"streams": streams, **opened(folder, stored)})}
    del facts["hits"]
    lines = [
        f' "{kind}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items()) + "\n }"
        for kind, rows in facts.items()
    ]
    (folder / "facts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_here(folder, fixtures):
    """Store data with the installed libraries. Write what this code makes of that data, and of its old `fixtures`."""
    folder, fixtures = Path(folder), Path(fixtures)
    stored = store(folder)
    facts = {
        **stored,
        **opened(folder, stored),
        "streams": {name: list(map(digest, streams_of(case))) for name, case in (EXACT | ROUNDED).items()},
        "on the patch": without_intensities(streams_of(ROUNDED["on the patch"])),
        "fixtures": opened(fixtures, json.loads((fixtures / "facts.json").read_text())),
        "package": patchq.__file__,
    }
    (folder / "facts.json").write_text(json.dumps(facts))

"""What a release gave its users: signatures, streams, states, cache entries and pickles.

test_released.py holds today's code to them. To record a release, run this file on that commit's code:

    git archive COMMIT patchq | tar -x -C OLD
    PYTHONPATH=OLD:tests python -c "import released; released.record('COMMIT')"
"""

import contextlib
import hashlib
import importlib
import inspect
import itertools
import json
import pickle
import platform
import re
import tempfile
import warnings
from pathlib import Path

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


def environment():
    """What decides the last bit of a floating-point result."""
    cpu = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    return {
        **{name: importlib.import_module(name).__version__ for name in (*LIBRARIES, "numba")},
        "python": ".".join(platform.python_version_tuple()[:2]),
        "processor": hashlib.sha256("".join(re.findall(r"(?:model|flags)\s*:.*", cpu)[:2]).encode()).hexdigest()[:8],
    }


def digest(items):
    return hashlib.sha256(repr([frozen(item) for item in items]).encode()).hexdigest()[:24]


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

_INTENSITY = [tio.RandomNoise(), tio.RandomGamma(), tio.RandomBlur(), tio.RandomBiasField()]
_ELASTIC = tio.RandomElasticDeformation(5, 1)
ROUNDED = {
    "oblique": lambda: {"subjects": varied_subjects(oblique=True), "transform": tio.ZNormalization()},
    "template": lambda: {"transform": tio.Compose([tio.Resample(template()), tio.Flip(0)])},
    "on the volume": lambda: {"transform": tio.Compose([tio.ToCanonical(), tio.RandomAffine(), tio.RandomNoise()])},
    "on the patch": lambda: {"patch_transform": tio.Compose([tio.RandomFlip(), tio.RandomAffine(), *_INTENSITY])},
    "elastic": lambda: {"patch_transform": tio.OneOf([_ELASTIC, tio.RandomAffine(image_interpolation="bspline")])},
}


def stream_digests(case, **options):
    """Two epochs of patches, then two of batches."""
    with warnings.catch_warnings(), make_queue(**{"subjects": varied_subjects(), **case(), **options}) as queue:
        warnings.simplefilter("ignore")
        return [digest([*source, *source]) for source in (queue, SubjectsLoader(queue, 3))]


# Stored data

STATES = ("label", "shard", "distributed", "shard sampler", "random subjects")
CACHED = {
    "label": EXACT["label"],
    "foreground": lambda: {"sampler": ForegroundSampler(4), "transform": tio.Pad(1)},
    "vouched": lambda: {"transform": cacheable(Doubler(), 1)},
}


def queue_of(case, **options):
    return make_queue(varied_subjects(), **case(), **options)


def in_mid_epoch(case):
    queue = queue_of(case, seed=7)
    queue.set_epoch(2)
    list(itertools.islice(queue, 2))
    return queue


def cached_queue(case, folder):
    return make_queue(2, cache_dir=folder, **case())


def queue_of_files(**options):
    """`fixtures/cache_v2` holds its entries, plain and compressed."""
    subjects = patchq.load_subjects(ROOT / "data_samples")[:1]
    transform = tio.Compose([tio.CropOrPad((34, 8, 8)), tio.Flip(0)])
    return make_queue(subjects, transform=transform, sampler=ForegroundSampler(4), **options)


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
    return {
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


def _loaded(state):
    (queue := queue_of(dict)).load_state_dict(state)
    return queue


def _next_epoch(sampler):
    sampler.set_epoch(sampler.epoch + 1)
    return list(sampler)


def _are_public(functions):
    return [function is getattr(patchq, function.__name__) for function in functions]


def record(commit):
    (folder := FIXTURES / commit).mkdir()
    facts = {"environment": environment(), "signatures": signatures(), "states": {}, "pickles": {}, "cached": {}}
    facts["streams"] = {name: stream_digests(case) for name, case in (EXACT | ROUNDED).items()}
    for name in STATES:
        state = in_mid_epoch(EXACT[name]).state_dict()
        (resumed := queue_of(EXACT[name])).load_state_dict(state)
        facts["states"][name] = {"state": state, "rest": digest([*resumed, *resumed])}
    for name, case in CACHED.items():
        with tempfile.TemporaryDirectory() as cache:
            facts["cached"][name] = digest(cached_queue(case, cache))
            (folder / "cache").mkdir(exist_ok=True)
            for entry in Path(cache).glob("*.patchq"):
                (folder / "cache" / entry.name).write_bytes(entry.read_bytes())
    for name, (make, show) in public_objects().items():
        (folder / f"{name.replace(' ', '_')}.pickle").write_bytes(pickled := pickle.dumps(make()))
        facts["pickles"][name] = show(pickle.loads(pickled))
    lines = [
        f' "{kind}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items()) + "\n }"
        for kind, rows in facts.items()
    ]
    (folder / "facts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

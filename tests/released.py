"""What a release gave its users: signatures, states, cache entries and pickles.

This file runs on today's code and on each release's, so it uses only public names. test_released.py opens what it has
stored. To add a release's fixtures, run it on that commit's code:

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
from pathlib import Path
from unittest import mock

import nibabel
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
_OPTIONS = {"foreground": 0.8, "class_weights": {2: 3}, "pad_value": -7}
IS_FIRST_RELEASE = not hasattr(patchq, "predict")
HAS_NNUNET = hasattr(patchq, "ArrayReader")  # Both came with the third release.


def environment():
    """The versions that a cache key depends on."""
    versions = {name: importlib.import_module(name).__version__ for name in LIBRARIES}
    return {**versions, "python": ".".join(platform.python_version_tuple()[:2])}


def digest(items):
    """A digest of every bit that does not vary with TorchIO's version."""
    return hashlib.sha256(repr([_without_torchios_habits(frozen(item)) for item in items]).encode()).hexdigest()[:24]


def _without_torchios_habits(item):
    """The arguments in a history vary, and so does whether a crop keeps an image's own item, "site"."""
    kind, items, _ = item
    return kind, [
        (key, [row for row in value[1] if row[0] != "site"] if key == "image" else value) for key, value in items
    ]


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


# Stored data


class Doubler:
    def __call__(self, subject):
        subject["image"].set_data(subject["image"].data * 2)
        subject["doubled"] = [subject["index"]]
        return subject


def varied_subjects():
    subjects = make_subjects(COUNTS)
    for i, subject in enumerate(subjects):
        subject.update(name=f"s{i}", age=i / 2, vector=torch.ones(2) * i, meta={"year": 2000 + i}, tags=["x", i])
        data = subject.image.data.to(torch.float64 if i == 1 else torch.float32)
        subject["image"] = tio.ScalarImage(tensor=data, affine=AFFINE, site=i)
        subject["label"] = tio.LabelMap(tensor=subject.label.data, affine=AFFINE)
        subject.update_attributes()
    subjects[4]["only here"] = 1
    return subjects


# The cases only move voxels, and so give the same bits on any machine.
STATES = {
    "label": lambda: {"sampler": tio.LabelSampler(3), "transform": tio.Flip(0)},
    "shard": lambda: {"shard": World(1, 3)},
    "distributed": lambda: {"subject_sampler": DistributedSampler(COUNTS, 2, 1), "uneven": "pad"},
    "shard sampler": lambda: {"subject_sampler": ShardSampler(COUNTS, 2, 0, static=True), "uneven": "drop"},
    "random subjects": lambda: {"subject_sampler": RandomSampler(COUNTS)},
}
CACHED = {
    "label": STATES["label"],
    "foreground": lambda: {"sampler": ForegroundSampler(4), "transform": tio.Pad(1)},
    "vouched": lambda: {"transform": cacheable(Doubler(), 1)},
}
if not IS_FIRST_RELEASE:  # Since then a key holds a file's content and not its place, so a fixture can have files.
    STATES |= {
        "fixed length": lambda: {"patches_per_epoch": 45},
        "fixed length, shard": lambda: {"patches_per_epoch": 47, "shard": World(2, 3)},
        "weights": lambda: {"subject_weights": [3, 0, 0, 1, 2, 0.5], "patches_per_epoch": 30},
        "weights, shard": lambda: {"subject_weights": [3, 0, 0, 1, 2, 0.5], "shard": World(1, 2)},
        "evaluation": lambda: {"evaluation": True, "shard": World(1, 2), "patch_transform": tio.RandomFlip((0, 1, 2))},
    }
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
    with queue_of(STATES[name], **options) as queue:
        queue.load_state_dict(state)
        assert queue.state_dict() == state
        return digest([*queue, *queue])


def cached_queue(name, folder):
    return make_queue(**{"subjects": 2, **CACHED[name]()}, cache_dir=folder)


@contextlib.contextmanager
def copy_of_cache(folder, versions):
    """A copy of a cache that was written under these versions. In the block, the libraries claim to have them."""
    importlib.import_module("blosc2")  # It looks at NumPy's version when it is imported.
    with contextlib.ExitStack() as stack:
        # TorchIO's version stays, since it also decides which of its code is called.
        for library in (name for name in LIBRARIES[1:] if versions[name] != environment()[name]):
            stack.enter_context(mock.patch(f"{library}.__version__", versions[library]))
        yield shutil.copytree(folder, Path(stack.enter_context(tempfile.TemporaryDirectory()), "cache"))


def from_cache(name, folder, versions):
    """An epoch from a copy of a cache, and how many of its entries it used."""
    with copy_of_cache(folder, versions) as copy:
        patches = list(queue := cached_queue(name, copy))
    for image in (image for patch in patches for image in patch.get_images(intensity_only=False)):
        image["path"] = Path(image["path"]).name  # The checkout may lie anywhere.
    return digest(patches), queue.stats.to_dict()["cache_hits"]


def one_scan(name, folder):
    """A queue over one of the scans that a release has cached without judging them."""
    subjects = [tio.Subject(image=tio.ScalarImage(FIXTURES / "scans" / name))]
    return patchq.Queue(subjects, 1, 1, tio.UniformSampler(2), cache_dir=folder)


def first_keys_of(report):
    """What the first release's report had."""
    whole = report.to_dict()
    problems = [{key: one[key] for key in ("kind", "subject", "files", "message")} for one in whole["problems"]]
    assert str(report).endswith(repr(report))
    return {key: value for key, value in whole.items() if key != "images"} | {"problems": problems}


def figures_of(stats):
    """The hit rate is left out, since the first releases have not shown it."""
    figures = {name: value for name, value in stats.to_dict().items() if name != "cache_hit_rate"}
    return [figures, "\n".join(line for line in str(stats).splitlines() if "hit rate" not in line)]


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

    def weighted():
        return {**STATES["weights, shard"](), "cache_compression": True}

    options = {"transform": tio.Compose([tio.Flip(0), tio.RandomFlip()]), "patch_transform": tio.RandomFlip()}
    later = {
        "Queue with weights": (lambda: in_mid_epoch(weighted), served),
        "Queue of an evaluation": (lambda: in_mid_epoch(lambda: {"evaluation": True}), served),
        "Queue with a random subject sampler": (lambda: in_mid_epoch(STATES["random subjects"]), served),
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
            "prediction": (_sheared_prediction, _as_saved),
            "padded patch": (_padded_patch, _as_padded),
            "picture": (_picture_reader, lambda read: read(FIXTURES / "scans/picture.png")[0].flatten().tolist()),
            "error of predict": (_error_of_predict, lambda error: [str(error), isinstance(error, KeyError)]),
            "Queue after an epoch": (lambda: _after_an_epoch(queue_of(STATES["shard"])), served),
        }
    return ({} if IS_FIRST_RELEASE else later) | {
        "Queue": (lambda: in_mid_epoch(lambda: everything), served),
        "Queue with a subject sampler": (lambda: in_mid_epoch(STATES["distributed"]), served),
        "Queue with a loaded state": (lambda: _loaded(in_mid_epoch(dict).state_dict()), served),
        "SubjectsLoader": (lambda: SubjectsLoader(in_mid_epoch(dict), 2, prefetch_factor=3), served),
        "ForegroundSampler": (lambda: ForegroundSampler(4, "label", foreground=0.9), sampled),
        "ShardSampler": (lambda: ShardSampler(range(10), 3, 1, seed=4), list),
        "ShardSampler of a queue": (lambda: in_mid_epoch(STATES["shard sampler"]).subject_sampler, _next_epoch),
        "World": (lambda: World(1, 3), repr),
        "cacheable": (lambda: cacheable(Doubler(), "a"), lambda step: digest(map(step, make_subjects(2)))),
        "functions": (lambda: [patchq.load_subjects, cacheable, patchq.take_shard], _are_public),
        "Plan": (lambda: make_queue().plan(), repr),
        "Stats": (stats, figures_of),
        "Report": (lambda: make_queue(sampler=tio.UniformSampler(11)).check(), first_keys_of),
        "error classes": (lambda: [getattr(patchq, name) for name in patchq.__all__ if "Error" in name], _are_public),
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


def _sheared_prediction():
    """Such a result has a class of patchq's, and keeps its scan's sform."""
    affine = np.array([[1, 0.5, 0, 3], [0, 2, 0, 4], [0, 0, 3, 5], [0, 0, 0, 1]])
    scan = tio.ScalarImage(tensor=torch.arange(64.0).reshape(1, 4, 4, 4) % 3 - 1, affine=affine)
    ((_, image),) = patchq.predict(lambda x: torch.cat([-x, x], 1), [tio.Subject(image=scan)], 4, progress=False)
    return image


def _as_saved(image):
    with tempfile.TemporaryDirectory() as folder:
        image.save(f"{folder}/result.nii")
        saved = nibabel.load(f"{folder}/result.nii")
        return [saved.get_sform().tolist(), np.asarray(saved.dataobj).ravel().tolist()]


def _padded_patch():
    """Its history holds the value that each channel was padded with."""
    subject = tio.Subject(image=tio.ScalarImage(tensor=torch.arange(1.0, 17).reshape(2, 2, 2, 2)))
    return patchq.Queue([subject], 1, 1, ForegroundSampler(4, foreground=0, pad_value="minimum"))[0]


def _as_padded(patch):
    (mode,) = (given["padding_mode"] for _, given in patch.applied_transforms if callable(given.get("padding_mode")))
    mode(line := np.zeros(2), (0, 0), 0, {})
    return [patch["image"].data[:, 0, 0, 0].tolist(), line.tolist()]


def _picture_reader():
    return patchq.load_subjects([{"image": str(FIXTURES / "scans/picture.png")}])[0]["image"].reader


def _error_of_predict():
    try:
        patchq.predict(torch.nn.Identity(), make_subjects(1), 4, image_name="ct")
    except patchq.PatchqError as error:
        return error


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


def record(folder):
    """Write a release's cache entries and pickles, and the facts about them that hold on any machine."""
    (cache := Path(folder, "cache")).mkdir(parents=True)
    scans = () if IS_FIRST_RELEASE else ("sound.nrrd", "masked.nrrd", "uneven.dcm")
    for name in (*CACHED, *scans):
        with tempfile.TemporaryDirectory() as filled:
            list((cached_queue if name in CACHED else one_scan)(name, filled))
            for entry in Path(filled).glob("*.patchq"):
                shutil.copyfile(entry, cache / entry.name)
    shown = {}
    for name, (make, show) in public_objects().items():
        pickle_of(name, folder).write_bytes(pickle.dumps(make()))
        shown[name] = show(pickle.loads(pickle_of(name, folder).read_bytes()))
    states = {name: in_mid_epoch(case).state_dict() for name, case in STATES.items()}
    facts = {
        "environment": environment(),
        "states": states,
        "signatures": signatures(),
        "resumed": {name: resumed(name, state) for name, state in states.items()},
        "pickles": shown,
        "cached": {name: from_cache(name, cache, environment())[0] for name in CACHED},
    }
    lines = [
        f' "{kind}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items()) + "\n }"
        for kind, rows in facts.items()
    ]
    Path(folder, "facts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""Users' generators follow the queue's seed, and the trainer's state and a patch's stay apart."""

import contextlib
import copy
import functools
import itertools
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import SimpleITK as sitk
import torch
import torchio as tio
from helpers import make_queue, make_subjects, needs_cuda, stream
from scipy import stats
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from patchq import SubjectsLoader, World

RNG = np.random.default_rng(0)


class Holder:
    def __init__(self, draw):
        self.draw = draw

    def __call__(self, subject):
        subject["draw"] = float(self.draw())
        return subject


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self):
        return self.generator.random()


class OnTheClass:
    generator = np.random.RandomState(0)

    def __call__(self):
        return self.generator.rand()


def through_a_helper():
    return (lambda: RNG.random())()


def endless(generator):
    while True:
        yield generator.random()


def frozen_distribution():
    (distribution := stats.norm()).random_state = 0
    return distribution.rvs


DRAWS = {
    "Generator": lambda: np.random.default_rng(0).random,
    "RandomState": lambda: np.random.RandomState(0).rand,
    "Random": lambda: random.Random(0).random,
    "torch": lambda: functools.partial(torch.rand, 1, generator=torch.Generator().manual_seed(0)),
    "slots": Slotted,
    "class": OnTheClass,
    "global": lambda: lambda: through_a_helper(),
    "default": lambda: lambda generators={"a": [np.random.default_rng(0)]}: generators["a"][0].random(),  # noqa: B008
    "iterator": lambda: functools.partial(next, endless(np.random.default_rng(0))),
    "scipy": frozen_distribution,
}


def draws(queue):
    return [patch["draw"] for _ in range(2) for patch in queue]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("place", ["transform", "patch_transform"])
@pytest.mark.parametrize("make", DRAWS.values(), ids=DRAWS)
@pytest.mark.slow
def test_own_generators_give_distinct_draws_that_follow_the_seed(make, place):
    def drawn(**options):
        transform = tio.OneOf([tio.Lambda(abs)]), Holder(make())
        return draws(make_queue(6, 4, 1, **{place: tio.Compose(transform)}, **options))

    assert drawn() == drawn(num_workers=2) and len({*drawn(), *drawn(seed=1)}) == 24


class OwnDataset(tio.SubjectsDataset):
    def __init__(self, subjects):
        super().__init__(subjects)
        self.note = Holder(np.random.default_rng(0).random)

    def __getitem__(self, index):
        return self.note(super().__getitem__(index))


class OwnSampler(tio.UniformSampler):
    def __init__(self):
        super().__init__(4)
        self.note = Holder(random.Random(0).random)

    def _generate_patches(self, subject, num_patches=None):
        return map(self.note, super()._generate_patches(subject, num_patches))


def test_a_datasets_and_a_samplers_generators_follow_the_seed_too():
    for make in (lambda: {"subjects": OwnDataset(make_subjects(6))}, lambda: {"sampler": OwnSampler()}):
        alone, spread = (draws(make_queue(**make(), samples_per_volume=1, num_workers=n)) for n in (0, 2))
        assert alone == spread and len(set(alone)) == 12


def test_a_users_generator_is_left_as_it_was():
    generator = np.random.default_rng(5)
    list(make_queue(transform=Holder(generator.random), patch_transform=Holder(generator.random)))
    assert generator.random() == np.random.default_rng(5).random()


def test_generators_that_were_seeded_alike_stay_in_step(workers):
    image, label, other = (np.random.RandomState(seed) for seed in (1, 1, 2))

    def step(name, generator):
        return lambda subject: subject.update({name: generator.rand()}) or subject

    transform = tio.Compose([step("a", image), step("b", label), step("c", other)])
    patches = list(make_queue(6, 4, 1, transform=transform, num_workers=workers))
    assert all(patch["a"] == patch["b"] != patch["c"] for patch in patches) and len({p["a"] for p in patches}) == 6


@pytest.mark.slow
def test_nested_monai_transforms_follow_the_seed_under_any_start_method():
    monai = pytest.importorskip("monai.transforms")

    def shifts(**options):
        inner = monai.OneOf([monai.Compose([monai.RandShiftIntensityd("image", 1.0, prob=1)])])
        subjects = [tio.Subject(image=tio.ScalarImage(tensor=torch.zeros(1, 4, 4, 4))) for _ in range(4)]
        step = functools.partial(with_monai, inner, monai.RandShiftIntensity(1.0, prob=1))
        queue = make_queue(subjects, 4, 2, patch_transform=step, **options)
        return [float(patch.image.data.mean()) for _ in range(2) for patch in queue]

    assert len(set(alone := shifts())) == 16
    assert alone == shifts(num_workers=2) == shifts(num_workers=1, multiprocessing_context="spawn")


def with_monai(on_dicts, on_arrays, subject):
    subject.image.set_data(torch.Tensor(on_arrays(on_dicts({"image": subject.image.data})["image"])))
    return subject


class Lazy:
    generator = None

    def __call__(self):
        self.generator = self.generator or np.random.default_rng(0)
        return self.generator.random()


@pytest.mark.parametrize(
    ("make", "name"), [(Lazy, "(Lazy).generator"), (lambda: random.SystemRandom().random, "(Holder).draw")]
)
def test_generators_that_cannot_follow_the_seed_are_named_once(make, name, workers):
    with pytest.warns(UserWarning, match="do not follow the queue's seed") as caught:
        draws(make_queue(transform=Holder(make()), num_workers=workers))
    assert [name in str(warning.message) for warning in caught if warning.category is UserWarning] == [True]


@contextlib.contextmanager
def medium_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def note_settings(subject):
    precision = getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", None)
    subject["lowered"] = precision == "bf16" if precision else torch.get_float32_matmul_precision() != "highest"
    subject["product"] = torch.rand(64, 64) @ torch.rand(64, 64)
    return subject


@pytest.mark.parametrize(
    "setting",
    [functools.partial(torch.autocast, "cpu"), medium_precision, functools.partial(torch.device, "meta")],
    ids=["autocast", "precision", "default device"],
)
def test_the_trainers_settings_do_not_reach_a_patch(setting, workers):
    def patches():
        steps = tio.Compose([tio.RandomAffine(), tio.RandomBlur(), tio.RandomBiasField(), note_settings])
        return list(make_queue(subjects, 4, 2, sampler, steps, patch_transform=steps, num_workers=workers))

    subjects, sampler = make_subjects(2), tio.LabelSampler(3)
    with setting():
        inside = patches()
    assert stream(inside) == stream(patches())


def test_accelerators_are_not_reseeded(monkeypatch):
    seeds, before = [], torch.manual_seed
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    list(make_queue(transform=tio.RandomNoise(), patch_transform=tio.Noise(0.0, 1.0, 5)))
    assert seeds == [] and torch.manual_seed is before
    torch.manual_seed(7)
    assert seeds == [7]


@needs_cuda
def test_cudas_generator_goes_on_as_it_would_have():
    state = torch.cuda.get_rng_state()
    list(make_queue(transform=tio.RandomNoise()))
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_reading_on_a_thread_warns_only_without_workers(workers):
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(1) as pool:
        warnings.simplefilter("always")
        patches = pool.submit(stream, make_queue(num_workers=workers)).result()
    assert sum("Set num_workers" in str(warning.message) for warning in caught) == (0 if workers else 1)
    assert patches == stream(make_queue())


@pytest.mark.filterwarnings("ignore:A queue without workers")
def test_queues_on_two_threads_do_not_change_each_others_patches():
    queues = [make_queue(12, transform=tio.RandomAffine(), patch_transform=tio.RandomNoise(), seed=n) for n in (1, 2)]
    expected = list(map(stream, copy.deepcopy(queues)))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(stream, queues, itertools.repeat(1))) == expected


def test_a_transform_may_hold_an_object_of_simpleitk():
    held = sitk.TranslationTransform(3, (7, 0, 0))

    def shift(subject):
        subject["offset"] = held.GetOffset()[0]
        return subject

    assert {patch["offset"] for patch in make_queue(transform=shift)} == {7}


SETTINGS = {
    "a default device": lambda: torch.device("meta"),  # It stands for a GPU, where a CPU generator fails too.
    "inference mode": torch.inference_mode,
    "NumPy's errors": lambda: np.errstate(all="raise"),
}
ORDERS = {
    "weights": lambda: {"subject_weights": [1, 2, 3, 4], "shard": World(0, 2)},
    "distributed": lambda: {"subject_sampler": DistributedSampler(range(4), 2, 0), "uneven": "pad"},
    "weighted": lambda: {"subject_sampler": WeightedRandomSampler(torch.ones(4, device="cpu"), 4)},
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_a_process_wide_setting_does_not_change_the_batches(subjects, tmp_path, setting, order, workers):
    def batches(options, cache):
        options |= {"num_workers": workers, "cache_dir": tmp_path / cache}
        with make_queue([*subjects, subjects[0]], **options) as queue:
            first = list(SubjectsLoader(queue, 2))
            queue.load_state_dict(queue.state_dict())
            return [*first, *queue]

    def options():
        steps = {
            "transform": tio.Compose([tio.ZNormalization(), tio.RandomNoise()]),
            "patch_transform": tio.RandomAffine(),
        }
        return {"sampler": tio.LabelSampler(3), **steps, **order()}

    given = options()
    with setting():
        got = batches(given, "first")
    assert stream(got) == stream(batches(options(), "second"))

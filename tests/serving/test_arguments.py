"""What TorchIO accepts is accepted, and what cannot work is blamed on its cause."""

import math
import warnings

import numpy as np
import pytest
import torch
import torchio as tio
from helpers import make_queue, served, stream

from patchq import ArgumentError, ForegroundSampler, SubjectError, SubjectsLoader


@pytest.mark.parametrize("unused", [-1, 0, None, 2.5, "all", 10**20])
def test_samples_per_volume_may_be_anything_while_no_subject_uses_it(unused):
    queue = make_queue([2, 3], samples_per_volume=unused)
    queue.load_state_dict(queue.state_dict())
    assert served(queue) == {0: 2, 1: 3}


@pytest.mark.parametrize("length", [1e3, math.inf, 10**20, np.float64(1000)])
def test_max_length_may_be_a_whole_float_or_endless(length, workers):
    assert stream(make_queue(max_length=length, num_workers=workers)) == stream(make_queue(max_length=1000))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples_per_volume": 10**20}, "samples_per_volume must be at most"),
        ({"samples_per_volume": 2**62}, "Lower samples_per_volume"),
        ({"samples_per_volume": 1e20}, "samples_per_volume must be an integer"),
        ({"subjects": [1, 10**20]}, "Subject 1: num_samples must be at most"),
        ({"subjects": [1, np.uint64(2**63)]}, "Subject 1: num_samples must be at most"),
        ({"subject_sampler": [0, 10**20]}, "out of range"),
        ({"num_workers": 10**20}, "num_workers must be at most"),
    ],
)
def test_counts_past_the_limit_are_refused_at_once(options, message):
    with pytest.raises(ArgumentError, match=message):
        make_queue(**options)


@pytest.mark.parametrize("size", [(32, 32), (1, 2, 3, 4), 0, 4.5, 70_000, 10**20, "32", None, [(1, 2), 3, 4]])
def test_a_bad_patch_size_is_refused_at_once(size):
    with pytest.raises(ArgumentError, match="patch_size"):
        ForegroundSampler(size)


@pytest.mark.parametrize("size", [4, [4, 4, 4], np.array([4, 4, 4]), np.int64(4), torch.Size([4, 4, 4])])
def test_a_patch_size_may_be_of_any_integer_type(size):
    assert ForegroundSampler(size).patch_size.tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("sampler", "message"),
    [(tio.data.PatchSampler(4), "PatchSampler, is abstract.*UniformSampler"), (tio.LabelSampler((4, 4)), "three")],
)
def test_a_sampler_that_can_give_no_patch_is_blamed_before_any_subject(sampler, message, workers):
    queue = make_queue(sampler=sampler, num_workers=workers, on_error="skip")
    assert len(queue) == 18
    for use in (queue.check, lambda: list(queue)):
        with pytest.raises(ArgumentError, match=message):
            use()


def test_an_error_without_a_message_says_where_it_was_raised():
    def unfinished(subject):
        raise NotImplementedError

    with pytest.raises(SubjectError, match=r"NotImplementedError in unfinished \(.*test_arguments.py, line"):
        list(make_queue(transform=unfinished))


def test_one_hot_without_a_count_is_named_by_check_and_by_the_error(workers):
    queue = make_queue(patch_transform=tio.Compose([tio.OneOf([tio.OneHot()])]), num_workers=workers)
    (problem,) = queue.check().problems
    assert (problem.kind, problem.subject) == ("patch_transform", None) and "num_classes" in problem.message
    queue.allow = ["patch_transform"]
    with pytest.raises(SubjectError, match=r"^patch_transform.*'label'"):
        list(SubjectsLoader(queue, 18))
    assert make_queue(patch_transform=tio.OneHot(3)).check().ok
    with pytest.raises(ArgumentError, match="SequentialLabels"):
        make_queue(patch_transform=tio.SequentialLabels())[0]


def sometimes_add(patch):
    if torch.rand(1) < 0.5:
        patch.add_image(patch["label"], "copy")
    return patch


@pytest.mark.parametrize("step", [tio.Pad(1, p=0.5), sometimes_add])
def test_any_patch_transform_that_varies_the_shapes_is_blamed(step):
    queue = make_queue(patch_transform=step)
    assert {problem.kind for problem in queue.check().problems} == {"patch_transform"}
    with pytest.raises(SubjectError, match=r"^patch_transform"):
        list(SubjectsLoader(queue, 18))


DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float64".split()  # noqa: SIM905
STEPS = [
    *(tio.RandomFlip((0, 1, 2), 1.0), tio.RandomAffine(), tio.RandomElasticDeformation(5, 0.5)),
    *(tio.RandomNoise(), tio.RandomGamma(), tio.RandomBlur(), tio.RandomBiasField()),
]
SAMPLERS = [tio.UniformSampler(6), tio.LabelSampler(6), tio.WeightedSampler(6, "image"), ForegroundSampler((6, 6, 8))]


@pytest.mark.parametrize("name", [name for name in DTYPES if hasattr(torch, name)])
def test_every_dtype_that_torchio_takes_through_a_step_or_a_sampler_is_taken(name):
    data = np.random.default_rng(0).integers(1, 9, (1, 6, 6, 6)).astype(name)
    subject = tio.Subject(
        image=tio.ScalarImage(tensor=torch.tensor(data)), label=tio.LabelMap(tensor=torch.tensor(data))
    )
    compared = 0
    for step, sampler in [*((step, SAMPLERS[0]) for step in STEPS), *((STEPS[0], one) for one in SAMPLERS[1:])]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                step(plain := next(sampler(subject)))
            except (RuntimeError, TypeError):
                continue
            patch = make_queue([subject], 1, 1, sampler, patch_transform=step)[0]
            expected = tio.Compose(patch.history[len(plain.history) :])(plain)
        for image in ("image", "label"):
            assert patch[image].data.dtype == expected[image].data.dtype, (step, image)
            np.testing.assert_allclose(patch[image].numpy() * 1.0, expected[image].numpy() * 1.0, 1e-3, 1e-3)
        compared += 1
    assert compared >= 3

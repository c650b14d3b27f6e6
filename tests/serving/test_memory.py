"""Patches take no more memory than `get_max_memory()` says."""

import json

import pytest
import torch
import torchio as tio
from helpers import AFFINE, ROOT, frozen, make_queue, make_subjects, python

from patchq import SubjectsLoader

pytestmark = pytest.mark.slow

MIB = 1 << 20


def template(size):
    return tio.ScalarImage(tensor=torch.rand(1, size, size, size), affine=AFFINE)


def test_the_measured_memory_is_within_the_bound(workers):
    output = python(ROOT / "tests/jobs/memory.py", workers)
    cases = {name: sizes for name, *sizes in (json.loads(line) for line in output.splitlines() if line[:1] == "[")}
    grown, bound = cases.pop("template")
    # Freed volumes come and go in the allocator. A template for each volume in the buffer would take 120 MiB.
    assert grown <= bound + 16 * MIB and bound <= 12 * MIB
    assert len(cases) == 3, output
    for name, (grown, bound) in cases.items():
        assert bound / 2 <= grown <= bound + 2 * MIB, name


def test_the_bound_follows_the_subject_the_dtype_and_the_batch(workers):
    subjects, options = make_subjects(12, shape=(40, 40, 40)), {"num_workers": workers}
    queue = make_queue(subjects, 6, 4, tio.UniformSampler(32), tio.Lambda(torch.Tensor.double), **options)
    bound, patch = queue.get_max_memory(), 32**3 * 16
    assert bound / patch == pytest.approx(6 + (2 * (2 * 4 + 1) + 2 if workers else 0), rel=0.03)
    assert queue.get_max_memory(subjects[3]) == bound and queue.get_max_memory_pretty().endswith("MiB")
    assert queue.get_max_memory(make_subjects(1, shape=(40, 40, 40))[0]) == pytest.approx(bound * 5 / 16, rel=0.05)
    SubjectsLoader(queue, batch_size=11)
    assert (queue.get_max_memory() - bound) / patch == pytest.approx(30 if workers else 10, rel=0.03)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("patch_transform", [None, tio.Clamp(0, 9)])
def test_patches_share_one_copy_of_a_template_in_their_histories(tmp_path, workers, cached, patch_transform):
    target = template(30)
    options = {"num_workers": workers, "cache_dir": tmp_path if cached else None, "patch_transform": patch_transform}
    patches = list(make_queue(transform=tio.Compose([tio.Resample(target), tio.Flip(0)]), **options))
    recorded = [patch.applied_transforms[0][1]["target"] for patch in patches]
    assert {frozen(image.data) for image in recorded} == {frozen(target.data)}
    assert len({image.data.data_ptr() for image in recorded} - {target.data.data_ptr()}) == 1
    assert len(set(map(id, recorded))) == len(patches) == 18


def test_different_templates_stay_different(workers):
    targets = [template(30) for _ in range(6)]
    queue = make_queue(transform=lambda s: tio.Resample(targets[s["index"]])(s), num_workers=workers)
    for patch in [*queue, *queue]:
        assert torch.equal(patch.applied_transforms[0][1]["target"].data, targets[patch["index"]].data)

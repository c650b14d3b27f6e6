"""predict's windows, and what it refuses."""

import logging
import re
import weakref

import pytest
import torch
import torchio as tio
from helpers import needs_cuda
from hypothesis import given
from hypothesis import strategies as st
from predictions import assert_chosen_from, blend, neighbourly, predicted, scan

from patchq import ArgumentError, ArrayReader, SubjectError, predict
from patchq.prediction import one_scan
from patchq.prediction.grids import regrid
from patchq.prediction.outputs import Labels

pytestmark = pytest.mark.usefixtures("one_thread")


def triples(lowest, highest):
    return st.tuples(*[st.integers(lowest, highest)] * 3)


@pytest.mark.slow
@given(
    triples(1, 13),
    triples(4, 8) | st.sampled_from([(5, 6, 1), (1, 7, 4)]),
    st.sampled_from([0, 0.25, 0.3, 0.5, 0.7]),
    st.integers(1, 5),
    st.sampled_from([(), (), (0,), (2,), (1, 2), (0, 1, 2)]),
    st.integers(1, 2),
)
def test_it_equals_a_full_volume_blend(shape, size, overlap, batch_size, mirror, channels):
    model, subject = neighbourly(channels), scan(shape, channels)
    options = {"overlap": overlap, "batch_size": batch_size, "mirror": mirror}
    wanted = blend(model, subject.image.data, size, overlap, mirror)
    logits, labels = (predicted(model, subject, size, output=kind, **options) for kind in ("logits", "labels"))
    assert isinstance(logits, tio.ScalarImage) and isinstance(labels, tio.LabelMap) and labels.shape == (1, *shape)
    torch.testing.assert_close(logits.data, wanted, atol=1e-5, rtol=1e-4)
    assert torch.equal(labels.data[0].long(), logits.data.argmax(0))


def test_windows_that_move_by_one_voxel_are_blended():
    model, subject = neighbourly(), scan((12, 5, 4))
    found = predicted(model, subject, 4, overlap=0.99, output="logits")
    torch.testing.assert_close(found.data, blend(model, subject.image.data, (4, 4, 4), 0.99))


@pytest.mark.parametrize("shape", [(60, 9, 8), (9, 60, 8), (9, 8, 60)])
def test_the_slab_runs_along_the_axis_that_makes_it_smallest(shape, monkeypatch):
    shapes, blended = [], one_scan.blended
    monkeypatch.setattr(one_scan, "blended", lambda *given: shapes.append(given[2]._shape) or blended(*given))
    monkeypatch.setattr(regrid, "_AT_ONCE", 64)
    model, subject = neighbourly(), scan(shape)
    assert_chosen_from(predicted(model, subject).data, blend(model, subject.image.data, (6, 6, 6)))
    assert shapes == [(3, *(7 if n == 60 else n for n in shape))]


@pytest.mark.parametrize(("classes", "dtype"), [(2, torch.uint8), (256, torch.uint8), (257, torch.int16)])
def test_labels_have_the_narrowest_dtype(classes, dtype):
    values = torch.arange(2 * 8 * 17).reshape(1, 2, 8, 17) % classes
    subject = tio.Subject(image=tio.ScalarImage(tensor=values.short()))
    labels = predicted(lambda x: -(x - torch.arange(classes).view(1, -1, 1, 1, 1)).abs(), subject)
    assert labels.data.dtype == dtype and torch.equal(labels.data.long(), values)


def test_a_single_logit_is_cut_at_zero_and_a_tie_goes_to_the_first_class():
    subject = scan()
    assert torch.equal(predicted(lambda x: x, subject).data, (subject.image.data > 0).byte())
    assert torch.equal(predicted(lambda x: torch.cat([-x, x, x], 1), subject).data, (subject.image.data > 0).byte())


def test_a_2d_network_predicts_slices():
    conv, subject = torch.nn.Conv2d(1, 3, 3, padding=1), scan()
    found = predicted(lambda x: conv(x[..., 0])[..., None], subject, (13, 11, 1), batch_size=4, output="logits")
    torch.testing.assert_close(found.data, conv(subject.image.data.permute(3, 0, 1, 2)).permute(1, 2, 3, 0).detach())


def test_a_model_may_change_its_input():
    subject = scan()
    before = subject.image.data.clone()
    torch.testing.assert_close(predicted(lambda x: x.mul_(2), subject, mirror=(0, 2), output="logits").data, 2 * before)
    assert torch.equal(subject.image.data, before)


def test_a_result_is_the_callers_own():
    results = predict(neighbourly(), [scan(seed=0), scan(seed=1)], 6, output="logits", progress=False)
    _, first = next(results)
    kept, gone = first.data.clone(), weakref.ref(next(results)[1].data)
    assert gone() is None and torch.equal(first.data, kept)
    first.data.add_(torch.ones((), requires_grad=True)).sum().backward()


@pytest.mark.parametrize(
    ("model", "found"),
    [
        (lambda x: (x, x), "a tuple. Pass a function that picks"),
        (lambda x: {"out": x}, "a dict"),
        (lambda x: None, "a NoneType"),
        (lambda x: x.numpy(), "a ndarray"),
        (lambda x: x.argmax(1, keepdim=True), "torch.int64 values"),
        (lambda x: x[:, 0], "1×6×6×6"),
        (lambda x: x[..., 1:-1], "1×1×6×6×4"),
        (lambda x: torch.cat([x, x]), "2×1×6×6×6"),
        (lambda x: x.expand(-1, 2 + int(x.sum() > 0), -1, -1, -1), "classes after"),
    ],
)
def test_anything_but_logits_is_refused_and_no_subject_is_blamed(model, found):
    with pytest.raises(ArgumentError, match=f"^The model must return.*{re.escape(found)}") as caught:
        predicted(model, scan())
    assert not isinstance(caught.value, SubjectError)


@pytest.mark.parametrize("output", ["labels", "regions"])
def test_no_label_is_chosen_from_nan(output):
    with pytest.raises(ArgumentError, match=r"(?i)subject 0.*NaN"):
        predicted(lambda x: torch.cat([x, x * torch.nan], 1), scan(), output=output)


@pytest.mark.parametrize(
    "wrong",
    [
        *({"overlap": value} for value in (1, -0.1, 48, "half", float("nan"))),
        *({"patch_size": value} for value in (0, (8, 8), 2.5, None, 10**9)),
        *({"mirror": value} for value in (3, (0, -1), "up", "", True, None)),
        *({"model": value} for value in (None, torch.nn.Identity, [], [abs, None])),
        *({"image_name": value} for value in (None, [], ["image", 0], "t1", ["image", "t1"])),
        {"fill": 0},
        *({"fill": value, "output": "values"} for value in ("air", [], [0, None])),
        *({"device": value} for value in ("meta", "gpu")),
        {"batch_size": 0},
        {"allow": ["anything"]},
        {"output": "probabilities"},
        {"num_workers": -1},
        {"shard": 2},
        {"cache_dir": 3},
        {"subjects_dataset": None},
    ],
    ids=str,
)
def test_a_wrong_argument_is_refused_by_name_at_the_call(wrong):
    with pytest.raises(ArgumentError, match=next(iter(wrong))):
        predict(**{"model": neighbourly(), "subjects_dataset": [scan()], "patch_size": 6, **wrong})


def test_what_cannot_fit_is_refused_with_its_size_after_one_call():
    calls = []

    def model(images):
        calls.append(len(images))
        return images.expand(-1, 10**9, -1, -1, -1)

    with pytest.raises(SubjectError, match=r"(?i)subject 0.*needs 2.5 TiB.*smaller patch_size") as caught:
        predicted(model, scan())
    assert isinstance(caught.value, MemoryError) and calls == [1]


def test_a_batch_that_cannot_fit_is_refused_before_any_call():
    with pytest.raises(SubjectError, match=r"(?i)subject 0.*needs .* TiB.*smaller patch_size"):
        predicted(lambda images: pytest.fail("The model was called."), scan(), 20_000)


@pytest.mark.parametrize(
    ("output", "transform", "advice"),
    [("labels", None, "Cut the scan"), ("values", None, "Cut the scan"), ("labels", tio.Clamp(0), "without one")],
)
def test_the_advice_for_a_store_that_is_too_large_fits_the_call(output, transform, advice, tmp_path):
    with pytest.importorskip("h5py").File(path := tmp_path / "huge.h5", "w") as file:
        file.create_dataset("scan", (20_000,) * 3, "u1", chunks=(64,) * 3)
    subject = tio.Subject(image=tio.ScalarImage(path, reader=ArrayReader()))
    with pytest.raises(SubjectError, match=f"TiB.*{advice}") as caught:
        predicted(lambda images: pytest.fail("The model was called."), subject, 64, transform, output=output)
    assert isinstance(caught.value, MemoryError) and not re.search("output=|patch_transform", str(caught.value))


def test_the_bar_counts_subjects(capsys):
    list(predict(neighbourly(), [scan(), scan()], 6))
    assert "/2 subjects" in capsys.readouterr().err
    list(predict(neighbourly(), [scan()], 6, progress=False))
    assert capsys.readouterr().err == ""


@needs_cuda
@pytest.mark.parametrize("transform", [None, tio.Resample(1.3)])
def test_a_gpu_gives_the_cpus_logits(transform):
    model, subject, options = neighbourly(), scan(), {"mirror": (0,), "batch_size": 3, "output": "logits"}
    wanted = predicted(model, subject, 6, transform, **options).data
    found = predicted(model.cuda(), subject, 6, transform, **options).data
    torch.testing.assert_close(found, wanted, atol=1e-2, rtol=1e-2)
    assert_chosen_from(predicted(model, subject, 6, transform, mirror=(0,), batch_size=3, device="cuda").data, found)


@needs_cuda
def test_a_slab_that_does_not_fit_on_the_gpu_is_blended_on_the_cpu(caplog):
    subject, signs = scan((256, 256, 256)), torch.linspace(-1, 1, 32, device="cuda").view(1, -1, 1, 1, 1)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (150 << 20)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        with caplog.at_level(logging.WARNING, "patchq"):
            labels = predicted(lambda x: x * signs, subject, 32, overlap=0, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(labels.data, 31 * (subject.image.data > 0).byte()) and "Blending on the CPU" in caplog.text


@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (3, 5, 7, 9), (300, 4, 3, 11)])
def test_a_tie_goes_to_the_first_class(shape):
    logits = torch.randint(3, shape, generator=torch.Generator().manual_seed(0)).float().log()  # Some are -inf.
    assert Labels(len(logits)).of(logits)[0].tolist() == logits.numpy().argmax(0).tolist()

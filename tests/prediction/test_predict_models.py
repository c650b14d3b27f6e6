"""What predict does to a model, the kinds of model that it takes, and what it copies to the model's device."""

import copy
import functools
import itertools
import logging
import warnings
import weakref

import pytest
import torch
import torchio as tio
from predictions import blend, neighbourly, predicted, scan
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from patchq import ArgumentError, predict

pytestmark = pytest.mark.usefixtures("one_thread")


class Watched(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.frozen = torch.nn.Conv3d(1, 2, 1), torch.nn.BatchNorm3d(2), torch.nn.Dropout()
        self.frozen.eval()
        self.seen = set()

    def forward(self, images):
        logits = self.frozen(self.norm(self.conv(images)))
        self.seen.add((any(part.training for part in self.modules()), torch.is_grad_enabled(), logits.dtype))
        return logits


def first_of(model, images):
    return [model(images)][0]


@pytest.mark.parametrize(
    "wrap",
    [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x), lambda m: functools.partial(first_of, m)],
    ids=["module", "method", "closure", "partial"],
)
def test_a_module_is_in_eval_mode_only_while_it_is_called(wrap):
    model = Watched()
    for _ in predict(wrap(model), [scan(), scan()], 6, progress=False):
        assert [part.training for part in model.modules()] == [True, True, True, False] and torch.is_grad_enabled()
    assert model.seen == {(False, False, torch.float32)} and model.norm.num_batches_tracked == 0


def test_the_models_own_error_passes_as_it_is_and_its_mode_is_restored():
    model = Watched()
    with pytest.raises(RuntimeError, match="channels") as caught:
        predicted(model, scan(channels=2))
    assert type(caught.value) is RuntimeError and model.training and not model.frozen.training


def test_the_callers_autocast_reaches_the_model_and_training_goes_on_under_it():
    model, subject = Watched(), scan()
    wanted = predicted(model, subject, output="logits").data
    model.seen.clear()
    with torch.autocast("cpu", torch.bfloat16):
        found = predicted(model, subject, output="logits").data
        assert model.seen == {(False, False, torch.bfloat16)}
        model.conv(subject.image.data[None]).sum().backward()
    torch.testing.assert_close(found, wanted, atol=0.2, rtol=0.05)
    assert model.conv.weight.grad is not None


def test_windows_get_the_dtype_of_the_models_parameters():
    model, subject = neighbourly(), scan()
    wanted = predicted(model, subject, output="logits").data
    torch.testing.assert_close(predicted(model.double(), subject, output="logits").data, wanted)


def normalised():
    return torch.nn.Sequential(neighbourly(), torch.nn.BatchNorm3d(3), torch.nn.Dropout())


def deployed(kind, model):
    example = torch.rand(2, 1, 6, 6, 6)
    return {
        "exported": lambda: torch.export.export(model, (example,)).module(),
        "frozen": lambda: torch.jit.freeze(torch.jit.script(model)),
        "scripted": lambda: torch.jit.script(model),
        "traced": lambda: torch.jit.trace(model, example, check_trace=False),
        "compiled": lambda: torch.compile(model, backend="eager", fullgraph=True),
    }[kind]()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:patchq", "ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: m(x), torch.nn.Sequential])
@pytest.mark.parametrize("kind", ["exported", "frozen", "scripted", "traced", "compiled"])
def test_a_deployed_model_gives_the_plain_ones_logits(kind, wrap):
    model, subject = normalised().eval(), scan((13, 11, 11))  # 36 windows.
    wanted = blend(model, subject.image.data, (6, 6, 6))
    ready = wrap(deployed(kind, model.train(kind in ("scripted", "compiled"))))
    torch.testing.assert_close(predicted(ready, subject, batch_size=2, output="logits").data, wanted)
    assert predicted(ready, scan((6, 6, 6)), batch_size=2).shape == (1, 6, 6, 6)  # The only batch is not full.


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("kind", "layers"), [("exported", slice(0, 3, 2)), ("traced", slice(2))], ids=["dropout", "norm"]
)
def test_a_model_that_was_deployed_in_training_mode_is_refused_and_keeps_its_statistics(kind, layers):
    model = deployed(kind, normalised()[layers])
    trained = copy.deepcopy(model.state_dict())
    with pytest.raises(ArgumentError, match=r"training mode.*before you export or trace it"):
        predicted(model, scan(), batch_size=2)
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)


def test_a_random_model_must_be_allowed_unless_its_draws_change_nothing():
    subject, dropped = scan((6, 6, 6)), lambda x: torch.nn.functional.dropout(x, training=True)
    with pytest.raises(ArgumentError, match=r'random.*allow=\["random step"\]'):
        predicted(dropped, subject, output="values")
    found = predicted(dropped, subject, output="values", allow=["random step"]).data
    assert 0 < found.count_nonzero() < 216 and ((found == 0) | (found == 2 * subject.image.data)).all()
    assert torch.equal(predicted(lambda x: x + 0 * torch.rand(1), subject, output="values").data, subject.image.data)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_module_that_is_found_only_when_it_is_called_runs_in_eval_mode():
    model, later, subject, calls = normalised(), torch.nn.Dropout(), scan(), itertools.count()
    proxies = weakref.proxy(model), weakref.proxy(later)
    found = predicted(lambda x: proxies[0](proxies[1](x) if next(calls) else x), subject, output="logits")
    assert all(part.training for part in model.modules()) and model[1].num_batches_tracked == 0 and later.training
    torch.testing.assert_close(found.data, blend(model.eval(), subject.image.data, (6, 6, 6)))


def test_dropout_that_was_left_on_is_mentioned_once_and_stays_on_afterwards():
    model = normalised()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        predicted(model, scan())
        predicted(model.eval(), scan())
    model[2].train()
    with pytest.warns(UserWarning, match="dropout left on") as seen:
        list(predict(model, [scan(), scan()], 6, progress=False))
    assert len(seen) == 1 and model[2].training


@pytest.mark.parametrize("kind", [list, tuple, torch.nn.ModuleList])
def test_an_ensembles_logits_are_averaged(kind):
    models, subject = [neighbourly(), normalised(), torch.nn.Conv3d(1, 3, 1).double()], scan()
    each = [predicted(model, subject, mirror=(0, 2), output="logits").data for model in models]
    found = predicted(kind(models), subject, mirror=(0, 2), batch_size=5, output="logits")
    torch.testing.assert_close(found.data, sum(each) / 3, atol=1e-5, rtol=1e-4)
    assert models[1].training and models[1][1].num_batches_tracked == 0


def test_each_model_of_an_ensemble_gets_the_unchanged_window():
    subject = scan()
    found = predicted([lambda x: x.mul_(2), lambda x: x.mul_(4), lambda x: x], subject, output="values")
    torch.testing.assert_close(found.data, subject.image.data * 7 / 3)


def test_the_model_that_differs_from_its_ensemble_is_named():
    with pytest.raises(ArgumentError, match=r"^model\[1\].*2 classes after 3"):
        predicted([neighbourly(), neighbourly(classes=2)], scan())


class Accelerator(TorchDispatchMode):
    """The meta device, with values that it keeps on the CPU. It counts the copies between the two."""

    def __init__(self):
        super().__init__()
        self.memories, self.kept, self.copies = {}, [], []

    def values(self, tensor):
        if not (isinstance(tensor, torch.Tensor) and tensor.is_meta):
            return tensor
        storage = tensor.untyped_storage()
        if storage._cdata not in self.memories:
            self.kept.append(tensor)
            self.memories[storage._cdata] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
        memory, view = self.memories[storage._cdata], torch.empty(0, dtype=tensor.dtype)
        return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        places = {one.device.type for one in tree_flatten(args)[0] if isinstance(one, torch.Tensor) and one.ndim}
        places |= {one.device.type for one in args[:1] if isinstance(one, torch.Tensor)}
        target = kwargs["device"].type if kwargs.get("device") else None
        if "meta" not in {*places, target}:
            return operation(*args, **kwargs)
        on_cpu = {**kwargs, "device": torch.device("cpu")} if target else kwargs
        values = operation(*tree_map(self.values, args), **tree_map(self.values, on_cpu))
        if len({*places, target} - {None}) > 1 or isinstance(values, float | bool):
            assert name in ("_to_copy", "copy_", "_local_scalar_dense"), f"{operation} mixes devices."
            self.copies.append(operation)
            if target != "meta" and not (name == "copy_" and args[0].is_meta):
                return values
        results = operation(*args, **kwargs)
        for result, value in zip(tree_flatten(results)[0], tree_flatten(values)[0], strict=True):
            if not operation.is_view:
                self.values(result).copy_(value)
        return results


@pytest.mark.slow
@pytest.mark.parametrize("output", ["labels", "regions", "values"])
@pytest.mark.parametrize("transform", [None, tio.Resample(1.2)])
def test_the_copies_to_and_from_the_device_do_not_grow_with_the_windows_in_a_slab(output, transform):
    def model(images):
        calls.append(images.device.type)
        return torch.cat([images.cumsum(2), -images[:, :1]], 1)

    copies, windows = [], []
    for shape in [(40, 4, 6), (40, 25, 25)]:
        subject, calls = scan(shape, label=tio.LabelMap(tensor=torch.ones(1, *shape, dtype=torch.uint8))), []
        options = {"image_name": ["image", "label"], "output": output, "mirror": 1, "batch_size": 2}
        wanted = predicted(model, subject, 6, transform, **options)
        calls.clear()
        with Accelerator() as accelerator:
            found = predicted(model, subject, 6, transform, device="meta", **options)
        torch.testing.assert_close(found.data, wanted.data)
        assert set(calls) == {"meta"}
        copies.append(len(accelerator.copies))
        windows.append(len(calls))
    assert windows[1] > 20 * windows[0] and 0 < copies[0] == copies[1]


@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError("CUDA tried to allocate 2 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
    ],
)
def test_a_device_that_is_out_of_memory_leaves_the_blending_to_the_cpu(error, caplog):
    def model(images):
        calls.append(images.device.type)
        if len(calls) == 3:
            raise error
        return images

    calls, subject = [], scan()
    with Accelerator(), caplog.at_level(logging.WARNING, "patchq"):
        found = predicted(model, subject, device="meta", output="values")
    torch.testing.assert_close(found.data, subject.image.data)
    assert set(calls) == {"meta"} and "Blending on the CPU" in caplog.text


def test_any_other_error_on_the_device_is_raised_at_once(caplog):
    with pytest.raises(RuntimeError, match="channels"), Accelerator():
        predicted(lambda x: torch.conv3d(x, x.new_ones(2, 3, 1, 1, 1)), scan(), device="meta")
    assert not caplog.text

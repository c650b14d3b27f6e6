"""Call one of a user's models in eval mode, and restore its settings afterwards."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from patchq.core.errors import ArgumentError
from patchq.core.isolation.object_graph import reachable
from patchq.core.refusals import is_allowed, refuse
from patchq.data.subjects import Image, Subject
from patchq.transforms.noticing_draws import global_states

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_TRIES = 16  # A layer may be dropped in only some of the calls.
_EVAL_FIRST = "Call eval() on the model before you export or trace it."


class Model:
    """A module or a function, with the modules that it holds."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._is_first_call = function, True
        self._hides_modules = False
        self._restoring = contextlib.ExitStack()
        # A function may hold the module, to pick one of its outputs for instance.
        self._modules: list[Module] = [found for _, found in reachable("model", function, (Module,), (Subject, Image))]
        parameters = [one for module in self._modules for one in module.parameters() if one.is_floating_point()]
        self.devices, dtypes = {one.device for one in parameters}, {one.dtype for one in parameters}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        self.is_exported = any(isinstance(part, torch.fx.GraphModule) for part in self._parts())
        self.warnings: list[str] = []

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run a block in eval mode, and without communication between ranks."""
        if any(_has_dropout_on(part) and not part.training for part in self._parts() if hasattr(part, "training")):
            self.warnings.append(
                "The model is in eval mode with its dropout left on, and predict turns that off too. To keep it on, "
                'make the model call torch.nn.functional.dropout(..., training=True), and pass allow=["random step"].'
            )
        with self._restoring:
            for module in self._modules:
                self._evaluate(module)
            yield

    def __call__(self, inputs: torch.Tensor) -> Any:
        if not self._is_first_call:
            with self._finding_modules() if self._hides_modules else contextlib.nullcontext():
                return self._function(inputs)
        self._is_first_call, states = False, _random_states(inputs.device)
        with self._keeping_statistics(), self._finding_modules():
            result = self._function(inputs.clone())
        if _random_states(inputs.device) != states and isinstance(result, torch.Tensor):
            result = self._repeated(inputs, result.clone())
        return result

    @contextlib.contextmanager
    def _keeping_statistics(self) -> Iterator[None]:
        """Refuse a model that changes its batch norm's statistics in the block, and give it the trained ones back."""
        buffers = [
            (buffer, buffer.clone())
            for module in self._modules
            for name, buffer in module.named_buffers()
            if name.endswith(_STATISTICS) and not (buffer.is_meta or torch.nn.parameter.is_lazy(buffer))
        ]
        yield
        if changed := [(now, before) for now, before in buffers if not torch.allclose(now, before, 0, 0, True)]:
            for now, before in changed:
                now.copy_(before)
            cause = "The model's batch norm stays in training mode, so each window would be normalised by itself."
            refuse("random step", f"{cause} {_EVAL_FIRST}", error=ArgumentError)

    def _repeated(self, inputs: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        """Return the result of a model that has drawn random numbers, unless they change it."""
        rounding = 4 * max(torch.finfo(result.dtype).eps, 1e-5) if result.is_floating_point() else 0
        for _ in range(0 if is_allowed("random step") else _TRIES):
            if (self(inputs.clone()) - result).abs().max() > rounding * result.abs().max():
                cause = "The model's output is random even in eval mode, as if its dropout were in training mode."
                refuse("random step", f"{cause} {_EVAL_FIRST}", error=ArgumentError)
        return result

    def _parts(self) -> list[Module]:
        return [part for module in self._modules for part in module.modules()]

    def _evaluate(self, module: Module) -> None:
        parts = [part for part in module.modules() if hasattr(part, "training")]  # A frozen module has no mode.
        for part in parts:
            self._restoring.callback(setattr, part, "training", part.training)
            if isinstance(part, DistributedDataParallel):  # Its next call would broadcast the buffers.
                self._restoring.callback(setattr, part, "require_forward_param_sync", part.require_forward_param_sync)
                part.require_forward_param_sync = False
        if hasattr(module, "training"):
            self._restoring.callback(_train, module, module.training)
            if not _train(module, False):
                for part in parts:
                    part.training = False

    @contextlib.contextmanager
    def _finding_modules(self) -> Iterator[None]:
        """Put any further module that the block calls into eval mode. Compiled code would compile the hook too."""
        known, thread = set(map(id, self._parts())), threading.get_ident()

        def found(module: Module, _: Any) -> None:
            if _is_compiling() or id(module) in known or threading.get_ident() != thread:
                return
            known.update(map(id, module.modules()))
            self._hides_modules = True
            self._modules.append(module)
            self._evaluate(module)

        is_compiled = any(map(_is_compiled, [self._function, *self._parts()]))
        with contextlib.nullcontext() if is_compiled else register_module_forward_pre_hook(found):
            yield


def _random_states(device: torch.device) -> list[bytes]:
    return global_states() + ([torch.cuda.get_rng_state(device).numpy().tobytes()] if device.type == "cuda" else [])


def _train(module: Module, mode: bool) -> bool:
    """Set a module's mode. Return False if it refuses, as one does that is exported or holds an exported part."""
    try:
        module.train(mode)
    except NotImplementedError:
        return False
    return True


def _has_dropout_on(module: Module) -> bool:
    return any(isinstance(part, _DropoutNd) and part.training and part.p > 0 for part in module.modules())


def _is_compiled(thing: Any) -> bool:
    names = ("_torchdynamo_orig_callable", "_orig_mod", "_compiled_call_impl")
    return any(getattr(thing, name, None) is not None for name in names)


_is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", lambda: False)  # New in torch 2.3.

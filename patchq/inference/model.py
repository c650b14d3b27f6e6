"""Call one of a user's models in eval mode, and restore its settings afterwards."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from patchq.adapter import Image, Subject
from patchq.isolation.object_graph import reachable


class Model:
    """A module or a function, with the modules that it holds."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._is_first_call = function, True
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
                "make the model call torch.nn.functional.dropout(..., training=True)."
            )
        with self._restoring:
            for module in self._modules:
                self._evaluate(module)
            yield

    def __call__(self, inputs: torch.Tensor) -> Any:
        if not self._is_first_call:
            return self._function(inputs)
        before = self._traces(inputs.device)
        with self._finding_modules():
            known, result = len(self._modules), self._function(inputs)
        self._is_first_call = False
        if self._traces(inputs.device, known) != before:
            self.warnings.append(
                "The model draws random numbers or updates its batch norm, though predict has asked for eval mode. "
                "If that is not meant, call eval() on it yourself, before you export or trace it."
            )
        return result

    def _parts(self, count: int | None = None) -> list[Module]:
        return [part for module in self._modules[:count] for part in module.modules()]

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
            if _has_dropout_on(module) or any(_updates_statistics(part) for part in module.modules()):
                self.warnings.append(
                    f"The model calls a {type(module).__name__} in training mode, which predict found only when it "
                    "was called. It is now in eval mode while predict runs, but others may be missed. Call eval() "
                    "on your modules first."
                )
            self._modules.append(module)
            self._evaluate(module)

        is_compiled = any(map(_is_compiled, [self._function, *self._parts()]))
        with contextlib.nullcontext() if is_compiled else register_module_forward_pre_hook(found):
            yield

    def _traces(self, device: torch.device, count: int | None = None) -> list[Any]:
        """Return what a call in training mode would change: the random generators, and batch norm's counters."""
        states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
        counters = [getattr(part, "num_batches_tracked", None) for part in self._parts(count)]
        return [one.tolist() for one in [*states, *counters] if isinstance(one, torch.Tensor) and not one.is_meta]


def _train(module: Module, mode: bool) -> bool:
    """Set a module's mode. Return False if it refuses, as one does that is exported or holds an exported part."""
    try:
        module.train(mode)
    except NotImplementedError:
        return False
    return True


def _has_dropout_on(module: Module) -> bool:
    return any(isinstance(part, _DropoutNd) and part.training and part.p > 0 for part in module.modules())


def _updates_statistics(module: Module) -> bool:
    return isinstance(module, _NormBase) and module.training and module.track_running_stats


def _is_compiled(thing: Any) -> bool:
    names = ("_torchdynamo_orig_callable", "_orig_mod", "_compiled_call_impl")
    return any(getattr(thing, name, None) is not None for name in names)


_is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", lambda: False)  # New in torch 2.3.

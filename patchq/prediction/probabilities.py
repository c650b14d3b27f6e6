"""Tell whether a model gives logits or probabilities.

Values between 0 and 1 prove nothing, since logits may be small. So such a model is called once more on a harsh input,
and the operations after its last layer are recorded. That also sees into a scripted, traced or exported model.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

Scale = Literal["logits", "probabilities", "unknown"]
"""What a model's values are. They are unknown if they stay between 0 and 1 without a sigmoid or a softmax."""

_LAYER = re.compile(r"conv(olution|_?transpose|\d)|linear$|^(add|b|badd)?b?mm$|matmul")
_PROBABILITY = re.compile(r"^_?(hard|safe_)?(sigmoid|softmax)|expit")
_BOUNDED = re.compile(r"exp_?$|tanh|erf|clamp|lift_fresh")  # The last one makes a tensor from a NumPy array.
_UNSEEN = frozenset({"lift_fresh"})


def scale_of(model: Callable[[torch.Tensor], Any], inputs: torch.Tensor, outputs: torch.Tensor) -> Scale:
    """Return the scale of a model that has given `outputs` for a batch like `inputs`."""
    if not _lies_in_unit(outputs):
        return "logits"
    harsh = 100 * torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(inputs)
    harsh *= max(1.0, min(100.0, float(inputs.abs().max())))
    eagerly = getattr(torch.compiler, "set_stance", contextlib.nullcontext)  # New in torch 2.6.
    try:
        with eagerly("force_eager"), _Endings(harsh) as endings:
            probed = model(harsh).as_subclass(torch.Tensor)
    except Exception:  # The model may check its input, or use an operation that cannot be recorded.
        return "unknown"
    if not _lies_in_unit(probed.nan_to_num(0)):
        return "logits"
    if any(map(_PROBABILITY.search, names := endings.of(probed))):
        return "probabilities"
    is_constant = bool((probed == probed[:1, :, :1, :1, :1]).all()) and torch.equal(probed, outputs)
    return "unknown" if any(map(_BOUNDED.search, names)) and not is_constant else "logits"


def _lies_in_unit(values: torch.Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1.001)).all())


class _Endings(TorchDispatchMode):
    """Records, for the memory of each tensor, the operations that have made it since the last layer."""

    def __init__(self, inputs: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names: dict[int, frozenset[str]] = {_address(inputs): frozenset()}

    def of(self, tensor: torch.Tensor) -> frozenset[str]:
        return self._names.get(_address(tensor), _UNSEEN)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        earlier = (self._names.get(_address(one), ()) for one in _tensors_in(args))
        # A list of numbers becomes a tensor in the same way as an array, but it is no image.
        names = frozenset() if _LAYER.search(name) else frozenset({name}).union(*earlier)
        for tensor in _tensors_in(result):
            self._names[_address(tensor)] = frozenset() if name in _UNSEEN and tensor.ndim < 3 else names
        return result


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [one for one in tree_flatten(value)[0] if isinstance(one, torch.Tensor)]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

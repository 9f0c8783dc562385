"""Corrects what `torch.export` would get wrong, while it runs the module."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_CELLS = {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}

torch.library.define(
    "nabla::recurrent",
    "(str cell, Tensor x, Tensor[] state, Tensor[] weights, bool has_biases, int layers, "
    "float dropout, bool training, bool bidirectional, bool batch_first) -> Tensor[]",
)


@torch.library.register_fake("nabla::recurrent")
def _recurrent(cell: str, x: Any, state: list[Any], *options: Any) -> list[Any]:
    width = state[0].shape[-1] * (1 + options[-2])
    return [x.new_empty(*x.shape[:2], width), *(s.new_empty(s.shape) for s in state)]


class Watcher(torch.overrides.TorchFunctionMode):
    """Sees each call of PyTorch before the tracer does.

    - A recurrent layer becomes one op of ours. PyTorch's own fixes the length of the sequence.
    - What is computed under `no_grad` is detached. PyTorch's decompositions forget such regions.
    - The tracer runs only the `forward` of an `autograd.Function`, so their names are noted.
    """

    def __init__(self) -> None:
        super().__init__()
        self.functions: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled:
            with torch._C.DisableTorchFunction():
                return func(*args)
        if func in _CELLS and isinstance(args[3], bool):  # not a packed sequence
            state = list(args[1]) if func is torch.lstm else [args[1]]
            result = tuple(torch.ops.nabla.recurrent(_CELLS[func], args[0], state, *args[2:]))
        else:
            result = func(*args, **(kwargs or {}))
        if torch.is_grad_enabled():
            return result
        if not torch._C._is_fwd_grad_enabled() and (name := _running_function()):
            self.functions.add(name)
            return result
        name = getattr(func, "__name__", "")
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            if isinstance(args[0], torch.Tensor) and args[0].requires_grad:
                raise NotImplementedError(
                    f"{name} changes a tensor that requires gradients, in place and under no_grad"
                )
        detached = lambda x: (
            x.detach() if x.is_floating_point() and (not args or x is not args[0]) else x
        )
        has_tensor = isinstance(result, torch.Tensor) or (
            isinstance(result, (tuple, list)) and any(isinstance(x, torch.Tensor) for x in result)
        )
        return tree_map_only(torch.Tensor, detached, result) if has_tensor else result


def _running_function() -> str | None:
    """The name of the `autograd.Function` whose `forward` is running."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not torch.autograd.Function.apply.__func__.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["cls"].__name__

"""Corrects what `torch.export` would get wrong, while it runs the module."""

from __future__ import annotations

import linecache
import os
import sys
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_map_only

from ...errors import PACKAGE

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, PACKAGE)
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
    - `x.data` becomes `x.detach()`, which the tracer can follow.
    - The tracer runs only the `forward` of an `autograd.Function`, so their names are noted.
    - Each node gets the user's line. The tracer knows only those in functions named `forward`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.functions: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled:
            with torch._C.DisableTorchFunction():
                return func(*args)
        if func == torch.Tensor.data.__get__:
            return args[0].detach()
        if func in _CELLS and isinstance(args[3], bool):  # not a packed sequence
            state = list(args[1]) if func is torch.lstm else [args[1]]
            result = tuple(torch.ops.nabla.recurrent(_CELLS[func], args[0], state, *args[2:]))
        else:
            result = func(*args, **(kwargs or {}))
        if not torch.is_grad_enabled():
            if not torch._C._is_fwd_grad_enabled() and (name := _running_function()):
                self.functions.add(name)
            else:
                result = _detached(getattr(func, "__name__", ""), args, result)
        _note_line()
        return result


def _detached(name: str, args: Any, result: Any) -> Any:
    first = args[0] if args else None
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        if getattr(first, "requires_grad", False):
            raise NotImplementedError(
                f"{name} changes a tensor that requires gradients, in place and under no_grad"
            )
    if not any(map(torch.is_tensor, result if isinstance(result, (tuple, list)) else [result])):
        return result
    return tree_map_only(torch.Tensor, lambda x: x if x is first else x.detach(), result)


def _note_line() -> None:
    """Gives the newest nodes the innermost line outside PyTorch, if the module has such a line."""
    frame: Any = sys._getframe()
    while frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
        if frame.f_code.co_name == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            return
    file, number = frame.f_code.co_filename, frame.f_lineno
    for node in reversed(mode.tracer.graph.nodes) if (mode := get_proxy_mode()) else ():
        if "custom" in node.meta or node.op == "placeholder":
            break
        text = linecache.getline(file, number).strip()
        node.meta["custom"] = {"line": f"{os.path.basename(file)}:{number} `{text}`"}


def _running_function() -> str | None:
    """The name of the `autograd.Function` whose `forward` is running."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not torch.autograd.Function.apply.__func__.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["cls"].__name__

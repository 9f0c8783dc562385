"""Corrects what `torch.export` would get wrong, while it runs the module."""

from __future__ import annotations

import linecache
import os
import sys
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves, tree_map_only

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
    - `x.data` becomes `x.detach()`, which the tracer can follow. A write to either changes the
      value of `x` and not its gradient, whereas the decompositions would differentiate it.
    - The tracer runs no hook on a tensor, nor an `autograd.Function`'s `backward`. Both are noted.
    - Each node gets the user's line. The tracer knows only those in functions named `forward`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ignored: set[str] = set()
        self.buffers: dict[str, Any] = {}  # the module's, as the tracer has replaced them
        # By its id: a detached tensor or a view of one, and the tensor that it was detached from.
        self.origins: dict[int, tuple[Any, Any]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled:
            with torch._C.DisableTorchFunction():
                return func(*args)
        if func == torch.Tensor.data.__set__:
            raise NotImplementedError("`x.data = y` cannot be traced; write `x.data.copy_(y)`")
        if func == torch.Tensor.data.__get__:
            func = torch.Tensor.detach
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        origin = self.origins.get(id(first), (None, None))[1]
        if func is torch.Tensor.register_hook:
            self.ignored.add("the hooks that `forward` puts on tensors")
        if _writes(name) and not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled():
            rest, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args[1:], kwargs))
            args = *args[:1], *rest
        if name == "detach_" and not args[0].is_leaf:
            result = args[0].copy_(args[0].detach().clone())
        elif origin is not None and _writes(name):
            sources = tree_leaves((args[1:], kwargs))
            is_state = any(origin is x for x in self.buffers.values())
            if not is_state and any(getattr(x, "requires_grad", False) for x in sources):
                raise NotImplementedError(
                    f"{name} gives a gradient to a detached tensor, which shares its memory with "
                    "another; write to `x.detach().clone()`"
                )
            result = _unseen_write(origin, func, args, kwargs or {})
        elif func in _CELLS and isinstance(args[3], bool):  # not a packed sequence
            state = list(args[1]) if func is torch.lstm else [args[1]]
            result = tuple(torch.ops.nabla.recurrent(_CELLS[func], args[0], state, *args[2:]))
        else:
            result = func(*args, **(kwargs or {}))
        is_view = origin is not None and torch.is_tensor(result) and result._is_view()
        if not torch.is_grad_enabled():
            if not torch._C._is_fwd_grad_enabled() and (function := _running_function()):
                self.ignored.add(f"{function}.backward")
            else:
                result = _detached(name, first, result)
        if name == "detach" or is_view:
            self.origins[id(result)] = result, first if origin is None else origin
        _note_line()
        return result


def _writes(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__")
    return name == "__setitem__" or (in_place and name not in ("requires_grad_", "detach_"))


def _unseen_write(origin: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Writes to what was detached from `origin`, which keeps the gradient that it had."""
    if not origin.is_floating_point() or (origin.is_leaf and origin.requires_grad):
        return func(*args, **kwargs)  # `translate` refuses a write to a parameter
    before = origin.clone()
    rest, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args[1:], kwargs))
    result = func(args[0], *rest, **kwargs)
    origin.copy_(origin.detach() + torch.where(before.isfinite(), before - before.detach(), 0))
    return result


def _detached(name: str, first: Any, result: Any) -> Any:
    if _writes(name) and getattr(first, "requires_grad", False):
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

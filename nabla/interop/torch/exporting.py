"""Has `torch.export` trace a module, in each mode, and gathers the traces and the tensors."""

from __future__ import annotations

import contextlib
import inspect
import json
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.fx.experimental import _config
from torch.utils._pytree import tree_map

from ...errors import warn
from ...ops.creation import from_dlpack
from ...tensors.handle import is_array
from .graph import Graph, objection
from .module import Part, Recipe, TorchModule, by_name
from .structure import describe
from .translating import decomposed, dtype_name, fingerprint, translate
from .watching import Watcher


class _Flat(torch.nn.Module):
    """The module from a list of tensors to a list, so that export meets none of its classes."""

    def __init__(self, module: Any, call: Any) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, tensors: list[Any]) -> list[Any]:
        return self.call(self.module, tensors)


class _Tracer:
    """Traces a module on one example."""

    def __init__(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.kind, self.module = type(module).__name__, module
        parameters = inspect.signature(module.forward).parameters.values()
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        plain = (type(None), bool, int, float, str)
        self.defaults = {p.name: p.default for p in parameters if type(p.default) in plain}
        # Each array becomes a tensor of its own, since one may be given twice.
        self.args, self.kwargs = tree_map(_as_torch, (args, kwargs))
        given = by_name(self.kind, self.positional, self.defaults, self.args, self.kwargs)
        self.inputs: dict[str, Any] = {}
        self.arguments = {k: describe(x, k, torch.is_tensor, self.inputs) for k, x in given.items()}
        self.constants: list[np.ndarray] = []
        self.watcher = Watcher()
        self.seen: dict[str, Graph] = {}

    def modes(self, parts: dict[str, Any]) -> list[Any]:
        """The traces of the module as it is, in training, and in evaluation."""
        modes: list[Any] = [
            [sorted(name for name, x in parts.items() if x.training), self.graphs()]
        ]
        for word, mode in (("train", sorted(parts)), ("eval", [])):
            if mode != modes[0][0]:
                self.module.train(bool(mode))
                try:
                    modes.append([mode, self.graphs()])
                except (RuntimeError, NotImplementedError) as error:  # it matters only in that mode
                    modes.append([mode, f"{self.kind} cannot run after {word}(). {error}"])
        return modes

    def graphs(self) -> list[Graph]:
        """The example's trace, and another if that one tells a batch of one from a larger one."""
        tensors = list(self.inputs.values())
        graphs = [self.graph(tensors)]
        if tensors and tensors[0].ndim and (size := len(tensors[0])):
            rows = [0] if size > 1 else [0, 0]
            tensors = [x[rows] if x.shape[:1] == (size,) else x for x in tensors]
            if objection(graphs[0], [x.shape for x in tensors], list(self.inputs)):
                try:
                    graphs.append(self.graph(tensors))
                except (RuntimeError, NotImplementedError):
                    pass  # the first axis is not free, which a call with another size will report
        return graphs

    def graph(self, tensors: list[Any]) -> Graph:
        structures = []

        def call(module: Any, traced: list[Any]) -> list[Any]:
            # Cloned, so that a write to an input stays inside the module.
            new = {id(x): y.clone() for x, y in zip(self.inputs.values(), traced)}
            args, kwargs = tree_map(lambda x: new.get(id(x), x), (self.args, self.kwargs))
            leaves: dict[str, Any] = {}
            buffers = self.watcher.buffers = dict(module.named_buffers(remove_duplicate=False))
            with self.watcher:
                output = module(*args, **kwargs)
            structures.append(describe(output, "output", _is_traced, leaves))
            return _with_assignments(module, buffers, list(leaves.values()))

        free = [[torch.export.Dim.AUTO] * x.ndim for x in tensors]
        with _exporting(self.kind):
            flat = _Flat(self.module, call)
            program = torch.export.export(flat, (tensors,), dynamic_shapes=(free,))
        # Decomposing takes longer than tracing, and many modules are the same in both modes.
        if (key := fingerprint(program, self.constants)) not in self.seen:
            with _exporting(self.kind):
                programs = [program, decomposed(program)]
            self.seen[key] = translate(self.kind, programs, self.constants)
        return self.seen[key] | {"structure": structures[-1]}


def _with_assignments(module: Any, buffers: dict[str, Any], results: list[Any]) -> list[Any]:
    """Turns each `self.buffer = value` into a write in place. Export would drop it."""
    writes = []
    for path, old in buffers.items():
        owner, _, name = path.rpartition(".")
        part = module.get_submodule(owner)
        if (new := getattr(part, name, None)) is old:
            continue
        if new is not None and (new.dtype, new.shape) == (old.dtype, old.shape):
            writes.append((old, new.detach().clone()))
        elif name not in part._non_persistent_buffers_set:  # which would be a cache that grew
            raise NotImplementedError(f"the buffer {path} must keep its shape and dtype")
        part._buffers[name] = old
    results = [x.clone() if writes and torch.is_tensor(x) else x for x in results]
    for old, new in writes:
        old.copy_(new)
    return results


@contextlib.contextmanager
def _exporting(kind: str) -> Iterator[None]:
    # Without this setting, PyTorch assumes that no size is 0 or 1, and notes no condition.
    with _config.patch(backed_size_oblivious=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*(_flat_weights|LeafSpec|nabla::recurrent)")
        # A distribution checks its arguments with a branch on their values.
        unchecked = mock.patch.object(torch.distributions.Distribution, "_validate_args", False)
        try:
            with torch.inference_mode(False), torch.enable_grad(), unchecked:
                yield
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
            raise RuntimeError(
                f"from_torch: PyTorch could not export {kind} on this example. {reason}"
            ) from error


def _is_traced(x: Any) -> bool:
    return isinstance(x, (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))


def _as_torch(x: Any) -> Any:
    if torch.is_tensor(x):
        return x.detach().clone(memory_format=torch.contiguous_format)
    return torch.from_dlpack(from_dlpack(x)) if is_array(x) else x


@contextlib.contextmanager
def _borrowed(module: Any) -> Iterator[None]:
    """Undoes what tracing and `train()` do to the module.

    A copy would not do: closures and hooks would go on using the original's parameters.
    """
    parts, training = list(module.modules()), module.training
    holders = [vars(part) for part in parts]
    holders += [x for held in holders for x in held.values() if isinstance(x, (dict, list))]
    contents = [x.copy() for x in holders]
    flags = [(x, x.requires_grad) for x in module.parameters()]
    # Hugging Face's cache for generation is an object that only PyTorch can use.
    configs = [getattr(part, "config", None) for part in parts]
    caching: list[Any] = [x for x in configs if getattr(x, "use_cache", None) is True]
    try:
        for config in caching:
            config.use_cache = False
        yield
    finally:
        if module.training != training:
            module.train(training)
        for config in caching:
            config.use_cache = True
        for x, flag in flags:
            x.requires_grad = flag
        for holder, content in zip(holders, contents):
            holder.clear()
            (holder.update if isinstance(holder, dict) else holder.extend)(content)


def _mirrored(module: Any, part: Any, seen: dict[int, Any]) -> Any:
    """Gives `part` copies of the module's tensors and children. What is shared stays shared."""
    part.training = module.training
    for name, x in (module._parameters | module._buffers).items():
        if x is None:
            continue
        if id(x) not in seen:
            dtype_name(x.dtype)
            seen[id(x)] = from_dlpack(x.detach(), device="cpu")
        if name in module._parameters and x.is_floating_point():
            part.register_parameter(name, seen[id(x)])
            seen[id(x)].requires_grad = x.requires_grad
        else:
            part.register_buffer(name, seen[id(x)])
    for name, child in module._modules.items():
        if child is not None:
            if id(child) not in seen:
                seen[id(child)] = _mirrored(child, Part(type(child).__name__), seen)
            setattr(part, name, seen[id(child)])
    return part


def convert(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchModule:
    tracer = _Tracer(module, args, kwargs)
    result = _mirrored(module, TorchModule(tracer.kind), {})
    parts = dict(module.named_modules(remove_duplicate=False))
    with _borrowed(module):
        modes = tracer.modes(parts)
    ignored = sorted(tracer.watcher.ignored)
    ignored += [
        f"the backward hooks of {name or tracer.kind}"
        for name, x in parts.items()
        if x._backward_hooks or x._backward_pre_hooks
    ]
    ignored += [
        f"the hooks of {name}" for name, x in module.named_parameters() if x._backward_hooks
    ]
    if ignored:
        warn(
            f"from_torch: gradients will be those of the forward code, without "
            f"{', '.join(ignored)}. To keep a backward rule, use "
            "`torch.library.custom_op` and `nb.torch_rule`."
        )
    buffers = dict(module.named_buffers(remove_duplicate=False))
    tensors = dict(module.named_parameters(remove_duplicate=False)) | buffers
    data = {
        "name": tracer.kind,
        "positional": tracer.positional,
        "defaults": tracer.defaults,
        "arguments": tracer.arguments,
        "inputs": [[name, dtype_name(x.dtype), list(x.shape)] for name, x in tracer.inputs.items()],
        "state": {name: [dtype_name(x.dtype), list(x.shape)] for name, x in tensors.items()},
        "buffers": list(buffers),
        "unsaved": [
            f"{path}.{name}".lstrip(".")
            for path, part in parts.items()
            for name in sorted(part._non_persistent_buffers_set)
            if part._buffers.get(name) is not None
        ],
        "modes": modes,
    }
    result._recipe = Recipe(json.dumps(data), tracer.constants)
    return result

"""The converted module: PyTorch's tree of tensors, and the traces that compute with them."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...errors import FormatError
from ...ir.types import BY_NAME
from ...nn.module import Module, Unmatched
from ...ops.creation import asarray
from ...tensors.handle import ArrayLike, assign, is_array, is_tensor, tensor_of, unwrap
from ...tensors.scope import scopes
from ...tensors.tensor import Tensor
from ...tracebacks import entry_point
from .graph import Graph, objection, run
from .structure import build, collect, is_same_constant

VERSION = 1


class Recipe:
    """All that conversion learned. It never changes, and equals its copies.

    name        the PyTorch class's
    positional  the names of `forward`'s positional parameters, and `defaults` their plain defaults
    arguments   the description of each of the example's arguments; see structure.py
    inputs      the name of each tensor among those
    state       [dtype, shape] of each parameter and buffer, under each of its names
    unsaved     the names of the buffers that are not persistent
    modes       [names of the modules in training, graphs or why there are none]; see graph.py
    """

    def __init__(self, text: str, constants: list[np.ndarray]) -> None:
        self.text, self.constants = text, constants
        self.data: dict[str, Any] = json.loads(text)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Recipe)
            and self.text == other.text
            and [x.tobytes() for x in self.constants] == [x.tobytes() for x in other.constants]
        )

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"<the trace of a {self.data['name']}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (VERSION, self.text, self.constants)


def _restored(version: int, *fields: Any) -> Recipe:
    if version != VERSION:
        raise FormatError(
            f"this module from PyTorch was stored in format {version}, but this Nabla reads "
            f"format {VERSION}. Upgrade Nabla, or convert the module again."
        )
    return Recipe(*fields)


class Part(Module):
    """Stands where a PyTorch submodule stood, and holds its tensors."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __getitem__(self, key: int | str) -> Any:
        """A child, as of a `Sequential`, a `ModuleList` or a `ModuleDict`."""
        items = {k: x for k, x in vars(self).items() if isinstance(x, Module) or is_tensor(x)}
        return items[key] if isinstance(key, str) else list(items.values())[key]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"this {self._kind} is part of a converted module, which runs only as a whole. "
            "To call it alone, convert it with `nb.from_torch`."
        )

    def extra_repr(self) -> str:
        shapes = [f"{name}={x.shape}" for name, x in vars(self).items() if is_tensor(x)]
        return ", ".join([self._kind, *shapes])

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """The parts and tensors below, under every name that each has."""
        for name, x in vars(self).items():
            if issubclass(type(x), Part):
                yield prefix + name, x
                yield from x._walk(f"{prefix}{name}.")
            elif is_tensor(x):
                yield prefix + name, x


class TorchModule(Part):
    """What `from_torch` gives."""

    _recipe: Recipe

    @entry_point
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        below = dict(self._walk())
        inputs = self._inputs(args, kwargs)
        graph = self._graph(below, inputs)
        for name, (dtype, shape) in self._recipe.data["state"].items():
            x = below.get(name)
            if x is None or x.dtype != BY_NAME[dtype] or list(x.shape) != shape:
                raise ValueError(
                    f"{self._kind}: {name} was converted as {dtype}{shape}, but is now "
                    f"{'gone' if x is None else x.type}. Change layers and dtypes in PyTorch, "
                    "and then convert."
                )
        scope = scopes.innermost
        for name, _ in graph["writes"]:
            if scope and scope is not scopes.capture and below[name]._born < scope.start:
                raise RuntimeError(
                    f"{self._kind} cannot update {name} in place under {scope.name}. Write "
                    "`out, model = model.apply(x)` and return that model too (for grad, with "
                    "has_aux=True), or call model.eval()."
                )
        # Steps get handles of their own, or a result that is a buffer would change along with it.
        state = {name: below[name].copy() for kind, name in graph["sources"] if kind == "state"}
        state |= {
            name: state[name].detach() for name in self._recipe.data["buffers"] if name in state
        }
        constants = [asarray(x, copy=False) for x in self._recipe.constants]
        results, writes = run(graph, inputs, state, constants)
        for name, value in writes.items():
            assign(below[name], unwrap(value.detach(), below[name].dtype))
        return build(graph["structure"], results)

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        data = self._recipe.data
        given = by_name(self._kind, data["positional"], data["defaults"], args, kwargs)
        if given.keys() != data["arguments"].keys():
            raise TypeError(
                f"{self._kind} was converted with the arguments {list(data['arguments'])}, but "
                f"got {list(given)}. Pass the same ones, or convert it with an example of these."
            )
        leaves: dict[int, Any] = {}
        for name, description in data["arguments"].items():
            collect(description, given[name], name, leaves)
        inputs = []
        for i, (name, dtype, shape) in enumerate(data["inputs"]):
            if not is_array(leaves[i]):
                raise TypeError(f"{self._kind}: {name} must be a tensor or an array")
            x, dtype = tensor_of(leaves[i]), BY_NAME[dtype]
            if x.dtype != dtype and not (x.dtype.kind in "iu" and np.can_cast(x.dtype, dtype)):
                raise TypeError(
                    f"{self._kind}: {name} is {x.dtype}, but the example's was {dtype}; "
                    "convert it with .astype(...)"
                )
            if x.ndim != len(shape):
                hint = f" Give one example, as under vmap, a batch axis: {name}[None]."
                raise ValueError(
                    f"{self._kind}: {name} has shape {x.shape}, but needs {len(shape)} axes like "
                    f"the example's {tuple(shape)}.{hint * (x.ndim == len(shape) - 1)}"
                )
            inputs.append(x.astype(dtype))
        return inputs

    def _graph(self, below: dict[str, Any], inputs: list[Tensor]) -> Graph:
        parts = [("", self), *below.items()]
        training = sorted(name for name, x in parts if not is_tensor(x) and x.training)
        graphs = next((g for mode, g in self._recipe.data["modes"] if mode == training), None)
        if graphs is None:
            raise RuntimeError(
                f"{self._kind}: some parts are in training and others are not. Call train() or "
                "eval() on the whole, or set this mixture in PyTorch and then convert."
            )
        if type(graphs) is str:
            raise RuntimeError(graphs)
        names, shapes = (
            [name for name, *_ in self._recipe.data["inputs"]],
            [x.shape for x in inputs],
        )
        for graph in graphs:
            if not objection(graph, shapes, names):
                return graph
        found = ", ".join(f"{name} has shape {shape}" for name, shape in zip(names, shapes))
        raise ValueError(
            f"{self._kind} was traced for {objection(graphs[0], shapes, names)}, but {found}. "
            "If PyTorch takes these shapes, convert the module with an example of them."
        )

    def state_dict(self) -> OrderedDict[str, Tensor]:
        """With PyTorch's keys: a tied weight has each of its names, and a buffer that is not
        persistent has none."""
        unsaved = self._recipe.data["unsaved"]
        return OrderedDict(
            (name, x.detach()) for name, x in self._walk() if is_tensor(x) and name not in unsaved
        )

    def load_state_dict(
        self, state_dict: Mapping[str, ArrayLike], strict: bool = True
    ) -> Unmatched:
        """Takes a state dict of this module or of PyTorch's. One name of a tied weight will do."""
        unsaved = self._recipe.data["unsaved"]
        kept = {name: x for name, x in self._walk() if name in unsaved}
        return super().load_state_dict(kept | dict(state_dict), strict)


def by_name(
    kind: str, positional: list[str], defaults: dict[str, Any], args: Any, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """A call's arguments, but for those that have their defaults."""
    names = [*positional, *(f"args[{i}]" for i in range(len(args)))]
    given = dict(zip(names, args))
    if twice := given.keys() & kwargs.keys():
        raise TypeError(f"{kind} got two values for {min(twice)}")
    return {
        name: x
        for name, x in (given | kwargs).items()
        if name not in defaults or not is_same_constant(x, defaults[name])
    }

"""Runs one trace of a PyTorch module, which is a dict of plain data.

    inputs      [dtype, sizes] of each tensor among the arguments; see sizes.py
    conditions  what the sizes must satisfy for the trace to be the module
    sources     ["input", number], ["state", name] or ["constant", number]: the first values
    steps       [op, args, needed, kwargs, type, line]: each gives the next value
    results     the leaves of `structure`
    writes      [name, value] for each buffer that the module changes

An argument is a constant, a list, {"value": number} or {"dtype": name}. `args` has all of the op's
positional arguments, of which those after the first `needed` have their defaults. `type` is
[dtype, sizes] for a tensor, {"each": types} for several, or None.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...ir.types import BY_NAME
from ...ops.creation import asarray
from ...tensors.tensor import Tensor
from .rules import bound
from .rules.channels import remembering
from .sizes import evaluate, holds, spelled

Graph = dict[str, Any]


def _places(graph: Graph) -> dict[str, tuple[int, int]]:
    """The input and the axis from which each symbol is read."""
    sizes = [(i, a, n) for i, (_, shape) in enumerate(graph["inputs"]) for a, n in enumerate(shape)]
    return {n: (i, axis) for i, axis, n in reversed(sizes) if type(n) is str}


def _symbols(graph: Graph, shapes: Sequence[Any]) -> dict[str, Any]:
    return {symbol: shapes[i][axis] for symbol, (i, axis) in _places(graph).items()}


def objection(graph: Graph, shapes: Sequence[Any], names: Sequence[str]) -> str | None:
    """A condition that inputs of these shapes, which have the right ranks, do not meet."""
    symbols = _symbols(graph, shapes)
    words = {s: f"{names[i]}.shape[{axis}]" for s, (i, axis) in _places(graph).items()}
    for name, shape, (_, sizes) in zip(names, shapes, graph["inputs"]):
        for axis, size in enumerate(sizes):
            if shape[axis] != evaluate(size, symbols):
                return f"{name}.shape[{axis}] == {spelled(size, words)}"
    return next((spelled(c, words) for c in graph["conditions"] if not holds(c, symbols)), None)


def _argument(x: Any, values: list[Any]) -> Any:
    if type(x) is dict:
        return values[x["value"]] if "value" in x else BY_NAME[x["dtype"]]
    return [_argument(item, values) for item in x] if type(x) is list else x


def _conformed(result: Any, type_: Any, symbols: dict[str, Any]) -> Any:
    """The result in PyTorch's dtype. Its shape must be the one that later steps were traced for.

    That catches what PyTorch sets no condition on, as when `squeeze()` meets a batch of one.
    """
    if type_ is None:
        return result
    if type(type_) is dict:
        return [_conformed(x, t, symbols) for x, t in zip(result, type_["each"], strict=True)]
    result, sizes = asarray(result, BY_NAME[type_[0]]), type_[1]
    expected = tuple([n if n is None else evaluate(n, symbols) for n in sizes])
    if result.ndim != len(sizes) or any(
        n is not None and m != n for m, n in zip(result.shape, expected)
    ):
        raise ValueError(
            f"the result has shape {result.shape}, but the module was traced for {expected}. "
            "Convert it with an example of these sizes; if the op's rule is yours, check that."
        )
    return result


@remembering()
def run(graph: Graph, inputs: list[Tensor], state: Any, constants: Any) -> tuple[Any, Any]:
    """The results, and the new values of buffers by name."""
    symbols = _symbols(graph, [x.shape for x in inputs])
    stores = {"input": inputs, "state": state, "constant": constants}
    values = [stores[kind][key] for kind, key in graph["sources"]]
    for op, args, needed, kwargs, type_, line in graph["steps"]:
        rule = bound(op, len(args), needed, tuple(kwargs))
        if type(rule) is str:
            raise NotImplementedError(f"{rule}, at {line}. `nb.torch_rule` adds a rule.")
        options = {name: _argument(x, values) for name, x in kwargs.items()}
        if rule.takes_dtype:
            options["out_dtype"] = BY_NAME[type_[0]] if type(type_) is list else None
        try:
            result = rule.function(*_argument(args[: rule.count], values), **options)
            values.append(_conformed(result, type_, symbols))
        except (ValueError, IndexError, NotImplementedError) as error:
            if type(error) in (ValueError, IndexError, NotImplementedError):
                error.args = (f"{op}, at {line}: {error}",)
            raise
    writes = {name: _argument(x, values) for name, x in graph["writes"]}
    return _argument(graph["results"], values), writes

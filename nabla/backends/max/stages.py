"""The pieces of a Program that run outside the engine: a graph of MAX's ops, or a host call.

A Stage is a function `(bindings, args) -> results`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nabla.backends.max import devices
from nabla.backends.max.job import Job, Node, Recipe
from nabla.backends.max.runtime import Execute
from nabla.backends.max.sizes import Bindings
from nabla.errors import BackendError
from nabla.ir import CPU, ArrayType, Dim, Equation, Raw
from nabla.ir.specialize import substitute

Stage = Callable[[Bindings, Sequence[Raw]], list[Raw]]


class Stages:
    """Makes stages, and adds what they need to `job`. They can run once `graphs` is filled."""

    def __init__(self) -> None:
        self.job = Job()
        self.graphs: dict[str, Execute] = {}

    def outside(self, equation: Equation) -> Stage:
        return self.user_kernel(equation) if equation.primitive.user_kernel else on_host(equation)

    def graph(self, recipe: Recipe, outputs: list[Node]) -> Stage:
        name, graphs = self.job.add_graph(recipe.finish(outputs)), self.graphs
        places = [node.type.device for node in recipe.inputs]

        def run(bindings: Bindings, args: Sequence[Raw]) -> list[Raw]:
            buffers = graphs[name](list(map(devices.to_buffer, args, places)))
            return [_wrap(buffer, node.type) for buffer, node in zip(buffers, outputs)]

        return run

    def user_kernel(self, equation: Equation) -> Stage:
        params, types = equation.params, [v.type for v in equation.outputs]
        self.job.add_package(params["package"])
        device = types[0].device
        known = {n for a in equation.inputs for n in a.type.shape}
        for n in (n for t in types for n in t.shape):
            if isinstance(n, Dim) and n not in known:
                raise BackendError(
                    f"the kernel {params['name']!r} has a result with the dynamic size {n}, which "
                    "is not the size of any of its operands' axes"
                )
        # To MAX each dynamic size is a name of its own, since an input's cannot be an expression.
        names: dict[Dim, str] = {}

        def named(t: ArrayType) -> ArrayType:
            shape = (
                names.setdefault(n, f"d{len(names)}") if type(n) is Dim else n for n in t.shape
            )
            return ArrayType(tuple(shape), t.dtype, device)

        recipe, types = Recipe([named(a.type) for a in equation.inputs]), [*map(named, types)]
        parameters = dict(params["parameters"]) or None
        outs = recipe.add(types, "custom", params["name"], device, recipe.inputs, types, parameters)
        return self.graph(recipe, outs)


def on_host(equation: Equation) -> Stage:
    primitive = equation.primitive

    def run(bindings: Bindings, args: Sequence[Raw]) -> list[Raw]:
        params = {key: substitute(value, bindings) for key, value in equation.params.items()}
        with np.errstate(all="ignore"):
            out = primitive.eval(*map(devices.download, args), **params)
        return list(out) if primitive.multiple_results else [out]

    return run


def _wrap(buffer: Any, array_type: ArrayType) -> Raw:
    if array_type.device == CPU:
        return devices.from_buffer(buffer, array_type.dtype)
    return devices.MaxArray(buffer, array_type.with_shape(tuple(buffer.shape)))

"""Jacobians and Hessians: a derivative, batched over the rows of an identity matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, ParamSpec

from .. import primitives as p
from ..interpreters.batch import Axis, batch
from ..interpreters.core import instantiate
from ..interpreters.flags import cut
from ..interpreters.jvp import jvp
from ..interpreters.partial_eval import linearize
from ..interpreters.stage import FlatFunction
from ..interpreters.transpose import pull_back
from ..ir import ArrayType, Raw
from ..ops.handle import wrap
from .autodiff import Argnums, Differentiated
from .boundary import label, transformed
from .vmap import map_in_chunks

P = ParamSpec("P")


def _over_basis(
    fun: FlatFunction, types: Sequence[ArrayType], chunk_size: int | None, name: str
) -> tuple[list[Raw], list[bool], Axis]:
    """Applies `fun` to each unit vector of the space of these types; says which outputs vary."""
    starts = list(accumulate((t.size for t in types), initial=0))
    axis = Axis(starts[-1])
    if axis.size == 1:
        outs = list(fun(*(p.full(t.shape, 1, t.dtype) for t in types)))
        return outs, [False] * len(outs), axis

    def at_unit_vector(i: Raw) -> Sequence[Raw]:
        def part(type: ArrayType, start: Any) -> Raw:
            here = p.repeat(p.sub(i, p.size_value(start)), type.size)
            return p.reshaped(
                p.as_dtype(p.eq(here, p.iota(size=type.size)), type.dtype), type.shape
            )

        return fun(*map(part, types, starts))

    rows = [p.iota(size=axis.size)]
    if chunk_size is None:
        return *batch(at_unit_vector, axis, rows, [True]), axis
    return *map_in_chunks(at_unit_vector, rows, chunk_size, name), axis


def split_rows(x: Raw, types: Sequence[ArrayType], last: bool) -> list[Raw]:
    """Cuts the first axis into one block for each type, whose shape goes first or last."""
    blocks, rest = [], x.shape[1:]
    for type, start in zip(types, accumulate((t.size for t in types), initial=0)):
        block = p.slice_axis(x, 0, start, type.size)
        block = p.move_axis(block, 0, len(rest)) if last else block
        blocks.append(p.reshaped(block, rest + type.shape if last else type.shape + rest))
    return blocks


def assemble(flat: Differentiated, blocks: Sequence[Sequence[Raw]], aux: Sequence[Raw]) -> Any:
    """The output's structure, holding at each leaf the input's; `blocks` go by output, then input."""
    result = flat.outputs.fill(flat.inputs.fill(map(wrap, row)) for row in blocks)
    return (result, flat.aux.rebuild(aux)) if flat.has_aux else result


def jacfwd(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """The Jacobian by forward mode, one pass for each input element; best when it is tall.

    For each output and each input leaf, the block has the shape `output.shape + input.shape`.
    With `chunk_size`, only that many passes are in memory at a time.
    """
    name = label("jacfwd", fun)

    @transformed(fun)
    def jacobian(*args: P.args, **kwargs: P.kwargs) -> Any:
        flat = Differentiated(name, fun, args, kwargs, argnums, has_aux)

        def column(*tangents: Raw) -> list[Raw]:
            outs, douts = jvp(flat, flat.inputs.values, tangents, name)
            return [*map(instantiate, douts, flat.outputs.types), *outs[flat.count :]]

        outs, batched, axis = _over_basis(column, flat.inputs.types, chunk_size, name)
        columns, aux = cut(outs, flat.count)
        blocks = [split_rows(x, flat.inputs.types, True) for x in axis.spread(columns, batched)]
        return assemble(flat, blocks, aux)

    return jacobian


def jacrev(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """The Jacobian by reverse mode, one pass for each output element; best when it is wide.

    The result and `chunk_size` are as for `jacfwd`.
    """
    name = label("jacrev", fun)

    @transformed(fun)
    def jacobian(*args: P.args, **kwargs: P.kwargs) -> Any:
        flat = Differentiated(name, fun, args, kwargs, argnums, has_aux)
        linear = linearize(flat, flat.inputs.values, name)
        types, aux = flat.outputs.types, linear.outs[flat.count :]
        row = lambda *cotangents: pull_back(linear, [*cotangents, *[None] * len(aux)])
        outs, batched, axis = _over_basis(row, types, chunk_size, name)
        by_input = [split_rows(x, types, False) for x in axis.spread(outs, batched)]
        return assemble(flat, [[own[i] for own in by_input] for i in range(len(types))], aux)

    return jacobian


def hessian(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """The Hessian, as `jacfwd(jacrev(fun))`.

    For a pytree argument, `hessian(f)(params)["a"]["b"]` is the block of shape `a.shape + b.shape`.
    """
    return jacfwd(jacrev(fun, argnums, has_aux), argnums, has_aux, chunk_size=chunk_size)

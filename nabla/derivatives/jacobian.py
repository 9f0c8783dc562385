"""Jacobians and Hessians: a derivative, batched over the rows of an identity matrix.

While a Program is being staged, or if the matrix is large, there is time to look at the derivative
first. If it is sparse, a few sums of those rows are enough.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from .. import primitives as p
from ..interpreters.basics import instantiate
from ..interpreters.batch import Axis
from ..interpreters.core import state
from ..interpreters.flags import cut
from ..interpreters.jvp import jvp
from ..interpreters.partial_eval import linearize
from ..interpreters.stage import FlatFunction, StageTrace, stage
from ..interpreters.transpose import pull_back
from ..ir import ArrayType, Raw
from ..passes.marks import marked
from ..passes.notes import listener
from ..pytrees.ravel import starts_of
from ..tensors.handle import wrap
from ..transforms.autodiff import Argnums, Differentiated, require_holomorphic
from ..transforms.boundary import label, transformed
from .deferred import is_eager, stage_linear
from .matrix import LinearMap, dense_block, over_range, seed

P = ParamSpec("P")
MIN_PASSES = 32  # with fewer, looking for a pattern costs more than it can save
MIN_EAGER_PASSES = 400  # the same, where each call has to look again


def _blocks(
    fun: FlatFunction,
    types: Sequence[ArrayType],
    count: Callable[[], int],
    forward: bool,
    chunk_size: int | None,
    name: str,
) -> tuple[list[list[Raw]], list[Raw]]:
    """The matrix of `fun`, by its first `count()` outputs and then its inputs; and the rest.

    In each block the input's axes come last if `forward`, and otherwise first.
    """
    size = starts_of(types)[-1]
    is_staged = isinstance(state.dynamic, StageTrace)
    if type(size) is int and (
        size >= MIN_PASSES if is_staged else size >= MIN_EAGER_PASSES and is_eager()
    ):
        record = stage if is_staged else stage_linear
        fun = linear = LinearMap(*record(fun, types, name), count(), name)
        is_real = all(t.dtype.kind != "c" for t in (*types, *linear.out_types))
        if is_real and (plan := linear.cheaper_plan(once=not is_staged)):
            entries, rest = plan.evaluate(chunk_size)
            return [
                [
                    dense_block(e, out, t) if forward else dense_block(e.transposed(), t, out)
                    for e, t in zip(row, types)
                ]
                for row, out in zip(entries, linear.out_types)
            ], rest
        if forward and chunk_size is None and is_staged:
            chunk_size = linear.cache_chunk()
    if size == 1:
        outs = list(fun(*(p.full(t.shape, 1, t.dtype) for t in types)))
        batched = [False] * len(outs)
    else:
        outs, batched = over_range(lambda i: fun(*seed(i, types)), size, chunk_size, name)
    products, rest = cut(outs, count())
    return [_split_rows(x, types, forward) for x in Axis(size).spread(products, batched)], rest


def _split_rows(x: Raw, types: Sequence[ArrayType], last: bool) -> list[Raw]:
    """Cuts the first axis into one block for each type, whose shape goes first or last."""
    blocks, rest = [], x.shape[1:]
    for type, start in zip(types, starts_of(types)):
        block = p.slice_axis(x, 0, start, type.size)
        block = p.move_axis(block, 0, len(rest)) if last else block
        blocks.append(p.reshaped(block, rest + type.shape if last else type.shape + rest))
    return blocks


def _assemble(flat: Differentiated, blocks: Sequence[Sequence[Raw]], aux: Sequence[Raw]) -> Any:
    """The output's structure, with the input's at each leaf; `blocks` go by output, then input."""
    if listener.on:
        blocks = [[marked(x, f"matrix of {flat.name}", False) for x in row] for row in blocks]
    result = flat.outputs.fill(flat.inputs.fill(map(wrap, row)) for row in blocks)
    return (result, flat.aux.rebuild(aux)) if flat.has_aux else result


def push_forward(flat: Differentiated, primals: Sequence[Raw]) -> FlatFunction:
    """From the tangents of the inputs to those of the outputs, and then the auxiliary values."""

    def column(*tangents: Raw) -> list[Raw]:
        outs, douts = jvp(flat, primals, tangents, flat.name)
        return [*map(instantiate, douts, flat.outputs.types), *outs[flat.count :]]

    return column


def jacfwd(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """The Jacobian by forward mode, one pass for each input element; best when it is tall.

    For each output and each input leaf, the block has the shape `output.shape + input.shape`.
    With `chunk_size`, only that many passes are in memory at a time. A large sparse Jacobian
    takes only as many passes as its pattern needs. Complex inputs need `holomorphic=True`.
    """
    name = label("jacfwd", fun)

    @transformed(fun)
    def jacobian(*args: P.args, **kwargs: P.kwargs) -> Any:
        flat = Differentiated(name, fun, args, kwargs, argnums, has_aux, allow_int)
        column, types = push_forward(flat, flat.inputs.values), flat.inputs.types
        require_holomorphic(name, "input", types, holomorphic)
        blocks = _blocks(column, types, lambda: flat.count, True, chunk_size, name)
        if holomorphic:
            require_holomorphic(name, "output", flat.outputs.values, True)
        return _assemble(flat, *blocks)

    return jacobian


def jacrev(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """The Jacobian by reverse mode, one pass for each output element; best when it is wide.

    The result and `chunk_size` are as for `jacfwd`. Complex outputs need `holomorphic=True`.
    """
    name = label("jacrev", fun)

    @transformed(fun)
    def jacobian(*args: P.args, **kwargs: P.kwargs) -> Any:
        flat = Differentiated(name, fun, args, kwargs, argnums, has_aux, allow_int)
        linear = linearize(flat, flat.inputs.values, name)
        types, aux = flat.outputs.types, linear.outs[flat.count :]
        if holomorphic:
            require_holomorphic(name, "input", flat.inputs.values, True)
        require_holomorphic(name, "output", types, holomorphic)
        row = lambda *cotangents: pull_back(linear, [*cotangents, *[None] * len(aux)])
        by_input, _ = _blocks(row, types, lambda: len(flat.inputs.values), False, chunk_size, name)
        return _assemble(flat, [[own[i] for own in by_input] for i in range(len(types))], aux)

    return jacobian


def hessian(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """The Hessian, as `jacfwd(jacrev(fun))`.

    For a pytree argument, `hessian(f)(params)["a"]["b"]` is the block of shape `a.shape + b.shape`.
    """
    options = argnums, has_aux, holomorphic, allow_int
    return jacfwd(jacrev(fun, *options), *options, chunk_size=chunk_size)

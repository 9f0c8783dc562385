"""Collectives: primitives that combine the values of the `size` participants in `over`.

`over` is the name of an axis, to which a `vmap` gives the meaning, or a group of MPI ranks, which
`shard_map` puts in the name's place. Each participant's value is a variable of its own, so the
transpose of `psum` is `psum`. Result i of a collective depends on operand i alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..interpreters.basics import count_once  # noqa: F401
from ..interpreters.batch import Axis
from ..interpreters.core import Op
from ..interpreters.cotangents import Masked, is_linear, unmasked
from ..interpreters.flags import Flags, chosen, cut, merge, others
from ..interpreters.partial_eval import PartialTrace
from ..ir import ArrayType, Raw, Shape, Size
from ..ir.effects import Collective
from ..ir.primitive import Rule
from . import mpi
from . import shape as s
from .elementwise import BOOL, as_dtype, div, mul
from .indexing import gather
from .rules import replaced, require

Over = str | mpi.Group
Pairs = tuple[tuple[int, int], ...]

_DIMS = ("dim", "split", "concat")  # the parameters that name an axis of the operand


def _effect(over: Over, **_: Any) -> Collective:
    return Collective(over)


def _group(name: str, over: Over) -> mpi.Group:
    if isinstance(over, str):
        raise NameError(f"{name}: no vmap or shard_map that is running has an axis named {over!r}")
    return over


@dataclass(eq=False, repr=False)
class Exchange(Op):
    agrees: bool = False  # every participant gets the same results


def _linear(
    name: str, shape: Rule, eval: Rule, transposed: Rule, lanes: Any = None, **rules: Any
) -> Op:
    """A primitive that maps each of its operands linearly, and apart from the others.

    `lanes(x, batched, **params)` is its meaning under the `vmap` that it names, as a result and
    whether that is batched. `eval` and `transposed` take all the operands or cotangents at once.
    One that can `expand` involves no other participant.
    """

    def on(flags: Flags, xs: Sequence[Raw], **params: Any) -> list[Raw]:
        return list(op(*chosen(flags, xs), **params)) if any(flags) else []

    def jvp(primals: Sequence[Raw], tangents: Sequence[Raw], **params: Any) -> Any:
        given = [t is not None for t in tangents]
        return op(*primals, **params), merge(given, on(given, tangents, **params))

    def transpose(cts: Sequence[Raw], *xs: Any, **params: Any) -> list[Raw]:
        wanted = [ct is not None and is_linear(x) for ct, x in zip(cts, xs)]
        masked = [w and type(ct) is Masked and x.wants_mask for w, ct, x in zip(wanted, cts, xs)]
        sent = [*map(unmasked, chosen(wanted, cts))]
        sent += [as_dtype(ct.mask, ct.value.dtype) for ct in chosen(masked, cts)]
        results, counts = cut(transposed(*sent, **params) if sent else [], sum(wanted))
        pairs = zip(merge(wanted, results), merge(masked, counts))
        return [ct if n is None else Masked(ct, as_dtype(n, BOOL)) for ct, n in pairs]

    def partial_eval(trace: PartialTrace, xs: Sequence[Raw], **params: Any) -> list[Raw]:
        known = [not trace.owns(x) for x in xs]
        now = on(known, xs, **params)
        return merge(known, now, trace.record(op, others(known, xs), params))

    def batch(axis: Axis, xs: Sequence[Raw], batched: Flags, **params: Any) -> Any:
        if params["over"] == axis.name:
            require(params.pop("size") == axis.size, name, axis)
            del params["over"]
            results = [lanes(x, b, axis.size, **params) for x, b in zip(xs, batched)]
            return [x for x, _ in results], [b for _, b in results]
        if shifted := {key: params[key] + 1 for key in _DIMS if key in params}:
            return op(*axis.spread(xs, batched), **params | shifted), [True] * len(xs)
        return op(*xs, **params), batched

    op: Op = Exchange(
        name,
        lambda *xs, over, **params: [x.with_shape(shape(x.shape, **params)) for x in xs],
        lambda *xs, over, size, **params: eval(xs, _group(name, over), **params),
        jvp=jvp,
        transpose=transpose,
        partial_eval=partial_eval,
        batch=batch,
        multiple_results=True,
        host="expand" not in rules,
        effect=None if "expand" in rules else _effect,
        masking="own",
        separable=True,
        **rules,
    )
    return op


def _same(shape: Shape, **_: Any) -> Shape:
    return shape


def _joined(shape: Shape, size: Size, dim: int) -> Shape:
    require(0 <= dim < len(shape), "collective", shape, dim)
    return replaced(shape, dim, shape[dim] * size)


def _parted(shape: Shape, size: Size, dim: int) -> Shape:
    require(0 <= dim < len(shape) and shape[dim] % size == 0, "collective", shape, size, dim)
    return replaced(shape, dim, shape[dim] // size)


def _host_rows(x: Raw, group: mpi.Group, dim: int) -> Raw:
    n = mpi.size(group)
    return np.moveaxis(x.reshape(replaced(x.shape, dim, n, x.shape[dim] // n)), dim, 0)


def _host_join(rows: Raw, dim: int) -> Raw:
    return np.moveaxis(rows, 0, dim).reshape(_joined(rows.shape[1:], len(rows), dim))


def to_rows(x: Raw, n: Size, dim: int) -> Raw:
    """Cuts an axis into `n` blocks, which lie along a new first axis."""
    return s.move_axis(s.reshape(x, shape=replaced(x.shape, dim, n, x.shape[dim] // n)), dim, 0)


def from_rows(rows: Raw, dim: int) -> Raw:
    return s.reshape(s.move_axis(rows, 0, dim), shape=_joined(rows.shape[1:], rows.shape[0], dim))


def _spread(x: Raw, batched: bool, n: Size) -> Raw:
    return x if batched else s.repeat(x, n)


def _filled(x: Raw, n: Size) -> Raw:
    return s.leading(as_dtype(s.size_value(n), x.dtype), x.shape)


def times(x: Raw, n: Size) -> Raw:
    return mul(x, _filled(x, n))


def divided(x: Raw, n: Size) -> Raw:
    return div(x, _filled(x, n))


def _sum(x: Raw, batched: bool, n: Size) -> Raw:
    return s.reduce_sum(x, axes=(0,)) if batched else times(x, n)


def _gather_eval(xs: Sequence[Raw], group: mpi.Group, dim: int) -> list[Raw]:
    return [_host_join(mpi.all_gather(x, group), dim) for x in xs]


def _exchange_eval(xs: Sequence[Raw], group: mpi.Group, split: int, concat: int) -> list[Raw]:
    return [_host_join(mpi.all_to_all(_host_rows(x, group, split), group), concat) for x in xs]


def _exchange_lanes(x: Raw, batched: bool, n: Size, split: int, concat: int) -> tuple[Raw, bool]:
    rows = to_rows(_spread(x, batched, n), n, split + 1)  # destination, source, block
    return from_rows(s.move_axis(rows, 1, 0), concat + 1), True


def _permute_lanes(x: Raw, batched: bool, n: Size, pairs: Pairs) -> tuple[Raw, bool]:
    x, sources = _spread(x, batched, n), np.full(int(n), int(n), s.INDEX)
    for source, destination in pairs:
        sources[destination] = source
    if len(pairs) < n:
        x = s.concatenate(x, s.full((1, *x.shape[1:]), 0, x.dtype), axis=0)
    return gather(x, sources), True


psum: Op = _linear(
    "psum",
    _same,
    mpi.all_reduce,
    lambda *cts, **params: psum(*cts, **params),
    lambda x, batched, n: (_sum(x, batched, n), False),
    agrees=True,
)
# Joins the participants' values along `dim`.
all_gather: Op = _linear(
    "all_gather",
    _joined,
    _gather_eval,
    lambda *cts, **params: reduce_scatter(*cts, **params),
    lambda x, batched, n, dim: (from_rows(_spread(x, batched, n), dim), False),
    agrees=True,
)
# Participant i gets block i, along `dim`, of the sum.
reduce_scatter: Op = _linear(
    "reduce_scatter",
    _parted,
    lambda xs, group, dim: [mpi.reduce_scatter(_host_rows(x, group, dim), group) for x in xs],
    lambda *cts, **params: all_gather(*cts, **params),
    lambda x, batched, n, dim: (to_rows(_sum(x, batched, n), n, dim), True),
)
# Participant i gets everyone's block i along `split`, joined along `concat`.
all_to_all: Op = _linear(
    "all_to_all",
    lambda shape, size, split, concat: _joined(_parted(shape, size, split), size, concat),
    _exchange_eval,
    lambda *cts, split, concat, **params: all_to_all(*cts, split=concat, concat=split, **params),
    _exchange_lanes,
)
# Sends along (source, destination) `pairs`; a participant that is sent nothing gets zeros.
ppermute: Op = _linear(
    "ppermute",
    _same,
    lambda xs, group, pairs: [mpi.permute(x, group, pairs) for x in xs],
    lambda *cts, pairs, **params: ppermute(*cts, pairs=tuple((d, s) for s, d in pairs), **params),
    _permute_lanes,
)

axis_index: Op = Op(
    "axis_index",
    lambda over, size: [ArrayType((), s.INDEX)],
    lambda over, size: [np.array(mpi.index(_group("axis_index", over)), s.INDEX)],
    batch=lambda axis, xs, batched, over, size: ([s.iota(size=size)], [True]),
    multiple_results=True,
    host=True,
    effect=_effect,
)


def _identity(name: str, transposed: Rule) -> Op:
    eval, expand = lambda xs, group: list(xs), lambda *xs, **_: list(xs)
    return _linear(name, _same, eval, transposed, expand=expand)


# The edge of `shard_map` under MPI. Outside it the ranks hold copies of one variable, and inside
# each has its own. `enter` and `own_block` lead in; `leave` (for a value that the ranks agree on),
# `total` and `assemble` lead out.
enter: Op = _identity("enter", lambda *cts, **params: total(*cts, **params))
leave: Op = _identity(
    "leave", lambda *cts, over, size: [divided(x, size) for x in enter(*cts, over=over, size=size)]
)
total: Op = _linear("total", _same, mpi.all_reduce, enter, agrees=True)
own_block: Op = _linear(
    "own_block",
    _parted,
    lambda xs, group, dim: [_host_rows(x, group, dim)[mpi.index(group)] for x in xs],
    lambda *cts, **params: assemble(*cts, **params),
)
assemble: Op = _linear("assemble", _joined, _gather_eval, own_block, agrees=True)

"""`shard_map`: runs a function on every block of a mesh, in one process or on MPI ranks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .. import primitives as p
from ..interpreters.batch import Axis, batch
from ..interpreters.core import Trace, state
from ..interpreters.eval import eval_program
from ..interpreters.flags import chosen, merge, others
from ..interpreters.stage import FlatFunction, StageTrace, stage_closed
from ..ir import ArrayType, Program, Raw, is_inexact, type_of
from ..primitives import collectives as c
from ..primitives.shape import INDEX
from ..pytrees.flat import Flat
from ..pytrees.roles import seal
from ..pytrees.tree import broadcast_prefix, tree_flatten
from ..tensors.handle import as_shape, is_array, unwrap, wrap
from ..tensors.scope import Scope
from ..tensors.stream import LaneStream
from ..transforms.boundary import argument_paths, label, transformed
from .mesh import DeviceMesh, Layout, cutting
from .resolve import Resolver, Value
from .sharded import Sharded, is_sharded, local_part, spec_of, whole_array

_ROUNDING = 16  # how many units in the last place replicas may differ by, under `check_vma=False`


class _MeshAxis(Trace):
    """Binds a name while a block is staged. The staging trace is above it, and does the work."""

    def __init__(self, axis: Axis) -> None:
        super().__init__("shard_map")
        self.axis = axis


@contextlib.contextmanager
def _binding(mesh: DeviceMesh, name: str) -> Iterator[None]:
    outer = state.axes
    if any(isinstance(entry, _MeshAxis) for entry in outer.values()):
        raise ValueError(f"{name} is inside another shard_map; use one mesh with more axes")
    state.axes = outer | {a: _MeshAxis(Axis(n, a)) for a, n in zip(mesh.axis_names, mesh.shape)}
    try:
        yield
    finally:
        state.axes = outer


def _local(leaf: Any, mesh: DeviceMesh, spec: Any, what: str) -> tuple[Raw, Layout, ArrayType]:
    """The part of an argument that this process holds, its layout, and the type of a block."""
    layout = mesh._layout(spec, len(leaf.shape), what)
    block = mesh._block_shape(as_shape(what, leaf.shape), layout, what)
    if not is_sharded(leaf):
        x = local_part(unwrap(leaf), mesh, layout)
    elif (leaf.mesh, leaf._layout) == (mesh, layout):
        x = unwrap(leaf.local)
    else:
        raise ValueError(
            f"{what} is sharded as {leaf.spec} on {leaf.mesh}, but in_specs wants {spec} on "
            f"{mesh}; gather it with nb.unshard first"
        )
    return x, layout, type_of(x).with_shape(block)


def _rank(resolver: Resolver) -> Value:
    index = p.size_value(0)
    for name, size in zip(resolver.mesh.axis_names, resolver.mesh.shape):
        index = p.add(c.times(index, size), *c.axis_index(**resolver.over(name)))
    return Value(index, frozenset(resolver.mesh.axis_names))


def _verified(x: Raw, over: dict[str, Any], message: str) -> Raw:
    """The first rank's value, after a check at run time that the others have it too."""
    (rows,) = c.all_gather(p.reshape(x, shape=(1, *x.shape)), dim=0, **over)
    x = p.reshape(p.slice_axis(rows, 0, 0, 1), shape=x.shape)
    rows, first = p.stop_gradient(rows), p.repeat(p.stop_gradient(x), rows.shape[0])
    same = p.eq(rows, first)
    if is_inexact(x.dtype) and 0 not in x.shape:
        size, axes = p.absolute(first), tuple(range(len(rows.shape)))
        finite = p.select(p.lt(size, p.like(size, np.inf)), size, p.like(size, 0))
        scale = p.unreduce(p.reduce_max(finite, axes=axes), rows.shape, axes)
        slack = p.mul(scale, p.like(scale, _ROUNDING * float(ml_dtypes.finfo(x.dtype).eps)))
        same = p.or_(same, p.le(p.absolute(p.sub(rows, first)), slack))
        same = p.or_(same, p.and_(p.ne(rows, rows), p.ne(first, first)))
    p.check(
        same, p.leading(p.iota(size=rows.shape[0]), rows.shape), error="ValueError", message=message
    )
    return x


def _replicated(resolver: Resolver, out: Value, layout: Layout, what: str, static: bool) -> Raw:
    """An output, once it is sure to be the same along the axes that its spec leaves out."""
    x = out.raw
    for name in sorted(out.varying - cutting(layout)):
        claim = f"{what} has the spec {spec_of(layout)}, so it must be the same along {name!r}"
        remedy = f"Reduce it with psum or pmean, or name {name!r} in its spec"
        if static:
            raise ValueError(
                f"{claim}, but it may vary. {remedy}; if it cannot vary, check_vma=False checks "
                "the values instead."
            )
        message = f"{claim.replace('{}', '{ }')}, but position {{}} differs from 0. {remedy}."
        x = _verified(x, resolver.over(name), message)
    return x


def _stacking(mesh: DeviceMesh, layout: Layout) -> tuple[int, ...]:
    """With each axis cut in place, the order that brings the mesh axes to the front."""
    parts: list[str | None] = [part for names in layout for part in (*names, None)]
    front = [parts.index(name) for name in mesh.axis_names if name in parts]
    return (*front, *(i for i, part in enumerate(parts) if part is None))


def _stack_blocks(x: Raw, mesh: DeviceMesh, layout: Layout) -> Raw:
    if not any(layout):
        return x
    block = mesh._block_shape(x.shape, layout, "")
    shape = [
        n for names, size in zip(layout, block) for n in (*map(mesh.get_axis_size, names), size)
    ]
    return p.transpose(p.reshaped(x, shape), axes=_stacking(mesh, layout))


def _join_blocks(x: Raw, mesh: DeviceMesh, layout: Layout) -> Raw:
    if not any(layout):
        return x
    order = _stacking(mesh, layout)
    whole = mesh._whole_shape(x.shape[-len(layout) :], layout)
    return p.reshaped(p.transpose(x, axes=tuple(map(order.index, range(len(order))))), whole)


def _simulate(
    program: Program, mesh: DeviceMesh, xs: list[Raw], ins: list[Layout], outs: list[Layout]
) -> list[Raw]:
    """One named batch trace for each mesh axis."""

    def across(inner: FlatFunction, axis: Axis, *xs: Raw) -> list[Raw]:
        wanted = [axis.name in cutting(layout) for layout in outs]
        ys, batched = batch(inner, axis, xs, [axis.name in cutting(layout) for layout in ins])
        # Batching may give the axis to an output that is known to be replicated.
        return [
            p.reshape(p.slice_axis(y, 0, 0, 1), shape=y.shape[1:]) if b and not w else y
            for y, b, w in zip(axis.spread(ys, batched, wanted), batched, wanted)
        ]

    run: FlatFunction = lambda *xs: eval_program(program, xs)
    for axis in reversed([*map(Axis, mesh.shape, mesh.axis_names)]):
        run = functools.partial(across, run, axis)
    ys = run(*(_stack_blocks(x, mesh, layout) for x, layout in zip(xs, ins)))
    return [_join_blocks(y, mesh, layout) for y, layout in zip(ys, outs)]


def _cross(
    edge: Callable[..., Any], mesh: DeviceMesh, xs: list[Raw], layouts: list[Layout]
) -> list:
    """Takes values in or out, in one equation for those with the same replicas.

    The gradients of replicated arguments then travel together.
    """
    xs, cuts = list(xs), list(map(cutting, layouts))
    for own in dict.fromkeys(cuts):
        replicas = [name for name in mesh.axis_names if name not in own]
        flags = [other == own and is_inexact(x.dtype) for other, x in zip(cuts, xs)]
        if replicas and any(flags):
            crossed = edge(
                *chosen(flags, xs), over=mesh._group(replicas), size=mesh._count(replicas)
            )
            xs = merge(flags, crossed, others(flags, xs))
    return xs


def _distribute(
    program: Program, mesh: DeviceMesh, xs: list[Raw], ins: list[Layout], outs: list[Layout]
) -> list[Raw]:
    return _cross(c.leave, mesh, eval_program(program, _cross(c.enter, mesh, xs, ins)), outs)


def _stage_block(
    name: str, block: FlatFunction, types: Sequence[ArrayType], paths: Sequence[str]
) -> tuple[Program, list[Raw], bool]:
    """The Program, what it captured, and whether it takes the rank as a last input."""
    rank: list[Raw] = []

    def rank_input() -> Raw:
        rank[:] = rank or [trace.new_input(ArrayType((), INDEX))]
        return rank[0]

    with StageTrace(name) as trace, Scope(name, LaneStream(rank_input)):
        trace.input_names = lambda: paths
        program, captured = trace.finish(block(*map(trace.new_input, types)))
    return program.pruned(), captured, bool(rank)


def shard_map(
    f: Callable[..., Any] | None = None,
    mesh: DeviceMesh | None = None,
    in_specs: Any = None,
    out_specs: Any = None,
    *,
    check_vma: bool = True,
    keep_sharded: bool = False,
) -> Callable[..., Any]:
    """Calls `f` on each rank's block of the arguments, and joins the blocks of its result.

    `in_specs` and `out_specs` are a `P`, or pytrees of them that are prefixes of the arguments and
    the result. An argument is whole on every rank, or `Sharded`. Results are whole on every rank,
    or with `keep_sharded` those that their spec cuts are `Sharded`.

    An output must be the same along the mesh axes that its spec leaves out. That is proved when `f`
    is traced, or with `check_vma=False` checked on the values.

    Inside `f`, the gradient of a loss that is the same on all ranks is that loss's gradient. For a
    loss that varies, and always with `check_vma=False`, it is as under `vmap`: the gradient of the
    sum of the ranks' losses in this rank's own copy of the argument.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"shard_map takes (f, mesh, in_specs, out_specs), but the mesh is {mesh!r}")
    if in_specs is None or out_specs is None:
        raise TypeError("shard_map needs in_specs and out_specs; P() means whole on every rank")
    if f is None:
        specs = {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs}
        return functools.partial(shard_map, **specs, check_vma=check_vma, keep_sharded=keep_sharded)
    name, resolver = label("shard_map", f), Resolver(mesh, counts_once=check_vma)

    @transformed(f)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise TypeError(f"{name}: in_specs covers no keyword arguments, but got {[*kwargs]}")
        leaves, treedef = tree_flatten(args, is_sharded)
        specs = broadcast_prefix(in_specs, treedef, f"{name}: in_specs")
        paths, flags = argument_paths(f, treedef), [is_array(x) or is_sharded(x) for x in leaves]
        for spec, path in others(flags, zip(specs, paths)):
            mesh._layout(spec, 0, f"{name}: {path}, which is not an array,")
        parts = [
            _local(leaf, mesh, spec, f"{name}: {path}")
            for leaf, spec, path in chosen(flags, zip(leaves, specs, paths))
        ]
        results: list[Flat] = []

        def block(*xs: Raw) -> list[Raw]:
            blocks = merge(flags, map(wrap, xs), others(flags, leaves))
            seal(treedef, blocks)
            results.append(Flat(f(*treedef.unflatten(blocks))))
            return results[0].values

        def resolved(*xs: Raw) -> list[Raw]:
            values = [*map(Value, xs, map(cutting, ins)), *([_rank(resolver)] if draws else [])]
            triples = zip(resolver.replay(staged, values), outs, titles)
            return [_replicated(resolver, *triple, check_vma) for triple in triples]

        with _binding(mesh, name):
            types = [t for _, _, t in parts]
            staged, captured, draws = _stage_block(name, block, types, chosen(flags, paths))
            out, titles = results[0], results[0].paths(f"{name}: the output")
            specs = broadcast_prefix(out_specs, out.treedef, f"{name}: out_specs")
            ranks = [len(x.shape) for x in out.values]
            outs = list(map(mesh._layout, chosen(out.selected, specs), ranks, titles))
            ins = [((),) * len(x.shape) for x in captured] + [layout for _, layout, _ in parts]
            program = resolver.fused(stage_closed(resolved, staged.in_types[: len(ins)]))
        run = _distribute if mesh.is_distributed else _simulate
        ys = run(program, mesh, captured + [x for x, _, _ in parts], ins, outs)
        items = [
            Sharded(wrap(y), mesh, spec_of(layout))
            if keep_sharded and any(layout)
            else wrap(whole_array(y, mesh, layout))
            for y, layout in zip(ys, outs)
        ]
        return out.fill(items, others(out.selected, out.leaves))

    return mapped

"""Vectorisation, all at once or in chunks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .. import primitives as p
from ..interpreters.batch import Axis, BatchTrace, BatchTracer, batch_program
from ..interpreters.eval import eval_program
from ..interpreters.flags import chosen, merge
from ..interpreters.stage import FlatFunction, stage, stage_closed
from ..ir import Raw, type_of
from ..pytrees.flat import Flat
from ..pytrees.roles import seal
from ..pytrees.tree import broadcast_prefix, tree_flatten
from ..tensors.handle import as_axis, as_size, is_array, unwrap, wrap
from ..tensors.scope import Scope
from ..tensors.stream import LaneStream
from .boundary import argument_paths, label, transformed


def map_in_chunks(
    fun: FlatFunction, args: Sequence[Raw], chunk_size: int, name: str
) -> tuple[list[Raw], list[bool]]:
    """Batches `fun` over the first axis of every argument, `chunk_size` rows at a time.

    Returns the outputs, and which of them have the axis.
    """
    if (chunk_size := as_size(name, chunk_size)) < 1:
        raise ValueError(f"{name}: chunk_size must be at least 1, but is {chunk_size}")
    program, captured = stage(fun, [type_of(x).with_shape(x.shape[1:]) for x in args], name)
    flags = [False] * len(captured) + [True] * len(args)
    size = int(args[0].shape[0])
    # The last chunk is never empty, so it can supply the outputs that are the same for all rows.
    steps = max(size - 1, 0) // chunk_size
    split = steps * chunk_size
    last, batched = batch_program(program, Axis(size - split), flags)

    def finish() -> list[Raw]:
        return eval_program(
            last, captured + [p.slice_axis(x, 0, split, size - split) for x in args]
        )

    if not steps:
        return finish(), batched
    whole, _ = batch_program(program, Axis(chunk_size), flags)
    body = stage_closed(lambda *xs: chosen(batched, eval_program(whole, xs)), whole.in_types)
    chunks = [
        p.reshape(p.slice_axis(x, 0, 0, split), shape=(steps, chunk_size, *x.shape[1:]))
        for x in args
    ]
    heads = p.scan(
        *captured, *chunks, body=body, consts=len(captured), carries=0, length=steps, reverse=False
    )
    return [
        p.concatenate(p.reshape(head, shape=(split, *tail.shape[1:])), tail, axis=0) if b else tail
        for head, tail, b in zip(merge(batched, heads), finish(), batched)
    ], batched


def _mapped(name: str, leaf: Any, axis: Any, path: Callable[[], str]) -> Raw:
    value = unwrap(leaf)
    if not -len(value.shape) <= as_size(f"{name}: in_axes", axis) < len(value.shape):
        raise ValueError(
            f"{name}: cannot map axis {axis} of {path()}, which has shape {value.shape}. Put None "
            "in in_axes for an argument that all examples share."
        )
    return p.move_axis(value, axis % len(value.shape), 0)


def vmap(
    fun: Callable[..., Any] | None = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: str | None = None,
    axis_size: int | None = None,
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Maps a function over an axis of its arguments, as a loop would, but all at once.

    `in_axes` and `out_axes` are an axis, None for a value that is not mapped, or a pytree of these
    that is a prefix of the arguments or the result. Keyword arguments are mapped over axis 0, and
    leaves that are not arrays are shared. `axis_name` names the axis for collectives. With
    `chunk_size`, only that many examples are in memory at a time.
    """
    if fun is None:
        options: dict[str, Any] = {
            "axis_name": axis_name,
            "axis_size": axis_size,
            "chunk_size": chunk_size,
        }
        return functools.partial(vmap, in_axes=in_axes, out_axes=out_axes, **options)
    name = label("vmap", fun)
    if axis_name is not None and (type(axis_name) is not str or chunk_size is not None):
        raise TypeError(f"{name}: axis_name must be a string, and cannot go with chunk_size")

    @transformed(fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, treedef = tree_flatten((args, kwargs))
        positional, keywords = treedef.children
        axes = broadcast_prefix(in_axes, positional, f"{name}: in_axes") + [0] * keywords.num_leaves
        flags = [axis is not None and is_array(leaf) for leaf, axis in zip(leaves, axes)]

        def paths() -> list[str]:
            return chosen(flags, argument_paths(fun, positional, keywords))

        values = [
            _mapped(name, leaf, axis, lambda i=i: paths()[i])  # type: ignore[misc]
            for i, (leaf, axis) in enumerate(chosen(flags, zip(leaves, axes)))
        ]
        sizes = [x.shape[0] for x in values] + (
            [] if axis_size is None else [as_size(name, axis_size)]
        )
        if not sizes:
            raise ValueError(f"{name}: no array argument is mapped; map one, or give axis_size")
        if len(set(sizes)) > 1 or sizes[0] < 0:
            found = {size: path for size, path in reversed([*zip(sizes, [*paths(), "axis_size"])])}
            listed = ", ".join(f"{path} has {size}" for size, path in reversed(found.items()))
            raise ValueError(f"{name}: the mapped axes must have one size, but {listed}")
        axis, results = Axis(sizes[0], axis_name), []

        def example(index: Callable[[], Raw], xs: Sequence[Raw]) -> list[Raw]:
            with Scope(name, LaneStream(index)):
                lanes = iter(xs)
                items = [wrap(next(lanes)) if f else x for x, f in zip(leaves, flags)]
                seal(treedef, items)
                a, k = treedef.unflatten(items)
                results.append(Flat(fun(*a, **k)))
            return results[0].values

        if chunk_size is None:
            with BatchTrace(axis, name) as trace:
                trace.input_names = paths
                index = lambda: BatchTracer(trace, p.iota(size=axis.size), -1)
                outs, batched = trace.unpack(
                    example(index, trace.pack(values, [True] * len(values)))
                )
        else:
            rows = [p.iota(size=axis.size), *values]
            outs, batched = map_in_chunks(
                lambda i, *xs: example(lambda: i, xs), rows, chunk_size, name
            )
        return _place(name, axis, results[0], outs, batched, out_axes)

    return mapped


def _place(
    name: str, axis: Axis, out: Flat, values: list[Raw], batched: list[bool], out_axes: Any
) -> Any:
    """The result, with the mapped axis where `out_axes` wants it."""
    places = chosen(out.selected, broadcast_prefix(out_axes, out.treedef, f"{name}: out_axes"))
    for i, (place, has_axis) in enumerate(zip(places, batched)):
        if place is not None:
            (value,) = axis.spread([values[i]], [has_axis])
            values[i] = p.move_axis(value, 0, as_axis(f"{name}: out_axes", place, len(value.shape)))
        elif has_axis:
            raise ValueError(
                f"{name}: out_axes is None for {out.paths('the output')[i]}, but it differs from "
                "example to example"
            )
    return out.rebuild(values)

"""Sums over a batch, a chunk of examples at a time.

`vmap` with `chunk_size` stacks what each chunk gives. Here each chunk is summed at once, so the
passes see a reduction, and nothing of the size of batch times result is ever built.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import primitives as p
from ..interpreters.eval import eval_program
from ..interpreters.flags import cut
from ..interpreters.stage import stage
from ..ir import ArrayType, Raw, Size
from ..pytrees.flat import Flat
from ..tensors.dtypes import DType
from ..tensors.handle import is_array, unwrap, wrap
from ..tensors.scope import Scope
from ..tensors.stream import LaneStream
from ..transforms.boundary import called
from ..transforms.control.loops import fori_loop
from ..transforms.vmap import vmap

_MOST_STEPS = 32  # over more chunks than this a total would drift in float32, so it is float64


def sum_over_examples(
    name: str,
    example: Callable[..., tuple[list[Any], Any]],
    mask: Any,
    batch: Sequence[Any],
    chunk_size: int | None,
) -> tuple[list[Any], Any]:
    """`example(mask, *batch)` gives a list of tensors to be summed, and a tree to be stacked.

    Its terms must be zero where its `mask`, which is None or one bool, is false.
    """

    over_batch = lambda fun: vmap(called(name)(fun))
    if chunk_size is not None:
        (size,) = over_batch(lambda mask, *batch: 0)(mask, *batch)._shape  # which checks the sizes
    if chunk_size is None or (type(size) is int and size <= chunk_size):
        terms, rest = over_batch(example)(mask, *batch)
        return [x.sum(0) for x in terms], rest
    data, results = Flat((mask, batch), is_array), []

    def chunk(rows: Raw) -> list[Raw]:
        """Rows past the end repeat the last example, masked."""
        last = p.repeat(p.size_value(size - 1), rows.shape[0])
        mask, batch = data.rebuild(p.gather(x, p.minimum(rows, last)) for x in data.values)
        is_real, stream = wrap(p.le(rows, last)), LaneStream(lambda: rows)

        def lane(row: Any, mask: Any, *batch: Any) -> Any:
            stream.index = lambda: unwrap(row)  # so that it draws what it would in one large vmap
            with Scope(name, stream):
                return example(mask, *batch)

        terms, rest = over_batch(lane)(
            wrap(rows), is_real if mask is None else is_real & mask, *batch
        )
        results.append(Flat(rest))
        return [unwrap(x.sum(0)) for x in terms] + results[0].values

    steps, width = _steps(size, int(chunk_size))
    program, captured = stage(chunk, [ArrayType((width,), DType.int64)], name)
    count = len(program.outputs) - len(results[0].values)
    summed, stacked = cut(program.out_types, count)
    is_long = type(steps) is not int or steps > _MOST_STEPS
    start = [
        p.full(t.shape, 0, np.promote_types(t.dtype, DType.float64) if is_long else t.dtype)
        for t in summed
    ]
    start += [p.full((size + width, *t.shape[1:]), 0, t.dtype) for t in stacked]

    def step(i: Any, carry: list[Any]) -> list[Any]:
        rows = unwrap(wrap(p.iota(size=width)) + i * width)
        pairs = zip(map(unwrap, carry), eval_program(program, [*captured, rows]))
        return [
            wrap(
                p.add(old, p.as_dtype(new, old.dtype))
                if k < count
                else p.scatter(old, rows, new, op="set")
            )
            for k, (old, new) in enumerate(pairs)
        ]

    totals, stacks = cut(fori_loop(0, steps, step, [*map(wrap, start)]), count)
    rest = results[0].rebuild(p.slice_axis(unwrap(x), 0, 0, size) for x in stacks)
    return [x.astype(t.dtype) for x, t in zip(totals, summed)], rest


def _steps(size: Size, chunk_size: int) -> tuple[Any, int]:
    """How many chunks to take, and of how many rows: 100 rows by at most 64 are two of 50."""
    if type(size) is not int:
        return (wrap(p.size_value(size)) + (chunk_size - 1)) // chunk_size, chunk_size
    steps = -(-size // chunk_size)
    return steps, -(-size // steps)

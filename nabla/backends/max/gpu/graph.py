"""Writes equations as ops of one MAX graph on one device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nabla.backends import settings
from nabla.backends.max.cpu import formulas
from nabla.backends.max.gpu import custom, elementwise
from nabla.backends.max.job import Job, Node, Recipe
from nabla.ir import CPU, ArrayType, Device, Dim, Equation, Shape, Size, is_float
from nabla.passes.cost import estimate
from nabla.primitives.shape import INDEX, accumulator

Axes = Sequence[int]
BOOL, INT32 = np.dtype(bool), np.dtype("int32")
_MOST_AXES = 8
_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "maximum",
    "reduce_min": "minimum",
}
_BUSY_THREADS = 1 << 16  # about as many as a large GPU runs at once
_SHORT_SUM = 64  # a thread adds up so many terms in about the time of a launch
_DYNAMIC_PARTS = 256  # the threads that share a sum of unknown length
# MAX's product takes seconds to compile for each shape, and gains by reusing what it has read. So
# it serves from this many multiplications on, if no side is shorter than this. Both are estimates.
_LARGE_PRODUCT, _WIDE_PRODUCT = 1 << 26, 16


def supports(equation: Equation) -> bool:
    """Whether a graph can hold the equation. The rest run on the host."""
    name, params = equation.primitive.name, equation.params
    types = [a.type for a in (*equation.inputs, *equation.outputs)]
    if any(0 in t.shape or len(t.shape) > _MOST_AXES for t in types):
        return False
    if name == "transfer":
        return params["device"] != CPU
    if name == "scatter":
        # MAX's scatter does not say which of several writes to one place wins.
        return params["op"] == "add" and types[0].dtype != BOOL
    if name == "dot":
        return types[0].dtype != BOOL
    if name == "special":
        return params["name"] in formulas.SPECIAL
    if name in formulas.NAMES:
        return not elementwise.needs_host(name, types[0].dtype)
    return name in RULES or name in _REDUCTIONS or name == "threefry"


def _parts(terms: Size, sums: Size) -> int:
    """How many threads share each of these sums, so that a few long ones keep the device busy."""
    may_be_long = type(terms) is Dim and type(sums) is not Dim
    most = _DYNAMIC_PARTS if may_be_long else -(-estimate(terms) // _SHORT_SUM)
    return max(min(most, _BUSY_THREADS // max(estimate(sums), 1)), 1)


class Graph:
    def __init__(self, job: Job, recipe: Recipe, device: Device) -> None:
        self.job, self.recipe, self.device = job, recipe, device

    def emit(self, equation: Equation, xs: list[Node]) -> list[Node]:
        name, params, out = equation.primitive.name, equation.params, equation.outputs[0].type
        if name == "threefry":
            return [self.apply(name, out.dtype, *xs, word=word) for word in range(2)]
        if name in formulas.NAMES:
            return [self.apply(name, out.dtype, *xs, **params)]
        if name == "special":
            return [self.apply(params["name"], out.dtype, *xs)]
        if name in _REDUCTIONS:
            return [self.reduce(_REDUCTIONS[name], xs[0], **params)]
        return [RULES[name](self, *xs, **params)]

    def op(self, function: str, shape: Shape, kind: np.dtype, *args: Any, **kwargs: Any) -> Node:
        out = ArrayType(tuple(shape), kind, self.device)
        (node,) = self.recipe.add([out], function, *args, **kwargs)
        if any(type(n) is Dim for n in shape):
            # MAX does not see that its own spelling of a size equals ours.
            (node,) = self.recipe.add([out], "rebind", node, shape)
        return node

    def launch(
        self,
        element: str,
        out: tuple[Shape, np.dtype],
        xs: Sequence[Node],
        sizes: Sequence[str | int] = (),
        definition: str = "",
    ) -> Node:
        """One of our own ops; see `custom.method`."""
        result = ArrayType(*out, self.device)
        source = definition + custom.method(element, [result, *(x.type for x in xs)], sizes)
        return self.op("custom", *out, self.job.add_custom_op(source), self.device, xs, [result])

    def constant(self, value: Any) -> Node:
        array = np.asarray(value)
        # DLPack, which carries a constant to MAX, has no bfloat16.
        wide = array.astype(accumulator(array.dtype)).reshape(-1)
        node = self.op("constant", wide.shape, wide.dtype, wide, device=self.device)
        return self.reshape(self.cast(node, array.dtype), array.shape)

    def like(self, x: Node, value: Any) -> Node:
        return self.broadcast(self.constant(np.array(value, x.type.dtype)), x.type.shape, ())

    def cast(self, x: Node, dtype: np.dtype) -> Node:
        return x if x.type.dtype == dtype else self.op("cast", x.type.shape, dtype, x, dtype)

    def widened(self, x: Node) -> Node:
        """In at least 32 bits, as an atomic sum needs."""
        dtype = accumulator(x.type.dtype)
        return self.cast(x, dtype if dtype.itemsize >= 4 else INT32)

    def apply(self, name: str, result: np.dtype, *xs: Node, **params: Any) -> Node:
        shape, dtype, _ = xs[0].type
        if name in ("eq", "le") and dtype != BOOL:
            holds = self.op("equal" if name == "eq" else "greater_equal", shape, BOOL, *xs[::-1])
            if not is_float(dtype):
                return holds
            # MAX takes `x == x` and `x <= x` to be true, even of NaN.
            return self.apply("and", BOOL, holds, self.apply("not", BOOL, self.is_nan(xs[0])))
        if function := elementwise.builtin(name, dtype):
            return self.op(function, shape, result, *xs)
        if name == "select":
            return self.op("where", shape, result, *xs)
        if name == "convert" and (is_float(result) or not is_float(dtype)) and result != BOOL:
            return self.cast(xs[0], result)
        if name == "lt" and dtype != BOOL:
            return self.op("greater", shape, BOOL, *xs[::-1])
        if name == "ne" and dtype != BOOL:
            return self.apply("not", BOOL, self.apply("eq", BOOL, *xs))
        if name in ("maximum", "minimum") and dtype != BOOL:
            wins = self.apply("lt", BOOL, *(xs[::-1] if name == "maximum" else xs))
            if is_float(dtype):
                wins = self.apply("or", BOOL, wins, self.is_nan(xs[0]))
            return self.apply("select", result, wins, *xs)
        source = elementwise.element(name, result, [x.type.dtype for x in xs], **params)
        flat = (math.prod(shape),)
        operands = [self.reshape(x, flat) for x in xs]
        return self.reshape(
            self.launch("Self.element", (flat, result), operands, (), source), shape
        )

    def is_nan(self, x: Node) -> Node:
        return self.op("is_nan", x.type.shape, BOOL, x)

    def reshape(self, x: Node, shape: Shape) -> Node:
        return (
            x if x.type.shape == tuple(shape) else self.op("reshape", shape, x.type.dtype, x, shape)
        )

    def transpose(self, x: Node, axes: Axes) -> Node:
        if list(axes) == sorted(axes):
            return x
        return self.op("permute", tuple(x.type.shape[i] for i in axes), x.type.dtype, x, axes)

    def broadcast(self, x: Node, shape: Shape, axes: Axes) -> Node:
        x = self.reshape(x, tuple(n if i in axes else 1 for i, n in enumerate(shape)))
        return (
            x if x.type.shape == shape else self.op("broadcast_to", shape, x.type.dtype, x, shape)
        )

    def dim_value(self, size: Size) -> Node:
        if type(size) is not Dim:
            return self.constant(np.int64(size))
        (sizes,) = self.recipe.add([ArrayType((1,), INDEX, CPU)], "shape_to_tensor", [size])
        return self.reshape(self.op("transfer_to", (1,), INDEX, sizes, self.device), ())

    def iota(self, size: Size) -> Node:
        return self.op("range", (size,), INDEX, 0, size, 1, size, dtype=INDEX, device=self.device)

    def ramp(self, start: Size, count: Size, step: int) -> Node:
        """start, start + step, and so on."""
        index = self.iota(count)
        scaled = self.apply("mul", INDEX, index, self.like(index, step))
        return self.apply("add", INDEX, scaled, self.broadcast(self.dim_value(start), (count,), ()))

    def rows(self, x: Node, axis: int) -> Node:
        """With the axes before `axis` merged, and those after it."""
        shape = x.type.shape
        return self.reshape(x, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))

    def take(self, x: Node, index: Node, axis: int) -> Node:
        """MAX 26.7's compiler crashes on two of its own gathers that each feed two results."""
        (m,), (shape, dtype, _), rows = index.type.shape, x.type, self.rows(x, axis)
        outer, _, inner = rows.type.shape
        out, sizes = ((outer, m, inner), dtype), ["x0.1", "x0.2", "out.1"]
        taken = self.launch(f"take[DType.{dtype.name}]", out, [rows, index], sizes)
        return self.reshape(taken, (*shape[:axis], m, *shape[axis + 1 :]))

    def slice(self, x: Node, start: Shape, shape: Shape, step: Axes) -> Node:
        for axis, (first, count, stride) in enumerate(zip(start, shape, step)):
            before = x.type.shape
            if count == before[axis]:
                continue
            if stride == 1 and not any(type(n) is Dim for n in (first, count, before[axis])):
                region = [slice(None)] * axis + [slice(first, first + count)]
                after = (*before[:axis], count, *before[axis + 1 :])
                x = self.op("slice_tensor", after, x.type.dtype, x, region)
            else:
                x = self.take(x, self.ramp(first, count, stride), axis)
        return x

    def flip(self, x: Node, axes: Axes) -> Node:
        for axis in axes:
            x = self.take(x, self.ramp(x.type.shape[axis] - 1, x.type.shape[axis], -1), axis)
        return x

    def concatenate(self, *xs: Node, axis: int) -> Node:
        shape, length = xs[0].type.shape, sum(x.type.shape[axis] for x in xs)
        shape = (*shape[:axis], length, *shape[axis + 1 :])
        return self.op("concat", shape, xs[0].type.dtype, xs, axis) if len(xs) > 1 else xs[0]

    def pad(self, x: Node, start: Shape, shape: Shape, step: Axes) -> Node:
        zero = self.constant(np.zeros((), x.type.dtype))

        def among_zeros(x: Node, axis: int, low: Size, high: Size) -> Node:
            shape = x.type.shape
            zeros = lambda n: [self.broadcast(zero, (*shape[:axis], n, *shape[axis + 1 :]), ())]
            parts = [*(zeros(low) if low != 0 else []), x, *(zeros(high) if high != 0 else [])]
            return self.concatenate(*parts, axis=axis)

        for axis, (first, length, stride) in enumerate(zip(start, shape, step)):
            lead, count, rest = x.type.shape[:axis], x.type.shape[axis], x.type.shape[axis + 1 :]
            if stride > 1:
                x = among_zeros(self.reshape(x, (*lead, count, 1, *rest)), axis + 1, 0, stride - 1)
                x = self.reshape(x, (*lead, count * stride, *rest))
                count = (count - 1) * stride + 1
                x = self.slice(x, (0,) * len(shape), (*lead, count, *rest), (1,) * len(shape))
            x = among_zeros(x, axis, first, length - first - count)
        return x

    def windows(self, x: Node, axis: int, size: int, stride: int, dilation: int) -> Node:
        (shape, dtype, _), rows = x.type, self.rows(x, axis)
        outer, length, inner = rows.type.shape
        count = (length - (size - 1) * dilation - 1) // stride + 1
        out = (outer, count, size, inner), dtype
        sizes: list[str | int] = ["x0.1", "out.1", "out.2", "out.3", stride, dilation]
        taken = self.launch(f"windows[DType.{dtype.name}]", out, [rows], sizes)
        return self.reshape(taken, (*shape[:axis], count, size, *shape[axis + 1 :]))

    def overlap_add(self, x: Node, axis: int, length: Size, stride: int, dilation: int) -> Node:
        lead, (count, size, *rest) = x.type.shape[:axis], x.type.shape[axis:]
        outer, inner = math.prod(lead), math.prod(rest)
        wide = self.widened(self.reshape(x, (outer, count, size, inner)))
        out = (outer, length, inner), wide.type.dtype
        sizes: list[str | int] = ["out.1", "x0.1", "x0.2", "x0.3", stride, dilation]
        sums = self.launch(f"overlap_add[DType.{out[1].name}]", out, [wide], sizes)
        return self.apply("convert", x.type.dtype, self.reshape(sums, (*lead, length, *rest)))

    def flat_index(self, x: Node, index: Node) -> tuple[Node, Node]:
        """`x` as a matrix, and the row of it that each index means."""
        axis = len(index.type.shape) - 1
        (outer, n, inner), m = self.rows(x, axis).type.shape, index.type.shape[axis]
        starts = self.broadcast(self.iota(outer), (outer, m), (0,))
        starts = self.apply("mul", INDEX, starts, self.broadcast(self.dim_value(n), (outer, m), ()))
        rows = self.apply("add", INDEX, starts, self.reshape(index, (outer, m)))
        return self.reshape(x, (outer * n, inner)), self.reshape(rows, (outer * m,))

    def gather(self, x: Node, index: Node) -> Node:
        shape = index.type.shape + x.type.shape[len(index.type.shape) :]
        return self.reshape(self.take(*self.flat_index(x, index), 0), shape)

    def scatter(self, x: Node, index: Node, updates: Node, op: str) -> Node:
        matrix, rows = self.flat_index(self.widened(x), index)
        (count,), (shape, dtype, _) = rows.type.shape, matrix.type
        updates, rows = self.reshape(updates, (count, shape[1])), self.reshape(rows, (count, 1))
        sums = self.op("scatter_nd_add", shape, dtype, matrix, self.widened(updates), rows)
        return self.cast(self.reshape(sums, x.type.shape), x.type.dtype)

    def reduce(self, function: str, x: Node, axes: Axes) -> Node:
        total, shape = self.widened(x), [*x.type.shape]
        for is_reduced, group in itertools.groupby(range(len(shape)), axes.__contains__):
            first, *_, last = [*group] * 2
            if is_reduced:
                pieces = shape[:first], shape[first : last + 1], shape[last + 1 :]
                total = self.fold(function, self.reshape(total, tuple(map(math.prod, pieces))))
                shape[first : last + 1] = [1] * len(pieces[1])
        kept = tuple(n for i, n in enumerate(shape) if i not in axes)
        return self.apply("convert", x.type.dtype, self.reshape(total, kept))

    def fold(self, function: str, x: Node) -> Node:
        """Reduces the middle one of three axes to a size of 1."""
        (outer, n, inner), dtype, _ = x.type
        if n == 1:
            return x
        element = f'reduction["{function}", DType.{dtype.name}]'
        out = (outer, _parts(n, outer * inner), inner), dtype
        return self.fold(function, self.launch(element, out, [x], ["x0.1", "x0.2", "out.1"]))

    def position(self, function: str, x: Node, axis: int) -> Node:
        shape = x.type.shape
        kept = [i for i in range(len(shape)) if i != axis]
        best = self.broadcast(self.reduce(function, x, (axis,)), shape, kept)
        hits = self.apply("eq", BOOL, x, best)
        if is_float(x.type.dtype):
            hits = self.apply("or", BOOL, hits, self.is_nan(x))
        index = self.broadcast(self.iota(shape[axis]), shape, (axis,))
        index = self.apply("select", INDEX, hits, index, self.like(index, np.iinfo(INDEX).max))
        return self.reduce("minimum", index, (axis,))

    def cumsum(self, x: Node, axis: int, reverse: bool) -> Node:
        rows = self.widened(self.rows(x, axis))
        sums = self.op("cumsum", *rows.type[:2], rows, 1, reverse=reverse)
        return self.apply("convert", x.type.dtype, self.reshape(sums, x.type.shape))

    def dot(self, x: Node, y: Node, labels: Sequence[Axes]) -> Node:
        left, right, result = labels
        sizes = dict(zip([*left, *right], x.type.shape + y.type.shape))
        batch = [k for k in result if k in left and k in right]
        rows, columns = ([k for k in result if k not in other] for other in (right, left))
        summed = [k for k in left if k not in result]

        count, m, n, depth = (
            math.prod(sizes[k] for k in group) for group in (batch, rows, columns, summed)
        )

        def matrices(operand: Node, names: Axes, *groups: Axes) -> Node:
            axes = [names.index(k) for group in groups for k in group]
            merged = tuple(math.prod(sizes[k] for k in group) for group in groups)
            return self.reshape(self.transpose(operand, axes), merged)

        is_large = estimate(count * m * n * depth) >= _LARGE_PRODUCT
        is_wide = min(map(estimate, (m, n, depth))) >= _WIDE_PRODUCT
        if is_large and is_wide and is_float(dtype := x.type.dtype) and dtype.itemsize <= 4:
            a = matrices(x, left, batch, rows, summed)
            b = matrices(y, right, batch, summed, columns)
            product = self.large_product(a, b)
        else:
            # Ours reads a matrix either way round, which saves most transposes.
            flips = [*left] == batch + summed + rows, [*right] == batch + columns + summed
            a = matrices(x, left, batch, *[rows, summed][:: -1 if flips[0] else 1])
            b = matrices(y, right, batch, *[summed, columns][:: -1 if flips[1] else 1])
            a, b, parts = self.widened(a), self.widened(b), _parts(depth, count * m * n)
            out = (count, parts, m, n), a.type.dtype
            facts: list[str | int] = ["out.2", "out.3", f"x0.{2 - flips[0]}", "out.1", *flips]
            sums = self.launch(f"product[DType.{out[1].name}]", out, [a, b], facts)
            sums = self.fold("add", self.reshape(sums, (count, parts, m * n)))
            product = self.cast(sums, x.type.dtype)
        made = batch + rows + columns
        product = self.reshape(product, tuple(sizes[k] for k in made))
        return self.transpose(product, [made.index(k) for k in result])

    def large_product(self, a: Node, b: Node) -> Node:
        """MAX's product of two stacks of matrices, which reads only 11 bits of a float32 (TF32).

        With each number split into its leading bits and a remainder, `a @ b` is all but
        `a_low @ b_high + a_high @ b_low + a_high @ b_high`: one product, three times as deep.
        """
        (count, m, depth), dtype, _ = a.type
        n = b.type.shape[2]

        def halves(x: Node, outer: Size, inner: Size, low_place: int) -> Node:
            rows = self.reshape(x, (outer, inner))
            return self.launch("halves", ((outer, 3, inner), dtype), [rows], ["x0.1", low_place])

        def matmul(a: Node, b: Node, depth: Size) -> Node:
            lead = () if count == 1 else (count,)
            a, b = self.reshape(a, (*lead, m, depth)), self.reshape(b, (*lead, depth, n))
            return self.reshape(self.op("matmul", (*lead, m, n), dtype, a, b), (count, m, n))

        if dtype != formulas.FLOAT32 or settings.allows_tf32():
            return matmul(a, b, depth)
        split = matmul(halves(a, count * m, depth, 0), halves(b, count, depth * n, 1), 3 * depth)
        return self.launch("mended", split.type[:2], [a, b, split], ["out.1", "out.2", "x0.2", 1])


RULES: dict[str, Callable[..., Node]] = {
    name: getattr(Graph, name)
    for name in (
        "broadcast reshape transpose slice flip pad concatenate windows overlap_add iota dim_value "
        "gather scatter cumsum dot"
    ).split()
} | {
    "transfer": lambda graph, x, device: x,
    "argmax": lambda graph, x, axis: graph.position("maximum", x, axis),
    "argmin": lambda graph, x, axis: graph.position("minimum", x, axis),
}

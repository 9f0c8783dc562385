"""The rules for `solve`, `slogdet`, `det` and `cholesky`, which keep them inside the engine.

A small matrix is one call of `kernels/linalg.mojo`. A large one is cut into blocks, so that nearly
all of the work is matrix products on the engine's own threads. LAPACK would bring a second pool of
threads, which go on spinning after each call, and results that depend on their number.

As in NumPy, LU and Cholesky factors are float64, whatever the operand. A matrix that is not finite,
or has no factors, gives NaN throughout. Values here are stacks, of shape (count, rows, columns).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nabla.backends.max.cpu import arrays, contraction, formulas
from nabla.backends.max.cpu.builder import Builder
from nabla.backends.max.cpu.catalogue import MATRIX_LANES
from nabla.backends.max.cpu.formulas import BOOL, FLOAT64, accumulated, constant, convert
from nabla.backends.max.cpu.loops import Loop
from nabla.backends.max.cpu.schedule import Argument, Call
from nabla.backends.max.cpu.views import Buffer, Shape, Value, View, dense, rearrange
from nabla.backends.max.sizes import Quotient, Size, typical
from nabla.ir import ArrayType, Equation, is_float
from nabla.primitives.shape import INDEX

_LOWER, _UPPER, _UNIT, _COLUMNS = 1, 2, 4, 64  # as in kernels/linalg.mojo
_PARTS = {"all": 0, "lower": _LOWER, "upper": _UPPER}
_SMALL = 64  # the largest order that is one call
_BLOCK = 32  # the order of the blocks that the kernels take of a larger matrix
_MOST_BLOCKS = 8  # of a larger matrix, which are cut again; so products are large too
_ACROSS_LANES = 12  # up to this order, a row is too short to fill the vectors


def is_native(equation: Equation) -> bool:
    """Complex matrices, and those whose order is symbolic, are left to LAPACK on the host."""
    if equation.primitive.name not in RULES:
        return False
    shape, dtype, _ = equation.inputs[0].type
    return is_float(dtype) and isinstance(shape[-1], int) and shape[-1] > 0


def _apply(name: str, *xs: Any) -> Value:
    """An elementwise primitive, of values and of numbers."""
    like = next(x for x in reversed(xs) if isinstance(x, Value))
    xs = tuple(x if isinstance(x, Value) else constant(x, like.dtype, like.shape) for x in xs)
    return formulas.apply(name, BOOL if name in ("eq", "le") else like.dtype, *xs)


def _shaped(b: Builder, x: Value, shape: Shape) -> Value:
    return arrays.reshape(b, ArrayType(shape, x.dtype), x, shape)


def _stack(b: Builder, x: Value) -> View:
    return b.view(_shaped(b, b.view(accumulated(x)), (math.prod(x.shape[:-2]), *x.shape[-2:])))


def _block(x: Any, rows: range, columns: range | None = None) -> Any:
    start = 0, rows.start, columns.start if columns else 0
    shape = x.shape[0], len(rows), x.shape[2] if columns is None else len(columns)
    return rearrange(x, shape, lambda view: view.window(start, shape))


def _blocks(whole: range) -> list[range]:
    size = _BLOCK * -(-len(whole) // (_BLOCK * _MOST_BLOCKS))
    return [whole[i : i + size] for i in range(0, len(whole), size)]


def _mt(x: Any) -> Any:
    return arrays.transposed(x, (0, 2, 1))


def _diagonal(a: View) -> View:
    return replace(a, shape=a.shape[:2], strides=(a.strides[0], a.strides[1] + a.strides[2]))


def _triangle(a: Value, part: int) -> Value:
    row, column = (dense(None, INDEX, (a.shape[1],)).broadcast(a.shape, [i]) for i in (1, 2))
    inside = _apply("le", column, row) if part == _LOWER else _apply("le", row, column)
    return _apply("select", inside, a, 0)


def _less(b: Builder, x: Value, left: View, right: View) -> Value:
    """x - left @ right"""
    if not left.shape[2]:
        return x
    labels = (0, 1, 2), (0, 2, 3), (0, 1, 3)
    return _apply("sub", x, contraction.dot(b, ArrayType(x.shape, x.dtype), left, right, labels))


def _flaw(b: Builder, x: Value) -> Value:
    """For each matrix, zero if all of it is finite and otherwise NaN."""
    return arrays.reduce(b, _apply("sub", x, x), "add", tuple(range(1, len(x.shape))))


def _zero_pivot(b: Builder, a: View) -> Value:
    """A flaw for a zero on the diagonal."""
    return _flaw(b, _apply("div", _diagonal(a), _diagonal(a)))


def _spoilt(b: Builder, x: Value, flaw: Value) -> Value:
    return _apply("sub", x, b.view(convert(flaw, x.dtype)).broadcast(x.shape, [0]))


def _described(*stacks: View) -> list[Argument]:
    return [n for x in stacks for n in (x, *(s * x.dtype.itemsize for s in (1, *x.strides)))]


def _small(b: Builder, kernel: str, *stacks: View, part: int = 0, k: Size = 0) -> None:
    count, n, _ = stacks[0].shape
    lanes = MATRIX_LANES if n <= _ACROSS_LANES and typical(count) >= MATRIX_LANES // 2 else 1
    arguments: list[Argument] = [count, n, *([part, k] if k else []), *_described(*stacks)]
    counts = [Quotient(count, lanes), Quotient(k or 1, _COLUMNS)]
    cycles = 3 + n / 8  # for each entry
    b.emit(Call(f"{kernel}[{lanes}]", arguments, counts, count * n * (n + k), cycles))


def _substitute(b: Builder, a: View, rhs: Value, x: View, part: int) -> None:
    """Writes the solution of a triangular system to `x`, where `rhs` may lie."""
    n = a.shape[1]
    if n <= _BLOCK:
        return _small(b, "solve", a, b.view(rhs), x, part=part, k=x.shape[2])
    for rows in _blocks(range(n))[:: 1 if part & _LOWER else -1]:
        done = range(rows.start) if part & _LOWER else range(rows.stop, n)
        rest = _less(b, _block(rhs, rows), _block(a, rows, done), _block(x, done))
        _substitute(b, _block(a, rows, rows), rest, _block(x, rows), part)


def _padded(b: Builder, count: Size, n: int, columns: int) -> View:
    """Rows take an odd number of cache lines, or a column would crowd into a few of its sets."""
    return b.allocate((count, n, (-(-columns // 8) | 1) * 8), FLOAT64)


class _Factors(NamedTuple):
    """The rows of A in some `order` are L U, which share `both`; L has ones on its diagonal."""

    both: View
    order: Value
    parity: View
    flaw: Value


def _eliminate(b: Builder, w: View, columns: range, parity: View) -> None:
    """Crout's order of LU, for some columns of `w` that lack only each other's updates."""
    count, n, _ = w.shape
    if len(columns) <= _BLOCK:
        arguments = [count, n, columns.start, columns.stop, *_described(w, parity)]
        size = count * (n - columns.start) * len(columns)
        return b.emit(Call("pivot_columns", arguments, [count], size, 8))
    old = replace(w, buffer=Buffer(home=w))  # in a loop, a view that is stored is the new value
    for own in _blocks(columns):
        done, right = range(columns.start, own.start), range(own.stop, columns.stop)
        if done:
            below = range(own.start, n)
            rest = _less(b, _block(old, below, own), _block(w, below, done), _block(w, done, own))
            b.run(Loop(rest.shape, {_block(w, below, own): rest}))
        _eliminate(b, w, own, parity)
        if right:
            rest = _less(b, _block(w, own, right), _block(w, own, done), _block(w, done, right))
            _substitute(b, _block(w, own, own), rest, _block(w, own, right), _LOWER | _UNIT)


def _lu(b: Builder, a: View) -> _Factors:
    """A solve, its derivative and a determinant all share the factors of one matrix."""
    if (b.scope, a) not in b.factors:
        count, n, _ = a.shape
        w, parity = _padded(b, count, n, n + 8), b.allocate((count, 1, 1), FLOAT64)
        # Each row ends with its number, which swaps then carry along.
        whole, width = range(n), w.shape[2]
        both, spare = _block(w, whole, whole), _block(w, whole, range(n, width))
        numbers = dense(None, INDEX, (n,)).broadcast(spare.shape, [1])
        for view, value in (both, a), (spare, numbers), (parity, constant(1, INDEX, parity.shape)):
            b.run(Loop(view.shape, {view: convert(value, FLOAT64)}))
        _eliminate(b, w, whole, parity)
        order = convert(_shaped(b, _block(w, whole, range(width - 1, width)), (count, n)), INDEX)
        b.factors[b.scope, a] = _Factors(both, order, parity, convert(_flaw(b, a), FLOAT64))
    return b.factors[b.scope, a]


def _solve_by_lu(b: Builder, a: View, rhs: Value) -> Value:
    is_turned = (b.scope, _mt(a)) in b.factors
    both, order, _, flaw = _lu(b, _mt(a) if is_turned else a)
    out, x = ArrayType(rhs.shape, FLOAT64), b.allocate(rhs.shape, FLOAT64)
    y: Value = x
    if is_turned:
        _substitute(b, _mt(both), convert(rhs, FLOAT64), x, _LOWER)
        _substitute(b, _mt(both), x, x, _UPPER | _UNIT)
        y = arrays.RULES["scatter"](b, out, x, order, x, "set")
    else:
        ordered = arrays.RULES["gather"](b, ArrayType(rhs.shape, rhs.dtype), rhs, order)
        _substitute(b, both, convert(ordered, FLOAT64), x, _LOWER | _UNIT)
        _substitute(b, both, x, x, _UPPER)
    return _spoilt(b, y, _apply("add", flaw, _zero_pivot(b, both)))


def _solve(b: Builder, outs: Sequence[ArrayType], a: Value, rhs: Value, part: str) -> list[Value]:
    a, rhs = _stack(b, a), _stack(b, rhs)
    if a.shape[1] > _SMALL and part == "all":
        return [_solve_by_lu(b, a, rhs)]
    x = b.allocate(rhs.shape, rhs.dtype)
    if a.shape[1] <= _SMALL:
        _small(b, "solve", a, rhs, x, part=_PARTS[part], k=x.shape[2])
        return [x]
    _substitute(b, a, rhs, x, _PARTS[part])
    flaw = _apply("add", _flaw(b, _triangle(a, _PARTS[part])), _zero_pivot(b, a))
    return [_spoilt(b, x, flaw)]


def _slogdet(b: Builder, outs: Sequence[ArrayType], a: Value) -> list[Value]:
    a = _stack(b, a)
    if a.shape[1] <= _SMALL:
        pair = b.allocate((a.shape[0], 2, 1), FLOAT64 if len(outs) == 1 else a.dtype)
        _small(b, "slogdet", a, pair)
        return [_shaped(b, _block(pair, range(i, i + 1)), a.shape[:1]) for i in range(2)]
    both, _, parity, flaw = _lu(b, a)
    signs = arrays.reduce(b, _apply("sign", _diagonal(both)), "mul", (1,))
    size = arrays.reduce(b, _apply("log", _apply("abs", _diagonal(both))), "add", (1,))
    sign = _apply("mul", signs, _shaped(b, parity, signs.shape))
    return [_apply("add", x, flaw) for x in (sign, size)]


def _det(b: Builder, outs: Sequence[ArrayType], a: Value) -> list[Value]:
    sign, size = _slogdet(b, outs, a)
    return [_apply("mul", sign, _apply("exp", size))]


def _factor(b: Builder, a: Value, low: View) -> None:
    """Writes the first columns of a Cholesky factor, given those of the symmetric matrix."""
    _, m, n = a.shape
    if n <= _BLOCK:
        a, top, below = b.view(a), range(n), range(n, m)
        _small(b, "cholesky", _block(a, top), _mt(_block(a, top)), _mt(_block(low, top)))
        if below:
            _substitute(b, _block(low, top), _mt(_block(a, below)), _mt(_block(low, below)), _LOWER)
        return
    for own in _blocks(range(n)):
        done, below = range(own.start), range(own.start, m)
        left, right = _block(low, below, done), _mt(_block(low, own, done))
        _factor(b, _less(b, _block(a, below, own), left, right), _block(low, below, own))


def _cholesky(b: Builder, outs: Sequence[ArrayType], a: Value) -> list[Value]:
    a = _stack(b, a)
    count, n, _ = a.shape
    if n <= _SMALL:
        low = b.allocate(a.shape, a.dtype)
        _small(b, "cholesky", a, _mt(a), _mt(low))
        return [low]
    low = _block(_padded(b, count, n, n), range(n), range(n))
    _factor(b, convert(_apply("add", *(_apply("mul", x, 0.5) for x in (a, _mt(a)))), FLOAT64), low)
    # Whatever goes wrong spreads to the last block.
    flaw = _flaw(b, _block(low, range(n - 1, n), range(n - 1, n)))
    return [b.view(convert(_spoilt(b, _triangle(low, _LOWER), flaw), a.dtype))]


def results(b: Builder, equation: Equation, xs: Sequence[Value]) -> list[Value]:
    outs = [v.type for v in equation.outputs]
    stacks = RULES[equation.primitive.name](b, outs, *xs, **equation.params)
    rounded = (convert(x, formulas.accumulator(t.dtype)) for x, t in zip(stacks, outs))
    return [_shaped(b, convert(x, t.dtype), t.shape) for x, t in zip(rounded, outs)]


RULES: dict[str, Callable[..., list[Value]]] = {
    "solve": _solve,
    "slogdet": _slogdet,
    "det": _det,
    "cholesky": _cholesky,
}

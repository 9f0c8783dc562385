"""How each equation runs on NumPy. A primitive with no row here runs its own `eval`."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import primitives as p
from ...interpreters.summing import RUN, SHORT_PRODUCT, add_at, long_product, total
from ...ir import Equation, Primitive, Program
from ...primitives.contraction import as_matmul
from ...primitives.rules import without
from ...primitives.scan import run_scan
from ...primitives.while_loop import run_while

Generate = Callable[[Program], Callable[..., Any]]
Splat = Callable[[Any], Any]  # the scalar that fills an atom, or None


class Routine(NamedTuple):
    function: Callable[..., Any]
    aliases: bool = True  # the result may be a view of an operand; otherwise it is a new array
    takes_out: bool = False
    in_place: bool = False  # `out` may be an operand
    broadcasts: bool = False  # operands may have size 1 in place of an axis that they repeat along


def _elementwise(function: Callable[..., Any], in_place: bool = True) -> Routine:
    return Routine(function, aliases=False, takes_out=True, in_place=in_place, broadcasts=True)


_BLAS = (np.dtype("float32"), np.dtype("float64"))
_CACHED = 4096  # up to this many elements, the cost of a call is mostly its setting up
_SMALL = 1024  # below this many elements, one NumPy call beats any cleverness


def _relu(equation: Equation, splat: Splat) -> Routine:
    t = equation.outputs[0].type
    # NumPy's vector loop wants two arrays; against a scalar it goes element by element.
    row = t.shape[-1:] if t.shape and 16 <= t.shape[-1] <= 1 << 16 else ()
    zero = np.zeros(t.shape if t.size <= _CACHED else row, t.dtype)
    return _elementwise(lambda x, out=None: np.maximum(x, zero, out=out))


def _logistic(equation: Equation, splat: Splat) -> Routine | None:
    t = equation.outputs[0].type
    one = t.dtype.type(1)

    def logistic(x: Any, out: Any = None) -> Any:
        out = np.negative(x, out=out)
        return np.divide(one, np.add(np.exp(out, out=out), one, out=out), out=out)

    return _elementwise(logistic) if t.shape and t.dtype in _BLAS else None


def _select(equation: Equation, splat: Splat) -> Routine:
    """`np.where` branches on every element; against zeros, multiplying the bits does not."""
    t = equation.outputs[0].type
    zeros = [(v := splat(a)) is not None and not any(v.tobytes()) for a in equation.inputs[1:]]
    if t.size < _SMALL or not any(zeros) or t.dtype.itemsize > 8:
        return Routine(np.where, aliases=False, broadcasts=True)
    bits = np.dtype(f"i{t.dtype.itemsize}")

    def masked(pred: Any, x: Any, y: Any, out: Any = None) -> Any:
        keep, value = (pred, x) if zeros[1] else (~pred, y)
        out = None if out is None else out.view(bits)
        return np.multiply(value.view(bits), keep, out=out, dtype=bits).view(t.dtype)

    return _elementwise(masked)


def _sum(equation: Equation, splat: Splat) -> Routine | None:
    """NumPy sums a short axis, or one before a short axis, slowly. BLAS does not."""
    t, axes = equation.inputs[0].type, equation.params["axes"]
    if t.dtype not in _BLAS:
        return None
    shape, n = equation.outputs[0].type.shape, math.prod(t.shape[a] for a in axes)
    rank, width = len(t.shape), math.prod(shape)
    first = axes == tuple(range(len(axes)))
    is_last = axes == tuple(range(len(shape), rank))
    if t.size < _SMALL or width == 1 or not (first or (is_last and n <= RUN)):
        add = functools.partial(np.add.reduce, axis=axes) if n <= RUN else lambda x: total(x, axes)
        return Routine(add, aliases=False)
    ones = np.ones(n, t.dtype)

    def by_product(x: Any) -> Any:
        if not x.flags.c_contiguous:
            return total(x, axes)
        if first and n > SHORT_PRODUCT:
            return long_product(ones[None], x.reshape(n, width), np.matmul).reshape(shape)
        return (ones @ x.reshape(n, width) if first else x.reshape(width, n) @ ones).reshape(shape)

    return Routine(by_product, aliases=False)


def _extremum(equation: Equation, splat: Splat) -> Routine | None:
    """Over a few slices, combining them in turn is many times quicker than a reduction."""
    t, axes = equation.inputs[0].type, equation.params["axes"]
    sizes, rank = [t.shape[a] for a in axes], len(t.shape)
    if t.size < _SMALL or not 1 < math.prod(sizes) <= 16:
        return None
    ufunc = np.maximum if equation.primitive is p.reduce_max else np.minimum
    order, places = axes + without(range(rank), axes), list(np.ndindex(*sizes))

    def extremum(x: Any) -> Any:
        x = x.transpose(order)
        out = ufunc(x[places[0]], x[places[1]])
        for place in places[2:]:
            ufunc(out, x[place], out=out)
        return out

    return Routine(extremum, aliases=False)


def _dot(equation: Equation, splat: Splat) -> Routine | None:
    x, y = (a.type for a in equation.inputs)
    if x.dtype not in _BLAS:
        return None
    left, right, out = labels = equation.params["labels"]
    general = as_matmul(x.shape, y.shape, labels)
    if math.prod(n for k, n in zip(left, x.shape) if k not in out) >= 2 * SHORT_PRODUCT:
        return Routine(general, aliases=False)  # which cuts the sum into pieces
    if len(out) > 2 and (step := _stacked_dot(equation, general)):
        return step
    if (
        [len(k) for k in labels] != [2, 2, 2]
        or len({*left, *right}) != 3
        or {*left} & {*right} & {*out}
        or 1 in x.shape + y.shape
    ):
        return Routine(general, aliases=False)
    swap = out[0] not in left
    rows, columns = (right, left) if swap else (left, right)
    flip_a, flip_b = rows[0] != out[0], columns[1] != out[1]

    if max(x.size, y.size, equation.outputs[0].type.size) <= _CACHED:
        # The method is quicker to call than the ufunc, and copies what BLAS cannot read.
        def small(x: Any, y: Any) -> Any:
            a, b = (y, x) if swap else (x, y)
            return (a.T if flip_a else a).dot(b.T if flip_b else b)

        return Routine(small if swap or flip_a or flip_b else np.ndarray.dot, aliases=False)

    def product(x: Any, y: Any, out: Any = None) -> Any:
        if not (x.flags.forc and y.flags.forc):
            return general(x, y)
        a, b = (y, x) if swap else (x, y)
        return np.matmul(a.T if flip_a else a, b.T if flip_b else b, out=out)

    return Routine(product, aliases=False, takes_out=True)


def _stacked_dot(equation: Equation, general: Callable[..., Any]) -> Routine | None:
    """One matrix against a stack of them, as under `vmap`, with no transposed copy of the stack."""
    left, right, out = equation.params["labels"]
    swap = len(left) == 2
    own, other = (right, left) if swap else (left, right)
    stack, matrix = (a.type.shape for a in equation.inputs[:: -1 if swap else 1])
    shared = [k for k in own[-2:] if k in other]
    if len(other) != 2 or own[:-2] != out[:-2] or len(shared) != 1 or shared[0] in out:
        return None
    if len(own) != len(out) or not math.prod(stack + matrix):
        return None
    first = out[-2] in other  # whether the matrix is the left factor
    flip_stack, flip_matrix = (own[-1] == shared[0]) == first, (other[0] == shared[0]) == first
    merged, shape = not (first or flip_stack), equation.outputs[0].type.shape
    if min(matrix if merged else matrix + stack[-2:]) < (2 if merged else 8):
        return None
    if not merged and math.prod(matrix) > 16 * math.prod(stack[-2:]):
        return None  # reading a large matrix again for each small one costs more than the copy

    def product(x: Any, y: Any, out: Any = None) -> Any:
        a, b = (y, x) if swap else (x, y)
        packed = (a if merged else a[(0,) * (a.ndim - 2)]).flags.c_contiguous
        if not (packed and b.flags.forc and (out is None or out.flags.c_contiguous)):
            return general(x, y)
        a, b = a.swapaxes(-1, -2) if flip_stack else a, b.T if flip_matrix else b
        if merged:
            out = None if out is None else out.reshape(-1, shape[-1])
            return np.matmul(a.reshape(-1, stack[-1]), b, out=out).reshape(shape)
        return np.matmul(b, a, out=out) if first else np.matmul(a, b, out=out)

    return Routine(product, aliases=False, takes_out=True)


def _scatter(equation: Equation, splat: Splat) -> Routine | None:
    """Zeros from the allocator cost less than a copy of them, and nothing until they are
    touched."""
    t, fill = equation.outputs[0].type, splat(equation.inputs[0])
    if len(t.shape) != 1 or t.dtype not in _BLAS or equation.params["op"] != "add":
        return None

    def into_zeros(_: Any, index: Any, updates: Any) -> Any:
        out = np.zeros(t.shape, t.dtype)
        add_at(out, index, updates)
        return out

    return None if fill is None or any(fill.tobytes()) else Routine(into_zeros, aliases=False)


def _slice(equation: Equation, splat: Splat) -> Routine:
    triples = zip(*(equation.params[key] for key in ("start", "shape", "step")))
    return Routine(operator.itemgetter(tuple(slice(a, a + n * k, k) for a, n, k in triples)))


_RULES: dict[Primitive, Callable[[Equation, Splat], Routine | None]] = {
    p.relu: _relu,
    p.logistic: _logistic,
    p.select: _select,
    p.reduce_sum: _sum,
    p.reduce_max: _extremum,
    p.reduce_min: _extremum,
    p.dot: _dot,
    p.scatter: _scatter,
    p.slice: _slice,
    p.reshape: lambda e, _: Routine(operator.methodcaller("reshape", e.params["shape"])),
    p.transpose: lambda e, _: Routine(operator.methodcaller("transpose", e.params["axes"])),
}


def _control_flow(equation: Equation, generate: Generate) -> Callable[..., Any] | None:
    primitive, params = equation.primitive, equation.params
    if primitive is p.cond:
        branch = functools.cache(lambda index: generate(params["branches"][index]))
        return lambda index, *args: branch(int(index))(*args)
    if primitive is p.while_:
        test, step = generate(params["test"]), generate(params["body"])
        return lambda *args: run_while(test, step, args, params["consts"])
    if primitive is p.scan:
        body = generate(params["body"])
        return lambda *args: run_scan(body, args, **params)
    return None


def step_for(equation: Equation, splat: Splat, generate: Generate) -> Routine:
    primitive = equation.primitive
    if (rule := _RULES.get(primitive)) and (step := rule(equation, splat)):
        return step
    if function := _control_flow(equation, generate):
        return Routine(function)
    if isinstance(primitive.eval, np.ufunc):
        return _elementwise(primitive.eval)
    function = functools.partial(primitive.eval, **equation.params)
    return Routine(function, aliases=not primitive.allocates)

"""Solving and factoring matrices, with LAPACK on the host. Leading axes are a batch.

A matrix on which LAPACK fails, or that is not finite, gives NaN and leaves the others alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import NotDifferentiableError
from ..interpreters.basics import any_of, masked
from ..interpreters.batch import Axis
from ..interpreters.core import Op
from ..interpreters.cotangents import Masked, is_linear, not_linear, unmasked
from ..ir import ArrayType, Raw, Shape, is_inexact, kinds, type_of
from ..ir.primitive import Rule
from ..ir.types import COMPLEXES, INEXACT, real_dtype
from . import shape as s
from .complex import conjugated, imag, imaginary, real_part
from .contraction import dot
from .elementwise import (
    add,
    as_dtype,
    div,
    elementwise,
    eq,
    le,
    lt,
    mul,
    neg,
    select,
    sub,
)
from .reduction import cumsum
from .rules import partials, require
from .shape import accumulator, like, reduce_sum
from .transcendental import pow, sqrt


def mt(a: Raw) -> Raw:
    """The transpose of each matrix."""
    return s.move_axis(a, len(a.shape) - 1, len(a.shape) - 2)


def mh(a: Raw) -> Raw:
    """The conjugate transpose of each matrix."""
    return conjugated(mt(a))


def mm(a: Raw, b: Raw) -> Raw:
    *batch, i, j, k = range(len(a.shape) + 1)
    return dot(a, b, labels=((*batch, i, j), (*batch, j, k), (*batch, i, k)))


def positions(shape: Shape) -> list[Raw]:
    """The row and the column of each element."""
    axes = len(shape) - 2, len(shape) - 1
    return [s.broadcast(s.iota(size=shape[a]), shape=shape, axes=(a,)) for a in axes]


def identity(a: Raw) -> Raw:
    return select(eq(*positions(a.shape)), like(a, 1), like(a, 0))


def triangle(a: Raw, lower: bool, compare: Op = le) -> Raw:
    """One triangle among zeros; with `lt`, less the diagonal."""
    row, column = positions(a.shape)
    return select(compare(column, row) if lower else compare(row, column), a, like(a, 0))


def rows(v: Raw, a: Raw) -> Raw:
    """The matrix, shaped like `a`, in which every row is `v`."""
    return s.unreduce(v, a.shape, (len(a.shape) - 2,))


def column_sums(a: Raw) -> Raw:
    return reduce_sum(a, axes=(len(a.shape) - 2,))


def diagonal(a: Raw) -> Raw:
    return column_sums(select(eq(*positions(a.shape)), a, like(a, 0)))


def hermitian(a: Raw) -> Raw:
    return mul(add(a, mh(a)), like(a, 0.5))


def over_gaps(x: Raw, values: Raw) -> Raw:
    """x[i, j] / (values[j] - values[i]) off the diagonal, and zero on it."""
    on, across = eq(*positions(x.shape)), rows(as_dtype(values, x.dtype), x)
    return select(on, like(x, 0), div(x, select(on, like(x, 1), sub(across, mt(across)))))


# The identity. It asks reverse mode to keep track of the results that nobody reads.
fragile: Op = elementwise(
    "fragile",
    lambda x: x,
    lambda dx, out, x: fragile(dx),
    dtypes=INEXACT,
    transpose=lambda ct, x: [ct],
    expand=lambda x: x,
    masking="fragile",
)


def _read(a: Raw, part: str | None) -> Raw:
    return np.tril(a) if part == "lower" else np.triu(a) if part == "upper" else a


def lapack(
    name: str,
    routine: Callable[..., Any],
    shapes: Rule,
    jvp: Rule,
    square: bool = True,
    dtypes: Rule = lambda dtype, **_: [dtype] * 3,
    **rules: Any,
) -> Op:
    """`shapes(m, n, **params)` lists the results' shapes for one m by n matrix.

    `dtypes(dtype, **params)` lists their dtypes, and may go on beyond the last.
    """
    several = rules.get("multiple_results", False)

    def result_types(a: ArrayType, *rest: ArrayType, **params: Any) -> list[ArrayType]:
        fits = (
            len(a.shape) >= 2 and is_inexact(a.dtype) and (not square or a.shape[-1] == a.shape[-2])
        )
        alike = all(b.shape[:-1] == a.shape[:-1] and b.dtype == a.dtype for b in rest)
        require(fits and alike, name, a, *rest)
        own = shapes(*(a, *rest)[-1].shape[-2:], **params)
        pairs = zip(own, dtypes(a.dtype, **params))
        return [ArrayType((*a.shape[:-2], *shape), dtype) for shape, dtype in pairs]

    def attempt(xs: Sequence[Raw], params: dict[str, Any]) -> Sequence[Raw] | None:
        try:
            # Some routines never return from an infinity.
            if np.isfinite(xs[0]).all() or np.isfinite(_read(xs[0], params.get("part"))).all():
                out = routine(*xs, **params)
                return out if isinstance(out, tuple) else [out]
        except np.linalg.LinAlgError:
            pass
        return None

    def eval(*args: Raw, **params: Any) -> Any:
        xs = [x.astype(accumulator(x.dtype), copy=False) for x in args]
        if (outs := attempt(xs, params)) is None:
            types = result_types(*map(type_of, xs), **params)
            outs = [np.full(t.shape, np.nan, t.dtype) for t in types]
            for at in np.ndindex(xs[0].shape[:-2]) if xs[0].ndim > 2 else ():
                for out, value in zip(outs, attempt([x[at] for x in xs], params) or ()):
                    out[at] = value
        outs = [x.astype(t, copy=False) for x, t in zip(outs, dtypes(args[0].dtype, **params))]
        return outs if several else outs[0]

    def batch(axis: Axis, args: Sequence[Raw], batched: Sequence[bool], **params: Any) -> Any:
        out = op(*axis.spread(args, batched), **params)
        return (out, [True] * len(out)) if several else out

    def marked(*args: Any, **params: Any) -> Any:
        return jvp(*args[:-1], [t if t is None else fragile(t) for t in args[-1]], **params)

    type_rule = result_types if several else lambda *xs, **params: result_types(*xs, **params)[0]
    rules.setdefault("batch", batch)
    rules.setdefault("params", {})
    op: Op = Op(name, type_rule, eval, host=True, jvp=marked, **rules)
    return op


def _solve_eval(a: Raw, b: Raw, part: str) -> Raw:
    if part == "all" or not b.size:
        return np.linalg.solve(a, b) if b.size else b
    # NumPy loops over a batch quickly, and never pivots an upper triangle; but it would spread a
    # NaN in b to rows that do not depend on it.
    if a.shape[-1] <= 32 and np.isfinite(b).all():
        order = slice(None, None, -1 if part == "lower" else 1)
        return np.linalg.solve(np.triu(a[..., order, order]), b[..., order, :])[..., order, :]
    from scipy.linalg import solve_triangular

    out = np.empty(b.shape, b.dtype)
    for at in np.ndindex(a.shape[:-2]):
        out[at] = solve_triangular(a[at], b[at], lower=part == "lower", check_finite=False)
    return out


def _solve_jvp(x: Raw, primals: Sequence[Raw], tangents: Sequence[Raw], part: str) -> Raw:
    da, db = tangents
    if da is not None:
        change = mm(da if part == "all" else triangle(da, part == "lower"), x)
        db = neg(change) if db is None else sub(db, change)
    return solve(primals[0], db, part=part)


def _solve_transpose(ct: Any, a: Raw, b: Raw, part: str) -> list[Any]:
    if is_linear(a):
        raise not_linear("solve")
    x = solve(mt(a), unmasked(ct), part={"lower": "upper", "upper": "lower"}.get(part, part))
    if type(ct) is Masked:  # each column is a system of its own
        x = masked(x, rows(any_of(ct.mask, (len(x.shape) - 2,)), x))
    return [None, x]


def _solve_batch(axis: Axis, args: Sequence[Raw], batched: Sequence[bool], part: str) -> Raw:
    if batched[0]:
        return solve(*axis.spread(args, batched), part=part)
    # All the examples share one matrix, so they are just more columns.
    a, last = args[0], len(args[0].shape)
    b = s.move_axis(args[1], 0, last)
    x = solve(a, s.reshape(b, shape=(*b.shape[:-2], b.shape[-2] * axis.size)), part=part)
    return s.move_axis(s.reshape(x, shape=b.shape), last, 0)


# The x of a @ x = b. `part` says what is read of a: "all", or its "lower" or "upper" triangle.
solve: Op = lapack(
    "solve",
    _solve_eval,
    lambda n, k, part: [(n, k)],
    jvp=_solve_jvp,
    transpose=_solve_transpose,
    batch=_solve_batch,
    masking="mix",
    params={"part": kinds.one_of("all", "lower", "upper")},
)


def inverse(a: Raw) -> Raw:
    return solve(a, identity(a), part="all")


def _eigh_jvp(primals: Sequence[Raw], tangents: Sequence[Raw], vectors: bool) -> Any:
    w, v = eigh(*primals, vectors=True)
    moved = mm(hermitian(tangents[0]), v)
    dw = real_part(column_sums(mul(conjugated(v), moved)))
    return ([w, v], [dw, mm(v, over_gaps(mm(mh(v), moved), w))]) if vectors else ([w], [dw])


# It factors the Hermitian part of its operand.
eigh: Op = lapack(
    "eigh",
    lambda a, vectors: (np.linalg.eigh if vectors else np.linalg.eigvalsh)(a / 2 + a.mT.conj() / 2),
    lambda m, n, vectors: [(n,), (n, n)] if vectors else [(n,)],
    jvp=_eigh_jvp,
    dtypes=lambda dtype, **_: [real_dtype(dtype), dtype],
    multiple_results=True,
    params={"vectors": kinds.FLAG},
)


def _not_unique(name: str, remedy: str) -> NotDifferentiableError:
    return NotDifferentiableError(
        f"{name}: the extra vectors of a full factorisation are not unique, and so have no "
        f"derivative; pass {remedy}"
    )


def _qr_jvp(primals: Sequence[Raw], tangents: Sequence[Raw], full: bool) -> Any:
    (a,), (da,) = primals, tangents
    if full and a.shape[-2] > a.shape[-1]:
        raise _not_unique("qr", 'mode="reduced"')
    q, r = qr(a, full=full)
    square, dx = (s.slice_axis(x, len(a.shape) - 1, 0, q.shape[-1]) for x in (r, da))
    # From the first zero pivot on, columns of Q and rows of R have no derivative. The rest do.
    last, eye = len(a.shape) - 2, identity(square)
    pivots = column_sums(mul(square, eye))
    zeros = as_dtype(eq(pivots, like(pivots, 0)), a.dtype)
    lost = as_dtype(cumsum(zeros, axis=last, reverse=False), np.dtype(bool))
    exists = select(lost, like(pivots, np.nan), like(pivots, 1))
    y = mt(solve(mt(add(square, mul(eye, rows(zeros, eye)))), mt(dx), part="lower"))
    inside = mm(mh(q), y)
    below = triangle(inside, True, lt)
    turn = sub(below, mh(below))
    if a.dtype in COMPLEXES:  # the columns also turn in phase, so that R's diagonal stays real
        turn = add(turn, mul(eye, imaginary(imag(inside))))
    dq, dr = add(y, mm(q, sub(turn, inside))), sub(mm(mh(q), da), mm(turn, r))
    return [q, r], [mul(dq, rows(exists, dq)), triangle(mul(dr, mt(rows(exists, mt(dr)))), False)]


qr: Op = lapack(
    "qr",
    lambda a, full: np.linalg.qr(a, "complete" if full else "reduced"),
    lambda m, n, full: [(m, m), (m, n)] if full else [(m, min(m, n)), (min(m, n), n)],
    square=False,
    jvp=_qr_jvp,
    multiple_results=True,
    params={"full": kinds.FLAG},
)


def _svd_jvp(primals: Sequence[Raw], tangents: Sequence[Raw], vectors: str) -> Any:
    (a,), (da,) = primals, tangents
    if vectors == "full" and a.shape[-2] != a.shape[-1]:
        raise _not_unique("svd", "full_matrices=False")
    u, values, vt = svd(a, vectors="thin")
    moved = mm(da, mh(vt))
    along = column_sums(mul(conjugated(u), moved))
    dvalues, sizes = real_part(along), as_dtype(values, a.dtype)
    if vectors == "none":
        return [values], [dvalues]

    def tangent(basis: Raw, moved: Raw) -> Raw:
        inside = mm(mh(basis), moved)
        # 1 / (s² - t²) is split into its two factors, since the squares may not fit.
        across = rows(sizes, inside)
        both = add(across, mt(across))
        scaled = mul(inside, div(across, select(eq(both, like(both, 0)), like(both, 1), both)))
        turned = mm(basis, over_gaps(add(scaled, mh(scaled)), values))
        if basis.shape == inside.shape:
            return turned
        return add(turned, div(sub(moved, mm(basis, inside)), rows(sizes, basis)))

    du = tangent(u, moved)
    if a.dtype in COMPLEXES:  # either vector of a pair could take the change of phase, as u does
        phase = div(imag(along), select(eq(values, like(values, 0)), like(values, 1), values))
        du = add(du, mul(u, rows(imaginary(phase), u)))
    return [u, values, vt], [du, dvalues, mh(tangent(mh(vt), mm(mh(da), u)))]


def _svd_shapes(m: int, n: int, vectors: str) -> list[Shape]:
    k = min(m, n)
    if vectors == "none":
        return [(k,)]
    return [(m, m), (k,), (n, n)] if vectors == "full" else [(m, k), (k,), (k, n)]


svd: Op = lapack(
    "svd",
    lambda a, vectors: np.linalg.svd(a, vectors == "full", vectors != "none"),
    _svd_shapes,
    square=False,
    jvp=_svd_jvp,
    dtypes=lambda dtype, vectors: [dtype, real_dtype(dtype), dtype][vectors == "none" :],
    multiple_results=True,
    params={"vectors": kinds.one_of("full", "thin", "none")},
)


def _pinv_jvp(da: Raw, x: Raw, a: Raw, rtol: float) -> Raw:
    """Golub and Pereyra's formula, which unlike the SVD's allows equal singular values."""
    if a.shape[-2] < a.shape[-1]:  # so that every square product is of the smaller size
        return mt(_pinv_jvp(mt(da), mt(x), mt(a), rtol))
    left, right = mm(mm(x, mh(x)), mh(da)), mm(mm(mh(da), mh(x)), x)
    both = add(left, right)
    return sub(sub(both, mm(add(mm(x, da), mm(left, a)), x)), mm(mm(x, a), right))


pinv: Op = lapack(
    "pinv",
    lambda a, rtol: np.linalg.pinv(a, rtol),
    lambda m, n, rtol: [(n, m)],
    square=False,
    jvp=partials(_pinv_jvp),
    params={"rtol": kinds.exactly(float)},
)


def _root_jvp(dx: Raw, out: Raw, x: Raw, order: float) -> Raw:
    # The zero is written sqrt(x), so that the curvature there is NaN and not a wrong number.
    zero = eq(x, like(x, 0))
    slope = div(out, mul(like(x, order), select(zero, like(x, 1), x)))
    return mul(dx, select(zero, sqrt(x), slope))


# x ** (1 / order), except that its slope at zero is zero: the last step of a norm.
root: Op = elementwise(
    "root",
    lambda x, order: np.sqrt(x) if order == 2 else np.power(x, x.dtype.type(1 / order)),
    _root_jvp,
    expand=lambda x, order: sqrt(x) if order == 2 else pow(x, like(x, 1 / order)),
    params={"order": lambda x: type(x) in (int, float) and x != 0},
)

"""Determinants, whose derivatives hold at singular matrices too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..interpreters.core import Op
from ..ir import Raw
from ..ir.types import COMPLEXES, real_dtype
from . import shape as s
from .complex import conjugated, imag, imaginary, real_part
from .elementwise import (
    add,
    as_dtype,
    div,
    eq,
    lt,
    mul,
    select,
    stop_gradient,
    sub,
)
from .linalg import (
    column_sums,
    identity,
    inverse,
    lapack,
    mh,
    mm,
    mt,
    positions,
    rows,
    svd,
    triangle,
)
from .reduction import reduce_prod
from .rules import partials
from .shape import like, reduce_sum


def _inner(a: Raw, b: Raw) -> Raw:
    return reduce_sum(mul(a, b), axes=(len(a.shape) - 2, len(a.shape) - 1))


def _slogdet_jvp(primals: Sequence[Raw], tangents: Sequence[Raw]) -> Any:
    (sign, size), change = slogdet(*primals), _inner(mt(inverse(*primals)), *tangents)
    turn = mul(sign, imaginary(imag(change))) if sign.dtype in COMPLEXES else None
    return [sign, size], [turn, real_part(change)]


slogdet: Op = lapack(
    "slogdet",
    np.linalg.slogdet,
    lambda m, n: [(), ()],
    jvp=_slogdet_jvp,
    dtypes=lambda dtype: [dtype, real_dtype(dtype)],
    multiple_results=True,
)
det: Op = lapack(
    "det", np.linalg.det, lambda m, n: [()], jvp=partials(lambda da, _, a: _inner(cofactors(a), da))
)


def _cofactors_eval(a: Raw) -> Raw:
    a = a.astype(np.promote_types(a.dtype, np.float64))
    if (abs(determinant := np.linalg.det(a)) > 1e-150).all():
        return determinant[..., None, None] * np.linalg.inv(a).mT
    u, values, vt = np.linalg.svd(a)
    others = np.where(np.eye(a.shape[-1]), 1, values[..., None, :]).prod(-1)
    return (u.conj() * (others * np.linalg.det(u @ vt)[..., None])[..., None, :]) @ vt.conj()


def _products_but_two(values: Raw, a: Raw) -> Raw:
    """At (i, j), the product of the other singular values; zero where i = j.

    It is the product of all but the last two, times ratios that are at most 1.
    """
    n, last, (row, column) = a.shape[-1], len(a.shape) - 2, positions(a.shape)
    divisors = rows(select(eq(values, like(values, 0)), like(values, 1), values), a)

    def ratio(k: int, divisor: Raw, position: Raw) -> Raw:
        value = s.leading(s.reshape(s.slice_axis(values, last, k, 1), shape=a.shape[:-2]), a.shape)
        return select(eq(position, like(position, k)), like(a, 1), div(value, divisor))

    head = s.leading(reduce_prod(s.slice_axis(values, last, 0, n - 2), axes=(last,)), a.shape)
    ratios = mul(ratio(n - 2, mt(divisors), row), ratio(n - 1, divisors, column))
    upper = triangle(mul(head, ratios), False, lt)
    return add(upper, mt(upper))


def _cofactors_jvp(da: Raw, _: Raw, a: Raw) -> Raw:
    """Through the inverse where that is accurate, and through the SVD for the other matrices.

    Only the first is smooth at equal singular values, which matters from the third order on.
    """
    if a.shape[-1] < 2:
        return None
    (values,), last = svd(stop_gradient(a), vectors="none"), len(a.shape) - 2
    top, bottom = (s.slice_axis(values, last, k, 1) for k in (0, a.shape[-1] - 1))
    regular = s.reshape(lt(top, mul(bottom, like(bottom, 100))), shape=a.shape[:-2])
    regular = s.leading(regular, a.shape)

    safe = select(regular, a, identity(a))
    x = mt(inverse(safe))
    scale, trace = (s.leading(y, a.shape) for y in (det(safe), _inner(x, da)))
    by_inverse = mul(scale, sub(mul(trace, x), mm(mm(x, mt(da)), x)))

    u, values, vt = svd(select(regular, stop_gradient(a), a), vectors="thin")
    e = mm(mm(mh(u), select(regular, like(a, 0), da)), mh(vt))
    products, eye = _products_but_two(as_dtype(values, a.dtype), a), identity(a)
    traces = column_sums(mul(products, mt(rows(column_sums(mul(e, eye)), a))))
    middle = sub(mul(eye, rows(traces, a)), mul(products, mt(e)))
    orientation = s.leading(det(stop_gradient(mm(u, vt))), a.shape)
    by_svd = mm(mm(conjugated(u), middle), conjugated(vt))
    return select(regular, by_inverse, mul(orientation, by_svd))


# The gradient of the determinant, which a singular matrix has too.
cofactors: Op = lapack(
    "cofactors", _cofactors_eval, lambda m, n: [(n, n)], jvp=partials(_cofactors_jvp)
)

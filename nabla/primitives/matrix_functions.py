"""The LU factorisation and the matrix square root, with SciPy's LAPACK on the host."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import NotDifferentiableError
from ..interpreters.core import Op
from ..interpreters.cotangents import is_linear, not_linear
from ..ir import Raw
from .elementwise import add, as_dtype, eq, lt, neg, sub
from .linalg import identity, lapack, mm, mt, positions, solve, triangle
from .rules import partials
from .shape import INDEX, leading


def _one_by_one(routine: Callable[..., Any], signature: str) -> Callable[..., Any]:
    def apply(*xs: Raw) -> Any:
        import scipy.linalg  # takes longer than the rest of `import nabla`

        if not xs[0].size:
            raise np.linalg.LinAlgError  # which gives results of the right shapes
        each = np.vectorize(lambda *ms: routine(scipy.linalg, *ms), signature=signature)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", scipy.linalg.LinAlgWarning)  # of a singular matrix
            return each(*xs)

    return apply


def _factor(scipy: Any, a: Raw) -> tuple[Raw, Raw, Raw]:
    packed, pivots = scipy.lu_factor(a)
    order = np.arange(len(a))
    for i, j in enumerate(pivots):
        order[[i, j]] = order[[j, i]]
    return packed, pivots, order


def _lu_jvp(primals: Sequence[Raw], tangents: Sequence[Raw]) -> Any:
    packed, _, order = outs = lu(*primals)
    if packed.shape[-1] != packed.shape[-2]:
        raise NotDifferentiableError("lu: only the factors of a square matrix have a derivative")
    low, up = add(triangle(packed, True, lt), identity(packed)), triangle(packed, False)
    columns = positions(packed.shape)[1]
    permutation = as_dtype(eq(leading(order, packed.shape), columns), packed.dtype)
    x = solve(low, mm(permutation, tangents[0]), part="lower")
    x = mt(solve(mt(up), mt(x), part="lower"))
    return outs, [add(mm(low, triangle(x, True, lt)), mm(triangle(x, False), up)), None, None]


# L and U in one matrix, LAPACK's pivots, and the order of a's rows in L @ U.
lu: Op = lapack(
    "lu",
    _one_by_one(_factor, "(m,n)->(m,n),(k),(m)"),
    lambda m, n: [(m, n), (min(m, n),), (m,)],
    square=False,
    dtypes=lambda dtype: [dtype, INDEX, INDEX],
    jvp=_lu_jvp,
    multiple_results=True,
)


def _root(scipy: Any, a: Raw) -> Raw:
    root = scipy.sqrtm(a.astype(np.result_type(a, np.float64)))
    if np.iscomplexobj(a):
        return root.astype(a.dtype)
    # Rounding can put an eigenvalue just below zero, and its root is then far larger than that.
    rounding = 4 * np.sqrt(np.finfo(a.dtype).eps) * abs(root).max()
    if not abs(root.imag).max() <= rounding < np.inf:
        raise np.linalg.LinAlgError
    return root.real


sqrtm: Op = lapack(
    "sqrtm",
    _one_by_one(_root, "(n,n)->(n,n)"),
    lambda m, n: [(n, n)],
    jvp=partials(lambda da, root, a: sylvester(root, da)),
)


def _sylvester_jvp(x: Raw, primals: Sequence[Raw], tangents: Sequence[Raw]) -> Raw:
    da, dc = tangents
    if da is not None:
        change = add(mm(da, x), mm(x, da))
        dc = neg(change) if dc is None else sub(dc, change)
    return sylvester(primals[0], dc)


def _sylvester_transpose(ct: Raw, a: Raw, c: Raw) -> list[Raw]:
    if is_linear(a):
        raise not_linear("sylvester")
    return [None, sylvester(mt(a), ct)]


def _sylvester(scipy: Any, a: Raw, c: Raw) -> Raw:
    return scipy.solve_sylvester(a, a, c)


# The x of a @ x + x @ a = c.
sylvester: Op = lapack(
    "sylvester",
    _one_by_one(_sylvester, "(n,n),(n,n)->(n,n)"),
    lambda m, n: [(n, n)],
    jvp=_sylvester_jvp,
    transpose=_sylvester_transpose,
)

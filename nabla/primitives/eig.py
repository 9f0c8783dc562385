"""The eigenvalues and eigenvectors of a general matrix, which are complex."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..interpreters.core import Op
from ..ir import Raw, kinds
from ..ir.types import complex_dtype
from . import linalg as la
from .complex import complex, conj, imag, real
from .elementwise import abs, as_dtype, div, eq, mul, select, sub
from .reduction import argmax
from .shape import like


def _eig_jvp(primals: Sequence[Raw], tangents: Sequence[Raw], vectors: bool) -> Any:
    w, v = eig(*primals, vectors=True)
    inside = la.solve(v, la.mm(as_dtype(tangents[0], v.dtype), v), part="all")
    dw = la.diagonal(inside)
    if not vectors:
        return [w], [dw]
    # Any multiple of a vector may be added to its tangent. LAPACK keeps the length at 1, which
    # fixes the real part of that multiple, and the largest element real, which fixes the rest.
    dv = la.mm(v, la.over_gaps(inside, w))
    largest = argmax(abs(real(v)), axis=len(v.shape) - 2)
    is_largest = eq(la.positions(v.shape)[0], la.rows(largest, v))
    at_largest = lambda x: la.column_sums(select(is_largest, x, like(x, 0)))
    stretch = real(la.column_sums(mul(conj(v), dv)))
    turn = div(at_largest(imag(dv)), at_largest(real(v)))
    return [w, v], [dw, sub(dv, mul(v, la.rows(complex(stretch, turn), v)))]


eig: Op = la.lapack(
    "eig",
    lambda a, vectors: (np.linalg.eig if vectors else np.linalg.eigvals)(a),
    lambda m, n, vectors: [(n,), (n, n)] if vectors else [(n,)],
    jvp=_eig_jvp,
    dtypes=lambda dtype, **_: [complex_dtype(dtype)] * 2,
    multiple_results=True,
    params={"vectors": kinds.FLAG},
)

"""Linear algebra with NumPy's names, over any batch of matrices and under every transform."""

from ..ops.contraction import cross, matmul, outer, tensordot, vecdot
from ..ops.shaping import matrix_transpose
from .diagonals import diagonal, trace
from .factorizations import (
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    matrix_rank,
    qr,
    slogdet,
    svd,
    svdvals,
)
from .norms import cond, matrix_norm, norm, vector_norm
from .solvers import inv, lstsq, matrix_power, multi_dot, pinv, solve, solve_triangular

__all__ = [
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

"""Distributions of vectors."""

from __future__ import annotations

import math

from ... import linalg
from ... import numpy as xp
from ...tensors.handle import ArrayLike
from ...tensors.tensor import Tensor
from ...tracebacks import entry_point
from .. import special as sp
from ..operands import floats, one_of
from ..special.elementary import LOG_ROOT_TAU
from .continuous import norm


def _sums_to_one(x: Tensor) -> Tensor:
    return abs(x.sum(0) - 1) <= max(1e-6, 8 * float(xp.finfo(x.dtype).eps))


def _wide(*xs: Tensor) -> list[Tensor]:
    """For a log density that is a small difference of terms like n log(n)."""
    return [x.astype(xp.float64) for x in xs]


class MultivariateNormal:
    """The normal distribution of vectors, along the last axis."""

    @entry_point
    def logpdf(
        self, x: ArrayLike, mean: ArrayLike, cov: ArrayLike, allow_singular: None = None
    ) -> Tensor:
        """For x and mean (..., n), and cov (..., n, n) or a scalar. A singular cov gives NaN."""
        name = "multivariate_normal.logpdf"
        one_of(name, "allow_singular", allow_singular, None, False)
        x, mean, cov = floats(name, x, mean, cov)
        if not mean.ndim or not cov.ndim:
            terms = norm.logpdf(x, mean, xp.sqrt(cov))
            if mean.ndim or cov.ndim < 2:
                return terms.sum(-1) if mean.ndim else terms
        n = mean._shape[-1:]
        if not n or cov._shape[-2:] != n * 2 or x._shape[-1:] not in (n, (), (1,)):
            raise ValueError(
                f"{name}: x, mean and cov must have shapes (..., n), (..., n) and (..., n, n), but "
                f"have {x.shape}, {mean.shape} and {cov.shape}"
            )
        low = linalg.cholesky(cov)
        z = linalg.solve_triangular(low, (x - mean)[..., None], lower=True)[..., 0]
        return -(z * z).sum(-1) / 2 - (xp.log(linalg.diagonal(low)) + LOG_ROOT_TAU).sum(-1)

    def pdf(self, x: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> Tensor:
        """The density."""
        return xp.exp(self.logpdf(x, mean, cov))


class Dirichlet:
    """The distribution of probabilities, which lie along the *first* axis, as in SciPy."""

    @entry_point
    def logpdf(self, x: ArrayLike, alpha: ArrayLike) -> Tensor:
        """For a vector `alpha`. `x` may leave out its last entry; off the simplex it gives -inf."""
        x, alpha = floats("dirichlet.logpdf", x, alpha)
        if alpha.ndim != 1 or not x.ndim or alpha._shape[0] - x._shape[0] not in (0, 1):
            raise ValueError(
                "dirichlet.logpdf: alpha must have shape (n,), and x (n, ...) or (n - 1, ...), but "
                f"they have {alpha.shape} and {x.shape}"
            )
        if x._shape[0] != alpha._shape[0]:
            x = xp.concatenate([x, 1 - x.sum(0, keepdims=True)])
        inside = ((x >= 0).all(0) & _sums_to_one(x)) | xp.isnan(x).any(0)
        dtype, (x, alpha) = x.dtype, _wide(x, alpha)
        terms = sp.xlogy(alpha.reshape((-1,) + (1,) * (x.ndim - 1)) - 1, x).sum(0)
        out = terms + sp.gammaln(alpha.sum()) - sp.gammaln(alpha).sum()
        return xp.where((alpha > 0).all(), xp.where(inside, out, -math.inf), math.nan).astype(dtype)

    def pdf(self, x: ArrayLike, alpha: ArrayLike) -> Tensor:
        """The density."""
        return xp.exp(self.logpdf(x, alpha))


class Multinomial:
    """The counts of outcomes in `n` trials, along the last axis."""

    @entry_point
    def logpmf(self, x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Tensor:
        """The logarithm of the probability of the counts `x`, given the chances `p`."""
        x, n, p = floats("multinomial.logpmf", x, n, p)
        dtype, (x, n, p) = x.dtype, _wide(x, n, p)
        out = (sp.gammaln(n + 1) + (sp.xlogy(x, p) - sp.gammaln(x + 1)).sum(-1)).astype(dtype)
        possible = ((x >= 0) & (x == xp.floor(x))).all(-1) & (x.sum(-1) == n)
        return xp.where((p >= 0).all(-1), xp.where(possible, out, -math.inf), math.nan)

    def pmf(self, x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Tensor:
        """The probability."""
        return xp.exp(self.logpmf(x, n, p))


multivariate_normal, dirichlet, multinomial = MultivariateNormal(), Dirichlet(), Multinomial()

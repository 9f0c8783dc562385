"""A density estimated from samples."""

from __future__ import annotations

from typing import Any

from ... import linalg, random
from ... import numpy as xp
from ...tensors.handle import ArrayLike, as_shape, wide
from ...tensors.tensor import Tensor
from ...tracebacks import entry_point
from ...tree_util import register_pytree_node_class
from ..operands import floats, one_of
from ..special import ndtr
from ..special.elementary import LOG_ROOT_TAU


@register_pytree_node_class
class gaussian_kde:
    """A normal kernel at each column of `dataset`, which has shape (d, n) or (n,). It is a pytree.

    The kernels' covariance is the data's, times the square of a factor. `bw_method` is that factor,
    a function of this object that gives it, or the rule "scott" (the default) or "silverman".
    """

    @entry_point
    def __init__(self, dataset: ArrayLike, bw_method: Any = None, weights: ArrayLike = None):
        data, shares = floats("gaussian_kde", dataset, 1 if weights is None else weights)
        data, shares = wide(data), wide(shares)
        self.dataset = data = xp.atleast_2d(data)
        if data.ndim != 2 or self.n < 2 or (weights is not None and shares._shape != (self.n,)):
            raise ValueError(
                "gaussian_kde: the dataset must have shape (d, n) with n > 1, and the weights "
                f"(n,), but they have {data.shape} and {None if weights is None else shares.shape}"
            )
        shares = xp.broadcast_to(shares, (self.n,))
        self.weights = shares / shares.sum()
        if callable(bw_method):
            factor = bw_method(self)
        elif bw_method is None or isinstance(bw_method, str):
            one_of("gaussian_kde", "bw_method", bw_method, None, "scott", "silverman")
            size = self.neff * (self.d + 2) / 4 if bw_method == "silverman" else self.neff
            factor = size ** (-1 / (self.d + 4))
        else:
            factor = bw_method
        centred = data - (data @ self.weights)[:, None]
        self.covariance = (centred * self.weights) @ centred.T / (1 - 1 / self.neff) * factor**2

    def tree_flatten(self) -> Any:
        """Its tensors, and the rest."""
        return (self.dataset, self.weights, self.covariance), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> gaussian_kde:
        """Undoes `tree_flatten`."""
        kde = object.__new__(cls)
        kde.dataset, kde.weights, kde.covariance = leaves
        return kde

    @property
    def d(self) -> int:
        """The number of dimensions."""
        return self.dataset.shape[0]

    @property
    def n(self) -> int:
        """The number of samples."""
        return self.dataset.shape[1]

    @property
    def neff(self) -> Tensor:
        """The effective number of samples, given their weights."""
        return 1 / (self.weights @ self.weights)

    @property
    def inv_cov(self) -> Tensor:
        """The inverse of `covariance`."""
        return linalg.inv(self.covariance)

    def _log_density(self, points: ArrayLike, covariance: Tensor) -> Tensor:
        points = xp.atleast_2d(points)
        points = points.T if points._shape == (1, self.d) else points
        if points.ndim != 2 or points._shape[0] != self.d:
            raise ValueError(
                f"gaussian_kde: the points must have shape ({self.d}, m), but have {points.shape}"
            )
        low, centre = linalg.cholesky(covariance), self.dataset.mean(1, keepdims=True)
        x, y = (
            linalg.solve_triangular(low, v - centre, lower=True) for v in (points, self.dataset)
        )
        squares = ((x[:, :, None] - y[:, None, :]) ** 2).sum(0)
        volume = (xp.log(linalg.diagonal(low)) + LOG_ROOT_TAU).sum()
        return xp.logsumexp(-squares / 2, 1, self.weights) - volume

    @entry_point
    def logpdf(self, x: ArrayLike) -> Tensor:
        """The logarithm of the density at each column of `x`."""
        return self._log_density(x, self.covariance)

    def evaluate(self, points: ArrayLike) -> Tensor:
        """The density at each column of `points`."""
        return xp.exp(self.logpdf(points))

    __call__ = pdf = evaluate

    def integrate_gaussian(self, mean: ArrayLike, cov: ArrayLike) -> Tensor:
        """The integral of the product with a normal density."""
        return xp.exp(self._log_density(xp.reshape(mean, (-1, 1)), self.covariance + cov))[0]

    def integrate_kde(self, other: gaussian_kde) -> Tensor:
        """The integral of the product with another estimate."""
        both = self.covariance + other.covariance
        return xp.exp(self._log_density(other.dataset, both)) @ other.weights

    def integrate_box_1d(self, low: ArrayLike, high: ArrayLike) -> Tensor:
        """The mass between two bounds, in one dimension."""
        if self.d != 1:
            raise ValueError(f"integrate_box_1d: the data have {self.d} dimensions, not 1")
        a, b = ((end - self.dataset[0]) / xp.sqrt(self.covariance[0, 0]) for end in (low, high))
        return xp.where(a > 0, ndtr(-a) - ndtr(-b), ndtr(b) - ndtr(a)) @ self.weights

    def resample(self, key: ArrayLike, shape: Any = ()) -> Tensor:
        """Draws from the estimate, of shape (d, *shape)."""
        (first, second), shape = random.split(key), as_shape("resample", shape)
        picks = random.choice(first, self.n, shape, p=self.weights)
        centre = xp.zeros(self.d, self.dataset.dtype)
        noise = random.multivariate_normal(second, centre, self.covariance, shape, centre.dtype)
        return self.dataset[:, picks] + xp.moveaxis(noise, -1, 0)

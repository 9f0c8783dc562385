"""A symmetric matrix's trace and spectrum as a whole, from its products with random signs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..ops.creation import arange, asarray, zeros
from ..ops.elementwise import exp
from ..primitives.threefry import fold_in, signs
from ..pytrees.roles import BUFFER, FROZEN
from ..tensors.handle import ArrayLike, is_array, unwrap, wrap
from ..tensors.stream import as_key
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from ..transforms.control.loops import scan
from .batches import as_count
from .curvature import Curvature
from .kronecker import Kronecker
from .krylov import Product, Space, length, ritz, scale_of
from .sparse import SparseMatrix


class Estimate(NamedTuple):
    """What `hutchinson_trace` returns: the mean over the samples, and its standard error."""

    value: Tensor
    error: Tensor


class Density(NamedTuple):
    """What `spectral_density` returns: about `weights[i]` of the eigenvalues lie near `nodes[i]`.

    The weights sum to 1, so `weights @ f(nodes)` estimates the mean of f over the eigenvalues.
    """

    nodes: Tensor
    weights: Tensor

    def smoothed(self, points: ArrayLike, width: ArrayLike) -> Tensor:
        """The density at these points, with a Gaussian of deviation `width` around each node."""
        distance = (asarray(points, self.nodes.dtype)[..., None] - self.nodes) / width
        return exp(-distance * distance / 2) @ self.weights / (abs(width) * math.sqrt(2 * math.pi))


def _vector_for(name: str, matrix: Any) -> Any:
    if isinstance(matrix, Curvature):
        return matrix._point
    if isinstance(matrix, Kronecker):
        return matrix._zeros()
    if not (is_array(matrix) or isinstance(matrix, SparseMatrix)):
        raise TypeError(
            f"{name}: for a {type(matrix).__name__}, give `like`, a vector that it takes"
        )
    if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name}: the matrix must be square, but has shape {matrix.shape}")
    entries = unwrap(matrix if is_array(matrix) else matrix.data)
    return zeros(matrix.shape[0], entries.dtype) * 1.0  # so that integers give floats


def _probed(
    name: str,
    matrix: Any,
    key: Any,
    samples: int,
    like: Any,
    measure: Callable[[Product, Tensor], Any],
) -> Any:
    """`measure` of one probe after another."""
    like = _vector_for(name, matrix) if like is None else like
    space = Space(name, like, held=[FROZEN, BUFFER])
    words, product = as_key(name, key, "`key`"), space.product(matrix, "the matrix")

    def sample(_: None, i: Tensor) -> Any:
        probe = signs(fold_in(words, unwrap(i)), space.vector._shape, space.vector.dtype)
        return None, measure(product, wrap(probe))

    return scan(sample, None, arange(as_count(name, "samples", samples), dtype="int64"))[1]


@entry_point
def hutchinson_trace(
    matrix: Any, key: ArrayLike, samples: int = 100, *, like: Any = None
) -> Estimate:
    """The trace, as the mean of `v @ A @ v` over vectors of random signs, one product each.

    `matrix` is as for `conjugate_gradient`. A plain function also needs `like`, a pytree like the
    vectors that it takes. A module's buffers and frozen parameters are left out.
    """
    values = _probed("hutchinson_trace", matrix, key, samples, like, lambda times, v: v @ times(v))
    scale, count = scale_of(values), len(values)
    mean = (values := values / scale).mean()
    return Estimate(scale * mean, scale * length(values - mean) / math.sqrt(count * (count - 1)))


@entry_point
def spectral_density(
    matrix: Any, key: ArrayLike, steps: int = 64, samples: int = 4, *, like: Any = None
) -> Density:
    """How a symmetric matrix's eigenvalues are spread, by stochastic Lanczos quadrature.

    Each sample takes `steps` products and keeps as many vectors. It is unbiased for polynomials of
    a degree under `2 * steps`. The other arguments are as for `hutchinson_trace`.
    """
    steps = as_count("spectral_density", "steps", steps)

    def quadrature(times: Product, v: Tensor) -> tuple[Tensor, Tensor]:
        if not len(v):
            raise ValueError("spectral_density: the matrix is empty, so it has no eigenvalue")
        nodes, mixes, _, _ = ritz(times, v, min(steps, len(v)))
        return nodes, mixes[0] * mixes[0]

    nodes, weights = _probed("spectral_density", matrix, key, samples, like, quadrature)
    return Density(nodes.reshape(-1), weights.reshape(-1) / len(weights))

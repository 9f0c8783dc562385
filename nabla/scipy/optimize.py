"""Minimisation of a smooth function of a vector."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .. import linalg
from .. import numpy as xp
from ..derivatives.implicit import custom_root
from ..derivatives.jacobian import jacfwd
from ..derivatives.slopes import with_slopes
from ..ops.special import constant
from ..pytrees.tree import tree_map
from ..tensors.handle import ArrayLike
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from ..transforms.autodiff import grad, scalar_only, value_and_grad
from ..transforms.control.loops import while_loop
from .operands import floats, one_of

__all__ = ["OptimizeResults", "minimize"]


class OptimizeResults(NamedTuple):
    """`status` is 0 for success, 1 at `maxiter`, and 3 if a line search failed."""

    x: Tensor
    success: Tensor
    status: Tensor
    fun: Tensor
    jac: Tensor
    hess_inv: Tensor
    nfev: Tensor
    njev: Tensor
    nit: Tensor


class _Point(NamedTuple):
    x: Tensor
    value: Tensor
    gradient: Tensor


def _line_search(
    at: Callable[..., _Point], start: _Point, move: Tensor, t: Tensor, most: int
) -> Any:
    """A point that meets Wolfe's conditions, whether it found one, and how many it tried."""
    slope = start.gradient @ move
    noise = float(xp.finfo(start.value.dtype).eps) ** 0.6 * abs(start.value)

    def attempt(state: Any) -> Any:
        _, _, tries, t, low, high = state
        new = at(start.x + t * move)
        rise, new_slope = new.value - start.value, new.gradient @ move
        # Near a minimum the values drown in rounding, but the slopes still show a decrease.
        lower = (rise <= 1e-4 * t * slope) | ((rise <= noise) & (new_slope <= -0.8 * slope))
        lower &= xp.isfinite(new_slope) & xp.isfinite(rise)
        low, high = xp.where(lower, t, low), xp.where(lower, high, t)
        parabola = xp.nan_to_num(-slope * t * t / (2 * (rise - slope * t))).astype(t.dtype)
        inside = xp.where(low > 0, (low + high) / 2, xp.clip(parabola, t / 10, t / 2))
        found = lower & (new_slope >= 0.9 * slope)
        return new, found, tries + 1, xp.where(xp.isinf(high), 4 * t, inside), low, high

    state = start, False, 0, t, xp.zeros_like(t), xp.full_like(t, math.inf)
    return while_loop(lambda state: ~state[1] & (state[2] < most), attempt, state)[:3]


def _bfgs(fun: Callable[[Tensor], Tensor], x0: Tensor, options: dict[str, Any]) -> Any:
    at = lambda x: _Point(x, *value_and_grad(fun)(x))
    converged = lambda point: linalg.norm(point.gradient, options["norm"]) <= options["gtol"]

    def unfinished(state: Any) -> Tensor:
        return ~converged(state[0]) & state[2] & (state[3] < options["maxiter"])

    def step(state: Any) -> Any:
        point, inverse, _, steps, calls = state
        move = -inverse @ point.gradient
        t = xp.where(steps == 0, xp.minimum(1, 1 / linalg.norm(move)), 1)
        new, found, tries = _line_search(at, point, move, t, options["line_search_maxiter"])
        s, y = new.x - point.x, new.gradient - point.gradient
        u, image = s / (s @ y), inverse @ y
        change = xp.outer(u, s + (y @ image) * u - image) - xp.outer(image, u)
        inverse = xp.where(found & (s @ y > 0), inverse + change, inverse)
        point = tree_map(lambda a, b: xp.where(found, a, b), new, point)
        return point, inverse, found, steps + found, calls + tries

    start = at(x0), xp.eye(x0._size, dtype=x0.dtype), True, 0, 1
    point, inverse, found, steps, calls = while_loop(unfinished, step, start)
    success = converged(point) & xp.isfinite(point.value)
    status = xp.where(success, 0, xp.where(found & xp.isfinite(point.value), 1, 3))
    return point.x, (success, status, point.gradient, inverse, calls, steps)


_GUARDED = (lambda out, x, factor: factor, "minimize: success has no derivative")


@entry_point
def minimize(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: tuple[Any, ...] = (),
    *,
    method: str,
    tol: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResults:
    """Minimises the scalar `fun(x, *args)` from the vector `x0`. The only `method` is "BFGS".

    It stops when the gradient's `norm` (inf) is at most `gtol` (`tol`, or 1e-5). Those are
    `options`, with `maxiter` (200 for each element) and `line_search_maxiter` (30).

    `x` and `fun` have the derivatives of an exact minimum, in `args` and in what `fun` closes
    over; those of `x` are NaN without `success`. The other results are constants.
    """
    one_of("minimize", "method", str(method).upper(), "BFGS")
    (x0,) = floats("minimize", x0)
    if x0.ndim != 1:
        raise ValueError(f"minimize: x0 must be a vector, but has shape {x0.shape}; see nb.ravel")
    if not isinstance(args, tuple):
        raise TypeError(f"minimize: args must be a tuple, but is a {type(args).__name__}")
    settings = {"gtol": 1e-5 if tol is None else tol, "norm": math.inf, "line_search_maxiter": 30}
    settings["maxiter"] = 200 * x0._size
    for option, value in (options or {}).items():
        one_of("minimize", "an option", option, *settings)
        settings[option] = settings[option] if value is None else value
    scalar = scalar_only("minimize", lambda x: fun(x, *args))
    objective = lambda x: xp.reshape(scalar(x), ())
    x, (success, status, gradient, inverse, calls, steps) = custom_root(
        grad(objective),
        x0,
        lambda _, x: _bfgs(objective, x, settings),
        lambda hessian, y: linalg.solve(jacfwd(hessian)(xp.zeros_like(x0)), y),
        has_aux=True,
    )
    factor = xp.where(success, xp.ones_like(x0), math.nan)
    x = with_slopes(constant(x), [x, factor], _GUARDED)
    return OptimizeResults(x, success, status, objective(x), gradient, inverse, calls, calls, steps)

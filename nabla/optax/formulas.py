"""The arithmetic of the optimizers on single tensors, which `nn.optim` shares.

A setting may be a Python number, a run-time number or a tensor. Python's numbers have 53 bits, so
differences such as `1 - decay` are taken before they meet a float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import primitives as p
from ..interpreters.stage import stage_closed
from ..ir import Raw, type_of
from ..ops import elementwise as e
from ..ops.squares import as_unit
from ..primitives.custom import LazyRule
from ..tensors.handle import fitted, host_value, is_array, is_known, is_traced, unwrap, wide, wrap
from ..tensors.tensor import Tensor
from ..transforms.control.branches import cond
from .leaves import cast, widest

Scalar = Any  # a number, or a tensor with no axes


def require(name: str, below: float = math.inf, **settings: Any) -> None:
    """Each lies in [0, below). Values that are known only at run time cannot be checked."""
    for key, value in settings.items():
        if is_known(value) and not 0 <= value < below:
            raise ValueError(f"{name}: {key} must be in [0, {below}), but is {value}")


def require_bound(name: str, **bound: Any) -> None:
    """Infinity is a bound too: it turns clipping off."""
    require(name, **{k: x for k, x in bound.items() if is_known(x) and x != math.inf})


def like(setting: Scalar, x: Tensor) -> Scalar:
    """A setting that leaves the dtype and the shape of `x` as they are."""
    if not is_array(setting):
        return setting
    value = unwrap(setting, x.dtype)
    return wrap(
        fitted("a learning rate or other setting", value, x._shape) if value.shape else value
    )


def times(setting: Scalar, x: Tensor) -> Tensor:
    return x * like(setting, x)


def plus(x: Tensor, weight: Scalar, y: Tensor) -> Tensor:
    """x + weight * y, at no cost if the weight is known to be zero."""
    return x if is_known(weight) and weight == 0 else x + times(weight, y)


def branch(condition: Tensor, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    """`cond`, which traces `no` first, or Python's own `if` where the condition has a value."""
    if is_traced(condition):
        return cond(condition, yes, no)
    return yes() if condition else no()


def _root_jvp(x: Raw, dx: Raw) -> list[Raw]:
    out = root(wrap(x))
    slope = e.where(out == 0, 0, 0.5 / e.where(out == 0, 1, out))
    return [unwrap(out), p.mul(dx, unwrap(slope))]


def root(x: Tensor) -> Tensor:
    """The square root of a sum of squares. At zero its slope is 0, since the squares' is.

    The true slope there is infinite, and infinity times zero would put a NaN in the derivative of
    any step with a zero in its gradient. A custom rule adds nothing to the step itself.
    """
    if host_value(x) is not None:
        return e.sqrt(x)
    # `nb.custom_jvp` would stage the rule at once, which doubles the time to trace a step.
    kind = type_of(value := unwrap(x))
    rule = LazyRule("root", ("root", kind), lambda: stage_closed(_root_jvp, [kind, kind]))
    body = stage_closed(lambda x: [p.sqrt(x)], [kind])
    return wrap(p.custom_jvp(value, body=body, rule=rule, consts=0)[0])


def average(mean: Tensor, x: Tensor, decay: Scalar) -> Tensor:
    return times(decay, mean) + times(1 - decay, x)


def average_square(mean: Tensor, x: Tensor, decay: Scalar) -> Tensor:
    """One factor shrinks first: 1e20 squared is no float32, but a thousandth of it is."""
    return times(decay, mean) + times(1 - decay, x) * x


def gathered(decay: Scalar, count: Any, dtype: np.dtype) -> Scalar:
    """1 - decay ** count: the weight that an average from zero has gathered, and so its bias.

    As written that cancels: in float32 a decay of 1 - 1e-8 is 1, and the weight would be 0.
    """
    if is_known(decay) and decay == 0:
        return 1.0
    if is_known(decay) and is_known(count):
        return -math.expm1(count * math.log(decay))
    count = cast(count, dtype)
    if is_known(decay):
        return -e.expm1(count * math.log(decay))
    rest = cast(1 - decay, dtype)
    return e.where(rest < 0.5, -e.expm1(count * e.log1p(-rest)), 1 - (1 - rest) ** count)


def momentum(
    grad: Tensor, trace: Tensor, decay: Scalar, nesterov: bool = False
) -> tuple[Tensor, Tensor]:
    """The direction, and the new trace."""
    trace = plus(grad, decay, trace)
    return plus(grad, decay, trace) if nesterov else trace, trace


def unbiased_weights(decay: Scalar, count: Any, dtype: np.dtype, nesterov: bool) -> list[Scalar]:
    """Those of a new average and of the gradient in the mean; Nesterov's looks a step ahead."""
    if not nesterov:
        return [1 / gathered(decay, count, dtype), 0]
    return [decay / gathered(decay, count + 1, dtype), (1 - decay) / gathered(decay, count, dtype)]


def over_root(x: Tensor, square: Tensor, inside: Scalar, outside: Scalar) -> Tensor:
    """x / (sqrt(square + inside) + outside), with no work for an epsilon that is known to be 0."""
    added = lambda y, eps: y if is_known(eps) and eps == 0 else y + like(eps, y)
    return x / added(root(added(square, inside)), outside)


def adam(
    count: Any,
    dtype: np.dtype,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar = 0.0,
    nesterov: bool = False,
) -> Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    """The function from `(grad, m, v)` to `(direction, m, v)`. With no `count`, the bias stays.

    The correction c of v moves into scalars, by m / (√(v / c) + eps) = √c m / (√v + √c eps). That
    saves a pass over the tensor, and v / c could overflow.
    """
    of_mean, of_grad = 1.0, 0
    if count is not None:
        of_mean, of_grad = unbiased_weights(b1, count, dtype, nesterov)
        weight = gathered(b2, count, dtype)
        if not (is_known(eps_root) and eps_root == 0):
            eps_root = eps_root * weight
        shrink = weight**0.5
        of_mean, of_grad, eps = of_mean * shrink, of_grad * shrink if nesterov else 0, eps * shrink

    def rule(grad: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        m, v = average(m, grad, b1), average_square(v, grad, b2)
        return over_root(plus(times(of_mean, m), of_grad, grad), v, eps_root, eps), m, v

    return rule


def dot(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> Tensor:
    """The inner product of two lists of tensors."""
    terms = [(x * y).sum() for x, y in zip(xs, ys)]
    return sum(terms[1:], terms[0]) if terms else wide(0.0)


def _measured(values: Sequence[Tensor], use: Callable[[Tensor, Any], Any]) -> Any:
    """`use(size, unit)`, where size * unit is the Euclidean norm of all the values together.

    The squares of 1e20 and of 1e-25 are no float32. If the plain sum shows such a risk, it is taken
    again in units of the largest element. Otherwise the unit is 1, and there is no second pass.
    """
    dtype = widest(values)
    values = [cast(x, dtype) for x in values if x._size != 0]
    total, limit = dot(values, values), math.sqrt(np.finfo(dtype).max)

    def carefully() -> Any:
        peak = cast(0, dtype)
        for x in values:
            peak = e.maximum(peak, e.abs(wrap(p.stop_gradient(unwrap(x)))).max())
        unit = wrap(as_unit(unwrap(peak)))
        scaled = [x / unit for x in values]
        return use(root(dot(scaled, scaled)), unit)

    is_risky = (total < 1 / limit) | (total > limit)
    return branch(is_risky, carefully, lambda: use(e.sqrt(total), cast(1, dtype)))


def norm(*values: Tensor) -> Tensor:
    return _measured(values, e.multiply)


def rms(x: Tensor) -> Tensor:
    return _measured([x], lambda size, unit: size / max(x._size, 1) ** 0.5 * unit)


def clipped(values: Sequence[Tensor], max_norm: Scalar) -> tuple[list[Tensor], Tensor]:
    """The values scaled together to a norm of at most `max_norm`, and their norm before that."""

    def scales(size: Tensor, unit: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Two, since the one factor max_norm / norm may be too small for the dtype."""
        fits = size * unit <= like(max_norm, size)
        return size * unit, e.where(fits, 1, unit), e.where(fits, 1, like(max_norm, size) / size)

    before, divisor, factor = _measured(values, scales)
    return [times(factor, x / like(divisor, x)) for x in values], before

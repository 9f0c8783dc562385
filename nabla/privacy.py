"""Gaussian noise for gradients, and the gradient of DP-SGD, which is clipped and then noised."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import primitives as p
from .derivatives.batches import refuse_lists
from .derivatives.clipping import Clipping, is_one_number, like_parameters
from .interpreters.flags import chosen, merge
from .ir import ArrayType, Raw, Shape, is_float
from .ops.elementwise import cos, log, sin, sqrt
from .ops.special import hypot
from .pytrees.flat import Flat, is_differentiable
from .pytrees.roles import BUFFER, FROZEN
from .random.continuous import unit_interval
from .random.keys import as_key, subkeys
from .tensors.dtypes import DType
from .tensors.handle import ArrayLike, is_array_like, is_known, unwrap, wrap
from .tensors.stream import next_key
from .tracebacks import entry_point
from .transforms.boundary import label, transformed

# A norm is rounded, so a gradient is clipped to this many last places under its bound. It can
# overshoot by about 100 where a weight's uses cancel as far as `passes.reorder` lets them.
_SLACK = 512


def _from_the_system(_: Raw, results: Sequence[ArrayType]) -> list[Raw]:
    return [np.frombuffer(os.urandom(8), DType.uint32).copy() for _ in results]


def _keys(name: str, key: ArrayLike | None, count: int) -> list[Raw]:
    if key is None:
        # An effect runs at every call and every step of a loop. Its operand differs between the
        # lanes of a `vmap`, so it runs for each of those too.
        types = (ArrayType((2,), DType.uint32),) * count
        return p.callback.io_callback(next_key(), function=_from_the_system, results=types)
    if not is_array_like(key) or unwrap(key).dtype != DType.uint32:
        raise TypeError(f"{name}: key must be None or from nb.random.key, but is {key!r:.60}")
    return subkeys(as_key(name, key), count)


def _normal(key: Raw, shape: Shape) -> Any:
    """Draws in float64, where the Box-Muller transform is many times quicker than erf_inv.

    A float32 draw has 2^23 values and never passes 5.5 deviations. Among a million weights, a
    result that only one of two neighbouring data sets could give would soon occur.
    """
    size = int(math.prod(shape))
    u, v = (wrap(unit_interval(k, (-(-size // 2),), DType.float64)) for k in subkeys(key))
    radius, angle = sqrt(-2 * log(1 - u)), 2 * math.pi * v
    both = p.concatenate(unwrap(radius * cos(angle)), unwrap(radius * sin(angle)), axis=0)
    return wrap(p.reshaped(p.slice_axis(both, 0, 0, size), shape))


def _noised(name: str, values: Sequence[Raw], std: Any, key: ArrayLike | None) -> list[Any]:
    """The sums stay in float64, so that the caller's rounding comes after the noise."""
    if wrong := [x.dtype for x in values if not is_float(x.dtype)]:
        raise TypeError(f"{name}: a leaf is {wrong[0]}; train its .real and .imag as two leaves")
    scale, pairs = wrap(unwrap(std, DType.float64)), zip(values, _keys(name, key, len(values)))
    return [wrap(p.as_dtype(x, DType.float64)) + scale * _normal(k, x.shape) for x, k in pairs]


def _require_scale(name: str, what: str, x: Any, may_be_zero: bool) -> None:
    if not is_one_number(x):
        raise TypeError(f"{name}: {what} must be one number, but is {x!r:.60}")
    if is_known(x) and not (0 < x < math.inf or (may_be_zero and x == 0)):
        least = "at least 0" if may_be_zero else "positive"
        raise ValueError(f"{name}: {what} must be finite and {least}, but is {x}")


@entry_point
def add_noise(tree: Any, std: Any, key: ArrayLike | None = None) -> Any:
    """The tree with independent normal noise of deviation `std` on each element that trains.

    A module's buffers and frozen parameters, and leaves that are not floats, stay as they are.
    Without a `key`, the operating system seeds the noise anew at every call, under `compile` too,
    and `nb.seed` has no effect on it. With one, the same key gives the same noise.
    """
    _require_scale("add_noise", "std", std, may_be_zero=True)
    flat = Flat(tree, is_differentiable)
    trains = [role not in (BUFFER, FROZEN) for role in flat.roles]
    noisy = merge(trains, _noised("add_noise", chosen(trains, flat.values), std, key))
    return flat.rebuild(x if y is None else unwrap(y, x.dtype) for x, y in zip(flat.values, noisy))


def private_grad(
    loss: Callable[..., Any],
    max_norm: Any,
    noise_multiplier: Any,
    expected_batch_size: Any,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """The gradient of DP-SGD: `(clipped sum + noise) / expected_batch_size`.

    The result is called as `(params, *batch, mask=None, key=None)`. The sum, `mask` and the options
    are those of `clipped_grad` with `skip_nonfinite`, and the noise and `key` those of `add_noise`.
    Its deviation is `noise_multiplier` times `max_norm`, or with several bounds, times the root of
    the sum of their squares. An empty batch gives noise alone. `aux` gets none, and is not private.
    """
    name = label("private_grad", loss)
    clipping = Clipping(
        name, loss, max_norm, has_aux, chunk_size, skip_nonfinite=True, slack=_SLACK
    )
    for bound in clipping.bounds:
        _require_scale(name, "max_norm", bound, may_be_zero=False)
    _require_scale(name, "noise_multiplier", noise_multiplier, may_be_zero=True)
    _require_scale(name, "expected_batch_size", expected_batch_size, may_be_zero=False)

    @transformed(loss)
    def private(params: Any, *batch: Any, mask: Any = None, key: ArrayLike | None = None) -> Any:
        refuse_lists(name, batch)
        flat = Flat(params, is_differentiable)
        sums, _, aux = clipping(flat, batch, mask)
        layers = clipping.layer_of_each(flat)
        sensitivity = wrap(unwrap(0, DType.float64))
        for layer in sorted({k for k in layers if k is not None}):
            sensitivity = hypot(sensitivity, wrap(unwrap(clipping.bounds[layer], DType.float64)))
        trains = [x is not None for x in sums]
        values = [*map(unwrap, chosen(trains, sums))]
        noisy = _noised(name, values, sensitivity * noise_multiplier, key)
        grads = like_parameters(flat, merge(trains, [x / expected_batch_size for x in noisy]))
        return (grads, aux) if has_aux else grads

    return private

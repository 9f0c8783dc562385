"""Checks derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..ir.types import ArrayType, real_dtype
from ..pytrees.flat import Flat, is_differentiable
from ..tensors.handle import unwrap, wrap
from ..tracebacks import entry_point
from .autodiff import jvp, vjp

_STEP_AND_TOLERANCE = {8: (1e-5, 1e-5), 4: (2**-8, 1e-2), 2: (2**-3, 2e-1)}  # by bytes per float


def _numbers(tree: Any) -> list[np.ndarray]:
    return [
        np.asarray(wrap(x), complex if x.dtype.kind == "c" else float)
        for x in Flat(tree, is_differentiable).values
    ]


@entry_point
def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 2,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Raises AssertionError unless the derivatives of `f` at `args` match finite differences.

    Every sequence of `modes` up to `order` is tried along a seeded random direction. Pass float64
    arguments for a strict check: the default step and tolerances follow the coarsest dtype.
    """
    if order < 1 or not modes or not set(modes) <= {"fwd", "rev"}:
        raise ValueError(
            f'check_grads: needs order >= 1 and the modes "fwd" or "rev", not {order}, {modes}'
        )
    rng, point = np.random.default_rng(0), Flat(tuple(args), is_differentiable)
    if not point.values:
        raise TypeError("check_grads: no argument is a float, so there is nothing to check")
    step, tolerance = _STEP_AND_TOLERANCE[min(real_dtype(t.dtype).itemsize for t in point.types)]
    step = eps or step
    limits = {
        "atol": tolerance if atol is None else atol,
        "rtol": tolerance if rtol is None else rtol,
    }

    def draw(t: ArrayType) -> np.ndarray:
        x = rng.normal(size=t.shape)
        return np.asarray(x + 1j * rng.normal(size=t.shape) if t.dtype.kind == "c" else x)

    def random_like(tree: Any) -> Any:
        flat = Flat(tree, is_differentiable)
        return flat.fill(wrap(unwrap(draw(t), t.dtype)) for t in flat.types)

    def inner(a: Sequence[np.ndarray], b: Sequence[np.ndarray]) -> float:
        return sum(float(np.sum(x * y).real) for x, y in zip(a, b, strict=True))

    def check(g: Callable[..., Any], history: tuple[str, ...]) -> None:
        xs, direction = point.rebuild(point.values), random_like(tuple(args))

        def moved(h: float) -> list[np.ndarray]:
            triples = zip(_numbers(xs), _numbers(direction), point.types)
            return _numbers(
                g(*point.rebuild(unwrap(np.asarray(x + h * v), t.dtype) for x, v, t in triples))
            )

        slopes = [(a - b) / (2 * step) for a, b in zip(moved(step), moved(-step))]
        out = g(*xs)
        cotangent = random_like(out)
        for mode in modes:
            sequence = " then ".join((*history, mode))
            what = f"check_grads: order {len(history) + 1}, in the modes {sequence}"
            derived: Callable[..., Any]
            if mode == "fwd":
                derived = lambda *ys: jvp(g, ys, direction)[1]
                value = jvp(g, xs, direction)[0]
                pairs: Any = zip(_numbers(derived(*xs)), slopes, strict=True)
            else:
                derived = lambda *ys: vjp(g, *ys)[1](cotangent)
                value = vjp(g, *xs)[0]
                pairs = [
                    (
                        inner(_numbers(derived(*xs)), _numbers(direction)),
                        inner(_numbers(cotangent), slopes),
                    )
                ]
            for found, expected in [*zip(_numbers(value), _numbers(out)), *pairs]:
                np.testing.assert_allclose(found, expected, equal_nan=False, err_msg=what, **limits)  # type: ignore[call-overload]
            if len(history) + 1 < order:
                check(derived, (*history, mode))

    check(f, ())

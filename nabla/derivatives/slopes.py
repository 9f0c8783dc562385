"""Gives an elementwise value, however it was found, its slope in each argument."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .. import primitives as p
from ..errors import NotDifferentiableError
from ..interpreters.core import Tracer
from ..interpreters.stage import stage_closed
from ..ir import ArrayType, Raw, type_of
from ..primitives.custom import LazyRule
from ..tensors.handle import unwrap, wrap
from ..tensors.tensor import Tensor

# One for each argument: `slope(out, *args)`, or the message for a derivative that is not provided.
Slopes = tuple[Callable[..., Tensor] | str, ...]


def with_slopes(value: Tensor, args: Sequence[Tensor], slopes: Slopes) -> Tensor:
    """`value`, which must be a constant of the arguments' type, with these slopes to any order.

    It adds, for each argument, a zero that has that slope. Unlike under one `custom_jvp`, the slope
    in an argument that does not move is then never computed: it may be costly, infinite or absent.
    """
    out = constant = unwrap(value)
    xs = [unwrap(x) for x in args]
    for i, x in enumerate(xs):
        if isinstance(x, Tracer):
            operands = [constant, *xs[:i], *xs[i + 1 :], x]
            params = _zero_with_slope(slopes, i, tuple(map(type_of, operands)))
            out = p.add(out, *p.custom_jvp(*operands, **params))
    return wrap(out)


@functools.lru_cache(256)
def _zero_with_slope(slopes: Slopes, i: int, types: tuple[ArrayType, ...]) -> dict[str, Any]:
    def rule(constant: Raw, *rest: Raw) -> list[Raw]:
        if isinstance(slope := slopes[i], str):
            raise NotDifferentiableError(slope)
        *others, x, dx = rest
        args = [wrap(v) for v in (*others[:i], x, *others[i:])]
        factor = slope(with_slopes(wrap(constant), args, slopes), *args)
        zero = p.custom_jvp(constant, *others, x, **params)
        return [*zero, p.mul(dx, unwrap(factor, dx.dtype))]

    params: dict[str, Any] = {
        "body": stage_closed(lambda *xs: [p.like(xs[-1], 0)], types),
        "rule": LazyRule(
            "slope", (slopes, i, types), lambda: stage_closed(rule, [*types, types[-1]])
        ),
        "consts": len(types) - 1,
    }
    return params

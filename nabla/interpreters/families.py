"""Rules that whole families of primitives share, and `add`, with which they sum tangents."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ..ir import ArrayType, Raw
from ..ir.primitive import Rule
from ..ir.types import FLOATS, NUMBERS
from .core import Op


def require(condition: object, name: str, *found: object) -> None:
    """Type rules guard against faulty rules and files; users meet the checks in `ops` first."""
    if not condition:
        raise TypeError(f"{name}: invalid operands or parameters: {', '.join(map(str, found))}")


def partials(*rules: Rule | None) -> Rule:
    """A JVP from one rule for each operand, `(tangent, out, *primals)`; None contributes zero."""

    def total(out: Raw, primals: Sequence[Raw], tangents: Sequence[Raw], **params: Any) -> Raw:
        result = None
        for rule, tangent in zip(rules, tangents):
            if rule and tangent is not None:
                term = rule(tangent, out, *primals, **params)
                result = term if result is None else add(result, term)
        return result

    return total


def elementwise(
    name: str,
    eval: Callable[..., Any],
    *slopes: Rule | None,
    dtypes: Collection[np.dtype] = FLOATS,
    result: np.dtype | None = None,
    **rules: Any,
) -> Op:
    """`slopes` has one `(tangent, out, *primals)` for each operand, or None where it is flat."""

    def type_rule(x: ArrayType, *rest: ArrayType, **_: Any) -> ArrayType:
        fits = x.dtype in dtypes and len(rest) + 1 == len(slopes)
        for y in rest:
            fits = fits and x.shape == y.shape and x.dtype == y.dtype
        require(fits, name, x, *rest)
        return x if result is None else ArrayType(x.shape, result)

    op: Op = Op(
        name,
        rules.pop("type_rule", type_rule),
        eval,
        jvp=rules.pop("jvp", partials(*slopes)),
        batch=lambda axis, xs, batched, **params: op(*axis.spread(xs, batched), **params),
        elementwise=True,
        **rules,
    )
    return op


def same(dx: Raw, *_: Raw) -> Raw:
    return dx


add: Op = elementwise(
    "add", np.add, same, same, dtypes=NUMBERS, transpose=lambda ct, x, y: [ct, ct], masking="keep"
)


def linear(name: str, type_rule: Rule, eval: Rule, transpose: Rule, shift: Rule) -> Op:
    """A primitive that moves or sums the elements of its one operand.

    `transpose(cotangent, shape, **params)` also gets the operand's shape. `shift(size, **params)`
    gives the parameters that change when the operand has one more leading axis.
    """
    op: Op = Op(
        name,
        type_rule,
        eval,
        jvp=lambda out, xs, dxs, **params: op(dxs[0], **params),
        transpose=lambda ct, x, **params: [transpose(ct, x.shape, **params)],
        batch=lambda over, xs, _, **params: op(xs[0], **params | shift(over.size, **params)),
        masking="move",
    )
    return op


def next_axis(size: object, /, axis: int, **_: object) -> dict[str, int]:
    return {"axis": axis + 1}


def next_axes(size: object, axes: Sequence[int], **_: object) -> dict[str, tuple[int, ...]]:
    return {"axes": tuple(a + 1 for a in axes)}


def are_axes(axes: Sequence[int], rank: int) -> bool:
    """Whether the axes are in range and strictly increasing."""
    return list(axes) == sorted(set(axes)) and all(0 <= a < rank for a in axes)


def replaced(shape: Sequence[Any], axis: int, *sizes: Any) -> tuple[Any, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def without(shape: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple([n for a, n in enumerate(shape) if a not in axes])

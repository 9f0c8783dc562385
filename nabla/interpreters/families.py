"""Rules that whole families of primitives share, and `add`, with which they sum tangents."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ..ir import ArrayType, Raw
from ..ir.primitive import Rule
from ..ir.types import ARITHMETIC, FLOATS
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
        params=rules.pop("params", {}),
        elementwise=True,
        **rules,
    )
    return op


def same(dx: Raw, *_: Raw) -> Raw:
    return dx


add: Op = elementwise(
    "add",
    np.add,
    same,
    same,
    dtypes=ARITHMETIC,
    transpose=lambda ct, x, y: [ct, ct],
    masking="keep",
    linear=True,
    addends=2,
)


def unary(name: str, type_rule: Rule, eval: Rule, shift: Rule | None = None, **rules: Any) -> Op:
    """A primitive of one operand, which under `vmap` only has its parameters shifted.

    `shift(size, **params)` gives those that change when the operand has one more leading axis. By
    default they are the axes that the primitive works `along`.
    """

    def batch(over: Any, xs: Sequence[Raw], _: object, **params: Any) -> Raw:
        if shift:
            return op(xs[0], **params | shift(over.size, **params))
        old = params[rules["along"]]
        params[rules["along"]] = tuple([a + 1 for a in old]) if type(old) is tuple else old + 1
        return op(xs[0], **params)

    op: Op = Op(name, type_rule, eval, batch=batch, **rules)
    return op


def linear(name: str, type_rule: Rule, eval: Rule, transpose: Rule, **rules: Any) -> Op:
    """A `unary` primitive that moves or sums elements.

    `transpose(cotangent, shape, **params)` also gets the operand's shape.
    """
    op: Op = unary(
        name,
        type_rule,
        eval,
        jvp=lambda out, xs, dxs, **params: op(dxs[0], **params),
        transpose=lambda ct, x, **params: [transpose(ct, x.shape, **params)],
        masking="move",
        linear=True,
        **rules,
    )
    return op


def are_axes(axes: Sequence[int], rank: int) -> bool:
    """Whether the axes are in range and strictly increasing."""
    return list(axes) == sorted(set(axes)) and all(0 <= a < rank for a in axes)


def replaced(shape: Sequence[Any], axis: int, *sizes: Any) -> tuple[Any, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def without(shape: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple([n for a, n in enumerate(shape) if a not in axes])

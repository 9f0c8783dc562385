"""What the rules of primitives are built from."""

from collections.abc import Sequence
from typing import Any

from ..interpreters.basics import instantiate
from ..interpreters.families import (  # noqa: F401
    are_axes,
    linear,
    partials,
    replaced,
    require,
    unary,
    without,
)
from ..interpreters.jvp import jvp
from ..ir import Raw, type_of
from ..ir.primitive import Rule


def jvp_of(composite: Rule) -> Rule:
    """The JVP of an equivalent function that is written in other primitives."""

    def rule(out: Raw, primals: Sequence[Raw], tangents: Sequence[Raw], **params: Any) -> Raw:
        return jvp(lambda *xs: [composite(*xs, **params)], primals, tangents)[1][0]

    return rule


def filled(primals: Sequence[Raw], tangents: Sequence[Raw | None]) -> list[Raw]:
    return [instantiate(t, type_of(x)) for x, t in zip(primals, tangents)]

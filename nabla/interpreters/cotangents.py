"""What a transpose rule is given and gives back. `transpose` explains the masks."""

import enum
from typing import Any, NamedTuple

from ..errors import NotDifferentiableError
from ..ir import ArrayType, Raw
from .core import state


class Want(enum.IntEnum):
    """Which masks are of use to a cotangent, by what it goes on to meet."""

    NONE = 0
    SELECTED = 1  # a slope: those of `where`, as far as the next product
    UNUSED = 2  # a factorisation: also those of indexing, and across products and solves


class Linear:
    """Stands for an operand whose cotangent is wanted."""

    __slots__ = ("dtype", "shape", "type", "wants_mask")

    def __init__(self, type: ArrayType, wants_mask: Want = Want.NONE) -> None:
        self.type, self.wants_mask = type, wants_mask
        self.shape, self.dtype, _ = type


class Masked(NamedTuple):
    value: Raw
    mask: Raw


def is_linear(x: Any) -> bool:
    return type(x) is Linear


def unmasked(cotangent: Any) -> Raw | None:
    return cotangent.value if type(cotangent) is Masked else cotangent


def not_linear(name: str) -> NotDifferentiableError:
    return NotDifferentiableError(
        f"reverse mode met {name} applied to a tangent at {state.line}. A custom_jvp rule must be "
        "linear in its tangents; for any other backward rule use custom_vjp."
    )

"""What a transpose rule is given and gives back. `transpose` explains the masks."""

from typing import Any, NamedTuple

from ..errors import NotDifferentiableError
from ..ir import ArrayType, Raw
from .core import state


class Linear:
    """Stands for an operand whose cotangent is wanted, and says whether a mask would be of use."""

    __slots__ = ("dtype", "shape", "type", "wants_mask")

    def __init__(self, type: ArrayType, wants_mask: bool = False) -> None:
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

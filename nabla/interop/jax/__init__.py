"""JAX's functions as Nabla's. JAX only traces them, and is imported when one is first converted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ...transforms.boundary import label, transformed
from .table import RULES

F = TypeVar("F", bound=Callable[..., Any])


def from_jax(fun: Callable[..., Any]) -> Callable[..., Any]:
    """A function written in JAX as one on Tensors, which works under every transform.

    It takes and gives pytrees, JAX's own included. JAX traces it once for each signature, as under
    `jax.jit`, so it must be pure. Leaves that are neither arrays nor numbers pass through as they
    are. Keys come out as Nabla's: `uint32[2]`, with the same bits.
    """
    name = label("from_jax", fun)
    try:
        import jax
    except ImportError as error:
        raise ImportError(f"{name} needs JAX to trace the function: pip install jax") from error
    if not hasattr(jax, "enable_x64"):
        raise ImportError(
            f"{name} cannot read JAX {jax.__version__}, which is too old. Install JAX 0.10, "
            "which needs Python 3.11 or later"
        )
    from .function import Converted

    converted = Converted(name, fun)
    return transformed(fun)(lambda *args, **kwargs: converted(args, kwargs))


def jax_rule(primitive: Any) -> Callable[[F], F]:
    """A decorator that tells `from_jax` how to compute a JAX primitive, given as itself or by name.

    The rule takes Tensors, and each of the primitive's parameters as a keyword. It gives a Tensor,
    or a sequence of them. Nabla differentiates and batches the rule itself.
    """
    name = getattr(primitive, "name", primitive)
    if not isinstance(name, str):
        raise TypeError(
            f"jax_rule takes a primitive or its name, as in @nb.jax_rule('erf'), not {primitive!r}"
        )

    def register(rule: F) -> F:
        label("jax_rule", rule)
        RULES[name] = rule
        return rule

    return register

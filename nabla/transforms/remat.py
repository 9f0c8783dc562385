"""Rematerialisation: trades the memory of reverse mode for computing twice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import primitives as p
from ..ir import Raw
from ..pytrees.flat import Flat
from ..tensors.handle import is_array
from .boundary import F, label, transformed
from .control.bodies import is_operand, stage_body


def _checkpointed(fun: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    inputs, outs = Flat((args, kwargs), is_operand), []

    def read(out: Any) -> list[Raw]:
        outs.append(Flat(out, is_array))
        return outs[0].values

    body, captured, _ = stage_body(
        label("checkpoint", fun), lambda args, kwargs: fun(*args, **kwargs), inputs, read
    )
    return outs[0].rebuild(p.checkpoint(*captured, *inputs.values, body=body, again=False))


def checkpoint(
    fun: F, *, static_argnums: Any = (), policy: Any = None, prevent_cse: bool = True
) -> F:
    """Makes reverse mode keep only the arguments of `fun`, and recompute the rest.

    The options are JAX's hints, and change nothing: all but arrays is static anyway.
    """
    label("checkpoint", fun)
    return transformed(fun)(lambda *args, **kwargs: _checkpointed(fun, args, kwargs))  # type: ignore[return-value]

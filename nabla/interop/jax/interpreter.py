"""Runs a jaxpr on Tensors, one rule for each equation."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import sysconfig
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from ... import primitives as p
from ...errors import PACKAGE
from ...interpreters.core import state, user_line
from ...ir import ArrayType
from ...ir.program import Line
from ...ir.types import DTYPES
from ...tensors.dtypes import DType
from ...tensors.handle import is_tensor, tensor_of, wrap
from ...tensors.tensor import Tensor
from . import keys
from .table import ALWAYS_HINTS, HINTS, RULES
from .unsupported import Unsupported

_INSTALLED = os.path.dirname(os.path.dirname(jax.__file__)) + os.sep
_NOT_THE_USERS = "<frozen ", _INSTALLED, PACKAGE, sysconfig.get_path("stdlib") + os.sep


class _Current(threading.local):
    problems: Any = None  # what has no rule, and for each a dict of its lines
    values: Any = None  # the Tensor for each variable of the running jaxpr, and of those around it


current = _Current()


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def type_for(aval: Any) -> ArrayType:
    """The type of the Tensor that stands for a value of JAX's."""
    dtype = getattr(aval, "dtype", aval)
    if not hasattr(aval, "dtype") or (is_key(dtype) and str(dtype) != "key<fry>"):
        raise Unsupported(f"on {dtype}")
    dtype = DType.uint64 if is_key(dtype) else DType.bool if dtype == jax.dtypes.float0 else dtype
    if dtype not in DTYPES:
        raise Unsupported(f"on {dtype}")
    return ArrayType(tuple(aval.shape), dtype)


def _zeros(aval: Any) -> Tensor:
    try:
        shape, dtype, _ = type_for(aval)
    except Unsupported:
        shape, dtype = getattr(aval, "shape", ()), DType.float32
    return wrap(p.full(shape, 0, dtype))


def _constant(value: Any, aval: Any) -> Tensor:
    if isinstance(value, jax.core.Tracer):
        # JAX traces a custom rule late, so what that closes over is a tracer of a finished jaxpr.
        if isinstance(atom := getattr(value, "val", None), Literal):
            return _constant(atom.val, aval)
        if isinstance(atom, Var) and atom in current.values:
            return current.values[atom]
        raise Unsupported("that closes over a traced value; pass that value as an argument")
    dtype = type_for(aval).dtype
    if is_key(aval.dtype):
        return keys.packed(tensor_of(value))
    return _zeros(aval) if aval.dtype == jax.dtypes.float0 else wrap(np.array(value, dtype))


def _line(equation: Any, outer: Line) -> Line:
    """The innermost line of the user's. JAX reuses what it has traced, so older frames mislead."""
    traceback = equation.source_info.traceback
    for code, offset in zip(*traceback.raw_frames()) if traceback else ():
        if code.co_name.startswith("trace_to_jaxpr"):
            break
        if not code.co_filename.startswith(_NOT_THE_USERS):
            return Line(code.co_filename, traceback.code_addr2line(code, offset), outer.derivative)
    return outer


@functools.lru_cache(maxsize=512)
def _keywords(rule: Callable[..., Any]) -> frozenset[str] | None:
    """None if it takes any."""
    parameters = inspect.signature(rule).parameters.values()
    if any(x.kind is x.VAR_KEYWORD for x in parameters):
        return None
    return frozenset(
        x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
    )


def _apply(equation: Any, args: list[Tensor]) -> list[Tensor]:
    name, params = equation.primitive.name, equation.params
    if name not in RULES:
        raise Unsupported("")
    # What is wrong with the results of a `jit` is reported by the equations inside it.
    expected = None if name == "jit" else [type_for(v.aval) for v in equation.outvars]
    if (known := _keywords(RULES[name])) is not None:
        hints = f"{ALWAYS_HINTS} {HINTS.get(name, '')}".split()
        if others := [key for key in params if key not in known and key not in hints]:
            raise Unsupported("with " + ", ".join(f"{key}={params[key]!r:.40}" for key in others))
        params = {key: value for key, value in params.items() if key in known}
    out = RULES[name](*args, **params)
    outs = list(out) if isinstance(out, (tuple, list)) else [out]
    found = [ArrayType(x._shape, x.dtype) if is_tensor(x) else type(x).__name__ for x in outs]
    if expected is not None and found != expected:
        raise TypeError(
            f"from_jax: the rule for {name} gave {found}, but JAX has {expected} at {state.line}"
        )
    return outs


def run(jaxpr: Any, *args: Tensor) -> list[Tensor]:
    """Within `converting`. What has no rule is noted, and zeros stand in for its results."""
    consts, jaxpr = (jaxpr.consts, jaxpr.jaxpr) if hasattr(jaxpr, "jaxpr") else ((), jaxpr)
    env, closed = dict(zip(jaxpr.invars, args, strict=True)), dict(zip(jaxpr.constvars, consts))

    def read(atom: Any) -> Tensor:
        if isinstance(atom, Literal):
            return _constant(atom.val, atom.aval)
        if atom not in env:
            env[atom] = _constant(closed[atom], atom.aval)
        return env[atom]

    before, outer = (state.line, current.values), user_line()
    current.values = current.values.new_child(env)
    try:
        for equation in jaxpr.eqns:
            state.line, outs = _line(equation, outer), None
            try:
                outs = _apply(equation, [read(atom) for atom in equation.invars])
            except Unsupported as error:
                what = f"{equation.primitive.name} {error}".strip()
                current.problems.setdefault(what, {})[str(state.line)] = None
            except Exception:
                if not current.problems:  # or else a stand-in may be the cause
                    raise
            outs = [_zeros(v.aval) for v in equation.outvars] if outs is None else outs
            env.update(zip(equation.outvars, outs))
        return [read(atom) for atom in jaxpr.outvars]
    finally:
        state.line, current.values = before


@contextlib.contextmanager
def converting(
    name: str, x64: bool, error: type = NotImplementedError, values: Any = None
) -> Iterator[None]:
    """Where JAX may trace and `run` may run. At its end, one error lists all that had no rule.

    `compile` does not observe this block, or it would guard the insides of JAX.
    """
    outer, profiler = (current.problems, current.values), sys.getprofile()
    problems: dict[str, dict[str, None]] = {}
    current.problems, current.values = problems, values or ChainMap()
    if is_observer := getattr(profiler, "__module__", "").startswith("nabla."):
        sys.setprofile(None)
    try:
        with jax.enable_x64(x64):
            yield
    finally:
        current.problems, current.values = outer
        if is_observer:
            sys.setprofile(profiler)
    if problems:
        listed = "".join(f"\n  {what}, at {', '.join([*at][:4])}" for what, at in problems.items())
        raise error(
            f"{name}: there is no rule for these primitives of JAX's:{listed}\n"
            "Write one with @nb.jax_rule(name), as a function of Tensors and its parameters."
        )


def traced(fun: Callable[..., Any], *examples: Any) -> tuple[Any, Any]:
    """The jaxpr, and the types of the results as a tree. JAX is told of Nabla's named axes."""
    return jax.make_jaxpr(fun, axis_env=named_axes(), return_shape=True)(*examples)


def named_axes() -> Sequence[tuple[str, int]]:
    return tuple((name, int(trace.axis.size)) for name, trace in state.axes.items())  # type: ignore[attr-defined]

"""A JAX function's signatures, each traced by JAX once and kept as a Program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ... import primitives as p
from ...interpreters.eval import eval_program
from ...interpreters.flags import chosen, merge, others
from ...interpreters.stage import stage
from ...ir import ArrayType, Program, Raw, type_of
from ...pytrees.tree import PyTreeDef, tree_flatten
from ...tensors.dtypes import DType, default_float
from ...tensors.handle import is_array, is_python_data, is_tensor, scalar_kind, unwrap, wrap
from ...tensors.scope import Scope
from ...transforms.boundary import argument_paths
from . import keys, nested
from .interpreter import converting, is_key, named_axes, run, traced
from .table import RULES

for _name, _rule in nested.RULES.items():
    RULES.setdefault(_name, _rule)  # the user's own may be there already

_NARROW = {DType.int64: DType.int32, DType.uint64: DType.uint32}
# The kinds of Python numbers that are traced: as many as the function lets be.
_ATTEMPTS: tuple[tuple[type, ...], ...] = (int, float), (float,), ()


class _Trace(NamedTuple):
    program: Program
    consts: list[Raw]
    treedef: PyTreeDef
    computed: list[bool]  # which leaves of the result are the Program's
    rest: list[tuple[int | None, Any]]  # each other leaf: its place in the arguments, or itself


def _number_kind(leaf: Any) -> type | None:
    """bool, int or float for a Python number. NumPy's scalars count as arrays."""
    kind = scalar_kind(leaf)
    return kind if kind and is_python_data(leaf) else None


def _sort(leaf: Any) -> str:
    """What JAX knows of a value besides its shape and dtype. A "number" is weakly typed too."""
    if _number_kind(leaf):
        return "number"
    if is_tensor(leaf) or scalar_kind(leaf) or not isinstance(leaf, jax.Array):
        return ""
    return "key" if is_key(leaf.dtype) else "weak" if leaf.weak_type else ""


class Converted:
    def __init__(self, name: str, fun: Callable[..., Any]) -> None:
        self.name, self.fun = name, fun
        self.traces: dict[Any, _Trace | None] = {}  # None where those numbers cannot be traced

    def __call__(self, args: Any, kwargs: Any) -> Any:
        leaves, treedef = tree_flatten((args, kwargs))
        kinds = [_number_kind(x) for x in leaves]
        arrays = [
            unwrap(x) if kind is None and (is_array(x) or scalar_kind(x)) else None
            for x, kind in zip(leaves, kinds)
        ]
        dtypes = {default_float(), *(x.dtype for x in arrays if x is not None)}
        x64 = bool(jax.config.jax_enable_x64) or DType.float64 in dtypes
        weak = {int: DType.int64, float: DType.float64 if x64 else DType.float32}
        for attempt in _ATTEMPTS:
            flags = [x is not None or kind in attempt for x, kind in zip(arrays, kinds)]
            values: list[Raw] = [
                unwrap(leaf, weak[kind]) if kind else x
                for leaf, x, kind in chosen(flags, zip(leaves, arrays, kinds))
            ]
            statics = [kind(x) if kind else x for x, kind in others(flags, zip(leaves, kinds))]
            # JAX needs numbers for sizes, so `int` makes a dynamic one static.
            types = [type_of(x).with_shape(tuple(map(int, x.shape))) for x in values]
            sorts = [_sort(x) for x in chosen(flags, leaves)]
            fixed = PyTreeDef(tuple, statics, [])  # for its equality, which needs no hash
            key = treedef, fixed, (*flags, *types, *sorts), x64, named_axes()
            if key not in self.traces:
                retry = any(kind in attempt for kind in kinds)
                self.traces[key] = self._trace(treedef, flags, statics, types, sorts, x64, retry)
            if trace := self.traces[key]:
                break
        assert trace
        outs = map(wrap, eval_program(trace.program, trace.consts + values))
        rest = [x if i is None else leaves[i] for i, x in trace.rest]
        return trace.treedef.unflatten(merge(trace.computed, outs, rest))

    def _trace(
        self,
        treedef: PyTreeDef,
        flags: list[bool],
        statics: list[Any],
        types: list[ArrayType],
        sorts: list[str],
        x64: bool,
        retry: bool,
    ) -> _Trace | None:
        result: list[Any] = []
        paths = chosen(flags, argument_paths(self.fun, *treedef.children))

        def in_jax(*xs: Any) -> list[Any]:
            args, kwargs = treedef.unflatten(merge(flags, xs, statics))
            leaves, structure = tree_flatten(self.fun(*args, **kwargs))
            places = chosen(flags, range(len(flags)))
            # A number that only passes through, as a module's options do, stays a number.
            passed = {id(x): i for x, i, sort in zip(xs, places, sorts) if sort == "number"}
            is_computed = lambda x: isinstance(x, (jax.Array, np.ndarray, np.generic))
            computed = [is_computed(x) and id(x) not in passed for x in leaves]
            rest = [
                (passed.get(id(x)), None if id(x) in passed else x)
                for x in others(computed, leaves)
            ]
            result[:] = structure, computed, rest
            return chosen(computed, leaves)

        def example(t: ArrayType, sort: str) -> Any:
            if sort == "key":
                words = jax.ShapeDtypeStruct(t.shape, t.dtype)
                return jax.eval_shape(
                    lambda x: jax.random.wrap_key_data(x, impl="threefry2x32"), words
                )
            dtype = t.dtype if x64 else _NARROW.get(t.dtype, t.dtype)
            return jax.ShapeDtypeStruct(t.shape, dtype, weak_type=bool(sort))

        def entering(x: Raw, sort: str, path: str) -> Any:
            if sort == "key":
                return keys.packed(wrap(x))
            if x64 or x.dtype not in _NARROW:
                return wrap(x)
            narrow = p.as_dtype(x, _NARROW[x.dtype])
            message = (
                f"{self.name}: {path} holds {{}}, which does not fit JAX's {narrow.dtype}; call "
                "this within jax.enable_x64()"
            )
            fits = p.eq(p.as_dtype(narrow, x.dtype), x)
            p.check(fits, p.as_dtype(x, DType.int64), error="ValueError", message=message)
            return wrap(narrow)

        def in_nabla(*xs: Raw) -> list[Raw]:
            with Scope(self.name):
                outs = run(jaxpr, *map(entering, xs, sorts, paths))
                typed = [is_key(aval.dtype) for aval in jaxpr.out_avals]
                return [unwrap(keys.unpacked(x) if k else x) for x, k in zip(outs, typed)]

        with converting(self.name, x64):
            try:
                jaxpr, _ = traced(in_jax, *map(example, types, sorts))
            except Exception:  # Equinox's Dropout, for one, asks for a key unless it sees p == 0
                if retry:
                    return None
                raise
            program, consts = stage(in_nabla, types, self.name)
        return _Trace(program.pruned(), consts, *result)

"""What can be learnt of a function from the shapes and dtypes of its arguments alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from ..errors import NotDifferentiableError
from ..interpreters.basics import instantiate
from ..interpreters.cotangents import Linear, unmasked
from ..interpreters.flags import others
from ..interpreters.stage import stage
from ..interpreters.transpose import transpose
from ..ir import ArrayType, Raw, type_of
from ..pytrees.flat import Flat
from ..pytrees.tree import tree_flatten
from ..tensors.dtypes import as_dtype
from ..tensors.handle import as_shape, is_tensor, scalar_kind, unwrap, wrap
from ..tensors.number import stand_in
from ..tensors.scope import Scope
from ..tracebacks import entry_point
from .boundary import label


class ShapeDtypeStruct:
    """The shape and the dtype of an array, without its values."""

    def __init__(self, shape: Iterable[int], dtype: Any) -> None:
        self._type = ArrayType(
            as_shape("ShapeDtypeStruct", shape), as_dtype(dtype, "ShapeDtypeStruct")
        )
        self.shape, self.dtype = tuple(map(stand_in, self._type.shape)), self._type.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeDtypeStruct) and self._type == other._type

    def __hash__(self) -> int:
        return hash(self._type)

    def __repr__(self) -> str:
        return f"ShapeDtypeStruct(shape={self._type.shape}, dtype={self.dtype})"


def with_zeros(tree: Any) -> Any:
    """Zeros, which take no memory, in place of each `ShapeDtypeStruct`: something to trace."""
    leaves, treedef = tree_flatten(tree)
    if ShapeDtypeStruct not in map(type, leaves):
        return tree
    return treedef.unflatten(
        wrap(instantiate(None, x._type)) if type(x) is ShapeDtypeStruct else x for x in leaves
    )


def _is_described(x: Any) -> bool:
    return not scalar_kind(x) and hasattr(x, "shape") and hasattr(x, "dtype")


def described(name: str, x: Any, path: str) -> ArrayType:
    """The type of an array, of a number, or of anything else with a shape and a dtype."""
    if is_tensor(x) or scalar_kind(x):
        return ArrayType(*type_of(unwrap(x))[:2])
    if not _is_described(x):
        raise TypeError(f"{name}: {path} needs a shape and a dtype, but is {x!r:.60}")
    return ShapeDtypeStruct(x.shape, x.dtype)._type


def typeof(x: Any) -> ShapeDtypeStruct:
    """The shape and the dtype of an array or a number."""
    return ShapeDtypeStruct(*described("typeof", x, "x")[:2])


def _staged(name: str, fun: Callable[..., Any], call: Any, takes: Callable[[Any], bool]) -> Any:
    """The Program, what it captured, the structure of the arguments, and the result."""
    leaves, treedef = tree_flatten(call)
    types = [described(name, x, "an argument") for x in leaves if takes(x)]
    outs: list[Flat] = []

    def flat(*values: Raw) -> list[Raw]:
        given = map(wrap, values)
        args, kwargs = treedef.unflatten(next(given) if takes(x) else x for x in leaves)
        with Scope(name):
            outs.append(Flat(fun(*args, **kwargs)))
        return outs[0].values

    return *stage(flat, types, name), treedef, outs[0]


@entry_point
def eval_shape(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of `fun`, with a `ShapeDtypeStruct` for each array, and nothing computed.

    An argument may be a `ShapeDtypeStruct` too.
    """
    *_, result = _staged(label("eval_shape", fun), fun, (args, kwargs), _is_described)
    structs = [ShapeDtypeStruct(t.shape, t.dtype) for t in result.types]
    return result.fill(structs, others(result.selected, result.leaves))


@entry_point
def linear_transpose(fun: Callable[..., Any], *primals: Any) -> Callable[[Any], tuple[Any, ...]]:
    """For a linear `fun`, the function `y -> y @ fun`, with one result for each argument.

    Only the shapes and dtypes of `primals` are used.
    """
    name = label("linear_transpose", fun)
    program, captured, treedef, result = _staged(name, fun, (primals, {}), lambda _: True)
    types = program.in_types[len(captured) :]

    @entry_point
    def transposed(cotangent: Any) -> tuple[Any, ...]:
        given = result.matching(cotangent, f"{name}: the cotangent")
        try:
            cts = transpose(program.pruned(), [*captured, *map(Linear, types)], given)
        except NotDifferentiableError as error:
            raise NotDifferentiableError(f"{name}: the function is not linear") from error
        values = map(instantiate, map(unmasked, cts[len(captured) :]), types)
        return treedef.unflatten(map(wrap, values))[0]

    return transposed

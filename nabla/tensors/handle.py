"""The boundary between the user's values and raw ones."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import primitives as p
from ..interpreters.basics import keep_imaginary
from ..interpreters.core import EVAL, QUIET, Tracer, concrete, state
from ..interpreters.record import Recorded, plain
from ..ir import DeviceArray, Dim, Raw, Shape, Size
from ..ir.types import BFLOAT16, COMPLEXES, DTYPES, FLOATS, INEXACT, INTEGERS, accumulator
from .dtypes import CANONICAL, DType, inexact_dtype, promote_types, promote_weak, python_dtype
from .foreign import from_foreign, is_array_type
from .number import Number, size_behind
from .scope import Clock, scopes
from .tensor import Tensor

ArrayLike = Any  # a Tensor, an array of another library, a number, or nested lists of them

_KINDS: dict[type, type] = {bool: bool, int: int, float: float, np.bool_: bool, Dim: int}
_KINDS |= {d.type: int for d in INTEGERS} | {d.type: float for d in FLOATS} | {np.longlong: int}
_KINDS |= dict.fromkeys([complex, np.complex64, np.complex128], complex)
HOST = frozenset([np.ndarray, *(d.type for d in DTYPES)])  # the raw values that NumPy can take
_new = object.__new__


def wrap(value: Raw) -> Tensor:
    handle = _new(Tensor)
    handle._value, handle._born, handle._leaf = value, Clock.now, None
    return handle


def scalar_kind(x: Any) -> type | None:
    """bool, int, float or complex if `x` is a scalar, and so weakly typed; otherwise None."""
    return _KINDS.get(type(x.example if type(x) is Number else x))


def _numpy_dtype(scalar: Any) -> np.dtype | None:
    """The dtype of a NumPy scalar, or of a run-time number that stands for one."""
    example = scalar.example if type(scalar) is Number else scalar
    return CANONICAL[example.dtype] if issubclass(type(example), np.generic) else None


def is_tensor(x: Any) -> bool:
    """Unlike `isinstance`, this does not make a run-time number static."""
    return issubclass(type(x), Tensor)


def is_known(x: Any) -> bool:
    """Whether this is a real number now. `isinstance` would make a run-time number static."""
    return issubclass(type(x), (int, float, np.integer, np.floating))


def is_array(x: Any) -> bool:
    """Whether x is a tensor, or another library's array, frame or series."""
    return is_array_type[type(x)]


def unwrap(x: ArrayLike, dtype: np.dtype | None = None) -> Raw:
    """The raw value of anything array-like, converted to `dtype` if one is given.

    Memory that the user can still write is copied.
    """
    if is_tensor(x):
        capture = scopes.capture
        value = capture.read(x) if capture and x._born < capture.start else x._value
    elif kind := scalar_kind(x):
        if dtype is None:
            dtype = python_dtype(kind) if (own := _numpy_dtype(x)) is None else own
        elif kind is complex:
            keep_imaginary(python_dtype(kind), dtype)
        if type(x := size_behind(x)) is Number:
            return x.capture.number(x, dtype)
        if type(x) is not Dim:
            return scalar(x, dtype)
        value = p.size_value(x)
        if dtype in INTEGERS and dtype.itemsize < 4:  # it would wrap around, where an int raises
            fits = p.le(value, p.like(value, np.iinfo(dtype).max))
            p.check(fits, value, error="ValueError", message=f"the size {{}} does not fit {dtype}")
    elif isinstance(x, (list, tuple, range)):
        value = _from_sequence(x, dtype)
    elif isinstance(x, (int, float)) and not isinstance(x, np.generic):  # as an IntEnum is
        return unwrap(int(x) if isinstance(x, int) else float(x), dtype)
    else:
        value = from_foreign(x)
    return value if dtype is None or value.dtype == dtype else p.convert(value, dtype=dtype)


def tensor_of(x: ArrayLike) -> Tensor:
    return x if is_tensor(x) else wrap(unwrap(x))


def wide_raw(x: Raw) -> Raw:
    """Floats of 16 bits become float32, in which squares fit and small terms count."""
    return p.as_dtype(x, accumulator(x.dtype))


def wide(x: ArrayLike) -> Tensor:
    return wrap(wide_raw(unwrap(x)))


def require(ok: Tensor, message: str, value: Any = None, error: str = "ValueError") -> None:
    """Raises unless all of `ok` holds, in compiled code too. `value` fills the message's `{}`."""
    shown = p.full(ok._shape, 0, DType.int64) if value is None else unwrap(value, DType.int64)
    p.check(unwrap(ok), shown, error=error, message=message)


def host_value(x: ArrayLike) -> Raw | None:
    """A tensor's NumPy value, if no trace or observer would miss a direct call of NumPy on it."""
    if type(x) is Tensor and type(x._value) in HOST:
        if state.dynamic is EVAL and not state.observer:
            return x._value
    return None


def is_python_data(x: Any) -> bool:
    """Whether x holds nothing but Python's numbers, and so has no dtype of its own."""
    leaves = _leaves(x, 0) if type(x) in (list, tuple) else [x]
    return all(scalar_kind(v) and _numpy_dtype(v) is None for v in leaves)


def scalar(x: Any, dtype: np.dtype) -> Raw:
    if dtype in FLOATS:
        return QUIET.copy().run(dtype.type, float(x))
    if dtype in COMPLEXES:
        return QUIET.copy().run(dtype.type, complex(x))
    return np.array(x.item() if isinstance(x, np.generic) else x, dtype)


def _from_sequence(items: Sequence[Any], dtype: np.dtype | None, depth: int = 0) -> Raw:
    kinds = set(map(type, items))
    if kinds <= {bool, int, float}:
        kind = float if float in kinds or not kinds else int if int in kinds else bool
        return QUIET.copy().run(np.array, items, python_dtype(kind) if dtype is None else dtype)
    if depth > 32:
        raise ValueError("lists are nested more than 32 deep, or contain themselves")
    dtype = result_dtype(_leaves(items, depth)) if dtype is None else dtype
    rows = [
        _from_sequence(x, dtype, depth + 1) if type(x) in (list, tuple) else unwrap(x, dtype)
        for x in items
    ]
    if len(shapes := {row.shape for row in rows}) > 1:
        raise ValueError(f"the items of a list must have one shape, but have {[*shapes]}")
    if all(isinstance(row, (np.ndarray, np.generic)) for row in rows):
        return np.array(rows, dtype)
    return p.concatenate(*(p.reshape(row, shape=(1, *row.shape)) for row in rows), axis=0)


def _leaves(items: Sequence[Any], depth: int) -> list[Any]:
    if depth > 32:
        raise ValueError("lists are nested more than 32 deep, or contain themselves")
    groups = (_leaves(x, depth + 1) if type(x) in (list, tuple) else [x] for x in items)
    return [x for group in groups for x in group]


def result_dtype(operands: Sequence[ArrayLike]) -> np.dtype:
    """The dtype in which these operands meet."""
    kinds = [scalar_kind(x) for x in operands]
    strong = {
        x.dtype if is_tensor(x) else unwrap(x).dtype for x, k in zip(operands, kinds) if not k
    }
    if not strong:
        strong = {own for own in map(_numpy_dtype, operands) if own is not None}
    dtype = functools.reduce(promote_types, sorted(strong, key=_floats_first)) if strong else None
    for kind in (complex, float, int, bool):
        if kind in kinds:
            return promote_weak(dtype, kind)
    return python_dtype(float) if dtype is None else dtype


def _floats_first(dtype: np.dtype) -> bool:
    return dtype not in INEXACT  # or int64 and uint64 could meet first, and give float64


def _operand(x: ArrayLike) -> Raw:
    """A list of floats is not rounded to a 16-bit default on its way to meet a wider tensor."""
    value = unwrap(x)
    rounded = value.dtype.itemsize == 2 and is_python_data(x)
    return unwrap(x, DType.float32) if rounded else value


def promote(*operands: ArrayLike, inexact: bool = False) -> list[Raw]:
    """Raw values of one dtype; with `inexact`, integers and bools become floats."""
    read = _operand if len(operands) > 1 else unwrap
    operands = tuple(x if is_tensor(x) or scalar_kind(x) else wrap(read(x)) for x in operands)
    dtype = result_dtype(operands)
    if inexact and dtype not in INEXACT:
        dtype = inexact_dtype()
    return [unwrap(x, dtype) for x in operands]


def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                found = " and ".join(map(str, shapes))
                _specialize_sizes(size, result[axis])
                raise ValueError(f"{name}: shapes {found} do not broadcast together")
    return tuple(result)


def _specialize_sizes(a: Size, b: Size) -> None:
    """A symbolic size may well equal a fixed one: that is found out by making it static."""
    if (type(a) is Dim) != (type(b) is Dim):
        int(a), int(b)


def same_size(a: Size, b: Size) -> bool:
    if a != b:
        _specialize_sizes(a, b)
    return a == b


def same_shape(a: Shape, b: Shape) -> bool:
    return a == b or (len(a) == len(b) and all(map(same_size, a, b)))


def fitted(name: str, x: Raw, shape: Shape) -> Raw:
    """x broadcast to a shape, which does not give way."""
    pairs = zip(reversed(x.shape), reversed(shape))
    if len(x.shape) > len(shape) or not all(m == 1 or same_size(m, n) for m, n in pairs):
        raise ValueError(f"{name}: cannot broadcast the shape {x.shape} to {shape}")
    return broadcast_raw(x, shape)


def broadcast_raw(x: Raw, shape: Shape) -> Raw:
    """NumPy's broadcasting, for shapes that are known to fit."""
    if x.shape == shape:
        return x
    axes = tuple([a for a, n in enumerate(x.shape, len(shape) - len(x.shape)) if n == shape[a]])
    if len(axes) < len(x.shape):
        x = p.reshape(x, shape=tuple([shape[a] for a in axes]))
    return p.broadcast(x, shape=shape, axes=axes)


def broadcast_together(name: str, values: Sequence[Raw]) -> list[Raw]:
    shape = broadcast_shapes(name, *[x.shape for x in values])
    return [broadcast_raw(x, shape) for x in values]


def as_size(name: str, size: Any) -> Any:
    """An int, or a symbolic size as it is."""
    try:
        return size if type(size := size_behind(size)) is Dim else operator.index(size)
    except TypeError as error:
        if is_tensor(size) and type(error) is not TypeError:
            raise
        raise TypeError(f"{name}: expected an integer, but got {size!r}") from None


def as_shape(name: str, shape: Any, wildcard: bool = False) -> Shape:
    several = isinstance(shape, (tuple, list)) or getattr(shape, "ndim", 0) > 0
    sizes = tuple([as_size(name, n) for n in (shape if several else [shape])])
    if any(n < (-1 if wildcard else 0) for n in sizes):
        raise ValueError(f"{name}: the shape {sizes} has a negative size")
    return sizes


def as_axis(name: str, axis: Any, rank: int) -> int:
    axis = operator.index(as_size(name, axis))
    if not -rank <= axis < rank:
        raise np.exceptions.AxisError(f"{name}: axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def as_axes(name: str, axes: Any, rank: int) -> tuple[int, ...]:
    """Axes in the order given; None means all."""
    if axes is None:
        return tuple(range(rank))
    several = isinstance(axes, (tuple, list, range))
    result = tuple([as_axis(name, a, rank) for a in (axes if several else [axes])])
    if len(set(result)) < len(result):
        raise ValueError(f"{name}: the axes {axes} name one axis twice")
    return result


def value_of(x: Tensor, use: str) -> np.ndarray:
    """The host array behind a handle. It must not be written to."""
    return concrete(peeked(x), use)


def peeked(x: ArrayLike) -> Raw:
    """Like `unwrap`, but a tensor that `compile` captures is a constant, and not an input."""
    capture = scopes.capture
    return capture.peek(x) if capture and is_tensor(x) and x._born < capture.start else unwrap(x)


def wait_for(x: Tensor) -> None:
    """Returns once a device has finished computing x."""
    if isinstance(x._value, DeviceArray):
        x._value.wait()


def assign(handle: Tensor, value: Raw) -> None:
    """Points a handle at a new value: the one way in which anything changes in place."""
    scope = scopes.innermost
    if scope and handle._born < scope.start:
        return scope.write(handle, value)
    if (leaf := handle._leaf) and not leaf.frozen:
        # A leaf stays one unless the write has a history, and a parameter even then.
        new = plain(value) if leaf.parameter else value
        if isinstance(new, Tracer) or new.dtype not in INEXACT:
            value, handle._leaf = new, None
        else:
            value = Recorded(new, leaf)
    handle._value = value


def printable(array: np.ndarray) -> np.ndarray:
    return array.astype(DType.float32) if array.dtype == BFLOAT16 else array


def is_traced(x: Tensor) -> bool:
    return isinstance(plain(x._value), Tracer)


def is_array_like(x: Any) -> bool:
    return bool(is_array(x) or scalar_kind(x) or isinstance(x, (list, tuple)))

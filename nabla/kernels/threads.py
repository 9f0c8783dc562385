"""Kernels in Python: the body is traced once, with its thread index batched over the whole grid.

So all threads run each statement together. A read is a gather and a write a scatter, which makes
a launch ordinary array code to every transform.
"""

from __future__ import annotations

import functools
import inspect
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from .. import primitives as p
from ..errors import ConcretizationError
from ..interpreters.batch import Axis, BatchTrace, BatchTracer
from ..ir import Raw, is_float
from ..ops.shaping import broadcast_to
from ..tensors.devices import as_device
from ..tensors.dtypes import DType, as_dtype
from ..tensors.handle import as_shape, assign, is_array, is_tensor, scalar_kind, unwrap, wrap
from ..tensors.scope import Clock, Scope, scopes
from ..tensors.stream import LaneStream
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point

MAX_THREADS = 2**31 - 1


@dataclass(frozen=True)
class ArrayAnnotation:
    """`array2d[float]`: a rank, and `float`, `int` or `bool` for a kind or else an exact dtype."""

    rank: int
    dtype: Any = None

    def __getitem__(self, dtype: Any) -> ArrayAnnotation:
        is_kind = dtype is float or dtype is int
        return ArrayAnnotation(self.rank, dtype if is_kind else as_dtype(dtype))

    __call__ = __getitem__

    def accepts(self, x: Raw) -> bool:
        if self.dtype is float or self.dtype is int:
            fits = is_float(x.dtype) if self.dtype is float else x.dtype.kind in "iu"
        else:
            fits = self.dtype is None or x.dtype == self.dtype
        return fits and len(x.shape) == self.rank

    def __repr__(self) -> str:
        element = "" if self.dtype is None else f"[{getattr(self.dtype, '__name__', self.dtype)}]"
        return f"array{self.rank}d{element}"


array1d, array2d, array3d, array4d = map(ArrayAnnotation, range(1, 5))


class Kernel:
    """A function of one thread, which `launch` runs."""

    def __init__(self, function: Callable[..., None]) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"nb.kernel decorates a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.function, self.name = function, f"the kernel {function.__name__}"
        self.parameters = list(inspect.signature(function, eval_str=True).parameters.values())
        special = inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function)
        if special or any(q.kind > q.POSITIONAL_OR_KEYWORD for q in self.parameters):
            raise TypeError(f"{self.name} must be a plain function with positional parameters only")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self.name} cannot be called; use nb.launch(kernel, dim, inputs, outputs)"
        )


def kernel(function: Callable[..., None]) -> Kernel:
    """Marks a function of one thread, for `launch`.

    It may index its arrays, assign to their elements, use `tid` and the atomics, call any Nabla
    function, and loop a fixed number of times. It may not branch in Python on what differs between
    threads, nor write inside `cond` or a loop transform, nor return a value.
    """
    return Kernel(function)


class Grid(Scope):
    """One launch, while its kernel runs."""

    def __init__(self, trace: BatchTrace, shape: tuple[Any, ...]) -> None:
        numbers = wrap(p.iota(size=trace.axis.size))
        super().__init__(trace.name, LaneStream(lambda: BatchTracer(trace, unwrap(numbers), -1)))
        self.trace, self.shape, self.ids = trace, shape, []
        for axis, size in enumerate(shape):
            index = numbers if axis == len(shape) - 1 else numbers // math.prod(shape[axis + 1 :])
            self.ids.append(BatchTracer(trace, unwrap(index % size if axis else index), -1))

    def write(self, handle: Tensor, value: Raw) -> None:
        raise RuntimeError(f"{self.name} can write only to its arguments; pass that tensor as one")

    def spread(self, x: Raw) -> Tensor:
        """One row for each thread."""
        return wrap(self.trace.axis.spread(*self.trace.unpack([x]))[0])


class _Running(threading.local):
    grid: Grid | None = None


_running = _Running()


class Element(Tensor):
    """What was read from a kernel's array. It remembers a `+=`, so that the write can be atomic."""

    __slots__ = ("increment", "origin")
    origin: tuple[Tensor, tuple[Any, ...]]
    increment: Any

    @staticmethod
    def of(value: Tensor, origin: Any, increment: Any = None) -> Element:
        element = object.__new__(Element)
        element._value, element._born, element._leaf = unwrap(value), Clock.now, None
        element.origin, element.increment = origin, increment
        return element

    def __iadd__(self, other: Any) -> Tensor:
        total = other if self.increment is None else self.increment + other
        return Element.of(self + other, self.origin, total)

    def __isub__(self, other: Any) -> Tensor:
        return self.__iadd__(-other)


class KernelArray:
    """An array argument, as its kernel sees it."""

    def __init__(self, grid: Grid, name: str, argument: Any) -> None:
        self._grid, self._name, self._argument = grid, name, argument
        self._tensor = self._given = wrap(unwrap(argument))
        self.shape, self.dtype, self.ndim = self._given.shape, self._given.dtype, self._given.ndim

    def __len__(self) -> int:
        return len(self._tensor)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self._grid.name} must index {self._name}, as in {self._name}[i] or [:]")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __array__

    def _is_own(self, key: tuple[Any, ...]) -> bool:
        """Whether each thread names the element at its own position, which needs no gather."""
        grid = self._grid
        return (
            self._given._shape[: len(key)] == grid.shape
            and len(key) == len(grid.shape)
            and all(is_tensor(k) and unwrap(k) is i for k, i in zip(key, grid.ids))
        )

    def __getitem__(self, key: Any) -> Tensor:
        key, trace = key if type(key) is tuple else (key,), self._grid.trace
        if self._is_own(key):
            rows = self._tensor.reshape(trace.axis.size, *self.shape[len(key) :])
            value = wrap(BatchTracer(trace, unwrap(rows), -1))
        else:
            value = self._tensor[key]
        return Element.of(value, (self._tensor, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        key = key if type(key) is tuple else (key,)
        if type(value) is Element and value.increment is not None:
            tensor, read_at = value.origin
            if tensor is self._tensor and [*map(id, read_at)] == [*map(id, key)]:
                return self._write("add", key, value.increment)
        self._write("set", key, value)

    def _write(self, op: str, key: tuple[Any, ...], value: Any) -> None:
        grid, where = self._grid, f"{self._grid.name} writes to {self._name}"
        if scopes.innermost is not grid:
            raise RuntimeError(
                f"{where} inside {getattr(scopes.innermost, 'name', 'nothing')}. Return the value "
                "from there, and write it in the kernel's own body."
            )
        if not is_tensor(self._argument):
            raise TypeError(f"{where}, so it must be a Tensor, not {type(self._argument).__name__}")
        indices = [unwrap(k) for k in key if is_tensor(k) or scalar_kind(k)]
        whole = [k for k in indices if not k.shape and k.dtype.kind in "iu"]
        if not 0 < len(whole) == len(key) <= self.ndim:
            raise IndexError(f"{where}, which takes from one to {self.ndim} integer indices")
        if not is_float(self.dtype) and is_float(unwrap(value).dtype):
            raise TypeError(f"{where}, which holds {self.dtype}; convert the float with .astype()")
        update = unwrap(broadcast_to(wrap(unwrap(value, self.dtype)), self.shape[len(key) :]))
        rows, shared = grid.spread(update), not any(map(grid.trace.owns, indices))
        if op == "set" and shared and grid.trace.owns(update) and grid.trace.axis.size != 1:
            raise ValueError(f"{where} at one place from every thread; use nb.atomic_add")
        if op == "set" and self._is_own(key):
            self._tensor = rows.reshape(self.shape)
        elif op == "add" and shared:  # a sum is quicker than a scatter, and rounds less
            self._tensor = self._tensor.at[key].add(rows.sum(0).astype(self.dtype))
        else:
            places = tuple(grid.spread(p.as_dtype(k, DType.int64)) for k in indices)
            self._tensor = getattr(self._tensor.at[places], op)(rows)


def tid() -> Any:
    """This thread's index in the grid: an int64 scalar, or a tuple of them for several axes."""
    if _running.grid is None:
        raise RuntimeError("nb.tid() has a meaning only in a kernel that nb.launch is running")
    ids = tuple(map(wrap, _running.grid.ids))
    return ids[0] if len(ids) == 1 else ids


def _atomic(op: str, array: Any, arguments: Sequence[Any]) -> None:
    if type(array) is not KernelArray or len(arguments) < 2:
        raise TypeError(f"atomic_{op} takes an array argument of a kernel, its indices and a value")
    array._write(op, tuple(arguments[:-1]), arguments[-1])


def atomic_add(array: Any, *indices_and_value: Any) -> None:
    """`atomic_add(a, i, j, v)` adds every thread's `v` to its `a[i, j]`. It returns nothing."""
    _atomic("add", array, indices_and_value)


def atomic_min(array: Any, *indices_and_value: Any) -> None:
    """Like `atomic_add`, but keeps the smallest."""
    _atomic("min", array, indices_and_value)


def atomic_max(array: Any, *indices_and_value: Any) -> None:
    """Like `atomic_add`, but keeps the largest."""
    _atomic("max", array, indices_and_value)


def _is_array_argument(name: str, parameter: inspect.Parameter, value: Any) -> bool:
    wanted = parameter.annotation
    found = unwrap(value) if is_array(value) or scalar_kind(value) else None
    if isinstance(wanted, ArrayAnnotation):
        fits = found is not None and wanted.accepts(found)
    elif wanted is float or wanted is int or wanted is bool:
        fits = found is not None and not found.shape
        fits = fits and (wanted is float or not is_float(found.dtype))  # type: ignore[union-attr]
        wanted = wanted.__name__
    else:
        fits = True
    if not fits:
        given = wrap(found).type if is_array(value) else type(value).__name__
        raise TypeError(f"launch: {parameter.name} of {name} is declared {wanted}, but is {given}")
    return found is not None and bool(found.shape)


@entry_point
def launch(
    kernel: Kernel,
    dim: Any,
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
    device: Any = None,
) -> None:
    """Runs one thread for each index of the shape `dim`, on `inputs` followed by `outputs`.

    The tensors that the kernel writes change in place, and none does if it raises. It runs where
    its tensors are, and `device` checks that they are there.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"launch: expected a function under @nb.kernel, not {type(kernel).__name__}"
        )
    if not (isinstance(inputs, (list, tuple)) and isinstance(outputs, (list, tuple))):
        raise TypeError("launch: inputs and outputs must be lists")
    shape, arguments = as_shape("launch", dim), [*inputs, *outputs]
    size = math.prod(shape)
    if not shape or (type(size) is int and size > MAX_THREADS):
        raise ValueError(f"launch: dim needs an axis, and at most {MAX_THREADS} threads: {shape}")
    required = sum(q.default is q.empty for q in kernel.parameters)
    if not required <= len(arguments) <= len(kernel.parameters):
        names = ", ".join(q.name for q in kernel.parameters)
        raise TypeError(
            f"launch: {kernel.name} takes ({names}), but got {len(arguments)} arguments"
        )
    flags = [_is_array_argument(kernel.name, q, x) for q, x in zip(kernel.parameters, arguments)]
    target = None if device is None else as_device(device)
    for q, x, flag in zip(kernel.parameters, arguments, flags):
        if target and flag and is_tensor(x) and x.device != target:
            raise ValueError(f"launch: {q.name} is on {x.device}, not {target}; use .to(device)")
    if type(size) is int and size == 0:
        return

    arrays: dict[int, KernelArray] = {}  # a tensor that is passed twice is one array
    with BatchTrace(Axis(size), kernel.name) as trace:
        grid, outer = Grid(trace, shape), _running.grid
        for i, (q, x) in enumerate(zip(kernel.parameters, arguments)):
            if flags[i]:
                arguments[i] = arrays.setdefault(id(x), KernelArray(grid, q.name, x))
        _running.grid = grid
        try:
            with grid:
                result = kernel.function(*arguments)
        except ConcretizationError as error:
            error.args = (
                f"{error} All threads of a kernel run the same statements, so Python's if, while, "
                "range, float() and math cannot take a thread's values; x.astype(float) converts.",
            )
            raise
        finally:
            _running.grid = outer
    if result is not None:
        raise TypeError(f"{kernel.name} must not return a value; write it to an output")
    for array in arrays.values():
        if array._tensor is not array._given:
            assign(array._argument, unwrap(array._tensor))

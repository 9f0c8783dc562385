"""`compile`: traces a function once for each signature, and runs the Program from then on."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

from ...backends.executable import BACKENDS, Executable
from ...errors import warn
from ...interpreters.core import state
from ...ir import ArrayType, Dim, Program, Raw, Specialize, Var, symbol
from ...ir.specialize import substitute, symbol_places
from ...primitives.call import Sizes
from ...pytrees.tree import tree_flatten
from ...tensors.scope import scopes
from ...tracebacks import hide_frames
from ..boundary import label
from .dispatch import MISS, Entry, serve_eagerly, serve_traced
from .explain import why_eager, why_retraced
from .outside import Outside
from .static import StaticChoice
from .tracing import DynamicDims

P = ParamSpec("P")
R = TypeVar("R")
RETRACES_BEFORE_WARNING = 8


class _Switch(threading.local):
    off = os.environ.get("NABLA_DISABLE_JIT", "0") not in ("", "0")


_switch = _Switch()
_everyone: weakref.WeakSet[CompiledFunction] = weakref.WeakSet()


@contextlib.contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Runs compiled functions as plain Python in this block. NABLA_DISABLE_JIT=1 does so
    everywhere."""
    before, _switch.off = _switch.off, disable
    try:
        yield
    finally:
        _switch.off = before


def is_disabled() -> bool:
    return _switch.off


def clear_caches() -> None:
    """Makes every compiled function trace again. The disk cache is left alone."""
    for function in list(_everyone):
        function.clear_cache()


@dataclass(repr=False)
class CompilationStats:
    """Calls that reused a trace, that made one, and that had to run eagerly."""

    hits: int = 0
    misses: int = 0
    fallbacks: int = 0
    cache_size: int = 0
    total_compile_time_ms: float = 0.0  # of the calls that made a trace
    total_cached_exec_time_ms: float = 0.0

    @property
    def hit_rate(self) -> float:
        """A percentage."""
        return 100 * self.hits / max(self.hits + self.misses + self.fallbacks, 1)

    def __repr__(self) -> str:
        return (
            f"CompilationStats(hits={self.hits}, misses={self.misses}, "
            f"fallbacks={self.fallbacks}, hit_rate={self.hit_rate:.1f}%)"
        )


class Lowered(NamedTuple):
    compile: Callable[[], Any]  # gives the compiled function itself
    as_text: Callable[[], str]  # its Program


class Symbolic:
    """The callee of a Program with symbolic sizes: it takes a witness of each after its inputs."""

    def __init__(
        self, program: Program, symbols: Sequence[Dim], make: Callable[[Program], Any]
    ) -> None:
        self.program, self.symbols = program, symbols
        self.derived: dict[Hashable, Any] = {}
        witnesses = [Var(ArrayType((size,), np.dtype(bool))) for size in symbols]
        self.executable = make(
            Program(program.inputs + witnesses, program.equations, program.outputs)
        )

    def __call__(self, *args: Raw) -> Sequence[Raw]:
        return self.executable(*args)

    def sibling(self, program: Program) -> Symbolic:
        return Symbolic(program, self.symbols, self.executable.sibling)

    def fixed(self, sizes: Sizes) -> Executable:
        """The callee for one value of each size."""
        if sizes not in self.derived:
            self.derived[sizes] = self.executable.sibling(substitute(self.program, dict(sizes)))
        return self.derived[sizes]


class CompiledFunction(Generic[P, R]):
    """What `compile` returns."""

    __wrapped__: Callable[P, R]

    def __init__(
        self,
        fun: Callable[P, R],
        static_argnums: int | Iterable[int] = (),
        static_argnames: str | Iterable[str] = (),
        backend: str | None = None,
        fullgraph: bool = False,
        dynamic_dims: DynamicDims | None = None,
        max_cache_size: int = 64,
        show_graph: bool = False,
        exact: bool = False,
    ) -> None:
        self._name = label("compile", fun)
        functools.update_wrapper(self, fun, updated=())
        self._backend = backend or os.environ.get("NABLA_BACKEND") or "auto"
        if self._backend not in BACKENDS:
            raise ValueError(
                f"{self._name}: the backend must be one of {BACKENDS}, not {self._backend!r}"
            )
        if max_cache_size < 1:
            raise ValueError(f"{self._name}: max_cache_size must be at least 1")
        self._static = StaticChoice(self._name, fun, static_argnums, static_argnames, dynamic_dims)
        self._fullgraph = fullgraph or self._backend == "max"
        self._capacity, self._show_graph, self._exact = max_cache_size, show_graph, exact
        self._lock = threading.RLock()
        self.clear_cache()
        _everyone.add(self)

    def clear_cache(self) -> None:
        """Forgets every trace, and resets `stats`."""
        self._entries: list[Entry] = []  # the most recently used first; replaced, never changed
        self.stats = CompilationStats()

    def _latest(self) -> Executable | None:
        executable = self._entries[0].executable if self._entries else None
        return executable and (executable.family.latest or executable)

    @property
    def backend(self) -> str | None:
        """What served the last call: "numpy", "max" or "eager"; None before the first."""
        latest = self._latest()
        return latest.backend if latest else "eager" if self._entries else None

    @property
    def reason(self) -> str:
        """Why that backend served it."""
        if latest := self._latest():
            return latest.reason
        return "it branches on a tensor's value" if self._entries else "it has not been called"

    def wait(self, timeout: float | None = None) -> bool:
        """Blocks until the backend of every signature so far is settled, and says whether it is."""
        end = None if timeout is None else time.monotonic() + timeout
        waits = [e.executable.wait for e in self._entries if e.executable]
        return all([wait(end and max(end - time.monotonic(), 0)) for wait in waits])

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> Lowered:
        """Traces for these arguments and runs nothing, as in JAX's `f.lower(x).compile()`."""
        from ..abstract import with_zeros

        self._remember(entry := self._make_entry(*with_zeros((args, kwargs))))
        return Lowered(lambda: self, lambda: str(entry.traced.program if entry.traced else ""))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<{self._name}>"

    def __reduce__(self) -> Any:
        """As for a plain function, by name if it has one; a copy starts with no traces."""
        name = getattr(self, "__qualname__", "")
        owner = sys.modules.get(self.__module__)
        for part in name.split("."):
            owner = getattr(owner, part, None)
        if owner is self:
            return name
        static = self._static
        chosen = self.__wrapped__, static.argnums, static.argnames
        options = self._backend, self._fullgraph, static.dynamic_dims, self._capacity
        return type(self), (*chosen, *options, self._show_graph, self._exact)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            if scopes.capture or _switch.off or state.observer:
                # Inside another compiled function, it joins that one's Program.
                if self._exact and scopes.capture:
                    scopes.capture.make_exact(self._name)
                return self.__wrapped__(*args, **kwargs)
            start, stats, entries = time.perf_counter(), self.stats, self._entries
            for entry in entries:
                try:
                    result = entry.serve(args, kwargs)
                except Specialize as request:
                    self._forget(entry, request)
                    break
                if result is not MISS:
                    if entry is not entries[0]:
                        self._remember(entry)
                    if entry.executable:
                        stats.hits += 1
                        stats.total_cached_exec_time_ms += 1e3 * (time.perf_counter() - start)
                    return result
            result = self._first_call(args, kwargs)
            stats.total_compile_time_ms += 1e3 * (time.perf_counter() - start)
            return result
        except Exception as error:
            hide_frames(error)
            raise

    def _remember(self, entry: Entry) -> None:
        with self._lock:
            self._entries = [entry, *(e for e in self._entries if e is not entry)][: self._capacity]
            self.stats.cache_size = len(self._entries)

    def _forget(self, entry: Entry, request: Specialize) -> None:
        """A custom rule that was traced late needs a symbolic size, which has to become static."""
        if request.names <= self._static.needed:
            raise request
        self._static.needed |= request.names
        self._entries = [e for e in self._entries if e is not entry]

    def _first_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        while True:
            entry = self._make_entry(args, kwargs)
            try:
                result = entry.serve(args, kwargs, True)
            except Specialize as request:
                self._forget(entry, request)
                continue
            if result is MISS:
                raise RuntimeError(
                    f"{self._name}: an argument changed while the function was traced. A "
                    "registered pytree's static data must compare equal from one flattening to "
                    "the next."
                )
            self._warn_of_retracing(entry)
            self._entries = [
                e for e in self._entries if all(b.comes_back or b.holds() for b in e.bindings)
            ]
            self._remember(entry)
            return result

    def _make_entry(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        values, arguments = tree_flatten((args, kwargs))
        with Outside(self.__wrapped__) as outside:
            traced, leaves = self._static.trace(arguments, values, self._exact)
        bindings = outside.places.bindings()
        if isinstance(traced, Exception):
            if self._fullgraph:
                raise traced
            bindings = [b for b in bindings if not b.is_own]  # each eager call changes those
            run = functools.partial(self._fall_back, why_eager(traced))
            return Entry(
                serve_eagerly(arguments, leaves, bindings, run), None, arguments, leaves, bindings
            )
        self.stats.misses += 1
        if self._show_graph:
            print(traced.program)
        make = functools.partial(
            Executable, backend=self._backend, name=self._name, exact=traced.exact
        )
        symbols = [symbol(size) for size in symbol_places(traced.program.in_types)]
        callee: Any = Symbolic(traced.program, symbols, make) if symbols else make(traced.program)
        serve = serve_traced(traced, bindings, callee, symbols)
        return Entry(
            serve, callee.executable if symbols else callee, arguments, leaves, bindings, traced
        )

    def _fall_back(self, cause: str, args: Any, kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        self.stats.fallbacks += 1
        if self.stats.fallbacks == 1:
            warn(f"{self._name} runs eagerly. {cause}")
        return result

    def _warn_of_retracing(self, new: Entry) -> None:
        if self.stats.misses == RETRACES_BEFORE_WARNING and new.executable and self._entries:
            warn(
                f"{self._name} has been traced {self.stats.misses} times, this time because "
                f"{why_retraced(self.__wrapped__, self._entries[0], new)}"
            )


@overload
def compile(fun: Callable[P, R], /, **options: Any) -> CompiledFunction[P, R]: ...
@overload
def compile(**options: Any) -> Callable[[Callable[P, R]], CompiledFunction[P, R]]: ...
def compile(  # type: ignore[misc]
    fun: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    backend: str | None = None,
    fullgraph: bool = False,
    dynamic_dims: DynamicDims | None = None,
    max_cache_size: int = 64,
    show_graph: bool = False,
    exact: bool = False,
    **hints: Any,
) -> Any:
    """Traces `fun` once for each signature, and runs it as one Program. `jit` is the same.

    The signature is the arguments' structure, each array's shape, dtype and device, and the value
    of every other leaf but ints and floats, which are run-time inputs unless Python needs them.

    Options:
        backend: "auto" answers from NumPy at once and moves to MAX when that is ready and faster;
            "max" waits for MAX, and runs there or raises; "numpy" never starts it. The default is
            the variable NABLA_BACKEND, or "auto".
        static_argnums, static_argnames: arguments whose numbers always join the signature.
        dynamic_dims: `{"x": {axis: "name"}}` lets that axis of each array in the argument x vary
            freely. A key may also be a path, as in "x.tokens", or an int i for the i-th array leaf.
        fullgraph: raise, instead of running eagerly, if Python branches on a tensor's value.
        max_cache_size: how many signatures to keep (64).
        show_graph: print each new Program.
        exact: make no rewrite that changes rounding, here or in a compiled caller.
        donate_argnums, donate_argnames, inline, keep_unused: hints to XLA, which change nothing.
    """
    if unknown := hints.keys() - {"donate_argnums", "donate_argnames", "inline", "keep_unused"}:
        raise TypeError(f"compile has no option {min(unknown)!r}")
    options = static_argnums, static_argnames, backend, fullgraph, dynamic_dims
    decorate = lambda fun: CompiledFunction(fun, *options, max_cache_size, show_graph, exact)
    return decorate if fun is None else decorate(fun)


jit = compile

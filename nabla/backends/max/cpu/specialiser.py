"""Compiles the fused loops where interpreting costs most, and swaps them in while calls go on.

The engine calls each loop through its Cell, which all Programs with that loop's text share. While
the interpreter serves a Cell, the engine adds up what that wastes, and now and then asks for a
`review`. One thread compiles, a batch at a time, so the work is bounded however many functions or
shapes become hot.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future

import numpy as np

from nabla.backends import cache
from nabla.backends.max import compiler, job
from nabla.backends.max.cpu import agreement, catalogue
from nabla.backends.max.cpu.engine import Engine
from nabla.backends.max.cpu.source import Source
from nabla.backends.max.sizes import Bindings
from nabla.errors import BackendError, warn

# A compile takes a core for seconds. A job that has run for less than that is unlikely to see the
# loops arrive. One that has is taken to go on for a minute more, in which they must repay it.
_PATIENCE_SECONDS, _EXPECTED_SECONDS = 3.0, 60.0
_COMPILE_CYCLES = 1.2e10
_COVERED = 0.99  # of the waste; the loops that make up the rest stay interpreted
_BATCH_LINES = 4000  # of text in one compile, which bounds its memory


class _Disagreement(BackendError):
    """The fault of some loops, and so no reason to stop compiling others."""


class Cell:
    """`words` are the address to call, the cycles wasted, and the interpreter's address."""

    def __init__(self, source: Source, bindings: Bindings, engine: Engine) -> None:
        self.source, self.bindings, self.engine = source, bindings, engine
        interpreter = engine.addresses["interpret"]
        self.words = np.array([interpreter, 0, interpreter], np.int64)
        self.address = self.words.ctypes.data
        self.library: Library | None = None
        self.is_refused = False
        self.noticed: float | None = None  # when a review first saw it in use

    @functools.cached_property
    def name(self) -> str:
        return "loop_" + hashlib.sha256((_context() + self.source.text).encode()).hexdigest()[:40]

    @property
    def is_open(self) -> bool:
        """Whether it may yet be compiled."""
        return not (self.library or self.is_refused or self.source.nest.shows_nan_bits)

    def use(self, library: Library) -> None:
        self.words[0], self.library = library.address(self.name), library


class Library:
    """Machine code, which stays loaded for the life of the process."""

    def __init__(self, code: bytes) -> None:
        self.code, self.key = code, hashlib.sha256(code).hexdigest()
        # The name is its own, since the loader takes a name that it has seen for the same library.
        with tempfile.NamedTemporaryFile(prefix=f"nabla-{self.key}-", suffix=".so") as file:
            file.write(code)
            file.flush()
            self.handle = ctypes.CDLL(file.name)

    def address(self, name: str) -> int:
        """0 if it has no such function."""
        return ctypes.cast(getattr(self.handle, name, 0), ctypes.c_void_p).value or 0


_lock = threading.RLock()
_cells: weakref.WeakValueDictionary[str, Cell] = weakref.WeakValueDictionary()
_libraries: dict[str, Library] = {}
_task: Future[None] | None = None
_has_failed = False


@functools.cache
def _context() -> str:
    return job.key_for(job.maths(), catalogue.IMPORTS)


def cell_for(source: Source, bindings: Bindings, engine: Engine) -> Cell:
    with _lock:
        if not (cell := _cells.get(source.text)):
            cell = _cells[source.text] = Cell(source, bindings, engine)
        return cell


def is_busy() -> bool:
    return _task is not None and not _task.done()


def review() -> None:
    """Takes loops that are in use from the cache, and starts a compile if one has been earned."""
    with _lock:
        now, waste, expected = time.monotonic(), {}, 0.0
        for cell in [cell for cell in _cells.values() if cell.is_open and cell.words[1]]:
            if cell.noticed is None:
                cell.noticed = now
                recall(cell)
            if cell.is_open:
                waste[cell], age = int(cell.words[1]), now - cell.noticed
                if age > _PATIENCE_SECONDS:
                    expected += waste[cell] * (1 + _EXPECTED_SECONDS / age)
        if _is_free() and expected > _COMPILE_CYCLES:
            _start(_batches(_hottest(waste))[:1])


def wait(waste: Mapping[Cell, int], deadline: float | None) -> bool:
    """Compiles the loops that account for this waste, and says whether that ended in time."""
    hottest = _hottest({cell: w for cell, w in waste.items() if cell.library or cell.is_open})
    while True:
        with _lock:
            for cell in hottest:
                recall(cell)
            wanted = [cell for cell in hottest if cell.is_open]
            is_free = _is_free()
            if not wanted or _has_failed:
                return True
            task = _start(_batches(wanted)) if is_free else _task
        assert task
        if not compiler.ends_by(task, deadline):
            return False


def adopt(code: bytes) -> Library:
    """Makes a library's loops known to this process."""
    library = Library(code)
    return _libraries.setdefault(library.key, library)


def recall(cell: Cell) -> None:
    """Swaps in the compiled loop, if a library in this process or in the cache has it."""
    if not cell.is_open:
        return
    known = list(_libraries.values())
    library = next((library for library in known if library.address(cell.name)), None)
    if not library and isinstance(key := cache.read_note(cell.name), str):
        try:
            library = adopt(code) if key not in _libraries and (code := cache.read(key)) else None
        except (OSError, ValueError):
            return  # as for any entry that cannot be used, it is compiled again
    if library and library.address(cell.name):
        cell.use(library)


def _is_free() -> bool:
    """Whether a compile may start. The thread that asks is the one that hears of a failure."""
    global _task, _has_failed
    if _task and _task.done():
        error, _task = _task.exception(), None
        if error:
            _has_failed = not isinstance(error, _Disagreement)
            warn(f"Loops stay interpreted, which gives the same results more slowly. {error}")
    return not _task and not _has_failed


def _hottest(waste: Mapping[Cell, int]) -> list[Cell]:
    cells, left = [], _COVERED * sum(waste.values())
    for cell in sorted(waste, key=waste.__getitem__, reverse=True):
        if left > 0:
            cells.append(cell)
        left -= waste[cell]
    return cells


def _batches(cells: Iterable[Cell]) -> list[list[Cell]]:
    batches: list[list[Cell]] = []
    room = 0
    for cell in cells:
        if room <= 0:
            batches.append([])
            room = _BATCH_LINES
        batches[-1].append(cell)
        room -= cell.source.text.count("\n")
    return batches


def _start(batches: list[list[Cell]]) -> Future[None]:
    global _task

    def work() -> None:
        for batch in batches:
            # Processes that run one program, as MPI ranks do, want the same loops at the same time.
            with cache.lock(batch[0].name):
                for cell in batch:
                    recall(cell)
                if wanted := [cell for cell in batch if cell.is_open]:
                    _compile(wanted)

    _task = compiler.in_background(work)
    return _task


def library_files(bodies: Mapping[str, str]) -> dict[str, str]:
    """`loops.mojo`, which exports a function for each of these names, and what it imports."""
    head = '(args: Int, low: Int, high: Int, scratch: Int) abi("C"):'
    functions = [f"@export\ndef {name}{head}\n{body}\n" for name, body in bodies.items()]
    main = "\n".join([catalogue.IMPORTS.format(package="kernels"), *functions])
    package = job.maths() | {"__init__.mojo": ""}
    return {"loops.mojo": main} | {f"kernels/{name}": text for name, text in package.items()}


def _compile(cells: list[Cell]) -> None:
    files = library_files({cell.name: cell.source.text for cell in cells})
    library = Library(compiler.build_library(files, "loops.mojo"))
    for cell in cells:
        compiled = library.address(cell.name)
        if not agreement.holds(cell.source, cell.bindings, cell.engine.addresses, compiled):
            cell.is_refused = True
    if any(cell.is_refused for cell in cells):  # a library vouches for all that it holds
        if others := [cell for cell in cells if cell.is_open]:
            _compile(others)
        raise _Disagreement("A compiled loop did not give the interpreter's bits.")
    _libraries[library.key] = library
    is_saved = cache.write(library.key, library.code)
    for cell in cells:
        cell.use(library)
        if is_saved:
            cache.write_note(cell.name, library.key)


def _after_fork() -> None:
    global _lock, _task
    _lock, _task = threading.RLock(), None


os.register_at_fork(after_in_child=_after_fork)

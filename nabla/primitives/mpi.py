"""The MPI calls behind the collectives, on host arrays. Only this file imports mpi4py.

A *group* is `(mesh shape, dimensions)`: the ranks whose coordinates on the mesh differ from this
rank's in those dimensions alone, in row-major order of the dimensions as listed.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import math
import os
import signal
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import BackendError
from .shape import accumulator

Group = tuple[tuple[int, ...], tuple[int, ...]]

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_FAREWELL = -1  # the signature that a rank announces when its program ends
_SPIN_SECONDS = 0.02  # a rank that has waited this long for the others starts to sleep
# Before MPI 4 a count is a 32-bit int, which some libraries also multiply by the number of ranks.
_MOST_BYTES = 1 << 28  # in a buffer of one call
_communicators: dict[tuple[int, ...], Any] = {}


def _launched() -> int:
    """How many ranks the launcher says it started; 1 in a rank's child, which inherits that."""
    try:
        if "PMI_FD" in os.environ and not stat.S_ISSOCK(
            os.fstat(int(os.environ["PMI_FD"])).st_mode
        ):
            return 1
        return max(int(os.environ.get(name) or 1) for name in _SIZE_VARIABLES)
    except (OSError, ValueError):
        return 1


@functools.cache
def _library() -> Any:
    """mpi4py's MPI module if this process is one of several ranks, and otherwise None."""
    launched = _launched()
    if launched == 1 and "PMIX_RANK" not in os.environ and "mpi4py.MPI" not in sys.modules:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, OSError, RuntimeError) as error:
        problem = "mpi4py is missing; install nabla[mpi]"
        if not (type(error) is ModuleNotFoundError and error.name == "mpi4py"):
            problem = (
                "mpi4py cannot load an MPI library. Install nabla[mpi], which brings MPICH; or "
                f"load the site's own, or name its libmpi in MPI4PY_LIBMPI. It says: {error}"
            )
        raise BackendError(f"this process was started by an MPI launcher, but {problem}") from error
    if MPI.COMM_WORLD.size < launched:
        raise BackendError(
            f"the launcher started {launched} ranks, but MPI sees {MPI.COMM_WORLD.size}. Use the "
            "mpiexec of the MPI library that mpi4py loads."
        )
    if MPI.COMM_WORLD.size == 1:
        return None
    _abort_on_failure()
    atexit.register(_say_farewell)
    return MPI


def process_count() -> int:
    """How many ranks the MPI job has; 1 outside a job."""
    return _library().COMM_WORLD.size if _library() else 1


def process_index() -> int:
    """This process's rank in the MPI job; 0 outside a job."""
    return _library().COMM_WORLD.rank if _library() else 0


def _abort_on_failure() -> None:
    """Left alone, a rank that raises would keep the others waiting, in MPI_Init or a collective."""
    if getattr(sys.excepthook, "func", None) is not _report_and_abort:
        sys.excepthook = functools.partial(_report_and_abort, sys.excepthook)


def _report_and_abort(report: Any, *error: Any) -> None:
    library = sys.modules.get("mpi4py.MPI")
    running = library and library.Is_initialized() and not library.Is_finalized()
    world = library.COMM_WORLD if library and running else None
    try:
        rank = f"Rank {world.rank} of {world.size}" if world else "A rank"
        print(f"{rank} failed:", file=sys.stderr)
        report(*error)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # the launcher drops output that it has not yet forwarded
    finally:
        if world:
            world.Abort(1)
        os.kill(os.getpid(), signal.SIGKILL)  # before MPI_Init, mpiexec heeds only a signal


def _say_farewell() -> None:
    """Tells ranks that wait in a collective, or will, that this one is not coming."""
    if not _library().Is_finalized():
        for request, _ in [_announce(comm, _FAREWELL) for comm in _communicators.values()]:
            _wait(request, patient=True)


def size(group: Group) -> int:
    return math.prod(group[0][d] for d in group[1])


@functools.cache
def _members(group: Group) -> tuple[int, ...]:
    shape, dims = group
    if math.prod(shape) != process_count():
        raise BackendError(
            f"this program was traced for {math.prod(shape)} MPI ranks, but runs on "
            f"{process_count()}"
        )
    place = np.array(np.unravel_index(process_index(), shape))
    ranks = []
    for coordinates in itertools.product(*(range(shape[d]) for d in dims)):
        place[list(dims)] = coordinates
        ranks.append(int(np.ravel_multi_index(tuple(place), shape)))
    return tuple(ranks)


def index(group: Group) -> int:
    """This rank's position in the group."""
    return _members(group).index(process_index())


def connect(group: Group) -> Any:
    """The group's own communicator, so that a user's MPI calls never meet ours."""
    if (members := _members(group)) not in _communicators:
        world = _library().COMM_WORLD
        _communicators[members] = world.Create_group(world.group.Incl(members))
    return _communicators[members]


def _wait(request: Any, patient: bool = False) -> None:
    """MPI's own wait spins, and would take the core from a rank that still has work to do."""
    start = time.perf_counter()
    while not request.Test():
        if patient and time.perf_counter() - start > _SPIN_SECONDS:
            time.sleep(0.0002)
        else:
            os.sched_yield()


def _announce(comm: Any, signature: int) -> tuple[Any, np.ndarray]:
    """Starts to find the greatest signature in the group, and the least one negated."""
    bounds = np.array([signature, -signature], np.int64)
    return comm.Iallreduce(_library().IN_PLACE, bounds, _library().MAX), bounds


def _meet(group: Group, name: str, x: np.ndarray, detail: object = None) -> Any:
    """Waits for the group, and makes sure that all of it is about to make the same call."""
    comm, call = connect(group), f"{name} of {x.dtype.str}{x.shape} {detail}"
    request, bounds = _announce(comm, zlib.crc32(call.encode()))
    _wait(request, patient=True)
    if -bounds[1] == _FAREWELL:
        raise RuntimeError(f"{name}: another rank ended its program before this collective")
    if bounds[0] != -bounds[1]:
        raise RuntimeError(
            f"{name}: the ranks disagree. This one passes {x.dtype}{list(x.shape)}, and another "
            "has other shapes or is at another collective; all must make the same calls in order."
        )
    return comm


def _bytes(x: np.ndarray) -> np.ndarray:
    """Contiguous bytes, which MPI moves whatever the dtype; a view if `x` is contiguous."""
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _pieces(count: int, bytes_each: int) -> Iterator[slice]:
    step = max(_MOST_BYTES // bytes_each, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _exchange(start: Callable[..., Any], sent: np.ndarray, received: np.ndarray) -> None:
    """Runs a collective on two matrices of one width, some columns at a time.

    Each has one row, or one for each rank. A single piece is sent and received in place.
    """
    for piece in _pieces(sent.shape[1], sent.itemsize * max(len(sent), len(received))):
        source, target = np.ascontiguousarray(sent[:, piece]), received[:, piece]
        landing = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
        _wait(start(source, landing))
        if landing is not target:
            target[...] = landing


def all_reduce(xs: Sequence[np.ndarray], group: Group) -> list[np.ndarray]:
    """The sums over the group. Arrays of one dtype travel in one buffer."""
    sums = list(xs)
    for dtype in dict.fromkeys(accumulator(x.dtype) for x in xs):
        chosen = [i for i, x in enumerate(xs) if accumulator(x.dtype) == dtype]
        ends = list(itertools.accumulate(xs[i].size for i in chosen))
        buffer = np.empty(ends[-1], dtype)
        for i, end in zip(chosen, ends):
            sums[i] = buffer[end - xs[i].size : end].reshape(xs[i].shape)
            sums[i][...] = xs[i]
        comm = _meet(group, "psum", buffer, [xs[i].shape for i in chosen])
        for piece in _pieces(buffer.size, buffer.itemsize):
            _wait(comm.Iallreduce(_library().IN_PLACE, buffer[piece]))
    return [total.astype(x.dtype, copy=False) for total, x in zip(sums, xs)]


def all_gather(x: np.ndarray, group: Group) -> np.ndarray:
    """Every rank's array, along a new first axis."""
    rows = np.empty((size(group), *x.shape), x.dtype)
    start = _meet(group, "all_gather", x).Iallgather
    _exchange(start, _bytes(x)[None], _bytes(rows).reshape(len(rows), -1))
    return rows


def reduce_scatter(rows: np.ndarray, group: Group) -> np.ndarray:
    """The sum of the rows that the ranks hold for this one."""
    sent = np.ascontiguousarray(rows, accumulator(rows.dtype))
    total = np.empty(rows.shape[1:], sent.dtype)
    start = _meet(group, "reduce_scatter", rows).Ireduce_scatter_block
    _exchange(start, sent.reshape(len(rows), -1), total.reshape(1, -1))
    return total.astype(rows.dtype, copy=False)


def all_to_all(rows: np.ndarray, group: Group) -> np.ndarray:
    """Sends row i to rank i; row i of the result came from rank i."""
    received = np.empty(rows.shape, rows.dtype)
    start = _meet(group, "all_to_all", rows).Ialltoall
    _exchange(start, *(_bytes(x).reshape(len(rows), -1) for x in (rows, received)))
    return received


def permute(x: np.ndarray, group: Group, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    """Sends along (source, destination) pairs; a rank that is sent nothing gets zeros."""
    comm, received = _meet(group, "ppermute", x, pairs), np.zeros(x.shape, x.dtype)
    source, target = _bytes(x), _bytes(received)
    for piece in _pieces(x.nbytes, 1):
        requests = [comm.Irecv(target[piece], s) for s, d in pairs if d == comm.rank]
        requests += [comm.Isend(source[piece], d) for s, d in pairs if s == comm.rank]
        for request in requests:
            _wait(request)
    return received


if _launched() > 1:
    _abort_on_failure()

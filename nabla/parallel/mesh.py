"""A grid of ranks with named axes, and how an array is laid out over it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import warn
from ..ir import Shape
from ..primitives import mpi
from ..tensors.handle import as_shape

Layout = tuple[tuple[str, ...], ...]  # for each axis of an array, the mesh axes that cut it


class PartitionSpec(tuple):
    """For each axis of an array: None, the mesh axis that cuts it, or several with the major first.

    Axes that are left out are whole, so `P()` is an array that every rank holds.
    """

    def __new__(cls, *entries: str | Sequence[str] | None) -> PartitionSpec:
        spec = super().__new__(cls, [tuple(e) if isinstance(e, list) else e for e in entries])
        names = [name for entry in spec for name in _names(entry)]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"{spec}: each entry must be None, a name or a tuple of names")
        if len(set(names)) < len(names):
            raise ValueError(f"{spec} uses one mesh axis twice")
        return spec

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self))})"


P = PartitionSpec


def _names(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def cutting(layout: Layout) -> frozenset[str]:
    """The mesh axes along which the blocks differ."""
    return frozenset(name for names in layout for name in names)


@dataclass(frozen=True, init=False, repr=False)
class DeviceMesh:
    """The ranks of the MPI job as a grid of this shape, in row-major order.

    In one process the mesh is simulated, with a warning: every block is computed there, as by
    `vmap`. `simulate=True` asks for that, under MPI too, and `simulate=False` forbids it.
    """

    name: str
    shape: tuple[int, ...]
    axis_names: tuple[str, ...]
    is_distributed: bool

    def __init__(
        self,
        name: str,
        shape: int | Sequence[int],
        axis_names: str | Sequence[str],
        *,
        simulate: bool | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"DeviceMesh takes (name, shape, axis_names), but the name is {name!r}")
        sizes = tuple(map(int, as_shape("DeviceMesh", shape)))
        names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        valid = all(isinstance(n, str) for n in names) and len(set(names)) == len(names)
        if not (valid and sizes and len(names) == len(sizes) and min(sizes) > 0):
            raise ValueError(
                f"DeviceMesh: each axis needs a positive size and a name of its own, but the shape "
                f"is {sizes} and the names are {names}"
            )
        size = math.prod(sizes)
        ranks = 1 if simulate else mpi.process_count()
        if size != ranks and (ranks > 1 or simulate is False):
            raise ValueError(
                f"DeviceMesh {name!r} of shape {sizes} needs {size} ranks, but the job has "
                f"{ranks}. Start it with mpiexec -n {size}, or size it by nb.process_count()."
            )
        if size != ranks and simulate is None:
            warn(
                f"DeviceMesh {name!r} is simulated: this one process computes all {size} blocks. "
                f"Start it with mpiexec -n {size} for real ranks, or pass simulate=True."
            )
        vars(self).update(name=name, shape=sizes, axis_names=names, is_distributed=ranks > 1)
        for axis in names if self.is_distributed else ():
            mpi.connect(self._group([axis]))

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self.shape)

    def get_axis_size(self, axis_name: str) -> int:
        """The number of ranks along one axis."""
        return self.shape[self._dimension(axis_name)]

    def get_coordinate(self, rank: int, axis_name: str) -> int:
        """Where a rank lies along one axis."""
        if not 0 <= rank < self.size:
            raise ValueError(f"get_coordinate: {self} has no rank {rank}")
        dim = self._dimension(axis_name)
        return rank // math.prod(self.shape[dim + 1 :]) % self.shape[dim]

    def _dimension(self, axis_name: str) -> int:
        if axis_name not in self.axis_names:
            raise ValueError(f"{self} has no axis named {axis_name!r}")
        return self.axis_names.index(axis_name)

    def _group(self, names: Iterable[str]) -> mpi.Group:
        """The mesh's shape and the positions of these axes, as a collective takes them."""
        return self.shape, tuple(map(self._dimension, names))

    def _count(self, names: Iterable[str]) -> int:
        """The number of ranks along these axes together."""
        return math.prod(map(self.get_axis_size, names))

    def _layout(self, spec: Any, rank: int, what: str) -> Layout:
        """A spec, checked and spelled out for an array of this rank; `what` names it in errors."""
        if spec is not None and not isinstance(spec, P):
            raise TypeError(f"{what} needs a spec such as P('x') or P(), but has {spec!r}")
        entries = tuple(map(_names, spec or ()))
        if unknown := cutting(entries).difference(self.axis_names):
            raise ValueError(f"{what} has the spec {spec}, but {self} lacks {min(unknown)!r}")
        if len(entries) > rank:
            raise ValueError(f"{what} has {rank} dimensions, too few for its spec {spec}")
        return entries + ((),) * (rank - len(entries))

    def _block_shape(self, shape: Shape, layout: Layout, what: str) -> Shape:
        """The shape of one rank's block; `what` names the array in errors."""
        for dim, (size, names) in enumerate(zip(shape, layout)):
            if size % self._count(names) != 0:
                raise ValueError(
                    f"{what} has shape {shape}, and its axis {dim} does not divide into the "
                    f"{self._count(names)} blocks of {' and '.join(map(repr, names))}; pad it"
                )
        return tuple(size // self._count(names) for size, names in zip(shape, layout))

    def _whole_shape(self, block: Shape, layout: Layout) -> Shape:
        """Undoes `block_shape`."""
        return tuple(size * self._count(names) for size, names in zip(block, layout))

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in zip(self.axis_names, self.shape))
        where = f"on {self.size} MPI ranks" if self.is_distributed else "simulated in one process"
        return f"DeviceMesh({self.name!r}, {axes}, {where})"

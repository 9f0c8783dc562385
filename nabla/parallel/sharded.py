"""Arrays of which each rank keeps only its own block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import primitives as p
from ..ir import Raw, Shape
from ..primitives import collectives as c
from ..primitives import mpi
from ..pytrees.tree import broadcast_prefix, register_pytree_node, tree_flatten, tree_map
from ..tensors.handle import as_shape, is_array, unwrap, wrap
from ..tensors.tensor import Tensor
from .mesh import DeviceMesh, Layout, P


class Sharded:
    """An array that is cut over a mesh, for `shard_map` to take or return without moving it.

    `local` is the part that this process holds: one block under MPI, and the whole array on a
    simulated mesh. It is the pytree's only leaf, so elementwise `tree_map`s, such as an optimizer's
    update, work on it. Anything that mixes elements belongs inside `shard_map`.
    """

    def __init__(self, local: Tensor, mesh: DeviceMesh, spec: P) -> None:
        self.local, self.mesh, self.spec = local, mesh, spec

    @property
    def _layout(self) -> Layout:
        """For each axis of the array, the mesh axes that cut it."""
        return self.mesh._layout(self.spec, len(self.local.shape), "a Sharded array")

    @property
    def shape(self) -> Shape:
        """The shape of the whole array."""
        held = self.local.shape
        return self.mesh._whole_shape(held, self._layout) if self.mesh.is_distributed else held

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError(
            "a Sharded array is not whole on this rank; pass it to shard_map, or gather it on "
            "every rank with nb.unshard"
        )

    def __repr__(self) -> str:
        return f"Sharded({self.local!r}, {self.mesh}, {self.spec})"


def _leaf_name(static: tuple[DeviceMesh, P]) -> list[str]:
    """A block's path names its rank, so that no other rank takes it from a checkpoint."""
    mesh = static[0]
    return [f".local@{mpi.process_index()}of{mesh.size}" if mesh.is_distributed else ".local"]


register_pytree_node(
    Sharded,
    lambda x: ([x.local], (x.mesh, x.spec)),
    lambda static, leaves: Sharded(leaves[0], *static),
    _leaf_name,
)


def is_sharded(x: Any) -> bool:
    return type(x) is Sharded


def spec_of(layout: Layout) -> P:
    """The one spelling of a layout, so that equal layouts make equal pytrees."""
    entries = [names[0] if len(names) == 1 else names or None for names in layout]
    while entries and entries[-1] is None:
        entries.pop()
    return P(*entries)


def _along_cuts(op: Callable[..., Any], x: Raw, mesh: DeviceMesh, layout: Layout) -> Raw:
    for dim, names in enumerate(layout):
        if names and mesh.is_distributed:
            (x,) = op(x, over=mesh._group(names), size=mesh._count(names), dim=dim)
    return x


def local_part(whole: Raw, mesh: DeviceMesh, layout: Layout) -> Raw:
    return _along_cuts(c.own_block, whole, mesh, layout)


def whole_array(local: Raw, mesh: DeviceMesh, layout: Layout) -> Raw:
    return _along_cuts(c.assemble, local, mesh, layout)


def shard(tree: Any, mesh: DeviceMesh, specs: Any) -> Any:
    """Keeps this rank's block of each array, which every rank must have whole.

    `specs` is a `P`, or a pytree of them that is a prefix of `tree`. Arrays that their spec does
    not cut stay tensors.
    """
    leaves, treedef = tree_flatten(tree, is_sharded)

    def keep(leaf: Any, spec: Any, path: str) -> Any:
        if is_sharded(leaf):
            raise TypeError(f"{path} is already sharded; use nb.unshard first")
        layout = mesh._layout(spec, len(leaf.shape) if is_array(leaf) else 0, path)
        if not any(layout):
            return leaf
        mesh._block_shape(leaf.shape, layout, path)
        local = local_part(unwrap(leaf), mesh, layout)
        if mesh.is_distributed:  # a view would keep the whole array alive
            local = p.concatenate(local, axis=0)
        return Sharded(wrap(local), mesh, spec_of(layout))

    each = broadcast_prefix(specs, treedef, "shard: specs")
    return treedef.unflatten(map(keep, leaves, each, treedef.paths("shard: the tree")))


def unshard(tree: Any) -> Any:
    """The tree with each `Sharded` array made a whole tensor. All ranks must call it."""

    def whole(x: Any) -> Any:
        return wrap(whole_array(unwrap(x.local), x.mesh, x._layout)) if is_sharded(x) else x

    return tree_map(whole, tree, is_leaf=is_sharded)


def load_sharded(
    shape: Sequence[int], mesh: DeviceMesh, spec: P, read: Callable[[tuple[slice, ...]], Any]
) -> Sharded:
    """An array of this whole shape, of which `read(index)` gives the part `array[index]`.

    `read` is called once, for the part that this process holds.
    """
    whole, what = as_shape("load_sharded", shape), "load_sharded: the array"
    layout = mesh._layout(spec, len(whole), what)
    block = mesh._block_shape(whole, layout, what)
    held, starts = whole, [0] * len(whole)
    if mesh.is_distributed:
        held, starts = block, [mpi.index(mesh._group(a)) * n for a, n in zip(layout, block)]
    index = tuple(slice(start, start + n) for start, n in zip(starts, held))
    local = unwrap(read(index))
    if local.shape != held:
        raise ValueError(
            f"load_sharded: read({index}) should have shape {held}, but has {local.shape}"
        )
    return Sharded(wrap(local), mesh, spec_of(layout))

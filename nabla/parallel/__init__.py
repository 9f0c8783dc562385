"""Collectives, meshes and `shard_map`: one program for one process or for many MPI ranks."""

from ..primitives.mpi import process_count, process_index
from .collectives import (
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    pmax,
    pmean,
    pmin,
    ppermute,
    psum,
    reduce_scatter,
)
from .mesh import DeviceMesh, P, PartitionSpec
from .shard_map import shard_map
from .sharded import Sharded, load_sharded, shard, unshard

__all__ = [
    "DeviceMesh",
    "P",
    "PartitionSpec",
    "Sharded",
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "load_sharded",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "process_count",
    "process_index",
    "psum",
    "reduce_scatter",
    "shard",
    "shard_map",
    "unshard",
]

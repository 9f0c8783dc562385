"""Collects the graphs and Mojo sources of one Program, as the data that `compile_job.py` reads.

Building a real MAX graph takes seconds, so the cache key is a hash of this description instead.
All of a Program's graphs are compiled together, which pays MAX's fixed cost once.
"""

from __future__ import annotations

import functools
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nabla.backends.max import runtime, target
from nabla.backends.max.cpu.runner import FRAME_WORDS
from nabla.backends.max.cpu.schedule import Call, Schedule
from nabla.backends.max.gpu.elementwise import IMPORTS
from nabla.errors import BackendError
from nabla.ir import CPU, ArrayType, Device, Dim

SCHEDULE_GRAPH = "schedule"
_DEVICE_MODULES = ("maths", "memory", "special")
_HERE = Path(__file__).parent
_IMPORTS = """\
from std.math import ceil, floor, sqrt
from std.memory import bitcast

from .contract import contract
from .indexing import argsort, cumsum, gather, position, scatter
from .maths import *
from .memory import (
    Mask, fetch_ahead, first, from_bits, load, load_first, load_strided, ramp, splat, store,
    store_first, store_strided, word,
)
from .special import erf_inv, polygamma
"""


@dataclass(frozen=True)
class Node:
    """A value in a graph."""

    number: int
    type: ArrayType


class Recipe:
    """One graph: calls to functions of `max.graph.ops`."""

    def __init__(self, types: list[ArrayType]) -> None:
        self.inputs = [Node(i, t) for i, t in enumerate(types)]
        self.count = len(types)
        self.nodes: list[Any] = []

    def add(self, types: list[ArrayType], function: str, *args: Any, **kwargs: Any) -> list[Node]:
        self.nodes.append([function, _encode(args), _encode(kwargs)])
        self.count += len(types)
        return [Node(self.count - len(types) + i, t) for i, t in enumerate(types)]

    def finish(self, outputs: list[Node]) -> dict[str, Any]:
        inputs = _encode([node.type for node in self.inputs])
        return {"inputs": inputs, "nodes": self.nodes, "outputs": _encode(outputs)}


def _encode(item: Any) -> Any:
    if isinstance(item, Node):
        return {"value": item.number}
    if isinstance(item, ArrayType):
        return {"tensor": _encode([item.dtype, item.shape, item.device])}
    if isinstance(item, Device):
        return {"device": None if item == CPU else item.id}
    if isinstance(item, np.dtype):
        return {"dtype": item.name}
    if isinstance(item, np.ndarray):
        return {"array": [item.tobytes().hex(), item.dtype.name, item.shape]}
    if isinstance(item, Dim):
        # A symbol's name is the user's text, which MAX might not take as a name.
        return {"dim": [[k, ["n" + _digest(n)[:12] for n in names]] for names, k in item.terms]}
    if isinstance(item, slice):
        return {"slice": [item.start, item.stop, item.step]}
    if isinstance(item, dict):
        return {"dict": {key: _encode(value) for key, value in item.items()}}
    return [_encode(x) for x in item] if isinstance(item, (list, tuple)) else item


class Job:
    def __init__(self) -> None:
        self.kernels: dict[str, int] = {}
        self.graphs: dict[str, Any] = {}
        self.packages: dict[str, dict[str, str]] = {}
        self.custom_ops: dict[str, str] = {}
        self.accelerator: tuple[str, str, int] | None = None

    def add_schedule(self, schedule: Schedule) -> None:
        for step in schedule.steps:
            if isinstance(step, Call):
                self.kernels.setdefault(step.source, len(self.kernels))
        frame = ArrayType((FRAME_WORDS,), np.dtype("int64"))
        recipe = Recipe([frame])
        recipe.add([], "inplace_custom", "nabla_schedule", CPU, recipe.inputs)
        inputs = [{"buffer": _encode(frame)["tensor"]}]
        self.graphs[SCHEDULE_GRAPH] = recipe.finish([]) | {"inputs": inputs}

    def add_graph(self, graph: dict[str, Any]) -> str:
        name = "graph_" + _digest(graph)[:16]
        self.graphs[name] = graph
        return name

    def add_custom_op(self, method: str) -> str:
        """Registers a generated `execute` method, and returns the op's name."""
        return self.custom_ops.setdefault(method, f"nabla_op{len(self.custom_ops)}")

    def add_package(self, folder: str) -> None:
        """Takes a copy of a user's Mojo package, so that the key and the artifact agree."""
        try:
            files = _read_package(Path(folder))
        except (OSError, UnicodeDecodeError) as error:
            raise BackendError(f"cannot read the Mojo package {folder}: {error}") from error
        if "__init__.mojo" not in files:
            raise BackendError(f"{folder} is not a Mojo package: it has no __init__.mojo")
        self.packages["kernels_" + _digest(files)[:16]] = files

    def describe(self) -> dict[str, Any]:
        packages = dict(self.packages)
        if SCHEDULE_GRAPH in self.graphs:
            packages["nabla_kernels"] = _library() | {"program.mojo": self._program()}
        if self.custom_ops:
            structs = [
                f'@extensibility.register("{name}")\nstruct {name.title()}:\n{method}'
                for method, name in self.custom_ops.items()
            ]
            files = {f"{name}.mojo": _library()[f"{name}.mojo"] for name in _DEVICE_MODULES}
            packages["nabla_ops"] = files | {"__init__.mojo": "\n".join([IMPORTS, *structs])}
        return {"packages": packages, "graphs": self.graphs, "accelerator": self.accelerator}

    def key(self) -> str:
        return _digest([self.describe(), runtime.VERSION, target.processor(), _script()])

    def _program(self) -> str:
        parameters, arguments = (
            "args: Int, low: Int, high: Int, scratch: Int",
            "args, low, high, scratch",
        )
        parts = [_IMPORTS]
        for source, i in self.kernels.items():
            parts.append(f"@inline(.never)\ndef kernel{i}({parameters}):\n{source}\n")
        parts.append(f"@inline(.never)\ndef dispatch(kernel: Int, {parameters}):")

        def choose(low: int, high: int, indent: str) -> str:
            if high - low <= 1:
                return f"{indent}kernel{low}({arguments})" if high > low else f"{indent}pass"
            middle, inner = (low + high) // 2, indent + "    "
            halves = choose(low, middle, inner), choose(middle, high, inner)
            return f"{indent}if kernel < {middle}:\n{halves[0]}\n{indent}else:\n{halves[1]}"

        return "\n".join([*parts, choose(0, len(self.kernels), "    "), ""])


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


def _read_package(folder: Path) -> dict[str, str]:
    paths = sorted(folder.rglob("*.mojo"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}


@functools.cache
def _library() -> dict[str, str]:
    return _read_package(_HERE / "kernels")


@functools.cache
def _script() -> str:
    return (_HERE / "compile_job.py").read_text()

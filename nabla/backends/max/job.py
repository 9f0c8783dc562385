"""Collects graphs and Mojo sources, as the data that `compile_job.py` reads.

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
from nabla.backends.max.gpu.custom import IMPORTS
from nabla.errors import BackendError
from nabla.ir import CPU, ArrayType, Device, Dim

_HERE = Path(__file__).parent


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
        self.graphs: dict[str, Any] = {}
        self.packages: dict[str, dict[str, str]] = {}
        self.custom_ops: dict[str, str] = {}
        self.accelerator: tuple[str, str, int] | None = None

    def add_in_place_op(self, name: str, op: str, array_type: ArrayType) -> None:
        """A graph that applies one custom op to one buffer."""
        recipe = Recipe([array_type])
        recipe.add([], "inplace_custom", op, array_type.device, recipe.inputs)
        inputs = [{"buffer": _encode(array_type)["tensor"]}]
        self.graphs[name] = recipe.finish([]) | {"inputs": inputs}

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
        if self.custom_ops:
            structs = [
                f'@extensibility.register("{name}")\nstruct {name.title()}:\n{method}'
                for method, name in self.custom_ops.items()
            ]
            files = maths() | _read_package(_HERE / "gpu" / "kernels")
            packages["nabla_ops"] = files | {"__init__.mojo": "\n".join([IMPORTS, *structs])}
        machine = {"accelerator": self.accelerator, "cpu": target.chosen_cpu()}
        return {"packages": packages, "graphs": self.graphs, **machine}

    def key(self) -> str:
        return key_for(self.describe(), _script())


def key_for(*sources: Any) -> str:
    """The cache key of what this compiler makes of these sources for this processor."""
    return _digest([*sources, runtime.VERSION, target.processor()])


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


def _read_package(folder: Path) -> dict[str, str]:
    paths = sorted(folder.rglob("*.mojo"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}


@functools.cache
def library() -> dict[str, str]:
    return _read_package(_HERE / "kernels")


def maths() -> dict[str, str]:
    """The part of the library that formulas call."""
    names = "angles c_library maths memory powers special".split()
    return {f"{name}.mojo": library()[f"{name}.mojo"] for name in names}


@functools.cache
def _script() -> str:
    return (_HERE / "compile_job.py").read_text()

"""The script that turns `job.json` in the working directory into `artifact.mef`.

A job has `packages` (Mojo sources, by package and file name), `graphs`, `cpu` (LLVM's name for the
processor, or "" for this one) and `accelerator` (the API, architecture and count of the GPUs to
compile for, or null). A graph has `inputs` (types), `nodes` and `outputs`. A node is a function of
`max.graph.ops` with its arguments, in which an object stands for an earlier value, a type, a dtype,
a device, a dimension or an array.
"""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from max import driver, engine, graph
from max.dtype import DType
from mojo.run import subprocess_run_mojo


def precompile(name: str, files: dict[str, str]) -> Path:
    for relative, text in files.items():
        path = Path(name, relative)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    command = ["precompile", "--disable-warnings", name, "-o", f"{name}.mojoc"]
    if subprocess_run_mojo(command, stdin=subprocess.DEVNULL).returncode:
        sys.exit(1)
    return Path(f"{name}.mojoc").absolute()


def polynomial(terms: list[Any]) -> Any:
    products = (math.prod(map(graph.Dim, names), start=graph.Dim(k)) for k, names in terms)
    return sum(products, start=graph.Dim(0))


def decode(item: Any, values: list[Any]) -> Any:
    if isinstance(item, list):
        return [decode(x, values) for x in item]
    if not isinstance(item, dict):
        return item
    ((kind, content),) = item.items()
    if kind == "dict":
        return {key: decode(x, values) for key, x in content.items()}
    content = decode(content, values)
    makers: dict[str, Any] = {
        "value": values.__getitem__,
        "dtype": lambda name: DType[name],
        "device": lambda n: graph.DeviceRef.CPU() if n is None else graph.DeviceRef.GPU(n),
        "tensor": lambda parts: graph.TensorType(*parts),
        "buffer": lambda parts: graph.BufferType(*parts),
        "dim": polynomial,
        "slice": lambda parts: slice(*parts),
        "array": lambda p: np.frombuffer(bytes.fromhex(p[0]), p[1]).reshape(p[2]).copy(),
    }
    return makers[kind](content)


def build(name: str, recipe: dict[str, Any], module: Any, library: Any) -> None:
    types = decode(recipe["inputs"], [])
    with graph.Graph(name, input_types=types, module=module, kernel_library=library) as built:
        values = list(built.inputs)
        for function, arguments, keywords in recipe["nodes"]:
            out = getattr(graph.ops, function)(
                *decode(arguments, values), **decode(keywords, values)
            )
            values += out if isinstance(out, (list, tuple)) else [out]
        built.output(*decode(recipe["outputs"], values))


def main() -> None:
    job = json.loads(Path("job.json").read_text())
    devices = []
    driver.set_virtual_cpu_target(job["cpu"])
    if job["accelerator"]:
        api, architecture, count = job["accelerator"]
        driver.set_virtual_device_api(api)
        driver.set_virtual_device_target_arch(architecture)
        driver.set_virtual_device_count(count)
        devices = [driver.Accelerator(i) for i in range(count)]
    packages = [precompile(name, files) for name, files in job["packages"].items()]
    session = engine.InferenceSession(devices=[*devices, driver.CPU()])
    library, module = graph.KernelLibrary(packages), graph.Module()
    for name, recipe in job["graphs"].items():
        build(name, recipe, module, library)
    # Without this the compiler reads every kernel package a second time.
    library._analysis.seed_kernel_decls(module.mlir_module)
    session.compile(module, custom_extensions=packages).export_mef("artifact.mef")


if __name__ == "__main__":
    # A normal exit can abort while MAX's threads wind down, after the work has succeeded.
    try:
        main()
    except Exception as error:
        print(error, error.__cause__ or "", sep="\n", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)

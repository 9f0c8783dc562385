"""What this machine can do at best, and how much of that a workload needs."""

import math
import os
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import nabla as nb
from nabla import passes
from nabla.ir import Program, sub_programs

from .libraries import nabla
from .workloads import prepared


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quickest(run: Callable[[], object], repeats: int = 6) -> float:
    def timed() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return min(timed() for _ in range(repeats))


def _matmul_peak(dtype: str, n: int = 1536) -> float:
    a, out = np.ones((n, n), dtype), np.empty((n, n), dtype)
    b = a.copy()
    return 2 * n**3 / _quickest(lambda: np.matmul(a, b, out=out))


def _memory_peak(size: int = 2**28) -> float:
    sources, targets = (np.array_split(np.ones(size, np.uint8), cores()) for _ in range(2))
    with ThreadPoolExecutor(cores()) as pool:
        return 2 * size / _quickest(lambda: list(pool.map(np.copyto, targets, sources)))


def describe() -> dict[str, Any]:
    """The processor, with its rates for a large BLAS product and for a copy on all cores."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "processor": model[1] if model else platform.processor() or platform.machine(),
        "cores": cores(),
        "bytes_per_s": _memory_peak(),
        "flops_per_s": {dtype: _matmul_peak(dtype) for dtype in ("float32", "float64")},
    }


def _flops(program: Program) -> int:
    total = 0
    for primitive, inputs, _, params, _ in program.equations:
        if primitive.name == "dot":
            left, right, _ = params["labels"]
            sizes = dict(zip(left + right, inputs[0].type.shape + inputs[1].type.shape))
            total += 2 * math.prod(sizes.values())
        inner = [*map(_flops, sub_programs(params))]
        total += params.get("length", 1) * (min if "branches" in params else sum)(inner)
    return total


def work(name: str, scale: float) -> dict[str, Any]:
    """The operations in the contractions of Nabla's Program, and the bytes that go in and out."""
    function, args = prepared(name, nabla(None), scale)
    program = passes.optimize(nb.trace(function, *args))
    types = program.in_types + program.out_types
    return {
        "flops": _flops(program),
        "bytes": sum(t.size * t.dtype.itemsize for t in types),
        "dtype": program.out_types[0].dtype.name,
    }

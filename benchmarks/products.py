"""Large matrix products on the engine, beside OpenBLAS, which is given memory for its result.

Run `python -m benchmarks --products`. Run as a module, this file is the process of one contender.
"""

import functools
import os
import sys
from typing import Any

import numpy as np

from nabla.backends.max import target

from . import contender, runner
from .libraries import Library
from .models import Case, Data
from .workloads import WORKLOADS, Workload

# Rows, columns, depth, and whether each operand is transposed. Most are from `wide` and `gpt`.
SHAPES = {
    "1536 by 1536 by 1536": (1536, 1536, 1536, False, False),
    "256 by 512 by 784": (256, 512, 784, False, False),
    "768 by 1280 by 320": (768, 1280, 320, False, False),
    "320 by 320 by 768, `x.T @ y`": (320, 320, 768, True, False),
    "768 by 10000 by 320, `x @ y.T`": (768, 10_000, 320, False, True),
    "768 by 320 by 10000": (768, 320, 10_000, False, False),
    "8 by 4096 by 4096, `x @ y.T`": (8, 4096, 4096, False, True),
}


def case(name: str, is_blas: bool, xp: Library, data: Data) -> Case:
    m, n, k, *turns = SHAPES[name]
    shapes = (data.scaled(m), k), (k, n)
    arrays = tuple(data.normal(*shape[:: -1 if t else 1]) for shape, t in zip(shapes, turns))
    turned = lambda *xs: [x.T if t else x for x, t in zip(xs, turns)]
    if is_blas:
        out = np.empty((shapes[0][0], n), np.float32)
        return lambda *_: np.matmul(*turned(*arrays), out=out), arrays
    return lambda *xs: turned(*xs)[0] @ turned(*xs)[1], arrays


def measure(*sizes: Any) -> dict[str, runner.Results]:
    """`sizes` are the scale, the rounds and their seconds. The contender `eager` is OpenBLAS."""
    if target.vector_bytes() == 64:  # some machines hold OpenBLAS to AVX2, which would flatter us
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    return {name: runner.measure(name, ["eager", "max"], *sizes, __name__) for name in SHAPES}


if __name__ == "__main__":
    is_blas = sys.argv[1].startswith('["eager"')
    WORKLOADS.update({k: Workload("product", functools.partial(case, k, is_blas)) for k in SHAPES})
    contender.serve()

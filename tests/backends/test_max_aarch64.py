"""Our Mojo compiles for a 64-bit Arm processor with NEON. Nothing here runs the result."""

import json
import math
import os
import re
import subprocess
import sys

import pytest
from max_cases import BF16, F16, F64, normal

import nabla as nb
from nabla.backends.max import compiler, job, target

pytestmark = pytest.mark.max
# The whole engine, but for its registration as a custom op.
ENGINE = """
from max.gpu.host import DeviceContext
from kernels.schedule import run

@export
def schedule(frame: Int) abi("C"):
    try:
        run(frame, DeviceContext(api="cpu"))
    except:
        pass
"""


def loops(x, half, brain, double, index):
    """Ragged and strided accesses, reductions, the maths library, and each width of float."""
    x, half, brain, double, index = map(nb.asarray, (x, half, brain, double, index))
    slope = nb.grad(lambda x: nb.logsumexp(nb.gelu(x), axis=1).sum())(x)
    others = [nb.tanh(half) * 2, nb.sigmoid(brain).max(0), nb.sin(double.T) ** double.T]
    return [slope, *others, nb.where(index % 3 > 0, index // 7, index << 2)]


def sources():
    """What an Arm machine would compile. Much is cached by the processor, so it needs a process."""
    target._features = lambda: "linux aarch64 fp asimd"
    from nabla.backends.max.cpu import catalogue, specialiser
    from nabla.backends.max.cpu.lowering import Lowering
    from nabla.backends.max.cpu.source import Source

    args = [normal(50, 37, dtype=dtype) for dtype in ("float32", F16, BF16, F64, "int32")]
    steps = Lowering(nb.trace(loops, *args), None).schedule.steps
    found = [step.kernel for step in steps if type(getattr(step, "kernel", None)) is Source]
    assert target.vector_bytes() == 16 and len(found) >= 5
    files = specialiser.library_files({f"loop{i}": loop.text for i, loop in enumerate(found)})
    engine = job.library() | {"catalogue.mojo": catalogue.source(), "__init__.mojo": ""}
    files["loops.mojo"] += ENGINE
    return files | {f"kernels/{name}": text for name, text in engine.items()}


def test_the_engine_and_generated_loops_compile_for_aarch64():
    from mojo.run import _mojo_env

    settings = {"NABLA_CPU": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    files = json.loads(
        subprocess.check_output([sys.executable, __file__], env=os.environ | settings)
    )
    environment = _mojo_env()
    command = [environment["MODULAR_MOJO_MAX_DRIVER_PATH"], "build", "--disable-warnings"]
    command += ["--target-triple", "aarch64-unknown-linux-gnu", "--target-cpu", "neoverse-n1"]
    command += ["--emit", "asm", "loops.mojo", "-o", "loops.s"]
    assembly = compiler.run([command], files, "loops.s", environment, 0, math.inf).decode()
    assert re.search(r"^loop4:", assembly, re.M) and re.search(r"^schedule:", assembly, re.M)
    for lanes in ("4s", "2d"):  # the products' fused multiply-adds, in float32 and float64
        assert len(re.findall(rf"\bfmla\s+v\d+\.{lanes}", assembly)) > 100


if __name__ == "__main__":
    print(json.dumps(sources()))

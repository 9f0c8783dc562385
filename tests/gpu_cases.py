"""Runs what is lowered for a GPU: on one if there is one, and otherwise on MAX's CPU device."""

import contextlib
import os

import numpy as np
import pytest

from nabla.ir import CPU, Device, DeviceArray
from nabla.tensors import devices as naming

GPU, SM_90 = Device("gpu", 0), ("cuda", "sm_90")
slow = pytest.mark.skipif(
    not os.environ.get("NABLA_TEST_GPU"), reason="compiles for minutes; set NABLA_TEST_GPU=1"
)
_TRUNCATE = """\
    @staticmethod
    def element(x: Operands, i: Int) -> Float32:
        return bitcast[DType.float32, 1](read[DType.uint32](x.a, i) & 0xFFFFE000)

"""


@contextlib.contextmanager
def some_gpu():
    """The stand-in has the fault that matters: MAX's product reads float32 operands as TF32."""
    from nabla.backends.max import devices, job, runtime
    from nabla.backends.max.gpu.graph import Graph

    if naming.accelerator_count():
        yield
        return
    encode, describe, op = job._encode, job.Job.describe, Graph.op
    host, session = runtime.handle(CPU), runtime._session(())

    def with_tf32(graph, function, shape, kind, *xs, **options):
        if function == "matmul" and kind == np.float32:
            xs = [graph.launch("Self.element", x.type[:2], [x], (), _TRUNCATE) for x in xs]
        return op(graph, function, shape, kind, *xs, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Graph, "op", with_tf32)
        patch.setattr(job, "_encode", lambda x: encode(CPU if type(x) is Device else x))
        patch.setattr(job.Job, "describe", lambda self: describe(self) | {"accelerator": None})
        patch.setattr(runtime, "handle", lambda device: host)
        patch.setattr(runtime, "_session", lambda devices: session)
        patch.setattr(devices, "require", lambda device: None)
        patch.setattr(devices, "architecture", lambda device: ("none", "none"))
        patch.setattr(naming, "_found", lambda: 1)
        patch.setattr(DeviceArray, "in_use", DeviceArray.in_use)
        yield

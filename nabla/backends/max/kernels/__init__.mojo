"""The engine: Nabla's custom op for the CPU. `cpu/catalogue.py` adds `catalogue.mojo` to it."""

import extensibility
from extensibility.managed_tensor_slice import _MutableInputTensor
from max.gpu.host import DeviceContext

from .schedule import run


@extensibility.register("nabla_schedule")
struct Schedule:
    @staticmethod
    def execute(frame: _MutableInputTensor[dtype=DType.int64, rank=1, ...], ctx: DeviceContext) raises:
        run(Int(frame.unsafe_ptr()), ctx)

import extensibility
from extensibility import InputTensor, OutputTensor, foreach
from max.gpu.host import DeviceContext
from std.utils.coord import Coord


@extensibility.register("add_constant")
struct AddConstant[value: Int]:
    @staticmethod
    def execute[target: StaticString](
        result: OutputTensor,
        x: InputTensor[dtype=result.dtype, rank=result.rank, ...],
        ctx: DeviceContext,
    ) raises:
        def element[width: Int](at: Coord) {var} -> SIMD[x.dtype, width]:
            return x.load[width](at) + Scalar[x.dtype](Self.value)

        foreach[target=target](element, result, ctx)

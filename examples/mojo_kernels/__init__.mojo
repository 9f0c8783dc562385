import extensibility
from extensibility import InputTensor, OutputTensor, foreach
from max.gpu.host import DeviceContext
from std.math import sqrt
from std.utils.coord import Coord


@extensibility.register("squareplus")
struct Squareplus[b: Int]:
    """A smooth ReLU: (x + sqrt(x * x + b)) / 2."""

    @staticmethod
    def execute[target: StaticString](
        result: OutputTensor,
        x: InputTensor[dtype=result.dtype, rank=result.rank, ...],
        ctx: DeviceContext,
    ) raises:
        def element[width: Int](at: Coord) {var} -> SIMD[x.dtype, width]:
            var value = x.load[width](at)
            return (value + sqrt(value * value + Scalar[x.dtype](Self.b))) / 2

        foreach[target=target](element, result, ctx)

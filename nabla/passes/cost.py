"""A rough model of what an equation costs, in float32 multiply-adds."""

import math
from collections.abc import Callable, Mapping

from .. import primitives as p
from ..ir import ArrayType, Dim, Equation, Program, Size, sub_programs
from ..ir.specialize import substitute

TRAFFIC = 12  # reading or writing an element, which a matrix product does far less than it adds
SCATTERED = 100  # adding an element at an index
LAUNCH = 20_000  # starting a kernel
TYPICAL_SIZE = 64  # stands in for a symbolic size
PER_SECOND = 5e10
_OPEN_TRIPS = 1_000_000  # nothing tells how long a `while` will run, so the estimate is cautious


def estimate(size: Size) -> int:
    return size.evaluate(dict.fromkeys(size.symbols, TYPICAL_SIZE)) if type(size) is Dim else size


def elements(type: ArrayType) -> int:
    return estimate(math.prod(type.shape))


def kernel_cost(products: int, touched: int) -> int:
    return LAUNCH + products + TRAFFIC * touched


def equation_cost(equation: Equation) -> int:
    if equation.primitive.view:
        return 0
    types = [atom.type for atom in (*equation.inputs, *equation.outputs)]
    products = 0
    if equation.primitive is p.dot:
        left, right, _ = equation.params["labels"]
        sizes = dict(zip(left + right, types[0].shape + types[1].shape))
        products = estimate(math.prod(sizes.values()))
    elif equation.primitive is p.scatter:
        products = SCATTERED * elements(types[2])
    width = 2 if types[-1].dtype.itemsize == 8 else 1
    return kernel_cost(width * products, width * sum(map(elements, types)))


def program_cost(
    program: Program, sizes: Mapping[str, int], counts: Callable[[Equation], bool] = bool
) -> int:
    """The cost of running the equations that count, with these values for the symbols."""
    total = 0
    for equation in (substitute(program, sizes) if sizes else program).equations:
        if inner := [program_cost(body, {}, counts) for body in sub_programs(equation.params)]:
            trips = _OPEN_TRIPS if equation.primitive is p.while_ else 1
            total += equation.params.get("length", trips) * sum(inner)
        elif equation.inputs and counts(equation):
            total += equation_cost(equation)
    return total

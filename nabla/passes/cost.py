"""A rough model of what an equation costs, in float32 multiply-adds."""

import math

from .. import primitives as p
from ..ir import ArrayType, Dim, Equation, Size

TRAFFIC = 12  # reading or writing an element, which a matrix product does far less than it adds
SCATTERED = 100  # adding an element at an index
LAUNCH = 20_000  # starting a kernel
TYPICAL_SIZE = 64  # stands in for a symbolic size

_VIEWS = frozenset([p.broadcast, p.reshape, p.transpose, p.slice, p.flip, p.windows])


def estimate(size: Size) -> int:
    return size.evaluate(dict.fromkeys(size.symbols, TYPICAL_SIZE)) if type(size) is Dim else size


def elements(type: ArrayType) -> int:
    return estimate(math.prod(type.shape))


def kernel_cost(products: int, touched: int) -> int:
    return LAUNCH + products + TRAFFIC * touched


def equation_cost(equation: Equation) -> int:
    if equation.primitive in _VIEWS:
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

"""A rough model of what an equation costs, in float32 multiply-adds."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping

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


def products(equation: Equation) -> Size:
    if equation.primitive is not p.dot:
        return 0
    (left, right, _), (x, y) = equation.params["labels"], equation.inputs
    return math.prod(dict(zip(left + right, x.type.shape + y.type.shape)).values())


def _running_cost(equation: Equation) -> int:
    """The part of the cost that grows with the arrays."""
    if equation.primitive.view:
        return 0
    types = [atom.type for atom in (*equation.inputs, *equation.outputs)]
    own = SCATTERED * elements(types[2]) if equation.primitive is p.scatter else products(equation)
    width = 2 if types[-1].dtype.itemsize == 8 else 1
    return width * (estimate(own) + TRAFFIC * sum(map(elements, types)))


def equation_cost(equation: Equation) -> int:
    return 0 if equation.primitive.view else LAUNCH + _running_cost(equation)


def is_fallback(equation: Equation) -> bool:
    """Whether it is a `cond` that keeps its first operand, unless, rarely, it recomputes it."""
    if equation.primitive is not p.cond or len(equation.params["branches"]) != 2:
        return False
    again, keep = equation.params["branches"]
    is_rare = (e.primitive is p.barrier and e.params["rare"] for e in again.equations)
    return not keep.equations and keep.outputs == keep.inputs[:1] and any(is_rare)


def _total(equations: Iterable[Equation], price: Callable[[Equation], int], open_trips: int) -> int:
    """Prices each equation as often as it runs. Every branch of a `cond` counts."""
    total = 0
    for equation in itertools.filterfalse(is_fallback, equations):
        if bodies := list(sub_programs(equation.params)):
            trips = open_trips if equation.primitive is p.while_ else 1
            inner = sum(_total(body.equations, price, open_trips) for body in bodies)
            total += estimate(equation.params.get("length", trips)) * inner
        elif equation.inputs or equation.outputs:
            total += price(equation)
    return total


def program_cost(
    program: Program, sizes: Mapping[str, int], counts: Callable[[Equation], bool] = bool
) -> int:
    """The cost of running the equations that count, with these values for the symbols."""
    price = lambda equation: equation_cost(equation) if equation.inputs and counts(equation) else 0
    return _total((substitute(program, sizes) if sizes else program).equations, price, _OPEN_TRIPS)


def work(equations: Iterable[Equation]) -> int:
    """What one more lane of a `vmap` over the equations costs, in elements of an elementwise sum.

    It starts no kernel of its own. Budgets are set by this, so a `while` counts as one trip.
    """
    return _total(equations, _running_cost, 1) // (3 * TRAFFIC)

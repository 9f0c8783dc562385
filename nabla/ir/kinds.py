"""The kinds of value that a primitive can declare for its parameters. Each is a test.

Type rules take their parameters on trust, and `eval` passes them on to NumPy. So an equation from a
file must have exactly the declared parameters, each of its kind, before any rule sees it.
"""

import math
from typing import Any

import numpy as np

from .dims import Dim
from .primitive import Kind
from .program import Program

MAX_RANK = 64
MAX_TERMS = 256  # of a shape's sizes multiplied together, and of all a file's sizes summed


def is_shape(sizes: Any) -> bool:
    """Whether these are sizes that NumPy could hold, and whose product is cheap to work out."""
    if type(sizes) is not tuple or len(sizes) > MAX_RANK:
        return False
    fixed = [n for n in sizes if type(n) is not Dim]
    return (
        all(type(n) is int and n >= 0 for n in fixed)
        and math.prod(filter(None, fixed)) < 1 << 60
        and math.prod(len(n.terms) for n in sizes if type(n) is Dim) <= MAX_TERMS
    )


def exactly(cls: type) -> Kind:
    return lambda x: type(x) is cls


def tuple_of(kind: Kind, most: float = math.inf) -> Kind:
    return lambda x: type(x) is tuple and len(x) <= most and all(map(kind, x))


def one_of(*choices: str) -> Kind:
    return lambda x: type(x) is str and x in choices


COUNT: Kind = lambda x: type(x) is int and 0 <= x < 1 << 60
SIZE: Kind = lambda x: is_shape((x,))
DTYPE: Kind = lambda x: isinstance(x, np.dtype)
FLAG, TEXT, PROGRAM = exactly(bool), exactly(str), exactly(Program)
COUNTS, SIZES, SHAPE = tuple_of(COUNT, MAX_RANK), tuple_of(SIZE, MAX_RANK), is_shape

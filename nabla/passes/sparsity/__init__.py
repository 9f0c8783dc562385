"""Which entries of a linear Program's matrix can be non-zero, and how to get them in few passes."""

from .coloring import color_columns, long_rows
from .dependence import constants_behind, find_pattern
from .measures import symbolic_sizes, varying_equations
from .sets import OverBudget, Pattern

__all__ = [
    "OverBudget",
    "Pattern",
    "color_columns",
    "constants_behind",
    "find_pattern",
    "long_rows",
    "symbolic_sizes",
    "varying_equations",
]

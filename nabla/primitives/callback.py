"""`callback`: Python code that needs real arrays, such as a backward rule written with NumPy."""

from ..interpreters.core import Op
from .cond import lane_by_lane

callback: Op = Op(
    "callback",
    lambda *types, function, results: results,
    lambda *args, function, results: function(*args),
    batch=lambda axis, args, batched, **params: lane_by_lane(
        callback, axis, args, batched, **params
    ),
    multiple_results=True,
    host=True,
)

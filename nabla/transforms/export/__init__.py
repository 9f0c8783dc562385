"""`export` and `load`: a function as one file, which can still be differentiated and batched."""

from .exported import Exported, load
from .writing import export

__all__ = ["Exported", "export", "load"]

"""`Tensor` and the NumPy-like functions: broadcasting, promotion and checks on the user's input."""

from . import tensor  # noqa: F401  (first, since it and the functions refer to each other)

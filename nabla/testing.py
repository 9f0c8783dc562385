"""Helpers for tests of code that uses Nabla."""

from typing import Any

import numpy as np

from .pytrees.flat import block_until_ready
from .pytrees.tree import tree_flatten
from .tensors.foreign import viewed
from .tensors.handle import is_array, is_tensor, printable
from .transforms.check import check_grads

__all__ = ["assert_allclose", "batch_realize", "check_grads"]


def batch_realize(*trees: Any) -> None:
    """Waits until every tensor in these pytrees has been computed."""
    block_until_ready(trees)


def _is_numbers(x: Any) -> bool:
    nested = lambda item: isinstance(item, (int, float)) or _is_numbers(item)
    return isinstance(x, (list, tuple)) and all(map(nested, x))


def _host(x: Any) -> np.ndarray:
    return viewed(x) if is_array(x) else np.asarray(x)


def assert_allclose(
    actual: Any,
    expected: Any,
    *,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
    realize: bool = True,
) -> None:
    """Raises AssertionError unless |actual - expected| <= atol + rtol * |expected| everywhere.

    It takes tensors, arrays, numbers or pytrees of them. Shapes must agree, unless a scalar is
    expected. `realize` is nabla-ml's: values are always computed by the time they are compared.
    """
    leaves, treedef = tree_flatten(actual, _is_numbers)
    try:
        others = treedef.flatten_up_to(expected, "expected")
    except (TypeError, ValueError) as error:
        raise AssertionError(f"assert_allclose: {error}") from None
    for path, pair in zip(treedef.paths("actual"), zip(leaves, others)):
        a, b = (printable(x.to_numpy() if is_tensor(x) else _host(x)) for x in pair)
        if b.ndim and a.shape != b.shape:
            raise AssertionError(f"assert_allclose: {path} has shape {a.shape}, not {b.shape}")
        np.testing.assert_allclose(a, b, rtol, atol, equal_nan, err_msg=f"at {path}")

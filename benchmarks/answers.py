"""Compares the answers of two contenders."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .libraries import Library
from .workloads import WORKLOADS

# Relative to the norm of each array. Adam's first step is the sign of the gradient, which rounding
# flips where that is nearly zero, and a ReLU that rounding flips changes an example's gradient.
TOLERANCE = 1e-2


def answer(name: str, xp: Library, args: Sequence[Any], result: Any) -> list[np.ndarray]:
    """The result's arrays. For a training step, their change: the old values would hide it."""
    arrays = [np.asarray(x) for x in xp.tree_leaves(result)]
    if WORKLOADS[name].kind == "training":
        return [new - np.asarray(old) for new, old in zip(arrays, xp.tree_leaves(args[0]))]
    return arrays


def difference(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest relative error of any array; infinite if types differ or there is a NaN."""
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        return np.inf
    errors = [
        np.linalg.norm((x - y).ravel()) / (np.linalg.norm(y.ravel()) or 1)
        for x, y in zip(found, expected)
    ]
    return float(max(errors)) if np.isfinite(errors).all() else np.inf

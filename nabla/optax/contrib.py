"""Muon, which Optax keeps under `optax.contrib`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ops.shaping import matrix_transpose, transpose
from ..tensors.handle import as_axes
from ..tensors.tensor import Tensor
from ..transforms.vmap import vmap
from . import formulas as f
from .combining import Combined, chain, partition
from .formulas import Scalar, like, times
from .leaves import Leaves, Moment, widest
from .optimizers import adamw
from .prefixes import spread
from .protocol import (
    EmptyState,
    GradientTransformation,
    ScalarOrSchedule,
    new_count,
    safe_increment,
    transformation,
)
from .scaling import add_decayed_weights, scale_by_learning_rate

__all__ = ["MuonDimensionNumbers", "MuonState", "muon", "scale_by_muon"]

_QUINTIC = 3.4445, -4.7750, 2.0315


class MuonDimensionNumbers:
    """Which axes of a weight are its inputs and its outputs. Any others hold separate matrices."""

    def __init__(
        self, reduction_axis: int | Sequence[int] = 0, output_axis: int | Sequence[int] = 1
    ) -> None:
        self.reduction_axis, self.output_axis = reduction_axis, output_axis

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"MuonDimensionNumbers({self.reduction_axis}, {self.output_axis})"


class MuonState(NamedTuple):
    """The count of steps, and the average of the gradients."""

    count: Tensor  # type: ignore[assignment]
    mu: Any


class _Matrices(NamedTuple):
    """A weight as a stack of matrices: the order of its axes, and the shape of the stack."""

    order: tuple[int, ...]
    shape: tuple[int, ...]


def _as_matrices(leaves: Leaves, numbers: Any) -> list[_Matrices]:
    entries, found = spread(leaves, numbers, "the dimension numbers"), []
    for i, x in zip(leaves.places, leaves.values):
        own = MuonDimensionNumbers() if entries[i] is None and x.ndim == 2 else entries[i]
        if type(own) is not MuonDimensionNumbers or x.ndim < 2:
            raise ValueError(
                f"muon: {leaves.path(i)} has shape {x.shape} and the dimension numbers {own!r}; it "
                "must be a matrix, or have more axes and a MuonDimensionNumbers"
            )
        ins, outs = (as_axes("muon", a, x.ndim) for a in (own.reduction_axis, own.output_axis))
        if set(ins) & set(outs):
            raise ValueError(f"muon: {own} names an axis of {leaves.path(i)} twice")
        groups = [a for a in range(x.ndim) if a not in ins + outs], ins, outs
        sizes = tuple([math.prod(x._shape[a] for a in group) for group in groups])
        found.append(_Matrices((*groups[0], *ins, *outs), sizes))
    return found


def _orthogonalized(x: Tensor, form: _Matrices, steps: list[Any], eps: Scalar) -> Tensor:
    """Newton-Schulz: an odd polynomial, repeated, takes each singular value from (0, 1] near 1."""
    moved = transpose(x, form.order)
    is_tall = form.shape[1] > form.shape[2]  # then the other Gram matrix is the smaller
    x = matrix_transpose(moved.reshape(form.shape)) if is_tall else moved.reshape(form.shape)
    norms = f.norm(x) if form.shape[0] == 1 else vmap(f.norm)(x).reshape(-1, 1, 1)
    x = x / (norms + like(eps, x))
    for a, b, c in steps:
        gram = x @ matrix_transpose(x)
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    x = (matrix_transpose(x) if is_tall else x).reshape(moved._shape)
    return transpose(x, np.argsort(form.order).tolist())


def scale_by_muon(
    ns_coeffs: Any = _QUINTIC,
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    weight_dimension_numbers: Any = None,
) -> GradientTransformation:
    """The average of each matrix's gradients, with its singular values brought near 1.

    `ns_coeffs` is one `(a, b, c)` for all of the `ns_steps`, or a list with one for each step. With
    `adaptive` the result is scaled by its inner product with the average.
    """
    name, mean = "scale_by_muon", Moment(dtype=mu_dtype)
    f.require(name, 1, beta=beta)
    f.require(name, eps=eps, ns_steps=ns_steps)
    if preconditioning != "frobenius":
        raise ValueError(f'{name}: Nabla has only preconditioning="frobenius"')
    table = np.array(
        _QUINTIC if isinstance(ns_coeffs, str) and ns_coeffs == "standard" else ns_coeffs
    )
    if table.shape != (3,) and not (table.shape[1:] == (3,) and len(table) <= ns_steps):
        raise ValueError(
            f'{name}: ns_coeffs must be "standard", three numbers, or up to ns_steps rows of '
            f"three, but is {ns_coeffs!r:.60}"
        )
    steps = [table.tolist()] * ns_steps if table.ndim == 1 else table.tolist()

    def update(updates: Any, state: MuonState, params: Any) -> tuple[Any, MuonState]:
        leaves, count = Leaves(name, updates), safe_increment(state.count)
        means, store = leaves.resume(state.mu, "mu", mean)
        means = [f.average(m, u, beta) for m, u in zip(means, leaves.values)]
        of_mean, of_grad = f.unbiased_weights(beta, count, widest(means), nesterov)
        results = []
        for m, u, form in zip(means, leaves.values, _as_matrices(leaves, weight_dimension_numbers)):
            direction = f.plus(times(of_mean, m), of_grad, u)
            result = _orthogonalized(direction, form, steps, eps)
            results.append(f.dot([direction], [result]) * result if adaptive else result)
        return leaves.updates(results), MuonState(count, store(means))

    init = lambda params: MuonState(new_count(), Leaves(name, params, "params").start(mean))
    return transformation(name, MuonState, init, update)


def _scale_by_shape(numbers: Any, consistent_rms: Scalar) -> GradientTransformation:
    def factor(ins: int, outs: int) -> Scalar:
        if consistent_rms is None:
            return math.sqrt(max(1, outs / ins))
        return math.sqrt(max(ins, outs)) * consistent_rms

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        leaves = Leaves("muon", updates)
        factors = [factor(*form.shape[1:]) for form in _as_matrices(leaves, numbers)]
        return leaves.updates(map(times, factors, leaves.values)), state

    return transformation("muon", EmptyState, lambda params: EmptyState(), update)


def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: Any = _QUINTIC,
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Scalar = 0.9,
    adam_b2: Scalar = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Scalar = None,
) -> Combined:
    """Muon for the matrices, and AdamW for the rest; see `scale_by_muon`.

    `muon_weight_dimension_numbers` chooses otherwise. It takes the forms of a mask, and holds a
    `MuonDimensionNumbers` for Muon or None for AdamW. A step is scaled by the root of
    max(1, outputs / inputs), or to a root mean square of about `consistent_rms`.
    """
    numbers = muon_weight_dimension_numbers

    def labels(tree: Any) -> Any:
        leaves = Leaves("muon", tree, "params")
        if numbers is None:
            flags = [x.ndim == 2 for x in leaves.values]
        else:
            entries = spread(leaves, numbers, "the dimension numbers")
            flags = [entries[i] is not None for i in leaves.places]
        return leaves.build(["muon" if x else "adam" for x in flags], ["adam"] * len(leaves.all))

    direction = scale_by_muon(
        *(ns_coeffs, ns_steps, beta, eps, mu_dtype),
        nesterov=nesterov,
        adaptive=adaptive,
        preconditioning=preconditioning,
        weight_dimension_numbers=numbers,
    )
    matrices = chain(
        direction,
        _scale_by_shape(numbers, consistent_rms),
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    settings = adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, adam_weight_decay
    return partition({"muon": matrices, "adam": adamw(rate, *settings, nesterov=nesterov)}, labels)

"""Derivatives in forward and reverse mode."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from .. import primitives as p
from ..errors import warn
from ..interpreters import jvp as forward
from ..interpreters import partial_eval
from ..interpreters.basics import instantiate
from ..interpreters.eval import eval_program
from ..interpreters.flags import chosen, merge, others
from ..interpreters.transpose import pull_back
from ..ir import Raw, is_inexact
from ..passes.marks import marked
from ..passes.notes import listener
from ..pytrees.flat import Flat, is_differentiable
from ..pytrees.roles import frozen_held, note_parameters, released
from ..pytrees.tree import LEAF, tree_map
from ..tensors.handle import is_array, is_tensor, unwrap, wrap
from ..tensors.scope import Scope
from ..tracebacks import entry_point
from .boundary import label, parameter_names, positions, transformed

P = ParamSpec("P")
Argnums = int | Sequence[int]


class Differentiated:
    """A function of pytrees as one of the raw floats in some of its arguments.

    Calling it gives the raw outputs and then those of the auxiliary tree.
    """

    def __init__(
        self,
        name: str,
        fun: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        argnums: Argnums | None = None,
        has_aux: bool = False,
        allow_int: bool = False,
    ) -> None:
        self.name, self.fun, self.has_aux = name, fun, has_aux
        self.args, self.kwargs = list(args), kwargs or {}
        self.places = positions(name, range(len(args)) if argnums is None else argnums, len(args))
        self.single = argnums is not None and not isinstance(argnums, Sequence)
        picked = tuple([args[i] for i in self.places])
        self.inputs = Flat(picked[0] if self.single else picked, is_differentiable)
        handles, self.roles = chosen(self.inputs.selected, self.inputs.leaves), self.inputs.roles
        self.inputs.values = [*map(released, self.inputs.values, handles, self.roles)]
        if not self.inputs.values and self.inputs.leaves and not allow_int:
            found = {str(getattr(x, "dtype", type(x).__name__)) for x in self.inputs.leaves}
            raise TypeError(
                f"{name} needs floating-point arguments, but got only {', '.join(sorted(found))}. "
                "Write 2.0 for 2, or convert with .astype(float)."
            )

    def __call__(self, *values: Raw) -> list[Raw]:
        handles = [*map(wrap, frozen_held(values, self.roles))]
        rest = others(self.inputs.selected, self.inputs.leaves)
        args, picked = self.args.copy(), self.inputs.fill(handles, rest)
        for i, arg in zip(self.places, [picked] if self.single else picked):
            args[i] = arg
        with Scope(self.name):
            note_parameters(handles, self.roles)
            out, aux = self.fun(*args, **self.kwargs), None
        if self.has_aux:
            if not isinstance(out, (tuple, list)) or len(out) != 2:
                raise TypeError(
                    f"{self.name}: with has_aux=True the function must return (output, aux), but "
                    f"it returned {type(out).__name__}"
                )
            out, aux = out
        self.outputs, self.aux = Flat(out), Flat(aux, is_tensor)
        if not all(self.outputs.selected):
            i = self.outputs.selected.index(False)
            raise TypeError(
                f"{self.name}: {self.outputs.treedef.paths('the output')[i]} is a "
                f"{type(self.outputs.leaves[i]).__name__}, not a tensor; return it with "
                "has_aux=True"
            )
        return self.outputs.values + self.aux.values

    @property
    def count(self) -> int:
        """How many raw outputs come before the auxiliary ones."""
        return len(self.outputs.values)

    def results(self, values: Sequence[Raw], derivative: Any) -> tuple[Any, ...]:
        """(output, derivative), and the auxiliary tree third if there is one."""
        pair = self.outputs.rebuild(values[: self.count]), derivative
        return (*pair, self.aux.rebuild(values[self.count :])) if self.has_aux else pair

    def named(self, cotangents: Sequence[Raw]) -> Sequence[Raw]:
        """The inputs' cotangents, marked if `explain` is to follow them."""
        if not listener.on:
            return cotangents
        names = [parameter_names(self.fun, len(self.args))[i] for i in self.places]
        trees = [self.inputs.treedef] if self.single else self.inputs.treedef.children
        paths = [path for tree, name in zip(trees, names) for path in tree.paths(name)]
        pairs = zip(cotangents, chosen(self.inputs.selected, paths))
        return [marked(x, f"gradients of {path}", True) for x, path in pairs]

    def gradient(self, cotangents: Sequence[Raw]) -> Any:
        """The inputs' tree around their cotangents."""
        return self.inputs.fill(map(wrap, self.named(cotangents)))

    def tangents(self, values: Sequence[Raw | None]) -> Any:
        return self.outputs.rebuild(map(instantiate, values, self.outputs.types))


def require_holomorphic(name: str, what: str, values: Sequence[Any], holomorphic: bool) -> None:
    """One pass gives the whole derivative of a complex value only if it is holomorphic."""
    for x in values:
        if holomorphic and x.dtype.kind != "c":
            raise TypeError(
                f"{name}: with holomorphic=True each {what} must be complex, not {x.dtype}"
            )
        if not holomorphic and x.dtype.kind == "c":
            raise TypeError(
                f"{name}: an {what} is {x.dtype}. Pass holomorphic=True if the function is "
                "holomorphic; otherwise work with its .real and .imag, or use jvp or vjp."
            )


def value_and_grad(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    create_graph: bool = True,
    realize: bool = True,
) -> Callable[P, tuple[Any, Any]]:
    """Like `grad`, but gives `(value, gradient)`, or `((value, aux), gradient)` with `has_aux`."""
    name, warned = label("grad", fun), False

    @transformed(fun)
    def evaluate(*args: P.args, **kwargs: P.kwargs) -> tuple[Any, Any]:
        nonlocal warned
        flat = Differentiated(name, fun, args, kwargs, argnums, has_aux, allow_int)
        linear = partial_eval.linearize(flat, flat.inputs.values, name)
        if flat.outputs.treedef is not LEAF or not is_inexact(linear.outs[0].dtype):
            found = flat.outputs.types[0] if flat.outputs.treedef is LEAF else flat.outputs.treedef
            raise TypeError(
                f"{name}: the function must return one floating-point tensor, but returned "
                f"{found}. Use has_aux=True for extra outputs, or jacrev for a Jacobian."
            )
        out = linear.outs[0]
        if holomorphic:
            require_holomorphic(name, "input", flat.inputs.values, True)
        require_holomorphic(name, "output", [out], holomorphic)
        if math.prod(out.shape) != 1 and not warned:
            warned = True
            warn(f"{name}: the output has shape {out.shape}, so its sum is differentiated")
        cotangents = pull_back(linear, [p.like(out, 1), *[None] * len(flat.aux.values)])
        value, gradient, *aux = flat.results(linear.outs, flat.gradient(cotangents))
        return ((value, *aux) if has_aux else value), gradient

    return evaluate


def grad(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    create_graph: bool = True,
    realize: bool = True,
) -> Callable[P, Any]:
    """The gradient of a scalar function in the argument `argnums`, or a tuple of them for several.

    A gradient has its argument's structure, with None at leaves that are not floats. With
    `has_aux`, `fun` returns `(output, aux)` and the result is `(gradient, aux)`. An output with
    several elements is summed, with a warning. With `allow_int` there need be no float leaf.

    As in JAX, the gradient of a real function of x + iy is ∂f/∂x - i ∂f/∂y, so step against its
    conjugate. A complex output needs `holomorphic=True`, your promise that f'(z) exists.
    `create_graph` and `realize` steer nabla-ml's lazy graph, and change nothing here.
    """
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    @transformed(fun)
    def gradient(*args: P.args, **kwargs: P.kwargs) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def scalar_only(name: str, fun: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """`fun`, refusing a result of several elements, which `grad` would sum."""
    label(name, fun)

    @functools.wraps(fun, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = fun(*args, **kwargs)
        out = result[0] if has_aux and isinstance(result, (tuple, list)) and result else result
        if is_array(out) and math.prod(out.shape) != 1:
            raise TypeError(f"{name}: the function must return a scalar, not shape {out.shape}")
        return result

    return checked


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if type(values) in (tuple, list) else (values,)


@entry_point
def jvp(
    fun: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False
) -> tuple[Any, ...]:
    """`(fun(*primals), J @ tangents)` in one forward pass, and `aux` third with `has_aux`.

    `primals` and `tangents` are tuples with one entry for each argument. A tangent of None is zero.
    """
    flat = Differentiated(label("jvp", fun), fun, _as_tuple(primals), has_aux=has_aux)
    directions = flat.inputs.matching(_as_tuple(tangents), "jvp: tangents", optional=True)
    outs, douts = forward.jvp(flat, flat.inputs.values, directions, flat.name)
    return flat.results(outs, flat.tangents(douts))


@entry_point
def linearize(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function that gives `J @ tangents` without running `fun` again."""
    flat = Differentiated(label("linearize", fun), fun, primals, has_aux=has_aux)
    linear = partial_eval.linearize(flat, flat.inputs.values, flat.name)
    outs, program, residuals, nonzero, _ = linear
    program = program.pruned()

    @entry_point
    def push_forward(*tangents: Any) -> Any:
        directions = flat.inputs.matching(tangents, "linearize: tangents")
        return flat.tangents(merge(nonzero, eval_program(program, residuals + directions)))

    return flat.results(outs, push_forward)


@entry_point
def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from a cotangent to `cotangent @ J`, one for each primal."""
    flat = Differentiated(label("vjp", fun), fun, primals, has_aux=has_aux)
    linear = partial_eval.linearize(flat, flat.inputs.values, flat.name)

    @entry_point
    def pull(cotangent: Any) -> tuple[Any, ...]:
        given = flat.outputs.matching(cotangent, "vjp: the cotangent", optional=True)
        return flat.gradient(pull_back(linear, given + [None] * len(flat.aux.values)))

    return flat.results(linear.outs, pull)


@entry_point
def hvp(fun: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """The Hessian of a scalar function times a vector, by forward over reverse mode.

    The arguments are as for `jvp`. With several primals the result has one entry for each.
    """
    count = len(_as_tuple(primals))
    gradient = grad(fun, 0 if count == 1 else range(count))
    return jvp(gradient, primals, tangents)[1]


def stop_gradient(x: Any) -> Any:
    """The same pytree, as a constant for every derivative."""
    return tree_map(lambda v: wrap(p.stop_gradient(unwrap(v))) if is_tensor(v) else v, x)

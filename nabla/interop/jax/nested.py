"""The rules for JAX's primitives that hold jaxprs: calls, control flow and custom derivatives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, primitives

from ... import lax
from ...derivatives.implicit import custom_linear_solve
from ...errors import NotDifferentiableError
from ...interpreters.core import state, user_line
from ...interpreters.flags import chosen, merge, others
from ...ir import is_inexact
from ...tensors.tensor import Tensor
from ...transforms.custom import custom_jvp, custom_vjp
from ...transforms.remat import checkpoint
from .interpreter import converting, current, run, traced
from .table import platform


def _cond(index: Tensor, *xs: Tensor, branches: Any, branches_platforms: Any = None) -> Any:
    if branches_platforms is not None:
        return run(branches[platform(branches_platforms)], *xs)
    return lax.switch(index, [partial(run, branch) for branch in branches], *xs)


def _scan(
    *xs: Tensor, jaxpr: Any, length: int, reverse: bool, num_consts: int, num_carry: int
) -> list[Tensor]:
    def step(carry: list[Tensor], rows: tuple[Tensor, ...]) -> Any:
        outs = run(jaxpr, *xs[:num_consts], *carry, *rows)
        return outs[:num_carry], outs[num_carry:]

    end = num_consts + num_carry
    carry, ys = lax.scan(step, list(xs[num_consts:end]), xs[end:], length, reverse)
    return carry + ys


def _while(
    *xs: Tensor, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
) -> Any:
    end = cond_nconsts + body_nconsts
    going = lambda carry: run(cond_jaxpr, *xs[:cond_nconsts], *carry)[0]
    step = lambda carry: run(body_jaxpr, *xs[cond_nconsts:end], *carry)
    if not cond_jaxpr.out_avals[0].shape:
        return lax.while_loop(going, step, list(xs[end:]))

    def step_some(carry: list[Tensor]) -> list[Tensor]:
        """JAX's `vmap` leaves a test for each example, along the leading axes of the carry."""
        mask = going(carry)
        spread = lambda x: lax.broadcast_in_dim(mask, x.shape, range(mask.ndim))
        return [lax.select(spread(old), new, old) for new, old in zip(step(carry), carry)]

    return lax.while_loop(lambda carry: going(carry).any(), step_some, list(xs[end:]))


def _joining(jaxpr: Any, xs: Sequence[Tensor]) -> tuple[Any, Any, Callable[..., Any]]:
    """A reduction's operands, initial values and computation."""
    count = len(xs) // 2
    return list(xs[:count]), list(xs[count:]), lambda a, b: run(jaxpr, *a, *b)


def _reduce_window(*xs: Tensor, jaxpr: Any, consts: Any, **window: Any) -> Any:
    return lax.reduce_window(*_joining(ClosedJaxpr(jaxpr, consts), xs), **window)


def _linear_solve(*xs: Tensor, const_lengths: Any, jaxprs: Any) -> list[Tensor]:
    """The operands are the constants of matvec, vecmat, solve and transpose_solve, and then b."""
    rest = iter(xs)
    matvec, _, solve, transposed = (
        jaxpr and partial(run, jaxpr, *[next(rest) for _ in range(count)])
        for jaxpr, count in zip(jaxprs, const_lengths)
    )
    b = list(rest)
    solver = lambda f: f and (lambda _, y: ((outs := f(*y))[: len(b)], outs[len(b) :]))
    x, aux = custom_linear_solve(
        lambda y: matvec(*y), b, solver(solve), solver(transposed), has_aux=True
    )
    return x + aux


class _CustomCall:
    """A call with a rule of its own. JAX differentiates just this call, and that is converted.

    The first operands are what the function closes over. Its rule knows nothing of their
    tangents, so Nabla's function closes over them too, and takes their derivative from the body.
    """

    def __init__(self, primitive: Any, xs: Sequence[Tensor], params: dict[str, Any]) -> None:
        self.primitive, self.params, self.jaxpr = primitive, params, params["call_jaxpr"]
        self.x64, self.line, self.visible = jax.config.jax_enable_x64, user_line(), current.values
        self.varies = [i >= params["num_consts"] and is_inexact(x.dtype) for i, x in enumerate(xs)]
        self.floats = [is_inexact(aval.dtype) for aval in self.jaxpr.out_avals]
        self.fixed, self.args = others(self.varies, xs), chosen(self.varies, xs)
        self.types = [pick(self.varies, self.jaxpr.in_avals) for pick in (others, chosen)]

    def body(self, *args: Tensor) -> list[Tensor]:
        return run(self.jaxpr, *merge(self.varies, args, self.fixed))

    def in_jax(self, fixed: Sequence[Any], *args: Any) -> tuple[list[Any], list[Any]]:
        """The results that are floats, and the others."""
        params = self.primitive.get_bind_params(self.params)
        outs = self.primitive.bind(*merge(self.varies, args, fixed), **params)
        return chosen(self.floats, outs), others(self.floats, outs)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """A rule may be staged much later. Its failure counts only if its derivative is taken."""
        name = f"from_jax, in the custom rule at {self.line}"
        before, state.line = state.line, self.line
        try:
            with converting(name, self.x64, NotDifferentiableError, self.visible):
                yield
        except NotDifferentiableError:
            raise
        except Exception as error:
            raise NotDifferentiableError(f"{name}: {type(error).__name__}: {error}") from error
        finally:
            state.line = before

    def results(self, outs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The call's results, which start this list in the order of `in_jax`; and the rest."""
        floats, count = sum(self.floats), len(self.floats)
        return merge(self.floats, outs[:floats], outs[floats:count]), outs[count:]


def _custom_jvp(*xs: Tensor, **params: Any) -> list[Tensor]:
    call = _CustomCall(primitives.custom_jvp_call_p, xs, params)

    def in_jax(fixed: Any, primals: Any, tangents: Any) -> Any:
        outs, slopes, rest = jax.jvp(partial(call.in_jax, fixed), primals, tangents, has_aux=True)
        return outs, rest, slopes

    def rule(primals: Any, tangents: Any) -> Any:
        with call.resumed():
            jaxpr, _ = traced(in_jax, *call.types, call.types[1])
            outs, slopes = call.results(run(jaxpr, *call.fixed, *primals, *tangents))
        return outs, merge(call.floats, slopes)

    function = custom_jvp(call.body)
    function.defjvp(rule)
    return function(*call.args)


def _custom_vjp(*xs: Tensor, **params: Any) -> list[Tensor]:
    call = _CustomCall(primitives.custom_vjp_call_p, xs, params)
    shapes: list[Any] = []

    def in_jax(fixed: Any, primals: Any) -> Any:
        outs, pull, rest = jax.vjp(partial(call.in_jax, fixed), *primals, has_aux=True)
        return outs, rest, pull  # which is a pytree of the residuals

    def forward(*primals: Tensor) -> Any:
        with call.resumed():
            jaxpr, shapes[:] = traced(in_jax, *call.types)
            return call.results(run(jaxpr, *call.fixed, *primals))

    def backward(residuals: list[Tensor], cotangents: list[Tensor]) -> Any:
        with call.resumed():
            jaxpr, _ = traced(lambda pull, outs: pull(outs), shapes[2], shapes[0])
            return tuple(run(jaxpr, *residuals, *chosen(call.floats, cotangents)))

    function = custom_vjp(call.body)
    function.defvjp(forward, backward)
    return function(*call.args)


RULES: dict[str, Callable[..., Any]] = {
    "closed_call": lambda *xs, call_jaxpr: run(call_jaxpr, *xs),
    "cond": _cond,
    "custom_jvp_call": _custom_jvp,
    "custom_linear_solve": _linear_solve,
    "custom_vjp_call": _custom_vjp,
    "jit": lambda *xs, jaxpr: run(jaxpr, *xs),
    "reduce": lambda *xs, computation, jaxpr, dimensions: lax.reduce(
        *_joining(jaxpr, xs), dimensions
    ),
    "reduce_window": _reduce_window,
    "remat2": lambda *xs, jaxpr: checkpoint(partial(run, jaxpr))(*xs),
    "scan": _scan,
    "while": _while,
}

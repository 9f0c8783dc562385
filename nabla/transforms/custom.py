"""Functions with the user's own derivative rule.

The function and its rule are both staged, which turns what they close over into operands; that is
what makes them right under any nesting of transforms. A rule usually calls its own function, so the
staging stops at a depth: the rule of a call made inside a rule is only searched for the values that
it closes over, and is staged when a higher derivative asks for it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

from .. import primitives as p
from ..errors import ConcretizationError, NotDifferentiableError
from ..interpreters.basics import instantiate
from ..interpreters.core import EVAL, Tracer, state
from ..interpreters.flags import chosen, cut, merge, others
from ..interpreters.jvp import JVPTrace
from ..interpreters.record import RecordTrace
from ..interpreters.stage import embed, stage, stage_closed
from ..ir import ArrayType, Program, Raw, Var, is_inexact, type_of
from ..primitives.callback import callback
from ..primitives.custom import LazyRule
from ..pytrees.flat import Flat
from ..pytrees.tree import LEAF, PyTreeDef, tree_map
from ..tensors.handle import is_array, is_tensor, scalar_kind, wrap
from ..tensors.number import Number, size_behind
from ..tensors.scope import Scope, scopes
from ..tensors.stream import Stream
from ..tracebacks import entry_point
from .autodiff import stop_gradient
from .boundary import label, positions
from .compile.outside import observed

P = ParamSpec("P")
R = TypeVar("R")


class _Depth(threading.local):
    rules = 0  # 1 while a rule is staged, and 2 while one is only searched


_depth = _Depth()


@contextlib.contextmanager
def _setting(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


class _NoDraws(Stream):
    def key(self) -> NoReturn:
        raise RuntimeError(
            "a function with a custom rule cannot use keyless randomness, since it and its rule "
            "would draw different numbers; pass it a key, or the random numbers"
        )


class _Call:
    """One call of a custom function: its static arguments, and the others as raw values."""

    def __init__(self, custom: _Custom, args: Sequence[Any]) -> None:
        self.custom, self.name = custom, custom._name
        fixed = positions(self.name, custom.nondiff_argnums, len(args))
        self.is_fixed = [i in fixed for i in range(len(args))]
        self.fixed = chosen(self.is_fixed, args)
        self.inputs = Flat(tuple(others(self.is_fixed, args)), is_array)
        self.outputs: Flat | None = None

    def constants(self) -> list[Any]:
        return [stop_gradient(x) if is_tensor(x) and is_inexact(x.dtype) else x for x in self.fixed]

    def arguments(self, values: Sequence[Raw]) -> list[Any]:
        return merge(self.is_fixed, self.constants(), self.inputs.rebuild(values))

    def read(self, out: Any, source: str) -> list[Raw]:
        if self.outputs is None:
            self.outputs = Flat(out)
            return self.outputs.values
        return self.outputs.matching(out, f"{self.name}: the output of {source}")

    def body(self, *values: Raw) -> list[Raw]:
        with Scope(self.name, _NoDraws()):
            return self.read(self.custom.__wrapped__(*self.arguments(values)), "the function")

    def rule(self, *values: Raw) -> list[Raw]:
        with Scope(self.name, _NoDraws()), _setting(state, line=None, derivative=True):
            return self.custom._differentiate(self, *cut(values, len(self.inputs.values)))

    def bind(self) -> list[Raw]:
        types = self.inputs.types
        body, captured = stage(self.body, types, self.name)
        depth, capture, axes = _depth.rules, scopes.capture, state.axes
        rule: Program | Exception
        try:
            with _setting(_depth, rules=depth + 1):
                rule, closed = stage(self.rule, types * 2, self.name)
        except (ConcretizationError, NotDifferentiableError) as error:
            if isinstance(error, ConcretizationError) and self.eager_trace():
                raise
            rule, closed = error, []  # it matters only if a derivative is taken
        consts = {id(x): x for x in captured + [x for x in closed if isinstance(x, Tracer)]}
        slots = {key: type_of(x) for key, x in consts.items()}
        traced = frozenset(key for key, x in consts.items() if isinstance(x, Tracer))

        def rule_program() -> Program:
            if isinstance(rule, Exception):
                raise rule
            if depth == 0:
                return _taking(slots, traced, rule, closed)
            with _setting(_depth, rules=1), _setting(scopes, capture=capture):
                with _setting(state, revived=traced, axes=axes):
                    return _taking(slots, traced, *stage(self.rule, types * 2, self.name))

        statics = map(size_behind, others(self.inputs.selected, self.inputs.leaves) + self.fixed)
        key = (
            self.custom,
            self.inputs.treedef,
            (*slots.values(), *types),
            tuple(k if k in traced else None for k in slots),
            tuple(repr(x) if type(x) is not Number and scalar_kind(x) else id(x) for x in statics),
        )
        return p.custom_jvp(
            *consts.values(),
            *self.inputs.values,
            body=_taking(slots, frozenset(slots), body, captured),
            rule=LazyRule(self.name, key, rule_program),
            consts=len(consts),
        )

    def eager_trace(self) -> JVPTrace | RecordTrace | None:
        """The derivative that is innermost, if values are real, so that Python may look at them."""
        traces = [x.trace for x in self.inputs.values if isinstance(x, Tracer)]
        top = max(traces, key=lambda trace: trace.level, default=None)
        return top if isinstance(top, (JVPTrace, RecordTrace)) and state.dynamic is EVAL else None

    def apply_directly(self, trace: JVPTrace | RecordTrace) -> list[Raw]:
        if isinstance(trace, RecordTrace):
            return trace.process(_RecordedCall(self), self.inputs.values, {})  # type: ignore[arg-type]
        primals, tangents = trace.unpack(self.inputs.values)
        results = self.rule(*primals, *map(instantiate, tangents, self.inputs.types))
        if any(isinstance(x, Tracer) and x.trace.level >= trace.level for x in results):
            raise self.closure_error()
        return list(map(trace.pack, *cut(results, len(results) // 2)))

    def closure_error(self) -> NotDifferentiableError:
        return NotDifferentiableError(
            f"{self.name} reads the values of its arguments in Python, so it cannot also close "
            "over a traced value; pass that value as an argument"
        )


class _RecordedCall:
    """Stands for a primitive in the history behind `backward`, for a call that cannot be staged."""

    multiple_results, stops_gradient = True, False

    def __init__(self, call: _Call) -> None:
        self.call, self.name = call, call.name

    def __call__(self, *values: Raw) -> list[Raw]:
        outs = self.call.body(*values)
        if any(isinstance(x, Tracer) for x in outs):
            raise self.call.closure_error()
        return outs

    def jvp(self, primals: list[Raw], tangents: list[Raw | None]) -> list[list[Raw]]:
        results = self.call.rule(*primals, *map(instantiate, tangents, self.call.inputs.types))
        return cut(results, len(results) // 2)


def _taking(
    slots: dict[int, ArrayType], shared: frozenset[int], program: Program, captured: list[Raw]
) -> Program:
    """The Program with a leading input for each slot; what else it captured becomes a literal."""
    own = dict(zip(map(id, captured), program.inputs))
    rest = [x for x in captured if id(x) not in shared]
    inputs = [own[id(x)] for x in rest]
    inputs += [own[key] if key in own and key in shared else Var(t) for key, t in slots.items()]
    return embed(
        Program(inputs + program.inputs[len(captured) :], program.equations, program.outputs), rest
    ).pruned()


class _Custom(Generic[P, R]):
    __wrapped__: Callable[P, R]

    def __init__(self, fun: Callable[P, R], nondiff_argnums: Sequence[int] = ()) -> None:
        self._name, self.nondiff_argnums = label(type(self).__name__, fun), nondiff_argnums
        functools.update_wrapper(self, fun, updated=())
        self._rules: Any = None

    def _differentiate(self, call: _Call, primals: list[Raw], tangents: list[Raw]) -> list[Raw]:
        """The raw outputs, and then their tangents."""
        raise NotImplementedError

    def _pair(self, result: Any, source: str, expected: str) -> Any:
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(
                f"{self._name}: {source} must return {expected}, but returned "
                f"{type(result).__name__}"
            )
        return result

    @observed
    def _require_rules(self, method: str) -> Any:
        if self._rules is None:
            raise NotDifferentiableError(
                f"{self._name} has no rule yet; give it one with .{method}"
            )
        return self._rules

    def _positional(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        try:
            signature = inspect.signature(self.__wrapped__)
        except ValueError:
            return args
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if kwargs.keys() & bound.kwargs:
            raise TypeError(
                f"{self._name}: a rule cannot take keyword-only arguments; use nondiff_argnums"
            )
        return bound.args

    @entry_point
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        call = _Call(self, self._positional(args, kwargs))
        traced = any(isinstance(x, Tracer) for x in call.inputs.values)
        if _depth.rules > 1 or not (traced or scopes.innermost):
            return self.__wrapped__(*args, **kwargs)
        try:
            outs = call.bind()
        except ConcretizationError:
            if trace := call.eager_trace():
                call.outputs = None
                outs = call.apply_directly(trace)
            elif traced:
                raise
            else:
                return self.__wrapped__(*args, **kwargs)
        assert call.outputs
        return call.outputs.rebuild(outs)


class custom_jvp(_Custom[P, R]):
    """A function whose forward-mode rule is given with `defjvp`. Reverse mode follows from it.

    Arguments in `nondiff_argnums` get no derivative, and are passed first to the rule. Values that
    the function closes over are differentiated through its body.
    """

    def defjvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(primals, tangents)` gives `(output, tangent)`, and is linear in `tangents`."""
        self._rules = rule
        return rule

    def defjvps(self, *rules: Callable[..., Any] | None) -> None:
        """One `rule(tangent, output, *primals)` for each argument, or None for no contribution."""
        if self.nondiff_argnums:
            raise TypeError(f"{self._name}: defjvps cannot go with nondiff_argnums; use defjvp")

        def total(primals: Any, tangents: Any) -> Any:
            out = self(*primals)  # type: ignore[call-arg]
            terms = [
                rule(t, out, *primals) for rule, t in zip(rules, tangents, strict=True) if rule
            ]
            return out, tree_map(lambda *xs: sum(xs[1:], xs[0]), *terms) if terms else None

        self.defjvp(total)

    def _differentiate(self, call: _Call, primals: list[Raw], tangents: list[Raw]) -> list[Raw]:
        inputs = call.inputs
        zeros = [0.0 if scalar_kind(x) else None for x in others(inputs.selected, inputs.leaves)]
        result = self._require_rules("defjvp")(
            *call.constants(), inputs.rebuild(primals), inputs.fill(map(wrap, tangents), zeros)
        )
        out, dout = self._pair(result, "the rule", "(output, tangent)")
        outs = call.read(out, "the rule")
        assert call.outputs
        return outs + _derivatives(call.outputs, dout, f"{self._name}: the rule's tangent")


class custom_vjp(_Custom[P, R]):
    """A function whose reverse-mode rule is given with `defvjp`.

    Forward mode works too, if the backward rule is linear. Arguments in `nondiff_argnums` get no
    derivative, and are passed first to the backward rule.
    """

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` gives `(output, residuals)`, and `bwd(residuals, cotangent)` a tuple with
        the cotangent of each argument, or None for zero."""
        self._rules = fwd, bwd

    def _differentiate(self, call: _Call, primals: list[Raw], tangents: list[Raw]) -> list[Raw]:
        fwd, bwd = self._require_rules("defvjp")
        out, residuals = self._pair(fwd(*call.arguments(primals)), "fwd", "(output, residuals)")
        outs, saved = call.read(out, "fwd"), Flat(residuals, is_array)
        outputs, inputs = call.outputs, call.inputs
        assert outputs

        def backward(*xs: Raw) -> list[Raw]:
            kept, cotangents = cut(xs, len(saved.values))
            with _setting(state, transposing=True):
                result = bwd(*call.constants(), saved.rebuild(kept), outputs.rebuild(cotangents))
            if not isinstance(result, (tuple, list)) or len(result) != len(inputs.treedef.children):
                raise TypeError(
                    f"{self._name}: bwd must return a tuple with one entry for each of the "
                    f"{len(inputs.treedef.children)} arguments, as in `return (g,)`"
                )
            return _derivatives(inputs, tuple(result), f"{self._name}: the result of bwd")

        types = saved.types + outputs.types
        try:
            program, captured = stage(backward, types, self._name)
        except ConcretizationError:
            if state.dynamic is not EVAL:
                raise
            function = lambda *xs, results: backward(*xs)
            opaque = lambda *xs: callback(*xs, function=function, results=tuple(inputs.types))
            program, captured = stage_closed(opaque, types), []
        known = captured + saved.values
        return outs + p.custom_linear(
            *known, *tangents, backward=program.pruned(), residuals=len(known), name=self._name
        )


def _derivatives(like: Flat, tree: Any, root: str) -> list[Raw]:
    """Raw tangents or cotangents for `like`. None is zero, for a leaf or for a whole subtree."""

    def spelled_out(treedef: PyTreeDef, node: Any, path: str) -> list[Any]:
        if node is None or treedef is LEAF:
            return [node] * treedef.num_leaves
        parts = zip(treedef.children, treedef.children_of(node, lambda: path), treedef.names())
        return [x for child, item, name in parts for x in spelled_out(child, item, path + name)]

    floats = merge(like.selected, [is_inexact(t.dtype) for t in like.types])
    leaves = [
        x if wanted else None for x, wanted in zip(spelled_out(like.treedef, tree, root), floats)
    ]
    return list(
        map(
            instantiate,
            like.matching(like.treedef.unflatten(leaves), root, optional=True),
            like.types,
        )
    )

"""How each primitive carries a factored form. An array that meets any other has to be built."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ... import primitives as p
from ...ir import Atom, Equation, Primitive, is_float
from ...ir.types import accumulator
from . import factored as f
from . import terms as t
from .factored import Factored
from .forms import Forms

Carry = Callable[[Forms, Equation], Factored]


class Rule(NamedTuple):
    carry: Carry  # gives the form of the result
    operands: Callable[[Equation], Sequence[Atom]] = lambda e: e.inputs  # those it takes factored
    growth: int | None = None  # it is a source if its result is over this many times its operands


def _layout(move: Callable[..., Factored]) -> Carry:
    """Moving elements, or summing over an axis, is done to each term."""
    return lambda forms, equation: move(*map(forms.of, equation.inputs), **equation.params)


def _with_unit_steps(equation: Equation) -> Sequence[Atom]:
    return equation.inputs if all(step == 1 for step in equation.params["step"]) else ()


def _sum(forms: Forms, equation: Equation, x: Factored, y: Factored) -> Factored:
    forms.unsettled.add(equation.outputs[0])
    return f.add(x, y)


def _add(forms: Forms, equation: Equation) -> Factored:
    """(A + B) + C has the terms A, B and C."""
    x, y = equation.inputs
    return _sum(forms, equation, forms.summand(x), forms.summand(y))


def _neg(forms: Forms, equation: Equation) -> Factored:
    """-(A + B) = (-1) A + (-1) B. It negates the last operand, so that `_sub` can use it."""
    x = equation.inputs[-1]
    return f.negate(forms.of(x), x.type.dtype)


def _sub(forms: Forms, equation: Equation) -> Factored:
    """x - y = x + (-y)."""
    x = forms.summand(equation.inputs[0])
    return _sum(forms, equation, x, forms.charge(_neg(forms, equation)))


def _product(forms: Forms, equation: Equation) -> Factored:
    """(A + B)(C + D) = AC + AD + BC + BD, elementwise or as a contraction."""
    x, y = equation.inputs
    if x is y and equation.primitive is p.mul:
        return f.square(forms.of(x), x.type.dtype)
    if x is y and (labels := equation.params["labels"])[0] == labels[1]:
        return f.picked(f.square(forms.of(x), x.type.dtype), tuple(map(labels[0].index, labels[2])))
    return _multiply(forms, equation, forms.of(x), forms.of(y))


def _multiply(forms: Forms, equation: Equation, x: Factored, y: Factored) -> Factored:
    """Notes what meets a zero that has no term, since 0 times infinity must still give NaN."""
    met = [term for a, b in ((x, y), (y, x)) if a.has_zeros for term in b.terms]
    forms.zeroed[equation.outputs[0]] = met
    return f.product(x, y, equation.params.get("labels"))


def _div(forms: Forms, equation: Equation) -> Factored:
    """x / y = x (1 / y), where y is built. In 16 bits, 1 / y could overflow."""
    x, y = equation.inputs
    form, wide = forms.of(x), accumulator(x.type.dtype)
    inverse = forms.dense(y, lambda y: p.div(p.full(y.shape, 1, wide), p.as_dtype(y, wide)))
    return _multiply(forms, equation, form, f.whole(x.type.shape, inverse))


def _first_only(equation: Equation) -> Sequence[Atom]:
    """The first operand, unless it is also one of the others, which are built."""
    first, *rest = equation.inputs
    return () if first in rest else [first]


def _select(forms: Forms, equation: Equation) -> Factored:
    """where(m, x, y) = m x + (not m) y."""
    mask, x, y = equation.inputs
    branches = forms.of(x), forms.of(y)
    return f.select(forms.dense(mask), forms.dense(mask, p.not_), *branches, x.type.dtype)


def _scatter(forms: Forms, equation: Equation) -> Factored:
    """out[b,n,r] = x[b,n,r] + Σ_m [index[b,m] = n] updates[b,m,r], as an embedding's gradient is.

    b and r stand for any leading and trailing axes.
    """
    x, index, updates = equation.inputs
    form, shape = forms.summand(x), x.type.shape
    n, m = len(index.type.shape) - 1, len(shape)  # the axes are their own labels, and m is new
    b, r = range(n), range(n + 1, m)
    hot = t.one_hot(forms.value(index), shape[n])
    term = t.product(hot, forms.dense(updates), ((*b, m, n), (*b, m, *r), (*b, n, *r)))
    return _sum(forms, equation, form, f.whole(shape, term._replace(bare=True)))


def _if_widening(equation: Equation) -> Sequence[Atom]:
    """A cast to a wider float changes no value. Narrowing is a rounding that the user asked for."""
    before, after = equation.inputs[0].type.dtype, equation.params["dtype"]
    return equation.inputs if is_float(after) and after.itemsize > before.itemsize else ()


RULES: dict[Primitive, Rule] = {
    p.add: Rule(_add),
    p.sub: Rule(_sub),
    p.neg: Rule(_neg),
    p.mul: Rule(_product, growth=1),  # of two broadcasts, it is an outer product
    p.dot: Rule(_product, growth=1),
    p.div: Rule(_div, _first_only),
    p.select: Rule(_select, lambda e: e.inputs[1:]),
    p.scatter: Rule(
        _scatter, lambda e: _first_only(e) if e.params["op"] == "add" else (), growth=1
    ),
    p.convert: Rule(lambda forms, e: forms.of(e.inputs[0]), _if_widening),
    p.reduce_sum: Rule(_layout(f.reduce_sum)),
    p.broadcast: Rule(_layout(f.broadcast)),
    p.concatenate: Rule(_layout(f.concatenate)),
    p.flip: Rule(_layout(f.flip)),
    p.pad: Rule(_layout(f.pad), _with_unit_steps, growth=4),  # so a thin border is not one
    p.reshape: Rule(_layout(f.reshape)),
    p.slice: Rule(_layout(f.slice), _with_unit_steps),
    p.transpose: Rule(_layout(f.picked)),
}


def factored_operands(equation: Equation) -> Sequence[Atom]:
    """The operands that the equation can take in factored form."""
    rule = RULES.get(equation.primitive)
    return rule.operands(equation) if rule else ()

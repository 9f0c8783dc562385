"""Programs with custom derivative rules, as JSON.

A rule is a Program that may use rules in turn, often itself, so rules are stored in a table and
referred to by number. An entry is `[name, Program]`, or `[name, why there is none]`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ... import primitives as p
from ...errors import NotDifferentiableError, warn
from ...interpreters.lower import lower
from ...interpreters.stage import stage_closed
from ...ir import Equation, Program, Raw, Size, Specialize, check_program
from ...ir.serial.storage import Data, Decoder, Encoder, Unstorable, expect, listed, pick
from ...primitives.custom import LazyRule

MAX_ORDER = 6  # to which rules are followed, if they keep leading to new ones
_MAX_RULES = 500  # no rule of a further order is traced once there are this many
_MAX_EQUATIONS = 20_000  # nor, past the second, once those so far hold this many: an ODE's multiply


def objection(equation: Equation) -> str | None:
    """Why a file may not hold this equation, or None if it may."""
    primitive, params, kinds = equation.primitive, equation.params, equation.primitive.params
    if kinds is None:
        return f"the primitive {primitive}, which runs code or needs processes outside the file"
    if params.keys() != kinds.keys() or not all(kinds[key](x) for key, x in params.items()):
        return f"the primitive {primitive} with parameters that it does not take"
    if max(params.get("consts", 0), params.get("residuals", 0)) > len(equation.inputs):
        return f"the primitive {primitive} with too few operands"
    return None


def _without_calls(program: Program) -> Program:
    def emit(equation: Equation, operands: list[Raw]) -> list[Raw] | None:
        if equation.primitive is p.call:
            return None
        primitive: Any = equation.primitive
        out = primitive(*operands, **equation.params)
        return out if primitive.multiple_results else [out]

    if all(equation.primitive is not p.call for equation in program.equations):
        return program
    return stage_closed(lambda *xs: lower(program, xs, emit, lambda a: a.value), program.in_types)


class RuleEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Any, int] = {}
        self._found: list[LazyRule] = []  # which also keeps the ids in their keys in use
        self._equations = 0  # of the rules in the table

    def value(self, value: Any) -> Any:
        if type(value) is not LazyRule:
            return super().value(value)
        if value.key not in self._numbers:
            self._numbers[value.key] = len(self._found)
            self._found.append(value)
        return {"rule": self._numbers[value.key]}

    def program(self, program: Program) -> Any:
        program = _without_calls(program)
        if problem := next(filter(None, map(objection, program.equations)), None):
            raise Unstorable(problem)
        return super().program(program)

    def rules(self) -> list[Any]:
        """The table of the rules that the Programs so far lead to."""
        table: list[Any] = []
        order = 0
        while pending := self._found[len(table) :]:
            is_large = order >= 2 and self._equations > _MAX_EQUATIONS
            if order == MAX_ORDER or len(table) >= _MAX_RULES or is_large:
                why = f"each of its rules leads to a new one, and they were saved to order {order}"
                return table + [[rule.name, why] for rule in pending]
            table += [[rule.name, self._rule(rule)] for rule in pending]
            order += 1
        return table

    def _rule(self, rule: LazyRule) -> Any:
        try:
            self._equations += len([*rule.traced.walk()])
            return self.program(rule.traced)
        except Specialize as request:
            why = f"its rule needs the value of {sorted(map(str, request.names))}"
        except Unstorable as error:
            why = f"its rule has {error}"
        except Exception as error:  # the function itself is still worth having
            why = f"its rule raised {error!r:.300}"
        warn(f"export: a derivative of {rule.name} cannot be saved, since {why}")
        return why


class RuleDecoder(Decoder):
    """Gives only Programs that have passed every check."""

    def __init__(self, header: Any, data: Data, sizes: Mapping[str, Size]) -> None:
        self._rules: list[LazyRule] = []
        self._programs: dict[LazyRule, Program] = {}
        super().__init__(header, data, sizes)
        entries = listed(header["rules"])
        self._rules = [self._rule(name, stored) for name, stored in entries]
        for rule, (_, stored) in zip(self._rules, entries):
            if type(stored) is not str:
                self._programs[rule] = self.program(stored)
        for program in self._programs.values():
            self.check(program)

    def _rule(self, name: Any, stored: Any) -> LazyRule:
        def trace() -> Program:
            if type(stored) is str:
                raise NotDifferentiableError(
                    f"the exported {name:.100} has no derivative of this order, since {stored:.500}"
                )
            return self._programs[rule]

        expect(type(name) is str, "a rule with no name")
        rule = LazyRule(name, object(), trace)
        return rule

    def tagged(self, tag: str, content: Any, depth: int) -> Any:
        return pick(self._rules, content) if tag == "rule" else super().tagged(tag, content, depth)

    def check(self, program: Program) -> Program:
        for equation in program.walk():
            problem = objection(equation)
            expect(not problem, str(problem))
            if rule := self._programs.get(equation.params.get("rule")):  # type: ignore[arg-type]
                body, consts = equation.params["body"], equation.params["consts"]
                found = [rule.in_types, rule.out_types]
                wanted = [body.in_types + body.in_types[consts:], body.out_types * 2]
                shapes = [[[t[:2] for t in types] for types in side] for side in (found, wanted)]
                expect(shapes[0] == shapes[1], "a rule that does not fit its function")
        check_program(program)
        return program

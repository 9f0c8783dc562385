"""A Program as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any


def format_program(program: Any, programs_in: Callable[[Any], list[Any]]) -> str:
    """Inputs are `%a1, %a2, ...` and results `%v1, %v2, ...`, numbered across sub-Programs."""
    names: dict[Any, str] = {}
    counts: Counter[str] = Counter()

    def declare(variables: Any, prefix: str) -> str:
        for v in variables:
            counts[prefix] += 1
            names[v] = f"%{prefix}{counts[prefix]}"
        return ", ".join(f"{names[v]}: {v.type}" for v in variables)

    def use(atom: Any) -> str:
        return names.get(atom) or (f"<{atom.type}>" if atom.type.shape else str(atom.value))

    def parameter(value: Any, indent: str) -> str:
        if blocks := ", ".join(block(inner, indent) for inner in programs_in(value)):
            return f"[{blocks}]" if type(value) is tuple else blocks
        return repr(value) if isinstance(value, str) else str(value)

    def block(program: Any, indent: str) -> str:
        inner = indent + "  "
        lines = [f"fn({declare(program.inputs, 'a')}) {{"]
        for primitive, inputs, outputs, params, _ in program.equations:
            operands = [*map(use, inputs)]
            operands += [f"{key}={parameter(params[key], inner)}" for key in sorted(params)]
            results = f"{declare(outputs, 'v')} = " if outputs else ""
            lines.append(f"{inner}{results}{primitive}({', '.join(operands)})")
        lines.append(f"{inner}return {', '.join(map(use, program.outputs))}".rstrip())
        return "\n".join([*lines, indent + "}"])

    return block(program, "")

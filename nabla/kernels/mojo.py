"""Kernels in Mojo: `call_custom_kernel` runs one, and an `Operation` gives it a derivative."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import primitives as p
from ..backends.executable import Executable
from ..interpreters.stage import stage_closed
from ..ir import ArrayType, type_of
from ..primitives.mojo import mojo
from ..tensors.devices import as_device, place
from ..tensors.dtypes import as_dtype
from ..tensors.handle import as_shape, broadcast_together, is_tensor, promote, unwrap, wrap
from ..tensors.scope import scopes
from ..tensors.tensor import Tensor
from ..transforms.custom import custom_jvp, custom_vjp

Settings = dict[str, Any]


@functools.lru_cache(maxsize=256)
def _executable(types: tuple[ArrayType, ...], spelling: str, **params: Any) -> Executable:
    """One call as a Program of its own. `spelling` tells the parameters 1, 1.0 and True apart."""
    program = stage_closed(functools.partial(mojo, **params), types)
    return Executable(program, backend="max", name=f"the Mojo kernel {params['name']}")


def _result_type(spec: Any, device: Any) -> ArrayType:
    if not (hasattr(spec, "shape") and hasattr(spec, "dtype")):
        raise TypeError(
            f"call_custom_kernel: out_types holds a {type(spec).__name__}; describe a result by "
            "anything with a shape and a dtype, such as x.type or x.type.with_shape(...)"
        )
    return ArrayType(as_shape("call_custom_kernel", spec.shape), as_dtype(spec.dtype), device)


def call_custom_kernel(
    func_name: str,
    kernel_path: str | os.PathLike[str],
    values: Any,
    out_types: Any,
    device: Any = None,
    *,
    parameters: Mapping[str, Any] | None = None,
) -> Any:
    """Runs the kernel that the Mojo package in the folder `kernel_path` registers as `func_name`.

    `values` is a tensor or a list of them. `out_types` is one type, for one result, or a list for a
    list. `parameters` reach the kernel at compile time. It always runs on MAX, so the first call
    with new types waits for the compiler. For a derivative, call it from an `Operation` or under
    `custom_jvp` or `custom_vjp`.
    """
    if isinstance(kernel_path, (list, tuple)):
        if len(kernel_path) != 1:
            raise ValueError("call_custom_kernel: name the one package that holds the kernel")
        (kernel_path,) = kernel_path
    package = os.path.realpath(kernel_path)
    if not os.path.isfile(os.path.join(package, "__init__.mojo")):
        raise FileNotFoundError(
            f"call_custom_kernel: {package} is no Mojo package: a folder with __init__.mojo"
        )
    for key, value in (parameters or {}).items():
        if not isinstance(value, (bool, int, float, str, np.dtype)):
            raise TypeError(
                f"call_custom_kernel: the parameter {key} is a {type(value).__name__}, but must be "
                "a bool, an int, a float, a string or a dtype"
            )
    args = [unwrap(x) for x in (values if type(values) in (list, tuple) else [values])]
    found = max([type_of(x).device for x in args], default="cpu")  # a GPU sorts after the host
    target = as_device(found if device is None else device)
    args = [place(x, target) for x in args]
    several = type(out_types) in (list, tuple)
    results = tuple(_result_type(t, target) for t in (out_types if several else [out_types]))
    if not results:
        raise ValueError("call_custom_kernel: out_types is empty, but a kernel needs a result")
    fixed = tuple((parameters or {}).items())
    params = {"package": package, "name": func_name, "results": results, "parameters": fixed}
    if scopes.capture:
        outs = mojo(*args, **params)
    else:
        outs = p.call(*args, callee=_executable(tuple(map(type_of, args)), repr(fixed), **params))
    return [*map(wrap, outs)] if several else wrap(outs[0])


class Operation:
    """A kernel with its derivative, called as `op([x, y], {"setting": 1})` for a list of results.

    Define `kernel`, and `jvp_rule` or `vjp_rule`; each mode is derived from the other where its
    rule is linear array code. `op(x, y, setting=1)` is the same, but gives a lone result bare.
    """

    def kernel(self, args: list[Tensor], kwargs: Settings) -> list[Tensor]:
        """The results, usually from `call_custom_kernel`."""
        raise NotImplementedError(f"{type(self).__name__} must define kernel(self, args, kwargs)")

    def jvp_rule(
        self, primals: list[Tensor], tangents: list[Tensor], outputs: list[Tensor], kwargs: Settings
    ) -> Sequence[Tensor | None]:
        """The tangent of each result, or None for zero."""
        raise NotImplementedError

    def vjp_rule(
        self,
        primals: list[Tensor],
        cotangents: list[Tensor],
        outputs: list[Tensor],
        kwargs: Settings,
    ) -> Sequence[Tensor | None]:
        """The cotangent of each argument, or None for zero. If defined, it is the rule used."""
        raise NotImplementedError

    def _defines(self, method: str, base: type | None = None) -> bool:
        return getattr(type(self), method) is not getattr(base or Operation, method)

    def _has_jvp(self) -> bool:
        return self._defines("jvp_rule")

    def _operands(self, args: Sequence[Any]) -> list[Tensor]:
        return [wrap(unwrap(x)) for x in args]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and type(args[0]) in (list, tuple) and type(args[1]) is dict:
            return self._apply(self._operands(args[0]), args[1] | kwargs)
        results = self._apply(self._operands(args), kwargs)
        return results[0] if len(results) == 1 else results

    def _apply(self, operands: list[Tensor], kwargs: Settings) -> list[Tensor]:
        def run(args: list[Tensor]) -> list[Tensor]:
            return self._listed("kernel", self.kernel(args, kwargs))

        def forward(args: list[Tensor]) -> Any:
            outputs = ruled(args)
            return outputs, (args, outputs)

        def backward(saved: Any, cotangents: list[Tensor]) -> Any:
            return (
                self._listed("vjp_rule", self.vjp_rule(saved[0], cotangents, saved[1], kwargs)),
            )

        def rule(primals: Any, tangents: Any) -> Any:
            outputs = ruled(*primals)
            found = self.jvp_rule(primals[0], tangents[0], outputs, kwargs)
            return outputs, self._listed("jvp_rule", found)

        run.__name__ = str(getattr(self, "name", type(self).__name__))
        ruled: Any = run
        if self._defines("vjp_rule"):
            ruled = custom_vjp(run)
            ruled.defvjp(forward, backward)
        elif self._has_jvp():
            ruled = custom_jvp(run)
            ruled.defjvp(rule)
        return ruled(operands)

    def _listed(self, method: str, result: Any) -> list[Any]:
        if not (is_tensor(result) or isinstance(result, (list, tuple))):
            raise TypeError(
                f"{type(self).__name__}.{method} must return a list of tensors, but returned "
                f"{type(result).__name__}"
            )
        return [result] if is_tensor(result) else list(result)


class UnaryOperation(Operation):
    """An elementwise operation on one tensor, for which `_derivative` supplies both rules."""

    def _derivative(self, primal: Tensor, output: Tensor) -> Any:
        """The slope at each element."""
        raise NotImplementedError

    def jvp_rule(
        self, primals: list[Tensor], tangents: list[Tensor], outputs: list[Tensor], kwargs: Settings
    ) -> Sequence[Tensor | None]:
        return [tangents[0] * self._derivative(primals[0], outputs[0])]

    def _has_jvp(self) -> bool:
        return any(self._defines(name, UnaryOperation) for name in ("_derivative", "jvp_rule"))

    def _operands(self, args: Sequence[Any]) -> list[Tensor]:
        if len(args) != 1:
            raise TypeError(f"{type(self).__name__} takes one tensor, but got {len(args)}")
        return super()._operands(args)


class BinaryOperation(Operation):
    """An elementwise operation on two tensors, which reach `kernel` with one shape and dtype."""

    def _operands(self, args: Sequence[Any]) -> list[Tensor]:
        if len(args) != 2:
            raise TypeError(f"{type(self).__name__} takes two tensors, but got {len(args)}")
        return [*map(wrap, broadcast_together(type(self).__name__, promote(*args)))]

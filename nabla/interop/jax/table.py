"""The rules for JAX's primitives that hold no jaxpr. Most are the functions of `nabla.lax`.

A rule names each parameter that it honours. Any other is an error, unless it is listed as a hint.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import debug, lax
from ...ops import elementwise as e
from ...ops.shaping import stack
from ...tensors.dtypes import extremes
from ...tensors.tensor import Tensor
from ...transforms.autodiff import jvp, vjp
from ...transforms.callbacks import pure_callback
from . import keys, matrices
from .unsupported import Unsupported

_SAME = """abs acos acosh add asin asinh atan atan2 atanh bitcast_convert_type broadcast_in_dim cbrt
    ceil clamp clz conv_general_dilated cos cosh cumlogsumexp cummax cummin cumprod cumsum digamma
    div dot_general empty eq erf erf_inv erfc exp exp2 expm1 floor gather ge gt integer_pow
    is_finite le lgamma log log1p logistic lt max min ne neg nextafter pad polygamma pow
    population_count reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
    rem reshape rev round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign
    sin sinh slice split sqrt square squeeze stop_gradient sub tan tanh tile top_k transpose
    unstack convert_element_type complex imag real"""

# What only steers XLA, or says where JAX keeps an array: of any primitive, and then of some.
ALWAYS_HINTS = "accuracy out_sharding sharding"
HINTS = {
    "convert_element_type": "weak_type",
    "debug_print": "has_placeholders np_printoptions ordered partitioned",
    "device_put": "copy_semantics devices srcs",
    "eigh": "algorithm",
    "jit": """compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline
        keep_unused name out_layouts out_shardings""",
    "name": "name",
    "qr": "use_magma",
    "remat2": "differentiated policy prevent_cse",
    "scan": "_split_transpose linear unroll",
    "sharding_constraint": "context_mesh layout unconstrained_dims",
    "svd": "algorithm",
}


def _same(*xs: Tensor) -> tuple[Tensor, ...]:
    return xs


def _mul(x: Tensor, y: Tensor, out_dtype: Any = None) -> Tensor:
    return x * y if out_dtype is None else x.astype(out_dtype) * y.astype(out_dtype)


def _le_total(x: Tensor, y: Tensor) -> Tensor:
    """x <= y in the order that has NaN last. JAX's `searchsorted` has made zeros and NaNs alike."""
    return (x <= y) | e.isnan(y)


def _reduce_precision(x: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    """Rounds through a dtype that has these bits."""
    names = {(5, 10): "float16", (8, 7): "bfloat16", (8, 23): "float32", (11, 52): "float64"}
    if (name := names.get((exponent_bits, mantissa_bits))) is None:
        raise Unsupported(f"with exponent_bits={exponent_bits}, mantissa_bits={mantissa_bits}")
    return x.astype(name).astype(x.dtype)


def _fft(x: Tensor, fft_type: Any, fft_lengths: Any) -> Tensor:
    return lax.fft(x, fft_type.name, fft_lengths)


def _scatter(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(
        x: Tensor,
        indices: Tensor,
        updates: Tensor,
        update_jaxpr: Any,
        update_consts: Any,
        dimension_numbers: Any,
        indices_are_sorted: bool,
        unique_indices: bool,
        mode: Any,
    ) -> Tensor:
        # Of the other scatters, the jaxpr only repeats what the primitive's name says.
        if function is lax.scatter and update_jaxpr is not None:
            raise Unsupported("with a function, as from .at[...].apply")
        return function(x, indices, updates, dimension_numbers, mode=mode)

    return rule


def _pool(join: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(
        x: Tensor,
        window_dimensions: Any,
        window_strides: Any,
        padding: Any,
        base_dilation: Any = None,
        window_dilation: Any = None,
    ) -> Tensor:
        start = 0 if join is lax.add else extremes(x.dtype)[join is lax.min]
        window = window_dimensions, window_strides, padding, base_dilation, window_dilation
        return lax.reduce_window(x, start, join, *window)

    return rule


def _selecting(select_prim: Any, window: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    """The pooling whose derivative JAX has written with this comparison."""
    rule = _pool({"ge": lax.max, "le": lax.min}[select_prim.name])
    return lambda x: rule(x, **window)


def _select_and_scatter_add(source: Tensor, x: Tensor, select_prim: Any, **window: Any) -> Tensor:
    return vjp(_selecting(select_prim, window), lax.stop_gradient(x))[1](source)[0]


def _select_and_gather_add(tangent: Tensor, x: Tensor, select_prim: Any, **window: Any) -> Tensor:
    return jvp(_selecting(select_prim, window), (lax.stop_gradient(x),), (tangent,))[1]


def _collective(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*xs: Tensor, axes: Any, axis_index_groups: Any) -> Any:
        if axis_index_groups is not None or not all(isinstance(a, str) for a in axes):
            raise Unsupported(f"with axes={axes}, axis_index_groups={axis_index_groups}")
        return function(xs, axes)

    return rule


def _print(*xs: Tensor, fmt: str, in_tree: Any, static_args: Any, logging_record: Any) -> Any:
    if logging_record is not None:
        raise Unsupported("with a logger")
    leaves: list[Any] = list(xs)
    for position, value in sorted(dict(static_args).items()):
        leaves.insert(position, value)
    args, kwargs = in_tree.unflatten(leaves)
    debug.print(fmt, *args, **kwargs)
    return ()


def _callback(*xs: Tensor, callback: Any, result_avals: Any, vmap_method: Any) -> Any:
    flat = lambda *arrays: list(callback(*arrays))
    return pure_callback(flat, list(result_avals), *xs, vmap_method=vmap_method)


def platform(platforms: Any) -> int:
    """Which of the branches for these platforms is the CPU's, or else the default."""
    for wanted in (lambda names: names and "cpu" in names, lambda names: names is None):
        for number, names in enumerate(platforms):
            if wanted(names):
                return number
    raise Unsupported(f"with branches only for {platforms}")


RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _SAME.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "not", "or", "xor")},
    **{name: _collective(getattr(lax, name)) for name in ("pmax", "pmin", "psum")},
    **{
        f"scatter-{op}": _scatter(getattr(lax, f"scatter_{op}"))
        for op in "add sub mul min max".split()
    },
    **dict.fromkeys(
        "copy device_put name optimization_barrier random_clone sharding_constraint".split(), _same
    ),
    **keys.RULES,
    **matrices.RULES,
    "add_any": lax.add,
    "argmax": lambda x, axes, index_dtype: lax.argmax(x, axes[0], index_dtype),
    "argmin": lambda x, axes, index_dtype: lax.argmin(x, axes[0], index_dtype),
    "axis_index": lax.axis_index,
    "concatenate": lambda *xs, dimension: lax.concatenate(xs, dimension),
    "conj": lambda x, input_dtype: lax.conj(x),
    "debug_print": _print,
    "dynamic_slice": lambda x, *starts, slice_sizes: lax.dynamic_slice(
        x, starts, slice_sizes, allow_negative_indices=False
    ),
    "dynamic_update_slice": lambda x, update, *starts: lax.dynamic_update_slice(
        x, update, starts, allow_negative_indices=False
    ),
    "fft": _fft,
    "iota": lax.broadcasted_iota,
    "le_to": _le_total,
    "lt_to": lambda x, y: ~_le_total(y, x),
    "mul": _mul,
    "platform_index": lambda platforms: lax.full((), platform(platforms), "int32"),
    "pure_callback": _callback,
    "reduce_precision": _reduce_precision,
    "reduce_window_max": _pool(lax.max),
    "reduce_window_min": _pool(lax.min),
    "reduce_window_sum": _pool(lax.add),
    "scatter": _scatter(lax.scatter),
    "select_and_gather_add": _select_and_gather_add,
    "select_and_scatter_add": _select_and_scatter_add,
    "sort": lambda *xs, dimension, is_stable, num_keys: lax.sort(
        xs, dimension, is_stable, num_keys
    ),
    "stack": lambda *xs, axis: stack(xs, axis),
}

"""What to write in place of the names that people bring from JAX and PyTorch."""

import sys
from functools import partial
from typing import NoReturn

_SCIPY = "SciPy's, through nb.pure_callback if its arguments are traced"
_INSTEAD = {
    "nabla": {
        "pmap sharding make_mesh": "nb.shard_map and nb.DeviceMesh",
        "checkpoint_policies": "nb.checkpoint on the parts to recompute",
        "closure_convert": "the function as it is: custom rules may close over traced values",
        "ensure_compile_time_eval": "NumPy for what must be known while tracing",
        "check_tracer_leaks": "nothing: a leaked value always raises when it is used",
        "log_compiles": "the `stats` of a compiled function",
        "numpy_dtype_promotion numpy_rank_promotion": "explicit astype and reshape",
        "dtypes": "nb.numpy.result_type and nb.numpy.issubdtype; an integer's tangent is None",
        "effects_barrier": "nothing: callbacks have run when the call returns",
        "profiler": "nb.profile",
        "example_libraries": "nb.nn and nb.optax",
        "cuda": "nb.accelerator_count() and nb.accelerator()",
        "tensor": "nb.asarray(data), or nb.array(data, requires_grad=True)",
        "from_numpy as_tensor": "nb.asarray",
        "manual_seed": "nb.seed",
        "cat": "nb.concatenate",
        "clamp": "nb.clip",
        "optim": "nb.nn.optim",
        "autograd func": "nb.grad, nb.vjp and the other transforms, at the top level",
        "save": "nb.save_checkpoint(path, tree)",
    },
    "nabla.experimental": {
        "odeint": "nabla.experimental.ode.odeint",
        "checkify": "Python's own errors: index checks raise in compiled code too",
        "sparse": "nb.sparse_jacobian and nb.SparseMatrix",
        "jet": "nested nb.jvp, or nb.laplacian",
    },
    "nabla.numpy": {
        "float_ double": "float64",
        "complex_ cdouble": "complex128",
        "int_": "int64",
        "c_": "column_stack",
        "ix_": 'meshgrid(..., indexing="ij", sparse=True)',
        "apply_along_axis fromfunction": "nb.vmap",
        "hsplit vsplit dsplit": "split, with an axis",
        "partition argpartition sort_complex": "sort, argsort or top_k",
        "insert": "concatenate",
        "fill_diagonal put place": "x.at[index].set(values)",
        "geomspace": "logspace",
        "matvec vecmat": "einsum",
        "i0": "nb.scipy.special.i0",
        "bartlett blackman hamming hanning kaiser": "nb.asarray(numpy.{}(...))",
        """histogram2d histogramdd nanmedian nanpercentile nanquantile poly polyder polyint polymul
        roots unwrap vander""": "NumPy's, through nb.pure_callback if its arguments are traced",
    },
    "nabla.scipy": {"cluster spatial": _SCIPY},
    "nabla.scipy.linalg": {
        """companion convolution_matrix dft fiedler fiedler_companion hadamard helmert invhilbert
        invpascal leslie pascal""": "nb.asarray(scipy.linalg.{}(...))",
        "eigh_tridiagonal": "eigh on the whole matrix",
        "qr_multiply": "qr and a product",
        "funm hessenberg rsf2csf schur solve_sylvester": _SCIPY,
    },
    "nabla.scipy.signal": {"csd detrend istft stft welch": _SCIPY},
    "nabla.scipy.special": {
        "loggamma": "gammaln",
        "bernoulli bessel_jn dawsn fresnel owens_t sici sph_harm_y wofz": _SCIPY,
    },
    "nabla.scipy.stats": {"mode wrapcauchy": _SCIPY},
    "nabla.lax": {
        "linalg": "nb.linalg",
        "bessel_i0e bessel_i1e betainc igamma igammac zeta": "nabla.scipy.special",
        "approx_max_k approx_min_k": "nb.lax.top_k, which is exact",
        "reduce_precision": "astype, to a narrower float and back",
        "scatter_apply": "nb.lax.gather, the function, and nb.lax.scatter",
        "ragged_dot ragged_dot_general": "nb.einsum on each row's own matrix, rhs[group]",
        "rng_bit_generator rng_uniform": "nb.random",
        "with_sharding_constraint pcast pbroadcast": "nb.shard_map",
        "psend precv": "nb.lax.ppermute",
        "platform_dependent": "an if on x.device",
        "optimization_barrier composite create_token after_all": "nothing: it only steers XLA",
        "broadcast_like": "nb.broadcast_to",
    },
    "nabla.nn": {
        "init": "nn.initializers",
        "Parameter": "a tensor with requires_grad=True, or Module.register_parameter",
        "ModuleList ModuleDict ParameterList": "a plain list or dict",
        "MSELoss": "nn.functional.mse_loss",
        "CrossEntropyLoss": "nn.functional.cross_entropy",
        "BCEWithLogitsLoss": "nn.functional.binary_cross_entropy_with_logits",
        "BatchNorm1d BatchNorm2d": "nn.BatchNorm, with channels last",
        "MultiheadAttention": "nn.MultiHeadAttention",
        "Flatten": "x.flatten(1); nn.Sequential also takes functions",
    },
    "nabla.optax": {
        "nadam": "adam(..., nesterov=True)",
        "nadamw": "adamw(..., nesterov=True)",
        "muon": "optax.contrib.muon",
        "sign_sgd": "chain(scale_by_sign(), scale_by_learning_rate(...))",
        "freeze": "masked(set_to_zero(), mask), or Module.freeze",
        "selective_transform": "partition with set_to_zero, or Module.freeze",
        "apply_every": "MultiSteps",
        "safe_int32_increment": "safe_increment",
        "MaskedNode": "None, which stands for a masked leaf here",
        "per_example_global_norm_clip": "nb.clipped_grad",
        "differentially_private_aggregate dpsgd": "nb.private_grad",
    },
}


def hint(module: str, name: str) -> str:
    """The end of a message about a missing name, or nothing."""
    found = (use for names, use in _INSTEAD.get(module, {}).items() if name in names.split())
    return "".join(f"; use {use.format(name)}" for use in found)


def missing(module: str, name: str) -> NoReturn:
    advice = hint(module, name)
    if not advice and module.startswith("nabla.optax"):
        advice = "; Nabla has only a part of Optax, which dir() lists"
    raise AttributeError(f"module {module!r} has no attribute {name!r}{advice}")


def hinting(*modules: str) -> None:
    """Sets their `__getattr__`. A type checker that saw one would accept every name."""
    for module in modules:
        vars(sys.modules[module])["__getattr__"] = partial(missing, module)

"""What to write in place of the names that people bring from JAX and PyTorch."""

from typing import NoReturn

_INSTEAD = {
    "nabla": {
        "lax": "nb.scan, nb.cond, nb.while_loop and nb.stop_gradient, at the top level",
        "tree tree_util": "nb.tree_map, nb.tree_leaves and the like, at the top level",
        "scipy": "nb.linalg, or nb.logsumexp, nb.erf and the like",
        "make_jaxpr": "nb.trace(f, *args)",
        "eval_shape": "nb.trace(f, *args).out_types",
        "jacobian": "nb.jacrev or nb.jacfwd",
        "remat": "nb.checkpoint",
        "pmap": "nb.shard_map",
        "device_put": "nb.to_device(x, device)",
        "device_get": "x.to_numpy()",
        "devices cuda": "nb.accelerator_count() and nb.accelerator()",
        "tensor": "nb.asarray(data), or nb.array(data, requires_grad=True)",
        "from_numpy as_tensor": "nb.asarray",
        "manual_seed": "nb.seed",
        "cat": "nb.concatenate",
        "clamp": "nb.clip",
        "optim": "nb.nn.optim",
        "autograd func": "nb.grad, nb.vjp and the other transforms, at the top level",
        "save": "nb.save_checkpoint(path, tree)",
    },
    "nabla.nn": {
        "relu gelu silu sigmoid tanh softplus softmax log_softmax logsumexp one_hot": "nb.{}",
        "initializers init": "nb.he_normal, nb.glorot_uniform and the like, or nb.normal",
        "Parameter": "a tensor with requires_grad=True, or Module.register_parameter",
        "ModuleList ModuleDict ParameterList": "a plain list or dict",
        "MSELoss": "nn.functional.mse_loss",
        "CrossEntropyLoss": "nn.functional.cross_entropy_loss",
        "BatchNorm1d BatchNorm2d": "nn.BatchNorm, with channels last",
        "MultiheadAttention": "nn.MultiHeadAttention",
        "Flatten": "x.flatten(1); nn.Sequential also takes functions",
        "MaxPool2d AvgPool2d": "nb.max_pool2d or nb.avg_pool2d; nn.Sequential also takes functions",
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
        "per_example_global_norm_clip differentially_private_aggregate dpsgd": "nb.clipped_grad",
    },
}


def missing(module: str, name: str) -> NoReturn:
    found = (use for names, use in _INSTEAD.get(module, {}).items() if name in names.split())
    hint = "".join(f"; use {use.format(name)}" for use in found)
    if not hint and module.startswith("nabla.optax"):
        hint = "; Nabla has only a part of Optax, which dir() lists"
    raise AttributeError(f"module {module!r} has no attribute {name!r}{hint}")

"""What to write in place of the names that people bring from JAX and PyTorch."""

from typing import NoReturn

_INSTEAD = {
    "nabla": {
        "lax": "nb.scan, nb.cond, nb.while_loop and nb.stop_gradient, at the top level",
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
        "init": "nn.initializers",
        "Parameter": "a tensor with requires_grad=True, or Module.register_parameter",
        "ModuleList ModuleDict ParameterList": "a plain list or dict",
        "MSELoss": "nn.functional.mse_loss",
        "CrossEntropyLoss": "nn.functional.cross_entropy",
        "BCEWithLogitsLoss": "nn.functional.binary_cross_entropy_with_logits",
        "dot_product_attention": "nn.functional.scaled_dot_product_attention, heads first",
        "BatchNorm1d BatchNorm2d": "nn.BatchNorm, with channels last",
        "MultiheadAttention": "nn.MultiHeadAttention",
        "Flatten": "x.flatten(1); nn.Sequential also takes functions",
    },
}


def missing(module: str, name: str) -> NoReturn:
    found = (use for names, use in _INSTEAD[module].items() if name in names.split())
    hint = "".join(f"; use {use.format(name)}" for use in found)
    raise AttributeError(f"module {module!r} has no attribute {name!r}{hint}")

"""The small namespace that the workloads are written in, once for each library.

What all three spell alike (operators, indexing, `reshape`, `swapaxes`, `sum`, `mean`) is not here.
Images are channels-last, and `conv2d` pads by half its filter. `gelu` is the form with `tanh`.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

Library = SimpleNamespace


def _take(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def nabla(backend: str | None) -> Library:
    """With no backend, functions run eagerly."""
    import nabla as nb

    return Library(
        **_take(nb, "grad vmap hessian jvp scan tree_map tree_leaves"),
        **_take(nb, "relu tanh sigmoid softplus sqrt exp log maximum where"),
        **_take(nb.linalg, "solve slogdet cholesky"),
        solve_lower=lambda a, b: nb.scipy.linalg.solve_triangular(a, b, lower=True),
        gelu=nb.nn.gelu,
        softmax=lambda x: nb.softmax(x, axis=-1),
        log_softmax=lambda x: nb.log_softmax(x, axis=-1),
        pick=lambda x, index: nb.take_along_axis(x, index[..., None], axis=-1),
        conv2d=lambda x, w, stride=1: nb.conv2d(x, w, stride=stride, padding=len(w) // 2),
        avg_pool=lambda x: nb.avg_pool2d(x, kernel_size=(2, 2)),
        max_pool=lambda x: nb.max_pool2d(x, kernel_size=(2, 2)),
        laplacian=lambda f: nb.laplacian(f),
        array=nb.asarray,
        compile=lambda f: nb.compile(f, backend=backend, fullgraph=True) if backend else f,
        finish=lambda result: result,
        version=nb.__version__,
    )


def jax(jit: bool) -> Library:
    import jax
    import jax.numpy as jnp

    def pool(x: Any, start: float, combine: Callable[..., Any]) -> Any:
        return jax.lax.reduce_window(x, start, combine, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    def array(x: np.ndarray) -> Any:
        if x.dtype == np.float64:
            jax.config.update("jax_enable_x64", True)
        return jnp.asarray(x).block_until_ready()

    layout = "NHWC", "HWIO", "NHWC"
    return Library(
        **_take(jax, "grad vmap hessian jvp"),
        **_take(jax.nn, "relu gelu sigmoid softplus softmax log_softmax"),
        **_take(jnp, "tanh sqrt exp log maximum where"),
        **_take(jnp.linalg, "solve slogdet cholesky"),
        solve_lower=lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True),
        scan=jax.lax.scan,
        tree_map=jax.tree.map,
        tree_leaves=jax.tree.leaves,
        pick=lambda x, index: jnp.take_along_axis(x, index[..., None], axis=-1),
        conv2d=lambda x, w, stride=1: jax.lax.conv_general_dilated(
            x, w, (stride, stride), [(len(w) // 2,) * 2] * 2, dimension_numbers=layout
        ),
        avg_pool=lambda x: pool(x, 0.0, jax.lax.add) / 4,
        max_pool=lambda x: pool(x, -np.inf, jax.lax.max),
        laplacian=lambda f: lambda x: jnp.trace(jax.hessian(f)(x)),
        array=array,
        compile=jax.jit if jit else lambda f: f,
        finish=jax.block_until_ready,
        version=jax.__version__,
    )


def torch(compiled: bool) -> Library:
    """PyTorch, through `torch.func`."""
    import torch
    from torch.nn import functional
    from torch.utils import _pytree

    def channels_first(f: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, *rest: f(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)

    def scan(step: Callable[..., Any], carry: Any, xs: Any) -> tuple[Any, None]:
        for x in xs:
            carry, _ = step(carry, x)
        return carry, None

    return Library(
        **_take(torch.func, "grad hessian jvp"),
        **_take(torch, "relu tanh sigmoid sqrt exp log where"),
        **_take(torch.linalg, "solve slogdet cholesky"),
        solve_lower=lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
        gelu=lambda x: functional.gelu(x, approximate="tanh"),
        softplus=functional.softplus,
        **_take(_pytree, "tree_map tree_leaves"),
        vmap=torch.func.vmap,
        scan=scan,
        maximum=torch.clamp_min,
        softmax=lambda x: torch.softmax(x, -1),
        log_softmax=lambda x: torch.log_softmax(x, -1),
        pick=lambda x, index: torch.gather(x, -1, index[..., None]),
        conv2d=channels_first(
            lambda x, w, stride=1: functional.conv2d(
                x, w.permute(3, 2, 0, 1), stride=stride, padding=len(w) // 2
            )
        ),
        avg_pool=channels_first(lambda x: functional.avg_pool2d(x, 2)),
        max_pool=channels_first(lambda x: functional.max_pool2d(x, 2)),
        laplacian=lambda f: lambda x: torch.func.hessian(f)(x).diagonal().sum(),
        array=torch.from_numpy,
        compile=torch.compile if compiled else lambda f: f,
        finish=lambda result: result,
        version=torch.__version__,
    )


CONTENDERS: dict[str, Callable[[], Library]] = {
    "jax": lambda: jax(jit=True),
    "default": lambda: nabla("auto"),
    "max": lambda: nabla("max"),
    "numpy": lambda: nabla("numpy"),
    "eager": lambda: nabla(None),
    "jax-eager": lambda: jax(jit=False),
    "torch": lambda: torch(compiled=False),
    "torch-compile": lambda: torch(compiled=True),
}

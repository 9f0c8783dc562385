"""What the package does with a name that it does not hold: imports it late, or gives a hint."""

import sys
from typing import Any

from .hints import hint
from .late import import_late

# Many programs use few of these, and importing them all would slow `import nabla`.
_LATE_MODULES = "experimental flatten_util lax nn optax parallel scipy testing tree tree_util"
_LATE_NAMES = {
    "checkpoints": "load_checkpoint save_checkpoint",
    "interop.jax": "from_jax jax_rule",
    "kernels.mojo": "BinaryOperation Operation UnaryOperation call_custom_kernel",
    "kernels.threads": """array1d array2d array3d array4d atomic_add atomic_max atomic_min kernel
        launch tid""",
    "derivatives.krylov": "Solution Spectrum conjugate_gradient lanczos",
    "derivatives.batches": "Batches",
    "derivatives.kronecker": "Kronecker kfac",
    "derivatives.probes": "Density Estimate hutchinson_trace spectral_density",
    "derivatives.statistics": """fisher_diagonal gauss_newton_diagonal gradient_dots ntk
        projected_grad""",
    "numpy": "fft gradient histogram mgrid ogrid piecewise polyfit r_ ravel_multi_index vectorize",
    "parallel": """DeviceMesh P PartitionSpec Sharded all_gather all_to_all axis_index axis_size
        load_sharded pmax pmean pmin ppermute process_count process_index psum reduce_scatter shard
        shard_map unshard""",
    "derivatives.curvature": """Curvature gauss_newton_operator gauss_newton_product
        hessian_operator hessian_product laplacian""",
    "compat.jax": """clear_caches default_backend device_count device_get device_put devices
        enable_x64 jacobian local_device_count local_devices make_jaxpr named_call named_scope
        remat""",
    "transforms.abstract": "ShapeDtypeStruct eval_shape linear_transpose typeof",
    "transforms.callbacks": "pure_callback",
    "privacy": "add_noise private_grad",
    "display.explanation": "explain",
    "interop.torch": "from_torch torch_rule",
    "transforms.export": "Exported export load",
    "transforms.compile.profile": "profile",
}


class _Hints:
    """`from nabla import x` hides a missing attribute's error, and tries to import `nabla.x`."""

    def find_spec(self, name: str, *search: Any) -> None:
        module, _, member = name.rpartition(".")
        if advice := hint(module, member):
            raise ImportError(f"cannot import name {member!r} from {module!r}{advice}")


def install() -> None:
    sys.meta_path.append(_Hints())
    import_late("nabla", _LATE_NAMES, _LATE_MODULES)

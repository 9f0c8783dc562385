"""Runs a function in JAX, for tests that take JAX's answer as the right one."""

import jax
import jax.experimental
import numpy as np
import pytest

# Each function runs once, so optimising it would only cost time.
_QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
# The last JAX for Python 3.10 has it only among the experiments.
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
converts = pytest.mark.skipif(
    not hasattr(jax, "enable_x64"), reason="nb.from_jax cannot read the JAX of Python 3.10"
)


def from_jax(function, *args, x64=True):
    """The result as NumPy arrays, from one `jax.jit`."""
    with enable_x64(x64):
        return jax.tree.map(np.asarray, jax.jit(function, compiler_options=_QUICK)(*args))

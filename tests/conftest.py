import gc
import os

# A test that does not name a backend must not start MAX in the background.
os.environ.setdefault("NABLA_BACKEND", "numpy")
# Test files run side by side, and idle BLAS threads spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")


def pytest_sessionstart():
    # By default a fifth of the time goes to looking for cycles, mostly among imported modules.
    gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()

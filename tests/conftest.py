import os

# A test that does not name a backend must not start MAX in the background.
os.environ.setdefault("NABLA_BACKEND", "numpy")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

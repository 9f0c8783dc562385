"""Nabla beside JAX and PyTorch on the same array code. Run `python -m benchmarks --help`."""

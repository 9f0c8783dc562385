"""What the transforms build: Jacobians, sparse matrices, curvature and per-example statistics."""

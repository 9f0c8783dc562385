"""Nested containers of tensors: flattening, paths, the roles of a module's leaves, and `ravel`."""

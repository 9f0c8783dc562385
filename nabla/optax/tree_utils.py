"""The functions of `nabla.optax.tree`, under Optax's longer names."""

from .tree import get as tree_get
from .tree import norm as tree_norm

__all__ = ["tree_get", "tree_l2_norm", "tree_norm"]

tree_l2_norm = tree_norm

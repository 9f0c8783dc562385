"""`Tensor`, a handle on a raw value, and all that a handle must know; its methods are in `ops/`."""

"""Lowering for the CPU: fused Mojo kernels and a schedule, run as one custom op of a graph."""

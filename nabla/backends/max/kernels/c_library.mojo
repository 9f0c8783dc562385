"""The C library's functions. A GPU has none, and takes `gpu/kernels/c_library.mojo` instead."""

from std.ffi import external_call
from std.math import sqrt  # for the formulas, since a GPU needs another


@inline(.always)
def call[name: StaticString](x: Float64) -> Float64:
    return external_call[name, Float64](x)


@inline(.always)
def call[name: StaticString](x: Float64, y: Float64) -> Float64:
    return external_call[name, Float64](x, y)

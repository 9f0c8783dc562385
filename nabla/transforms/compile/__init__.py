"""`compile`: tracing for a signature, noticing what has changed, and serving each call."""

from .function import CompilationStats, CompiledFunction, clear_caches, compile, disable_jit, jit

__all__ = ["CompilationStats", "CompiledFunction", "clear_caches", "compile", "disable_jit", "jit"]

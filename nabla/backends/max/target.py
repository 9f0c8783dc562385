"""What the generated code may assume about this machine. Nothing here imports MAX."""

from __future__ import annotations

import functools
import os
import platform
import subprocess
import sys

_MOST_THREADS = 16


@functools.cache
def processor() -> str:
    """The processor's name and features, since MAX compiles for exactly this one."""
    wanted = ("model name", "flags", "Features", "CPU implementer", "CPU part")
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    else:
        lines = []
        with open("/proc/cpuinfo") as file:
            while line := file.readline().strip():
                if line.startswith(wanted):
                    lines.append(line)
    return "\n".join([sys.platform, platform.machine(), *lines])


@functools.cache
def vector_bytes() -> int:
    features = processor().split()
    return 64 if "avx512f" in features else 32 if "avx" in features else 16


def vector_registers() -> int:
    return 16 if vector_bytes() == 32 else 32


def threads() -> int:
    """How many threads share a large kernel. The results do not depend on it."""
    if text := os.environ.get("NABLA_THREADS"):
        if not text.isdecimal() or not 1 <= int(text) <= 1024:
            raise ValueError(f"NABLA_THREADS must be a whole number from 1 to 1024, got {text!r}")
        return int(text)
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MOST_THREADS)

"""What the generated code may assume about this machine. Nothing here imports MAX."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_MOST_THREADS = 16
_AVX2 = "x86-64-v3"


@functools.cache
def chosen_cpu() -> str:
    """LLVM's name for the processor that the user asks to compile for, or "" for this one."""
    name = os.environ.get("NABLA_CPU", "")
    if name and (name != _AVX2 or "avx2" not in _features().split()):
        raise ValueError(f"NABLA_CPU can only be {_AVX2}, on a processor with AVX2; got {name!r}")
    return name


def processor() -> str:
    """The processor's name and features, since MAX compiles for exactly this one."""
    return f"{sys.platform} {_AVX2} avx" if chosen_cpu() else _features()


@functools.cache
def _features() -> str:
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
    return min(cores(), _MOST_THREADS)


@functools.cache
def cores() -> int:
    """How many this process can keep busy. A container's quota does not show in its affinity."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min([usable or 1, *map(math.floor, quotas(Path("/")))]), 1)


def quotas(root: Path) -> Iterator[float]:
    """The limits, in cores, on this process's control groups and on those above them."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controllers, and keeps both numbers in one file.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # no such group here, or "max"
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)

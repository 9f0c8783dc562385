"""A lowered Program, and its way through the cache to a function."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nabla.backends import cache
from nabla.backends.max import compiler, devices, runtime
from nabla.backends.max.cpu.schedule import Origin
from nabla.backends.max.gpu import lowering as gpu
from nabla.backends.max.sizes import binder
from nabla.backends.max.stages import Stage, Stages
from nabla.errors import BackendError
from nabla.ir import CPU, Device, Dim, Program, Raw, symbol


class Plan:
    """`key` names the artifact; Programs that need the same kernels share one."""

    def __init__(
        self, program: Program, accelerator: tuple[str, str] | None = None, timed: bool = False
    ) -> None:
        self._stages = Stages()
        self._stages.timed = [] if timed else None
        self._bind = binder(program.in_types)
        self._devices = tuple(gpu.accelerators(program))
        if self._devices:
            api, architecture = accelerator or devices.architecture(self._devices[0])
            self._stages.job.accelerator = api, architecture, self._devices[-1].id + 1
            self._run = self._on_gpu(program)
        else:
            self._run = self._stages.on_cpu(program)
        self.key: str = self._stages.job.key()
        self._unsaved: bytes | None = None

    def _on_gpu(self, program: Program) -> Stage:
        sizes = (n for t in program.in_types for n in t.shape if type(n) is Dim)
        symbols = [symbol(name) for name in sorted({name for n in sizes for name in n.symbols})]
        run = gpu.Lowering(self._stages, self._devices[0], symbols).program(program)
        homes = [t.device for t in program.out_types]

        def placed(x: Raw, device: Device) -> Raw:
            return np.array(devices.download(x)) if device == CPU else devices.moved(x, device)

        return lambda bindings, args: list(map(placed, run(bindings, args), homes))

    def read_clocks(self) -> list[tuple[Origin, float, int]]:
        """For a `timed` plan, each CPU kernel's seconds and runs since the last reading."""
        return [row for encoding in self._stages.timed or () for row in encoding.read_clocks()]

    def cached(self) -> bool:
        return not self._stages.job.graphs or cache.read(self.key) is not None

    def compile(self) -> None:
        """Puts the artifact in the disk cache, unless it is there."""
        if not self.cached():
            self.artifact()

    def artifact(self) -> bytes:
        """The machine code, compiled first if need be."""
        if found := self._unsaved or cache.read(self.key):
            return found
        with cache.lock(self.key):
            if found := cache.read(self.key):
                return found
            built = compiler.build(self._stages.job.describe())
            if not cache.write(self.key, built):
                self._unsaved = built
        return built

    def load(self, artifact: bytes | None = None) -> Callable[..., list[Raw]]:
        """The function from raw inputs to fresh raw outputs.

        An `artifact` that was saved with the same `key` is used in place of the cache's.
        """
        stages, run, bind = self._stages, self._run, self._bind
        for device in self._devices:
            devices.require(device)
        if stages.job.graphs and not stages.graphs:
            loaded = runtime.load(artifact or self.artifact(), self._devices)
            if set(loaded) != set(stages.job.graphs):
                raise BackendError("the artifact was compiled from another Program")
            stages.graphs.update(loaded)
        return lambda *args: run(bind(args), args)


def prepare(
    program: Program, accelerator: tuple[str, str] | None = None, timed: bool = False
) -> Plan:
    """Lowers a Program, without compiling it.

    `accelerator` is the API and architecture to compile for, such as `("cuda", "sm_90")`; by
    default they are those of the GPU that the Program names. Being `timed` does not change the key.
    """
    return Plan(program, accelerator, timed)

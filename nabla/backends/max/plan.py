"""A Program's way to a function: on the engine, or for a GPU through graphs of its own."""

from __future__ import annotations

import io
import math
import threading
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from nabla.backends import settings
from nabla.backends.max import compiler, devices, job, runtime
from nabla.backends.max.cpu import engine, specialiser
from nabla.backends.max.cpu.loops import Origin
from nabla.backends.max.cpu.runner import Runner
from nabla.backends.max.cpu.schedule import Call, Host
from nabla.backends.max.gpu import lowering as gpu
from nabla.backends.max.sizes import Bindings, binder
from nabla.backends.max.stages import Stage, Stages, on_host
from nabla.errors import BackendError
from nabla.ir import CPU, Device, Dim, Program, Raw, symbol
from nabla.passes.decay import flush_decayed
from nabla.passes.pairs import holds_complex, in_pairs

_one_at_a_time = threading.Lock()  # each compile takes gigabytes


class Plan:
    """Only a GPU's work and users' Mojo kernels need graphs, and so a compile, of their own."""

    def __init__(
        self, program: Program, accelerator: tuple[str, str] | None = None, timed: bool = False
    ) -> None:
        self._stages, self.bind = Stages(), binder(program.in_types)
        self._complex = program if holds_complex(program) else None
        if self._complex:
            program = in_pairs(program)
        self._bind_reals = binder(program.in_types) if self._complex else self.bind
        self._job, self._devices = self._stages.job, tuple(gpu.accelerators(program))
        sizes = (n for t in program.in_types for n in t.shape if type(n) is Dim)
        self._symbols = sorted({name for n in sizes for name in n.symbols})
        self._runner: Runner | None = None
        if self._devices:
            api, architecture = accelerator or devices.architecture(self._devices[0])
            self._job.accelerator = api, architecture, self._devices[-1].id + 1
            self._on_gpu = self._lower_for_gpu(program)
        else:
            calls = (e for e in program.walk() if e.primitive.user_kernel)
            kernels = {id(e): self._stages.user_kernel(e) for e in calls}
            self._runner = Runner(program, lambda e: kernels.get(id(e)) or on_host(e), timed)
        self._own_key = self._job.key() if self._job.graphs else None

    def _lower_for_gpu(self, program: Program) -> Stage:
        symbols = [*map(symbol, self._symbols)]
        lowering = gpu.Lowering(self._stages, self._devices[0], symbols)
        run = lowering.program(program)
        homes = [t.device for t in program.out_types]

        def placed(x: Raw, device: Device) -> Raw:
            return np.array(devices.download(x)) if device == CPU else devices.moved(x, device)

        return lambda bindings, args: list(map(placed, run(bindings, args), homes))

    @property
    def key(self) -> str:
        """Names what `bundle` holds. Programs that need only the engine share one."""
        return job.key_for(self._runner and engine.key(), self._own_key)

    def lacks_engine(self) -> bool:
        return self._runner is not None and not engine.is_built()

    def lacks_graphs(self) -> bool:
        return self._own_key is not None and compiler.stored(self._own_key) is None

    def graphs(self, seconds: float = math.inf) -> bytes:
        """The machine code of the Program's own graphs, compiled first if need be."""
        assert self._own_key
        make = lambda: compiler.build(self._job.describe(), seconds=seconds)
        return compiler.obtain(self._own_key, make)

    def start_compiling(self) -> Callable[[float | None], bool]:
        """Compiles the graphs in the background.

        The result says whether that has ended by a deadline, and raises if it has failed.
        """
        seconds = settings.compile_timeout()

        def work() -> bytes:
            with _one_at_a_time:
                return self.graphs(seconds)

        def has_ended(deadline: float | None) -> bool:
            runtime.refuse_orphan()  # which has no thread to end the compile
            return compiler.ends_by(future, deadline) and bool(future.result())

        future = compiler.in_background(work)
        return has_ended

    def load(self) -> Callable[..., list[Raw]]:
        """The function from raw inputs to fresh raw outputs."""
        run = self._load_reals()
        if not self._complex:
            return run
        dtypes = [t.dtype for t in self._complex.out_types]
        return lambda *args: [*map(devices.from_pairs, run(*map(devices.as_pairs, args)), dtypes)]

    def _load_reals(self) -> Callable[..., list[Raw]]:
        for device in self._devices:
            devices.require(device)
        if self._own_key and not self._stages.graphs:
            loaded = runtime.load(self.graphs(), self._devices)
            if set(loaded) != set(self._job.graphs):
                raise BackendError("the artifact was compiled from another Program")
            self._stages.graphs.update(loaded)
        if not (runner := self._runner):
            return lambda *args: self._on_gpu(self._bind_reals(args), args)
        if not self._symbols:
            return runner.sized().run
        engine.load()

        def run(*args: Raw) -> list[Raw]:
            return runner.sized(*self._bind_reals(args).items()).run(*args)

        return run

    def loops(self, sizes: Iterable[Bindings] = ()) -> Counter[specialiser.Cell]:
        """The fused loops of calls with these sizes and with recent ones, and their waste."""
        found: Counter[specialiser.Cell] = Counter()
        if self._runner:
            for bindings in sizes if self._symbols else [{}]:
                self._runner.sized(*sorted(bindings.items()))
            for encoding in list(self._runner.encodings):
                found |= encoding.loops
        return found

    def specialise(self, sizes: Iterable[Bindings] = (), deadline: float | None = None) -> bool:
        """Compiles the loops where the time goes, and says whether that ended in time."""
        return specialiser.wait(self.loops(sizes), deadline)

    def memory(self) -> tuple[int, list[Origin]]:
        """For a Program on the CPU with no dynamic size: its workspace, and what is written."""
        assert self._runner
        sized = self._runner.sized()
        return sized.size, [x.origin for x in sized.schedule.steps if isinstance(x, (Call, Host))]

    def read_clocks(self) -> list[tuple[Origin, float, int]]:
        """For a `timed` plan, each CPU kernel's seconds and runs since the last reading."""
        encodings = list(self._runner.encodings) if self._runner else []
        return [row for encoding in encodings for row in encoding.read_clocks()]

    def bundle(self, bindings: Bindings) -> bytes:
        """All the machine code that calls with these sizes need, for `adopt` in another process."""
        members = {self._own_key: self.graphs()} if self._own_key else {}
        if self._runner:
            members[engine.key()] = engine.build().result()
            self.specialise([bindings])
            libraries = {cell.library for cell in self.loops([bindings])}
            members |= {f"{x.key}.so": x.code for x in libraries if x}
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, code in sorted(members.items()):
                archive.writestr(zipfile.ZipInfo(name), code, zipfile.ZIP_DEFLATED)
        return file.getvalue()

    def adopt(self, bundle: bytes) -> None:
        """Lets this process use a bundle that was saved with the same `key`."""
        with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
            for name in archive.namelist():
                if name.endswith(".so"):
                    specialiser.adopt(archive.read(name))
                else:
                    compiler.held[name] = archive.read(name)


def prepare(
    program: Program,
    accelerator: tuple[str, str] | None = None,
    timed: bool = False,
    exact: bool = True,
) -> Plan:
    """Plans a Program, without compiling it.

    `accelerator` is the API and architecture to compile for, such as `("cuda", "sm_90")`; by
    default they are those of the GPU that the Program names. Unless it is to be `exact`, it gets
    the rewrites that pay only where elementwise operations are fused.
    """
    return Plan(program if exact else flush_decayed(program), accelerator, timed)

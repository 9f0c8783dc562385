"""Runs the workloads on Nabla and its peers, and reports time and memory.

One change, quickly:  python -m benchmarks wide tall -c jax default
docs/performance.md has the commands for its figures.
"""

import argparse
import functools
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import clipping, curvature, jobs, machine, products, report
from .libraries import CONTENDERS
from .runner import Results, measure
from .workloads import WORKLOADS

FORMAT = 1
ROOT = Path(__file__).parent.parent
RESULTS, PAGE = ROOT / "benchmarks" / "results.json", ROOT / "docs" / "performance.md"
GROWTH = 10
SUITES: dict[str, Any] = {
    "curvature": functools.partial(curvature.measure, ["default", "numpy"]),
    "products": products.measure,
}
# XLA's own limit does not reach YNNPACK, which does its products; without that, oneDNN does them.
AVX2 = {
    "NABLA_CPU": "x86-64-v3",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    option, everyone = parser.add_argument, list(CONTENDERS)
    names: dict[str, Any] = {"choices": everyone, "metavar": "NAME"}
    option("workloads", nargs="*", help=f"by default all: {', '.join(WORKLOADS)}")
    option("-c", "--contenders", nargs="+", default=["jax", "default", "numpy"], **names,
           help=f"of {', '.join(everyone)}; by default jax, default and numpy")  # fmt: skip
    option("--grow", nargs="*", default=[], **names,
           help="who also runs at ten times the size")  # fmt: skip
    option("--rounds", type=int, default=5, help="timed rounds for each contender (5)")
    option("--seconds", type=float, default=0.12, help="the length of a round (0.12)")
    option("--scale", type=float, default=1, help="multiplies the size of each workload (1)")
    option("--jobs", nargs="?", type=float, const=10, metavar="SECONDS",
           help="time whole training jobs instead, which take jax.jit this long (10)")  # fmt: skip
    option("--clipping", nargs="*", choices=clipping.MODELS, metavar="MODEL",
           help=f"time clipping beside Opacus instead: {', '.join(clipping.MODELS)}")  # fmt: skip
    option("--curvature", action="store_true", help="time the tangent kernel and K-FAC instead")
    option("--products", action="store_true", help="time large products beside OpenBLAS instead")
    option("--cold", action="store_true", help="with --jobs, also start with no engine")
    option("--avx2", action="store_true", help="hold Nabla and its peer to AVX2")
    option("--warm", action="store_true", help="only time a build of MAX's engine")
    option("--json", type=Path, help="merge the results into this file")
    option("--publish", action="store_true",
           help="merge into benchmarks/results.json, and update docs/performance.md")  # fmt: skip
    option("--report", action="store_true", help="measure nothing, and report what is stored")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if not min(options.rounds, options.seconds, options.scale, options.jobs or 1) > 0:
        parser.error("--rounds, --seconds, --scale and --jobs must be positive")
    if options.json is None and (options.publish or options.warm or options.report):
        options.json = RESULTS
    options.contenders = [name for name in everyone if name in options.contenders]
    if options.avx2:
        os.environ.update(AVX2)
        options.contenders = ["jax", "default"]
    return options


def load(path: Path | None, scale: float) -> dict[str, Any]:
    if path is None or not path.exists():
        return {"format": FORMAT, "scale": scale, "versions": {}, "workloads": {}}
    try:
        data = json.loads(path.read_text())
    except ValueError:
        data = None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        sys.exit(f"{path} does not hold benchmark results of format {FORMAT}; name another file")
    if data["scale"] != scale:
        sys.exit(f"{path} holds results at scale {data['scale']}, not {scale}; name another file")
    return data


def run(name: str, options: argparse.Namespace) -> Results:
    results = measure(name, options.contenders, options.scale, options.rounds, options.seconds)
    timed = [contender for contender, result in results.items() if "steady_s" in result]
    for contender in timed if "jax" in timed else []:
        results[contender]["jax_s"] = results["jax"]["steady_s"]
    growing, rounds = [c for c in timed if c in options.grow], min(options.rounds, 3)
    larger = measure(name, growing, options.scale * GROWTH, rounds, options.seconds)
    for contender, large in larger.items():
        results[contender]["large"] = large
        if "steady_s" in large:
            results[contender]["growth"] = large["steady_s"] / results[contender]["steady_s"]
    return results


def measure_job(name: str, options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    job = jobs.measure(name, options.scale, options.jobs, options.rounds, options.cold)
    return {"job": job}, f"{jobs.speedup(job, 'default'):.2f} times the speed of jax.jit"


def measure_steady(name: str, options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    results = run(name, options)
    entry: dict[str, Any] = {
        "contenders": {"avx2": results["default"]} if options.avx2 else results
    }
    if any("steady_s" in results.get(c, ()) for c in ("default", "max", "numpy")):
        entry["work"] = machine.work(name, options.scale)
    times = (f"{c} {report.duration(r['steady_s'])}" for c, r in results.items() if "steady_s" in r)
    return entry, ", ".join(times)


def main(argv: Sequence[str] | None = None) -> int:
    options, failures = parse(argv), []
    data = load(options.json, options.scale)

    def merge(
        measured: dict[str, Any], name: str = "", entry: dict[str, Any] | None = None
    ) -> None:
        nonlocal data
        # Read again, since another run may have added to the file meanwhile.
        data = (load(options.json, options.scale) if options.json else data) | measured
        if entry:
            old = data["workloads"].get(name, {"contenders": {}})
            results = old["contenders"] | entry.get("contenders", {})
            data["workloads"][name] = old | entry | {"contenders": results}
            for contender, result in results.items():
                if "version" in result:
                    library = {"jax": "JAX", "torch": "PyTorch"}.get(contender.split("-")[0])
                    data["versions"][library or "Nabla"] = result.pop("version")
        if options.json:
            options.json.write_text(json.dumps(data, indent=1) + "\n")

    if options.warm:
        merge({"engine": jobs.engine_build()})
        return 0
    every = [name for name in WORKLOADS if not options.jobs or WORKLOADS[name].kind == "training"]
    is_known = options.report or (options.avx2 and "machine" in data)
    measured = {} if is_known else {"machine": machine.describe()}
    if options.clipping is not None and not options.report:
        every, sizes = [], (options.scale, options.rounds, options.seconds)
        for name in options.clipping or clipping.MODELS:
            entry = clipping.measure(name, *sizes)
            results = entry["contenders"].items()
            failures += [f"{name} on {c}: {r['error']}" for c, r in results if "error" in r]
            merge(measured | {"clipping": data.get("clipping", {}) | {name: entry}})
    for suite in [] if options.report else filter(vars(options).get, SUITES):
        every, cases = [], SUITES[suite](options.scale, options.rounds, options.seconds)
        for name, results in cases.items():
            failures += [f"{name} on {c}: {r['error']}" for c, r in results.items() if "error" in r]
        merge(measured | {suite + "-avx2" * options.avx2: cases})
    for name in [] if options.report else options.workloads or every:
        entry, summary = (measure_job if options.jobs else measure_steady)(name, options)
        for contender, result in entry.get("contenders", {}).items():
            errors = (r["error"] for r in (result, result.get("large", {})) if "error" in r)
            failures += [f"{name} on {contender}: {error}" for error in errors]
        print(f"{name}: {summary}", file=sys.stderr)
        merge(measured, name, entry)
    if "machine" not in data:
        sys.exit(f"{options.json} holds no timings yet")
    print(report.tables(data))
    if options.publish:
        report.publish(data, PAGE)
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    # Exiting in good order ends the contenders, which notice nothing while they are stopped.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    sys.exit(main())

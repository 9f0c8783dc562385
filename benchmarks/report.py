"""The results as Markdown tables and an SVG chart."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from . import jobs
from .workloads import WORKLOADS

BEGIN, END = "<!-- benchmarks: begin -->", "<!-- benchmarks: end -->"
TITLES = {
    "jax": "`jax.jit`",
    "default": "Default",
    "avx2": "Default, on AVX2",
    "max": "MAX",
    "numpy": "NumPy tier",
    "eager": "Eager",
    "jax-eager": "JAX eager",
    "torch": "PyTorch",
    "torch-compile": "`torch.compile`",
}
COLOURS = {"default": "#0072b2", "avx2": "#e69f00", "numpy": "#009e73"}

Json = dict[str, Any]
Cell = Callable[[Json, Json], str | None]  # (one contender's result, its workload's entry)


def duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{_number(seconds * factor)} {unit}"


def _number(x: float) -> str:
    return f"{x:.0f}" if x >= 10 else f"{x:.1f}" if x >= 3 else f"{x:.2f}"


def speedup(entry: Json, contender: str) -> float | None:
    """How many times faster than `jax.jit`, by the time that it took in the same run."""
    result = entry["contenders"].get(contender, {})
    return result["jax_s"] / result["steady_s"] if "jax_s" in result else None


def _steady(result: Json, _: Json) -> str:
    rounds, middle = result["rounds_s"], result["steady_s"]
    served = {"max": " (MAX)", "numpy": " (NumPy)"}.get(result.get("backend", ""), "")
    spread = f" ±{50 * (max(rounds) - min(rounds)) / middle:.0f}%" if rounds[1:] else ""
    return duration(middle) + spread + served


def _share(machine: Json) -> Cell:
    def cell(result: Json, entry: Json) -> str | None:
        if not (work := entry.get("work")):
            return None
        least, bound = max(
            (work["flops"] / machine["flops_per_s"][work["dtype"]], "matmul"),
            (work["bytes"] / machine["bytes_per_s"], "memory"),
        )
        return f"{100 * least / result['steady_s']:.0f}% {bound}"

    return cell


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def _entries(data: Json) -> dict[str, Json]:
    return {name: data["workloads"][name] for name in WORKLOADS if name in data["workloads"]}


def _by_contender(data: Json, cell: Cell) -> str:
    """A row for each workload, and a column for each contender that has a figure."""

    def text(entry: Json, contender: str) -> str | None:
        result = entry["contenders"].get(contender)
        return "failed" if result and "error" in result else result and cell(result, entry)

    cells = {name: {c: text(e, c) for c in TITLES} for name, e in _entries(data).items()}
    columns = [c for c in TITLES if any(row[c] for row in cells.values())]
    rows = [[f"`{name}`", *(row[c] or "" for c in columns)] for name, row in cells.items()]
    return _table(["Workload", *(TITLES[c] for c in columns)], rows) if columns else ""


def _training_mean(data: Json, contender: str) -> str:
    names = [name for name, workload in WORKLOADS.items() if workload.kind == "training"]
    ratios = [speedup(data["workloads"].get(n, {"contenders": {}}), contender) or 0 for n in names]
    return _number(statistics.geometric_mean(ratios)) if all(ratios) else ""


def _clipping(data: Json) -> str:
    def ratio(contender: str) -> str | None:
        clipped, plain = (
            data["workloads"].get(name, {}).get("contenders", {}).get(contender, {}).get("steady_s")
            for name in ("clipped", "unclipped")
        )
        return _number(clipped / plain) if clipped and plain else None

    ratios = {TITLES[c]: text for c in TITLES if (text := ratio(c))}
    return _table(["", *ratios], [["`clipped` / `unclipped`", *ratios.values()]]) if ratios else ""


def _curvature(data: Json) -> str:
    times = {
        case: {name: result.get("steady_s") for name, result in results.items()}
        for case, results in data.get("curvature", {}).items()
    }
    if not times:
        return ""
    kernel, gradient = times.pop("kernel"), times.pop("gradient")
    ratio = lambda a, b: _number(a / b) if a and b else "failed"
    title = "The tangent kernel, times faster than contracting Jacobians under `jax.jit`"
    rows = [[title, *(ratio(kernel["jax"], kernel[c]) for c in gradient)]]
    for case, own in times.items():
        rows.append(
            [f"{case}, time over a gradient's", *(ratio(own[c], gradient[c]) for c in gradient)]
        )
    return _table(["", *(TITLES[c] for c in gradient)], rows)


def _beside_opacus(data: Json) -> str:
    rows = []
    for name, entry in data.get("clipping", {}).items():
        times = [entry["contenders"].get(c, {}).get("steady_s") for c in ("torch", "default")]
        speed = [*map(duration, times), _number(times[0] / times[1])] if all(times) else [""] * 3
        clipped, plain = entry["clipped_mb"], entry["gradient_mb"]
        rows.append([f"`{name}`", *speed, *map(_number, (clipped, plain, clipped / plain))])
    header = "Model|Opacus|Nabla|Times faster|Clipping, MB|Ordinary gradient, MB|Times the memory"
    return _table(header.split("|"), rows) if rows else ""


def _jobs(data: Json) -> str:
    found = {name: entry["job"] for name, entry in _entries(data).items() if "job" in entry}
    rows = []
    for name, job in found.items():
        times = (duration(statistics.median(job["runs_s"][start])) for start in ("jax", "default"))
        cold = _number(jobs.speedup(job, "no-engine")) if job["runs_s"]["no-engine"] else ""
        rows.append(
            [f"`{name}`", f"{job['steps']:,}", *times, _number(jobs.speedup(job, "default")), cold]
        )
    if not rows:
        return ""
    means = [
        _number(statistics.geometric_mean(jobs.speedup(job, start) for job in found.values()))
        if all(job["runs_s"][start] for job in found.values())
        else ""
        for start in ("default", "no-engine")
    ]
    header = "Workload|Steps|`jax.jit`|Nabla|Times faster|With no engine yet"
    return _table(header.split("|"), [*rows, ["Geometric mean", "", "", "", *means]])


def _overview(data: Json) -> str:
    """Speed, latency and memory beside `jax.jit`'s, with a row for each workload."""
    ours, rows = ("default", "avx2", "numpy"), []
    for name, entry in _entries(data).items():

        def pair(
            key: str, show: Callable[[float], str], results: Json = entry["contenders"]
        ) -> str:
            values = [results.get(c, {}).get(key) for c in ("default", "jax")]
            return " / ".join(map(show, values)) if all(values) else ""

        ratios = (_number(r) if (r := speedup(entry, c)) else "" for c in ours)
        cells = pair("steady_s", duration), pair("first_s", duration), pair("process_mb", _number)
        rows.append([f"`{name}`", *ratios, *cells])
    rows.append(["Training, geometric mean", *(_training_mean(data, c) for c in ours), "", "", ""])
    header = "Workload|Times faster|Both on AVX2|NumPy tier|A call|First result|Process's peak, MB"
    return _table(header.split("|"), rows)


def _beside_torch(data: Json) -> str:
    rows = []
    for name, entry in _entries(data).items():
        times = [
            entry["contenders"].get(c, {}).get("steady_s") for c in ("torch-compile", "default")
        ]
        if all(times):
            rows.append([f"`{name}`", *map(duration, times), _number(times[0] / times[1])])
    return _table(["Workload", "`torch.compile`", "Nabla", "Times faster"], rows) if rows else ""


def _products(data: Json) -> str:
    def ratio(results: Json) -> str:
        blas, ours = (results.get(c, {}).get("steady_s") for c in ("eager", "max"))
        return _number(blas / ours) if blas and ours else ""

    own, narrow = data.get("products", {}), data.get("products-avx2", {})
    rows = [[k, ratio(own.get(k, {})), ratio(narrow.get(k, {}))] for k in own | narrow]
    return _table(["Rows, columns and depth", "Times faster", "Both on AVX2"], rows) if rows else ""


def _compiles(data: Json) -> str:
    costs = {"The engine, once": data.get("engine")} | {
        f"`{name}`": entry["contenders"].get("max", {}).get("compile")
        for name, entry in _entries(data).items()
    }
    rows = [[k, duration(c["seconds"]), f"{c['peak_mb']:.0f}"] for k, c in costs.items() if c]
    return _table(["What", "Time", "Peak memory, MB"], rows) if rows else ""


def _published(data: Json) -> dict[str, str]:
    return {
        "Whole jobs, from the first call to the last result": _jobs(data),
        "The steady state beside `jax.jit`; a pair of figures is Nabla's and JAX's": _overview(
            data
        ),
        "Beside `torch.compile`": _beside_torch(data),
        "Clipping, beside Opacus's ghost clipping and an ordinary gradient": _beside_opacus(data),
        "Curvature of a 784-256-256-10 MLP on 128 examples": _curvature(data),
        "Matrix products, beside OpenBLAS": _products(data),
    }


def _details(data: Json) -> dict[str, str]:
    def optional(key: str, show: Callable[[float], str]) -> Cell:
        return lambda result, _: None if result.get(key) is None else show(result[key])

    machine = data["machine"]
    return {
        "Steady state: the median round, ± half the range": _by_contender(data, _steady),
        "Clipping, as a multiple of an ordinary gradient's time": _clipping(data),
        "First result, with the engine built and nothing else cached": _by_contender(
            data, optional("first_s", duration)
        ),
        "Peak memory in MB: the growth of the resident set from before the first call": (
            _by_contender(data, optional("peak_mb", lambda mb: f"{mb:.0f}"))
        ),
        "The compilers: building the engine, and `wait()` for a workload's loops": _compiles(data),
        "Time at ten times the size, as a multiple": _by_contender(
            data, optional("growth", _number)
        ),
        "Share of the peak: the contractions of Nabla's Program, or arguments and results": (
            _by_contender(data, _share(machine))
        ),
    }


def tables(data: Json, details: bool = True) -> str:
    machine, sections = data["machine"], _published(data) | (_details(data) if details else {})
    versions = ", ".join(f"{name} {version}" for name, version in sorted(data["versions"].items()))
    heading = (
        f"Measured on {machine['cores']} cores of {machine['processor']} ({versions}). Its peaks: "
        f"{machine['flops_per_s']['float32'] / 1e9:.0f} GFLOP/s for a float32 matmul, and "
        f"{machine['bytes_per_s'] / 1e9:.0f} GB/s for a copy."
    )
    return "\n\n".join(
        [heading, *(f"**{k}**\n\n{table}" for k, table in sections.items() if table)]
    )


def chart(data: Json) -> str:
    """Bars of the speed over `jax.jit`'s, on a logarithmic axis."""
    ratios = {
        name: {c: ratio for c in COLOURS if (ratio := speedup(entry, c))}
        for name, entry in _entries(data).items()
    }
    ratios = {name: row for name, row in ratios.items() if row}
    powers = [math.log2(r) for row in ratios.values() for r in row.values()]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    width, left, right, top, bar, pitch = 760, 170, 720, 56, 10, 40
    bottom = top + pitch * len(ratios)
    place = lambda power: left + (right - left) * (power - low) / (high - low)

    def text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
        position = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}"'
        return f"<text {position}>{escape(words)}</text>"

    def box(x: float, y: float, across: float, down: float, colour: str) -> str:
        return f'<rect x="{x:.1f}" y="{y}" width="{across:.1f}" height="{down}" fill="{colour}"/>'

    parts = [box(0, 0, width, bottom + 28, "white")]
    parts.append(text(12, 22, "Times faster than jax.jit, in the steady state", size=15))
    for i, (contender, colour) in enumerate(COLOURS.items()):
        x = left + 130 * i
        parts += [box(x, 34, bar, bar, colour), text(x + 15, 43, TITLES[contender])]
    for power in range(low, high + 1):
        parts.append(box(place(power), top - 4, 1, bottom - top, "#ddd" if power else "#333"))
        label = str(2**power) if power >= 0 else f"1/{2**-power}"
        parts.append(text(place(power), bottom + 14, label, "middle"))
    for i, (name, row) in enumerate(ratios.items()):
        parts.append(text(12, top + pitch * i + 19, name))
        for contender, ratio in row.items():
            y, end = top + pitch * i + bar * [*COLOURS].index(contender), place(math.log2(ratio))
            parts.append(box(min(end, place(0)), y, abs(end - place(0)), 9, COLOURS[contender]))
            side, anchor = (4, "start") if ratio >= 1 else (-4, "end")
            parts.append(text(end + side, y + 8, _number(ratio), anchor, 9))
    opening = f'viewBox="0 0 {width} {bottom + 28}" font-family="sans-serif" role="img"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {opening}>', *parts, "</svg>\n"])


def publish(data: Json, page: Path) -> None:
    """Writes the chart beside the page, and the tables between its markers, or else at its end."""
    old = page.read_text("utf-8") if page.exists() else "# Performance\n"
    if BEGIN not in old and END not in old:
        old += f"\n{BEGIN}\n{END}\n"
    if old.count(BEGIN) != 1 or old.count(END) != 1 or old.index(END) < old.index(BEGIN):
        raise ValueError(f"{page} must have {BEGIN} once, and then {END} once")
    picture = page.with_suffix(".svg")
    picture.write_text(chart(data), "utf-8")
    figures = tables(data, details=False)
    middle = f"{BEGIN}\n\n![Times faster than jax.jit]({picture.name})\n\n{figures}\n\n"
    page.write_text(old[: old.index(BEGIN)] + middle + old[old.index(END) :], "utf-8")

"""Reading the records of races: the machine, the ratios, a table and a picture."""

import importlib.metadata
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import threadpoolctl

from eigenfit._engine.backend import HOST, Backend

from .timing import OURS

Record: TypeAlias = dict[str, Any]

PACKAGES = (
    *("eigenfit", "numpy", "scipy", "jax", "torch"),
    *("cupy", "cupy-cuda12x", "cupy-cuda13x", "cuml", "cuml-cu12", "cuml-cu13"),
)
STYLES = {OURS: "o-", "eigsh": "x:", "tuned eigsh": "+-."}


def _processor() -> str:
    # On Linux, `platform` gives only the architecture.
    text = Path("/proc/cpuinfo").read_text("utf-8") if platform.system() == "Linux" else ""
    name = re.search(r"model name\s*: (.+)", text)
    return name[1] if name else platform.processor() or platform.machine()


def machine(backends: Iterable[Backend], packages: Sequence[str] = PACKAGES) -> Record:
    found = importlib.metadata.distributions()
    installed = {d.name.lower().replace("_", "-"): d.version for d in found if d.name}
    devices = [backend for backend in backends if backend.accelerator]
    gpus = sorted({backend.device_name for backend in devices})
    return {
        "hardware": ", ".join([*gpus, f"{_processor()} with {os.cpu_count()} cores"]),
        "python_version": platform.python_version(),
        "versions": {name: installed[name] for name in packages if name in installed},
        "kernels": HOST.kernels,
        "gpu_kernels": {backend.name: backend.kernels for backend in devices},
        "blas": [
            {
                key: pool.get(key)
                for key in ("internal_api", "version", "architecture", "num_threads")
            }
            for pool in threadpoolctl.threadpool_info()
            if pool["user_api"] == "blas"
        ],
    }


def seconds(value: float) -> str:
    return f"{value:.3g} s" if value >= 0.9995 else f"{1000 * value:.3g} ms"


def relative(speedup: float) -> str:
    times = f"{float(f'{max(speedup, 1 / speedup):.3g}'):g}×"
    return f"{times} as fast" if speedup >= 1 else f"{times} as slow"


def title(record: Record) -> str:
    size = f", {record['variables']:,} variables" if record["variables"] else ""
    return f"{record['work']}{size}"


def speedup_over(record: Record, names: Iterable[str]) -> tuple[str, float] | None:
    """The fastest of the named peers that were right, and eigenfit's speed relative to it."""
    everyone = record["contestants"]
    times = {n: everyone[n]["median"] for n in names if n in everyone and not everyone[n]["wrong"]}
    best = min(times, key=times.__getitem__, default=None)
    return None if best is None else (best, times[best] / everyone[OURS]["median"])


def best_peer(record: Record) -> tuple[str, float] | None:
    """Among those that answer the same question."""
    everyone = record["contestants"].items()
    return speedup_over(record, [n for n, c in everyone if n != OURS and c["error"] is not None])


def _outcome(name: str, peer: Record, record: Record) -> str:
    if peer["wrong"] or record["quick"]:
        # A quick race times the peers' first calls, which may compile, and so has no ratios.
        return f"{name} is {'wrong' if peer['wrong'] else 'right'}" * (peer["error"] is not None)
    speedup = peer["median"] / record["contestants"][OURS]["median"]
    winner, loser = (OURS, name) if speedup >= 1 else (name, OURS)
    return f"{winner} is {relative(max(speedup, 1 / speedup))} as {loser}"


def comparison(record: Record) -> str:
    peers = record["contestants"].items()
    parts = [_outcome(name, peer, record) for name, peer in peers if name != OURS]
    notes = [f"{name}: {note}" for name, note in record["notes"].items()]
    return "; ".join(filter(None, parts + notes))


def backend_title(record: Record) -> str:
    return f"{record['backend']}{', jitted' if record.get('is_jitted') else ''}"


def table(records: Sequence[Record], hardware: str) -> str:
    rows = [["work", "backend", "time", "error", "peers"]]
    for record in records:
        ours = record["contestants"][OURS]
        lane = f"{backend_title(record)} {record['dtype']}"
        error = f"{ours['error']:.0e}" + " WRONG" * ours["wrong"]
        rows.append([title(record), lane, seconds(ours["median"]), error, comparison(record)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([f"eigenfit on {hardware}{caveat(records)}", "", *lines])


def caveat(records: Sequence[Record]) -> str:
    return " (quick mode: the times mean little)" * any(record["quick"] for record in records)


def draw_scaling(records: Sequence[Record], hardware: str, path: Path) -> bool:
    """A panel for each series and float type. False if there is no series to draw."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    records = [record for record in records if record["variables"]]
    curves: dict[tuple[str, ...], list[tuple[int, float]]] = defaultdict(list)
    for record in records:
        for name, contestant in record["contestants"].items():
            key = record["dtype"], record["work"], backend_title(record), name
            curves[key] += [(record["variables"], contestant["median"])] * (not contestant["wrong"])
    if not curves:
        return False
    dtypes, works, backends, names = ([*dict.fromkeys(keys)] for keys in zip(*curves, strict=True))
    across = min(len(works), 3)
    sizes = sorted({record["variables"] for record in records})
    down = -(-len(works) // across)
    figure = Figure(
        figsize=(max(4 * across, 8), 2.9 * down * len(dtypes) + 1), layout="constrained"
    )
    grid = figure.subplots(down * len(dtypes), across, squeeze=False, sharex=True, sharey=True)
    panels = grid.reshape(len(dtypes), -1)
    for (dtype, work, backend, name), points in curves.items():
        ax = panels[dtypes.index(dtype), works.index(work)]
        points.sort()
        style = STYLES.get(name, "x--")
        ax.loglog(
            [p[0] for p in points], [p[1] for p in points], style, c=f"C{backends.index(backend)}"
        )
        ax.set_title(f"{work}, {dtype}", fontsize="small")
    for ax in grid.flat:
        ax.set_xticks(sizes, map(str, sizes))
        ax.set_xticks([], minor=True)
        ax.set(xlabel="variables", ylabel="seconds", visible=ax.has_data())
        ax.label_outer()
        ax.grid(alpha=0.3)
    keys = {name: Line2D([], [], c=f"C{i}", lw=4) for i, name in enumerate(backends)}
    for style in dict.fromkeys(STYLES.get(name, "x--") for name in names):
        label = " or ".join(name for name in names if STYLES.get(name, "x--") == style)
        keys[label] = grid[0, 0].plot([], [], style, c="black")[0]
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(hardware + caveat(records), parse_math=False)
    figure.savefig(path, dpi=110)
    return True

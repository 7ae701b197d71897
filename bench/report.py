"""Draw the tables and plots of docs/performance.md from the benchmarks' JSON.

Usage: python -m bench.report [JSON ...]; by default, every file in bench/results.
"""

import json
import math
import re
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

from eigenfit._bench.results import (
    backend_title,
    best_peer,
    caveat,
    draw_scaling,
    relative,
    seconds,
    speedup_over,
    title,
)
from eigenfit._bench.timing import OURS

from .everyday import report as everyday

ROOT = Path(__file__).parents[1]
RESULTS = sorted(ROOT.glob("bench/results/*.json"))
EVERYDAY = ROOT / "bench/results/everyday/cpu.json"
# Each table of the page, and the benchmark files that it draws on.
TOPICS = {
    "Tall data and batches": ("tall",),
    "Options, formulas and effects": ("options", "models", "windows"),
    "Calibration, genes and cells": ("calibration", "analyses", "cells"),
    "Files, streams and clusters": ("large_data",),
    "A few components of a large matrix": ("top_k",),
    "Compiling and gradients": ("traced",),
    "Covariance matrices of Spellman's size": ("scaling",),
}
SPELLMAN_GENES = 4381
MARKER = "<!-- Everything below is written by `python -m bench.report`. -->"


def entry(contestant):
    error = "" if contestant["error"] is None else f" ({contestant['error']:.1e})"
    error = error.replace("(0.0e+00)", "(0)") + " **wrong**" * contestant["wrong"]
    return seconds(contestant["median"]) + error


def verdicts(info):
    for target in info.get("targets", ()):
        if found := speedup_over(info, target["peers"]):
            peer, speedup = found
            verdict = "met" if speedup >= target["speedup"] else "missed"
            yield peer, relative(target["speedup"]), relative(speedup), verdict


def describe(info):
    """One line of progress."""
    parts = [f"{name} {entry(c)}" for name, c in info["contestants"].items()]
    parts += [f"[{peer}: {measured}, {verdict}]" for peer, _, measured, verdict in verdicts(info)]
    if best := best_peer(info):
        parts.append(f"[best peer, {best[0]}: {relative(best[1])}]")
    return "; ".join(parts + [f"{name} {value}" for name, value in info["notes"].items()])


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def outcome(info):
    ours = seconds(info["contestants"][OURS]["median"])
    if not (best := best_peer(info)):
        return ours
    peer, speedup = best
    return f"{ours}: {versus(speedup, peer)}"


def versus(speedup, peer):
    words = f"{relative(speedup)} as {peer}"
    return words if speedup >= 1 else f"**{words}**"


def topic_table(races):
    """A column for each backend, in float64 unless the race has only float32."""
    cells = defaultdict(dict)
    for info in sorted(races, key=lambda info: info["dtype"] == "float64"):
        cells[title(info)][backend_title(info)] = info
    backends = sorted({*map(backend_title, races)}, key=lambda name: (name != "numpy", name))
    rows = []
    for name in dict.fromkeys(map(title, races)):
        is_single = all(info["dtype"] == "float32" for info in cells[name].values())
        outcomes = (outcome(cells[name][b]) if b in cells[name] else "" for b in backends)
        rows.append([name + ", float32" * is_single, *outcomes])
    return table(["Work", *backends], rows)


def everyday_section(run, docs):
    machine = run["machine_info"]
    races = everyday.raced(run["races"])
    parts = everyday.grouped(races, "part")
    large = parts.pop("large")
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    yield "## Everyday calls"
    yield (
        f"Measured on {run['datetime'][:10]} on {machine['hardware']}, with Python "
        f"{machine['python_version']}, {versions}. The kernels were `{machine['kernels']}`."
    )
    everyday.draw(races, docs / "images" / "everyday.png")
    yield "![The speed of each call relative to its best peer](images/everyday.png)"

    def worst(record):
        times = versus(everyday.speedup(record), record["peer"])
        return f"{everyday.title(record)}, in {seconds(record['seconds'])}: {times}"

    rows = [
        [
            name,
            len(own),
            relative(everyday.mean(own)),
            sum(map(everyday.is_lost, own)),
            worst(own[0]),
        ]
        for name, own in sorted(parts.items(), key=lambda item: everyday.PARTS.index(item[0]))
    ]
    yield table(["Tables", "Races", "Geometric mean", "Lost", "The worst"], rows)
    yield "### Chosen shapes"
    rows = [
        [everyday.title(r), seconds(r["seconds"]), versus(everyday.speedup(r), r["peer"])]
        for r in reversed(large)
    ]
    yield table(["Work", "eigenfit", "Against the fastest peer"], rows)


def draw_shapes(cells, path):
    """One map: a panel for each analysis and float type, and a cell for each shape."""
    from matplotlib.colors import LinearSegmentedColormap, LogNorm
    from matplotlib.figure import Figure

    # The ends of the scale stay pale enough for black text.
    pale = LinearSegmentedColormap.from_list("pale", ["#ef8a62", "#f7f7f7", "#67a9cf"])
    rows, columns = (sorted(set(sizes)) for sizes in zip(*(i["cell"] for i in cells), strict=True))
    works, dtypes = (list(dict.fromkeys(i[key] for i in cells)) for key in ("work", "dtype"))
    figure = Figure(figsize=(5.6 * len(dtypes), 3.8 * len(works)), layout="constrained")
    grid = figure.subplots(len(works), len(dtypes), squeeze=False, sharex=True, sharey=True)
    for (i, work), (j, dtype) in product(enumerate(works), enumerate(dtypes)):
        ax = grid[i, j]
        speeds = [[math.nan] * len(columns) for _ in rows]
        for info in cells:
            peer, speedup = best_peer(info) or (None, None)
            if (info["work"], info["dtype"]) == (work, dtype) and peer:
                row = rows.index(info["cell"][0])
                column = columns.index(info["cell"][1])
                speeds[row][column] = speedup
                name = peer.removeprefix("scikit-learn")[peer.startswith("scikit-learn") :]
                ax.text(column, row - 0.1, f"{speedup:.2g}×", ha="center", va="center")
                ax.text(column, row + 0.22, name, ha="center", va="center", fontsize="xx-small")
        image = ax.imshow(speeds, pale, norm=LogNorm(1 / 30, 30), aspect="auto")
        ax.set_xticks(range(len(columns)), [f"{size:,}" for size in columns])
        ax.set_yticks(range(len(rows)), [f"{size:,}" for size in rows])
        ax.set(title=f"{work}, {dtype}", xlabel="columns", ylabel="rows")
        ax.label_outer()
    figure.colorbar(image, ax=grid, label="eigenfit's speed over that of the best peer, named")
    figure.savefig(path, dpi=110)


def section(hardware, runs, docs):
    machines = [run["machine_info"] for run in runs]
    # Of two runs of a race, the later one stands.
    in_turn = sorted(runs, key=lambda run: run["datetime"])
    every = (
        race["extra_info"] | {"file": re.search(r"test_(\w+)\.py", race["fullname"])[1]}
        for run in in_turn
        for race in run["benchmarks"]
    )
    races = [*{(title(r), r["backend"], r["dtype"], *r.get("cell", ())): r for r in every}.values()]
    versions = {f"{name} {v}": 0 for machine in machines for name, v in machine["versions"].items()}
    dates = " and ".join(sorted({run["datetime"][:10] for run in runs}))
    stem = re.sub(r"\W+", "-", hardware.lower())
    yield f"## Large data on {hardware}{caveat(races)}"
    yield (
        f"Measured on {dates} with Python {machines[0]['python_version']}, {', '.join(versions)}. "
        f"The kernels were `{machines[0]['kernels']}`."
    )
    cells, races = ([info for info in races if ("cell" in info) == c] for c in (True, False))
    if cells:
        draw_shapes(cells, docs / "images" / f"shapes-{stem}.png")
        yield f"### Shapes\n\n![Speed relative to the best peer](images/shapes-{stem}.png)"
    if draw_scaling(races, hardware, docs / "images" / f"scaling-{stem}.png"):
        yield f"### Scaling\n\n![Time against number of variables](images/scaling-{stem}.png)"
    for topic, files in TOPICS.items():
        own = [i for i in races if i["file"] in files and i["variables"] in (None, SPELLMAN_GENES)]
        if own:
            yield f"### {topic}"
            yield topic_table(own)


def write(paths, docs=ROOT / "docs"):
    page = docs / "performance.md"
    (docs / "images").mkdir(exist_ok=True)
    parts = [page.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER]
    parts += everyday_section(json.loads(EVERYDAY.read_text(encoding="utf-8")), docs)
    machines = defaultdict(list)
    for run in (json.loads(path.read_text(encoding="utf-8")) for path in paths):
        machines[run["machine_info"]["hardware"]].append(run)
    for hardware, runs in machines.items():
        parts += section(hardware, runs, docs)
    page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(f"wrote {page}")


if __name__ == "__main__":
    write([Path(name) for name in sys.argv[1:]] or RESULTS)

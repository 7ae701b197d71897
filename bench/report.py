"""Draw the tables and plots of docs/performance.md from pytest-benchmark's JSON.

Usage: python -m bench.report [JSON ...]; by default, every file in bench/results.
"""

import json
import math
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

from .race import OURS

ROOT = Path(__file__).parents[1]
RESULTS = sorted(ROOT.glob("bench/results/*.json"))
MARKER = "<!-- Everything below is written by `python -m bench.report`. -->"


def seconds(value):
    return f"{value:.3g} s" if value >= 0.9995 else f"{1000 * value:.3g} ms"


def entry(contestant):
    error = "" if contestant["error"] is None else f" ({contestant['error']:.1e})"
    error = error.replace("(0.0e+00)", "(0)") + " **wrong**" * contestant["wrong"]
    return seconds(contestant["median"]) + error


def relative(speedup):
    return f"{speedup:.3g}× as fast" if speedup >= 1 else f"{1 / speedup:.3g}× the time"


def speedup_over(info, names):
    """The fastest of the named peers that were right, and eigenfit's speed relative to it."""
    times = {name: c["median"] for name, c in info["contestants"].items() if not c["wrong"]}
    best = min((name for name in names if name in times), key=times.get, default=None)
    return best, best and times[best] / times[OURS]


def best_peer(info):
    """Among those that answer the same question."""
    everyone = info["contestants"].items()
    return speedup_over(info, [n for n, c in everyone if n != OURS and c["error"] is not None])


def verdicts(info):
    for target in info["targets"]:
        peer, speedup = speedup_over(info, target["peers"])
        if peer:
            verdict = "met" if speedup >= target["speedup"] else "missed"
            yield peer, relative(target["speedup"]), relative(speedup), verdict


def describe(info):
    """One line of progress."""
    parts = [f"{name} {entry(c)}" for name, c in info["contestants"].items()]
    parts += [f"[{peer}: {measured}, {verdict}]" for peer, _, measured, verdict in verdicts(info)]
    if (best := best_peer(info))[0]:
        parts.append(f"[best peer, {best[0]}: {relative(best[1])}]")
    return "; ".join(parts + [f"{name} {value}" for name, value in info["notes"].items()])


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def title(info):
    return info["work"] + "".join(f", {size:,} {axis}" for axis, size in info["axes"].items())


def race_row(info):
    ours, everyone = info["contestants"][OURS], info["contestants"]
    rivals = [name for name in everyone if name != OURS]
    peer, speedup = best_peer(info)
    outcome = "" if not peer else relative(speedup) if speedup >= 1 else f"**{relative(speedup)}**"
    notes = [f"{name}: {value}" for name, value in info["notes"].items()]
    if "limit" in info:
        notes.insert(0, f"limit: {seconds(info['limit'][0])} ({info['limit'][1]})")
    if info["backend"] != "numpy":
        notes += [f"first call: {seconds(ours['first'])}", f"transfer: {seconds(info['transfer'])}"]
    peers = "<br>".join(f"{name}: {entry(everyone[name])}" for name in rivals)
    return [title(info), entry(ours), peers, outcome, "<br>".join(notes)]


def draw_scaling(races, path):
    from matplotlib.figure import Figure

    curves = defaultdict(lambda: defaultdict(list))
    for info in races:
        for name, contestant in info["contestants"].items() if info["axes"] else ():
            point = info["axes"]["variables"], contestant["median"]
            curves[info["dtype"], info["work"]][info["backend"], name].append(point)
    if not curves:
        return False
    dtypes, works = (list(dict.fromkeys(keys)) for keys in zip(*curves, strict=True))
    backends = list(dict.fromkeys(info["backend"] for info in races))
    figure = Figure(figsize=(4 * len(works), 3.4 * len(dtypes)), layout="constrained")
    grid = figure.subplots(len(dtypes), len(works), squeeze=False, sharex=True, sharey=True)
    for (dtype, work), lines in curves.items():
        ax = grid[dtypes.index(dtype), works.index(work)]
        for (backend, name), points in lines.items():
            style = "o-" if name == OURS else "x:" if name == "eigsh" else "x--"
            colour = f"C{backends.index(backend)}"
            ax.loglog(
                *zip(*sorted(points), strict=True), style, c=colour, label=f"{backend}: {name}"
            )
        sizes = sorted({size for info in races for size in info["axes"].values()})
        ax.set_xticks(sizes, map(str, sizes))
        ax.set_xticks([], minor=True)
        ax.set(xlabel="variables", ylabel="seconds")
        ax.set_title(f"{work}, {dtype}", fontsize="medium")
        ax.label_outer()
        ax.grid(alpha=0.3)
        ax.legend(fontsize="x-small", frameon=False)
    figure.savefig(path, dpi=110)
    return True


def draw_shapes(cells, path):
    """One map: a panel for each analysis and float type, and a cell for each shape."""
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    rows, columns = (sorted(set(sizes)) for sizes in zip(*(i["cell"] for i in cells), strict=True))
    works, dtypes = (list(dict.fromkeys(i[key] for i in cells)) for key in ("work", "dtype"))
    figure = Figure(figsize=(5.6 * len(dtypes), 3.8 * len(works)), layout="constrained")
    grid = figure.subplots(len(works), len(dtypes), squeeze=False, sharex=True, sharey=True)
    for (i, work), (j, dtype) in product(enumerate(works), enumerate(dtypes)):
        ax, speeds = grid[i, j], [[math.nan] * len(columns) for _ in rows]
        for info in cells:
            peer, speedup = best_peer(info)
            if (info["work"], info["dtype"]) == (work, dtype) and peer:
                row, column = rows.index(info["cell"][0]), columns.index(info["cell"][1])
                speeds[row][column] = speedup
                name = peer.removeprefix("scikit-learn")[peer.startswith("scikit-learn") :]
                ax.text(column, row - 0.1, f"{speedup:.2g}×", ha="center", va="center")
                ax.text(column, row + 0.22, name, ha="center", va="center", fontsize="xx-small")
        # The ends of the scale stay pale enough for black text.
        image = ax.imshow(speeds, "RdBu", norm=LogNorm(1 / 50, 50), aspect="auto")
        ax.set_xticks(range(len(columns)), [f"{size:,}" for size in columns])
        ax.set_yticks(range(len(rows)), [f"{size:,}" for size in rows])
        ax.set(title=f"{work}, {dtype}", xlabel="columns", ylabel="rows")
        ax.label_outer()
    figure.colorbar(image, ax=grid, label="eigenfit's speed over that of the best peer, named")
    figure.savefig(path, dpi=110)


def section(path, docs):
    results = json.loads(path.read_text())
    machine, races = results["machine_info"], [b["extra_info"] for b in results["benchmarks"]]
    gpus = {
        d.partition(" ")[2]
        for ds in machine["devices"].values()
        for d in ds
        if d.startswith(("cuda", "gpu"))
    }
    hardware = ", ".join(
        [*gpus, f"{machine['cpu'].get('brand_raw', 'CPU')} with {machine['cores']} cores"]
    )
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    quick = " These are quick-mode sizes, for checking answers only." * any(
        r["quick"] for r in races
    )
    yield f"## {hardware}"
    date, python = results["datetime"][:10], machine["python_version"]
    kernels = f"The kernels were `{machine['kernels']}`."
    yield f"Measured on {date} with Python {python}, {versions}. {kernels}{quick}"
    cells, races = ([info for info in races if ("cell" in info) == c] for c in (True, False))
    if cells:
        draw_shapes(cells, docs / "images" / f"shapes-{path.stem}.png")
        yield f"### Shapes\n\n![Speed relative to the best peer](images/shapes-{path.stem}.png)"
    if draw_scaling(races, docs / "images" / f"scaling-{path.stem}.png"):
        yield f"### Scaling\n\n![Time against number of variables](images/scaling-{path.stem}.png)"
    lanes = defaultdict(list)
    for info in races:
        lanes[info["backend"], info["dtype"]].append(race_row(info))
    for (backend, dtype), rows in lanes.items():
        yield f"### Every race: {backend}, {dtype}"
        yield table(
            ["Work", "eigenfit (error)", "Peers (error)", "Against the fastest", "Notes"], rows
        )


def write(paths, docs=ROOT / "docs"):
    page = docs / "performance.md"
    (docs / "images").mkdir(exist_ok=True)
    parts = [page.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER]
    for path in paths:
        parts += section(path, docs)
    page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(f"wrote {page}")


if __name__ == "__main__":
    write([Path(name) for name in sys.argv[1:]] or RESULTS)

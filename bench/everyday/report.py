"""The suite's results, as means and the worst races."""

import statistics
from collections import defaultdict

from eigenfit._bench.results import seconds

from .timing import LOST_FACTOR, LOST_MARGIN, is_lost, speedup

PARTS = ("real", "tiled", "held out", "held out, tiled", "random")


def mean(records):
    return statistics.geometric_mean(map(speedup, records))


def raced(records):
    """Those in which some peer was right, from the worst."""
    return sorted((record for record in records if record["peer"]), key=speedup)


def grouped(records, key):
    groups = defaultdict(list)
    for record in records:
        groups[record[key]].append(record)
    return groups


def title(record):
    rows, columns = record["shape"]
    return f"{record['call']}: {record['table']}, {rows:,} × {columns:,}, {record['form']}"


def print_worst(records, count):
    for record in records:
        if not record["is_right"]:
            print(f"WRONG by {record['error']:.1e}  {title(record)}")
    races = raced(records)
    for record in [*filter(is_lost, races)][:count]:
        times = f"{seconds(record['seconds'])} against {seconds(record['peer_seconds'])}"
        print(f"{speedup(record):5.2f}×  {title(record)}: {times} for {record['peer']}")
    for key in ("call", "part"):
        print()
        for name, own in sorted(grouped(races, key).items(), key=lambda item: mean(item[1])):
            print(f"{mean(own):5.2f}×  {name}: {sum(map(is_lost, own))} of {len(own)} lost")


def draw(races, path):
    """A dot for each race on a real table, and a bar at each call's geometric mean."""
    from matplotlib.figure import Figure

    panels = {"As they are": PARTS[:4:2], "Tiled to 50,000 rows": PARTS[1:4:2]}
    calls = grouped([race for race in races if race["part"] in PARTS[:4]], "call")
    order = sorted(calls, key=lambda call: mean(calls[call]))
    figure = Figure(figsize=(9, 7), layout="constrained")
    for ax, (name, parts) in zip(
        figure.subplots(1, 2, sharex=True, sharey=True), panels.items(), strict=True
    ):
        own = [race for race in races if race["part"] in parts]
        for call, some in grouped(own, "call").items():
            row = order.index(call)
            colours = ["#d6604d" if is_lost(race) else "#4393c3" for race in some]
            ax.scatter([*map(speedup, some)], [row] * len(some), 12, colours, alpha=0.5, lw=0)
            ax.vlines(mean(some), row - 0.4, row + 0.4, "black")
        ax.axvline(1, color="grey", lw=0.8)
        ax.set(xscale="log", title=f"{name}: {mean(own):.2f}× on average")
        ax.xaxis.set_major_formatter("{x:g}×")
        ax.set_yticks(range(len(order)), order)
    figure.supxlabel(
        "eigenfit's speed over that of the best peer that is right.\n"
        f"Red calls take over {LOST_FACTOR} times the peer's time, plus {1e3 * LOST_MARGIN:g} ms.",
        size="medium",
    )
    figure.savefig(path, dpi=100)

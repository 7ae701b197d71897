"""The suite's results, as means and the worst races."""

import statistics
from collections import defaultdict

from eigenfit._bench.results import seconds

from .timing import is_lost, speedup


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

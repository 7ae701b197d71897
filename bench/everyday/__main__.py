"""python -m bench.everyday: run the races, and list the worst first."""

import argparse
import itertools
import json
import re
import sys
import warnings
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from bench.conftest import PEERS
from eigenfit._bench import results

from .large import LARGE
from .races import CALLS
from .report import PARTS, print_worst
from .tables import random_tables, real_tables, simulated
from .timing import measure

FORMS = [*itertools.product((np.float64, np.float32), (False, True))]
RANDOM_TABLES = 8


def entries(seed):
    """Each table, with its part of the suite and whether it runs in every form."""
    for held_out, name, tiled_name in ((False, *PARTS[:2]), (True, *PARTS[2:4])):
        for table in real_tables(held_out):
            yield name, table, not held_out
            if (tiled := table.tiled()) is not None:
                yield tiled_name, tiled, False
    for table in random_tables(seed, RANDOM_TABLES):
        yield "random", table, False


def run(options):
    # Peers import and compile on their first call.
    warm = simulated(np.random.default_rng(0), 200, 4).in_form(float, True)
    for race in filter(None, (make(warm) for make in CALLS.values())):
        measure(race, *warm.given)

    for place, (part, table, in_every_form) in enumerate(entries(options.seed)):
        forms = [table.in_form(*form) for form in FORMS]
        for turn, (call, make) in enumerate(CALLS.items(), start=place + options.seed):
            # The larger tables take the forms in turn, which keeps the suite short.
            for own in forms if in_every_form else [forms[turn % len(forms)]]:
                name = f"{call} | {table.name} | {part} | {own.form}"
                if re.search(options.only, name) and (race := make(own)):
                    about = {"call": call, "table": table.name, "part": part, "form": own.form}
                    yield about | {"shape": own.shape} | measure(race, *own.given)

    for call, (make, target) in LARGE.items():
        if re.search(options.only, f"{call} | large"):
            table, race = make(np.random.default_rng(options.seed))
            about = {"call": call, "table": table.name, "part": "large", "form": table.form}
            yield about | {"shape": table.shape, "target": target} | measure(race, *table.given)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for the random shapes and the forms")
    parser.add_argument("--only", default="", help="a pattern in 'call | table | part | form'")
    parser.add_argument("--json", type=Path, help="where to write every result")
    parser.add_argument("--worst", type=int, default=30, help="how many races to list")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    records = list(run(options))
    if options.json:
        machine = results.machine((), (*results.PACKAGES, *PEERS))
        about = {"datetime": datetime.now(UTC).isoformat(), "seed": options.seed}
        content = about | {"machine_info": machine, "races": records}
        options.json.parent.mkdir(exist_ok=True)
        options.json.write_text(json.dumps(content, indent=0), encoding="utf-8")
    print_worst(records, options.worst)
    sys.exit(not all(record["is_right"] for record in records))


main()

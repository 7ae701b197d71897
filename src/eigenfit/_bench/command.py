"""Race eigenfit against each backend's own solvers, on this machine, and check every answer."""

import argparse
import importlib.util
import itertools
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from eigenfit._engine.backend import (
    HOST,
    LIBRARIES,
    Backend,
    backend_named,
    backends,
    share_devices,
)

from . import results
from .cases import Case, cases
from .lanes import DTYPES, Lane
from .timing import OURS, measure

# Ten components must leave room for Lanczos, in the peers as in eigenfit.
MIN_ORDER = 50
INTERRUPTED = 130


def _some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def read(text: str) -> list[str]:
        names = [name.strip() for name in text.split(",")]
        if not set(names) <= set(choices):
            raise argparse.ArgumentTypeError(
                f"{text!r} is unknown. Choose from {', '.join(choices)}."
            )
        return list(dict.fromkeys(names))

    return read


def _options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m eigenfit bench", description=__doc__)
    add = parser.add_argument
    add("--backend", type=_some_of([*LIBRARIES]), metavar="A,B", help="default: every usable one")
    add("--dtype", type=_some_of(DTYPES), default=DTYPES, metavar="A,B", help=", ".join(DTYPES))
    add("--max-order", type=int, default=math.inf, metavar="N", help="the largest matrix to try")
    add("--quick", action="store_true", help="small sizes, which only check the answers")
    add("--out", type=Path, default="eigenfit-bench", metavar="DIR", help="folder for the results")
    options = parser.parse_args(arguments)
    if options.max_order < MIN_ORDER:
        parser.error(f"--max-order {options.max_order} is too small. Pass at least {MIN_ORDER}.")
    return options


def _backends(names: Sequence[str] | None) -> list[Backend]:
    share_devices()
    names = names or [name for name, info in backends().items() if info.usable]
    chosen = [backend_named(name).on_fastest_device() for name in names]
    for backend in chosen:
        backend.enable_float64()
    # A run that is cut short should at least have timed the GPU. But a library that compiles keeps
    # all the memory that it has ever used, so it comes after any that it might starve.
    return sorted(chosen, key=lambda backend: (backend.compiles, not backend.accelerator))


def _unused_paths(folder: Path) -> Iterator[tuple[Path, Path]]:
    for count in itertools.count(1):
        stem = folder / ("results" if count == 1 else f"results-{count}")
        paths = stem.with_suffix(".json"), stem.with_suffix(".png")
        if not any(path.exists() for path in paths):
            yield paths


def _obstacle(lane: Lane, case: Case) -> str | None:
    if lane.dtype == "float64" and lane.backend.widest_float != lane.backend.xp.float64:
        return "the device has no float64"
    # The host makes each matrix, and may copy it once more on the way to a device.
    places = ((lane.backend, case.bytes), (HOST, 2 * 8 * (case.order or 0) ** 2))
    for place, size in places:
        if size > place.memory():
            needs = size / 1e9
            has = place.memory() / 1e9
            return f"it needs {needs:.3g} GB, and {place.device_name} has {has:.3g} GB"
    return None


class Log:
    """What has been measured, kept on disk in the form that pytest-benchmark writes."""

    def __init__(self, path: Path, machine: results.Record) -> None:
        self.path = path
        self.records = list[results.Record]()
        self.failed = False
        self._left_out: list[results.Record] = []
        self._head = {"datetime": datetime.now(UTC).isoformat(), "machine_info": machine}
        self._write()

    def run(self, lane: Lane, case: Case) -> str:
        """Race, and say how it went."""
        if obstacle := _obstacle(lane, case):
            return self._leave_out(lane, case, f"skipped: {obstacle}")
        try:
            record = measure(case.build(), lane)
        except Exception as failure:
            if lane.backend.is_out_of_memory(failure):
                return self._leave_out(lane, case, "skipped: out of memory")
            self.failed = True
            return self._leave_out(lane, case, f"FAILED: {type(failure).__name__}: {failure}")
        ours = record["contestants"][OURS]
        self.failed |= ours["wrong"]
        self.records.append(record)
        self._write()
        verdict = f"WRONG by {ours['error']:.0e}" if ours["wrong"] else results.comparison(record)
        return "; ".join(filter(None, [results.seconds(ours["median"]), verdict]))

    def _leave_out(self, lane: Lane, case: Case, reason: str) -> str:
        where = {"backend": lane.name, "dtype": lane.dtype, "variables": case.order}
        self._left_out.append({"case": case.name, **where, "reason": reason})
        self._write()
        return reason

    def _write(self) -> None:
        races = {
            "benchmarks": [{"extra_info": r} for r in self.records],
            "left_out": self._left_out,
        }
        draft = self.path.with_suffix(".partial")
        draft.write_text(json.dumps(self._head | races, indent=1), encoding="utf-8")
        draft.replace(self.path)


def main(arguments: Sequence[str]) -> None:
    options = _options(arguments)
    try:
        chosen = _backends(options.backend)
        options.out.mkdir(parents=True, exist_ok=True)
        path, picture = next(_unused_paths(options.out))
        machine = results.machine(chosen)
        log = Log(path, machine)
        hardware = machine["hardware"]
    except ValueError as error:
        sys.exit(f"eigenfit: {error}")
    except OSError as error:
        sys.exit(f"eigenfit: {error}. Pass --out a folder that can be written to.")
    kernels = {"the CPU": HOST.kernels, **machine["gpu_kernels"]}
    used = ", ".join(f"the {name} kernels for {place}" for place, name in kernels.items())
    print(f"eigenfit on {hardware}, with {used}")
    if not (draws := importlib.util.find_spec("matplotlib")):
        print("There will be no picture without matplotlib: pip install matplotlib.")

    lanes = [Lane(backend, dtype, options.quick) for backend in chosen for dtype in options.dtype]
    todo = [(lane, case) for lane in lanes for case in cases(lane, options.max_order)]
    status = 0
    try:
        for done, (lane, case) in enumerate(todo, start=1):
            what = f"{lane.name} {lane.dtype}, {case.name}" + f", {case.order}" * bool(case.order)
            print(f"[{done}/{len(todo)}] {what}: ", end="", flush=True)
            print(log.run(lane, case), flush=True)
            lane.backend.release_memory()
    except KeyboardInterrupt:
        print("interrupted")
        status = INTERRUPTED

    if log.records:
        print(f"\n{results.table(log.records, hardware)}\n")
    print(f"wrote {path}")
    if draws and results.draw_scaling(log.records, hardware, picture):
        print(f"wrote {picture}")
    if status or log.failed:
        sys.exit(
            status or "eigenfit: some races failed or gave a wrong answer. They are marked above."
        )

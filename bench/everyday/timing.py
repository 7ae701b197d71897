"""Timing one race, and judging it."""

import statistics
import time

import numpy as np

from eigenfit._bench.timing import MAX_WATCHES, WATCH

# An answer counts as right within these errors. They are looser than eigenfit's contract, so that
# neither the references' own rounding nor a near miss keeps a peer out.
RIGHT = {"float64": 1e-7, "float32": 1e-3}
# Seconds of repetitions for each contestant, within these numbers of calls.
BUDGET = 0.008
MIN_CALLS = 3
MAX_CALLS = 15
# After a call this long, one more is enough, and the faster counts.
SLOW = 0.1
# A peer whose first call takes this many times as long as another's is not timed again.
FAR_BEHIND = 3
# A call this long may have woken BLAS's threads, which would spin against the next contestant.
WAKES_THREADS = 0.002
# So may any call on this many rows, or the work on its right answer.
THREADED_ROWS = 5000
# A race is lost beyond this multiple of the peer's time, plus these seconds.
LOST_FACTOR = 1.25
LOST_MARGIN = 3e-4


def _once(run, x, y):
    start = time.perf_counter()
    answer = run(x, y)
    return time.perf_counter() - start, answer


def _rest():
    for _ in range(MAX_WATCHES):
        before = time.process_time()
        time.sleep(WATCH / 4)
        if time.process_time() - before < WATCH / 16:
            return


def _typical(run, x, y, first):
    if first > WAKES_THREADS or y.size > THREADED_ROWS:
        _rest()
    if first > SLOW:
        return min(first, _once(run, x, y)[0])
    calls = min(max(int(BUDGET / first), MIN_CALLS), MAX_CALLS)
    return statistics.median(_once(run, x, y)[0] for _ in range(calls))


def _in_float64(run):
    return lambda x, y: run(x.astype(np.float64), y.astype(np.float64))


def _right_peers(race, x, y, tolerance):
    """Their first times. One that is wrong in float32 may convert the data, on its own clock."""
    for name, run in race.peers.items():
        ways = {name: run}
        if y.dtype == np.float32:
            ways[f"{name}, in float64"] = _in_float64(run)
        for title, way in ways.items():
            first, answer = _once(way, x, y)
            if race.error(answer) <= tolerance:
                yield first, title, way
                break


def measure(race, x, y):
    """eigenfit's time and error, and the name and time of the fastest peer that is right."""
    tolerance = RIGHT[y.dtype.name]
    first, answer = _once(race.ours, x, y)
    error = None if race.error is None else float(race.error(answer))
    # While a large answer is held, the next call waits for fresh memory, which no peer does.
    del answer
    record = {"seconds": _typical(race.ours, x, y, first), "peer": None, "peer_seconds": None}
    record |= {"error": error, "is_right": error is None or error <= tolerance}

    peers = sorted(_right_peers(race, x, y, tolerance), key=lambda peer: peer[0])
    near = [peer for peer in peers if peer[0] <= FAR_BEHIND * peers[0][0]]
    times = {title: _typical(run, x, y, first) for first, title, run in near}
    if times:
        record["peer"] = min(times, key=times.get)
        record["peer_seconds"] = times[record["peer"]]
    return record


def speedup(record):
    return record["peer_seconds"] / record["seconds"]


def is_lost(record):
    """A race that has its own target is lost by missing that."""
    if record.get("target"):
        return speedup(record) < record["target"]
    return record["seconds"] > LOST_FACTOR * record["peer_seconds"] + LOST_MARGIN

"""A race under pytest-benchmark, which times eigenfit while the peers run between its rounds."""

import signal
from contextlib import contextmanager

from eigenfit._bench.timing import OURS, Race, measure

from .limits import limit
from .problems import peak_allocation

PEER_LIMIT = 120


@contextmanager
def time_limit():
    def stop(*_):
        raise TimeoutError(f"stopped after {PEER_LIMIT} s")

    before = signal.signal(signal.SIGALRM, stop)
    signal.alarm(PEER_LIMIT)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


class Referee:
    def __init__(self, benchmark, lane):
        self.benchmark = benchmark
        self.lane = lane
        self.quick = lane.quick
        self.size = lane.size
        self.budget = None
        self.info = benchmark.extra_info
        self.info.update(targets=[], notes={})

    def target(self, peers, speedup, dtype="float64"):
        """Record that eigenfit should be `speedup` times as fast as the fastest of `peers`."""
        if self.lane.dtype == dtype:
            self.info["targets"].append({"peers": peers, "speedup": speedup})

    def one_pass(self, fit, x, flops):
        """Record the machine's limit for a pass over x, and the memory that a `fit` allocates."""
        if self.lane.name == "numpy" and not self.quick:
            self.info["limit"] = limit(x, flops)
            if fit is not None:
                share = peak_allocation(fit) / x.nbytes
                self.info["notes"]["extra memory"] = f"{share:.1%} of the input"

    def run(self, *args, **options):
        self.enter(Race(*args, **options))

    def enter(self, race):
        def run_rounds(timed, between, rounds):
            self.benchmark.pedantic(timed, setup=between, rounds=rounds)
            return self.benchmark.stats.stats.data if self.benchmark.stats else []

        self.benchmark.group = race.work
        record = measure(race, self.lane, self.budget, run_rounds, time_limit)
        self.info.update(record, notes=self.info["notes"] | record["notes"])
        ours = record["contestants"][OURS]
        assert not ours["wrong"], f"eigenfit's error is {ours['error']:.1e}"

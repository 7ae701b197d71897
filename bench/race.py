"""Time eigenfit and its peers in turn, and check every answer."""

import gc
import math
import signal
import statistics
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

from .limits import limit
from .problems import peak_allocation

OURS = "eigenfit"
# A BLAS's idle threads spin for a moment, and would slow whoever runs next.
PAUSE = 0.12
# Seconds of repetitions for each contestant, within these numbers of rounds.
BUDGET, MIN_ROUNDS, MAX_ROUNDS = 2.5, 3, 11
GPU_BUDGET = 0.5
VERY_SLOW, PEER_LIMIT = 8, 120
# A peer that takes this many times as long as the fastest peer is timed for one round.
FAR_BEHIND = 5
# A call that is briefer than this is repeated, so that waking up after the pause does not count.
BRIEF = 0.1
# A peer's answer is wrong if it has fewer correct digits than this allows.
WRONG = {"float64": 1e-3, "float32": 1e-2}


@contextmanager
def time_limit(seconds):
    def stop(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


@dataclass
class Contestant:
    run: object
    error: object
    """From an answer to its error; `None` for a baseline that answers another question."""
    first: float = 0.0
    typical: float = 0.0
    calls: int = 1
    """In each round."""
    times: list = field(default_factory=list)
    worst: float = 0.0


class Race:
    """pytest-benchmark times eigenfit; the peers run between its rounds."""

    def __init__(self, benchmark, lane, quick):
        self.benchmark, self.lane, self.quick = benchmark, lane, quick
        self.budget = GPU_BUDGET if lane.backend.accelerator else BUDGET
        self.info = benchmark.extra_info
        self.info.update(backend=lane.name, dtype=lane.dtype, transfer=0.0, targets=[], notes={})

    def size(self, full, quick):
        return quick if self.quick else full

    def put(self, *arrays):
        """Move arrays to the device, recording the time apart."""
        start = time.perf_counter()
        moved = [self.lane.put(array) for array in arrays]
        self.info["transfer"] += time.perf_counter() - start
        return moved if len(moved) > 1 else moved[0]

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

    def _settle(self):
        if not (self.quick or self.lane.backend.accelerator):
            time.sleep(PAUSE)

    def _time(self, contestant):
        self._settle()
        start = time.perf_counter()
        answer = self._round(contestant)
        elapsed = (time.perf_counter() - start) / contestant.calls
        self._check(contestant, answer)
        return elapsed

    def _round(self, contestant):
        for _ in range(contestant.calls):
            answer = self.lane.wait(contestant.run())
        return answer

    def _warm(self, contestant):
        """Time a second call, and choose from it how many make a round."""
        contestant.typical = contestant.first
        if not self.quick and contestant.first < VERY_SLOW:
            start = time.perf_counter()
            self._round(contestant)
            contestant.typical = time.perf_counter() - start
            contestant.calls = math.ceil(min(BRIEF, self.budget / 8) / contestant.typical)

    @staticmethod
    def _check(contestant, answer):
        if contestant.error is not None:
            error = float(contestant.error(answer))
            contestant.worst = max(contestant.worst, math.inf if math.isnan(error) else error)

    def run(self, work, ours, peers, *, error, tolerance, baselines=None, **axes):
        """Race `ours` against `peers`, and `baselines` whose answers are not comparable."""
        us = Contestant(ours, error)
        others = {name: Contestant(run, error) for name, run in peers.items()}
        others |= {name: Contestant(run, None) for name, run in (baselines or {}).items()}
        gc.collect()
        us.first = self._time(us)
        self._warm(us)
        for name, peer in list(others.items()):
            try:
                with time_limit(PEER_LIMIT):
                    peer.first = self._time(peer)
                    self._warm(peer)
            except Exception as failure:
                if self.quick:
                    raise
                # At full size a peer may run out of time or memory, or past a solver's limits.
                late = isinstance(failure, TimeoutError)
                outcome = f"stopped after {PEER_LIMIT} s" if late else type(failure).__name__
                self.info["notes"][name] = outcome
                del others[name]
        everyone = {OURS: us, **others}
        rivals = (peer.typical for peer in others.values() if peer.error is not None)
        budget, typical, fastest, answers = (
            self.budget,
            us.typical,
            min(rivals, default=math.inf),
            [],
        )

        def between_rounds():
            while answers:
                self._check(us, answers.pop())
            for peer in others.values():
                # A peer drops out once it has had its share of the time. For a very slow one,
                # warming up makes no difference, and its first call stands.
                share = 0 if peer.typical > FAR_BEHIND * fastest else 2 * budget
                if not self.quick and peer.first < VERY_SLOW and sum(peer.times) <= share:
                    peer.times.append(self._time(peer))
            self._settle()

        def timed():
            answers.append(self._round(us))

        affordable = min(MAX_ROUNDS, int(budget / max(typical, PAUSE / 2)))
        rounds = max(MIN_ROUNDS if typical < BUDGET else 1, affordable)
        self.benchmark.group = work
        self.benchmark.pedantic(timed, setup=between_rounds, rounds=1 if self.quick else rounds)
        self._check(us, answers.pop())
        us.times = (
            [t / us.calls for t in self.benchmark.stats.stats.data] if self.benchmark.stats else []
        )
        wrong = max(WRONG[self.lane.dtype], 2 * tolerance)
        self.info.update(work=work, axes=axes, quick=self.quick)
        self.info["contestants"] = {
            name: {
                "median": statistics.median(contestant.times or [contestant.first]),
                "times": contestant.times,
                "first": contestant.first,
                "error": None if contestant.error is None else contestant.worst,
                "wrong": not contestant.worst <= wrong,
            }
            for name, contestant in everyone.items()
        }
        assert us.worst <= tolerance, f"eigenfit's error is {us.worst:.1e}"

"""Timing eigenfit and its peers in turn, and checking every answer."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from .lanes import Lane
from .problems import Error

OURS = "eigenfit"
# Seconds of repetitions for each contestant, within these numbers of rounds.
BUDGET = 1.5
GPU_BUDGET = 0.5
MIN_ROUNDS = 3
MAX_ROUNDS = 9
# A call that is briefer than this is repeated, so that waking up after a pause does not count.
BRIEF = 0.05
# After a call this long, warming up would make no difference.
SLOW = 3
# A peer that takes this many times as long as the rest is timed only once.
FAR_BEHIND = 5
# A BLAS's idle threads spin for a moment, and would slow whoever runs next. The process is watched
# for this long at a time until it rests.
WATCH = 0.02
MAX_WATCHES = 15
# A peer's answer is wrong if it has fewer correct digits than this allows.
WRONG = {"float64": 1e-3, "float32": 1e-2}

Runner: TypeAlias = Callable[[], Any]
Rounds: TypeAlias = Callable[[Runner, Runner, int], list[float]]


class Race(NamedTuple):
    work: str
    ours: Runner
    peers: Mapping[str, Runner]
    error: Error
    tolerance: float
    """The error that eigenfit must not exceed."""
    baselines: Mapping[str, Runner] = {}
    """Yardsticks, whose answers are not comparable."""
    variables: int | None = None
    """For a race that is one of a series of sizes."""


@dataclass
class Contestant:
    lane: Lane
    run: Runner
    error: Error | None
    first: float = 0.0
    typical: float = 0.0
    calls: int = 1
    """In each round."""
    times: list[float] = field(default_factory=list)
    worst: float = 0.0

    def round(self) -> Any:
        for _ in range(self.calls):
            answer = self.lane.wait(self.run())
        return answer

    def check(self, answer: Any) -> None:
        if self.error is not None:
            error = float(self.error(answer))
            self.worst = max(self.worst, math.inf if math.isnan(error) else error)

    def time(self) -> float:
        settle(self.lane)
        start = time.perf_counter()
        answer = self.round()
        elapsed = (time.perf_counter() - start) / self.calls
        self.check(answer)
        return elapsed

    def warm_up(self, budget: float) -> None:
        """The first call may compile. A second shows how many calls should make a round."""
        self.first = self.typical = self.time()
        if not self.lane.quick and (self.first < SLOW or self.lane.backend.compiles):
            self.typical = self.time()
            self.calls = math.ceil(min(BRIEF, budget / 8) / self.typical)

    def record(self, wrong: float) -> dict[str, Any]:
        return {
            "median": statistics.median(self.times or [self.typical]),
            "times": self.times,
            "first": self.first,
            "error": None if self.error is None else min(self.worst, 1e300),
            "wrong": bool(self.worst > wrong),
        }


def settle(lane: Lane) -> None:
    for _ in range(0 if lane.quick or lane.backend.accelerator else MAX_WATCHES):
        before = time.process_time()
        time.sleep(WATCH)
        if time.process_time() - before < WATCH / 4:
            return


def plain_rounds(timed: Runner, between: Runner, rounds: int) -> list[float]:
    times = []
    for _ in range(rounds):
        between()
        start = time.perf_counter()
        timed()
        times.append(time.perf_counter() - start)
    return times


def measure(
    race: Race,
    lane: Lane,
    budget: float | None = None,
    run_rounds: Rounds = plain_rounds,
    guard: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> dict[str, Any]:
    """The race's record. `run_rounds` times eigenfit, and `guard` may stop a peer's first calls."""
    budget = budget or (GPU_BUDGET if lane.backend.accelerator else BUDGET)
    us = Contestant(lane, race.ours, race.error)
    notes = {}
    others = {name: Contestant(lane, run, race.error) for name, run in race.peers.items()}
    others |= {name: Contestant(lane, run, None) for name, run in race.baselines.items()}
    gc.collect()
    us.warm_up(budget)
    for name, peer in list(others.items()):
        try:
            with guard():
                peer.warm_up(budget)
        except Exception as failure:
            if lane.quick:
                raise
            # At full size a peer may run out of time or memory, or past a solver's limits.
            notes[name] = str(failure) if type(failure) is TimeoutError else type(failure).__name__
            del others[name]
    fastest = min((p.typical for p in others.values() if p.error is not None), default=math.inf)
    answers: list[Any] = []

    def is_due(peer: Contestant) -> bool:
        if lane.quick or peer.typical > max(SLOW, FAR_BEHIND * us.typical):
            return False
        if peer.typical > FAR_BEHIND * max(fastest, us.typical):
            return not peer.times
        return len(peer.times) < MIN_ROUNDS or sum(peer.times) <= 2 * budget

    def between() -> None:
        while answers:
            us.check(answers.pop())
        for peer in filter(is_due, others.values()):
            peer.times.append(peer.time())
        settle(lane)

    rounds = min(max(int(budget / max(us.typical, BRIEF)), MIN_ROUNDS), MAX_ROUNDS)
    rounds = 1 if lane.quick or us.typical > FAR_BEHIND * SLOW else rounds
    times = run_rounds(lambda: answers.append(us.round()), between, rounds)
    us.times = [elapsed / us.calls for elapsed in times]
    us.check(answers.pop())
    wrong = max(WRONG[lane.dtype], 2 * race.tolerance)
    contestants = {name: peer.record(wrong) for name, peer in others.items()}
    return {
        "work": race.work,
        "variables": race.variables,
        "backend": lane.name,
        "is_jitted": lane.backend.compiles,
        "dtype": lane.dtype,
        "quick": lane.quick,
        "contestants": {OURS: us.record(race.tolerance), **contestants},
        "notes": notes,
    }

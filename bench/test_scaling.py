"""The covariance matrices of `python -m eigenfit bench`, with the speed that each should reach."""

import pytest

from eigenfit._bench import cases
from eigenfit._bench.cases import FULL_RANK, ORDERS, SOME_RANK, SPELLMAN_LIKE

from .problems import SPELLMAN_GENES

pytestmark = pytest.mark.parametrize("order", ORDERS)


@pytest.fixture
def sized(lane, order):
    if lane.quick and ORDERS.index(order) >= len(cases.QUICK_ORDERS):
        pytest.skip("a quick run has fewer sizes")
    return cases.QUICK_ORDERS[ORDERS.index(order)] if lane.quick else order


def test_forming(race, lane, sized):
    race.target(["centre and multiply"], 1, lane.dtype)
    race.enter(cases.forming(lane, sized))


@pytest.mark.parametrize("kind", [SPELLMAN_LIKE, FULL_RANK], ids=["low", "full"])
def test_top_ten(race, lane, sized, kind):
    if kind == FULL_RANK:
        for peer in ("eigsh", "tuned eigsh"):
            race.target([peer], 1.2 if sized < SPELLMAN_GENES else 2, lane.dtype)
    if sized == SPELLMAN_GENES:
        race.target(["eigh"], 10 if lane.backend.accelerator else 30)
    race.enter(cases.top_ten(lane, kind, sized))


@pytest.mark.parametrize("kind", [SPELLMAN_LIKE, SOME_RANK, FULL_RANK], ids=["low", "some", "full"])
def test_every_component(race, lane, sized, kind):
    if kind == FULL_RANK and not cases.affords_eigh(lane, sized):
        pytest.skip("a full decomposition of this size takes too long")
    if lane.name == "numpy" and (kind == FULL_RANK or sized == SPELLMAN_GENES):
        race.target(["eigh"], {SPELLMAN_LIKE: 100, SOME_RANK: 20, FULL_RANK: 1 / 1.1}[kind])
    race.enter(cases.every_component(lane, kind, sized))

"""Formulas, absorbed effects and groups, each from the frame to the answer."""

import numpy as np
import pytest

import eigenfit as ef

from .problems import each_error, installed, norm_error, peak_allocation

pytestmark = pytest.mark.lanes(backends=["numpy"], dtypes=["float64"])

PANEL = "y ~ x0 + x1 + x2 + x3 + x4 | worker + firm + year"
ROWS_PER_FIRM = 230
ROWS_PER_GROUP = 200


def frame_with_factor(n):
    import pandas as pd

    rng = np.random.default_rng(0)
    x1, x2, noise = rng.standard_normal((3, n))
    level = rng.integers(10, size=n)
    g = np.array([f"level {i}" for i in range(10)])[level]
    return pd.DataFrame({"y": x1 * level + x2 + noise, "x1": x1, "x2": x2, "g": g})


def panel(n, is_easy):
    import pandas as pd

    rng = np.random.default_rng(0)
    rows = np.arange(n)
    firms = n // ROWS_PER_FIRM
    firm = rng.integers(firms, size=n) if is_easy else rows % firms
    factors = {"worker": rows // 10, "firm": firm, "year": rows % 10}
    effects = sum(rng.standard_normal((f.max() + 1, 6))[f] for f in factors.values())
    values = effects + rng.standard_normal((n, 6))
    columns = {f"x{j}": values[:, j] for j in range(5)}
    return pd.DataFrame(columns | {"y": values.sum(axis=1)} | factors)


def shuffled_groups(n):
    import polars as pl

    rng = np.random.default_rng(0)
    values = rng.standard_normal((5, n))
    g = rng.integers(n // ROWS_PER_GROUP, size=n)
    columns = {f"x{j}": values[j] for j in range(4)}
    return pl.DataFrame(columns | {"y": values.sum(axis=0) + g % 7, "g": g})


def with_factor(data):
    return np.sort(ef.lm("y ~ x1 * g + x2", data).stderr)


def absorbing(data):
    return ef.lm(PANEL, data, clusters="firm").stderr


def by_groups(data):
    return ef.lm("y ~ x0 + x1 + x2 + x3", data, by="g").coef


def test_formula(race):
    import statsmodels.formula.api as smf

    data = frame_with_factor(race.size(1_000_000, 5000))

    def statsmodels():
        return np.sort(smf.ols("y ~ x1 * g + x2", data).fit().bse.iloc[1:])

    race.target(["statsmodels"], 15)
    race.run(
        f"y ~ x1 * g + x2, {len(data):,} rows, ten levels",
        lambda: with_factor(data),
        {"statsmodels": statsmodels},
        error=each_error(statsmodels()),
        tolerance=1e-10,
    )


def demeaned_errors(data):
    """Clustered errors by another route: sparse indicators, SuperLU and refinement."""
    import scipy.sparse
    from scipy.sparse.linalg import splu

    n = len(data)
    labels = [data[name].to_numpy() for name in ("worker", "firm", "year")]
    worker, firm, year = (scipy.sparse.csc_array((np.ones(n), (np.arange(n), f))) for f in labels)
    others = scipy.sparse.hstack([firm[:, 1:], year[:, 1:]], format="csc")
    cross = worker.T @ others
    values = data.iloc[:, :6].to_numpy()
    schur = (others.T @ others - cross.T @ cross / 10).tocsc()
    solve = splu(schur + 1e-9 * scipy.sparse.eye_array(schur.shape[0], format="csc")).solve
    for _ in range(4):
        values = values - worker @ (worker.T @ values) / 10
        values = values - others @ solve(others.T @ values)
    values = values - worker @ (worker.T @ values) / 10
    x = values[:, :5]
    y = values[:, 5]
    bread = np.linalg.inv(x.T @ x)
    scores = firm.T @ (x * (y - x @ (bread @ (x.T @ y)))[:, None]) @ bread
    groups = firm.shape[1]
    k = 5 + worker.shape[1] + 10 - 1
    return np.sqrt((scores**2).sum(axis=0) * groups / (groups - 1) * (n - 1) / (n - k))


def pyfixest_solvers(data):
    if not installed("pyfixest"):
        return {}
    import pyfixest as pf

    def using(demeaner):
        options = {"demeaner": demeaner, "lean": True, "copy_data": False, "store_data": False}
        return lambda: pf.feols(PANEL, data, vcov={"CRV1": "firm"}, **options).se().to_numpy()

    return {
        "pyfixest, projections": using(pf.MapDemeaner()),
        "pyfixest, LSMR": using(pf.LsmrDemeaner()),
        "pyfixest, diagonal LSMR": using(pf.LsmrDemeaner(preconditioner="diagonal")),
    }


@pytest.mark.filterwarnings("ignore:::pyfixest", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["easy", "difficult"])
def test_absorbed(race, kind):
    data = panel(race.size(1_000_000, 10_000), kind == "easy")
    peers = pyfixest_solvers(data)
    used = data.memory_usage(index=False).sum()
    absorbing(data)
    race.info["notes"]["memory"] = (
        f"{peak_allocation(lambda: absorbing(data)) / used:.1f}× the columns"
    )
    race.target(list(peers), 2)
    race.run(
        f"five regressors, three factors absorbed, clustered, {len(data):,} rows, {kind} panel",
        lambda: absorbing(data),
        peers,
        error=each_error(demeaned_errors(data)),
        tolerance=1e-10,
    )


def test_groups(race):
    data = shuffled_groups(race.size(2_000_000, 10_000))
    names = [f"x{j}" for j in range(4)]
    parts = data.sort("g").partition_by("g", include_key=False)
    rows = (np.c_[np.ones(len(part)), part.to_numpy()] for part in parts)
    reference = np.array([np.linalg.lstsq(a[:, :-1], a[:, -1])[0][1:] for a in rows])

    def polars_ds(solver):
        import polars_ds as pds

        fit = pds.lin_reg(*names, target="y", add_bias=True, solver=solver).alias("coef")
        return data.group_by("g").agg(fit).sort("g")["coef"].list.to_array(5).to_numpy()[:, :4]

    solvers = ("qr", "cholesky") if installed("polars_ds") else ()
    peers = {f"polars-ds, {solver}": lambda solver=solver: polars_ds(solver) for solver in solvers}
    race.target(list(peers), 2)
    race.run(
        f"{len(parts):,} groups in {len(data):,} shuffled rows, four regressors",
        lambda: by_groups(data),
        peers,
        error=norm_error(reference),
        tolerance=1e-10,
    )


GROWING = {
    "the formula": (frame_with_factor, with_factor),
    "the easy panel": (lambda n: panel(n, True), absorbing),
    "the difficult panel": (lambda n: panel(n, False), absorbing),
    "the groups": (shuffled_groups, by_groups),
}


@pytest.mark.parametrize("work", GROWING)
def test_ten_times_the_rows(race, work):
    """The races above check the answers. Here each must agree with that of its rows reversed."""
    make, fit = GROWING[work]
    n = race.size(10_000_000, 20_000)
    large = make(n)
    small = make(n // 10)
    reference = fit(large[::-1])
    growth = peak_allocation(lambda: fit(large)) / peak_allocation(lambda: fit(small))
    race.info["notes"]["memory"] = f"{growth:.1f}× that of a tenth"
    race.target(["a tenth of the rows"], 1 / 15)
    race.run(
        f"{work} at {n:,} rows",
        lambda: fit(large),
        {},
        baselines={"a tenth of the rows": lambda: fit(small)},
        error=norm_error(reference),
        tolerance=1e-10,
    )

"""Two ways of asking for one model give one answer, whatever other options are set.

Each seed draws a table and a combination of options. Every relation also runs with the size
thresholds shrunk, so that these small tables take the routes of large ones.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import eigenfit as ef
from eigenfit._engine.operators.plan import Costs
from tests.libraries import need

pytestmark = pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")

SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 40))]
SHRUNK = {
    "_engine.backend._numpy.BLOCK_VALUES": 256,
    "_engine.backend._numpy.NumpyBackend.block_values": 256,
    "_engine.backend._numpy.BATCH_SLICE_VALUES": 300,
    "_engine.backend._numpy.BRIEF_BATCH_VALUES": 300,
    "_engine.backend._numpy.DIRECT_INVERSE_ORDER": 2,
    "_engine.backend.base.MIN_BLOCK_ROWS": 24,
    "_models.regression.batches.groups.MAX_SUMMED_COLUMNS": 3,
    "_models.regression.batches.patterns.PATTERN_VALUES": 400,
    "_data.formula.coding.MAX_HELD_VALUES": 100,
    "_data.formula.coding.TRIED_ROWS": 20,
    "_data.formula.coding.CODED_AT_ONCE": 200,
    "_data.codes.ROWS_PER_CODE": 1,
    "_engine.sources.base.HEAD_ROWS": 3,
    "_data.codes.STRETCH": 16,
    "_engine.linalg.products.SHORT_RUN": 8,
    "_engine.linalg.products.LONG_RUN": 16,
    "_core.lstsq.solve.ALWAYS_SQUARE": 1,
    "_core.lstsq.solve.SMALL_PROBLEM": 1,
    "_engine.native.launch.MAX_PART_ROWS": 32,
    "_engine.native.scores.MAX_SCORED_COLUMNS": 3,
    "_engine.native.sums.SMALL_MEMBER": 16,
    "_engine.primitives.sparse.STORED_PER_TILE": 64,
    "_models.regression.sandwich.solve.MIN_GROUP_VALUES": 1,
    "_models.regression.sandwich.solve.MAX_GROUP_VALUES": 1,
    "_engine.sources.base.LONG_PASS_VALUES": 1,
    "_engine.sources.streamed.SLAB_VALUES": 256,
    "_core.summary.triangle.SHORT_ROWS_PER_COLUMN": 1,
    "_core.summary.triangle.BRIEF_QR_WORK": 0,
    "_core.summary.triangle.CHOLESKY_COLUMNS": 1,
    "_core.eigen.small.MAX_SVD_VALUES": 0,
    "_data.chunks.MIN_GATHERED_VALUES": 900,
    "_engine.backend._numpy.SCIPY_ORDER": 2,
    "_engine.backend._numpy.MIRRORED_TILE": 5,
    "_engine.operators.plan.FEWEST_GRADIENT_STEPS": 0,
    "_engine.operators.plan.GRADIENT_STEP_WORK": 0,
    "_engine.operators.plan.WORTH_WASTING": 100,
    "_models.calibration.pls_fits.SUMMARY_WORK": -1e9,
}
ERRORS = ["classical", "hc0", "hc1", "hc2", "hc3", "cluster", "two-way", "hac", "time", "ridge"]
# These compare a whole fit. The first few need no errors.
FIELDS = "coef intercept r2 n_samples sigma stderr intercept_stderr pvalue fvalue df_resid"


@pytest.fixture(autouse=True, params=["usual", "shrunk"])
def thresholds(request, monkeypatch):
    for name, value in SHRUNK.items() if request.param == "shrunk" else ():
        monkeypatch.setattr(f"eigenfit.{name}", value)


@dataclass(frozen=True)
class Case:
    data: pd.DataFrame
    xs: list
    ys: list
    errors: str
    is_weighted: bool
    intercept: bool

    def options(self):
        data = self.data
        errors = {
            "cluster": {"clusters": data.a},
            "two-way": {"clusters": data[["a", "b"]]},
            "time": {"time": data.t},
            "ridge": {"ridge": 3.0},
        }.get(self.errors, {"cov_type": self.errors})
        return errors | {"weights": data.w if self.is_weighted else None}

    def ols(self, **more):
        options = self.options() | {"intercept": self.intercept} | more
        return ef.ols(self.data[self.xs], self.data[self.ys], **options)

    def lm(self, extra="", **more):
        right = " + ".join([str(int(self.intercept)), *self.xs])
        return ef.lm(f"{' + '.join(self.ys)} ~ {right}{extra}", self.data, **self.options() | more)

    def of(self, data):
        return replace(self, data=data)

    def with_gaps(self, rng, names):
        gaps = {name: self.data[name].mask(rng.random(len(self.data)) < 0.06) for name in names}
        return self.of(self.data.assign(**gaps))

    def labels(self):
        """The columns that its options read."""
        read = {"cluster": ["a"], "two-way": ["a", "b"], "time": ["t"]}.get(self.errors, [])
        return read + ["w"] * self.is_weighted


def draw(seed, errors=ERRORS):
    rng = np.random.default_rng(seed)
    n, p, m = 3 * int(rng.integers(50, 70)), int(rng.integers(1, 5)), int(rng.integers(2, 4))
    x = rng.standard_normal((n, p)) * 10.0 ** rng.integers(-1, 2, p) + rng.integers(0, 3, p)
    a, g = rng.integers(12, size=n), np.sort(rng.integers(3, size=n))
    # In the first group every cell of the two labels has one row, and in the others several.
    b = np.where(g == 0, pd.Series(a).groupby([g, a]).cumcount(), rng.integers(7, size=n))
    shocks = rng.standard_normal((n, m)) + rng.standard_normal((12, m))[a]
    y = x @ rng.standard_normal((p, m)) + shocks * (1 + abs(x[:, :1]) / abs(x[:, 0]).mean())
    xs, ys = [f"x{j}" for j in range(p)], [f"y{j}" for j in range(m)]
    data = pd.DataFrame(np.c_[x, y].round(3), columns=xs + ys).assign(a=a, b=b, g=g)
    data["t"], data["f"] = rng.integers(45, size=n), rng.integers(5, size=n)
    data["w"] = rng.uniform(0.5, 2, n).round(2) * (rng.random(n) > 0.05)
    if rng.random() < 0.3:
        data["twice"] = 2 * data.x0
        xs.append("twice")
    kind = errors[seed % len(errors)]
    return rng, Case(data, xs, ys, kind, rng.random() < 0.5, rng.random() < 0.75)


def without(*kinds):
    return [kind for kind in ERRORS if kind not in kinds]


def assert_same(fit, expected, pick=lambda name, values: values, rtol=1e-9, fields=FIELDS):
    for name in fields.split()[: 4 if expected.cov_type is None else None]:
        found, wanted = pick(name, np.asarray(getattr(fit, name))), getattr(expected, name)
        # A small coefficient is held to the size of the others.
        size = np.nanmax(abs(np.append(wanted, 0)))
        np.testing.assert_allclose(
            np.squeeze(found), np.squeeze(wanted), rtol, rtol * size, err_msg=name
        )


def member(place):
    return lambda name, values: values[place]


@pytest.mark.parametrize("seed", SEEDS)
def test_dropping_is_fitting_the_complete_rows(seed):
    rng, case = draw(seed)
    gapped = case.with_gaps(rng, ["x0", *case.ys[:2], *case.labels()])
    complete = gapped.of(gapped.data.dropna())
    assert_same(gapped.ols(missing="drop"), complete.ols())
    assert_same(gapped.ols(missing="drop", by=case.data.g), complete.ols(by=complete.data.g))
    if case.errors != "ridge":
        terms = " + C(f) + ns(t, df=2)"
        assert_same(gapped.lm(terms, missing="drop"), complete.lm(terms))
    if case.errors in without("hc2", "hc3", "hac", "ridge"):
        assert_same(gapped.lm(" | f + t", missing="drop"), complete.lm(" | f + t"))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_zero_weight_is_an_absent_row(seed):
    case = replace(draw(seed)[1], is_weighted=True)
    assert_same(case.ols(), case.of(case.data[case.data.w > 0]).ols())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_group_is_its_own_fit(seed):
    rng, case = draw(seed)
    case = case.of(case.data.sample(frac=1, random_state=seed))
    # One group has a column that the others' would not show to be useless.
    case.data.loc[case.data.g == 2, case.xs[-1]] *= rng.integers(2)
    for fit in (Case.ols, *[Case.lm] * (case.errors != "ridge")):
        whole = fit(case, by=case.data.g)
        for g, rows in case.data.groupby("g"):
            assert_same(whole, fit(case.of(rows)), member(g))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_response_is_its_own_fit(seed):
    rng, case = draw(seed)
    gapped = case.with_gaps(rng, ["x0", *case.ys[1:], *case.labels()])
    for fit in (Case.ols, *[Case.lm] * (case.errors != "ridge")):
        together, apart = fit(case), fit(gapped, missing="per_response")
        for j, y in enumerate(case.ys):

            def pick(name, values, j=j):
                return values[..., j] if values.ndim else values

            assert_same(together, fit(replace(case, ys=[y])), pick)
            own = fit(replace(gapped, ys=[y]), missing="drop")
            assert_same(apart, own, pick, fields=FIELDS.replace("coef intercept", "rank n_dropped"))
            estimates = apart.table()["coef"].loc[y]
            np.testing.assert_allclose(estimates, own.table()["coef"], 1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_member_of_a_batch_is_its_own_fit(seed):
    rng, case = draw(seed, without("two-way"))
    case = case.with_gaps(rng, ["x0", case.ys[0]])

    def stacked(column):
        values = np.asarray(column)
        return values.reshape(3, -1, *values.shape[1:]) if values.ndim else column

    options = {name: stacked(value) for name, value in case.options().items()}
    shared = {"missing": "drop"} | ({"lags": 2} if case.errors in ("hac", "time") else {})
    if case.errors == "time":
        options["time"] = options["time"][0]
        case = case.of(case.data.assign(t=np.tile(options["time"], 3)))
    x, y = stacked(case.data[case.xs]), stacked(case.data[case.ys])
    batch = ef.ols(x, y, intercept=case.intercept, **options, **shared)
    models = ef.pca(x, 1, weights=options["weights"], missing="drop")
    for i, rows in enumerate(np.split(np.arange(len(case.data)), 3)):
        own = case.of(case.data.iloc[rows])
        assert_same(batch, own.ols(**shared), member(i))
        model = ef.pca(x[i], 1, weights=own.options()["weights"], missing="drop")
        np.testing.assert_allclose(models.components[i], model.components, 1e-9, 1e-12)


@pytest.mark.parametrize("seed", SEEDS)
def test_absorbing_is_fitting_indicators(seed):
    rng, case = draw(seed, without("hc2", "hc3", "hac", "ridge"))
    case = case.of(case.data.assign(h=case.data.f + case.data.g, k=case.data.t % 4))
    case = replace(case.with_gaps(rng, ["x0", case.ys[0]]), intercept=True)
    factors = rng.permutation(["f", "g", "h", "k"])[: rng.integers(1, 5)]
    fit = case.lm(" | " + " + ".join(factors), missing="drop")
    assert fit.n_singletons == 0
    expected = case.lm("".join(f" + C({factor})" for factor in factors), missing="drop")

    def slopes(name, values):
        return values[: len(case.xs)] if values.ndim == 2 else values

    assert_same(expected, fit, slopes, fields="coef r2 sigma n_samples stderr pvalue df_resid")
    np.testing.assert_allclose(fit.predict(case.data), expected.predict(case.data), 1e-9, 1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_source_is_memory(seed, tmp_path):
    rng, case = draw(seed)
    case = case.with_gaps(rng, ["x0", case.ys[0], *case.labels()])
    x, y = (case.data[names].to_numpy() for names in (case.xs, case.ys))
    options = case.options() | {"intercept": case.intercept, "missing": "drop"}
    labels = [{}, {"by": case.data.g}, {"absorb": case.data.f}]
    options |= labels[
        rng.integers(3 if case.errors in without("hc2", "hc3", "hac", "ridge") else 2)
    ]
    np.save(tmp_path / "x.npy", x)
    sources = [
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        scipy.sparse.csc_array(x),
        need("dask.array").from_array(x, (int(rng.integers(40, 90)), -1)),
        need("polars").from_numpy(x),
    ]
    expected, weights = ef.ols(x, y, **options), options["weights"]
    components = ef.pca(x, 1, weights=weights, missing="drop").components
    for source in sources:
        assert_same(ef.ols(source, y, **options), expected)
        model = ef.pca(source, 1, weights=weights, missing="drop")
        np.testing.assert_allclose(model.components, components, 1e-9, 1e-12)
    plain = replace(case, errors="ridge" if case.errors == "ridge" else "classical")
    chunks = np.array_split(np.arange(len(x)), 5)
    weights = np.ones(len(x)) if weights is None else weights.to_numpy()
    stream = ef.moments(((x[i], y[i], weights[i]) for i in chunks), missing="drop")
    fit = stream.ols(intercept=case.intercept, ridge=plain.options().get("ridge", 0.0))
    assert_same(fit, plain.ols(missing="drop"))


@pytest.mark.parametrize("seed", SEEDS)
def test_float32_is_float64_of_the_same_decimals(seed):
    rng, case = draw(seed, without("ridge"))
    data = case.data.assign(dose=(case.data.f + 1) / 10, year=2000.0 + case.data.t // 4)
    case = case.of(data.astype(float))
    narrowed = data.columns if rng.random() < 0.5 else data.columns[rng.random(data.shape[1]) < 0.5]
    single = case.of(case.data.astype(dict.fromkeys(narrowed, np.float32)))
    terms = [
        "C(dose)",
        "I(dose > 0.3):x0",
        "year + I(year^2)",
        "floor(10 * dose)",
        "log(dose) * x0",
    ]
    extra = "".join(f" + {term}" for term in rng.permutation(terms)[:2])
    fields = FIELDS.replace("pvalue", "rank")
    for by in (None, "g"):
        fit, expected = single.lm(extra, by=by), case.lm(extra, by=by)
        assert fit.labels.variables == expected.labels.variables
        assert_same(fit, expected, rtol=1e-4, fields=fields)
        np.testing.assert_allclose(fit.predict(single.data), expected.predict(data), 1e-4, 1e-3)
    assert_same(single.ols(), case.ols(), rtol=1e-4, fields=fields)


def widened(rng, case):
    """x with more columns than rows, y and any weights."""
    x, y, weights = (case.data[names].to_numpy()[:40] for names in (case.xs, case.ys, "w"))
    x = np.c_[x, rng.poisson(0.2, (len(x), 90))]
    return x, y, weights if case.is_weighted else None


@pytest.mark.parametrize("seed", SEEDS)
def test_a_wide_ridge_is_least_squares_with_more_rows(seed):
    rng, case = draw(seed)
    x, y, weights = widened(rng, case)
    p = x.shape[1]
    roots = np.ones((len(x), 1)) if weights is None else np.sqrt(weights[:, None])
    rows = np.r_[np.c_[x, np.full(len(x), case.intercept)] * roots, np.eye(p, p + 1) * 3**0.5]
    coef = np.linalg.lstsq(rows, np.r_[y * roots, np.zeros((p, y.shape[1]))])[0][:p]
    options = {"weights": weights, "intercept": case.intercept}
    fits = [ef.ols(form, y, ridge=3.0, **options) for form in (x, scipy.sparse.csr_array(x))]
    for fit in [*fits, ef.ridge_cv(x, y, [3.0], folds="loo", **options)]:
        np.testing.assert_allclose(fit.coef, coef, 0, 1e-10 * abs(coef).max())
    np.testing.assert_allclose(fits[0].r2, fits[1].r2, 1e-9)
    covariance = ef.covariance(x)
    np.testing.assert_allclose(covariance, np.cov(x, rowvar=False), 1e-10, 1e-13)
    assert np.array_equal(covariance, covariance.T)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_iterated_sparse_ridge_is_the_dense_one(seed, monkeypatch):
    monkeypatch.setattr(Costs, "steps_before_factoring", lambda *_: 1000)
    rng, case = draw(seed)
    x, y, weights = (case.data[names].to_numpy() for names in (case.xs[:1], case.ys, "w"))
    x = np.c_[x, rng.poisson(0.02, (len(x), 50))]
    options = {"weights": weights if case.is_weighted else None, "ridge": 3.0}
    fit, dense = (ef.ols(form, y, **options) for form in (scipy.sparse.csr_array(x), x))
    assert fit.solver == "dual" != dense.solver
    np.testing.assert_allclose(fit.coef, dense.coef, 0, 1e-10 * abs(dense.coef).max())
    np.testing.assert_allclose(fit.predict(x), dense.predict(x), 1e-9, 1e-9)
    np.testing.assert_allclose(fit.r2, dense.r2, 1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fold_of_pls_is_a_fit_to_the_other_rows(seed):
    rng, case = draw(seed)
    x, y, _ = widened(rng, case)
    folds = rng.permutation(len(x)) % rng.integers(2, 8)
    # This variable is constant without the first fold, and the next has a wild value there.
    x[:, -1] = np.where(folds == 0, rng.random(len(x)), 0.3)
    x[np.argmax(folds == 0), -2] = 1e6
    scale = bool(seed % 2)
    errors = np.zeros((3, *y.shape))
    for fold in np.unique(folds):
        held = folds == fold
        fit = ef.pls(x[~held], y[~held], 3, scale=scale)
        errors[:, held] = [fit.with_k(k).residuals(x[held], y[held]) for k in (1, 2, 3)]
    fit = ef.pls(x, y, 3, scale=scale, folds=folds)
    np.testing.assert_allclose(fit.cv_rmse, np.sqrt(np.mean(errors**2, axis=1)), 1e-8)
    np.testing.assert_allclose(fit.coef, ef.pls(x, y, 3, scale=scale).coef, 1e-7, 1e-12)
    np.testing.assert_allclose(y - fit.cross_predict(x, y), errors[2], 1e-8, 1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_window_is_the_fit_to_its_rows(seed):
    rng, case = draw(seed, ["classical", "ridge"])
    case = case.with_gaps(rng, ["x0", "y1"])
    for fit in (Case.ols, *[Case.lm] * (case.errors != "ridge")):
        windows = fit(case, window=30, by=case.data.g, missing="drop")
        for end in rng.choice(np.flatnonzero(case.data.groupby("g").cumcount() > 20), 3):
            group = case.data.g[end]
            rows = case.data[: end + 1].query("g == @group").tail(30)
            assert_same(windows[group, end], fit(case.of(rows), missing="drop"))


@pytest.mark.parametrize("seed", SEEDS)
def test_responses_beside_a_formula_are_those_within_it(seed):
    rng, case = draw(seed, without("ridge"))
    case = case.with_gaps(rng, ["x0", "y1"])
    for missing in ("drop", "per_response"):
        beside = replace(case, ys=[]).lm(" + C(f)", y=case.data[case.ys], missing=missing)
        assert_same(beside, case.lm(" + C(f)", missing=missing))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pair_of_means_is_a_coefficient(seed):
    case = replace(draw(seed, without("ridge"))[1], intercept=True)
    fit = case.lm(" + C(f) + C(g)")
    pairs = fit.means("g").pairwise()
    np.testing.assert_allclose(pairs.estimate[:2], -fit.coef[-2:], 1e-8)
    np.testing.assert_allclose(pairs.stderr[:2], fit.stderr[-2:], 1e-8)

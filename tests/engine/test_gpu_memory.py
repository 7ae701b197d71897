"""Memory on a GPU, with CuPy's pool capped as if the card were small."""

import gc
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._engine.backend import fallback
from tests.libraries import assert_close, need_cupy

pytestmark = [pytest.mark.backends("cupy"), pytest.mark.not_on("cupy-large"), pytest.mark.slow]

ROWS, COLUMNS = 60_000, 20
GROUPS = np.arange(ROWS) * 7 % 50
WEIGHTS = 1 + GROUPS / 50


def collinear(x):
    x *= 1e-5
    x += x[:, :1] * 1e5


def with_gaps(x):
    x[::97, 1] = np.nan


def slopes(**options):
    return lambda x, y, **where: ef.ols(x, y, **options, **where).stderr


def variances(k, shape=None, **options):
    def analyse(x, _, **where):
        return ef.pca(x.reshape(shape or x.shape), k, **options, **where).explained_variance

    return analyse


# Each may come with a change to the data.
BOUNDED = {
    "ols": slopes(weights=WEIGHTS),
    "hc3": slopes(cov_type="hc3"),
    "clusters": slopes(clusters=GROUPS),
    "lags": slopes(lags=2),
    "by": lambda x, y, **where: ef.ols(x[:, :12], y, by=GROUPS, **where).stderr,
    "collinear": (slopes(cov_type="hc1"), collinear),
    "gaps": (slopes(missing="drop"), with_gaps),
    "pca": variances(3, scale=True),
    "collinear pca": (variances(None), collinear),
    "wide pca": variances(2, (200, -1)),
    "covariates": variances(2, covariates=WEIGHTS),
    "covariance": lambda x, _, **where: ef.covariance(x, **where),
    "moments": lambda x, y, **where: ef.moments(x, y, **where).ols().coef,
    "pcr": lambda x, y, **where: ef.pcr(x, y, "cv", folds=2, **where).cv_mse,
    "pls": lambda x, y, **where: ef.pls(x, y, "cv", **where).cv_mse,
    "ridge_cv": lambda x, y, **where: ef.ridge_cv(x, y, [1, 1e4], **where).cv_mse,
    "predict": lambda x, y, **where: ef.ols(x, y, **where).predict(x),
}
COPYING = {
    "absorb": slopes(absorb=GROUPS, cov_type="hc1"),
    "robust by": slopes(by=GROUPS % 2, cov_type="hc1"),
    "limits": lambda x, y, **where: ef.pls(x, y, 1, **where).with_limits(x, y).coef,
}


@contextmanager
def card_of(size):
    cupy = need_cupy()
    pool = cupy.get_default_memory_pool()
    gc.collect()
    pool.free_all_blocks()
    pool.set_limit(size=size + pool.total_bytes())
    try:
        yield cupy
    finally:
        pool.set_limit(size=0)


@pytest.mark.parametrize("place", ["half the card", "twice the card"])
@pytest.mark.parametrize("name", BOUNDED | COPYING)
def test_a_small_result_needs_little_room(xp, rng, name, place, monkeypatch):
    analyse = (BOUNDED | COPYING)[name]
    analyse, change = analyse if isinstance(analyse, tuple) else (analyse, None)
    x = rng.standard_normal((ROWS, COLUMNS)) / np.arange(1, COLUMNS + 1)
    y = x[:, 0] + rng.standard_normal(ROWS)
    change and change(x)
    expected = analyse(x, y)
    # A small card has no room for the fixed needs of a wide or adjusted PCA.
    is_small = place == "twice the card" and name in ("wide pca", "covariates")
    if name in BOUNDED and not is_small:
        monkeypatch.setattr(fallback, "device_for", lambda *_: None)
    size = x.nbytes + y.nbytes
    with card_of(2 * size if place == "half the card" else size // 2) as cupy:
        given = map(cupy.asarray if place == "half the card" else np.asarray, (x, y))
        found = analyse(*given, backend="cupy")
    assert isinstance(found, cupy.ndarray)
    assert_close(found, expected, 1e-7, 1e-12 * abs(expected).max())


@pytest.mark.parametrize("view", [np.transpose, lambda x: x.T[:, 1:]], ids=["columns", "gaps"])
def test_the_host_takes_rows_of_any_layout(xp, rng, view):
    x = rng.standard_normal((COLUMNS, ROWS))
    y = x[-1] + rng.standard_normal(ROWS)
    with card_of(int(1.8 * x.nbytes)) as cupy:
        fit = ef.ols(view(cupy.asarray(x)), cupy.asarray(y), absorb=GROUPS)
    assert_close(fit.stderr, ef.ols(view(x), y, absorb=GROUPS).stderr, 1e-10)


def test_a_wide_calibration_is_not_refused(xp, rng):
    x, y = rng.standard_normal((100, 10_000)), rng.standard_normal(100)
    with card_of(2 * x.nbytes) as cupy:
        there = cupy.asarray(x)
        assert_close(ef.pls(there, y, 2).coef, ef.pls(x, y, 2).coef, 0, 1e-12)
        assert_close(ef.ridge_cv(there, y).cv_mse, ef.ridge_cv(x, y).cv_mse, 1e-8)


def test_a_result_that_cannot_fit_is_refused_at_once(xp, rng):
    x = rng.standard_normal((20_000, COLUMNS))
    with card_of(2 * x.nbytes) as cupy:
        there = cupy.asarray(x)
        model = ef.pca(there)
        large = [model.transform, model.inverse_transform, model.contributions]
        large += [
            lambda x: ef.covariance(x[:2000].T),
            lambda x: ef.pca(x.T),
            partial(ef.impute, k=2),
        ]
        for analyse in large:
            with pytest.raises(ValueError, match="needs about .* this device has"):
                analyse(there)
        assert ef.pca(there, 2).transform(there).shape == (len(x), 2)

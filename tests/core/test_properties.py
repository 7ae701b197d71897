"""What must hold for any data. The examples are seeded, so every run checks the same ones."""

import numpy as np
import pytest

import eigenfit as ef
from tests import exact
from tests.examples import N, P
from tests.libraries import assert_close, host

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
seeded = hypothesis.settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)


@st.composite
def problems(draw):
    """On a grid of 2^-24, so that the shifts and scalings below are exact."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    x = exact.with_spectrum(rng, N, np.logspace(0, -draw(st.floats(0, 5)), P)) * N**0.5
    y = x @ rng.standard_normal(P) + draw(st.sampled_from([1e-5, 1, 100])) * rng.standard_normal(N)
    return np.round(x * 2**24) / 2**24, np.round(y * 2**24) / 2**24, rng


def per_column(values):
    return st.lists(values, min_size=P, max_size=P).map(np.array)


def assert_same(xp, x, y, expected_x, expected_y, *, weights=None, unit=1.0):
    fit, expected = ef.ols(xp(x), xp(y), weights=xp(weights)), ef.ols(expected_x, expected_y)
    assert_close(host(fit.coef) * unit, expected.coef, 0, 1e-10 * np.abs(expected.coef).max())
    assert_close(fit.r2, expected.r2, 1e-10, 1e-13)
    model, expected = ef.pca(xp(x), scale=True, weights=xp(weights)), ef.pca(expected_x, scale=True)
    assert_close(model.explained_variance_ratio, expected.explained_variance_ratio, 1e-8)
    matrices = [
        m.components.T * m.explained_variance @ m.components for m in (host(model), expected)
    ]
    assert_close(*matrices, 0, 1e-12)
    # An orthogonal design has tied variances, and rounding alone then decides its axes.
    if -np.diff(expected.explained_variance).max() > 1e-8:
        assert_close(model.components, expected.components, 0, 1e-6)


@seeded
@hypothesis.given(problem=problems(), shift=per_column(st.integers(-(2**26), 2**26)))
def test_shifting(xp, problem, shift):
    x, y, _ = problem
    assert_same(xp, x + shift, y + shift[0], x, y)


@seeded
@hypothesis.given(problem=problems(), powers=per_column(st.integers(-700, 700)))
def test_scaling(xp, problem, powers):
    x, y, _ = problem
    assert_same(xp, x * 2.0**powers, y, x, y, unit=2.0**powers)


@seeded
@hypothesis.given(problem=problems())
def test_row_order_and_backend(xp, problem):
    x, y, rng = problem
    order = rng.permutation(N)
    assert_same(xp, x[order], y[order], x, y)


@seeded
@hypothesis.given(problem=problems())
def test_whole_weights_are_repeated_rows(xp, problem):
    x, y, rng = problem
    counts = rng.integers(0, 4, N)
    assert_same(xp, x, y, x.repeat(counts, axis=0), y.repeat(counts), weights=counts * 1.0)


@seeded
@hypothesis.given(problem=problems(), cuts=st.lists(st.integers(0, N), max_size=12))
def test_any_chunking_and_merge_order(problem, cuts):
    x, y, rng = problem
    parts = [ef.moments(x[rows], y[rows]) for rows in np.split(np.arange(N), sorted(cuts))]
    while len(parts) > 1:
        parts.append(parts.pop(rng.integers(len(parts))) + parts.pop(rng.integers(len(parts))))
    expected = exact.least_squares(x, y)
    assert_close(parts[0].ols().coef, expected.coef, 0, 1e-8 * np.abs(expected.coef).max())
    assert_close(parts[0].pca().explained_variance, exact.variances(x), 1e-8)

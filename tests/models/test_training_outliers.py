"""Gross training outliers are named, even several alike, and sound samples are not."""

import numpy as np
import pytest

import eigenfit as ef
from tests.libraries import assert_close

METHODS = {
    "pcr": lambda x, y: ef.pcr(x, y, 10),
    "pls": lambda x, y: ef.pls(x, y, 5),
    "scaled": lambda x, y: ef.pls(x, y, 4, scale=True),
    "ridge": ef.ridge_cv,
}
FAULTS = {
    "spike": ([5, 20, 40], lambda rows: rows + (np.arange(401) == 200)),
    "doubled": ([5, 20, 40], lambda rows: 2 * rows),
    # Ridge then has 43 components, at which rows 1 and 4 stand out a little.
    "zero": ([20], np.zeros_like),
}


def mixtures(rng, amounts, p):
    x = amounts @ rng.standard_normal((3, p)) + rng.normal(0, 0.3, (len(amounts), p))
    return x, amounts[:, 0] + rng.normal(0, 0.1, len(amounts))


def named(fit, x, y):
    return list(fit.with_limits(x, y).limits.training_outliers)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("method", METHODS)
def test_just_the_spoilt_spectra_are_named(gasoline, method, fault):
    rows, spoil = FAULTS[fault]
    x, y = gasoline[0].copy(), gasoline[1]
    x[rows] = spoil(x[rows])
    fit = METHODS[method](x, y).with_limits(x, y)
    assert list(fit.limits.training_outliers) == rows
    assert fit.outliers(x)[rows].all()


@pytest.mark.parametrize("k", [4, 21, 43])
def test_no_sound_spectrum_is_named(gasoline, k):
    assert list(ef.outlier_limits(gasoline[0], k).training_outliers) == []


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("samples", "copies", "p", "bad", "scale"),
    [(20, 1, 300, 2, False), (300, 1, 10, 30, True), (25, 3, 60, 2, True)],
)
def test_like_outliers_are_named(xp, rng, samples, copies, p, bad, scale, dtype):
    x = mixtures(rng, rng.standard_normal((samples, 3)), p)[0]
    x[:bad, 3] += 300
    x = np.repeat(x, copies, axis=0) + rng.normal(0, 0.01, (samples * copies, p))
    limits = ef.outlier_limits(xp(x.astype(dtype)), 5, scale=scale)
    assert list(limits.training_outliers) == list(range(bad * copies))


@pytest.mark.parametrize(("skew", "most"), [(np.asarray, 1), (np.exp, 6)], ids=["normal", "skewed"])
def test_sound_sets_seldom_have_any(rng, skew, most):
    alarms, flagged = 0, []
    for _ in range(40):
        x, y = mixtures(rng, skew(rng.standard_normal((540, 3))), 50)
        fit = ef.pls(x[:40], y[:40], 3).with_limits(x[:40], y[:40])
        alarms += len(fit.limits.training_outliers) > 0
        flagged.append([fit.t2(x[40:]) > fit.limits.t2, fit.q(x[40:]) > fit.limits.q])
    assert alarms <= most
    assert_close(np.mean(flagged, axis=(0, 2)), 0.055, 0.5)


@pytest.mark.parametrize("members", [4, 10])
def test_a_rare_category_is_not_named(rng, members):
    x = np.c_[mixtures(rng, rng.standard_normal((100, 3)), 6)[0], np.arange(100) < members]
    y = x.sum(axis=1) + rng.normal(0, 0.1, 100)
    assert named(ef.ridge_cv(x, y), x, y) == []


@pytest.mark.parametrize("k", [14, 15, 18])
@pytest.mark.parametrize("method", [ef.pcr, ef.pls])
def test_models_with_nearly_as_many_components_as_samples(rng, method, k):
    x, y = mixtures(rng, rng.standard_normal((20, 3)), 100)
    x[7] += rng.normal(0, 10, 100)
    assert named(method(x, y, k), x, y) == [7]

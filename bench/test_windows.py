"""Rolling regressions of a long series."""

import numpy as np
import pytest

import eigenfit as ef

from .problems import installed, norm_error

pytestmark = pytest.mark.lanes(backends=["numpy"], dtypes=["float64"])

WINDOW = 250
NAMES = [f"x{j}" for j in range(4)]
# So many windows, evenly spaced, are checked against a fit to their own rows.
CHECKED = 200


def series(n):
    import polars as pl

    values = np.random.default_rng(0).standard_normal((5, n))
    return pl.DataFrame(dict(zip(NAMES, values, strict=False)) | {"y": values.sum(axis=0)})


def rolling(data, window=WINDOW):
    return ef.ols(data[NAMES], data["y"], window=window).coef


def error_of(data, window=WINDOW):
    ends = np.linspace(window, len(data), CHECKED).astype(int)
    rows = (np.c_[np.ones(window), data[end - window : end].to_numpy()] for end in ends)
    error = norm_error(np.array([np.linalg.lstsq(a[:, :-1], a[:, -1])[0][1:] for a in rows]))
    return lambda slopes: error(np.asarray(slopes[ends - 1 - len(data)]))


def test_rolling(race):
    data = series(race.size(1_000_000, 5000))

    def polars_ds():
        import polars_ds as pds

        fit = pds.rolling_lin_reg(*NAMES, target="y", window_size=WINDOW, add_bias=True)
        slopes = data.select(fit.struct.field("coeffs"))["coeffs"][WINDOW - 1 :]
        return slopes.list.to_array(5).to_numpy()[:, :4]

    peers = {"polars-ds": polars_ds} if installed("polars_ds") else {}
    race.target(list(peers), 2)
    race.run(
        f"a window of {WINDOW} at each of {len(data):,} rows, four regressors",
        lambda: rolling(data),
        peers,
        error=error_of(data),
        tolerance=1e-10,
    )


def test_ten_times_the_rows(race):
    data = series(race.size(10_000_000, 10_000))
    tenth = data[: len(data) // 10]
    race.target(["a tenth of the rows"], 1 / 15)
    race.run(
        f"the windows at {len(data):,} rows",
        lambda: rolling(data),
        {},
        baselines={"a tenth of the rows": lambda: rolling(tenth)},
        error=error_of(data),
        tolerance=1e-10,
    )

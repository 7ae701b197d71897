import inspect
import io
import re

import numpy as np
import pytest

import eigenfit as ef
from tests.examples import factors, regression
from tests.libraries import assert_close, need

# Typesetting this would raise, and a legend would hide a label that starts with an underscore.
AWKWARD = r"_$\notacommand{$ <b>"


@pytest.fixture
def ax():
    return need("matplotlib.figure").Figure().subplots()


@pytest.fixture
def plot(ax):
    return need("eigenfit.plot")


def drawn(ax):
    return np.concatenate([np.asarray(marks.get_offsets()) for marks in ax.collections[:1]])


def test_line_band_and_residuals(xp, plot, ax):
    x, y = ef.datasets.load_crickets()
    fit, line = ef.ols(xp(x), xp(y)), np.poly1d(np.polyfit(x, y, 1))
    assert plot.fit(fit, xp(x), xp(y), ax=ax) is ax
    assert_close(drawn(ax), np.c_[x, y])
    assert_close(ax.lines[0].get_ydata(), line(ax.lines[0].get_xdata()))
    band = ax.collections[1].get_paths()[0].vertices
    assert_close(band[:, 1].max(), ef.ols(x, y).predict_interval([20], kind="confidence")[0, 1])
    ax.clear()
    plot.residuals(fit, xp(x), xp(y), ax=ax)
    assert_close(drawn(ax), np.c_[x, y - line(x)], 1e-10)
    assert list(ax.lines[0].get_ydata()) == [0, 0]


def test_scree_and_principal_axes(xp, plot, ax):
    data = np.column_stack(ef.datasets.load_crickets())
    model = ef.pca(xp(data))
    plot.principal_axes(model, xp(data), ax=ax)
    across, up = np.diff(ax.lines[0].get_xydata(), axis=0)[0]
    assert_close(up / across, 4.630748, 1e-6)
    assert ax.get_aspect() == "auto"
    ax.clear()
    assert plot.principal_axes(ef.pca(data * [4, 1]), data * [4, 1], ax=ax).get_aspect() == 1
    ax.clear()
    plot.scree(model, ax=ax)
    assert_close(
        np.array([bar.get_height() for bar in ax.patches]), ef.pca(data).explained_variance_ratio
    )


@pytest.mark.parametrize("p", [2, 50])
def test_every_plot_shows_names_as_written(plot, ax, rng, p):
    pd = need("pandas")
    x = pd.DataFrame(factors(rng, 80, p), columns=[f"{AWKWARD}{j}" for j in range(p)])
    y, groups = (
        pd.Series(x.sum(axis=1) + rng.standard_normal(80), name=AWKWARD),
        [AWKWARD, "b"] * 40,
    )
    fit, model, calibration = ef.ols(x, y), ef.pca(x, 2), ef.pcr(x, y, "cv")
    calls = [
        (plot.fit, ef.ols(x.iloc[:, :1], y), x, y),
        (plot.residuals, fit, x, y),
        (plot.predicted, calibration, x, y),
        (plot.coefficients, calibration),
        (plot.loadings, model, 1),
        (plot.biplot, model, x),
        (lambda *args, ax: plot.scores(*args, groups=groups, ax=ax), model, x),
        *[(plot.principal_axes, model, x)] * (p == 2),
    ]
    for function, *args in calls:
        ax.clear()
        assert function(*args, ax=ax) is ax
        ax.figure.savefig(io.BytesIO(), format="png", dpi=30)
        assert any(AWKWARD in text.get_text() for text in ax.findobj(need("matplotlib.text").Text))


def test_diagnostic_plots(plot, ax, rng):
    x, y = regression(rng)
    x[17], y[17] = x[17] + 9, 200
    fit, model = ef.ols(x, y), ef.pca(x, 2)
    plot.qq(fit, x, y, ax=ax)
    assert_close(drawn(ax)[:, 1], np.sort(fit.studentized_residuals(x, y)))
    for draw in (
        lambda: plot.influence(fit, x, y, ax=ax),
        lambda: plot.outliers(model, x, ef.outlier_limits(x, 2), ax=ax),
    ):
        ax.clear()
        assert draw().texts[0].get_text() == "row 17"
    ax.clear()
    calibration = ef.pcr(x, y, "cv")
    assert_close(
        np.asarray(plot.cv_curve(calibration, ax=ax).lines[0].get_ydata(), float),
        calibration.cv_rmse,
    )
    assert f"{model.explained_variance_ratio[1]:.1%}" in plot.scores(model, x, ax=ax).get_ylabel()


def test_a_million_points_are_thinned_but_outliers_stay(plot, ax, rng):
    x = rng.standard_normal(1_000_000)
    y = x + rng.standard_normal(len(x))
    y[123] = 12
    marks = drawn(plot.fit(ef.ols(x, y), x, y, ax=ax))
    assert len(marks) < 50_000
    assert_close(marks[:, 1].max(), 12)


def test_refusals(plot, ax, rng):
    x, y = regression(rng)
    for call, message in [
        (lambda: plot.fit(ef.ols(x, y), x, y, ax=ax), "one predictor"),
        (lambda: plot.qq(ef.ols(x, x), x, x, ax=ax), "one response"),
        (lambda: plot.scores(ef.pca(x, 1), x, ax=ax), "component=1"),
        (lambda: plot.scores(ef.pca(x), x, groups=[1, 2], ax=ax), "one label for each"),
        (lambda: plot.cv_curve(ef.pcr(x, y, 2), ax=ax), 'k="cv"'),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def texts(ax):
    return [text.get_text() for text in ax.texts]


def test_rows_are_named_by_the_index(plot, ax, rng):
    pd = need("pandas")
    x = pd.DataFrame(rng.standard_normal((40, 3)), index=np.arange(40)[::-1] + 100)
    y, limits, model = (
        x.sum(axis=1) + rng.standard_normal(40),
        ef.outlier_limits(x, 2),
        ef.pca(x, 2),
    )
    x.loc[103] = 30
    for rows in (x, dict(x), x.to_numpy()):
        plot.influence(ef.ols(x, y), rows, y, top=1, ax=ax)
    assert texts(ax) == ["row 103"] * 3
    ax.clear()
    plot.outliers(model, x.rename(index=lambda i: f"{AWKWARD}{i}"), limits, top=1, ax=ax)
    assert texts(ax) == [f"{AWKWARD}103"]


def test_a_training_outlier_is_ringed_and_named(plot, ax, gasoline):
    x, y = gasoline[0].copy(), gasoline[1]
    x[20] = 0
    fit = ef.pcr(x, y, 21).with_limits(x)
    assert fit.t2(x)[20] < fit.limits.t2 and fit.q(x)[20] < fit.limits.q
    plot.outliers(fit, x[10:], ax=ax)
    assert texts(ax) == ["row 10"]
    assert_close(
        np.asarray(ax.collections[1].get_offsets()), np.c_[fit.t2(x), fit.q(x)][[20]], 1e-6
    )
    ax.clear()
    assert len(plot.outliers(fit, x[30:], ax=ax).collections) == 1


def test_coefficients_have_intervals(plot, ax, rng):
    x, y = regression(rng)
    fit = ef.ols(x, np.c_[-y, y], cov_type="hc3")
    plot.coefficients(fit, level=0.9, response=1, ax=ax)
    assert_close(np.array(ax.collections[0].get_segments())[..., 0], fit.conf_int(0.9)[:, 1])
    assert ax.get_legend().get_texts()[0].get_text() == "90% confidence interval"


def test_a_curve_and_its_band(plot, ax, rng):
    t = rng.uniform(-2, 2, 50)
    x, y = np.c_[t, t**2], t**2 + rng.standard_normal(50)
    plot.fit(ef.ols(x, y), x, y, along=t, ax=ax)
    assert_close(ax.lines[0].get_ydata(), np.polyval(np.polyfit(t, y, 2), np.sort(t)), 1e-9)
    assert ax.get_legend().get_texts()[0].get_text() == "95% confidence band"


def test_a_steep_scree_is_logarithmic(plot, ax, rng):
    plot.scree(ef.pca(rng.standard_normal((50, 5)) * [100, 10, 1, 1, 0]), ax=ax)
    assert ax.get_yscale() == "log"
    assert len(ax.lines[0].get_ydata()) == 4


@pytest.mark.parametrize("name", ef.plot.__all__)
def test_each_plot_draws_or_refuses_each_result(plot, ax, rng, name):
    x, y = rng.standard_normal((2, 30, 2))
    results = [ef.pca(x), ef.ols(x, y), ef.ols(x, y, missing="per_response"), ef.ridge_cv(x, y)]
    results += [ef.pcr(x, y, 2, folds=3), ef.pls(x, y, 2, folds=3)]
    given = {"x": x, "y": y, "response": 1, "along": x[:, 0]}
    wanted = inspect.signature(draw := getattr(plot, name)).parameters
    drawn = 0
    for result in results:
        try:
            draw(result, **{key: given[key] for key in given.keys() & wanted}, ax=ax)
            drawn += 1
        except (TypeError, ValueError) as error:
            assert re.search(r"Use |Pass |Fit with|use with_|not a PCA", str(error)), error
    assert drawn


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
def test_groups_positions_and_lost_coefficients(plot, ax, rng):
    pd = need("pandas")
    data = pd.DataFrame(rng.standard_normal((30, 3)), columns=[*"aby"]).assign(g=[*"uvw"] * 10)
    for fit in (ef.lm("y ~ a * g", data), ef.lm("y ~ a", data, by="g")):
        plot.fit(fit, data, along="a", ax=ax)
        assert len(ax.lines) == 3
        plot.residuals(fit, data, ax=ax).clear()
    fit = ef.lm("y ~ a + b", data)
    plot.coefficients(fit, positions=pd.Series({"b": 20, "a": 10}), ax=ax)
    assert_close(ax.lines[1].get_xydata(), np.c_[[10, 20], fit.coef])
    ax.clear()
    plot.coefficients(ef.lm("y ~ a + b + I(2 * b)", data), ax=ax)
    assert np.ma.getmaskarray(ax.collections[1].get_offsets()).any(axis=1).tolist() == [
        False,
        False,
        True,
    ]


def test_other_variables_are_held_fixed(plot, ax, rng):
    pd = need("pandas")
    data = pd.DataFrame(rng.uniform(1, 5, (60, 3)), columns=[*"aby"]).assign(g=[*"uv"] * 30)
    fit = ef.lm("y ~ a + b + g", data)
    plot.fit(fit, data, along="a", ax=ax)
    at, values = ax.lines[1].get_data()
    assert_close(values, fit.predict({"a": at, "b": data.b.mean(), "g": "v"}))
    ax.clear()
    x = data[["a", "b"]].assign(log=np.log(data.a))
    plot.fit(fit := ef.ols(x, data.y), x, data.y, along="a", ax=ax)
    at, values = ax.lines[0].get_data()
    assert_close(values, fit.predict(np.c_[at, np.full(60, data.b.mean()), np.log(at)]))


def test_held_out_predictions_and_their_curve(plot, ax, gasoline):
    x, y = gasoline
    fit = ef.pls(x, y, "cv")
    plot.predicted(fit, x, y, held_out=True, ax=ax)
    assert_close(drawn(ax), np.c_[y, fit.cross_predict(x, y)])
    ax.clear()
    plot.cv_curve(fit, ax=ax)
    assert_close(np.array(ax.lines[0].get_ydata(), float), fit.cv_rmse[: max(10, 2 * fit.k)])


@pytest.mark.parametrize("name", ["loadings", "biplot", "correlations"])
def test_labels_do_not_collide(plot, ax, gasoline, name):
    x = need("pandas").DataFrame(gasoline[0]).add_prefix("wavelength ")
    getattr(plot, name)(ef.pca(x, 2), *[x] * (name != "loadings"), ax=ax)
    ax.figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in ax.texts if text.get_text()]
    assert len(boxes) >= 8 and all(box.count_overlaps(boxes) == 1 for box in boxes)

"""Labels are never rounded, and never ignored."""

import numpy as np
import pytest

import eigenfit as ef
from tests.examples import N, factors, regression
from tests.libraries import assert_close, need

NAMES = ["a", "b", "c", "d"]


def test_large_ids_beside_a_null(rng):
    x, y = regression(rng)
    pd, pl, pa = need("pandas"), need("polars"), need("pyarrow")
    ids = [None, *(10**17 + np.arange(1, N) // 2).tolist()]
    expected = ef.ols(x[1:], y[1:], clusters=np.arange(1, N) // 2).stderr
    nullable = pd.array(ids, dtype="Int64")
    for labels in (
        ids,
        [np.nan, *ids[1:]],
        nullable,
        pd.Series(nullable),
        pd.Index(nullable),
        pd.Categorical(nullable),
        pd.Series(nullable, dtype="category"),
        pd.Series(ids, dtype="int64[pyarrow]"),
        pl.Series(ids),
        pl.Series(ids, dtype=pl.Int128),
        pa.array(ids),
        pa.chunked_array([ids]),
        np.ma.masked_equal([0, *ids[1:]], 0),
    ):
        fit = ef.ols(x, y, clusters=labels, missing="drop")
        assert (fit.n_clusters, fit.n_dropped) == (100, 1), type(labels)
        assert_close(fit.stderr, expected)
    nested = [[np.nan, *ids[1:]]] * 2
    assert ef.ols([x, x], [y, y], clusters=nested, missing="drop").n_clusters.tolist() == [100] * 2
    with pytest.raises(TypeError, match="a label for each row"):
        ef.ols(x, y, clusters="bird")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_series_of_another_name(rng, library):
    data = need(library).DataFrame(dict(zip(NAMES, regression(rng)[0].T, strict=True)))
    fit = ef.ols(data[["a"]], data["c"])
    assert_close(fit.predict(data["a"]), fit.predict(data))
    for call in (
        lambda: fit.predict(data["b"]),
        lambda: fit.residuals(data, data["d"]),
        lambda: ef.pca(data["a"]).transform(data["b"]),
    ):
        with pytest.raises(ValueError, match="lacks '[ac]'"):
            call()


@pytest.fixture
def labelled(rng):
    x, y = regression(rng)
    array, samples = need("xarray").DataArray, {"sample": np.arange(N) + 7}
    return array(x, {**samples, "variable": NAMES}), array(y, samples, name="y")


def test_coordinates_that_disagree(labelled):
    x, y = labelled
    assert_close(
        ef.ols(x, y, weights=abs(y)).coef, ef.ols(x.values, y.values, weights=abs(y.values)).coef
    )
    for options in (
        {"y": y[::-1]},
        {"y": y[::-1].to_series()},
        {"y": y, "weights": abs(y)[::-1]},
        {"y": y, "clusters": (y > 20)[::-1]},
    ):
        with pytest.raises(ValueError, match="indexes of x and .* differ"):
            ef.ols(x, **options)
    with pytest.raises(ValueError, match="dimensions of x and y differ"):
        ef.ols(x[:4].T, y[:4])
    with pytest.raises(ValueError, match="indexes of x and y differ"):
        ef.ols(x.expand_dims(site=["p", "q"]), y.expand_dims(site=["q", "p"]))
    with pytest.raises(ValueError, match="indexes of x and folds differ"):
        ef.pcr(x, y, "cv", folds=(y > 20)[::-1])


def test_coordinates_name_the_variables(labelled):
    x, y = labelled
    for given in (x, x.chunk(sample=50)):
        fit = ef.ols(given, y)
        assert list(fit.table().index) == ["intercept", *NAMES]
        assert_close(np.asarray(fit.predict(given[:, ::-1])), fit.predict(x.values))
    model = ef.pca(x.T, 2, variables="rows")
    assert_close(model.transform(x.T[::-1]), ef.pca(x.values, 2).transform(x.values), 0, 1e-11)
    with pytest.raises(ValueError, match="lacks 'd'"):
        fit.predict(x[:, :3])
    gapped = x.where(x < 9)[:, ::-1]
    assert ef.impute(gapped, 1).where(gapped.notnull()).identical(gapped)


def test_a_covariance_matrix_with_its_rows_in_another_order(rng):
    matrix = need("pandas").DataFrame([[1.0, 2], [2, 9]], ["b", "a"], ["a", "b"])
    with pytest.raises(ValueError, match="different orders"):
        ef.pca_from_covariance(matrix)


def test_plots_refuse_what_belongs_to_other_data(rng):
    pd = need("pandas")
    x = pd.DataFrame(factors(rng, 30, 4), columns=NAMES)
    model, limits = ef.pca(x, 2), ef.outlier_limits(x, 2)
    for other, its_limits, message in [
        (model, ef.outlier_limits(x, 2, scale=True), "same scale="),
        (ef.pca(x, 2, scale=True), limits, "same scale="),
        (ef.pca(x, 2, center=False), limits, "center=True"),
        (model, ef.outlier_limits(x.add_prefix("z"), 2), "other variables"),
        (model, ef.outlier_limits(x.values[:, :3], 2), "other variables"),
    ]:
        with pytest.raises(ValueError, match=message):
            ef.plot.outliers(other, x, its_limits)
    for plot in (ef.plot.scores, ef.plot.outliers):
        with pytest.raises(ValueError, match="indexes of x and groups differ"):
            plot(model, x, groups=(x["a"] > 3)[::-1])
    need("matplotlib.pyplot").close("all")


def test_a_list_of_frames_is_matched_by_name(rng):
    x, y = regression(rng)
    frame = need("pandas").DataFrame(x, columns=NAMES)
    fits = ef.ols([frame, frame[NAMES[::-1]]], [y, y])
    assert_close(fits.coef, np.stack([ef.ols(x, y).coef] * 2))
    assert_close(ef.ols(frame, y).predict([frame[NAMES[::-1]]])[0], ef.ols(x, y).predict(x))
    with pytest.raises(ValueError, match="lacks 'a'"):
        ef.ols([frame, frame.rename(columns={"a": "z"})], [y, y])


def test_a_selected_variable_is_known_by_its_label(rng):
    xr = pytest.importorskip("xarray")
    x = xr.DataArray(rng.standard_normal((30, 2)), dims=("s", "v"), coords={"v": ["a", "b"]})
    y = 2 * x.values[:, 0]
    for fit in (ef.ols(x.sel(v="a"), y), ef.ols(x.sel(v=["a"]), y)):
        np.testing.assert_allclose(fit.predict(x.sel(v="a")), y)
        np.testing.assert_allclose(fit.predict(x.rename("levels").sel(v="a")), y)
        with pytest.raises(ValueError, match="lacks 'a'"):
            fit.predict(x.sel(v="b"))


def test_coordinates_that_are_not_indexes(rng):
    xr = pytest.importorskip("xarray")
    coords = {"id": ("s", np.arange(30)), "gene": ("v", ["a", "b"])}
    x = xr.DataArray(rng.standard_normal((30, 2)), dims=("s", "v"), coords=coords)
    y = (x * [1, 2]).sum("v")
    np.testing.assert_allclose(ef.ols(x, y).predict(x[:, ::-1]), y)
    with pytest.raises(ValueError, match="coordinates of x and y differ"):
        ef.ols(x, y[::-1])


@pytest.mark.parametrize("library", ["pandas", "xarray"])
def test_lists_of_series_are_matched_by_label(rng, library):
    pd = pytest.importorskip("pandas")
    pytest.importorskip(library)
    frame = pd.DataFrame(rng.standard_normal((30, 3)), columns=["a", "b", "c"])
    y = frame @ [1, 2, 3]

    def listed(*series):
        return [s if library == "pandas" else s.to_xarray() for s in series]

    rows = listed(frame.iloc[0], frame.iloc[1][::-1])
    np.testing.assert_allclose(ef.ols(frame, y).predict(rows), y[:2])

    model = ef.pca(listed(frame.a, frame.b, frame.c), 2, variables="rows")
    scores = model.transform(listed(frame.c, frame.a, frame.b))
    np.testing.assert_allclose(scores, ef.pca(frame, 2).transform(frame), atol=1e-12)

    with pytest.raises(ValueError, match=r"x\[0\] and x\[1\] differ"):
        ef.pca(listed(frame.a, frame.b[::-1]), variables="rows")
    with pytest.raises(ValueError, match="x and y differ"):
        ef.ols(listed(*(frame.iloc[i] for i in range(30))), y[::-1])

    halves, groups = [frame[:15], frame[15:]], pd.Series(np.arange(30) // 3)
    fit = ef.ols(halves, listed(y[:15], y[15:]), clusters=listed(groups[:15], groups[15:]))
    np.testing.assert_allclose(fit.coef, [[1, 2, 3]] * 2)
    assert fit.n_clusters.tolist() == [5, 5]
    with pytest.raises(ValueError, match="x and y differ"):
        ef.ols([frame, frame], listed(y, y[::-1]))


def test_a_list_is_labelled_by_what_selected_its_pieces(rng):
    xr = pytest.importorskip("xarray")
    coords = {"b": ["p", "q"], "v": ["a", "c"], "year": 2020}
    x = xr.DataArray(rng.standard_normal((2, 30, 2)), coords, ("b", "s", "v"), "levels")
    y = x.sum("v")
    np.testing.assert_allclose(ef.ols(x, list(y)).coef, 1)
    with pytest.raises(ValueError, match="x and y differ"):
        ef.ols(x, list(y[::-1]))
    variables = list(x[0].T)
    model = ef.pca(variables, variables="rows")
    np.testing.assert_allclose(model.transform(variables[::-1]), model.transform(variables))


def test_missing_numpy_strings_are_missing_labels(rng):
    x, y = rng.standard_normal((2, 40))
    labels = [np.nan if i < 6 else "abcd"[i % 4] for i in range(40)]
    strings = np.array(labels, np.dtypes.StringDType(na_object=np.nan))
    fit = ef.ols(x, y, clusters=strings, missing="drop")
    assert fit.n_dropped == 6
    assert_close(fit.stderr, ef.ols(x[6:], y[6:], clusters=labels[6:]).stderr)


def test_sparse_labels_across_many_stretches(rng):
    codes = rng.integers(300, size=100_000)
    x, y = rng.standard_normal((2, len(codes)))
    expected = ef.ols(x[codes > 0], y[codes > 0], clusters=codes[codes > 0])
    fit = ef.ols(x, y, clusters=np.where(codes, codes * 1e9 + 0.5, np.nan), missing="drop")
    assert fit.n_clusters == 299
    assert_close(fit.stderr, expected.stderr)

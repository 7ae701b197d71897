import datetime

import numpy as np
import pytest

import eigenfit as ef
from tests.examples import N, lstsq, regression
from tests.libraries import assert_close, need

NAMES = ["a", "b", "c", "d"]


@pytest.fixture(params=["pandas", "polars", "pyarrow"])
def frame(request):
    library = need(request.param)
    return library.table if request.param == "pyarrow" else library.DataFrame


def columns(table):
    table = table.reset_index() if hasattr(table, "reset_index") else table
    return need("narwhals").from_native(table).to_dict(as_series=False)


def test_names_are_kept_and_matched(frame, rng):
    x, y = regression(rng)
    named = dict(zip(NAMES, x.T, strict=True))
    fit, model = ef.ols(frame(named), frame({"y": y})["y"]), ef.pca(frame(named), 2)
    assert type(fit.table()) is type(model.loadings()) is type(frame(named))
    table = columns(fit.table())
    assert table["term"] == ["intercept", *NAMES]
    assert_close(np.array(table["coef"]), np.r_[lstsq(x, y)[::-1]], 1e-11)
    assert_close(np.array(table["ci_high"][1:]), fit.conf_int()[:, 1])
    assert columns(model.loadings()) == {
        "variable": NAMES,
        "PC1": [*model.components[0]],
        "PC2": [*model.components[1]],
    }
    assert columns(model.top_variables(1, 1))["variable"] == [
        NAMES[abs(model.components[1]).argmax()]
    ]
    shuffled = frame({"note": ["text"] * N, **dict(reversed(named.items()))})
    assert_close(fit.predict(shuffled), fit.predict(x))
    assert_close(model.transform(shuffled), model.transform(x), 0, 1e-12)
    with pytest.raises(ValueError, match="x lacks 'c', 'd'"):
        fit.predict(frame({"a": y, "b": y}))


def test_several_named_responses(frame, rng):
    x, y = regression(rng)
    fit = ef.ols(frame({"a": x[:, 0]}), frame({"u": y, "v": 2 * y}))
    table = columns(fit.table())
    assert (table["response"], table["term"]) == (["u", "u", "v", "v"], ["intercept", "a"] * 2)
    assert_close(np.array(table["coef"][1::2]), fit.coef[0])
    swapped = fit.residuals(x[:, 0], frame({"v": 2 * y, "u": y}))
    assert_close(swapped, fit.residuals(x[:, 0], np.c_[y, 2 * y]))


def test_booleans_and_nulls(frame, rng):
    x, y = regression(rng)
    flags, counts = (x[:, 0] > 3).tolist(), np.round(x[:, 1]).astype(int).tolist()
    data = frame(
        {"flag": [None, *flags[1:]], "count": [counts[0], None, *counts[2:]], "c": x[:, 2]}
    )
    if hasattr(data, "convert_dtypes"):
        assert ef.ols(data, y, missing="drop").n_dropped == 2
        data = data.convert_dtypes()
    with pytest.raises(ValueError, match=r"1 missing .* column 'flag'.*missing=\"drop\""):
        ef.ols(data, y)
    fit = ef.ols(data, y, missing="drop")
    assert fit.n_dropped == 2
    assert_close(fit.coef, lstsq(np.c_[flags, counts, x[:, 2]][2:], y[2:])[0], 1e-11)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,5", "2,5", "3"], "'bad' of x .* such as '1,5'.*decimal=\",\".*get_dummies"),
        (["1", "n.d.", "3"], "such as 'n.d.'.*na_values"),
        ([datetime.datetime(2020, 1, day) for day in (1, 2, 3)], "'bad' of x .*2020.*days since"),
    ],
)
def test_text_and_dates_are_refused(frame, values, message):
    with pytest.raises(TypeError, match=message):
        ef.pca(frame({"good": [1, 2, 4], "bad": values}))


def test_categories_are_refused_even_when_numeric():
    pd = need("pandas")
    with pytest.raises(TypeError, match=r"'dose'.*get_dummies"):
        ef.pca(pd.DataFrame({"dose": pd.Categorical([1, 2, 5])}))
    with pytest.raises(ValueError, match="repeated column names"):
        ef.pca(pd.DataFrame(np.eye(2), columns=["a", "a"]))
    with pytest.raises(TypeError, match="lazy"):
        ef.pca(need("polars").LazyFrame({"a": [1, 2]}))


@pytest.mark.parametrize("argument", ["y", "weights", "clusters"])
def test_indexes_that_disagree(rng, argument):
    pd = need("pandas")
    x, y = regression(rng)
    given = {"y": pd.Series(y), "weights": pd.Series(abs(y)), "clusters": pd.Series(y > 20)}
    given[argument] = given[argument].sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match=f"indexes of x and {argument} differ"):
        ef.ols(pd.DataFrame(x), **given)


def test_genes_as_rows(spellman):
    genes = need("pandas").DataFrame(spellman.expression.T, index=spellman.genes)
    model = ef.pca(genes, 3, variables="rows")
    assert model.top_variables(0, 5).index[0] == "YBR092C"
    assert_close(model.transform(genes[::-1]), model.transform(spellman.expression.T), 0, 1e-12)


def test_a_warning_names_the_columns(rng):
    x = need("pandas").DataFrame(regression(rng)[0], columns=NAMES)
    with pytest.warns(
        ef.RankWarning, match="Columns 'a', 'total', 'b'|'a', 'b', 'total'"
    ) as caught:
        ef.ols(x.assign(total=x.a + x.b), x.c**2)
    assert caught[0].filename == __file__


def test_a_labelled_covariance_matrix(rng):
    x = need("pandas").DataFrame(regression(rng)[0], columns=NAMES)
    model = ef.pca_from_covariance(x.cov(), 2, mean=x.mean())
    assert_close(model.transform(x[NAMES[::-1]]), ef.pca(x, 2).transform(x), 0, 1e-11)
    with pytest.raises(ValueError, match="index differs"):
        ef.pca_from_covariance(x.cov(), mean=x.mean()[::-1])


def test_one_sample_as_a_row_or_a_dict(rng):
    pd = need("pandas")
    data = pd.DataFrame(rng.standard_normal((20, 3)), columns=["a", "b", "y"]).assign(note="text")
    numbers = data[["b", "a"]]
    methods = [ef.ols(data[names], data.y).predict for names in (["a", "b"], ["a"])]
    methods += [ef.lm("y ~ a * b", data).predict, ef.pca(numbers).transform]
    for method in methods:
        for row in (data.iloc[3], data.iloc[3].to_dict()):
            assert_close(method(row), method(data)[3:4])
        assert_close(method({"b": data.b, "a": list(data.a)}), method(data))
        assert_close(method({"b": 2, "a": data.a}), method(data.assign(b=2)))
    model = ef.pca(numbers.T, variables="rows")
    assert_close(model.transform(numbers.T[3][::-1]), model.transform(numbers.T)[3:4])
    assert ef.ols(dict(numbers), data.y).table().equals(ef.ols(numbers, data.y).table())
    with pytest.raises(ValueError, match="of one length"):
        methods[0]({"a": [1, 2], "b": [1]})
    with pytest.raises(ValueError, match="lacks 'b'"):
        methods[0]({"a": 1})


def test_xarray_in_memory_is_a_whole_matrix(rng):
    x = rng.standard_normal((20, 4))
    labelled = need("xarray").DataArray(x, dims=("sample", "band"), coords={"band": [*"abcd"]})
    assert_close(ef.outlier_limits(labelled, 2).q, ef.outlier_limits(x, 2).q)
    assert ef.choose_k(labelled) == ef.choose_k(x)
    assert_close(ef.pca(labelled.to_dataset("band")).components, ef.pca(x).components)
    x[0, 0] = np.nan
    filled = ef.impute(labelled, 1)
    assert filled.dims == labelled.dims
    assert_close(filled.to_numpy(), ef.impute(x, 1))


def test_dicts_and_rows_keep_their_labels(rng):
    pd, xr = need("pandas"), need("xarray")
    data = pd.DataFrame(rng.standard_normal((12, 3)), rng.permutation(12), ["a", "b", "y"])
    data["g"] = ["u", "v"] * 6
    for x in (data.a.sort_index(), data.a.sort_index().to_xarray()):
        with pytest.raises(ValueError, match="indexes"):
            ef.lm("y ~ a", {"a": x, "y": data.y})
    fit, grouped = ef.lm("y ~ a", data), ef.ols(data[["a"]], data.y, by=data.g)
    for same in (data.to_dict(), data.to_xarray()):
        assert_close(ef.lm("y ~ a", same).coef, fit.coef)
    assert_close(fit.predict(data.a), fit.predict(data))
    assert_close(
        grouped.residuals(data.iloc[1], data.y.iloc[1]), grouped.residuals(data, data.y)[1:2]
    )

    model = ef.pca(numbers := data[["a", "b"]])
    scores = pd.DataFrame(model.transform(numbers), columns=["PC1", "PC2"])
    assert_close(model.inverse_transform(scores[["PC2", "PC1"]]), numbers, 1e-10)
    assert_close(model.transform(xr.DataArray(numbers)[4, ::-1]), scores[4:5], 1e-10)
    nullable = data.convert_dtypes()
    nullable.iloc[2, 0] = pd.NA
    assert np.isnan(
        [model.transform(nullable.iloc[2])[0, 0], fit.predict(nullable.iloc[2])[0]]
    ).all()
    for call in (lambda: ef.lm("y ~ a", nullable), lambda: ef.pca(nullable[["a", "b"]])):
        with pytest.raises(ValueError, match=rf"in row {data.index[2]} \(position 2\)"):
            call()

"""Results as objects: moving, pickling, saving and reading them."""

import ast
import dataclasses
import inspect
import itertools
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._engine.backend import leaves
from eigenfit._models.result import KINDS, Record
from eigenfit._models.saving.schema import SCHEMAS
from tests.examples import N, regression
from tests.libraries import assert_close, host, need

FORMAT_1 = Path(__file__).parents[1] / "format_1"


def every_kind(x, y):
    return {
        "ols": ef.ols(x, y),
        "ols_clustered": ef.ols(x, y, clusters=np.arange(x.shape[0]) % 5),
        "ols_ridge": ef.ols(x, y, ridge=2.0),
        "pca": ef.pca(x, 2, scale=True),
        "pca_from_covariance": ef.pca_from_covariance(ef.covariance(x)),
        "moments": ef.moments(x, y),
        "moments_ols": ef.moments(x, y).ols(),
        "pcr": ef.pcr(x, y, "cv", folds=4),
        "outlier_limits": ef.outlier_limits(x, 1),
    }


def crickets():
    """The data behind the files in format_1."""
    pd = need("pandas")
    chirps, temperature = ef.datasets.load_crickets()
    x = pd.DataFrame({"chirps": chirps, 2: chirps**2, "order °": np.arange(15.0)})
    return x, pd.Series(temperature, name="temperature")


def assert_same(a, b, rtol=0.0):
    assert type(a) is type(b)
    for field in dataclasses.fields(a):
        first, second = getattr(a, field.name), getattr(b, field.name)
        if field.metadata.get("static"):
            assert first == second
            continue
        for one, other in zip(leaves(first), leaves(second), strict=True):
            if dataclasses.is_dataclass(one):
                assert_same(one, other, rtol)
            else:
                assert np.shape(host(one)) == np.shape(host(other))
                assert_close(host(one) * 1, host(other) * 1, rtol, rtol)


@pytest.mark.not_on("jax-xla")
def test_moving_pickling_and_saving(xp, rng, tmp_path):
    for name, result in every_kind(*map(xp, regression(rng))).items():
        ef.save(tmp_path / name, result)
        loaded = ef.load(tmp_path / name)
        assert isinstance(loaded.ok, np.bool_)
        assert_same(result, loaded)
        assert_same(result, pickle.loads(pickle.dumps(result)))
        assert type(result).__name__ in repr(result)
        assert len(repr(result)) < 120
        with pytest.raises(dataclasses.FrozenInstanceError):
            result.ok = False
    assert len(list(tmp_path.iterdir())) == 9


@pytest.mark.backends("jax", "torch", "cupy")
def test_a_model_fitted_anywhere_predicts_anywhere(xp, rng, tmp_path):
    x, y = regression(rng)
    fit = ef.ols(x, y)
    ef.save(tmp_path / "fit.npz", ef.ols(xp(x), xp(y)))
    assert_close(ef.load(tmp_path / "fit.npz").predict(x), fit.predict(x), 0, 1e-13)
    moved = ef.load(tmp_path / "fit.npz", backend=xp.name)
    assert type(moved.coef) is type(moved.predict(x)) is type(xp(x))
    assert_close(moved.pvalue, fit.pvalue, 1e-10)
    assert xp.holds(fit.predict(xp(x)))


def test_results_hold_no_training_rows(rng):
    for result in every_kind(*regression(rng, 20_000)).values():
        assert len(pickle.dumps(result)) < 5000


def reports(result, x, y):
    """What a result tells a user, apart from how it is stored."""
    if isinstance(result, ef.Moments):
        return [result.n_samples, result.covariance(), *reports(result.ols(), x, y)]
    if isinstance(result, ef.OutlierLimits):
        return [result.k, result.level, result.t2, result.q]
    if isinstance(result, ef.PCAResult):
        told = [result.components, result.explained_variance, result.total_variance, result.rank]
        return told if result.mean is None else [*told, result.transform(x), result.q(x)]
    told = [result.coef, result.intercept, result.r2, result.rank, result.residuals(x, y)]
    if isinstance(result, ef.PCRResult):
        return [*told, result.k, result.cv_mse, result.cv_stderr, *reports(result.pca, x, y)]
    told += [result.condition, result.n_samples, result.n_dropped, result.df_resid]
    if result.cov_type is None:
        return told
    told += [result.stderr, result.intercept_stderr, result.pvalue, result.fvalue, result.f_pvalue]
    return [*told, result.aic, result.adjusted_r2, result.predict_interval(x), result.leverage(x)]


def assert_same_reports(loaded, fresh, x, y, rtol=1e-7):
    assert (type(loaded), loaded.labels) == (type(fresh), fresh.labels)
    for old, new in zip(reports(loaded, x, y), reports(fresh, x, y), strict=True):
        assert_close(old, new, rtol, rtol)


def awkward_fits():
    """The data and the calls behind the other files in format_1."""
    chirps, y = ef.datasets.load_crickets()
    x, ys = np.c_[chirps, np.cos(chirps), 3 * chirps + 1, np.zeros(15)], np.c_[y, y**2]
    wide = np.cos(np.outer(chirps, np.arange(70)))
    return {
        "ols_deficient": (x, ys, {"cov_type": "hc3"}),
        "ols_batch": (np.stack([x, wide[:, 1:5]]), np.stack([y, y]), {"cov_type": "hc1"}),
        "ols_float32": (x[:, :2].astype("f"), y.astype("f"), {"intercept": False}),
        "ols_wide_ridge": (wide, y, {"ridge": 0.5}),
    }


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
def test_awkward_files_of_format_1_gain_the_new_fields(tmp_path):
    for name, (x, y, options) in awkward_fits().items():
        loaded, fresh = ef.load(FORMAT_1 / f"{name}.npz"), ef.ols(x, y, **options)
        ef.save(tmp_path / name, loaded)
        assert_same(loaded, ef.load(tmp_path / name))
        if name == "ols_wide_ridge":
            assert np.isnan(loaded.condition)
            assert_close(loaded.predict(x), fresh.predict(x), 1e-9)
            continue
        assert_same_reports(loaded, fresh, x, y, 1e-4 if name == "ols_float32" else 1e-7)
        for moved in np.eye(x.shape[-1]) * 0.01:
            old, new = (np.isnan(fit.predict_interval(x + moved)) for fit in (loaded, fresh))
            assert (old == new).all()
    summary = ef.load(FORMAT_1 / "moments_responses.npz")
    x, ys, _ = awkward_fits()["ols_deficient"]
    assert_same_reports((summary + summary).ols(), ef.ols(np.r_[x, x], np.r_[ys, ys]), x, ys)


def test_files_of_format_1_still_open():
    x, y = crickets()
    for name, fresh in every_kind(x, y).items():
        assert_same_reports(ef.load(FORMAT_1 / f"{name}.npz"), fresh, x, y)
    fit, summary = ef.load(FORMAT_1 / "ols.npz"), ef.load(FORMAT_1 / "moments.npz")
    assert list(fit.table().index) == ["intercept", "chirps", 2, "order °"]
    assert_close(
        (summary + ef.moments(x, y)).ols().predict(x), fit.predict(x[x.columns[::-1]]), 1e-9
    )


def test_bad_files(rng, tmp_path):
    path = tmp_path / "model.npz"
    ef.save(path, ef.ols(*regression(rng)))
    whole, arrays = path.read_bytes(), dict(np.load(path))
    flipped = bytearray(whole)
    flipped[whole.index(arrays["coef"].tobytes())] ^= 1
    for damaged in (
        b"",
        whole[: len(whole) // 2],
        whole[:-1],
        bytes(flipped),
        pickle.dumps(arrays),
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not an eigenfit file, or is truncated"):
            ef.load(path)
    for foreign in ({"a": np.ones(3)}, {**arrays, "coef": np.array([{}], object)}):
        np.savez(path, **foreign)
        with pytest.raises(ValueError, match="not an eigenfit file"):
            ef.load(path)
    np.savez(path, eigenfit=json.dumps({"format": 4}))
    with pytest.raises(ValueError, match="format 4, from a newer eigenfit"):
        ef.load(path)


def test_a_failed_save_leaves_the_old_file(rng, tmp_path, monkeypatch):
    fit, path = ef.ols(*regression(rng)), tmp_path / "model.npz"
    ef.save(path, fit)

    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        ef.save(path, fit)
    with pytest.raises(TypeError, match="OLSResult"):
        ef.save(path, fit.coef)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(ef.load(path), fit)


def test_summaries_show_the_numbers_and_escape_names(rng):
    pd = need("pandas")
    x, y = regression(rng)
    x = pd.DataFrame(x[:, ::-1], columns=["<script>a</script>", "b & c", "d", "e"])
    fit = ef.ols(x, pd.Series(y, name="<i>y"), clusters=np.arange(N) % 20)
    text = str(fit.summary())
    assert repr(fit.summary()) == text
    for part in ("b & c", f"{fit.coef[1]:.6g}", f"R² {fit.r2:.4f}", "20 clusters", "t(19)"):
        assert part in text
    for result in (fit, ef.pca(x), ef.pcr(x, x, 2), ef.ols(x, x, ridge=1.0)):
        html = result._repr_html_()
        assert "&lt;script&gt;" in html
        assert "<script>" not in html
        assert "<i>" not in html


def test_a_batch_has_a_repr_but_no_summary(rng):
    fit = ef.ols(*regression(rng, batch=(3,)))
    assert "batch=(3,)" in repr(fit)
    assert fit._repr_html_() is None
    with pytest.raises(ValueError, match="one problem"):
        fit.summary()


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_tables_of_components_and_calibrations(rng, batch):
    x, y = rng.standard_normal((*batch, 30, 4)), rng.standard_normal((*batch, 30, 2))
    last = tuple(size - 1 for size in batch)
    table, values = ef.pca(x, 3).table(), np.linalg.eigvalsh(np.cov(x[last].T))[::-1]
    assert len(table) == 3 * np.prod(batch)
    expected = [values[1], values[1] / values.sum(), values[:2].sum() / values.sum()]
    assert_close(table.loc[(*last, "PC2") if batch else "PC2"].to_numpy(), expected)
    for response in (y, y[..., 0]):
        expected = ef.ols(x, response).table()["coef"]
        for method in (ef.pcr, ef.pls):
            table = method(x, response, 4).table()
            assert table.index.equals(expected.index)
            assert_close(table["coef"].to_numpy(), expected.to_numpy(), 1e-9)


def test_a_pickle_names_no_private_module(xp, rng):
    x, y = map(xp, regression(rng))
    for result in (ef.ols(x, y), ef.pls(x, y, 2, folds=3).with_limits(x, y)):
        content = pickle.dumps(result)
        assert not re.search(rb"eigenfit\.", content)
        again = pickle.loads(content)
        assert xp.holds(again.coef, again.ok)
        assert_close(again.predict(x), host(result.predict(x)), 0)


def test_a_pickle_keeps_any_names(rng):
    x, y = regression(rng)
    for names in ([3, 1, 2, 0], [("a", 1), ("a", 2), ("b", 1), ("b", 2)], [0.5, None, "c", True]):
        frame = need("pandas").DataFrame(x, columns=names)
        fit = ef.ols(frame, y)
        again = pickle.loads(pickle.dumps(fit))
        assert again.labels == fit.labels
        assert_close(again.predict(frame), fit.predict(frame), 0)


def described(kind):
    """The names that the reference lists: those of a class and its bases that have a docstring."""
    for base in kind.__mro__[:-1]:
        if not base.__module__.startswith("eigenfit"):
            continue
        body = ast.parse(inspect.getsource(base)).body[0].body
        for node, after in itertools.pairwise([*body, None]):
            if isinstance(node, ast.FunctionDef) and inspect.getdoc(getattr(kind, node.name)):
                yield node.name
            elif isinstance(node, ast.AnnAssign) and isinstance(after, ast.Expr):
                yield node.target.id


def test_a_result_shows_only_what_the_reference_lists(rng):
    x, y = regression(rng)
    fit = ef.ols(x, y)
    results = [*every_kind(x, y).values(), fit.test("x0"), ef.pls(x, y, 2), ef.ridge_cv(x, y)]
    results.append(ef.ols(x, np.c_[y, y], missing="per_response"))
    public = {getattr(ef, name) for name in ef.__all__}
    assert {*map(type, results)} == public & {*KINDS.values()}
    for result in results:
        shown = {name for name in dir(result) if not name.startswith("_")}
        assert shown == {name for name in described(type(result)) if not name.startswith("_")}
    assert [*vars(fit)] == ["_solution"]


def test_a_new_field_leaves_the_format_alone(rng, tmp_path, monkeypatch):
    limits, schema = ef.outlier_limits(regression(rng)[0], 2), SCHEMAS["OutlierLimits"]
    ef.save(tmp_path / "limits.npz", limits)
    names = ["t2", "q", "training_outliers", "_outlier_statistics", "_mean", "_scale", "k"]
    names += ["level", ("new", int, 7)]
    later = dataclasses.make_dataclass("Later", names, bases=(Record,), frozen=True, kw_only=True)
    monkeypatch.setitem(SCHEMAS, "OutlierLimits", schema._replace(kind=later))
    loaded = ef.load(tmp_path / "limits.npz")
    assert (loaded.q, loaded.new) == (limits.q, 7)


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
def test_a_summary_explains_its_gaps(rng):
    x, y = rng.standard_normal((12, 3)), rng.standard_normal(12)
    halves = np.arange(12) // 6
    for result, reason in [
        (ef.ols(x[:4], y[:4]), "as many parameters as rows"),
        (ef.ols(x, np.ones(12)), "response is constant"),
        (ef.ols(x, np.ones(12), ridge=1), "response is constant"),
        (ef.ols(x, y, clusters=halves), "No F.*clusters are too few"),
        (ef.lm("y ~ 1", {"y": y}), "no term to test"),
        (ef.ols(x * halves[:, None], y, by=halves), "combination of others: in 0"),
        (ef.ols(x, y, by=np.arange(12) // 4), "as many parameters as rows, in 0, 1, 2"),
        (ef.ols(x, np.c_[y, 0 * y]), "no R² or F, for 'y1'"),
        (ef.ols(np.c_[x, x], y).test([1, 0, 0, 0, 0, 0]), "cannot estimate"),
        (ef.pls(x, np.c_[y, 0 * y], 1), "constant has no R²"),
        (ef.pca(np.r_[x, x[:2] * np.nan], missing="drop"), "12 samples .2 more dropped"),
    ]:
        assert re.search(reason, result.summary()), result.summary()
    assert not re.search("No |nan", ef.ols(x, y).summary())

"""`eigenfit.scanpy` against scanpy itself. AnnData pins pandas, so run these with nox -s scanpy."""

import doctest

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse

import eigenfit as ef

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_docstring():
    failed, attempted = doctest.testmod(ef.scanpy)
    assert attempted > failed == 0


def cells(layout=scipy.sparse.csr_matrix, dtype=np.float32, n=400, p=120):
    rng = np.random.default_rng(0)
    kind, depth = rng.integers(4, size=n), rng.uniform(0.5, 2, n)
    counts = rng.poisson(rng.gamma(0.5, size=(4, p))[kind] * depth[:, None])
    obs = pd.DataFrame({"depth": depth, "batch": pd.Categorical(rng.choice(list("abc"), n))})
    var = pd.DataFrame({"highly_variable": np.arange(p) % 4 > 0, "half": np.arange(p) % 2 > 0})
    adata = anndata.AnnData(
        layout(np.log1p(counts).astype(dtype)),
        obs.rename(index=str),
        var.rename(index="g{}".format),
    )
    adata.layers["counts"] = layout(counts.astype(dtype))
    return adata


def assert_same(ours, theirs, key=None):
    slots = zip(("obsm", "varm"), ("X_pca", "PCs") if key is None else (key, key), strict=True)
    pairs = [(getattr(ours, slot)[name], getattr(theirs, slot)[name]) for slot, name in slots]
    a, b = ours.uns[key or "pca"], theirs.uns[key or "pca"]
    for mine, other in [*pairs, *((a[name], b[name]) for name in ("variance", "variance_ratio"))]:
        assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
        # scanpy's own float32 solver resolves only the leading few this well.
        np.testing.assert_allclose(np.asarray(mine)[..., :3], other[..., :3], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask_var": None},
        {"mask_var": "half", "layer": "counts", "key_added": "k"},
        {"n_comps": 7, "dtype": "float64"},
        {"zero_center": False, "n_comps": 4},
        {"use_highly_variable": False},
    ],
    ids=str,
)
def test_the_same_slots(layout, dtype, options):
    ours, theirs = cells(layout, dtype), cells(layout, dtype)
    assert ef.scanpy.pca(ours, **options) is None
    sc.pp.pca(theirs, **options, svd_solver="arpack")
    assert_same(ours, theirs, key := options.get("key_added"))
    assert ours.uns[key or "pca"]["params"] == theirs.uns[key or "pca"]["params"]


def test_matrices_copies_and_small_data():
    adata = cells(n=30, p=12)
    copied = ef.scanpy.pca(adata, copy=True)
    assert (list(adata.obsm), copied.obsm["X_pca"].shape) == ([], (30, 8))
    ours, theirs = (f(adata.X.toarray(), 3, return_info=True) for f in (ef.scanpy.pca, sc.pp.pca))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_covariates_replace_regress_out_and_scale(tmp_path):
    ours, theirs = cells(), cells(np.asarray)
    ef.scanpy.pca(ours, covariates=["depth", "batch"], scale=True)
    theirs.obs = pd.get_dummies(theirs.obs, drop_first=True, dtype=float)
    sc.pp.regress_out(theirs, list(theirs.obs))
    theirs.X = theirs.X.astype(np.float32)
    sc.pp.scale(theirs)
    sc.pp.pca(theirs)
    assert_same(ours, theirs)
    assert_same_scales(ours, theirs)
    assert scipy.sparse.issparse(ours.X)
    ours.write_h5ad(tmp_path / "cells.h5ad")
    with pytest.raises(ValueError, match="obs has no column 'size'"):
        ef.scanpy.pca(ours, covariates="size")


def assert_same_scales(ours, theirs):
    pd.testing.assert_frame_equal(ours.var, theirs.var, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("zero_center", [True, False])
@pytest.mark.parametrize(("mask", "layer"), [(None, None), ("half", "counts")])
def test_scaling_is_recorded(layout, dtype, zero_center, mask, layer):
    given = cells(np.asarray, dtype)
    dense = given.X if layer is None else given.layers[layer]
    dense[:, :2] = 0
    dense[:, 4:6] = 2
    given.var["std"] = "from before"
    theirs = given.copy()
    given.X = layout(given.X)
    given.layers["counts"] = layout(given.layers["counts"])
    options = {"zero_center": zero_center, "layer": layer}
    ours = ef.scanpy.pca(given, 4, scale=True, mask_var=mask, copy=True, **options)
    assert "mean" not in given.var
    sc.pp.scale(theirs, **options)
    sc.pp.pca(theirs, 4, mask_var=mask, svd_solver="arpack", **options)
    assert_same_scales(ours, theirs)
    assert_same(ours, theirs)
    mean, std = ours.var[["mean", "std"]].to_numpy().T
    projected = (dense - zero_center * mean) / std @ ours.varm["PCs"]
    np.testing.assert_allclose(projected, ours.obsm["X_pca"], atol=1e-4)


def test_without_scaling_var_is_left_alone():
    adata = cells()
    ef.scanpy.pca(adata, 3)
    assert list(adata.var) == ["highly_variable", "half"]


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
@pytest.mark.parametrize("options", [{}, {"covariates": "batch"}, {"zero_center": False}], ids=str)
def test_scaling_backed_and_lazy(layout, options, tmp_path, monkeypatch):
    monkeypatch.setattr("eigenfit._data.annotated.SLAB_VALUES", 5000)
    expected, lazy = cells(layout), cells(layout)
    expected.write_h5ad(tmp_path / "cells.h5ad")
    lazy.X = da.from_array(lazy.X, (150, -1))
    for adata in (expected, anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r"), lazy):
        ef.scanpy.pca(adata, 4, scale=True, **options)
        assert_same(adata, expected)
        assert_same_scales(adata, expected)


def test_neighbors_runs_on_it():
    adata = cells()
    ef.scanpy.pca(adata, 10)
    sc.pp.neighbors(adata, n_neighbors=5, method="gauss")
    assert adata.obsp["distances"].shape == (400, 400)
    assert "X_pca" in adata.obsm and adata.obsm["X_pca"].shape[1] == 10


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
@pytest.mark.parametrize("covariates", [None, "batch"])
def test_backed_and_lazy(layout, covariates, tmp_path, monkeypatch):
    monkeypatch.setattr("eigenfit._data.annotated.SLAB_VALUES", 5000)
    expected, lazy = cells(layout), cells(layout)
    expected.write_h5ad(tmp_path / "cells.h5ad")
    lazy.X = da.from_array(lazy.X, (150, -1))
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    whole = ef.pca(expected, 3)
    for adata in (expected, backed, lazy):
        ef.scanpy.pca(adata, 10, covariates=covariates)
        assert_same(adata, expected)
        np.testing.assert_allclose(ef.pca(adata, 3).components, whole.components, atol=1e-5)
    assert isinstance(lazy.obsm["X_pca"], da.Array)


def test_any_function_reads_an_anndata():
    adata = cells()
    model = ef.pca(adata, 2)
    assert model.top_variables(n=1).index[0].startswith("g")
    np.testing.assert_allclose(model.transform(adata[:, ::-1]), model.transform(adata.X), atol=1e-5)
    assert ef.ols(adata.obs["depth"], adata).table(term="depth").index[0].startswith("g")

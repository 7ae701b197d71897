"""`pca` for AnnData, in place of `scanpy.pp.pca`. It needs neither scanpy nor a dense matrix."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from eigenfit._engine.backend.fallback import device_for, off_device

from ._data import open_problem
from ._data.annotated import is_anndata, with_columns
from ._data.arrays import is_dask, is_sparse
from ._data.diagnosis import FILL_REMEDY
from ._data.frames import listing
from ._data.options import check_flag
from ._engine.backend import backend_of, to_numpy
from ._models.pca import PCAResult
from ._models.pca import pca as fit_pca
from ._models.pca.covariates import regress_out

__all__ = ["pca"]

# For each value: its chosen genes, those once divided, and at most as many scores.
BYTES_FOR_COPIES = 24
DEFAULT_COMPONENTS = 50
# `mask_var=None` asks for every gene, so its default is something else.
_HIGHLY_VARIABLE_IF_KNOWN: Any = object()


def pca(
    data: Any,
    n_comps: int | None = None,
    *,
    layer: str | None = None,
    zero_center: bool = True,
    mask_var: Any = _HIGHLY_VARIABLE_IF_KNOWN,
    use_highly_variable: bool | None = None,
    covariates: Any = None,
    scale: bool = False,
    dtype: Any = "float32",
    key_added: str | None = None,
    copy: bool = False,
    return_info: bool = False,
    backend: str | None = None,
    svd_solver: str | None = None,
    chunked: bool = False,
    chunk_size: int | None = None,
    random_state: Any = 0,
) -> Any:
    """Fill `obsm["X_pca"]`, `varm["PCs"]` and `uns["pca"]`, as `scanpy.pp.pca` does.

    Parameters
    ----------
    data : AnnData, or a matrix of cells by genes
        For a matrix the scores are returned, and with `return_info` also the components, their
        shares of the variance and their variances. Backed and Dask matrices stream.
    n_comps : int, optional
        By default 50, or one less than the shorter side of the matrix.
    layer : str, optional
        The layer to use in place of `X`.
    zero_center : bool
        Whether to subtract each gene's mean.
    dtype : float type
        Of the scores.
    key_added : str, optional
        The name of all three slots, in place of the usual ones.
    copy : bool
        Whether to return a filled copy, and leave `data` alone.
    return_info : bool
        For a matrix, whether to return more than the scores.
    use_highly_variable : bool, optional
        scanpy's older way to ask for the default mask, or for none.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work.
    mask_var : str or array of booleans, optional
        The genes to use. By default those marked `highly_variable`, if any column says so.
    covariates : str or list of str, optional
        Columns of `obs` to regress out, in place of `pp.regress_out`. Categories give each of
        their levels its own mean. For a matrix, pass their values.
    scale : bool
        Whether to give each gene unit variance afterwards, in place of `pp.scale`. As that does,
        it fills `var["mean"]` and `var["std"]` for every gene, masked or not, so that the scores of
        new cells are `((X - mean) / std) @ PCs`. Without `zero_center`, leave out the mean. With
        `covariates`, both are of the residuals.
    svd_solver, chunked, chunk_size, random_state
        These change nothing, since the answer is exact.

    Returns
    -------
    AnnData, array, tuple or None
        See `copy` and `data`.

    Notes
    -----
    It calls `eigenfit.pca`. Centring, scaling and covariates are applied within each product with
    the matrix, so a sparse one stays sparse.

    References
    ----------
    Wolf, Angerer and Theis (2018). SCANPY: large-scale single-cell gene expression data analysis.
    Genome Biology 19, 15.

    Examples
    --------
    >>> from anndata import AnnData
    >>> counts = np.random.default_rng(0).poisson(2.0, (60, 20))
    >>> cells = AnnData(np.log1p(counts))
    >>> cells.obs["batch"] = ["a", "b"] * 30
    >>> pca(cells, 5, covariates="batch")
    >>> print(cells.obsm["X_pca"].shape, cells.varm["PCs"].shape)
    (60, 5) (20, 5)
    """
    zero_center = check_flag("zero_center", zero_center)
    scale = check_flag("scale", scale)
    adata = data if is_anndata(data) else None
    if adata is not None and copy:
        adata = adata.to_memory(copy=True) if adata.isbacked else adata.copy()
    given_mask, mask = _genes(adata, mask_var, use_highly_variable)
    genes = data if adata is None else adata.X if layer is None else adata.layers[layer]
    if genes is None or (mask is not None and mask.shape != genes.shape[1:]):
        raise ValueError("data needs a matrix, and mask_var one flag for each of its genes.")
    genes, backend = _placed(genes, backend, mask is not None)
    x = with_columns(genes, None if mask is None else np.flatnonzero(mask))
    if n_comps is None:
        most = getattr(
            getattr(sys.modules.get("scanpy"), "settings", None), "N_PCS", DEFAULT_COMPONENTS
        )
        n_comps = min(most, min(x.shape) - 1)

    z = covariates if adata is None else _covariates(adata.obs, covariates)
    if scale and not zero_center:
        # Uncentred, `eigenfit.pca` would divide by the root mean square, and `pp.scale` does not.
        x = _divided(x, _mean_and_std(x, None, backend)[1])
    options: dict[str, Any] = {"center": zero_center, "scale": scale and zero_center}
    model = fit_pca(x, n_comps, **options, covariates=z, backend=backend)
    # Sparse rows go where the model is, and stay sparse.
    scores = (model if is_sparse(x) else model.to("numpy")).transform(x, covariates=z)
    model = model.to("numpy")
    scores = scores if is_dask(scores) else to_numpy(scores)
    variances = model.explained_variance
    shares = model.explained_variance_ratio
    if not zero_center:
        variances, shares = _about_the_mean(model, x, scores)
    scores = scores.astype(dtype)
    if adata is None:
        return (scores, model.components, shares, variances) if return_info else scores

    if scale:
        adata.var["mean"], adata.var["std"] = _mean_and_std(with_columns(genes, None), z, backend)
    loadings = model.components.T
    if mask is not None:
        loadings = np.zeros((len(mask), n_comps))
        loadings[mask] = model.components.T
    is_default = isinstance(given_mask, str) and given_mask == "highly_variable"
    params = {"zero_center": zero_center, "use_highly_variable": is_default, "mask_var": given_mask}
    more = {"layer": layer, "covariates": _names(covariates), "scale": scale}
    params |= {name: value for name, value in more.items() if value}
    in_obsm, in_varm, in_uns = ("X_pca", "PCs", "pca") if key_added is None else [key_added] * 3
    adata.obsm[in_obsm] = scores
    adata.varm[in_varm] = loadings
    adata.uns[in_uns] = {"params": params, "variance": variances, "variance_ratio": shares}
    return adata if copy else None


def _placed(genes: Any, backend: str | None, is_masked: bool) -> tuple[Any, str | None]:
    """A GPU's matrix on the host, to be fed back in parts, if its copies would not suit there.

    Picking the columns of a sparse one on a GPU would leave its rows unsorted.
    """
    device = device_for((genes,), None)
    if device is None or is_dask(genes):
        return genes, backend
    values = genes.data if is_sparse(genes) else genes
    has_room = BYTES_FOR_COPIES * math.prod(values.shape) <= device.free_memory()
    if has_room and not (is_masked and is_sparse(genes)):
        return genes, backend
    return off_device(genes), backend or device.name


def _genes(
    adata: Any, mask: Any, use_highly_variable: bool | None
) -> tuple[Any, np.ndarray | None]:
    """The mask as scanpy records it, and as flags."""
    columns = () if adata is None else adata.var.columns
    if mask is _HIGHLY_VARIABLE_IF_KNOWN:
        wanted = (
            "highly_variable" in columns if use_highly_variable is None else use_highly_variable
        )
        mask = "highly_variable" if wanted else None
    elif use_highly_variable is not None:
        raise ValueError("mask_var and use_highly_variable both choose the genes. Pass only one.")
    if isinstance(mask, str) and mask not in columns:
        raise ValueError(f"var has no column {mask!r}; it has {listing(list(columns))}.")
    flags = None if mask is None else to_numpy(adata.var[mask] if isinstance(mask, str) else mask)
    if flags is not None and flags.dtype != bool:
        raise TypeError(f"mask_var holds {flags.dtype}. Pass true or false for each gene.")
    return mask, flags


def _names(covariates: Any) -> list[str]:
    """The columns that `covariates` names, if it is not values."""
    names = [covariates] if isinstance(covariates, str) else covariates
    is_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return list(names) if is_text else []


def _covariates(obs: Any, covariates: Any) -> Any:
    import pandas as pd

    if not (names := _names(covariates)):
        return covariates if np.size(covariates) else None
    if unknown := [name for name in names if name not in obs.columns]:
        raise ValueError(
            f"obs has no column {listing(unknown)}; it has {listing(list(obs.columns))}."
        )
    # An indicator would hide a missing category.
    if gaps := [name for name in names if obs[name].isna().any()]:
        raise ValueError(
            f"obs has missing values in {listing(gaps)}. Fill them in, or drop those cells."
        )
    return pd.get_dummies(obs[names])


def _mean_and_std(x: Any, covariates: Any, backend: str | None) -> tuple[np.ndarray, np.ndarray]:
    """As `pp.scale` has them after any `pp.regress_out`. A constant gene is divided by one."""
    problem = open_problem(x, covariates, y_name="covariates", backend=backend)
    source = problem.source.sized()
    with problem.solving(2, FILL_REMEDY):
        if covariates is not None:
            source = regress_out(source, problem.labels)[0]
        sums = source.widened().sums(gram=False)
        mean = to_numpy(sums.mean.high + sums.mean.low)[0].astype(np.float64)
        squares = to_numpy(sums.squares)[0].astype(np.float64)
        rounding = np.ravel(to_numpy(source.rounding)) * abs(mean)
    std = np.sqrt(np.maximum(squares, 0) / (source.rows - 1))
    return mean, np.where(std <= rounding, 1.0, std)


@dataclass(frozen=True)
class _DividedOnDisk:
    """A stored matrix whose columns are divided as they are read."""

    stored: Any
    divisors: np.ndarray
    shape: tuple[int, int]
    dtype: np.dtype
    chunks = None

    def __getitem__(self, key: tuple[slice, slice]) -> Any:
        return self.stored[key] / self.divisors[key[1]]


def _divided(x: Any, std: np.ndarray) -> Any:
    """x / std, still sparse, lazy or on disk if it was."""
    if is_dask(x):
        rows = x.rechunk({1: -1})
        return rows.map_blocks(_divided, std, meta=_divided(x._meta, std[:0]))
    if str(getattr(x, "dtype", "")).endswith("float32"):
        std = std.astype(np.float32)
    if is_sparse(x):
        rows = x.tocsr()
        with (backend := backend_of(rows.data)).scope():
            values = rows.data / backend.from_numpy(std)[rows.indices]
            return type(rows)((values, rows.indices, rows.indptr), shape=rows.shape)
    if hasattr(x, "chunks"):
        return _DividedOnDisk(x, std, x.shape, std.dtype)
    return x / (backend_of(x).from_numpy(std) if is_array_api_obj(x) else std)


def _about_the_mean(model: PCAResult, x: Any, scores: Any) -> tuple[np.ndarray, np.ndarray]:
    """Without centring, scanpy still reports the variances of the scores, dividing by n."""
    source = open_problem(x).source
    with source.backend.scope():
        sums = source.widened().sums(gram=False)
        total = np.sum(to_numpy(sums.squares / sums.weight) / model.scale**2)
    variances = np.asarray(scores.var(axis=0, dtype=np.float64))
    return variances.astype(model.scale.dtype), (variances / total).astype(model.scale.dtype)

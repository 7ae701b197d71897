"""Bringing what older formats saved up to today's fields. Only NumPy is used, so that these stay
right however the solvers change."""

from typing import Any

import numpy as np

Fields = dict[str, Any]

# Format 1 took an eigenvalue of the robust covariance within this many roundings of zero for zero.
SINGULAR_ROUNDINGS = 16


def _span(old: Fields) -> Fields:
    """Coefficients of minimum norm are combinations of the rows, so the whitener spans the rows."""
    whitener = old["whitener"].astype(np.float64)
    spread = old["x_spread"].astype(np.float64)
    p = whitener.shape[-2]
    eps = np.finfo(old["coef"].dtype).eps
    size = np.hypot(np.where(whitener.any(axis=-1), spread, 0.0), old["x_mean"])
    span = np.zeros_like(whitener)
    threshold = np.full(np.shape(old["ok"]), 4 * eps * p**0.5)
    for member in np.argwhere(old["ok"]):
        at = tuple(member)
        free = np.flatnonzero(old["identified"][at][:-1])
        tied = np.flatnonzero(~old["identified"][at][:-1] & whitener[at].any(axis=-1))
        span[at][free, np.arange(len(free))] = 1
        if rank := int(old["rank"][at]) - len(free):
            spreads = spread[at][tied, None]
            sizes = size[at][tied, None]
            units = spreads / spreads.max() * (sizes / sizes.max())
            left, values, _ = np.linalg.svd(whitener[at][tied] / units, full_matrices=False)
            span[at][tied, len(free) : len(free) + rank] = left[:, :rank]
            threshold[at] *= values[0] / values[rank - 1]
    arrays = {"span": span, "x_size": size, "rank_threshold": threshold}
    return {name: array.astype(old["coef"].dtype) for name, array in arrays.items()}


def _effects(old: Fields) -> np.ndarray:
    """The coefficients in whitened coordinates, (..., q, m)."""
    whitener = np.nan_to_num(old["whitener"].astype(np.float64))
    coef = old["coef"].reshape(*whitener.shape[:-1], -1) * old["x_spread"][..., None]
    lengths = np.linalg.norm(whitener, axis=-2, keepdims=True)
    lengths = np.where(lengths > 0, lengths, 1.0)
    return np.asarray(np.linalg.pinv(whitener / lengths, rtol=1e-15) @ coef / lengths.mT)


def _robust(old: Fields, effects: np.ndarray) -> Fields:
    """From the meat, which format 1 kept, to the errors and the test that it gave."""
    meat = old["meat"].astype(np.float64)
    whitener = old["whitener"].astype(np.float64)
    rms = np.reshape(old["residual_rms"], (*meat.shape[:-3], 1, -1))
    spread = old["x_spread"][..., None, :]
    one = np.ones((*meat.shape[:-3], 1, 1))
    intercept = np.concatenate([-(old["x_mean"][..., None, :] / spread) @ whitener, one], axis=-1)
    slopes = np.concatenate([whitener, np.zeros_like(spread.mT)], axis=-1)
    terms = np.concatenate([slopes, intercept], axis=-2)[..., None, :, :]
    variances = np.maximum(np.sum(terms @ meat * terms, axis=-1).mT, 0)
    stderr = np.sqrt(variances) * rms / np.concatenate([spread, one], axis=-1).mT

    size = np.linalg.norm(meat, axis=(-2, -1), keepdims=True)
    unused = np.eye(whitener.shape[-1]) * ~whitener.any(axis=-2)[..., None, None, :]
    values, vectors = np.linalg.eigh(np.nan_to_num(meat[..., :-1, :-1] / size) + unused)
    regular = values > SINGULAR_ROUNDINGS * np.finfo(old["meat"].dtype).eps
    along = (vectors.mT @ (effects / rms).mT[..., None])[..., 0]
    wald = np.sum(along**2 / np.where(regular, values * size[..., 0], np.nan), axis=-1)

    values, vectors = np.linalg.eigh(np.nan_to_num(meat))
    factor = np.sqrt(np.maximum(values, 0))[..., None] * vectors.mT
    factor = np.where(np.isnan(size), np.nan, factor)
    arrays = {"robust_stderr": stderr, "wald": wald[..., None, :], "score_factor": factor}
    return {name: array.astype(old["meat"].dtype) for name, array in arrays.items()}


def _regression(old: Fields) -> Fields:
    dtype = old["coef"].dtype
    p, q = old["whitener"].shape[-2:]
    effects = _effects(old)
    y_rms = np.where(old["y_rms"] > 0, old["y_rms"], np.nan)
    r2 = 1 - (old["residual_rms"] / y_rms) ** 2
    if old["cov_type"] is not None:
        # A small R² has cancelled in the subtraction, but not in the coefficients.
        direct = np.sum((effects / y_rms.reshape(*effects.shape[:-2], 1, -1)) ** 2, axis=-2)
        r2 = np.where(r2 < np.finfo(dtype).eps ** 0.25, direct.reshape(y_rms.shape), r2)
    added = ["span", "x_size", "rank_threshold", "ridge", "decided", "pivotal"]
    added += ("robust_stderr", "wald", "score_factor", "shared_factor", "lags", "prior")
    new: Fields = dict.fromkeys((*added, "absorbed", "grouping", "design"))
    new |= {"cluster_ways": 1, "n_unlabelled": 0}
    new |= {"r2": r2.astype(dtype), "has_constant": np.full(old["ok"].shape, old["has_intercept"])}
    if np.any(old["rank"] < p):
        new |= _span(old)
    if old["cov_type"] is None and q < p:
        # The penalty was not saved, so the condition number cannot be known.
        new["ridge"] = np.full(old["ok"].shape, np.nan, dtype)
    if old["meat"] is not None:
        new |= _robust(old, effects)
    return old | new


@np.errstate(all="ignore")
def _from_format_1(kind: str, old: Fields) -> Fields:
    if kind == "OLSResult":
        return _regression(old)
    if kind == "Moments":
        eps = np.finfo(np.float32).eps if old["float_bits"] == 32 else 0.0
        return old | {"x_eps": np.full(old["n_variables"], eps, np.float64)}
    if kind == "PCAResult":
        return old | {"adjustment": None}
    if kind == "PCRResult":
        is_chosen = old["cv_mse"] is not None
        is_one = old["coef"].ndim == old["x_mean"].ndim
        new = dict.fromkeys(("rmse", "cv_criterion", "limits"))
        new["cv_rmse"] = np.sqrt(old["cv_mse"]) if is_chosen and is_one else None
        return (
            old | new | {"is_chosen": is_chosen, "is_scaled": bool(np.any(old["pca"].scale != 1))}
        )
    if kind == "OutlierLimits":
        return old | {"mean": None, "scale": None}
    return old


@np.errstate(all="ignore")
def _calibration(old: Fields) -> Fields:
    new: Fields = dict.fromkeys(("chance_rmse", "held_out", "fold_codes", "splits", "y_rms"))
    new["folds"] = "default" if old["cv_mse"] is None else None
    if old["cv_mse"] is not None and old["rmse"] is not None and np.all(old["r2"] < 1):
        new["y_rms"] = np.ravel(old["rmse"] / np.sqrt(1 - old["r2"]))
        if old["cv_criterion"] is None:
            curves = np.stack([np.ravel(old["cv_mse"]), old["cv_stderr"]])
            new["cv_criterion"] = curves / new["y_rms"] ** 2
    if "penalties" in old:
        has_intercept = bool(np.any(old["x_mean"]) or np.any(old["y_mean"]))
        new |= {"is_scaled": False, "has_intercept": has_intercept, "is_weighted": None}
    return old | new


def _from_format_2(kind: str, old: Fields) -> Fields:
    if kind in ("PCRResult", "PLSResult", "RidgeResult"):
        return _calibration(old)
    if kind == "PCAResult":
        return old | {"limits": None, "imputes": False}
    if kind == "Adjustment":
        return old | {"factors": []}
    if kind == "OutlierLimits":
        return old | dict.fromkeys(("training_outliers", "outlier_statistics"))
    if kind == "OLSResult":
        if old["robust_stderr"] is not None and old["decided"] is None:
            # Format 1 did not look for terms that one row or cluster decides.
            old = old | {"decided": np.zeros_like(old["identified"])}
        return old | {"omits": False}
    if kind == "Absorbed":
        constraints = dict.fromkeys(f"constraint_{of}" for of in ("slopes", "effects", "slack"))
        rows = {name: np.reshape(old[name], (1, -1)) for name in ("r2", "y_rms")}
        return old | constraints | rows | {"is_bound": len(old["factors"]) > 2}
    if kind == "Contrast":
        return old | {"is_grouped": False, "keys": None, "compared": 0}
    return old


def migrated(kind: str, fields: Fields, version: int) -> Fields:
    """What a result of this `kind` saved in an earlier format, as today's would hold it."""
    for step in (_from_format_1, _from_format_2)[version - 1 :]:
        fields = step(kind, fields)
    return fields

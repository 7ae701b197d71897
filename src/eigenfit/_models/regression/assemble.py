"""From a solution to a result, in the user's shapes."""

from typing import Any, NamedTuple, cast

import numpy as np

from eigenfit._core.lstsq.fit import Fit, degrees_of_freedom
from eigenfit._core.lstsq.model import Hyperplane
from eigenfit._data import Labels
from eigenfit._data.caller import warn
from eigenfit._data.frames import listing
from eigenfit._engine.backend import Array, backend_of, compiled, namespace, to_numpy, tree_map
from eigenfit._models.result import unwrapped

from .model import hyperplane_fields
from .result import OLSResult
from .sandwich.solve import CovType, Robust


class RankWarning(UserWarning):
    """Some columns of x are linear combinations of others."""


class About(NamedTuple):
    """What a result says of the call that made it."""

    labels: Labels
    one_response: bool
    intercept: bool
    is_weighted: bool
    cov_type: CovType


def regression_result(
    fit: Fit, about: About, ridge: Array | None, robust: Robust | None = None, **fields: Any
) -> OLSResult:
    """`fields` are added, or used in place of those from the fit."""
    backend, (p, spanned) = backend_of(fit.ok), fit.whitener.shape[-2:]
    if about.labels.variables == ():
        fit, robust, p = *_without_placeholder(fit, robust), 0
    deficient = backend.possibly_any((fit.rank[..., 0, 0] < p) & fit.ok)
    arrays = _in_user_shapes(fit, robust, about.intercept, about.one_response, deficient)
    arrays["ridge"] = None
    if ridge is not None and spanned < p:
        arrays["ridge"] = backend.cast(ridge, fit.coef.dtype)[..., 0, 0]
    return OLSResult(
        **{name: unwrapped(array) for name, array in arrays.items()} | fields,
        labels=about.labels,
        has_intercept=about.intercept,
        is_weighted=about.is_weighted,
        cov_type=about.cov_type if ridge is None else None,
    )


def _without_placeholder(fit: Fit, robust: Robust | None) -> tuple[Fit, Robust | None]:
    """A model with no predictors is solved with one column of zeros, which is taken out here."""
    rows = {name: getattr(fit, name)[..., 1:, :] for name in ("coef", "whitener", "span")}
    names = ("x_mean", "spread", "size", "identified")
    columns = {name: tree_map(lambda row: row[..., 1:], getattr(fit, name)) for name in names}
    if robust is not None:
        robust = robust._replace(
            stderr=robust.stderr[..., 1:, :], decided=robust.decided[..., 1:, :]
        )
    return fit._replace(**rows, **columns), robust


def warn_if_deficient(given: Any) -> OLSResult:
    result: OLSResult = getattr(given, "fits", given)
    if result.span is not None:
        with result._backend.scope():
            if result._backend.known_any((result.rank < result.x_mean.shape[-1]) & result.ok):
                warn(_deficiency(result), RankWarning)
    return cast(OLSResult, given)


@compiled
def _in_user_shapes(
    fit: Fit, robust: Robust | None, intercept: bool, one_response: bool, deficient: bool
) -> dict[str, Any]:
    n_samples, rank = fit.tally[..., 0, 1], fit.rank[..., 0, 0]
    plane = Hyperplane(fit.coef, fit.x_mean, fit.y_mean)
    df = degrees_of_freedom(n_samples, rank, intercept).residual
    responses = 0 if one_response else slice(None)
    clusters = None if robust is None else robust.n_clusters
    return hyperplane_fields(plane, fit.intercept, fit.r2, one_response) | {
        "has_constant": fit.has_constant[..., 0, 0],
        "rank": rank,
        "n_samples": n_samples,
        "n_dropped": fit.tally[..., 0, 2],
        "df_resid": namespace(rank).where(fit.ok, df, 0),
        "n_clusters": None if clusters is None else clusters[..., 0, 0],
        "lags": None if robust is None or robust.lags is None else robust.lags[..., 0, 0],
        "residual_rms": fit.residual_rms[..., 0, responses],
        "y_rms": fit.y_rms[..., 0, responses],
        "x_spread": fit.spread[..., 0, :],
        "whitener": fit.whitener,
        "identified": fit.identified[..., 0, :],
        "root_weight": fit.root_weight[..., 0, 0],
        "log_weight": fit.log_weight[..., 0, 0],
        "solver_code": fit.solver,
        "span": fit.span if deficient else None,
        "x_size": fit.size[..., 0, :] if deficient else None,
        "rank_threshold": fit.threshold[..., 0, 0] if deficient else None,
        "robust_stderr": robust and robust.stderr,
        "wald": robust and robust.wald,
        "score_factor": robust and robust.factor,
        "shared_factor": robust and robust.shared,
        "decided": robust and robust.decided[..., 0],
        "pivotal": robust and robust.pivotal,
        "ok": fit.ok,
    }


def _deficiency(result: OLSResult) -> str:
    unidentified = ~to_numpy(result.identified)[..., :-1]
    ranks, p = to_numpy(result.rank), unidentified.shape[-1]
    members = np.argwhere((ranks < p) & to_numpy(result.ok))
    first = tuple(map(int, members[0]))
    names = result.labels.variables or range(p)
    columns = listing([names[j] for j in np.flatnonzero(unidentified[first])])
    where = f"batch member {first}"
    if result.grouping is not None:
        noun = "response" if result.grouping.names == ("response",) else "group"
        where = f"{noun} {result.grouping.keys()[first[0]]!r}"
    where = f" in {where}, one of {len(members)} like it" if first else ""
    others = "others" if result.absorbed is None else "others and the absorbed effects"
    outcome = "their coefficients are those of minimum norm, and have no standard errors"
    remedy = "Drop the redundant columns" + ", or use ridge" * (result.absorbed is None)
    if result.grouping is not None and first:
        outcome, remedy = (
            "they have no estimates",
            "It may lack the rows that would tell them apart",
        )
    elif result.design is not None:
        outcome = "they are omitted, and their coefficients are NaN"
        remedy = "The others are those of the model without them"
    return (
        f"x has rank {ranks[first]} but {p} columns{where}. Columns {columns} are constant or "
        f"combinations of {others}: {outcome}. {remedy}."
    )

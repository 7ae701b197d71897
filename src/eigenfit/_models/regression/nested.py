"""`anova` of nested fits: whether each larger model explains more than the one before."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from eigenfit._data.formula.expression import is_linear, parsed
from eigenfit._data.formula.syntax import as_expression
from eigenfit._data.formula.table import CONSTANTS
from eigenfit._data.frames import listing, make_frame
from eigenfit._engine.backend import namespace
from eigenfit._engine.linalg.matrices import above
from eigenfit._engine.linalg.precision import precision_of, widened

from .anova import COLUMNS, added_by, residual_squares
from .inference import require_covariance, tail
from .result import OLSResult
from .solution import Regression
from .tables import column_keys

# Two fits of the same rows agree in their means and spreads to this power of the coarser eps.
AGREEMENT = 0.75
# A residual sum of squares has about this many roundings.
ROUNDINGS = 2
# An F from a difference of sums of squares is given only if their rounding moves it by less.
F_ERROR = 1e-2


def anova(*fits: OLSResult) -> Any:
    """F tests between nested fits of the same rows, under the errors of the largest.

    Parameters
    ----------
    *fits : OLSResult
        Two or more, each containing the smaller ones, in any order.

    Returns
    -------
    frame
        A row for each fit, from the smallest, labelled by its place among the arguments. `df_resid`
        and `resid_sum_sq` are the fit's own, and `df`, `sum_sq`, `fvalue` and `pvalue` are for what
        it adds to the row above.

    Notes
    -----
    F is the fall in the residual sum of squares for each added parameter, over the residual
    variance of the largest fit. With robust errors it is a Wald test of the added columns.

    References
    ----------
    Chambers (1992). Linear models. Chapter 4 of Statistical Models in S. Wadsworth & Brooks/Cole.

    Examples
    --------
    >>> import eigenfit as ef
    >>> data = {"x": [0, 1, 2, 3, 4], "y": [0.1, 0.9, 4.2, 8.8, 16.1]}
    >>> table = anova(ef.lm("y ~ x", data), ef.lm("y ~ x + I(x^2)", data))
    >>> print(table["pvalue"].round(4).tolist())
    [nan, 0.0034]
    """
    if len(fits) < 2 or not all(isinstance(fit, OLSResult) for fit in fits):
        raise TypeError(
            "anova takes two or more fits from ols or lm, made without "
            'missing="per_response". For one, use fit.anova().'
        )
    given = [fit._single("anova")._solution for fit in fits]
    if any(fit.prior is not None for fit in given):
        raise ValueError(
            "anova takes fits that are not moderated. Use the larger one's test method."
        )
    order = sorted(range(len(fits)), key=lambda i: -int(given[i].df_resid))
    models = [given[i] for i in order]
    largest = models[-1]
    m = models[-1]._n_responses
    table = np.full((m, len(fits), 6), np.nan)
    with largest._backend.scope():
        for i, model in enumerate(models):
            require_covariance(model)
            _check_same_rows(model, largest)
            table[:, i, 0] = model.df_resid
            table[:, i, 1] = residual_squares(model)
        for i, (small, big) in enumerate(pairwise(models), start=1):
            table[:, i, 2:] = _step(small, big, largest).T
    keys = {"model": np.tile(order, m)}
    if not largest.about.one_response:
        keys = {"response": np.array(largest._response_names, object).repeat(len(fits)), **keys}
    names = ("df_resid", "resid_sum_sq", *COLUMNS)
    return make_frame(
        keys, dict(zip(names, table.reshape(-1, 6).T, strict=True)), largest.labels.library
    )


def _eps(*models: Regression) -> float:
    return max(precision_of(model.fit.coef).eps for model in models)


def _agree(a: Any, b: Any, scale: Any, eps: float) -> Any:
    return abs(a - b) <= eps**AGREEMENT * scale + 2 * eps * abs(b)


def _is_centred(model: Regression) -> bool:
    return model.about.intercept or model.absorbed is not None


def _have_same_rows(first: Regression, second: Regression) -> bool:
    """As far as their counts, weights and responses can show."""
    a = first.fit
    b = second.fit
    if a.n_samples != b.n_samples or a.y_rms.shape != b.y_rms.shape:
        return False
    # Each has two values that should agree, and their scale.
    checks: list[Any] = [
        (a.root_weight, b.root_weight, b.root_weight),
        (a.log_weight, b.log_weight, b.n_samples + abs(b.log_weight)),
    ]
    if a.has_constant == b.has_constant:
        checks.append((a.y_rms, b.y_rms, b.y_rms))
    if _is_centred(first) and _is_centred(second):
        checks.append((a.y_mean.high, b.y_mean.high, b.y_rms))
    elif all(_is_centred(model) or not model.fit.has_constant for model in (first, second)):
        sizes = [namespace(fit.y_rms).hypot(fit.y_mean.high, fit.y_rms) for fit in (a, b)]
        checks.append((sizes[0], sizes[1], sizes[1]))
    return all(
        np.all(_agree(one, other, scale, _eps(first, second))) for one, other, scale in checks
    )


def _check_same_rows(first: Regression, second: Regression) -> None:
    if not _have_same_rows(first, second):
        a, b = (int(model.fit.n_samples) for model in (first, second))
        counts = f" ({a} and {b})" * (a != b)
        raise ValueError(
            f"These fits are of different rows{counts}, responses or weights, so they cannot be "
            "compared. Drop the rows that either model cannot use, and fit both again."
        )


def _means_and_spreads(model: Regression) -> np.ndarray:
    return np.asarray(above(model.fit.x_mean.high, model.fit.spread))


def _columns_in(small: Regression, big: Regression) -> list[int] | None:
    """Where the smaller fit's columns are among the larger's, if all are, as far as can be told."""
    absorbed = [model.absorbed and {*model.absorbed.factors} for model in (small, big)]
    if small.about.intercept != big.about.intercept or absorbed[0] != absorbed[1]:
        return None
    names = column_keys(small)
    others = column_keys(big)
    eps = _eps(small, big)
    if small.absorbed is not None:
        eps = max(eps, precision_of(small.fit.coef).coef_error)
    places: list[int] = []
    means, spreads = _means_and_spreads(big)
    for j, (mean, spread) in enumerate(_means_and_spreads(small).T):
        alike = _agree(means, mean, spread, eps) & _agree(spreads, spread, spread, eps)
        if names is not None and others is not None:
            if names[j] not in others:
                return None
            if not alike[others.index(names[j])]:
                raise ValueError(
                    f"{small._variable_names[j]!r} has other values in each fit, so they are of "
                    "different rows. Fit both to the same data."
                )
            places.append(others.index(names[j]))
        elif free := [k for k in np.flatnonzero(alike) if k not in places]:
            places.append(int(free[0]))
        else:
            return None
    return places


def _inputs(model: Regression) -> list[tuple[str, bool, float]]:
    """Each variable's expression, whether it is a factor, and how many values it has at least."""
    design = model.about.design
    absorbed = model.absorbed
    texts: Any
    if design is None:
        names = model.labels.variables or ()
        found = [(as_expression(str(name)), False, math.inf) for name in names]
        texts = [[as_expression(title)] for title in absorbed.titles] if absorbed else []
    else:
        found = [(v.expression, v.levels is not None, v.distinct) for v in design.variables]
        texts = design.absorbed
    factors = zip(texts, absorbed.factors if absorbed else (), strict=True)
    return found + [(text, True, len(levels)) for parts, levels in factors for text in parts]


def _columns(text: str) -> set[str]:
    return {*parsed(text)[1]} - CONSTANTS.keys()


def _outside(small: Regression, big: Regression) -> list[str]:
    """The smaller fit's variables that nothing in the larger could span."""
    own = _inputs(small)
    others = _inputs(big)
    if big.labels.variables is None:
        return []
    # Factors that the smaller fit lacks may be a finer version of its variables.
    texts = {text for text, _, _ in own}
    cells = math.prod(size for text, is_factor, size in others if is_factor and text not in texts)

    def is_outside(text: str, distinct: float) -> bool:
        related = [(t, is_factor) for t, is_factor, _ in others if _columns(t) & _columns(text)]
        if cells >= (distinct if distinct < math.inf else 2) or text in dict(related):
            return False
        if not _columns(text) <= set().union(*(_columns(t) for t, _ in related)):
            return True
        return not is_linear(text) and all(is_linear(t) and not f for t, f in related)

    return [text for text, _, distinct in own if is_outside(text, distinct)]


def _not_nested(why: str) -> ValueError:
    return ValueError(
        f"These fits are not nested: {why}. Compare them by their aic, or test a restriction of "
        "the larger with its test method."
    )


def _step(small: Regression, big: Regression, largest: Regression) -> np.ndarray:
    eps = _eps(small, big)
    df = int(small.df_resid - big.df_resid)
    before, after, last = map(residual_squares, (small, big, largest))
    whole = np.asarray(widened(big.fit.y_rms) * big.fit.root_weight)[0] ** 2
    gain = before - after
    rounding = ROUNDINGS * eps * (before + np.sqrt(before * whole))
    doubt = rounding + precision_of(big.fit.coef).coef_error * before
    if not df or np.any(gain < -doubt):
        raise _not_nested(
            "the one with more parameters fits worse" if df else "they are of one size"
        )

    # Columns that are simply left out are tested on the largest fit, where nothing cancels.
    inner = _columns_in(small, largest)
    outer = _columns_in(big, largest)
    if inner is not None and outer is not None:
        unit = np.eye(largest._n_predictors)
        tested = sorted({*outer} - {*inner})
        ignored = sorted({*range(len(unit))} - {*outer})
        found = added_by(largest, unit[tested], unit[ignored])
        if np.all((found[0] == df) & (abs(found[1] - gain) <= doubt)):
            return found

    if outside := _outside(small, big):
        raise _not_nested(f"only the smaller has {listing(outside)}")
    if largest.about.cov_type != "classical":
        raise ValueError(
            "With robust errors, the smaller fit's columns must be among the larger's. State the "
            "restriction with the larger's test method, or fit with classical errors."
        )
    unit = last / (largest.df_resid or np.nan) * df
    gain = np.maximum(gain, 0.0)
    f = np.where(rounding <= F_ERROR * np.maximum(gain, unit), gain / unit, np.nan)
    return np.array(
        [np.full(len(f), df), gain, f, tail("fdtrc", np.asarray(df), largest.df_resid, f)]
    )

"""`anova` of nested fits: whether each larger model explains more than the one before."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from eigenfit._data.formula.expression import is_linear, parsed
from eigenfit._data.formula.syntax import as_expression
from eigenfit._data.formula.table import CONSTANTS
from eigenfit._data.frames import listing, make_frame
from eigenfit._engine.linalg.precision import precision_of

from .anova import COLUMNS, added_by, residual_squares
from .inference import tail
from .result import OLSResult
from .tables import column_keys, response_names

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
    given = [fit._single("anova") for fit in fits]
    if any(fit.prior is not None for fit in given):
        raise ValueError(
            "anova takes fits that are not moderated. Use the larger one's test method."
        )
    order = sorted(range(len(fits)), key=lambda i: -int(given[i].df_resid))
    models = [given[i] for i in order]
    largest, m = models[-1], models[-1]._plane.coef.shape[-1]
    table = np.full((m, len(fits), 6), np.nan)
    with largest._backend.scope():
        for i, model in enumerate(models):
            model._errors  # noqa: B018  A fit without inference refuses here.
            _check_same_rows(model, largest)
            table[:, i, 0], table[:, i, 1] = model.df_resid, residual_squares(model)
        for i, (small, big) in enumerate(pairwise(models), start=1):
            table[:, i, 2:] = _step(small, big, largest).T
    keys = {"model": np.tile(order, m)}
    if not largest._one_response:
        keys = {"response": np.array(response_names(largest), object).repeat(len(fits)), **keys}
    names = ("df_resid", "resid_sum_sq", *COLUMNS)
    return make_frame(
        keys, dict(zip(names, table.reshape(-1, 6).T, strict=True)), largest.labels.library
    )


def _eps(*fits: Any) -> float:
    return max(precision_of(fit.coef).eps for fit in fits)


def _agree(a: Any, b: Any, scale: Any, eps: float) -> Any:
    return abs(a - b) <= eps**AGREEMENT * scale + 2 * eps * abs(b)


def _is_centred(fit: Any) -> bool:
    return bool(fit.has_intercept or fit.absorbed is not None)


def _check_same_rows(a: Any, b: Any) -> None:
    eps, same = _eps(a, b), a.n_samples == b.n_samples and np.size(a.y_rms) == np.size(b.y_rms)
    if same:
        pairs = [(a.root_weight, b.root_weight, b.root_weight)]
        pairs.append((a.log_weight, b.log_weight, b.n_samples + abs(b.log_weight)))
        if a.has_constant == b.has_constant:
            pairs.append((a.y_rms, b.y_rms, b.y_rms))
        if _is_centred(a) and _is_centred(b):
            pairs.append((a.y_mean, b.y_mean, b.y_rms))
        elif all(_is_centred(fit) or not fit.has_constant for fit in (a, b)):
            sizes = [np.hypot(fit.y_mean, fit.y_rms) for fit in (a, b)]
            pairs.append((sizes[0], sizes[1], sizes[1]))
        same = all(np.all(_agree(*pair, eps)) for pair in pairs)
    if not same:
        counts = f" ({a.n_samples} and {b.n_samples})" * bool(a.n_samples != b.n_samples)
        raise ValueError(
            f"These fits are of different rows{counts}, responses or weights, so they cannot be "
            "compared. Drop the rows that either model cannot use, and fit both again."
        )


def _columns_in(small: Any, big: Any) -> list[int] | None:
    """Where the smaller fit's columns are among the larger's, if all are, as far as can be told."""
    absorbed = [fit.absorbed and {*fit.absorbed.factors} for fit in (small, big)]
    if small.has_intercept != big.has_intercept or absorbed[0] != absorbed[1]:
        return None
    names, others, eps = column_keys(small), column_keys(big), _eps(small, big)
    if small.absorbed is not None:
        eps = max(eps, precision_of(small.coef).coef_error)
    places: list[int] = []
    for j, (mean, spread) in enumerate(zip(small.x_mean, small.x_spread, strict=True)):
        alike = _agree(big.x_mean, mean, spread, eps) & _agree(big.x_spread, spread, spread, eps)
        if names is not None and others is not None:
            if names[j] not in others:
                return None
            if not alike[others.index(names[j])]:
                raise ValueError(
                    f"{small.labels.variables[j]!r} has other values in each fit, so they are of "
                    "different rows. Fit both to the same data."
                )
            places.append(others.index(names[j]))
        elif free := [k for k in np.flatnonzero(alike) if k not in places]:
            places.append(int(free[0]))
        else:
            return None
    return places


def _inputs(fit: Any) -> list[tuple[str, bool, float]]:
    """Each variable's expression, whether it is a factor, and how many values it has at least."""
    if fit.design is None:
        found = [(as_expression(str(name)), False, math.inf) for name in fit.labels.variables or ()]
        texts = [[as_expression(title)] for title in fit.absorbed.titles] if fit.absorbed else []
    else:
        variables, texts = fit.design.variables, fit.design.absorbed
        found = [(v.expression, v.levels is not None, v.distinct) for v in variables]
    absorbed = zip(texts, fit.absorbed.factors if fit.absorbed else (), strict=True)
    return found + [(text, True, len(levels)) for parts, levels in absorbed for text in parts]


def _columns(text: str) -> set[str]:
    return {*parsed(text)[1]} - CONSTANTS.keys()


def _outside(small: Any, big: Any) -> list[str]:
    """The smaller fit's variables that nothing in the larger could span."""
    own, others = _inputs(small), _inputs(big)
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


def _step(small: Any, big: Any, largest: Any) -> np.ndarray:
    eps, df = _eps(small, big), int(small.df_resid - big.df_resid)
    before, after, last = map(residual_squares, (small, big, largest))
    whole = (np.ravel(big.y_rms).astype(float) * float(big.root_weight)) ** 2
    gain, rounding = before - after, ROUNDINGS * eps * (before + np.sqrt(before * whole))
    doubt = rounding + precision_of(big.coef).coef_error * before
    if not df or np.any(gain < -doubt):
        raise _not_nested(
            "the one with more parameters fits worse" if df else "they are of one size"
        )

    # Columns that are simply left out are tested on the largest fit, where nothing cancels.
    inner, outer = _columns_in(small, largest), _columns_in(big, largest)
    if inner is not None and outer is not None:
        unit = np.eye(largest.x_mean.shape[-1])
        tested, ignored = sorted({*outer} - {*inner}), sorted({*range(len(unit))} - {*outer})
        found = added_by(largest, unit[tested], unit[ignored])
        if np.all((found[0] == df) & (abs(found[1] - gain) <= doubt)):
            return found

    if outside := _outside(small, big):
        raise _not_nested(f"only the smaller has {listing(outside)}")
    if largest.cov_type != "classical":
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

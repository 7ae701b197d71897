"""The implicit derivative of a least-squares fit: one step of refinement on the moved data."""

from .._backend import Array
from .._linalg.double_word import DoubleWord
from .._linalg.entries import nonzero, ratio, root
from .._sources import Source
from .._summary.linearised import Rows, all_rows
from .fit import Fit


def linearised_fit(
    fit: Fit,
    source: Source,
    moved_source: Source,
    ridges: tuple[Array | None],
    moved_ridges: tuple[Array | None],
    *,
    intercept: bool,
) -> Fit:
    xp, cast = source.backend.xp, source.backend.cast
    old, new = all_rows(source, intercept), all_rows(moved_source, intercept)
    given = [0.0 if r is None else cast(r, fit.coef.dtype) for r in (*ridges, *moved_ridges)]
    old_ridge, ridge = given[0] / old.weight, given[1] / new.weight
    whitener = fit.whitener / fit.spread.mT

    def inverse(columns: Array) -> Array:
        return whitener @ (whitener.mT @ columns)

    def gram(rows: Rows, penalty: Array | float, columns: Array) -> Array:
        return rows.x.mT @ (rows.shares * (rows.x @ columns)) + penalty * columns

    coef = fit.coef + inverse(new.x.mT @ (new.shares * new.y) - gram(new, ridge, fit.coef))
    # A minimum-norm solution is a combination of the rows, and moves with them.
    mix = old.shares * (old.x @ inverse(fit.coef))
    if ridges[0] is not None:
        weighted = old.shares * (old.y - old.x @ fit.coef)
        mix = xp.where(old_ridge > 0, weighted / nonzero(old_ridge), mix)
    combined = new.x.mT @ mix
    deficient = (fit.rank < source.columns) | (source.columns > source.rows)
    coef = coef + xp.where(deficient, combined - inverse(gram(old, old_ridge, combined)), 0.0)

    spread = nonzero(root(new.shares.mT @ new.x**2 + ridge))
    whitener = 1.5 * whitener - 0.5 * inverse(gram(new, ridge, whitener))
    squares = new.shares.mT @ (new.y - new.x @ coef) ** 2
    variance = new.shares.mT @ (new.y - xp.where(fit.has_constant, new.shares.mT @ new.y, 0.0)) ** 2
    axis = xp.where(fit.has_constant, (new.shares.mT @ new.x) @ whitener, 0.0)
    return fit._replace(
        coef=coef,
        intercept=new.y_mean - new.x_mean @ coef,
        residual_rms=root(squares),
        y_rms=root(variance),
        r2=1 - ratio(squares, variance),
        effects=cast(whitener.mT @ (new.x.mT @ (new.shares * new.y)), fit.effects.dtype),
        constant_axis=cast(axis, fit.constant_axis.dtype),
        x_mean=DoubleWord(new.x_mean, fit.x_mean.low),
        y_mean=DoubleWord(new.y_mean, fit.y_mean.low),
        spread=spread,
        whitener=whitener * spread.mT,
        root_weight=xp.sqrt(new.weight),
        log_weight=new.log_weight,
    )

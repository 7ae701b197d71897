"""The implicit derivative of a least-squares fit: one step of refinement on the moved data."""

from eigenfit._core.summary.linearised import Rows, all_rows, in_types_of
from eigenfit._engine.backend import Array
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.matrices import nonzero, ratio, root
from eigenfit._engine.linalg.precision import precision_of, widened
from eigenfit._engine.sources import Source

from .fit import Fit

USED = ("coef", "whitener", "spread")
# A projection leaves the rounding of the whitener, and doing it again leaves only its square.
REPEATS = 2


def linearised_fit(
    fit: Fit,
    source: Source,
    moved_source: Source,
    ridges: tuple[Array | None],
    moved_ridges: tuple[Array | None],
    *,
    intercept: bool,
) -> Fit:
    backend = source.backend
    own = fit
    xp = backend.xp
    fit = fit._replace(**{name: widened(getattr(fit, name)) for name in USED})
    old = all_rows(source, intercept)
    new = all_rows(moved_source, intercept)
    given = [0.0 if r is None else r for r in (*ridges, *moved_ridges)]
    old_ridge = given[0] / old.weight
    ridge = given[1] / new.weight
    old_whitener = fit.whitener / fit.spread.mT

    def inverse(columns: Array) -> Array:
        return old_whitener @ (old_whitener.mT @ columns)

    def gram(rows: Rows, penalty: Array | float, columns: Array) -> Array:
        return rows.x.mT @ (rows.shares * (rows.x @ columns)) + penalty * columns

    coef = fit.coef + inverse(new.x.mT @ (new.shares * new.y) - gram(new, ridge, fit.coef))
    whitener = 1.5 * old_whitener - 0.5 * inverse(gram(new, ridge, old_whitener))

    # A minimum-norm solution and its whitener are combinations of the rows, and move with them.
    deficient = (fit.rank < source.columns) | (source.columns > source.rows)

    def outside(mix: Array) -> Array:
        combined = new.x.mT @ (old.shares * mix)
        for _ in range(REPEATS):
            combined = combined - inverse(gram(old, old_ridge, combined))
        return xp.where(deficient, combined, 0.0)

    if backend.possibly_any(deficient):
        mix = inside = old.x @ inverse(fit.coef)
        if ridges[0] is not None:
            mix = ratio(old.y - old.x @ fit.coef, old_ridge)
            # Under a small penalty those residuals are mostly rounding, which this takes out.
            for _ in range(REPEATS):
                mix = inside + mix - old.x @ inverse(old.x.mT @ (old.shares * mix))
        scores = old.x @ old_whitener
        floor = precision_of(scores).gram_noise * backend.eye(scores.shape[-1], scores.dtype)
        products = scores.mT @ (old.shares * scores) + floor
        mixing = scores @ xp.linalg.solve(products, old_whitener.mT @ old_whitener)
        coef = coef + outside(mix)
        whitener = whitener + outside(mixing)

    spread = nonzero(root(new.shares.mT @ new.x**2 + ridge))
    squares = new.shares.mT @ (new.y - new.x @ coef) ** 2
    variance = new.shares.mT @ (new.y - xp.where(fit.has_constant, new.shares.mT @ new.y, 0.0)) ** 2
    axis = xp.where(fit.has_constant, (new.shares.mT @ new.x) @ whitener, 0.0)
    effects = whitener.mT @ (new.x.mT @ (new.shares * new.y))
    scales = {"spread": spread, "whitener": whitener * spread.mT}
    moved = own._replace(
        coef=coef,
        intercept=new.y_mean - new.x_mean @ coef,
        residual_rms=root(squares),
        y_rms=root(variance),
        r2=1 - ratio(squares, variance),
        workings=own.workings._replace(effects=effects, constant_axis=axis, **scales),
        x_mean=DoubleWord(new.x_mean, fit.x_mean.low),
        y_mean=DoubleWord(new.y_mean, fit.y_mean.low),
        **scales,
        root_weight=xp.sqrt(new.weight),
        log_weight=new.log_weight,
    )
    return in_types_of(own, moved)

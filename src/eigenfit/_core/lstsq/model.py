"""Rows measured against a fit: residuals, whitened coordinates and leverage."""

from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, namespace
from eigenfit._engine.linalg.double_word import DoubleWord, as_double_word, subtract
from eigenfit._engine.linalg.exact_products import exact_product, slice_columns
from eigenfit._engine.linalg.matrices import above, beside, largest, norm, safe_quotient
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.primitives.blocks import Block, Projection, Standardisation, times
from eigenfit._engine.primitives.projection import project, row_squares
from eigenfit._engine.primitives.residuals import standardise_exactly

from .fit import Fit

# Two slices give five digits to a residual that is as small as y's own rounding.
RESIDUAL_DEPTH = 2


class Hyperplane(NamedTuple):
    """`y - y_mean = (x - x_mean) @ coef`. The means keep digits under large offsets."""

    coef: Array
    x_mean: DoubleWord
    y_mean: DoubleWord

    def prediction(self) -> Projection:
        level = self.y_mean.high + self.y_mean.low
        return Projection(Standardisation(*self.x_mean), self.coef, level)


class Model(NamedTuple):
    """The part of a least-squares fit that rows are measured against."""

    plane: Hyperplane
    residual_rms: Array
    spread: Array
    whitener: Array
    root_weight: Array
    has_intercept: bool

    def some_responses(self, which: slice) -> "Model":
        coef, x_mean, y_mean = self.plane
        plane = Hyperplane(coef[..., which], x_mean, y_mean.columns(which))
        return self._replace(plane=plane, residual_rms=self.residual_rms[..., which])

    def widened(self) -> "Model":
        return Model._make((*widened(self[:-1]), self.has_intercept))


def model_as_kept(fit: Fit, has_intercept: bool) -> Model:
    plane = Hyperplane(fit.coef, fit.x_mean, fit.y_mean)
    return Model(plane, fit.residual_rms, fit.spread, fit.whitener, fit.root_weight, has_intercept)


def model_of(fit: Fit, has_intercept: bool) -> Model:
    """In the widest float, with the digits that narrowing took."""
    workings = fit.workings
    coef, error = widened((fit.coef, workings.coef_error))
    fit = fit._replace(coef=coef + error, spread=workings.spread, whitener=workings.whitener)
    return model_as_kept(fit, has_intercept).widened()


def block_residuals(block: Block, plane: Hyperplane) -> Array:
    y: Array = block.y - plane.y_mean.high
    return y - project(block, plane.prediction()._replace(offset=plane.y_mean.low))


def exact_residuals(block: Block, plane: Hyperplane) -> DoubleWord:
    """The same without rounding, but for a constant: the means' low parts are not used."""
    shifts = (Standardisation(mean.high) for mean in (plane.x_mean, plane.y_mean))
    x, y = standardise_exactly(block, *shifts)
    return subtract(y, exact_product(slice_columns(x, RESIDUAL_DEPTH), as_double_word(plane.coef)))


def with_constant(rows: Array, model: Model) -> Array:
    """With a last column of ones, or of zeros for a fit without an intercept."""
    shape = (*rows.shape[:-1], 1)
    return beside(rows, backend_of(rows).full(shape, float(model.has_intercept), rows.dtype))


def term_rows(model: Model, origin: Array | float = 0.0) -> Array:
    """The coordinates of each slope times its column's spread, and last of the fit at `origin`."""
    mean = model.plane.x_mean
    zeros = namespace(model.spread).zeros_like(model.spread.mT)
    offset = safe_quotient((origin - mean.high) - mean.low, model.spread) @ model.whitener
    return above(beside(model.whitener, zeros), with_constant(offset, model))


def term_spreads(model: Model) -> Array:
    """What each of `term_rows` has been multiplied by."""
    return beside(model.spread, namespace(model.spread).ones_like(model.root_weight)).mT


def coordinate_map(model: Model) -> Projection:
    """To a basis with uncorrelated columns of unit mean square; the constant comes last."""
    how = Standardisation(*model.plane.x_mean, 1 / model.spread)
    zeros = 0 * model.spread
    # The constant is the product's offset, which saves copying the other columns beside it.
    offset = with_constant(zeros @ model.whitener, model)
    return Projection(how, beside(model.whitener, zeros.mT), offset)


def block_coordinates(block: Block, model: Model) -> Array:
    return project(block, coordinate_map(model))


def unused_axes(model: Model) -> Array:
    """Ones for the coordinates that are zero in every row, as a row."""
    used = with_constant(norm(model.whitener, -2), model)
    return backend_of(used).cast(used == 0, used.dtype)


def shares(block: Block, model: Model) -> Array:
    """Each row's share of the total weight."""
    return times(1 / model.root_weight, block.weights) / model.root_weight


def block_cancellation(block: Block, model: Model) -> Array:
    """About how much a gradient by each row may cancel: its share times the largest VIF."""
    inflation = row_squares(term_rows(model, model.plane.x_mean.high))
    return shares(block, model) * largest(inflation)


def block_leverage(block: Block, model: Model) -> Array:
    return shares(block, model) * row_squares(block_coordinates(block, model))

"""What a calibration is fitted to: a factor of its rows, or those rows under a mask."""

from typing import NamedTuple

from eigenfit._core.summary.triangle import Triangle
from eigenfit._engine.backend import Array, DType, namespace, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.matrices import above, safe_norm
from eigenfit._engine.sources import Source


class Mask(NamedTuple):
    """Makes a factor of rows that are only roughly centred: `roots.mT * (x - offset)`."""

    roots: Array
    """Of each row's share of the weight, as a row. They are zero for rows that are held out."""
    offset: Array
    spread: Array


def _product(rows: Array, matrix: Array) -> Array:
    """A matrix that a whole batch shares is read only once."""
    if rows.ndim <= matrix.ndim:
        return rows @ matrix
    reshape = namespace(rows).reshape
    return reshape(reshape(rows, (-1, rows.shape[-1])) @ matrix, (*rows.shape[:-1], -1))


class Training(NamedTuple):
    """The arrays may have batch axes."""

    x: Array
    y: Array
    """Side by side they are a factor of the mean products about `mean`, once x has any `mask`."""
    mean: DoubleWord
    weight: Array
    n: Array
    rounding: Array | float
    coarse: bool
    dtype: DType
    """These three are those of the source."""
    mask: Mask | None = None

    @classmethod
    def of(cls, triangle: Triangle, count: Array, source: Source, center: bool) -> "Training":
        xp = namespace(count)
        mean = triangle.mean
        p = source.columns
        factor = triangle.factor / xp.sqrt(triangle.weight)
        if not center:
            factor = above(factor, mean.high + mean.low)
            mean = tree_map(xp.zeros_like, mean)
        of_source = source.rounding, source.is_coarse, source.dtype
        return cls(factor[..., :p], factor[..., p:], mean, triangle.weight, count, *of_source)

    def first_masked(self) -> "Training":
        """The first of a batch that shares its x."""
        own = self.y, self.mean, self.weight, self.n, self.mask
        y, mean, weight, n, mask = tree_map(lambda array: array[0, ...], own)
        return self._replace(y=y, mean=mean, weight=weight, n=n, mask=mask)

    @property
    def x_spread(self) -> Array:
        return safe_norm(self.x, -2) if self.mask is None else self.mask.spread

    def images(self, directions: Array) -> Array:
        """Of some rows under x as it is stored, as rows."""
        return _product(directions, self.x.mT)

    def masked(self, rows: Array) -> Array:
        return rows if self.mask is None else rows * self.mask.roots

    def scores(self, directions: Array) -> Array:
        """The factor times some columns."""
        if self.mask is None:
            return self.x @ directions
        return self.masked(self.images(directions.mT) - (self.mask.offset @ directions).mT).mT

    def covariances(self, scores: Array) -> Array:
        """Centred `scores`, as rows, times the factor."""
        return _product(self.masked(scores), self.x)

    def centred(self, other: Triangle) -> tuple[Array, Array]:
        """x and y of rows that stand for `other`: they have its mean squares about `mean`."""
        gap = (other.mean.high - self.mean.high) + (other.mean.low - self.mean.low)
        rows = above(other.factor / other.weight**0.5, gap)
        p = self.x.shape[-1]
        return rows[..., :p], rows[..., p:]

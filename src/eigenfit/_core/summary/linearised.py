"""All the rows of a source at once, centred, for the functions that give implicit derivatives.

Nothing is differentiated through a solver. Instead a `linearised_` function moves a known solution
to slightly different data. It is only ever differentiated, at the point where the data has not
moved, so it need be right only to first order and its values are never used. It may give any of
its arrays as a function, so that a backward pass pays only for those that it reaches.
"""

from typing import Any, NamedTuple, Self

from eigenfit._engine.backend import Array, T, backend_of, tree_map
from eigenfit._engine.linalg.matrices import beside, largest, nonzero, safe_quotient, total
from eigenfit._engine.linalg.precision import precision_of, widened
from eigenfit._engine.primitives.blocks import Block, Reading, Standardisation, row_weights
from eigenfit._engine.primitives.projection import standardise
from eigenfit._engine.sources import Source

# A row this many times as large as any that has weight is a placeholder. The derivative by its
# weight grows with its square at least, and could overflow float32.
WILD_MULTIPLE = 1e9


def in_types_of(solution: T, moved: T) -> T:
    """`moved`, with each array in the type that it has in `solution`."""

    def in_type(old: Array, new: Any) -> Any:
        cast = backend_of(old).cast
        return (lambda: cast(new(), old.dtype)) if callable(new) else cast(new, old.dtype)

    return tree_map(in_type, solution, moved)


class Change(NamedTuple):
    """From rows to the same rows moved. Their difference is zero, and carries the derivative."""

    new: Array
    old: Array

    def times(self, matrix: Array, is_transposed: bool = False) -> Array:
        """In the rows' type, which saves a wider copy of them and of their gradient."""
        backend = backend_of(matrix)
        size = backend.constant(nonzero(largest(abs(matrix), -2)))
        narrow = backend.cast(matrix / size, self.new.dtype)
        if is_transposed:
            product = backend.change_product(*self, narrow.mT, is_left=True).mT
        else:
            product = backend.change_product(*self, narrow, is_left=False)
        return backend.cast(product, matrix.dtype) * size


def nudges(block: Block) -> Array | None:
    """For each zero weight, the least number that has its row read, and so gives it a derivative.

    A row with a gap gets none, and nor does a wild one.
    """
    if block.weights is None:
        return None
    backend = backend_of(block.weights)
    xp = backend.xp
    values, weights = tree_map(backend.constant, widened((beside(*block.values), block.weights)))
    sizes = abs(values)
    usual = nonzero(largest(xp.where((weights > 0) & xp.isfinite(sizes), sizes, 0.0), -2))
    is_tame = xp.all(sizes / usual < WILD_MULTIPLE, axis=-1, keepdims=True)
    return xp.where((weights == 0) & is_tame, precision_of(values).tiny, xp.zeros_like(weights))


def read_nudged(source: Source, nudge: Array | None) -> Block:
    """In the data's own type, unless that would round its weights."""
    data = source.data
    if data.weights is None or nudge is None:
        return data._replace(reading=source.reading).read()
    return data._replace(weights=data.weights + nudge, reading=source.widened().reading).read()


def _read(source: Source, nudge: Array | None) -> Block:
    """The same rows, with their own weights."""
    block = read_nudged(source, nudge)
    if nudge is None:
        return block
    weights = source.backend.xp.where(block.weights == 0, 0.0, source.data.weights)
    return block._replace(weights=weights)


class Rows(NamedTuple):
    """The centred x is `shifted + change`, less the weighted mean of that. It is never formed."""

    shifted: Array
    """In the widest float: a derivative's error grows with the condition."""
    change: Change | None
    """It carries the move's derivative in place of `shifted`, if the rows are a narrower float."""
    shift: Array
    y: Any
    y_mean: Any
    shares: Array
    weights: Array
    center: bool

    @classmethod
    def of(cls, source: Source, moved: Source, center: bool) -> tuple[Self, Self]:
        """Before the move, and after."""
        backend = source.backend
        nudge = nudges(source.data)
        old = _read(source, nudge)
        new = _read(moved, nudge)

        def weighted(block: Block) -> dict[str, Any]:
            weights = widened(row_weights(block))
            shares = safe_quotient(weights, total(weights))
            y = y_mean = None
            if block.y is not None:
                rough = center * (shares.mT @ widened(block.y))
                rest = center * (shares.mT @ (block.y - rough))
                y = block.y - rough - rest
                y_mean = rough + rest
            return {"y": y, "y_mean": y_mean, "shares": shares, "weights": weights}

        before = weighted(old)
        rough = backend.cast(before["shares"], old.x.dtype).mT @ old.x
        shift = backend.constant(widened(center * rough))
        shifted = standardise(Block(old.x, reading=Reading(shift.dtype)), Standardisation(shift))
        rows = cls(shifted, None, shift, center=center, **before)
        moved_rows = rows._replace(**weighted(new))
        if new.x.dtype == shift.dtype:
            return rows, moved_rows._replace(shifted=new.x - shift)
        return rows, moved_rows._replace(change=Change(new.x, old.x))

    def over(self, unit: Array) -> Self:
        """With x divided by it."""
        shifted, change, shift = tree_map(lambda array: array / unit, self[:3])
        return self._replace(shifted=shifted, change=change, shift=shift)

    @property
    def weight(self) -> Array:
        return total(self.weights)

    @property
    def unbias(self) -> Array:
        """n / (n - 1)."""
        count = total(backend_of(self.weights).cast(self.weights > 0, self.weights.dtype))
        return count / (count - 1)

    @property
    def uncentred(self) -> Array:
        if self.change is None:
            return self.shifted
        return self.shifted + (self.change.new - self.change.old)

    def times(self, matrix: Array) -> Array:
        """The centred x times it."""
        images = self.shifted @ matrix
        images = images if self.change is None else images + self.change.times(matrix)
        return images - self.shares.mT @ images if self.center else images

    def _uncentred_sums(self, columns: Array) -> Array:
        # The other way round, XLA would make a transposed copy of the rows.
        sums = (columns.mT @ self.shifted).mT
        if self.change is None:
            return sums
        return sums + self.change.times(columns, is_transposed=True)

    def transposed_times(self, columns: Array) -> Array:
        return self._uncentred_sums(columns - self.center * self.shares * total(columns, -2))

    def gram_times(self, matrix: Array) -> Array:
        """The mean products of the centred columns, times it."""
        return self.transposed_times(self.shares * self.times(matrix))

    def mean(self) -> Array:
        """Of x, whether or not it is centred."""
        return self.shift + self._uncentred_sums(self.shares).mT

    def mean_squares(self, units: Array) -> Array:
        """Of the centred columns over their `units`, which keep the derivatives within range."""
        x = self.uncentred / units
        offset = self.center * (self.shares.mT @ x)
        return self.shares.mT @ (x * x) - offset * offset

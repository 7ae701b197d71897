"""The effects that a fit has absorbed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, pairwise
from typing import Any, Self

import numpy as np

from eigenfit._core.lstsq.model import Hyperplane
from eigenfit._data.caller import warn
from eigenfit._data.frames import listing, make_frame
from eigenfit._data.levels import Factor, Levels
from eigenfit._engine.backend import Array, Native, to_numpy
from eigenfit._engine.linalg.matrices import beside
from eigenfit._engine.primitives.blocks import Block, Standardisation
from eigenfit._engine.primitives.projection import standardise
from eigenfit._engine.sources import Source
from eigenfit._models.result import Record, static

from .absorb.constraints import BROKEN


def _block_combinations(block: Block, how: Standardisation, slopes: Array) -> Array:
    """Those of the centred rows, beside the sizes of what they add up."""
    rows = standardise(block, how)
    return beside(rows @ slopes, abs(rows) @ abs(slopes))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Absorbed(Record):
    table: Native
    """The stacked levels by the responses, about the fit at the means; NaN for a dropped level."""
    links: Native | None
    """For each level and each other factor: its connected set, unless all is connected."""
    r2: Native
    y_rms: Native
    """These two are rows, of what the effects leave of y."""
    # The parts of any `Constraints`.
    constraint_slopes: Native | None = None
    constraint_effects: Native | None = None
    constraint_slack: Native | None = None
    factors: tuple[Levels, ...] = static()
    n_parameters: int = static()
    is_bound: bool = static(False)
    """Whether that may count some redundant levels."""
    n_singletons: int = static()

    @property
    def _spans(self) -> list[tuple[int, int]]:
        return [*pairwise(accumulate(map(len, self.factors), initial=0))]

    @property
    def titles(self) -> list[str]:
        return [":".join(f.titles(f"factor{i}")) for i, f in enumerate(self.factors)]

    def _of_responses(self, which: slice) -> Self:
        own = {name: getattr(self, name)[..., which] for name in ("table", "r2", "y_rms")}
        return self._changed(**own)

    def _at(self, factors: Sequence[Factor], rows: Source, plane: Hyperplane) -> Native:
        """The sum of each row's effects, (n, m), or NaN if the fit cannot estimate that row."""
        if len(factors) != len(self.factors):
            raise ValueError(
                f"absorb has {len(factors)} columns, and the fit absorbed {len(self.factors)}. "
                "Pass the same ones, in the same order."
            )
        backend = self._backend
        codes = [*map(Levels.codes_of, self.factors, factors)]
        self._warn_of_unseen(factors, codes)
        known = np.all([column >= 0 for column in codes], axis=0)
        places = [
            np.maximum(c, 0) + start for c, (start, _) in zip(codes, self._spans, strict=True)
        ]
        if self.links is not None:
            links = to_numpy(self.links)
            for f, g in combinations(range(len(places)), 2):
                known &= links[places[f], g] == links[places[g], f]
        xp = backend.xp
        integer = backend.arange(0).dtype
        indexes = [backend.from_numpy(place, integer) for place in places]
        effects = sum(xp.take(self.table, index, axis=0) for index in indexes)
        is_known = backend.from_numpy(known[:, None])
        if self.constraint_effects is not None:
            is_known = is_known & self._meets_constraints(indexes, rows, plane)
        return xp.where(is_known, effects, xp.nan)

    def _warn_of_unseen(self, factors: Sequence[Factor], codes: list[np.ndarray]) -> None:
        is_new = [
            (found < 0) & (to_numpy(f.codes) >= 0) for f, found in zip(factors, codes, strict=True)
        ]
        if count := np.count_nonzero(np.any(is_new, axis=0)):
            unseen = zip(self.titles, map(Levels.unseen, self.factors, factors), strict=True)
            which = "; ".join(f"{title}: {listing(levels)}" for title, levels in unseen if levels)
            warn(
                f"{count} of {len(codes[0])} rows have an absorbed level that the fit has not seen "
                f"({which}), so they get NaN. If that is a slip, correct the labels."
            )

    def _meets_constraints(self, indexes: list[Array], rows: Source, plane: Hyperplane) -> Array:
        xp = self._backend.xp
        how = Standardisation(*plane.x_mean)
        assert self.constraint_slopes is not None
        # A formula with no columns was fitted with one of zeros.
        slopes = self.constraint_slopes[: rows.columns, :]
        own = rows.x_alone().gather(_block_combinations, how, slopes)
        count = own.shape[-1] // 2
        miss = own[:, :count]
        size = own[:, count:]
        for index in indexes:
            effects = xp.take(self.constraint_effects, index, axis=0)
            miss = miss - effects
            size = size + abs(effects)
        own_rounding = (rows.rounding * abs(plane.x_mean.high)) @ abs(slopes)
        allowed = BROKEN * size + self.constraint_slack + own_rounding
        return xp.all(abs(miss) <= allowed, axis=-1, keepdims=True)

    def _frames(self, level: np.ndarray, names: Sequence[Any]) -> dict[str, Any]:
        """The factor with most levels takes the overall `level` of each response."""
        table = to_numpy(self.table)
        frames = {}
        largest = max(range(len(self.factors)), key=lambda i: len(self.factors[i]))
        for i, (factor, span) in enumerate(zip(self.factors, self._spans, strict=True)):
            effects = table[slice(*span)] + level.astype(table.dtype) * (i == largest)
            used = ~np.isnan(effects[:, 0])
            labels = (column[used] for column in factor.columns)
            keys = dict(zip(factor.titles(f"factor{i}"), labels, strict=True))
            columns = dict(zip(map(str, names), effects[used].T, strict=True))
            frames[self.titles[i]] = make_frame(keys, columns, self.labels.library)
        return frames

    def _repr(self) -> str:
        return f"Absorbed({', '.join(self.titles)})"

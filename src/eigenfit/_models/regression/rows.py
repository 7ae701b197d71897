"""New rows for a fit: coded by its formula, and matched to its groups or absorbed effects."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from eigenfit._data.arrays import is_labelled
from eigenfit._data.formula import coding
from eigenfit._data.formula.expression import Interpreter
from eigenfit._data.formula.table import Table
from eigenfit._data.frames import as_frame, listing
from eigenfit._data.levels import Factor, Levels, crossed, label_columns, read_factor
from eigenfit._data.options import required
from eigenfit._engine.backend import Array, namespace, to_numpy
from eigenfit._engine.linalg.precision import SINGLE
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.buckets import buckets

from .solution import Regression

Compute = Callable[[Regression, Source], Array]


class NewRows(NamedTuple):
    solution: Regression
    """On the backend of the rows."""
    source: Source
    groups: np.ndarray | None
    """For a fit by groups: the code of each row's."""
    effects: Array | None
    """For a fit that absorbed some: those of each row."""

    def each(self, compute: Compute) -> Array:
        """The matrix that `compute` gives, with a row for each of these."""
        with self.source.backend.scope():
            return (
                compute(self.solution, self.source)
                if self.groups is None
                else self._by(compute, True)
            )

    def summarised(self, compute: Compute) -> Array:
        """The same for one that gives a single row: for each group, and NaN if it has no rows."""
        with self.source.backend.scope():
            if self.groups is None:
                return compute(self.solution, self.source)
            return self._by(compute, False)[:, None, :]

    def _by(self, compute: Compute, per_row: bool) -> Array:
        assert self.groups is not None and self.solution.about.grouping is not None
        source = self.source.in_memory()
        groups = len(self.solution.about.grouping)
        backend = source.backend
        xp = backend.xp
        integer = backend.arange(0).dtype
        parts = []
        done = 0
        places = np.zeros(len(self.groups) if per_row else groups, np.intp)
        codes = self.groups
        if backend.known_any(~self.solution.ok):
            # A group with no fit would stop any refit of the others in its batch.
            codes = np.where(to_numpy(self.solution.ok)[codes], codes, -1)
        # If no row has a fit, they go through the first group's, to be replaced by NaN.
        if has_none := np.all(codes < 0):
            codes = 0 * codes
        for bucket in buckets(codes, np.zeros(groups, int), backend):
            index = backend.from_numpy(bucket.groups, integer)
            members = self.solution.with_about(grouping=None)._members(partial(_take, index))
            values = compute(members, bucket.of(source))
            parts.append(xp.reshape(values, (-1, values.shape[-1])))
            if per_row:
                places[bucket.rows[bucket.is_real]] = 1 + done + np.flatnonzero(bucket.is_real)
            else:
                places[bucket.groups] = 1 + done + np.arange(len(bucket.groups))
            done += parts[-1].shape[0]
        if not parts:
            raise ValueError("x has no rows. Pass at least one.")
        places = 0 * places if has_none else places
        table = xp.concat([xp.full_like(parts[0][:1, :], xp.nan), *parts], axis=0)
        return xp.take(table, backend.from_numpy(places, integer), axis=0)


def _take(index: Array, array: Array) -> Array:
    return namespace(array).take(array, index, axis=0)


def _labels(known: Sequence[Levels], given: Any, x: Any, argument: str) -> list[list[Factor]]:
    """The columns for each of the `known` factors: those `given`, or else x's of the same names."""
    names = [name for levels in known for name in levels.names]
    if given is None:
        is_loose = isinstance(x, Mapping) or (is_labelled(x) and x.ndim == 1)
        frame = None if None in names else Table(x, "x").frame if is_loose else as_frame(x, "x")
        if frame is None or not set(names) <= set(getattr(frame, "columns", ())):
            hint = "" if None in names else f", or a frame that also has {listing(names)}"
            raise ValueError(f"This fit needs each row's labels. Pass {argument}={hint}.")
        columns = [(name, frame.get_column(name).to_native()) for name in names]
    else:
        columns = label_columns(given, argument)
    by_name = dict(columns)
    if None not in names and set(names) <= by_name.keys():
        columns = [(name, by_name[name]) for name in names]
    factors = [read_factor(labels, argument, name) for name, labels in columns]
    found = [factor.levels.names[0] for factor in factors]
    mismatched = any(None not in pair and pair[0] != pair[1] for pair in zip(names, found))  # noqa: B905
    if len(found) != len(names) or mismatched:
        raise ValueError(
            f"{argument} has the columns {listing(found)}, and the fit has {listing(names)}. "
            "Pass the same ones."
        )
    rest = iter(factors)
    return [[next(rest) for _ in levels.names] for levels in known]


def _host_float(solution: Regression) -> Any:
    return np.float32 if solution.fit.coef.dtype == solution._backend.xp.float32 else float


def responses_in(solution: Regression, x: Any, y: Any) -> Any:
    """`y`, or else what the fit's formula makes of the frame `x`."""
    if y is not None or (design := solution.about.design) is None or not design.responses:
        return required(y)
    table = design.table(x)
    values = coding.evaluate(design, table, design.responses)
    return coding.responses(design, table, values, _host_float(solution))


def new_rows(
    solution: Regression,
    x: Any,
    y: Any = None,
    *,
    with_y: bool = False,
    weights: Any = None,
    weighted: bool = False,
    scores: bool = False,
    by: Any = None,
    absorb: Any = None,
) -> NewRows:
    """`with_y` says that y is needed, and `weighted` that weights are if the fit had them.

    Rows that it `scores` take any weights that the fit named, if their frame has that column.
    """
    for name, labels, known in (
        ("by", by, solution.about.grouping),
        ("absorb", absorb, solution.absorbed),
    ):
        if labels is not None and known is None:
            raise ValueError(f"This fit was made without {name}=, so leave it out here too.")
    frame = x
    factors = list[Factor]()
    y = responses_in(solution, x, y) if with_y else None
    if (design := solution.about.design) is not None:
        table = design.table(x, design.inputs)
        frame = table.frame
        values = coding.evaluate(design, table, design.variables)
        x = coding.predictors(design, table, values, _host_float(solution))
        if any(table.is_single.get(name) for name in design.inputs):
            x = x._replace(eps=np.full(len(design.names), SINGLE.eps))
        weights = design.weights if (weighted or scores) and weights is None else weights
        if isinstance(weights, str):
            weights = table.series(weights).to_native() if weights in table.names else None
        if absorb is None:
            factors = coding.absorbed_factors(design.absorbed, Interpreter(table, design.learnt))
    if weighted and solution.about.is_weighted and weights is None:
        raise ValueError("This fit has weights, so pass weights= for these rows too.")
    if solution.about.grouping is not None:
        factors = [*map(crossed, _labels([solution.about.grouping], by, frame, "by"))]
    elif solution.absorbed is not None and not factors:
        factors = [*map(crossed, _labels(solution.absorbed.factors, absorb, frame, "absorb"))]

    solution, source = solution._rows(x, y, weights, factors)
    if factors and source.batch:
        raise ValueError(f"x has batch axes {source.batch}. With labels, pass one matrix.")
    with source.backend.scope():
        if source.is_coarse:
            solution = solution.allowing_float32()
        groups = (
            None if solution.about.grouping is None else solution.about.grouping.find(factors[0])
        )
        effects = (
            None
            if solution.absorbed is None
            else solution.absorbed._at(factors, source, solution._plane)
        )
    return NewRows(solution, source, groups, effects)

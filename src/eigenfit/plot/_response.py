"""What a plot needs to know of a regression: its response, and the variables behind it."""

from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from eigenfit._data.formula.design import Design
from eigenfit._data.formula.expression import bare_column, columns_in
from eigenfit._data.frames import listing
from eigenfit._data.levels import Factor, Levels
from eigenfit._data.options import check_count
from eigenfit._models.calibration.result import Calibration
from eigenfit._models.regression import OLSResult, PerResponseResult

from ._data import host, host_columns

LinearModel: TypeAlias = OLSResult | Calibration | PerResponseResult


class Response(NamedTuple):
    """The one that a plot shows."""

    name: str
    place: int

    @classmethod
    def of(cls, result: LinearModel, wanted: Any) -> Self:
        if not isinstance(result, LinearModel):
            raise TypeError(f"This plot shows a regression, not a {type(result).__name__}.")
        is_apart = isinstance(result, PerResponseResult)
        is_grouped = grouping_of(result) is not None
        if result.ok.ndim and not (is_apart or is_grouped):
            raise ValueError(
                f"This plot shows one problem, but coef has shape {tuple(result.coef.shape)}. "
                "Pick one, as in fit[member]."
            )
        count = 1 if result.coef.ndim == 1 + is_grouped else result.coef.shape[-1]
        names = [
            *(result.labels.responses or (f"y{i}" if count > 1 else "y" for i in range(count)))
        ]
        if wanted in names:
            return cls(str(wanted), names.index(wanted))
        if isinstance(wanted, str) or (wanted is None and count > 1):
            raise ValueError(
                f"This plot shows one response. Pass response= as one of {listing(names)}, or as "
                "a position."
            )
        place = check_count("response", wanted or 0, 0, count - 1, f"the fit has {count}")
        return cls(str(names[place]), place)

    def values(self, array: Any) -> np.ndarray:
        """From an array with a row for each sample or variable, and a column for each response."""
        values = host(array)
        return values if values.ndim == 1 else values[:, self.place]

    def limits(self, array: Any) -> np.ndarray:
        values = host(array)
        return values if values.ndim == 2 else values[:, self.place]


def grouping_of(result: LinearModel) -> Levels | None:
    return result._solution.about.grouping if isinstance(result, OLSResult) else None


def has_effects(result: LinearModel) -> bool:
    return isinstance(result, OLSResult) and result._solution.absorbed is not None


def predictors_of(result: LinearModel) -> int:
    return (result if isinstance(result, Calibration) else result._solution)._n_predictors


def design_of(result: LinearModel) -> Design | None:
    return None if isinstance(result, Calibration) else result._solution.about.design


def has_errors(result: LinearModel) -> bool:
    return getattr(result, "cov_type", None) is not None


def variables_of(result: LinearModel, x: Any) -> dict[str, np.ndarray | Factor]:
    """What the model reads of x: the data columns behind a formula, or else the predictors."""
    if (design := design_of(result)) is None:
        p = predictors_of(result)
        names = result.labels.variables or (["x"] if p == 1 else range(p))
        return dict(zip(map(str, names), host_columns(x, result.labels.variables).T, strict=True))
    table = design.table(x, design.inputs)
    found = dict[str, np.ndarray | Factor]()
    if (grouping := grouping_of(result)) is not None:
        found |= {name: table.factor(name) for name in grouping.names if name in table.names}
    for text in (text for factor in design.absorbed for text in factor):
        found |= {name: table.factor(name) for name in columns_in(text, table)}
    for variable in design.variables:
        for name in columns_in(variable.expression, table):
            is_label = variable.levels is not None and bare_column(variable.expression)
            if isinstance(column := table.column(name), np.ndarray) and not is_label:
                found[name] = column
            elif name not in found:
                found[name] = table.factor(name)
    return found


def numeric_names(variables: dict[str, Any]) -> list[str]:
    return [name for name, column in variables.items() if isinstance(column, np.ndarray)]

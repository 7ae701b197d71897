"""Every function that a formula may call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

State = dict[str, Any]


class Basis(NamedTuple):
    """Several columns from one, as rows."""

    values: np.ndarray
    names: tuple[str, ...]


_SAME = "abs arccos arcsin arctan ceil cos cosh exp exp2 expm1 floor log log10 log1p log2 sign sin"
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in f"{_SAME} sinh sqrt square tan tanh".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "sin", "tan")},
}
PAIRWISE = {"minimum": np.minimum, "maximum": np.maximum, "power": np.power}
PAIRWISE |= {"pmin": np.minimum, "pmax": np.maximum}
# Each is taken from the rows that are fitted, and keeps that value for new rows.
STATISTICS: dict[str, Callable[..., Any]] = {
    "mean": np.mean,
    "median": np.median,
    "min": np.min,
    "max": np.max,
    "sd": lambda values: np.std(values, ddof=1),
}
# The names of formulaic's codings, and patsy's names for the same.
CONTRASTS = ("treatment", "sum", "helmert", "diff", "poly", "SAS")
CODINGS = {f"contr.{name}": name for name in CONTRASTS}
CODINGS |= {name.title(): name for name in CONTRASTS[:-1]}


def _whole(name: str, value: Any, most: float) -> Any:
    if value is not None and not (value == int(value) and 0 < value <= most):
        raise ValueError(f"{name} must be a whole number from 1 to {most:.0f}, not {value:g}")
    return value and int(value)


def _distinct(x: np.ndarray, state: State) -> float:
    """A limit on the size of a basis that is still to be learnt."""
    return np.inf if state else len(np.unique(x))


def _columns(values: Any) -> Basis:
    names = tuple(map(str, values))
    return Basis(np.stack([np.asarray(values[key], float) for key in values]), names)


def scale(x: np.ndarray, state: State, center: bool = True, scale: bool = True) -> np.ndarray:
    if not isinstance(center, bool) or not isinstance(scale, bool):
        raise TypeError("center and scale must be True or False")
    if not state:
        state["center"] = float(np.mean(x)) if center else 0.0
        spread = np.sqrt(np.sum((x - state["center"]) ** 2) / max(len(x) - 1, 1))
        state["scale"] = float(spread) if scale and np.ptp(x) else 1.0
    return np.asarray((x - state["center"]) / state["scale"])


def center(x: np.ndarray, state: State) -> np.ndarray:
    return scale(x, state, scale=False)


def poly(x: np.ndarray, state: State, degree: float = 1, raw: bool = False) -> Basis:
    from formulaic.transforms import poly

    degree = _whole("degree", degree, _distinct(x, state) - 1)
    # Standardising first changes no orthonormal polynomial, and keeps the powers in range.
    standard = scale(x, state.setdefault("units", {}))
    values = np.asarray(poly(x if raw else standard, degree, raw, _state=state))
    for name in {"alpha", "norms2"} & state.keys():
        state[name] = [float(state[name][k]) for k in range(len(state[name]))]
    return Basis(values.T, tuple(str(k + 1) for k in range(degree)))


def bs(
    x: np.ndarray,
    state: State,
    df: float | None = None,
    knots: list[float] | None = None,
    degree: float = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "raise",
) -> Basis:
    from formulaic.transforms import basis_spline

    df, degree = (_whole(*pair, _distinct(x, state)) for pair in (("df", df), ("degree", degree)))
    low, high = state.get("lower_bound", -np.inf), state.get("upper_bound", np.inf)
    if extrapolation == "raise" and len(outside := x[(x < low) | (x > high)]):
        raise ValueError(
            f"{outside[0]:g} lies outside the range that was fitted, {low:g} to {high:g}. Use ns, "
            'which goes on as a line, or give bs extrapolation="extend", "clip" or "na"'
        )
    options = (include_intercept, lower_bound, upper_bound, extrapolation)
    return _columns(basis_spline(x, df, knots and sorted(knots), degree, *options, _state=state))


def _cubic(cyclic: bool) -> Callable[..., Basis]:
    def spline(
        x: np.ndarray,
        state: State,
        df: float | None = None,
        knots: list[float] | None = None,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        constraints: str | None = None,
    ) -> Basis:
        from formulaic.transforms.cubic_spline import cubic_spline

        df, bounds = _whole("df", df, _distinct(x, state)), (lower_bound, upper_bound)
        if state.get("constraints") is not None:
            state["constraints"] = np.array(state["constraints"])
        values = cubic_spline(x, df, knots, *bounds, constraints, cyclic, _state=state)
        state.update({name: np.asarray(value).tolist() for name, value in state.items()})
        return _columns(values)

    return spline


cr, cc = _cubic(False), _cubic(True)


def ns(x: np.ndarray, state: State, df: float = 1, knots: list[float] | None = None) -> Basis:
    """With a constant, it spans what R's `ns` does: the knots are at the same quantiles."""
    if knots is None and not state:
        shares = np.linspace(0, 1, _whole("df", df, _distinct(x, state) - 1) + 1)[1:-1]
        knots = np.quantile(x, shares).tolist()
    return cr(x, state, knots=knots, constraints="center")


# Each takes finite values, and a state that it fills when first called and afterwards follows.
TRANSFORMS: dict[str, Callable[..., Any]] = {
    "center": center,
    "scale": scale,
    "standardize": scale,
    "poly": poly,
    "bs": bs,
    "cr": cr,
    "cc": cc,
    "ns": ns,
}
NAMES = ("C", "factor", "I", "Q", *TRANSFORMS, *STATISTICS, *ELEMENTWISE, *PAIRWISE, *CODINGS)

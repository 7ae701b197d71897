"""Every function that a formula may call."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np

from eigenfit._engine.backend import HOST, check_fits

from . import splines

State = dict[str, Any]

# The time of a solve grows with the cube of this, and is already minutes here.
MAX_COLUMNS = 10_000
# Making a basis holds it this many times over.
BASIS_COPIES = 4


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


def formulaic() -> Any:
    """Its codings, polynomials and splines."""
    try:
        import formulaic.transforms
    except ImportError as error:
        raise ImportError("Formulas need formulaic: pip install formulaic.") from error
    return formulaic.transforms


def _size(name: str, value: Any, x: np.ndarray, state: State, spare: int = 0) -> Any:
    """A number of columns. To learn them takes as many distinct values, and `spare` more."""
    if value is None or state:
        return value and int(value)
    most = min(len(np.unique(x)) - spare, MAX_COLUMNS)
    if not (value == int(value) and 0 < value <= most):
        raise ValueError(f"{name} must be a whole number from 1 to {most}, not {value:g}")
    size = BASIS_COPIES * 8.0 * len(x) * value
    check_fits(HOST, size, f"a basis of {value:,.0f} columns", f"Lower {name}")
    return int(value)


def _columns(values: Any) -> Basis:
    names = tuple(map(str, values))
    return Basis(np.stack([np.asarray(values[key], float) for key in values]), names)


def scale(x: np.ndarray, state: State, center: bool = True, scale: bool = True) -> np.ndarray:
    """R's, which divides the sum of squares by n - 1."""
    return standardize(x, state, center, scale, ddof=1)


def standardize(
    x: np.ndarray, state: State, center: bool = True, scale: bool = True, ddof: int = 0
) -> np.ndarray:
    """patsy's, which divides it by n."""
    if not isinstance(center, bool) or not isinstance(scale, bool):
        raise TypeError("center and scale must be True or False")
    if not state:
        state["center"] = float(np.mean(x)) if center else 0.0
        spread = np.sqrt(np.sum((x - state["center"]) ** 2) / max(len(x) - ddof, 1))
        state["scale"] = float(spread) if scale and np.ptp(x) else 1.0
    return np.asarray((x - state["center"]) / state["scale"])


def center(x: np.ndarray, state: State) -> np.ndarray:
    return scale(x, state, scale=False)


def poly(x: np.ndarray, state: State, degree: float = 1, raw: bool = False) -> Basis:
    degree = _size("degree", degree, x, state, spare=1)
    # Standardising first changes no orthonormal polynomial, and keeps the powers in range.
    standard = scale(x, state.setdefault("units", {}))
    values = np.asarray(formulaic().poly(x if raw else standard, degree, raw, _state=state))
    for name in {"alpha", "norms2"} & state.keys():
        state[name] = [float(state[name][k]) for k in range(len(state[name]))]
    return Basis(values.T, tuple(str(k + 1) for k in range(degree)))


def is_centred(state: State) -> bool:
    """Whether it is that of an orthogonal `poly`, or of a transform that takes out a mean."""
    return "alpha" in state or bool(state.get("center"))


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
    df = _size("df", df, x, state)
    degree = _size("degree", degree, x, state)
    if df and knots is None and not state and df > degree + include_intercept:
        ends = (
            x.min() if lower_bound is None else lower_bound,
            x.max() if upper_bound is None else upper_bound,
        )
        knots = splines.knots_within(x, df - degree - include_intercept, *ends)
        df = None
    low = state.get("lower_bound", -np.inf)
    high = state.get("upper_bound", np.inf)
    if extrapolation == "raise" and len(outside := x[(x < low) | (x > high)]):
        raise ValueError(
            f"{outside[0]:g} lies outside the range that was fitted, {low:g} to {high:g}. Use ns, "
            'which goes on as a line, or give bs extrapolation="extend", "clip" or "na"'
        )
    options = (include_intercept, lower_bound, upper_bound, extrapolation)
    knots = knots and sorted(knots)
    return _columns(formulaic().basis_spline(x, df, knots, degree, *options, _state=state))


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
        df = _size("df", df, x, state)
        bounds = (lower_bound, upper_bound)
        if state.get("constraints") is not None:
            state["constraints"] = np.array(state["constraints"])
        cubic_spline = formulaic().cubic_spline.cubic_spline
        values = cubic_spline(x, df, knots, *bounds, constraints, cyclic, _state=state)
        state.update({name: np.asarray(value).tolist() for name, value in state.items()})
        return _columns(values)

    return spline


cr = _cubic(False)
cc = _cubic(True)


def ns(x: np.ndarray, state: State, df: float = 1, knots: list[float] | None = None) -> Basis:
    """It spans what R's `ns` does: it has the same knots, and is zero at the least x."""
    is_learning = not state
    if is_learning:
        ends = float(x.min()), float(x.max())
        if knots is None:
            knots = splines.knots_within(x, _size("df", df, x, state, spare=1) - 1, *ends)
        if set(knots) & set(ends):
            raise ValueError(
                "a knot lies at an end of the range, as when most values are tied there. Give "
                "knots=[...] within it"
            )
        # The values at the knots make a basis only if there are knots, and no two are tied.
        if not 0 < len(knots) == len(set(knots)):
            state["b_spline_knots"] = [ends[0], *sorted(map(float, knots)), ends[1]]
    if "b_spline_knots" in state:
        values = splines.natural(x, state["b_spline_knots"])
        return Basis(values, tuple(str(k + 1) for k in range(len(values))))
    values, names = cr(x, state, knots=knots, constraints="center")
    if is_learning:
        state["start"] = values[:, [x.argmin()]].tolist()
    # A design from a file of format 2 is centred instead.
    return Basis(values - state.get("start", 0.0), names)


# Each takes finite values, and a state that it fills when first called and afterwards follows.
TRANSFORMS: dict[str, Callable[..., Any]] = {
    "center": center,
    "scale": scale,
    "standardize": standardize,
    "poly": poly,
    "bs": bs,
    "cr": cr,
    "cc": cc,
    "ns": ns,
}
CHOICES = ("ifelse", "where")
NAMES: tuple[str, ...] = (
    "C",
    "factor",
    "I",
    "Q",
    "cut",
    *CHOICES,
    *TRANSFORMS,
    *STATISTICS,
    *ELEMENTWISE,
)
NAMES += (*PAIRWISE, *CODINGS)
# Other languages' names, whose spelling would lead to the wrong function.
OTHER_NAMES = {"ln": "log", "s": "ns", "rcs": "ns", "std": "sd", "relevel": "C", "qcut": "cut"}


def nearest(name: str) -> str:
    """The function that was most likely meant."""
    known = {own.lower(): own for own in NAMES} | OTHER_NAMES
    return known[get_close_matches(name.lower(), known, n=1, cutoff=0)[0]]

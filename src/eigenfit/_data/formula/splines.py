"""What R's splines do where values are tied."""

import numpy as np

CUBIC = 3


def knots_within(x: np.ndarray, count: int, low: float, high: float) -> list[float]:
    """At even quantiles. One on an end goes an eighth of the way to the next, as in R."""
    knots = np.quantile(x[(low <= x) & (x <= high)], np.linspace(0, 1, count + 2)[1:-1])
    for end in (low, high):
        if len(others := knots[knots != end]):
            knots[knots == end] += (others[abs(others - end).argmin()] - end) / 8
    found: list[float] = knots.tolist()
    return found


def natural(x: np.ndarray, knots: list[float]) -> np.ndarray:
    """As rows: the cubic B-splines but the first, combined so as to be straight at both ends.

    The `knots` include the ends, beyond which the splines go on as lines.
    """
    from scipy.interpolate import BSpline

    ends = [knots[0], knots[-1]]
    padded = np.pad(knots, CUBIC, mode="edge")
    each = np.eye(len(padded) - CUBIC - 1)[:, 1:]
    curvatures = BSpline(padded, each, CUBIC)(ends, nu=2)
    straight = np.linalg.qr(curvatures.T, mode="complete")[0][:, len(ends) :]
    spline = BSpline(padded, each @ straight, CUBIC)
    inside = np.clip(x, ends[0], ends[1])
    return np.asarray(spline(inside).T + spline(inside, nu=1).T * (x - inside))

"""NIST's linear regression problems. `python -m tests.nist` prints the table of correct digits."""

import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import eigenfit as ef

from . import exact

NAMES = [
    "Norris",
    "Pontius",
    "NoInt1",
    "NoInt2",
    "Filip",
    "Longley",
    *(f"Wampler{i}" for i in range(1, 6)),
]


class Certified(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    intercept: bool
    terms: np.ndarray
    """The intercept, if any, then the coefficients."""
    errors: np.ndarray
    sigma: float


def load(folder, name):
    lines = (Path(folder) / "nist" / f"{name}.dat").read_text().splitlines()
    header = "\n".join(lines[30:60])
    terms, errors = np.array(re.findall(r"B\d+ +(\S+) +(\S+)", header), float).T
    sigma = float(re.search(r"Standard Deviation +([\d.E+-]+)", header)[1])
    data, intercept = np.loadtxt(lines[60:]), not name.startswith("NoInt")
    x, p = data[:, 1:], len(terms) - intercept
    x = x if x.shape[1] == p else x ** np.arange(1, p + 1)
    return Certified(x, data[:, 0], intercept, terms, errors, sigma)


def digits(values, certified):
    """Correct digits of the worst value, at most 15; absolute where the certified one is zero."""
    error = np.abs(values - certified) / np.where(certified == 0, 1, np.abs(certified))
    return float(np.clip(-np.log10(np.max(error) + 1e-300), 0, 15))


def with_intercept(problem, intercept, coef):
    return np.r_[intercept, coef] if problem.intercept else coef


def ceiling(problem):
    fit = exact.least_squares(problem.x, problem.y, intercept=problem.intercept)
    return digits(with_intercept(problem, fit.intercept, fit.coef), problem.terms)


def _contestants(problem):
    import statsmodels.api as sm
    from sklearn.linear_model import LinearRegression

    x, y, intercept = problem[:3]
    design = np.c_[np.ones(len(x)), x] if intercept else x
    ours, theirs = (
        ef.ols(x, y, intercept=intercept),
        LinearRegression(fit_intercept=intercept).fit(x, y),
    )
    return {
        "eigenfit": with_intercept(problem, ours.intercept, ours.coef),
        "numpy.linalg.lstsq": np.linalg.lstsq(design, y)[0],
        "statsmodels": sm.OLS(y, design).fit().params,
        "scikit-learn": with_intercept(problem, theirs.intercept_, theirs.coef_),
        "plain normal equations": np.linalg.solve(design.T @ design, design.T @ y),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = {}
    for name in NAMES:
        problem = load(os.environ["EIGENFIT_DATA"], name)
        rows.setdefault("*ceiling*", []).append(ceiling(problem))
        for who, terms in _contestants(problem).items():
            rows.setdefault(who, []).append(digits(terms, problem.terms))
    print("| |", " | ".join(name.replace("ampler", "") for name in NAMES), "|")
    print("|---" * (len(NAMES) + 1) + "|")
    for who, row in rows.items():
        print(f"| {who} |", " | ".join(f"{value:.1f}" for value in row), "|")

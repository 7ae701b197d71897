"""Exact answers for the floats given, and errors as the accuracy contract measures them."""

from typing import NamedTuple

import mpmath
import numpy as np

DIGITS = 250


def _integers(values):
    """An object array of integers, and the power of two that each column is multiplied by."""
    mantissas, exponents = np.frexp(np.asarray(values, np.float64))
    low = np.where(mantissas == 0, 2000, exponents).min(axis=0)
    shifts = np.where(mantissas == 0, 0, exponents - low)
    integers = np.ldexp(mantissas, 53).astype(np.int64).astype(object) * 2 ** shifts.astype(object)
    return integers, [mpmath.ldexp(1, int(exponent) - 53) for exponent in low]


def _products(columns, weights):
    """The weighted products of the columns and of a last column of ones, without rounding."""
    n = len(columns)
    integers, units = _integers(np.column_stack([columns, np.ones(n)]))
    pull, (unit,) = _integers((np.ones(n) if weights is None else weights)[:, None])
    scale = mpmath.diag(units)
    return scale * mpmath.matrix((integers.T @ (integers * pull)).tolist()) * scale * unit


def _centred(products):
    sums, last = products[:, products.cols - 1], products.cols - 1
    return (products - sums * sums.T / sums[last])[:last, :last], sums / sums[last]


def floats(values):
    return np.array([float(value) for value in values])


class ExactFit(NamedTuple):
    coef: np.ndarray
    intercept: float
    sigma: float
    stderr: np.ndarray
    intercept_stderr: float
    spread: np.ndarray
    y_spread: float
    y_size: float


@mpmath.workdps(DIGITS)
def least_squares(x, y, *, intercept=True, weights=None, ridge=0.0):
    p = x.shape[1]
    n = len(x) if weights is None else np.count_nonzero(weights)
    products = _products(np.column_stack([x, y]), weights)
    weight = products[p + 1, p + 1]
    gram, mean = _centred(products) if intercept else (products, mpmath.zeros(p + 1, 1))
    unit = mpmath.diag([1 / mpmath.sqrt(gram[j, j] + ridge) for j in range(p)])
    inverse = unit * (unit * (gram[:p, :p] + ridge * mpmath.eye(p)) * unit) ** -1 * unit
    coef, centre = inverse * gram[:p, p], mean[:p, 0]
    rss = gram[p, p] - (coef.T * (2 * gram[:p, p] - gram[:p, :p] * coef))[0]
    sigma = mpmath.sqrt(abs(rss) / (n - p - intercept))
    return ExactFit(
        floats(coef),
        float(mean[p] - (centre.T * coef)[0]),
        float(sigma),
        floats(sigma * mpmath.sqrt(inverse[j, j]) for j in range(p)),
        float(sigma * mpmath.sqrt(1 / weight + (centre.T * inverse * centre)[0])),
        floats(mpmath.sqrt(gram[j, j] / weight) for j in range(p)),
        float(mpmath.sqrt(abs(gram[p, p]) / weight)),
        float(mpmath.sqrt(products[p, p] / weight)),
    )


def contract_errors(fit, exact):
    """The relative errors of a fit on the host."""
    rounding = float(np.finfo(fit.coef.dtype).eps) * exact.y_size
    scaled = exact.spread / exact.y_spread
    size = max(np.linalg.norm(exact.coef * scaled), 1.0)
    errors = {
        "coef": np.linalg.norm((fit.coef - exact.coef) * scaled) / size,
        "intercept": abs(float(fit.intercept) - exact.intercept)
        / max(abs(exact.intercept), exact.sigma, rounding),
    }
    if fit.cov_type is not None:
        errors["sigma"] = abs(float(fit.sigma) - exact.sigma) / max(exact.sigma, rounding)
        if exact.sigma > rounding:
            errors["stderr"] = np.max(np.abs(fit.stderr / exact.stderr - 1))
        if exact.sigma > rounding and fit._solution.about.intercept:
            errors["intercept_stderr"] = abs(fit.intercept_stderr / exact.intercept_stderr - 1)
    return errors


@mpmath.workdps(DIGITS)
def variances(x, *, weights=None, scale=False):
    """The eigenvalues of the covariance or correlation matrix, largest first."""
    n = len(x) if weights is None else np.count_nonzero(weights)
    products = _products(x, weights)
    matrix = _centred(products)[0] / products[x.shape[1], x.shape[1]] * n / (n - 1)
    if scale:
        unit = mpmath.diag([1 / mpmath.sqrt(matrix[j, j]) for j in range(matrix.cols)])
        matrix = unit * matrix * unit
    return np.sort(floats(mpmath.eigsy(matrix, eigvals_only=True)))[::-1]


@mpmath.workdps(DIGITS)
def minimum_norm(x, y):
    """The coefficients of least norm, as the limit of a vanishing ridge."""
    p = x.shape[1]
    gram = _centred(_products(np.column_stack([x, y]), None))[0]
    return floats((gram[:p, :p] + mpmath.mpf(10) ** -70 * mpmath.eye(p)) ** -1 * gram[:p, p])


@mpmath.workdps(DIGITS)
def wide_ridge(x, y, ridge):
    """The slopes, through the n × n matrix."""
    n = len(x)
    centring = mpmath.eye(n) - mpmath.ones(n) / n
    z = centring * mpmath.matrix(x.tolist())
    mix = mpmath.lu_solve(z * z.T + ridge * mpmath.eye(n), centring * mpmath.matrix(y.tolist()))
    return floats(z.T * mix)


def with_spectrum(generator, rows, singular_values, columns=None):
    """A centred matrix with these singular values, and random singular vectors."""
    rank = len(singular_values)
    left = generator.standard_normal((rows, rank))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    right = np.linalg.qr(generator.standard_normal((columns or rank, rank)))[0]
    return (left * singular_values) @ right.T


@mpmath.workdps(DIGITS)
def robust_errors(x, y, kind, *, weights=None, clusters=None, intercept=True):
    """Sandwich standard errors of the slopes and last the intercept. Rows of leverage one add 0."""
    w = [mpmath.mpf(float(v)) for v in (np.ones(len(x)) if weights is None else weights)]
    kept = [i for i in range(len(x)) if w[i]]
    design = np.column_stack([x, *[np.ones(len(x))] * intercept]).astype(float)
    products, (n, q) = (
        _products(np.column_stack([design, y]), weights),
        (len(kept), design.shape[1]),
    )
    unit = mpmath.diag([1 / mpmath.sqrt(products[j, j]) for j in range(q)])
    bread = unit * (unit * products[:q, :q] * unit) ** -1 * unit
    coef, scores = bread * products[:q, q], {}
    for i in kept:
        row = mpmath.matrix(design[i].tolist())
        influence = bread * row * w[i]
        free, residual = 1 - (row.T * influence)[0], float(y[i]) - (row.T * coef)[0]
        if free > mpmath.mpf(10) ** -200:
            score = influence * residual / free ** {"hc2": 0.5, "hc3": 1}.get(kind, 0)
            unit = i if clusters is None else clusters[i]
            scores[unit] = scores.get(unit, 0 * score) + score
    g = 0 if clusters is None else len({clusters[i] for i in kept})
    factor = g / (g - 1) * (n - 1) / (n - q) if g else n / (n - q) if kind == "hc1" else 1
    return floats(mpmath.sqrt(factor * sum(s[j] ** 2 for s in scores.values())) for j in range(q))


@mpmath.workdps(DIGITS)
def eigenvalues(matrix):
    values = mpmath.eigsy(mpmath.matrix(np.asarray(matrix, float).tolist()), eigvals_only=True)
    return np.sort(floats(values))[::-1]

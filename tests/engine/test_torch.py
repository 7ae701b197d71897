"""Gradients and compilation in PyTorch, against finite differences and the eager answers."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse

import eigenfit as ef
from eigenfit._engine.backend.base import Backend
from eigenfit._engine.backend.kernels import STANDARD, chosen_kernels
from eigenfit._models.saving.contents import contents_of
from tests.libraries import assert_close, need


@pytest.fixture
def torch(request):
    if "torch" not in (request.config.getoption("backend") or "torch"):
        pytest.skip("PyTorch is not among the chosen backends")
    torch = need("torch")
    with torch.device("cuda") if request.config.getoption("gpu") else nullcontext():
        yield torch


@pytest.fixture
def tensors(torch, rng):
    def make(*shapes):
        return [torch.tensor(rng.uniform(0.5, 2, shape), requires_grad=True) for shape in shapes]

    return make


FITTED = ("coef", "intercept", "r2", "sigma", "stderr", "tvalue", "fvalue", "aic", "cov")


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    "shapes", [[(12, 3), 12, 12], [(12, 2), (12, 2), 12], [(2, 8, 2), (2, 8), 8]], ids=str
)
def test_ols(torch, tensors, shapes, intercept):
    def fitted(x, y, weights):
        fit = ef.ols(x, y, weights=weights, intercept=intercept)
        return *(getattr(fit, name) for name in FITTED), fit.conf_int(), fit.predict(x)

    assert torch.autograd.gradcheck(fitted, tensors(*shapes), fast_mode=True)


@pytest.mark.parametrize("shape", [(12, 3), (5, 9), (5, 80)])
def test_ridge_and_wide_data(torch, tensors, shape):
    def fitted(x, y, weights, ridge):
        fit = ef.ols(x, y, weights=weights, ridge=ridge)
        return fit.coef, fit.intercept

    x, y, weights, ridge = tensors(shape, shape[0], shape[0], ())
    assert torch.autograd.gradcheck(fitted, (x, y, weights, ridge), fast_mode=True)
    assert torch.autograd.gradcheck(fitted, (x.detach(), y.detach(), None, ridge))


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
@pytest.mark.parametrize("shape", [(5, 9), (5, 80)])
def test_minimum_norm(torch, tensors, shape):
    inputs = tensors(shape, shape[0])
    assert torch.autograd.gradcheck(lambda x, y: ef.ols(x, y).coef, inputs, fast_mode=True)


@pytest.mark.parametrize("far", [1, 300])
@pytest.mark.parametrize(
    "options",
    [{"cov_type": "hc1"}, {"cov_type": "hc3"}, {"lags": 2}, {"clusters": np.arange(20) % 5}],
    ids=lambda options: str(*options),
)
def test_robust_errors(torch, tensors, options, far):
    """One row may be far enough out to have a leverage near one."""
    stretch = torch.tensor([[far, 1.0]] + 19 * [[1.0, 1.0]], dtype=torch.float64)

    def errors(x, y, weights):
        fit = ef.ols(x * stretch, y, weights=weights, **options)
        return fit.stderr, fit.fvalue, fit.test([[1, 1], [1, 0]]).fvalue

    assert torch.autograd.gradcheck(errors, tensors((20, 2), 20, 20), fast_mode=True)


def test_diagnostics(torch, tensors):
    def diagnostics(x, y):
        fit, model = ef.ols(x, y), ef.pca(x, 2)
        of_fit = fit.leverage(x), fit.cooks_distance(x, y), fit.score(x, y), fit.vif()
        return (
            *of_fit,
            fit.predict_interval(x),
            fit.test([1, -1, 0]).stderr,
            model.q(x),
            model.t2(x),
        )

    assert torch.autograd.gradcheck(diagnostics, tensors((12, 3), 12), fast_mode=True)


@pytest.mark.parametrize("shape", [(12, 4), (5, 9), (2, 8, 3), (60, 45)])
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}, {"solver": "krylov"}])
def test_pca(torch, tensors, shape, options):
    def decomposed(x, weights):
        model = ef.pca(x, 2, weights=weights, **options)
        points = model.inverse_transform(model.transform(x))
        scores = model.transform(x, whiten=True)
        return model.components, model.explained_variance_ratio, scores, points

    assert torch.autograd.gradcheck(decomposed, tensors(shape, shape[-2]), fast_mode=True)


@pytest.mark.parametrize("shape", [(12, 4), (4, 7)])
def test_covariance_and_its_components(torch, tensors, shape):
    def decomposed(x, weights):
        matrix = ef.covariance(x, weights=weights)
        model = ef.pca_from_covariance(matrix, 2, mean=x.mean(0))
        return matrix, model.components, model.explained_variance, model.transform(x)

    assert torch.autograd.gradcheck(decomposed, tensors(shape, shape[0]), fast_mode=True)


def test_tied_discarded_eigenvalues(torch):
    x = torch.diag(torch.tensor([2.0, 1, 1, 1], dtype=torch.float64))
    x = torch.cat([x, -x]).requires_grad_()
    for first in (ef.pca, lambda x, k: ef.pca_from_covariance(ef.covariance(x), k)):
        for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
            assert check(lambda x, first=first: first(x, 1).components, [x])


@pytest.mark.parametrize("is_tracked_outside", [False, True])
def test_functional_transforms(torch, tensors, is_tracked_outside):
    x, y = (tensor.detach() for tensor in tensors((7, 3), 7))

    def fitted(z):
        moving = ef.ols(z, y).conf_int()[0], ef.pca(z, 2).t2(x), ef.ols(x, y, ridge=z[0, 0]).coef
        return torch.cat([*moving, ef.pca(x, 2).q(z), ef.ols(x, y).predict_interval(z)[0]])

    def loss(z):
        return (fitted(z) ** 2).sum()

    z, func, plain = x.clone().requires_grad_(is_tracked_outside), torch.func, torch.autograd
    jacobian, (values, pull_back) = plain.functional.jacobian(fitted, z), func.vjp(fitted, z)
    assert torch.allclose(func.jacrev(fitted)(z), jacobian)
    assert torch.allclose(pull_back(torch.ones_like(values))[0], jacobian.sum(0))
    assert torch.allclose(func.jacrev(func.grad(loss))(z), plain.functional.hessian(loss, z))


@pytest.mark.parametrize("route", ["rows", "scaled", "batch", "variance", "matrix"])
def test_whitening_tied_components(torch, tensors, route):
    def model(x):
        if route == "matrix":
            return ef.pca_from_covariance(ef.covariance(x), 3, mean=x.mean(0))
        if route == "variance":
            return ef.pca(x, variance=0.9)
        if route == "batch":
            return ef.pca(torch.stack([x, 2 * x]), 3)
        return ef.pca(x, scale=True) if route == "scaled" else ef.pca(x, 3)

    def invariants(x, new):
        fit = model(x)
        scores, plain = fit.transform(new, whiten=True), fit.transform(new)
        # ZCA whitening, and its inverse, do not depend on the choice among tied components.
        there, back = fit.inverse_transform(scores), fit.inverse_transform(plain, whiten=True)
        return (
            scores @ scores.mT,
            there,
            back,
            fit.t2(new),
            fit.contributions(new, "t2"),
            fit.q(new),
        )

    x = torch.diag(torch.tensor([3.0, 2, 2, 1], dtype=torch.float64))
    x = torch.cat([x, -x]).requires_grad_()
    assert torch.autograd.gradcheck(invariants, [x, *tensors((2, 4))], fast_mode=True)


@pytest.mark.parametrize("gap", [1e-3, 1.01e-5, 1e-5, 0.99e-5, 1e-6, 0])
def test_whitening_nearly_tied_components_in_float32(torch, rng, gap):
    basis = np.linalg.qr(np.c_[np.ones(50), rng.standard_normal((50, 4))])[0][:, 1:]
    rows = basis * np.sqrt([3, 2, 2 * (1 - gap), 1]) @ np.linalg.qr(rng.standard_normal((4, 4)))[0]
    x, new = (torch.tensor(a, dtype=torch.float32) for a in (rows, rng.standard_normal((5, 4))))
    wide = x.double().requires_grad_()
    ef.pca(x.requires_grad_()).t2(new).sum().backward()
    centred = new - wide.mean(0)
    (centred @ torch.linalg.inv(torch.cov(wide.T)) * centred).sum().backward()
    # Just short of a tie, a rounding of float32 is divided by a gap of a hundred such.
    assert (x.grad - wide.grad).norm() < 1e-2 * wide.grad.norm()


def test_second_derivatives(torch, tensors):
    def both(x, y):
        return ef.ols(x, y).coef, ef.pca(x, 1).components, ef.covariance(x)

    assert torch.autograd.gradgradcheck(both, tensors((7, 3), 7), fast_mode=True)


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
@pytest.mark.parametrize("ridge", [0, 0.5])
@pytest.mark.parametrize("shape", [(5, 9), (5, 70)])
def test_second_derivatives_of_wide_fits(torch, tensors, shape, ridge):
    def coef(x, y):
        return ef.ols(x, y, ridge=ridge).coef

    assert torch.autograd.gradgradcheck(coef, tensors(shape, shape[0]), fast_mode=True)


def through_a_model(x):
    model = ef.pca(x, 2)
    scores = model.transform(x)
    return (scores**4).sum() + (model.inverse_transform(scores) ** 2).sum() + model.q(x).sum()


def through_eigh(torch, x):
    centred = x - x.mean(-2, keepdim=True)
    axes = torch.linalg.eigh(centred.mT @ centred)[1][..., -2:]
    scores = centred @ axes
    left = centred - scores @ axes.mT
    return (scores**4).sum() + ((x - left) ** 2).sum() + (left**2).sum()


@pytest.fixture
def short_blocks(monkeypatch):
    """Of 64 rows."""
    monkeypatch.setattr(Backend, "block_values", 1)


def spread_rows(torch, rng, shape):
    values = rng.standard_normal(shape) * [4, 2, 1] + 1
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize("shape", [(64, 3), (65, 3), (2, 150, 3)])
def test_two_derivatives_through_blocks_of_float32_rows(torch, rng, shape):
    x = spread_rows(torch, rng, shape)
    direction = torch.tensor(rng.standard_normal(shape))

    def derivatives(loss, x):
        (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
        return first, *torch.autograd.grad((first * direction).sum(), x)

    expected = derivatives(partial(through_eigh, torch), x.double())
    for found, right in zip(derivatives(through_a_model, x), expected, strict=True):
        assert (found - right).norm() < 1e-5 * right.norm()


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
@pytest.mark.parametrize("way", ["jacrev", "vectorize", "vmap", "compile"])
def test_transformations_through_blocks_of_float32_rows(torch, compiler, rng, way):
    x, new = (spread_rows(torch, rng, shape) for shape in [(20, 3), (2, 150, 3)])

    def sums(x, wrap=lambda method: method):
        return (wrap(ef.pca(x, 2).transform)(new.to(x.dtype)) ** 4).sum((0, 1))

    jacobian = torch.autograd.functional.jacobian
    ways = {
        "jacrev": torch.func.jacrev(sums),
        "vectorize": partial(jacobian, sums, vectorize=True),
        "vmap": partial(jacobian, partial(sums, wrap=torch.vmap)),
        "compile": partial(jacobian, partial(sums, wrap=partial(compiler, fullgraph=True))),
    }
    expected = jacobian(sums, x.double())
    assert (ways[way](x) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("more", [0, 1])
def test_only_small_calls_run_in_numpy(torch, rng, monkeypatch, more):
    from eigenfit._engine.backend import _torch

    lend = Mock(wraps=_torch._lent)
    monkeypatch.setattr(_torch, "_lent", lend)
    values = rng.standard_normal((_torch.MAX_LENT_VALUES // 8 + more, 8))
    x = torch.tensor(values)
    assert_close(ef.covariance(x), np.cov(values.T), 1e-12, 1e-14)
    assert lend.called == (not more and x.is_cpu and chosen_kernels() != STANDARD)


def repeated_column(x):
    return ef.ols(x[:, [0, 1, 1]], x[:, 2]).coef


PENALISED = {
    "scores": ((12, 3), lambda x: ef.pca(x, 2).transform(x) ** 2),
    "batch": ((2, 6, 3), lambda x: ef.pca(x, 2).t2(x)),
    "blocks": ((70, 3), lambda x: (ef.pca(x, 2).transform(x) ** 4).sum(0)),
    "wide": ((2, 4, 7), lambda x: ef.ols(x[..., 1:], x[..., 0], ridge=0.5).coef),
    "deficient": ((12, 3), repeated_column),
}


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
@pytest.mark.parametrize("way", ["jacrev", "vectorize"])
@pytest.mark.parametrize("name", PENALISED)
def test_the_gradient_of_a_batched_jacobian(torch, rng, name, way):
    shape, function = PENALISED[name]
    x, direction = torch.tensor(rng.standard_normal((2, *shape)), dtype=torch.float32)
    jacobian = partial(torch.autograd.functional.jacobian, function)
    ways = {
        "jacrev": torch.func.jacrev(function),
        "vectorize": partial(jacobian, vectorize=True, create_graph=True),
    }
    ends = [(jacobian(x.double() + step * direction.double()) ** 2).sum() for step in (1e-6, -1e-6)]
    (found,) = torch.autograd.grad((ways[way](x.requires_grad_()) ** 2).sum(), x)
    expected = (ends[0] - ends[1]) / 2e-6
    assert abs((found * direction).sum() - expected) < 1e-5 * found.norm() * direction.norm()


def inside_another_gradient(torch, function):
    """The same function, as a gradient by a weight that its argument does not depend on."""
    inner = torch.func.grad(lambda weight, x: weight * function(1 * x).sum())
    return lambda x: inner(torch.ones((), dtype=x.dtype), x)


@pytest.mark.parametrize("shape", [(12, 3), (4, 7)])
def test_a_fit_inside_a_gradient_by_something_else(torch, tensors, shape):
    (x,) = tensors(shape)
    loss = inside_another_gradient(torch, lambda x: ef.ols(x[:, 1:], x[:, 0], ridge=x[0, 0]).coef)
    assert torch.autograd.gradcheck(loss, x, fast_mode=True)
    assert_close(torch.func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0].cpu(), 1e-10)


def test_refusals_inside_a_gradient_by_something_else(torch, tensors):
    x, y = tensors((12, 3), 12)
    for function in [lambda x: ef.ols(x, y.detach()).pvalue, lambda x: ef.moments(x).covariance()]:
        with pytest.raises((RuntimeError, ValueError), match="no gradient"):
            torch.func.grad(inside_another_gradient(torch, function))(x.detach())


def test_a_vectorised_jacobian_has_no_wrong_second_derivative(torch, tensors):
    (x,) = tensors((12, 3))
    scores = PENALISED["scores"][1]
    jacobian = torch.autograd.functional.jacobian(scores, x, vectorize=True, create_graph=True)
    (first,) = torch.autograd.grad((jacobian**2).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad((first**2).sum(), x)
    assert first.isfinite().all()
    assert second.isnan().all()


def gradient_error(torch, found, expected, values):
    """Of a loss in the type of `values`, against another way to it in float64."""
    given = torch.tensor(values, requires_grad=True)
    wide = given.detach().double().requires_grad_()
    found(given).backward()
    expected(wide).backward()
    return float((given.grad - wide.grad).norm() / wide.grad.norm())


@pytest.mark.parametrize(("k", "allowed"), [(10, 1e-4), (20, 5e-3)])
def test_whitening_spectra_in_float32(torch, meats, k, allowed):
    """The limits are about those of PyTorch's own SVD in float32."""

    def by_svd(x):
        left = torch.linalg.svd(x - x.mean(0), full_matrices=False)[0]
        return ((left[:, :k] * (len(x) - 1) ** 0.5) ** 4).mean()

    def ours(x):
        return (ef.pca(x, k).transform(x, whiten=True) ** 4).mean()

    assert gradient_error(torch, ours, by_svd, meats[0].astype(np.float32)) < allowed


@pytest.mark.parametrize(("dtype", "allowed"), [(np.float32, 1e-5), (np.float64, 1e-9)])
@pytest.mark.parametrize("ridge", [1e3, 1e-3, 1e-6, 1e-14])
def test_a_wide_fit_under_any_penalty(torch, rng, dtype, allowed, ridge):
    y = torch.tensor(rng.standard_normal(32).astype(dtype))

    def dual(x):
        x = x - x.mean(0)
        return (
            x.T @ torch.linalg.solve(x @ x.T + 1 + ridge * torch.eye(32, dtype=x.dtype), y.double())
        ).sum()

    def ours(x):
        return ef.ols(x, y, ridge=ridge).coef.sum()

    assert gradient_error(torch, ours, dual, rng.standard_normal((32, 128)).astype(dtype)) < allowed


def test_backward_ignores_later_edits_and_autocast(torch, rng):
    x = torch.tensor(rng.standard_normal((30, 3), np.float32), requires_grad=True)
    y, weights = (
        rng.standard_normal(30, np.float32),
        torch.ones(30).index_fill(0, torch.tensor(0), 0),
    )
    loss = ef.ols(x, y, weights=weights.requires_grad_()).coef.sum()
    before = torch.autograd.grad(loss, x, retain_graph=True)[0]
    y[:] = 1
    with torch.autocast(x.device.type):
        assert torch.equal(torch.autograd.grad(loss, x)[0], before)


def first_of_two(values):
    return values.reshape(-1)[0] / values.reshape(-1)[1]


# Each is a ratio, since the count of rows in a variance jumps when a weight leaves zero.
OF_WEIGHTS = {
    "coef": lambda x, y, w: ef.ols(x, y, weights=w).coef,
    "ridge": lambda x, y, w: ef.ols(x, y, weights=w, ridge=0.7).coef,
    "stderr": lambda x, y, w: ef.ols(x, y, weights=w).stderr,
    "hc3": lambda x, y, w: ef.ols(x, y, weights=w, cov_type="hc3").stderr,
    "clusters": lambda x, y, w: ef.ols(x, y, weights=w, clusters=np.arange(len(x)) % 4).stderr,
    "pca": lambda x, _, w: ef.pca(x, 2, weights=w, scale=True).components,
    "covariance": lambda x, _, w: ef.covariance(x, weights=w),
}


@pytest.mark.parametrize("unread", [np.nan, np.inf, 1e21, 1e300])
@pytest.mark.parametrize(
    ("name", "columns"), [*((name, 3) for name in OF_WEIGHTS), ("ridge", 80), ("pca", 80)]
)
def test_a_weight_of_zero_has_its_one_sided_gradient(torch, rng, name, columns, unread):
    x, y = rng.normal(3, 1, (20, columns)), rng.standard_normal(20)
    weights = rng.uniform(0.5, 2, 20)
    weights[[2, 5]] = 0
    x[5, 0] = unread
    near, far = (
        first_of_two(OF_WEIGHTS[name](x, y, weights + step * (np.arange(20) == 2)))
        for step in (1e-7, 2e-7)
    )
    tensors = [torch.tensor(array, requires_grad=True) for array in (x, y, weights)]
    first_of_two(OF_WEIGHTS[name](*tensors)).backward()
    assert_close(tensors[2].grad[[2, 5]], [(far - near) / 1e-7, 0], 1e-3)
    assert tensors[0].grad.isfinite().all()


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_exporting(torch, rng):
    x = torch.tensor(rng.standard_normal((30, 3)))
    model = ef.pca(x, 2)

    class Layer(torch.nn.Module):
        def forward(self, rows):
            return model.transform(rows, whiten=True)

    for layer in (torch.jit.trace(Layer(), x), torch.export.export(Layer(), (x,)).module()):
        assert_close(layer(2 * x), Layer()(2 * x).cpu(), 1e-10)


@pytest.mark.parametrize("progress", [False, True])
def test_long_float32_data_with_gaps(torch, rng, progress):
    x = torch.tensor(rng.standard_normal((70_000, 10)), dtype=torch.float32, requires_grad=True)
    y = x.detach().sum(1) + torch.tensor(rng.standard_normal(70_000), dtype=torch.float32)
    y[0] = np.nan
    (found,) = torch.autograd.grad(ef.ols(x, y, missing="drop", progress=progress).coef[0], x)
    rows = torch.cat([x[1:].double(), torch.ones(len(x) - 1, 1)], 1)
    (expected,) = torch.autograd.grad(
        torch.linalg.solve(rows.T @ rows, rows.T @ y[1:].double())[0], x
    )
    assert_close(found, expected.cpu(), 0, 1e-4 * float(expected.abs().max()))


def test_a_frozen_model_passes_gradients_to_its_rows(torch, tensors, rng):
    x, y = rng.standard_normal((30, 4)), rng.standard_normal(30)
    model, fits = ef.pca(x, 2), [ef.ols(x, y), ef.pls(x, y, 2), ef.pcr(x, y, 2), ef.ridge_cv(x, y)]

    def used(rows):
        return model.inverse_transform(model.transform(rows)), *(fit.predict(rows) for fit in fits)

    assert torch.autograd.gradcheck(used, tensors((3, 4)))
    assert_close(torch.vmap(model.transform)(torch.tensor(x)[None])[0], model.transform(x), 1e-10)


@pytest.mark.parametrize("method", ["predict", "leverage", "predict_interval"])
def test_vmap_over_the_rows_of_a_differentiated_fit(torch, tensors, method):
    x, y, new = tensors((20, 3), 20, (5, 3))

    def gradient(wrap):
        values = wrap(getattr(ef.ols(x, y), method))(new)
        return torch.autograd.grad(sum((part**2).sum() for part in values), x)[0]

    assert_close(gradient(torch.vmap), gradient(lambda method: method).cpu(), 1e-10)


UNDER_VMAP = {
    "ols": lambda x: ef.ols(x[:, 1:], x[:, 0]).coef,
    "pls": lambda x: ef.pls(x[:, 1:], x[:, 0], 1).coef,
    "pca": lambda x: ef.pca(x, 2).components,
    "pca_from_covariance": lambda x: ef.pca_from_covariance(x.T @ x, 2).components,
    "covariance": ef.covariance,
    "moments": lambda x: ef.moments(x).covariance(),
    "integer rows": lambda x: ef.pca(np.eye(3), 1).transform(x.long()),
}


@pytest.mark.parametrize("name", UNDER_VMAP)
def test_what_vmap_cannot_do_says_so(torch, tensors, name):
    (x,) = tensors((2, 20, 3))
    with pytest.raises(RuntimeError, match="Pass the batch itself"):
        torch.vmap(UNDER_VMAP[name])(x.detach())


GROUPS = np.arange(20) % 4
WITHOUT_GRADIENT = {
    "pcr": lambda x, y: ef.pcr(x, y, 2),
    "pls": lambda x, y: ef.pls(x, y, 2),
    "ridge_cv": ef.ridge_cv,
    "penalties": lambda x, y: ef.ridge_cv(x.detach(), y.detach(), y),
    "moments": ef.moments,
    "ridge of moments": lambda x, y: ef.moments(x.detach(), y.detach()).ols(ridge=y[0]),
    "impute": lambda x, y: ef.impute(x, 1),
    "outlier_limits": lambda x, y: ef.outlier_limits(x, 1),
    "with_limits": lambda x, y: ef.pls(x.detach(), y.detach(), 1).with_limits(x, y),
    "covariates": lambda x, y: ef.pca(x.detach(), covariates=y),
    "absorb": lambda x, y: ef.ols(x, y, absorb=GROUPS),
    "by": lambda x, y: ef.ols(x, y, by=GROUPS),
    "ridge by": lambda x, y: ef.ols(x.detach(), y.detach(), by=GROUPS, ridge=y[0]),
    "per_response": lambda x, y: ef.ols(y, x, missing="per_response"),
    "lm": lambda x, y: ef.lm("y ~ x", {"x": x[:, 0].cpu(), "y": y.cpu()}),
    "estimator": lambda x, y: ef.sklearn.Ridge().fit(x, y),
    "hypothesis": lambda x, y: ef.ols(x, y).test(x[0]),
    "another backend": lambda x, y: ef.ols(x, y, backend="numpy"),
    "a matrix elsewhere": lambda x, y: ef.pca_from_covariance(x.T @ x, backend="numpy"),
    "ridge elsewhere": lambda x, y: ef.ols(np.eye(20, 2), GROUPS, ridge=y[0], backend="numpy"),
    "sparse x": lambda x, y: ef.ols(scipy.sparse.eye_array(20, 3), y),
    "sparse rows": lambda x, y: ef.ols(x, y).predict(scipy.sparse.eye_array(20, 3)),
}


@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
def test_what_has_no_gradient_refuses(torch, tensors, name):
    x, y = map(torch.nn.Parameter, tensors((20, 3), 20))
    with pytest.raises(ValueError, match="requires grad.*Detach it"):
        WITHOUT_GRADIENT[name](x, y)
    with torch.no_grad():
        result = WITHOUT_GRADIENT[name](x, y)
    values = contents_of(result)[1].values() if hasattr(result, "ok") else [result]
    assert not any(getattr(value, "requires_grad", False) for value in values)


def test_p_values_can_be_read_but_not_differentiated(torch, tensors):
    x, y = tensors((20, 2), (20, 6))
    fit, plain = ef.ols(x, y), ef.ols(x.detach(), y.detach())
    assert_close(fit.pvalue, plain.pvalue.cpu())
    assert str(fit.summary()) == str(plain.summary())
    assert [*map(repr, (ef.ols(x, y[:, 0]), ef.pca(x)))]
    for value in (fit.pvalue, fit.adjusted_pvalue, fit.test([1, 0]).pvalue, fit.moderated().stderr):
        with pytest.raises(RuntimeError, match="no gradient for"):
            (value.sum() + fit.coef.sum()).backward(retain_graph=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:`torch.jit.:FutureWarning")
def test_forward_mode_refuses(torch, tensors):
    (x,), forward = tensors((5, 2)), torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        ef.pca(forward.make_dual(x.detach(), x.detach()))


@pytest.fixture
def compiler(torch):
    """It traces as the default does, but generates no code."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    return partial(torch.compile, backend="aot_eager")


def graphs_and_breaks(torch):
    counters = torch._dynamo.utils.counters
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("home", ["torch", "numpy"])
def test_projections_compile_whole(torch, tensors, compiler, rng, home):
    x, y = rng.standard_normal((30, 4)) + 1e6, rng.standard_normal((30, 2))
    model, turned = ef.pca(x, 2, scale=True).to(home), ef.pca(x.T, 2, variables="rows").to(home)
    one, pls = ef.ols(x, y[:, 0]).to(home), ef.pls(x, y, 2).to(home)

    def network(rows):
        rows = rows + 1e6
        points = model.inverse_transform(model.transform(rows, whiten=True), whiten=True)
        others = pls.predict(rows), pls.transform(rows), turned.transform(rows.T)
        return one.predict(points) + sum(part.sum(1) for part in others)

    compiled = compiler(network, fullgraph=True, dynamic=True)
    for (rows,) in map(tensors, [(15, 4), (16, 4), (17, 4)]):
        values = compiled(rows), network(rows)
        assert_close(values[0], values[1].detach().cpu(), 1e-9)
        found, expected = (torch.autograd.grad(value.sum(), rows)[0] for value in values)
        assert_close(found, expected.cpu(), 1e-9)
    assert graphs_and_breaks(torch) == (1, 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_a_fit_is_one_quiet_graph_break(torch, tensors, compiler, capfd):
    def loss(x, y):
        return ef.ols(x.sin(), y).predict(x).cos().sum()

    x, y = tensors((20, 3), 20)
    found, expected = (torch.autograd.grad(f(x, y), x)[0] for f in (compiler(loss), loss))
    assert_close(found, expected.cpu(), 1e-10)
    assert graphs_and_breaks(torch) == (2, 1)

    def inference(x, y):
        return ef.ols(x.sin(), y).stderr.sum() + ef.pca(x, 1).q(x).sum()

    assert_close(compiler(inference)(x, y), inference(x, y).detach().cpu())
    assert capfd.readouterr() == ("", "")
    gradient, rows = torch.func.grad(inference), x.detach()
    assert torch.allclose(compiler(gradient)(rows, y.detach()), gradient(rows, y.detach()))


def test_a_data_loader(torch, rng, capsys):
    x, y, weights = (torch.tensor(rng.uniform(1, 2, shape)) for shape in [(50, 3), 50, 50])
    data = torch.utils.data
    loader = data.DataLoader(data.TensorDataset(x, y, weights), batch_size=7)
    fit = ef.moments(loader, progress=True).ols()
    assert_close(fit.stderr, ef.ols(x, y, weights=weights).stderr.cpu(), 1e-11)
    assert "8/8" in capsys.readouterr().err
    with pytest.raises(TypeError, match="DataLoader"):
        ef.moments(data.TensorDataset(x))
    for rows in (x, data.TensorDataset(x)):
        assert_close(ef.moments(data.DataLoader(rows, 7)).covariance(), torch.cov(x.T).cpu())


@pytest.mark.slow
def test_a_first_call_inside_a_transformation(torch):
    script = (
        "import torch, eigenfit as ef\n"
        "x = torch.arange(4.0)\n"
        "torch.func.grad(lambda y: ef.ols(x, y).coef.sum())(x)\n"
        "torch.func.jacrev(lambda y: ef.ols(x, y).coef)(x)\n"
        "print(ef.ols(x, 2 * x).coef.item())"
    )
    assert float(subprocess.check_output([sys.executable, "-c", script])) == pytest.approx(2)

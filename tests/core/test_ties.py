"""Gradients at equal kept variances: which losses are right, and which are refused."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import hadamard

import eigenfit as ef
from tests.libraries import assert_close, host

pytestmark = [pytest.mark.backends("torch", "jax"), pytest.mark.not_on("jax-xla")]
NEW, MIXING = (np.random.default_rng(1).standard_normal(shape) for shape in [(3, 4), (4, 4)])


def with_variances(variances, turned=True):
    turn = np.linalg.qr(MIXING)[0] if turned else np.eye(4)
    return np.kron([[1.0], [-1]], np.diag(np.sqrt(3.5 * np.array(variances))) @ turn)


def differences(loss, x, step=1e-5):
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([loss(x + s) - loss(x - s) for s in steps], x.shape) / (2 * step)


def is_refused(derivative, x):
    try:
        return np.isnan(host(derivative(x))).any()
    except RuntimeError as error:
        return "equal variances" in str(error)


def likelihood(model, new):
    deviance = model.t2(new).sum() + (model.explained_variance**0.5).sum()
    parts = (model.contributions(new, "t2") ** 2).sum() + (model.contributions(new) ** 2).sum()
    return deviance + parts + model.q(new).sum() + model.explained_variance_ratio.sum()


def geometry(model, new):
    lengths = (model.transform(new) ** 2).sum() + (model.transform(new, whiten=True) ** 2).sum()
    projection = ((new @ model.components.T @ model.components) ** 3).sum()
    zca = (model.inverse_transform(model.transform(new, whiten=True)) ** 3).sum()
    return lengths + projection + zca + model.q(new).sum() + model.total_variance


def shrunk(model):
    return model.explained_variance / (model.explained_variance + 1)


def logarithm(model, mixing):
    """To first order about the tied variances, where it is all but zero."""
    values = model.explained_variance / 2 - (1 + 1e-14)
    return (model.components.T * values @ model.components * mixing).sum()


def zca(model, mixing):
    return (model.components.T / model.explained_variance**0.5 @ model.components * mixing).sum()


@pytest.mark.parametrize("turned", [True, False])
@pytest.mark.parametrize("unmixed", [likelihood, geometry])
def test_losses_that_ignore_rotations(xp, calculus, turned, unmixed):
    x = with_variances([3, 2, 2, 1], turned)
    found = calculus.grad(lambda x: unmixed(ef.pca(x, 3), xp(NEW)))(xp(x))
    assert_close(found, differences(lambda x: unmixed(ef.pca(x, 3), NEW), x), 1e-6, 1e-8)


@pytest.mark.parametrize(
    ("k", "loss"),
    [
        (3, zca),
        (
            3,
            lambda model, mixing: (model.transform(mixing, whiten=True) ** 2 @ shrunk(model)).sum(),
        ),
        (3, lambda model, mixing: (model.components[1] * mixing).sum()),
        (3, lambda model, mixing: (model.transform(mixing, whiten=True) ** 3).sum()),
        (3, logarithm),
        (2, lambda model, mixing: model.q(mixing).sum()),
    ],
    ids=[
        "paired",
        "paired with scores",
        "one axis",
        "whitened scores",
        "paired at a zero",
        "tie with a discarded axis",
    ],
)
def test_losses_that_feel_a_rotation(xp, calculus, k, loss):
    gradient = calculus.grad(lambda x: loss(ef.pca(x, k), xp(MIXING)))
    for turned in (True, False):
        assert is_refused(gradient, xp(with_variances([3, 2, 2, 1], turned)))
    x = with_variances([3, 2, 1.9, 1])
    assert_close(gradient(xp(x)), differences(lambda x: loss(ef.pca(x, k), MIXING), x), 1e-5, 1e-7)


@pytest.mark.parametrize(("dtype", "allowed"), [(np.float32, 1e-3), (np.float64, 1e-7)])
def test_the_loss_that_pca_minimises(xp, calculus, dtype, allowed):
    """What it sends back to the components is all rounding."""

    def loss(x):
        model = ef.pca(x, 3)
        points = model.inverse_transform(model.transform(x, whiten=True), whiten=True)
        # The weight is a gradient scaler's.
        return 2**16 * (model.q(x).sum() + ((points - x) ** 2).sum())

    gradient, x = calculus.grad(loss), with_variances([3, 2, 2, 1])
    for unit, offset in [(1, 0), (1024, 0), (2**-10, 0), (1, 4)]:
        found = host(gradient(xp(x * unit + offset, dtype))) / unit
        assert_close(found / 2**16, differences(loss, x) / 2**16, 0, allowed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_paired_formula_is_refused_in_any_units(xp, calculus, dtype):
    def loss(x):
        model = ef.pca(x, 3)
        return (model.transform(x[:1] + 2 * x[1:2] + x[2:3]) ** 2 / model.explained_variance).sum()

    gradient, x = calculus.grad(loss), with_variances([3, 2, 2, 1], turned=False)
    for unit in (1, 2**14, 2**-14):
        assert is_refused(gradient, xp(x * unit, dtype))


def test_an_axis_beside_a_tie_has_a_gradient(xp, calculus):
    x = with_variances([3, 2, 2, 2])

    def loss(x):
        return (ef.pca(x, 3).components[0] ** 3).sum()

    assert_close(calculus.grad(loss)(xp(x)), differences(loss, x), 1e-6, 1e-8)


@pytest.mark.parametrize("rows", [60, 300])
def test_it_has_whichever_tied_axis_was_kept(xp, calculus, rng, rows):
    """Lanczos keeps one, and the full decomposition for the gradient another."""
    spreads = np.r_[3, 2.5, 2, 2, 2, np.linspace(1, 0.1, 45)]
    scores = np.linalg.qr(np.c_[np.ones(rows), rng.standard_normal((rows, 50))])[0][:, 1:]
    x = scores * spreads @ np.linalg.qr(rng.standard_normal((100, 50)))[0].T
    new, step = rng.standard_normal(100), 1e-6 * rng.standard_normal(x.shape)

    def by_hand(x):
        return (np.linalg.svd(x - x.mean(0))[2][0] @ new) ** 2

    gradient = calculus.grad(lambda x: (ef.pca(x, 3, solver="krylov").components[0] @ xp(new)) ** 2)
    expected = (by_hand(x + step) - by_hand(x - step)) / 2
    assert_close((host(gradient(xp(x))) * step).sum(), expected, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distances_of_the_training_rows_near_a_tie(xp, calculus, rng, dtype):
    """The sum of their T² is constant, and their Q sends back to the components only rounding."""

    def loss(x):
        model = ef.pca(x, 3)
        return model.q(x).sum() + model.t2(x).sum()

    gradient = calculus.grad(loss)
    scores = np.linalg.qr(np.c_[np.ones(50), rng.standard_normal((50, 4))])[0][:, 1:]
    for first, gap in [(4, 0), (1e4, 1e-7), (1e6, 0), (1e6, 1e-4)]:
        x = (scores * np.sqrt([first, 1 + gap, 1, 0.3]) @ np.linalg.qr(MIXING)[0]).astype(dtype)
        left, values, right = np.linalg.svd(x - x.mean(0, dtype=float), full_matrices=False)
        expected = 2 * values[3] * np.outer(left[:, 3], right[3])
        # T² adds up to 147 with as many roundings of the loud values. Only a gap in float64 is
        # wide enough to be divided by.
        divisor = gap if gap and dtype is np.float64 else 0.1
        assert_close(gradient(xp(x)), expected, 0, 147 * np.finfo(dtype).eps * first**0.5 / divisor)


def test_the_last_kept_axis_is_refused_at_a_turning_point(xp, calculus):
    gradient = calculus.grad(lambda x: (ef.pca(x, 2).components[1, 1:3] ** 4).sum())
    assert is_refused(gradient, xp(with_variances([3, 2, 2, 1], turned=False)))


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.backends("torch", "jax-x32")
@pytest.mark.not_on("jax-x32-xla")
@pytest.mark.parametrize("shape", [(32, 8), (8, 32)])
def test_a_tie_that_a_loud_component_blurs(xp, calculus, rng, shape):
    """The designs are exact in float32, but its arithmetic parts their equal variances."""
    new = rng.standard_normal((3, shape[1])).astype(np.float32)
    both, one = (calculus.grad(lambda x, k=k: ef.pca(x, k).t2(xp(new)).sum()) for k in (3, 2))
    for loud in [10_001, 30_001] * 4:
        scores, axes = (hadamard(order)[1 + rng.permutation(order - 1)[:6]] for order in shape)
        x = scores.T * [loud, 7.0, 7, 5, 3, 1] @ axes
        expected = differences(lambda x: ef.pca(x, 3).t2(new.astype(float)).sum(), x, 1e-3)
        error = host(both(xp(x, np.float32))) - expected
        # One rounding over the least gap that is not a tie.
        assert np.linalg.norm(error) < 2.0**-23 / 1e-5 * np.linalg.norm(expected)
        assert is_refused(one, xp(x, np.float32))


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.backends("torch", "jax-x32")
@pytest.mark.not_on("jax-x32-xla")
@pytest.mark.parametrize("k", [2, 3])
def test_a_tie_that_the_solver_rounds_apart(xp, calculus, rng, k):
    """At a hundredth of the first, variances come from a Gram matrix that rounds them coarsely."""
    deviations = np.sqrt(300 * np.r_[90, 1, 1, np.linspace(0.3, 0.01, 17)])
    one = calculus.grad(lambda x: (ef.pca(x, k).components[1] ** 4).sum())
    for _ in range(6):
        scores = rng.standard_normal((300, 20))
        scores = np.linalg.qr(scores - scores.mean(axis=0))[0]
        x = scores * deviations @ np.linalg.qr(rng.standard_normal((20, 20)))[0]
        assert is_refused(one, xp(x, np.float32))


@pytest.mark.float32
@pytest.mark.backends("torch", "jax-x32")
@pytest.mark.not_on("jax-x32-xla")
def test_a_loud_component_does_not_hide_a_rotation(xp, calculus):
    def rows(first, gap):
        return with_variances([first, 1 + gap, 1, 0.3]).astype(np.float32)

    def by_hand(x, new):
        return ((new - x.mean(0)) @ np.linalg.svd(x - x.mean(0))[2][1]) ** 2

    new = (MIXING[0] @ rows(1e8, 0)[:4]).astype(np.float32)
    gradient = calculus.grad(lambda x: ef.pca(x, 3).transform(xp(new))[1] ** 2)
    # The tolerance for ties is 1e-2 here. Only float64 can divide by a gap within it.
    gap = 2e-2 if xp.name == "jax-x32" else 5e-3
    x = rows(1e8, gap)
    expected = differences(lambda x: by_hand(x, new), x.astype(float))
    # One rounding of the loud values over the gap.
    allowed = 2.0**-24 * 1e4 / gap
    assert np.linalg.norm(host(gradient(xp(x))) - expected) < allowed * np.linalg.norm(expected)
    assert is_refused(gradient, xp(rows(1e6, 0)))


@pytest.mark.parametrize(("dtype", "first"), [(np.float32, 1e4), (np.float64, 1e9)])
def test_a_tie_that_a_matrix_rounds_apart(xp, calculus, dtype, first):
    x = with_variances([first, 1, 1, 0.3])
    matrix, new = xp(np.cov(x.T), dtype), xp(NEW, dtype)

    def t2(matrix, k):
        return ef.pca_from_covariance(matrix, k, mean=0 * new[0]).t2(new).sum()

    assert is_refused(calculus.grad(lambda matrix: t2(matrix, 2)), matrix)
    inverse = np.linalg.inv(host(matrix).astype(float))
    expected = -inverse @ NEW.T @ NEW @ inverse
    found = calculus.grad(lambda matrix: t2(matrix, 4))(matrix)
    allowed = np.finfo(dtype).eps * np.linalg.cond(inverse)
    assert_close(found, expected, 0, allowed * np.linalg.norm(expected))


@pytest.mark.parametrize(
    ("dtype", "gap", "allowed"), [(np.float32, 5e-6, 3e-2), (np.float64, 5e-10, 1e-5)]
)
def test_a_gap_that_comes_up_by_chance_is_used(xp, calculus, dtype, gap, allowed):
    """The limits are a rounding over the gap."""
    x = with_variances([3, 2, 2 * (1 - gap), 1]).astype(dtype)
    found = calculus.grad(lambda x: zca(ef.pca(x, 3), xp(MIXING, dtype)))(xp(x, dtype))
    expected = differences(lambda x: zca(ef.pca(x, 3), MIXING), x.astype(float))
    assert np.linalg.norm(host(found) - expected) < allowed * np.linalg.norm(expected)


@pytest.mark.parametrize("gap", [3e-10, 3e-9, 2e-8, 5e-7])
def test_a_float32_loss_cannot_swamp_a_float64_gap(xp, calculus, gap):
    x = with_variances([3, 2, 2 * (1 - gap), 1])

    def loss(x, new, narrowed=lambda scores: scores):
        return (narrowed(ef.pca(x, 3).transform(new, whiten=True)) ** 2).sum()

    def narrowed(scores):
        return scores.astype(np.float32) if xp.name == "jax" else scores.float()

    expected = differences(lambda x: loss(x, NEW), x)
    assert_close(calculus.grad(lambda x: loss(x, xp(NEW)))(xp(x)), expected, 0, 1e-5)
    coarse = calculus.grad(lambda x: loss(x, xp(NEW), narrowed))
    if not is_refused(coarse, xp(x)):
        assert_close(coarse(xp(x)), expected, 0, 1e-3)


def test_jacobians(xp, calculus):
    x = with_variances([3, 2, 2, 1])
    found = calculus.jacobian(lambda x: ef.pca(x, 3).t2(xp(NEW)))(xp(x))
    assert_close(found[0], differences(lambda x: ef.pca(x, 3).t2(NEW)[0], x), 1e-6, 1e-8)
    assert is_refused(calculus.jacobian(lambda x: ef.pca(x, 3).components), xp(x))


@pytest.mark.backends("torch")
def test_zca_of_white_rows_in_pytorch(xp, rng):
    import torch

    def zca_loss(x):
        model = ef.pca(x)
        return ((model.transform(x, whiten=True) @ model.components).to(x.dtype) ** 3).mean()

    white = np.linalg.qr(np.c_[np.ones(256), rng.standard_normal((256, 8))])[0][:, 1:] * 16
    expected = torch.autograd.functional.jacobian(zca_loss, xp(white))
    x = xp(white, np.float32).requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = zca_loss(x)
    # The product with the components has only bfloat16's digits.
    assert (torch.autograd.grad(loss, x)[0] - expected).norm() < 2e-2 * expected.norm()


@pytest.mark.slow
def test_second_derivatives(xp, calculus):
    def loss(x):
        return (ef.pca(x, 2).explained_variance ** 2).sum() + ef.pca(x, 2).q(xp(NEW)).sum()

    hessian, gradient = calculus.hessian(loss), calculus.grad(loss)
    for kept_tie in ([3, 3, 2, 1], [3, 2, 2, 1], [3, 3 - 1e-7, 2, 1]):
        assert is_refused(hessian, xp(with_variances(kept_tie)))
    x = with_variances([3, 2, 1, 1])
    expected = differences(lambda x: host(gradient(xp(x)))[0, 1], x)
    assert_close(hessian(xp(x))[0, 1], expected, 1e-6, 1e-8)


def test_a_result_cut_short_has_read_both(xp, calculus):
    def loss(x):
        model = ef.pca(x)
        first = {name: getattr(model, name)[:3] for name in ("components", "explained_variance")}
        return replace(model, **first).t2(NEW).sum()

    assert is_refused(calculus.grad(loss), xp(with_variances([3, 2, 2, 1])))
    x = with_variances([3, 2, 1.9, 1])
    assert_close(calculus.grad(loss)(xp(x)), differences(loss, x), 1e-6, 1e-8)


def test_a_pairing_that_sends_back_only_zeros(xp, calculus):
    """It is one entry of the matrix less the identity, whose gradient is plain."""

    def loss(matrix):
        model = ef.pca_from_covariance(matrix)
        return (model.components.T * (model.explained_variance - 1) @ model.components)[0, 1]

    assert is_refused(calculus.grad(loss), xp(np.eye(3)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_slight_rotation_is_felt_at_any_weight(xp, calculus, dtype):
    def loss(x, weight):
        axes, mixing = ef.pca(x, 3).components, xp(MIXING, dtype)
        return weight * ((axes.T @ axes * mixing).sum() + 3e-3 * (axes[1] * mixing[0]).sum())

    x = xp(with_variances([3, 2, 2, 1]), dtype)
    gradient = calculus.grad(lambda x: loss(x, 1e-12))
    assert is_refused(gradient, x)


@pytest.mark.backends("jax")
def test_forward_mode_refuses_what_it_cannot_see(xp):
    import jax

    def parts(x):
        model, split = ef.pca(x, 3), ef.pca(x, 2)
        sure = model.components[0, 0] + likelihood(model, NEW) + model.transform(NEW)[0, 0]
        return sure, (zca(model, MIXING), model.transform(NEW)[0, 1], split.q(NEW)[0])

    x = with_variances([3, 2, 2, 1])
    sure, unsure = jax.jit(jax.jacfwd(parts))(xp(x))
    assert_close(sure, differences(lambda x: parts(x)[0], x), 1e-6, 1e-8)
    assert np.isnan(unsure).all()


def tangents(function, x, direction):
    """As PyTorch finds them, by differentiating a backward pass."""
    import torch

    return torch.autograd.functional.jvp(function, x, direction)[1]


@pytest.mark.backends("torch")
def test_derivatives_of_a_backward_pass_at_a_tie(xp, rng):
    x = with_variances([3, 2, 2, 1])
    direction = rng.standard_normal(x.shape)

    def along(loss):
        return lambda x: tangents(lambda x: loss(ef.pca(x, 3)), x, xp(direction))

    for sure in [lambda model: model.transform(NEW)[0, 0], lambda model: likelihood(model, NEW)]:
        slopes = differences(lambda x, loss=sure: loss(ef.pca(x, 3)), x)
        assert_close(along(sure)(xp(x)), (slopes * direction).sum(), 1e-6, 1e-8)
    assert is_refused(along(lambda model: zca(model, xp(MIXING))), xp(x))
    assert is_refused(along(lambda model: model.transform(NEW)[0, 1]), xp(x))


@pytest.mark.backends("torch")
def test_a_tie_inside_a_gradient_by_something_else(xp):
    import torch

    def outer(loss):
        inner = torch.func.grad(lambda weight, x: weight * loss(ef.pca(x, 3), xp(NEW)))
        return torch.func.grad(lambda x: inner(torch.ones((), dtype=x.dtype), x))

    x = with_variances([3, 2, 2, 1])
    expected = differences(lambda x: geometry(ef.pca(x, 3), NEW), x)
    assert_close(outer(geometry)(xp(x)), expected, 1e-6, 1e-8)
    assert is_refused(outer(lambda model, new: model.transform(new)[0, 1]), xp(x))


@pytest.mark.backends("torch")
@pytest.mark.parametrize(("gap", "is_wide"), [(4e-4, False), (5e-4, True)])
def test_a_third_derivative_needs_a_wider_gap(xp, rng, gap, is_wide):
    from torch.func import grad

    x = with_variances([3, 2 * (1 + gap), 2, 1])
    direction = rng.standard_normal(x.shape)

    def loss(step):
        return ef.pca(xp(x) + step * xp(direction), 3).q(NEW).sum()

    def by_hand(step):
        moved = x + step * direction
        last = np.linalg.eigh(np.cov(moved.T))[1][:, 0]
        return (((NEW - moved.mean(0)) @ last) ** 2).sum()

    found = grad(grad(grad(loss)))(xp(np.zeros(())))
    expected = np.dot([-1, 2, -2, 1], [*map(by_hand, [-2e-3, -1e-3, 1e-3, 2e-3])]) / 2e-9
    assert_close(found, expected if is_wide else np.nan, 1e-3)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("k", [3, 4])
def test_a_vectorised_jacobian_at_a_tie(xp, k):
    import torch

    def parts(x):
        model = ef.pca(x, k)
        projection = model.components.T @ model.components
        return projection[0, 1] + model.t2(NEW)[0], model.components[1].sum()

    x = with_variances([3, 2, 2, 1])
    sure, unsure = torch.autograd.functional.jacobian(parts, xp(x), vectorize=True)
    assert_close(sure, differences(lambda x: parts(x)[0], x), 1e-6, 1e-8)
    assert unsure.isnan().any()


@pytest.mark.float32
@pytest.mark.backends("torch")
@pytest.mark.parametrize("gap", [1.1e-3, 1.3e-3])
def test_derivatives_of_a_backward_pass_at_a_near_tie(xp, calculus, rng, gap):
    """On each side of the gap under which that pass takes out its own rounding."""
    x = with_variances([3, 2 * (1 + gap), 2, 1]).astype(np.float32)
    direction, new = (a.astype(np.float32) for a in (rng.standard_normal(x.shape), NEW))

    def squared_scores(x):
        return ef.pca(x).transform(new) ** 2

    def distances(x):
        centred = new - x.mean(0)
        return (centred * np.linalg.solve(np.cov(x.T), centred.T).T).sum()

    def along(function, step):
        move = step * direction.astype(float)
        return (function(x + move) - function(x - move)) / (2 * step)

    first = along(squared_scores, 1e-7)
    assert_close(tangents(squared_scores, xp(x), xp(direction)), first, 0, 1e-3 * abs(first).max())
    second = along(lambda x: differences(distances, x), 1e-3)
    hessian = calculus.hessian(lambda x: ef.pca(x).t2(new).sum())(xp(x))
    found = np.tensordot(host(hessian), direction)
    # A rounding divided by the gap twice is 0.05.
    assert_close(found, second, 0, 0.05 * abs(second).max())


@pytest.mark.backends("jax")
def test_variances_that_are_only_logged_are_not_read(xp):
    import jax

    def loss(x):
        model = ef.pca(x, 3)
        return geometry(model, NEW), model.explained_variance

    x = with_variances([3, 2, 2, 1])
    found = jax.jit(jax.grad(loss, has_aux=True))(xp(x))[0]
    assert_close(found, differences(lambda x: loss(x)[0], x), 1e-6, 1e-8)


@pytest.mark.backends("jax")
def test_whitening_beyond_a_transformation(xp):
    import jax

    x = with_variances([3, 2, 2, 1])
    frozen = ef.pca(x, 3)

    def loss(x):
        model = jax.tree.map(lambda leaf: leaf, jax.jit(lambda x: ef.pca(x, 3))(x))
        model = jax.lax.cond(x[0, 0] < 9, lambda: model, lambda: frozen)
        return jax.lax.scan(lambda m, row: (m, m.t2(row[None])), model, xp(NEW))[1].sum()

    expected = differences(lambda x: ef.pca(x, 3).t2(NEW).sum(), x)
    for derivative in (jax.grad, jax.jacfwd):
        assert_close(derivative(loss)(xp(x)), expected, 1e-6, 1e-8)


@pytest.mark.parametrize("gap", [1.5e-10, 3e-10, 9e-10, 3e-9, 1e-7])
@pytest.mark.parametrize("k", [2, 3])
def test_a_pairing_across_a_gap_that_can_be_divided_by(xp, calculus, gap, k):
    x = with_variances([2.3 * (1 + gap), 2.3, 1.1, 0.7])
    found = calculus.grad(lambda x: zca(ef.pca(x, k), xp(MIXING)))(xp(x))
    assert_close(found, differences(lambda x: zca(ef.pca(x, k), MIXING), x), 0, 1e-4)


@pytest.mark.backends("torch", "jax", "jax-x32")
@pytest.mark.float32
def test_a_narrow_gap_costs_float32_nothing_if_the_loss_ignores_it(xp, calculus):
    def distances(x, new):
        scores = ef.pca(x, 3).transform(new, whiten=True)
        return ((scores[1:] - scores[:-1]) ** 2).sum()

    def deviations(x):
        return (ef.pca(x, 3).explained_variance ** 0.5).sum()

    x = with_variances([3, 2 + 6e-5, 2, 1]).astype(np.float32)
    expected = differences(lambda x: distances(x, NEW), x.astype(float))
    found = calculus.grad(lambda x: distances(x, xp(NEW, np.float32)))(xp(x, np.float32))
    allowed = 1e-3 if xp.name == "jax-x32" else 1e-5
    assert abs(host(found) - expected).max() < allowed * abs(expected).max()
    assert np.isfinite(host(calculus.hessian(deviations)(xp(x, np.float32)))).all()


@pytest.mark.backends("torch")
def test_a_narrow_gap_can_be_vectorised(xp):
    from torch.autograd.functional import jacobian

    def distances(x):
        return ef.pca(x, 3).t2(x)

    x = xp(with_variances([3, 2 + 6e-4, 2, 1]), np.float32)
    assert_close(jacobian(distances, x, vectorize=True), host(jacobian(distances, x)), 1e-4, 1e-5)


def whitened(rows, gap, rng):
    """In float32, with variances that are a relative `gap` apart."""
    order = rows.shape[1]
    white = np.linalg.qr(rows - rows.mean(axis=0))[0] * np.sqrt(len(rows) - 1)
    turn = np.linalg.qr(rng.standard_normal((order, order)))[0]
    return (white * np.sqrt(1 + gap * np.arange(order)) @ turn).astype(np.float32)


@pytest.mark.float32
@pytest.mark.backends("torch", "jax-x32")
@pytest.mark.not_on("jax-x32-xla")
def test_a_weak_penalty_on_tied_scores_is_felt(xp, calculus, rng):
    x = xp(whitened(rng.standard_normal((200, 6)), 0, rng), np.float32)
    new = xp(rng.standard_normal((50, 6)), np.float32)

    def loss(x, penalty):
        scores = ef.pca(x).transform(new, whiten=True)
        return (scores**2).sum() + penalty * abs(scores).sum()

    assert is_refused(calculus.grad(lambda x: loss(x, 1e-3)), x)
    assert not is_refused(calculus.grad(lambda x: loss(x, 0)), x)


@pytest.mark.backends("torch", "jax")
def test_many_rows_do_not_hide_a_weak_penalty(xp, calculus, rng):
    new = rng.standard_normal((50_001, 4)).astype(np.float32)

    def loss(x, new):
        scores = ef.pca(x, 3).transform(new, whiten=True)
        return (scores**2).mean() + 1e-2 * (scores**4).mean()

    gradient = calculus.grad(lambda x: loss(x, xp(new, np.float32)))
    assert is_refused(gradient, xp(with_variances([3, 2, 2, 1]), np.float32))
    x = with_variances([3, 2 + 1e-3, 2, 1]).astype(np.float32)
    expected = differences(lambda x: loss(x, new.astype(float)), x.astype(float), 1e-7)
    # A few roundings over the gap.
    assert_close(gradient(xp(x, np.float32)), expected, 0, 1e-3 * abs(expected).max())


@pytest.mark.float32
@pytest.mark.backends("jax-x32")
@pytest.mark.not_on("jax-x32-xla")
@pytest.mark.parametrize("k", [2, 3])
def test_no_tie_is_divided_by_without_float64(xp, calculus, k):
    def loss(x, new):
        return (ef.pca(x, k).transform(new)[:, 1] ** 2).sum()

    gradient = calculus.grad(lambda x: loss(x, xp(NEW, np.float32)))
    for gap in (2e-6, 8e-6):
        assert is_refused(gradient, xp(with_variances([3, 2, 2 * (1 - gap), 1]), np.float32))
    x = with_variances([3, 2, 2 * (1 - 1e-4), 1]).astype(np.float32)
    expected = differences(lambda x: loss(x, NEW), x.astype(float), 1e-8)
    assert_close(gradient(xp(x, np.float32)), expected, 0, 1e-2 * abs(expected).max())


@pytest.mark.float32
@pytest.mark.backends("torch", "jax", "jax-x32")
@pytest.mark.not_on("jax-x32-xla")
@pytest.mark.parametrize(
    ("shape", "scored"),
    [((50_000, 2), None), ((50_000, 6), 10), ((3000, 16, 3), None), ((400, 3), None)],
)
def test_a_long_sum_of_repeated_rows_is_no_rotation(xp, calculus, rng, shape, scored):
    def loss(x):
        model, rows = ef.pca(x), x.reshape(shape)
        lengths = (model.transform(rows[:scored], whiten=True) ** 2).sum(-1)
        return (model.t2(rows) ** 2).sum() + (lengths**2).sum()

    def by_hand(x):
        x = x - x.mean(0)
        images = x @ np.linalg.inv(x.T @ x / (len(x) - 1))
        seeds = 4 * (images * x).sum(1, keepdims=True) * images
        # A row's length counts once for its t2, and again if it is scored.
        seeds[:scored] *= 2
        gradient = seeds - x @ (images.T @ seeds) / (len(x) - 1)
        return gradient - gradient.mean(0)

    gradient = calculus.grad(loss)
    for gap in (0, 3e-6, 3e-5):
        x = whitened(rng.poisson(0.3, shape).reshape(-1, shape[-1]), gap, rng)
        expected = by_hand(x.astype(float))
        # Without x64 a gap that is no tie leaves a rounding over that gap.
        allowed = 2.0**-23 / gap if xp.name == "jax-x32" and gap > 1e-5 else 1e-3
        assert_close(gradient(xp(x, np.float32)), expected, 0, allowed * abs(expected).max())

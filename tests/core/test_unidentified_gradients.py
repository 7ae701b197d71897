"""A term with no standard error spoils the gradients that use it, and no others."""

import numpy as np
import pytest

import eigenfit as ef
from tests.libraries import assert_close, host

pytestmark = [
    pytest.mark.backends("torch", "jax"),
    pytest.mark.not_on("jax-xla"),
    pytest.mark.filterwarnings("ignore::eigenfit.RankWarning"),
]


@pytest.fixture
def data(rng):
    x = rng.standard_normal((20, 2))
    return x[:, [0, 1, 1]], x[:, 0] + rng.standard_normal(20)


@pytest.mark.parametrize(("cov_type", "name"), [("classical", "tvalue"), ("hc0", "stderr")])
def test_backward(xp, calculus, data, cov_type, name):
    x, y = data

    def gradient(x, term):
        return calculus.grad(lambda y: getattr(ef.ols(xp(x), y, cov_type=cov_type), name)[term])

    assert np.isnan(host(gradient(x, 1)(xp(y)))).all()
    assert_close(gradient(x, 0)(xp(y)), host(gradient(x[:, :2], 0)(xp(y))), 1e-9, 1e-12)


@pytest.mark.backends("jax")
def test_forward(xp, data):
    import jax

    x, y = data
    jacobian = jax.jit(jax.jacfwd(lambda y, x: ef.ols(x, y).stderr))
    found = host(jacobian(xp(y), xp(x)))
    assert np.isnan(found[1:]).all()
    assert_close(found[0], host(jacobian(xp(y), xp(x[:, :2])))[0], 1e-9, 1e-12)

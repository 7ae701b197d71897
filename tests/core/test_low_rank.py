"""Covariance matrices from fewer samples than variables."""

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._core.eigen import low_rank
from eigenfit._engine.linalg.precision import SINGLE
from tests.examples import factors, svd_pca
from tests.libraries import WITHOUT_FLOAT64, assert_close, host

from .test_krylov import assert_eigenpairs, with_eigenvalues

ORDER = 600


def variances_of(x):
    return np.linalg.svd(x - x.mean(axis=0), compute_uv=False)[: len(x) - 1] ** 2 / (len(x) - 1)


@pytest.mark.everywhere
@pytest.mark.parametrize("samples", [2, 33, 150])
def test_every_component(xp, rng, samples):
    x = rng.standard_normal((samples, ORDER)) + factors(rng, samples, ORDER)
    matrix = np.cov(x.T)
    model = ef.pca_from_covariance(xp(matrix), mean=xp(x.mean(axis=0)))
    assert (model.solver, int(model.rank)) == ("low-rank", samples - 1)
    assert xp.holds(model.components, model.explained_variance)
    assert_eigenpairs(model, matrix, np.pad(variances_of(x), (0, ORDER - samples + 1)))
    assert not host(model.components)[samples - 1 :].any()
    assert_close(model.inverse_transform(model.transform(xp(x))), x, 0, 1e-9)


@pytest.mark.parametrize("rank", [1, 31, 32, 33, 96, 97, 199, 200])
def test_ranks_at_the_edges_of_the_draws(rng, rank):
    values = np.linspace(2, 1, rank)
    matrix = with_eigenvalues(rng, values)
    model = ef.pca_from_covariance(np.asfortranarray(matrix))
    assert model.rank == rank
    assert model.solver == "low-rank" or rank == ORDER // 3
    assert_eigenpairs(model, matrix, np.pad(values, (0, ORDER - rank)))


@pytest.mark.not_on("jax-xla", "strict")
def test_spellman(xp, spellman):
    matrix, expected = xp(np.cov(spellman.expression.T)), svd_pca(spellman.expression, 21)
    for k in (10, 21, 100, None):
        model, n = ef.pca_from_covariance(matrix, k), min(k or 21, 21)
        assert (model.solver, int(model.rank)) == ("low-rank", n)
        assert model.components.shape == (k or 4381, 4381)
        assert_close(model.explained_variance[:n], expected[0][:n], 1e-12)
        assert_close(model.components[:n, :], expected[1][:n], 0, 1e-11)


@pytest.mark.parametrize("share", [0.5, 0.99, 0.9999999, 1])
def test_a_share_of_the_variance(spellman, share):
    model = ef.pca_from_covariance(ef.covariance(spellman.expression), variance=share)
    expected = ef.pca(spellman.expression, variance=share)
    assert_close(model.explained_variance, expected.explained_variance)


@pytest.mark.parametrize("size", [1, 1e-290, 1e290])
@pytest.mark.parametrize("least", [1e-3, 1e-8, 1e-12, 1e-20])
def test_graded_spectra_meet_the_contract(rng, least, size):
    matrix = with_eigenvalues(rng, np.geomspace(1, least, 60))
    expected = np.linalg.eigvalsh(matrix)[::-1]
    model = ef.pca_from_covariance(matrix * size)
    assert model.solver == "low-rank" or least < 1e-12
    assert_close(model.explained_variance / size, expected, 1e-8, 1e-14)


def test_loud_quiet_and_constant_variables(rng):
    x = rng.standard_normal((30, ORDER))
    x[:, :3] *= [1e9, 1e7, 1e5]
    x[:, 3:300:2] = 0
    model = ef.pca_from_covariance(np.cov(x.T))
    assert (model.solver, model.rank) == ("low-rank", 29)
    assert_close(model.explained_variance[:29], ef.pca(x).explained_variance, 1e-8)
    assert not model.components[:, 3:300:2].any()


@pytest.mark.parametrize("hidden", [1e-6, 1e-10, 1e-12, 1e-13])
@pytest.mark.parametrize("kind", ["spread out", "one variable", "every variable"])
def test_nothing_above_rounding_is_left_behind(rng, kind, hidden):
    matrix, direction = with_eigenvalues(rng, np.linspace(1, 0.5, 20)), rng.standard_normal(ORDER)
    extra = {
        "spread out": np.outer(direction, direction) / ORDER,
        "one variable": np.diag(np.arange(ORDER) == 17),
        "every variable": np.eye(ORDER),
    }
    matrix += hidden * extra[kind]
    model = ef.pca_from_covariance(matrix)
    assert model.rank == (ORDER if kind == "every variable" else 21)
    assert_close(model.explained_variance, np.linalg.eigvalsh(matrix)[::-1], 1e-8, 1e-14)


@pytest.mark.parametrize("size", [0.1, 1e-7])
@pytest.mark.parametrize("kind", ["negative", "off the diagonal", "between constants"])
def test_indefinite_matrices_are_refused(rng, kind, size):
    matrix = with_eigenvalues(rng, np.r_[np.linspace(1, 0.5, 20), -size * (kind == "negative")])
    if kind == "between constants":
        matrix[[17, 400]] = matrix[:, [17, 400]] = 0
    if kind != "negative":
        matrix[17, 400] = matrix[400, 17] = matrix[17, 400] + size
    with pytest.raises(ValueError, match="indefinite"):
        ef.pca_from_covariance(matrix)


@pytest.mark.float32
@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("noise", [1, 0.02])
def test_float32(xp, rng, noise):
    x = rng.standard_normal((60, 3)) @ rng.standard_normal((3, ORDER))
    x += noise * rng.standard_normal(x.shape)
    matrix = np.cov(x.T).astype(np.float32)
    model = host(ef.pca_from_covariance(xp(matrix)))
    assert (model.rank, model.components.dtype) == (59, np.float32)
    # With no float64, the probes' own rounding may be too coarse to vouch for the factor.
    assert model.solver == "low-rank" or (xp.name in WITHOUT_FLOAT64 and noise < 1)
    expected = np.linalg.eigvalsh(matrix.astype(float))[:-60:-1]
    assert_close(model.explained_variance[:59], expected, SINGLE.variance_error)


def test_small_variances_that_the_pivots_leave_coarse(rng):
    for _ in range(3):
        matrix = with_eigenvalues(rng, np.r_[1, np.full(29, 2e-6)]).astype(np.float32)
        model = ef.pca_from_covariance(matrix)
        assert model.solver == "low-rank"
        expected = np.linalg.eigvalsh(matrix.astype(float))[:-31:-1]
        assert_close(model.explained_variance[:30], expected, SINGLE.variance_error)


def test_a_high_rank_is_handed_over_without_a_factor(rng, monkeypatch):
    monkeypatch.delattr(low_rank, "_factor")
    x = rng.standard_normal((300, ORDER))
    x[:, ::4] = 0
    assert ef.pca_from_covariance(np.cov(x.T)).solver == "eigh"
    assert ef.pca_from_covariance(np.cov(x[:100].T), 3).solver in ("eigh", "krylov")
    assert ef.pca_from_covariance(np.cov(x[:10].T), solver="eigh").solver == "eigh"


def test_a_rank_that_the_first_look_misses_is_handed_over(rng):
    x = rng.standard_normal((400, ORDER // 2)).repeat(2, axis=1)
    model = ef.pca_from_covariance(np.cov(x.T))
    assert (model.solver, model.rank) == ("eigh", ORDER // 2)
    assert ef.pca_from_covariance(np.zeros((ORDER, ORDER))).rank == 0


def test_it_can_be_saved(rng, tmp_path):
    model = ef.pca_from_covariance(np.cov(rng.standard_normal((5, ORDER)).T), 8)
    ef.save(tmp_path / "model", model)
    assert ef.load(tmp_path / "model").solver == "low-rank"


@pytest.mark.backends("jax")
def test_traced_and_differentiated(xp, rng):
    import jax

    matrix = xp(np.cov(rng.standard_normal((12, 400)).T))
    eager, traced = (
        ef.pca_from_covariance(matrix, 3),
        jax.jit(ef.pca_from_covariance, static_argnums=1),
    )
    assert eager.solver == "low-rank"
    assert_close(traced(matrix, 3).components, host(eager.components), 0, 1e-9)
    gradient = jax.grad(lambda c: ef.pca_from_covariance(c, 3).explained_variance.sum())(matrix)
    assert_close(gradient, host(eager.components.T @ eager.components), 0, 1e-12)


def test_a_constant_variable_in_float32(rng):
    x = rng.standard_normal((30, ORDER))
    x[:, 0] = 0.1
    model = ef.pca_from_covariance(np.cov(x.T).astype(np.float32))
    assert (model.solver, model.rank) == ("low-rank", 29)
    assert_close(model.explained_variance[:29], variances_of(x), 1e-5)


@pytest.mark.backends("jax")
def test_a_new_rank_compiles_nothing(xp, rng, caplog):
    import jax

    matrices = [xp(np.cov(rng.standard_normal((n, ORDER)).T)) for n in (20, 21, 27)]
    ef.pca_from_covariance(matrices[0])
    with jax.log_compiles():
        assert [int(ef.pca_from_covariance(c).rank) for c in matrices] == [19, 20, 26]
    assert "Compiling" not in caplog.text

"""The default of `choose_k`, on data whose number of factors is known."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import eigenfit as ef
from eigenfit._models.pca import noise_edge, reweighted, samples
from tests.libraries import jax_precision, need

GRADED = [100, 10, 3, 1]


def planted(rng, n, p, strengths, noise=0.5):
    scores = rng.standard_normal((n, len(strengths))) * strengths
    return scores @ rng.standard_normal((len(strengths), p)) + noise * rng.standard_normal((n, p))


def cell_counts(rng, n, p, kinds, level):
    rates = np.exp(level + rng.standard_normal(p) + 0.8 * rng.standard_normal((kinds, p)))
    return np.log1p(rng.poisson(rates[rng.integers(kinds, size=n)]))


def scanned(rng, x, times, noise=0.02):
    rows = np.repeat(x, times, axis=0)
    return rng.permutation(rows + rng.normal(0, noise, rows.shape))


def test_weak_factors_behind_strong_ones():
    x = planted(np.random.default_rng(0), 200, 30, GRADED)
    assert ef.choose_k(x) == ef.choose_k(x, "noise_edge") == ef.choose_k(x, seed=5) == 4
    assert ef.choose_k(x, "parallel") == ef.choose_k(x, permutations=19) == 1
    assert ef.choose_k(x, "broken_stick") == 1


@pytest.mark.parametrize("shape", [(200, 30), (30, 200)], ids=["tall", "wide"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_every_backend(xp, rng, shape, dtype):
    x = planted(rng, *shape, GRADED, 0)
    # Uneven rows, so that they are given weights.
    x += rng.standard_normal(shape) * np.geomspace(0.05, 1, len(x))[:, None]
    assert ef.choose_k(xp(x, dtype)) == ef.choose_k(xp(x.T, dtype), variables="rows") == 4
    assert ef.choose_k(xp(rng.standard_normal(shape), dtype)) == 0


def test_a_backend_without_float64(meats):
    jnp = need("jax.numpy")
    x = planted(np.random.default_rng(0), 200, 30, [3000, 10, 3, 1]).astype(np.float32)
    spectra = meats[0].astype(np.float32)
    with jax_precision(False):
        assert ef.choose_k(jnp.asarray(x)) == ef.choose_k(x, backend="jax") == 4
        assert ef.choose_k(jnp.asarray(x.T), variables="rows", scale=True) == 4
        assert ef.choose_k(jnp.asarray(spectra)) == ef.choose_k(meats[0])


NOISE = {
    "uneven columns": lambda rng, n, p: rng.normal(0, np.geomspace(1, 1e3, p), (n, p)),
    "uneven rows": lambda rng, n, p: rng.normal(0, rng.lognormal(0, 0.7, (n, 1)), (n, p)),
    "heavy tails": lambda rng, n, p: rng.standard_t(3, (n, p)),
    "counts": lambda rng, n, p: rng.poisson(rng.lognormal(-2, 1.5, p), (n, p)),
    "binary": lambda rng, n, p: rng.random((n, p)) < rng.uniform(0.02, 0.5, p),
}


@pytest.mark.parametrize("noise", NOISE.values(), ids=NOISE)
@pytest.mark.parametrize("shape", [(60, 2), (6, 3), (4000, 5), (6000, 5), (40, 40), (23, 500)])
def test_noise_has_no_components(rng, noise, shape):
    assert sum(ef.choose_k(noise(rng, *shape)) > 0 for _ in range(60)) <= 3


@pytest.mark.parametrize(
    ("shape", "strengths", "noise"),
    [
        ((100, 3), [1], 0.2),
        ((5000, 12), GRADED, 0.5),
        ((15_000, 12), GRADED, 0.5),
        ((60, 60), GRADED, 0.5),
        ((12, 2000), GRADED, 0.5),
        ((200, 50), np.geomspace(1e4, 1, 10), 1),
        ((300, 100), [1] * 30, 1),
        ((100, 100), [1] * 30, 1),
        ((200, 100), [50, 0.25, 0.25], 1),
        ((20, 3), [1], 0),
        ((100, 10), [1] * 7, 0),
        ((20, 100), np.geomspace(100, 1, 12), 0),
    ],
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_planted_factors(rng, shape, strengths, noise, dtype):
    found = [ef.choose_k(planted(rng, *shape, strengths, noise).astype(dtype)) for _ in range(10)]
    assert found.count(len(strengths)) >= 9


@pytest.mark.parametrize(("shape", "density"), [((100, 3000), 0.008), ((300, 150), 0.006)])
def test_columns_with_one_value_make_no_factor(rng, shape, density):
    tables = (rng.random(shape) * (rng.random(shape) < density) for _ in range(20))
    assert sum(ef.choose_k(x) > 0 for x in tables) <= 1


def test_factors_on_few_variables(rng):
    x = rng.standard_normal((300, 40))
    x[:, :12] += np.repeat(rng.standard_normal((300, 4)) * [30, 3, 1, 1], 3, axis=1)
    assert ef.choose_k(x) == ef.choose_k(x, scale=True) == 4


@pytest.mark.parametrize("shape", [(300, 60), (60, 300)], ids=["tall", "wide"])
class TestOddData:
    @pytest.mark.parametrize("loud", [[200], [1e9, 1e100], np.geomspace(200, 1e4, 18)])
    def test_loud_noise_columns_are_counted_unless_scaled(self, rng, shape, loud):
        x = np.c_[planted(rng, *shape, [3, 2, 1]), rng.normal(0, loud, (shape[0], len(loud)))]
        assert ef.choose_k(x) == 3 + len(loud)
        assert ef.choose_k(x, scale=True) == 3

    def test_a_loud_row_is_no_factor_and_hides_none(self, rng, shape):
        x, noise = planted(rng, *shape, GRADED), rng.standard_normal(shape)
        x[7] += 1000 * noise[7]
        noise[7] *= 1000
        # The row's own component may or may not lean far enough to carry a factor with it.
        assert ef.choose_k(x) in (4, 5)
        assert ef.choose_k(noise) == 0

    def test_constant_and_repeated_columns(self, rng, shape):
        for strengths in ([], GRADED):
            x = planted(rng, *shape, strengths)
            assert ef.choose_k(np.c_[x, 0 * x[:, :9] + 0.1, x[:, :5], -x[:, 5]]) == len(strengths)
        assert ef.choose_k(np.c_[x, x]) == ef.choose_k(x - x.mean(axis=1, keepdims=True)) == 4
        assert ef.choose_k(np.tile(rng.standard_normal((shape[0], 2)), shape[1] // 2)) == 2

    def test_offsets_and_units(self, rng, shape):
        x = planted(rng, *shape, [5, 2, 1])
        assert [ef.choose_k(a) for a in (x + 1e12, x * 1e150, x * 1e-150)] == [3] * 3
        assert ef.choose_k(x * np.geomspace(1e-200, 1e200, shape[1]), scale=True) == 3
        exact = planted(rng, *shape, [5, 2, 1], 0) + 1000
        assert ef.choose_k(exact.astype(np.float32)) == 3

    def test_any_source(self, rng, shape, tmp_path, monkeypatch):
        monkeypatch.setattr(reweighted, "LOADINGS_AT_ONCE", 7)
        x = cell_counts(rng, *shape, kinds=4, level=-0.5)
        x[5] = 3 * rng.permutation(x[5])
        expected = ef.choose_k(x)
        assert expected in (3, 4)
        np.save(tmp_path / "x.npy", x)
        stored = np.load(tmp_path / "x.npy", mmap_mode="r")
        lazy = need("dask.array").from_array(x, (25, 40))
        for source in (scipy.sparse.csr_array(x), scipy.sparse.csc_matrix(x), stored, lazy):
            assert ef.choose_k(source) == expected


REPEATS = {
    "scanned twice": lambda rng, x: scanned(rng, x, 2),
    "scanned three times": lambda rng, x: scanned(rng, x, 3),
    "tiled": lambda rng, x: np.tile(x, (12, 1)),
    "bootstrap": lambda rng, x: rng.choice(x, len(x)),
    "a few copies": lambda rng, x: np.r_[x, x[:3]],
}


class TestReplicates:
    @pytest.mark.parametrize("repeat", REPEATS.values(), ids=REPEATS)
    @pytest.mark.parametrize("shape", [(40, 300), (40, 60), (40, 10), (110, 40), (130, 40)])
    @pytest.mark.parametrize("factors", [0, 3])
    def test_count_as_one_sample(self, rng, repeat, shape, factors):
        tables = (repeat(rng, planted(rng, *shape, [1] * factors, 0.3)) for _ in range(5))
        assert [ef.choose_k(x) for x in tables].count(factors) >= 4

    @pytest.mark.parametrize("repeat", REPEATS.values(), ids=REPEATS)
    def test_tall_data_is_searched_only_in_part(self, rng, repeat, monkeypatch):
        searched, search = [], samples.find_replicates
        monkeypatch.setattr(
            samples, "find_replicates", lambda rows: searched.append(rows.rows) or search(rows)
        )
        assert ef.choose_k(repeat(rng, planted(rng, 20_000, 12, []))) == 0
        assert ef.choose_k(repeat(rng, planted(rng, 20_000, 12, [100, 0.1]))) == 2
        assert searched == [samples.FINGERPRINT_ROWS] * 2

    @pytest.mark.parametrize("shape", [(40, 300), (40, 60), (300, 20)])
    def test_every_backend(self, xp, rng, shape):
        x = scanned(rng, planted(rng, *shape, GRADED), 2)
        assert ef.choose_k(xp(x, np.float32)) == ef.choose_k(xp(x.T), variables="rows") == 4

    @pytest.mark.parametrize("shape", [(40, 300), (40, 60), (300, 40)])
    def test_any_source(self, rng, shape, tmp_path):
        x = np.tile(cell_counts(rng, *shape, kinds=3, level=0.5), (2, 1))
        np.save(tmp_path / "x.npy", x)
        stored = np.load(tmp_path / "x.npy", mmap_mode="r")
        lazy = need("dask.array").from_array(x, (50, 200))
        for source in (x, scipy.sparse.csr_array(x), stored, lazy):
            assert ef.choose_k(source) == 2

    @pytest.mark.parametrize("name", ["spellman", "gasoline"])
    def test_real_tables(self, request, rng, name):
        x = request.getfixturevalue(name)[0]
        assert ef.choose_k(np.tile(x, (2, 1))) == pytest.approx(ef.choose_k(x), abs=1)
        assert ef.choose_k(scanned(rng, x, 2, 1e-5)) == pytest.approx(ef.choose_k(x), abs=1)

    @pytest.mark.parametrize(
        "sizes",
        [[3, 3], [5] * 5, [3] * 6, [5] * 10, [30] * 8, [3, 4, 5, 6, 7], [40, 4, 4, 4]],
        ids=str,
    )
    @pytest.mark.parametrize("noise", [0.02, 0.3])
    def test_a_few_tight_classes_are_factors(self, rng, sizes, noise):
        centres = rng.standard_normal((len(sizes), 200))
        assert ef.choose_k(scanned(rng, centres, sizes, noise)) == len(sizes) - 1

    def test_sets_that_differ_by_few_factors_are_no_classes(self, rng):
        assert ef.choose_k(scanned(rng, planted(rng, 12, 200, [2, 1]), 3)) == 2

    @pytest.mark.parametrize("shape", [(80, 4), (1000, 4), (1000, 8)])
    def test_rows_that_tie_in_coarse_values_all_count(self, rng, shape):
        answers = rng.standard_normal(shape) + 1.5 * rng.standard_normal((shape[0], 1)) > 0
        assert ef.choose_k(answers) == 1


@pytest.mark.parametrize(
    "x", [np.ones((9, 4)), np.eye(2, 5), np.arange(9.0), np.eye(9, 1) * [1, 0]]
)
def test_too_little_to_tell(x):
    assert ef.choose_k(x) == 0


def test_very_tall_data_weighs_its_rows_only_for_a_doubtful_component(rng, monkeypatch):
    x, passes, row_sums = planted(rng, 6000, 5, [3]), [], reweighted.Reweighted.row_sums
    monkeypatch.setattr(
        reweighted.Reweighted, "row_sums", lambda *args: passes.append(1) or row_sums(*args)
    )
    assert len(x) > noise_edge.VERY_TALL * 5
    assert (ef.choose_k(x), len(passes)) == (1, 0)
    assert ef.choose_k(rng.standard_normal(x.shape) + 0.3 * rng.standard_normal((6000, 1))) == 1
    assert passes


@pytest.mark.parametrize("factors", [1, 30])
def test_many_factors_take_no_more_decompositions(rng, monkeypatch, factors):
    calls, eigh = [], np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda a: calls.append(len(a)) or eigh(a))
    assert ef.choose_k(planted(rng, 100, 170, np.geomspace(100, 1, factors))) == factors
    # Five are its own, and the PCA takes one, or two if its variances are far apart.
    assert 0 < calls.count(100) <= 7


@pytest.mark.parametrize("shape", [(60_000, 300), (400, 45_000)], ids=["tall", "wide"])
@pytest.mark.slow
def test_sparse_data_is_never_dense(rng, shape):
    x = scipy.sparse.random_array(shape, density=0.002, format="lil", rng=rng)
    x[: shape[0] // 10, : shape[1] // 50] = 1 + rng.random((shape[0] // 10, shape[1] // 50))
    x = x.tocsr()
    tracemalloc.start()
    k, peak = ef.choose_k(x), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert k == 1
    assert peak < 0.6 * 8 * np.prod(shape)


@pytest.mark.parametrize("name", ["spellman", "gasoline", "meats"])
def test_real_tables_have_more_than_parallel_analysis_sees(request, rng, name):
    x = request.getfixturevalue(name)[0]
    k = ef.choose_k(x)
    assert ef.choose_k(x, permutations=9) < k < 0.6 * min(x.shape)
    assert ef.choose_k(x.astype(np.float32)) == ef.choose_k(x[::-1, ::-1]) == k


def test_refusals(rng):
    x = rng.standard_normal((20, 4))
    with pytest.raises(ValueError, match="choose_k takes one matrix"):
        ef.choose_k(np.stack([x, x]))
    with pytest.raises(ValueError, match="at least 2 are needed"):
        ef.choose_k(x[:1])
    with pytest.raises(ValueError, match=r"order 1,000,000.*fewer variables"):
        ef.choose_k(scipy.sparse.eye_array(10**6, format="csr"))
    with pytest.raises(ValueError, match="noise_edge"):
        ef.choose_k(x, "edge")

"""What is accepted, and what each refusal says."""

import sys
import types

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._engine.backend import Backend, NumpyBackend, backend_named
from tests.examples import N, lstsq, regression, svd_pca
from tests.libraries import assert_close, host, jax_precision, need


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "read-only": read_only,
    "big-endian": lambda a: a.astype(">f8"),
    "int8": lambda a: a.astype(np.int8),
    "uint8": lambda a: a.astype(np.uint8),
    "long double": lambda a: a.astype(np.longdouble),
    "objects": lambda a: a.astype(object),
    "lists": lambda a: a.tolist(),
    "unmasked": np.ma.array,
}


@pytest.mark.backends("numpy", "jax", "torch", "cupy")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_ordinary_array(xp, rng, layout):
    x, y = rng.integers(0, 127, (N, 4)).astype(float), rng.integers(0, 127, N).astype(float)
    given = LAYOUTS[layout](x)
    fit = ef.ols(given, LAYOUTS[layout](y), backend=xp.name)
    assert_close(fit.coef, lstsq(x, y)[0], 1e-11)
    assert_close(ef.pca(given, backend=xp.name).explained_variance, svd_pca(x)[0])
    assert np.array_equal(given, x)


@pytest.mark.not_on("jax-xla")
def test_float_types(xp, rng):
    x = rng.random((N, 4))
    for dtype, expected in [(bool, "float64"), (np.int16, "float64"), (np.float32, "float32")]:
        data = (x * 3).astype(int).astype(dtype)
        matrix = host(ef.covariance(xp(data)))
        assert matrix.dtype == expected
        assert_close(matrix, np.cov(data, rowvar=False), 0, 1e-6)
    assert host(ef.ols(xp(x, np.float32), xp(x[:, 0] ** 2)).coef).dtype == np.float64
    assert host(ef.pca(xp(x, np.float32), weights=xp(x[:, 0])).components).dtype == np.float32
    if xp.name != "strict":
        assert host(ef.pca(xp(x, np.float16)).components).dtype == np.float32


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (
            "x",
            np.nan,
            r'x has 2 missing \(NaN\) values in column 1, the first in row 7.*missing="drop"',
        ),
        ("x", np.inf, "x has 2 infinite values in column 1, the first in row 7"),
        ("y", np.nan, r"y has 2 missing \(NaN\) values, the first in row 7"),
        ("weights", -1, "weights has 2 negative values, the first in row 7"),
        ("weights", np.nan, "weights has 2 missing"),
        ("weights", np.inf, "weights has 2 infinite"),
    ],
)
def test_bad_values_are_located(xp, rng, where, value, message):
    x, y = regression(rng)
    data = {"x": x, "y": y, "weights": np.ones(N)}
    (x[:, 1] if where == "x" else data[where])[[7, 150]] = value
    with pytest.raises(ValueError, match=message):
        ef.ols(**{name: xp(array) for name, array in data.items()})


def test_bad_values_in_other_functions(rng):
    x = rng.standard_normal((100_000, 4))
    x[99_000, 2] = np.nan
    for function in (ef.pca, ef.covariance, ef.moments, ef.choose_k):
        with pytest.raises(ValueError, match="column 2, the first in row 99000"):
            function(x)
    with pytest.raises(ValueError, match=r"in row 2, the first in column 99000.*eigenfit.impute"):
        ef.pca(x.T, variables="rows")
    x[5, 0] = np.inf
    with pytest.raises(ValueError, match="infinite"):
        ef.pca(x, missing="drop")


def test_masked_entries_are_missing(rng):
    x, y = rng.integers(100, size=(N, 4)), rng.standard_normal(N)
    masked = np.ma.array(x, mask=np.arange(N * 4).reshape(N, 4) == 1)
    for given in (masked, list(masked)):
        with pytest.raises(ValueError, match="missing"):
            ef.ols(given, y)
    assert_close(ef.ols(masked, y, missing="drop").coef, lstsq(x[1:], y[1:])[0], 1e-11)


X, Y = regression(np.random.default_rng(1), 10, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ef.ols(X * 1j, Y), TypeError, "x is complex"),
        (lambda: ef.ols(X.astype(str), Y), TypeError, "x holds text"),
        (lambda: ef.ols(X, np.array([1, "2"] * 5, object)), TypeError, r"y\[1\] is '2'"),
        (lambda: ef.pca(np.arange(5).astype("datetime64[D]")), TypeError, "dates"),
        (lambda: ef.pca([[1, 2], [3]]), ValueError, "differ in length"),
        (lambda: ef.pca("data.csv"), TypeError, "x is a str"),
        (lambda: ef.pca_from_covariance(np.eye(3) * 1e308), ValueError, "too large"),
        (lambda: ef.pca(3.0), ValueError, "single number"),
        (lambda: ef.pca(X[:, :0]), ValueError, "no variables"),
        (lambda: ef.ols(X, Y[:9]), ValueError, "x has 10 rows but y has 9"),
        (lambda: ef.ols(X, None), TypeError, "y is None"),
        (lambda: ef.ols(X, Y[:, None, None]), ValueError, "y has shape"),
        (lambda: ef.ols(X[None], np.stack([Y, Y])), ValueError, "batch axes"),
        (lambda: ef.ols(X, Y, weights=Y[:3]), ValueError, "weights has 3"),
        (lambda: ef.ols(X, Y, weights=0 * Y), ValueError, "too few samples: 0"),
        (lambda: ef.ols(X[:1], Y[:1]), ValueError, "1 sample, and at least 2"),
        (lambda: ef.pca(X[:0]), ValueError, "0 samples"),
        (lambda: ef.ols(X, Y, ridge=-1), ValueError, "ridge=-1"),
        (lambda: ef.ols(X, Y, ridge=[1, 2]), TypeError, "single number"),
        (lambda: ef.ols(X, Y, ridge=1, cov_type="hc1"), ValueError, "ridge fit is biased"),
        (lambda: ef.ols(X, Y, cov_type="HC9"), ValueError, "'hc3'"),
        (lambda: ef.ols(X, Y, cov_type="hc1", clusters=Y), ValueError, "clusters alone"),
        (lambda: ef.ols(X, Y, missing="skip"), ValueError, "'drop'"),
        (lambda: ef.ols(X, Y, intercept="no"), TypeError, "True or False"),
        (lambda: ef.ols(X, Y).conf_int(95), ValueError, "between 0 and 1"),
        (
            lambda: ef.ols(X, Y).predict(X[0, :2]),
            ValueError,
            "2 values.*3 variables",
        ),
        (lambda: ef.ols(X, Y).residuals(X, X), ValueError, "3 responses"),
        (lambda: ef.pca(X, 4), ValueError, "k=4 is impossible.*from 1 to 3"),
        (lambda: ef.pca(X[:3], 3), ValueError, "from 1 to 2"),
        (lambda: ef.pca(X, 0), ValueError, "k=0"),
        (lambda: ef.pca(X, 0.9), TypeError, "variance="),
        (lambda: ef.pca(X, 1, variance=0.9), ValueError, "only one"),
        (lambda: ef.pca(X, variance=90), ValueError, "between 0 and 1"),
        (lambda: ef.pca(X, solver="svd"), ValueError, "'krylov'"),
        (lambda: ef.pca(X, 2).inverse_transform(X), ValueError, "scores has shape"),
        (lambda: ef.pca(X, backend="tensorflow"), ValueError, "Choose from numpy, cupy, jax"),
        (lambda: ef.pca_from_covariance(np.eye(2), mean=[1]), ValueError, "mean has shape"),
        (lambda: ef.covariance(np.zeros((3, 10**6))), ValueError, r"16,000.0 GB.*pca\(x, k\)"),
        (lambda: ef.pca(np.broadcast_to(1.0, (10**6, 10**6))), ValueError, "GB.*with k="),
        (lambda: ef.ols(np.broadcast_to(1.0, (10**6, 10**6)), np.ones(10**6)), ValueError, "GB"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.not_on("numpy", "cupy")
def test_complex_arrays_on_a_device(xp):
    with pytest.raises(TypeError, match="complex"):
        ef.pca(xp(X * 1j))


def test_a_missing_backend_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "eigenfit._engine.backend._torch", raising=False)
    with pytest.raises(ValueError, match="pip install torch"):
        ef.pca(X, backend="torch")
    report = ef.backends()
    assert (report["numpy"].usable, report["numpy"].devices) == (True, ("cpu",))
    assert not report["torch"].usable
    assert "pip install torch" in report["torch"].problem


def test_float64_is_never_narrowed_silently():
    with jax_precision(False):
        for call in (lambda: ef.pca(X, backend="jax"), lambda: ef.pca(X).to("jax")):
            with pytest.raises(ValueError, match="jax_enable_x64.*float32"):
                call()
        big = (X * 2**40).astype(np.int64)
        assert_close(ef.covariance(big, backend="jax"), np.cov(big, rowvar=False), 1e-5)


def test_mixed_libraries_and_devices():
    torch, strict = need("torch"), need("array_api_strict")
    assert isinstance(ef.ols(X, torch.asarray(Y)).coef, torch.Tensor)
    with pytest.raises(TypeError, match="backend="):
        ef.ols(strict.asarray(X), torch.asarray(Y))
    assert_close(
        ef.ols(strict.asarray(X), torch.asarray(Y), backend="numpy").coef, lstsq(X, Y)[0], 1e-11
    )
    with pytest.raises(ValueError, match="same device"):
        ef.ols(strict.asarray(X), strict.asarray(Y, device=strict.Device("device1")))


@pytest.mark.not_on("numpy", "jax-xla")
def test_a_list_of_arrays_stays_in_their_library(xp, rng):
    x = rng.standard_normal((4, 30, 3))
    model = ef.pca([xp(member) for member in x])
    assert xp.holds(model.components)
    assert_close(model.explained_variance, ef.pca(x).explained_variance)
    with pytest.raises(ValueError, match="differ in shape.*moments"):
        ef.pca([xp(x[0]), xp(x[1, :20])])
    with pytest.raises(TypeError, match="mixes array libraries"):
        ef.pca([xp(x[0]), x[1]])


def test_strided_arrays_cross_between_accelerators(rng, monkeypatch):
    """Two CPU libraries, told that they are on a GPU, take the DLPack route."""
    torch, strict = need("torch"), need("array_api_strict")
    x, y = regression(rng, batch=(3,))
    with jax_precision(True):
        fit, model = ef.ols(torch.asarray(x), torch.asarray(y)), ef.pca(torch.asarray(x[0]))
        for kind in (Backend, *(type(backend_named(name)) for name in ("torch", "jax"))):
            monkeypatch.setattr(kind, "accelerator", True)
        monkeypatch.setattr(NumpyBackend, "accelerator", False, raising=False)
        assert_close(fit.to("jax").stderr, ef.ols(x, y).stderr, 1e-10)
        assert_close(
            model.transform(strict.asarray(x[0])[::-1, :]),
            host(model).transform(x[0])[::-1],
            0,
            1e-12,
        )


def test_a_library_is_refused_by_what_it_lacks():
    class Sparse:
        dtype, shape, ndim = np.dtype(float), (5, 2), 2

        def __array_namespace__(self, api_version=None):
            return types.SimpleNamespace(__name__="other", hypot=np.hypot)

    with pytest.raises(TypeError, match="x is an array of other.*argsort.*linalg.*array.device"):
        ef.pca(Sparse())
    need("formulaic")
    with pytest.raises(TypeError, match="data is an array of other"):
        ef.lm("y ~ 1", {"y": Sparse()})


def test_an_array_that_borrows_numpys_operators_is_not_numpys():
    class Sparse(np.lib.mixins.NDArrayOperatorsMixin):
        shape, dtype, ndim, todense = (3, 2), np.dtype(float), 2, None

        def __array_namespace__(self, api_version=None):
            return np

    with pytest.raises(TypeError, match="Convert it"):
        ef.pca(Sparse())

"""`to` a device or a float type, bfloat16 input, and streams of chunks."""

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._engine.backend import backend_of
from tests.libraries import assert_close, host, jax_precision, need


@pytest.mark.not_on("jax-xla")
def test_narrowing_keeps_predictions_under_an_offset(xp, rng):
    x = (rng.standard_normal((60, 4)) + 1e5).astype(np.float32)
    y, library = (x - 1e5).sum(axis=1) + rng.standard_normal(60), backend_of(xp(x)).xp
    wide = xp(x, np.float64)
    fits = [ef.ols(wide, xp(y), cov_type="hc1"), ef.pcr(wide, xp(y), 3), ef.pls(wide, xp(y), 2)]
    for fit in fits:
        narrow = fit.to(library.float32)
        assert narrow.predict(xp(x)).dtype == library.float32
        assert_close(narrow.predict(xp(x)), host(fit.predict(wide)), 0, 1e-5)
        assert_close(narrow.to(dtype="float64").predict(wide), host(fit.predict(wide)), 0, 1e-5)
    assert_close(fits[0].to("float32").stderr, host(fits[0].stderr), 1e-6)
    assert_close(fits[1].to("float32").t2(xp(x)), host(fits[1].t2(wide)), 0, 1e-4)


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
def test_narrowing_other_results(rng):
    x, y = rng.standard_normal((2, 40, 3))
    assert ef.moments(x).to(np.float32).covariance().dtype == np.float32
    test = ef.ols(x, x[:, 0] + y[:, 0] / 1e3).test([1, 0, 0])
    assert 0 < test.to("float32").pvalue == test.pvalue < 1e-60
    x = np.c_[x, x @ [0.1, 0.2, 0.3]]
    fit = ef.ols(x, y)
    assert_close(fit.to("float32").predict_interval(x), fit.predict_interval(x), 0, 1e-5)
    with jax_precision(False):
        assert_close(fit.to("jax", "float32").coef, fit.coef, 1e-6)


def test_to_a_device(rng):
    torch, jax = need("torch"), need("jax")
    fit = ef.pcr(*rng.standard_normal((2, 40, 3), np.float32), 2)
    for moved in (fit.to("torch", "meta"), fit.to(torch.device("meta"), torch.float32)):
        assert moved.coef.is_meta and moved.pca.components.is_meta and moved.ok.is_meta
    assert fit.to("cpu").coef is fit.to(backend="numpy").coef
    device = jax.devices("cpu")[-1]
    assert fit.to(device).pca.mean.device == fit.to("jax", f"cpu:{device.id}").ok.device == device


@pytest.mark.backends("cupy", "strict")
def test_to_the_device_of_some_rows(xp, rng):
    x = rng.standard_normal((40, 3))
    library = backend_of(xp(x)).xp
    model = ef.pca(library.asarray(x), 2).to(xp(x).device)
    assert xp.holds(model.components, model.transform(xp(x)))
    assert_close(model.transform(xp(x)), ef.pca(x, 2).transform(x), 1e-10)


@pytest.mark.parametrize(
    ("scale", "where", "message"),
    [
        (1, "cuda", 'to."torch", "cuda"'),
        (1, "tensorflow", "not a backend"),
        (1, np.float16, "float32 or float64"),
        (1e100, "float32", "too large or small"),
        (1e-100, "float32", "too large or small"),
    ],
)
def test_impossible_conversions(rng, scale, where, message):
    with pytest.raises(ValueError, match=message):
        ef.pca(scale * rng.standard_normal((9, 2))).to(where)


@pytest.mark.parametrize("holder", ["numpy", "jax", "torch", "dask"])
@pytest.mark.parametrize("backend", [None, "numpy", "torch", "jax"])
def test_bfloat16(rng, holder, backend):
    need(backend or "numpy")
    given = rng.standard_normal((300, 3)).astype(need("ml_dtypes").bfloat16)
    x = given.astype(np.float32)
    if holder == "torch":
        given = need("torch").tensor(x).bfloat16()
    elif holder != "numpy":
        given = need({"jax": "jax.numpy", "dask": "dask.array"}[holder]).asarray(given)
    model, fit = ef.pca(given, backend=backend), ef.ols(given[:, 1:], given[:, 0], backend=backend)
    assert host(model).components.dtype == host(fit).coef.dtype == np.float32
    assert_close(np.asarray(model.transform(given)), ef.pca(x).transform(x), 0, 1e-4)
    assert_close(fit.coef, ef.ols(x[:, 1:], x[:, 0]).coef, 1e-4)
    assert_close(ef.moments(given, backend=backend).covariance(), np.cov(x.T), 1e-4)


def test_a_generator_of_chunks(rng):
    x, y = rng.standard_normal((100, 3)), rng.standard_normal(100)
    y[3] = np.nan
    chunks = ((x[i : i + 9], y[i : i + 9]) for i in range(0, 100, 9))
    fit = ef.moments(chunks, missing="drop").ols()
    assert_close(
        fit.coef, np.linalg.lstsq(*(np.delete(a, 3, 0) for a in (np.c_[x, x[:, 0] ** 0], y)))[0][:3]
    )
    assert_close(ef.moments(iter([x[:50].tolist(), x[50:]])).covariance(), np.cov(x.T))
    with pytest.raises(ValueError, match="make a new one"):
        ef.moments(chunks)
    with pytest.raises(ValueError, match="let it yield"):
        ef.moments(iter([x]), y)
    with pytest.raises(ValueError, match="one row or one variable"):
        ef.moments(iter(x))
    with pytest.raises(ValueError, match="as an index does"):
        ef.moments(iter([(x, y, np.arange(100))]))
    with pytest.raises(ValueError, match="Chunk 2 is a dict"):
        ef.moments(iter([x, {"x": x}]))

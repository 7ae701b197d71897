"""Checks that need four JAX devices, and so a process of their own. Run by test_jax."""

import math
import re
from contextlib import nullcontext
from functools import partial
from operator import itemgetter

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import eigenfit as ef

from . import exact
from .examples import svd_pca
from .libraries import assert_close

ROWS, COLUMNS = 400_000, 6


def assert_only_summaries_move(program):
    exchanges = re.findall(
        r"= (.*) (?:all-\w+|all-to-all|collective-permute)(?:-start)?\(", program.as_text()
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(exchanges))
    assert shapes
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) < 1000


def main():
    jax.config.update("jax_enable_x64", True)
    assert jax.device_count() == 4
    rng = np.random.default_rng(0)
    block = exact.with_spectrum(rng, 1000, np.geomspace(1, 1e-5, COLUMNS)) + 1
    target, order = rng.standard_normal(1000), rng.permutation(ROWS) % 1000
    by_rows = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
    x, y = jax.device_put((block[order], target[order]), by_rows)

    def analyse(x, y):
        return ef.ols(x, y), ef.pca(x, 6)

    def check(fit, model, x):
        assert_close(fit.coef, exact.least_squares(block, target).coef, 1e-10)
        assert_close(model.explained_variance, svd_pca(block[order])[0], 1e-8)
        assert fit.predict(x).sharding.shard_shape((ROWS,)) == (ROWS // 4,)

    program = jax.jit(analyse).lower(x, y).compile()
    check(*analyse(x, y), x)
    check(*program(x, y), x)
    assert_only_summaries_move(program)

    def loss(x):
        model = ef.pca(x, 2)
        return (model.transform(x) ** 4).sum() + model.q(x).sum()

    # Without x64 the gradient is summed in runs of rows, which must not cross between devices.
    narrow = jax.device_put(block[order].astype(np.float32), by_rows)
    jax.config.update("jax_enable_x64", False)
    assert_only_summaries_move(jax.jit(jax.grad(loss)).lower(narrow).compile())
    jax.config.update("jax_enable_x64", True)

    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Explicit,))
    x, y = jax.device_put((x, y), NamedSharding(mesh, PartitionSpec("rows")))
    for context in (nullcontext, partial(jax.set_mesh, mesh)):
        with context():
            program = jax.jit(analyse).lower(x, y).compile()
            assert_only_summaries_move(program)
            check(*analyse(x, y), x)
            check(*program(x, y), x)
            scores = jax.jit(lambda x: ef.pca(x, 2).transform(x) + x[:, :2])(x)
            assert jax.typeof(scores).sharding.spec[0] == "rows"

    def on_shard(x, y):
        own = ef.moments(x, y)
        parts = jax.lax.all_gather(own, "rows")
        whole = sum(jax.tree.map(itemgetter(i), parts) for i in range(4))
        answers = whole.covariance(), ef.ols(x, y).coef, ef.pca(x, 1).explained_variance
        return [answer[None] for answer in answers]

    rows = PartitionSpec("rows")
    mapped = jax.shard_map(on_shard, mesh=mesh, in_specs=rows, out_specs=rows)
    program = jax.jit(mapped).lower(x, y).compile()
    assert_only_summaries_move(program)
    covariances, slopes, variances = map(np.asarray, program(x, y))
    last = block[order[-ROWS // 4 :]], target[order[-ROWS // 4 :]]
    assert_close(covariances[2], np.cov(block[order].T), 1e-9)
    assert_close(slopes[3], ef.ols(*last).coef, 1e-9)
    assert_close(variances[3], svd_pca(last[0], 1)[0], 1e-8)

    def running(x):
        chunks = x.reshape(4, -1, x.shape[-1])
        total, _ = jax.lax.scan(lambda s, c: (s + ef.moments(c), None), ef.moments(x[:0]), chunks)
        return total.covariance()

    each = jax.shard_map(running, mesh=mesh, in_specs=rows, out_specs=rows)
    assert_close(np.asarray(jax.jit(each)(x))[-x.shape[1] :], np.cov(last[0].T), 1e-9)

    def summed(chunks):
        start = ef.moments(chunks[0, :0])
        return jax.lax.scan(lambda s, c: (s + ef.moments(c), None), start, chunks)[0].covariance()

    # Chunks with fewer rows than columns, and with just as many.
    for length in (4, 8):
        table = rng.standard_normal((3, length, 8))
        chunks = jax.device_put(table, NamedSharding(mesh, PartitionSpec(None, "rows")))
        with jax.set_mesh(mesh):
            assert_close(jax.jit(summed)(chunks), np.cov(table.reshape(-1, 8).T), 1e-9)
            assert ef.moments(chunks[0, :0]).n_samples == 0

    def slopes_of(x):
        each = jax.shard_map(
            lambda x, y: ef.ols(x, y).coef, mesh=mesh, in_specs=rows, out_specs=rows
        )
        return each(x, y).sum()

    def rebuilt(matrix, x):
        """By one model for all the devices, and by one with each device's own mean."""
        models = (ef.pca_from_covariance(matrix, 2, mean=mean) for mean in (matrix[0], x[0]))
        points = sum(model.inverse_transform(model.transform(x)) for model in models)
        return jax.lax.psum((points**2).sum(), "rows")

    shared = PartitionSpec()
    overall = jax.shard_map(rebuilt, mesh=mesh, in_specs=(shared, rows), out_specs=shared)
    with jax.set_mesh(mesh):
        assert jax.eval_shape(jax.grad(slopes_of), x).shape == x.shape
        # JAX 0.7 cannot transpose its own `split` under shard_map.
        if jax.__version_info__ >= (0, 10):
            matrix = np.eye(COLUMNS)
            assert jax.eval_shape(jax.grad(overall), matrix, x).shape == matrix.shape

    away = jax.device_put(block, jax.devices()[2])
    model = ef.pca(away, 2)
    assert model.scale.devices() == model.transform(block).devices() == {jax.devices()[2]}


if __name__ == "__main__":
    main()

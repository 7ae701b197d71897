"""Checks that need four JAX devices, and so a process of their own. Run by test_jax."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import eigenfit as ef

from . import exact
from .examples import svd_pca
from .libraries import assert_close

ROWS, COLUMNS = 400_000, 6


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

    program = jax.jit(analyse).lower(x, y).compile()
    for fit, model in (analyse(x, y), program(x, y)):
        assert_close(fit.coef, exact.least_squares(block, target).coef, 1e-10)
        assert_close(model.explained_variance, svd_pca(block[order])[0], 1e-8)
        assert fit.predict(x).sharding.shard_shape((ROWS,)) == (ROWS // 4,)
    exchanges = re.findall(
        r"= (.*) (?:all-\w+|all-to-all|collective-permute)(?:-start)?\(", program.as_text()
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(exchanges))
    assert shapes
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) < 1000

    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Explicit,))
    explicit = NamedSharding(mesh, PartitionSpec("rows"))
    with pytest.raises(ValueError, match="automatic"):
        ef.pca(jax.device_put(block, explicit))

    away = jax.device_put(block, jax.devices()[2])
    model = ef.pca(away, 2)
    assert model.scale.devices() == model.transform(block).devices() == {jax.devices()[2]}


if __name__ == "__main__":
    main()

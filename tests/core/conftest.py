from typing import NamedTuple

import pytest


class Calculus(NamedTuple):
    grad: object
    jacobian: object
    hessian: object


@pytest.fixture
def calculus(xp):
    if xp.name.startswith("jax"):
        import jax

        return Calculus(
            *(lambda f, d=d: jax.jit(d(f)) for d in (jax.grad, jax.jacrev, jax.hessian))
        )
    import torch

    def grad(loss):
        return lambda x: torch.autograd.grad(loss(x.requires_grad_()), x)[0]

    return Calculus(grad, torch.func.jacrev, lambda f: torch.func.jacrev(torch.func.grad(f)))

"""Preconditioned conjugate gradients on the host, for many right-hand sides at once."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from eigenfit._engine.linalg.matrices import quotient

Operator: TypeAlias = Callable[[np.ndarray], np.ndarray]
Solver: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]

# The rate of convergence is first judged after this many steps, and then whenever they double.
FIRST_REVIEW = 6
# In exact arithmetic there would be one step for each unknown at most. Rounding delays that.
STEPS_PER_UNKNOWN = 4
SPARE_STEPS = 100
# A step's Python costs as much as this many entries of its matrix, and each unknown as this many.
STEP_OVERHEAD = 2**16
UNKNOWN_COST = 16


def step_cost(entries: int, unknowns: int) -> int:
    return entries + UNKNOWN_COST * unknowns + STEP_OVERHEAD


def conjugate_gradients(
    times: Operator,
    precondition: Operator,
    residual: np.ndarray,
    goal: np.ndarray,
    better: Callable[[float], Solver | None] | None = None,
) -> np.ndarray:
    """Until each column's rᵀ M⁻¹ r is under its `goal`, or the steps run out.

    Now and then `better` is told about how many steps the whole solve would take. If it answers
    with another solver, that one finishes the work.
    """
    solution = np.zeros_like(residual)
    direction = np.zeros_like(residual)
    energy: Any = 0 * goal
    distances = []
    review = FIRST_REVIEW
    for step in range(STEPS_PER_UNKNOWN * len(residual) + SPARE_STEPS):
        scaled = precondition(residual)
        before = energy
        energy = np.einsum("ij,ij->j", residual, scaled)
        if not (pending := abs(energy) > goal).any():
            break
        distances.append(float(np.log(abs(energy[pending]) / goal[pending]).max()))
        if step == review and better is not None:
            review = 2 * step
            gain = (distances[step // 2] - distances[-1]) / (step // 2)
            if solver := better(step + (distances[-1] / gain if gain > 0 else review)):
                solution += solver(residual, goal)
                break
        direction *= quotient(energy, before) * pending
        direction += scaled * pending
        image = times(direction)
        length = quotient(energy, np.einsum("ij,ij->j", direction, image))
        solution += length * direction
        residual = residual - length * image
    return solution

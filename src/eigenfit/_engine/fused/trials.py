"""Trying a replacement against its primitive's default, before it is given a user's data.

A kernel is compiled afresh for each width and type of block, so each such form has its own trial.
The problem is small, and in whole numbers whose sums are exact.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple, Self

import numpy as np

from eigenfit._engine.backend import HOST, Backend, backend_of, leaves, transfer
from eigenfit._engine.backend.kernels import FUSED_PRIMITIVES, FUSED_TRIALS
from eigenfit._engine.linalg.precision import FACTORISATION_ROUNDINGS
from eigenfit._engine.primitives.blocks import Block, Reading, Standardisation

from .launch import MAX_TILE_COLUMNS, fusing

# These fill more than one tile of any shape, and more than one piece of a segment, but not evenly.
EXAMPLE_ROWS = 531
EXAMPLE_LABELS = 3


def whole_numbers(*shape: int, dtype: Any = np.float64, least: int = -4) -> Any:
    return np.random.default_rng(shape).integers(least, 5, shape).astype(dtype)


def powers_of_two(*shape: int) -> Any:
    return 2.0 ** (whole_numbers(*shape) // 3)


def example_standardisation(columns: int) -> Standardisation:
    shift, low = whole_numbers(2, 1, columns)
    return Standardisation(shift, low, powers_of_two(1, columns))


class Form(NamedTuple):
    """All that decides which kernels a block gets."""

    columns: tuple[int, ...] = (3, 1)
    types: tuple[Any, ...] = (np.float64, np.float64)
    """Both are of x, and of y if there is one."""
    dtype: Any = np.float64
    others: tuple[Any, ...] = ()
    """Whatever else about the call does."""

    @classmethod
    def of(cls, block: Block, others: tuple[Any, ...]) -> Self:
        numpy_type = backend_of(block.x).numpy_type
        # Blocks that are too wide for a tile are all treated alike.
        columns = tuple(min(part.shape[-1], MAX_TILE_COLUMNS + 1) for part in block.values)
        types = tuple(numpy_type(part.dtype).type for part in block.values)
        return cls(columns, types, numpy_type(block.dtype).type, others)

    def example(self) -> Block:
        """A raw block of this form, with weights and labels."""
        values = (
            whole_numbers(EXAMPLE_ROWS + i, columns, dtype=dtype)[i:]
            for i, (columns, dtype) in enumerate(zip(self.columns, self.types, strict=True))
        )
        # Their roots are whole too.
        weights = whole_numbers(EXAMPLE_ROWS, 1, least=0) ** 2
        codes: Any = np.arange(EXAMPLE_ROWS)[:, None] ** 2 % EXAMPLE_LABELS
        reading = Reading(np.dtype(self.dtype))
        return Block(*values)._replace(weights=weights, codes=codes, reading=reading)


def _agree(found: Any, right: Any, dtype: Any) -> bool:
    """To within what the steps after the exact sums may round."""
    share = FACTORISATION_ROUNDINGS * np.finfo(dtype).eps
    return all(
        a.shape == b.shape and np.all(abs(a - b) <= share * abs(b).max(initial=0))
        for a, b in zip(leaves(found), leaves(right), strict=True)
    )


class Trial(NamedTuple):
    """How to try a replacement."""

    arguments: Callable[..., tuple[Any, ...]]
    """From an example block and the form's `others`, the primitive's arguments."""
    others: Callable[..., tuple[Any, ...]] = lambda *_: ()
    """From the arguments of a real call, those `others`."""
    usual: Form = Form()
    comparable: Callable[[Any], Any] = lambda result: result
    """The parts of a result that must be the same."""


def replaces(
    primitive: Any, suits: Callable[..., bool], trial: Trial
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Offer a function in place of a `primitive`, for the calls that it `suits`."""
    name = primitive.__name__

    def offer(function: Callable[..., Any]) -> Callable[..., Any]:
        def is_right(backend: Backend, form: Form) -> bool:
            arguments = trial.arguments(form.example(), *form.others)
            found = transfer(function(*transfer(arguments, backend)), HOST)
            right = primitive.__wrapped__(*arguments)
            return _agree(trial.comparable(found), trial.comparable(right), form.dtype)

        def is_trusted(backend: Any, form: Form = trial.usual) -> bool:
            key = (form, backend.has_tensor_cores)
            return bool(backend.trust.allows(name, key, partial(is_right, backend, form)))

        @wraps(function)
        def run(block: Block, *args: Any) -> Any:
            if not suits(block, *args):
                return NotImplemented
            is_allowed = is_trusted(fusing(block.x), Form.of(block, trial.others(block, *args)))
            return function(block, *args) if is_allowed else NotImplemented

        FUSED_PRIMITIVES[name] = run
        FUSED_TRIALS.append(is_trusted)
        return run

    return offer

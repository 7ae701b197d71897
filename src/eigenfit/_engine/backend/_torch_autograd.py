"""Implicit derivatives for PyTorch's autograd, and a refusal where there is no derivative."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any, Generic, NoReturn

import torch

from . import eager
from .trees import leaves, tree_map
from .types import LinearMap, Native, T


def _tensors(tree: Any) -> list[Native]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def _refilled(tree: T, tensors: Iterable[Native]) -> T:
    rest = iter(tensors)
    return tree_map(lambda leaf: next(rest) if isinstance(leaf, torch.Tensor) else leaf, tree)


def _outline(tree: T) -> T:
    """The tree without its values. Only autograd may hold those, so that it can free them."""
    return _refilled(tree, [torch.empty(0)] * len(leaves(tree)))


def _alias(tensor: Native, is_varied: bool) -> Native:
    alias = tensor.view_as(tensor)
    if is_varied and not alias.requires_grad:
        # torch.func.vjp has stopped tracking it by now, and forbids requires_grad_ under jacrev.
        return alias + alias.new_zeros((), requires_grad=True)
    return alias


def _is_vectorised(gradient: Native) -> bool:
    """`vectorize=True` hides its history, so a custom function of it would lose its derivative."""
    if not torch.is_grad_enabled() or torch.func.debug_unwrap(gradient) is not gradient:
        return False
    return not (gradient.new_zeros(()) + torch.zeros((), requires_grad=True)).requires_grad


def _pulled_back(used: list[tuple[Native, Native]], moved: list[Native], again: bool) -> list[Any]:
    """The gradients of the `moved` tensors, from pairs of a tensor and its gradient."""
    if not used:
        return [None] * len(moved)
    varied = [tensor for tensor in moved if tensor.requires_grad]
    ends, seeds = zip(*used, strict=True)
    found = iter(torch.autograd.grad(ends, varied, seeds, create_graph=again, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in moved]


class _Rule(Generic[T]):
    """A solver and its linearisation, for the flat lists of tensors that autograd handles."""

    def __init__(
        self, solve: Callable[[Any], T], linearised: Callable[..., T], data: Any, scope: Any
    ) -> None:
        self.scope = scope
        self._solve = solve
        self._linearised = linearised
        self._data = _outline(data)

    def solve(self, inputs: Iterable[Native]) -> tuple[Native, ...]:
        solution = self._solve(_refilled(self._data, inputs))
        self.solution = _outline(solution)
        # Each output needs memory of its own: it may be an input, or a view of another.
        return tuple(tensor.clone() for tensor in _tensors(solution))

    def moved(self, outputs: Any, inputs: Any, moved: Any) -> list[Native]:
        data = _refilled(self._data, inputs), _refilled(self._data, moved)
        images = leaves(self._linearised(_refilled(self.solution, outputs), *data))
        return [image for image in images if isinstance(image, torch.Tensor) or callable(image)]


def refuse_vmap(*_: Any) -> NoReturn:
    raise RuntimeError(
        "eigenfit's fits cannot run under vmap, nor can their methods take integers there. "
        "Pass the batch itself."
    )


class _Implicit(torch.autograd.Function):
    @staticmethod
    @eager  # torch.func turns the compiler back on around a forward.
    def forward(rule: _Rule[Any], *inputs: Native) -> tuple[Native, ...]:
        return rule.solve(tensor.detach() for tensor in inputs)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.rule = inputs[0]
        context.save_for_backward(*inputs[1:], *output)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *gradients: Native) -> tuple[Native, ...]:
        with context.rule.scope():
            return _Implicit._backward(context, gradients)

    # PyTorch skips this if no input is mapped, as in `jacrev`, but it must exist.
    vmap = staticmethod(refuse_vmap)

    @staticmethod
    def jvp(*_: Any) -> NoReturn:
        raise RuntimeError(
            "eigenfit has no forward-mode derivatives in PyTorch. Use backward or jacrev, and "
            "jacrev(grad(loss)) for a Hessian."
        )

    @staticmethod
    def _backward(context: Any, gradients: tuple[Native, ...]) -> tuple[Native, ...]:
        saved = context.saved_tensors
        count = len(context.needs_input_grad) - 1
        inputs = saved[:count]
        outputs = saved[count:]
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Only these aliases are varied. The inputs and the solution keep their own history,
            # which is what makes a derivative of this derivative right too.
            moved = [*map(_alias, inputs, context.needs_input_grad[1:])]
            if not again:
                inputs, outputs = ([t.detach() for t in part] for part in (inputs, outputs))
            pairs = zip(context.rule.moved(outputs, inputs, moved), outputs, gradients, strict=True)
            reached = [(a() if callable(a) else a, own, g) for a, own, g in pairs if g is not None]
        used = [(a, g) for a, own, g in reached if a is not own and a.requires_grad]
        return None, *_pulled_back(used, moved, again)


def implicit(solve: Callable[[Any], T], linearised: Callable[..., T], data: Any, scope: Any) -> T:
    """`scope()` is entered for the backward pass, which runs long after the caller's has ended."""
    rule = _Rule(solve, linearised, data, scope)
    outputs = _Implicit.apply(rule, *_tensors(data))
    return _refilled(rule.solution, outputs)


def _solved_plainly(maps: Callable[..., Any], right: Native, parts: list[Native]) -> Native:
    """One step of refinement has the solution's first derivative."""
    operator = maps(parts)[0]
    inverse = maps(part.detach() for part in parts)[1]
    first = inverse(right)
    solution = first + inverse(right - operator(first))
    # Its second would be wrong, and this power of zero has none.
    change = sum((part - part.detach()).sum() for part in parts if part.requires_grad)
    return solution * (1 + change**1.5)


class _LinearSolve(torch.autograd.Function):
    @staticmethod
    @eager
    def forward(maps: Callable[..., Any], scope: Any, right: Native, *parts: Native) -> Native:
        return maps(parts)[1](right)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Native) -> None:
        context.maps, context.scope, _, *parts = inputs
        context.save_for_backward(output, *parts)

    @staticmethod
    def vmap(_: Any, axes: Any, maps: Any, scope: Any, right: Native, *parts: Native) -> Any:
        """Only `right` can be mapped, since fits cannot. A generated rule has no derivative."""

        def mapped(tensors: Iterable[Native]) -> list[Callable[[Native], Native]]:
            return [*map(torch.vmap, maps(tensors))]

        return _LinearSolve.apply(mapped, scope, right.movedim(axes[2], 0), *parts), 0

    @staticmethod
    def backward(context: Any, gradient: Native) -> tuple[Native, ...]:
        solution, *parts = context.saved_tensors
        is_varied = context.needs_input_grad[-len(parts) :]
        again = torch.is_grad_enabled()
        is_vectorised = _is_vectorised(gradient)
        with context.scope(), torch.enable_grad():
            if is_vectorised:
                adjoint = _solved_plainly(context.maps, gradient, parts)
            else:
                adjoint = _LinearSolve.apply(context.maps, context.scope, gradient, *parts)
            moved = [*map(_alias, parts, is_varied)]
            used = [(context.maps(moved)[0](solution), -adjoint)] if any(is_varied) else []
            return None, None, adjoint, *_pulled_back(used, moved, again)


def linear_solve(operator: LinearMap, inverse: LinearMap, right: Native, scope: Any) -> Native:
    outline = _outline((operator, inverse))

    def maps(tensors: Iterable[Native]) -> list[Callable[[Native], Native]]:
        return [linear.times for linear in _refilled(outline, tensors)]

    return _LinearSolve.apply(maps, scope, right, *_tensors((operator, inverse)))


def _varying_with(gradient: Native, slope: Native, value: Native) -> Native:
    """`value`, with the gradient's own derivative, or with none where its `slope` is NaN."""
    with torch.no_grad():
        value, fixed = value.clone(), gradient.clone()
    change = gradient - fixed
    is_unknown = slope.isnan()
    # |t| has no derivative at zero.
    kink = torch.where(is_unknown, change**2, 1.0).sqrt()
    return value + change + kink * is_unknown


class _Reseeded(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(changes: tuple[Any, Any], *tensors: Native) -> tuple[Native, ...]:
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.changes = inputs[0]

    @staticmethod
    def backward(context: Any, *gradients: Native) -> tuple[Native, ...]:
        backward, forward = context.changes
        with torch.no_grad():
            changed = backward(gradients)
        if not torch.is_grad_enabled():
            return None, *changed
        # A backward pass's derivative by its seeds is a forward pass.
        slopes = forward([torch.ones(g.shape, dtype=g.dtype, device=g.device) for g in gradients])
        return None, *map(_varying_with, gradients, slopes, changed)


def reseeded(tree: T, backward: Callable[[T], T], forward: Callable[[T], T]) -> T:
    outline = _outline(tree)

    def flat(change: Callable[[T], T], gradients: Iterable[Native]) -> list[Native]:
        return _tensors(change(_refilled(outline, gradients)))

    changes = partial(flat, backward), partial(flat, forward)
    return _refilled(outline, _Reseeded.apply(changes, *_tensors(tree)))


def _cross(left: Native, right: Native) -> Native:
    """`left.mT @ right`. BLAS is several times as fast with the thinner one first."""
    return left.mT @ right if left.shape[-1] < right.shape[-1] else (right.mT @ left).mT


class WideProduct(torch.autograd.Function):
    """Narrow rows times a float64 matrix. Only `step` rows at a time are ever held in float64."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Native, matrix: Native, step: int) -> Native:
        parts = (part.double() @ matrix for part in rows.split(step, -2))
        first = next(parts)
        shape = (*first.shape[:-2], rows.shape[-2], first.shape[-1])
        product = first.new_empty(shape, dtype=rows.dtype)
        for place, part in zip(product.split(step, -2), chain([first], parts), strict=True):
            place.copy_(part)
        return product

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Native) -> None:
        *factors, context.step = inputs
        context.save_for_backward(*factors)

    @staticmethod
    def backward(context: Any, gradient: Native) -> tuple[Native, ...]:
        rows, matrix = context.saved_tensors
        step = context.step
        by_rows = by_matrix = None
        if context.needs_input_grad[0] and _is_vectorised(gradient):
            by_rows = (gradient.double() @ matrix.mT).to(gradient.dtype)
        elif context.needs_input_grad[0]:
            by_rows = WideProduct.apply(gradient, matrix.mT, step)
        if context.needs_input_grad[1]:
            pairs = zip(rows.split(step, -2), gradient.split(step, -2), strict=True)
            by_matrix = sum(_cross(part.double(), seeds.double()) for part, seeds in pairs)
        return by_rows, by_matrix, None


class ChangeProduct(torch.autograd.Function):
    """See `Backend.change_product`. It is zero, so only its gradient needs working out."""

    generate_vmap_rule = True

    @staticmethod
    def forward(new: Native, old: Native, factor: Native, is_left: bool) -> Native:
        left, right = (factor, new) if is_left else (new, factor)
        batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        return factor.new_zeros((*batch, left.shape[-2], right.shape[-1]))

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Native) -> None:
        *_, factor, context.is_left = inputs
        context.save_for_backward(factor)

    @staticmethod
    def backward(context: Any, gradient: Native) -> tuple[Native, ...]:
        (factor,) = context.saved_tensors
        by_new = factor.mT @ gradient if context.is_left else gradient @ factor.mT
        return by_new, -by_new if context.needs_input_grad[1] else None, None, None


class Values(torch.autograd.Function):
    """A tensor in NumPy. `torch.func` steps aside for a `forward`, and so lets it be read."""

    @staticmethod
    def forward(tensor: Native) -> Any:
        return tensor.numpy(force=True)

    @staticmethod
    def setup_context(*_: Any) -> None:
        """There is nothing to differentiate."""

    vmap = staticmethod(refuse_vmap)


class Refusal(torch.autograd.Function):
    """Gives a value to read, and raises if a gradient is sent back through it."""

    @staticmethod
    def forward(what: str, value: Native, *origins: Native) -> Native:
        return value.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.what = inputs[0]

    @staticmethod
    def backward(context: Any, *_: Native) -> None:
        raise RuntimeError(
            f"eigenfit has no gradient for {context.what}. Detach the value, or base the loss on "
            "coefficients, standard errors or t values."
        )

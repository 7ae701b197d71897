"""The primitives in C, for host memory. Importing this puts them in place of the defaults.

The kernels in `c/` only read, multiply and add. The modules here give each the
signature of its primitive, and return `NotImplemented` for what it cannot read in place.
"""

from eigenfit._engine.backend.kernels import HOST_KERNELS, STANDARD, chosen_kernels

from . import labels, launch, projection, residuals, scores, sparse, sums

REPLACEMENTS = (
    sums.shifted_sums,
    sums.gram_matrix,
    labels.sums_by_label,
    labels.level_sums,
    labels.less_levels,
    labels.group_sums,
    projection.standardise,
    projection.project,
    projection.row_squares,
    projection.gram_times,
    projection.symmetric_times,
    residuals.residual_products,
    scores.score_sums,
    sparse.sparse_products,
    sparse.sparse_gram_times,
)


def use_kernels(name: str) -> None:
    """Select a variant of the kernels, or the standard defaults, for the whole process."""
    choices = (*launch.variants(), STANDARD)
    if name not in ("auto", *choices):
        raise ValueError(
            f"EIGENFIT_KERNELS={name!r} cannot run here. Choose from auto, {', '.join(choices)}."
            + " For compiled kernels, reinstall eigenfit with a C compiler." * (len(choices) == 1)
        )
    HOST_KERNELS.name = choices[0] if name == "auto" else name
    compiled = () if HOST_KERNELS.name == STANDARD else REPLACEMENTS
    HOST_KERNELS.primitives = {function.__name__: function for function in compiled}


use_kernels(chosen_kernels())

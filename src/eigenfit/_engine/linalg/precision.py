"""The accuracy contract, and the tolerances that differ between the float types."""

from typing import NamedTuple

from eigenfit._engine.backend import Array, DType, Namespace, T, backend_of, namespace, tree_map

# Libraries differ in how much a factorisation rounds: from a few times eps to about a hundred.
# Nothing under this many is taken on a factorisation's word.
FACTORISATION_ROUNDINGS = 1000
# Where cancellation may cost a gradient more than this share, it is NaN instead.
MAX_GRADIENT_ERROR = 1e-3


class Precision(NamedTuple):
    """What one float type promises and can deliver."""

    bits: int
    """The bits in the significand."""
    eps: float
    tiny: float
    huge: float
    coef_error: float
    """The contract for coefficients, intercept, sigma and standard errors."""
    stderr_condition: float
    """Beyond this condition number, standard errors need only be as good as QR's."""
    small_error: float
    """A small problem is refined unless its first solve is estimated to be this good."""
    polished_error: float
    """The aim when it is refined: so far below rounding that every coefficient is right."""
    variance_error: float
    """The contract for variances..."""
    variance_range: float
    """...above this share of the first."""
    null_share: float
    """Only a component below this share of the first can be null, however coarse its columns."""
    given_null_share: float
    """The same for a given covariance matrix, whose own rounding is coarser."""
    given_slack: float
    """Asymmetry or negativity of a given matrix, relative to its size, put down to rounding."""
    trusted_share: float
    """An eigenvalue of a Gram matrix above this share of its largest meets the contract."""
    well_conditioned: float
    """A unit-diagonal Gram matrix with no eigenvalue below this factors almost like QR."""
    residual: float
    """Krylov's stopping test: it bounds a variance's relative error, well inside the contract."""
    sign_tie: float
    """Loadings this close in magnitude may swap order between solvers, so they count as tied."""
    exact_terms: int
    """Products summed at once in an exact product; more would leave each slice too few bits."""

    @property
    def gram_noise(self) -> float:
        """Relative error of a blocked sum of products. Repeated values bias it: see `products`."""
        return 16 * self.eps

    def summed_in(self, sums: "Precision") -> "Precision":
        """This contract, for a Gram matrix or its products that are summed in another type."""
        if sums.eps == self.eps:
            return self
        return self._replace(eps=sums.eps, trusted_share=sums.trusted_share)


DOUBLE = Precision(
    bits=53,
    eps=2.0**-52,
    tiny=2.0**-1022,
    huge=2.0**1023,
    coef_error=1e-10,
    stderr_condition=1e5,
    small_error=1e-11,
    polished_error=1e-20,
    variance_error=1e-8,
    variance_range=1e-12,
    null_share=1e-15,
    given_null_share=1e-14,
    given_slack=1e-10,
    trusted_share=1e-5,
    well_conditioned=3e-3,
    residual=1e-9,
    sign_tie=1e-7,
    exact_terms=4096,
)
SINGLE = Precision(
    bits=24,
    eps=2.0**-23,
    tiny=2.0**-126,
    huge=2.0**127,
    coef_error=1e-4,
    stderr_condition=1e2,
    small_error=1e-9,
    polished_error=1e-9,
    variance_error=1e-3,
    variance_range=1e-6,
    null_share=1e-10,
    given_null_share=1e-6,
    given_slack=1e-4,
    trusted_share=1e-2,
    well_conditioned=0.1,
    residual=1e-5,
    sign_tie=1e-4,
    exact_terms=64,
)


def widened(tree: T) -> T:
    """Every array of `tree` in the widest float of its device."""
    return tree_map(_widened, tree)


def _widened(array: Array) -> Array:
    backend = backend_of(array)
    return backend.cast(array, backend.widest_float)


def precision_for(xp: Namespace, dtype: DType) -> Precision:
    return SINGLE if dtype == xp.float32 else DOUBLE


def precision_of(array: Array) -> Precision:
    return SINGLE if array.dtype == namespace(array).float32 else DOUBLE

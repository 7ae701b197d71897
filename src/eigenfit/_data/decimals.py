"""Float32 values as the decimals that were typed: 0.1, and not 0.10000000149."""

import numpy as np

from eigenfit._engine.backend import spans

# Float32 tells apart all decimals of six significant digits, and most of seven.
DIGITS = (7, 6)
# Powers of ten up to this one are exact in float64, so that scaling by one rounds only once.
POWERS = 10.0 ** np.arange(23)
# Values are taken this many at a time, which stay in the cache.
CONVERTED_AT_ONCE = 2**14


@np.errstate(all="ignore")
def as_decimals(values: np.ndarray) -> np.ndarray:
    """In float64: each value's short decimal if one rounds to it, and otherwise the value itself.

    Whole numbers are left as they are, however large.
    """
    found = values.astype(np.float64)
    for start, stop in spans(len(values), CONVERTED_AT_ONCE):
        own = values[start:stop]
        wide = found[start:stop]
        exponents = np.floor(np.log10(abs(wide))).astype(np.intp)
        powers = (POWERS.take(digits - 1 - exponents, mode="clip") for digits in DIGITS)
        for decimals in [np.rint(wide * power) / power for power in powers]:
            wide[...] = np.where(decimals.astype(np.float32) == own, decimals, wide)
    return found

"""Float32 values as the decimals that were typed: 0.1, and not 0.10000000149."""

import numpy as np

# Float32 tells apart all decimals of six significant digits, and most of seven.
DIGITS = (7, 6)
# Powers of ten up to this one are exact in float64, so that scaling by one rounds only once.
POWERS = 10.0 ** np.arange(23)


@np.errstate(all="ignore")
def as_decimals(values: np.ndarray) -> np.ndarray:
    """In float64: each value's short decimal if one rounds to it, and otherwise the value itself.

    Values of a million or more are left as they are, since the whole numbers there are exact.
    """
    wide = values.astype(np.float64)
    found, exponents = wide.copy(), np.floor(np.log10(abs(wide))).astype(np.int32)
    for digits in DIGITS:
        power = POWERS.take(digits - 1 - exponents, mode="clip")
        decimals = np.rint(wide * power) / power
        np.copyto(found, decimals, where=decimals.astype(np.float32) == values)
    return found

"""The primitives in CUDA. Importing this offers them to a backend that can launch kernels.

The kernels in `cuda/` only read, multiply and add. The modules here give each the signature of its
primitive, and none is used on a device until it has passed a trial there.
"""

from . import labels, projection, residuals, scores, sums  # noqa: F401

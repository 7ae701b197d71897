"""NumPy's Array API namespace, with reductions that go straight to their ufuncs.

On small arrays, the Python layers of `numpy.sum` take several times as long as the sum.
"""

from functools import partial

import numpy as np
from array_api_compat.numpy import *  # noqa: F403
from array_api_compat.numpy import __array_namespace_info__, linalg  # noqa: F401

sum = partial(np.add.reduce, axis=None)
max = partial(np.maximum.reduce, axis=None)
any = partial(np.logical_or.reduce, axis=None)
all = partial(np.logical_and.reduce, axis=None)

"""What eigenfit needs of an array library that it does not know by name."""

from typing import Any

import array_api_compat

# The parts of the 2024 standard that libraries have been seen to leave out.
FUNCTIONS = (
    *("argsort", "cumulative_sum", "hypot", "nextafter", "searchsorted", "take_along_axis"),
    *("sort", "unique_values", "__array_namespace_info__"),
)
LINALG = ("cholesky", "diagonal", "eigh", "inv", "qr", "svd", "trace")
OF_ARRAYS = ("device", "mT", "__dlpack__", "__setitem__")


def check_conforms(array: Any, name: str) -> None:
    xp = array_api_compat.array_namespace(array)
    lacks = [function for function in FUNCTIONS if not hasattr(xp, function)]
    if hasattr(xp, "linalg"):
        lacks += [f"linalg.{function}" for function in LINALG if not hasattr(xp.linalg, function)]
    else:
        lacks.append("linalg")
    lacks += [f"array.{attribute}" for attribute in OF_ARRAYS if attribute not in dir(array)]
    if hasattr(array, "todense"):
        lacks.append("the joining of its own arrays with dense results")
    if lacks:
        raise TypeError(
            f"{name} is an array of {xp.__name__}, which lacks {', '.join(lacks)} of the Array API "
            "standard. Convert it to NumPy, JAX, PyTorch or CuPy; or if it is sparse or lazy, to "
            "SciPy or Dask."
        )

"""`save` and `load`: one `.npz` file, with no pickle and no trace of the backend."""

import json
import os
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile

import numpy as np

from eigenfit._models.result import Result

from .archives import read_array, read_arrays
from .contents import contents_of, restored
from .drafts import replacing
from .schema import FORMAT, SCHEMAS

HEADER = "eigenfit"


def _read(file: BinaryIO) -> tuple[int, Result | None]:
    """A file's format, and its result unless the format is newer than ours."""
    with ZipFile(file) as archive:
        header = json.loads(str(read_array(archive, HEADER)))
        version = header["format"]
        if type(version) is not int or version < 1:
            raise ValueError(f"there is no format {version!r}")
        if version > FORMAT:
            return version, None
        arrays = read_arrays(archive)
        del arrays[HEADER]
        return version, restored(header, arrays)


def save(path: str | os.PathLike[str], result: Result) -> None:
    """Write a result to a file. A failure leaves an earlier file whole.

    Parameters
    ----------
    path : str or path
        Used exactly as given, with no suffix added. An earlier file keeps its permissions, and a
        read-only one is a `PermissionError`.
    result : any result, or Moments
        From any backend.

    Notes
    -----
    The file is an `.npz` with no pickle: named arrays, and a JSON string `eigenfit` that holds
    `format` (now 3), the kind of result and its labels. Every later release opens it. A pickle of
    a result holds the same, but needs the array library that made it.

    Examples
    --------
    >>> import tempfile
    >>> import eigenfit as ef
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ef.save(f"{folder}/fit.npz", ef.ols([0, 1, 2], [1, 3, 5]))
    ...     print(ef.load(f"{folder}/fit.npz").predict([10]))
    [21.]
    """
    if all(type(result) is not schema.kind for schema in SCHEMAS.values()):
        raise TypeError(
            f"save(path, result) takes one of {', '.join(SCHEMAS)}, not {type(result).__name__}."
        )
    header, arrays = contents_of(result.to("numpy"))
    arrays[HEADER] = np.array(header)
    with replacing(path) as file:
        np.savez(file, **arrays)


def load(path: str | os.PathLike[str], *, backend: str = "numpy") -> Any:
    """Read what `save` wrote. Nothing in the file is ever executed.

    Parameters
    ----------
    path : str or path
        A file from this release or an earlier one.
    backend : {"numpy", "cupy", "jax", "torch"}
        The library for its arrays.

    Returns
    -------
    result
        Of the kind that was saved. A damaged, truncated, foreign or newer file is a `ValueError`.

    Examples
    --------
    >>> import tempfile
    >>> import eigenfit as ef
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ef.save(f"{folder}/fit.npz", ef.ols([0, 1, 2], [1, 3, 5]))
    ...     print(ef.load(f"{folder}/fit.npz").predict([10]))
    [21.]
    """
    with Path(path).open("rb") as file:
        try:
            version, result = _read(file)
        except MemoryError:
            raise
        # Bad bytes reach the parsers of zip, npy, JSON and formulas, which raise many kinds.
        except Exception as error:
            raise ValueError(
                f"{path} is not an eigenfit file, or is truncated or damaged ({error}). "
                "Load a complete copy of a file written by eigenfit.save."
            ) from error
    if result is None:
        raise ValueError(
            f"{path} is in format {version}, from a newer eigenfit; this one reads up to "
            f"format {FORMAT}. Upgrade eigenfit to open it."
        )
    return result.to(backend)

"""A pickle holds what a file does, so it does not depend on where the classes are defined.

Its arrays are pickled by their own library, which keeps their backend and device.
"""

import copyreg
import json
from typing import Any

from eigenfit._models.result import Result

from .contents import contents_of, restored
from .schema import FORMAT, SCHEMAS


def _pickled(result: Result) -> tuple[Any, ...]:
    # A library that only numbers its devices does not pickle the number.
    device = result._backend.device
    return _unpickled, (*contents_of(result), device if isinstance(device, int) else None)


def _unpickled(text: str, arrays: dict[str, Any], device: int | None) -> Result:
    header = json.loads(text)
    if header["format"] > FORMAT:
        raise ValueError(f"This pickle has the newer format {header['format']}. Upgrade eigenfit.")
    result = restored(header, arrays)
    return result if device is None else result.to(device=device)


# Pickles name it so, and the package must always have it there.
_unpickled.__module__ = "eigenfit"

for schema in SCHEMAS.values():
    copyreg.pickle(schema.kind, _pickled)

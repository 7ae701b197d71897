"""Reading the arrays of an `.npz`, without trusting any byte before its checksum is known."""

import io
import shutil
from zipfile import ZipFile

import numpy as np

SUFFIX = ".npy"


def read_array(archive: ZipFile, name: str) -> np.ndarray:
    """NumPy's own reader allocates what a member's header asks for, and stops reading where the
    header says, so it may never reach the checksum at the end."""
    content = io.BytesIO()
    with archive.open(name + SUFFIX) as member:
        # In pieces, since the size in the zip's directory may be damaged too.
        shutil.copyfileobj(member, content)
    content.seek(0)
    np.lib.format.read_magic(content)
    shape, by_columns, dtype = np.lib.format.read_array_header_1_0(content)
    # These refuse Python objects, and a shape that the bytes do not fill exactly.
    values = np.frombuffer(content.getvalue(), dtype, offset=content.tell())
    return values.reshape(shape, order="F" if by_columns else "C").copy(order="K")


def read_arrays(archive: ZipFile) -> dict[str, np.ndarray]:
    names = (member.removesuffix(SUFFIX) for member in archive.namelist())
    return {name: read_array(archive, name) for name in names}

"""Replacing a file in one step, by a draft that has its permissions."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
# The modes that a draft starts with, less the umask: for a new file, and in place of an old one.
ORDINARY = 0o666
PRIVATE = 0o600


def _check_replaceable(target: Path) -> None:
    """Renaming asks only the folder's permission, so it would replace anything."""
    if not target.is_file():
        raise FileExistsError(f"{target} exists and is not a file. Save under another name.")
    # The system lets root write to any file, so the mode is read as well.
    if not (target.stat().st_mode & WRITABLE and os.access(target, os.W_OK)):
        raise PermissionError(
            f"{target} is read-only. Make it writable, or save under another name."
        )


def _copy_permissions(target: Path, draft: Path) -> None:
    """As far as the system allows: only root gives files away, and some disks have no modes."""
    old = target.stat()
    if os.name == "posix":
        with suppress(OSError):
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
    with suppress(OSError):
        if draft.stat().st_gid == old.st_gid:
            # This takes any access control list along with the mode.
            shutil.copystat(target, draft)
        else:
            # One group's rights must not pass to another.
            draft.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path`, or of what that links to, once whole."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent} to save in. Create it first.")
    if exists := target.exists():
        _check_replaceable(target)
    draft = target.with_name(f".eigenfit-{uuid.uuid4().hex}.part")
    try:
        with open(
            draft, "xb", opener=partial(os.open, mode=PRIVATE if exists else ORDINARY)
        ) as file:
            if exists:
                _copy_permissions(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)

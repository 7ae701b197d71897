"""What a forked child needs. Only the thread that forked lives on in it, so a lock that another
thread held would never be released."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic

from .types import T


def fork_safe_lock(in_child: Callable[[], None] = lambda: None) -> AbstractContextManager[object]:
    """A lock that a fork waits for, so that the child finds what it guards in one piece.

    `in_child` then undoes what the other threads would have undone. The lock is never freed.
    """
    # Reentrant, since a signal handler may fork in the thread that holds it.
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        release = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
        os.register_at_fork(after_in_child=in_child)
    return lock


class cached_property(Generic[T]):
    """Python 3.11's own computes under a lock, which all the instances of a class share."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value

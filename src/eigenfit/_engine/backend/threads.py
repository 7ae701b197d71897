"""How many threads eigenfit may use, and holding BLAS to one while those share the cores.

The user's limit for BLAS, from the environment or from threadpoolctl, is the limit for ours too.
"""

import contextvars
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from .forks import fork_safe_lock

# The limits that calls in progress have put on BLAS, oldest first.
_lowered: dict[ExitStack, AbstractContextManager[object]] = {}
# The cores that our threads may use, where BLAS's present limit does not say.
free_cores = contextvars.ContextVar[int | None]("free_cores", default=None)


def _restore_blas() -> None:
    """In a forked child, the calls that lowered BLAS's limit will never return to restore it."""
    for limit in reversed(_lowered.values()):
        # Leaving a limit restores what it found.
        with limit:
            pass
    _lowered.clear()


_changing = fork_safe_lock(_restore_blas)


@cache
def _pools() -> Any:
    # Looking for the pools takes milliseconds, so it waits for the first large input.
    return ThreadpoolController().select(user_api="blas")


def find_new_pools() -> None:
    """Call this after loading a library that brings its own BLAS."""
    _pools.cache_clear()


def _thread_counts() -> dict[str, int]:
    return {pool.filepath: pool.num_threads for pool in _pools().lib_controllers}


def _limit(counts: dict[str, int]) -> int:
    # Apple's Accelerate has no pool to ask.
    return min(counts.values()) if counts else _limit_without_blas()


def _limit_without_blas() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(asked) if asked.isdecimal() else os.cpu_count() or 1, 1)


def allowed_threads() -> int:
    return free_cores.get() or _limit(_thread_counts())


@contextmanager
def using_cores(cores: int) -> Iterator[int]:
    token = free_cores.set(cores)
    try:
        yield cores
    finally:
        free_cores.reset(token)


@contextmanager
def holding_blas(cores: int | None = None) -> Iterator[int]:
    """Give our own threads these `cores`, or by default those that BLAS had."""
    with _single_threaded_blas() as freed, using_cores(cores or free_cores.get() or freed) as ours:
        yield ours


@contextmanager
def _single_threaded_blas() -> Iterator[int]:
    """Limit BLAS to one thread as this thread sees it, and yield how many cores that frees.

    The limit is process-wide in some builds and per thread in others (MKL, OpenMP), and
    threadpoolctl may let only the thread that set it undo it. One rule is right for all of them:
    each thread lowers only the pools that it finds above one, and restores those itself.
    """
    restore = ExitStack()
    with _changing:
        before = _thread_counts()
        if threaded := [path for path, count in before.items() if count > 1]:
            limit = _pools().select(filepath=threaded).limit(limits=1)
            restore.enter_context(limit)
            _lowered[restore] = limit
        # The limit is ignored while another thread of the program controls the pool.
        obeyed = all(count == 1 for count in _thread_counts().values())
    try:
        yield _limit(before) if obeyed else 1
    finally:
        with _changing:
            restore.close()
            _lowered.pop(restore, None)

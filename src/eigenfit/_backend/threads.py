"""Holding BLAS to one thread while eigenfit's own threads share the cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_changing = threading.Lock()


@cache
def _pools() -> Any:
    # Looking for the pools takes milliseconds, so it waits for the first large input.
    return ThreadpoolController().select(user_api="blas")


def _thread_counts() -> dict[str, int]:
    return {pool.filepath: pool.num_threads for pool in _pools().lib_controllers}


@contextmanager
def single_threaded_blas() -> Iterator[int]:
    """Limit BLAS to one thread as this thread sees it, and yield how many cores that frees.

    The limit is process-wide in some builds and per thread in others (MKL, OpenMP), and
    threadpoolctl may let only the thread that set it undo it. One rule is right for all of them:
    each thread lowers only the pools that it finds above one, and restores those itself.
    """
    restore = ExitStack()
    with _changing:
        before = _thread_counts()
        if threaded := [path for path, count in before.items() if count > 1]:
            restore.enter_context(_pools().select(filepath=threaded).limit(limits=1))
        # The limit is ignored while another thread of the program controls the pool.
        obeyed = all(count == 1 for count in _thread_counts().values())
    try:
        yield min(before.values(), default=1) if obeyed else 1
    finally:
        with _changing:
            restore.close()

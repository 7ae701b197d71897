"""Calls leave BLAS's thread limits as they found them, however the library keeps them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import threadpoolctl

import eigenfit as ef
from eigenfit._engine.backend import HOST, threads
from tests.examples import regression

TIMEOUT = 60


def blas_threads():
    return [p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"]


@pytest.fixture
def two_threads():
    """BLAS at two threads, and under no thread's control."""
    with ThreadPoolExecutor(1) as other:
        with threadpoolctl.threadpool_limits(None):
            before = max(blas_threads())
        other.submit(threadpoolctl.threadpool_limits, 2, "blas").result()
    yield
    threadpoolctl.threadpool_limits(before, "blas")


def test_overlapping_calls_where_the_first_in_is_the_first_out(two_threads):
    entered, left, before = threading.Barrier(2, timeout=TIMEOUT), threading.Event(), blas_threads()
    assert set(before) == {2}

    def second():
        entered.wait()
        with HOST.sharing_cores():
            entered.wait()
            left.wait(TIMEOUT)

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(second)
        with HOST.sharing_cores():
            assert 1 in blas_threads()
            entered.wait()
            entered.wait()
        left.set()
        done.result()
        assert blas_threads() == before


def test_many_overlapping_fits(two_threads, rng):
    x, before = regression(rng, 100_000, 20)[0], blas_threads()
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda _: ef.pca(x, 3), range(15)))
        assert blas_threads() == before
    assert all(np.allclose(m.components, models[0].components, 0, 1e-12) for m in models)


class PerThreadPool(threading.local):
    """A pool that keeps a limit for each thread, as MKL and OpenMP builds do."""

    filepath, num_threads = "per-thread", 4
    lib_controllers = property(lambda self: [self])

    def select(self, filepath):
        return self

    @contextmanager
    def limit(self, limits):
        before, self.num_threads = self.num_threads, limits
        yield
        self.num_threads = before


def test_workers_limit_themselves_where_the_limit_is_per_thread(monkeypatch):
    pool, together = PerThreadPool(), threading.Barrier(4, timeout=TIMEOUT)
    monkeypatch.setattr(threads, "_pools", lambda: pool)

    def task(_):
        together.wait()
        return pool.num_threads

    assert list(HOST.each(task, range(8))) == [1] * 8
    assert pool.num_threads == 4

"""A child forked during another thread's call runs, with the settings that the program had."""

import os
import subprocess
import sys

import pytest

from tests.libraries import need

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")

# Each runs in a process of its own, since JAX, which other tests start, does not survive a fork.
PRELUDE = """
import os, signal, threading, traceback
from concurrent.futures import ThreadPoolExecutor
import numpy as np, threadpoolctl
import eigenfit as ef
from eigenfit._engine.backend import HOST, cached_property, threads

def in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        try:
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0

def elsewhere(task):
    threading.Thread(target=task, daemon=True).start()
    entered.wait()

def stay():
    entered.set()
    threading.Event().wait()

def blas_threads():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

entered = threading.Event()
"""

DURING_FITS = """
x = np.random.default_rng(0).normal(size=(60_000, 20))
with ThreadPoolExecutor(1) as pool:
    pool.submit(threadpoolctl.threadpool_limits, 2).result()
before, expected = blas_threads(), ef.ols(x[:, 1:], x[:, 0]).coef

def fit():
    while not stop.is_set():
        with HOST.sharing_cores():
            entered.set()
        with HOST.sharing_cores():
            ef.ols(x[:200, 1:], x[:200, 0])

def check():
    assert blas_threads() == before
    with HOST.sharing_cores():
        assert blas_threads() <= {1}
    assert np.allclose(ef.ols(x[:, 1:], x[:, 0]).coef, expected, 1e-12, 0)
    assert blas_threads() == before

stop = threading.Event()
elsewhere(fit)
for _ in range(20):
    in_child(check)
stop.set()
"""

WHILE_THE_LOCK_IS_HELD = """
def hold():
    with threads._changing:
        entered.set()
        forking.wait()

def check():
    with HOST.sharing_cores():
        pass

forking = threading.Event()
# The last to be registered is the first to run.
os.register_at_fork(before=forking.set)
elsewhere(hold)
in_child(check)
"""

DURING_A_CACHED_PROPERTY = """
class Lazy:
    def __init__(self, compute):
        self.compute = compute

    @cached_property
    def value(self):
        return self.compute()

def check():
    lazy = Lazy(object)
    assert lazy.value is lazy.value

elsewhere(lambda: Lazy(stay).value)
in_child(check)
"""

DURING_A_FIT_ON_PYTORCH = """
import torch
from eigenfit._engine.backend import backend_named

def fit():
    with backend_named("torch").scope():
        stay()

def check():
    assert torch.get_float32_matmul_precision() == "medium"
    with backend_named("torch").scope():
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == "medium"

torch.set_float32_matmul_precision("medium")
elsewhere(fit)
assert torch.get_float32_matmul_precision() == "highest"
in_child(check)
"""


def run(script):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    command = [sys.executable, "-c", PRELUDE + script]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr


def test_during_fits():
    run(DURING_FITS)


def test_while_the_lock_is_held():
    run(WHILE_THE_LOCK_IS_HELD)


def test_during_a_cached_property():
    run(DURING_A_CACHED_PROPERTY)


@pytest.mark.slow
def test_during_a_fit_on_pytorch():
    need("torch")
    run(DURING_A_FIT_ON_PYTORCH)

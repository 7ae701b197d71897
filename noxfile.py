"""Sessions for the tests, the checks and the benchmarks. Arguments after `--` go to pytest."""

import os
import platform

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_existing_virtualenvs = True

CUDA = os.environ.get("EIGENFIT_CUDA", "12")
# Where these are set they hold OpenBLAS to old kernels, which would distort the timings.
UNPINNED_BLAS = {"OPENBLAS_CORETYPE": None, "OPENBLAS_L2_SIZE": None}


@nox.session
def tests(session):
    session.install("-e", ".[test]")
    session.run("pytest", "-n", "auto", "--dist", "worksteal", *session.posargs)


@nox.session
def lint(session):
    session.install("-e", ".[plot]", "mypy", "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session
def bench(session):
    """Race the peers: nox -s bench -- --backend numpy,jax,cupy [--dtype float64] [--quick]"""
    arguments = " ".join(session.posargs)
    packages = ["dask-ml"] + ["scikit-learn-intelex"] * (platform.machine() in ("x86_64", "AMD64"))
    packages += ["torch"] * ("torch" in arguments)
    packages += [f"cupy-cuda{CUDA}x"] * ("cupy" in arguments)
    session.install("-e", ".[test]", *packages)
    output = [] if "--quick" in arguments else ["--benchmark-json=bench/results/cpu.json"]
    session.run("pytest", "bench", "-v", *output, *session.posargs, env=UNPINNED_BLAS)


@nox.session
def gpu(session):
    """Test and time CuPy, JAX and PyTorch on CUDA. It fails if there is no GPU."""
    session.run("nvidia-smi", external=True)
    session.install("-e", f".[test,torch,cuda{CUDA}]", f"jax[cuda{CUDA}]")
    output = "--benchmark-json=bench/results/gpu.json"
    session.run("pytest", "--gpu", "tests", "bench", output, *session.posargs, env=UNPINNED_BLAS)


@nox.session
def report(session):
    """Redraw the tables and plots of docs/performance.md from bench/results."""
    session.install("matplotlib")
    session.run("python", "-m", "bench.report", *session.posargs)

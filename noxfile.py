"""Sessions for the tests, the checks and the benchmarks."""

import os
import platform

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_existing_virtualenvs = True

CUDA = os.environ.get("EIGENFIT_CUDA", "12")


@nox.session
def tests(session):
    session.install("-e", ".[test]")
    session.run("pytest", "-n", "auto", "--dist", "worksteal", *session.posargs)


@nox.session
def thorough(session):
    """What `tests` leaves out: PyTorch, the slow tests and the standard path."""
    session.install("-e", ".[test,torch]")
    pytest = ["pytest", "-n", "auto", "--dist", "worksteal", *session.posargs]
    session.run(*pytest)
    session.run(*pytest, "--rest")
    standard = ["--backend", "numpy", "-k", "numpy", "tests/core", "tests/models"]
    session.run(*pytest, *standard, env={"EIGENFIT_KERNELS": "standard"})


@nox.session
def lint(session):
    session.install("-e", ".[plot]", "mypy", "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session
def types(session):
    """A user's program, under both checkers."""
    session.install("-e", ".[jax,plot,torch]", "mypy", "pyright[nodejs]")
    session.run("mypy", "--config-file", "tests/types/mypy.ini", "tests/types/program.py")
    session.run("pyright", "--project", "tests/types", "--pythonpath", f"{session.bin}/python")


@nox.session
def oldest(session):
    """The tests on the oldest versions that pyproject.toml allows, which are Colab's."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    extras = project["optional-dependencies"]
    bounds = [*project["dependencies"], *extras["jax"], *extras["sklearn"], *extras["plot"]]
    bounds += extras["formula"]
    # Of the gigabyte of CUDA in its extra, CuPy on the host needs only the compiler.
    bounds += [bound.replace("[ctk]", "") for bound in extras["cuda12"]]
    bounds += ["nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12"]
    session.install("-e", ".[test]", *(bound.replace(">=", "==") for bound in bounds))
    some = "(everywhere or test_formula or test_frames or test_sklearn) and not jax"
    some += " or everywhere and (test_ols or test_pca or test_jax)"
    some += " or jax.md or test_sharded_rows or test_jax_composition and not (tree or torch)"
    tests = session.posargs or ["--backend", "numpy,jax,cupy", "-k", some]
    # Old libraries use what their own newer dependencies have deprecated.
    options = ["-n", "auto", "--dist", "worksteal", "-W", "ignore::DeprecationWarning"]
    # scikit-learn 1.6 cannot import its own checks without this.
    session.run("pytest", *options, *tests, env={"SCIPY_ARRAY_API": "1"})
    quick = ["--quick", "--dtype", "float32", "--max-order", "420"]
    session.run("python", "-m", "eigenfit", "bench", *quick, "--out", session.create_tmp())


@nox.session
def scanpy(session):
    """Test `eigenfit.scanpy`, apart because AnnData pins pandas; or run the steps named."""
    session.install("-e", ".[dask]", "pytest", "pytest-benchmark", "scanpy")
    if session.posargs:
        session.run("python", "-m", "bench.steps", *session.posargs)
    else:
        session.run("pytest", "-q", "tests/scanpy")
        session.run("pytest", "-q", "bench/test_cells.py", "--quick", "--benchmark-disable")


@nox.session
def arm(session):
    """The NEON kernels under qemu-user. The script says what it needs."""
    session.run(".ci/arm", *session.posargs, external=True)


@nox.session
def bench(session):
    """Race the peers on the CPU. Arguments name the steps: see bench/steps.py."""
    packages = ["dask-ml", "ikpls", "polars-ds", "pyfixest"]
    packages += ["scikit-learn-intelex"] * (platform.machine() in ("x86_64", "AMD64"))
    session.install("-e", ".[test,torch]", *packages)
    session.run("python", "-m", "bench.steps", *session.posargs or ["cpu"])


@nox.session
def gpu(session):
    """Test and time CuPy, PyTorch and JAX on CUDA, in steps. It fails if there is no GPU."""
    session.run("nvidia-smi", external=True)
    session.install("-e", f".[test,torch,cuda{CUDA}]", f"jax[cuda{CUDA}]")
    session.run("python", "-m", "bench.steps", *session.posargs or ["gpu"])


@nox.session
def report(session):
    """Redraw the tables and plots of docs/performance.md from bench/results."""
    session.install("-e", ".[plot]")
    session.run("python", "-m", "bench.report", *session.posargs)


@nox.session
def docs(session):
    """Build the manual in build/site. Any warning fails it."""
    session.install("-e", ".[docs]")
    session.run("mkdocs", "build", "--site-dir", "build/site")

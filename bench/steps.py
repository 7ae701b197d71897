"""Run the published checks in steps, each of which writes its own file in bench/results.

python -m bench.steps gpu             every step on a GPU, CuPy's first
python -m bench.steps gpu-cupy-tall   the steps whose names start so
python -m bench.steps                 list them
"""

import os
import subprocess
import sys

# Where these are set they hold OpenBLAS to old kernels, which would distort the timings.
PINS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
SCALING, TALL, TOP_K = (f"bench/test_{name}.py" for name in ("scaling", "tall", "top_k"))
OWN_STEPS = ("analyses", "calibration", "models", "shapes", "windows")
OTHERS = ("scaling", "cells", "traced")
# Compiling its kernels is most of a test's time on a GPU, and several workers share that out.
TESTS = ("--gpu", "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal")


def steps():
    """Each step's name, and its arguments for pytest if it is not the everyday suite."""
    for backend in ("cupy", "torch", "jax"):
        name = f"gpu-{backend}"
        on = ("--backend", backend)
        yield f"{name}-tests-core", ("tests", *TESTS, *on, "-m", "everywhere")
        yield f"{name}-tall", (TALL, TOP_K, "--gpu", *on)
        for dtype in ("float64", "float32"):
            yield f"{name}-scaling-{dtype}", (SCALING, "--gpu", *on, "--dtype", dtype)
        # Compiling for each shape would take JAX far longer.
        if backend != "jax":
            yield f"{name}-tests-rest", ("tests", *TESTS, *on, "-m", "not everywhere")
    yield "cpu-everyday", None
    apart = (f"--ignore=bench/test_{name}.py" for name in (*OTHERS, *OWN_STEPS))
    yield "cpu-races", ("bench", *apart, "--backend", "numpy,jax,torch")
    for name in OWN_STEPS:
        yield f"cpu-{name}", (f"bench/test_{name}.py",)
    yield "cpu-traced", ("bench/test_traced.py", "--backend", "jax,torch")
    yield "scanpy-cells", ("bench/test_cells.py",)
    yield "cpu-scaling-numpy", (SCALING,)
    # On a CPU their decompositions are LAPACK's too, so they skip those and the largest matrices.
    brief = "not 17524 and (not every_component or (4381 and low))"
    for backend in ("jax", "torch"):
        yield f"cpu-scaling-{backend}", (SCALING, "--backend", backend, "-k", brief)


def module_and_options(name, arguments):
    if arguments is None:
        return "bench.everyday", "--json", "bench/results/everyday/cpu.json"
    output = "--junitxml={}.xml" if "tests" in arguments else "--benchmark-json={}.json"
    return "pytest", *arguments, output.format(f"bench/results/{name}"), "-v"


def run(name, arguments):
    command = [sys.executable, "-m", *module_and_options(name, arguments)]
    environment = {key: value for key, value in os.environ.items() if key not in PINS}
    print(f"Step {name}", flush=True)
    return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    chosen = [step for step in steps() if step[0].startswith(tuple(sys.argv[1:]))]
    if not chosen:
        print(__doc__, *(name for name, _ in steps()), sep="\n")
        sys.exit(bool(sys.argv[1:]))
    failed = [name for name, arguments in chosen if run(name, arguments)]
    sys.exit(f"These steps failed: {', '.join(failed)}" if failed else 0)

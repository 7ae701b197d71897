"""The rules of docs/architecture.md."""

import ast
import importlib.util
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl

import eigenfit as ef
from eigenfit._engine.backend import HOST, PRIMITIVES

from .examples import regression
from .libraries import assert_close, need

SOURCE = Path(ef.__file__).parent
# What each part may import. Any other name is an adapter or a command, which may import them all.
PARTS = {
    "_engine": set(),
    "_core": {"_engine"},
    "_data": {"_engine"},
    "_models": {"_engine", "_core", "_data"},
}
CONFINED = {
    "jax": "_engine.backend",
    "torch": "_engine.backend",
    "cupy": "_engine.backend",
    "cupyx": "_engine.backend",
    "dask": "_engine.sources",
}


def modules():
    """The name of each, without the package's, and its text."""
    for path in SOURCE.rglob("*.py"):
        name = ".".join(path.relative_to(SOURCE).with_suffix("").parts)
        yield name, path.read_text(encoding="utf-8")


def imports(module, text):
    package = f"eigenfit.{module}".rpartition(".")[0]
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def forbidden_imports(module, text):
    part = module.partition(".")[0]
    for name in imports(module, text):
        root, inner, *_ = [*name.split("."), ""]
        if root == "eigenfit" and part in PARTS and inner not in {part, *PARTS[part]}:
            yield name
        if not module.startswith(CONFINED.get(root, "")):
            yield name


def test_each_part_imports_only_what_it_may():
    assert [(name, bad) for name, text in modules() for bad in forbidden_imports(name, text)] == []


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("_core.lstsq.solve", "from eigenfit._data import Problem"),
        ("_core.lstsq.solve", "from ... import _models"),
        ("_data.problem", "def late():\n    import eigenfit._core.summary"),
        ("_engine.fused", "import eigenfit"),
        ("_models.pca.fit", "from eigenfit import plot"),
        ("_engine.linalg.entries", "import jax.numpy"),
        ("plot._pca", "from torch import Tensor"),
    ],
)
def test_that_rule_can_fail(module, line):
    assert list(forbidden_imports(module, line))


def reads_x(text):
    """Whether it takes x from a block or from a source's data, by name or by position."""

    def is_block(node):
        return getattr(node, "id", None) == "block" or getattr(node, "attr", None) == "data"

    for node in ast.walk(ast.parse(text)):
        is_named = isinstance(node, ast.Attribute) and node.attr == "x" and is_block(node.value)
        is_indexed = isinstance(node, ast.Subscript) and getattr(node.value, "attr", "") == "data"
        if is_named or is_indexed:
            return True
    return False


def test_only_the_engine_reaches_into_a_block_for_x():
    assert all(map(reads_x, ["block.x", "rows.data.x", "x, y = rows.data[:2]"]))
    readers = [name for name, text in modules() if reads_x(text) and "_engine" not in name]
    assert readers == []


def names_in(text):
    for node in ast.walk(ast.parse(text)):
        yield getattr(node, "attr", None) or getattr(node, "id", None)


def test_the_core_never_asks_what_it_runs_on():
    questions = {"accelerator", "compiles", "device", "flushes_subnormals", "has_kernels", "HOST"}
    questions |= {"max_eigh_order", "memory", "symmetric_gram", "tiles", "widens_freely"}
    questions |= {"for_small_matrices", "relayed", "relays", "remote", "transfer"}
    core = {name: text for name, text in modules() if name.startswith("_core")}
    asked = {name: found for name, text in core.items() if (found := questions & {*names_in(text)})}
    assert core
    assert asked == {}


@pytest.mark.skipif(not HOST.has_kernels, reason="The standard pass makes more calls.")
@pytest.mark.parametrize("rows", [400, 20_000])
def test_the_easy_path_is_short(rows):
    script = (
        "import sys, numpy as np, eigenfit as ef; rng = np.random.default_rng(0);"
        f"x = rng.standard_normal(({rows}, 5)); y = x[:, 0] + rng.standard_normal({rows});"
        "ef.ols(x, y); calls = [];"
        "sys.setprofile(lambda f, kind, _: kind == 'call' and calls.append(f.f_code.co_filename));"
        "ef.ols(x, y); sys.setprofile(None); print(*calls, sep='\\n')"
    )
    # In a process of its own, since importing PyTorch's compiler or JAX adds a few calls.
    calls = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert 100 < len(calls) <= 350
    assert len({file for file in calls if Path(file).is_relative_to(SOURCE)}) <= 25


def test_no_two_classes_or_constants_share_a_name():
    source = "\n".join(dict(modules()).values())
    names = Counter(re.findall(r"^class (\w+)|^([A-Z][A-Z_]+) =", source, re.M))
    assert [name for name, times in names.items() if times > 1] == []


def test_a_backend_can_replace_every_primitive(rng, monkeypatch):
    called = set()

    def replacement(default):
        def run(*args, **kwargs):
            called.add(default.__name__)
            return NotImplemented if len(called) % 2 else default(*args, **kwargs)

        return run

    importlib.import_module("eigenfit._engine.primitives.sparse")
    table = {p.__name__: replacement(p.__wrapped__) for p in PRIMITIVES}
    x, y = regression(rng, 400, 60)
    expected = ef.ols(x, y)
    monkeypatch.setattr(type(HOST), "replacement", lambda _, name: table[name])
    assert_close(ef.ols(x * 1e200, y).predict(x * 1e200), expected.predict(x), 1e-10)
    ef.ols(np.c_[x, np.arange(400) == 0], x[:, 0], clusters=np.arange(400) % 9)
    ef.ols(x, y, absorb=[np.arange(400) % 9, np.arange(400) // 7])
    ef.ols(x[:, :3], y, by=np.arange(400) % 9)
    ef.pca(x, 2, solver="krylov")
    ef.pca_from_covariance(x.T @ x, 2, solver="krylov")
    ef.pca(x.T, 2)
    ef.pca(need("scipy.sparse").csr_array(x), 2, solver="krylov")
    with pytest.raises(ValueError, match="missing"):
        ef.pca(x * np.nan)
    assert called == set(table)


def test_types_reject_nonsense(tmp_path):
    lines = [
        "from eigenfit._engine.backend import HOST",
        "from eigenfit._engine.primitives.blocks import add_all",
        "from eigenfit._engine.primitives.residuals import residual_products",
        "from eigenfit._engine.sources import Source",
        "rows: Source",
        "HOST.cholesky(rows.data.x).mT",
        'HOST.cholesky("nonsense")',
        "HOST.cholesky(rows.data.x).mTT",
        "rows.reduce(residual_products, add_all)",
    ]
    (tmp_path / "probe.py").write_text("\n".join(lines), encoding="utf-8")
    options = ["--cache-dir", str(tmp_path), "--follow-imports", "silent"]
    report = need("mypy.api").run([*options, str(tmp_path / "probe.py")])[0]
    assert set(re.findall(r"probe.py:(\d+): error", report)) == {"7", "8", "9"}, report


def test_importing_and_fitting_load_no_optional_library():
    optional = {*CONFINED, "matplotlib", "sklearn", "pandas", "scipy", "narwhals", "tqdm", "pooch"}
    optional.add("formulaic")
    script = (
        "import sys, eigenfit as ef; ef.ols([1, 2, 4], [1, 2, 3]); ef.pca([[1, 2], [3, 5]]);"
        f"print(sorted({optional} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_concurrent_calls_agree_and_leave_global_state_alone(rng):
    x, y = regression(rng, 200_000, 20)

    def state():
        return (
            threadpoolctl.threadpool_info(),
            np.geterr(),
            np.random.get_bit_generator().state["state"]["pos"],
        )

    with threadpoolctl.threadpool_limits(2):
        before = state()
        with ThreadPoolExecutor(4) as pool:
            fits = list(pool.map(lambda _: ef.ols(x, y).coef, range(12)))
        assert state() == before
    assert all(np.allclose(coef, fits[0], 1e-13, 0) for coef in fits)


def test_no_private_part_of_another_library_is_imported_but_one():
    private = {
        name
        for module, text in modules()
        for name in imports(module, text)
        if not name.startswith("eigenfit") and re.search(r"\._[a-z]", name)
    }
    assert private == {"torch._dynamo.eval_frame.skip_code"}


@pytest.mark.slow
def test_a_change_to_that_one_breaks_no_call():
    need("torch")
    script = (
        "import torch, torch._dynamo.eval_frame as frames, eigenfit as ef; del frames.skip_code;"
        "x = torch.arange(3.0); slope = lambda x: ef.ols(x, 2 * x).coef.sum();"
        "print(float(slope(x)), float(torch.compile(slope, backend='eager')(x)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert_close([*map(float, printed.split())], [2, 2], 1e-6)

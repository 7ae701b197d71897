"""The examples in the docs and docstrings run, and print what the docs say they print."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import eigenfit as ef
from eigenfit import sklearn as estimators

from .libraries import jax_precision, need

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, request, tmp_path, monkeypatch, capsys):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    if re.search(r"^import .*\btorch\b", text, re.MULTILINE):
        need("torch")
    elif page.name.startswith("tutorial"):
        request.getfixturevalue("data_folder")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with jax_precision(False):
        for code, output in EXAMPLE.findall(text):
            exec(code, namespace)
            assert capsys.readouterr().out.split() == output.split()
    need("matplotlib.pyplot").close("all")


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(ef.__path__, "eigenfit.")]
    optional = (
        "_cuda",
        "_cupy",
        "_cupy_namespace",
        "_jax",
        "_jax_linalg",
        "_jax_loops",
        "_jax_mesh",
        "_torch",
        "_autograd",
        "_compile",
    )
    # These examples need the data, or AnnData, and are run where those are.
    optional += ("datasets", "scanpy")
    modules = [importlib.import_module(name) for name in names if not name.endswith(optional)]
    results = [doctest.testmod(module) for module in modules]
    need("matplotlib.pyplot").close("all")
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)


def test_docstrings_of_the_data_sets(data_folder):
    failed, attempted = doctest.testmod(ef.datasets)
    assert attempted > failed == 0


FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (ef, ef.plot, ef.datasets, ef.scanpy, estimators)
    for name in module.__all__
    if name.islower() or module is estimators
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_help_describes_each_parameter(name):
    text = inspect.getdoc(FUNCTIONS[name])
    listed = re.split(r"\n\n\w+\n---", text.partition("Parameters\n----------\n")[2])[0]
    heads = [line.partition(" : ")[0] for line in listed.splitlines() if line[:1] != " "]
    described = {word.lstrip("*") for head in heads for word in head.split(", ")}
    assert described == set(inspect.signature(FUNCTIONS[name]).parameters)
    outcome = "Attributes" if inspect.isclass(FUNCTIONS[name]) else "Returns"
    assert f"\n{outcome}\n" in text or name == "eigenfit.save"
    assert "\nExamples\n" in text


def test_every_public_method_says_what_it_does():
    kinds = [getattr(ef, name) for name in ef.__all__ if name.endswith(("Result", "Moments"))]
    members = {
        f"{k.__name__}.{n}": getattr(k, n, None) for k in kinds for n in dir(k) if n[0] != "_"
    }
    code = {name: m for name, m in members.items() if callable(m) or isinstance(m, property)}
    assert [name for name, member in code.items() if not inspect.getdoc(member)] == []
    for method in filter(callable, code.values()):
        for name in inspect.signature(method).parameters.keys() - {"self"}:
            assert re.search(rf"^\*?{name}\b", inspect.getdoc(method), re.MULTILINE), (method, name)

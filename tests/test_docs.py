"""The examples in the docs and docstrings run, and print what the docs say they print."""

import dataclasses
import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import eigenfit as ef

from .libraries import jax_precision, need

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, request, tmp_path, monkeypatch, capsys):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    if page.name.startswith("tutorial"):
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
    optional = ("_cuda", "_cupy", "_jax", "_torch")
    modules = [importlib.import_module(name) for name in names if not name.endswith(optional)]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    names = [*ef.__all__, *ef.plot.__all__, *ef.sklearn.__all__]
    names += [name for name in ef.datasets.__all__ if name.islower()]
    for kind in (ef.OLSResult, ef.PCAResult, ef.PCRResult, ef.Moments):
        methods = set(dir(kind)) - {field.name for field in dataclasses.fields(kind)}
        names += [name for name in methods if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"\b{name}\b", reference)] == []

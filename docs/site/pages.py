"""A MkDocs hook: a reference page for each public name, and the pages kept beside the README."""

from importlib import import_module
from pathlib import Path

from mkdocs.structure.files import File

import eigenfit

ROOT = Path(__file__).parents[2]


def _names(module, keep=lambda name: True):
    return [f"{module}.{name}" for name in import_module(module).__all__ if keep(name)]


SECTIONS = {
    "Functions": _names("eigenfit", str.islower),
    "Results": _names("eigenfit", lambda name: not name.islower()),
    "Plots": _names("eigenfit.plot"),
    "scikit-learn": _names("eigenfit.sklearn"),
    "scanpy": _names("eigenfit.scanpy"),
    "Data sets": _names("eigenfit.datasets", str.islower),
}


def _page(path):
    # `moments` and `Moments` would be one file where names ignore case.
    kind = "" if path.rpartition(".")[2].islower() else "-class"
    return f"reference/{path.removeprefix(eigenfit.__name__ + '.')}{kind}.md"


def on_config(config):
    sections = [
        {title: [{path.rpartition(".")[2]: _page(path)} for path in paths]}
        for title, paths in SECTIONS.items()
    ]
    config.nav.insert(-1, {"Reference": sections})


def on_files(files, config):
    for name in ("CONTRIBUTING.md", "CHANGELOG.md"):
        content = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=content))
    for paths in SECTIONS.values():
        for path in paths:
            module, _, name = path.rpartition(".")
            # Some functions share a name with their file, so each is asked for where it is defined.
            home = getattr(import_module(module), name).__module__
            # A class's many short members read better with their signatures as headings.
            options = {"separate_signature": name.islower()}
            options["merge_init_into_class"] = module.endswith("sklearn")
            content = f"::: {home}.{name}\n    options: {options}"
            files.append(File.generated(config, _page(path), content=content))

"""Three small analyses, with their numbers and pictures."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from . import covariance, datasets, ols, pca, pca_from_covariance
from ._engine.backend import LIBRARIES, backend_named


class Gallery:
    """Writes each picture to a folder, if Matplotlib is installed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.can_draw = find_spec("matplotlib") is not None

    def draw(self, name: str, *args: Any, **text: str) -> None:
        if not self.can_draw:
            return
        from matplotlib.figure import Figure

        from . import plot

        figure = Figure(figsize=(6, 4.2), layout="constrained")
        getattr(plot, name)(*args, ax=figure.subplots()).set(**text)
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{name}.png"
        figure.savefig(path, dpi=150)
        print(f"  wrote {path}")


def regression(backend: str, download: bool, gallery: Gallery) -> None:
    try:
        x, y = datasets.load_penguins(download=download)[:2]
        title = "Macaroni penguins"
        x_name = "heart rate"
        y_name = "VO2"
    except FileNotFoundError:
        x, y = datasets.load_crickets()
        title = "Crickets"
        x_name = "chirps per second"
        y_name = "temperature (°F)"
        print("The penguin file is not in EIGENFIT_DATA, so the crickets stand in. See --download.")
    fit = ols(x, y, backend=backend)
    print(f"{title}: {y_name} on {x_name}, {len(x)} measurements")
    print(f"  slope {float(fit.coef[0]):.15g}, intercept {float(fit.intercept):.14g}")
    print(f"  R² {float(fit.r2):.15g}")
    gallery.draw("fit", fit, x, y, title=title, xlabel=x_name, ylabel=y_name)
    gallery.draw("residuals", fit, x, y, title=title, xlabel=x_name, ylabel=f"residual {y_name}")


def expression(backend: str, download: bool, gallery: Gallery) -> None:
    try:
        table = datasets.load_spellman(download=download)
        title = "Spellman yeast genes"
    except FileNotFoundError:
        table = datasets.simulate_spellman()
        title = "Spellman-like matrix (simulated)"
    model = pca(table.expression, backend=backend)
    given = pca_from_covariance(covariance(table.expression, backend=backend), 10)
    n, p = table.expression.shape
    print(f"{title}: {n} times × {p} genes, rank {int(model.rank)}")
    for result, origin in ((model, "the data"), (given, f"its {p} × {p} covariance matrix")):
        share = np.sum(result.to("numpy").explained_variance_ratio[:10])
        print(f"  ten components explain {share:.15f} of the variance, from {origin}")
    gallery.draw("scree", model, title=title)


def crickets(backend: str, download: bool, gallery: Gallery) -> None:
    data = np.column_stack(datasets.load_crickets())
    model = pca(data, backend=backend).to("numpy")
    across, up = model.components[0]
    first, second = model.explained_variance
    print(f"Crickets: principal axes of {len(data)} measurements")
    print(f"  variances {first:.8f} and {second:.8f}")
    print(f"  first axis ({across:.8f}, {up:.8f}), slope {up / across:.6f}")
    names = {"xlabel": "chirps per second", "ylabel": "temperature (°F)"}
    gallery.draw("principal_axes", model, data, title="Crickets", **names)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] == ["bench"]:
        from ._bench import command

        command.main(arguments[1:])
        return
    epilog = "For the benchmarks, see python -m eigenfit bench --help."
    parser = argparse.ArgumentParser("python -m eigenfit", description=__doc__, epilog=epilog)
    parser.add_argument("--backend", default="numpy", metavar="NAME", help=", ".join(LIBRARIES))
    parser.add_argument("--download", action="store_true", help="fetch the penguin and gene files")
    parser.add_argument(
        "--out", type=Path, default="eigenfit-demo", metavar="DIR", help="folder for the pictures"
    )
    options = parser.parse_args(arguments)
    try:
        backend = backend_named(options.backend)
        backend.enable_float64()
        print(f"eigenfit on {backend.name}, with the {backend.kernels} kernels")
        gallery = Gallery(options.out)
        for analysis in (regression, expression, crickets):
            analysis(options.backend, options.download, gallery)
        if not gallery.can_draw:
            print("For the pictures too: pip install matplotlib")
    except (ImportError, OSError, ValueError) as error:
        hint = "\nIf the download failed, run without --download." if options.download else ""
        sys.exit(f"eigenfit: {error}{hint}")


if __name__ == "__main__":
    main()

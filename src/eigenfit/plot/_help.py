"""The plots share most of their parameters, so each is described once."""

from collections.abc import Callable
from typing import Any, TypeVar

from eigenfit._models.help import complete

Plot = TypeVar("Plot", bound=Callable[..., Any])

PARAMETERS = {
    "result": ("result of a regression", "From `ols` or `lm`, or where it applies a calibration."),
    "model": ("result with components", "From `pca`, or where it applies a calibration."),
    "x": ("array or frame", "The rows to draw, as the result's own methods take them."),
    "y": ("array or frame, optional", "Their responses. A fit from `lm` finds them in x."),
    "weights": ("array, optional", "Of those rows, if the fit had weights."),
    "response": ("str or int, optional", "Which to draw, if the fit has several."),
    "level": ("float or None", "The confidence level, or `None` to draw no limits."),
    "along": (
        "str or array, optional",
        "The variable to draw across. Predictors that are made from it, such as its square, follow "
        "it, and other numbers are held at their means.",
    ),
    "held_out": ("bool", "For a calibration's training rows: whether to use `cross_predict`."),
    "others": ("array or frame, optional", "Supplementary variables of the same samples."),
    "positions": ("array, optional", "A place for each variable, such as its wavelength."),
    "top": ("int", "How many to name."),
    "k": ("int", "How many axes to draw."),
    "log": ("bool, optional", "A logarithmic scale. By default, if the first dwarfs the rest."),
    "component": ("int", "Which to draw, counting from 0."),
    "components": ("pair of int", "Which to draw across and up, counting from 0."),
    "groups": ("labels or numbers, optional", "A colour for each sample."),
    "covariates": ("array or frame, optional", "Of those rows, if the model regressed some out."),
    "limits": ("OutlierLimits, optional", "From `outlier_limits`. By default the model's own."),
    "ax": ("matplotlib Axes, optional", "Where to draw. By default, in a new figure."),
}


CRICKETS = "x, y = ef.datasets.load_crickets()"
GENES = "x, y, _ = ef.datasets.simulate_spellman(n_genes=20)"


def described(data: str, arguments: str) -> Callable[[Plot], Plot]:
    """Add the parameters to a plot's docstring, and an example that draws the `data`."""

    def decorate(plot: Plot) -> Plot:
        code = ("import eigenfit as ef", data, f"ax = ef.plot.{plot.__name__}({arguments})")
        more = {"Returns": ["Axes", "    Those drawn on."], "Examples": [f">>> {c}" for c in code]}
        complete(plot, PARAMETERS, more)
        return plot

    return decorate

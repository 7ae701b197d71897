"""Docstrings for methods that share their parameters, so that each is described once."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

Glossary = Mapping[str, tuple[str, str]]

OF_METHODS: Glossary = {
    "x": ("array or frame", "Rows of the fitted variables. A frame's are matched by name."),
    "y": ("array or frame", "Their responses. A fit from `lm` finds them in x."),
    "scores": ("array, (..., n, k)", "As from `transform`."),
    "weights": ("array, optional", "The relative precision of each of these rows."),
    "by": ("labels, optional", "Each row's group, for a fit by groups, unless x has that column."),
    "absorb": ("labels, optional", "Each row's levels, for absorbed effects, unless x has them."),
    "covariates": ("array or frame, optional", "Of these rows, if the model regressed some out."),
    "groups": (
        "labels, optional",
        "Samples that share one count together. By default, the labels of `folds`, or else "
        "replicates.",
    ),
    "folds": ("int, labels or splitter, optional", "As in `pcr`, instead of the fit's own."),
    "others": ("array or frame, optional", "Further variables of the same samples."),
    "level": ("float", "The share that the limits should cover, such as 0.95."),
    "kind": ("str", '"prediction" for a new measurement, or "confidence" for the mean.'),
    "external": ("bool", "Whether to leave each row out of the estimate of its own scatter."),
    "whiten": ("bool", "Whether the scores have a variance of one."),
    "statistic": ("str", '"q" or "t2".'),
    "term": ("str, optional", "The one to list."),
    "type": ("int", "1, 2 or 3."),
    "hypothesis": ("str or array", "As for `OLSResult.test`."),
    "value": ("number or array, optional", "What a matrix's combinations are tested against."),
    "component": ("int", "Counting from 0."),
    "n": ("int", "How many to list."),
    "k": ("int", "How many components."),
    "variance": ("float, optional", "Instead of `k`, the share of the variance to keep."),
    "center": ("bool", "Whether to subtract each variable's mean."),
    "scale": ("bool", "Whether to divide each variable by its standard deviation."),
    "solver": ("str", '"auto", "eigh" or "krylov", as in `pca`.'),
    "intercept": ("bool", "Whether to fit a constant term."),
    "ridge": ("float", "The penalty, as in `ols`."),
}


def complete(
    function: Callable[..., Any], glossary: Glossary, more: Mapping[str, list[str]] | None = None
) -> None:
    """Add a section for the parameters of `function`, and any `more`, to its docstring."""
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    if not (text := inspect.getdoc(function)) or not names or "Parameters\n" in text:
        return
    lines = ["{} : {}\n    {}".format(name, *glossary[name]) for name in names]
    sections = {"Parameters": lines, **(more or {})}
    parts = ("\n".join([title, "-" * len(title), *body]) for title, body in sections.items())
    function.__doc__ = "\n\n".join([text, *parts])

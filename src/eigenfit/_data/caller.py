"""Warnings that point at the user's own line."""

import inspect
import warnings

# Frames of these packages can stand between that line and a warning.
OWN = ("eigenfit.", "torch._dynamo.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(OWN):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, category, stacklevel=level)

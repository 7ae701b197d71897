"""Saving and loading results."""

from .files import load, save

__all__ = ["load", "save"]

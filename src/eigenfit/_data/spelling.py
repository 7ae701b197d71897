"""Labels that are one name written in two ways, and so would silently be two levels."""

from collections.abc import Callable, Sequence
from typing import Any
from unicodedata import normalize

from .caller import warn

# Zero-width space, word joiner and byte order mark: copied text brings them, unseen.
INVISIBLE = dict.fromkeys((0x200B, 0x2060, 0xFEFF))


def _tidy(text: str) -> str:
    if not text.isascii():
        text = normalize("NFKC", text).translate(INVISIBLE)
    return " ".join(text.split())


def _two_alike(texts: list[str], form: Callable[[str], str]) -> tuple[str, str] | None:
    # Most columns are in that form already, which one look at all their text shows.
    if form(whole := "\0".join(texts)) == whole and "\0 " not in whole and " \0" not in whole:
        return None
    forms = [*map(form, texts)]
    if len(set(forms)) == len(forms):
        return None
    first = dict(zip(forms[::-1], texts[::-1], strict=True))
    return next((first[f], text) for f, text in zip(forms, texts, strict=True) if first[f] != text)


def check_spelling(labels: Sequence[Any], name: str) -> None:
    """For the distinct labels of a column that is not categorical."""
    texts = [label for label in labels if isinstance(label, str)]
    remedy = "If they really are two levels, make the column categorical."
    if pair := _two_alike(texts, _tidy):
        raise ValueError(
            f"{name} has both {pair[0]!a} and {pair[1]!a}, which differ only in spaces or in their "
            f"Unicode form. Give them one spelling, as str.strip() and str.normalize() do. {remedy}"
        )
    # Case can be the whole difference, as between the genotypes Aa and aa.
    if pair := _two_alike(texts, str.lower):
        warn(
            f"{name} has both {pair[0]!r} and {pair[1]!r}, which differ only in case and are kept "
            f"apart. If that is a slip, give them one spelling. {remedy}"
        )

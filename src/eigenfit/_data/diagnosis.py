"""Why a solve stopped: one more pass finds the value at fault and says where it is."""

from typing import Any

import numpy as np

from eigenfit._engine.backend import to_numpy
from eigenfit._engine.primitives.scans import find_faults, merge_faults
from eigenfit._engine.sources import Source

from .coordinates import row_named
from .frames import Labels

DROP_REMEDY = 'Pass missing="drop" to leave out those rows, or fill them in.'
RESPONSES_REMEDY = 'Pass missing="per_response" to fit each response on its own observed rows.'
GAPS_REMEDY = (
    'Fill the gaps with eigenfit.impute, or pass missing="drop" to leave out those samples.'
)
# Dropping is no remedy for gaps if it leaves less than this share of the samples.
FEW_COMPLETE = 0.5
FILL_REMEDY = "Remove those rows, or fill the gaps with eigenfit.impute."


def _in_member(member: list[int]) -> str:
    return f" of batch member {tuple(map(int, member))}" if member else ""


def _bad_value(
    source: Source, titles: tuple[Labels, str], on_nan: tuple[str, str], by_rows: bool, rows: Any
) -> ValueError | None:
    source = source.without_x()
    faults = source.widened().reduce(find_faults, merge_faults)
    counts = to_numpy(faults.counts)[..., 0, :]
    first_rows = to_numpy(faults.first_rows)[..., 0, :]
    labels, y_name = titles
    p = source.columns
    m = source.responses
    row, column = ("column", "row") if by_rows else ("row", "column")
    parts = (
        ("weights", slice(p + m, None), None),
        ("x", slice(0, p), labels.variables),
        (y_name, slice(p, p + m), labels.responses),
    )
    kinds = (
        ("missing (NaN)", None),
        ("infinite", "Remove or replace them; a logarithm of zero is a common cause."),
        ("negative", "A weight is a relative precision: pass zero or more."),
    )
    for name, columns, names in parts:
        for kind, (what, remedy) in enumerate(kinds[: 3 if name == "weights" else 2]):
            found = counts[kind][..., columns]
            if not found.any():
                continue
            place = tuple(np.argwhere(found)[0])
            *member, index = place
            where = ""
            if names is not None or name == "x" or found.shape[-1] > 1:
                where = f" in {column} {int(index) if names is None else names[index]!r}"
            others = found.sum() - found[place]
            return ValueError(
                f"{name}{_in_member(member)} has {found[place]} {what} "
                f"value{'s' * int(found[place] > 1)}{where}, the first in "
                f"{row_named(rows, int(first_rows[kind][..., columns][place]), row)}"
                f"{f', and {others} more elsewhere' if others else ''}. "
                + (remedy or on_nan[name == y_name])
            )
    return None


def _remedy_for_gaps(source: Source) -> str:
    tally = to_numpy(source.widened().read_with(drop_missing=True).sums(gram=False).tally)
    rows, complete, _ = tally[0].tolist()
    if complete >= FEW_COMPLETE * rows:
        return GAPS_REMEDY
    return (
        f'Only {complete} of {rows} samples are complete, so pass missing="impute" and k, or fill '
        "the gaps with eigenfit.impute."
    )


def diagnose(
    source: Source,
    titles: tuple[Labels, str],
    min_rows: int,
    on_nan: tuple[str, str],
    by_rows: bool,
    rows: Any,
) -> ValueError:
    if on_nan[0] == GAPS_REMEDY and not source.batch:
        on_nan = (_remedy_for_gaps(source), on_nan[1])
    if (error := _bad_value(source, titles, on_nan, by_rows, rows)) is not None:
        return error
    usable = to_numpy(source.widened().sums(gram=False).tally)[..., 0, 1]
    if usable.min() < min_rows:
        member = list(np.argwhere(usable < min_rows)[0])
        return ValueError(
            f"x{_in_member(member)} has too few samples: {usable[tuple(member)]} once those that "
            f"are missing or have zero weight are left out. Pass at least {min_rows}."
        )
    return out_of_range(source.backend.xp.finfo(source.dtype).bits)


def out_of_range(bits: int) -> ValueError:
    return ValueError(
        f"The answer (a variance or a coefficient) is too large or too small for float{bits} to "
        "hold. Rescale the data to other units; for pca, scale=True also works."
    )

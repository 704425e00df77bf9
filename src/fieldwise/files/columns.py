"""Match the columns that a file has to those that are asked for."""

from collections.abc import Sequence
from typing import NamedTuple

from fieldwise.encoding.tables import listed
from fieldwise.files.source import DataFileError
from fieldwise.kernels.rows import MAX_FIELDS


class Wanted(NamedTuple):
    """The columns to read."""

    names: Sequence[str]
    with_others: bool = False
    are_in_order: bool = False
    """Whether a file without a header, and with just as many columns, holds them in this order."""


def folded(name: str) -> str:
    """A name without what people change in passing: letter case and spacing."""
    return "_".join(name.casefold().split())


def matched(header: Sequence[str], wanted: Wanted, file: str, hint: str = "") -> dict[str, int]:
    """The position of each column to read, in the file's order, under its name as it is wanted.

    Columns without a name are the row numbers that pandas and R write, or follow a last separator.
    """
    if len(header) > MAX_FIELDS:
        raise DataFileError(f"{file} has {len(header):,} columns, and the limit is {MAX_FIELDS:,}")
    exact: dict[str, list[int]] = {}
    alike: dict[str, list[int]] = {}
    for position, name in enumerate(header):
        exact.setdefault(name, []).append(position)
        alike.setdefault(folded(name), []).append(position)
    found = {name: exact.get(name) or alike.get(folded(name), []) for name in wanted.names}
    if missing := [name for name in wanted.names if not found[name]]:
        raise DataFileError(
            f"{file} has no column {listed(missing)}; it has {listed(header)}{hint}"
        )
    if wanted.with_others:
        taken = {position for positions in found.values() for position in positions}
        found |= {name: places for name, places in exact.items() if name and places[0] not in taken}
    if repeated := [name for name, positions in found.items() if len(positions) > 1]:
        raise DataFileError(f"{file} has more than one column named {listed(repeated)}")
    positions = {name: places[0] for name, places in found.items()}
    return dict(sorted(positions.items(), key=lambda item: item[1]))

"""Read a table into memory, for work that needs all of its rows at once."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fieldwise.encoding.parts import Part
from fieldwise.encoding.roles import EncodingSettings
from fieldwise.files.columns import folded
from fieldwise.files.csv_typing import Expected, Typing, needed_by
from fieldwise.files.reader import Reader, Request
from fieldwise.files.scan import Scan
from fieldwise.files.source import DataFileError, Files, as_files, is_files
from fieldwise.progress import Progress


def is_path(data: Any) -> bool:
    """Whether `data` names files in a place where a string would be an id."""
    return isinstance(data, Files | os.PathLike)


def loaded(
    data: Any,
    ids: Sequence[str] = (),
    settings: EncodingSettings | None = None,
    parts: Sequence[Part] = (),
) -> Any:
    """`data`, or the table in the files that it names, which must have the columns `ids`.

    The columns of a model's `parts`, if they are there, are read as those need them. Other text
    loses the spaces around it.
    """
    if not is_files(data):
        return data
    files, settings = as_files(data), settings or EncodingSettings()
    if files.header is None:  # such tables go by their columns' names, even if all cells are text
        files = replace(files, header=True)
    request = Request(settings=replace(settings, categorical=(*settings.categorical, *ids)))
    with files.opened() as found:
        reader = Reader(found, files, request)
        if reader.is_sparse:
            raise DataFileError(f"{reader.name} is {reader.format} text, and not a table")
        expected = {name: one._replace(trim=True) for name, one in reader.typing.expected.items()}
        expected |= {part.column: needed_by(part) for part in reversed(parts)}
        reader.typing = Typing(files, expected, Expected("anything", trim=True))
        table = Scan(reader, Progress(), 1, math.inf).rows.data
    absent = {folded(name): name for name in expected if name not in table.column_names}
    return table.rename_columns([absent.get(folded(name), name) for name in table.column_names])

"""Read a table into memory, for work that needs all of its rows at once.

Read side tables from files. Settings name their columns as the model does: `key.column`."""

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fieldwise.encoding.column_encoders import ROLES, ColumnEncoder, EncodingSettings
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.files.formats import folded
from fieldwise.files.reader import Reader, ReadRequest
from fieldwise.files.scan import Scan
from fieldwise.files.source import DataFileError, Files, as_files, is_files
from fieldwise.files.type_inference import Expected, TypeInference, needed_by
from fieldwise.progress import Progress


def is_path(data: Any) -> bool:
    """Whether `data` names files in a place where a string would be an id."""
    return isinstance(data, Files | os.PathLike)


def load_table(
    data: Any,
    ids: Sequence[str] = (),
    settings: EncodingSettings | None = None,
    parts: Sequence[ColumnEncoder] = (),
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
    request = ReadRequest(settings=replace(settings, categorical=(*settings.categorical, *ids)))
    with files.open() as found:
        reader = Reader(found, files, request)
        if reader.is_sparse:
            raise DataFileError(f"{reader.name} is {reader.format} text, and not a table")
        expected = {
            name: one._replace(trim=True) for name, one in reader.type_inference.expected.items()
        }
        expected |= {part.column: needed_by(part) for part in reversed(parts)}
        reader.type_inference = TypeInference(files, expected, Expected("anything", trim=True))
        table = Scan(reader, Progress(), 1, math.inf).rows.data
    absent = {folded(name): name for name in expected if name not in table.column_names}
    return table.rename_columns([absent.get(folded(name), name) for name in table.column_names])


def restrict_to_main_table(settings: EncodingSettings, keys: Collection[str]) -> EncodingSettings:
    """The settings for reading the file that the side tables of `keys` join."""
    prefixes = tuple(f"{key}." for key in keys)
    roles: Any = {
        role: tuple(name for name in getattr(settings, role) if not name.startswith(prefixes))
        for role in ROLES
    }
    return replace(settings, **roles | {"categorical": (*roles["categorical"], *keys)})


def columns_of(key: str, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name.removeprefix(f"{key}.") for name in names if name.startswith(f"{key}."))


def load_side_tables(side_tables: Any, reading: EncodingSettings | Encoder) -> Any:
    """`side_tables` with tables in the place of files: for a new fit, or for a fitted encoder."""
    if not isinstance(side_tables, Mapping):
        return side_tables
    return {
        key: _table(data, _request(str(key), reading)) if is_files(data) else data
        for key, data in side_tables.items()
    }


def _request(key: str, reading: EncodingSettings | Encoder) -> ReadRequest:
    if isinstance(reading, EncodingSettings):
        roles: Any = {role: columns_of(key, getattr(reading, role)) for role in ROLES}
        return ReadRequest(settings=restrict_to_main_table(EncodingSettings(**roles), [key]))
    for side in reading.tables if isinstance(reading, JoinedEncoder) else []:
        if side.key == key:
            parts = [
                replace(part, column=part.column.removeprefix(f"{key}."))
                for part in side.encoder.column_encoders
            ]
            return ReadRequest(TableEncoder([side.ids, *parts]))
    raise ValueError(f"the model was fitted without a side table for {key!r}")


def _table(data: Any, request: ReadRequest) -> Any:
    files = as_files(data)
    with files.open() as found:
        reader = Reader(found, files, request)
        if reader.is_sparse:
            raise DataFileError(f"{reader.name} is {reader.format} text, and not a side table")
        return Scan(reader, Progress(), 1, math.inf).rows.data

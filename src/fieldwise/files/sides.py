"""Read side tables from files. Settings name their columns as the model does: `key.column`."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from fieldwise.encoding.joined_encoder import JoinedEncoder
from fieldwise.encoding.roles import ROLES, EncodingSettings
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.files.reader import Reader, Request
from fieldwise.files.scan import Scan
from fieldwise.files.source import DataFileError, as_files, is_files
from fieldwise.model.model import Encoder
from fieldwise.progress import Progress


def own_settings(settings: EncodingSettings, keys: Collection[str]) -> EncodingSettings:
    """The settings for reading the file that the side tables of `keys` join."""
    prefixes = tuple(f"{key}." for key in keys)
    roles: Any = {
        role: tuple(name for name in getattr(settings, role) if not name.startswith(prefixes))
        for role in ROLES
    }
    return replace(settings, **roles | {"categorical": (*roles["categorical"], *keys)})


def columns_of(key: str, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name.removeprefix(f"{key}.") for name in names if name.startswith(f"{key}."))


def loaded_sides(side_tables: Any, reading: EncodingSettings | Encoder) -> Any:
    """`side_tables` with tables in the place of files: for a new fit, or for a fitted encoder."""
    if not isinstance(side_tables, Mapping):
        return side_tables
    return {
        key: _table(data, _request(str(key), reading)) if is_files(data) else data
        for key, data in side_tables.items()
    }


def _request(key: str, reading: EncodingSettings | Encoder) -> Request:
    if isinstance(reading, EncodingSettings):
        roles: Any = {role: columns_of(key, getattr(reading, role)) for role in ROLES}
        return Request(settings=own_settings(EncodingSettings(**roles), [key]))
    for side in reading.tables if isinstance(reading, JoinedEncoder) else []:
        if side.key == key:
            parts = [
                replace(part, column=part.column.removeprefix(f"{key}."))
                for part in side.encoder.parts
            ]
            return Request(TableEncoder([side.ids, *parts]))
    raise ValueError(f"the model was fitted without a side table for {key!r}")


def _table(data: Any, request: Request) -> Any:
    files = as_files(data)
    with files.opened() as found:
        reader = Reader(found, files, request)
        if reader.is_sparse:
            raise DataFileError(f"{reader.name} is {reader.format} text, and not a side table")
        return Scan(reader, Progress(), 1, math.inf).rows.data

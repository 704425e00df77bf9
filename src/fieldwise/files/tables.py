"""Load whole tables into memory: side tables, and data whose rows are all needed at once.

Settings name a side table's columns as the model does: `key.column`.
"""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from fieldwise.encoding.column_encoders import ColumnEncoder
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.roles import ROLES, EncodingSettings
from fieldwise.encoding.side_tables import restrict_roles
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.files.formats import normalize_name
from fieldwise.files.reader import Reader, ReadRequest, open_reader
from fieldwise.files.scan import Scan
from fieldwise.files.source import DataFileError, Files, as_files, is_files
from fieldwise.files.type_inference import (
    ColumnKind,
    ColumnSpec,
    TypeInference,
    derive_fitted_specs,
)
from fieldwise.progress import Progress


def is_path(data: Any) -> bool:
    """Whether `data` names files, for an argument in which a plain string is an id."""
    return isinstance(data, Files | os.PathLike)


def load_table(
    data: Any,
    ids: Sequence[str] = (),
    settings: EncodingSettings | None = None,
    column_encoders: Sequence[ColumnEncoder] = (),
) -> Any:
    """Load the table that `data` names, which must have the columns `ids`. Other data is returned.

    The columns of fitted `column_encoders` are read as they were in training. Other text is
    trimmed.
    """
    if not is_files(data):
        return data
    files, settings = as_files(data), settings or EncodingSettings()
    if files.header is None:  # columns are found by name, even if all cells are text
        files = replace(files, header=True)
    request = ReadRequest(settings=replace(settings, categorical=(*settings.categorical, *ids)))
    with open_reader(files, request) as reader:
        declared = reader.type_inference.specs
        specs = {name: spec._replace(trim=True) for name, spec in declared.items()}
        specs |= derive_fitted_specs(column_encoders)
        reader.type_inference = TypeInference(files, specs, ColumnSpec(ColumnKind.ANY, trim=True))
        table = _read_whole(reader, "a table")
    # A header may differ from the model's names in letter case and spacing.
    absent = {normalize_name(name): name for name in specs if name not in table.column_names}
    names = [absent.get(normalize_name(name), name) for name in table.column_names]
    return table.rename_columns(names)


def load_side_tables(side_tables: Any, encoding: EncodingSettings | Encoder) -> Any:
    """Replace the files in `side_tables` by their tables.

    `encoding` is the settings of a new fit, or the encoder of a fitted model.
    """
    if not isinstance(side_tables, Mapping):
        return side_tables
    return {
        key: _load_side_table(as_files(data), str(key), encoding) if is_files(data) else data
        for key, data in side_tables.items()
    }


def restrict_to_main_table(settings: EncodingSettings, keys: Collection[str]) -> EncodingSettings:
    """Drop the columns of the side tables of `keys`, and declare those keys categorical."""
    prefixes = tuple(f"{key}." for key in keys)
    declared = [name for role in ROLES for name in getattr(settings, role)]
    main = restrict_roles(settings, [name for name in declared if not name.startswith(prefixes)])
    return replace(main, categorical=(*main.categorical, *keys))


def _load_side_table(files: Files, key: str, encoding: EncodingSettings | Encoder) -> pa.Table:
    with open_reader(files, _make_side_request(key, encoding)) as reader:
        return _read_whole(reader, "a side table")


def _make_side_request(key: str, encoding: EncodingSettings | Encoder) -> ReadRequest:
    """Ask for the side table's columns by their names in its file, which lack the prefix."""
    prefix = f"{key}."
    if isinstance(encoding, EncodingSettings):
        roles: Any = {
            role: tuple(
                name.removeprefix(prefix)
                for name in getattr(encoding, role)
                if name.startswith(prefix)
            )
            for role in ROLES
        }
        return ReadRequest(settings=restrict_to_main_table(EncodingSettings(**roles), [key]))
    for side in encoding.sides:
        if side.key == key and not side.is_history:
            encoders = [
                replace(encoder, column=encoder.column.removeprefix(prefix))
                for encoder in side.encoder.column_encoders
            ]
            return ReadRequest(TableEncoder([side.ids, *encoders]))
    raise ValueError(f"the model was fitted without a side table for {key!r}")


def _read_whole(reader: Reader, purpose: str) -> pa.Table:
    if reader.is_sparse:
        raise DataFileError(f"{reader.name} is {reader.format} text, and not {purpose}")
    return Scan(reader, Progress(), n_threads=1, memory=math.inf).rows.data

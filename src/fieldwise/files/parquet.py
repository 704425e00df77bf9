"""Read a Parquet file in batches."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from fieldwise.files.formats import (
    Batch,
    ColumnSelection,
    is_compressed,
    match_columns,
    open_stream,
)
from fieldwise.files.source import DataFile, DataFileError, Files

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_CELL_BYTES = 16
"""A high estimate for a number or an id in memory. The file's metadata has only encoded sizes."""


def read_parquet(file: DataFile, files: Files, selection: ColumnSelection) -> Iterator[Batch]:
    try:
        # Buffered, or a whole row group would be read at once.
        with (
            _open_seekable(file) as source,
            pq.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False) as reader,
        ):
            schema, n_rows = reader.schema_arrow, reader.metadata.num_rows
            header = ["" if _PANDAS_INDEX.fullmatch(name) else name for name in schema.names]
            positions = match_columns(header, selection, file.name)
            stored_names = {name: schema.names[position] for name, position in positions.items()}
            batch_rows = max(1, 2 * files.batch_bytes // (_CELL_BYTES * max(1, len(positions))))
            columns = list(dict.fromkeys(stored_names.values()))
            blocks = reader.iter_batches(batch_rows, columns=columns)
            first_row, n_bytes = 0, file.path.stat().st_size
            for block in blocks if n_rows else [schema.empty_table()]:
                table = pa.table({name: block[stored] for name, stored in stored_names.items()})
                locate = partial(_locate_row, file.name, first_row)
                yield Batch(table, locate, n_bytes * len(table) // max(1, n_rows))
                first_row += len(table)
    except (pa.ArrowException, OSError) as error:
        raise DataFileError(f"cannot read {file.name} as Parquet: {error}") from None


@contextmanager
def _open_seekable(file: DataFile) -> Iterator[Path | IO[bytes]]:
    """Yield the path, or a decompressed copy: Parquet's metadata is at the end of the file."""
    if not is_compressed(file.path):
        yield file.path
        return
    with tempfile.TemporaryFile(prefix="fieldwise-") as copy:
        with open_stream(file) as stream:
            shutil.copyfileobj(stream.content, copy, 1 << 20)
        yield copy


def _locate_row(file_name: str, first_row: int, row: int) -> str:
    return f"{file_name}, row {first_row + row + 1}"

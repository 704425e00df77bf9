"""Read a Parquet file in batches."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fieldwise.files.formats import Batch, Wanted, is_compressed, matched, open_stream
from fieldwise.files.source import DataFile, DataFileError, Files

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_CELL_BYTES = 16
"""A guess that errs high for numbers and ids: sizes in the file are those of packed cells."""


def read_parquet(file: DataFile, files: Files, wanted: Wanted) -> Iterator[Batch]:
    try:
        # Buffered, or a whole row group would be read at once.
        with (
            _seekable(file) as source,
            pq.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False) as reader,
        ):
            schema, n_rows = reader.schema_arrow, reader.metadata.num_rows
            header = ["" if _PANDAS_INDEX.fullmatch(name) else name for name in schema.names]
            positions = matched(header, wanted, file.name)
            stored = {name: schema.names[at] for name, at in positions.items()}
            size = max(1, 2 * files.batch_bytes // (_CELL_BYTES * max(1, len(stored))))
            blocks = reader.iter_batches(size, columns=list(dict.fromkeys(stored.values())))
            first_row, n_bytes = 0, file.path.stat().st_size
            for block in blocks if n_rows else [schema.empty_table()]:
                table = pa.table({name: block[source] for name, source in stored.items()})
                place = partial(_place, file.name, first_row)
                yield Batch(table, place, n_bytes * len(table) // max(1, n_rows))
                first_row += len(table)
    except (pa.ArrowException, OSError) as error:
        raise DataFileError(f"cannot read {file.name} as Parquet: {error}") from None


@contextmanager
def _seekable(file: DataFile) -> Iterator[Any]:
    """The path, or a decompressed copy: Parquet is read from its end."""
    if not is_compressed(file.path):
        yield file.path
        return
    with tempfile.TemporaryFile(prefix="fieldwise-") as copy:
        with open_stream(file) as stream:
            shutil.copyfileobj(stream.content, copy, 1 << 20)
        yield copy


def _place(name: str, first_row: int, row: int) -> str:
    return f"{name}, row {first_row + row + 1}"

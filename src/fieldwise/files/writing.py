"""Write CSV, Parquet, libsvm and libffm files. A file is replaced atomically."""

import lzma
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fieldwise.atomic import atomic_write
from fieldwise.encoding.tables import as_contiguous, is_list, is_text
from fieldwise.files.formats import COMPRESSIONS, get_format_suffix
from fieldwise.files.source import STANDARD_STREAM
from fieldwise.kernels.rows import Rows

# A spreadsheet runs a cell that starts like this as a formula, unless it is a plain number.
_FORMULA_START = r"^[=+\-@\t\r]"
_PLAIN_NUMBER = r"^[-+][\d.,]+([eE][-+]?\d+)?$"


@contextmanager
def open_output(path: Path) -> Iterator[Any]:
    """Open a binary stream: standard output for "-", or a file compressed as its suffix says."""
    if path == STANDARD_STREAM:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    suffix = path.suffix.lower()
    with (
        atomic_write(path) as draft,
        lzma.LZMAFile(draft, "w")
        if suffix == ".xz"
        else pa.output_stream(draft, compression=COMPRESSIONS.get(suffix)) as stream,
    ):
        yield stream


def write_tables(path: Path, tables: Iterable[pa.Table]) -> None:
    """Write one or more tables to one file: Parquet or TSV if the suffix says so, else CSV."""
    tables, suffix = iter(tables), get_format_suffix(path)
    first = next(tables)  # before the output is opened, so that an early error writes nothing
    with open_output(path) as stream:
        if suffix == ".parquet":
            import pyarrow.parquet as pq

            with pq.ParquetWriter(stream, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table.cast(first.schema))
            return
        separator = "\t" if suffix == ".tsv" else ","
        for number, table in enumerate(chain([first], tables)):
            stream.write(_format_csv(table, separator, with_header=number == 0))


def _format_csv(table: pa.Table, separator: str, with_header: bool) -> pa.Buffer:
    names = _escape_cells(pa.array(table.column_names)).to_pylist()
    table = pa.table([_escape_cells(as_contiguous(column)) for column in table.columns], names)
    are_plain = all(name.replace("_", "").isalnum() for name in names)
    options = pyarrow.csv.WriteOptions(
        include_header=with_header,
        delimiter=separator,
        quoting_header="none" if are_plain else "needed",
    )
    text = pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, text, options)
    return text.getvalue()


def _escape_cells(cells: pa.Array) -> pa.Array:
    """Join lists into text, and prefix "'" to text that would run as a formula (CSV injection)."""
    if is_list(cells.type):
        cells = pc.binary_join(cells.cast(pa.large_list(pa.string())), "|")
    if not is_text(cells.type):
        return cells
    is_formula = pc.and_not(
        pc.match_substring_regex(cells, _FORMULA_START),
        pc.match_substring_regex(cells, _PLAIN_NUMBER),
    )
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def format_sparse_text(labels: np.ndarray, rows: Rows, fields: np.ndarray | None) -> pa.Buffer:
    """Format libffm lines, given each feature's field, or else 1-based libsvm lines."""

    def as_text(numbers: np.ndarray) -> pa.Array:
        return pa.array(numbers).cast(pa.large_string())

    def as_scalar(characters: str) -> pa.Scalar:
        return pa.scalar(characters, pa.large_string())

    indices = [rows.features + 1] if fields is None else [fields[rows.features], rows.features]
    values = as_scalar("1") if rows.values is None else as_text(rows.values)
    entries = pc.binary_join_element_wise(*map(as_text, indices), values, as_scalar(":"))
    row_entries = pc.binary_join(
        pa.LargeListArray.from_arrays(rows.starts, entries), as_scalar(" ")
    )
    lines = pc.binary_join_element_wise(
        as_text(labels), as_scalar(" "), row_entries, as_scalar("\n"), as_scalar("")
    )
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]

"""Read a CSV file's cells as text.

Arrow splits the rows, since DuckDB's reader either refuses mixed line ends or, outside its strict
mode, drops cells without a word.
"""

import atexit
import csv
import io
import re
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import islice
from typing import Any
from weakref import WeakSet

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fieldwise.files.batch import Batch, shown
from fieldwise.files.cell_types import holds_byte
from fieldwise.files.columns import Wanted
from fieldwise.files.csv_layout import (
    MAX_ROW_BYTES,
    NOT_TEXT,
    TOO_LONG,
    Layout,
    is_blank,
    layout_of,
)
from fieldwise.files.source import DataFile, DataFileError, Files, option
from fieldwise.files.streams import opened

_UNDECODED = re.compile("[\udc80-\udcff]")
_HELD_BY_ARROW: WeakSet[Callable[[Any], str]] = WeakSet()
_MOST_SECONDS_AT_EXIT = 0.5
"""A reader that was left unfinished is never let go."""


@atexit.register
def _wait_for_arrow() -> None:
    """Its threads let go of a reader's callback late, which aborts a Python that is ending."""
    deadline = time.monotonic() + _MOST_SECONDS_AT_EXIT
    while _HELD_BY_ARROW and time.monotonic() < deadline:
        time.sleep(0.001)


def csv_batches(file: DataFile, files: Files, wanted: Wanted) -> Iterator[Batch]:
    """Tables of text columns, with null for an empty cell."""
    layout = layout_of(file, files, wanted)
    n_rows = n_blank = 0
    is_checked = False
    for table, n_file_bytes in _tables(file, files, layout):
        # Arrow lets a quote that is never closed swallow the rows after it.
        if not is_checked and any(holds_byte(column, b"\n\r") for column in table.columns):
            _check_rows(file, files, layout)
            is_checked = True
        if all(column.null_count for column in table.columns):
            filled = table.filter(reduce(pc.or_, map(pc.is_valid, table.columns)))
            table, n_blank = filled, n_blank + len(table) - len(filled)
        table = pa.table({name: table.column(at) for name, at in layout.positions.items()})
        place = partial(_place, file, files, layout, n_rows)
        yield Batch(table, place, n_file_bytes, separator=layout.separator)
        n_rows += len(table)
    if n_blank:
        warnings.warn(f"{file.name}: skipped {n_blank:,} rows of empty cells", stacklevel=2)


def _parsing(layout: Layout) -> pyarrow.csv.ParseOptions:
    def on_other_width(row: Any) -> str:
        return "skip" if is_blank(row.text.replace(layout.separator, "")) else "error"

    _HELD_BY_ARROW.add(on_other_width)
    return pyarrow.csv.ParseOptions(
        delimiter=layout.separator,
        quote_char=layout.quote or False,
        escape_char=layout.escape or False,
        newlines_in_values=True,
        invalid_row_handler=on_other_width,
    )


def _tables(file: DataFile, files: Files, layout: Layout) -> Iterator[tuple[pa.Table, int]]:
    names = list(map(str, range(layout.n_columns)))
    reading = pyarrow.csv.ReadOptions(
        column_names=names, block_size=MAX_ROW_BYTES, use_threads=False
    )
    converting = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), strings_can_be_null=True, null_values=[""]
    )
    with opened(file, files.encoding) as stream:
        stream.content.read(layout.n_bytes_before)
        pending, position = [], 0
        try:
            for block in pyarrow.csv.open_csv(
                stream.content, reading, _parsing(layout), converting
            ):
                pending.append(block)
                if len(pending) * MAX_ROW_BYTES >= files.batch_bytes:
                    n_file_bytes, position = stream.position() - position, stream.position()
                    yield pa.Table.from_batches(pending), n_file_bytes
                    pending = []
        except pa.ArrowInvalid as error:
            if _check_rows(file, files, layout):  # else Arrow only objects to having no rows
                raise DataFileError(f"cannot read {file.name}: {error}") from None
        empty = pa.schema(dict.fromkeys(names, pa.string()))
        yield pa.Table.from_batches(pending, empty), stream.position() - position


def _check_rows(file: DataFile, files: Files, layout: Layout) -> int:
    """Count the rows, or raise the first fault."""
    return sum(1 for _ in _row_lines(file, files, layout, strict=True))


def _place(file: DataFile, files: Files, layout: Layout, first_row: int, row: int) -> str:
    lines = _row_lines(file, files, layout, strict=False)
    return f"{file.name}, line {next(islice(lines, first_row + row, None))}"


def _row_lines(file: DataFile, files: Files, layout: Layout, strict: bool) -> Iterator[int]:
    """The line that each row starts on, which Arrow cannot tell."""
    line = layout.n_lines_before + 1

    def fault(problem: str) -> DataFileError:
        return DataFileError(f"{file.name}, line {line}: {problem}")

    def checked(text: str) -> str:
        if len(text) > MAX_ROW_BYTES or _UNDECODED.search(text):
            raise fault(TOO_LONG if len(text) > MAX_ROW_BYTES else NOT_TEXT)
        return text

    with opened(file, files.encoding) as stream:
        stream.content.read(layout.n_bytes_before)
        text = io.TextIOWrapper(stream.content, "utf-8", "surrogateescape", newline="")
        lines = iter(partial(text.readline, MAX_ROW_BYTES + 1), "")
        records = layout.records(map(checked, lines), strict)
        try:
            for cells in records:
                if len(cells) == layout.n_columns and any(cells):
                    yield line
                elif not is_blank("".join(cells)):
                    raise fault(
                        f"the row has {len(cells):,} cells, and the table {layout.n_columns:,} "
                        f"columns: {shown(layout.separator.join(cells))}"
                    )
                line = layout.n_lines_before + records.line_num + 1
        except csv.Error:
            raise fault(
                f"a quote is not closed at the end of its cell; if cells are never quoted, set "
                f"{option('quote')} to ''"
            ) from None

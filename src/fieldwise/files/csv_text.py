"""Read a CSV file's cells as text, after detecting its dialect and its header.

Arrow parses the rows, since DuckDB's reader either refuses mixed line ends or, outside its strict
mode, silently drops cells. DuckDB only sniffs a dialect that the column names do not settle.
Python's `csv` module is slow but counts lines, so it finds the header and locates errors.
"""

import atexit
import codecs
import csv
import io
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fieldwise.files.formats import (
    Batch,
    ColumnSelection,
    match_columns,
    normalize_name,
    open_stream,
    quote_text,
    read_head,
)
from fieldwise.files.source import DataFile, DataFileError, Files, format_option
from fieldwise.files.type_inference import has_any_byte

MAX_ROW_BYTES = 1 << 20

_HEAD_ROWS = 100
"""The header is looked for among this many rows."""
_SEPARATORS = ",\t;|"
_DEFAULT_NAME = re.compile(r"column\d+")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", re.IGNORECASE)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_NOT_UTF8 = (
    f"the text is not UTF-8: set {format_option('encoding')}, for example to cp1252 or utf-16"
)
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_BYTES:,} bytes, or a quote is not closed"

_CALLBACKS_HELD_BY_ARROW: WeakSet[Callable[[Any], str]] = WeakSet()
_MAX_SECONDS_AT_EXIT = 0.5
"""The wait needs a limit, since Arrow never releases the callback of an unfinished reader."""


class _Dialect(NamedTuple):
    separator: str
    quote: str
    escape: str | None = None
    """The character that escapes a quote within quotes. None if quotes are doubled."""

    def make_python_reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))
        return csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            strict=strict,
        )

    def make_arrow_options(self) -> pyarrow.csv.ParseOptions:
        def handle_ragged_row(row: Any) -> str:
            return "skip" if _is_blank(row.text.replace(self.separator, "")) else "error"

        _CALLBACKS_HELD_BY_ARROW.add(handle_ragged_row)
        return pyarrow.csv.ParseOptions(
            delimiter=self.separator,
            quote_char=self.quote or False,
            escape_char=self.escape or False,
            newlines_in_values=True,
            invalid_row_handler=handle_ragged_row,
        )


@atexit.register
def _wait_for_arrow() -> None:
    """Wait for Arrow's threads to release their callbacks: during shutdown, that aborts Python."""
    deadline = time.monotonic() + _MAX_SECONDS_AT_EXIT
    while _CALLBACKS_HELD_BY_ARROW and time.monotonic() < deadline:
        time.sleep(0.001)


class _CsvFile(NamedTuple):
    """A file whose dialect and header are known."""

    file: DataFile
    encoding: str
    dialect: _Dialect
    n_columns: int
    n_header_bytes: int
    """Everything before the first row counts: a byte-order mark and titles too."""
    n_header_lines: int


def read_csv(file: DataFile, files: Files, selection: ColumnSelection) -> Iterator[Batch]:
    """Yield batches of text columns, with null for an empty cell."""
    source, positions = _inspect_head(file, files, selection)
    n_rows = n_blank = 0
    is_validated = False
    for table, n_file_bytes in _parse_tables(source, files.batch_bytes):
        # Arrow lets a quote that is never closed swallow the rows after it.
        if not is_validated and any(has_any_byte(column, b"\n\r") for column in table.columns):
            _validate_rows(source)
            is_validated = True
        if all(column.null_count for column in table.columns):
            filled = table.filter(reduce(pc.or_, map(pc.is_valid, table.columns)))
            table, n_blank = filled, n_blank + len(table) - len(filled)
        table = pa.table({name: table.column(position) for name, position in positions.items()})
        locate = partial(_locate_row, source, n_rows)
        yield Batch(table, locate, n_file_bytes, separator=source.dialect.separator)
        n_rows += len(table)
    if n_blank:
        warnings.warn(f"{file.name}: skipped {n_blank:,} rows of empty cells", stacklevel=2)


def _inspect_head(
    file: DataFile, files: Files, selection: ColumnSelection
) -> tuple[_CsvFile, dict[str, int]]:
    """Detect the dialect and the header. Also return the positions of the selected columns."""
    lines, n_bom_bytes = _read_head_lines(file, files.encoding)
    dialect = _detect_dialect(lines, file, files, selection)
    reader = dialect.make_python_reader(lines)
    rows = [(reader.line_num, cells) for cells in reader if not _is_blank("".join(cells))]
    if not rows:
        raise DataFileError(f"{file.name} is empty")
    n_lines, header = _find_header(rows[:_HEAD_ROWS], selection, files.header)
    if _UNDECODED_BYTE.search("".join(header)):
        raise DataFileError(f"{file.name}, line {n_lines}: {_NOT_UTF8}")
    hint = ""
    if n_lines and _has_number(header):
        hint = ". If that is no header, the columns are 'column0', 'column1' and so on"
    elif len(header) == 1:
        hint = f". If those are several, set {format_option('separator')}"
    n_bytes = n_bom_bytes + len("".join(lines[:n_lines]).encode(errors="surrogateescape"))
    source = _CsvFile(file, files.encoding, dialect, len(header), n_bytes, n_lines)
    return source, match_columns(header, selection, file.name, hint)


def _read_head_lines(file: DataFile, encoding: str) -> tuple[list[str], int]:
    """Return the first lines, and the length of the byte-order mark before them."""
    head = read_head(file, 2 * MAX_ROW_BYTES, encoding)
    if 4 * head[:200].count(0) > len(head[:200]):  # UTF-16
        raise DataFileError(f"{file.name}, line 1: {_NOT_UTF8}")
    n_bom_bytes = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    text = head[n_bom_bytes:].decode(errors="surrogateescape")
    lines = list(islice(io.StringIO(text, newline=""), 3 * _HEAD_ROWS))
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_BYTES:
            raise DataFileError(f"{file.name}, line {number}: {_TOO_LONG}")
    if len(head) == 2 * MAX_ROW_BYTES:
        lines.pop()  # it may be truncated
    return lines, n_bom_bytes


def _detect_dialect(
    lines: list[str], file: DataFile, files: Files, selection: ColumnSelection
) -> _Dialect:
    """Prefer the separator that splits a line into the most selected names.

    The sniffer is the fallback, since a title or a bad row can mislead it.
    """

    def count_names(separator: str) -> int:
        rows = _Dialect(separator, files.quote).make_python_reader(lines)
        return max(
            (_rank_header(cells, selection)[0] for cells in rows if len(cells) > 1), default=0
        )

    counts = {separator: count_names(separator) for separator in _SEPARATORS}
    likeliest = max(counts, key=counts.__getitem__)
    separator = files.separator or (likeliest if counts[likeliest] else None)
    if separator and not any(f"\\{files.quote}" in line for line in lines):
        return _Dialect(separator, files.quote)
    return _sniff_dialect(lines, file, separator, files.quote)


def _sniff_dialect(lines: list[str], file: DataFile, separator: str | None, quote: str) -> _Dialect:
    """Ask DuckDB for the escape character and, unless it is known, the separator."""
    import duckdb  # slow to import, and needed for nothing else

    offline: Any = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    # Without ignore_errors, one short row would make the whole file a single column.
    search = "delim = $separator" if separator else "ignore_errors = true"
    query = (
        "SELECT Delimiter, Escape "
        f"FROM sniff_csv($path, quote = $quote, comment = '', all_varchar = true, {search})"
    )
    with tempfile.TemporaryDirectory(prefix="fieldwise-") as folder:
        sample = Path(folder, "sample.csv")
        text = "".join(line.rstrip("\r\n") + "\n" for line in lines if not _is_blank(line))
        sample.write_bytes(text.encode(errors="replace"))
        parameters = {"path": str(sample), "quote": quote}
        if separator:
            parameters["separator"] = separator
        try:
            with duckdb.connect(config=offline | {"threads": 1}) as database:
                [(separator, escape)] = database.execute(query, parameters).fetchall()
        except duckdb.Error:
            raise DataFileError(
                f"the first lines of {file.name} are not a table: check "
                f"{format_option('separator')}, {format_option('quote')} and "
                f"{format_option('format')}"
            ) from None
    return _Dialect(separator, quote, "\\" if escape == "\\" else None)


def _find_header(
    rows: list[tuple[int, list[str]]], selection: ColumnSelection, has_header: bool | None
) -> tuple[int, list[str]]:
    """Return the number of lines up to the header's end, and the column names.

    `rows` has each row's last line and its cells. The header is the row that ranks highest.
    """
    last_line, cells = max(rows, key=lambda row: _rank_header(row[1], selection))
    if has_header is None:
        has_header = (
            not all(map(_DEFAULT_NAME.fullmatch, selection.names))
            or _rank_header(cells, selection)[0] > 0
            or _is_header_like(cells, rows)
        )
    if has_header:
        return last_line, [cell.strip() for cell in cells]
    n_columns = len(rows[0][1])
    if selection.is_positional and len(selection.names) == n_columns:
        return 0, list(selection.names)  # such as a test file, which lacks the label's column
    return 0, [f"column{position}" for position in range(n_columns)]


def _rank_header(cells: list[str], selection: ColumnSelection) -> tuple[int, bool]:
    """Count the selected names among `cells`. Ties go to a row that is more than a title."""
    names = {normalize_name(cell) for cell in cells if cell.strip()}
    return len(names.intersection(map(normalize_name, selection.names))), len(names) > 1


def _is_header_like(cells: list[str], rows: list[tuple[int, list[str]]]) -> bool:
    """Whether there is no number in `cells`, and one in each of the other rows."""
    others = [row for _, row in rows if row is not cells and len(row) == len(cells)]
    return bool(others) and not _has_number(cells) and all(map(_has_number, others))


def _has_number(cells: list[str]) -> bool:
    return any(map(_NUMBER.fullmatch, cells))


def _is_blank(text: str) -> bool:
    return not text.strip(" \t\r\n\x1a")  # old Windows programs end a file with Ctrl-Z


def _parse_tables(source: _CsvFile, batch_bytes: int) -> Iterator[tuple[pa.Table, int]]:
    """Yield tables of all columns as text, each with the bytes that it took on disk."""
    names = list(map(str, range(source.n_columns)))
    types = dict.fromkeys(names, pa.string())
    read_options = pyarrow.csv.ReadOptions(
        column_names=names, block_size=MAX_ROW_BYTES, use_threads=False
    )
    convert_options = pyarrow.csv.ConvertOptions(
        column_types=types, strings_can_be_null=True, null_values=[""]
    )
    with open_stream(source.file, source.encoding) as stream:
        stream.content.read(source.n_header_bytes)
        blocks, position = [], 0
        try:
            for block in pyarrow.csv.open_csv(
                stream.content, read_options, source.dialect.make_arrow_options(), convert_options
            ):
                blocks.append(block)
                if len(blocks) * MAX_ROW_BYTES >= batch_bytes:
                    n_file_bytes, position = stream.tell() - position, stream.tell()
                    yield pa.Table.from_batches(blocks), n_file_bytes
                    blocks = []
        except pa.ArrowInvalid as error:
            if _validate_rows(source):  # else Arrow only objects to having no rows
                raise DataFileError(f"cannot read {source.file.name}: {error}") from None
        yield pa.Table.from_batches(blocks, pa.schema(types)), stream.tell() - position


def _validate_rows(source: _CsvFile) -> int:
    """Raise an error for the first malformed row, or return the number of rows."""
    return sum(1 for _ in _iter_line_numbers(source, strict=True))


def _locate_row(source: _CsvFile, first_row: int, row: int) -> str:
    line_numbers = _iter_line_numbers(source, strict=False)
    return f"{source.file.name}, line {next(islice(line_numbers, first_row + row, None))}"


def _iter_line_numbers(source: _CsvFile, strict: bool) -> Iterator[int]:
    """Yield the line that each row starts on, which Arrow cannot tell."""
    line_number = source.n_header_lines + 1

    def make_error(problem: str) -> DataFileError:
        return DataFileError(f"{source.file.name}, line {line_number}: {problem}")

    def check_line(line: str) -> str:
        if len(line) > MAX_ROW_BYTES or _UNDECODED_BYTE.search(line):
            raise make_error(_TOO_LONG if len(line) > MAX_ROW_BYTES else _NOT_UTF8)
        return line

    with open_stream(source.file, source.encoding) as stream:
        stream.content.read(source.n_header_bytes)
        text = io.TextIOWrapper(stream.content, "utf-8", "surrogateescape", newline="")
        lines = iter(partial(text.readline, MAX_ROW_BYTES + 1), "")
        reader = source.dialect.make_python_reader(map(check_line, lines), strict)
        try:
            for cells in reader:
                if len(cells) == source.n_columns and any(cells):
                    yield line_number
                elif not _is_blank("".join(cells)):
                    raise make_error(
                        f"the row has {len(cells):,} cells, and the table {source.n_columns:,} "
                        f"columns: {quote_text(source.dialect.separator.join(cells))}"
                    )
                line_number = source.n_header_lines + reader.line_num + 1
        except csv.Error:
            raise make_error(
                f"a quote is not closed at the end of its cell; if cells are never quoted, set "
                f"{format_option('quote')} to ''"
            ) from None

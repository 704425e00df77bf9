"""Read a CSV file's cells as text.

Arrow splits the rows, since DuckDB's reader either refuses mixed line ends or, outside its strict
mode, drops cells without a word.


Find a CSV file's separator, its header and where its rows begin."""

import atexit
import codecs
import csv
import io
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakSet

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fieldwise.files.formats import Batch, Wanted, folded, head_of, matched, open_stream, shown
from fieldwise.files.source import DataFile, DataFileError, Files, format_option
from fieldwise.files.type_inference import holds_byte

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


def read_csv(file: DataFile, files: Files, wanted: Wanted) -> Iterator[Batch]:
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


def _parsing(layout: "Layout") -> pyarrow.csv.ParseOptions:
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


def _tables(file: DataFile, files: Files, layout: "Layout") -> Iterator[tuple[pa.Table, int]]:
    names = list(map(str, range(layout.n_columns)))
    reading = pyarrow.csv.ReadOptions(
        column_names=names, block_size=MAX_ROW_BYTES, use_threads=False
    )
    converting = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), strings_can_be_null=True, null_values=[""]
    )
    with open_stream(file, files.encoding) as stream:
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


def _check_rows(file: DataFile, files: Files, layout: "Layout") -> int:
    """Count the rows, or raise the first fault."""
    return sum(1 for _ in _row_lines(file, files, layout, strict=True))


def _place(file: DataFile, files: Files, layout: "Layout", first_row: int, row: int) -> str:
    lines = _row_lines(file, files, layout, strict=False)
    return f"{file.name}, line {next(islice(lines, first_row + row, None))}"


def _row_lines(file: DataFile, files: Files, layout: "Layout", strict: bool) -> Iterator[int]:
    """The line that each row starts on, which Arrow cannot tell."""
    line = layout.n_lines_before + 1

    def fault(problem: str) -> DataFileError:
        return DataFileError(f"{file.name}, line {line}: {problem}")

    def checked(text: str) -> str:
        if len(text) > MAX_ROW_BYTES or _UNDECODED.search(text):
            raise fault(TOO_LONG if len(text) > MAX_ROW_BYTES else NOT_TEXT)
        return text

    with open_stream(file, files.encoding) as stream:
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
                f"{format_option('quote')} to ''"
            ) from None


MAX_ROW_BYTES = 1 << 20
NOT_TEXT = (
    f"the text is not UTF-8: set {format_option('encoding')}, for example to cp1252 or utf-16"
)
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_BYTES:,} bytes, or a quote is not closed"

_HEAD_ROWS = 100
_SEPARATORS = ",\t;|"
_UNNAMED = re.compile(r"column\d+")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    separator: str
    quote: str
    escape: str | None
    """What comes before a quote within quotes, if not another quote."""
    n_columns: int = 0
    positions: Any = None
    """Of the columns to read, by name."""
    n_bytes_before: int = 0
    n_lines_before: int = 0

    def records(self, lines: Any, strict: bool = False) -> Any:
        """Python's reader: slow, but it counts lines."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))
        return csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            strict=strict,
        )


def is_blank(text: str) -> bool:
    return not text.strip(" \t\r\n\x1a")  # old Windows programs end a file with Ctrl-Z


def layout_of(file: DataFile, files: Files, wanted: Wanted) -> Layout:
    head = head_of(file, 2 * MAX_ROW_BYTES, files.encoding)
    if 4 * head[:200].count(0) > len(head[:200]):  # UTF-16
        raise DataFileError(f"{file.name}, line 1: {NOT_TEXT}")
    n_mark_bytes = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    text = head[n_mark_bytes:].decode(errors="surrogateescape")
    lines = list(islice(io.StringIO(text, newline=""), 3 * _HEAD_ROWS))
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_BYTES:
            raise DataFileError(f"{file.name}, line {number}: {TOO_LONG}")
    if len(head) == 2 * MAX_ROW_BYTES:
        lines.pop()  # it may be cut short
    dialect = _dialect(lines, files, wanted, file)
    reader = dialect.records(lines)
    rows = [(reader.line_num, cells) for cells in reader if not is_blank("".join(cells))]
    if not rows:
        raise DataFileError(f"{file.name} is empty")
    n_lines, header = _header(rows[:_HEAD_ROWS], wanted, files.header)
    before = "".join(lines[:n_lines])
    if re.search("[\udc80-\udcff]", "".join(header)):
        raise DataFileError(f"{file.name}, line {n_lines}: {NOT_TEXT}")
    hint = ""
    if n_lines and _is_data(header):
        hint = ". If that is no header, the columns are 'column0', 'column1' and so on"
    elif len(header) == 1:
        hint = f". If those are several, set {format_option('separator')}"
    return Layout(
        dialect.separator,
        dialect.quote,
        dialect.escape,
        len(header),
        matched(header, wanted, file.name, hint),
        n_mark_bytes + len(before.encode(errors="surrogateescape")),
        n_lines,
    )


def _dialect(lines: list[str], files: Files, wanted: Wanted, file: DataFile) -> Layout:
    """A separator that lays wanted names bare is right; a title or a bad row can mislead DuckDB."""

    def n_names(separator: str) -> int:
        rows = Layout(separator, files.quote, None).records(lines)
        return max((_fitness(cells, wanted) for cells in rows if len(cells) > 1), default=(0,))[0]

    counts = {separator: n_names(separator) for separator in _SEPARATORS}
    likeliest = max(counts, key=counts.__getitem__)
    separator = files.separator or (likeliest if counts[likeliest] else None)
    if separator and not any(f"\\{files.quote}" in line for line in lines):
        return Layout(separator, files.quote, None)
    return _sniffed(lines, separator, files.quote, file)


def _sniffed(lines: list[str], separator: str | None, quote: str, file: DataFile) -> Layout:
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
        text = "".join(line.rstrip("\r\n") + "\n" for line in lines if not is_blank(line))
        sample.write_bytes(text.encode(errors="replace"))
        given = {"path": str(sample), "quote": quote, "separator": separator}
        try:
            with duckdb.connect(config=offline | {"threads": 1}) as database:
                parameters = {name: value for name, value in given.items() if value is not None}
                [(separator, escape)] = database.execute(query, parameters).fetchall()
        except duckdb.Error:
            raise DataFileError(
                f"the first lines of {file.name} are not a table: check {format_option('separator')}, "
                f"{format_option('quote')} and {format_option('format')}"
            ) from None
    return Layout(separator, quote, "\\" if escape == "\\" else None)


def _header(
    rows: list[tuple[int, list[str]]], wanted: Wanted, has_header: bool | None
) -> tuple[int, list[str]]:
    """The lines up to the header's end, and the names: those of the row with most wanted ones."""
    end, cells = max(rows, key=lambda row: _fitness(row[1], wanted))
    if has_header is None:
        asks_by_name = not all(map(_UNNAMED.fullmatch, wanted.names))
        has_header = _fitness(cells, wanted)[0] > 0 or _looks_like_header(cells, rows)
        has_header |= asks_by_name and bool(wanted.names)
    if has_header:
        return end, [cell.strip() for cell in cells]
    n_columns = len(rows[0][1])
    if wanted.are_in_order and len(wanted.names) == n_columns:
        return 0, list(wanted.names)  # such as a test file, which lacks the label's column
    return 0, [f"column{position}" for position in range(n_columns)]


def _fitness(cells: list[str], wanted: Wanted) -> tuple[int, bool]:
    """As a header: the wanted names among `cells`, and whether they are more than a title."""
    filled = {folded(cell) for cell in cells if cell.strip()}
    return len(filled.intersection(map(folded, wanted.names))), len(filled) > 1


def _is_data(cells: list[str]) -> bool:
    return any(map(_NUMBER.fullmatch, cells))


def _looks_like_header(cells: list[str], rows: list[tuple[int, list[str]]]) -> bool:
    """Whether there is no number in `cells`, and one in each of the other rows."""
    others = [row for _, row in rows if row is not cells and len(row) == len(cells)]
    return bool(others) and not _is_data(cells) and all(map(_is_data, others))

"""Find a CSV file's separator, its header and where its rows begin."""

import codecs
import csv
import io
import re
import tempfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fieldwise.files.columns import Wanted, folded, matched
from fieldwise.files.source import DataFile, DataFileError, Files, option
from fieldwise.files.streams import head_of

MAX_ROW_BYTES = 1 << 20
NOT_TEXT = f"the text is not UTF-8: set {option('encoding')}, for example to cp1252 or utf-16"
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
        hint = f". If those are several, set {option('separator')}"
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
                f"the first lines of {file.name} are not a table: check {option('separator')}, "
                f"{option('quote')} and {option('format')}"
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

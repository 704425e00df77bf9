"""Infer from all of a CSV column's cells whether it holds numbers, dates or text, and convert it.

A column starts with every allowed `CellFormat` as a candidate, and each batch eliminates those
that it does not fit. With none left, the column is text. No format fits a cell that it would
change, such as "007", or an id past 2^53 among decimals.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.column_encoders import (
    CategoricalEncoder,
    ColumnEncoder,
    NumericEncoder,
    Vocabulary,
)
from fieldwise.encoding.roles import EncodingSettings
from fieldwise.files.formats import Batch, quote_text
from fieldwise.files.source import DataFileError, Files, format_option
from fieldwise.kernels.threads import run_all

_EXACT_DIGITS = 15
"""Every integer of this many digits is exact as a float64."""
_SPACES = " \t\xa0\u202f"
_MISSING_WORDS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null"]
_MISSING_WORDS += ["None", r"\N"]
_MISSING = "|".join(word.replace("\\", r"\\") for word in _MISSING_WORDS)
_TIME = r"(?:[ T]\d\d?:\d\d(?::\d\d(?:\.\d{1,6})?)?)?"
_AMOUNT = r"[-−(]?[$€£¥]? ?\d+(?:,\d{3})*(?:[.,]\d+)? ?[-$€£¥%)]?"
"""An amount as a spreadsheet shows it. It stays text, since its symbols may differ in meaning."""


class ColumnKind(Enum):
    """The types that a column may be converted to."""

    TEXT = auto()
    IDS = auto()
    """Integers, but no floats."""
    NUMBERS = auto()
    DATES = auto()
    ANY = auto()
    """Numbers or dates."""


class ColumnSpec(NamedTuple):
    """What is known of a column before its cells are read."""

    kind: ColumnKind
    is_strict: bool = False
    """Whether a cell of another kind is an error, rather than a sign that the column is text."""
    trim: bool = False
    """Whether text loses the spaces around it."""
    padded_ids: pa.Array | None = None
    """A model's ids, if some have spaces around them: cells are then padded to match."""


def derive_declared_specs(settings: EncodingSettings) -> dict[str, ColumnSpec]:
    """Return the specs of the columns whose role the user declared."""
    numeric = [*settings.numeric, *settings.continuous]
    return (
        dict.fromkeys(settings.categorical, ColumnSpec(ColumnKind.IDS))
        | dict.fromkeys(settings.lists, ColumnSpec(ColumnKind.TEXT))
        | dict.fromkeys(numeric, ColumnSpec(ColumnKind.ANY, is_strict=True))
    )


def derive_fitted_specs(encoders: Sequence[ColumnEncoder]) -> dict[str, ColumnSpec]:
    """Return the specs that read columns as they were read in training.

    Of a column's several encoders, the first decides.
    """
    return {encoder.column: _derive_spec(encoder) for encoder in reversed(encoders)}


def _derive_spec(encoder: ColumnEncoder) -> ColumnSpec:
    if isinstance(encoder, NumericEncoder):
        kind = ColumnKind.DATES if encoder.takes_dates else ColumnKind.NUMBERS
        return ColumnSpec(kind, is_strict=True)
    if not isinstance(encoder, CategoricalEncoder) or encoder.is_list:
        return ColumnSpec(ColumnKind.TEXT)
    if not isinstance(encoder, Vocabulary):
        return ColumnSpec(ColumnKind.IDS)
    ids = encoder.ids
    if ids.type == pa.int64():
        return ColumnSpec(ColumnKind.NUMBERS, trim=True)
    if has_any_byte(ids, b" ") and not pc.all(pc.equal(_trim(ids), ids)).as_py():
        return ColumnSpec(ColumnKind.TEXT, padded_ids=ids)
    return ColumnSpec(ColumnKind.TEXT, trim=True)


class TypeInference:
    """The types of all columns of some CSV files. A column without a spec gets `default`."""

    def __init__(self, files: Files, specs: dict[str, ColumnSpec], default: ColumnSpec) -> None:
        self.files, self.specs, self.default = files, specs, default
        self.types: dict[str, ColumnType] = {}

    def narrow(self, batch: Batch, n_threads: int) -> None:
        """Eliminate the formats that `batch` does not fit. A strict column must keep one."""
        specs = {name: self.specs.get(name, self.default) for name in batch.data.column_names}
        for name, spec in specs.items():
            if name not in self.types:
                self.types[name] = ColumnType(name, list_formats(spec, self.files))
        run_all(lambda name: self.types[name].narrow(batch), specs, n_threads)
        for name, spec in specs.items():
            if spec.is_strict and (mismatch := self.types[name].mismatch):
                if spec.kind is not ColumnKind.DATES:
                    raise mismatch.make_error("is not a number")
                raise mismatch.make_error(
                    "is not a date; for other spellings than 2024-03-31, set "
                    f"{format_option('date_format')}"
                )

    def warn_of_suspicious_cells(self) -> None:
        """Warn of undeclared columns that a stray cell turned from numbers or dates into text."""
        for name, column in self.types.items():
            if column.mismatch and column.is_mismatch_suspicious and name not in self.specs:
                notice = column.mismatch.make_error(
                    "is no plain number or date, so the whole column is read as ids. If that is "
                    f"right, name it in {format_option('categorical')}"
                )
                warnings.warn(str(notice), stacklevel=2)

    def convert_column(self, batch: Batch, name: str) -> pa.ChunkedArray:
        """Convert a CSV column by the format that has fitted all batches so far."""
        cells = batch.data[name]
        if batch.separator is None:  # Parquet has types of its own
            return cells
        column = self.types[name]
        marks = self._find_decimal_marks() if len(column.candidates) > 1 else set()
        if cell_format := column.resolve(marks, batch.separator):
            return convert_cells(cells, cell_format)
        spec = self.specs.get(name, self.default)
        if (ids := spec.padded_ids) is not None:
            cells = cells.cast(ids.type)
            loose_matches = pc.index_in(_trim(cells), _trim(ids))
            return pc.coalesce(ids.take(pc.coalesce(pc.index_in(cells, ids), loose_matches)), cells)
        return _trim(cells) if spec.trim and has_any_byte(cells, b" \t\xa0") else cells

    def _find_decimal_marks(self) -> set[str]:
        """Return the decimal marks of the columns that are not ambiguous."""
        candidates = [list(column.candidates) for column in self.types.values()]
        return {mark for mark in ".," if [mark] in candidates}


class Cell(NamedTuple):
    """A cell that is kept for a later message."""

    text: str
    batch: Batch
    """Without its data, which can then be freed."""
    row: int
    column: str

    def make_error(self, problem: str) -> DataFileError:
        return self.batch.make_error(self.row, f"{quote_text(self.text)} {problem}", self.column)


@dataclass
class ColumnType:
    """The state of inference for one column."""

    name: str
    candidates: dict[str, CellFormat]
    """The formats that have fitted every cell so far, the likeliest first."""
    n_cells: int = 0
    mismatch: Cell | None = None
    """The cell that eliminated the last candidate."""
    is_mismatch_suspicious: bool = False
    """Whether nearly all cells before it did fit, and it is not a long or zero-padded id."""
    ambiguous_cell: Cell | None = None
    """A cell that the candidates read differently, to show if several remain."""

    def narrow(self, batch: Batch) -> None:
        cells = batch.data[self.name]
        if not self.candidates or cells.null_count == len(cells):
            return
        previous, joined = self.candidates, _join_cells(cells)
        self.candidates = {}
        for name, cell_format in previous.items():
            if _is_implied(name, self.candidates, cells) or _fits(cells, joined, cell_format):
                self.candidates[name] = cell_format
        is_tied = len(self.candidates) > 1 and "integer" not in self.candidates
        if is_tied and not self.ambiguous_cell:
            row = pc.index(pc.match_substring_regex(cells, r"\d[-.,/]\d"), True).as_py()
            self.ambiguous_cell = self._keep_cell(batch, row) if row >= 0 else None
        if not self.candidates:
            self._record_mismatch(batch, list(previous.values()))
        self.n_cells += len(cells) - cells.null_count

    def resolve(self, marks: set[str], separator: str) -> CellFormat | None:
        """Return the format to convert by, or None for text.

        `marks`, the decimal marks of the other columns, break a tie between "." and ",".
        """
        names, cell = list(self.candidates), self.ambiguous_cell
        if names[:2] == [".", ","] and cell:
            if len(marks) == 1:
                return self.candidates[next(iter(marks))]
            if separator == ";" or (separator != "," and "," in cell.text):
                raise cell.make_error(f"is ambiguous: set {format_option('decimal')} to '.' or ','")
        if names[:2] == ["day first", "month first"] and cell:
            raise cell.make_error(
                f"is ambiguous: set {format_option('date_format')}, such as %d/%m/%Y"
            )
        return self.candidates[names[0]] if names else None

    def _keep_cell(self, batch: Batch, row: int) -> Cell:
        return Cell(batch.data[self.name][row].as_py(), replace(batch, data=None), row, self.name)

    def _record_mismatch(self, batch: Batch, formats: list[CellFormat]) -> None:
        """Find the cell at which the formats that fitted most cells of a sample failed."""
        cells = batch.data[self.name].combine_chunks()
        sample = cells.drop_null()[:200]
        counts = [_count_matches(sample, cell_format.pattern) for cell_format in formats]
        n_fitting = max(counts)
        likeliest = [formats[at] for at, count in enumerate(counts) if count == n_fitting]
        if n_fitting == 0:
            likeliest = likeliest[:1]
        row = max(_find_first_mismatch(cells, cell_format) for cell_format in likeliest)
        self.mismatch = self._keep_cell(batch, row)
        did_most_fit = self.n_cells > len(sample) or max(
            n_fitting, _count_matches(sample, _AMOUNT)
        ) >= 0.9 * len(sample)
        self.is_mismatch_suspicious = did_most_fit and not self.mismatch.text.strip().isdigit()


class CellFormat(NamedTuple):
    """One way to write numbers or dates."""

    pattern: str
    convert: Callable[[pa.Array], pa.Array]
    """Converts trimmed cells that match `pattern`."""
    may_fail: bool = True
    """Whether `convert` may raise `ArrowInvalid`, as for the 30th of February."""


def _make_float_format(mark: str, thousands: str, digits: str) -> CellFormat:
    """Floats with the decimal `mark`. `digits` is the pattern of an ungrouped integer part."""
    grouping = f"[{thousands}' \xa0\u202f]"
    integer = rf"(?:{digits}|[1-9]\d{{0,2}}(?:{grouping}\d{{3}}){{1,4}})"
    exponent = r"(?:[eE][-+]?\d{1,3})?"
    pattern = rf"[-+]?(?:(?:{integer}(?:[{mark}]\d*)?|[{mark}]\d+){exponent}|(?i:inf|infinity))"

    def convert(cells: pa.Array) -> pa.Array:
        if has_any_byte(cells, f"{thousands}'{_SPACES}".encode()):
            cells = pc.replace_substring_regex(cells, grouping, "")
        return (cells if mark == "." else pc.replace_substring(cells, mark, ".")).cast(pa.float64())

    return CellFormat(pattern, convert, may_fail=False)


def _make_number_formats(digits: str) -> dict[str, CellFormat]:
    return {
        "integer": CellFormat(r"-?(?:0|[1-9]\d{0,18})", lambda cells: cells.cast(pa.int64())),
        ".": _make_float_format(".", ",", digits),
        ",": _make_float_format(",", ".", digits),
    }


def _make_date_format(pattern: str, to_iso: str = "", zone: str | None = None) -> CellFormat:
    """Dates with an optional time. `to_iso` reorders the groups of `pattern` as ISO 8601 does."""

    def convert(cells: pa.Array) -> pa.Array:
        if to_iso:
            cells = pc.replace_substring_regex(cells, f"^{pattern}", to_iso, max_replacements=1)
            for _ in range(2):  # pad single digits; twice, since adjacent matches overlap
                cells = pc.replace_substring_regex(cells, r"([- ])(\d(?:\D|$))", r"\10\2")
        return cells.cast(pa.timestamp("us", zone))

    return CellFormat(pattern + _TIME + (r"(?:Z|[-+]\d\d(?::?\d\d)?)" if zone else ""), convert)


_LOSSLESS_NUMBERS = _make_number_formats(rf"0|[1-9]\d{{0,{_EXACT_DIGITS - 1}}}")
_ALL_NUMBERS = _make_number_formats(r"\d+")
_DATES = {
    "ISO": _make_date_format(r"\d{4}-\d\d-\d\d"),
    "ISO with zone": _make_date_format(r"\d{4}-\d\d-\d\d", zone="UTC"),
    "year first": _make_date_format(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", r"\1-\2-\3"),
    "day first": _make_date_format(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})", r"\3-\2-\1"),
    "month first": _make_date_format(r"(\d\d?)[-/](\d\d?)[-/](\d{4})", r"\3-\1-\2"),
    "month by name": CellFormat(
        r"\d\d? [A-Z][a-z][a-z] \d{4}", partial(pc.strptime, format="%d %b %Y", unit="us")
    ),
}


def list_formats(spec: ColumnSpec, files: Files) -> dict[str, CellFormat]:
    """List a column's candidates, likeliest first. In a strict column, "007" is a number."""
    numbers = {
        name: cell_format
        for name, cell_format in (_ALL_NUMBERS if spec.is_strict else _LOSSLESS_NUMBERS).items()
        if name == "integer" or files.decimal in (None, name)
    }
    dates = _DATES
    if files.date_format:
        parse = partial(pc.strptime, format=files.date_format, unit="us")
        dates = {"date_format": CellFormat("[^\0]*", parse), **_DATES}
    return {
        ColumnKind.TEXT: {},
        ColumnKind.IDS: {"integer": numbers["integer"]},
        ColumnKind.NUMBERS: numbers,
        ColumnKind.DATES: dates,
        ColumnKind.ANY: numbers | dates,
    }[spec.kind]


def convert_cells(cells: pa.ChunkedArray, cell_format: CellFormat) -> pa.ChunkedArray:
    """Trim the cells, turn the words for a missing value into null, and convert the rest."""
    spaces = _SPACES.encode()
    if has_any_byte(cells, spaces):
        cells = _trim(cells)
    if has_any_byte(cells, b"Nn" + spaces) or pc.min(pc.binary_length(cells)).as_py() == 0:
        cells = pc.if_else(pc.is_in(cells, pa.array(_MISSING_WORDS)), None, cells)
    return cell_format.convert(cells)


def has_any_byte(cells: pa.Array | pa.ChunkedArray, candidates: bytes) -> bool:
    """Search the raw buffers: a fast filter that spares most columns a pass over each cell."""
    texts = [bytes(chunk.buffers()[2] or b"") for chunk in pa.chunked_array(cells).chunks]
    return any(byte in text for text in texts for byte in candidates)


def _trim(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_trim(cells, _SPACES)


def _join_cells(cells: pa.ChunkedArray) -> pa.Array:
    """Join the cells with NUL: one match on all is several times as fast as one on each."""
    present = cells.drop_null()
    present = present.combine_chunks() if isinstance(present, pa.ChunkedArray) else present
    return pc.binary_join(pa.ListArray.from_arrays([0, len(present)], present), "\0")


def _make_cell_pattern(pattern: str) -> str:
    return f"[{_SPACES}]*(?:{pattern}|{_MISSING})[{_SPACES}]*"


def _is_implied(name: str, fitting: dict[str, CellFormat], cells: pa.ChunkedArray) -> bool:
    """Whether a format needs no test, since it accepts all that one of the `fitting` ones does."""
    if name in _ALL_NUMBERS and "integer" in fitting:
        return pc.max(pc.binary_length(cells)).as_py() <= _EXACT_DIGITS
    return name == "year first" and "ISO" in fitting


def _fits(cells: pa.ChunkedArray, joined: pa.Array, cell_format: CellFormat) -> bool:
    cell = _make_cell_pattern(cell_format.pattern)
    if not pc.match_substring_regex(joined, f"^{cell}(?:\\x00{cell})*$")[0].as_py():
        return False
    try:
        if cell_format.may_fail or has_any_byte(cells, b"\0"):  # a cell with NUL matched as two
            convert_cells(cells, cell_format)
    except pa.ArrowInvalid:
        return False
    return True


def _count_matches(cells: pa.Array, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(cells, f"^{_make_cell_pattern(pattern)}$")).as_py() or 0


def _find_first_mismatch(cells: pa.Array, cell_format: CellFormat) -> int:
    """Find the longest prefix that fits. The search gallops, since text fails early."""
    good, bad = 0, len(cells)
    while bad - good > 1:
        middle = min((good + bad) // 2, 2 * good + 1)
        if _fits(cells[:middle], _join_cells(cells[:middle]), cell_format):
            good = middle
        else:
            bad = middle
    return good

"""Decide from all of a CSV column's cells whether it holds numbers, dates or text.

A column starts with every *spelling* open, and each batch rules out those that it does not fit.
No spelling fits a cell that it would change, such as "007" or an id past 2^53 among decimals.


Turn CSV text into numbers and dates: as the cells suggest, or as a model needs them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.column_encoders import (
    CategoricalEncoder,
    ColumnEncoder,
    EncodingSettings,
    NumericEncoder,
    Vocabulary,
)
from fieldwise.files.formats import Batch, shown
from fieldwise.files.source import DataFileError, Files, format_option
from fieldwise.kernels.threads import run_all

_MISSING_WORDS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null"]
_MISSING_WORDS += ["None", r"\N"]
_EXACT_DIGITS = 15
_SPACES = " \t\xa0\u202f"
_MISSING = "|".join(word.replace("\\", r"\\") for word in _MISSING_WORDS)
_TIME = r"(?:[ T]\d\d?:\d\d(?::\d\d(?:\.\d{1,6})?)?)?"


class Spelling(NamedTuple):
    pattern: str
    convert: Callable[[pa.Array], pa.Array]
    """Takes trimmed cells that match."""
    may_fail: bool = True
    """Whether `convert` may raise `ArrowInvalid`, as for the 30th of February."""


def _real(mark: str, group: str, digits: str = rf"0|[1-9]\d{{0,{_EXACT_DIGITS - 1}}}") -> Spelling:
    groups = f"[{group}'{_SPACES[0]}{_SPACES[2:]}]"
    whole = rf"(?:{digits}|[1-9]\d{{0,2}}(?:{groups}\d{{3}}){{1,4}})"
    power = r"(?:[eE][-+]?\d{1,3})?"
    pattern = rf"[-+]?(?:(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+){power}|(?i:inf|infinity))"

    def convert(cells: pa.Array) -> pa.Array:
        if holds_byte(cells, f"{group}'{_SPACES}".encode()):
            cells = pc.replace_substring_regex(cells, groups, "")
        return (cells if mark == "." else pc.replace_substring(cells, mark, ".")).cast(pa.float64())

    return Spelling(pattern, convert, may_fail=False)


def _date(pattern: str, as_iso: str, zone: str | None = None) -> Spelling:
    def convert(cells: pa.Array) -> pa.Array:
        if as_iso:
            cells = pc.replace_substring_regex(cells, f"^{pattern}", as_iso, max_replacements=1)
            for _ in range(2):  # neighbouring matches overlap
                cells = pc.replace_substring_regex(cells, r"([- ])(\d(?:\D|$))", r"\10\2")
        return cells.cast(pa.timestamp("us", zone))

    return Spelling(pattern + _TIME + (r"(?:Z|[-+]\d\d(?::?\d\d)?)" if zone else ""), convert)


_NUMBERS = {
    "integer": Spelling(r"-?(?:0|[1-9]\d{0,18})", lambda cells: cells.cast(pa.int64())),
    ".": _real(".", ","),
    ",": _real(",", "."),
}
_ANY_NUMBERS = _NUMBERS | {".": _real(".", ",", r"\d+"), ",": _real(",", ".", r"\d+")}
_DATES = {
    "ISO": _date(r"\d{4}-\d\d-\d\d", ""),
    "ISO with zone": _date(r"\d{4}-\d\d-\d\d", "", "UTC"),
    "year first": _date(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", r"\1-\2-\3"),
    "day first": _date(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})", r"\3-\2-\1"),
    "month first": _date(r"(\d\d?)[-/](\d\d?)[-/](\d{4})", r"\3-\1-\2"),
    "month by name": Spelling(
        r"\d\d? [A-Z][a-z][a-z] \d{4}", partial(pc.strptime, format="%d %b %Y", unit="us")
    ),
}


_AMOUNT = r"[-−(]?[$€£¥]? ?\d+(?:,\d{3})*(?:[.,]\d+)? ?[-$€£¥%)]?"
"""A number as a spreadsheet shows it. It is not read as one: its signs may differ in meaning."""


def spellings(files: Files, kind: str, is_certain: bool) -> dict[str, Spelling]:
    """Those that "text", "ids", "numbers", "dates" or "anything" may have, the likeliest first.

    Where the kind is certain, "007" is a number.
    """
    numbers = {
        name: spelling
        for name, spelling in (_ANY_NUMBERS if is_certain else _NUMBERS).items()
        if name == "integer" or (kind != "ids" and files.decimal in (None, name))
    }
    dates = _DATES
    if files.date_format:
        parse = partial(pc.strptime, format=files.date_format, unit="us")
        dates = {"given": Spelling("[^\0]*", parse), **_DATES}
    return {"text": {}, "dates": dates, "anything": numbers | dates}.get(kind, numbers)


class Cell(NamedTuple):
    text: str
    located: Callable[[str], DataFileError]

    def error(self, problem: str) -> DataFileError:
        return self.located(f"{shown(self.text)} {problem}")


@dataclass
class ColumnType:
    name: str
    open: dict[str, Spelling]
    n_cells: int = 0
    misfit: Cell | None = None
    """The cell that ruled out the last spelling."""
    is_misfit_odd: bool = False
    """Whether nearly all cells until then did fit, and it is no long or zero-padded id."""
    example: Cell | None = None
    """A cell that is no plain integer, to show if spellings tie."""

    def narrow(self, batch: Batch) -> None:
        cells = batch.data[self.name]
        if not self.open or cells.null_count == len(cells):
            return
        before, joined = self.open, _joined(cells)
        self.open = {}
        for name, spelling in before.items():
            if _is_implied(name, self.open, cells) or _fits(cells, joined, spelling):
                self.open[name] = spelling
        if len(self.open) > 1 and "integer" not in self.open and not self.example:
            row = pc.index(pc.match_substring_regex(cells, r"\d[-.,/]\d"), True).as_py()
            self.example = self._cell(batch, row) if row >= 0 else None
        if not self.open:
            self._find_misfit(batch, before)
        self.n_cells += len(cells) - cells.null_count

    def _cell(self, batch: Batch, row: int) -> Cell:
        text = batch.data[self.name][row].as_py()
        return Cell(text, partial(Batch.error, replace(batch, data=None), row, column=self.name))

    def _find_misfit(self, batch: Batch, spellings: dict[str, Spelling]) -> None:
        cells = batch.data[self.name].combine_chunks()
        sample = cells.drop_null()[:200]
        fitting = {one: _n_matches(sample, one.pattern) for one in spellings.values()}
        likeliest = [one for one, count in fitting.items() if count == max(fitting.values())]
        if max(fitting.values()) == 0:
            likeliest = likeliest[:1]
        self.misfit = self._cell(batch, max(_first_misfit(cells, one) for one in likeliest))
        were_usual = self.n_cells > len(sample) or fitting[likeliest[0]] >= 0.9 * len(sample)
        were_usual |= _n_matches(sample, _AMOUNT) >= 0.9 * len(sample)
        self.is_misfit_odd = were_usual and not self.misfit.text.strip().isdigit()

    def settled(self, marks: set[str], separator: str) -> Spelling | None:
        """The spelling to read by, or None for text. `marks` are other columns' decimal marks."""
        names = list(self.open)
        if names[:2] == [".", ","] and self.example:
            is_plain = separator == "," or (separator != ";" and "," not in self.example.text)
            if len(marks) != 1 and not is_plain:
                raise self.example.error(
                    f"is ambiguous: set {format_option('decimal')} to '.' or ','"
                )
            return self.open[next(iter(marks)) if len(marks) == 1 else "."]
        if names[:2] == ["day first", "month first"] and self.example:
            raise self.example.error(
                f"is ambiguous: set {format_option('date_format')}, such as %d/%m/%Y"
            )
        return self.open[names[0]] if names else None


def decimal_marks(types: list[ColumnType]) -> set[str]:
    return {mark for one in types for mark in ".," if list(one.open) == [mark]}


def converted(cells: pa.ChunkedArray, spelling: Spelling) -> pa.ChunkedArray:
    if holds_byte(cells, _SPACES.encode()):
        cells = trimmed(cells)
    if holds_byte(cells, b"Nn" + _SPACES.encode()) or pc.min(pc.binary_length(cells)).as_py() == 0:
        cells = pc.if_else(pc.is_in(cells, pa.array(_MISSING_WORDS)), None, cells)
    return spelling.convert(cells)


def trimmed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_trim(cells, _SPACES)


def holds_byte(cells: pa.Array | pa.ChunkedArray, candidates: bytes) -> bool:
    """A test at memory speed that spares most columns a pass over each cell."""
    texts = [bytes(chunk.buffers()[2] or b"") for chunk in pa.chunked_array(cells).chunks]
    return any(byte in text for text in texts for byte in candidates)


def _joined(cells: pa.ChunkedArray) -> pa.Array:
    """All cells as one text: one match on it is several times as quick as one on each."""
    present = cells.drop_null()
    present = present.combine_chunks() if isinstance(present, pa.ChunkedArray) else present
    return pc.binary_join(pa.ListArray.from_arrays([0, len(present)], present), "\0")


def _cell_pattern(pattern: str) -> str:
    return f"[{_SPACES}]*(?:{pattern}|{_MISSING})[{_SPACES}]*"


def _is_implied(name: str, fitting: dict[str, Spelling], cells: pa.ChunkedArray) -> bool:
    """Whether the spelling need not be tried, since it takes all that a `fitting` one does."""
    if name in _NUMBERS and "integer" in fitting:
        return pc.max(pc.binary_length(cells)).as_py() <= _EXACT_DIGITS
    return name == "year first" and "ISO" in fitting


def _fits(cells: pa.ChunkedArray, joined: pa.Array, spelling: Spelling) -> bool:
    cell = _cell_pattern(spelling.pattern)
    if not pc.match_substring_regex(joined, f"^{cell}(?:\\x00{cell})*$")[0].as_py():
        return False
    try:
        if spelling.may_fail or holds_byte(cells, b"\0"):  # such a cell matched as two
            converted(cells, spelling)
    except pa.ArrowInvalid:
        return False
    return True


def _n_matches(cells: pa.Array, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(cells, f"^{_cell_pattern(pattern)}$")).as_py() or 0


def _first_misfit(cells: pa.Array, spelling: Spelling) -> int:
    good, bad = 0, len(cells)  # the longest start that fits ends at the culprit
    while bad - good > 1:
        middle = min((good + bad) // 2, 2 * good + 1)  # in a text column it comes at once
        start = cells[:middle]
        good, bad = (middle, bad) if _fits(start, _joined(start), spelling) else (good, middle)
    return good


class Expected(NamedTuple):
    kind: str
    """As `spellings` takes it."""
    is_certain: bool = False
    """Whether a cell of another kind is an error, rather than a sign that the column is text."""
    trim: bool = False
    """Whether text loses the spaces around it."""
    padded_ids: pa.Array | None = None
    """A model's ids, if some have spaces around them: text then takes their spelling."""


def declared(settings: EncodingSettings) -> dict[str, Expected]:
    return (
        dict.fromkeys(settings.categorical, Expected("ids"))
        | dict.fromkeys(settings.lists, Expected("text"))
        | dict.fromkeys([*settings.numeric, *settings.continuous], Expected("anything", True))
    )


def needed_by(part: ColumnEncoder) -> Expected:
    if isinstance(part, NumericEncoder):
        return Expected("numbers" if part.reading == "number" else "dates", is_certain=True)
    if not isinstance(part, CategoricalEncoder) or part.is_list:
        return Expected("text")
    if not isinstance(part, Vocabulary):
        return Expected("ids")
    if part.ids.type == pa.int64():
        return Expected("numbers", trim=True)
    is_padded = (
        holds_byte(part.ids, b" ") and not pc.all(pc.equal(trimmed(part.ids), part.ids)).as_py()
    )
    return Expected("text", trim=not is_padded, padded_ids=part.ids if is_padded else None)


class TypeInference:
    """Columns that are not `expected` to be something are taken as `default`."""

    def __init__(self, files: Files, expected: dict[str, Expected], default: Expected) -> None:
        self.files, self.expected, self.default = files, expected, default
        self.types: dict[str, ColumnType] = {}

    def narrow(self, batch: Batch, n_threads: int) -> None:
        expected = {name: self.expected.get(name, self.default) for name in batch.data.column_names}
        for name, (kind, is_certain, *_) in expected.items():
            if name not in self.types:
                self.types[name] = ColumnType(name, spellings(self.files, kind, is_certain))
        run_all(lambda name: self.types[name].narrow(batch), expected, n_threads)
        for name, (kind, is_certain, *_) in expected.items():
            if is_certain and (misfit := self.types[name].misfit):
                dates = f"a date; for other spellings than 2024-03-31, set {format_option('date_format')}"
                raise misfit.error(f"is not {dates if kind == 'dates' else 'a number'}")

    def warn_of_odd_cells(self) -> None:
        for name, column in self.types.items():
            if column.misfit and column.is_misfit_odd and name not in self.expected:
                notice = column.misfit.error(
                    "is no plain number or date, so the whole column is read as ids. If that is "
                    f"right, name it in {format_option('categorical')}"
                )
                warnings.warn(str(notice), stacklevel=2)

    def column(self, batch: Batch, name: str) -> pa.ChunkedArray:
        """The cells by the spelling that has fitted all batches so far."""
        cells = batch.data[name]
        if batch.separator is None:
            return cells
        marks = (
            decimal_marks(list(self.types.values())) if len(self.types[name].open) > 1 else set()
        )
        if spelling := self.types[name].settled(marks, batch.separator):
            return converted(cells, spelling)
        *_, trim, ids = self.expected.get(name, self.default)
        if ids is not None:
            cells = cells.cast(ids.type)
            alike = pc.index_in(trimmed(cells), trimmed(ids))
            return pc.coalesce(ids.take(pc.coalesce(pc.index_in(cells, ids), alike)), cells)
        return trimmed(cells) if trim and holds_byte(cells, b" \t\xa0") else cells

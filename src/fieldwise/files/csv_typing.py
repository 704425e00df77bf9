"""Turn CSV text into numbers and dates: as the cells suggest, or as a model needs them."""

import warnings
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.parts import Categories, Part, Quantity, Vocabulary
from fieldwise.encoding.roles import EncodingSettings
from fieldwise.files.batch import Batch
from fieldwise.files.cell_types import (
    ColumnType,
    converted,
    decimal_marks,
    holds_byte,
    spellings,
    trimmed,
)
from fieldwise.files.source import Files, option
from fieldwise.kernels.threads import run_all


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


def needed_by(part: Part) -> Expected:
    if isinstance(part, Quantity):
        return Expected("numbers" if part.reading == "number" else "dates", is_certain=True)
    if not isinstance(part, Categories) or part.is_list:
        return Expected("text")
    if not isinstance(part, Vocabulary):
        return Expected("ids")
    if part.ids.type == pa.int64():
        return Expected("numbers", trim=True)
    is_padded = (
        holds_byte(part.ids, b" ") and not pc.all(pc.equal(trimmed(part.ids), part.ids)).as_py()
    )
    return Expected("text", trim=not is_padded, padded_ids=part.ids if is_padded else None)


class Typing:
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
                dates = f"a date; for other spellings than 2024-03-31, set {option('date_format')}"
                raise misfit.error(f"is not {dates if kind == 'dates' else 'a number'}")

    def warn_of_odd_cells(self) -> None:
        for name, column in self.types.items():
            if column.misfit and column.is_misfit_odd and name not in self.expected:
                notice = column.misfit.error(
                    "is no plain number or date, so the whole column is read as ids. If that is "
                    f"right, name it in {option('categorical')}"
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

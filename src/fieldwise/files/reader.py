"""Read files as the rows, targets and weights that a model takes.

Batches from files of any format.

Refuse overlong lists: FFM's and Poly2's time for a row grows with the square of its length.

Catch the row of totals below a spreadsheet, which would turn 0/1 labels into a regression."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.column_encoders import ROLES, CategoricalEncoder, EncodingSettings
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import MAX_INDEX, SparseRows
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import (
    as_contiguous,
    as_numbers,
    format_names,
    is_list,
    is_text,
    split_lists,
)
from fieldwise.files.formats import SPARSE_FORMATS, Batch, Wanted, format_of
from fieldwise.files.source import DataFile, DataFileError, Files, format_option
from fieldwise.files.type_inference import Expected, TypeInference, declared, needed_by
from fieldwise.progress import Progress


@dataclass(frozen=True)
class ReadRequest:
    """What the rows are for."""

    encoder: Encoder | None = None
    """That of a fitted model. Without one, every column is read, as `settings` say."""
    settings: EncodingSettings = field(default_factory=EncodingSettings)
    with_targets: bool = False
    target: str | None = None
    classes: np.ndarray | None = None
    is_regression: bool = False
    weights: str | np.ndarray | None = None
    """The name of their column, or one for each row."""
    kept: Sequence[str] = ()
    """Further columns for the raw batches to hold."""


class LabelledRows(NamedTuple):
    data: Any
    y: Any
    weights: np.ndarray | None


class Reader:
    def __init__(self, found: list[DataFile], files: Files, request: ReadRequest) -> None:
        self.found, self.files, self.request = found, files, request
        self.format = format_of(found, files)
        self.is_sparse = self.format in SPARSE_FORMATS
        self.name = found[0].name + (f" and {len(found) - 1:,} more" if len(found) > 1 else "")
        self._weight = request.weights if isinstance(request.weights, str) else None
        self._ignored = [files.ignore] if isinstance(files.ignore, str) else list(files.ignore)
        self._check_format()
        self.type_inference = self._typing()

    def _check_format(self) -> None:
        request = self.request
        if not self.is_sparse:
            if request.with_targets and request.target is None:
                raise DataFileError(
                    f"{self.name} is a table: name its target column, as y in Python or with "
                    f"--target. If it is libsvm or libffm text, set {format_option('format')}"
                )
        elif isinstance(request.encoder, TableEncoder):
            raise DataFileError(
                f"{self.name} is {self.format} text, but the model was trained on a table of "
                f"{format_names(request.encoder.inputs.field_names)}. If it is a table, set "
                f"{format_option('format')}"
            )
        elif named := [
            *filter(None, [request.target, self._weight]),
            *request.kept,
            *self._ignored,
        ]:
            raise DataFileError(
                f"{self.name} is {self.format} text, which starts each line with its label and has "
                f"no column {format_names(named)}. If it is a table, set {format_option('format')}"
            )

    def _typing(self) -> TypeInference:
        request, expected = self.request, {}
        if isinstance(request.encoder, TableEncoder):
            expected = {
                part.column: needed_by(part)
                for part in reversed(request.encoder.inputs.column_encoders)
            }
            default = Expected("text")
        elif request.encoder:
            default = Expected("numbers", is_certain=True)
            expected = dict.fromkeys(self._ignored, Expected("text"))
        else:
            default = Expected("anything")
            expected = declared(request.settings) | dict.fromkeys(self._ignored, Expected("text"))
        if request.target:
            known = "" if request.classes is None else request.classes.dtype.kind
            kind = "numbers" if known in "iuf" else "text"
            is_certain = request.is_regression or bool(known and kind == "numbers")
            expected[request.target] = Expected(kind, is_certain, trim=True)
        if self._weight:
            expected[self._weight] = Expected("numbers", is_certain=True)
        return TypeInference(self.files, expected, default)

    def _wanted(self) -> Wanted:
        request = self.request
        names = [*filter(None, [request.target, self._weight]), *request.kept]
        if isinstance(request.encoder, TableEncoder):
            features = request.encoder.inputs.field_names
            wanted = list(dict.fromkeys([*features, *names]))
            return Wanted(wanted, are_in_order=wanted == features)
        roles = [name for role in ROLES for name in getattr(request.settings, role)]
        return Wanted([*names, *roles, *self._ignored], with_others=True)

    def read_batches(self, progress: Progress, n_threads: int) -> Iterator[Batch]:
        """Checked batches. A CSV column's type is settled only after the last of them."""
        weights, n_rows = self.request.weights, 0
        for batch in _read_files(
            self.found, self.files, self.format, self._wanted(), progress, n_threads
        ):
            if batch.separator:
                self.type_inference.narrow(batch, n_threads)
            if not self.is_sparse:
                check_list_lengths(batch, self._feature_columns(batch), self._text_lists)
            if isinstance(weights, np.ndarray):
                batch = replace(batch, weights=weights[n_rows : n_rows + len(batch.data)])
            if batch.starts_file:
                totals = TotalsWatch(self.request.target)
            if self.request.with_targets:
                targets = self.targets(batch)
                if batch.separator:
                    totals.check(batch, targets)
                self._weights(batch)
            n_rows += len(batch.data)
            yield batch
        if isinstance(weights, np.ndarray) and len(weights) != n_rows:
            raise ValueError(
                f"{self.name}: {n_rows:,} rows, but sample_weight has {len(weights):,}"
            )

    def to_labelled_rows(self, batch: Batch) -> LabelledRows:
        if not self.request.with_targets:
            return LabelledRows(self._data(batch), None, None)
        y = self.targets(batch).to_numpy(zero_copy_only=False)
        return LabelledRows(self._data(batch), y, self._weights(batch))

    def _feature_columns(self, batch: Batch) -> list[str]:
        if isinstance(encoder := self.request.encoder, TableEncoder):
            return encoder.inputs.field_names
        others = {self.request.target, self._weight, *self._ignored}
        return [name for name in batch.data.column_names if name not in others]

    @cached_property
    def _text_lists(self) -> Collection[str]:
        if isinstance(encoder := self.request.encoder, TableEncoder):
            parts = encoder.inputs.column_encoders
            return {
                part.column
                for part in parts
                if isinstance(part, CategoricalEncoder) and part.is_list
            }
        return self.request.settings.lists

    def _data(self, batch: Batch) -> Any:
        encoder = self.request.encoder
        if self.is_sparse:
            is_plain = encoder is not None and not isinstance(encoder, SparseEncoder)
            return (
                SparseEncoder.from_matrix_encoder(encoder).matrix(batch.data)
                if is_plain
                else batch.data
            )  # type: ignore[arg-type]
        if not (names := self._feature_columns(batch)):
            raise DataFileError(f"{self.name} has no columns to learn from")
        table = pa.table({name: self.type_inference.column(batch, name) for name in names})
        if encoder is None or isinstance(encoder, TableEncoder):
            return table
        return self._as_matrix(batch, table, encoder)

    def _as_matrix(self, batch: Batch, table: pa.Table, encoder: Encoder) -> Any:
        """Columns go by position. One more than the model has is the label, as xLearn has it."""
        width = encoder.n_columns
        if isinstance(encoder, SparseEncoder):
            width = int((encoder.keys & MAX_INDEX).max()) + 1
        if table.column_names[0] == "column0" and table.num_columns == width + 1:
            table = table.remove_column(0)
        if table.num_columns != width:
            raise DataFileError(
                f"{self.name} has {table.num_columns:,} columns, and the model takes {width:,} "
                f"numbers: name the others in {format_option('ignore')}"
            )
        matrix = np.column_stack(
            [as_numbers(as_contiguous(table[name]), name) for name in table.column_names]
        )
        for row, column in np.argwhere(~np.isfinite(matrix))[:1]:
            raise batch.error(row, "the model needs a finite number", table.column_names[column])
        return encoder.prepare(matrix) if len(matrix) else matrix

    def targets(self, batch: Batch) -> pa.Array:
        name, classes = self.request.target, self.request.classes
        if batch.labels is None:
            y = as_contiguous(self.type_inference.column(batch, str(name)))
        else:
            y = pa.array(_as_classes(batch.labels, classes))
        bad = y.is_null(nan_is_null=True)
        if pa.types.is_floating(y.type):
            bad = pc.or_kleene(bad, pc.is_inf(y))
        if (row := pc.index(bad, True).as_py()) >= 0:
            raise batch.error(row, "the target is missing or not finite", name)
        if classes is None:
            return y
        known = pa.array(classes)
        if pa.types.is_boolean(known.type) and is_text(y.type):
            flags = pa.array(["false", "true", "0", "1"])
            y = pa.array([False, True] * 2).take(pc.index_in(pc.utf8_lower(y), flags))
        elif is_text(known.type) != is_text(y.type):
            y, known = y.cast(pa.string()), known.cast(pa.string())
        if (row := pc.index(pc.is_in(y, known), False).as_py()) >= 0:
            raise batch.error(row, f"the target is none of {format_names(classes.tolist())}", name)
        return y

    def _weights(self, batch: Batch) -> np.ndarray | None:
        if self._weight is None:
            return batch.weights
        weights = as_numbers(
            as_contiguous(self.type_inference.column(batch, self._weight)), self._weight
        )
        for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            raise batch.error(row, "a weight must be a finite number of 0 or more", self._weight)
        return weights


def _as_classes(labels: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """Whole labels become integers. The tools of these formats take 0 and -1 as one class."""
    if classes is not None and classes.tolist() in ([0, 1], [-1, 1]):
        labels = np.where((labels == 0) | (labels == -1), classes[0], labels)
    is_whole = (labels == np.floor(labels)) & (np.abs(labels) < 2**53)
    return labels.astype(np.int64) if is_whole.all() else labels


def concatenate_rows(parts: list[LabelledRows], name: str) -> LabelledRows:
    """The rows of all `parts`, which came from the files called `name`."""
    parts = [part for part in parts if part.data.shape[0]] or parts[:1]
    pieces, ys, weights = zip(*parts, strict=True)
    if isinstance(pieces[0], pa.Table):
        try:
            data = pa.concat_tables(pieces, promote_options="permissive")
        except pa.ArrowException as error:
            raise DataFileError(f"{name}: the files' columns differ in type: {error}") from None
    elif isinstance(pieces[0], SparseRows):
        data = replace(pieces[0], chunks=[chunk for piece in pieces for chunk in piece.chunks])
    else:
        from scipy import sparse

        data = (sparse.vstack if sparse.issparse(pieces[0]) else np.vstack)(pieces)
    return LabelledRows(
        data, *(None if all_[0] is None else np.concatenate(all_) for all_ in (ys, weights))
    )


def _read_files(
    found: list[DataFile],
    files: Files,
    file_format: str,
    wanted: Wanted,
    progress: Progress,
    n_threads: int,
) -> Iterator[Batch]:
    """The rows of all files in order. Later tables must have the columns read from the first."""
    progress.start("Reading", sum(file.path.stat().st_size for file in found), unit="B")
    names = None
    for file in found:
        asked = (
            wanted._replace(names=names, with_others=False)
            if names and wanted.with_others
            else wanted
        )
        for number, batch in enumerate(_batches(file, files, file_format, asked, n_threads)):
            if file_format not in SPARSE_FORMATS:
                names = names or batch.data.column_names
                batch = replace(batch, data=batch.data.select(names), starts_file=number == 0)
            yield batch
            progress.advance(batch.n_file_bytes)


def _batches(
    file: DataFile, files: Files, file_format: str, wanted: Wanted, n_threads: int
) -> Iterator[Batch]:
    # Each reader's library takes a while to import.
    if file_format == "csv":
        from fieldwise.files.csv_text import read_csv

        return read_csv(file, files, wanted)
    if file_format == "parquet":
        from fieldwise.files.parquet import read_parquet

        return read_parquet(file, files, wanted)
    from fieldwise.files.sparse_text import read_sparse_text

    return read_sparse_text(file, files, file_format == "libffm", n_threads)


MAX_LIST_LENGTH = 10_000


def check_list_lengths(batch: Batch, names: Collection[str], text_lists: Collection[str]) -> None:
    """Of the columns `names`, those in `text_lists` are lists even if they hold text."""
    for name in names:
        cells = batch.data[name]
        if name in text_lists and is_text(cells.type):
            cells = as_contiguous(cells)
            if (pc.max(pc.binary_length(cells)).as_py() or 0) >= MAX_LIST_LENGTH:
                cells = split_lists(cells)
        if is_list(cells.type):
            lengths = pc.list_value_length(cells)
            if (row := pc.index(pc.greater(lengths, MAX_LIST_LENGTH), True).as_py()) >= 0:
                problem = f"has {lengths[row].as_py():,} ids, and the limit is {MAX_LIST_LENGTH:,}"
                raise batch.error(row, f"the list {problem}", name)


_LEAST_TERMS = 10
"""With fewer targets above it, a true row could equal their sum by chance."""


class TotalsWatch:
    """Sees the batches of one file in order."""

    def __init__(self, column: str | None) -> None:
        self._column = column
        self._sum, self._largest, self._n_terms = 0.0, 0.0, 0

    def check(self, batch: Batch, targets: pa.Array) -> None:
        if not len(targets) or targets.type not in (pa.int64(), pa.float64()):
            return
        numbers = targets.to_numpy().astype(np.float64)
        self._add(numbers[:-1])
        last = numbers[-1]
        is_sum = np.isclose(last, self._sum, rtol=1e-6, atol=0)
        if is_sum and abs(last) > self._largest and self._n_terms >= _LEAST_TERMS:
            problem = "the target is the sum of those above it: remove the row of totals"
            raise batch.error(len(numbers) - 1, problem, self._column)
        self._add(numbers[-1:])

    def _add(self, numbers: np.ndarray) -> None:
        self._sum += numbers.sum()
        self._largest = np.abs(numbers).max(initial=self._largest)
        self._n_terms += int(np.count_nonzero(numbers))

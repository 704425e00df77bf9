"""Read files of any format as the data, targets and sample weights that a model takes.

There are two steps. `Reader.read_batches` parses and validates, and leaves CSV cells as text,
since a later batch may still change a column's type. `Reader.to_labelled_rows` converts a batch.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.column_encoders import CategoricalEncoder
from fieldwise.encoding.encoder import Encoder, convert_sparse_rows
from fieldwise.encoding.roles import ROLES, EncodingSettings
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.tables import (
    as_contiguous,
    as_numbers,
    format_names,
    is_list,
    is_text,
    split_lists,
)
from fieldwise.files.formats import SPARSE_FORMATS, Batch, ColumnSelection, detect_format
from fieldwise.files.source import DataFile, DataFileError, Files, format_option
from fieldwise.files.type_inference import (
    ColumnKind,
    ColumnSpec,
    TypeInference,
    derive_declared_specs,
    derive_fitted_specs,
)
from fieldwise.progress import Progress

_MAX_LIST_LENGTH = 10_000
"""FFM's and Poly2's time for a row grows with the square of its length."""
_MIN_TERMS_IN_TOTAL = 10
"""With fewer targets above it, a true row could equal their sum by chance."""


@dataclass(frozen=True)
class ReadRequest:
    """Which columns to read, and what for."""

    encoder: Encoder | None = None
    """That of a fitted model. Without one, every column is read, as `settings` say."""
    settings: EncodingSettings = field(default_factory=EncodingSettings)
    with_targets: bool = False
    target: str | None = None
    """The target's column. libsvm and libffm lines start with their label instead."""
    classes: np.ndarray | None = None
    """The values that the target may take, if they are known."""
    is_regression: bool = False
    sample_weight: str | np.ndarray | None = None
    """The name of the weights' column, or a weight for each row."""
    kept: Sequence[str] = ()
    """Further columns for the batches to hold, which the caller copies to its output."""


class LabelledRows(NamedTuple):
    data: Any
    """A table, a matrix or `SparseRows`."""
    y: Any
    weights: np.ndarray | None
    """The sample weights."""


@contextmanager
def open_reader(files: Files, request: ReadRequest) -> Iterator[Reader]:
    """Yield a reader of `files`. The temporary copies of any pipes last until the block ends."""
    with files.open() as data_files:
        yield Reader(data_files, files, request)


class Reader:
    """Reads `data_files`, which `files.open()` gave, as one data set."""

    def __init__(self, data_files: list[DataFile], files: Files, request: ReadRequest) -> None:
        self.data_files, self.files, self.request = data_files, files, request
        self.format = detect_format(data_files, files)
        self.is_sparse = self.format in SPARSE_FORMATS
        self.n_file_bytes = sum(file.path.stat().st_size for file in data_files)
        n_others = len(data_files) - 1
        self.name = data_files[0].name + (f" and {n_others:,} more" if n_others else "")
        self._input_columns = request.encoder.input_columns if request.encoder else None
        sample_weight = request.sample_weight
        self._weight_column = sample_weight if isinstance(sample_weight, str) else None
        extra_columns = [*filter(None, [request.target, self._weight_column]), *request.kept]
        self._extra_columns = list(dict.fromkeys(extra_columns))
        self._ignored = [files.ignore] if isinstance(files.ignore, str) else list(files.ignore)
        self._check_format()
        self.type_inference = self._start_type_inference()

    def _check_format(self) -> None:
        remedy = f"set {format_option('format')}"
        if not self.is_sparse:
            if self.request.with_targets and self.request.target is None:
                raise DataFileError(
                    f"{self.name} is a table: name its target column, as y in Python or with "
                    f"--target. If it is libsvm or libffm text, {remedy}"
                )
        elif self._input_columns is not None:
            raise DataFileError(
                f"{self.name} is {self.format} text, but the model was trained on a table of "
                f"{format_names(self._input_columns)}. If it is a table, {remedy}"
            )
        elif names := [*self._extra_columns, *self._ignored]:
            raise DataFileError(
                f"{self.name} is {self.format} text, which starts each line with its label and has "
                f"no column {format_names(names)}. If it is a table, {remedy}"
            )

    def _start_type_inference(self) -> TypeInference:
        request = self.request
        text, numbers = ColumnSpec(ColumnKind.TEXT), ColumnSpec(ColumnKind.NUMBERS, is_strict=True)
        ignored = dict.fromkeys(self._ignored, text)
        if request.encoder is None:
            specs = derive_declared_specs(request.settings) | ignored
            default = ColumnSpec(ColumnKind.ANY)
        elif self._input_columns is None:  # a model of matrices
            specs, default = ignored, numbers
        else:
            specs, default = derive_fitted_specs(request.encoder.inputs.column_encoders), text
        if request.target:
            is_known = request.classes is not None
            is_numeric = request.classes is None or request.classes.dtype.kind in "iuf"
            kind = ColumnKind.NUMBERS if is_numeric else ColumnKind.TEXT
            is_strict = request.is_regression or (is_known and is_numeric)
            specs[request.target] = ColumnSpec(kind, is_strict, trim=True)
        if self._weight_column:
            specs[self._weight_column] = numbers
        return TypeInference(self.files, specs, default)

    def read_batches(self, progress: Progress, n_threads: int) -> Iterator[Batch]:
        """Yield validated batches. A CSV column's type is final only after the last of them.

        Each table must have the columns that were read from the first.
        """
        progress.start("Reading", self.n_file_bytes, unit="B")
        selection, names = self._select_columns(), None
        sample_weight, n_rows = self.request.sample_weight, 0
        for file in self.data_files:
            totals = _TotalsDetector(self.request.target)
            for batch in self._parse_file(file, selection, n_threads):
                if not self.is_sparse:
                    names = names or batch.data.column_names
                    batch = replace(batch, data=batch.data.select(names))
                if isinstance(sample_weight, np.ndarray):
                    span = slice(n_rows, n_rows + len(batch.data))
                    batch = replace(batch, sample_weight=sample_weight[span])
                self._check_batch(batch, totals, n_threads)
                n_rows += len(batch.data)
                yield batch
                progress.advance(batch.n_file_bytes)
            if names and selection.with_others:
                selection = ColumnSelection(names)
        if isinstance(sample_weight, np.ndarray) and len(sample_weight) != n_rows:
            raise ValueError(
                f"{self.name}: {n_rows:,} rows, but sample_weight has {len(sample_weight):,}"
            )

    def _check_batch(self, batch: Batch, totals: _TotalsDetector, n_threads: int) -> None:
        """Narrow the column types, and raise an error for a bad cell, target or sample weight."""
        if batch.separator:
            self.type_inference.narrow(batch, n_threads)
        if not self.is_sparse:
            _check_list_lengths(batch, self._get_feature_columns(batch), self._list_columns)
        if self.request.with_targets:
            targets = self.extract_targets(batch)
            if batch.separator:
                totals.check(batch, targets)
            self.extract_sample_weight(batch)

    def _parse_file(
        self, file: DataFile, selection: ColumnSelection, n_threads: int
    ) -> Iterator[Batch]:
        # Each parser's library takes a while to import.
        if self.format == "csv":
            from fieldwise.files.csv_text import read_csv

            return read_csv(file, self.files, selection)
        if self.format == "parquet":
            from fieldwise.files.parquet import read_parquet

            return read_parquet(file, self.files, selection)
        from fieldwise.files.sparse_text import read_sparse_text

        return read_sparse_text(file, self.files, self.format == "libffm", n_threads)

    def _select_columns(self) -> ColumnSelection:
        if self._input_columns is not None:
            names = list(dict.fromkeys([*self._input_columns, *self._extra_columns]))
            return ColumnSelection(names, is_positional=names == self._input_columns)
        declared = [name for role in ROLES for name in getattr(self.request.settings, role)]
        return ColumnSelection([*self._extra_columns, *declared, *self._ignored], with_others=True)

    def _get_feature_columns(self, batch: Batch) -> list[str]:
        if self._input_columns is not None:
            return self._input_columns
        others = {self.request.target, self._weight_column, *self._ignored}
        return [name for name in batch.data.column_names if name not in others]

    @cached_property
    def _list_columns(self) -> Collection[str]:
        """The columns whose cells are lists even if they hold text."""
        if self.request.encoder is None or self._input_columns is None:
            return self.request.settings.lists
        return {
            encoder.column
            for encoder in self.request.encoder.inputs.column_encoders
            if isinstance(encoder, CategoricalEncoder) and encoder.is_list
        }

    def to_labelled_rows(self, batch: Batch) -> LabelledRows:
        """Convert a batch, by the column types that have been inferred so far."""
        if not self.request.with_targets:
            return LabelledRows(self._extract_data(batch), None, None)
        y = self.extract_targets(batch).to_numpy(zero_copy_only=False)
        return LabelledRows(self._extract_data(batch), y, self.extract_sample_weight(batch))

    def _extract_data(self, batch: Batch) -> Any:
        encoder = self.request.encoder
        if self.is_sparse:
            return batch.data if encoder is None else convert_sparse_rows(encoder, batch.data)
        if not (names := self._get_feature_columns(batch)):
            raise DataFileError(f"{self.name} has no columns to learn from")
        table = pa.table({name: self.type_inference.convert_column(batch, name) for name in names})
        if encoder is None or self._input_columns is not None:
            return table
        return self._as_matrix(batch, table, encoder)

    def _as_matrix(self, batch: Batch, table: pa.Table, encoder: Encoder) -> Any:
        """Take the columns by position. As in xLearn, one extra first column is the label."""
        width = encoder.file_width
        if table.column_names[0] == "column0" and table.num_columns == width + 1:
            table = table.remove_column(0)
        if table.num_columns != width:
            raise DataFileError(
                f"{self.name} has {table.num_columns:,} columns, and the model takes {width:,} "
                f"numbers: name the others in {format_option('ignore')}"
            )
        names = table.column_names
        matrix = np.column_stack([as_numbers(as_contiguous(table[name]), name) for name in names])
        for row, column in np.argwhere(~np.isfinite(matrix))[:1]:
            raise batch.make_error(row, "the model needs a finite number", names[column])
        return encoder.prepare(matrix) if len(matrix) else matrix

    def extract_targets(self, batch: Batch) -> pa.Array:
        """Return the targets, which must be present, finite and among the request's classes."""
        column, classes = self.request.target, self.request.classes
        if batch.labels is None:
            y = as_contiguous(self.type_inference.convert_column(batch, str(column)))
        else:
            y = pa.array(_normalize_labels(batch.labels, classes))
        is_invalid = y.is_null(nan_is_null=True)
        if pa.types.is_floating(y.type):
            is_invalid = pc.or_kleene(is_invalid, pc.is_inf(y))
        if (row := pc.index(is_invalid, True).as_py()) >= 0:
            raise batch.make_error(row, "the target is missing or not finite", column)
        if classes is None:
            return y
        known = pa.array(classes)
        if pa.types.is_boolean(known.type) and is_text(y.type):
            flags = pa.array(["false", "true", "0", "1"])
            y = pa.array([False, True] * 2).take(pc.index_in(pc.utf8_lower(y), flags))
        elif is_text(known.type) != is_text(y.type):
            y, known = y.cast(pa.string()), known.cast(pa.string())
        if (row := pc.index(pc.is_in(y, known), False).as_py()) >= 0:
            problem = f"the target is none of {format_names(classes.tolist())}"
            raise batch.make_error(row, problem, column)
        return y

    def extract_sample_weight(self, batch: Batch) -> np.ndarray | None:
        if (column := self._weight_column) is None:
            return batch.sample_weight
        cells = as_contiguous(self.type_inference.convert_column(batch, column))
        sample_weight = as_numbers(cells, column)
        for row in np.flatnonzero(~(np.isfinite(sample_weight) & (sample_weight >= 0)))[:1]:
            raise batch.make_error(row, "a weight must be a finite number of 0 or more", column)
        return sample_weight


def _normalize_labels(labels: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """Cast whole labels to integers. As in libFM and libffm, 0 and -1 are the same class."""
    if classes is not None and classes.tolist() in ([0, 1], [-1, 1]):
        labels = np.where((labels == 0) | (labels == -1), classes[0], labels)
    is_whole = (labels == np.floor(labels)) & (np.abs(labels) < 2**53)
    return labels.astype(np.int64) if is_whole.all() else labels


def _check_list_lengths(batch: Batch, names: list[str], list_columns: Collection[str]) -> None:
    for name in names:
        cells = batch.data[name]
        if name in list_columns and is_text(cells.type):
            cells = as_contiguous(cells)
            if (pc.max(pc.binary_length(cells)).as_py() or 0) >= _MAX_LIST_LENGTH:
                cells = split_lists(cells)
        if is_list(cells.type):
            lengths = pc.list_value_length(cells)
            if (row := pc.index(pc.greater(lengths, _MAX_LIST_LENGTH), True).as_py()) >= 0:
                problem = f"has {lengths[row].as_py():,} ids, and the limit is {_MAX_LIST_LENGTH:,}"
                raise batch.make_error(row, f"the list {problem}", name)


class _TotalsDetector:
    """Refuses the row of totals below a spreadsheet, which would turn 0/1 labels into a regression.

    It must see the batches of one file in order.
    """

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
        if is_sum and abs(last) > self._largest and self._n_terms >= _MIN_TERMS_IN_TOTAL:
            problem = "the target is the sum of those above it: remove the row of totals"
            raise batch.make_error(len(numbers) - 1, problem, self._column)
        self._add(numbers[-1:])

    def _add(self, numbers: np.ndarray) -> None:
        self._sum += numbers.sum()
        self._largest = np.abs(numbers).max(initial=self._largest)
        self._n_terms += int(np.count_nonzero(numbers))


def concatenate_labelled_rows(batches: list[LabelledRows], name: str) -> LabelledRows:
    """Concatenate batches that came from the files called `name`."""
    batches = [batch for batch in batches if batch.data.shape[0]] or batches[:1]
    blocks, targets, sample_weights = zip(*batches, strict=True)
    if isinstance(blocks[0], pa.Table):
        try:
            data = pa.concat_tables(blocks, promote_options="permissive")
        except pa.ArrowException as error:
            raise DataFileError(f"{name}: the files' columns differ in type: {error}") from None
    elif isinstance(blocks[0], SparseRows):
        data = replace(blocks[0], chunks=[chunk for block in blocks for chunk in block.chunks])
    else:
        from scipy import sparse

        data = (sparse.vstack if sparse.issparse(blocks[0]) else np.vstack)(blocks)
    return LabelledRows(data, concatenate_optional(targets), concatenate_optional(sample_weights))


def concatenate_optional(arrays: Sequence[Any]) -> np.ndarray | None:
    """Concatenate arrays, or return None for a sequence of None."""
    return None if arrays[0] is None else np.concatenate(arrays)

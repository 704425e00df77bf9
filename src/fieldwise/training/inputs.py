"""Users' `X`, `y`, `sample_weight` and `eval_set`, from memory or files, as checked rows."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.matrix_encoder import Matrix, MatrixEncoder, as_matrix
from fieldwise.encoding.roles import EncodingSettings, find_time_column
from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_table, format_names, has_column_names, is_table
from fieldwise.files.reader import LabelledRows, Reader, ReadRequest
from fieldwise.files.scan import Scan
from fieldwise.files.source import Files, as_files, is_files
from fieldwise.files.tables import restrict_to_main_table
from fieldwise.progress import Progress
from fieldwise.training.job import WarmStart
from fieldwise.training.settings import Settings
from fieldwise.training.task import Task, as_counts, as_vector

type Data = pa.Table | Matrix | SparseRows
"""Rows in the form that an encoder takes."""


class FitArguments(NamedTuple):
    """What the user passed to `fit` or `partial_fit`."""

    X: Any
    y: Any = None
    sample_weight: Any = None
    eval_set: Any = None
    side_tables: Any = None
    classes: Any = None
    groups: Any = None

    @property
    def target(self) -> str | None:
        """The name of the target's column, if `y` is one."""
        return self.y if isinstance(self.y, str) else None

    @property
    def are_files(self) -> bool:
        return is_files(self.X) or isinstance(self.X, Scan)


class EvalSetError(ValueError):
    """Its cause is what is wrong with the rows of `eval_set`."""


@contextmanager
def open_training_rows(
    arguments: FitArguments, settings: Settings, previous: WarmStart | None, progress: Progress
) -> Iterator[tuple[LabelledRows | Scan, Any]]:
    """The checked training rows, or a `Scan` if they do not fit in memory; and the `eval_set`."""
    X, y, sample_weight, eval_set, *_ = arguments
    if arguments.are_files:
        with scan_files(arguments, settings, previous, progress) as scan:
            eval_set = _inherit_file_options(eval_set, scan.reader)
            if not scan.fits_in_memory:
                yield scan, eval_set
                return
        X, y, sample_weight = scan.take_rows()
    elif previous and y is None:
        y = previous.task.target
    encoder = previous.fit.model.encoder if previous else None
    yield check_labelled_rows(X, y, sample_weight, encoder, settings), eval_set


def check_labelled_rows(
    X: Any, y: Any, sample_weight: Any, encoder: Encoder | None, settings: Settings
) -> LabelledRows:
    """Rows as `encoder` takes them, or a first one will, with arrays of targets and weights."""
    X, y, sample_weight = split_off_columns(X, y, sample_weight)
    data = prepare_rows(X, encoder, settings) if encoder else _as_data(X, settings.encoding)
    if y is None:
        raise ValueError(
            f"{settings.estimator_name} requires y to be passed, but the target y is None"
        )
    if (n_rows := data.shape[0]) == 0:
        raise ValueError("the table is empty: it has no rows")
    y = as_vector(y, n_rows, "y")
    if sample_weight is None:
        return LabelledRows(data, y, np.ones(n_rows))
    weights = _as_weights(sample_weight, n_rows)
    if not weights.any():
        raise ValueError("every sample_weight is zero")
    return LabelledRows(data, y, weights)


def prepare_rows(X: Any, encoder: Encoder, settings: Settings) -> Data:
    """A table, a matrix or files as the rows that a fitted `encoder` takes."""
    if is_files(X):
        X = read_files(X, ReadRequest(encoder), settings.n_threads).data
    data = encoder.prepare(X)
    if data.shape[1] not in (encoder.n_columns, None):
        raise ValueError(
            f"X has {data.shape[1]} features, but {settings.estimator_name} is expecting "
            f"{encoder.n_columns} features as input"
        )
    return data


def split_off_columns(X: Any, y: Any, sample_weight: Any) -> LabelledRows:
    """Where `y` or `sample_weight` names a column of `X`, take that column out of it."""
    roles = {"target": y, "weight": sample_weight}
    if not (names := {role: name for role, name in roles.items() if isinstance(name, str)}):
        return LabelledRows(X, y, sample_weight)
    for role, name in names.items():
        if not has_column_names(X):
            raise ValueError(f"the {role} is the name {name!r}, but X has no named columns")
        if name not in (X := as_table(X)).column_names:
            columns = format_names(X.column_names)
            raise ValueError(f"there is no {role} column {name!r}; the columns are {columns}")
    values = roles | {role: X[name] for role, name in names.items()}
    return LabelledRows(X.drop_columns(list(set(names.values()))), *values.values())


def filter_rows(data: Data, mask: np.ndarray) -> Data:
    return data.filter(mask) if isinstance(data, pa.Table | SparseRows) else data[mask]


def filter_labelled_rows(rows: LabelledRows, mask: np.ndarray) -> LabelledRows:
    if mask.all():
        return rows
    weights = None if rows.weights is None else rows.weights[mask]
    return LabelledRows(filter_rows(rows.data, mask), rows.y[mask], weights)


def _as_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    return as_counts(as_vector(sample_weight, n_rows, "sample_weight"), "sample_weight")


def _as_data(X: Any, encoding: EncodingSettings) -> Data:
    """Encoding settings make a dense matrix a table, with columns x0, x1 and so on."""
    if isinstance(X, SparseRows):
        return X
    has_settings = replace(encoding, time=encoding.time or None) != EncodingSettings()
    if is_table(X) or (has_settings and not sparse.issparse(X)):
        return as_table(X)
    if has_settings:
        raise ValueError("a sparse matrix is encoded already: encoding settings are for tables")
    return as_matrix(X)


def fit_encoder(
    data: Data, scalar_targets: np.ndarray, settings: Settings, side_tables: Any = None
) -> Encoder:
    """A new encoder of the kind that `data` calls for."""
    encoding, fields, n_threads = settings.encoding, settings.fields, settings.n_threads
    if isinstance(data, pa.Table):
        if fields is not None:
            raise ValueError("fields is for matrices; in a table each column is a field")
        encoding = replace(encoding, time=find_time_column(data, encoding) or False)
        if side_tables is not None:
            return JoinedEncoder.fit_joined(data, side_tables, scalar_targets, encoding, n_threads)
        return TableEncoder.fit(data, scalar_targets, encoding, n_threads)
    if side_tables is not None:
        raise ValueError("side_tables join a table by its columns' names, and X is a matrix")
    if isinstance(data, SparseRows):
        empty = create_sparse_encoder(data, settings)
        return empty.fit_keys(data, encoding, fields, settings.fit_linear, n_threads)[0]
    if settings.model == "ffm" and fields is None and sparse.issparse(data):
        raise ValueError("model='ffm' on a sparse matrix needs fields=, the field of each column")
    return MatrixEncoder.fit(data, fields, centre=settings.fit_linear)


def create_sparse_encoder(data: SparseRows, settings: Settings) -> SparseEncoder:
    """An encoder for libsvm or libffm rows that knows no index yet."""
    if settings.model == "ffm" and settings.fields is None and not data.has_fields:
        raise ValueError("model='ffm' needs a libffm file, or fields=, the field of each index")
    return SparseEncoder.empty(data.has_fields, settings.encoding)


@contextmanager
def scan_files(
    arguments: FitArguments, settings: Settings, previous: WarmStart | None, progress: Progress
) -> Iterator[Scan]:
    """Parse the training files. `X` may be a scan already: the command line looks at it first."""
    X, y, sample_weight, _, side_tables, *_ = arguments
    if isinstance(X, Scan):
        yield X
        return
    files = as_files(X)
    if previous:
        request = request_labelled_rows(previous.fit.model.encoder, previous.task, y, sample_weight)
    else:
        keys = list(map(str, side_tables)) if isinstance(side_tables, Mapping) else []
        request = replace(
            request_labelled_rows(None, None, y, sample_weight),
            settings=restrict_to_main_table(settings.encoding, keys),
            is_regression=settings.loss is not None,
        )
    with files.open() as opened:
        yield Scan(Reader(opened, files, request), progress, settings.n_threads, files.memory_bytes)


def read_files(X: Any, request: ReadRequest, n_threads: int) -> LabelledRows:
    """All rows of the files `X`, in memory."""
    files = as_files(X)
    with files.open() as opened:
        return Scan(Reader(opened, files, request), Progress(), n_threads, math.inf).rows


def request_labelled_rows(
    encoder: Encoder | None, task: Task | None, y: Any, sample_weight: Any
) -> ReadRequest:
    if not isinstance(y, str | None):
        raise TypeError(f"with files, y is the name of the target's column, not {type(y).__name__}")
    if not isinstance(sample_weight, str | None):
        sample_weight = _as_weights(sample_weight, len(sample_weight))
    request = ReadRequest(encoder, with_targets=True, target=y, sample_weight=sample_weight)
    if task is None:
        return request
    return replace(
        request, target=y or task.target, classes=task.classes, is_regression=task.classes is None
    )


def unpack_eval_set(eval_set: Any, target: str | None) -> LabelledRows:
    """Any form of `eval_set` as (X, y, weights). Without a y, it is the training `target`."""
    if isinstance(eval_set, list) and len(eval_set) == 1:  # as boosting libraries take it
        eval_set = eval_set[0]
    is_sequence = isinstance(eval_set, tuple | list)
    holds_target = not is_sequence and target is not None and has_column_names(eval_set)
    if holds_target or (is_files(eval_set) and not isinstance(eval_set, tuple)):
        eval_set = (eval_set,)
    elif not is_sequence or len(eval_set) not in (2, 3):
        raise ValueError(
            "eval_set must be (X, y) or (X, y, sample_weight); files alone will do, and so will a "
            "table if y names its column"
        )
    X, y, sample_weight = (*eval_set, None, None)[:3]
    return LabelledRows(X, target if y is None else y, sample_weight)


@contextmanager
def open_eval_set(
    eval_set: Any, encoder: Encoder, task: Task, settings: Settings
) -> Iterator[LabelledRows]:
    """The checked validation rows. Errors within the block are put down to `eval_set`."""
    X, y, sample_weight = unpack_eval_set(eval_set, task.target)
    if is_files(X):
        request = request_labelled_rows(encoder, task, y, sample_weight)
        X, y, sample_weight = read_files(X, request, settings.n_threads)
    try:
        yield check_labelled_rows(X, y, sample_weight, encoder, settings)
    except (TypeError, ValueError) as error:
        raise EvalSetError(f"eval_set: {error}") from error


def _inherit_file_options(eval_set: Any, reader: Reader) -> LabelledRows | None:
    """Bare paths in `eval_set` are read with the training files' options."""
    if eval_set is None:
        return None
    rows = unpack_eval_set(eval_set, reader.request.target)
    is_path = is_files(rows.data) and not isinstance(rows.data, Files)
    return rows._replace(data=replace(reader.files, paths=rows.data)) if is_path else rows

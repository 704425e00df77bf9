"""Give estimators the rows of files."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.matrix_encoder import MatrixEncoder
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.estimators.labelled import unpacked
from fieldwise.estimators.settings import encoding_settings
from fieldwise.estimators.targets import as_counts, as_vector
from fieldwise.estimators.tasks import Task
from fieldwise.files.reader import LabelledRows, Reader, ReadRequest
from fieldwise.files.scan import Scan
from fieldwise.files.scoring import score_batches
from fieldwise.files.source import Files, as_files, is_files
from fieldwise.files.tables import restrict_to_main_table
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.model.model import Model
from fieldwise.progress import Progress
from fieldwise.solvers.job import Fit


def labelled_request(
    encoder: Encoder | None, task: Task | None, y: Any, weights: Any
) -> ReadRequest:
    if not isinstance(y, str | None):
        raise TypeError(f"with files, y is the name of the target's column, not {type(y).__name__}")
    if not isinstance(weights, str | None):
        weights = as_counts(as_vector(weights, len(weights), "sample_weight"), "sample_weight")
    request = ReadRequest(encoder, with_targets=True, target=y, weights=weights)
    if task is None:
        return request
    is_regression = task.classes is None
    return replace(
        request, target=y or task.target, classes=task.classes, is_regression=is_regression
    )


@contextmanager
def scanned(
    estimator: Any,
    X: Any,
    y: Any,
    weights: Any,
    progress: Progress,
    previous: Fit | None = None,
    side_tables: Any = None,
) -> Iterator[Scan]:
    """The rows to train on. `X` may be a scan already: the command line looks at it first."""
    if isinstance(X, Scan):
        yield X
        return
    parameters, files = estimator._checked_parameters(), as_files(X)
    if previous:
        request = labelled_request(previous.model.encoder, estimator._task, y, weights)
    else:
        keys = list(map(str, side_tables)) if isinstance(side_tables, Mapping) else []
        request = replace(
            labelled_request(None, None, y, weights),
            settings=restrict_to_main_table(encoding_settings(parameters), keys),
            is_regression="loss" in parameters,
        )
    with files.open() as found:
        n_threads = resolve_n_jobs(parameters["n_jobs"])
        yield Scan(Reader(found, files, request), progress, n_threads, files.memory_bytes)


def able_to_grow(previous: Fit | None) -> Fit | None:
    """A model of matrices has a fixed width, and files may bring further indices."""
    if previous is None or not isinstance(encoder := previous.model.encoder, MatrixEncoder):
        return previous
    return replace(
        previous, model=replace(previous.model, encoder=SparseEncoder.from_matrix_encoder(encoder))
    )


def like_training_files(eval_set: Any, reader: Reader) -> LabelledRows | None:
    """Paths in `eval_set` take the training files' options."""
    if eval_set is None:
        return None
    given = unpacked(eval_set, reader.request.target)
    is_path = is_files(given.data) and not isinstance(given.data, Files)
    return given._replace(data=replace(reader.files, paths=given.data)) if is_path else given


def loaded_eval_set(eval_set: Any, encoder: Encoder, task: Task, n_threads: int) -> LabelledRows:
    """`eval_set` with rows in the place of any files."""
    X, y, weights = given = unpacked(eval_set, task.target)
    if not is_files(X):
        return given
    return whole(X, labelled_request(encoder, task, y, weights), n_threads)


def whole(X: Any, request: ReadRequest, n_threads: int) -> LabelledRows:
    files = as_files(X)
    with files.open() as found:
        return Scan(Reader(found, files, request), Progress(), n_threads, math.inf).rows


def file_scores(model: Model, X: Any, n_threads: int) -> np.ndarray:
    files = as_files(X)
    with files.open() as found:
        reader = Reader(found, files, ReadRequest(model.encoder))
        batches = score_batches(model, reader, Progress(), n_threads)
        return np.concatenate([scored.scores for scored in batches])

"""Encode tables as libsvm or libffm text, with the features that a fit would give them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from fieldwise.estimators import streaming
from fieldwise.estimators.from_files import labelled_request
from fieldwise.estimators.settings import checked_parameters, encoding_settings
from fieldwise.estimators.tasks import Task
from fieldwise.files.reader import LabelledRows, Reader, ReadRequest
from fieldwise.files.scan import Scan
from fieldwise.files.source import DataFile, Files
from fieldwise.files.writing import format_sparse_text
from fieldwise.kernels.threads import map_in_order, resolve_n_jobs, split_range
from fieldwise.progress import Progress

_CELLS_AT_A_TIME = 1 << 18


class Conversion:
    def __init__(
        self,
        found: list[DataFile],
        files: Files,
        target: str | None,
        parameters: dict[str, Any],
        with_fields: bool,
        progress: Progress,
    ) -> None:
        """Learn the features of the training files. `parameters` are as an estimator's."""
        parameters = checked_parameters(parameters, metrics=()) | {"fields": None}
        self.progress, self.n_threads = progress, resolve_n_jobs(parameters["n_jobs"])
        request = ReadRequest(None, encoding_settings(parameters), with_targets=True, target=target)
        reader = Reader(found, files, request)
        if reader.is_sparse:
            raise ValueError(f"{reader.name} is {reader.format} text already, and not a table")
        self.scan = Scan(reader, progress, self.n_threads, files.memory_bytes)
        y = self.scan.rows.y
        if y.dtype.kind in "iuf":
            task = Task.regression("squared", y, np.ones(len(y)))
        else:
            task = Task.classification(self.scan.targets)
        self.task, self.target = task, target
        self.encoder = streaming.counted(self.scan, task, None, parameters, progress).encoder
        self.fields = self.encoder.fields if with_fields else None

    def of_training_rows(self) -> Iterator[pa.Buffer]:
        self.progress.start("Writing", self.scan.n_rows)
        return self._texts(self.scan.batches(), self.progress)

    def of(self, files: Files, has_labels: bool) -> Iterator[pa.Buffer]:
        request = labelled_request(self.encoder, self.task, self.target, None)
        with files.open() as found:
            reader = Reader(found, files, request if has_labels else ReadRequest(self.encoder))
            batches = map(
                reader.to_labelled_rows, reader.read_batches(self.progress, self.n_threads)
            )
            yield from self._texts(batches, Progress())

    def names(self) -> pa.Table:
        indices = np.arange(self.encoder.n_features) + (self.fields is None)
        return pa.table(
            {"field": self.encoder.fields, "index": indices, "name": self.encoder.names()}
        )

    def _texts(self, batches: Iterable[LabelledRows], progress: Progress) -> Iterator[pa.Buffer]:
        def text(piece: tuple[LabelledRows, tuple[int, int]]) -> pa.Buffer:
            (table, y, _), span = piece
            rows = self.encoder.encode_span(table, span, with_fields=False)
            labels = np.zeros(rows.n_rows) if y is None else y[slice(*span)]
            if y is not None and self.task.classes is not None:
                labels = self.task.targets(labels)
            progress.advance(rows.n_rows)
            return format_sparse_text(labels, rows, self.fields)

        size = _CELLS_AT_A_TIME // self.encoder.n_columns
        pieces = ((batch, span) for batch in batches for span in split_range(len(batch.data), size))
        return map_in_order(text, pieces, self.n_threads)

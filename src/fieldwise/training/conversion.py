"""Encode tables as libsvm or libffm text, with the features that a fit would give them."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from fieldwise.files.reader import LabelledRows, Reader, ReadRequest
from fieldwise.files.scan import Scan
from fieldwise.files.source import DataFile, Files
from fieldwise.files.writing import format_sparse_text
from fieldwise.kernels.threads import map_in_order, split_range
from fieldwise.progress import Progress
from fieldwise.training.inputs import request_labelled_rows
from fieldwise.training.out_of_core import Stream, run_first_pass
from fieldwise.training.outliers import Bounds
from fieldwise.training.settings import Settings
from fieldwise.training.task import Task

_CHUNK_CELLS = 1 << 18


class Converter:
    """Fits an encoder on training files, and writes those or other files with it."""

    def __init__(
        self,
        opened: list[DataFile],
        files: Files,
        target: str | None,
        settings: Settings,
        with_fields: bool,
        progress: Progress,
    ) -> None:
        self.target, self.progress, self.n_threads = target, progress, settings.n_threads
        request = ReadRequest(None, settings.encoding, with_targets=True, target=target)
        reader = Reader(opened, files, request)
        if reader.is_sparse:
            raise ValueError(f"{reader.name} is {reader.format} text already, and not a table")
        self.scan = Scan(reader, progress, self.n_threads, files.memory_bytes)
        y = self.scan.rows.y
        if y.dtype.kind in "iuf":
            self.task = Task.regression("squared", y, np.ones(len(y)))
        else:
            self.task = Task.classification(self.scan.targets)
        stream = Stream(self.scan, self.task, Bounds(), settings, progress)
        self.encoder = run_first_pass(stream, None, groups=None, holds_out=False).encoder
        self.fields = self.encoder.fields if with_fields else None

    def convert_training_files(self) -> Iterator[pa.Buffer]:
        self.progress.start("Writing", self.scan.n_rows)
        return self._format(self.scan.batches(), self.progress)

    def convert(self, files: Files, has_labels: bool) -> Iterator[pa.Buffer]:
        request = request_labelled_rows(self.encoder, self.task, self.target, None)
        with files.open() as opened:
            reader = Reader(opened, files, request if has_labels else ReadRequest(self.encoder))
            batches = reader.read_batches(self.progress, self.n_threads)
            yield from self._format(map(reader.to_labelled_rows, batches), Progress())

    def list_features(self) -> pa.Table:
        indices = np.arange(self.encoder.n_features) + (self.fields is None)  # libsvm counts from 1
        return pa.table(
            {"field": self.encoder.fields, "index": indices, "name": self.encoder.feature_names()}
        )

    def _format(self, batches: Iterable[LabelledRows], progress: Progress) -> Iterator[pa.Buffer]:
        def format_chunk(chunk: tuple[LabelledRows, tuple[int, int]]) -> pa.Buffer:
            (table, y, _), span = chunk
            rows = self.encoder.encode_span(table, span, with_fields=False)
            labels = np.zeros(rows.n_rows) if y is None else y[slice(*span)]
            if y is not None and self.task.classes is not None:
                labels = self.task.encode_targets(labels)
            progress.advance(rows.n_rows)
            return format_sparse_text(labels, rows, self.fields)

        size = _CHUNK_CELLS // self.encoder.n_columns
        chunks = ((batch, span) for batch in batches for span in split_range(len(batch.data), size))
        return map_in_order(format_chunk, chunks, self.n_threads)

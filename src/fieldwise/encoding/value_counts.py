"""Build an encoder from rows that come in batches, too many to hold."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fieldwise.encoding.column_encoders import EncodingSettings, Vocabulary, clear_vocabularies
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.ids import IdCounts
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous
from fieldwise.kernels.threads import run_all


class _Census:
    """Counts at most about `most_ids` ids at a time, forgetting the rarest to make room."""

    def __init__(self, n_counts: int, most_ids: int) -> None:
        self.counts = [IdCounts() for _ in range(n_counts)]
        self.most_ids, self.has_forgotten = most_ids, False

    def _make_room(self) -> None:
        while sum(map(len, self.counts)) > self.most_ids:
            max(self.counts, key=len).forget_rarest()
            if not self.has_forgotten:
                warnings.warn(
                    f"the rows hold over {self.most_ids:,} ids, so the rarest get no weights of "
                    "their own: allow more memory, or set hash_size",
                    stacklevel=2,
                )
            self.has_forgotten = True


class TableValueCounts(_Census):
    """Counts the ids that `encoder` lacks; all else about the columns stays as it has it."""

    def __init__(self, encoder: TableEncoder, most_ids: int) -> None:
        super().__init__(len(encoder.column_encoders), most_ids)
        self.encoder = encoder

    @classmethod
    def from_sample(cls, encoder: Encoder, most_ids: int) -> "TableValueCounts":
        """Take the roles and bins of an encoder fitted on a sample, but not its ids."""
        return cls(TableEncoder(clear_vocabularies(list(encoder.column_encoders))), most_ids)

    def add(self, table: pa.Table, n_threads: int) -> None:
        def count(index: int) -> None:
            if isinstance(part := self.encoder.column_encoders[index], Vocabulary):
                part.count_new(as_contiguous(table[part.column]), self.counts[index])

        run_all(count, range(len(self.counts)), n_threads)
        self._make_room()

    def result(self, settings: EncodingSettings) -> tuple[TableEncoder, np.ndarray]:
        parts = [
            part.with_counted(counts, settings.min_frequency)
            if isinstance(part, Vocabulary)
            else part
            for part, counts in zip(self.encoder.column_encoders, self.counts, strict=True)
        ]
        return self.encoder.with_parts(parts)


class SparseValueCounts(_Census):
    """`sample` is for finding the features to centre, and is None if none may be."""

    def __init__(
        self, encoder: SparseEncoder, most_ids: int, fields: Any, sample: SparseRows | None
    ) -> None:
        super().__init__(1, most_ids)
        self.encoder, self.fields, self.sample = encoder, fields, sample

    def add(self, data: SparseRows, n_threads: int) -> None:
        for chunk in data.chunks:
            self.counts[0].add(self.encoder.own_keys(chunk.features, data.has_fields), chunk.values)
        self._make_room()

    def result(self, settings: EncodingSettings) -> tuple[SparseEncoder, np.ndarray]:
        counts = self.counts[0]
        scales = np.sqrt(np.maximum(counts.mean_squares, 0))
        encoder, new_to_old = self.encoder.with_keys(
            counts.index.keys(), counts.counts, scales, settings, self.fields
        )
        if self.sample is not None:
            unscaled = replace(encoder, scales=np.zeros(encoder.n_features))
            centred = unscaled.scaled_by(self.sample, centre=True)
            scales = np.where(centred.centres != 0, centred.scales, encoder.scales)
            encoder = replace(centred, scales=scales)
        return encoder, new_to_old


def count_new_ids(encoder: Encoder, max_ids: int) -> TableValueCounts | SparseValueCounts:
    """Start counting the ids that a fitted encoder lacks. It must be `as_growable`."""
    if isinstance(encoder, TableEncoder):
        return TableValueCounts(encoder, max_ids)
    assert isinstance(encoder, SparseEncoder)
    return SparseValueCounts(encoder, max_ids, None, None)

"""Fit an encoder out of core: count ids batch by batch, in bounded memory.

Call `add` with each batch, then `build_encoder` for the encoder and its `new_to_old` map.
"""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fieldwise.encoding.column_encoders import Vocabulary, clear_vocabularies
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.ids import IdCounts
from fieldwise.encoding.roles import EncodingSettings
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous
from fieldwise.kernels.threads import run_all


class _BoundedCounts:
    """Several value counts that hold about `max_ids` ids in all, by evicting the rarest."""

    def __init__(self, n_counts: int, max_ids: int) -> None:
        self.counts = [IdCounts() for _ in range(n_counts)]
        self._max_ids, self._has_warned = max_ids, False

    def _evict(self) -> None:
        while sum(map(len, self.counts)) > self._max_ids:
            max(self.counts, key=len).forget_rarest()
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"the rows hold over {self._max_ids:,} ids, so the rarest get no weights of "
                    "their own: allow more memory, or set hash_size",
                    stacklevel=2,
                )


class TableValueCounts(_BoundedCounts):
    """Counts the ids that the vocabularies of `encoder` lack. Its other column encoders stay."""

    def __init__(self, encoder: TableEncoder, max_ids: int) -> None:
        super().__init__(len(encoder.column_encoders), max_ids)
        self.encoder = encoder

    @classmethod
    def from_sample(cls, encoder: Encoder, max_ids: int) -> Self:
        """Take the roles and knots of an encoder that was fitted on a sample, but not its ids."""
        return cls(TableEncoder(clear_vocabularies(list(encoder.column_encoders))), max_ids)

    def add(self, table: pa.Table, n_threads: int) -> None:
        def count(position: int) -> None:
            if isinstance(encoder := self.encoder.column_encoders[position], Vocabulary):
                encoder.count_new(as_contiguous(table[encoder.column]), self.counts[position])

        run_all(count, range(len(self.counts)), n_threads)
        self._evict()

    def build_encoder(self, settings: EncodingSettings) -> tuple[TableEncoder, np.ndarray]:
        grown = [
            encoder.with_counted(counts, settings.min_frequency)
            if isinstance(encoder, Vocabulary)
            else encoder
            for encoder, counts in zip(self.encoder.column_encoders, self.counts, strict=True)
        ]
        return self.encoder.with_grown(grown)


class SparseValueCounts(_BoundedCounts):
    """Counts the keys of libsvm or libffm rows, and sums their squared values for the scales.

    `fields` labels each index's field. Centres are fitted on `sample`; None centres no feature.
    """

    def __init__(
        self, encoder: SparseEncoder, max_ids: int, fields: Any, sample: SparseRows | None
    ) -> None:
        super().__init__(1, max_ids)
        self.encoder, self._fields, self._sample = encoder, fields, sample

    def add(self, data: SparseRows, n_threads: int) -> None:
        for chunk in data.chunks:
            keys = self.encoder.convert_keys(chunk.features, data.has_fields)
            self.counts[0].add(keys, chunk.values)
        self._evict()

    def build_encoder(self, settings: EncodingSettings) -> tuple[SparseEncoder, np.ndarray]:
        [counts] = self.counts
        is_frequent = counts.counts >= (settings.min_frequency or 1)
        keys = counts.index.keys()[is_frequent]
        scales = np.sqrt(np.maximum(counts.mean_squares[is_frequent], 0))
        encoder, new_to_old = self.encoder.with_keys(keys, scales, self._fields)
        if self._sample is not None:
            unscaled = replace(encoder, scales=np.zeros(encoder.n_features))
            centred = unscaled.fit_scales(self._sample, centre=True)
            scales = np.where(centred.centres != 0, centred.scales, encoder.scales)
            encoder = replace(centred, scales=scales)
        return encoder, new_to_old


def count_new_ids(encoder: Encoder, max_ids: int) -> TableValueCounts | SparseValueCounts:
    """Start counting the ids that a fitted encoder lacks. It must come from `as_growable`."""
    if isinstance(encoder, TableEncoder):
        return TableValueCounts(encoder, max_ids)
    assert isinstance(encoder, SparseEncoder)
    return SparseValueCounts(encoder, max_ids, None, None)

"""Encode rows for a model from libFM, libffm or xLearn, as that tool would.

There an index is one feature whatever its field, and values are divided by the row's norm. With
r = 1 / Σx², over unknown indices too, libffm and xLearn's FFM see √r·x. xLearn's FM sees √r·x in
its linear term but r·x in its pairs, so each index gets a second feature for the linear weight.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import INDEX_BITS, MAX_INDEX, SparseRows
from fieldwise.kernels.rows import Rows

NORMALIZATIONS = ("none", "unit", "xlearn-fm")
LINEAR_TWIN = 1 << INDEX_BITS
"""Added to an index, gives the key of its second feature."""


@dataclass(frozen=True, eq=False)
class ImportedEncoder(SparseEncoder):
    """For FFM, the last field stands for those that the tool never saw: its factors are zero."""

    normalization: str = "none"

    def with_keys(self, keys: np.ndarray, *counted: Any) -> tuple[Self, np.ndarray]:
        counts, _, *settings = counted
        if self.normalization == "xlearn-fm":
            keys, counts = np.concatenate([keys, keys + LINEAR_TWIN]), np.tile(counts, 2)
        encoder, new_to_old = super().with_keys(keys, counts, np.ones(len(keys)), *settings)
        return replace(encoder, scales=np.ones(encoder.n_features)), new_to_old

    def is_sound(self) -> bool:
        return self.normalization in NORMALIZATIONS and super().is_sound()

    def scaled_by(self, data: SparseRows, centre: bool) -> Self:
        return self

    def _placeable(self, keys: np.ndarray) -> np.ndarray:
        return keys

    def names(self) -> list[str]:
        return [
            f"x{key & MAX_INDEX}{' (linear)' * (key >= LINEAR_TWIN)}" for key in self.keys.tolist()
        ]

    def describe(self) -> dict[str, str]:
        n_indices = np.count_nonzero(self.keys < LINEAR_TWIN)
        scaling = "" if self.normalization == "none" else ", each row scaled by its norm"
        return {"x": f"{n_indices:,} real values{scaling}"}

    def matrix(self, data: SparseRows, span: tuple[int, int] | None = None) -> Any:
        rows = self.encode_span(data, span or (0, len(data)), with_fields=False)
        return rows.to_matrix(self.n_features)

    def encode_span(self, data: Any, span: tuple[int, int], with_fields: bool) -> Rows:
        starts, keys, values, fields = data.span(*span)
        if with_fields:
            if not data.has_fields and len(keys) and len(self.field_names) > 2:
                raise ValueError("an imported FFM needs each entry's field: give it a libffm file")
            fields = np.minimum(keys >> INDEX_BITS, len(self.field_names) - 1).astype(np.int16)
        keys = keys & MAX_INDEX
        if self.normalization != "none":
            values = np.ones(len(keys)) if values is None else values
            owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
            squares = np.bincount(owners, values * values)
            root = (np.where(squares > 0, squares, 1) ** -0.5)[owners]
            values = values * root
            if self.normalization == "xlearn-fm" and not with_fields:
                keys = np.column_stack([keys, keys + LINEAR_TWIN]).ravel()
                values = np.column_stack([values * root, values]).ravel()
                starts = 2 * starts
        with np.errstate(over="ignore"):  # an infinite value gives a score that is refused
            values = None if values is None else values.astype(np.float32)
        return self.known(Rows(starts, keys, values, fields), has_fields=False)

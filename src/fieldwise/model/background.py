"""What explanations compare a row with: sums over other rows, and none of the rows themselves."""

from dataclasses import dataclass

import numpy as np

from fieldwise.encoding.matrix_encoder import MatrixEncoder
from fieldwise.encoding.sparse_encoder import ImportedEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.model.crosses import MAX_ARITY
from fieldwise.model.weights import Weights

NO_COMBINATIONS = np.zeros((0, MAX_ARITY), np.int32)


@dataclass(frozen=True, eq=False)
class Background:
    """In the kernels' units. A *slot* is a feature: see `slots_per_feature`."""

    n_rows: float
    means: np.ndarray
    """float32 (slots,): the mean of xᵢ."""
    terms: np.ndarray
    """float32 (slots, outputs): the mean of wᵢxᵢ plus half of each of the pairs that hold i."""
    counts: np.ndarray
    """float32: the rows that hold each combination of the model's crosses, and then each stray."""
    strays: np.ndarray
    """Combinations in those crosses that rows hold, but that have no weight."""


def slots_per_feature(encoder: TableEncoder | MatrixEncoder, weights: Weights) -> int:
    """An imported FFM lets a file put an index in any field, so it has a slot for each field."""
    is_free = isinstance(encoder, ImportedEncoder) and weights.term.uses_fields
    return weights.n_fields if is_free else 1

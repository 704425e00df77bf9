"""A generated click log: 39 columns of Zipf-distributed ids, and clicks from a planted FM."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from scipy.special import expit

TARGET = "click"

_RANK = 4
_INTERCEPT = -1.5
_LINEAR_SPREAD = 0.8  # standard deviation of the score's linear part
_PAIR_SPREAD = 1.2  # and of its interactions
_BATCH_ROWS = 50_000


def click_table(n_rows: int, seed: int = 0) -> pa.Table:
    """Return string columns `C1` to `C39` and the 0/1 column `click`.

    The seed fixes the planted model and the rows: a shorter table is the start of a longer one.
    """
    return pa.Table.from_batches(click_batches(n_rows, seed))


def click_batches(n_rows: int, seed: int = 0, n_fields: int = 39) -> Iterator[pa.RecordBatch]:
    """Yield `click_table` in pieces, for logs that are too long to hold in memory."""
    rng = np.random.default_rng(seed)
    # As in real logs, fields run from a handful of ids to a long tail of them.
    sizes = np.geomspace(4, 800_000, n_fields).astype(np.int64)
    names = [_id_names(n_ids, rng) for n_ids in sizes]
    linear, factors = _planted_weights(sizes, rng)
    for start in range(0, n_rows, _BATCH_ROWS):
        ids = [_zipf_ids(n_ids, rng) for n_ids in sizes]
        clicks = rng.random(_BATCH_ROWS) < expit(_score(ids, linear, factors))
        columns = {f"C{field + 1}": names[field].take(ids[field]) for field in range(n_fields)}
        yield pa.record_batch({**columns, TARGET: clicks.astype(np.int8)})[: n_rows - start]


def _id_names(n_ids: int, rng: np.random.Generator) -> pa.Array:
    # Shuffled, so that sorting the names does not put the frequent ids side by side in memory.
    return pa.array([f"x{number:07x}" for number in rng.permutation(n_ids).tolist()])


def _zipf_ids(n_ids: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a batch of ids from 0, with P(i) ∝ log(1 + 1/(i + 1)) ≈ 1/(i + 1)."""
    return ((n_ids + 1.0) ** rng.random(_BATCH_ROWS)).astype(np.int64) - 1


def _planted_weights(
    sizes: np.ndarray, rng: np.random.Generator
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return each field's linear weights (ids) and factors (ids, rank)."""
    # A few fields carry most of the interactions.
    strength = rng.exponential(size=len(sizes))
    pair_variance = _RANK * np.triu(np.outer(strength, strength) ** 2, k=1).sum()
    strength *= np.sqrt(_PAIR_SPREAD / np.sqrt(pair_variance))
    linear = [rng.normal(0, _LINEAR_SPREAD / np.sqrt(len(sizes)), n_ids) for n_ids in sizes]
    factors = [rng.normal(0, s, (n_ids, _RANK)) for s, n_ids in zip(strength, sizes, strict=True)]
    return linear, factors


def _score(
    ids: list[np.ndarray], linear: list[np.ndarray], factors: list[np.ndarray]
) -> np.ndarray:
    score = np.full(_BATCH_ROWS, _INTERCEPT)
    earlier_fields = np.zeros((_BATCH_ROWS, _RANK))
    for field_ids, field_linear, field_factors in zip(ids, linear, factors, strict=True):
        vectors = field_factors.take(field_ids, axis=0)
        score += field_linear[field_ids] + np.einsum("rk,rk->r", vectors, earlier_fields)
        earlier_fields += vectors
    return score

"""Set weights up for training, and fill in those that training never touched."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from fieldwise.encoding.column_encoders import MISSING, CategoricalEncoder, ScaleEncoder
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly, require_memory
from fieldwise.kernels.rows import Rows, count_features
from fieldwise.kernels.threads import split_range
from fieldwise.model.terms import TERMS
from fieldwise.model.terms.base import CELL
from fieldwise.model.terms.poly2 import pair_keys
from fieldwise.model.weights import Weights, invert_index_map
from fieldwise.solvers.gradient.replicas import hot_features
from fieldwise.solvers.gradient.rules import PENALTY_SHARE
from fieldwise.solvers.gradient.schedule import Schedule, Tuning
from fieldwise.solvers.gradient.workspace import Workspace
from fieldwise.training.job import Job
from fieldwise.training.validation import can_hold_out


@dataclass(frozen=True)
class Start:
    """Where runs begin. Each run gets a workspace of its own."""

    job: Job
    weights: Weights
    state: dict[str, np.ndarray]
    """The rule's numbers from earlier training, if any."""
    counts: np.ndarray
    """Rows that hold each feature, in all training so far and the job's."""
    pair_counts: np.ndarray
    fresh: np.ndarray
    """The features that the job's rows use for the first time."""
    is_blank: bool
    row_size: float
    n_rows: int
    epoch_cost: float
    """Rough vector operations."""
    can_hold_out: bool

    @classmethod
    def of(
        cls, job: Job, weights: Weights, state: dict[str, np.ndarray], is_blank: bool
    ) -> "Start":
        seen = np.zeros(weights.n_features, np.int64)
        for rows in _all_rows(job):
            for first, stop in split_range(len(rows.features), 1 << 24):
                count_features(as_readonly(rows.features[first:stop]), seen)
        rows = job.train.rows
        before = state.get("counts", np.full_like(seen, not is_blank))
        pair_counts = state.get("pair_counts", np.ones(weights.pairs.n_keys, np.int64))
        if weights.term.has_pairs:
            weights, pair_counts = _with_new_pairs(weights, pair_counts, job)
        squares = len(rows.features) if rows.values is None else np.vdot(rows.values, rows.values)
        fresh = np.flatnonzero((seen > 0) & (before == 0))
        row_size = float(squares) / rows.n_rows
        n_rows = job.n_rows
        sizes = row_size, n_rows, n_rows * weights.row_cost(rows), can_hold_out(job.train.targets)
        return cls(job, weights, state, before + seen, pair_counts, fresh, is_blank, *sizes)

    def schedule(self, tuning: Tuning) -> Schedule:
        job = self.job
        slope_square = job.link.mean_squared_gradient(job.train.targets, job.train.sample_weight)
        if "slope_square" in self.state:
            slope_square = float(self.state["slope_square"][0])
        is_regression = not job.link.is_classifier
        return Schedule(
            tuning,
            self.weights.kind,
            job.settings.solver,
            is_regression,
            self.n_rows,
            self.row_size,
            slope_square,
        )

    def workspace(self, schedule: Schedule, spread: float, n_threads: int) -> Workspace:
        job = self.job
        # Copies would hide features from the index of pairs, and blur L1's exact zeros.
        can_copy = n_threads > 1 and not self.weights.term.has_pairs and job.settings.l1 == 0
        hot = (
            hot_features(self.counts, len(job.train.rows.features) / len(job.train))
            if can_copy
            else np.zeros(0, np.int64)
        )
        workspace = Workspace(
            self.weights, job.settings.solver, job.train, hot, n_threads, self.is_blank
        )
        if "features.cells" in self.state:
            workspace.restore(self.state)
        for name, counts in [("features", self.counts), ("pairs", self.pair_counts)]:
            shares = schedule.penalty_shares(counts)
            workspace.blocks[name].cells[: len(counts), PENALTY_SHARE::CELL] = shares[:, None]
        if self.weights.term.has_factors:
            workspace.randomise(self.fresh, spread, not self.is_blank, job.seed)
        return workspace


def blank_weights(job: Job) -> Weights:
    n_fields, n_outputs = len(job.encoder.field_names), job.link.n_outputs
    n_factors = job.settings.n_factors or TERMS[job.settings.model].default_factors(n_fields)
    weights = Weights.zeros(
        job.settings.model, n_factors, n_fields, job.encoder.n_features, n_outputs
    )
    weights.intercept[:] = job.link.best_constant(job.train.targets, job.train.sample_weight)
    return weights


def _all_rows(job: Job) -> Iterator[Rows]:
    if (spill := job.spill) is None:
        return iter([job.train.rows])
    return (spill.window(index).rows for index in np.flatnonzero(spill.sizes).tolist())


def _with_new_pairs(weights: Weights, counts: np.ndarray, job: Job) -> tuple[Weights, np.ndarray]:
    pairs, counts = KeyIndex(weights.pairs.keys()), counts.copy()
    for keys in chain.from_iterable(map(pair_keys, _all_rows(job))):
        numbers = pairs.insert(keys)
        if pairs.n_keys > len(counts):
            remedy = "Raise min_frequency, or use model='fm'."
            needed = pairs.n_keys * (80 + 64 * weights.n_outputs)
            require_memory(needed, f"Poly2 with {pairs.n_keys:,} pairs or more", remedy)
            counts = np.pad(counts, (0, 2 * pairs.n_keys - len(counts)))
        count_features(as_readonly(numbers), counts)
    padding = ((0, pairs.n_keys - weights.pairs.n_keys), (0, 0))
    grown = replace(weights, pairs=pairs, pair_weights=np.pad(weights.pair_weights, padding))
    return grown, counts[: pairs.n_keys]


def renumbered_state(state: dict[str, np.ndarray], new_to_old: np.ndarray) -> dict[str, np.ndarray]:
    """The state for `Weights.reindex(new_to_old)`: features that are new have no history."""
    if "counts" not in state:
        return {}
    old_to_new = invert_index_map(new_to_old)
    counts = np.zeros(len(new_to_old), np.int64)
    counts[old_to_new] = state["counts"]
    return state | {"counts": counts, "old_to_new": old_to_new}


def fill_untrained(weights: Weights, encoder: Encoder, counts: np.ndarray) -> None:
    """Give each feature of a table that no row held the mean weights of its part."""
    if not isinstance(encoder, TableEncoder):
        return
    for part, first, stop in zip(
        encoder.column_encoders, encoder.offsets, encoder.offsets[1:], strict=False
    ):
        trained = counts[first:stop] > 0
        untrained = ~trained
        if isinstance(part, CategoricalEncoder) and part.is_list:
            untrained[MISSING] = False  # an empty list adds nothing
        if trained.any() and untrained.any() and not isinstance(part, ScaleEncoder):
            for array in (weights.linear[first:stop], weights.vectors[first:stop]):
                mean = np.einsum("i,i...->...", trained.astype(np.float32), array) / trained.sum()
                array[untrained] = mean

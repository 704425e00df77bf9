"""Weights in training, with their update rule's numbers, and the epochs that change them.

Set weights up for training, and fill in those that training never touched."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from threading import Event, Lock
from typing import Any

import numpy as np

from fieldwise.encoding.column_encoders import MISSING, CategoricalEncoder, ScaleEncoder
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex, mix64
from fieldwise.kernels.memory import aligned_zeros, as_readonly, require_memory
from fieldwise.kernels.rows import Rows, count_features, unsigned
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.model.scoring import rows_per_chunk
from fieldwise.model.terms import TERMS
from fieldwise.model.terms.base import CELL, Block, Tables
from fieldwise.model.terms.poly2 import pair_keys
from fieldwise.model.weights import Weights, aligned_copy, invert_index_map
from fieldwise.solvers.gradient.replicas import MERGE_GAIN, Replica, hot_features, rows_using_copies
from fieldwise.solvers.gradient.shuffling import rows_of_thread
from fieldwise.solvers.sgd.kernel import (
    PENALTY_SHARE,
    RULES,
    VECTOR_SQUARES,
    WEIGHT,
    WEIGHT_SQUARES,
    train_rows,
)
from fieldwise.solvers.sgd.schedule import Hyperparameters, Schedule
from fieldwise.training.examples import Examples
from fieldwise.training.job import Job
from fieldwise.training.validation import can_hold_out

_BLOCKS = ("features", "pairs", "shared")
_RULE_ARRAYS = ("cells", "weight_duals", "vector_duals")
_NOISE_SIZE = 1 << 15


class Workspace:
    """A working copy of `weights`, as blocks of 2-D arrays with a row per item."""

    def __init__(
        self,
        weights: Weights,
        solver: str,
        examples: Examples,
        hot: np.ndarray,
        n_threads: int,
        is_blank: bool,
    ) -> None:
        self.solver, self.hot, self.n_threads = solver, hot, n_threads
        n_features, n_outputs, stride = weights.vectors.shape
        n_items = n_features + n_threads * len(hot)
        vectors = aligned_zeros((n_items, n_outputs, stride))
        if not is_blank:
            vectors[:n_features] = weights.vectors
        self.weights = replace(weights, vectors=vectors[:n_features], shared=weights.shared.copy())
        self.blocks = {
            "features": self._block(weights.linear, vectors),
            "pairs": self._block(weights.pair_weights, np.zeros((weights.pairs.n_keys, 0), "f4")),
            "shared": self._block(weights.intercept[None], self.weights.shared[None]),
        }
        self.load(examples)

    def load(self, examples: Examples) -> None:
        """Make these the rows that `train` takes."""
        self.examples = examples
        self.rows: Rows = examples.rows
        if len(self.hot):
            n_features = self.weights.n_features
            self.rows = rows_using_copies(examples.rows, self.hot, n_features, self.n_threads)
        n_entries = len(self.rows.features)
        places = np.random.default_rng(0).integers(max(1, n_entries), size=min(128, n_entries))
        self._sampled = self.rows.features[places]
        self.targets = examples.targets.astype(np.float32)
        self.sample_weight = examples.sample_weight.astype(np.float32)

    def _block(self, scalars: np.ndarray, vectors: np.ndarray) -> Block:
        n_items, n_outputs = len(vectors), scalars.shape[1]
        cells = aligned_zeros((n_items, n_outputs, CELL))
        cells[..., WEIGHT_SQUARES] = cells[..., VECTOR_SQUARES] = 1
        cells[: len(scalars), :, WEIGHT] = scalars
        vectors = vectors.reshape(n_items, math.prod(vectors.shape[1:]))
        duals = [cells[..., WEIGHT], vectors]
        duals = [
            aligned_copy(dual[:, :0] if RULES[self.solver].is_descent else dual) for dual in duals
        ]
        return Block(cells.reshape(n_items, n_outputs * CELL), vectors, *duals)

    def arrays(self, names: tuple[str, ...] = Block._fields) -> dict[str, np.ndarray]:
        """Views of the blocks' arrays, without the threads' copies."""
        sizes = (self.weights.n_features, self.weights.pairs.n_keys, 1)
        return {
            f"{name}.{array}": getattr(self.blocks[name], array)[:size]
            for name, size in zip(_BLOCKS, sizes, strict=True)
            for array in names
        }

    def state(self) -> dict[str, np.ndarray]:
        """What `restore` needs to go on from here."""
        return {name: array.copy() for name, array in self.arrays(_RULE_ARRAYS).items()}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        """Take over the rule's numbers. By now there may be more pairs, and the features of the
        state may have moved to its "old_to_new"."""
        for name, array in self.arrays(_RULE_ARRAYS).items():
            has_moved = name.startswith("features") and "old_to_new" in state
            places = state["old_to_new"] if has_moved else np.arange(len(state[name]))
            if name.endswith("cells"):
                for slot in (WEIGHT_SQUARES, VECTOR_SQUARES):
                    array[places, slot::CELL] = state[name][:, slot::CELL]
            else:
                array[places] = state[name]

    def randomise(self, features: np.ndarray, spread: float, add: bool, seed: int) -> None:
        """Give `features` random factors, from windows on one short run of random numbers."""
        block, term = self.blocks["features"], self.weights.term
        mask = np.zeros((self.weights.n_outputs, term.stride), np.float32)
        term.factors_in(mask)[:] = spread
        noise = np.random.default_rng(seed).standard_normal(_NOISE_SIZE + mask.size, np.float32)

        def fill(span: tuple[int, int]) -> None:
            for array in (block.vectors, block.vector_duals):
                _add_noise(array, features[slice(*span)], noise, mask.ravel(), add, seed)

        run_all(fill, split_range(len(features), (1 << 21) // max(1, mask.size)), self.n_threads)

    def current(self) -> Weights:
        """The weights as they stand; vectors are views that the next epoch changes."""

        def scalars(name: str, n_items: int) -> np.ndarray:
            return self.blocks[name].cells[:n_items, WEIGHT::CELL].copy()

        return replace(
            self.weights,
            linear=scalars("features", self.weights.n_features),
            pair_weights=scalars("pairs", self.weights.pairs.n_keys),
            intercept=scalars("shared", 1)[0],
        )

    def train(
        self,
        order: np.ndarray,
        n_before: int,
        n_epoch_rows: int,
        loss: int,
        schedule: Schedule,
        advance: Callable[[int], None],
    ) -> tuple[float, float]:
        """Train on the loaded rows in `order`, which follow `n_before` others in their epoch.

        Returns the sums of their weighted losses on the way, and of their weights.
        """
        term = self.weights.term
        run = train_rows(self.weights.kind, term.width, self.solver)
        chunk = min(rows_per_chunk(self.weights, self.rows), max(64, n_epoch_rows // 16))
        cancelled, merging = Event(), Lock()

        def work(thread: int) -> float:
            own = rows_of_thread(order, thread, self.n_threads)
            with merging:
                tables, replicas = self._tables_for(thread)
            scratch = term.new_scratch(self.weights.n_outputs)
            slopes = aligned_zeros((self.weights.n_outputs + 16,))[:-16]  # on its own cache line
            arguments = (self.rows, self.targets, self.sample_weight)
            summed = 0.0
            for start, stop in split_range(len(own), chunk):
                schedule.mean_squared_norm = self._factor_square()
                steps = schedule.steps((n_before + len(order) * start / len(own)) / n_epoch_rows)
                sums = run(*arguments, own[start:stop], loss, tables, steps, scratch, slopes)
                summed += sums[0]
                with merging:
                    schedule.observe(sums[1], stop - start)
                    for replica in replicas:
                        replica.merge(MERGE_GAIN / self.n_threads)
                    advance(stop - start)
                if cancelled.is_set() or not math.isfinite(summed):
                    break
            return summed

        sample_weight = self.examples.sample_weight
        weight = float(
            (sample_weight if len(order) == len(sample_weight) else sample_weight[order]).sum()
        )
        try:
            summed = sum(run_all(work, range(self.n_threads), self.n_threads))
        finally:
            cancelled.set()
        return summed, weight

    def _factor_square(self) -> float:
        """The mean squared length of one output's vector, over a sample of the entries."""
        sample = self.blocks["features"].vectors[self._sampled]
        return float(np.vdot(sample, sample)) / max(1, len(sample) * self.weights.n_outputs)

    def _tables_for(self, thread: int) -> tuple[Tables, list[Replica]]:
        blocks, replicas = dict(self.blocks), []
        if len(self.hot):
            first = self.weights.n_features + thread * len(self.hot)
            for array in blocks["features"]:
                replicas.append(Replica(array, self.hot, array[first : first + len(self.hot)]))
            blocks["shared"] = Block(*(aligned_zeros(array.shape) for array in blocks["shared"]))
            for real, copy in zip(self.blocks["shared"], blocks["shared"], strict=True):
                replicas.append(Replica(real, np.zeros(1, np.int64), copy))
        flat = {name: Block(*(array.ravel() for array in block)) for name, block in blocks.items()}
        tables = self.weights.tables()._replace(**flat)  # type: ignore[arg-type]
        return tables, [replica for replica in replicas if replica.copy.size]


@kernel
def _add_noise(vectors: Any, features: Any, noise: Any, mask: Any, add: bool, seed: int) -> None:
    for feature in features:
        row, window = unsigned(feature), mix64(feature + (seed << 32)) % unsigned(_NOISE_SIZE)
        for column in range(vectors.shape[1]):
            number = noise[window + unsigned(column)] * mask[column]
            # Reading fresh memory before writing it would fault each page twice.
            vectors[row, column] = vectors[row, column] + number if add else number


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

    def schedule(self, tuning: Hyperparameters) -> Schedule:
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


def init_weights(job: Job) -> Weights:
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

"""Weights in training: the `InitialState` that runs start from, and each run's `Workspace`.

The *optimiser state* is a dict of arrays that `partial_fit` goes on from. Its keys are part of the
model file:

    counts, pair_counts    the rows that held each feature, and each of Poly2's pairs
    slope_square           the schedule's mean squared gradient
    <block>.cells          the gradient accumulators of the blocks "features", "pairs" and "shared"
    <block>.weight_duals   FTRL's duals; empty for the other rules
    <block>.vector_duals
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from threading import Event, Lock
from typing import Self

import numpy as np

from fieldwise.encoding.column_encoders import (
    MISSING,
    CategoricalEncoder,
    ScaleEncoder,
    has_rare_ids,
)
from fieldwise.encoding.encoder import Encoder
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import aligned_zeros, as_readonly, require_memory
from fieldwise.kernels.rows import Rows, count_features
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.model.scoring import choose_chunk_rows
from fieldwise.model.terms import TERMS, Term
from fieldwise.model.terms.base import CELL, ParameterBlock, Parameters
from fieldwise.model.terms.poly2 import pair_keys
from fieldwise.model.weights import Weights, aligned_copy, require_weights_memory
from fieldwise.solvers.sgd import hogwild
from fieldwise.solvers.sgd.kernel import (
    ACCUMULATORS,
    N_NOISE_OFFSETS,
    PENALTY_SHARE,
    RULES,
    VECTOR_ACCUMULATOR,
    WEIGHT,
    WEIGHT_ACCUMULATOR,
    build_training_kernel,
    fill_noise,
)
from fieldwise.solvers.sgd.schedule import Hyperparameters, Schedule
from fieldwise.training.examples import Examples
from fieldwise.training.holdout import can_hold_out
from fieldwise.training.job import Job

type OptimiserState = dict[str, np.ndarray]

NO_FEATURES = np.zeros(0, np.int64)
_ARRAY_KEYS = ("cells", "vectors", "weight_duals", "vector_duals")
"""The keys of a `ParameterBlock`'s arrays in model files and checkpoints."""


def create_term(job: Job) -> Term:
    term_type, n_fields = TERMS[job.settings.model], len(job.encoder.field_names)
    return term_type(job.settings.n_factors or term_type.default_factors(n_fields), n_fields)


def init_weights(job: Job) -> Weights:
    """Return weights of zero, with the best constant prediction as the intercept."""
    term, n_features, n_outputs = create_term(job), job.encoder.n_features, job.link.n_outputs
    weights = Weights.zeros(
        job.settings.model, term.n_factors, term.n_fields, n_features, n_outputs
    )
    weights.intercept[:] = job.link.best_constant(job.train.targets, job.train.sample_weight)
    return weights


def require_training_memory(weights: Weights, solver: str, n_snapshots: int) -> None:
    """Raise `MemoryError` unless a workspace and `n_snapshots` further copies fit in memory."""
    copies = (1 + n_snapshots) * (1 if RULES[solver].is_descent else 2)
    require_weights_memory(weights.term, weights.n_features, weights.n_outputs, copies)


def fill_untrained(weights: Weights, encoder: Encoder, counts: np.ndarray) -> None:
    """Cold start: give each feature of a table that no row held the mean weights of its column.

    The mean is over rows, so that it moves nothing on average. Among many rare ids, an unseen one
    is like those, and gets the mean over ids.
    """
    spans = pairwise(encoder.offsets)
    for column_encoder, (first, stop) in zip(encoder.column_encoders, spans, strict=True):
        column_counts = counts[first:stop].astype(np.float32)
        untrained = column_counts == 0
        if isinstance(column_encoder, CategoricalEncoder) and column_encoder.is_list:
            untrained[MISSING] = False  # an empty list adds nothing
        if not (column_counts.any() and untrained.any()) or isinstance(
            column_encoder, ScaleEncoder
        ):
            continue
        shares = [(untrained, column_counts)]
        if isinstance(column_encoder, CategoricalEncoder) and has_rare_ids(column_counts):
            shares.append(
                (untrained & (np.arange(stop - first) != MISSING), np.sign(column_counts))
            )
        for array in (weights.linear[first:stop], weights.vectors[first:stop]):
            for is_filled, share in shares:
                if is_filled.any():
                    array[is_filled] = np.einsum("i,i...->...", share / share.sum(), array)


@dataclass(frozen=True)
class InitialState:
    """What all runs of a fit start from: weights, and statistics of the training rows."""

    job: Job
    weights: Weights
    optimiser_state: OptimiserState
    """From earlier training, if any."""
    is_warm_start: bool
    counts: np.ndarray
    """The rows that hold each feature, in earlier training and in the job."""
    pair_counts: np.ndarray
    new_features: np.ndarray
    """Those that the job's rows use for the first time. They get random factors."""
    n_rows: int
    row_size: float
    """The mean of Σx² over a row."""
    n_dense_features: int
    epoch_cost: float
    """An estimate, in SIMD operations."""
    can_hold_out: bool
    """Whether the rows are enough to stop early by default."""

    @classmethod
    def from_job(
        cls, job: Job, weights: Weights | None = None, state: OptimiserState | None = None
    ) -> Self:
        """Count the job's features. With `weights`, warm-start from them and their `state`."""
        is_warm_start = weights is not None
        weights, state = weights or init_weights(job), state or {}
        job_counts = np.zeros(weights.n_features, np.int64)
        for rows in _read_rows(job):
            for first, stop in split_range(len(rows.features), 1 << 24):
                count_features(as_readonly(rows.features[first:stop]), job_counts)
        old_counts = state.get("counts", np.full_like(job_counts, is_warm_start))
        pair_counts = state.get("pair_counts", np.ones(weights.pairs.n_keys, np.int64))
        if weights.term.has_pairs:
            weights, pair_counts = _add_new_pairs(weights, pair_counts, job)
        rows = job.train.rows
        return cls(
            job,
            weights,
            state,
            is_warm_start,
            counts=old_counts + job_counts,
            pair_counts=pair_counts,
            new_features=np.flatnonzero((job_counts > 0) & (old_counts == 0)),
            n_rows=job.n_rows,
            row_size=float(rows.sum_of_squares()) / rows.n_rows,
            n_dense_features=count_dense_features(job_counts, job.n_rows),
            epoch_cost=job.n_rows * weights.row_cost(rows),
            can_hold_out=can_hold_out(job.train.targets),
        )

    def create_schedule(self, hyperparameters: Hyperparameters) -> Schedule:
        job, train, saved = self.job, self.job.train, self.optimiser_state.get("slope_square")
        if saved is None:
            squared_gradient = job.link.mean_squared_gradient(train.targets, train.sample_weight)
        else:
            squared_gradient = float(saved[0])
        return Schedule(
            hyperparameters,
            self.weights.kind,
            job.settings.solver,
            not job.link.is_classifier,
            self.n_rows,
            self.row_size,
            self.n_dense_features,
            squared_gradient,
        )

    def create_workspace(self, schedule: Schedule, n_threads: int) -> Workspace:
        job, term, hot = self.job, self.weights.term, NO_FEATURES
        # Replicas would hide features from the index of pairs, and blur L1's exact zeros.
        if n_threads > 1 and not term.has_pairs and job.settings.l1 == 0:
            row_length = len(job.train.rows.features) / len(job.train)
            hot = hogwild.find_hot_features(self.counts, row_length)
        workspace = Workspace(
            self.weights, job.settings.solver, job.train, self.is_warm_start, n_threads, hot
        )
        if "features.cells" in self.optimiser_state:
            workspace.set_state(self.optimiser_state)
        for name, counts in [("features", self.counts), ("pairs", self.pair_counts)]:
            shares = schedule.compute_penalty_shares(counts)
            workspace.blocks[name].cells[: len(counts), PENALTY_SHARE::CELL] = shares[:, None]
        if term.has_factors:
            workspace.init_factors(self.new_features, schedule.init_std, job.seed)
        return workspace

    def fill_untrained(self, weights: Weights) -> None:
        """Prepare `weights` for rows with features that training never read."""
        if self.job.settings.l1 == 0:  # L1's zeros stay zeros
            fill_untrained(weights, self.job.encoder, self.counts)


def count_dense_features(counts: np.ndarray, n_rows: int) -> int:
    """Count the features that nearly all rows hold, given the rows that hold each."""
    return int(np.count_nonzero(counts >= 0.9 * n_rows))


def _read_rows(job: Job) -> Iterator[Rows]:
    if (windows := job.windows) is None:
        return iter([job.train.rows])
    return (windows.load(index).rows for index in np.flatnonzero(windows.sizes).tolist())


def _add_new_pairs(weights: Weights, counts: np.ndarray, job: Job) -> tuple[Weights, np.ndarray]:
    """Return Poly2's weights and pair `counts`, extended by the pairs in the job's rows."""
    pairs, counts = KeyIndex(weights.pairs.keys()), counts.copy()
    for keys in chain.from_iterable(map(pair_keys, _read_rows(job))):
        positions = pairs.insert(keys)
        if pairs.n_keys > len(counts):
            remedy = "Raise min_frequency, or use model='fm'."
            n_bytes = pairs.n_keys * (80 + 64 * weights.n_outputs)
            require_memory(n_bytes, f"Poly2 with {pairs.n_keys:,} pairs or more", remedy)
            counts = np.pad(counts, (0, 2 * pairs.n_keys - len(counts)))
        count_features(as_readonly(positions), counts)
    padding = ((0, pairs.n_keys - weights.pairs.n_keys), (0, 0))
    extended = replace(weights, pairs=pairs, pair_weights=np.pad(weights.pair_weights, padding))
    return extended, counts[: pairs.n_keys]


class Workspace:
    """A working copy of weights, with the optimiser's state: blocks of arrays with a row per item.

    Unless it is a warm start, the vectors begin at zero. Each thread gets replicas of the `hot`
    features.
    """

    def __init__(
        self,
        weights: Weights,
        solver: str,
        examples: Examples,
        is_warm_start: bool,
        n_threads: int = 1,
        hot: np.ndarray = NO_FEATURES,
    ) -> None:
        self.solver, self.n_threads = solver, n_threads
        self._is_warm_start, self._hot = is_warm_start, hot
        n_features, n_outputs, stride = weights.vectors.shape
        vectors = aligned_zeros((n_features + n_threads * len(hot), n_outputs, stride))
        if is_warm_start:
            vectors[:n_features] = weights.vectors
        self.weights = replace(weights, vectors=vectors[:n_features], shared=weights.shared.copy())
        no_vectors = np.zeros((weights.pairs.n_keys, 0), np.float32)
        self.blocks = {
            "features": self._create_block(weights.linear, vectors),
            "pairs": self._create_block(weights.pair_weights, no_vectors),
            "shared": self._create_block(weights.intercept[None], self.weights.shared[None]),
        }
        self.load(examples)

    def _create_block(self, scalars: np.ndarray, vectors: np.ndarray) -> ParameterBlock:
        n_items, n_outputs = len(vectors), scalars.shape[1]
        cells = aligned_zeros((n_items, n_outputs, CELL))
        cells[..., WEIGHT_ACCUMULATOR] = cells[..., VECTOR_ACCUMULATOR] = 1
        cells[: len(scalars), :, WEIGHT] = scalars
        vectors = vectors.reshape(n_items, math.prod(vectors.shape[1:]))
        duals = [
            aligned_copy(values[:, :0] if RULES[self.solver].is_descent else values)
            for values in (cells[..., WEIGHT], vectors)
        ]
        return ParameterBlock(cells.reshape(n_items, n_outputs * CELL), vectors, *duals)

    def init_factors(self, features: np.ndarray, init_std: float, seed: int) -> None:
        """Give `features` normal random factors; in a warm start, on top of those that they have.

        Each takes a stretch of one short sample, which is far quicker than drawing them all.
        """
        block, term = self.blocks["features"], self.weights.term
        std = np.zeros((self.weights.n_outputs, term.stride), np.float32)
        term.factors_in(std)[:] = init_std  # the padding stays zero
        noise = np.random.default_rng(seed).standard_normal(N_NOISE_OFFSETS + std.size, np.float32)

        def fill(span: tuple[int, int]) -> None:
            chunk = features[slice(*span)]
            for array in (block.vectors, block.vector_duals):
                fill_noise(array, chunk, noise, std.ravel(), self._is_warm_start, seed)

        run_all(fill, split_range(len(features), (1 << 21) // max(1, std.size)), self.n_threads)

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Views of the blocks' arrays, without the threads' replicas."""
        sizes = {"features": self.weights.n_features, "pairs": self.weights.pairs.n_keys}
        return {
            f"{name}.{key}": array[: sizes.get(name)]
            for name, block in self.blocks.items()
            for key, array in zip(_ARRAY_KEYS, block, strict=True)
        }

    def _get_state_arrays(self) -> dict[str, np.ndarray]:
        return {
            key: array for key, array in self.get_arrays().items() if not key.endswith(".vectors")
        }

    def get_state(self) -> OptimiserState:
        """Return a copy of the accumulators and duals."""
        return {key: array.copy() for key, array in self._get_state_arrays().items()}

    def set_state(self, state: OptimiserState) -> None:
        """Take over earlier accumulators and duals.

        There may be more pairs by now, and the state's features may have moved to its "old_to_new".
        """
        for key, array in self._get_state_arrays().items():
            has_moved = key.startswith("features") and "old_to_new" in state
            items = state["old_to_new"] if has_moved else np.arange(len(state[key]))
            if key.endswith("cells"):
                for slot in ACCUMULATORS:
                    array[items, slot::CELL] = state[key][:, slot::CELL]
            else:
                array[items] = state[key]

    def get_weights(self) -> Weights:
        """Return the current weights. Their vectors are views, which the next epoch changes."""

        def copy_scalars(name: str, n_items: int) -> np.ndarray:
            return self.blocks[name].cells[:n_items, WEIGHT::CELL].copy()

        return replace(
            self.weights,
            linear=copy_scalars("features", self.weights.n_features),
            pair_weights=copy_scalars("pairs", self.weights.pairs.n_keys),
            intercept=copy_scalars("shared", 1)[0],
        )

    def load(self, examples: Examples) -> None:
        """Make these the rows that `train` takes."""
        rows = examples.rows
        if len(self._hot):
            n_features = self.weights.n_features
            rows = hogwild.redirect_to_replicas(rows, self._hot, n_features, self.n_threads)
        self.examples, self._rows, n_entries = examples, rows, len(rows.features)
        entries = np.random.default_rng(0).integers(max(1, n_entries), size=min(128, n_entries))
        self._sampled_features = rows.features[entries]
        self._targets = examples.targets.astype(np.float32)
        self._sample_weight = examples.sample_weight.astype(np.float32)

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

        Returns the sums of their weighted training losses and of their sample weights.
        """
        term, n_outputs = self.weights.term, self.weights.n_outputs
        train_rows = build_training_kernel(self.weights.kind, term.width, self.solver)
        chunk_rows = min(choose_chunk_rows(self.weights, self._rows), max(64, n_epoch_rows // 16))
        data = (self._rows, self._targets, self._sample_weight)
        cancelled, merge_lock = Event(), Lock()

        def run_thread(thread: int) -> float:
            indices = hogwild.select_thread_rows(order, thread, self.n_threads)
            with merge_lock:
                params, replicas = self._create_thread_parameters(thread)
            scratch = term.new_scratch(n_outputs)
            outputs = aligned_zeros((n_outputs + 16,))[:-16]  # on a cache line of its own
            loss_sum = 0.0
            for start, stop in split_range(len(indices), chunk_rows):
                schedule.mean_squared_norm = self._estimate_squared_norm()
                n_done = n_before + len(order) * start / len(indices)
                steps = schedule.compute_steps(n_done / n_epoch_rows)
                chunk_loss, squared_gradient_sum = train_rows(
                    *data, indices[start:stop], loss, params, steps, scratch, outputs
                )
                loss_sum += chunk_loss
                with merge_lock:
                    schedule.observe(squared_gradient_sum, stop - start)
                    for replica in replicas:
                        replica.merge(hogwild.MERGE_GAIN / self.n_threads)
                    advance(stop - start)
                if cancelled.is_set() or not math.isfinite(loss_sum):
                    break
            return loss_sum

        sample_weight = self.examples.sample_weight
        uses_all_rows = len(order) == len(sample_weight)
        weight_sum = float((sample_weight if uses_all_rows else sample_weight[order]).sum())
        try:
            return sum(run_all(run_thread, range(self.n_threads), self.n_threads)), weight_sum
        finally:
            cancelled.set()

    def _estimate_squared_norm(self) -> float:
        """The mean squared norm of one output's vector, over a sample of the entries."""
        sample = self.blocks["features"].vectors[self._sampled_features]
        return float(np.vdot(sample, sample)) / max(1, len(sample) * self.weights.n_outputs)

    def _create_thread_parameters(self, thread: int) -> tuple[Parameters, list[hogwild.Replica]]:
        """Return the parameters as one thread's kernel takes them, and that thread's replicas."""
        features, pairs, shared = self.blocks.values()
        replicas = []
        if n_hot := len(self._hot):
            first = self.weights.n_features + thread * n_hot
            for array in features:
                replicas.append(hogwild.Replica(array, self._hot, array[first : first + n_hot]))
            shared = ParameterBlock(*(aligned_zeros(array.shape) for array in shared))
            for original, copy in zip(self.blocks["shared"], shared, strict=True):
                replicas.append(hogwild.Replica(original, np.zeros(1, np.int64), copy))
        params = self.weights.to_parameters()._replace(
            features=_flatten(features), pairs=_flatten(pairs), shared=_flatten(shared)
        )
        return params, [replica for replica in replicas if replica.copy.size]


def _flatten(block: ParameterBlock) -> ParameterBlock:
    return ParameterBlock(*(array.ravel() for array in block))

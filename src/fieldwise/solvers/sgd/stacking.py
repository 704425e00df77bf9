"""Stack an FM with target-encoded crosses of columns, for tables that are too long for MCMC.

The FM's residuals on a sample select the crosses. One more pass over the training rows gathers the
target statistics of each combination that a cross takes. A ridge regression on the holdout then
combines those with the FM's score. Its terms become the weights of crosses and single features, so
the result is an ordinary `Model`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import unsigned
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.kernels.vectors import prefetch
from fieldwise.model.crosses import MAX_ARITY, Crosses, combination_key, features_by_column
from fieldwise.model.model import Model
from fieldwise.model.scoring import score
from fieldwise.model.weights import Weights
from fieldwise.solvers.crosses.keys import Cross, Keys
from fieldwise.solvers.crosses.screening import CrossScreen
from fieldwise.solvers.crosses.target_encoding import (
    ALL_INPUTS,
    encode_binary_target,
    encode_real_target,
)
from fieldwise.solvers.sgd.epochs import LocalDataset
from fieldwise.training.examples import Examples
from fieldwise.training.holdout import can_hold_out
from fieldwise.training.job import Job
from fieldwise.training.stacking import compute_gradients, fit_correction

COUNTS, TARGETS, GRADIENTS, HESSIANS = range(N_SUMS := 4)
"""A combination's sums, weighted by `sample_weight`. The derivatives are at the FM's scores."""

_MIN_ROWS = 20_000
_MAX_PAIRS, _MAX_TRIPLES = 16, 12
_MAX_SCREENED_ENTRIES = 6_000_000
_MAX_REGRESSION_ROWS = 50_000
_MAX_COMBINATIONS = 4_000_000
_WINDOW_ENTRIES_PER_COMBINATION = 4
"""Out-of-core, this ties the number of combinations to a window's size, and so to the memory."""
_MIN_FM_COEFFICIENT = 0.05
_CHUNK_ROWS = 1 << 18
_PREFETCH_DISTANCE = 16


def can_stack(job: Job) -> bool:
    """Whether the settings leave the model open, and the data suits target encoding."""
    settings, encoder = job.settings, job.encoder
    has_default_penalties = settings.l2 is None and not settings.l1
    return (
        settings.model == "auto"
        and has_default_penalties
        and settings.fit_linear
        and settings.early_stopping is not False
        and job.n_rows >= _MIN_ROWS
        and job.link.loss in ("logistic", "squared")
        and encoder.input_columns is not None
        # A history differs between training rows and new ones, so its statistics would mislead.
        and not any(side.is_history for side in encoder.sides)
        and can_hold_out(job.train.targets)
    )


def stack_crosses(
    job: Job, fm: Weights, train: LocalDataset, holdout: Examples
) -> CrossStack | None:
    """Stack `fm`, which was trained on `train`. Returns None unless the holdout gains."""
    if not (statistics := _select_crosses(job, fm, _sample_rows(train, job.seed))):
        return None
    mean = float(np.average(job.train.targets, weights=job.train.sample_weight))
    stack = CrossStack(statistics, np.zeros(0), mean if job.link.is_classifier else None)
    stack.add_dataset(job, fm, train)
    holdout = job.merge_copies(holdout)
    stride = -(-len(holdout) // (_MAX_REGRESSION_ROWS + 1))
    return stack if stack.fit(job, fm, holdout.take(np.arange(0, len(holdout), stride))) else None


def _sample_rows(dataset: LocalDataset, seed: int) -> Examples:
    examples, order = next(dataset.shuffle_windows(np.random.default_rng(seed)))
    n_rows = _MAX_SCREENED_ENTRIES * len(examples) // len(examples.rows.features)
    return examples.take(np.sort(order[:n_rows]))


def _select_crosses(job: Job, fm: Weights, sample: Examples) -> list[StreamingTargetStatistics]:
    """Return empty statistics for the columns of the most promising crosses, then for those."""
    features, row_sums = _compute_row_statistics(job, fm, sample)
    gradients, hessians = row_sums[:, [GRADIENTS, HESSIANS]].T.astype(np.float32)
    if not job.link.is_classifier:
        noise_variance = np.float32(gradients @ gradients / hessians.sum() + 1e-9)
        gradients, hessians = gradients / noise_variance, hessians / noise_variance
    columns = {
        column: Keys.from_features([features[column]])
        for column, column_encoder in enumerate(job.encoder.column_encoders)
        if column_encoder.is_one_hot
    }
    screen = CrossScreen(columns, sample.targets, job.n_threads)
    crosses: dict[Cross, Keys] = {}
    for max_crosses in (_MAX_PAIRS, _MAX_TRIPLES):
        for cross in screen.select(crosses, gradients, hessians, max_crosses):
            crosses[cross] = Keys.from_features([features[column] for column in cross])

    budget = max(_MAX_COMBINATIONS, len(job.train))
    if job.windows:
        n_entries = len(job.train.rows.features)
        budget = min(_MAX_COMBINATIONS, n_entries // _WINDOW_ENTRIES_PER_COMBINATION)
    # Each cross shares in the budget by its size, but a small one has all that it needs.
    scale = budget / max(1, sum(keys.n_keys for keys in crosses.values()))
    singles: list[Cross] = [(column,) for column in sorted(set().union(*crosses))]
    capacities = dict.fromkeys(singles, job.encoder.n_features)
    capacities |= {cross: max(10_000, int(scale * keys.n_keys)) for cross, keys in crosses.items()}
    return [
        StreamingTargetStatistics(np.array([*cross, -1, -1][:MAX_ARITY]), capacity)
        for cross, capacity in capacities.items()
    ]


def _compute_row_statistics(
    job: Job, fm: Weights, examples: Examples
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' features by column, and what each row adds to a combination's sums."""
    targets, sample_weight = examples.targets, examples.sample_weight
    scores = score(fm, examples.rows, job.n_threads)[:, 0]
    noise_variance = None if job.link.is_classifier else 1
    gradients, hessians = compute_gradients(scores, targets, sample_weight, noise_variance)
    row_sums = np.column_stack([sample_weight, sample_weight * targets, gradients, hessians])
    return features_by_column(examples.rows, job.encoder.offsets), row_sums


@dataclass
class CrossStack:
    """Target statistics, and the regression that combines them with an FM's score."""

    statistics: list[StreamingTargetStatistics]
    """Those of single columns come first."""
    coefficients: np.ndarray
    """The FM's, the intercept, then equally many for each of the `statistics`."""
    base_rate: float | None
    """The share of positive rows, or None for a real target."""

    def add_dataset(self, job: Job, fm: Weights, dataset: LocalDataset) -> None:
        job.progress.start("Counting crosses", len(dataset))
        for examples, order in dataset.shuffle_windows(np.random.default_rng(job.seed)):
            self.add_rows(job, fm, examples, order)

    def add_rows(self, job: Job, fm: Weights, examples: Examples, indices: np.ndarray) -> None:
        """Add the rows at `indices` to the target statistics."""

        def add_chunk(chunk: np.ndarray) -> None:
            features, row_sums = _compute_row_statistics(job, fm, examples.take(np.sort(chunk)))
            run_all(lambda cross: cross.add(features, row_sums), self.statistics, job.n_threads)

        for start, stop in split_range(len(indices), _CHUNK_ROWS):
            add_chunk(indices[start:stop])
            job.progress.advance(stop - start)

    def fit(self, job: Job, fm: Weights, holdout: Examples) -> bool:
        """Fit the coefficients to the `holdout`, and return whether they gain over the FM."""
        targets, sample_weight = holdout.targets, holdout.sample_weight
        features = features_by_column(holdout.rows, job.encoder.offsets)
        encoded = run_all(
            lambda cross: self._encode(cross.look_up(features)), self.statistics, job.n_threads
        )
        inputs = np.hstack([np.ones((len(holdout), 1), np.float32), *encoded])
        scores = score(fm, holdout.rows, job.n_threads)[:, 0].astype(float)
        squared_error = np.average((scores - targets) ** 2, weights=sample_weight)
        noise_variance = None if job.link.is_classifier else squared_error + 1e-9
        # Heavy rows are no more evidence than light ones: a sandwich estimate finds their unit.
        squares = (targets - (expit(scores) if job.link.is_classifier else scores)) ** 2 + 1e-12
        sample_weight = sample_weight * (sample_weight @ squares) / (sample_weight**2 @ squares)
        correction = fit_correction(inputs, scores, scores, targets, sample_weight, noise_variance)
        if (
            correction is None
            or (fm_coefficient := 1 + correction.base_coefficient) < _MIN_FM_COEFFICIENT
        ):
            return False
        self.coefficients = np.append(fm_coefficient, correction.coefficients)
        return True

    def _encode(self, sums: np.ndarray) -> np.ndarray:
        """Return the regression's inputs for each combination; all 0 for an unseen one."""
        sums = sums.astype(np.float32)
        newton_steps = [sums[:, GRADIENTS] / (sums[:, HESSIANS] + l2) for l2 in (1, 10)]
        if self.base_rate is None:
            return np.column_stack([*newton_steps, *encode_real_target(sums)])
        encoded = encode_binary_target(sums, sums[:, COUNTS], self.base_rate, ALL_INPUTS)
        return np.column_stack([*newton_steps, encoded])

    @property
    def _single_columns(self) -> list[StreamingTargetStatistics]:
        return [cross for cross in self.statistics if cross.columns[1] < 0]

    def _compute_effects(self) -> list[np.ndarray]:
        """Return, for each of the `statistics`, what its combinations add to the score."""
        by_cross = self.coefficients[2:].reshape(len(self.statistics), -1).astype(np.float32)
        return [
            self._encode(cross.sums) @ coefficients
            for cross, coefficients in zip(self.statistics, by_cross, strict=True)
        ]

    def add_to(self, fm: Model) -> Model:
        """Return the stacked model."""
        singles, effects = self._single_columns, self._compute_effects()
        weights, crossed = fm.weights.rescale(self.coefficients[0]), self.statistics[len(singles) :]
        weights.intercept += np.float32(self.coefficients[1])
        for column, effect in zip(singles, effects, strict=False):
            weights.linear[column.members[:, 0], 0] += effect
        crosses = Crosses(
            np.array([cross.columns for cross in crossed], np.int32),
            np.concatenate([cross.members for cross in crossed]),
            np.concatenate(effects[len(singles) :], dtype=np.float32)[:, None],
        )
        return replace(fm, weights=weights, crosses=crosses)

    def remove_from(self, model: Model) -> Model:
        """The inverse of `add_to`."""
        weights = model.weights.copy()
        weights.intercept -= np.float32(self.coefficients[1])
        for column, effect in zip(self._single_columns, self._compute_effects(), strict=False):
            weights.linear[column.members[:, 0], 0] -= effect
        return replace(model, weights=weights.rescale(1 / self.coefficients[0]), crosses=None)

    def reindex(self, old_to_new: np.ndarray) -> CrossStack:
        padded = np.append(old_to_new, -1).astype(np.int32)
        statistics = [
            StreamingTargetStatistics(old.columns, old.capacity, padded[old.members], old.sums)
            for old in self.statistics
        ]
        return replace(self, statistics=statistics)

    def to_state(self) -> dict[str, np.ndarray]:
        """The arrays for the model file, which holds the crosses' members already."""
        headers = [[*cross.columns, len(cross.sums), cross.capacity] for cross in self.statistics]
        features = [column.members[:, 0] for column in self._single_columns]
        sums = [cross.sums for cross in self.statistics]
        return {
            "stack_tallies": np.array(headers),
            "stack_features": np.concatenate(features),
            "stack_sums": np.concatenate(sums, dtype=np.float32),
            "stack_coefficients": self.coefficients,
            "stack_base_rate": np.array([] if self.base_rate is None else [self.base_rate]),
        }

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray], crosses: Crosses) -> Self:
        """Raises `ValueError` if the two do not match: they may have come from a file."""
        single_members = np.full((len(state["stack_features"]), MAX_ARITY), -1, np.int32)
        single_members[:, 0] = state["stack_features"]
        headers = state["stack_tallies"]
        columns, (sizes, capacities) = headers[:, :-2], headers[:, -2:].T
        bounds = np.cumsum(sizes)[:-1]
        members = np.split(np.vstack([single_members, crosses.members]), bounds)
        sums = np.split(state["stack_sums"], bounds)
        statistics = map(StreamingTargetStatistics, columns, capacities, members, sums, strict=True)
        base_rate = next(iter(state["stack_base_rate"]), None)
        stack = cls(list(statistics), state["stack_coefficients"], base_rate)
        is_valid = (
            all(np.isfinite(array).all() for array in state.values())
            and stack.coefficients[0] > 0
            and (state["stack_sums"][:, COUNTS] >= 0).all()
            and np.array_equal(columns[len(stack._single_columns) :], crosses.columns)
        )
        if not is_valid:
            raise ValueError("the target statistics do not fit the crosses")
        return stack


class StreamingTargetStatistics:
    """The sums of each combination that one cross takes, gathered chunk by chunk.

    `columns` and `members` are as in `Crosses`; a single column counts as a cross of one. Past
    `capacity` combinations it takes no new ones. Rows come shuffled, so it has the common ones.
    """

    def __init__(
        self,
        columns: np.ndarray,
        capacity: int,
        members: np.ndarray | None = None,
        sums: np.ndarray | None = None,
    ) -> None:
        self.columns, self.capacity = columns, capacity
        self.members = np.zeros((0, MAX_ARITY), np.int32) if members is None else members
        self.sums = np.zeros((0, N_SUMS)) if sums is None else sums.astype(float)
        self._index = KeyIndex(_compute_keys(self.members.T, range(MAX_ARITY)))
        if self.sums.shape != (self._index.n_keys, N_SUMS):
            raise ValueError("the target statistics do not fit their combinations")

    def add(self, features: np.ndarray, row_sums: np.ndarray) -> None:
        """`features` is as `features_by_column` gives, and `row_sums` is float64 (rows, sums)."""
        keys, n_old = _compute_keys(features, self.columns), len(self.sums)
        positions, n_done = np.empty(len(keys), np.int32), 0
        while n_done < len(keys) and (room := self.capacity - self._index.n_keys) > 0:
            stop = n_done + max(room, 4096)
            positions[n_done:stop], n_done = self._index.insert(keys[n_done:stop]), stop
        positions[n_done:] = self._index.find(keys[n_done:])
        if n_new := self._index.n_keys - n_old:
            new_rows, sample_rows = np.flatnonzero(positions >= n_old), np.empty(n_new, np.int64)
            sample_rows[positions[new_rows] - n_old] = new_rows  # one for each new combination
            new_members = features[self.columns[None], sample_rows[:, None]]
            self.members = np.vstack([self.members, new_members])
            self.sums = np.vstack([self.sums, np.zeros((n_new, N_SUMS))])
        _add_row_sums(positions, row_sums, self.sums)

    def look_up(self, features: np.ndarray) -> np.ndarray:
        """Return the sums of each row's combination, or zeros for an unseen one."""
        positions = self._index.find(_compute_keys(features, self.columns))
        return self.sums[positions] * (positions >= 0)[:, None]


def _compute_keys(features: np.ndarray, columns: Iterable[int]) -> np.ndarray:
    """Hash each row's `features` in the three `columns`."""
    keys = np.empty(features.shape[1], np.int64)
    _fill_keys(*(as_readonly(features[column]) for column in columns), keys)
    return keys


@kernel
def _fill_keys(first: Any, second: Any, third: Any, keys: Any) -> None:
    for row in range(len(keys)):
        keys[row] = combination_key(first[row], second[row], third[row])


@kernel
def _add_row_sums(positions: Any, row_sums: Any, sums: Any) -> None:
    for row in range(len(positions)):
        ahead = positions[min(row + _PREFETCH_DISTANCE, len(positions) - 1)]
        prefetch(sums, N_SUMS * np.int64(max(0, ahead)))
        if positions[row] >= 0:
            for slot in range(N_SUMS):
                sums[unsigned(positions[row]), slot] += row_sums[row, slot]

"""Boost trees with early stopping on the validation rows, then refit their leaves on all rows."""

from dataclasses import replace
from itertools import product

import numpy as np

from fieldwise.encoding.column_encoders import ColumnEncoder, NumericEncoder
from fieldwise.interrupts import raise_if_cancelled
from fieldwise.model.model import Model, create_linear_model
from fieldwise.model.trees import DEPTH, N_LEAVES, Trees
from fieldwise.solvers.trees.inputs import InputEncoding, assign_codes, find_thresholds
from fieldwise.solvers.trees.kernels import (
    Ensemble,
    SplitScratch,
    add_tree,
    build_split_kernel,
    compute_derivatives,
)
from fieldwise.training.holdout import RowStructure, ValidationSet
from fieldwise.training.job import Job
from fieldwise.training.validation import EarlyStopping

_MIN_ROWS = 500
_LEARNING_RATE = 0.25
_N_REPLAYS, _REPLAY_RATE = 3, 0.125
"""Several small steps on the same splits gain what a low learning rate does, at less cost."""
_L2 = 10.0
"""On a leaf's value, in units of the hessian."""
_TREES_PER_ROUND, _MAX_ROUNDS, _PATIENCE = 25, 60, 4
_INPUT_SHARE, _MAX_INPUTS = 0.7, 24
"""Each tree chooses among a random sample of the inputs."""
_MAX_SPLIT_ROWS, _MAX_LEAF_ROWS = 100_000, 1_000_000
_THRESHOLD_ROWS = 20_000


def can_boost(job: Job) -> bool:
    return bool(job.encoder.column_encoders) and len(job.train) >= _MIN_ROWS


def _may_split(encoder: ColumnEncoder, structure: RowStructure) -> bool:
    """Not on a forecast's time. Trees would put down to it what other columns explain, miss that
    when it recurs, and carry the noise of the last rows into the future.
    """
    is_calendar_unit = isinstance(encoder, NumericEncoder) and encoder.is_calendar_unit
    return is_calendar_unit or not structure.is_forecast or encoder.column != structure.time_column


class BoostedTrees:
    """A learner of the stack. Call `fit_splits`, and then `fit_leaves` if it is to be kept."""

    def __init__(self, job: Job, validation: ValidationSet) -> None:
        self.job, self.validation = job, validation
        self.rng = np.random.default_rng(job.seed)
        self.intercept = job.link.best_constant(job.train.targets, job.train.sample_weight)
        self.splits = np.zeros((0, DEPTH, 2), np.int64)
        """Each split's position in `columns`, and its position in that column's `thresholds`."""
        self.columns: list[int] = []
        self.thresholds: list[np.ndarray] = []

    def fit_splits(self) -> np.ndarray | None:
        """Return the scores of the validation rows, or None if no column can be split."""
        job, valid = self.job, self.validation.examples
        is_train = np.ones(len(job.train), bool)
        is_train[self.validation.held_out] = False
        self.encoding = InputEncoding.fit(job, is_train)
        rows = self.rng.permutation(np.flatnonzero(is_train))[:_MAX_SPLIT_ROWS]
        values = self.encoding.read_training_rows(rows)
        thresholds = [find_thresholds(by_row[:_THRESHOLD_ROWS]) for by_row in values]
        self.columns = [
            column
            for column, encoder in enumerate(job.encoder.column_encoders)
            if len(thresholds[column]) and _may_split(encoder, job.structure)
        ]
        self.thresholds = [thresholds[column] for column in self.columns]
        if not self.columns:
            return None
        values = np.hstack([values, self.encoding.read_new_rows(valid.rows)])
        ensemble = self._create_ensemble(rows, values)
        del values

        n_sampled = min(_MAX_INPUTS, int(np.ceil(_INPUT_SHARE * len(self.columns))))
        scratch = SplitScratch.create(len(rows), n_sampled, job.link.n_outputs)
        find_splits = build_split_kernel(scratch.vectors.shape[1])
        splits = np.zeros((_MAX_ROUNDS, _TREES_PER_ROUND, DEPTH, 2), np.int64)
        leaves = np.zeros((N_LEAVES, job.link.n_outputs), np.float32)
        stopping, best_scores = EarlyStopping(True, _MAX_ROUNDS, _PATIENCE), None
        for round_, round_splits in enumerate(splits, 1):
            for tree_splits in round_splits:
                raise_if_cancelled()
                inputs = np.sort(self.rng.permutation(len(self.columns))[:n_sampled])
                compute_derivatives(ensemble, job.link.code)
                find_splits(ensemble, inputs, _L2, scratch, tree_splits)
                add_tree(ensemble, tree_splits, _LEARNING_RATE, _L2, leaves)
            scores = ensemble.scores[:, len(rows) :].T.copy()
            if stopping.update(round_, job.measure(scores, valid)):
                best_scores = scores
            if stopping.should_stop(round_):
                break
        self.splits = splits[: stopping.best_epoch].reshape(-1, DEPTH, 2)
        return best_scores

    def fit_leaves(self) -> Model:
        """Replay the splits on all rows."""
        job = self.job
        encoding = InputEncoding.fit(job, np.ones(len(job.train), bool), self.encoding)
        rows = np.sort(self.rng.permutation(len(job.train))[:_MAX_LEAF_ROWS])
        ensemble = self._create_ensemble(rows, encoding.read_training_rows(rows))
        leaves = np.zeros((len(self.splits), N_LEAVES, job.link.n_outputs), np.float32)
        step = np.zeros_like(leaves[0])
        for _, tree in product(range(_N_REPLAYS), range(len(leaves))):
            raise_if_cancelled()
            compute_derivatives(ensemble, job.link.code)
            add_tree(ensemble, self.splits[tree], _REPLAY_RATE, _L2, step)
            leaves[tree] += step
        inputs, bins = self.splits[..., 0], self.splits[..., 1]
        starts = np.cumsum([0, *map(len, self.thresholds)])
        thresholds = np.concatenate(self.thresholds)[starts[inputs] + bins]
        columns = np.array(self.columns, np.int32)[inputs]
        model = create_linear_model(job.encoder, job.link)
        model.weights.intercept[:] = self.intercept
        return replace(model, trees=Trees(encoding.positions, columns, thresholds, leaves))

    def _create_ensemble(self, rows: np.ndarray, values: np.ndarray) -> Ensemble:
        """`values` has the inputs of the training `rows`, and then of any to be only scored."""
        pairs = zip(self.thresholds, self.columns, strict=True)
        codes = np.array([assign_codes(limits, values[column]) for limits, column in pairs])
        scores = np.repeat(self.intercept.astype(np.float32)[:, None], values.shape[1], axis=1)
        return Ensemble(
            codes=np.ascontiguousarray(codes.T),
            codes_by_input=codes,
            n_bins=np.array([len(thresholds) + 1 for thresholds in self.thresholds]),
            targets=self.job.train.targets[rows].astype(np.float32),
            sample_weight=self.job.evidence_weight[rows].astype(np.float32),
            scores=scores,
            gradients=np.zeros((len(scores), len(rows)), np.float32),
            hessians=np.zeros((len(scores), len(rows)), np.float32),
            row_leaves=np.zeros(values.shape[1], np.uint8),
        )

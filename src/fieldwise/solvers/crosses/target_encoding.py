"""Target encoding, and for a binary target a logistic regression on its out-of-fold form.

Weights that add up to a logit share the credit for a rare outcome, so a cause that is enough by
itself, such as a forbidden pair, is underrated. A key's own rate of positives has no such fault.
Each input belongs to one column or cross, so the regression folds into the weights of its keys.
A *weak cross* is too weak for the sampler, and enters the model by target encoding alone.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fieldwise.encoding.encoder import Encoder
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import run_all
from fieldwise.model.losses import Link
from fieldwise.model.model import Model, create_linear_model
from fieldwise.solvers.crosses.keys import Cross, Keys, build_crosses
from fieldwise.training.examples import Examples
from fieldwise.training.holdout import RowStructure, ValidationSet
from fieldwise.training.job import Job
from fieldwise.training.stacking import fit_logistic_ridge

FEW_INPUTS, ALL_INPUTS = 4, 8
"""How many inputs `encode_binary_target` makes of a key. Few are for a model of format 1."""
_MAX_FIT_ROWS = 60_000
_MIN_EVENTS = 300
_N_FOLDS = 30
_SMOOTHING_ROWS = (1, 12)
"""A key's mean target is shrunk towards the overall one twice, by these numbers of pseudo-rows."""
_LOG_COUNT_SCALE = 0.7
_EVENTS_PER_COEFFICIENT = 40
"""With so many rows of the rarer class, the regression gets a weaker ridge and a refit."""


def encode_real_target(sums: np.ndarray) -> list[np.ndarray]:
    """Inputs by key for a centred real target: smoothed means and counts, all 0 for an unseen key.

    `sums` has the weight of each key's rows, and their weighted targets.
    """
    means = [sums[:, 1] / (sums[:, 0] + prior) for prior in _SMOOTHING_ROWS]
    return [*means, *_encode_counts(sums[:, 0])]


def encode_binary_target(
    sums: np.ndarray, counts: np.ndarray, base_rate: float, n_inputs: int
) -> np.ndarray:
    """(keys, inputs): smoothed rates and log counts, all 0 for an unseen key.

    `sums` has the weight of each key's rows and of its positive rows. Rates go on the arcsine
    scale, which stabilises their variance.
    """
    rows, positives, base = sums[:, 0], sums[:, 1], np.float32(base_rate)
    rates = [(positives + prior * base) / (rows + prior) for prior in _SMOOTHING_ROWS]
    angles = np.arcsin(np.sqrt(np.clip(rates, 0, 1))) - np.arcsin(np.sqrt(base))
    inputs = [angles * 4, *_encode_counts(counts)]
    if n_inputs == ALL_INPUTS:
        by_class = np.maximum([positives, rows - positives], 0)
        inputs += [np.log1p(by_class) * _LOG_COUNT_SCALE, np.minimum(by_class, 1)]
    return np.vstack(inputs, dtype=np.float32).T


def _encode_counts(counts: np.ndarray) -> list[np.ndarray]:
    return [np.log1p(counts, dtype=np.float32) * _LOG_COUNT_SCALE, counts > 0]


class TargetStatistics(NamedTuple):
    """The target statistics of one column or cross."""

    keys: Keys
    sums: np.ndarray
    """float32 (keys, 2): the weight of each key's rows, and of its positive rows."""
    is_weak: bool
    """Whether this is a weak cross, in which a key with one row counts as unseen. Most of its keys
    are such, and tell next to nothing."""

    def encode_keys(self, base_rate: float, n_inputs: int) -> np.ndarray:
        """Each key's inputs, as new rows get them."""
        return self._encode(self.sums, self.keys.counts, base_rate, n_inputs)

    def encode_new_rows(
        self, features: list[np.ndarray], base_rate: float, n_inputs: int
    ) -> np.ndarray:
        """`features` has each of its columns' feature in each row."""
        codes = np.minimum(Keys.from_features(features, self.keys).codes, self.keys.n_keys)
        return np.pad(self.encode_keys(base_rate, n_inputs), ((0, 1), (0, 0)))[codes]

    def encode_out_of_fold(
        self,
        rows: np.ndarray,
        folds: np.ndarray,
        examples: Examples,
        base_rate: float,
        structure: RowStructure,
    ) -> np.ndarray:
        """The inputs of training `rows`, which must not see their own fold's targets."""
        codes = self.keys.codes
        key_folds = KeyIndex().insert(codes.astype(np.int64) * (_N_FOLDS + 1) + folds)
        in_fold = _sum_targets(key_folds, 0, examples)[key_folds[rows]]
        sums, counts = (
            self.sums[codes[rows]] - in_fold,
            self.keys.count_others(structure)[codes[rows]],
        )
        return self._encode(sums, counts, base_rate, ALL_INPUTS)

    def _encode(
        self, sums: np.ndarray, counts: np.ndarray, base_rate: float, n_inputs: int
    ) -> np.ndarray:
        inputs = encode_binary_target(sums, counts, base_rate, n_inputs)
        return inputs * (counts > 1)[:, None] if self.is_weak else inputs


def _find_features(
    rows: Rows, group_of: np.ndarray, crosses: Iterable[Cross]
) -> dict[int, np.ndarray]:
    """For each column of the `crosses`, its feature in each row; -1 if a matrix's row has none."""
    groups = sorted(set().union(*crosses))
    slots = np.full(group_of.max() + 1, -1)  # the other groups go to a spare last line
    slots[groups] = np.arange(len(groups))
    features = np.full((len(groups) + 1, rows.n_rows), -1, np.int32)
    row_of = np.repeat(np.arange(rows.n_rows, dtype=np.int32), np.diff(rows.starts))
    features[slots[group_of][rows.features], row_of] = rows.features
    return dict(zip(groups, features, strict=False))


def _sum_targets(codes: np.ndarray, size: int, examples: Examples) -> np.ndarray:
    weights = (examples.sample_weight, examples.sample_weight * examples.targets)
    return np.column_stack([np.bincount(codes, weight, size) for weight in weights]).astype("f4")


@dataclass(frozen=True)
class TargetRegression:
    """A logistic regression on the target encodings of columns and crosses."""

    statistics: dict[Cross, TargetStatistics]
    """A column comes first."""
    coefficients: np.ndarray
    """The intercept, then equally many for each of the `statistics`."""
    weight_unit: float
    """The user's sample weight that counts as 1 in the statistics."""
    validation_inputs: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    has_many_events: bool = False
    """Whether they suffice to refit the coefficients on the validation rows."""

    def add_rows(self, job: Job, group_of: np.ndarray) -> TargetRegression:
        """The same coefficients, on statistics that include the job's rows."""
        weights = job.evidence_weight * (job.train.mean_weight / self.weight_unit)
        examples, statistics = replace(job.train, sample_weight=weights), {}
        features = _find_features(job.train.rows, group_of, self.statistics)
        for cross, (previous, previous_sums, is_weak) in self.statistics.items():
            keys = Keys.from_features(
                [features[group] for group in cross], previous, job.structure.shares
            )
            sums = _sum_targets(keys.codes, keys.n_keys, examples)
            sums[: previous.n_keys] += previous_sums
            statistics[cross] = TargetStatistics(keys, sums, is_weak)
        return replace(self, statistics=statistics)

    def to_model(self, encoder: Encoder, link: Link) -> Model:
        """Fold the regression into the weights of its keys."""
        model = create_linear_model(encoder, link)
        model.weights.intercept[:] = self.coefficients[0]
        cross_keys, cross_weights, base_rate = {}, [], _estimate_base_rate(self.statistics)
        blocks = self.coefficients[1:].reshape(len(self.statistics), -1)
        for (cross, statistics), block in zip(self.statistics.items(), blocks, strict=True):
            keys = statistics.keys
            by_key = statistics.encode_keys(base_rate, len(block)) @ block
            if len(cross) == 1:
                is_feature = keys.features >= 0
                model.weights.linear[keys.features[is_feature], 0] = by_key[is_feature]
            elif by_key.any():
                cross_keys[cross] = replace(keys, members=keys.members[by_key != 0])
                cross_weights.append(by_key[by_key != 0])
        if not cross_keys:
            return model
        weights = np.concatenate(cross_weights).astype(np.float32)[:, None]
        return replace(model, crosses=build_crosses(cross_keys, weights))


def can_encode_targets(job: Job) -> bool:
    """Whether the target is binary, and its rarer class frequent enough to encode."""
    if job.link.loss != "logistic":
        return False
    n_positives = job.train.targets.sum()
    return min(n_positives, len(job.train) - n_positives) >= _MIN_EVENTS


def fit_target_encoding(
    job: Job,
    validation: ValidationSet,
    group_of: np.ndarray,
    strong: dict[Cross, Keys],
    weak: dict[Cross, Keys],
) -> TargetRegression:
    """Fit the regression to the training rows. A column is a `strong` cross of one."""
    examples, rng = (
        replace(job.train, sample_weight=job.evidence_weight),
        np.random.default_rng(job.seed),
    )
    statistics = {
        cross: TargetStatistics(
            keys, _sum_targets(keys.codes, keys.n_keys, examples), cross in weak
        )
        for cross, keys in (strong | weak).items()
    }
    base_rate = _estimate_base_rate(statistics)
    held_out, folds = validation.held_out, job.structure.assign_folds(len(examples), _N_FOLDS, rng)
    folds[held_out[validation.is_latest[: len(held_out)]]] = _N_FOLDS  # they know only the past
    train = rng.permutation(validation.list_training_rows(len(examples)))[:_MAX_FIT_ROWS]
    rows = np.concatenate([held_out, train])
    n_events = len(examples) * min(base_rate, 1 - base_rate)
    has_many_events = n_events >= _EVENTS_PER_COEFFICIENT * ALL_INPUTS * len(statistics)

    def encode(cross: TargetStatistics) -> np.ndarray:
        return cross.encode_out_of_fold(rows, folds, examples, base_rate, job.structure)

    blocks = run_all(encode, statistics.values(), job.n_threads)
    inputs = np.hstack([np.ones((len(rows), 1), np.float32), *blocks])
    # Among more columns and crosses each tells less, and more of them say the same.
    l2 = max(20, len(statistics) ** 2 / 120) / (10 if has_many_events else 1)
    coefficients = fit_logistic_ridge(
        inputs[len(held_out) :], examples.targets[train], examples.sample_weight[train], l2
    )
    valid_inputs = inputs[: len(held_out)].copy()
    if len(held_out) == 0:
        features = _find_features(validation.examples.rows, group_of, statistics)
        blocks = [
            one.encode_new_rows([features[group] for group in cross], base_rate, ALL_INPUTS)
            for cross, one in statistics.items()
        ]
        valid_inputs = np.hstack([np.ones((len(validation.examples), 1), np.float32), *blocks])
    return TargetRegression(
        statistics, coefficients, job.train.mean_weight, valid_inputs, has_many_events
    )


def _estimate_base_rate(statistics: dict[Cross, TargetStatistics]) -> float:
    rows, positives = next(iter(statistics.values())).sums.sum(axis=0, dtype=np.float64)
    return float((positives + 0.5) / (rows + 1))

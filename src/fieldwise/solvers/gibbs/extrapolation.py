"""Values that no training row had: an unseen id or entity, a first missing cell, a later time.

A score has several terms that read each column, so these functions measure a column's effect on the
whole model, by putting other values into a sample of the training rows.
"""

from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.encoding.column_encoders import (
    FIRST_ID,
    MISSING,
    RARE,
    CategoricalEncoder,
    ScaleEncoder,
    SplineEncoder,
    Vocabulary,
    has_rare_ids,
)
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.roles import sample_evenly
from fieldwise.kernels.rows import Rows
from fieldwise.model.crosses import features_by_column
from fieldwise.model.model import Model, create_linear_model
from fieldwise.model.weights import invert_index_map
from fieldwise.solvers.gibbs.design import Design
from fieldwise.training.background import take_joined_rows
from fieldwise.training.holdout import ValidationSet
from fieldwise.training.job import Job

_MAX_SAMPLE_ROWS, _MIN_SAMPLE_ROWS = 2000, 100
_SAMPLE_WORK = 5e6
"""Sampled rows times their entries times the columns."""
_CERTAIN_LOGIT = 5


def _count_samples(job: Job, n_passes: int) -> int:
    row_length = len(job.train.rows.features) / len(job.train)
    return int(np.clip(_SAMPLE_WORK / row_length / n_passes, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))


def _sample_rows(job: Job, rows: np.ndarray, n_passes: int) -> sparse.csr_array:
    sample = take_joined_rows(job, rows[sample_evenly(len(rows), _count_samples(job, n_passes))])
    return sample.to_matrix(job.encoder.n_features)


def _sample_all_batches(job: Job, n_passes: int) -> sparse.csr_array:
    """A sample that stands for the earlier rows of `partial_fit` too, not for its batch alone."""
    sample = _sample_rows(job, np.arange(len(job.train)), n_passes)
    if not job.previous or not (background := job.previous.model.background):
        return sample
    rng, n_samples = np.random.default_rng(job.seed), _count_samples(job, n_passes)
    n_earlier = int(np.ceil(n_samples * background.n_rows / (background.n_rows + len(job.train))))
    sample = sample[np.resize(rng.permutation(sample.shape[0]), n_samples)]
    means = np.zeros(job.encoder.n_features)
    means[invert_index_map(job.new_to_old)] = background.means
    earlier = _redraw_columns(sample[:n_earlier], means, job.encoder, rng)
    return sparse.vstack([earlier, sample[n_earlier:]], format="csr")


def _redraw_columns(
    matrix: sparse.csr_array, means: np.ndarray, encoder: Encoder, rng: np.random.Generator
) -> sparse.csr_array:
    """Redraw each column on its own to have these `means`. Lists and side tables stay."""
    n_rows, by_feature, blocks = matrix.shape[0], matrix.tocsc(), []
    for group, column in enumerate(encoder.inputs.column_encoders):
        span = slice(*encoder.offsets[group : group + 2])
        if column.sums_to_one:
            shares = np.cumsum(means[span])
            codes = np.searchsorted(shares / shares[-1], (rng.permutation(n_rows) + 0.5) / n_rows)
            blocks.append(sparse.eye_array(column.n_features, format="csr")[codes])
        elif isinstance(column, ScaleEncoder):
            blocks.append(sparse.csr_array(np.tile(means[span], (n_rows, 1))))
        else:
            blocks.append(by_feature[:, span].tocsr())
    return _replace_features(matrix, 0, sparse.hstack(blocks, format="csr", dtype=np.float32))


def _score(model: Model, matrix: sparse.csr_array) -> np.ndarray:
    fields = model.encoder.fields if model.weights.term.uses_fields else None
    return model.score_rows(Rows.from_matrix(matrix, fields))


def _replace_features(
    matrix: sparse.csr_array, first: int, block: sparse.csr_array
) -> sparse.csr_array:
    """The rows with `block` in the place of their features from `first` on."""
    before, after = matrix[:, :first], matrix[:, first + block.shape[1] :]
    return sparse.hstack([before, block, after], format="csr")


# Unseen ids and missing cells


def centre_unseen_values(model: Model, job: Job, design: Design) -> None:
    """Give each value that nothing is known of the expected effect of its column, in place.

    Its vector becomes the column's mean one, and its weight leaves the mean prediction as it was.
    """
    if not job.settings.fit_linear or not (cases := _list_unseen_values(job.encoder, design)):
        return
    encoder, weights = job.encoder, model.weights
    sample = _sample_all_batches(job, len(cases))
    frequencies, usual = sample.mean(axis=0), _average_score(model, sample)
    for groups, code in cases:
        starts = encoder.offsets[groups.start : groups.stop + 1]
        for first, stop in pairwise(starts):
            present = first + np.flatnonzero(frequencies[first:stop])
            for array in (weights.linear, weights.vectors):
                array[first + code] = np.tensordot(frequencies[present], array[present], 1)
        block = sparse.lil_array((1, starts[-1] - starts[0]), dtype=np.float32)
        block[0, starts[:-1] - starts[0] + code] = 1
        block = block.tocsr()[np.zeros(sample.shape[0], np.intp)]
        scores = _score(model, _replace_features(sample, starts[0], block))
        shift = np.zeros(weights.n_outputs)
        for _ in range(1 + 3 * model.link.is_classifier):
            shift += usual - _to_mean_score(model, scores + shift)
        weights.linear[starts[0] + code] += shift


def _average_score(model: Model, matrix: sparse.csr_array) -> np.ndarray:
    return _to_mean_score(model, _score(model, matrix))


def _to_mean_score(model: Model, scores: np.ndarray) -> np.ndarray:
    """The score of the mean prediction."""
    if not model.link.is_classifier:
        return scores.mean(axis=0, dtype=np.float64)
    logs = np.log(model.link.predictions(scores).mean(axis=0) + 1e-12)
    return np.diff(logs) if model.link.n_outputs == 1 else logs


def _list_unseen_values(encoder: Encoder, design: Design) -> list[tuple[slice, int]]:
    """The column encoders that change together, and the code that they then give."""
    encoders, offsets = encoder.inputs.column_encoders, encoder.offsets
    counts = {column.group: column.keys.counts for column in design.all_columns}
    side_keys, cases = {side.key for side in encoder.sides}, []
    for name, members in groupby(range(len(encoders)), lambda group: encoders[group].column):
        groups = list(members)
        first, first_encoder = groups[0], encoders[groups[0]]
        # An empty list adds nothing, and an id's side features would change with it.
        is_list = isinstance(first_encoder, CategoricalEncoder) and first_encoder.is_list
        if is_list or name in side_keys:
            continue
        if not design.is_seen[offsets[groups] + MISSING].any():
            cases.append((slice(first, groups[-1] + 1), MISSING))
        is_unseen = (
            isinstance(first_encoder, Vocabulary) and not design.is_seen[offsets[first] + RARE]
        )
        if is_unseen and not has_rare_ids(counts.get(first, np.zeros(0))):
            cases.append((slice(first, first + 1), RARE))
    return cases


# Entities


def memorise_entities(model: Model, job: Job) -> Model | None:
    """If an id decides the target, the weights that make `model` give each known id its own.

    The learners saw each entity as one observation, and so learned only what holds for new ones.
    """
    groups, encoders = job.structure.groups, job.encoder.inputs.column_encoders
    if groups is None or groups.originals is None or not job.settings.fit_linear:
        return None
    positions = [
        position
        for position, encoder in enumerate(encoders)
        if encoder.column == groups.column
        and isinstance(encoder, Vocabulary)
        and encoder.is_one_hot
    ]
    if not positions:
        return None
    rows = take_joined_rows(job, np.arange(len(job.train)))
    scores = _score(model, rows.to_matrix(job.encoder.n_features))
    wanted = job.train.targets[:, None]
    if model.link.n_outputs > 1:
        wanted = 2 * _CERTAIN_LOGIT * (wanted == np.arange(model.link.n_outputs))
    elif model.link.is_classifier:
        wanted = _CERTAIN_LOGIT * (2 * wanted - 1)
    features = features_by_column(rows, job.encoder.offsets)[positions[0]]
    is_id = features >= job.encoder.offsets[positions[0]] + FIRST_ID
    entities = create_linear_model(model.encoder, model.link)
    shares = is_id / np.bincount(features)[features]
    np.add.at(entities.weights.linear, features, (wanted - scores) * shares[:, None])
    return entities


# Later times


class TimeAxis(NamedTuple):
    """The spline of the time column, whose last knot lies in the future."""

    job: Job
    features: slice
    """All of the column's."""
    knots: slice
    times: np.ndarray
    """Of the knots."""

    @classmethod
    def find(cls, job: Job, design: Design) -> TimeAxis | None:
        encoders, offsets = job.encoder.inputs.column_encoders, job.encoder.offsets
        name = job.structure.time_column
        groups = [group for group, encoder in enumerate(encoders) if encoder.column == name]
        for group in groups:
            encoder, stop = encoders[group], offsets[group + 1]
            if isinstance(encoder, SplineEncoder) and not design.is_seen[stop - 1]:
                features = slice(offsets[groups[0]], offsets[groups[-1] + 1])
                return cls(job, features, slice(offsets[group] + 1, stop), encoder.knots)
        return None

    def extrapolate(self, model: Model, validation: ValidationSet) -> np.ndarray:
        """What the model's trend would add to each validation row past its training rows."""
        job, n_features = self.job, self.job.encoder.n_features
        train = validation.list_training_rows(len(job.train))
        assert job.structure.times is not None
        latest = train[[np.argmax(np.nan_to_num(job.structure.times[train], nan=-np.inf))]]
        last = self._read_times(job.train.rows.take(latest).to_matrix(n_features))
        times = self._read_times(validation.examples.rows.to_matrix(n_features))
        return np.outer(
            np.nan_to_num(np.maximum(times - last, 0)), self._estimate_slope(model, train)
        )

    def build_trend(self, model: Model) -> Model:
        """A model that adds the trend of `model` to the times after the last."""
        trend = create_linear_model(model.encoder, model.link)
        slope = self._estimate_slope(model, np.arange(len(self.job.train)))
        trend.weights.linear[self.knots.stop - 1] = slope * (self.times[-1] - self.times[-2])
        return trend

    def _read_times(self, matrix: sparse.csr_array) -> np.ndarray:
        """Each row's time, or NaN."""
        block = matrix[:, self.knots].astype(np.float64)
        return np.where(block.sum(axis=1) > 0, block @ (self.times - self.times[0]), np.nan)

    def _estimate_slope(self, model: Model, rows: np.ndarray) -> np.ndarray:
        """By output, how much the score of a row rises with its time, among these `rows`."""
        sample = _sample_rows(self.job, rows, n_passes=1)
        donors = sample[np.random.default_rng(0).permutation(sample.shape[0])]
        moved = _replace_features(sample, self.features.start, donors[:, self.features])
        steps = np.nan_to_num(self._read_times(donors) - self._read_times(sample))
        return steps @ (_score(model, moved) - _score(model, sample)) / (steps @ steps or 1)

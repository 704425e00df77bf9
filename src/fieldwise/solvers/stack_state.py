"""A stacked model in parts, and how `partial_fit` goes on from it.

    score = scale · (share · the sampler's score + the offset) + shift + the target encoding's score

The *offset* has the trees, the trend and any entities' weights. They need all rows, so later
batches leave them as they are, and the sampler learns what they get wrong, new ids included. The
target encoding keeps its coefficients, and adds each batch to its statistics.

The state's keys, beside those of `gibbs/warm_start.py`, are part of the model file's format:

    calibration            the scale, then a shift for each output
    share                  which the sampler's evidence does not include yet
    offset_linear          the offset's intercept, then its weights; its trees are the model's
    encoding_terms         each encoded column or cross, padded with -1, and whether it is weak
    encoding_coefficients  as `TargetRegression` has them
    encoding_sums          by feature, then by combination: rows' weight, positives' weight, count
    encoding_unit          the user's sample weight that counts as 1 in those
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from fieldwise.model.crosses import MAX_ARITY, CrossIndex
from fieldwise.model.model import Model, add_models, create_linear_model, scale_model
from fieldwise.model.weights import invert_index_map
from fieldwise.solvers.crosses.keys import Cross, Keys, pad_members
from fieldwise.solvers.crosses.target_encoding import (
    ALL_INPUTS,
    FEW_INPUTS,
    TargetRegression,
    TargetStatistics,
)
from fieldwise.solvers.gibbs.warm_start import State, check_state, require_state
from fieldwise.training.background import map_unjoined_sides
from fieldwise.training.job import Fit, Job, report_damaged_state


@dataclass(frozen=True)
class StackedParts:
    """All of a stacked model but the sampler's posterior mean."""

    calibration: np.ndarray
    share: float = 1.0
    offset: Model | None = None
    encoding: TargetRegression | None = None

    @classmethod
    def create_plain(cls, n_outputs: int) -> Self:
        return cls(np.append(1.0, np.zeros(n_outputs)))

    def add_to_offset(self, model: Model) -> Self:
        return replace(self, offset=add_models(self.offset, model) if self.offset else model)

    def combine(self, posterior_mean: Model) -> Model:
        model = scale_model(posterior_mean, self.share)
        model = add_models(model, self.offset) if self.offset else model
        model = scale_model(model, self.calibration[0])
        model.weights.intercept += self.calibration[1:].astype(np.float32)
        if self.encoding:
            return add_models(model, self.encoding.to_model(model.encoder, model.link))
        return model

    def to_state(self, model: Model) -> State:
        """`model` is what `combine` returned."""
        state = {"calibration": self.calibration, "share": np.array([self.share])}
        if offset := self.offset:
            state["offset_linear"] = np.vstack([offset.weights.intercept, offset.weights.linear])
        return state | (_save_encoding(self.encoding, model) if self.encoding else {})

    @classmethod
    @report_damaged_state()
    def from_previous(cls, previous: Fit, job: Job, group_of: np.ndarray) -> Self:
        """The parts of the `previous` model, for the job's features and with its rows encoded."""
        state, n_outputs = previous.state, job.link.n_outputs
        calibration = state.get("calibration", cls.create_plain(n_outputs).calibration)
        shares = state.get("share", np.ones(1))
        require_state(calibration.shape == (1 + n_outputs,) and calibration[0] > 0, "calibration")
        require_state(shares.shape == (1,) and (share := shares[0]) > 0, "share")
        offset = _restore_offset(previous, job, calibration[0])
        if "encoding_terms" not in state:
            return cls(calibration, share, offset)
        return cls(
            calibration, share, offset, _restore_encoding(previous, job).add_rows(job, group_of)
        )

    def compute_offsets(self, job: Job) -> np.ndarray:
        """(rows, outputs): the offset of each training row."""
        assert self.offset
        weights, side_features = self.offset.weights, map_unjoined_sides(job)
        if side_features is not None:
            weights = replace(weights, linear=weights.linear + side_features @ weights.linear)
        return replace(self.offset, weights=weights).score_rows(job.train.rows)


def _restore_offset(previous: Fit, job: Job, scale: float) -> Model | None:
    """In the job's unit of the target."""
    model, trees = previous.model, previous.model.trees
    if (linear := previous.state.get("offset_linear")) is None:
        require_state(not trees, "offset_linear")
        return None
    require_state(
        linear.shape == (1 + model.weights.n_features, job.link.n_outputs), "offset_linear"
    )
    offset = create_linear_model(job.encoder, job.link)
    offset.weights.intercept[:], offset.weights.linear[:] = linear[0], linear[1:][job.new_to_old]
    if trees:
        leaves = trees.leaves / np.float32(scale)
        trees = replace(trees, positions=trees.positions[job.new_to_old], leaves=leaves)
    return scale_model(replace(offset, trees=trees), model.link.scale / job.link.scale)


# The target encoding


def _save_encoding(encoding: TargetRegression, model: Model) -> State:
    n_features = model.weights.n_features
    sums = np.zeros((n_features + model.n_combinations, 3), np.float32)
    for cross, (keys, by_key, _) in encoding.statistics.items():
        by_key = np.column_stack([by_key, keys.counts])
        if len(cross) == 1:
            sums[keys.features[keys.features >= 0]] = by_key[keys.features >= 0]
        elif model.crosses:  # which lack the keys that add nothing
            positions = model.crosses.index.find_combinations(pad_members(keys.members))
            sums[n_features + positions[positions >= 0]] = by_key[positions >= 0]
    terms = [
        [*pad_members(np.array([cross]))[0], statistics.is_weak]
        for cross, statistics in encoding.statistics.items()
    ]
    return {
        "encoding_terms": np.array(terms, np.int64),
        "encoding_coefficients": encoding.coefficients,
        "encoding_sums": sums,
        "encoding_unit": np.array([encoding.weight_unit]),
    }


def _restore_encoding(previous: Fit, job: Job) -> TargetRegression:
    """With the job's numbers for the features."""
    state, model, crosses = previous.state, previous.model, previous.model.crosses
    terms, coefficients = state["encoding_terms"], state["encoding_coefficients"]
    all_sums, n_features = state["encoding_sums"].astype(np.float32), model.weights.n_features
    [unit], n_inputs = state["encoding_unit"], (len(coefficients) - 1) / max(1, len(terms))
    require_state(
        terms.dtype.kind == "i" and terms.shape[1:] == (4,) and (terms[:, 0] >= 0).all(),
        "encoding_terms",
    )
    require_state(
        coefficients.ndim == 1 and n_inputs in (FEW_INPUTS, ALL_INPUTS), "encoding_coefficients"
    )
    require_state(
        all_sums.shape == (n_features + model.n_combinations, 3) and all_sums.min() >= 0,
        "encoding_sums",
    )
    require_state(unit > 0, "encoding_unit")

    # Each feature's and combination's groups tell which term it belongs to.
    members = pad_members(np.arange(n_features)[:, None])
    members = np.concatenate([members, crosses.members]) if crosses else members
    columns = np.append(state["part_of"], -1)[members]
    term_index = CrossIndex.build(
        terms[:, :MAX_ARITY].astype(np.int32), np.zeros(len(terms), np.float32)
    )
    term_of = np.where(
        all_sums[:, 2] > 0, term_index.find_combinations(columns.astype(np.int32)), -1
    )
    order = np.argsort(term_of, kind="stable")
    starts = np.searchsorted(term_of[order], np.arange(len(terms) + 1))
    old_to_new, statistics = invert_index_map(job.new_to_old).astype(np.int32), {}
    for (*padded, is_weak), span in zip(terms.tolist(), pairwise(starts), strict=True):
        cross, rows = tuple(column for column in padded if column >= 0), order[slice(*span)]
        counts = all_sums[rows, 2].astype(np.int64)
        keys = Keys(np.zeros(0, np.int32), old_to_new[members[rows, : len(cross)]], counts)
        statistics[cross] = TargetStatistics(keys, all_sums[rows, :2], bool(is_weak))
    return TargetRegression(statistics, coefficients, unit)


@report_damaged_state()
def migrate_target_encoding(fit: Fit) -> Fit:
    """Bring the target statistics in a state of format 1 to today's keys.

    There, score = blend[0] + blend[1] · the calibrated sampler + blend[2] · a regression with
    `rate_coefficients` on `rate_sums`. Those are by key of each column and then of each cross, with
    `rate_sizes` keys each. Crosses that have no evidence are weak ones, which the sampler lacks.
    """
    old = fit.state
    if "blend" not in old:
        return fit
    _check_format_1_state(fit)
    state = {key: old[key] for key in old if not key.startswith(("rate_", "blend"))}
    shift, sampler_weight, encoding_weight = old["blend"]
    scale, sampler_shift = sampler_weight * old["calibration"]
    state["calibration"] = np.array([scale, shift + sampler_shift])
    all_keys, weak = _restore_format_1_keys(fit)
    if encoding_weight:
        all_sums = np.split(old["rate_sums"], np.cumsum(old["rate_sizes"])[:-1])
        statistics = {
            cross: TargetStatistics(keys, sums, cross in weak)
            for (cross, keys), sums in zip(all_keys.items(), all_sums, strict=True)
        }
        unit = old.get("weight", [1.0])[0]
        encoding = TargetRegression(statistics, old["rate_coefficients"] * encoding_weight, unit)
        state |= _save_encoding(encoding, fit.model)
    # Keep the leading crosses, up to the last that is not weak.
    crosses = [cross for cross in all_keys if len(cross) > 1]
    n_sampled = max((n for n, cross in enumerate(crosses, 1) if cross not in weak), default=0)
    state["cross_sizes"] = old["cross_sizes"][:n_sampled]
    for key in ("cross_counts", "cross_evidence"):
        state[key] = old[key][: state["cross_sizes"].sum()]
    state["variances"] = old["variances"][: len(old["variances"]) - len(crosses) + n_sampled]
    return replace(fit, state=state)


def _check_format_1_state(fit: Fit) -> None:
    check_state(fit)
    state, crosses = fit.state, fit.model.crosses
    shapes = {
        "blend": (3,),
        "calibration": (2,),
        "cross_sizes": (len(crosses.columns) if crosses else 0,),
        "rate_sums": (int(state["rate_sizes"].sum()), 2),
    }
    for key, shape in shapes.items():
        require_state(state[key].shape == shape, key)
    require_state(state["blend"][1] * state["calibration"][0] > 0, "blend")


def _restore_format_1_keys(fit: Fit) -> tuple[dict[Cross, Keys], set[Cross]]:
    """The keys of each column and cross in the order of `rate_sums`, and the weak crosses."""
    state, crosses, no_rows = fit.state, fit.model.crosses, np.zeros(0, np.int32)
    counts, groups = state["key_counts"], state["part_of"]
    seen, dependents = np.unique(groups[counts > 0]).tolist(), state["dependents"][:, 1].tolist()
    all_keys: dict[Cross, Keys] = {}
    for group in sorted(
        seen, key=lambda group: dependents.index(group) if group in dependents else -1
    ):
        features = np.flatnonzero((groups == group) & (counts > 0))
        all_keys[group,] = Keys(no_rows, features[:, None], counts[features])
    weak, stops = set(), np.cumsum(state["cross_sizes"])
    for columns, size, stop in zip(
        crosses.columns if crosses else [], state["cross_sizes"], stops, strict=True
    ):
        assert crosses
        cross, span = tuple(columns[columns >= 0].tolist()), slice(stop - size, stop)
        all_keys[cross] = Keys(
            no_rows, crosses.members[span, : len(cross)], state["cross_counts"][span]
        )
        if not state["cross_evidence"][span].any():
            weak.add(cross)
    return all_keys, weak

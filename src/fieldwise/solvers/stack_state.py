"""A stacked model in parts, and how `partial_fit` goes on from it.

    score = scale · (the sampler's score + the offset) + shift

The *offset* is the weighted sum of the other learners. They need all rows, so later batches leave
them as they are, and the sampler learns what they get wrong, new ids included. The state's keys,
beside those of `gibbs/warm_start.py`, are part of the model file's format:

    calibration       the scale, then a shift for each output
    share             the sampler's weight in the stack, which its evidence does not include yet
    offset_linear     the offset's intercept, then its weight for each feature
    offset_crosses    its weight for each of the model's combinations; its trees are the model's
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fieldwise.model.model import Model, add_models, create_linear_model, scale_model
from fieldwise.model.weights import invert_index_map
from fieldwise.solvers.crosses.keys import Cross, Keys
from fieldwise.solvers.crosses.target_encoding import (
    TargetRegression,
    TargetStatistics,
    estimate_base_rate,
)
from fieldwise.solvers.gibbs.warm_start import State, require_state
from fieldwise.training.background import map_unjoined_sides
from fieldwise.training.job import Fit, Job, report_damaged_state


@dataclass(frozen=True)
class StackedParts:
    """All of a stacked model but the sampler's posterior mean."""

    calibration: np.ndarray
    share: float = 1.0
    offset: Model | None = None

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
        return model

    def to_state(self, model: Model) -> State:
        """`model` is what `combine` returned."""
        state = {"calibration": self.calibration, "share": np.array([self.share])}
        if offset := self.offset:
            state["offset_linear"] = np.vstack([offset.weights.intercept, offset.weights.linear])
            if model.crosses and offset.crosses:
                by_combination = state["offset_crosses"] = np.zeros_like(model.crosses.weights)
                positions = model.crosses.index.find_combinations(offset.crosses.members)
                by_combination[positions] = offset.crosses.weights
        return state

    @classmethod
    @report_damaged_state()
    def from_previous(cls, previous: Fit, job: Job) -> Self:
        """The parts of the `previous` model, for the job's features and unit of the target."""
        state, model = previous.state, previous.model
        n_outputs, unit = model.link.n_outputs, model.link.scale / job.link.scale
        calibration = state.get("calibration", cls.create_plain(n_outputs).calibration)
        [share] = state.get("share", [1.0])
        require_state(calibration.shape == (1 + n_outputs,) and calibration[0] > 0, "calibration")
        require_state(share > 0, "share")
        if "offset_linear" not in state:
            require_state(not model.trees and "offset_crosses" not in state, "offset_linear")
            return cls(calibration, share)
        linear, crosses, trees = state["offset_linear"], None, model.trees
        require_state(linear.shape == (1 + model.weights.n_features, n_outputs), "offset_linear")
        offset = create_linear_model(job.encoder, job.link)
        offset.weights.intercept[:] = linear[0]
        is_known = job.new_to_old >= 0
        offset.weights.linear[is_known] = linear[1:][job.new_to_old[is_known]]
        if model.crosses and (weights := state.get("offset_crosses")) is not None:
            require_state(weights.shape == model.crosses.weights.shape, "offset_crosses")
            members = np.append(invert_index_map(job.new_to_old), -1)[model.crosses.members]
            crosses = replace(
                model.crosses, members=members.astype("i4"), weights=weights.astype("f4")
            )
        if trees:
            leaves = trees.leaves / np.float32(calibration[0])
            trees = replace(trees, positions=trees.positions[job.new_to_old], leaves=leaves)
        return cls(
            calibration, share, scale_model(replace(offset, crosses=crosses, trees=trees), unit)
        )

    def compute_offsets(self, job: Job) -> np.ndarray:
        """(rows, outputs): the offset of each training row."""
        assert self.offset
        weights, side_features = self.offset.weights, map_unjoined_sides(job)
        if side_features is not None:
            weights = replace(weights, linear=weights.linear + side_features @ weights.linear)
        return replace(self.offset, weights=weights).score_rows(job.train.rows)


@report_damaged_state()
def migrate_target_encoding(fit: Fit) -> Fit:
    """Turn the target statistics in a state of format 1 into an offset.

    There, score = blend[0] + blend[1] · the calibrated sampler + blend[2] · a regression with
    `rate_coefficients` on `rate_sums`. Those are by key of each column and then of each cross, with
    `rate_sizes` keys each. Crosses that have no evidence are weak ones, which the sampler lacks.
    """
    old, model = fit.state, fit.model
    if "blend" not in old:
        return fit
    state = {key: old[key] for key in old if not key.startswith(("rate_", "blend"))}
    shift, sampler_weight, encoding_weight = old["blend"]
    scale, sampler_shift = sampler_weight * old["calibration"]
    require_state(scale > 0, "blend")
    state["calibration"] = np.array([scale, shift + sampler_shift])
    all_keys, weak = _restore_format_1_keys(fit)
    all_sums = np.split(old["rate_sums"], np.cumsum(old["rate_sizes"])[:-1])
    statistics = {
        cross: TargetStatistics(keys, sums, cross in weak)
        for (cross, keys), sums in zip(all_keys.items(), all_sums, strict=True)
    }
    coefficients = old["rate_coefficients"] * encoding_weight / scale
    regression = TargetRegression(statistics, estimate_base_rate(all_sums[0]), coefficients)
    offset = regression.to_model(model.encoder, model.link)
    state |= StackedParts(state["calibration"], offset=offset).to_state(model)
    # Keep the leading crosses, up to the last that is not weak.
    crosses = [cross for cross in all_keys if len(cross) > 1]
    n_sampled = max((n for n, cross in enumerate(crosses, 1) if cross not in weak), default=0)
    state["cross_sizes"] = old["cross_sizes"][:n_sampled]
    for key in ("cross_counts", "cross_evidence"):
        state[key] = old[key][: state["cross_sizes"].sum()]
    state["variances"] = old["variances"][: len(old["variances"]) - len(crosses) + n_sampled]
    return replace(fit, state=state)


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

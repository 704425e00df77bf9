"""The warm-start state: what a fit keeps of its rows, so that `partial_fit` needs none of them.

For each linear weight it keeps the rows' evidence, with all other effects held at their means. The
next sampler adds this to what its own rows say, and goes on learning the priors. A factor vector's
posterior becomes its next prior whole: priors learned again from such evidence run away.

The keys of the state are part of the model file's format. Arrays by output have that axis last.

    n_rows, weight               the rows so far; their weight unit, and their weight in that unit
    part_of, key_counts          by feature: its group, and its rows if it is a one-hot column's key
    loose_features, n_dense      the real-valued features, and how many of them are dense
    evidence                     by feature
    dense_evidence               of the intercept and the dense features, as `DenseWeights` has it
    noise_evidence               as `Gaussian` has it
    factor_evidence              by feature: the precisions and informations of its posterior
    variances                    τ² of each column, then of each cross
    cross_sizes                  the number of keys of each cross
    cross_counts, cross_evidence by key of a cross
    dependents                   functional dependencies, as pairs of an id's group and another
    side_G, side_values_G        group G's side features from those dependencies, in COO form
    profile_G                    group G's co-occurrence SVD

`solvers/stack_state.py` adds the keys of the default fit's stack.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy import sparse

from fieldwise.kernels.key_index import KeyIndex
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.weights import invert_index_map
from fieldwise.solvers.crosses.keys import Keys
from fieldwise.solvers.gibbs.design import (
    Design,
    apply_dependencies,
    attach_side_tables,
    build_mask,
    group_features,
    mark_row_ids,
)
from fieldwise.solvers.gibbs.likelihoods import Gaussian
from fieldwise.solvers.gibbs.posterior import scatter_vectors
from fieldwise.solvers.gibbs.sampler import GibbsSampler, Output
from fieldwise.training.job import Fit, Job, report_damaged_state

type State = dict[str, np.ndarray]

_MAX_MAGNITUDE = 1e30
_INTEGER_KEYS = (
    "n_rows",
    "part_of",
    "key_counts",
    "loose_features",
    "n_dense",
    "dependents",
    "cross_sizes",
    "cross_counts",
)
_NON_NEGATIVE_KEYS = (*_INTEGER_KEYS, "noise_evidence", "variances", "weight")


# Saving


def save_state(
    sampler: GibbsSampler, factor_posteriors: list[tuple[np.ndarray, np.ndarray]]
) -> State:
    """The state after some kept sweeps.

    `factor_posteriors` has each output's means and diagonal precisions by entity, or is empty.
    """
    design, n_kept, cross_keys = sampler.design, sampler.n_kept, sampler.cross_keys.values()

    def stack_outputs(compute: Callable[[Output], np.ndarray]) -> np.ndarray:
        return np.stack([compute(output) for output in sampler.outputs], axis=-1)

    def compute_feature_evidence(output: Output) -> np.ndarray:
        evidence = np.zeros((design.n_features, 2), np.float32)
        for effect in output.columns:
            evidence[effect.keys.features] = effect.compute_evidence(n_kept)
        for spline, span in zip(output.splines, design.splines.values(), strict=False):
            evidence[design.real_features[span]] = spline.sums[:, 1:] / n_kept
        for within in output.within_ids.values():
            evidence[within.features] = within.coefficients.sums[:, 1:] / n_kept
        sums = output.sparse.coefficients.sums
        evidence[design.sparse_features[: len(sums)]] = sums[:, 1:] / n_kept
        return evidence

    def compute_cross_evidence(output: Output) -> np.ndarray:
        by_cross = [effect.compute_evidence(n_kept) for effect in output.crosses.values()]
        return np.concatenate([np.zeros((0, 2), np.float32), *by_cross])

    def compute_variances(output: Output) -> np.ndarray:
        return np.array([effect.variance[1] / n_kept for effect in output.random_effects])

    key_counts = np.zeros(design.n_features, np.int64)
    for column in design.all_columns:
        key_counts[column.keys.features] = column.keys.counts
    dependencies = [
        (id_group, group) for id_group, groups in design.dependencies.items() for group in groups
    ]
    total_weight = sampler.previous_weight + sampler.sample_weight.sum()
    state = {
        "n_rows": np.array([design.n_rows + sampler.n_previous_rows]),
        "weight": np.array([sampler.weight_unit, total_weight]),
        "part_of": design.group_of[: sampler.job.encoder.n_features],
        "key_counts": key_counts,
        "evidence": stack_outputs(compute_feature_evidence),
        "loose_features": design.real_features,
        "n_dense": np.array([design.n_dense]),
        "dense_evidence": stack_outputs(lambda output: output.dense.evidence_sums / n_kept),
        "noise_evidence": sampler.likelihood.noise_evidence,
        "dependents": np.array(dependencies, np.int64).reshape(-1, 2),
        "cross_sizes": np.array([keys.n_keys for keys in cross_keys], np.int64),
        "cross_counts": np.concatenate([[], *(keys.counts for keys in cross_keys)]).astype("i4"),
        "cross_evidence": stack_outputs(compute_cross_evidence),
        "variances": stack_outputs(compute_variances),
        **_save_covariates(design),
    }
    if factor_posteriors:
        n_factors = sampler.factors[0].n_factors
        by_feature = np.zeros((design.n_features, 2, n_factors, len(sampler.outputs)), np.float32)
        for index, (means, precisions) in enumerate(factor_posteriors):
            by_entity = np.stack([precisions, precisions * means], axis=1)
            scatter_vectors(sampler, by_entity[..., :n_factors], by_feature[..., index])
        state["factor_evidence"] = by_feature
    return state


def _save_covariates(design: Design) -> State:
    state = {}
    for column in design.columns:
        if column.side is not None:
            # Side tables are in the model already.
            is_dependent = np.isin(design.group_of, design.dependencies.get(column.group, []))
            side = (column.side @ build_mask(is_dependent)).tocoo()
            ids = column.keys.features[side.row]
            state[f"side_{column.group}"] = np.column_stack([ids, side.col]).astype(np.int64)
            state[f"side_values_{column.group}"] = side.data.astype(np.float32)
        if column.svd is not None:
            order = np.argsort(column.keys.features)
            state[f"profile_{column.group}"] = column.svd[order].astype(np.float32)
    return state


def scale_state(state: State, factor: float) -> State:
    """The state of a posterior whose mean score is `factor` times as large."""
    scaled = {key: state[key].copy() for key in state if key.endswith("evidence")}
    scaled["evidence"][:, 1] *= factor
    scaled["cross_evidence"][:, 1] *= factor
    scaled["dense_evidence"][:, -1] *= factor
    if "factor_evidence" in scaled:
        scaled["factor_evidence"][:, 1] *= factor**0.5
    return state | scaled


# Restoring


class WarmStartState:
    """The `previous` fit's state, with its features renumbered to the job's."""

    @report_damaged_state()
    def __init__(self, previous: Fit, job: Job) -> None:
        check_state(previous)
        self.job, self.state, self.crosses = job, previous.state, previous.model.crosses
        old_to_new, old_pairs = invert_index_map(job.new_to_old), previous.model.weights.pairs
        first, second = split_keys(old_pairs.keys())
        self.pairs = KeyIndex(old_to_new[first] << 32 | old_to_new[second])
        pair_features = len(job.new_to_old) + np.arange(old_pairs.n_keys)
        self.old_to_new = np.concatenate([old_to_new, pair_features])
        self.target_ratio = job.link.scale / previous.model.link.scale
        """How much larger the target's unit has become."""
        self.weight_ratio = 1.0
        """What previous evidence counts for, once `restore_sampler` has pooled the row weights."""

    @property
    def n_factors(self) -> int:
        return self.state["factor_evidence"].shape[2] if "factor_evidence" in self.state else 0

    @report_damaged_state()
    def restore_design(self) -> Design:
        """The design of the job's rows, with the structure that the previous fits found."""
        job, state, old_to_new = self.job, self.state, self.old_to_new
        real_features = old_to_new[state["loose_features"]]
        dense_features = real_features[: int(state["n_dense"][0])]
        # A dependent feature has evidence of its own only if some row violated its dependency.
        with_evidence = old_to_new[state["evidence"][:, 0].any(axis=1)]
        dependencies: dict[int, list[int]] = {}
        for id_group, group in state["dependents"].tolist():
            dependencies.setdefault(id_group, []).append(group)

        previous_groups = state["part_of"][job.new_to_old].astype(np.int32)
        rows, group_of, is_one_hot = group_features(job, self.pairs, previous_groups)
        real_features = np.append(real_features, self._demote_columns(group_of, is_one_hot))
        keys = self._restore_keys(group_of)
        is_one_hot = np.isin(np.arange(len(is_one_hot)), list(keys))
        design = Design.from_rows(rows, group_of, job, is_one_hot, keys)
        design.pairs = self.pairs
        attach_side_tables(design, job)
        self._restore_covariates(design)
        apply_dependencies(design, dependencies, with_evidence)
        mark_row_ids(design, job)
        design.select_real_features(dense_features, real_features, job)
        return design

    @report_damaged_state()
    def restore_sampler(self, sampler: GibbsSampler) -> None:
        """Give a new sampler the previous crosses, and the evidence for all linear effects."""
        state, design, ratio = self.state, sampler.design, self.target_ratio
        n_rows = sampler.n_previous_rows = int(state["n_rows"][0])
        self.weight_ratio = sampler.pool_weights(
            *state.get("weight", [sampler.weight_unit, n_rows])
        )
        units = np.array([ratio**2, ratio], np.float32)[:, None] * np.float32(self.weight_ratio)
        sampler.rng = np.random.default_rng([self.job.seed, n_rows])  # repeated noise would add up
        if isinstance(sampler.likelihood, Gaussian):
            noise_evidence = self.weight_ratio * state["noise_evidence"] / [1, ratio**2]
            sampler.likelihood.previous_evidence = noise_evidence
        cross_spans = self._restore_crosses(sampler)
        by_feature = self._reindex("evidence", design.n_features) * units
        by_cross_key = state["cross_evidence"] * units
        for index, output in enumerate(sampler.outputs):
            output.dense.previous_evidence[:] = state["dense_evidence"][..., index] * units[0]
            output.dense.previous_evidence[:, -1] /= ratio
            evidence = by_feature[..., index]
            sparse_evidence = output.sparse.coefficients.previous_evidence
            sparse_evidence[:] = evidence[design.sparse_features[: len(sparse_evidence)]]
            for spline, span in zip(output.splines, design.splines.values(), strict=False):
                spline.previous_evidence[:] = evidence[design.real_features[span]]
            for within in output.within_ids.values():
                within.previous_evidence[:] = evidence[within.features]
            for effect in output.columns:
                effect.arrays.previous_evidence[:-1] = evidence[effect.keys.features]
            for effect, span in zip(output.crosses.values(), cross_spans, strict=True):
                cross_evidence = by_cross_key[span, :, index]
                effect.arrays.previous_evidence[: len(cross_evidence)] = cross_evidence
            variances = state["variances"][:, index]
            for effect, variance in zip(output.random_effects, variances, strict=True):
                if effect.is_learned:
                    effect.variance[0] = variance / ratio**2
                    effect.draws_variance &= ratio != 1

    @report_damaged_state()
    def restore_factors(self, sampler: GibbsSampler, l2: float | None) -> None:
        """Add factors, with their previous posteriors as priors. Call `restore_sampler` first."""
        design = sampler.design
        sampler.add_factors(self.n_factors, l2)
        units = np.array([self.target_ratio, self.target_ratio**0.5], np.float32)[:, None, None]
        units *= np.float32(min(1, self.weight_ratio))
        by_feature = self._reindex("factor_evidence", design.n_features) * units
        unseen_key, blocks = np.zeros_like(by_feature[:1]), []
        for column in design.factored_columns:
            blocks += [by_feature[column.keys.features], unseen_key]
        by_entity = np.concatenate([*blocks, by_feature[design.real_features]])
        for index, factors in enumerate(sampler.factors):
            posteriors = np.zeros((len(by_entity), 2, factors.width), np.float32)
            posteriors[..., : self.n_factors] = by_entity[..., index]
            factors.state = factors.state._replace(previous_posteriors=posteriors)

    def _reindex(self, key: str, n_features: int) -> np.ndarray:
        """An array of the state that is by feature, with zeros for the new features."""
        array = np.zeros((n_features, *self.state[key].shape[1:]), self.state[key].dtype)
        array[self.old_to_new] = self.state[key]
        return array

    def _demote_columns(self, group_of: np.ndarray, is_one_hot: np.ndarray) -> np.ndarray:
        """Make real-valued features of the columns that are one-hot no longer, and return them."""
        state, groups = self.state, group_of[self.old_to_new]
        columns = np.unique(groups[state["key_counts"] > 0])
        if is_one_hot[columns].all():
            return self.old_to_new[:0]
        evidence, dense_evidence = state["evidence"].copy(), state["dense_evidence"].copy()
        is_demoted = (state["key_counts"] > 0) & ~is_one_hot[groups]
        for group in columns[~is_one_hot[columns]]:
            # Real features' weights lie around zero, so the column's mean goes to the intercept.
            precisions, informations = evidence[groups == group].transpose(1, 0, 2)
            means = informations.sum(axis=0) / (precisions.sum(axis=0) + 1e-20)
            evidence[groups == group, 1] -= precisions * means
            dense_evidence[:, -1] += dense_evidence[:, 0] * means
        self.state = state | {
            "key_counts": state["key_counts"] * ~is_demoted,
            "evidence": evidence,
            "dense_evidence": dense_evidence,
            "variances": state["variances"][is_one_hot[columns][: len(state["variances"])]],
        }
        return self.old_to_new[is_demoted]

    def _restore_keys(self, group_of: np.ndarray) -> dict[int, Keys]:
        """By group, the keys of each one-hot column, in the order of their features."""
        counts = self._reindex("key_counts", len(group_of))
        seen = np.flatnonzero(counts > 0)
        seen = seen[np.argsort(group_of[seen], kind="stable")]
        groups, starts = np.unique(group_of[seen], return_index=True)
        return {
            group: Keys(seen[:0], features[:, None].astype(np.int32), counts[features])
            for group, features in zip(groups.tolist(), np.split(seen, starts[1:]), strict=False)
        }

    def _restore_covariates(self, design: Design) -> None:
        """Give the previous keys, which come first, their side features and SVD vectors."""
        for column in design.columns:
            n_keys = column.keys.n_keys
            if (entries := self.state.get(f"side_{column.group}")) is not None:
                key_of = np.zeros(design.n_features, np.int64)
                key_of[column.keys.features] = np.arange(n_keys)
                coordinates = key_of[self.old_to_new[entries[:, 0]]], self.old_to_new[entries[:, 1]]
                values = self.state[f"side_values_{column.group}"]
                side = sparse.csr_array((values, coordinates), (n_keys, design.n_features))
                column.add_side_features(side)
            if (svd := self.state.get(f"profile_{column.group}")) is not None:
                column.svd = np.pad(svd, ((0, n_keys - len(svd)), (0, 0)))

    def _restore_crosses(self, sampler: GibbsSampler) -> list[slice]:
        """Add the previous crosses, and return where each one's keys lie in the state."""
        if self.crosses is None:
            return []
        spans = [slice(*ends) for ends in pairwise([0, *np.cumsum(self.state["cross_sizes"])])]
        for columns, span in zip(self.crosses.columns, spans, strict=False):
            cross = tuple(columns[columns >= 0].tolist())
            members = self.old_to_new[self.crosses.members[span, : len(cross)]]
            keys = Keys(members[:0, 0], members.astype(np.int32), self.state["cross_counts"][span])
            sampler.add_cross(cross, keys)
        return spans


# Checking


def check_state(fit: Fit) -> None:
    """Raise `ValueError` or `KeyError` if a state, perhaps from a file, does not fit its model."""
    state, shapes = fit.state, _compute_shapes(fit)
    for key, array in state.items():
        lowest = 0 if key in _NON_NEGATIVE_KEYS else -_MAX_MAGNITUDE
        require_state(array.shape == shapes.get(key, array.shape), key)
        require_state(key not in _INTEGER_KEYS or array.dtype.kind == "i", key)
        require_state(((array >= lowest) & (array <= _MAX_MAGNITUDE)).all(), key)
    require_state(state["cross_sizes"].sum() == len(state["cross_counts"]), "cross_sizes")
    for key in ("evidence", "cross_evidence"):
        require_state((state[key][:, 0] >= 0).all(), key)


def _compute_shapes(fit: Fit) -> dict[str, tuple[int, ...]]:
    state, weights, crosses = fit.state, fit.model.weights, fit.model.crosses
    n_features, n_outputs = weights.n_features + weights.pairs.n_keys, weights.n_outputs
    # The sampler's crosses come first among the model's.
    n_crosses = min(len(state["cross_sizes"]), len(crosses.columns) if crosses else 0)
    n_combinations = min(len(state["cross_counts"]), fit.model.n_combinations)
    return {
        "n_rows": (1,),
        "n_dense": (1,),
        "weight": (2,),
        "noise_evidence": (2,),
        "part_of": (weights.n_features,),
        "key_counts": (n_features,),
        "evidence": (n_features, 2, n_outputs),
        "cross_sizes": (n_crosses,),
        "cross_counts": (n_combinations,),
        "cross_evidence": (n_combinations, 2, n_outputs),
    }


def require_state(condition: object, key: str) -> None:
    if not condition:
        raise ValueError(f"{key!r} does not fit its weights")

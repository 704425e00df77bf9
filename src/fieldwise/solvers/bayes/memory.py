"""What a fit keeps of its rows, so that `partial_fit` can go on without them.

For each weight it keeps the rows' *evidence*: their summed precision, and that times their
estimate, with all other effects held at their means. The next chain adds this to what its own rows
say, and goes on learning the priors. A factor vector's posterior becomes its next prior whole:
priors learned again from such evidence run away. No row is kept.
"""

from typing import Any

import numpy as np
from scipy import sparse

from fieldwise.kernels.key_index import KeyIndex
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.weights import invert_index_map
from fieldwise.solvers.bayes.chain import Chain
from fieldwise.solvers.bayes.dependents import add_side
from fieldwise.solvers.bayes.design import Design
from fieldwise.solvers.bayes.export import place_vectors
from fieldwise.solvers.bayes.keyed import Prior
from fieldwise.solvers.bayes.likelihoods import Gaussian
from fieldwise.solvers.bayes.state import check_state
from fieldwise.solvers.crosses.keys import Keys
from fieldwise.training.job import Fit, Job


def remembered(chain: Chain, factor_evidence: list[np.ndarray]) -> dict[str, np.ndarray]:
    """The state of a chain that has kept some sweeps; arrays have outputs on their last axis."""
    design, n_kept = chain.design, chain.n_kept
    n_features, n_outputs = len(design.part_of), len(chain.outputs)
    counts, evidence = np.zeros(n_features, np.int64), np.zeros((n_features, 2, n_outputs), "f4")
    for column in design.one_hot:
        counts[column.keys.members[:, 0]] = column.keys.counts
    for number, output in enumerate(chain.outputs):
        for effect in output.columns:
            evidence[effect.keys.members[:, 0], :, number] = effect.arrays.sums[1:, :-1].T / n_kept
        for within in output.departures.values():
            evidence[within.features, :, number] = within.coefficients.sums[:, 1:] / n_kept
        sums = output.sparse.coefficients.sums
        evidence[design.loose_features[design.n_dense :][: len(sums)], :, number] = (
            sums[:, 1:] / n_kept
        )

    def by_output(read: Any) -> np.ndarray:
        return np.stack([read(output) for output in chain.outputs], axis=-1)

    def by_cross_key(output: Any) -> np.ndarray:
        sums = [effect.arrays.sums[1:, :-1].T for effect in output.crosses.values()]
        return np.concatenate([np.zeros((0, 2), "f4"), *sums]) / n_kept

    pairs = [(owner, part) for owner, parts in design.dependents.items() for part in parts]
    state = {
        "n_rows": np.array([design.n_rows + chain.n_earlier_rows]),
        "weight": np.array([chain.weight_unit, chain.earlier_weight + chain.sample_weight.sum()]),
        "part_of": design.part_of[: chain.job.encoder.n_features],
        "key_counts": counts,
        "evidence": evidence,
        "loose_features": design.loose_features,
        "n_dense": np.array([design.n_dense]),
        "dense_evidence": by_output(lambda output: output.dense.sums / n_kept),
        "noise_evidence": chain.likelihood.evidence,
        "dependents": np.array(pairs, np.int64).reshape(-1, 2),
        "cross_sizes": np.array([keys.n_keys for keys in chain.cross_keys.values()], np.int64),
        "cross_counts": np.concatenate(
            [[], *(keys.counts for keys in chain.cross_keys.values())]
        ).astype("i4"),
        "cross_evidence": by_output(by_cross_key),
        "variances": by_output(
            lambda output: np.array(
                [effect.variance[1] / n_kept for effect in output.keyed_effects()]
            )
        ),
    }
    for column in design.columns:
        if column.side is not None:
            # Side tables are in the model already.
            is_found = np.isin(design.part_of, design.dependents.get(column.part, []))
            side = (column.side @ sparse.diags_array(is_found.astype(np.float32))).tocoo()
            owners = column.keys.members[side.row, 0]
            state[f"side_{column.part}"] = np.column_stack([owners, side.col]).astype(np.int64)
            state[f"side_values_{column.part}"] = side.data.astype(np.float32)
        if column.profile is not None:
            order = np.argsort(column.keys.members[:, 0])
            state[f"profile_{column.part}"] = column.profile[order].astype(np.float32)
    if factor_evidence:
        n_factors = chain.factors[0].n_factors
        state["factor_evidence"] = np.zeros((n_features, 2, n_factors, n_outputs), np.float32)
        for number, by_entity in enumerate(factor_evidence):
            place_vectors(chain, by_entity[..., :n_factors], state["factor_evidence"][..., number])
    return state


class Memory:
    """A previous fit's state, with its features renumbered to the job's."""

    def __init__(self, previous: Fit, new_to_old: np.ndarray, job: Job) -> None:
        self.state, self.crosses = previous.state, previous.model.crosses
        check_state(previous)
        old_to_new, old_pairs = invert_index_map(new_to_old), previous.model.weights.pairs
        first, second = split_keys(old_pairs.keys())
        self.pairs = KeyIndex(old_to_new[first] << 32 | old_to_new[second])
        self.old_to_new = np.concatenate(
            [old_to_new, len(new_to_old) + np.arange(old_pairs.n_keys)]
        )
        self.unit = job.link.scale / previous.model.link.scale
        """How much larger the target's unit has become."""
        self.worth = 1.0
        """Of earlier evidence, once `restore` has weighed it against the new rows."""
        self.n_rows = int(self.state["n_rows"][0])
        self.part_of = self.state["part_of"][new_to_old].astype(np.int32)
        self.loose_features = self.old_to_new[self.state["loose_features"]]
        self.dense_features = self.loose_features[: int(self.state["n_dense"][0])]
        self.dependents: dict[int, list[int]] = {}
        for owner, part in self.state["dependents"].tolist():
            self.dependents.setdefault(owner, []).append(part)
        self.varied_features = self.old_to_new[self.state["evidence"][:, 0].any(axis=1)]
        """Among those of dependent parts, the features that have evidence of their own."""

    @property
    def n_factors(self) -> int:
        return self.state["factor_evidence"].shape[2] if "factor_evidence" in self.state else 0

    def by_feature(self, name: str, n_features: int) -> np.ndarray:
        array = np.zeros((n_features, *self.state[name].shape[1:]), self.state[name].dtype)
        array[self.old_to_new] = self.state[name]
        return array

    def loosen(self, part_of: np.ndarray, is_one_hot: np.ndarray) -> None:
        """Make loose features of the columns that are one-hot no longer."""
        state, parts = self.state, part_of[self.old_to_new]
        columns = np.unique(parts[state["key_counts"] > 0])
        if is_one_hot[columns].all():
            return
        evidence, dense = state["evidence"].copy(), state["dense_evidence"].copy()
        is_loosened = (state["key_counts"] > 0) & ~is_one_hot[parts]
        for part in columns[~is_one_hot[columns]]:
            # Loose weights lie around zero, so the column's mean goes to the intercept.
            precisions, pulls = evidence[parts == part].transpose(1, 0, 2)
            means = pulls.sum(axis=0) / (precisions.sum(axis=0) + 1e-20)
            evidence[parts == part, 1] -= precisions * means
            dense[:, -1] += dense[:, 0] * means
        self.loose_features = np.append(self.loose_features, self.old_to_new[is_loosened])
        # Target rates are of whole columns, and the sampler's score can do without them.
        self.state = {name: state[name] for name in state if not name.startswith(("rate", "blend"))}
        self.state |= {
            "key_counts": state["key_counts"] * ~is_loosened,
            "evidence": evidence,
            "dense_evidence": dense,
            "variances": state["variances"][is_one_hot[columns][: len(state["variances"])]],
        }

    def column_keys(self, part_of: np.ndarray) -> dict[int, Keys]:
        counts = self.by_feature("key_counts", len(part_of))
        seen = np.flatnonzero(counts > 0)
        seen = seen[np.argsort(part_of[seen], kind="stable")]
        parts, firsts = np.unique(part_of[seen], return_index=True)
        return {
            part: Keys(seen[:0], features[:, None].astype(np.int32), counts[features])
            for part, features in zip(parts.tolist(), np.split(seen, firsts[1:]), strict=False)
        }

    def restore_columns(self, design: Design) -> None:
        """Give the keys of earlier rows, which come first, their side features and profiles."""
        for column in design.columns:
            n_keys = column.keys.n_keys
            if (entries := self.state.get(f"side_{column.part}")) is not None:
                key_of = np.zeros(len(design.part_of), np.int64)
                key_of[column.keys.members[:, 0]] = np.arange(n_keys)
                keys, features = (
                    key_of[self.old_to_new[entries[:, 0]]],
                    self.old_to_new[entries[:, 1]],
                )
                values = self.state[f"side_values_{column.part}"]
                add_side(
                    column, sparse.csr_array((values, (keys, features)), (n_keys, len(key_of)))
                )
            if (profile := self.state.get(f"profile_{column.part}")) is not None:
                column.profile = np.pad(profile, ((0, n_keys - len(profile)), (0, 0)))

    def restore(self, chain: Chain) -> None:
        """Give a fresh chain the earlier crosses and the evidence for all linear effects."""
        design, units = chain.design, np.array([self.unit**2, self.unit], np.float32)[:, None]
        chain.n_earlier_rows = self.n_rows
        self.worth = chain.pool_weights(*self.state.get("weight", [chain.weight_unit, self.n_rows]))
        units *= np.float32(self.worth)
        chain.rng = np.random.default_rng([chain.job.seed, self.n_rows])  # repeated noise adds up
        if isinstance(chain.likelihood, Gaussian):
            chain.likelihood.earlier = self.worth * self.state["noise_evidence"] / [1, self.unit**2]
        evidence = self.by_feature("evidence", len(design.part_of)) * units
        ends = np.cumsum(self.state["cross_sizes"])
        places = [
            slice(end - size, end)
            for end, size in zip(ends, self.state["cross_sizes"], strict=True)
        ]
        for parts, place in zip(self.crosses.columns if self.crosses else [], places, strict=True):
            assert self.crosses
            members = self.old_to_new[self.crosses.members[place, : np.count_nonzero(parts >= 0)]]
            earlier = Keys(
                members[:0, 0], members.astype(np.int32), self.state["cross_counts"][place]
            )
            chain.add_cross(tuple(parts[parts >= 0].tolist()), earlier)
        for number, output in enumerate(chain.outputs):
            output.dense.earlier[:] = self.state["dense_evidence"][..., number] * units[0]
            output.dense.earlier[:, -1] /= self.unit
            earlier_sparse = output.sparse.coefficients.earlier
            earlier_sparse[:] = evidence[
                design.loose_features[design.n_dense :][: len(earlier_sparse)], :, number
            ]
            for within in output.departures.values():
                within.earlier[:] = evidence[within.features, :, number]
            for effect in output.columns:
                effect.arrays.earlier[:-1] = evidence[effect.keys.members[:, 0], :, number]
            for effect, place in zip(output.crosses.values(), places, strict=True):
                known = (self.state["cross_evidence"][place] * units)[..., number]
                effect.arrays.earlier[: len(known)] = known
                effect.is_asleep = not known.any()  # only the rate model uses it
            for effect, variance in zip(
                output.keyed_effects(), self.state["variances"][:, number], strict=True
            ):
                if effect.is_learned:
                    effect.variance[0], effect.keeps_scale = variance / self.unit**2, self.unit == 1

    def restore_factors(self, chain: Chain, prior: Prior) -> None:
        design = chain.design
        chain.add_factors(self.n_factors, prior)
        units = np.array([self.unit, self.unit**0.5], np.float32)[:, None, None]
        units *= np.float32(min(1, self.worth))
        evidence = self.by_feature("factor_evidence", len(design.part_of)) * units
        nothing = np.zeros_like(evidence[:1])
        runs = [
            part
            for column in design.factored
            for part in (evidence[column.keys.members[:, 0]], nothing)
        ]
        by_entity = np.concatenate([*runs, evidence[design.loose_features]])
        for number, factors in enumerate(chain.factors):
            earlier = np.zeros((len(by_entity), 2, factors.width), np.float32)
            earlier[..., : self.n_factors] = by_entity[..., number]
            factors.state = factors.state._replace(earlier=earlier)

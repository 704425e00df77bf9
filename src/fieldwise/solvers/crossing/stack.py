"""Tallies, and the regression that joins them with an FM's score."""

from dataclasses import dataclass, replace

import numpy as np

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.model.crosses import MAX_ARITY, Crosses, features_by_column
from fieldwise.model.model import Model
from fieldwise.model.scoring import score
from fieldwise.model.weights import Weights
from fieldwise.solvers.crossing.tally import ROWS, Tally, inputs_of
from fieldwise.training.examples import Examples
from fieldwise.training.job import Job
from fieldwise.training.stacking import compute_gradients, fit_correction

_CHUNK_ROWS = 1 << 18
_LEAST_FM_SHARE = 0.05


def read(job: Job, weights: Weights, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """The rows' features by part, and what each row adds to a tally."""
    assert isinstance(job.encoder, TableEncoder)
    targets, sample_weight = examples.targets, examples.sample_weight
    scores = score(weights, examples.rows, job.n_threads)[:, 0]
    slopes = compute_gradients(
        scores, targets, sample_weight, None if job.link.is_classifier else 1
    )
    rows = np.column_stack([sample_weight, sample_weight * targets, *slopes])
    return features_by_column(examples.rows, job.encoder.offsets), rows


@dataclass
class Stack:
    tallies: list[Tally]
    """Those of lone columns come first."""
    coefficients: np.ndarray
    """The FM's share, the intercept, then as many for each tally."""
    base_rate: float | None

    def add(self, job: Job, weights: Weights, examples: Examples, chosen: np.ndarray) -> None:
        """Tally the `chosen` rows, with what the FM of `weights` gets wrong."""
        for start, stop in split_range(len(chosen), _CHUNK_ROWS):
            both = read(job, weights, examples.take(np.sort(chosen[start:stop])))
            run_all(lambda tally, both=both: tally.add(*both), self.tallies, job.n_threads)  # type: ignore[misc]
            job.progress.advance(stop - start)

    def fit(self, job: Job, weights: Weights, held: Examples) -> bool:
        """Set the coefficients from rows that neither part has seen; say whether they gain."""
        features, _ = read(job, weights, held)
        blocks = run_all(
            lambda tally: inputs_of(tally.sums_of(features), self.base_rate),
            self.tallies,
            job.n_threads,
        )
        inputs = np.hstack([np.ones((len(held), 1), np.float32), *blocks])
        scores = score(weights, held.rows, job.n_threads)[:, 0].astype(float)
        errors = np.average((scores - held.targets) ** 2, weights=held.sample_weight)
        noise = None if job.link.is_classifier else errors + 1e-9
        found = fit_correction(inputs, scores, scores, held.targets, held.sample_weight, noise)
        if found is None or 1 + found[1] < _LEAST_FM_SHARE:
            return False
        self.coefficients = np.append(1 + found[1], found[0])
        return True

    def _by_key(self) -> list[np.ndarray]:
        by_tally = self.coefficients[2:].reshape(len(self.tallies), -1).astype(np.float32)
        return [
            inputs_of(tally.sums, self.base_rate) @ own
            for tally, own in zip(self.tallies, by_tally, strict=True)
        ]

    def _n_columns(self) -> int:
        return sum(tally.parts[1] < 0 for tally in self.tallies)

    def joined_with(self, model: Model) -> Model:
        n_columns, by_key = self._n_columns(), self._by_key()
        weights, crossed = model.weights.rescale(self.coefficients[0]), self.tallies[n_columns:]
        weights.intercept += np.float32(self.coefficients[1])
        for tally, own in zip(self.tallies[:n_columns], by_key, strict=False):
            weights.linear[tally.members[:, 0], 0] += own
        crosses = Crosses(
            np.array([tally.parts for tally in crossed], np.int32),
            np.concatenate([tally.members for tally in crossed]),
            np.concatenate(by_key[n_columns:], dtype=np.float32)[:, None],
        )
        return replace(model, weights=weights, crosses=crosses)

    def taken_from(self, model: Model) -> Model:
        """The FM that `joined_with` was given."""
        weights = model.weights.copy()
        weights.intercept -= np.float32(self.coefficients[1])
        for tally, own in zip(self.tallies[: self._n_columns()], self._by_key(), strict=False):
            weights.linear[tally.members[:, 0], 0] -= own
        return replace(model, weights=weights.rescale(1 / self.coefficients[0]), crosses=None)

    def state(self) -> dict[str, np.ndarray]:
        """The crosses' members are in the model already."""
        lone = [tally.members[:, 0] for tally in self.tallies[: self._n_columns()]]
        return {
            "stack_tallies": np.array(
                [[*tally.parts, len(tally.sums), tally.most_keys] for tally in self.tallies]
            ),
            "stack_features": np.concatenate(lone),
            "stack_sums": np.concatenate([tally.sums for tally in self.tallies], dtype=np.float32),
            "stack_coefficients": self.coefficients,
            "stack_base_rate": np.array([] if self.base_rate is None else [self.base_rate]),
        }

    @classmethod
    def of_state(cls, state: dict[str, np.ndarray], crosses: Crosses) -> "Stack":
        """Raises `ValueError` if they do not fit each other: they may have come from a file."""
        lone = np.full((len(state["stack_features"]), MAX_ARITY), -1, np.int32)
        lone[:, 0] = state["stack_features"]
        parts, (sizes, limits) = state["stack_tallies"][:, :-2], state["stack_tallies"][:, -2:].T
        members, sums = (
            np.split(array, np.cumsum(sizes)[:-1])
            for array in (np.vstack([lone, crosses.members]), state["stack_sums"])
        )
        tallies = [Tally(*own) for own in zip(parts, limits, members, sums, strict=True)]
        stack = cls(
            tallies, state["stack_coefficients"], next(iter(state["stack_base_rate"]), None)
        )
        are_finite = all(np.isfinite(array).all() for array in state.values())
        is_positive = stack.coefficients[0] > 0 and (state["stack_sums"][:, ROWS] >= 0).all()
        if not (
            are_finite
            and is_positive
            and np.array_equal(parts[stack._n_columns() :], crosses.columns)
        ):
            raise ValueError("the tallies do not fit the crosses")
        return stack

    def renumbered(self, old_to_new: np.ndarray) -> "Stack":
        padded = np.append(old_to_new, -1).astype(np.int32)
        tallies = [
            Tally(tally.parts, tally.most_keys, padded[tally.members], tally.sums)
            for tally in self.tallies
        ]
        return replace(self, tallies=tallies)

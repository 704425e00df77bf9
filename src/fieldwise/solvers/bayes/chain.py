"""All effects of a model, and the sweep that draws each in turn."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fieldwise.encoding.column_encoders import BinEncoder
from fieldwise.solvers.bayes import parents as parent_groups
from fieldwise.solvers.bayes.design import Design
from fieldwise.solvers.bayes.factors import Factors
from fieldwise.solvers.bayes.keyed import KeyedWeights, Prior
from fieldwise.solvers.bayes.likelihoods import Gaussian, Logistic, Working
from fieldwise.solvers.bayes.loose import DenseWeights, DepartureWeights, SparseWeights
from fieldwise.solvers.bayes.noise import new_seed
from fieldwise.solvers.bayes.parents import Parents
from fieldwise.solvers.crosses.keys import Cross, Keys
from fieldwise.training.job import Job

_GROWTH_TO_CHANGE_FORM = 4
_MOST_KURTOSIS_FOR_TAILS = 30


@dataclass
class Output:
    """The effects behind one score."""

    working: Working
    dense: DenseWeights
    sparse: SparseWeights
    columns: list[KeyedWeights]
    are_bins: list[bool]
    factors: Factors | None = None
    crosses: dict[Cross, KeyedWeights] = field(default_factory=dict)
    departures: dict[int, DepartureWeights] = field(default_factory=dict)
    """By the part of their id."""

    @cached_property
    def ids_and_bins(self) -> tuple[list[KeyedWeights], list[KeyedWeights]]:
        pairs = list(zip(self.columns, self.are_bins, strict=False))
        return [own for own, it in pairs if not it], [own for own, it in pairs if it]

    def linear_effects(self) -> list[Any]:
        return [self.dense, self.sparse, *self.departures.values(), *self.keyed_effects()]

    def keyed_effects(self) -> list[KeyedWeights]:
        return [*self.columns, *self.crosses.values()]


class Chain:
    def __init__(self, job: Job, design: Design, prior: Prior, is_noisy: bool) -> None:
        self.job, self.design, self.is_noisy = job, design, is_noisy
        self.rng = np.random.default_rng(job.seed)
        sample_weight = job.train.sample_weight
        self.weight_unit = job.train.mean_weight * (np.mean(sample_weight**2) if is_noisy else 1)
        """The weight that counts as one row. Uneven ones tell as much as fewer even ones would."""
        self.sample_weight = (sample_weight * (job.train.mean_weight / self.weight_unit)).astype(
            "f4"
        )
        self.weights = self.sample_weight.copy()
        """A row's importance, or 0 while it is held out."""
        self.likelihood: Gaussian | Logistic = Gaussian(job.train.targets, np.zeros(2))
        if job.link.is_classifier:
            self.likelihood = Logistic(job.train.targets, job.link.n_outputs)
        # Heavy-tailed weights would take an outlying target for the truth about its ids.
        squares = job.train.targets**2
        kurtosis = np.mean(squares**2) / (np.mean(squares) ** 2 + 1e-30)
        self.has_tails = bool(job.link.is_classifier or kurtosis < _MOST_KURTOSIS_FOR_TAILS)
        self.parents = [design.parents(column, prior.l2 is None) for column in design.columns]
        pairs = zip(design.columns, self.parents, strict=True)
        self.factored_parents = [parents for column, parents in pairs if column.has_factors]
        binned = {
            number for number, part in enumerate(design.parts) if isinstance(part, BinEncoder)
        }
        are_bins = [column.part in binned for column in design.columns]
        self.cross_keys: dict[Cross, Keys] = {}
        self.n_kept = self.n_earlier_rows = 0
        self.earlier_weight = 0.0
        self.history: list[dict[str, float]] = []
        is_linear = (
            job.settings.fit_linear or job.settings.model == "poly2"
        )  # whose pairs are features here
        n_dense, n_loose = (design.n_dense, design.loose.shape[1]) if is_linear else (0, 0)
        dense = np.ones((1 + n_dense, design.n_rows), np.float32)
        dense[1:] = design.loose[:, :n_dense].T.toarray()
        sizes = design.sparse_group_sizes()[: n_loose - n_dense]
        sparse = design.loose[:, n_dense:n_loose]
        self.outputs = [
            Output(
                Working.blank(design.n_rows),
                DenseWeights(dense, prior),
                SparseWeights(sparse, sizes, prior),
                [
                    KeyedWeights(column.keys, parents, prior)
                    for column, parents in zip(design.columns, self.parents, strict=True)
                    if is_linear
                ],
                are_bins,
            )
            for _ in range(job.link.n_outputs)
        ]
        constants = job.link.best_constant(job.train.targets, job.train.sample_weight)
        for output, constant in zip(self.outputs, constants, strict=True):
            output.dense.values[0] = constant
            output.working.residuals -= np.float32(constant)
            for column, effect in zip(design.columns, output.columns, strict=False):
                if column.departures:
                    output.departures[column.part] = DepartureWeights(column.departures, effect)

    def pool_weights(self, earlier_unit: float, n_earlier: float) -> float:
        """Take the unit that one fit would, on these rows and on `n_earlier` of `earlier_unit`.

        Returns what a unit of earlier evidence is now worth.
        """
        units = np.array([earlier_unit, self.weight_unit])
        relative = units / units.max()
        counts = np.array([n_earlier, self.sample_weight.sum(dtype=np.float64)])
        unit = np.average(units, weights=counts * relative if self.is_noisy else counts)
        self.sample_weight *= np.float32(self.weight_unit / unit)
        self.weight_unit, self.earlier_weight = unit, n_earlier * earlier_unit / unit
        self.hold_out(np.zeros(0, np.int64))
        return float(earlier_unit / unit)

    @property
    def may_change_form(self) -> bool:
        """Earlier rows have no say in a new effect, so they must be few beside these."""
        return self.design.n_rows >= _GROWTH_TO_CHANGE_FORM * self.n_earlier_rows

    @property
    def workings(self) -> list[Working]:
        return [output.working for output in self.outputs]

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """The current (rows, outputs) scores."""
        by_output = [working.targets[rows] - working.residuals[rows] for working in self.workings]
        return np.column_stack(by_output)

    def sweep(self, keep: bool = False) -> None:
        """Draw everything once. `keep` adds the sweep to the linear effects' means."""
        began = time.perf_counter()
        rng, loss = self.rng if self.is_noisy else None, 0.0

        def seed() -> int:
            return new_seed(self.rng) if self.is_noisy else -1

        for number, output in enumerate(self.outputs):
            loss += self.likelihood.refresh(number, self.workings, self.weights, rng)
            effects = output.keyed_effects() if self.n_earlier_rows else []
            output.dense.draw(output.working, rng, keep, sum(own.drift() for own in effects))
            for loose in (output.sparse, *output.departures.values()):
                loose.draw(output.working, seed(), keep)
            awake = [cross for cross in output.crosses.values() if not cross.is_asleep]
            ids, bins = output.ids_and_bins
            # Prior counts of effects that are used, and not: bins have a slope and trends beside.
            for effects, used, unused in [(ids, 4, 1), (bins, 0.5, 2 + len(bins)), (awake, 1, 1)]:
                n_used = sum(effect.variance[0] > 0 for effect in effects)
                share_used = (used + n_used) / (used + unused + len(effects))
                for effect in effects:
                    effect.draw(output.working, seed(), keep, share_used, self.has_tails)
            if output.factors:
                output.factors.draw(output.working, self.rng, self.is_noisy)
        self.n_kept += keep
        train_loss = self.job.link.to_user_loss(loss / float(self.weights.sum()))
        seconds = time.perf_counter() - began
        self.history.append(
            {"epoch": len(self.history) + 1, "train_loss": train_loss, "seconds": seconds}
        )
        self.job.progress.advance(1)

    def forget_sweeps(self) -> None:
        self.n_kept = 0
        for output in self.outputs:
            for effect in output.linear_effects():
                effect.forget_sweeps()

    def hold_out(self, rows: np.ndarray) -> None:
        """Learn from all rows but these."""
        self.weights[:] = self.sample_weight
        self.weights[rows] = 0

    @property
    def factors(self) -> list[Factors]:
        return [output.factors for output in self.outputs if output.factors]

    def add_factors(self, n_factors: int, prior: Prior) -> None:
        for output in self.outputs:
            output.factors = Factors(
                self.design, self.factored_parents, n_factors, prior, self.job.n_threads
            )

    def drop_factors(self) -> None:
        for output, factors in zip(self.outputs, self.factors, strict=True):
            output.working.residuals += factors.pair_scores
            output.factors = None

    def add_cross(self, cross: Cross, earlier: Keys | None = None) -> None:
        keys = self.cross_keys[cross] = self.design.cross_keys(cross, earlier)
        parents = Parents([parent_groups.constant(keys, 0.1), parent_groups.count_trend(keys)])
        for output in self.outputs:
            output.crosses[cross] = KeyedWeights(keys, parents, Prior())

    def drop_cross(self, cross: Cross) -> None:
        del self.cross_keys[cross]
        for output in self.outputs:
            output.crosses.pop(cross).remove_from(output.working)

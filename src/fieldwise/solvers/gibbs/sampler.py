"""The Gibbs sampler: all effects of a model, and the sweep that draws each given the others."""

import time
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np

from fieldwise.encoding.column_encoders import SplineEncoder
from fieldwise.progress import Progress
from fieldwise.solvers.crosses.keys import Cross, Keys
from fieldwise.solvers.gibbs.covariates import build_column_covariates, build_cross_covariates
from fieldwise.solvers.gibbs.design import Design
from fieldwise.solvers.gibbs.factors import Factors
from fieldwise.solvers.gibbs.likelihoods import Gaussian, Logistic, WorkingResponse
from fieldwise.solvers.gibbs.random_effects import RandomEffect, WithinIdWeights
from fieldwise.solvers.gibbs.regression import DenseWeights, SparseWeights
from fieldwise.solvers.gibbs.splines import SplineBasis, SplineWeights
from fieldwise.training.job import NO_ROWS, Job

_MIN_GROWTH_TO_ADD_EFFECTS = 4
_MAX_KURTOSIS_FOR_HEAVY_TAILS = 30
"""Beyond it, heavy-tailed weights would take an outlying target for the truth about its ids."""


@dataclass
class Output:
    """The effects behind one score."""

    response: WorkingResponse
    dense: DenseWeights
    sparse: SparseWeights
    splines: list[SplineWeights]
    columns: list[RandomEffect] = field(default_factory=list)
    """One for each of the design's columns, or none without linear weights."""
    id_columns: list[RandomEffect] = field(default_factory=list)
    binned_columns: list[RandomEffect] = field(default_factory=list)
    """These two lists partition `columns`."""
    within_ids: dict[int, WithinIdWeights] = field(default_factory=dict)
    """By the group of their id."""
    crosses: dict[Cross, RandomEffect] = field(default_factory=dict)
    factors: Factors | None = None

    @property
    def real_weights(self) -> list[DenseWeights | SparseWeights | SplineWeights]:
        """The intercept, then the weights of the design's real features in their order."""
        return [self.dense, self.sparse, *self.splines]

    @property
    def random_effects(self) -> list[RandomEffect]:
        return [*self.columns, *self.crosses.values()]


class GibbsSampler:
    """One Markov chain. Unless `is_sampling`, each draw is its conditional mode, which is ALS.

    An `l2` that is not None replaces the learned priors of linear weights by that ridge penalty.
    """

    def __init__(self, job: Job, design: Design, l2: float | None, is_sampling: bool) -> None:
        self.job, self.design, self.is_sampling = job, design, is_sampling
        self.rng, self.progress = np.random.default_rng(job.seed), job.progress
        self.history: list[dict[str, float]] = []
        self.n_kept = self.n_previous_rows = 0

        train = job.train
        unevenness = np.mean(train.sample_weight**2) if is_sampling else 1
        self.weight_unit = train.mean_weight * unevenness
        """The user's weight that counts as one row: all rows sum to the effective sample size."""
        in_units = job.evidence_weight * (train.mean_weight / self.weight_unit)
        self.sample_weight = in_units.astype(np.float32)
        self.train_weight = self.sample_weight.copy()
        """`sample_weight`, but 0 for the rows that are held out."""
        self.previous_weight = 0.0

        self.likelihood: Gaussian | Logistic
        if job.link.is_classifier:
            self.likelihood = Logistic(train.targets, job.link.n_outputs)
        else:
            self.likelihood = Gaussian(train.targets)
        squares = train.targets**2
        kurtosis = np.mean(squares**2) / (np.mean(squares) ** 2 + 1e-30)
        self.has_heavy_tails = bool(
            job.link.is_classifier or kurtosis < _MAX_KURTOSIS_FOR_HEAVY_TAILS
        )

        self.covariates = {
            column: build_column_covariates(design, column, with_trends=l2 is None)
            for column in design.columns
        }
        self.cross_keys: dict[Cross, Keys] = {}
        self.outputs = self._create_outputs(l2)

    def _create_outputs(self, l2: float | None) -> list[Output]:
        """The linear effects of each output, which start at the best constant prediction."""
        job, design = self.job, self.design
        # Poly2's pairs are linear features here.
        has_linear = job.settings.fit_linear or job.settings.model == "poly2"
        n_dense, n_sparse = (design.n_dense, len(design.sparse_features)) if has_linear else (0, 0)
        dense_matrix = np.ones((1 + n_dense, design.n_rows), np.float32)
        dense_matrix[1:] = design.real_matrix[:, :n_dense].T.toarray()
        sparse_matrix = design.real_matrix[:, n_dense : n_dense + n_sparse]
        group_sizes = design.sparse_group_sizes[:n_sparse]
        bases = [
            SplineBasis.from_matrix(design.real_matrix[:, span], encoder.knots)
            for group, span in design.splines.items()
            if has_linear and isinstance(encoder := design.column_encoders[group], SplineEncoder)
        ]
        outputs = []
        for constant in job.link.best_constant(job.train.targets, job.train.sample_weight):
            output = Output(
                WorkingResponse.zeros(design.n_rows),
                DenseWeights(dense_matrix, l2),
                SparseWeights(sparse_matrix, group_sizes, l2),
                list(map(SplineWeights, bases)),
            )
            output.dense.values[0] = constant
            output.response.residuals -= np.float32(constant)
            for column in design.columns if has_linear else ():
                effect = RandomEffect(column.keys, self.covariates[column], l2)
                if column.is_row_id:
                    effect.variance[0], effect.draws_variance = 0, False
                output.columns.append(effect)
                (output.binned_columns if column.is_binned else output.id_columns).append(effect)
                if column.violations:
                    output.within_ids[column.group] = WithinIdWeights(column.violations, effect)
            outputs.append(output)
        return outputs

    @property
    def responses(self) -> list[WorkingResponse]:
        return [output.response for output in self.outputs]

    @property
    def factors(self) -> list[Factors]:
        """Those of each output, or none."""
        return [output.factors for output in self.outputs if output.factors]

    @property
    def n_sweeps(self) -> int:
        return len(self.history)

    # Sweeps

    def sweep(self, keep: bool = False) -> None:
        """Draw everything once. `keep` adds the sweep to the linear effects' posterior means."""
        start = time.perf_counter()
        rng, loss = self.rng if self.is_sampling else None, 0.0
        for index, output in enumerate(self.outputs):
            loss += self.likelihood.draw(index, self.responses, self.train_weight, rng)
            self._draw_linear_effects(output, rng, keep)
            if output.factors:
                output.factors.draw(output.response, self.rng, self.is_sampling)
        self.n_kept += keep
        loss = self.job.link.to_user_loss(loss / float(self.train_weight.sum()))
        seconds = time.perf_counter() - start
        self.history.append({"epoch": self.n_sweeps + 1, "train_loss": loss, "seconds": seconds})
        self.progress.advance(1)

    def _draw_linear_effects(
        self, output: Output, rng: np.random.Generator | None, keep: bool
    ) -> None:
        response = output.response
        drifting = output.random_effects if self.n_previous_rows else []
        output.dense.draw(response, rng, keep, sum(effect.compute_drift() for effect in drifting))
        for weights in (output.sparse, *output.within_ids.values()):
            weights.draw(response, rng, keep)
        n_included = sum(spline.is_included for spline in output.splines)
        for spline in output.splines:
            spline.draw(response, rng, keep, (1 + n_included) / (2 + len(output.splines)))
        # Each kind of effect has a Beta(alpha, beta) hyperprior on its inclusion probability. Bins
        # are the least likely, since their number has a smooth effect besides.
        for effects, alpha, beta in [
            (output.id_columns, 4, 1),
            (output.binned_columns, 0.5, 2 + len(output.binned_columns)),
            (list(output.crosses.values()), 1, 1),
        ]:
            n_included = sum(effect.variance[0] > 0 for effect in effects)
            inclusion_probability = (alpha + n_included) / (alpha + beta + len(effects))
            for effect in effects:
                effect.draw(response, rng, keep, inclusion_probability, self.has_heavy_tails)

    def run(self, n_sweeps: int, keep: bool = False) -> None:
        for _ in range(n_sweeps):
            self.sweep(keep)

    def get_scores(self, rows: np.ndarray) -> np.ndarray:
        """(rows, outputs): the scores of the current draw."""
        return np.column_stack(
            [response.targets[rows] - response.residuals[rows] for response in self.responses]
        )

    def reset_sums(self) -> None:
        """Discard the kept sweeps."""
        self.n_kept = 0
        for sums in self._list_sums():
            sums[...] = 0

    def _list_sums(self) -> list[np.ndarray]:
        return [
            sums
            for output in self.outputs
            for effect in (
                *output.real_weights,
                *output.within_ids.values(),
                *output.random_effects,
            )
            for sums in effect.list_sums()
        ]

    # Several chains

    def list_constants(self) -> list[object]:
        """The large objects that no sweep changes."""
        columns = self.design.all_columns
        constants = [self.job, self.design, *columns, *self.covariates.values()]
        constants += self.cross_keys.values()
        for column in columns:
            constants += [column.keys, column.keys.codes]
        for output in self.outputs:
            constants += [output.dense.matrix, output.sparse.columns]
            constants += [spline.basis for spline in output.splines]
            constants += [effect.covariates for effect in output.crosses.values()]
        for factors in self.factors:
            constants += [block.entities for block in factors.blocks]
        return constants

    def fork(self) -> GibbsSampler:
        """A second chain from this one's state."""
        memo = {id(item): item for item in self.list_constants()} | {id(self.progress): Progress()}
        twin = deepcopy(self, memo)
        twin.rng = self.rng.spawn(1)[0]
        return twin

    def add_kept_sweeps(self, twin: GibbsSampler) -> None:
        """Count the sweeps that a `fork` has kept as this chain's."""
        for sums, twin_sums in zip(self._list_sums(), twin._list_sums(), strict=True):
            sums += twin_sums
        for entry in twin.history[twin.n_sweeps - twin.n_kept :]:
            self.history.append(entry | {"epoch": self.n_sweeps + 1})
        self.n_kept += twin.n_kept
        self.progress.advance(twin.n_kept)

    # Row weights

    def hold_out(self, rows: np.ndarray) -> None:
        """Learn from all rows but these."""
        self.train_weight[:] = self.sample_weight
        self.train_weight[rows] = 0

    def pool_weights(self, previous_unit: float, previous_weight: float) -> float:
        """Adopt the `weight_unit` that a single fit to these rows and the previous ones would have.

        `previous_weight` is in `previous_unit`. Returns the factor that brings previous evidence to
        the new unit.
        """
        units = np.array([previous_unit, self.weight_unit])
        relative_units = units / units.max()
        totals = np.array([previous_weight, self.sample_weight.sum(dtype=np.float64)])
        unit = np.average(units, weights=totals * relative_units if self.is_sampling else totals)
        self.sample_weight *= np.float32(self.weight_unit / unit)
        self.weight_unit, self.previous_weight = unit, previous_weight * previous_unit / unit
        self.hold_out(NO_ROWS)
        return float(previous_unit / unit)

    # The model's structure

    @property
    def can_add_effects(self) -> bool:
        """Previous rows give no evidence for a new effect, so they must be few beside these."""
        return self.design.n_rows >= _MIN_GROWTH_TO_ADD_EFFECTS * self.n_previous_rows

    def add_factors(self, n_factors: int, l2: float | None) -> None:
        covariates = [self.covariates[column] for column in self.design.factored_columns]
        for output in self.outputs:
            output.factors = Factors(self.design, covariates, n_factors, l2, self.job.n_threads)

    def add_cross(self, cross: Cross, previous: Keys | None = None) -> None:
        keys = self.cross_keys[cross] = self.design.build_cross_keys(cross, previous)
        covariates = build_cross_covariates(self.design, keys)
        for output in self.outputs:
            output.crosses[cross] = RandomEffect(keys, covariates, l2=None)

    def drop_cross(self, cross: Cross) -> None:
        del self.cross_keys[cross]
        for output in self.outputs:
            output.crosses.pop(cross).remove_from(output.response)

"""The steps of one Markov chain: selecting crosses, starting factors, and averaging the draws."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from fieldwise.kernels.threads import run_concurrently, split_range
from fieldwise.model.model import Model
from fieldwise.solvers.crosses.keys import Cross
from fieldwise.solvers.crosses.screening import CrossScreen
from fieldwise.solvers.gibbs.checkpoint import ChainCheckpoint
from fieldwise.solvers.gibbs.design import Design
from fieldwise.solvers.gibbs.factors import choose_n_factors
from fieldwise.solvers.gibbs.posterior import FactorSketch, ProcrustesMean, build_model
from fieldwise.solvers.gibbs.sampler import GibbsSampler
from fieldwise.training.job import NO_ROWS, Job

_MIN_KEPT_SWEEPS = 30
_NEGLIGIBLE_EXCESS_LOSS = 1e-3
_SWEEPS_PER_ROUND, _SWEEPS_PER_CHECKPOINT = 5, 10
_CROSSES_PER_ROUND = 9
_MAX_CROSS_KEYS, _MAX_KEYS_PER_ROW = 500_000, 2
"""The keys of all crosses stay under the larger bound. They count by the root of the outputs, since
several classes need more weights in all."""
_MAX_CROSS_CODES = 300_000_000
"""Rows times crosses times outputs."""
_MAX_WEAK_CROSSES = 25
_MAX_WEAK_CODES = 8_000_000
"""Rows times crosses. With more rows, the sampler itself finds the crosses that matter."""
_FEW_COLUMNS = 6
_FEW_ROWS = 20_000
_MIN_SCORES_FOR_TWINS = 10_000
"""Rows times outputs."""


@dataclass(frozen=True)
class Schedule:
    """How many sweeps each step of a chain gets."""

    total: int
    """The user's `max_iter`, or else the most that the posterior mean may bring it to."""
    initial: int
    """With linear effects alone."""
    cross_rounds: int
    """The most rounds of cross selection, each of `_SWEEPS_PER_ROUND` sweeps."""
    burn_in: int
    """Once the chain has all its effects."""
    validation: int
    """To average the predictions for the validation rows."""
    transition: int
    """To adapt after rows have been held out or put back."""

    @classmethod
    def from_job(cls, job: Job) -> Self:
        total = job.settings.max_iter or _choose_max_sweeps(job)
        return cls(
            total=total,
            initial=min(8, total // 12),
            cross_rounds=min(10, total // 7 // _SWEEPS_PER_ROUND),
            burn_in=min(20, total // 8),
            validation=min(20, total // 8),
            transition=min(6, total // 25),
        )

    def count_enough_sweeps(self, excess_loss: float) -> int:
        """How many to average, if the mean of `validation` sweeps had this `excess_loss`."""
        n_sweeps = self.validation * excess_loss / _NEGLIGIBLE_EXCESS_LOSS
        return int(np.clip(n_sweeps, _MIN_KEPT_SWEEPS, self.total))


def _choose_max_sweeps(job: Job) -> int:
    """More rows need fewer sweeps; a classifier mixes more slowly than a regression."""
    n_rows = len(job.train)
    if n_rows < 2000 or not job.link.is_classifier:
        return 200 if n_rows < 2_000_000 else 120
    return int(np.clip(450 * (30_000 / n_rows / job.link.n_outputs) ** 0.3, 120, 450))


# Crosses


def select_crosses(sampler: GibbsSampler, n_rounds: int) -> None:
    """Stepwise selection: each round adds the most promising crosses, and drops negligible ones."""
    screen, n_outputs = _create_screen(sampler), len(sampler.outputs)
    previous_crosses = set(sampler.cross_keys) if sampler.n_previous_rows else set()
    for round_ in range(n_rounds):
        gradients, hessians = _compute_gradients(sampler, round_ % n_outputs)
        n_before = len(sampler.cross_keys)
        for cross in screen.select(sampler.cross_keys, gradients, hessians, _CROSSES_PER_ROUND):
            sampler.add_cross(cross)
            if not _are_crosses_affordable(sampler):
                sampler.drop_cross(cross)
        if len(sampler.cross_keys) == n_before and round_ + 1 >= n_outputs:
            break
        sampler.sweep()
        sampler.reset_sums()
        sampler.run(_SWEEPS_PER_ROUND - 1, keep=True)
        drop_negligible_crosses(sampler, protected=previous_crosses)


def select_weak_crosses(sampler: GibbsSampler) -> list[Cross]:
    """Crosses that are not worth sampling, but whose target encodings together tell something."""
    targets = sampler.job.train.targets
    room = min(_MAX_WEAK_CROSSES, _MAX_WEAK_CODES // len(targets))
    if not (room and sampler.cross_keys):
        return []
    gradients, _ = _compute_gradients(sampler, 0)
    centred = (targets - targets.mean()) * (sampler.train_weight > 0)
    return _create_screen(sampler).rank_encodings(sampler.cross_keys, gradients, centred)[:room]


def _create_screen(sampler: GibbsSampler) -> CrossScreen:
    """It tests one row of each observation, since copies would correlate in every cross."""
    job, columns = sampler.job, {column.group: column.keys for column in sampler.design.all_columns}
    return CrossScreen(columns, job.train.targets, job.n_threads, job.structure.originals)


def _compute_gradients(sampler: GibbsSampler, output: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's gradient and hessian, as if it had no copies."""
    shares = sampler.job.structure.shares
    weights = sampler.train_weight if shares is None else sampler.train_weight / shares
    return sampler.likelihood.compute_gradients(output, sampler.responses, weights)


def _are_crosses_affordable(sampler: GibbsSampler) -> bool:
    n_rows, n_outputs = sampler.design.n_rows, len(sampler.outputs)
    n_keys = sum(keys.n_keys for keys in sampler.cross_keys.values()) * n_outputs**0.5
    n_codes = len(sampler.cross_keys) * n_rows * n_outputs
    return n_keys < max(_MAX_CROSS_KEYS, _MAX_KEYS_PER_ROW * n_rows) and n_codes < _MAX_CROSS_CODES


def drop_negligible_crosses(sampler: GibbsSampler, protected: set[Cross]) -> None:
    for cross in [cross for cross in sampler.cross_keys if cross not in protected]:
        if all(output.crosses[cross].is_negligible(sampler.n_kept) for output in sampler.outputs):
            sampler.drop_cross(cross)


# Factors


def has_pairs(design: Design) -> bool:
    """A constant column, such as one of pooled ids, adds nothing to another's linear weights."""
    n_varying = sum(column.keys.n_keys > 1 for column in design.factored_columns)
    return n_varying + len(design.real_features) > 1


def are_factors_harmless(design: Design) -> bool:
    """Among a few one-hot columns, useless factors cost little time or accuracy.

    Among many columns, or real-valued features, they can overfit.
    """
    max_columns = _FEW_COLUMNS if design.n_rows >= 5000 else 2
    return len(design.factored_columns) <= max_columns and len(design.real_features) == 0


def start_factors(sampler: GibbsSampler, n_sweeps: int) -> None:
    """Add factors and burn in, at first without crosses that could mask the factors' signal.

    Factors that explain no residual in their first sweeps get a tiny prior variance, and never
    recover. That is a risk with few rows, or with a cross of the recurring ids themselves.
    """
    design, end = sampler.design, sampler.n_sweeps + n_sweeps
    sampler.add_factors(choose_n_factors(sampler.job, design), sampler.job.settings.l2)
    crosses, ids = list(sampler.cross_keys), _find_recurring_ids(design)
    crosses_may_mask = design.n_rows < _FEW_ROWS or any(map(ids.issuperset, crosses))
    if crosses_may_mask and not sampler.n_previous_rows:
        for cross in crosses:
            sampler.drop_cross(cross)
        sampler.run(n_sweeps // 2)
        for cross in crosses:
            sampler.add_cross(cross)
    sampler.run(end - sampler.n_sweeps)


def _find_recurring_ids(design: Design) -> set[int]:
    """The groups with many ids that recur, as users and items do, if there are few columns."""
    if len(design.factored_columns) > _FEW_COLUMNS:
        return set()
    return {
        column.group
        for column in design.factored_columns
        if 20 <= column.keys.n_keys <= design.n_rows / 5 and not column.is_binned
    }


# Averaging


class Posterior(NamedTuple):
    model: Model
    """The posterior mean."""
    factors: list[tuple[np.ndarray, np.ndarray]]
    """For `save_state`: each output's means and precisions."""


class _FactorMeans:
    """Averages the factors of each output over a sampler's sweeps."""

    def __init__(self, sampler: GibbsSampler) -> None:
        self.sampler, rank = sampler, sampler.job.settings.n_factors
        self.sketches = [
            FactorSketch.from_sampler(sampler, factors.n_factors, rank or 2 * factors.n_factors)
            for factors in sampler.factors
        ]
        self.means = [ProcrustesMean() for _ in self.sketches]

    def add_draw(self) -> None:
        for factors, sketch, mean in zip(
            self.sampler.factors, self.sketches, self.means, strict=True
        ):
            if sketch.n_draws % 3 == 0:
                mean.add(factors.state.vectors, factors.compute_posterior_precisions())
            sketch.add(factors.compute_prediction_vectors())

    def merge(self, other: _FactorMeans) -> None:
        for sketch, other_sketch in zip(self.sketches, other.sketches, strict=True):
            sketch.merge(other_sketch)
        for mean, other_mean in zip(self.means, other.means, strict=True):
            mean.add(other_mean.vectors, other_mean.precisions, other_mean.n_draws)

    def build_posterior(self) -> Posterior:
        vectors, design = [sketch.compute_mean() for sketch in self.sketches], self.sampler.design
        # With real features, draws wander too far for their mean vectors to give their mean scores.
        has_reals = design.n_dense or design.splines
        posteriors = [
            (mean.align(sketched) if has_reals else mean.vectors, mean.precisions)
            for mean, sketched in zip(self.means, vectors, strict=True)
        ]
        return Posterior(build_model(self.sampler, vectors), posteriors)


class Predictions(NamedTuple):
    """Posterior moments of the predictions for some training rows."""

    scores: np.ndarray
    """The mean of the scores."""
    means: np.ndarray
    """The mean of the link's predictions, which are probabilities for a classifier."""
    variances: np.ndarray
    """The variance of the scores."""
    model: Model | None
    """The posterior mean, which can score other rows too."""
    excess_loss: float
    """The share by which the Monte Carlo error of `scores` raises their loss."""


def average_predictions(
    sampler: GibbsSampler, rows: np.ndarray, n_sweeps: int, with_model: bool = False
) -> Predictions:
    """Run `n_sweeps`, which become the kept ones, and average their predictions for `rows`."""
    sampler.reset_sums()
    factor_means = _FactorMeans(sampler) if with_model else None
    scores = means = squares = errors = np.zeros(1)
    for sweep in range(n_sweeps):
        sampler.sweep(keep=True)
        if factor_means:
            factor_means.add_draw()
        draw = sampler.get_scores(rows).astype(np.float64)
        scores, squares = scores + draw, squares + draw**2
        errors = errors + draw * np.sign(2 * sweep + 1 - n_sweeps)
        means = means + sampler.job.link.predictions(draw)
    variances = np.maximum(0, squares - scores**2 / n_sweeps) / max(1, n_sweeps - 1)
    # The mean's error is as large as half the difference between its early and its late half.
    scores, errors, targets = scores / n_sweeps, errors / n_sweeps, sampler.job.train.targets[rows]
    lower, loss, upper = (
        sampler.job.link.row_losses(scores + sign * errors, targets).mean() for sign in (-1, 0, 1)
    )
    excess_loss = ((lower + upper) / 2 - loss) / (loss + 1e-12)
    model = factor_means.build_posterior().model if factor_means else None
    return Predictions(scores, means / n_sweeps, variances, model, excess_loss)


class TwinChains:
    """A sampler and its fork, which share the sweeps that are averaged.

    Linear effects are drawn one after another, so only a second chain keeps a second thread busy.
    A short table keeps one chain, since its sweeps mostly wait for the interpreter. So does a plain
    FM, whose factors have no side features or crosses to lean on, and improve all along the chain.
    """

    def __init__(self, sampler: GibbsSampler, schedule: Schedule) -> None:
        self.sampler, self.schedule = sampler, schedule
        is_long = sampler.design.n_rows * len(sampler.outputs) >= _MIN_SCORES_FOR_TWINS
        has_twin = is_long and schedule.transition and sampler.job.settings.model != "fm"
        self.chains = [sampler, sampler.fork()] if has_twin else [sampler]
        if len(self.chains) >= sampler.job.n_threads:
            for chain in self.chains:
                for factors in chain.factors:
                    factors.n_threads = 1

    def average_all_rows(self, n_sweeps: int, checkpoint: ChainCheckpoint) -> Posterior:
        """Put the held-out rows back, and average `n_sweeps`."""

        def average(chain: GibbsSampler, n_sweeps: int) -> _FactorMeans:
            factor_means = _FactorMeans(chain)

            def keep(start: int, stop: int) -> None:
                for _ in range(start, stop):
                    chain.sweep(keep=True)
                    factor_means.add_draw()

            steps = [partial(self._adapt, chain, NO_ROWS)]
            steps += [
                partial(keep, *span) for span in split_range(n_sweeps, _SWEEPS_PER_CHECKPOINT)
            ]
            checkpoint.run(f"kept-{self.chains.index(chain)}", chain, steps, factor_means)
            return factor_means

        first, *others = self._share_sweeps(average, n_sweeps)
        for other in others:
            first.merge(other)
        return first.build_posterior()

    def average_held_out(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Hold `rows` out again, and return their mean scores and their mean predictions."""

        def average(chain: GibbsSampler, n_sweeps: int) -> Predictions:
            self._adapt(chain, rows)
            return average_predictions(chain, rows, n_sweeps)

        by_chain = self._share_sweeps(average, self.schedule.validation)
        scores = np.mean([moments.scores for moments in by_chain], axis=0)
        return scores, np.mean([moments.means for moments in by_chain], axis=0)

    def _adapt(self, chain: GibbsSampler, held_out: np.ndarray) -> None:
        chain.hold_out(held_out)
        chain.run(self.schedule.transition)
        chain.reset_sums()

    def _share_sweeps[R](self, average: Callable[[GibbsSampler, int], R], n_sweeps: int) -> list[R]:
        """Let each chain `average` its share of the sweeps, and count them all as the first's."""
        tasks = [
            partial(average, chain, len(range(index, n_sweeps, len(self.chains))))
            for index, chain in enumerate(self.chains)
        ]
        results = run_concurrently(tasks, self.sampler.job.n_threads)
        for twin in self.chains[1:]:
            self.sampler.add_kept_sweeps(twin)
        return results

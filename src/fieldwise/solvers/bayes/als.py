"""Alternating least squares: the mode under ridge penalties, which are chosen on held-out rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fieldwise.kernels.threads import limit_blas_threads
from fieldwise.progress import Progress
from fieldwise.solvers.bayes.chain import Chain
from fieldwise.solvers.bayes.design import Design
from fieldwise.solvers.bayes.export import exported
from fieldwise.solvers.bayes.holdout import LEAST_ROWS_TO_HOLD_OUT, NO_ROWS
from fieldwise.solvers.bayes.keyed import Prior
from fieldwise.solvers.bayes.memory import Memory, remembered
from fieldwise.solvers.bayes.setting_up import chosen_factors, recalled, report
from fieldwise.solvers.bayes.sketch import as_evidence
from fieldwise.solvers.bayes.uncertainty import spread_of
from fieldwise.training.job import Fit, Job, reading_state
from fieldwise.training.validation import UNMEASURED, Measure, split_holdout

_TOLERANCE = 3e-5
"""Sweeps end once the training loss changes by less than this share."""
_TRIAL_SWEEPS = 12
_SEARCH_FACTOR = 2


def fit(job: Job) -> Fit:
    return resume(job, None, NO_ROWS)


def resume(job: Job, previous: Fit | None, new_to_old: np.ndarray) -> Fit:
    with limit_blas_threads():
        design, memory = recalled(job, previous, new_to_old, is_rich=False)
        n_factors = chosen_factors(job, design) if job.settings.model in ("auto", "fm") else 0
        penalties, measure = (job.settings.l2 or 0, job.settings.l2 or 0), UNMEASURED
        if job.settings.l2 is None and previous:
            penalties = previous.chosen["linear l2"], previous.chosen["l2"]
        elif job.settings.l2 is None:
            penalties, measure = _searched(job, design, n_factors)
        job.progress.start("Training", job.settings.max_iter or 100)
        chain = _solved(
            job, design, memory, n_factors, penalties, NO_ROWS, job.settings.max_iter or 100
        )
        model = exported(chain, [factors.for_new_rows() for factors in chain.factors])
        spread = spread_of(chain, np.ones(len(chain.outputs)), noise=1.0)
        if not job.link.is_classifier:  # the chain took the noise to be 1
            spread = spread.rescale(_noise(chain, measure) ** 0.5)
        posteriors = [(own.state.vectors, own.posterior_precisions()) for own in chain.factors]
        state = remembered(chain, [as_evidence(*posterior) for posterior in posteriors])
        chosen = {"linear l2": float(penalties[0]), "l2": float(penalties[1])}
        spread = replace(spread, noise=0.0) if job.link.is_classifier else spread
        return report(chain, replace(model, variance=spread), measure, previous, chosen, state)


def _noise(chain: Chain, measure: Measure) -> float:
    """Between the training error, which is too low, and the held-out error, which is too high."""
    n_rows, squares = chain.likelihood.evidence
    training = max(1e-12, squares / n_rows)
    return training if measure is UNMEASURED else (training + 2 * measure.loss) / 2


def _solved(
    job: Job,
    design: Design,
    memory: Memory | None,
    n_factors: int,
    penalties: tuple[float, float],
    held: np.ndarray,
    most_sweeps: int,
) -> Chain:
    """A chain whose last sweep is its only kept one."""
    chain = Chain(job, design, Prior(penalties[0]), is_noisy=False)
    chain.hold_out(held)
    if memory:
        with reading_state():
            memory.restore(chain)
            if n_factors:
                memory.restore_factors(chain, Prior(penalties[1]))
    elif n_factors:
        chain.add_factors(n_factors, Prior(penalties[1]))
    for sweep in range(most_sweeps):
        chain.forget_sweeps()
        chain.sweep(keep=True)
        losses = [entry["train_loss"] for entry in chain.history[-3:]]
        if sweep >= _TRIAL_SWEEPS and np.ptp(losses) <= _TOLERANCE * losses[-1]:
            break
    return chain


def _searched(job: Job, design: Design, n_factors: int) -> tuple[tuple[float, float], Measure]:
    """The penalties for linear weights and for factors, one after the other."""
    slope = job.link.mean_squared_gradient(job.train.targets, job.train.sample_weight) ** 0.5
    rows_per_feature = len(job.train.rows.features) / max(1, job.encoder.n_features)
    linear, factors = 5 * slope + 0.01, slope * max(1, rows_per_feature) ** 0.5 + 0.01
    if len(job.train) < LEAST_ROWS_TO_HOLD_OUT:
        return (linear / 5, factors / 5), UNMEASURED
    _, held = split_holdout(
        job.train.targets,
        job.link,
        job.settings.validation_fraction,
        np.random.default_rng(job.seed),
    )
    quiet, examples = replace(job, progress=Progress()), job.train.take_targets(held)

    def trial(n_factors: int, penalties: tuple[float, float]) -> Measure:
        chain = _solved(
            quiet,
            design,
            None,
            n_factors,
            penalties,
            held,
            _TRIAL_SWEEPS * (1 + job.link.is_classifier),
        )
        return Measure.from_scores(chain.scores(held), examples, job.link, job.settings.eval_metric)

    job.progress.start("Choosing the penalties", 2)
    linear, measure = _climb(linear, lambda l2: trial(0, (l2, l2)))
    job.progress.advance(1)
    if not n_factors:
        return (linear, linear), measure
    factors, measure = _climb(factors, lambda l2: trial(n_factors, (linear, l2)))
    return (linear, factors), measure


def _climb(l2: float, trial: Callable[[float], Measure]) -> tuple[float, Measure]:
    """Walk down, or else up, for as long as the held-out rows gain."""
    best = trial(l2)
    for factor in (1 / _SEARCH_FACTOR, _SEARCH_FACTOR):
        start = candidate = l2
        for _ in range(10):
            candidate *= factor
            measure = trial(candidate)
            if measure.loss < best.loss - 1e-4 * abs(best.loss):
                l2, best = candidate, measure
            elif factor > 1 or measure.loss > best.loss + 1e-3 * abs(best.loss):
                break  # on the way down, a flat stretch only means that the factors are still zero
        if l2 != start:
            break
    return l2, best

"""The sampler's plan.

With some rows held out it settles, chooses crosses and factors if the model is "auto", and watches
those rows. Then it averages over sweeps on all rows. A classifier ends by watching a second set of
rows, since the size of its scores drifts, and its calibration must hold for the middle.
"""

from dataclasses import replace

import numpy as np

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.threads import limit_blas_threads
from fieldwise.solvers.bayes import growth
from fieldwise.solvers.bayes.blending import finished
from fieldwise.solvers.bayes.chain import Chain
from fieldwise.solvers.bayes.export import exported, new_sketch
from fieldwise.solvers.bayes.holdout import LEAST_ROWS_TO_HOLD_OUT, NO_ROWS, Held
from fieldwise.solvers.bayes.keyed import Prior
from fieldwise.solvers.bayes.memory import remembered
from fieldwise.solvers.bayes.setting_up import chosen_factors, recalled, report
from fieldwise.solvers.bayes.sketch import AlignedMean
from fieldwise.solvers.bayes.uncertainty import fitted_scales, spread_of
from fieldwise.solvers.crosses.keys import Cross
from fieldwise.training.job import Fit, Job, reading_state
from fieldwise.training.validation import UNMEASURED, split_holdout

_MOST_ROUNDS = 10


def fit(job: Job) -> Fit:
    return resume(job, None, NO_ROWS)


def resume(job: Job, previous: Fit | None, new_to_old: np.ndarray) -> Fit:
    with limit_blas_threads():
        return _sample(job, previous, new_to_old)


def _sample(job: Job, previous: Fit | None, new_to_old: np.ndarray) -> Fit:
    is_auto = job.settings.model == "auto" and job.settings.l2 is None and job.settings.fit_linear
    n_sweeps = job.settings.max_iter or _default_sweeps(job)
    job.progress.start("Sampling", n_sweeps)
    design, memory = recalled(job, previous, new_to_old, is_auto)
    chain = Chain(job, design, Prior(job.settings.l2), is_noisy=True)
    if memory:
        with reading_state():
            memory.restore(chain)
            if memory.n_factors:
                memory.restore_factors(chain, Prior(job.settings.l2))
    first, second = _held_rows(chain)
    chain.hold_out(first)
    gains = _settle(chain, first, is_auto, n_sweeps)

    # Without rows to spare, the variance of the training rows' scores has to do.
    watched = first if len(first) else np.arange(min(design.n_rows, 5000))
    n_watched, n_between = n_sweeps // 8, min(6, n_sweeps // 25)
    held = Held.watch(chain, watched, n_watched) if n_watched > 1 else None
    scales = fitted_scales(chain, held) if held else np.ones(len(chain.outputs))
    if held and not memory:
        growth.drop_idle_crosses(chain, set())
    held = held if len(first) else None

    chain.hold_out(NO_ROWS)
    _run(chain, n_between)
    n_last = n_between + n_watched if held and job.link.is_classifier else 0
    vectors, evidence = _average(chain, n_sweeps - len(chain.history) - n_last)
    spread = spread_of(chain, scales, chain.likelihood.variance)
    model, state = replace(exported(chain, vectors), variance=spread), remembered(chain, evidence)
    if held and n_last:
        chain.hold_out(second)
        _run(chain, n_between)
        held = held.joined(Held.watch(chain, second, n_watched))
    chosen = {}
    if job.link.is_classifier:
        model, state = finished(model, state, chain, held, memory, gains if is_auto else None)
        chosen = {"score scale": float(state["calibration"][0])}
        if share := float(state.get("blend", [0])[-1]):
            chosen["share of target rates"] = share
    return report(
        chain, model, held.measure(chain) if held else UNMEASURED, previous, chosen, state
    )


def _default_sweeps(job: Job) -> int:
    """More rows need fewer sweeps; a classifier mixes more slowly than a regression."""
    n_rows = len(job.train)
    if n_rows < 2000 or not job.link.is_classifier:
        return 200 if n_rows < 2_000_000 else 120
    return int(np.clip(450 * (30_000 / n_rows) ** 0.3, 120, 450))


def _held_rows(chain: Chain) -> tuple[np.ndarray, np.ndarray]:
    """Two sets of rows to hold out in turn."""
    job = chain.job
    if len(job.train) < LEAST_ROWS_TO_HOLD_OUT:
        return NO_ROWS, NO_ROWS
    rest, first = split_holdout(
        job.train.targets, job.link, job.settings.validation_fraction, chain.rng
    )
    if len(rest) == 0:
        raise ValueError(
            f"validation_fraction={job.settings.validation_fraction} leaves no rows to train on"
        )
    return first, np.sort(chain.rng.permutation(rest)[: min(len(first), len(rest) // 2)])


def _run(chain: Chain, n_sweeps: int) -> None:
    for _ in range(n_sweeps):
        chain.sweep()


def _settle(chain: Chain, held: np.ndarray, is_auto: bool, n_sweeps: int) -> dict[Cross, float]:
    """Spend the first sweeps on the model's form and priors; return what crosses promised."""
    job, gains = chain.job, {}
    _run(chain, min(8 if is_auto else 2, n_sweeps // 12))
    if is_auto and chain.may_change_form and isinstance(job.encoder, TableEncoder):
        n_rounds = min(_MOST_ROUNDS, n_sweeps // 7 // growth.SWEEPS_PER_ROUND)
        gains = growth.grow_crosses(chain, n_rounds)
    _choose_factors(chain, held, is_auto, n_sweeps)
    _run(chain, max(0, n_sweeps // 6 - len(chain.history)))
    return gains


def _choose_factors(chain: Chain, held: np.ndarray, is_auto: bool, n_sweeps: int) -> None:
    job, design = chain.job, chain.design
    has_pairs = len(design.factored) + design.loose.shape[1] > 1
    may_add = job.settings.model == "fm" or (
        job.settings.model == "auto" and chain.may_change_form and has_pairs
    )
    if not may_add or chain.factors:
        return
    n_factors = chosen_factors(job, design)
    can_try = is_auto and job.settings.n_factors is None and len(held) and n_sweeps >= 100
    if can_try and not growth.factors_are_harmless(design):
        growth.try_factors(chain, held, n_factors, min(48, n_sweeps // 5))
    else:
        growth.start_factors(chain, n_factors, min(12, n_sweeps // 16))


def _average(chain: Chain, n_sweeps: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Keep `n_sweeps`, and return each output's mean factors and the evidence for them."""
    chain.forget_sweeps()
    factors, asked = chain.factors, chain.job.settings.n_factors
    sketches = [new_sketch(chain, own.n_factors, asked or 2 * own.n_factors) for own in factors]
    evidence = [AlignedMean() for _ in factors]
    for sweep in range(n_sweeps):
        chain.sweep(keep=True)
        for own, sketch, mean in zip(factors, sketches, evidence, strict=True):
            sketch.add(own.for_new_rows())
            if sweep % 3 == 0:
                mean.add(own.state.vectors, own.posterior_precisions())
    vectors = [sketch.mean() for sketch in sketches]
    # With real values the draws wander too far for their mean vectors to give their mean scores.
    centres = vectors if chain.design.n_dense else [None] * len(vectors)
    return vectors, [mean.evidence(own) for mean, own in zip(evidence, centres, strict=True)]

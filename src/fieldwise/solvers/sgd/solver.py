"""The gradient solvers' plan: hold rows out, search settings, stop early, then use every row."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fieldwise.kernels.threads import run_all
from fieldwise.model.losses import LOGITS_PER_PROBIT
from fieldwise.model.model import Model
from fieldwise.model.weights import Weights, require_weights_memory
from fieldwise.progress import Progress
from fieldwise.solvers.gradient.adopting import assumed_state, penalty_multiplier
from fieldwise.solvers.gradient.state import check_state
from fieldwise.solvers.sgd.epochs import (
    Checkpoint,
    DivergenceError,
    Feed,
    MemoryFeed,
    Run,
    Validation,
    WithUnseenFeatures,
    all_rows,
    given_validation,
    run_epochs,
    split_dataset,
)
from fieldwise.solvers.sgd.kernel import RULES
from fieldwise.solvers.sgd.schedule import Hyperparameters
from fieldwise.solvers.sgd.workspace import Start, fill_untrained, init_weights, renumbered_state
from fieldwise.training.job import IMPORTED, Fit, Job

_MAX_SEARCH_COST = 5e7
"""Settings are searched where an epoch takes fewer vector operations: under a tenth of a second."""
_SEARCH_FACTOR = 2.5
_MIN_HOGWILD_COST = 4e6


def fit(job: Job) -> Fit:
    start = Start.of(job, init_weights(job), {}, is_blank=True)
    return fit_from(start, all_rows(job), lambda: split_dataset(job), given_validation(job))


def fit_from(
    start: Start,
    everything: Feed,
    split: Callable[[], tuple[Feed, Feed]],
    given: Validation | None,
) -> Fit:
    """`split_dataset` gives rows to train on and rows to hold out, for want of `given` ones."""
    job = start.job
    stop_early = job.settings.early_stopping
    if stop_early is None:
        stop_early = given is not None or start.can_hold_out
    # A constant target is fitted already: random factors could only spoil that.
    if job.spill is None and np.ptp(job.train.targets) == 0:
        start = replace(start, fresh=start.fresh[:0])
    if not stop_early:
        _require_memory(job, start.weights, n_snapshots=0)
        tuning = Hyperparameters(
            job.settings.learning_rate, job.settings.l1, job.settings.l2, job.settings.fit_linear
        )
        n_epochs = job.settings.max_iter or int(np.clip(20_000 // len(everything), 10, 100))
        return _fit_of(start, _run(start, tuning, everything, n_epochs, given, False))

    chosen, validation = everything, given
    if validation is None:
        chosen, held = split()
        if len(held) == 0 or len(chosen) == 0:
            raise ValueError(
                f"{len(everything)} rows are too few to hold some out: change validation_fraction, "
                "or set early_stopping=False"
            )
        validation = held.as_validation()
    best = best_run(start, chosen, validation)
    return _fit_of(start, best) if given is not None else completed(start, best, everything, held)


def completed(start: Start, best: Run, everything: Feed, held: Feed) -> Fit:
    """Learn the rows too that the `best` run held out."""
    if len(held) > 0.03 * len(everything):
        best.weights = start.weights  # frees the pilot's
        final = _run(start, best.schedule.hyperparameters, everything, best.epoch, None, False)
    else:  # too few rows to be worth a second run
        start = replace(
            start, weights=best.weights, state=best.state, is_blank=False, fresh=start.fresh[:0]
        )
        final = _run(start, best.schedule.hyperparameters, held, 1, None, False)
    return _fit_of(start, replace(final, history=best.history, epoch=best.epoch))


def resume(job: Job, previous: Fit | None, new_to_old: np.ndarray) -> Fit:
    """One epoch on the job's rows. Feature i was feature `new_to_old[i]` of the `previous` model."""
    if previous is None:
        weights, state, history = init_weights(job), {}, []
    else:
        check_state(previous)
        weights, history = previous.model.weights.reindex(new_to_old), previous.history
        state = renumbered_state(previous.state, new_to_old)
        if previous.solver != job.settings.solver or previous.model.link != job.link:
            state = {name: array for name, array in state.items() if name.endswith("counts")}
            link = previous.model.link
            units = LOGITS_PER_PROBIT if link.is_probit else link.scale
            weights = weights.rescale(units / job.link.scale)
    _require_memory(job, weights, n_snapshots=previous is not None)
    multipliers = previous.chosen.get("multipliers", ()) if previous else ()
    if previous and previous.solver == IMPORTED:
        state = _imported_state(job, weights, is_old=new_to_old >= 0)
        multipliers = (1.0, penalty_multiplier(job.train.rows))
    start = Start.of(job, weights, state, is_blank=previous is None)
    tuning = Hyperparameters(
        job.settings.learning_rate,
        job.settings.l1,
        job.settings.l2,
        job.settings.fit_linear,
        *multipliers,
    )
    job = replace(job, seed=job.seed + len(history))
    run = _run(replace(start, job=job), tuning, all_rows(job), 1, given_validation(job), False)
    epoch = len(history) + 1
    return _fit_of(
        start, replace(run, history=[*history, run.history[0] | {"epoch": epoch}], epoch=epoch)
    )


def _imported_state(job: Job, weights: Weights, is_old: np.ndarray) -> dict[str, np.ndarray]:
    start = Start.of(job, weights, {}, is_blank=False)
    sample = MemoryFeed(job.train, np.arange(0, len(job.train), 1 + len(job.train) // 20_000))
    still = _run(
        start,
        Hyperparameters(0, 0, 0, job.settings.fit_linear),
        sample,
        1,
        None,
        False,
        is_trial=True,
    )
    return assumed_state(still.state, len(sample), len(all_rows(job)), start.counts - 1, is_old)


def _require_memory(job: Job, weights: Weights, n_snapshots: int) -> None:
    copies = (1 + n_snapshots) * (1 if RULES[job.settings.solver].is_descent else 2)
    require_weights_memory(weights.term, weights.n_features, weights.n_outputs, copies)


def _run(
    start: Start,
    tuning: Hyperparameters,
    chosen: Feed,
    n_epochs: int,
    validation: Validation | None,
    stop_early: bool,
    is_trial: bool = False,
) -> Run:
    """Trials are quiet and use one thread, so that several can go side by side."""
    job = start.job
    if validation is not None and job.validation is not None:
        validation = WithUnseenFeatures(validation, start.counts)
    progress = Progress() if is_trial else job.progress
    is_threaded = job.hogwild and not is_trial and start.epoch_cost > _MIN_HOGWILD_COST
    # A class's loss cannot run away as a value's can, and a few like targets set no yardstick.
    is_open = start.is_blank and tuning.learning_rate is None and not job.link.is_classifier
    is_open = is_open and start.can_hold_out
    while True:
        schedule = start.schedule(tuning)
        spread = schedule.init_std
        workspace = start.workspace(schedule, spread, job.n_threads if is_threaded else 1)
        progress.start("Choosing the epoch" if stop_early else "Training", n_epochs * len(chosen))
        checkpoint = None
        if job.settings.checkpoint and not is_trial and start.is_blank:  # other runs are short
            checkpoint = Checkpoint(job, start.counts, (tuning, len(chosen), n_epochs, stop_early))
        try:
            return run_epochs(
                job,
                workspace,
                schedule,
                chosen,
                n_epochs,
                validation,
                stop_early,
                progress,
                checkpoint,
                may_restart=is_open and tuning.rate_multiplier > 0.01,
            )
        except DivergenceError:
            if tuning.learning_rate is not None or tuning.rate_multiplier < 1e-6:
                raise
            tuning = replace(tuning, rate_multiplier=tuning.rate_multiplier / 5)
            del workspace


def best_run(start: Start, chosen: Feed, validation: Validation) -> Run:
    """Stop early at the default settings, then at their neighbours for as long as that pays."""
    job = start.job
    _require_memory(job, start.weights, n_snapshots=1)
    n_epochs, tuning = (
        job.settings.max_iter or 100,
        Hyperparameters(
            job.settings.learning_rate, job.settings.l1, job.settings.l2, job.settings.fit_linear
        ),
    )
    best = _run(start, tuning, chosen, n_epochs, validation, True)
    if start.epoch_cost > _MAX_SEARCH_COST or start.weights.vectors.nbytes > 1 << 27:
        return best

    def trial(tuning: Hyperparameters) -> Run:
        return _run(start, tuning, chosen, n_epochs, validation, True, is_trial=True)

    searched = {"l2_multiplier": job.settings.l2, "rate_multiplier": job.settings.learning_rate}
    names = [name for name, given in searched.items() if given is None]
    job.progress.start("Choosing the step and penalty", len(names))
    for name in names:
        best = _climb(best, name, trial, job.n_threads)
        job.progress.advance(1)
    return best


def _climb(best: Run, name: str, trial: Callable[[Hyperparameters], Run], n_threads: int) -> Run:
    """Move one multiplier up or down while the validation rows clearly gain."""
    factors = [1 / _SEARCH_FACTOR, _SEARCH_FACTOR]
    for _ in range(5):
        tuning = best.schedule.hyperparameters
        neighbours = [replace(tuning, **{name: getattr(tuning, name) * by}) for by in factors]
        runs = run_all(trial, neighbours, n_threads)
        winner = min(range(len(runs)), key=lambda index: runs[index].measure.loss)
        if not runs[winner].measure.clearly_beats(best.measure):
            break
        best, factors = runs[winner], [factors[winner]]
    return best


def _fit_of(start: Start, run: Run) -> Fit:
    job, schedule = start.job, run.schedule
    if job.settings.l1 == 0:  # L1's zeros stay zeros
        fill_untrained(run.weights, job.encoder, start.counts)
    has_interactions = run.weights.kind != "linear"
    chosen = {
        "learning_rate": schedule.learning_rates()[has_interactions],
        "l2": schedule.penalties()[has_interactions],
        "multipliers": [
            schedule.hyperparameters.rate_multiplier,
            schedule.hyperparameters.l2_multiplier,
        ],
    }
    state = run.state | {"counts": start.counts, "pair_counts": start.pair_counts}
    model = Model(job.encoder, run.weights, job.link)
    return Fit(model, job.settings.solver, run.history, run.epoch, chosen, state)

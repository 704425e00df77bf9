"""The plan of a fit by a gradient solver.

1. Split off a holdout, unless the user gave an `eval_set`.
2. Train with early stopping, at the default hyperparameters.
3. If epochs are cheap, search the L2 penalty and then the learning rate.
4. For model="auto", stack the FM with target-encoded crosses where the holdout gains.
5. Learn the holdout too: refit on all rows at the best hyperparameters and number of epochs, or if
   the holdout is a small share of them, train one more epoch on it.

Without early stopping, one run of a fixed length replaces all this. `partial_fit` is one epoch.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fieldwise.kernels.threads import limit_blas_threads, run_all
from fieldwise.model.model import Model
from fieldwise.model.weights import invert_index_map
from fieldwise.solvers.sgd.epochs import (
    Dataset,
    LocalDataset,
    Run,
    get_dataset,
    get_eval_set,
    run_epochs,
    split_dataset,
)
from fieldwise.solvers.sgd.schedule import Hyperparameters
from fieldwise.solvers.sgd.stacking import CrossStack, can_stack, stack_crosses
from fieldwise.solvers.sgd.warm_start import prepare_warm_start
from fieldwise.solvers.sgd.workspace import NO_FEATURES, InitialState, require_training_memory
from fieldwise.training.examples import Examples
from fieldwise.training.holdout import check_holdout
from fieldwise.training.job import Fit, Job, report_damaged_state
from fieldwise.training.validation import hill_climb

_MAX_EPOCHS = 100
_MAX_SEARCH_COST = 5e7
"""The SIMD operations of an epoch that is cheap enough for a search: under a tenth of a second."""
_MAX_SEARCH_BYTES = 1 << 27
_SEARCH_FACTORS = {-1: 1 / 2.5, 1: 2.5}
"""What a step down or up multiplies a hyperparameter by."""
_MAX_SEARCH_STEPS = 5
_MIN_REFIT_SHARE = 0.03
"""A holdout that is a smaller share of the rows is not worth a second run."""


def fit(job: Job) -> Fit:
    """Train on the job's rows, which are in memory or out-of-core."""
    fm_job = job
    if job.settings.model == "auto":
        fm_job = replace(job, settings=replace(job.settings, model="fm"))
    if job.is_incremental:
        return _fit_incrementally(fm_job)
    initial = InitialState.from_job(fm_job)
    if can_stack(job):
        train, holdout = split_dataset(job)
        if len(train) and len(holdout):
            return _fit_stacked(initial, train, holdout)
    return fit_dataset(initial, get_dataset(job), lambda: split_dataset(job), get_eval_set(job))


def fit_dataset(
    initial: InitialState,
    dataset: Dataset,
    split: Callable[[], tuple[Dataset, Dataset]],
    eval_set: Dataset | None,
) -> Fit:
    """The plan without stacking. `split` divides `dataset` into training rows and a holdout."""
    job, settings = initial.job, initial.job.settings
    # The intercept fits a constant target already, and random factors could only spoil that.
    if job.windows is None and np.ptp(job.train.targets) == 0:
        initial = replace(initial, new_features=NO_FEATURES)
    stop_early = settings.early_stopping
    if stop_early is None:
        stop_early = eval_set is not None or initial.can_hold_out
    if not stop_early:
        require_training_memory(initial.weights, settings.solver, n_snapshots=0)
        n_epochs = settings.max_iter or int(np.clip(20_000 // len(dataset), 10, _MAX_EPOCHS))
        hyperparameters = Hyperparameters.from_settings(settings)
        return _to_fit(initial, run_epochs(initial, hyperparameters, dataset, n_epochs, eval_set))
    if eval_set is not None:
        return _to_fit(initial, _tune(initial, dataset, eval_set))
    train, holdout = split()
    check_holdout(len(train), len(holdout))
    best = _tune(initial, train, holdout)
    return _learn_holdout(initial, best, dataset, holdout)


def _fit_stacked(initial: InitialState, train: LocalDataset, holdout: LocalDataset) -> Fit:
    """The plan with stacking, which needs a holdout even beside an `eval_set`."""
    job, eval_set, holdout_rows = initial.job, get_eval_set(initial.job), holdout.examples
    best = _tune(initial, train, holdout if eval_set is None else eval_set)
    with limit_blas_threads():
        stack = stack_crosses(job, best.weights, train, holdout_rows)
    if stack:
        if eval_set is None:
            model = stack.add_to(Model(job.encoder, best.weights, job.link))
            best.history[best.best_epoch - 1] |= _compute_metrics(job, model, holdout_rows)
            del model  # a copy of the weights, which the refit has no room for
        stack.add_dataset(job, best.weights, holdout)
    return _attach_stack(job, _learn_holdout(initial, best, get_dataset(job), holdout), stack)


def _tune(initial: InitialState, train: Dataset, validation: Dataset) -> Run:
    """Stop early at the default hyperparameters, then search those that the user left unset."""
    job, settings = initial.job, initial.job.settings
    require_training_memory(initial.weights, settings.solver, n_snapshots=1)
    n_epochs, defaults = settings.max_iter or _MAX_EPOCHS, Hyperparameters.from_settings(settings)
    best = run_epochs(initial, defaults, train, n_epochs, validation, stop_early=True)
    if initial.epoch_cost > _MAX_SEARCH_COST or initial.weights.vectors.nbytes > _MAX_SEARCH_BYTES:
        return best

    def run_trial(hyperparameters: Hyperparameters) -> Run:
        return run_epochs(
            initial, hyperparameters, train, n_epochs, validation, stop_early=True, is_trial=True
        )

    user_values = {"l2_multiplier": settings.l2, "rate_multiplier": settings.learning_rate}
    multipliers = [name for name, value in user_values.items() if value is None]
    job.progress.start("Choosing the step and penalty", len(multipliers))
    for name in multipliers:
        best = _search_multiplier(name, best, run_trial, job.n_threads)
        job.progress.advance(1)
    return best


def _search_multiplier(
    name: str, start: Run, run_trial: Callable[[Hyperparameters], Run], n_threads: int
) -> Run:
    """Try both neighbours at once, then follow the better one while validation clearly gains."""

    def run_neighbour(run: Run, direction: int) -> Run:
        hyperparameters = run.schedule.hyperparameters
        multiplier = getattr(hyperparameters, name) * _SEARCH_FACTORS[direction]
        return run_trial(replace(hyperparameters, **{name: multiplier}))

    down, up = run_all(partial(run_neighbour, start), (-1, 1), n_threads)
    direction, first_trial = (1, up) if up.measure.loss < down.measure.loss else (-1, down)
    del down, up  # frees the worse one's weights
    best, _ = hill_climb(
        start,
        lambda best, step: first_trial if step == direction else run_neighbour(best, direction),
        lambda trial, best: trial.measure.clearly_beats(best.measure),
        [direction],
        _MAX_SEARCH_STEPS,
    )
    return best


def _learn_holdout(initial: InitialState, best: Run, dataset: Dataset, holdout: Dataset) -> Fit:
    """Refit on all rows, or if the holdout is small, go on for one epoch on it."""
    hyperparameters = best.schedule.hyperparameters
    if len(holdout) > _MIN_REFIT_SHARE * len(dataset):
        best.weights = initial.weights  # frees the tuned weights
        final = run_epochs(initial, hyperparameters, dataset, best.best_epoch)
    else:
        tuned = replace(
            initial,
            weights=best.weights,
            optimiser_state=best.optimiser_state,
            is_warm_start=True,
            new_features=NO_FEATURES,
        )
        final = run_epochs(tuned, hyperparameters, holdout, 1)
    return replace(_to_fit(initial, final), history=best.history, best_iteration=best.best_epoch)


def _fit_incrementally(job: Job) -> Fit:
    """Train for one epoch, and add the rows to the target statistics of any crosses."""
    previous = job.previous
    if previous is None or previous.model.crosses is None:
        return _fit_one_epoch(job, previous)
    with report_damaged_state():
        stack = CrossStack.from_state(previous.state, previous.model.crosses)
        previous = replace(previous, model=stack.remove_from(previous.model))
        stack = stack.reindex(invert_index_map(job.new_to_old))
    fit = _fit_one_epoch(job, previous)
    stack.add_dataset(job, fit.model.weights, get_dataset(job))
    return _attach_stack(job, fit, stack)


def _fit_one_epoch(job: Job, previous: Fit | None) -> Fit:
    if previous is None:
        initial, history = InitialState.from_job(job), []
        hyperparameters = Hyperparameters.from_settings(job.settings)
        require_training_memory(initial.weights, job.settings.solver, n_snapshots=0)
    else:
        (initial, hyperparameters), history = prepare_warm_start(job, previous), previous.history
    initial = replace(initial, job=replace(job, seed=job.seed + len(history)))  # a new shuffle
    run = run_epochs(initial, hyperparameters, get_dataset(job), 1, get_eval_set(job))
    history = [*history, run.history[0] | {"epoch": len(history) + 1}]
    return replace(_to_fit(initial, run), history=history, best_iteration=len(history))


def _to_fit(initial: InitialState, run: Run) -> Fit:
    """Return a run as a `Fit`. The keys of `chosen` and `state` are part of the model file."""
    job, schedule, hyperparameters = initial.job, run.schedule, run.schedule.hyperparameters
    initial.fill_untrained(run.weights)
    has_interactions = run.weights.kind != "linear"
    chosen = {
        "learning_rate": schedule.compute_learning_rates()[has_interactions],
        "l2": schedule.compute_penalties()[has_interactions],
        "multipliers": [hyperparameters.rate_multiplier, hyperparameters.l2_multiplier],
    }
    state = run.optimiser_state | {"counts": initial.counts, "pair_counts": initial.pair_counts}
    model = Model(job.encoder, run.weights, job.link)
    return Fit(model, job.settings.solver, run.history, run.best_epoch, chosen, state)


def _attach_stack(job: Job, fit: Fit, stack: CrossStack | None) -> Fit:
    """Add the crosses to the fit, and put the whole model's `eval_set` metrics in its history."""
    if stack:
        fit = replace(fit, model=stack.add_to(fit.model), state=fit.state | stack.to_state())
    if job.validation is not None:
        fit.history[fit.best_iteration - 1] |= _compute_metrics(job, fit.model, job.validation)
    return fit


def _compute_metrics(job: Job, model: Model, examples: Examples) -> dict[str, float]:
    return job.measure(model.score_rows(examples.rows), examples).metrics

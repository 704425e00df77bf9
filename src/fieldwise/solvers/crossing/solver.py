"""The gradient solvers, which for the model "auto" add crosses where held-out rows gain."""

from dataclasses import replace

import numpy as np

from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.threads import limit_blas_threads
from fieldwise.model.crosses import MAX_ARITY
from fieldwise.model.model import Model
from fieldwise.model.weights import Weights, invert_index_map
from fieldwise.solvers.crosses.keys import Cross, Keys
from fieldwise.solvers.crosses.screening import CrossScreen
from fieldwise.solvers.crossing.stack import Stack, read
from fieldwise.solvers.crossing.tally import CURVATURES, SLOPES, Tally
from fieldwise.solvers.sgd import solver as gradient
from fieldwise.solvers.sgd.epochs import (
    LocalFeed,
    MemoryValidation,
    all_rows,
    given_validation,
    split_dataset,
)
from fieldwise.solvers.sgd.workspace import Start, init_weights
from fieldwise.training.examples import Examples
from fieldwise.training.job import Fit, Job, reading_state
from fieldwise.training.validation import Measure, can_hold_out

_LEAST_ROWS = 20_000
_MOST_PAIRS, _MOST_TRIPLES = 16, 12
_SCREENED_ENTRIES = 6_000_000
_MOST_STACKED_ROWS = 50_000
_MOST_KEYS = 4_000_000
_ENTRIES_PER_KEY = 4
"""Of a streamed window, whose size follows the memory that the fit may use."""


def may_cross(job: Job) -> bool:
    is_default = (
        job.settings.model == "auto"
        and job.settings.l2 is None
        and not job.settings.l1
        and job.settings.fit_linear
    )
    has_rows = job.n_rows >= _LEAST_ROWS and job.settings.early_stopping is not False
    is_known = isinstance(job.encoder, TableEncoder) and job.link.loss in ("logistic", "squared")
    # A history differs between training rows and new ones, so its tallies would mislead.
    sides = job.encoder.sides if isinstance(job.encoder, JoinedEncoder) else []
    has_history = any(side.is_history for side in sides)
    return (
        is_default and has_rows and is_known and not has_history and can_hold_out(job.train.targets)
    )


def fit(job: Job) -> Fit:
    if not may_cross(job):
        return gradient.fit(job.with_model("fm") if job.settings.model == "auto" else job)
    job = job.with_model("fm")
    chosen, held_feed = split_dataset(job)
    if not (len(chosen) and len(held_feed)):
        return gradient.fit(job)
    held = held_feed.load()
    start = Start.of(job, init_weights(job), {}, is_blank=True)
    pilot = gradient.best_run(start, chosen, given_validation(job) or MemoryValidation(held))
    with limit_blas_threads():
        stack = _fitted_stack(job, pilot.weights, chosen, held)
    if stack and job.validation is None:
        model = stack.joined_with(Model(job.encoder, pilot.weights, job.link))
        pilot.history[pilot.epoch - 1] |= _figures(job, model, held)
        del model
    if stack:
        stack.add(job, pilot.weights, held, np.arange(len(held)))
    return _joined(job, gradient.completed(start, pilot, all_rows(job), held_feed), stack)


def _figures(job: Job, model: Model, examples: Examples) -> dict[str, float]:
    return Measure.from_scores(
        model.score_rows(examples.rows), examples, job.link, job.settings.eval_metric
    ).metrics


def resume(job: Job, previous: Fit | None, new_to_old: np.ndarray) -> Fit:
    job = job.with_model("fm") if job.settings.model == "auto" else job
    if previous is None or previous.model.crosses is None:
        return gradient.resume(job, previous, new_to_old)
    with reading_state():
        stack = Stack.of_state(previous.state, previous.model.crosses)
        previous = replace(previous, model=stack.taken_from(previous.model))
        stack = stack.renumbered(invert_index_map(new_to_old))
    fit = gradient.resume(job, previous, new_to_old)
    _tally(job, stack, fit.model.weights, all_rows(job))
    return _joined(job, fit, stack)


def _joined(job: Job, fit: Fit, stack: Stack | None) -> Fit:
    """The whole model, whose own figures on the job's validation rows go into its history."""
    if stack:
        fit = replace(fit, model=stack.joined_with(fit.model), state=fit.state | stack.state())
    if job.validation is not None:
        fit.history[fit.best_iteration - 1] |= _figures(job, fit.model, job.validation)
    return fit


def _tally(job: Job, stack: Stack, weights: Weights, feed: LocalFeed) -> None:
    job.progress.start("Counting crosses", len(feed))
    for examples, order in feed.windows(np.random.default_rng(job.seed)):
        stack.add(job, weights, examples, order)


def _fitted_stack(job: Job, weights: Weights, chosen: LocalFeed, held: Examples) -> Stack | None:
    examples, order = next(iter(chosen.windows(np.random.default_rng(job.seed))))
    n_rows = _SCREENED_ENTRIES * len(examples) // len(examples.rows.features)
    tallies = _promising(job, weights, examples.take(np.sort(order[:n_rows])))
    del examples, order
    if not tallies:
        return None
    mean = float(np.average(job.train.targets, weights=job.train.sample_weight))
    stack = Stack(tallies, np.zeros(0), mean if job.link.is_classifier else None)
    _tally(job, stack, weights, chosen)
    stacked = held.take(np.arange(0, len(held), -(-len(held) // (_MOST_STACKED_ROWS + 1))))
    return stack if stack.fit(job, weights, stacked) else None


def _promising(job: Job, weights: Weights, sample: Examples) -> list[Tally]:
    """Empty tallies for the crosses that the `sample`'s residuals call for, and their columns."""
    assert isinstance(job.encoder, TableEncoder)
    features, rows = read(job, weights, sample)
    slopes, curvatures = rows[:, [SLOPES, CURVATURES]].T.astype(np.float32)
    if not job.link.is_classifier:
        noise = np.float32(slopes @ slopes / curvatures.sum() + 1e-9)
        slopes, curvatures = slopes / noise, curvatures / noise
    columns = {
        number: Keys.from_features([features[number]])
        for number, part in enumerate(job.encoder.column_encoders)
        if part.is_one_hot
    }
    screen = CrossScreen(columns, sample.targets, job.n_threads)
    found: dict[Cross, Keys] = {}
    for most in (_MOST_PAIRS, _MOST_TRIPLES):
        for cross in screen.select(found, slopes, curvatures, most):
            found[cross] = Keys.from_features([features[part] for part in cross])
    room = max(_MOST_KEYS, len(job.train))
    if job.spill:
        room = min(_MOST_KEYS, len(job.train.rows.features) // _ENTRIES_PER_KEY)
    # Each cross has room in proportion to its size, but a small one has all that it needs.
    per_key = room / max(1, sum(keys.n_keys for keys in found.values()))
    limits = {cross: max(10_000, int(per_key * keys.n_keys)) for cross, keys in found.items()}
    lone = {(part,): job.encoder.n_features for part in sorted(set().union(*found))}
    return [
        Tally(np.array([*cross, -1, -1][:MAX_ARITY]), limit)
        for cross, limit in (lone | limits).items()
    ]

"""The solvers by name, and the choice among them."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fieldwise.encoding.history import UserHistory
from fieldwise.encoding.tables import format_names
from fieldwise.model.terms import TERMS
from fieldwise.solvers.bayes import als, mcmc
from fieldwise.solvers.crossing import solver as gradient
from fieldwise.solvers.gradient.rules import RULES
from fieldwise.solvers.job import Fit, Job

_MOST_SAMPLED_ENTRIES = 120_000_000
"""Rows times columns times outputs: a few minutes and gigabytes."""
_MOST_SAMPLED_OUTPUTS = 30
_LEAST_SAMPLED_BATCH = 2000
"""Smaller first batches suggest a stream, which a gradient solver follows far more cheaply."""


class Solver(NamedTuple):
    fit: Callable[[Job], Fit]
    resume: Callable[[Job, Fit | None, np.ndarray], Fit]
    models: Collection[str] = tuple(TERMS)


_BLOCKWISE_MODELS = ("linear", "poly2", "fm")
SOLVERS = {
    **{name: Solver(gradient.fit, gradient.resume) for name in RULES},
    "als": Solver(als.fit, als.resume, _BLOCKWISE_MODELS),
    "mcmc": Solver(mcmc.fit, mcmc.resume, _BLOCKWISE_MODELS),
}


def _objection(solver: str, parameters: dict[str, Any]) -> str | None:
    """Why `solver` cannot do what the parameters ask."""
    if parameters["l1"] and solver != "ftrl":
        return f"l1 needs solver='ftrl'; {solver} has no L1 penalty"
    if solver in RULES:
        return None
    remedy = "use solver='adagrad'"
    if (model := parameters["model"]) not in ("auto", *SOLVERS[solver].models):
        return f"solver={solver!r} fits {format_names(_BLOCKWISE_MODELS)}, not {model!r}: {remedy}"
    if parameters.get("loss") == "poisson":
        return f"solver={solver!r} cannot fit loss='poisson': {remedy}"
    if parameters["user_history"] and UserHistory.parse(parameters["user_history"]).past_only:
        return f"solver={solver!r} takes one history for each user, not past_only: {remedy}"
    if parameters.get("checkpoint"):
        return f"solver={solver!r} keeps no checkpoints: {remedy}"
    for name in ("learning_rate", "early_stopping"):
        if parameters[name]:
            return f"{name} does not apply to solver={solver!r}: leave it unset, or {remedy}"
    return None


def chosen_solver(
    parameters: dict[str, Any],
    n_rows: int | None = None,
    n_entries: int = 0,
    n_outputs: int = 1,
    is_batch: bool = False,
) -> str:
    """The solver asked for, if it suits the other parameters; for "auto", the most accurate one
    that is affordable. Without `n_rows`, the rows are not in memory. `is_batch` says that
    `partial_fit` will bring more rows."""
    solver = parameters["solver"]
    if solver == "auto":
        is_stream = n_rows is None or (is_batch and n_rows < _LEAST_SAMPLED_BATCH)
        work = n_entries * (1 + n_entries / (n_rows or 1) if parameters["model"] == "poly2" else 1)
        is_affordable = (
            work * n_outputs <= _MOST_SAMPLED_ENTRIES and n_outputs <= _MOST_SAMPLED_OUTPUTS
        )
        counts_epochs = (
            parameters["eval_metric"] != "loss" or parameters["early_stopping"] is not None
        )
        if is_affordable and not (is_stream or counts_epochs or _objection("mcmc", parameters)):
            return "mcmc"
        solver = "ftrl" if parameters["l1"] else "adagrad"
    if objection := _objection(solver, parameters):
        raise ValueError(objection)
    if n_rows is None and solver not in RULES:
        raise ValueError(
            f"solver={solver!r} works in memory alone: use 'adagrad', or raise the files' memory "
            "(--memory)"
        )
    return solver


def resolved(job: Job) -> Job:
    """The job with a model in place of "auto", unless its solver chooses one."""
    is_plain = job.model == "auto" and job.solver in RULES and not gradient.may_cross(job)
    return replace(job, model="fm") if is_plain else job

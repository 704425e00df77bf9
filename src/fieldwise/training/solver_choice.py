"""Choose the solver for a fit, and say why."""

from dataclasses import replace
from typing import NamedTuple

from fieldwise.encoding.tables import format_names
from fieldwise.training.job import IMPORTED, Fit
from fieldwise.training.settings import GIBBS_MODELS, GRADIENT_SOLVERS, Settings

_MAX_GIBBS_ENTRIES = 120_000_000
"""Rows times columns times outputs: a few minutes and gigabytes."""
_MAX_GIBBS_OUTPUTS = 30
_MIN_GIBBS_BATCH = 2000
"""A smaller first `partial_fit` suggests online learning, which SGD does far more cheaply."""


class DataSize(NamedTuple):
    """The size of training rows that are in memory."""

    n_rows: int
    n_entries: int
    n_outputs: int
    is_incremental: bool
    """Whether `partial_fit` will bring more rows."""


class SolverChoice(NamedTuple):
    solver: str
    reason: str


def select_solver(settings: Settings, size: DataSize | None = None) -> SolverChoice:
    """The solver that was asked for, or for "auto" the most accurate one that is affordable.

    Without a `size`, the rows are not in memory. Raises `ValueError` if the solver that was asked
    for cannot honour the other settings.
    """
    if settings.solver == "auto":
        if reason := _find_obstacle_to_gibbs(settings, size):
            return SolverChoice("ftrl" if settings.l1 else "adagrad", reason)
        return SolverChoice("mcmc", "it is the most accurate, and the rows are few enough")
    solver = settings.solver
    if settings.l1 and solver != "ftrl":
        raise ValueError(f"l1 needs solver='ftrl'; {solver} has no L1 penalty")
    if not settings.has_gradient_solver:
        if conflict := _find_conflict(settings, solver):
            raise ValueError(f"{conflict} use solver='adagrad'")
        if size is None:
            raise ValueError(
                f"solver={solver!r} works in memory alone: use 'adagrad', or raise the files' "
                "memory (--memory)"
            )
    return SolverChoice(solver, "it was asked for")


def _find_obstacle_to_gibbs(settings: Settings, size: DataSize | None) -> str | None:
    """Why "auto" must take a gradient solver, if it must."""
    if settings.l1:
        return "no other has an L1 penalty"
    if conflict := _find_conflict(settings, "mcmc"):
        return conflict.partition(":")[0]
    if size is None:
        return "the rows are not in memory"
    if size.is_incremental and size.n_rows < _MIN_GIBBS_BATCH:
        return f"the first partial_fit has fewer than {_MIN_GIBBS_BATCH:,} rows"
    if size.n_outputs > _MAX_GIBBS_OUTPUTS:
        return f"there are over {_MAX_GIBBS_OUTPUTS} classes"
    pairs_per_entry = size.n_entries / size.n_rows if settings.model == "poly2" else 0
    if size.n_entries * (1 + pairs_per_entry) * size.n_outputs > _MAX_GIBBS_ENTRIES:
        return "the data is too large to sample"
    return None


def _find_conflict(settings: Settings, solver: str) -> str | None:
    """Why MCMC or ALS cannot honour the settings, worded so that a remedy can follow."""
    if settings.model not in ("auto", *GIBBS_MODELS):
        return f"solver={solver!r} fits {format_names(GIBBS_MODELS)}, not {settings.model!r}:"
    if settings.loss == "poisson":
        return f"solver={solver!r} cannot fit loss='poisson':"
    if settings.user_history and settings.user_history.past_only:
        return f"solver={solver!r} takes one history for each user, not past_only:"
    if settings.checkpoint and solver == "als":
        return f"solver={solver!r} keeps no checkpoints:"
    if settings.learning_rate:
        return f"learning_rate does not apply to solver={solver!r}: leave it unset, or"
    return None


def continue_settings(settings: Settings, previous: Fit) -> Settings:
    """The settings for `partial_fit` on a fitted model, whose shape can no longer change."""
    weights, loss = previous.model.weights, previous.model.link.loss
    first_model = previous.chosen.get("model", weights.kind)
    if settings.model not in ("auto", first_model, weights.kind):
        raise ValueError(
            f"partial_fit cannot turn model={weights.kind!r} into {settings.model!r}: use fit"
        )
    if weights.n_factors and settings.n_factors not in (None, weights.n_factors):
        raise ValueError(f"partial_fit cannot change n_factors from {weights.n_factors}: use fit")
    if settings.loss not in (None, loss):
        raise ValueError(f"partial_fit cannot change loss from {loss!r}: use fit")
    solver = settings.solver
    if solver == "auto":
        needs_choice = settings.l1 or previous.solver == IMPORTED
        solver = select_solver(settings).solver if needs_choice else previous.solver
    is_gradient = solver in GRADIENT_SOLVERS
    if solver != previous.solver and (
        not is_gradient or previous.model.crosses or previous.model.trees
    ):
        raise ValueError(
            f"partial_fit cannot go on from solver={previous.solver!r} with {solver!r}: use fit"
        )
    return replace(settings, model=weights.kind if is_gradient else first_model, solver=solver)

"""What one fit of a recommender is given: its checked settings, and its encoded data."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from fieldwise.encoding.roles import EncodingSettings
from fieldwise.progress import Progress
from fieldwise.recommend.als import ITEMS, USERS, FeatureRegression, Hyperparameters, Problem, State
from fieldwise.recommend.contexts import QueryTable
from fieldwise.training.settings import (
    COLUMNS,
    FLAG,
    FRACTION,
    Rule,
    as_column_names,
    check_params,
    optional,
    real,
    to_encoding_settings,
)

_COLUMN_NAME = Rule("a column's name", lambda value: isinstance(value, str | Integral))
_RULES = {
    "user": _COLUMN_NAME,
    "item": _COLUMN_NAME,
    "weight": optional(_COLUMN_NAME),
    "context": COLUMNS,
    "confidence": optional(real("a number from 0 to 10,000", lambda value: 0 <= value <= 1e4)),
    "l2": optional(real("a number from 1e-6 to 1e12", lambda value: 1e-6 <= value <= 1e12)),
    "l2_power": optional(real("a number from 0 to 1", lambda value: 0 <= value <= 1)),
    "search": FLAG,
    "validation_fraction": FRACTION,
}
_RESULT_COLUMNS = ("score", "similar")


def check_recommender_params(params: dict[str, Any]) -> dict[str, Any]:
    """As `check_params`, for `FMRecommender.get_params()`."""
    params = check_params(params, _RULES)
    user, item, weight = params["user"], params["item"], params["weight"]
    if len({user, item, weight}) < 3:
        raise ValueError("user, item and weight must be different columns")
    for name in (user, item):
        if name in _RESULT_COLUMNS:
            raise ValueError(
                f"a column of ids cannot be called {name!r}, as a result is: rename it"
            )
    return params | {"weight": None if weight is None else str(weight)}


@dataclass(frozen=True, eq=False)
class RecommenderSettings:
    """The checked parameters of `FMRecommender`. None leaves a choice to the fit."""

    id_columns: list[str]
    """The users' column and the items'."""
    weight_column: str | None
    context_columns: list[str] | None
    n_factors: int | None
    max_iter: int | None
    confidence: float | None
    l2: float | None
    l2_power: float | None
    search: bool
    validation_fraction: float
    encoding: EncodingSettings
    n_jobs: int | None
    random_state: Any

    @classmethod
    def from_params(cls, params: dict[str, Any]) -> Self:
        params = check_recommender_params(params)
        context = params["context"]
        is_auto = isinstance(context, str) and context == "auto"
        return cls(
            id_columns=[str(params["user"]), str(params["item"])],
            weight_column=params["weight"],
            context_columns=None if is_auto else list(dict.fromkeys(as_column_names(context))),
            # Rows of one context are scored together, which bins allow and splines would not.
            encoding=replace(to_encoding_settings(params), basis="bins"),
            **{name: params[name] for name in params.keys() & cls.__dataclass_fields__.keys()},
        )


@dataclass(frozen=True, eq=False)
class RecommenderJob:
    """The encoded interactions and the settings, as the search and the last sweeps take them."""

    problem: Problem
    regressions: dict[int, FeatureRegression]
    """For each side that has a side table."""
    queries: QueryTable | None
    """None without contexts."""
    settings: RecommenderSettings
    seed: int
    n_threads: int
    progress: Progress

    @property
    def max_factors(self) -> int:
        """The rank to start with, which the search may lower if the user left it open."""
        return self.settings.n_factors or (128 if min(self.problem.strengths.shape) >= 256 else 32)

    def choose_defaults(self) -> Hyperparameters:
        """Return the hyperparameters that the user set, with heuristic values for the rest."""
        settings = self.settings
        if (confidence := settings.confidence) is None:
            confidence = self._guess_confidence()
        defaults = Hyperparameters(confidence, settings.l2 or self._guess_l2(confidence))
        if settings.l2_power is None:
            return defaults
        return replace(defaults, l2_power=settings.l2_power)

    def _guess_confidence(self) -> float:
        """The less likely a typical pair is to occur by chance, the more it tells."""
        degrees = self.problem.typical_degrees
        expected_count = degrees[USERS] * degrees[ITEMS] / self.problem.strengths.nnz
        return max(0.5, 0.95 * expected_count**-0.55 - 1)

    def _guess_l2(self, confidence: float) -> float:
        """A fraction of the largest singular value of noise: factors weaker than `l2` vanish."""
        fraction = 0.44 * (min(self.max_factors, 128) / 128) ** 0.15
        spectral_norm = float(np.sqrt(self.problem.typical_degrees).sum())  # at unit variance
        return fraction * (1 + confidence) * self.problem.rms_strength * spectral_norm

    def initialize_state(self, problem: Problem, hyperparameters: Hyperparameters) -> State:
        """Draw the item factors at random, and solve `problem` for the user factors."""
        state = State.random(problem.strengths.shape, self.max_factors, self.seed, self.n_threads)
        problem.update_side(hyperparameters, state, USERS)
        return state

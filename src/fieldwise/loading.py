"""Open a model file as the estimator that wrote it."""

import os
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.estimators.classifier import FMClassifier
from fieldwise.estimators.recommender import recommender_from
from fieldwise.estimators.regressor import FMRegressor
from fieldwise.estimators.stored import content_of, model_and_task
from fieldwise.model.network import NETWORK_SOLVER, Network
from fieldwise.model.storage import are_numbers, require, unpack
from fieldwise.nn.estimators import NETWORKS
from fieldwise.solvers.gradient.rules import RULES
from fieldwise.solvers.job import IMPORTED, Fit
from fieldwise.solvers.table import SOLVERS

_ESTIMATORS: dict[str, Any] = {"FMClassifier": FMClassifier, "FMRegressor": FMRegressor, **NETWORKS}


def load(path: str | os.PathLike[str], *, memory_map: bool = False) -> Any:
    """Open a file that `save` wrote, as a fitted estimator.

    Nothing in the file is run as code. Raises `ModelFileError` if it is damaged.

    With `memory_map`, processes share one copy of the weights. The file must then be replaced only
    by renaming, as `save` and `mv` do: writing over it, as `cp` does, changes or kills them.
    """
    with content_of(path, memory_map) as content:
        if content["estimator"] == "FMRecommender":
            return recommender_from(content)
        model, task = model_and_task(content, may_be_network=True)
        parameters, classes = content["parameters"], task.classes
        if isinstance(parameters.get("class_weight"), list):
            parameters["class_weight"] = dict(
                zip(np.asarray(classes).tolist(), parameters["class_weight"], strict=True)
            )
        if "hidden_layers" in parameters:
            parameters["hidden_layers"] = tuple(parameters["hidden_layers"])
        estimator = _ESTIMATORS[content["estimator"]](**parameters)
        fit = unpack(content["fit"], "solver", "history", "best_iteration", chosen={}, state={})
        estimator._fit, estimator._task = Fit(model, *fit), task
        require(is_classifier(estimator) == (classes is not None), "the estimator")
        require((content["estimator"] in NETWORKS) == isinstance(model, Network), "the estimator")
        _check_fit(estimator._fit)
        estimator._checked_parameters()
        if not isinstance(model, Network):
            estimator._scorer()  # so that scoring a row opens no file
    return estimator


def _check_fit(fit: Fit) -> None:
    """The shapes of the solver's state are for the solver to check, when it resumes."""
    if (fit.solver, fit.history, fit.chosen, fit.state) == (IMPORTED, [], {}, {}):
        return
    solvers = [NETWORK_SOLVER] if isinstance(fit.model, Network) else [*SOLVERS, IMPORTED]
    require(fit.solver in solvers, "the solver")
    figures = [figure for entry in fit.history for figure in entry.values()]
    require(all(isinstance(figure, int | float) for figure in figures), "the history")
    require(type(fit.best_iteration) is int, "best_iteration")
    require(1 <= fit.best_iteration <= len(fit.history), "best_iteration")
    require(_are_sound(fit), "the chosen settings")
    require(all(isinstance(array, np.ndarray) for array in fit.state.values()), "the state")


def _are_sound(fit: Fit) -> bool:
    """Whether `partial_fit` can go on with the settings that the solver chose."""
    chosen, encoder = fit.chosen, fit.model.encoder
    if fit.solver in RULES:
        rate, l2 = chosen.get("multipliers", (1, 1))
        return are_numbers(rate, l2) and min(rate, l2) >= 0
    if fit.solver not in SOLVERS:
        return isinstance(chosen, dict) and not fit.state
    penalties = [chosen["linear l2"], chosen["l2"]] if fit.solver == "als" else [0]
    sides = [side.name for side in encoder.sides] if isinstance(encoder, JoinedEncoder) else []
    return (
        chosen["model"] in ("auto", *SOLVERS[fit.solver].models)
        and (chosen["model"] == "poly2") == fit.model.weights.term.has_pairs
        and set(chosen["left_out"]) <= set(sides)
        and are_numbers(*penalties)
        and min(penalties) >= 0
    )

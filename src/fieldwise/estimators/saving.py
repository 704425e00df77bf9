"""Save a classifier or a regressor; `fieldwise.loading` is the reverse."""

import os
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fieldwise.encoding.history import History
from fieldwise.estimators.settings import plain_settings
from fieldwise.model.archive import write_archive
from fieldwise.model.network import stored_content


def save(estimator: Any, path: str | os.PathLike[str], training_state: bool) -> None:
    fit, classes = estimator._fitted, estimator._task.classes
    fit = fit if training_state else replace(fit, state={})
    # A user's subclass loads as the class of ours that it extends.
    own_type = next(
        one for one in type(estimator).__mro__ if one.__module__.startswith("fieldwise.")
    )
    content = {
        "estimator": own_type.__name__,
        "parameters": _plain_parameters(estimator._checked_parameters(), classes),
        "classes": None if classes is None else _plain_labels(classes),
        "target": estimator._task.target,
        **stored_content(fit.model),
        "fit": {name: value for name, value in vars(fit).items() if name != "model"},
    }
    write_archive(path, content)


<<<<<<< ours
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
        estimator._fit, estimator._task = Fit(model, **content["fit"]), task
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


=======
>>>>>>> theirs
def _plain_parameters(parameters: dict[str, Any], classes: Any) -> dict[str, Any]:
    plain = plain_settings(parameters)
    if history := plain.get("user_history"):
        plain["user_history"] = asdict(History.of(history))
    if plain["fields"] is not None:
        fields = np.asarray(plain["fields"])
        plain["fields"] = fields if fields.dtype.kind in "iuf" else fields.astype(str).tolist()
    if isinstance(weights := plain.get("class_weight"), dict):
        plain["class_weight"] = [weights.get(label, 1) for label in classes.tolist()]
    if "device" in plain:  # a network's file opens anywhere, and holds no second model
        plain |= {"device": "cpu", "fm": None}
    return plain


def _plain_labels(classes: np.ndarray) -> dict[str, Any]:
    labels = classes.astype(str).tolist() if classes.dtype.kind in "MmS" else classes.tolist()
    for label in labels:
        if not isinstance(label, str | int | float):
            raise TypeError(f"a model file cannot hold the label {label!r}: use text or numbers")
    return {"dtype": classes.dtype.str, "labels": labels}

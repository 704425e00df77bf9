"""The model file of a classifier or a regressor: its name, parameters, task, model and fit."""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.archive import Content, FilePath, write_archive
from fieldwise.encoding.history import UserHistory
from fieldwise.model.network import NETWORK_SOLVER, Network
from fieldwise.persistence.inference import restore_model_and_task
from fieldwise.persistence.model import (
    are_finite_numbers,
    dump_model,
    dump_network,
    require,
    unpack,
)
from fieldwise.training.job import IMPORTED, Fit
from fieldwise.training.settings import (
    GIBBS_MODELS,
    GIBBS_SOLVERS,
    GRADIENT_SOLVERS,
    SOLVERS,
    to_plain_params,
)
from fieldwise.training.task import Task

_BY_COMBINATION = (
    "crosses/",
    "spread/crosses",
    "background/counts",
    "background/strays",
    "fit/state/cross_",
    "fit/state/encoding_sums",
)
"""The arrays that make a model with crosses large. Scoring reads an index of them, and not the
file's memory map."""


class EstimatorRecord(NamedTuple):
    """All that it takes to rebuild a fitted estimator."""

    name: str
    """The name of its class."""
    parameters: dict[str, Any]
    """The arguments of its constructor. The estimator validates them, to save and to load."""
    fit: Fit
    task: Task


def save_estimator(path: FilePath, record: EstimatorRecord, training_state: bool) -> None:
    """Write a model file. `training_state` adds the arrays that only `partial_fit` needs."""
    name, parameters, fit, task = record
    # A network lies under a key of its own, so that no reader mistakes its FM for the whole model.
    model = fit.model
    stored = {"network": dump_network(model)} if isinstance(model, Network) else dump_model(model)
    content = {
        "estimator": name,
        "parameters": _dump_parameters(parameters, task.classes),
        "classes": None if task.classes is None else _dump_classes(task.classes),
        "target": task.target,
        **stored,
        "fit": {
            "solver": fit.solver,
            "history": fit.history,
            "best_iteration": fit.best_iteration,
            "chosen": fit.chosen,
            "state": fit.state if training_state else {},
        },
    }
    write_archive(path, content, compressed=_BY_COMBINATION)


def restore_estimator(content: Content) -> EstimatorRecord:
    """Restore and validate what `save_estimator` wrote. Call it inside `open_model_file`."""
    model, task = restore_model_and_task(content, may_be_network=True)
    values = unpack(content["fit"], "solver", "history", "best_iteration", chosen={}, state={})
    fit = Fit(model, *values)
    _check_fit(fit)
    parameters = _restore_parameters(content["parameters"], task.classes)
    return EstimatorRecord(content["estimator"], parameters, fit, task)


def _dump_parameters(parameters: dict[str, Any], classes: np.ndarray | None) -> Content:
    content = to_plain_params(parameters)
    if content.get("user_history"):
        history = UserHistory.parse(content["user_history"])
        content["user_history"] = {
            "user": history.user,
            "item": history.item,
            "time": history.time,
            "past_only": history.past_only,
        }
    if content["fields"] is not None:
        fields = np.asarray(content["fields"])
        content["fields"] = fields if fields.dtype.kind in "iuf" else fields.astype(str).tolist()
    if isinstance(class_weight := content.get("class_weight"), dict):
        # A list in the order of the classes, since JSON's keys can only be texts.
        labels = np.asarray(classes).tolist()
        content["class_weight"] = [class_weight.get(label, 1) for label in labels]
    if "device" in content:  # a network's file opens on any machine, and holds no second model
        content |= {"device": "cpu", "fm": None}
    return content


def _restore_parameters(content: Content, classes: np.ndarray | None) -> dict[str, Any]:
    parameters = {**content}
    if isinstance(class_weight := content.get("class_weight"), list):
        labels = np.asarray(classes).tolist()
        parameters["class_weight"] = dict(zip(labels, class_weight, strict=True))
    if "hidden_layers" in content:
        parameters["hidden_layers"] = tuple(content["hidden_layers"])
    return parameters


def _dump_classes(classes: np.ndarray) -> Content:
    labels = classes.astype(str).tolist() if classes.dtype.kind in "MmS" else classes.tolist()
    for label in labels:
        if not isinstance(label, str | int | float):
            raise TypeError(f"a model file cannot hold the label {label!r}: use text or numbers")
    return {"dtype": classes.dtype.str, "labels": labels}


def _check_fit(fit: Fit) -> None:
    """Validate all but the shapes of the training state, which the solver checks as it resumes."""
    if (fit.solver, fit.history, fit.chosen, fit.state) == (IMPORTED, [], {}, {}):
        return
    solvers = [NETWORK_SOLVER] if isinstance(fit.model, Network) else [*SOLVERS, IMPORTED]
    require(fit.solver in solvers, "the solver")
    metrics = [value for entry in fit.history for value in entry.values()]
    require(all(isinstance(value, int | float) for value in metrics), "the history")
    require(type(fit.best_iteration) is int, "best_iteration")
    require(1 <= fit.best_iteration <= len(fit.history), "best_iteration")
    require(_has_valid_settings(fit), "the chosen settings")
    require(all(isinstance(array, np.ndarray) for array in fit.state.values()), "the state")


def _has_valid_settings(fit: Fit) -> bool:
    """Whether incremental training can resume with the settings that the solver chose."""
    settings, encoder = fit.chosen, fit.model.encoder
    if fit.solver in GRADIENT_SOLVERS:
        rate, l2 = settings.get("multipliers", (1, 1))
        return are_finite_numbers(rate, l2) and min(rate, l2) >= 0
    if fit.solver not in GIBBS_SOLVERS:
        return isinstance(settings, dict) and not fit.state
    penalties = [settings["linear l2"], settings["l2"]] if fit.solver == "als" else [0]
    return (
        settings["model"] in ("auto", *GIBBS_MODELS)
        and (settings["model"] == "poly2") == fit.model.weights.term.has_pairs
        and set(settings["left_out"]) <= {side.name for side in encoder.sides}
        and are_finite_numbers(*penalties)
        and min(penalties) >= 0
    )

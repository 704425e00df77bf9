"""Save a classifier or a regressor; `fieldwise.loading` is the reverse."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.encoding.history import UserHistory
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
        "fit": {
            "solver": fit.solver,
            "history": fit.history,
            "best_iteration": fit.best_iteration,
            "chosen": fit.chosen,
            "state": fit.state,
        },
    }
    write_archive(path, content)


def _plain_parameters(parameters: dict[str, Any], classes: Any) -> dict[str, Any]:
    plain = plain_settings(parameters)
    if history := plain.get("user_history"):
        history = UserHistory.parse(history)
        plain["user_history"] = {
            "user": history.user,
            "item": history.item,
            "time": history.time,
            "past_only": history.past_only,
        }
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

"""How well a model's scores fit known targets."""

import math

import numpy as np
from sklearn import metrics as sk

from fieldwise.estimators.tasks import Task
from fieldwise.solvers.validation import auc


def metrics(
    task: Task, scores: np.ndarray, y: np.ndarray, weights: np.ndarray | None
) -> dict[str, float]:
    """A figure that the rows cannot give, such as the AUC of one class, is NaN."""
    predictions, figures = task.link.predictions(scores), {"rows": len(y)}
    if weights is not None and not weights.any():
        raise ValueError("every row has a weight of zero")
    if task.classes is not None:
        numbers, labels = task.targets(y), np.arange(len(task.classes))
        return figures | {
            "log_loss": sk.log_loss(numbers, predictions, sample_weight=weights, labels=labels),
            "auc": auc(predictions, numbers, weights) if np.ptp(numbers) else math.nan,
            "accuracy": np.average(predictions.argmax(axis=1) == numbers, weights=weights),
        }
    y = y.astype(np.float64)
    measures = {
        "rmse": sk.root_mean_squared_error,
        "mae": sk.mean_absolute_error,
        "r2": sk.r2_score,
    }
    if task.link.loss == "poisson":
        measures["poisson_deviance"] = sk.mean_poisson_deviance
    return figures | {
        name: measure(y, predictions, sample_weight=weights) for name, measure in measures.items()
    }

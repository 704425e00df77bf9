"""Score files in batches, and measure scores against known targets, as `evaluate` does."""

import math
from typing import Any

import numpy as np

from fieldwise.files.reader import Reader, ReadRequest
from fieldwise.files.scoring import score_batches
from fieldwise.files.source import Files
from fieldwise.model.model import Model
from fieldwise.progress import Progress
from fieldwise.training.inputs import request_labelled_rows
from fieldwise.training.task import Task, as_reals
from fieldwise.training.validation import compute_auc


def evaluate_files(
    model: Model, task: Task, files: Files, y: Any, weight: Any, progress: Progress, n_threads: int
) -> dict[str, float]:
    """Of the rows, only their scores, targets and weights are held in memory."""
    with files.open() as opened:
        reader = Reader(opened, files, request_labelled_rows(model.encoder, task, y, weight))
        batches = score_batches(model, reader, progress, n_threads)
        columns = [(batch.scores, *batch.rows[1:]) for batch in batches if len(batch.scores)]
    if not columns:
        raise ValueError(f"{reader.name} has no rows")
    scores, y, weights = zip(*columns, strict=True)
    sample_weight = None if weight is None else np.concatenate(weights)
    return compute_metrics(task, np.concatenate(scores), np.concatenate(y), sample_weight)


def compute_metrics(
    task: Task, scores: np.ndarray, y: np.ndarray, weights: np.ndarray | None
) -> dict[str, float]:
    """A metric that the rows cannot give, such as the AUC of one class, is NaN."""
    from sklearn import metrics as sk  # it imports scipy.stats, which would slow every start

    predictions, metrics = task.link.predictions(scores), {"rows": len(y)}
    if weights is not None and not weights.any():
        raise ValueError("every row has a weight of zero")
    if task.classes is not None:
        numbers, labels = task.encode_targets(y), np.arange(len(task.classes))
        return metrics | {
            "log_loss": sk.log_loss(numbers, predictions, sample_weight=weights, labels=labels),
            "auc": compute_auc(predictions, numbers, weights) if np.ptp(numbers) else math.nan,
            "accuracy": float(np.average(predictions.argmax(axis=1) == numbers, weights=weights)),
        }
    y = as_reals(y, "y")
    functions = {
        "rmse": sk.root_mean_squared_error,
        "mae": sk.mean_absolute_error,
        "r2": sk.r2_score,
    }
    if task.link.loss == "poisson":
        functions["poisson_deviance"] = sk.mean_poisson_deviance
    return metrics | {
        name: compute(y, predictions, sample_weight=weights) for name, compute in functions.items()
    }


def score_files(model: Model, files: Files, n_threads: int) -> np.ndarray:
    """Scores (rows, outputs) in the kernels' units, without holding the rows."""
    with files.open() as opened:
        reader = Reader(opened, files, ReadRequest(model.encoder))
        batches = score_batches(model, reader, Progress(), n_threads)
        return np.concatenate([batch.scores for batch in batches])

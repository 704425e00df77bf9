"""Make an estimator of another tool's model file."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from fieldwise.encoding.sparse_encoder import LINEAR_TWIN, ImportedEncoder
from fieldwise.encoding.tables import format_names
from fieldwise.estimators.classifier import FMClassifier
from fieldwise.estimators.regressor import FMRegressor
from fieldwise.estimators.tasks import Task
from fieldwise.files.source import format_option
from fieldwise.importers import libffm, libfm, xlearn
from fieldwise.importers.foreign import Foreign
from fieldwise.kernels.rows import MAX_FIELDS
from fieldwise.model.archive import ModelFileError
from fieldwise.model.losses import Link
from fieldwise.model.model import Model
from fieldwise.model.weights import MAX_FACTORS, Weights
from fieldwise.solvers.job import IMPORTED, Fit

_READERS = {"libfm": libfm.read, "libffm": libffm.read, "xlearn": xlearn.read}


def import_model(
    path: str | os.PathLike[str],
    tool: str,
    *,
    task: str | None = None,
    normalized: bool | None = None,
    method: str | None = None,
    target_range: tuple[float, float] | None = None,
) -> Any:
    """Open a model of "libfm", "libffm" or "xlearn" as an `FMClassifier` or `FMRegressor`.

    It predicts what that tool does for libsvm and libffm files, and can be saved and trained
    further. Give what the file does not record; an error says what that is.

    Parameters
    ----------
    task : "binary" or "regression"
        For libFM, and for xLearn's text models.
    normalized : bool
        For xLearn's FM and FFM: False if they were trained with `--no-norm`.
    method : "sgd", "sgda" or "als"
        For libFM's classifiers: the probability of "als" is a normal distribution's, not logistic.
    target_range : (low, high)
        For libFM's regression, which keeps predictions within the training targets' range.
    """
    tool = _one_of("tool", str(tool).lower(), tuple(_READERS))
    if not Path(path).is_file():
        raise FileNotFoundError(f"cannot import {path}: there is no such file")
    try:
        foreign = _READERS[tool](Path(path))
        _check_sizes(foreign)
    except (ValueError, IndexError) as error:
        raise ModelFileError(f"{path} is damaged, or is not a model of {tool}: {error}") from None
    task = _settled("task", task, foreign.task, ("binary", "regression"), path)
    normalization = "none"
    if foreign.factors is not None and _settled(
        "normalized", normalized, foreign.normalized, (True, False), path
    ):
        normalization = "unit" if foreign.factors.ndim == 3 else "xlearn-fm"
    link = Link("logistic" if task == "binary" else "squared")
    if tool == "libfm":
        link = _libfm_link(task, method, target_range, path)
    model = _model(foreign, normalization, link)
    if not model.weights.are_finite():
        raise ModelFileError(f"{path} holds weights that are NaN or huge: its training diverged")
    kind = FMClassifier if task == "binary" else FMRegressor
    estimator = kind(model.weights.kind, fit_linear=foreign.linear is not None)
    estimator._fit = Fit(model, IMPORTED, history=[], best_iteration=0)
    estimator._task = Task(link, np.array([0, 1]) if task == "binary" else None)
    return estimator


def _one_of(name: str, given: Any, choices: tuple[Any, ...]) -> Any:
    if given not in choices:
        raise ValueError(f"{name} must be one of {format_names(choices)}, not {given!r}")
    return given


def _settled(name: str, given: Any, recorded: Any, choices: tuple[Any, ...], path: Any) -> Any:
    if given is None and recorded is None:
        raise ValueError(
            f"{path} does not record it, so set {format_option(name)}: {format_names(choices)}"
        )
    if None not in (given, recorded) and given != recorded:
        raise ValueError(f"{path} records {name}={recorded!r}, not {given!r}")
    return _one_of(name, recorded if given is None else given, choices)


def _libfm_link(task: str, method: str | None, target_range: Any, path: Any) -> Link:
    if task == "binary":
        method = _settled("method", method, None, ("sgd", "sgda", "als"), path)
        return Link("logistic", is_probit=method == "als")
    if np.shape(target_range) != (2,) or not target_range[0] <= target_range[1]:
        raise ValueError(
            f"{path} does not record the range that libFM clips predictions to, so set "
            f"{format_option('target_range')} to the lowest and the highest training target"
        )
    return Link("squared", low=float(target_range[0]), high=float(target_range[1]))


def _check_sizes(foreign: Foreign) -> None:
    arrays = [array for array in (foreign.linear, foreign.factors) if array is not None]
    if len({len(array) for array in arrays}) != 1 or not all(array.size for array in arrays):
        raise ValueError("weights are missing")
    if foreign.factors is not None:
        *fields, k = foreign.factors.shape[1:]
        if k > MAX_FACTORS or sum(fields) >= MAX_FIELDS:
            raise ValueError(f"the limits are {MAX_FACTORS} factors and {MAX_FIELDS - 1:,} fields")


def _model(foreign: Foreign, normalization: str, link: Link) -> Model:
    factors = np.zeros((len(foreign.linear), 0)) if foreign.factors is None else foreign.factors  # type: ignore[arg-type]
    n_indices, k = len(factors), factors.shape[-1]
    kind = "ffm" if factors.ndim == 3 else "fm" if k else "linear"
    names = [*map(str, range(factors.shape[1])), "(other)"] if kind == "ffm" else ["x"]
    keys = np.arange(n_indices)
    if normalization == "xlearn-fm":
        keys = np.concatenate([keys, keys + LINEAR_TWIN])
    weights = Weights.zeros(kind, k, len(names), len(keys), 1)
    with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses what is not finite
        weights.intercept[:] = foreign.intercept
        weights.linear[-n_indices:, 0] = 0 if foreign.linear is None else foreign.linear
        weights.factors[:n_indices, 0][:, : factors.shape[1]] = factors
    fields, zeros = np.zeros(len(keys), np.int16), np.zeros(len(keys))
    encoder = ImportedEncoder(fields, names, zeros, zeros + 1, keys, False, None, normalization)
    return Model(encoder, weights, link)

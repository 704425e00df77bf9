"""The estimators' parameters: the rules that they must meet, and their typed form."""

import math
import os
import tempfile
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fieldwise.encoding.history import UserHistory
from fieldwise.encoding.roles import ROLES, EncodingSettings
from fieldwise.encoding.tables import format_names
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.model.terms import TERMS
from fieldwise.model.weights import MAX_FACTORS

GRADIENT_SOLVERS = ("adagrad", "ftrl", "sgd")
GIBBS_SOLVERS = ("als", "mcmc")
"""ALS runs the Gibbs sampler's updates without their noise."""
SOLVERS = (*GRADIENT_SOLVERS, *GIBBS_SOLVERS)
GIBBS_MODELS = ("linear", "poly2", "fm")


@dataclass(frozen=True, eq=False)
class Settings:
    """The checked parameters of a classifier or a regressor. None leaves a choice to the solver."""

    estimator_name: str = ""
    """For error messages."""
    model: str = "auto"
    solver: str = "auto"
    loss: str | None = None
    """A regressor's. A classifier's follows from its number of classes."""
    n_factors: int | None = None
    max_iter: int | None = None
    learning_rate: float | None = None
    l1: float = 0.0
    l2: float | None = None
    fit_linear: bool = True
    class_weight: dict[Any, float] | str | None = None
    early_stopping: bool | None = None
    validation_fraction: float | None = None
    eval_metric: str = "loss"
    fields: Any = None
    encoding: EncodingSettings = field(default_factory=EncodingSettings)
    user_history: UserHistory | None = None
    n_jobs: int | None = None
    random_state: Any = None
    checkpoint: Path | None = None
    """A folder to save progress in."""

    @classmethod
    def from_params(cls, params: dict[str, Any], estimator_name: str = "") -> Self:
        """Check an estimator's `get_params()`, and take those that bear on training."""
        params = check_params(params)
        known = {name: params[name] for name in params.keys() & cls.__dataclass_fields__.keys()}
        if known.get("user_history") is not None:
            known["user_history"] = UserHistory.parse(known["user_history"])
        return cls(estimator_name, encoding=to_encoding_settings(params), **known)

    @property
    def n_threads(self) -> int:
        return resolve_n_jobs(self.n_jobs)

    @property
    def uses_fields(self) -> bool:
        """Whether the model is field-aware, so that rows must carry each entry's field."""
        return self.model in TERMS and TERMS[self.model].uses_fields

    @property
    def has_gradient_solver(self) -> bool:
        return self.solver in GRADIENT_SOLVERS


class Rule(NamedTuple):
    """What a parameter must be, in words and as a test."""

    description: str
    accepts: Callable[[Any], Any]


def one_of(*choices: str) -> Rule:
    return Rule(
        f"one of {format_names(choices)}", lambda value: isinstance(value, str) and value in choices
    )


def positive_integer(maximum: float = math.inf) -> Rule:
    limit = "of 1 or more" if maximum == math.inf else f"from 1 to {maximum:,}"
    return Rule(
        f"a whole number {limit}",
        lambda value: isinstance(value, Integral) and 1 <= int(value) <= maximum,
    )


def real(description: str, accepts: Callable[[Any], Any]) -> Rule:
    return Rule(
        description,
        lambda value: isinstance(value, Real) and math.isfinite(value) and accepts(value),
    )


def optional(rule: Rule) -> Rule:
    return Rule(f"{rule.description}, or None", lambda value: value is None or rule.accepts(value))


def _is_class_weight(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_PENALTY.accepts, value.values()))
    return one_of("balanced").accepts(value)


def _are_layer_sizes(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(map(positive_integer().accepts, value))


FLAG = Rule("True or False", lambda value: isinstance(value, bool))
FRACTION = real("between 0 and 1", lambda value: 0 < value < 1)
COLUMNS = optional(Rule("column names", lambda value: isinstance(value, Collection | Integral)))
# Kernels multiply learning rates by penalties in float32.
_LEARNING_RATE = real("a number above 0, up to 1e12", lambda value: 0 < value <= 1e12)
_PENALTY = real("a number from 0 to 1e20", lambda value: 0 <= value <= 1e20)
_N_JOBS = Rule("a whole number other than 0", lambda value: isinstance(value, Integral) and value)

_RULES = {
    "model": one_of("auto", *TERMS),
    "solver": one_of("auto", *SOLVERS),
    "loss": one_of("squared", "poisson"),
    "n_factors": optional(positive_integer(MAX_FACTORS)),
    "max_iter": optional(positive_integer()),
    "learning_rate": optional(_LEARNING_RATE),
    "l1": _PENALTY,
    "l2": optional(_PENALTY),
    "fit_linear": FLAG,
    "early_stopping": optional(FLAG),
    "validation_fraction": optional(FRACTION),
    "class_weight": optional(
        Rule("'balanced' or a dict of weights from 0 to 1e20", _is_class_weight)
    ),
    **dict.fromkeys(ROLES, COLUMNS),
    "time": optional(
        Rule("a column's name, or False", lambda value: isinstance(value, str) or value is False)
    ),
    "min_frequency": optional(positive_integer()),
    "hash_size": optional(positive_integer(2**30)),
    **dict.fromkeys(("embed_linear", "freeze_embeddings", "pretrain"), FLAG),
    "hidden_layers": Rule("a tuple of sizes, such as (128, 64)", _are_layer_sizes),
    "dropout": optional(real("from 0 to below 1", lambda value: 0 <= value < 1)),
    "batch_size": optional(positive_integer()),
    "n_jobs": optional(_N_JOBS),
}


def check_params(params: dict[str, Any], rules: dict[str, Rule] | None = None) -> dict[str, Any]:
    """Raise `ValueError` for a parameter that breaks its rule. `rules` add to the common ones.

    Returns the parameters with Python's numbers in place of NumPy's, which can overflow.
    """
    params = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in params.items()
    }
    metrics = one_of("loss") if "loss" in params else one_of("loss", "auc")
    for name, rule in (_RULES | {"eval_metric": metrics} | (rules or {})).items():
        if name in params and not rule.accepts(params[name]):
            raise ValueError(f"{name} must be {rule.description}, not {params[name]!r}")
    if params.get("user_history") is not None:
        UserHistory.parse(params["user_history"])
    return params


def as_column_names(columns: Any) -> tuple[str, ...]:
    """A parameter that names no column, one or several, as a tuple."""
    if isinstance(columns, str | Integral):
        return (str(columns),)
    return () if columns is None else tuple(map(str, columns))


def to_encoding_settings(params: dict[str, Any]) -> EncodingSettings:
    roles: dict[str, Any] = {role: as_column_names(params.get(role)) for role in ROLES}
    return EncodingSettings(
        **roles,
        min_frequency=params.get("min_frequency"),
        hash_size=params.get("hash_size"),
        time=params.get("time"),
    )


def to_plain_params(params: dict[str, Any], more_columns: Iterable[str] = ()) -> dict[str, Any]:
    """The parameters, with lists of columns and a seed that a model file can hold."""
    plain = dict(params)
    for name in (*ROLES, *more_columns):
        if not isinstance(plain[name], str | None):
            plain[name] = as_column_names(plain[name])
    if not isinstance(plain["random_state"], Integral):
        plain["random_state"] = None
    return plain


def draw_seed(random_state: Any) -> int:
    """The seed of one fit, from any `random_state` that scikit-learn takes."""
    from sklearn.utils import check_random_state  # slow to import, and scoring does without it

    return int(check_random_state(random_state).randint(2**30))


def prepare_checkpoint_folder(folder: str | os.PathLike[str]) -> Path:
    """Create the folder, and fail now if it cannot be written."""
    try:
        Path(folder).mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot keep checkpoints in the folder {folder}: {error.strerror}") from None
    return Path(folder)

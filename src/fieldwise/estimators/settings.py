"""Check an estimator's parameters."""

import math
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from fieldwise.encoding.column_encoders import ROLES, EncodingSettings
from fieldwise.encoding.history import UserHistory
from fieldwise.encoding.tables import format_names
from fieldwise.model.terms import TERMS
from fieldwise.model.weights import MAX_FACTORS
from fieldwise.solvers.table import SOLVERS

Rule = tuple[str, Callable[[Any], Any]]


def _one_of(*choices: str) -> Rule:
    return (
        f"one of {format_names(choices)}",
        lambda value: isinstance(value, str) and value in choices,
    )


def _whole(most: float = math.inf) -> Rule:
    limit = "of 1 or more" if most == math.inf else f"from 1 to {most:,}"
    return (
        f"a whole number {limit}",
        lambda value: isinstance(value, Integral) and 1 <= int(value) <= most,
    )


def real(description: str, test: Callable[[Any], Any]) -> Rule:
    return (
        description,
        lambda value: isinstance(value, Real) and math.isfinite(value) and test(value),
    )


def optional(rule: Rule) -> Rule:
    return f"{rule[0]}, or None", lambda value: value is None or rule[1](value)


FLAG: Rule = ("True or False", lambda value: isinstance(value, bool))
# Kernels multiply steps by penalties in float32.
_STEP = real("a number above 0, up to 1e12", lambda value: 0 < value <= 1e12)
_PENALTY = real("a number from 0 to 1e20", lambda value: 0 <= value <= 1e20)
COLUMNS = optional(("column names", lambda value: isinstance(value, Collection | Integral)))
_RULES: dict[str, Rule] = {
    "model": _one_of("auto", *TERMS),
    "solver": _one_of("auto", *SOLVERS),
    "loss": _one_of("squared", "poisson"),
    "n_factors": optional(_whole(MAX_FACTORS)),
    "max_iter": optional(_whole()),
    "learning_rate": optional(_STEP),
    "l1": _PENALTY,
    "l2": optional(_PENALTY),
    "fit_linear": FLAG,
    "early_stopping": optional(FLAG),
    "validation_fraction": optional(real("between 0 and 1", lambda value: 0 < value < 1)),
    "class_weight": optional(
        (
            "'balanced' or a dict of weights from 0 to 1e20",
            lambda value: (
                all(map(_PENALTY[1], value.values()))
                if isinstance(value, dict)
                else _one_of("balanced")[1](value)
            ),
        )
    ),
    **dict.fromkeys(ROLES, COLUMNS),
    "min_frequency": optional(_whole()),
    "hash_size": optional(_whole(2**30)),
    **dict.fromkeys(("embed_linear", "freeze_embeddings", "pretrain"), FLAG),
    "hidden_layers": (
        "a tuple of sizes, such as (128, 64)",
        lambda value: isinstance(value, tuple | list) and all(map(_whole()[1], value)),
    ),
    "dropout": optional(real("from 0 to below 1", lambda value: 0 <= value < 1)),
    "batch_size": optional(_whole()),
    "n_jobs": optional(
        ("a whole number other than 0", lambda value: isinstance(value, Integral) and value != 0)
    ),
}


def checked_parameters(parameters: dict[str, Any], metrics: tuple[str, ...]) -> dict[str, Any]:
    """The parameters, with Python's numbers for NumPy's, which overflow and cannot be literals."""
    parameters = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in parameters.items()
    }
    check_rules(parameters, _RULES | {"eval_metric": _one_of(*metrics)})
    if parameters.get("user_history") is not None:
        UserHistory.parse(parameters["user_history"])
    return parameters


def check_rules(parameters: dict[str, Any], rules: dict[str, Rule]) -> None:
    for name, (description, holds) in rules.items():
        if name in parameters and not holds(parameters[name]):
            raise ValueError(f"{name} must be {description}, not {parameters[name]!r}")


def column_names(columns: Any) -> tuple[str, ...]:
    if isinstance(columns, str | Integral):
        return (str(columns),)
    return () if columns is None else tuple(map(str, columns))


def encoding_settings(parameters: dict[str, Any]) -> EncodingSettings:
    roles: dict[str, Any] = {role: column_names(parameters[role]) for role in ROLES}
    return EncodingSettings(
        **roles,
        min_frequency=parameters.get("min_frequency"),
        hash_size=parameters.get("hash_size"),
    )


def plain_settings(parameters: dict[str, Any], more_columns: Iterable[str] = ()) -> dict[str, Any]:
    """The parameters, with lists of columns and a seed that a model file can hold."""
    plain = dict(parameters)
    for name in (*ROLES, *more_columns):
        if not isinstance(plain[name], str | None):
            plain[name] = column_names(plain[name])
    if not isinstance(plain["random_state"], Integral):
        plain["random_state"] = None
    return plain

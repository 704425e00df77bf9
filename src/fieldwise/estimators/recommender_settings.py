"""Check a recommender's parameters."""

from numbers import Integral
from typing import Any

from fieldwise.training.settings import (
    COLUMNS,
    FLAG,
    Rule,
    check_params,
    optional,
    real,
)

_NAME = Rule("a column's name", lambda value: isinstance(value, str | Integral))
_RULES: dict[str, Rule] = {
    "user": _NAME,
    "item": _NAME,
    "weight": optional(_NAME),
    "context": COLUMNS,
    "confidence": optional(real("a number from 0 to 10,000", lambda value: 0 <= value <= 1e4)),
    "l2": optional(real("a number from 1e-6 to 1e12", lambda value: 1e-6 <= value <= 1e12)),
    "l2_power": optional(real("a number from 0 to 1", lambda value: 0 <= value <= 1)),
    "search": FLAG,
    "validation_fraction": real("between 0 and 1", lambda value: 0 < value < 1),
}
_RESULTS = ("score", "similar")


def checked_settings(parameters: dict[str, Any]) -> dict[str, Any]:
    parameters = check_params(parameters, _RULES)
    user, item, weight = (parameters[name] for name in ("user", "item", "weight"))
    if len({user, item, weight}) < 3:
        raise ValueError("user, item and weight must be different columns")
    for name in {user, item} & set(_RESULTS):
        raise ValueError(f"a column of ids cannot be called {name!r}, as a result is: rename it")
    return parameters | {"weight": None if weight is None else str(weight)}

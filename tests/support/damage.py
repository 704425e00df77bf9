"""Damage that a checksum does not show: each item of a model file, changed in turn."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from fieldwise import load
from support import interactions, zoo

SAVED = Path(__file__).parents[1] / "saved_models" / "format_1"
_SCALARS = [None, -1, 0, 1, 2, 2**31, 2**70, 1e300, np.nan, True, "", "x", [], {}]
_NAMES = [
    ["linear", "poly2", "fm", "ffm", "fwfm", "auto"],
    ["adagrad", "ftrl", "sgd", "als", "mcmc", "imported"],
    ["logistic", "softmax", "squared", "poisson"],
    ["none", "unit", "xlearn-fm"],
    ["number", "time", "weekday", "hour"],
    ["FMClassifier", "FMRegressor", "FNNClassifier", "FMRecommender"],
    ["user", "item", "price", "tags", "item.genre", "user.(history)"],
]


def _with_item(array, place, value):
    array = array.copy()
    array.flat[place] = value
    return array


def _changed_arrays(array):
    yield from [array[:-1], array[:0], array[None], array[::-1], array[..., :-1], array.T]
    yield from [np.concatenate([array, array[-1:]]), np.zeros_like(array), array + 1]
    yield from (array.astype(kind) for kind in ("f8", "f4", "i8", "i2") if array.dtype != kind)
    if array.size and array.dtype.kind in "if":
        extremes = [-1, 30_000] if array.dtype.kind == "i" else [-1, np.nan, 1e38]
        for value in [*extremes, np.nanmax(array) + 1]:
            yield from (_with_item(array, place, value) for place in (0, -1))


def _changes(value):
    if isinstance(value, np.ndarray):
        with np.errstate(all="ignore"):
            return [None, 1, *_changed_arrays(value)]
    if isinstance(value, pa.Array):
        twice, other = pa.concat_arrays([value, value[:1]]), pa.array(range(len(value) + 1))
        return [None, value[:-1], value[:0], twice, other[1:], other, np.arange(len(value))]
    if isinstance(value, list):
        return [None, 1, [], value[:-1], value[1:], value[::-1], value + value[-1:]]
    if isinstance(value, dict):
        return [None, [], {}, *({k: v for k, v in value.items() if k != key} for key in value)]
    others = [name for names in _NAMES if value in names for name in names]
    others += [value + 1, value - 1, float(value)] if type(value) is int else []
    return [other for other in _SCALARS + others if repr(other) != repr(value)]


def damages(content, place=()):
    """Every (place, value) to put into the content of an archive."""
    keys = content if isinstance(content, dict) else range(len(content))
    for key in list(keys)[-1:] if place[-1:] == ("history",) else keys:
        yield from (((*place, key), value) for value in _changes(content[key]))
        if isinstance(content[key], dict | list):
            yield from damages(content[key], (*place, key))


def damaged(content, place, value):
    """A copy with `value` at `place`."""
    if not place:
        return value
    copy = content.copy()
    copy[place[0]] = damaged(content[place[0]], place[1:], value)
    return copy


def _saved(name):
    expected = json.loads((SAVED / f"{name}.json").read_text())
    return load(SAVED / f"{name}.fm"), expected.get("rows"), expected.get("targets")


def _of_zoo(name):
    estimator, _, rows = zoo.case(name)
    targets = np.resize(getattr(estimator, "classes_", [1.0, 2.0]), len(estimator.predict(rows)))
    return estimator, rows, None if isinstance(rows, Path) else targets


def _recommender():
    table, sides = interactions.plays(30, 20, 4), interactions.side_tables(30, 20)
    estimator = interactions.recommender(context="daytime", search=False, max_iter=2)
    return estimator.fit(interactions.with_daytimes(table), side_tables=sides), None, None


MODELS = {
    **{path.stem: partial(_saved, path.stem) for path in sorted(SAVED.glob("*.fm"))},
    **{
        name: partial(_of_zoo, name)
        for name in [
            "poly2 table",
            "fm trees",
            "fwfm sparse",
            "ffm libffm",
            "hashed libsvm",
            *zoo.IMPORTED,
        ]
    },
    "recommender with context": _recommender,
}
"""Makers of (estimator, rows, targets) for every kind of model file."""


def _calls(rows, targets, folder):
    if rows is None:
        fresh = {"user": ["u1", "new"], "item": [5, 10]}
        return {
            "recommend": lambda model: model.recommend(),
            "fold in": lambda model: model.recommend(interactions=fresh, candidates=[5, 11, 999]),
            "context": lambda model: model.recommend(context={"daytime": "am"}),
            "similar": lambda model: model.similar_items(),
            "predict": lambda model: model.predict(fresh),
            "summary": lambda model: model.summary(),
        }
    is_columns = isinstance(rows, dict)
    row = {name: rows[name][0] for name in rows} if is_columns else zoo.as_dicts(rows)[0]
    return {
        "predict": lambda model: model.predict(rows),
        "interval": lambda model: model.predict_interval(rows),
        "one row": lambda model: model.predict_one(row),
        "explain": lambda model: model.explain(rows),
        "importances": lambda model: model.field_importances(rows),
        "pairs": lambda model: model.interaction_strengths(rows),
        "transform": lambda model: model.transform(rows),
        "weights": lambda model: (model.linear_weights_, model.encoded_names_),
        "export": lambda model: model.to_onnx(folder / "model.onnx"),
        "summary": lambda model: model.summary(),
        "partial_fit": lambda model: model.set_params(max_iter=2).partial_fit(rows, targets),
    }


def uses(path, rows, targets):
    """By name, all that can be done with the model at `path`, as functions of the estimator."""
    possible = {}
    for name, call in _calls(rows, targets, path.parent).items():
        with suppress(AttributeError, ValueError):
            call(load(path))
            possible[name] = call
    return possible

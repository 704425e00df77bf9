"""One fitted estimator of every shape that explanations and serving have to handle."""

import atexit
import shutil
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fieldwise import FMClassifier, import_model
from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.explaining.background import compute_background
from fieldwise.model.crosses import Crosses, features_by_column
from support import samples
from support.internals import random_trees, random_weights

OTHER_TOOLS = Path(__file__).parents[1] / "persistence" / "other_tools"
ITEMS = pd.DataFrame(
    {
        "item": [0, 1, 2, 3, 4, 5, 6, 77],
        "maker": list("mnmnoomn"),
        "genres": [list(text) for text in ["ab", "", "c", "abc", "b", "ca", "a", "bc"]],
        "weight": [1.5, 2, None, 8, 3, 1, 2, 4],
    }
)
MATRIX_FIELDS = np.array([0, 0, 1, 2, 2])


class Case(NamedTuple):
    estimator: Any
    train: Any
    new: Any
    """With missing cells and unseen ids, where the data can have them."""


def table(n_rows, seed):
    rng = np.random.default_rng(seed)
    n_users = 5 + seed
    rows = pd.DataFrame(
        {
            "user": rng.choice([None, "true", "007", *(f"u{n}" for n in range(n_users))], n_rows),
            "item": rng.choice([*range(8 + seed), 77][: 8 + 2 * seed], n_rows),
            "day": pd.Timestamp("1969-06-01")
            + pd.to_timedelta(rng.integers(1e8, size=n_rows), "s"),
            "price": rng.lognormal(size=n_rows) * (1 + 20 * seed),
        }
    )
    rows.loc[::7, "price"], rows.loc[2::9, "day"] = np.nan, pd.NaT
    return samples.with_tags(rows, seed)


def matrix(n_rows, seed):
    """Sparse columns, and a dense one that training centres."""
    rng = np.random.default_rng(seed)
    cells = rng.normal(1, 2, (n_rows, 5)) * (rng.random((n_rows, 5)) < 0.6)
    cells[:, 2] = rng.normal(50, 3, n_rows)
    return cells


def fitted(task, data, model, side_tables=None, y=None, **settings):
    """Fitted, and then given random weights, so that every term is large."""
    make, targets = samples.TASKS[task]
    estimator = make(model=model, max_iter=1, early_stopping=False, **settings)
    if y is None and not isinstance(data, Path):
        y = targets(data.shape[0])[1]
    estimator.fit(data, y, side_tables=side_tables)
    old = estimator._fit.model
    rng = np.random.default_rng(0)
    weights = random_weights(model, 3, old.encoder.fields, old.link.n_outputs, rng)
    return with_model(estimator, replace(old, weights=weights.rescale(0.3)), data)


def encoded(estimator, data):
    model = estimator._fit.model
    return model.encoder.encode(estimator._prepare_rows(data), with_fields=True)


def with_model(estimator, model, data):
    estimator._fit = replace(estimator._fit, model=model)
    rows = encoded(estimator, data)
    model = replace(model, background=compute_background(model, [rows], rows.n_rows))
    estimator._fit = replace(estimator._fit, model=model)
    return estimator


def table_case(model, task, **settings):
    train, continuous = table(40, 0), ["price", "item.weight"]
    if model in ("linear", "ffm"):
        continuous = ["item.weight"]
    estimator = fitted(task, train, model, {"item": ITEMS}, continuous=continuous, **settings)
    return Case(estimator, train, table(30, 1))


def ids_case(model, task):
    train, new = (table(n_rows, seed) for seed, n_rows in enumerate([40, 30]))
    train, new = (rows[["user", "item"]].assign(price=rows.price > 1) for rows in (train, new))
    return Case(fitted(task, train, model), train, new)


def numbers_case(model):
    """Enough rows for splines, also in the side table; Unix times; ids that are quantities too."""
    train, y, sides = samples.numbers(1500)
    new = train[:30].assign(size=["guest_7", None, "50", "7.5", "7"] * 6)
    new.loc[::4, ["price", "at"]] = np.nan
    return Case(fitted("squared", train, model, sides, y), train, new)


def history_case(model, task):
    """A side table whose lists have values other than 1."""
    estimator, train, new = table_case(model, task)
    old = estimator._fit.model
    [side] = old.encoder.sides
    values = np.random.default_rng(0).uniform(0.2, 1.5, len(side.rows.features)).astype("f4")
    side = replace(side, rows=side.rows._replace(values=values))
    encoder = JoinedEncoder.from_sides(old.encoder.inputs, [side])
    return Case(with_model(estimator, replace(old, encoder=encoder), train), train, new)


def crosses_case(model, task):
    """Crosses within one column and with side columns; some combinations have no weight."""
    estimator, train, new = table_case(model, task)
    old, rng = estimator._fit.model, np.random.default_rng(1)
    names = [part.feature_names()[0].split("=")[0] for part in old.encoder.column_encoders]
    chosen = [
        "user item",
        "user day.weekday",
        "day.month day.hour",
        "user item day.hour",
        "user item day.weekday",
        "user day.month day.weekday",
        "user item item.maker",
        "user day.hour item.maker",
        "day.month day.weekday day.hour",
    ]
    parts = np.array([[*map(names.index, own.split()), -1][:3] for own in chosen], np.int32)
    rows = encoded(estimator, pd.concat([train, new[:20]]))
    features = features_by_column(rows, old.encoder.offsets)
    members = np.concatenate([np.unique(features[own].T, axis=0) for own in parts])
    members = members[rng.random(len(members)) < 0.8]
    weights = rng.normal(0, 0.3, (len(members), old.link.n_outputs)).astype("f4")
    model = replace(old, crosses=Crosses(parts, members, weights))
    return Case(with_model(estimator, model, train), train, new)


def with_trees(estimator, data, n_trees=120, seed=2):
    """Plant random trees, whose splits fall among the rows of `data`."""
    old, rng = estimator._fit.model, np.random.default_rng(seed)
    rows = encoded(estimator, data)
    trees = random_trees(rows, old.encoder.offsets, n_trees, old.link.n_outputs, rng)
    return with_model(estimator, replace(old, trees=trees), data)


def trees_case(make_case, *arguments, **settings):
    """Trees over every kind of column encoder; some read one column several times."""
    estimator, train, new = make_case(*arguments, **settings)
    with_trees(estimator, pd.concat([train, new]))
    return Case(with_model(estimator, estimator._fit.model, train), train, new)


def default_case():
    """A stack as the fit leaves it, with a side table that the sampler read by id."""

    def rows(n_rows, seed):
        rng = np.random.default_rng(seed)
        user, item, city = (rng.integers(n + seed, size=n_rows) for n in (8, 7, 3))
        scores = np.random.default_rng(9).normal(0, 2, (9, 8, 4))[user, item, city]
        frame = pd.DataFrame({"user": user, "item": item, "city": city})
        frame["price"] = rng.normal(size=n_rows)
        scores += np.where((frame["price"] > 0) == (city == 1), 1.5, -1.5)  # for the trees
        return frame, scores + rng.logistic(size=n_rows) > 0

    train, y = rows(2500, 0)
    estimator = FMClassifier(max_iter=60, random_state=0).fit(train, y, side_tables={"item": ITEMS})
    assert estimator.model_.endswith("+crosses+trees") and estimator._fit.chosen["left_out"]
    return Case(estimator, train, rows(30, 1)[0])


def matrix_case(model, task, form=np.asarray, **settings):
    train = form(matrix(40, 0))
    return Case(fitted(task, train, model, **settings), train, form(matrix(30, 1)))


@cache
def folder():
    path = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, path)
    return path


def file_case(model, suffix, **settings):
    """The new rows hold an index that training never saw; index 7 is in two fields."""
    names = {"ffm": ["0:1", "0:7", "3:7", "4:90000", "4:12"], "svm": [1, 7, 8, 90000, 12]}[suffix]
    paths = [folder() / f"{name}.{suffix}" for name in ("train", "new")]
    for seed, path in enumerate(paths):
        lines = [
            f"{number % 2} " + " ".join(f"{names[at]}:{row[at]}" for at in np.flatnonzero(row))
            for number, row in enumerate(matrix(40, seed))
        ]
        unseen = {"ffm": " 9:3:1 0:5:2", "svm": " 5:2"}[suffix] * seed
        path.write_text("".join(f"{line}{unseen}\n" for line in lines))
    return Case(fitted("logistic", paths[0], model, **settings), *paths)


def imported_case(name, rows, **options):
    estimator = import_model(OTHER_TOOLS / name, name.split("-")[0], **options)
    return Case(estimator, None, OTHER_TOOLS / rows)


TABLES = {
    "linear table": partial(table_case, "linear", "squared"),
    "poly2 table": partial(table_case, "poly2", "softmax"),
    "fm table": partial(table_case, "fm", "poisson"),
    "ffm table": partial(table_case, "ffm", "softmax"),
    "fwfm table": partial(table_case, "fwfm", "softmax"),
    "fm ids": partial(ids_case, "fm", "logistic"),
    "ffm ids": partial(ids_case, "ffm", "squared"),
    "fwfm history": partial(history_case, "fwfm", "squared"),
    "poly2 history": partial(history_case, "poly2", "squared"),
    "fm crosses": partial(crosses_case, "fm", "squared"),
    "linear crosses": partial(crosses_case, "linear", "softmax"),
    "fm trees": partial(trees_case, history_case, "fm", "squared"),
    "linear trees": partial(trees_case, table_case, "linear", "softmax"),
    "default": default_case,
    "crosses and trees": partial(trees_case, default_case),
    **{f"{model} numbers": partial(numbers_case, model) for model in ("fm", "ffm", "poly2")},
}
MATRICES = {
    "fm dense": partial(matrix_case, "fm", "softmax"),
    "poly2 dense": partial(matrix_case, "poly2", "squared"),
    "ffm fields": partial(matrix_case, "ffm", "logistic", fields=MATRIX_FIELDS),
    "fwfm sparse": partial(matrix_case, "fwfm", "squared", sparse.csr_array, fields=MATRIX_FIELDS),
}
FILES = {
    "fm libsvm": partial(file_case, "fm", "svm"),
    "poly2 libsvm": partial(file_case, "poly2", "svm"),
    "ffm libffm": partial(file_case, "ffm", "ffm"),
    "fm libffm": partial(file_case, "fm", "ffm"),
}
IMPORTED = {
    "libffm": partial(imported_case, "libffm-norm.model", "test.binary.ffm"),
    "xlearn fm": partial(
        imported_case, "xlearn-fm-binary-adagrad-norm.model", "test.binary.svm", normalized=True
    ),
    "libfm probit": partial(
        imported_case, "libfm-binary-als-003.txt", "test.binary.svm", task="binary", method="als"
    ),
    "libfm clipped": partial(
        imported_case,
        "libfm-regression-als-113.txt",
        "test.regression.svm",
        task="regression",
        target_range=(2.5, 3.5),
    ),
}
HASHED = {
    "hashed table": partial(table_case, "fm", "logistic", hash_size=4),
    "hashed trees": partial(trees_case, table_case, "fm", "logistic", hash_size=4),
    "hashed libsvm": partial(file_case, "fm", "svm", hash_size=3),
}
EXPORTABLE = TABLES | MATRICES | FILES | IMPORTED
ALL = EXPORTABLE | HASHED


@cache
def case(name):
    """Shared among tests, which must not change it."""
    return ALL[name]()


def as_dicts(data):
    """Each row as `predict_one` takes it."""
    if isinstance(data, pd.DataFrame):
        return data.to_dict("records")
    if isinstance(data, Path):
        lines = [line.split()[1:] for line in data.read_text().splitlines()]
        return [
            {word.rpartition(":")[0]: float(word.split(":")[-1]) for word in own} for own in lines
        ]
    return [dict(enumerate(row)) for row in (data.toarray() if sparse.issparse(data) else data)]


def predictions(estimator, data):
    return getattr(estimator, "predict_proba", estimator.predict)(data)

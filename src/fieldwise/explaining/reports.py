"""Explanations as plain arrays and names, for the estimators, the plots and the command line."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fieldwise.encoding.column_encoders import FIRST_ID, ColumnEncoder, Vocabulary, sample_evenly
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import format_names
from fieldwise.explaining.interactions import PairParts, feature_pairs, pair_grouping
from fieldwise.explaining.shapley import (
    Explainer,
    chosen_background,
    encoded_chunks,
    get_default_grouping,
    players_of,
)
from fieldwise.kernels.rows import Rows, concatenate_rows
from fieldwise.model.model import Model

BASELINE, FIELD = "(baseline)", "(field)"
_MOST_SQUARED_ROWS, _MOST_PAIRS = 10_000, 20_000_000
"""Bounds on the sample of rows whose pairs are looked at."""


class Output(NamedTuple):
    """Which of a model's scores to explain."""

    position: int
    sign: int = 1
    """-1 for the first of two classes, whose log odds are the raw score negated."""


def select_output(classes: np.ndarray | None, label: Any) -> Output | None:
    """None if the model has several scores and no label is given."""
    if label is None:
        return Output(0) if classes is None or len(classes) == 2 else None
    if classes is None:
        raise ValueError("label chooses a class, and this model is a regression")
    labels = classes.tolist()
    matches = [at for at, own in enumerate(labels) if own == label or str(own) == str(label)]
    if not matches:
        raise ValueError(f"label must be one of {format_names(labels)}, not {label!r}")
    return Output(matches[0]) if len(labels) > 2 else Output(0, 2 * matches[0] - 1)


def get_explainer(model: Model, background: Any | None, by: str | None) -> Explainer:
    """`background` is prepared rows. The explainer of the training rows is made once."""
    grouping = by or get_default_grouping(model)

    def make(model: Model) -> Explainer:
        players = players_of(model, grouping)
        return Explainer.of(model, chosen_background(model, background), players)

    return model.get_or_build(("explainer", grouping), make) if background is None else make(model)


def _pair_parts_of(model: Model, background: Any | None) -> PairParts:
    def make(model: Model) -> PairParts:
        players = players_of(model, pair_grouping(model))
        return PairParts(model, chosen_background(model, background), players)

    return model.get_or_build("pair parts", make) if background is None else make(model)


def tabulate_shapley_values(
    explainer: Explainer, values: np.ndarray, output: Output
) -> dict[str, np.ndarray]:
    """A column for each player, then the baseline."""
    if BASELINE in explainer.groups.names:
        raise ValueError(f"a column named {BASELINE!r} would hide the baseline: rename it")
    own = values[:, output.position] if output.sign > 0 else -values[:, output.position]
    baseline = np.full(values.shape[2], output.sign * explainer.baseline[output.position])
    return dict(zip(explainer.groups.names, own, strict=True)) | {BASELINE: baseline}


class Importances:
    """The mean size of each player's Shapley values, over the rows added so far."""

    def __init__(self, explainer: Explainer, output: Output | None) -> None:
        self.explainer, self.output = explainer, output
        self.sums, self.n_rows = np.zeros(len(explainer.groups.names)), 0

    def add(self, prepared: Any) -> None:
        for rows in encoded_chunks(self.explainer.model, prepared, self.explainer.chunk_rows):
            sizes = np.abs(self.explainer.explain_rows(rows)).sum(axis=2)
            self.sums += _chosen(sizes, self.output)
            self.n_rows += rows.n_rows

    def columns(self) -> dict[str, Any]:
        order, names = np.argsort(-self.sums, kind="stable"), self.explainer.groups.names
        _require_rows(self.n_rows)
        return {"field": [names[at] for at in order], "importance": self.sums[order] / self.n_rows}


def _require_rows(n_rows: int) -> None:
    if n_rows == 0:
        raise ValueError("the table is empty: it has no rows")


def _chosen(sizes: np.ndarray, output: Output | None) -> np.ndarray:
    """From the second axis: one output's, or the mean of all."""
    return sizes.mean(axis=1) if output is None else sizes[:, output.position]


def _sampled(model: Model, prepared: Any, n_wanted: int) -> Rows:
    n_rows = prepared.shape[0]
    _require_rows(n_rows)
    chosen, taken, first = sample_evenly(n_rows, n_wanted), [], 0
    for rows in encoded_chunks(model, prepared):
        start, stop = np.searchsorted(chosen, [first, first + rows.n_rows])
        if start < stop:
            taken.append(rows.take(chosen[start:stop] - first))
        first += rows.n_rows
    return concatenate_rows(taken, len(chosen))


def compute_interaction_strengths(
    model: Model, prepared: Any, background: Any | None, output: Output | None
) -> tuple[list[str], np.ndarray]:
    """The mean size of each pair of players' part."""
    pairs = _pair_parts_of(model, background)
    n_wanted = int(np.clip(_MOST_PAIRS // len(pairs.names) ** 2, 100, _MOST_SQUARED_ROWS))
    rows = _sampled(model, prepared, n_wanted)
    sums = np.zeros(pairs.shape[1:])
    for parts in pairs.chunks(rows):
        sums += _chosen(np.abs(parts), output).sum(axis=0)
    return pairs.names, sums / rows.n_rows


def tabulate_strengths(names: list[str], strengths: np.ndarray) -> dict[str, Any]:
    if FIELD in names:
        raise ValueError(f"a column named {FIELD!r} would hide the names of the rows: rename it")
    return {FIELD: names} | dict(zip(names, strengths, strict=True))


def explain_row_pairs(
    model: Model, row: Rows, background: Any | None, output: Output
) -> dict[str, Any]:
    """The parts of one row's score, largest first: of pairs, and what is left to each player."""
    explainer = get_explainer(model, background, pair_grouping(model))
    names = explainer.groups.names
    [parts] = _pair_parts_of(model, background).chunks(row)
    own = parts[0, output.position]
    np.fill_diagonal(own, explainer.explain_rows(row)[:, output.position, 0] - own.sum(axis=1) / 2)
    first, second = np.nonzero(np.triu(own != 0) | np.eye(len(names), dtype=bool))
    order = np.argsort(-np.abs(own[first, second]), kind="stable")
    pairs = list(zip(first[order].tolist(), second[order].tolist(), strict=True))
    values = np.append(own[first, second][order], explainer.baseline[output.position])
    return {
        "first": [*(names[i] for i, _ in pairs), BASELINE],
        "second": [*(None if i == j else names[j] for i, j in pairs), None],
        "value": output.sign * values,
    }


def find_strongest_pairs(
    model: Model,
    classes: np.ndarray | None,
    prepared: Any,
    n: int,
    min_rows: int,
    output: Output | None,
) -> dict[str, Any]:
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n!r}")
    _require_rows(prepared.shape[0])
    few = next(encoded_chunks(model, prepared, 1000))
    pairs_per_row = 1 + np.mean(np.diff(few.starts) ** 2.0)
    rows = _sampled(model, prepared, max(10, int(_MOST_PAIRS / pairs_per_row)))
    pairs = feature_pairs(model, rows, min_rows)
    effects = pairs.effects if output is None else output.sign * pairs.effects[:, [output.position]]
    chosen, outputs = np.divmod(_largest(np.abs(effects).ravel(), n), effects.shape[1])
    names = _feature_names(model, np.concatenate([pairs.first[chosen], pairs.second[chosen]]))
    columns: dict[str, Any] = {
        "pair": [f"{names[at]} × {names[len(chosen) + at]}" for at in range(len(chosen))]
    }
    if output is None and classes is not None:
        columns["class"] = classes[outputs]
    return columns | {"effect": effects[chosen, outputs], "rows": pairs.n_rows[chosen]}


def _largest(sizes: np.ndarray, n: int) -> np.ndarray:
    """The positions of up to `n` sizes above zero, largest first; sorting them all is slow."""
    least = np.partition(sizes, -n)[-n] if n < len(sizes) else 0
    hopeful = np.flatnonzero((sizes >= least) & (sizes > 0))
    return hopeful[np.argsort(-sizes[hopeful], kind="stable")[:n]]


def _feature_names(model: Model, features: np.ndarray) -> list[str]:
    encoder = model.encoder
    if not isinstance(encoder, TableEncoder):
        return model.encoded_names[features].tolist()
    names, parts = np.empty(len(features), object), encoder.offsets.searchsorted(features, "right")
    for part in np.unique(parts - 1):
        places = np.flatnonzero(parts - 1 == part)
        names[places] = _names_at(
            encoder.column_encoders[part], features[places] - encoder.offsets[part]
        )
    return names.tolist()


def _names_at(part: ColumnEncoder, codes: np.ndarray) -> np.ndarray:
    if isinstance(part, Vocabulary):  # all of its names may take gigabytes
        is_id = codes >= FIRST_ID
        part = replace(part, ids=part.ids.take(codes[is_id] - FIRST_ID))
        codes = np.where(is_id, FIRST_ID - 1 + np.cumsum(is_id), codes)
    return np.array(part.names(), object)[codes]

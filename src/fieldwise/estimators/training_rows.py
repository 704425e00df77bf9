"""Fit or extend an encoder, and encode the training rows as the chosen solver takes them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fieldwise.encoding.column_encoders import EncodingSettings, Vocabulary
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.history import UserHistory, add_history, append_past_histories
from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.estimators import inputs
from fieldwise.estimators.settings import encoding_settings
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.solvers.bayes.dependents import LEAST_ROWS_PER_KEY
from fieldwise.solvers.gradient.rules import RULES
from fieldwise.solvers.job import Fit


class Encoded(NamedTuple):
    encoder: Encoder
    rows: Rows
    new_to_old: np.ndarray
    """The previous model's feature for each of the encoder's."""
    left_out: tuple[str, ...]
    """The names of the sides that the rows lack, since the solver reads them by id."""


def encoded(
    data: inputs.Data,
    hints: np.ndarray,
    parameters: dict[str, Any],
    side_tables: Any,
    previous: Fit | None,
) -> Encoded:
    settings, n_threads = _settings(data, parameters), resolve_n_jobs(parameters["n_jobs"])
    history = parameters["user_history"] and UserHistory.parse(parameters["user_history"])
    if history:
        settings = history.settings_for(data, settings)
    if previous:
        encoder, new_to_old = previous.model.encoder.grow(data, settings)
        _require_same_history(encoder, history)
    else:
        new_to_old = np.zeros(0, np.int64)
        encoder = inputs.new_encoder(data, hints, settings, parameters, n_threads, side_tables)
    # Poly2 needs each side feature beside each other feature.
    reads_by_id = parameters["solver"] not in RULES and parameters["model"] != "poly2"
    with_fields = inputs.needs_fields(parameters)
    pasts: list[Any] = []
    if history:
        assert isinstance(encoder, TableEncoder)
        encoder, pasts = add_history(encoder, data, history, is_joined=not reads_by_id)
    if not isinstance(encoder, JoinedEncoder):
        return Encoded(encoder, encoder.encode(data, with_fields, n_threads), new_to_old, ())
    by_id = _sides_read_by_id(encoder, len(hints), settings) if reads_by_id else ()
    if previous and reads_by_id:
        by_id = tuple(previous.chosen["left_out"])
    by_row = tuple(side.name for side in encoder.sides if side.is_history and pasts)
    rows = replace(encoder, left_out=by_id + by_row).encode(data, with_fields, n_threads)
    if pasts:
        rows = append_past_histories(rows, pasts, encoder, with_fields)
    return Encoded(encoder, rows, new_to_old, by_id)


def _settings(data: inputs.Data, parameters: dict[str, Any]) -> EncodingSettings:
    """Solvers that converge under a prior hold rare ids and needless features back by it."""
    settings = encoding_settings(parameters)
    if parameters["solver"] in RULES or not isinstance(data, pa.Table):
        return settings
    with_real_values = (parameters["model"], parameters["solver"]) == ("auto", "mcmc")
    return replace(
        settings, min_frequency=settings.min_frequency or 1, with_real_values=with_real_values
    )


def _require_same_history(encoder: Encoder, history: UserHistory | None) -> None:
    sides = encoder.sides if isinstance(encoder, JoinedEncoder) else []
    asked = [history.user] * (1 + bool(history.time)) if history else []
    if [side.key for side in sides if side.is_history] != asked:
        raise ValueError("partial_fit cannot change user_history: use fit")


def _sides_read_by_id(
    encoder: JoinedEncoder, n_rows: int, settings: EncodingSettings
) -> tuple[str, ...]:
    names = []
    for side in encoder.sides:
        key = encoder.key_part(side)[1]
        # Ids that share the "(rare)" feature would have no side row of their own.
        is_exact = isinstance(key, Vocabulary) and settings.min_frequency == 1
        pays = is_exact and n_rows >= LEAST_ROWS_PER_KEY * key.n_features
        if side.is_history or pays:
            names.append(side.name)
    return tuple(names)

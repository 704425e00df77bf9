"""Read what a call to a recommender brings: ids, features, contexts and fresh interactions.

Measure a recommender's lists against held-out interactions."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from narwhals.dependencies import is_pandas_like_dataframe

from fieldwise.encoding.column_encoders import ColumnEncoder, ScaleEncoder
from fieldwise.encoding.ids import to_keys
from fieldwise.encoding.side_tables import JoinedEncoder, SideTable
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import (
    as_column,
    as_contiguous,
    as_table,
    format_names,
    has_column_names,
)
from fieldwise.files.source import is_files
from fieldwise.files.tables import is_path, load_side_tables, load_table
from fieldwise.kernels.threads import split_range
from fieldwise.ranking.columns import (
    checked_ids,
    distinct_rows,
    first_of_each,
    places_in,
    positions_among,
    positive_count,
    require_columns,
    table_of,
)
from fieldwise.ranking.pairs import entries_where, owners, pair_matrix, rows_at, values_at
from fieldwise.recommend.evaluation import hits_in, mean_measures
from fieldwise.recommending.facts import Fit
from fieldwise.recommending.interactions import Interactions
from fieldwise.recommending.ranker import Audience, Ranker
from fieldwise.recommending.tower import Asked, Tower, described_by, feature_rows, with_further_ids

_CHUNK_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Request:
    ranker: Ranker
    sides: dict[str, SideTable]
    """The call's own side tables, whose rows come before the model's."""
    weight: str | None
    n_threads: int

    @classmethod
    def from_fit(cls, fit: Fit, side_tables: Any, n_threads: int) -> "Request":
        ranker, weight = fit.ranker, fit.weight
        if side_tables is None or (isinstance(side_tables, Mapping) and not side_tables):
            return cls(ranker, {}, weight, n_threads)
        towers = (ranker.users, ranker.items)
        if not (sides := [tower.side for tower in towers if tower.side]):
            raise ValueError("side_tables need a model that was fitted with side tables")
        encoder = JoinedEncoder.from_sides(TableEncoder([tower.ids for tower in towers]), sides)
        given = encoder.with_side_tables(load_side_tables(side_tables, encoder)).sides
        return cls(
            ranker, {side.key: side for side in given if side not in sides}, weight, n_threads
        )

    @property
    def names(self) -> list[str]:
        return [self.ranker.users.column, self.ranker.items.column]

    @property
    def context_columns(self) -> list[str]:
        return self.ranker.context.encoder.field_names if self.ranker.context else []

    def _loaded(self, data: Any, ids: list[str]) -> Any:
        if not is_files(data):
            return data
        ranker = self.ranker
        parts: list[ColumnEncoder] = [ranker.users.ids, ranker.items.ids]
        parts += ranker.context.encoder.column_encoders if ranker.context else []
        parts += [ScaleEncoder(self.weight, "number", 0, 0, 0, 1)] if self.weight else []
        for side in filter(None, (ranker.users.side, ranker.items.side)):
            for part in side.encoder.column_encoders if ids == [side.key] else []:
                parts.append(replace(part, column=part.column.removeprefix(f"{side.key}.")))
        return load_table(data, ids, parts=parts)

    def by_id(self, tower: Tower, ids: pa.Array) -> Asked:
        return described_by(self.sides.get(tower.column), ids)

    def asked(self, tower: Tower, data: Any, subject: str) -> tuple[Asked, pa.Table]:
        """Users or items, and their table: its column of ids counts the rows if none was given."""
        key, side = tower.column, tower.side
        if is_path(data):
            data = self._loaded(data, [key])
        elif is_pandas_like_dataframe(data) and data.index.name == key and key not in data:
            data = data.reset_index()
        table = as_table(data) if has_column_names(data) else pa.table({key: _cells(data, subject)})
        fields = (
            {name.removeprefix(f"{key}."): name for name in side.encoder.field_names}
            if side
            else {}
        )
        if not side or not any(name in table.column_names for name in fields):
            require_columns(table, [key], subject)
            return self.by_id(tower, checked_ids(table[key], key)), table
        require_columns(table, list(fields), f"{subject} has some features, but")
        rows = side.encoder.encode(table.select(list(fields)).rename_columns(fields), False)
        features = feature_rows(rows, side.encoder.n_features)
        if key in table.column_names:
            return Asked(checked_ids(table[key], key), features), table
        nameless = Asked(pa.nulls(table.num_rows, pa.int64()), features)
        return nameless, table.append_column(key, pa.array(np.arange(table.num_rows)))

    def offered(self, candidates: Any) -> tuple[Asked | None, pa.Array]:
        """The distinct items to choose from, or None for the model's own, and their ids to show."""
        items = self.ranker.items
        if candidates is None and items.column not in self.sides:
            return None, items.shown_ids
        if candidates is None:
            ids = with_further_ids(items.all_ids, self.sides[items.column])
            return self.by_id(items, ids), items.as_given(ids)
        asked, table = self.asked(items, candidates, "candidates")
        shown = as_contiguous(table[items.column])
        if asked.ids.null_count:
            return asked, shown
        firsts = first_of_each(to_keys(asked.ids)[0])
        features = None if asked.features is None else asked.features[firsts]
        return Asked(asked.ids.take(firsts), features), shown.take(firsts)

    def interactions(self, data: Any, subject: str) -> Interactions:
        """Without the column of weights, each row has the typical weight."""
        table = table_of(self._loaded(data, self.names), subject)
        weight = self.weight if self.weight in table.column_names else None
        return Interactions.of(table, self.names, weight, subject, self.n_threads)

    def _with_fresh(self, audience: Audience, fresh: Interactions | None) -> Audience:
        if fresh is None:
            return audience
        return audience._replace(
            fresh=fresh, fresh_items=self.by_id(self.ranker.items, fresh.items.ids)
        )

    def situations(
        self, data: Interactions, contexts: list[str], fresh: Interactions | None = None
    ) -> tuple[Audience, np.ndarray]:
        """The distinct users in distinct `contexts`, and which of them each row has."""
        parts = self.ranker.context.encoder.column_encoders if self.ranker.context else []
        codes = [
            part.encode(as_contiguous(data.table[part.column])).codes
            for part in parts
            if part.column in contexts
        ]
        numbers, firsts = distinct_rows([data.user_places, *codes])
        asked = self.by_id(self.ranker.users, data.users.ids.take(data.user_places[firsts]))
        audience = Audience(asked, data.table.select(contexts).take(firsts) if contexts else None)
        return self._with_fresh(audience, fresh), numbers

    def recommend(
        self,
        users: Any,
        n: int,
        candidates: Any,
        exclude_seen: bool,
        context: Any,
        interactions: Any,
    ) -> dict[str, Any]:
        """The columns of `recommend`'s result."""
        n, (audience, shown) = positive_count(n, "n"), self.audience(users, context, interactions)
        offered, ids = self.offered(candidates)
        top = self.ranker.top(audience, offered, n, exclude_seen, self.n_threads)
        rows, places, scores = top.flattened()
        columns = {name: shown[name].take(rows) for name in shown.column_names}
        return columns | {self.ranker.items.column: ids.take(places), "score": scores}

    def one_list(self, user: Any, n: int, exclude_seen: bool) -> list[tuple[Any, float]]:
        """The result of `recommend_one`."""
        if not np.isscalar(user) and isinstance(user, Iterable):
            raise TypeError(f"user is one id, not a {type(user).__name__}: use recommend for more")
        ranker, n = self.ranker, positive_count(n, "n")
        [place] = places_in(ranker.users.ids, _cells([user], ranker.users.column))
        if place < 0:
            columns = self.recommend([user], n, None, exclude_seen, None, None)
            items, scores = columns[ranker.items.column], columns["score"]
        else:
            _, places, scores = ranker.top_of_trained(place, n, exclude_seen).flattened()
            items = ranker.items.shown_ids.take(places)
        return list(zip(items.to_pylist(), scores.tolist(), strict=True))

    def items(self, items: Any) -> tuple[Asked, pa.Table]:
        tower = self.ranker.items
        return self.asked(tower, tower.shown_ids if items is None else items, "items")

    def similar_items(self, items: Any, n: int, candidates: Any) -> dict[str, Any]:
        """The columns of `similar_items`' result."""
        n, (asked, table), key = positive_count(n, "n"), self.items(items), self.ranker.items.column
        offered, ids = self.offered(candidates)
        rows, places, scores = self.ranker.similar(asked, offered, n, self.n_threads).flattened()
        return {key: table[key].take(rows), "similar": ids.take(places), "score": scores}

    def scores(self, pairs: Any, interactions: Any) -> np.ndarray:
        table = table_of(self._loaded(pairs, self.names), "pairs")
        data = Interactions.of(table, self.names, None, "the table of pairs", self.n_threads)
        fresh = None if interactions is None else self.interactions(interactions, "interactions")
        contexts = [name for name in self.context_columns if name in table.column_names]
        audience, rows = self.situations(data, contexts, fresh)
        users = self.ranker.user_vectors(audience, self.n_threads)
        items = self.ranker.item_vectors(self.by_id(self.ranker.items, data.items.ids))
        scores = np.empty(table.num_rows)
        for span in split_range(len(scores), _CHUNK_ROWS):
            chunk = slice(*span)
            scores[chunk] = np.vecdot(users[rows[chunk]], items[data.item_places[chunk]])
        return scores

    def audience(self, users: Any, context: Any, interactions: Any) -> tuple[Audience, pa.Table]:
        """The users, and the columns that tell their lists apart."""
        tower = self.ranker.users
        fresh = None if interactions is None else self.interactions(interactions, "interactions")
        if users is None:
            users = tower.as_given(tower.ids.ids if fresh is None else fresh.users.ids)
        asked, table = self.asked(tower, users, "users")
        columns = {name: table[name] for name in self.context_columns if name in table.column_names}
        given = self._contexts(context, table.num_rows)
        if twice := [name for name in given if name in columns]:
            raise ValueError(f"{format_names(twice)} is in both users and context")
        columns |= {name: cells for name, cells in given.items() if len(cells) > 1}
        shared = {
            name: pa.repeat(cells[0], table.num_rows)
            for name, cells in given.items()
            if len(cells) == 1
        }
        audience = Audience(asked, pa.table(columns | shared) if columns or shared else None)
        return self._with_fresh(audience, fresh), pa.table(
            {tower.column: table[tower.column]} | columns
        )

    def _contexts(self, context: Any, n_users: int) -> dict[str, pa.Array]:
        """Each column has one cell for all users, or one for each."""
        if context is None:
            return {}
        if isinstance(context, Mapping):
            columns = {str(name): _cells(cells, str(name)) for name, cells in context.items()}
        else:
            table = table_of(context, "context")
            columns = {name: as_contiguous(table[name]) for name in table.column_names}
        if unknown := [name for name in columns if name not in self.context_columns]:
            raise ValueError(
                f"{format_names(unknown)} is not a context of this model, which has "
                f"{format_names(self.context_columns)}: name it in context (--context) when you train"
            )
        for name, cells in columns.items():
            if len(cells) not in (1, n_users):
                raise ValueError(
                    f"the context {name!r} has {len(cells):,} values for {n_users:,} users: give "
                    "one for all, or one for each"
                )
        return columns


def _cells(data: Any, name: str) -> pa.Array:
    """One value, or any one-dimensional collection of them."""
    if getattr(data, "ndim", 1) > 1:
        raise ValueError(f"{name} must be a list of values, and not an array of shape {data.shape}")
    if isinstance(data, np.ndarray):
        data = np.atleast_1d(data)
    elif isinstance(data, str | bytes) or not isinstance(data, Iterable):
        data = [data]
    elif isinstance(data, Set) or not hasattr(data, "__len__"):
        data = list(data)
    return as_contiguous(as_column(data, name))


def evaluate_recommender(
    request: Request,
    held_out: object,
    k: int,
    candidates: object,
    exclude_seen: bool,
    known_only: bool,
    by_context: bool,
) -> dict[str, float]:
    """The mean measures, and the number of `lists` that they are over."""
    k, data = positive_count(k, "k"), request.interactions(held_out, "the held-out table")
    ranker, (offered, _) = request.ranker, request.offered(candidates)
    ids = ranker.items.all_ids if offered is None else offered.ids
    if by_context and not request.context_columns:
        raise ValueError("by_context needs a model that was fitted with contexts")
    contexts = request.context_columns if by_context else []
    require_columns(data.table, contexts, "the held-out table")
    audience, queries = request.situations(data, contexts)
    # Items that are not on offer get columns of their own: they count as misses.
    columns, n_columns = positions_among(ids, data.items.ids), len(ids) + len(data.items.ids)
    spare = np.arange(len(ids), n_columns) if candidates is None else -1
    columns = np.where(columns >= 0, columns, spare)
    if known_only:
        columns[positions_among(ranker.items.ids.ids, data.items.ids) < 0] = -1
        is_known = positions_among(ranker.users.ids.ids, data.users.ids) >= 0
        queries = np.where(is_known[data.user_places], queries, -1)
    relevant = pair_matrix(queries, columns[data.item_places], (len(audience.asked.ids), n_columns))
    if exclude_seen:
        seen = ranker.seen(audience, offered)
        seen.resize(relevant.shape)
        relevant = entries_where(relevant, values_at(seen, owners(relevant), relevant.indices) == 0)
    if not (used := np.flatnonzero(np.diff(relevant.indptr))).size:
        raise ValueError(
            "no held-out pair is left to measure: each was trained on, is unknown, or is no "
            "candidate. To count pairs that were trained on, turn exclude_seen off"
        )
    places = ranker.top(audience, offered, k, exclude_seen, request.n_threads).places[used]
    relevant = rows_at(relevant, used)
    figures = mean_measures(hits_in(places, relevant), np.diff(relevant.indptr), k)
    return figures | {"lists": len(used)}

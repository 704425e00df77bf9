"""Answer a call to a recommender: read its ids, features, contexts and new interactions.

`Request` turns the caller's arguments into a `QueryBatch` and `Entities` for the model, and the
model's lists back into columns with the caller's ids.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, Self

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
from fieldwise.recommend.contexts import factorize_queries
from fieldwise.recommend.evaluation import measure_lists
from fieldwise.recommend.indexing import (
    as_named_table,
    build_matrix,
    check_count,
    filter_entries,
    find_first_occurrences,
    locate_ids,
    look_up_ids,
    read_ids,
    require_columns,
    take_rows,
    take_values,
    to_row_indices,
)
from fieldwise.recommend.interactions import Interactions
from fieldwise.recommend.model import (
    Entities,
    NewInteractions,
    QueryBatch,
    RecommenderFit,
    RecommenderModel,
    Tower,
    append_side_ids,
    to_feature_matrix,
)

_CHUNK_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Request:
    """One call to a fitted recommender. `FMRecommender` documents the public methods."""

    model: RecommenderModel
    side_tables: dict[str, SideTable]
    """The call's own, by id column. Their rows take precedence over the model's."""
    weight_column: str | None
    n_threads: int

    @classmethod
    def from_fit(cls, fit: RecommenderFit, side_tables: Any, n_threads: int) -> Self:
        if side_tables is None or (isinstance(side_tables, Mapping) and not side_tables):
            return cls(fit.model, {}, fit.weight_column, n_threads)
        towers = (fit.model.users, fit.model.items)
        if not (stored := [tower.side_table for tower in towers if tower.side_table]):
            raise ValueError("side_tables need a model that was fitted with side tables")
        id_encoder = TableEncoder([tower.vocabulary for tower in towers])
        encoder = JoinedEncoder.from_sides(id_encoder, stored)
        encoder = encoder.with_side_tables(load_side_tables(side_tables, encoder))
        overrides = {side.key: side for side in encoder.sides if side not in stored}
        return cls(fit.model, overrides, fit.weight_column, n_threads)

    @property
    def _id_columns(self) -> list[str]:
        return [self.model.users.column, self.model.items.column]

    @property
    def _context_encoders(self) -> list[ColumnEncoder]:
        return self.model.context.encoder.column_encoders if self.model.context else []

    @property
    def _context_columns(self) -> list[str]:
        return self.model.context.encoder.field_names if self.model.context else []

    def recommend(
        self,
        users: Any,
        n: int,
        candidates: Any,
        exclude_seen: bool,
        context: Any,
        interactions: Any,
    ) -> dict[str, Any]:
        """Return the columns of the result."""
        n = check_count(n, "n")
        queries, query_columns = self._read_queries(users, context, interactions)
        candidates, output_ids = self._read_candidates(candidates)
        top = self.model.recommend(queries, candidates, n, exclude_seen, self.n_threads)
        rows, indices, scores = top.flatten()
        columns = {name: cells.take(rows) for name, cells in query_columns.items()}
        return columns | {self.model.items.column: output_ids.take(indices), "score": scores}

    def recommend_one(self, user: Any, n: int, exclude_seen: bool) -> list[tuple[Any, float]]:
        if not np.isscalar(user) and isinstance(user, Iterable):
            raise TypeError(f"user is one id, not a {type(user).__name__}: use recommend for more")
        model, n = self.model, check_count(n, "n")
        [user_index] = look_up_ids(model.users.vocabulary, _as_cells([user], model.users.column))
        if user_index < 0:
            columns = self.recommend([user], n, None, exclude_seen, None, None)
            items, scores = columns[model.items.column], columns["score"]
        else:
            _, indices, scores = model.recommend_one(user_index, n, exclude_seen).flatten()
            items = model.items.output_ids.take(indices)
        return list(zip(items.to_pylist(), scores.tolist(), strict=True))

    def similar_items(self, items: Any, n: int, candidates: Any) -> dict[str, Any]:
        """Return the columns of the result."""
        n, name = check_count(n, "n"), self.model.items.column
        items, table = self._read_items(items)
        candidates, output_ids = self._read_candidates(candidates)
        top = self.model.find_similar(items, candidates, n, self.n_threads)
        rows, indices, scores = top.flatten()
        return {name: table[name].take(rows), "similar": output_ids.take(indices), "score": scores}

    def embed_users(self, users: Any, context: Any, interactions: Any) -> np.ndarray:
        queries, _ = self._read_queries(users, context, interactions)
        return self.model.embed_queries(queries, self.n_threads)

    def embed_items(self, items: Any) -> np.ndarray:
        return self.model.embed_candidates(self._read_items(items)[0])

    def predict(self, pairs: Any, interactions: Any) -> np.ndarray:
        names = self._id_columns
        table = as_named_table(self._load_files(pairs, names), "pairs")
        pairs = Interactions.from_table(table, names, None, "the table of pairs", self.n_threads)
        new = self._read_new_interactions(interactions)
        queries, query_indices = self._group_by_query(pairs, table.column_names, new)
        query_vectors = self.model.embed_queries(queries, self.n_threads)
        items = self._join_features(self.model.items, pairs.items.ids)
        candidate_vectors = self.model.embed_candidates(items)
        scores = np.empty(table.num_rows)
        for span in split_range(len(scores), _CHUNK_ROWS):
            chunk = slice(*span)
            scores[chunk] = np.vecdot(
                query_vectors[query_indices[chunk]], candidate_vectors[pairs.item_indices[chunk]]
            )
        return scores

    def evaluate(
        self,
        held_out: Any,
        k: int,
        candidates: Any,
        exclude_seen: bool,
        known_only: bool,
        by_context: bool,
    ) -> dict[str, float]:
        """Return the means of the ranking measures, and the number of `lists` behind them."""
        model, k, subject = self.model, check_count(k, "k"), "the held-out table"
        test, has_candidates = self._read_interactions(held_out, subject), candidates is not None
        candidates, _ = self._read_candidates(candidates)
        if by_context and not self._context_columns:
            raise ValueError("by_context needs a model that was fitted with contexts")
        context_columns = self._context_columns if by_context else []
        require_columns(test.table, context_columns, subject)
        queries, rows = self._group_by_query(test, context_columns, None)

        # An item outside the catalogue gets a column of its own, and so counts as a miss. One
        # outside the caller's candidates does not count.
        ids = model.items.all_ids if candidates is None else candidates.ids
        columns, n_columns = locate_ids(ids, test.items.ids), len(ids) + len(test.items.ids)
        if not has_candidates:
            columns = np.where(columns >= 0, columns, np.arange(len(ids), n_columns))
        if known_only:
            columns[locate_ids(model.items.vocabulary.ids, test.items.ids) < 0] = -1
            is_known_user = locate_ids(model.users.vocabulary.ids, test.users.ids) >= 0
            rows = np.where(is_known_user[test.user_indices], rows, -1)
        shape = (len(queries.users.ids), n_columns)
        relevant = build_matrix(rows, columns[test.item_indices], shape)
        if exclude_seen:
            seen = model.find_seen(queries, candidates)
            seen.resize(shape)
            is_unseen = take_values(seen, to_row_indices(relevant), relevant.indices) == 0
            relevant = filter_entries(relevant, is_unseen)

        if not (measured := np.flatnonzero(np.diff(relevant.indptr))).size:
            raise ValueError(
                "no held-out pair is left to measure: each was trained on, is unknown, or is no "
                "candidate. To count pairs that were trained on, turn exclude_seen off"
            )
        top = model.recommend(queries, candidates, k, exclude_seen, self.n_threads)
        measures = measure_lists(top.indices[measured], take_rows(relevant, measured), k)
        return measures | {"lists": len(measured)}

    def _read_queries(
        self, users: Any, context: Any, interactions: Any
    ) -> tuple[QueryBatch, dict[str, Any]]:
        """Return the queries, and the columns that identify each one's list in the result."""
        tower, new = self.model.users, self._read_new_interactions(interactions)
        if users is None:
            vocabulary = new.interactions.users if new else tower.vocabulary
            users = tower.restore_type(vocabulary.ids)
        users, table = self._read_entities(tower, users, "users")
        names = [name for name in self._context_columns if name in table.column_names]
        per_user, shared = {name: table[name] for name in names}, {}
        context = self._read_context(context, table.num_rows)
        if repeated := [name for name in context if name in per_user]:
            raise ValueError(f"{format_names(repeated)} is in both users and context")
        for name, cells in context.items():
            if len(cells) == 1:
                shared[name] = pa.repeat(cells[0], table.num_rows)
            elif len(cells) > 1:
                per_user[name] = cells
        contexts = pa.table(per_user | shared) if per_user or shared else None
        return QueryBatch(users, contexts, new), {tower.column: table[tower.column]} | per_user

    def _read_context(self, context: Any, n_users: int) -> dict[str, pa.Array]:
        """Return columns that each have one value for all users, or one for each."""
        if context is None:
            return {}
        if isinstance(context, Mapping):
            columns = {str(name): _as_cells(cells, str(name)) for name, cells in context.items()}
        else:
            table = as_named_table(context, "context")
            columns = {name: as_contiguous(table[name]) for name in table.column_names}
        if unknown := [name for name in columns if name not in self._context_columns]:
            raise ValueError(
                f"{format_names(unknown)} is not a context of this model, which has "
                f"{format_names(self._context_columns)}: name it in context (--context) when you "
                "train"
            )
        for name, cells in columns.items():
            if len(cells) not in (1, n_users):
                raise ValueError(
                    f"the context {name!r} has {len(cells):,} values for {n_users:,} users: give "
                    "one for all, or one for each"
                )
        return columns

    def _group_by_query(
        self, pairs: Interactions, columns: list[str], new: NewInteractions | None
    ) -> tuple[QueryBatch, np.ndarray]:
        """Return the distinct users and contexts among `pairs`, and each row's index in them.

        Only contexts that are among `columns` count.
        """
        names = [name for name in self._context_columns if name in columns]
        encoders = [encoder for encoder in self._context_encoders if encoder.column in names]
        query_indices, first_rows, (user_indices, *_) = factorize_queries(pairs, encoders)
        users = self._join_features(self.model.users, pairs.users.ids.take(user_indices))
        contexts = pairs.table.select(names).take(first_rows) if names else None
        return QueryBatch(users, contexts, new), query_indices

    def _read_candidates(self, candidates: Any) -> tuple[Entities | None, pa.Array]:
        """Return the distinct candidates, or None for the catalogue, and their ids for output."""
        tower = self.model.items
        if candidates is None:
            if tower.column not in self.side_tables:
                return None, tower.output_ids
            ids = append_side_ids(tower.all_ids, self.side_tables[tower.column])
            return self._join_features(tower, ids), tower.restore_type(ids)
        items, table = self._read_entities(tower, candidates, "candidates")
        output_ids = as_contiguous(table[tower.column])
        if items.ids.null_count:  # features without ids
            return items, output_ids
        distinct = find_first_occurrences(to_keys(items.ids)[0])
        return items.take(distinct), output_ids.take(distinct)

    def _read_items(self, items: Any) -> tuple[Entities, pa.Table]:
        tower = self.model.items
        return self._read_entities(tower, tower.output_ids if items is None else items, "items")

    def _read_entities(self, tower: Tower, data: Any, subject: str) -> tuple[Entities, pa.Table]:
        """Read users or items from ids, or from a table of ids, features or both.

        Return them with that table. If it has no ids, the row numbers are added in their place.
        """
        key, side_table = tower.column, tower.side_table
        if is_path(data):
            data = self._load_files(data, [key])
        elif is_pandas_like_dataframe(data) and data.index.name == key and key not in data:
            data = data.reset_index()
        if has_column_names(data):
            table = as_table(data)
        else:
            table = pa.table({key: _as_cells(data, subject)})
        field_names = side_table.encoder.field_names if side_table else []
        fields = {name.removeprefix(f"{key}."): name for name in field_names}
        if not side_table or fields.keys().isdisjoint(table.column_names):
            require_columns(table, [key], subject)
            return self._join_features(tower, read_ids(table, key)), table
        require_columns(table, list(fields), f"{subject} has some features, but")
        rows = side_table.encoder.encode(table.select(list(fields)).rename_columns(fields), False)
        features = to_feature_matrix(rows, side_table.encoder.n_features)
        if key in table.column_names:
            return Entities(read_ids(table, key), features), table
        anonymous = Entities(pa.nulls(table.num_rows, pa.int64()), features)
        return anonymous, table.append_column(key, pa.array(np.arange(table.num_rows)))

    def _join_features(self, tower: Tower, ids: pa.Array) -> Entities:
        return Entities.from_side_table(ids, self.side_tables.get(tower.column))

    def _read_new_interactions(self, data: Any) -> NewInteractions | None:
        if data is None:
            return None
        new = self._read_interactions(data, "interactions")
        return NewInteractions(new, self._join_features(self.model.items, new.items.ids))

    def _read_interactions(self, data: Any, subject: str) -> Interactions:
        """Without the column of weights, each row has the median weight of the training data."""
        table = as_named_table(self._load_files(data, self._id_columns), subject)
        weight = self.weight_column if self.weight_column in table.column_names else None
        return Interactions.from_table(table, self._id_columns, weight, subject, self.n_threads)

    def _load_files(self, data: Any, id_columns: list[str]) -> Any:
        """Read files with each column typed as it was in training. Other data passes through."""
        if not is_files(data):
            return data
        towers = (self.model.users, self.model.items)
        encoders = [*(tower.vocabulary for tower in towers), *self._context_encoders]
        if self.weight_column:
            encoders.append(ScaleEncoder(self.weight_column, "number", 0, 0, 0, 1))
        for tower in towers:
            if tower.side_table and id_columns == [tower.column]:  # its features may come with it
                encoders += [
                    replace(encoder, column=encoder.column.removeprefix(f"{tower.column}."))
                    for encoder in tower.side_table.encoder.column_encoders
                ]
        return load_table(data, id_columns, column_encoders=encoders)


def _as_cells(data: Any, name: str) -> pa.Array:
    """One value, or any one-dimensional collection of values, as an Arrow array."""
    if getattr(data, "ndim", 1) > 1:
        raise ValueError(f"{name} must be a list of values, and not an array of shape {data.shape}")
    if isinstance(data, np.ndarray):
        data = np.atleast_1d(data)
    elif isinstance(data, str | bytes) or not isinstance(data, Iterable):
        data = [data]
    elif isinstance(data, Set) or not hasattr(data, "__len__"):
        data = list(data)
    return as_contiguous(as_column(data, name))

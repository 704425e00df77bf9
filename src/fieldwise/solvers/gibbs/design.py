"""The design matrix, split into one-hot columns and a matrix of real-valued features.

Features that an id determines, such as a user's age, are stored once per id as its *side features*.
That is the block structure of Rendle (2013): a sweep pays for them once per id, not once per row.
They come from side tables, or from functional dependencies between columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, starmap
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from fieldwise.encoding.column_encoders import (
    BinEncoder,
    CategoricalEncoder,
    ColumnEncoder,
    SplineEncoder,
    Vocabulary,
)
from fieldwise.encoding.encoder import find_key_encoder, join_side_by_id
from fieldwise.encoding.roles import ROW_ID_SHARE
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import Rows, unsigned, value_at
from fieldwise.model.terms.poly2 import pair_keys, split_keys
from fieldwise.solvers.crosses.keys import Cross, Keys, group_rows_by_key
from fieldwise.training.holdout import RowStructure
from fieldwise.training.job import MIN_ROWS_PER_KEY, Job

_MAX_DENSE_FEATURES = 200
_MIN_DENSITY = 0.25
_MIN_ROW_IDS = 20
_MIN_DETERMINANT_KEYS = 20
_SVD_RANK = 48
_MIN_SVD_KEYS, _MAX_SVD_KEYS = 200, 2_000_000
_MIN_SVD_ROWS_PER_KEY = 15


class Violations(NamedTuple):
    """How rows violate a functional dependency, as when a user has moved."""

    features: np.ndarray
    matrix: sparse.csc_array
    """(rows, those features): the row's value minus its id's."""


@dataclass(eq=False)
class Column:
    """A one-hot group: it has exactly one feature, of value 1, in every row."""

    group: int
    keys: Keys
    is_binned: bool
    side: sparse.csr_array | None = None
    """(keys, all features): each key's side features."""
    svd: np.ndarray | None = None
    """(keys, rank): singular vectors of the keys' co-occurrences with another column's."""
    violations: Violations | None = None
    is_row_id: bool = False
    """Whether hardly any key recurs. Its own weights could then not be told from noise."""

    @property
    def has_factors(self) -> bool:
        return self.side is not None or not self.is_row_id

    @cached_property
    def rows_by_key(self) -> sparse.csc_array:
        return group_rows_by_key(self.keys)

    def add_side_features(self, side: sparse.csr_array) -> None:
        self.side = sparse.csr_array(side if self.side is None else self.side + side)


@dataclass
class Design:
    """The training rows, in the form that the sampler reads."""

    n_rows: int
    group_of: np.ndarray
    """int32: each feature's group."""
    column_encoders: Sequence[ColumnEncoder]
    """For a table, the encoder of each of the first groups."""
    columns: list[Column]
    real_matrix: sparse.csc_array
    """(rows, `real_features`)"""
    real_features: np.ndarray
    """The features outside the one-hot columns, multi-hot ones included: first the dense ones, then
    the sparse ones by group, then the knots of the `splines`."""
    n_dense: int = 0
    splines: dict[int, slice] = field(default_factory=dict)
    """By group, where the knots of each spline with a smoothing prior lie in `real_features`."""
    pairs: KeyIndex = field(default_factory=KeyIndex)
    """For Poly2: pair p is one more feature, after the encoder's."""
    dependencies: dict[int, list[int]] = field(default_factory=dict)
    """By an id's group, the groups that it determines."""
    dependent_columns: list[Column] = field(default_factory=list)
    """One-hot columns that became side features of an id. They still take part in crosses."""
    is_seen: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """Whether some row has held each feature, in this fit or a previous one."""
    structure: RowStructure = field(default_factory=RowStructure)

    @classmethod
    def from_rows(
        cls,
        rows: Rows,
        group_of: np.ndarray,
        job: Job,
        is_one_hot: np.ndarray,
        previous_keys: dict[int, Keys],
    ) -> Self:
        """`is_one_hot` and `previous_keys` are by group. `select_real_features` must follow."""
        column_encoders, shares = job.encoder.column_encoders, job.structure.shares
        slots = np.where(is_one_hot, np.cumsum(is_one_hot) - 1, -1).astype(np.int32)
        by_column = np.empty((int(is_one_hot.sum()), rows.n_rows), np.int32)
        starts, is_real = np.zeros(rows.n_rows + 1, np.int64), np.empty(len(rows.features), bool)
        _split_entries(rows, slots[group_of], by_column, starts, is_real)
        binned = {
            group
            for group, encoder in enumerate(column_encoders)
            if isinstance(encoder, BinEncoder)
        }
        columns = [
            Column(
                group,
                Keys.from_features([features], previous_keys.get(group), shares),
                group in binned,
            )
            for group, features in zip(np.flatnonzero(is_one_hot).tolist(), by_column, strict=True)
        ]
        values = None if rows.values is None else rows.values[is_real]
        real_rows = Rows(starts, rows.features[is_real], values, rows.fields)
        matrix = real_rows.to_matrix(len(group_of)).tocsc()
        return cls(
            rows.n_rows,
            group_of,
            column_encoders,
            columns,
            matrix,
            np.arange(len(group_of)),
            structure=job.structure,
        )

    @property
    def n_features(self) -> int:
        return len(self.group_of)

    @property
    def all_columns(self) -> list[Column]:
        return self.columns + self.dependent_columns

    @property
    def factored_columns(self) -> list[Column]:
        return [column for column in self.columns if column.has_factors]

    @property
    def sparse_features(self) -> np.ndarray:
        n_knots = sum(span.stop - span.start for span in self.splines.values())
        return self.real_features[self.n_dense : len(self.real_features) - n_knots]

    @property
    def sparse_group_sizes(self) -> np.ndarray:
        return np.unique(self.group_of[self.sparse_features], return_counts=True)[1]

    @cached_property
    def _sorted_groups(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.group_of, kind="stable")
        return order, self.group_of[order]

    def find_features(self, group: int) -> np.ndarray:
        order, groups = self._sorted_groups
        return order[slice(*np.searchsorted(groups, np.array([group, group + 1], np.int32)))]

    def build_cross_keys(self, cross: Cross, previous: Keys | None = None) -> Keys:
        keys = {column.group: column.keys for column in self.all_columns}
        features = [keys[group].features.take(keys[group].codes) for group in cross]
        return Keys.from_features(features, previous, self.structure.shares)

    def select_real_features(self, dense: np.ndarray, previous: np.ndarray, job: Job) -> None:
        """Narrow `real_matrix` from all features to those in some row or in `previous`."""
        used = np.union1d(np.flatnonzero(np.diff(self.real_matrix.indptr)), previous)
        self.is_seen = np.isin(np.arange(self.n_features), used)
        for column in self.all_columns:
            self.is_seen[column.keys.features] = True
            if column.side is not None:
                self.is_seen[column.side.indices] = True
        knots = {}
        if _learns_priors(job):
            for group, encoder in enumerate(self.column_encoders):
                if isinstance(encoder, SplineEncoder) and len(encoder.knots) > 1:
                    knots[group] = self.find_features(group)[1:]
        used_groups = set(self.group_of[used].tolist())
        knots = {group: features for group, features in knots.items() if group in used_groups}
        rest = np.setdiff1d(used, np.concatenate([dense, *knots.values()]))
        by_group = rest[np.argsort(self.group_of[rest], kind="stable")]
        self.real_features = np.concatenate([dense, by_group, *knots.values()])
        self.real_matrix, self.n_dense = self.real_matrix[:, self.real_features], len(dense)
        ends = np.cumsum([len(dense) + len(rest), *map(len, knots.values())]).tolist()
        self.splines = dict(zip(knots, starmap(slice, pairwise(ends)), strict=True))


def build_design(job: Job, is_auto: bool) -> Design:
    """The design of a first fit.

    If `is_auto`, ids also get prior covariates: the columns that they determine (functional
    dependencies), and an SVD of the ids that they occur with.
    """
    pairs = KeyIndex()
    rows, group_of, is_one_hot = group_features(job, pairs)
    design = Design.from_rows(rows, group_of, job, is_one_hot, {})
    design.pairs = pairs
    attach_side_tables(design, job)
    mark_row_ids(design, job)
    if is_auto:
        if design.column_encoders:
            dependencies = _find_dependencies(design, job.encoder.column_encoder_fields)
            apply_dependencies(design, dependencies, previous_violations=None)
        _add_cooccurrence_svd(design)
    design.select_real_features(_find_dense_features(design), np.zeros(0, np.int64), job)
    return design


def _learns_priors(job: Job) -> bool:
    return job.settings.solver == "mcmc" and job.settings.l2 is None


def attach_side_tables(design: Design, job: Job) -> None:
    """Make side features of the side tables that the job's rows lack."""
    encoder, columns = job.encoder, {column.group: column for column in design.columns}
    for side in encoder.sides:
        if side.name in job.unjoined_sides:
            column = columns[find_key_encoder(encoder, side)[0]]
            ids = column.keys.features - encoder.offsets[column.group]
            column.add_side_features(join_side_by_id(encoder, side)[ids])


def mark_row_ids(design: Design, job: Job) -> None:
    """A ridge penalty needs no such mark, since it cannot mistake the noise for signal."""
    if _learns_priors(job):
        for column in design.columns:
            n_observations = column.keys.counts.sum()
            is_unique = column.keys.n_keys >= ROW_ID_SHARE * n_observations
            column.is_row_id = is_unique and n_observations >= _MIN_ROW_IDS


def _find_dense_features(design: Design) -> np.ndarray:
    """The numeric features that are in the most rows."""
    counts = np.diff(design.real_matrix.indptr)
    for group, encoder in enumerate(design.column_encoders):
        if isinstance(encoder, CategoricalEncoder | SplineEncoder):
            counts[design.find_features(group)] = 0
    dense = np.flatnonzero(counts >= _MIN_DENSITY * design.n_rows)
    return np.sort(dense[np.argsort(-counts[dense], kind="stable")[:_MAX_DENSE_FEATURES]])


def _add_cooccurrence_svd(design: Design) -> None:
    """Give the two largest id columns the top singular vectors of their co-occurrence matrix.

    Which films a user rated says much about the ratings. The vectors use no targets. As prior
    covariates they fold into the id's own weights, so the model stays a plain FM.
    """
    max_keys = min(_MAX_SVD_KEYS, design.n_rows / _MIN_SVD_ROWS_PER_KEY)
    large = [column for column in design.columns if _MIN_SVD_KEYS <= column.keys.n_keys <= max_keys]
    if len(large) < 2:
        return
    first, second = sorted(large, key=lambda column: -column.keys.n_keys)[:2]
    entries = (np.ones(design.n_rows, np.float32), (first.keys.codes, second.keys.codes))
    matrix = sparse.csr_array(entries, (first.keys.n_keys, second.keys.n_keys))
    matrix.data[:] = 1
    scales = [(matrix.sum(axis=axis) + 10) ** -0.5 for axis in (1, 0)]
    matrix = sparse.diags_array(scales[0]) @ matrix @ sparse.diags_array(scales[1])
    left, _, right = randomized_svd(matrix, _SVD_RANK + 1, n_iter=3, random_state=0)
    for column, vectors, scale in [(first, left, scales[0]), (second, right.T, scales[1])]:
        svd = vectors[:, 1:] * scale[:, None] ** 0.5  # the first vector only tells the count
        column.svd = (svd - svd.mean(axis=0)) / (svd.std(axis=0) + 1e-12)


# Groups of features


def group_features(
    job: Job, pairs: KeyIndex, previous_groups: np.ndarray | None = None
) -> tuple[Rows, np.ndarray, np.ndarray]:
    """The training rows, each feature's group, and whether each group is one-hot.

    For Poly2 the rows also hold their pairs, which are added to `pairs`. A matrix keeps its
    `previous_groups`, since those were inferred from its first rows.
    """
    encoder, rows, column_encoders = job.encoder, job.train.rows, job.encoder.column_encoders
    if column_encoders:
        groups = np.arange(len(column_encoders), dtype=np.int32)
        group_of = np.repeat(groups, np.diff(encoder.offsets))
    elif previous_groups is not None:
        group_of = previous_groups
    else:
        group_of = _infer_matrix_groups(encoder.fields, rows)
    if job.settings.model == "poly2":
        rows, group_of = _add_pair_features(rows, group_of, pairs, job.settings.fit_linear)
    is_one_hot = find_one_hot_groups(rows, group_of)
    may_be_one_hot = [column_encoder.is_one_hot for column_encoder in column_encoders]
    is_one_hot[: len(column_encoders)] &= np.array(may_be_one_hot, bool)
    return rows, group_of, is_one_hot


def find_one_hot_groups(rows: Rows, group_of: np.ndarray) -> np.ndarray:
    """Whether each group has exactly one feature, of value 1, in every row."""
    counts = np.zeros(group_of.max(initial=0) + 1, np.int64)
    _count_one_hot_rows(rows, group_of, counts)
    return counts == rows.n_rows


def _infer_matrix_groups(fields: np.ndarray, rows: Rows) -> np.ndarray:
    """A matrix's fields as groups. Fields of one feature are pooled, to learn a prior together."""
    lengths = np.diff(rows.starts)
    if not fields.any() and 1 < lengths.min() == lengths.max():
        # Without fields=, a one-hot matrix still shows its columns: they do not overlap.
        by_position = rows.features.reshape(rows.n_rows, -1)
        lows, highs = by_position.min(axis=0), by_position.max(axis=0)
        if (lows[1:] > highs[:-1]).all():
            fields = np.searchsorted(lows[1:], np.arange(len(fields)), "right")
    is_alone = np.bincount(fields)[fields] == 1
    return np.unique(np.where(is_alone, -1, fields), return_inverse=True)[1].astype(np.int32)


def _add_pair_features(
    rows: Rows, group_of: np.ndarray, pairs: KeyIndex, fit_linear: bool
) -> tuple[Rows, np.ndarray]:
    """Poly2 is a linear model with a feature for each pair, and a group for each pair of groups."""
    lengths = np.diff(rows.starts)
    starts = np.append(0, np.cumsum(lengths * (lengths - 1) // 2))
    require_memory(100 * int(starts[-1]), "Poly2 with this solver", "Use solver='adagrad'.")
    features = np.concatenate([pairs.insert(keys) for keys in pair_keys(rows)])
    values = np.ones(len(features), np.float32)
    if rows.values is not None:
        entries = rows._replace(features=np.arange(len(rows.features), dtype=np.int32))
        first, second = split_keys(np.concatenate(list(pair_keys(entries))))
        values = rows.values[first] * rows.values[second]
    products = sparse.csr_array((values, features, starts), (rows.n_rows, pairs.n_keys))
    shape = (rows.n_rows, len(group_of))
    linear = rows.to_matrix(shape[1]) if fit_linear else sparse.csr_array(shape, dtype="f4")
    matrix = sparse.hstack([linear, products], format="csr")
    n_groups = int(group_of.max()) + 1
    first, second = (group_of[members] for members in split_keys(pairs.keys()))
    pair_groups = (1 + np.minimum(first, second)) * n_groups + np.maximum(first, second)
    return Rows.from_matrix(matrix), np.concatenate([group_of, pair_groups])


@kernel
def _count_one_hot_rows(rows: Any, group_of: Any, counts: Any) -> None:
    """Count the leading rows in which each group is one-hot; a later entry of it leaves -1."""
    for row in range(len(rows.starts) - 1):
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            group = unsigned(group_of[unsigned(rows.features[unsigned(entry)])])
            is_one_hot = counts[group] == row and value_at(rows.values, entry) == 1
            counts[group] = row + 1 if is_one_hot else -1


@kernel
def _split_entries(rows: Any, slots: Any, by_column: Any, starts: Any, is_real: Any) -> None:
    """Copy each feature to its slot of `by_column`. Those of slot -1 form the rows of `starts`."""
    n_real = 0
    for row in range(len(rows.starts) - 1):
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            feature = rows.features[unsigned(entry)]
            slot = slots[unsigned(feature)]
            is_real[unsigned(entry)] = slot < 0
            if slot < 0:
                n_real += 1
            else:
                by_column[unsigned(slot), row] = feature
        starts[row + 1] = n_real


# Functional dependencies


def apply_dependencies(
    design: Design, dependencies: dict[int, list[int]], previous_violations: np.ndarray | None
) -> None:
    """Move the dependent groups out of the rows and into their ids' side features.

    An id keeps the side features that it first had, which later rows may violate.
    `previous_violations` has the features in which some did; it is None in a first fit.
    """
    design.dependencies |= dependencies
    columns = {column.group: column for column in design.columns}
    for id_group, groups in dependencies.items():
        id_column, is_moved = columns[id_group], np.isin(design.group_of, groups)
        moved_columns = [columns[group] for group in groups if group in columns]
        moved_matrix = (design.real_matrix @ build_mask(is_moved)).tocsr()
        design.real_matrix = (design.real_matrix @ build_mask(~is_moved)).tocsc()
        design.columns = [column for column in design.columns if column not in moved_columns]
        design.dependent_columns += moved_columns
        keys = id_column.keys
        is_new = np.arange(keys.n_keys) >= keys.n_previous
        side = _take_rows(moved_matrix, moved_columns, _find_example_rows(keys))
        id_column.add_side_features(build_mask(is_new) @ side)
        if previous_violations is not None:
            expected = (id_column.side @ build_mask(is_moved)).tocsr()[keys.codes]
            actual = _take_rows(moved_matrix, moved_columns, np.arange(design.n_rows))
            differences = (actual - expected).tocsc()
            features = np.union1d(
                np.flatnonzero(np.diff(differences.indptr)),
                previous_violations[is_moved[previous_violations]],
            )
            if len(features):
                id_column.violations = Violations(features, differences[:, features])


def build_mask(is_kept: np.ndarray) -> sparse.dia_array:
    """A diagonal matrix, whose product with another zeroes the rows or columns not kept."""
    return sparse.diags_array(is_kept.astype(np.float32))


def _find_dependencies(design: Design, field_of_group: np.ndarray) -> dict[int, list[int]]:
    """The groups that each id's group determines. A field depends whole or not at all."""
    hashes = _hash_rows(design)
    with_sides = {column.group for column in design.columns if column.side is not None}
    # Side tables that are read by id are in no row.
    free_fields = {field_of_group[group] for group in hashes if hashes[group].any()}
    free_fields -= {field_of_group[group] for group in with_sides}
    dependencies = {}
    for column in sorted(design.columns, key=lambda column: -column.keys.n_keys):
        keys, id_field = column.keys, field_of_group[column.group]
        is_free = id_field in free_fields or column.group in with_sides
        is_id = isinstance(design.column_encoders[column.group], Vocabulary)
        has_recurring_keys = (
            _MIN_DETERMINANT_KEYS <= keys.n_keys <= design.n_rows / MIN_ROWS_PER_KEY
        )
        if not (is_free and is_id and has_recurring_keys):
            continue
        free_fields.discard(id_field)
        example_rows, dependents = _find_example_rows(keys), []
        for candidate in sorted(free_fields):
            groups = np.flatnonzero(field_of_group == candidate).tolist()
            if all(_is_determined(hashes[group], keys.codes, example_rows) for group in groups):
                free_fields.remove(candidate)
                dependents += groups
        if dependents:
            dependencies[column.group] = dependents
    return dependencies


def _hash_rows(design: Design) -> dict[int, np.ndarray]:
    """For each group, a number per row that is equal where the rows' features are."""
    hashes = {column.group: column.keys.codes for column in design.columns}
    projection = np.random.default_rng(0).random(design.n_features)
    for group in set(range(len(design.column_encoders))) - set(hashes):
        features = design.find_features(group)
        hashes[group] = design.real_matrix[:, features] @ projection[features]
    return hashes


def _find_example_rows(keys: Keys) -> np.ndarray:
    """A row of each key, or -1 for a key of previous rows only."""
    rows = np.full(keys.n_keys, -1)
    rows[keys.codes] = np.arange(len(keys.codes))
    return rows


def _is_determined(hashes: np.ndarray, codes: np.ndarray, example_rows: np.ndarray) -> bool:
    """Whether all rows of a key have one hash. The first 200 rows settle most cases."""
    return all((hashes[example_rows[codes[:n]]] == hashes[:n]).all() for n in (200, len(codes)))


def _take_rows(
    real_matrix: sparse.csr_array, columns: list[Column], rows: np.ndarray
) -> sparse.csr_array:
    """(rows, all features): what `rows` have in `real_matrix` and in the `columns`."""
    matrix = real_matrix[rows]
    for column in columns:
        features = column.keys.features[column.keys.codes[rows]]
        entries = (np.ones(len(rows), np.float32), features, np.arange(len(rows) + 1))
        matrix += sparse.csr_array(entries, matrix.shape)
    return matrix

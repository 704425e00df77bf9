"""Encode libsvm and libffm rows: as a matrix with a column for each key that training saw.

Memory so follows the number of indices in use, however large they are. Entries with other keys
are left out, as the tools of those formats do.


Encode rows for a model from libFM, libffm or xLearn, as that tool would.

There an index is one feature whatever its field, and values are divided by the row's norm. With
r = 1 / Σx², over unknown indices too, libffm and xLearn's FFM see √r·x. xLearn's FM sees √r·x in
its linear term but r·x in its pairs, so each index gets a second feature for the linear weight.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from fieldwise.encoding.column_encoders import ROLES, EncodingSettings
from fieldwise.encoding.ids import hash_buckets
from fieldwise.encoding.matrix_encoder import MatrixEncoder, as_matrix
from fieldwise.encoding.sparse_rows import (
    INDEX_BITS,
    MAX_INDEX,
    KeyFinder,
    SparseRows,
    filter_entries,
    find_distinct_keys,
    merge_keys,
)
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import NO_FIELDS, Rows, concatenate_rows, count_features
from fieldwise.kernels.threads import map_in_order, run_all, split_range

_ALWAYS_DENSE = 1 << 12


@dataclass(frozen=True, eq=False)
class SparseEncoder(MatrixEncoder):
    keys: np.ndarray
    """Each feature's, ascending."""
    has_fields: bool
    """Whether keys hold fields, so that an index in two fields is two features."""
    hash_size: int | None = None

    @classmethod
    def blank(cls, has_fields: bool, settings: EncodingSettings) -> Self:
        if declared := [role for role in ROLES if getattr(settings, role)]:
            raise ValueError(f"{declared[0]} is for tables; libsvm and libffm files are encoded")
        nothing = np.zeros(0)
        keys = np.zeros(0, np.int64)
        return cls(NO_FIELDS, [], nothing, nothing, keys, has_fields, settings.hash_size)

    @classmethod
    def from_matrix_encoder(cls, encoder: MatrixEncoder) -> "SparseEncoder":
        """The encoder of a model of matrices, for files whose indices are its columns."""
        if isinstance(encoder, SparseEncoder):
            return encoder
        members = (encoder.fields, encoder.field_names, encoder.centres, encoder.scales)
        return cls(*members, np.arange(encoder.n_features), has_fields=False)

    def fit_keys(
        self, data: SparseRows, settings: EncodingSettings, fields: Any, centre: bool, threads: int
    ) -> tuple[Self, np.ndarray]:
        """An encoder that also knows the keys of `data`; see `with_keys`."""

        def own_keys(chunks: list[Rows]) -> Iterator[np.ndarray]:
            return (self.own_keys(chunk.features, data.has_fields) for chunk in chunks)

        def distinct(chunks: list[Rows]) -> np.ndarray:
            return find_distinct_keys(
                own_keys(chunks), sum(len(chunk.features) for chunk in chunks)
            )

        def count(chunks: list[Rows]) -> np.ndarray:
            counts = np.zeros(len(keys) + 1, np.int64)  # the first is for keys without a feature
            for batch in own_keys(chunks):
                count_features(as_readonly(finder.find(batch) + 1), counts)
            return counts[1:]

        shares = [data.chunks[first::threads] for first in range(threads)]
        keys = merge_keys(run_all(distinct, shares, threads))
        counts = np.ones(len(keys), np.int64)
        if settings.min_frequency:
            finder = KeyFinder(keys)
            counts = np.sum(run_all(count, shares, threads), axis=0)
        scales = np.full(len(keys), 0.0 if data.has_values else 1.0)
        encoder, new_to_old = self.with_keys(keys, counts, scales, settings, fields)
        return encoder.scaled_by(data, centre) if data.has_values else encoder, new_to_old

    def grow(self, data: Any, settings: Any) -> tuple[Self, np.ndarray]:
        return self.fit_keys(data, settings, None, centre=False, threads=1)

    def own_keys(self, keys: np.ndarray, has_fields: bool) -> np.ndarray:
        """The keys of a file, as this encoder keeps them."""
        if has_fields and not self.has_fields:
            keys = keys & MAX_INDEX
        if self.hash_size:
            buckets = np.empty(len(keys), np.int32)
            hash_buckets(as_readonly(keys & MAX_INDEX), self.hash_size, buckets)
            keys = keys & ~MAX_INDEX | buckets
        if self.has_fields and not has_fields and len(keys):
            features = self._index_without_fields.find(keys)
            keys = np.where(features >= 0, self.keys[features], -1)
        return keys

    def with_keys(
        self,
        keys: np.ndarray,
        counts: np.ndarray,
        scales: np.ndarray,
        settings: EncodingSettings,
        fields: Any,
    ) -> tuple[Self, np.ndarray]:
        """Add the distinct `keys` that came often enough. `fields` has one for each index.

        Also returns the feature that each of the new encoder's was before, or -1.
        """
        frequent = (counts >= (settings.min_frequency or 1)) & (keys >= 0)
        keys, scales = keys[frequent], scales[frequent]
        if self.n_features:
            encoder = self
            merged = merge_keys([self.keys, self._placeable(keys[self._index.find(keys) < 0])])
        else:
            merged = np.sort(keys) if self.has_fields else _without_gaps(keys, fields)
            encoder = replace(self, field_names=self._first_field_names(merged, fields))
        new_to_old = self._index.find(merged).astype(np.int64)
        known = new_to_old >= 0

        def spread(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            new[known] = old[new_to_old[known]]
            return new

        given = np.append(scales, 0)[KeyFinder(keys).find(merged)]
        old_scales = spread(self.scales, np.zeros(len(merged)))
        grown = replace(
            encoder,
            keys=merged,
            fields=spread(self.fields, encoder._fields_of(merged, fields)),
            centres=spread(self.centres, np.zeros(len(merged))),
            scales=np.where(old_scales > 0, old_scales, given),
        )
        return grown, new_to_old

    def scaled_by(self, data: SparseRows, centre: bool) -> Self:
        """Scale the features that have no scale yet, as the columns of a matrix are."""
        return self._scaled_for(self.matrix(data), centre)  # type: ignore[return-value]

    def _first_field_names(self, keys: np.ndarray, fields: Any) -> list[str]:
        if len(keys) == 0:
            raise ValueError("no index occurs in the rows, or none as often as min_frequency")
        if fields is None:
            return (
                list(map(str, np.flatnonzero(np.bincount(keys >> INDEX_BITS))))
                if self.has_fields
                else ["x"]
            )
        if self.has_fields or self.hash_size:
            raise ValueError("fields is for libsvm files without hash_size; libffm files hold them")
        if np.ndim(fields) != 1 or len(fields) <= keys[-1]:
            raise ValueError(f"fields has {np.size(fields):,} items, but index {keys[-1]:,} occurs")
        return list(map(str, np.unique(fields).tolist()))

    def _fields_of(self, keys: np.ndarray, fields: Any) -> np.ndarray:
        if self.has_fields:
            return np.searchsorted(self._file_fields, keys >> INDEX_BITS).astype(np.int16)
        if fields is None or self.n_features:
            return np.zeros(len(keys), np.int16)
        return np.unique(fields, return_inverse=True)[1][keys].astype(np.int16)

    @property
    def _file_fields(self) -> np.ndarray:
        return np.array(self.field_names, np.int64)

    def _placeable(self, keys: np.ndarray) -> np.ndarray:
        """A fitted model cannot take on further fields."""
        placeable = np.full(len(keys), len(self.field_names) == 1)
        if self.has_fields:
            placeable = np.isin(keys >> INDEX_BITS, self._file_fields)
        if not placeable.all():
            warnings.warn(
                f"{np.count_nonzero(~placeable):,} new indices are in no field of the model, and "
                "are left out: train from scratch to use them",
                stacklevel=2,
            )
        return keys[placeable]

    @cached_property
    def _index(self) -> KeyFinder:
        return KeyFinder(self.keys)

    @cached_property
    def _index_without_fields(self) -> KeyIndex:
        index = KeyIndex(self.keys & MAX_INDEX)
        if index.n_keys < self.n_features:
            raise ValueError("the model has indices in several fields: it needs a libffm file")
        return index

    def is_sound(self) -> bool:
        """Whether what a model file gave can be handed to kernels."""
        keys, size = self.keys, self.hash_size
        is_listed = keys.dtype == np.int64 and keys.shape == self.fields.shape
        is_size = size is None or (type(size) is int and size > 0)
        is_named = not self.has_fields or all(name.isdecimal() for name in self.field_names)
        return is_listed and is_size and is_named and bool((np.diff(keys, prepend=-1) > 0).all())

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def file_width(self) -> int:
        return int((self.keys & MAX_INDEX).max()) + 1

    def feature_names(self, features: np.ndarray | None = None) -> list[str]:
        return self._name_keys((self.keys if features is None else self.keys[features]).tolist())

    def _name_keys(self, keys: list[int]) -> list[str]:
        if not self.has_fields:
            return [f"x{key}" for key in keys]
        return [f"{key >> INDEX_BITS}:{key & MAX_INDEX}" for key in keys]

    def to_matrix(self, data: Any) -> sparse.csr_array:
        return self.matrix(data)

    def prepare(self, data: Any) -> SparseRows:
        """Column i of a matrix is index i."""
        if isinstance(data, SparseRows):
            return data
        matrix = sparse.csr_array(as_matrix(data), dtype=np.float64)
        matrix.check_format()
        # scikit-learn's loader shifts a file without index 0 by one, which leaves it too narrow.
        if not self.hash_size and matrix.shape[1] <= (last := (self.keys & MAX_INDEX).max()):
            raise ValueError(
                f"X has {matrix.shape[1]:,} columns, but the model knows index {last:,}: column i "
                "must hold index i, as with load_svmlight_file(zero_based=True, n_features=...)"
            )
        starts, keys = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
        return SparseRows([Rows(starts, keys, matrix.data, NO_FIELDS)], has_fields=False)

    def matrix(self, data: SparseRows, span: tuple[int, int] | None = None) -> sparse.csr_array:
        """The unscaled values of the known keys, a column to a feature."""
        rows = data.span(*(span or (0, len(data))))
        return self.known(rows, data.has_fields).to_matrix(self.n_features)

    def known(self, rows: Rows, has_fields: bool) -> Rows:
        """The entries that have a feature, under its number."""
        rows = rows._replace(features=self._index.find(self.own_keys(rows.features, has_fields)))
        if rows.features.min(initial=0) < 0:
            rows = filter_entries(rows, rows.features >= 0)
        return rows

    def encode(self, data: Any, with_fields: bool, n_threads: int = 1) -> Rows:
        def encode_chunk(span: tuple[int, int]) -> Rows:
            return self.encode_span(data, span, with_fields)

        self._index  # noqa: B018  (built once, before the threads ask for it)
        chunks = split_range(len(data), self.chunk_rows(data)) or [(0, 0)]
        return concatenate_rows(map_in_order(encode_chunk, chunks, n_threads), len(data))

    def encode_span(self, data: Any, span: tuple[int, int], with_fields: bool) -> Rows:
        matrix = self.matrix(data, span)
        rows = super().encode_span(matrix, (0, matrix.shape[0]), with_fields)
        # Files often give all of their ids one value, such as 1/√fields.
        is_ones = rows.values is not None and (rows.values == 1).all()
        return rows._replace(values=None) if is_ones else rows

    def chunk_rows(self, data: Any) -> int:
        if not isinstance(data, SparseRows):
            return super().chunk_rows(data)
        n_entries = sum(len(chunk.features) for chunk in data.chunks)
        return max(1, (len(data) << 18) // max(1, n_entries, len(data)))


def _without_gaps(indices: np.ndarray, fields: Any) -> np.ndarray:
    """All indices up to the last, so that feature i is index i, unless most would be unused."""
    size = max(int(indices.max(initial=-1)) + 1, 0 if fields is None else np.size(fields))
    return np.arange(size) if size <= max(_ALWAYS_DENSE, 4 * len(indices)) else np.sort(indices)


NORMALIZATIONS = ("none", "unit", "xlearn-fm")
LINEAR_TWIN = 1 << INDEX_BITS
"""Added to an index, gives the key of its second feature."""


@dataclass(frozen=True, eq=False)
class ImportedEncoder(SparseEncoder):
    """For FFM, the last field stands for those that the tool never saw: its factors are zero."""

    normalization: str = "none"

    is_imported = True

    def with_keys(self, keys: np.ndarray, *counted: Any) -> tuple[Self, np.ndarray]:
        counts, _, *settings = counted
        if self.normalization == "xlearn-fm":
            keys, counts = np.concatenate([keys, keys + LINEAR_TWIN]), np.tile(counts, 2)
        encoder, new_to_old = super().with_keys(keys, counts, np.ones(len(keys)), *settings)
        return replace(encoder, scales=np.ones(encoder.n_features)), new_to_old

    def is_sound(self) -> bool:
        return self.normalization in NORMALIZATIONS and super().is_sound()

    def scaled_by(self, data: SparseRows, centre: bool) -> Self:
        return self

    def _placeable(self, keys: np.ndarray) -> np.ndarray:
        return keys

    def _name_keys(self, keys: list[int]) -> list[str]:
        return [f"x{key & MAX_INDEX}{' (linear)' * (key >= LINEAR_TWIN)}" for key in keys]

    def feature_sources(self) -> tuple[list[str], np.ndarray]:
        indices, sources = np.unique(self.keys & MAX_INDEX, return_inverse=True)
        return [f"x{index}" for index in indices.tolist()], sources

    def describe(self) -> dict[str, str]:
        n_indices = np.count_nonzero(self.keys < LINEAR_TWIN)
        scaling = "" if self.normalization == "none" else ", each row scaled by its norm"
        return {"x": f"{n_indices:,} real values{scaling}"}

    def matrix(self, data: SparseRows, span: tuple[int, int] | None = None) -> Any:
        rows = self.encode_span(data, span or (0, len(data)), with_fields=False)
        return rows.to_matrix(self.n_features)

    def encode_span(self, data: Any, span: tuple[int, int], with_fields: bool) -> Rows:
        starts, keys, values, fields = data.span(*span)
        if with_fields:
            if not data.has_fields and len(keys) and len(self.field_names) > 2:
                raise ValueError("an imported FFM needs each entry's field: give it a libffm file")
            fields = np.minimum(keys >> INDEX_BITS, len(self.field_names) - 1).astype(np.int16)
        keys = keys & MAX_INDEX
        if self.normalization != "none":
            values = np.ones(len(keys)) if values is None else values
            owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
            squares = np.bincount(owners, values * values)
            root = (np.where(squares > 0, squares, 1) ** -0.5)[owners]
            values = values * root
            if self.normalization == "xlearn-fm" and not with_fields:
                keys = np.column_stack([keys, keys + LINEAR_TWIN]).ravel()
                values = np.column_stack([values * root, values]).ravel()
                starts = 2 * starts
        with np.errstate(over="ignore"):  # an infinite value gives a score that is refused
            values = None if values is None else values.astype(np.float32)
        return self.known(Rows(starts, keys, values, fields), has_fields=False)

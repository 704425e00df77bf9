"""Encode libsvm and libffm rows, as a matrix with a column for each key that training saw.

Memory so grows with the number of indices in use, however large they are. Entries with other keys
are dropped, as libFM, libffm and xLearn do. `sparse_rows.py` defines keys.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from fieldwise.encoding.ids import hash_to_buckets
from fieldwise.encoding.matrix_encoder import CHUNK_ENTRIES, MatrixEncoder, as_float32, as_matrix
from fieldwise.encoding.roles import ROLES, EncodingSettings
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

NORMALIZATIONS = ("none", "unit", "xlearn-fm")
"""How an imported model scales each row; see `ImportedEncoder`."""
LINEAR_TWIN = 1 << INDEX_BITS
"""Added to an index, this gives the key of its second feature in an imported xLearn FM."""
_MAX_ALWAYS_DENSE = 1 << 12


@dataclass(frozen=True, eq=False)
class SparseEncoder(MatrixEncoder):
    """The `Encoder` of libsvm and libffm files."""

    keys: np.ndarray
    """Each feature's key, in ascending order."""
    has_fields: bool
    """Whether keys hold fields, so that an index in two fields is two features."""
    hash_size: int | None = None

    has_fixed_width = False

    @classmethod
    def empty(cls, has_fields: bool, settings: EncodingSettings) -> Self:
        """Return an encoder without features."""
        if declared := [role for role in ROLES if getattr(settings, role)]:
            raise ValueError(f"{declared[0]} is for tables; libsvm and libffm files are encoded")
        zeros, keys = np.zeros(0), np.zeros(0, np.int64)
        return cls(NO_FIELDS, [], zeros, zeros, keys, has_fields, settings.hash_size)

    @classmethod
    def from_matrix_encoder(cls, encoder: MatrixEncoder) -> Self:
        """Return the same features, for files whose indices are the matrix's columns."""
        members = (encoder.fields, encoder.field_names, encoder.centres, encoder.scales)
        return cls(*members, np.arange(encoder.n_features), has_fields=False)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the cached look-up tables."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    # Fitting

    def fit_keys(
        self,
        data: SparseRows,
        settings: EncodingSettings,
        fields: Any,
        centre: bool,
        n_threads: int,
    ) -> tuple[Self, np.ndarray]:
        """Add the frequent keys of `data` as `with_keys` does, and fit their scales."""

        def convert(chunks: list[Rows]) -> Iterator[np.ndarray]:
            return (self.convert_keys(chunk.features, data.has_fields) for chunk in chunks)

        def find_distinct(chunks: list[Rows]) -> np.ndarray:
            return find_distinct_keys(convert(chunks), sum(len(chunk.features) for chunk in chunks))

        def count(chunks: list[Rows]) -> np.ndarray:
            counts = np.zeros(len(keys) + 1, np.int64)  # the first is for keys without a feature
            for batch in convert(chunks):
                count_features(as_readonly(finder.find(batch) + 1), counts)
            return counts[1:]

        shards = [data.chunks[thread::n_threads] for thread in range(n_threads)]
        keys = merge_keys(run_all(find_distinct, shards, n_threads))
        if settings.min_frequency:
            finder = KeyFinder(keys)
            keys = keys[np.sum(run_all(count, shards, n_threads), axis=0) >= settings.min_frequency]
        scales = np.full(len(keys), 0.0 if data.has_values else 1.0)
        encoder, new_to_old = self.with_keys(keys, scales, fields)
        return encoder.fit_scales(data, centre) if data.has_values else encoder, new_to_old

    def grow(self, data: SparseRows, settings: EncodingSettings) -> tuple[Self, np.ndarray]:
        return self.fit_keys(data, settings, None, centre=False, n_threads=1)

    def fit_scales(self, data: SparseRows, centre: bool) -> Self:
        return super().fit_scales(self.to_matrix(data), centre)

    def with_keys(
        self, keys: np.ndarray, scales: np.ndarray, fields: Any
    ) -> tuple[Self, np.ndarray]:
        """Return an encoder that also has the distinct `keys`, and its `new_to_old` map.

        `fields` labels each index's field. The map has -1 for each new feature.
        """
        is_valid = keys >= 0  # see `convert_keys`
        keys, scales = keys[is_valid], scales[is_valid]
        if self.n_features:
            encoder, new_keys = self, keys[self._finder.find(keys) < 0]
            all_keys = merge_keys([self.keys, self._drop_new_fields(new_keys)])
        else:
            all_keys = np.sort(keys) if self.has_fields else _fill_gaps(keys, fields)
            encoder = replace(self, field_names=self._name_fields(all_keys, fields))
        new_to_old = self._finder.find(all_keys).astype(np.int64)
        is_known = new_to_old >= 0

        def carry_over(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            new[is_known] = old[new_to_old[is_known]]
            return new

        new_scales = np.append(scales, 0)[KeyFinder(keys).find(all_keys)]
        old_scales = carry_over(self.scales, np.zeros(len(all_keys)))
        grown = replace(
            encoder,
            keys=all_keys,
            fields=carry_over(self.fields, encoder._assign_fields(all_keys, fields)),
            centres=carry_over(self.centres, np.zeros(len(all_keys))),
            scales=np.where(old_scales > 0, old_scales, new_scales),
        )
        return grown, new_to_old

    def _name_fields(self, keys: np.ndarray, fields: Any) -> list[str]:
        """Name the fields of a first fit, whose features have the sorted `keys`."""
        if len(keys) == 0:
            raise ValueError("no index occurs in the rows, or none as often as min_frequency")
        if fields is None and self.has_fields:
            return list(map(str, np.flatnonzero(np.bincount(keys >> INDEX_BITS))))
        if fields is None:
            return ["x"]
        if self.has_fields or self.hash_size:
            raise ValueError("fields is for libsvm files without hash_size; libffm files hold them")
        if np.ndim(fields) != 1 or len(fields) <= keys[-1]:
            raise ValueError(f"fields has {np.size(fields):,} items, but index {keys[-1]:,} occurs")
        return list(map(str, np.unique(fields).tolist()))

    def _assign_fields(self, keys: np.ndarray, fields: Any) -> np.ndarray:
        if self.has_fields:
            return np.searchsorted(self._file_fields, keys >> INDEX_BITS).astype(np.int16)
        if fields is None or self.n_features:
            return np.zeros(len(keys), np.int16)
        return np.unique(fields, return_inverse=True)[1][keys].astype(np.int16)

    @property
    def _file_fields(self) -> np.ndarray:
        """Each field's number in a libffm file."""
        return np.array(self.field_names, np.int64)

    def _drop_new_fields(self, keys: np.ndarray) -> np.ndarray:
        """Drop the new keys that are in no known field, since a fitted model cannot add one."""
        has_field = np.full(len(keys), len(self.field_names) == 1)
        if self.has_fields:
            has_field = np.isin(keys >> INDEX_BITS, self._file_fields)
        if not has_field.all():
            warnings.warn(
                f"{np.count_nonzero(~has_field):,} new indices are in no field of the model, and "
                "are left out: train from scratch to use them",
                stacklevel=2,
            )
        return keys[has_field]

    # Encoding

    def prepare(self, data: Any) -> SparseRows:
        """Also take a matrix, whose column i is index i."""
        if isinstance(data, SparseRows):
            return data
        matrix = sparse.csr_array(as_matrix(data), dtype=np.float64)
        matrix.check_format()
        # scikit-learn's loader shifts a file without index 0 by one, which leaves it too narrow.
        if not self.hash_size and matrix.shape[1] < self.file_width:
            raise ValueError(
                f"X has {matrix.shape[1]:,} columns, but the model knows index "
                f"{self.file_width - 1:,}: column i must hold index i, as with "
                "load_svmlight_file(zero_based=True, n_features=...)"
            )
        starts, keys = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
        return SparseRows([Rows(starts, keys, matrix.data, NO_FIELDS)], has_fields=False)

    def chunk_rows(self, data: SparseRows) -> int:
        n_entries = sum(len(chunk.features) for chunk in data.chunks)
        return max(1, len(data) * CHUNK_ENTRIES // max(1, n_entries, len(data)))

    def to_matrix(self, data: SparseRows) -> sparse.csr_array:
        rows = self.find_features(data.span(0, len(data)), data.has_fields)
        return rows.to_matrix(self.n_features)

    def encode(self, data: SparseRows, with_fields: bool, n_threads: int = 1) -> Rows:
        encode_chunk = partial(self.encode_span, data, with_fields=with_fields)
        self._finder  # noqa: B018  (build it once, before the threads ask for it)
        spans = split_range(len(data), self.chunk_rows(data)) or [(0, 0)]
        return concatenate_rows(map_in_order(encode_chunk, spans, n_threads), len(data))

    def encode_span(self, data: SparseRows, span: tuple[int, int], with_fields: bool) -> Rows:
        matrix = self.find_features(data.span(*span), data.has_fields).to_matrix(self.n_features)
        rows = super().encode_span(matrix, (0, matrix.shape[0]), with_fields)
        # Files often give all their ids one value, such as 1/√fields, which scaling turns into 1.
        is_binary = rows.values is not None and (rows.values == 1).all()
        return rows._replace(values=None) if is_binary else rows

    def find_features(self, rows: Rows, has_fields: bool) -> Rows:
        """Replace a file's keys by their features, and drop the entries that have none."""
        features = self._finder.find(self.convert_keys(rows.features, has_fields))
        rows = rows._replace(features=features)
        return filter_entries(rows, features >= 0) if features.min(initial=0) < 0 else rows

    def convert_keys(self, keys: np.ndarray, has_fields: bool) -> np.ndarray:
        """Convert a file's keys to this encoder's: hashed or not, with fields or without.

        An index whose field is needed, but neither given nor known, becomes -1.
        """
        if has_fields and not self.has_fields:
            keys = keys & MAX_INDEX
        if self.hash_size:
            keys = keys & ~MAX_INDEX | hash_to_buckets(keys & MAX_INDEX, self.hash_size)
        if self.has_fields and not has_fields and len(keys):
            features = self._features_by_index.find(keys)
            keys = np.where(features >= 0, self.keys[features], -1)
        return keys

    @cached_property
    def _finder(self) -> KeyFinder:
        return KeyFinder(self.keys)

    @cached_property
    def _features_by_index(self) -> KeyIndex:
        index = KeyIndex(self.keys & MAX_INDEX)
        if index.n_keys < self.n_features:
            raise ValueError("the model has indices in several fields: it needs a libffm file")
        return index

    # Features and the input

    @property
    def file_width(self) -> int:
        return int((self.keys & MAX_INDEX).max()) + 1

    def feature_names(self, features: np.ndarray | None = None) -> list[str]:
        return self._name_keys((self.keys if features is None else self.keys[features]).tolist())

    def _name_keys(self, keys: list[int]) -> list[str]:
        if not self.has_fields:
            return [f"x{key}" for key in keys]
        return [f"{key >> INDEX_BITS}:{key & MAX_INDEX}" for key in keys]


def _fill_gaps(indices: np.ndarray, fields: Any) -> np.ndarray:
    """Return all indices up to the last, so that feature i is index i, unless most are unused."""
    size = max(int(indices.max(initial=-1)) + 1, 0 if fields is None else np.size(fields))
    return np.arange(size) if size <= max(_MAX_ALWAYS_DENSE, 4 * len(indices)) else np.sort(indices)


@dataclass(frozen=True, eq=False)
class ImportedEncoder(SparseEncoder):
    """Encodes rows for a model from libFM, libffm or xLearn, as that tool would.

    There an index is one feature whatever its field, and a row may be divided by its norm. With
    r = 1 / Σx², over unknown indices too, libffm and xLearn's FFM see √r·x. xLearn's FM sees √r·x
    in its linear term but r·x in its pairs, so each index gets a second feature for the linear
    weight. In an FFM, the last field stands for all that the tool never saw; its factors are zero.
    """

    normalization: str = "none"

    is_imported = True

    def with_keys(
        self, keys: np.ndarray, scales: np.ndarray, fields: Any
    ) -> tuple[Self, np.ndarray]:
        if self.normalization == "xlearn-fm":
            keys = np.concatenate([keys, keys + LINEAR_TWIN])
        encoder, new_to_old = super().with_keys(keys, np.ones(len(keys)), fields)
        return replace(encoder, scales=np.ones(encoder.n_features)), new_to_old

    def fit_scales(self, data: SparseRows, centre: bool) -> Self:
        return self

    def _drop_new_fields(self, keys: np.ndarray) -> np.ndarray:
        return keys

    def to_matrix(self, data: SparseRows) -> sparse.csr_array:
        return self.encode_span(data, (0, len(data)), with_fields=False).to_matrix(self.n_features)

    def encode_span(self, data: SparseRows, span: tuple[int, int], with_fields: bool) -> Rows:
        starts, keys, values, fields = data.span(*span)
        if with_fields:
            if not data.has_fields and len(keys) and len(self.field_names) > 2:
                raise ValueError("an imported FFM needs each entry's field: give it a libffm file")
            fields = np.minimum(keys >> INDEX_BITS, len(self.field_names) - 1).astype(np.int16)
        keys = keys & MAX_INDEX
        if self.normalization != "none":
            values = np.ones(len(keys)) if values is None else values
            entry_rows = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
            squares = np.bincount(entry_rows, values * values)
            inverse_norms = (np.where(squares > 0, squares, 1) ** -0.5)[entry_rows]
            values = values * inverse_norms
            if self.normalization == "xlearn-fm" and not with_fields:
                keys = np.column_stack([keys, keys + LINEAR_TWIN]).ravel()
                values = np.column_stack([values * inverse_norms, values]).ravel()
                starts = 2 * starts
        return self.find_features(Rows(starts, keys, as_float32(values), fields), has_fields=False)

    def _name_keys(self, keys: list[int]) -> list[str]:
        return [f"x{key & MAX_INDEX}{' (linear)' * (key >= LINEAR_TWIN)}" for key in keys]

    def feature_sources(self) -> tuple[list[str], np.ndarray]:
        indices, sources = np.unique(self.keys & MAX_INDEX, return_inverse=True)
        return [f"x{index}" for index in indices.tolist()], sources

    def describe(self) -> dict[str, str]:
        n_indices = np.count_nonzero(self.keys < LINEAR_TWIN)
        scaling = "" if self.normalization == "none" else ", each row scaled by its norm"
        return {"x": f"{n_indices:,} real values{scaling}"}

"""Ids: when two cells are the same id, and how often each occurs.

Each id has a 64-bit key. A whole number is its own key, whether it comes as 1, 1.0, "1" or "1.0".
True and False, also as text in any case, are 1 and 0. The key of any other text, "007" included, is
a hash of its bytes, which is the same in every process and version: saved models depend on it.
Other types are converted to text. Null, NaN and "" are missing.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.tables import as_numbers, is_text
from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.key_index import KeyIndex, mix64
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import count_features, unsigned

BOOLEAN_IDS = ("false", "true")
"""In any case, these are the ids 0 and 1."""
NUMERIC_ID = r"-?(?:\d{1,40}(?:\.\d{1,40})?(?:[eE][-+]?\d\d?)?|inf)"
"""Matches the ids that are numbers too. None overflows a double, on which ONNX would fail."""

_INT64_END = 2**63
_TRUE, _FALSE = (int.from_bytes(word, "little") for word in (b"true", b"false"))
_CASE_BITS = 0x2020202020
"""Setting these bits turns five ASCII letters to lower case."""


def as_ids(column: pa.Array, name: str) -> pa.Array:
    """Convert cells to ids, which are int64 or text."""
    dtype = column.type
    if pa.types.is_floating(dtype):
        return _floats_as_ids(column)
    if pa.types.is_integer(dtype):
        fits = dtype != pa.uint64() or (pc.max(column).as_py() or 0) < _INT64_END
        return column.cast(pa.int64() if fits else pa.large_string())
    if pa.types.is_duration(dtype):
        return _floats_as_ids(pa.array(as_numbers(column, name)))
    if pa.types.is_temporal(dtype) or pa.types.is_decimal(dtype):
        return _as_canonical_text(column)
    if getattr(dtype, "extension_name", None) == "pandas.interval":  # as `pandas.cut` gives
        ends = [as_ids(end, name).cast(pa.string()) for end in column.storage.flatten()]
        return pc.binary_join_element_wise(*ends, " to ").cast(pa.large_string())
    if isinstance(dtype, pa.UuidType):
        return pa.array([cell and str(cell) for cell in column.to_pylist()], pa.large_string())
    try:
        return column if is_text(dtype) else column.cast(pa.large_string())
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise TypeError(
            f"column {name!r} has the type {dtype}, which cannot be read as ids: drop it, or turn "
            "it into text"
        ) from None


def ids_as_numbers(column: pa.Array, name: str) -> np.ndarray:
    """Read a column of ids as numbers. An id that is no number gives NaN, and not an error."""
    ids = as_ids(column, name)
    if ids.type != pa.int64():
        numbers = pc.if_else(pc.match_substring_regex(ids, f"^{NUMERIC_ID}$"), ids, None)
        words = pc.index_in(pc.ascii_lower(ids), pa.array(BOOLEAN_IDS, ids.type))
        ids = pc.coalesce(numbers, words.cast(ids.type)).cast(pa.float64())
    return as_numbers(ids, name)


def concat_ids(arrays: list[pa.Array]) -> pa.Array:
    """Concatenate results of `as_ids`: as text if any id is text, else as int64."""
    has_text = any(ids.type != pa.int64() for ids in arrays if len(ids))
    dtype = pa.large_string() if has_text else pa.int64()
    return pa.concat_arrays([pa.array([], dtype), *(ids.cast(dtype) for ids in arrays)])


def _as_canonical_text(column: pa.Array) -> pa.Array:
    """Format dates, times or decimals without the trailing zeros that their unit or scale adds."""
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp(column.type.unit))  # in UTC, if it has a zone
    text = pc.replace_substring_regex(column.cast(pa.large_string()), r"(\.\d*?)0+$", r"\1")
    return pc.replace_substring_regex(text, r"( 00:00:00)?\.?$", "", max_replacements=1)


def _floats_as_ids(column: pa.Array) -> pa.Array:
    numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    is_missing = np.isnan(numbers)
    is_whole = (np.abs(numbers) < _INT64_END) & (numbers == np.floor(numbers))
    integers = pa.array(np.where(is_whole, numbers, 0).astype(np.int64), mask=is_missing)
    if (is_whole | is_missing).all():
        return integers
    text = pa.large_string()
    return pc.if_else(is_whole | is_missing, integers.cast(text), column.cast(text))


def to_keys(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the key of each of the `ids` from `as_ids`, and a mask of those not missing."""
    is_present = np.ones(len(ids), bool)
    if ids.null_count:
        is_present = ids.is_valid().to_numpy(zero_copy_only=False)
    if len(ids) == 0:
        return np.empty(0, np.int64), is_present
    buffers = ids.buffers()
    if ids.type == pa.int64():
        return np.frombuffer(buffers[1], np.int64, len(ids), 8 * ids.offset), is_present
    ends = np.frombuffer(buffers[1], np.int64, len(ids) + 1, 8 * ids.offset)
    text, keys = np.frombuffer(buffers[2] or b"", np.uint8), np.empty(len(ids), np.int64)
    # Arrow does not check the offsets in the files that it reads.
    if ends[0] < 0 or ends[-1] > len(text) or (ends[1:] < ends[:-1]).any():
        raise ValueError("a column of text is damaged: its Arrow offsets do not fit its bytes")
    _fill_text_keys(as_readonly(ends), as_readonly(text), keys)
    return keys, is_present & (ends[1:] > ends[:-1])


@piece
def _parse_integer(text: Any, start: int, stop: int) -> tuple[Any, Any]:
    """Return whether the text is an int64 as Python prints it, and its value. ".0" may follow."""
    is_negative = text[unsigned(start)] == ord("-")
    first = position = start + is_negative
    magnitude = np.uint64(0)
    while (
        position < stop
        and position - first < 19
        and ord("0") <= text[unsigned(position)] <= ord("9")
    ):
        magnitude = magnitude * np.uint64(10) + np.uint64(text[unsigned(position)] - ord("0"))
        position += 1
    if position == first or (
        text[unsigned(first)] == ord("0") and (is_negative or position > first + 1)
    ):
        return False, 0
    if position + 1 < stop and text[unsigned(position)] == ord("."):
        position += 1
        while position < stop and text[unsigned(position)] == ord("0"):
            position += 1
    fits = magnitude - np.uint64(is_negative) < np.uint64(_INT64_END)
    return position == stop and fits, -np.int64(magnitude) if is_negative else np.int64(magnitude)


@piece
def _read_word(text: Any, start: int, length: int) -> Any:
    """Read up to 8 bytes as a little-endian integer."""
    word = np.uint64(0)
    for offset in range(length):
        word |= np.uint64(text[unsigned(start + offset)]) << np.uint64(8 * offset)
    return word


@piece
def _hash_text(text: Any, start: int, stop: int) -> Any:
    state, position = mix64(stop - start), start
    while position + 8 <= stop:
        state = mix64(state ^ _read_word(text, position, 8))
        position += 8
    return mix64(state ^ _read_word(text, position, stop - position))


@piece
def text_key(text: Any, start: int, stop: int) -> Any:
    """The key of the non-empty UTF-8 bytes `text[start:stop]`."""
    length = stop - start
    if 4 <= length <= 5:
        lower = np.int64(_read_word(text, start, length)) | _CASE_BITS >> 8 * (5 - length)
        if lower in (_TRUE, _FALSE):
            return np.int64(lower == _TRUE)
    is_whole, number = _parse_integer(text, start, stop)
    return number if is_whole else np.int64(_hash_text(text, start, stop))


@kernel
def _fill_text_keys(ends: np.ndarray, text: np.ndarray, keys: np.ndarray) -> None:
    for cell in range(len(keys)):
        start, stop = ends[cell], ends[cell + 1]
        keys[cell] = text_key(text, start, stop) if stop > start else 0


def hash_to_buckets(keys: np.ndarray, n_buckets: int) -> np.ndarray:
    """The hashing trick: return each key's bucket."""
    buckets = np.empty(len(keys), np.int32)
    _fill_buckets(as_readonly(keys), n_buckets, buckets)
    return buckets


@kernel
def _fill_buckets(keys: np.ndarray, n_buckets: int, buckets: np.ndarray) -> None:
    for cell in range(len(keys)):
        buckets[cell] = mix64(keys[cell]) % np.uint64(n_buckets)


class IdCounts:
    """Value counts of keys over many batches, in the order of their first occurrence.

    Memory grows with the distinct keys, and not with the rows.
    """

    def __init__(self) -> None:
        self.index = KeyIndex()
        self._counts = np.zeros(0, np.int64)
        self._excess_squares = np.zeros(0)  # sums of value² - 1, so that ones need no update
        self._id_batches: list[pa.Array] = []

    def __len__(self) -> int:
        return self.index.n_keys

    @property
    def counts(self) -> np.ndarray:
        return self._counts[: len(self)]

    @property
    def mean_squares(self) -> np.ndarray:
        """The mean square of each key's values."""
        return 1 + self._excess_squares[: len(self)] / self.counts

    @property
    def ids(self) -> pa.Array:
        """Each key's id, as it was first written."""
        return concat_ids(self._id_batches)

    def add(
        self,
        keys: np.ndarray,
        values: np.ndarray | None = None,
        ids: pa.Array | None = None,
        times: np.ndarray | None = None,
    ) -> None:
        """Count each of `keys` once, or `times` times. Give their `ids` in all calls or in none."""
        n_known, indices = len(self), self.index.insert(keys)
        if len(self) > len(self._counts):
            padding = (0, 3 * len(self) // 2 - len(self._counts))
            self._counts = np.pad(self._counts, padding)
            self._excess_squares = np.pad(self._excess_squares, padding)
        if times is None:
            count_features(as_readonly(indices), self._counts)
        else:
            np.add.at(self._counts, indices, times)
        if values is not None:
            np.add.at(self._excess_squares, indices, values * values - 1)
        if ids is not None and len(self) > n_known:
            positions = np.empty(len(self) - n_known, np.int64)
            _find_first_occurrences(indices, n_known, positions)
            self._id_batches.append(ids.take(positions))

    def forget_rarest(self) -> None:
        """Keep at most the more frequent half. An id that comes again is counted from zero."""
        kept = np.flatnonzero(self.counts > np.median(self.counts))
        self._id_batches = [self.ids.take(kept)] if self._id_batches else []
        self._counts, self._excess_squares = self._counts[kept], self._excess_squares[kept]
        self.index = KeyIndex(self.index.keys()[kept])


@kernel
def _find_first_occurrences(indices: np.ndarray, first_new: int, positions: np.ndarray) -> None:
    """Find where each index from `first_new` on first occurs. New indices appear in order."""
    n_found = 0
    for position in range(len(indices)):
        if indices[position] == first_new + n_found:
            positions[n_found] = position
            n_found += 1

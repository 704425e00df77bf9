"""When two cells are the same id.

Each id has a 64-bit key. A whole number is its own key, whether it comes as 1, 1.0, "1" or "1.0".
True and False, also as text in any case, are 1 and 0. Any other text, "007" included, has a hash of
its bytes, which is the same in every process and version: saved models depend on it. Other types go
by their text. Null, NaN and "" are no id.


Count ids over many batches, in memory that does not grow with the rows."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.tables import as_numbers, is_text
from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.key_index import KeyIndex, mix64
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import count_features, unsigned

_INT64_END = 2**63
_TRUE, _FALSE = (int.from_bytes(word, "little") for word in (b"true", b"false"))
_CASE_BITS = 0x2020202020


def as_ids(column: pa.Array, name: str) -> pa.Array:
    """The cells as int64 or as text."""
    kind = column.type
    if pa.types.is_floating(kind):
        return _floats_as_ids(column)
    if pa.types.is_integer(kind):
        fits = kind != pa.uint64() or (pc.max(column).as_py() or 0) < _INT64_END
        return column.cast(pa.int64() if fits else pa.large_string())
    if pa.types.is_duration(kind):
        return _floats_as_ids(pa.array(as_numbers(column, name)))
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        return _shortest_text(column)
    if getattr(kind, "extension_name", None) == "pandas.interval":  # as `pandas.cut` gives
        ends = [as_ids(end, name).cast(pa.string()) for end in column.storage.flatten()]
        return pc.binary_join_element_wise(*ends, " to ").cast(pa.large_string())
    if isinstance(kind, pa.UuidType):
        return pa.array([cell and str(cell) for cell in column.to_pylist()], pa.large_string())
    try:
        return column if is_text(kind) else column.cast(pa.large_string())
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise TypeError(
            f"column {name!r} has the type {kind}, which cannot be read as ids: drop it, or turn "
            "it into text"
        ) from None


def concat_ids(arrays: list[pa.Array]) -> pa.Array:
    """Concatenate results of `as_ids`: as text if any id is text, else as int64."""
    has_text = any(ids.type != pa.int64() for ids in arrays if len(ids))
    dtype = pa.large_string() if has_text else pa.int64()
    return pa.concat_arrays([pa.array([], dtype), *(ids.cast(dtype) for ids in arrays)])


def _shortest_text(column: pa.Array) -> pa.Array:
    """Text without the zeros that tell only of the type: its unit of time, or its scale."""
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp(column.type.unit))  # in UTC, if it has a zone
    text = pc.replace_substring_regex(column.cast(pa.large_string()), r"(\.\d*?)0+$", r"\1")
    return pc.replace_substring_regex(text, r"( 00:00:00)?\.?$", "", max_replacements=1)


def _floats_as_ids(column: pa.Array) -> pa.Array:
    numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    missing = np.isnan(numbers)
    whole = (np.abs(numbers) < _INT64_END) & (numbers == np.floor(numbers))
    integers = pa.array(np.where(whole, numbers, 0).astype(np.int64), mask=missing)
    if (whole | missing).all():
        return integers
    text = pa.large_string()
    return pc.if_else(whole | missing, integers.cast(text), column.cast(text))


def to_keys(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The key of each of `as_ids`' cells, and whether the cell holds an id at all."""
    present = np.ones(len(ids), bool)
    if ids.null_count:
        present = ids.is_valid().to_numpy(zero_copy_only=False)
    if len(ids) == 0:
        return np.empty(0, np.int64), present
    buffers = ids.buffers()
    if ids.type == pa.int64():
        return np.frombuffer(buffers[1], np.int64, len(ids), 8 * ids.offset), present
    ends = np.frombuffer(buffers[1], np.int64, len(ids) + 1, 8 * ids.offset)
    text, keys = np.frombuffer(buffers[2] or b"", np.uint8), np.empty(len(ids), np.int64)
    # Arrow does not check the offsets in the files that it reads.
    if ends[0] < 0 or ends[-1] > len(text) or (ends[1:] < ends[:-1]).any():
        raise ValueError("a column of text is damaged: its Arrow offsets do not fit its bytes")
    _text_keys(as_readonly(ends), as_readonly(text), keys)
    return keys, present & (ends[1:] > ends[:-1])


@piece
def _whole_number(text: Any, start: int, stop: int) -> tuple[Any, Any]:
    """Whether the text is an int64 as Python prints it, bar a trailing ".0", and which."""
    negative = text[unsigned(start)] == ord("-")
    first = at = start + negative
    magnitude = np.uint64(0)
    while at < stop and at - first < 19 and ord("0") <= text[unsigned(at)] <= ord("9"):
        magnitude = magnitude * np.uint64(10) + np.uint64(text[unsigned(at)] - ord("0"))
        at += 1
    if at == first or (text[unsigned(first)] == ord("0") and (negative or at > first + 1)):
        return False, 0
    if at + 1 < stop and text[unsigned(at)] == ord("."):
        at += 1
        while at < stop and text[unsigned(at)] == ord("0"):
            at += 1
    fits = magnitude - np.uint64(negative) < np.uint64(_INT64_END)
    return at == stop and fits, -np.int64(magnitude) if negative else np.int64(magnitude)


@piece
def _word(text: Any, start: int, length: int) -> Any:
    word = np.uint64(0)
    for offset in range(length):
        word |= np.uint64(text[unsigned(start + offset)]) << np.uint64(8 * offset)
    return word


@piece
def _hash(text: Any, start: int, stop: int) -> Any:
    state, at = mix64(stop - start), start
    while at + 8 <= stop:
        state = mix64(state ^ _word(text, at, 8))
        at += 8
    return mix64(state ^ _word(text, at, stop - at))


@piece
def text_key(text: Any, start: int, stop: int) -> Any:
    length = stop - start
    if 4 <= length <= 5:
        lower = np.int64(_word(text, start, length)) | _CASE_BITS >> 8 * (5 - length)
        if lower in (_TRUE, _FALSE):
            return np.int64(lower == _TRUE)
    is_whole, number = _whole_number(text, start, stop)
    return number if is_whole else np.int64(_hash(text, start, stop))


@kernel
def _text_keys(ends: Any, text: Any, keys: Any) -> None:
    for cell in range(len(keys)):
        start, stop = ends[cell], ends[cell + 1]
        keys[cell] = text_key(text, start, stop) if stop > start else 0


@kernel
def hash_buckets(keys: Any, n_buckets: int, buckets: Any) -> None:
    for cell in range(len(keys)):
        buckets[cell] = mix64(keys[cell]) % np.uint64(n_buckets)


class IdCounts:
    """How often each key came, in the order in which they first came."""

    def __init__(self) -> None:
        self.index = KeyIndex()
        self._counts = np.zeros(0, np.int64)
        self._excess_squares = np.zeros(0)
        self._spellings: list[pa.Array] = []

    def __len__(self) -> int:
        return self.index.n_keys

    @property
    def counts(self) -> np.ndarray:
        return self._counts[: len(self)]

    @property
    def mean_squares(self) -> np.ndarray:
        """Of each key's values."""
        return 1 + self._excess_squares[: len(self)] / self.counts

    @property
    def ids(self) -> pa.Array:
        """Each key's first spelling."""
        is_text = any(part.type != pa.int64() for part in self._spellings if len(part))
        kind = pa.large_string() if is_text else pa.int64()
        return pa.concat_arrays([pa.array([], kind), *(ids.cast(kind) for ids in self._spellings)])

    def add(
        self,
        keys: np.ndarray,
        values: np.ndarray | None = None,
        ids: pa.Array | None = None,
        times: np.ndarray | None = None,
    ) -> None:
        """Count `keys`, each once or `times`; give `ids`, their spellings, always or never."""
        n_known, numbers = len(self), self.index.insert(keys)
        if len(self) > len(self._counts):
            padding = (0, 3 * len(self) // 2 - len(self._counts))
            self._counts = np.pad(self._counts, padding)
            self._excess_squares = np.pad(self._excess_squares, padding)
        if times is None:
            count_features(as_readonly(numbers), self._counts)
        else:
            np.add.at(self._counts, numbers, times)
        if values is not None:
            np.add.at(self._excess_squares, numbers, values * values - 1)
        if ids is not None and len(self) > n_known:
            places = np.empty(len(self) - n_known, np.int64)
            _find_firsts(numbers, n_known, places)
            self._spellings.append(ids.take(places))

    def forget_rarest(self) -> None:
        """Keep at most the more frequent half. An id that comes again is counted from zero."""
        kept = np.flatnonzero(self.counts > np.median(self.counts))
        self._spellings = [self.ids.take(kept)] if self._spellings else []
        self._counts, self._excess_squares = self._counts[kept], self._excess_squares[kept]
        self.index = KeyIndex(self.index.keys()[kept])


@kernel
def _find_firsts(numbers: Any, first: int, places: Any) -> None:
    """Where each number from `first` on first occurs; they first occur in order."""
    n_found = 0
    for place in range(len(numbers)):
        if numbers[place] == first + n_found:
            places[n_found] = place
            n_found += 1

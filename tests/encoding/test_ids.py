"""An id has the same key in every type, and the kernels equal their slow twins."""

import datetime as dt
import re
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fieldwise.encoding.ids import as_ids, hash_to_buckets, to_keys
from fieldwise.encoding.tables import as_contiguous


def compute_keys(cells, dtype=None):
    column = cells if isinstance(cells, pa.Array) else pa.array(cells, dtype)
    keys, is_present = to_keys(as_ids(as_contiguous(column), "column"))
    return [key if has_id else None for key, has_id in zip(keys.tolist(), is_present, strict=True)]


def slow_mix64(bits):
    bits %= 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def slow_key(text):
    if not text:
        return None
    if text.encode().lower() in (b"true", b"false"):
        return int(text.lower() == "true")
    whole = re.fullmatch(r"(0|-?[1-9][0-9]*)(\.0+)?", text)
    if whole and -(2**63) <= int(whole[1]) < 2**63:
        return int(whole[1])
    utf8 = text.encode()
    state = slow_mix64(len(utf8))
    for start in range(0, len(utf8) + 1, 8):
        state = slow_mix64(state ^ int.from_bytes(utf8[start : start + 8], "little"))
    return state - 2**64 * (state >= 2**63)


TRICKY = ["-", "-0", "0.", "0.0", "007", "1.01", "TRUE", "False", "truE!", "+1", " 1", "1e3"]
near_limits = st.builds(lambda sign, by: sign * 2**63 + by, st.integers(-2, 2), st.integers(-2, 2))
texts = st.text() | st.text("-.019") | st.sampled_from(TRICKY) | near_limits.map(str) | st.none()


@given(st.lists(texts, max_size=20), st.integers(0, 3))
def test_text_keys_equal_their_twin(cells, skipped):
    column = pa.array([*cells, *TRICKY], pa.large_string())[skipped:]
    assert compute_keys(column) == [slow_key(cell) for cell in column.to_pylist()]


@given(st.lists(st.integers(-(2**63), 2**63 - 1)), st.integers(1, 2**30))
def test_buckets_equal_their_twin(keys, n_buckets):
    buckets = hash_to_buckets(np.array(keys, np.int64), n_buckets)
    assert buckets.tolist() == [slow_mix64(key) % n_buckets for key in keys]


NOON = dt.datetime(2024, 3, 10, 12, 30)


@pytest.mark.parametrize(
    ("text", "cell", "dtypes"),
    [
        ("10", 10, [pa.int8(), pa.uint64(), pa.float32(), pa.float64(), pa.decimal128(5, 2)]),
        ("1.0", True, [pa.bool_()]),
        ("false", 0, [pa.int64(), pa.float64()]),
        ("0.1", 0.1, [pa.float32(), pa.float64()]),
        ("1.5", Decimal("1.50"), [pa.decimal128(5, 2), pa.decimal256(40, 9)]),
        (str(2**63 + 1), 2**63 + 1, [pa.uint64(), pa.decimal128(38, 0)]),
        ("2024-03-10", NOON.date(), [pa.date32(), pa.date64()]),
        ("2024-03-10", dt.datetime(2024, 3, 10), [pa.timestamp("s"), pa.timestamp("ns")]),
        (str(NOON), NOON, [pa.timestamp("s"), pa.timestamp("us"), pa.timestamp("ms", "+02:00")]),
        ("12:30:00", NOON.time(), [pa.time32("s"), pa.time64("ns")]),
        ("60", dt.timedelta(minutes=1), [pa.duration("s"), pa.duration("ns")]),
        (str(uuid.UUID(int=7)), uuid.UUID(int=7).bytes, [pa.uuid()]),
    ],
)
def test_an_id_is_the_same_in_every_type(text, cell, dtypes):
    for dtype in dtypes:
        assert compute_keys([cell, None], dtype) == [slow_key(text), None], dtype


def test_neighbouring_large_ids_stay_distinct():
    ids = [2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]
    assert len(set(compute_keys(ids, pa.uint64()))) == len(ids)


def test_a_whole_float_keeps_its_key_beside_fractions_and_nan():
    assert compute_keys([1e15, 0.5, np.nan, -0.0]) == [10**15, slow_key("0.5"), None, 0]


def test_intervals_are_ids():
    column = pa.array(pd.cut([1, 3, np.nan], [0, 2, 4]))
    assert compute_keys(column) == [slow_key("0 to 2"), slow_key("2 to 4"), None]


@pytest.mark.parametrize("offsets", [[0, 10**9, 2], [0, -(10**9), 2]])
def test_text_whose_offsets_leave_its_bytes_is_refused(offsets):
    buffers = [None, pa.py_buffer(np.array(offsets, np.int64)), pa.py_buffer(b"ab")]
    with pytest.raises(ValueError, match="text is damaged"):
        to_keys(pa.Array.from_buffers(pa.large_string(), 2, buffers))

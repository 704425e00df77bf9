"""Counting and finding ids and sparse keys."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fieldwise.encoding.column_encoders import Vocabulary
from fieldwise.encoding.ids import IdCounts
from fieldwise.encoding.roles import EncodingSettings
from fieldwise.encoding.sparse_rows import KeyFinder, find_distinct_keys
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.value_counts import TableValueCounts

keys = st.lists(
    st.builds(
        lambda field, index: field << 48 | index,
        st.sampled_from([0, 1, 2, 32_766]),
        st.integers(0, 40) | st.sampled_from([64, 128, 1 << 32, (1 << 48) - 1]),
    )
)


@given(keys, keys)
def test_the_key_finder_equals_a_dict(known, asked):
    positions = {key: position for position, key in enumerate(dict.fromkeys(known))}
    found = KeyFinder(np.array(list(positions), np.int64)).find(np.array([*asked, -1], np.int64))
    assert found.tolist() == [positions.get(key, -1) for key in [*asked, -1]]


@given(st.lists(keys, max_size=4), st.sampled_from([3, 100]))
def test_distinct_keys_equal_a_set(batches, n_entries):
    found = find_distinct_keys((np.array(batch, np.int64) for batch in batches), n_entries)
    assert found.tolist() == sorted({key for batch in batches for key in batch})


@given(st.lists(keys, min_size=1, max_size=3))
def test_counts_and_first_spellings_equal_a_dict(batches):
    counted, stream = IdCounts(), [key for batch in batches for key in batch]
    for batch in batches:
        counted.add(
            np.array(batch, np.int64), np.full(len(batch), 2.0), pa.array(batch, pa.int64())
        )
    assert counted.ids.to_pylist() == list(dict.fromkeys(stream))
    assert counted.counts.tolist() == [stream.count(key) for key in dict.fromkeys(stream)]
    assert_allclose(counted.mean_squares, 4)


def test_counting_forgets_the_rarest_ids_to_stay_within_its_capacity():
    value_counts = TableValueCounts(
        TableEncoder([Vocabulary("id", False, pa.array([], pa.int64()))]), 1000
    )
    with pytest.warns(UserWarning, match="over 1,000 ids"):
        for first in range(0, 20_000, 500):
            late = [f"late {first // 5000}"] * 3
            value_counts.add(
                pa.table({"id": [*map(str, range(first, first + 500)), "often", "often", *late]}), 1
            )
            assert len(value_counts.counts[0]) <= 1000
    names = value_counts.build_encoder(EncodingSettings())[0].feature_names()
    assert names[2:] == ["id=often", *(f"id=late {number}" for number in range(4))]

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fieldwise.kernels.key_index import KeyIndex

keys = st.lists(st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1), max_size=40)


@given(st.lists(keys, max_size=4), keys)
def test_an_index_orders_keys_as_a_dict_does(batches, wanted):
    index, twin = KeyIndex(), {}
    for batch in batches:
        expected = [twin.setdefault(key, len(twin)) for key in batch]
        assert index.insert(np.array(batch, np.int64)).tolist() == expected
    assert index.keys().tolist() == list(twin)
    assert index.find(np.array(wanted, np.int64)).tolist() == [twin.get(key, -1) for key in wanted]


def test_an_index_keeps_its_indices_as_it_grows():
    index, many = KeyIndex(), np.arange(200_000) << 32
    assert_array_equal(index.insert(many), np.arange(len(many)))
    assert_array_equal(index.find(many), np.arange(len(many)))
    assert (index.find(many + 1) == -1).all()

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fieldwise.solvers.gradient.shuffling import rows_of_thread, shuffled


def test_every_order_is_equally_likely():
    rng = np.random.default_rng(0)
    orders = Counter(tuple(shuffled(np.array([3, 5, 9]), rng)) for _ in range(6000))
    assert {tuple(sorted(order)) for order in orders} == {(3, 5, 9)}
    assert len(orders) == 6
    assert all(900 < count < 1100 for count in orders.values())


@given(st.lists(st.integers(0, 99)), st.integers(1, 4))
def test_threads_share_the_rows_by_remainder(order, n_threads):
    for thread in range(n_threads):
        own = rows_of_thread(np.array(order, np.int64), thread, n_threads)
        assert own.tolist() == [row for row in order if row % n_threads == thread]

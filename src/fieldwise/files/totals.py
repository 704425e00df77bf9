"""Catch the row of totals below a spreadsheet, which would turn 0/1 labels into a regression."""

import numpy as np
import pyarrow as pa

from fieldwise.files.batch import Batch

_LEAST_TERMS = 10
"""With fewer targets above it, a true row could equal their sum by chance."""


class TotalsWatch:
    """Sees the batches of one file in order."""

    def __init__(self, column: str | None) -> None:
        self._column = column
        self._sum, self._largest, self._n_terms = 0.0, 0.0, 0

    def check(self, batch: Batch, targets: pa.Array) -> None:
        if not len(targets) or targets.type not in (pa.int64(), pa.float64()):
            return
        numbers = targets.to_numpy().astype(np.float64)
        self._add(numbers[:-1])
        last = numbers[-1]
        is_sum = np.isclose(last, self._sum, rtol=1e-6, atol=0)
        if is_sum and abs(last) > self._largest and self._n_terms >= _LEAST_TERMS:
            problem = "the target is the sum of those above it: remove the row of totals"
            raise batch.error(len(numbers) - 1, problem, self._column)
        self._add(numbers[-1:])

    def _add(self, numbers: np.ndarray) -> None:
        self._sum += numbers.sum()
        self._largest = np.abs(numbers).max(initial=self._largest)
        self._n_terms += int(np.count_nonzero(numbers))

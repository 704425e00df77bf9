"""The sample that a scan keeps of files that do not fit in memory."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.files.formats import Batch
from fieldwise.files.scan import UniformSample
from fieldwise.kernels.rows import NO_FIELDS, Rows


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_sample_is_uniform_and_stays_in_few_batches(is_sparse):
    sample = UniformSample(max_bytes=0)
    for first in range(0, 30_000, 100):
        numbers = np.arange(first, first + 100)
        rows = SparseRows([Rows(np.arange(101), numbers, None, NO_FIELDS)], has_fields=False)
        sample.add(Batch(rows if is_sparse else pa.table({"n": numbers}), str, 0, 1.0 * numbers))
    cells = [
        batch.data.span(0, len(batch.data)).features if is_sparse else batch.data["n"]
        for batch in sample.batches
    ]
    labels = np.concatenate([batch.labels for batch in sample.batches])
    assert_array_equal(np.concatenate(cells), labels)
    assert len(cells) < 20 and 400 < len(labels) <= 1000
    assert labels.mean() == pytest.approx(15_000, rel=0.07)

"""A plain one-hot encoding, apart from fieldwise's own so that it favours no tool.

Every row gets exactly one feature per column. Numbers are binned, missing is a value of its own,
and ids that training saw at most once share their column's "rare" feature.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_N_BINS = 32
_MIN_COUNT = 2


def encode(tables: dict[str, pa.Table]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return each table's feature numbers (rows, columns), and the field of each feature.

    Bins and vocabularies come from `tables["train"]` alone.
    """
    train = tables["train"]
    features = {
        split: np.empty((len(table), train.num_columns), np.int32)
        for split, table in tables.items()
    }
    sizes: list[int] = []
    for field, name in enumerate(train.column_names):
        columns = {split: table[name] for split, table in tables.items()}
        if pa.types.is_integer(train[name].type) or pa.types.is_floating(train[name].type):
            columns = _binned(columns)
        counts = pc.value_counts(columns["train"])
        known = counts.field("values").filter(pc.greater_equal(counts.field("counts"), _MIN_COUNT))
        # Sorted: the order of first appearance would hand every tool a cache-friendly layout.
        known = known.sort()
        for split, column in columns.items():
            codes = pc.index_in(column, known).fill_null(len(known))
            features[split][:, field] = sum(sizes) + codes.to_numpy()
        sizes.append(len(known) + 1)
    return features, np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def _binned(columns: dict[str, pa.ChunkedArray]) -> dict[str, pa.Array]:
    numbers = {split: column.to_numpy().astype(float) for split, column in columns.items()}
    edges = np.unique(np.nanquantile(numbers["train"], np.arange(1, _N_BINS) / _N_BINS))
    return {
        split: pa.array(np.searchsorted(edges, values), mask=np.isnan(values))
        for split, values in numbers.items()
    }

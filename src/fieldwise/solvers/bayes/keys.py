"""Group rows by their value in a column, or by their values in a cross of columns."""

from dataclasses import dataclass

import numpy as np

from fieldwise.kernels.key_index import KeyIndex


@dataclass(frozen=True, eq=False)
class Keys:
    codes: np.ndarray
    """int32: each row's key."""
    members: np.ndarray
    """int32 (keys, columns): the feature that each key has in each column."""
    counts: np.ndarray
    """Rows of each key, those of earlier training included."""

    @property
    def n_keys(self) -> int:
        return len(self.counts)

    @classmethod
    def of(cls, features: list[np.ndarray], earlier: "Keys | None" = None) -> "Keys":
        """`features` has each column's feature in each row. Earlier keys keep their numbers."""
        n_earlier = earlier.n_keys if earlier else 0
        if earlier:
            pairs = zip(earlier.members.T, features, strict=True)
            features = [np.concatenate(pair) for pair in pairs]
        codes = numbered(features)
        counts = np.bincount(codes[n_earlier:], minlength=n_earlier)
        places = np.empty(len(counts), np.int64)
        places[codes] = np.arange(len(codes))
        if earlier:
            counts[:n_earlier] += earlier.counts
        members = np.column_stack([column[places] for column in features]).astype(np.int32)
        return cls(codes[n_earlier:], members, counts)

    def features(self, column: int = 0) -> np.ndarray:
        """Each row's feature in one of the columns."""
        return self.members[:, column].take(self.codes)


def numbered(columns: list[np.ndarray]) -> np.ndarray:
    """Number the distinct rows of int32 `columns`, in the order in which they first appear."""
    keys = columns[0].astype(np.int64)
    for position, column in enumerate(columns[1:]):
        keys = (KeyIndex().insert(keys).astype(np.int64) if position else keys) << 32 | column
    return KeyIndex().insert(keys)

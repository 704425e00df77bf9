"""What ALS is fitted to, and the settings that suit data of its shape before any search."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from fieldwise.ranking.pairs import owners, with_values
from fieldwise.solvers.implicit.kernel import Entries


@dataclass(frozen=True)
class Settings:
    confidence: float
    """α: a pair that was taken counts 1 + α times as much as one that was not."""
    l2: float
    """The penalty of an id with the typical number of pairs."""
    l2_power: float = 0.4
    """An id's penalty grows as this power of its number of pairs."""
    weight_power: float = 1.0
    """Strengths are raised to this power, which evens them out if it is below 1."""
    feature_trust: float = 0.0
    """The share of what its features predict that an id's vector is shrunk towards."""
    context_l2: float = 0.5
    """The penalty of a context's vector, over that of users with as many pairs in all."""

    def ridges(self, counts: np.ndarray, typical: float) -> np.ndarray:
        return (self.l2 * (np.maximum(counts, 1) / typical) ** self.l2_power).astype(np.float32)


def typical_count(counts: np.ndarray) -> float:
    """The geometric mean, over pairs, of the number of pairs that their id has."""
    return float(np.exp(np.average(np.log(np.maximum(counts, 1)), weights=counts)))


@dataclass(frozen=True, eq=False)
class Problem:
    """Sides are numbered: 0 is the users and 1 the items."""

    pairs: sparse.csr_array
    """(users, items): the strength of each pair that was taken, with a mean of 1."""

    @cached_property
    def entries(self) -> list[Entries]:
        return [Entries.of(self.pairs), Entries.of(self.pairs.T.tocsr())]

    @cached_property
    def counts(self) -> list[np.ndarray]:
        return [np.diff(entries.starts) for entries in self.entries]

    @cached_property
    def typical(self) -> list[float]:
        return [typical_count(counts) for counts in self.counts]

    @cached_property
    def users(self) -> np.ndarray:
        """The user of each pair."""
        return owners(self.pairs)

    @cached_property
    def unevenness(self) -> float:
        """The root mean square of the strengths."""
        return float(np.sqrt(np.square(self.pairs.data).mean(dtype=np.float64)))

    def tempered(self, power: float) -> "Problem":
        if power == 1:
            return self
        strengths = self.pairs.data ** np.float32(power)
        return Problem(with_values(self.pairs, strengths / float(strengths.mean(dtype=np.float64))))

    def ridges(self, settings: Settings, side: int) -> np.ndarray:
        return settings.ridges(self.counts[side], self.typical[side])

    def usual_confidence(self) -> float:
        """The rarer a typical pair would be by chance, the more it tells."""
        chance = self.typical[0] * self.typical[1] / self.pairs.nnz
        return max(0.5, 0.95 * chance**-0.55 - 1)

    def usual_l2(self, confidence: float, n_factors: int) -> float:
        """A share of the largest singular value of noise: factors weaker than `l2` vanish."""
        share = 0.44 * (min(n_factors, 128) / 128) ** 0.15
        return share * (1 + confidence) * self.unevenness * float(np.sqrt(self.typical).sum())

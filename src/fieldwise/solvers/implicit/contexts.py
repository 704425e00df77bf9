"""ALS where the user's side of a pair is a *situation*: a user with a value of each context.

A situation's vector is the user's plus its values'. It counts by its share of the user's
interactions, so that contexts with vectors of zero give exactly the loss without them: the
settings carry over, and a strong penalty makes a useless context harmless.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.kernels.memory import aligned_zeros
from fieldwise.ranking.pairs import entries_where, owners, values_at, with_values
from fieldwise.solvers.implicit.als import ITEMS, STEPS, USERS, Factors, random_vectors
from fieldwise.solvers.implicit.kernel import NOTHING, Entries, System, entry_scores, solve
from fieldwise.solvers.implicit.problem import Problem, Settings


class Situations(NamedTuple):
    codes: list[np.ndarray]
    """Each situation's user, then its value in each context."""
    sizes: list[int]
    """How many users there are, then how many values each context has."""
    shares: sparse.csr_array
    """(situations, items): the share of the pair's weight that fell in the situation."""

    def vectors(self, factors: Factors, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        summed = factors.vectors[USERS][self.codes[0][chosen]]
        for codes, vectors in zip(self.codes[1:], factors.contexts, strict=True):
            summed += vectors[codes[chosen]]
        return summed

    def within(self, pairs: sparse.csr_array) -> sparse.csr_array:
        """The strengths of these pairs, shared out over their situations."""
        users = self.codes[0][owners(self.shares)]
        strengths = self.shares.data * values_at(pairs, users, self.shares.indices)
        return entries_where(with_values(self.shares, strengths.astype("f4")), strengths > 0)


class _Column(NamedTuple):
    """The users, or the values of one context."""

    entries: Entries
    order: np.ndarray
    """Where its entries lie among those of the situations."""
    masses: sparse.csr_array
    """(values, situations)"""


@dataclass(frozen=True, eq=False)
class ContextProblem:
    problem: Problem
    situations: Situations

    @cached_property
    def taken(self) -> sparse.csr_array:
        return self.situations.within(self.problem.pairs)

    @cached_property
    def masses(self) -> np.ndarray:
        users, strengths = self.situations.codes[0], self.taken.sum(axis=1)
        totals = np.bincount(users, strengths)[users]
        return (strengths / np.where(totals > 0, totals, 1)).astype(np.float32)

    @cached_property
    def _entries(self) -> list[Entries]:
        return [Entries.of(self.taken), Entries.of(self.taken.T.tocsr())]

    @cached_property
    def _columns(self) -> list[_Column]:
        def column(codes: np.ndarray, size: int) -> _Column:
            of_entries = codes[owners(self.taken)]
            order = np.argsort(of_entries, kind="stable")
            starts = np.append(0, np.cumsum(np.bincount(of_entries, minlength=size)))
            arrays = (self.taken.data[order], self.taken.indices[order], starts)
            entries = Entries.of(sparse.csr_array(arrays, (size, self.taken.shape[1])))
            places = (codes, np.arange(len(codes)))
            return _Column(
                entries, order, sparse.csr_array((self.masses, places), (size, len(codes)))
            )

        return list(map(column, self.situations.codes, self.situations.sizes))

    def habits(self) -> sparse.csr_array:
        """(users, values of all contexts): how each user's interactions spread over them."""
        users = self._columns[0].masses.sign()
        blocks = [users @ column.masses.T for column in self._columns[1:]]
        return sparse.hstack(blocks, format="csr").sorted_indices()

    def started(self, factors: Factors, seed: int) -> Factors:
        """Random vectors wake the axes that users and items alone have let vanish."""
        factors, rng = factors.copy(), np.random.default_rng(seed)
        sizes, width = self.situations.sizes[1:], factors.vectors[USERS].shape[1]
        factors.contexts = [
            random_vectors(size, factors.n_factors, width, 0.03, rng) for size in sizes
        ]
        return factors

    def sweep(self, settings: Settings, factors: Factors) -> None:
        problem, items = self.problem, factors.vectors[ITEMS]
        summed = self.situations.vectors(factors)
        spectrum, ridges = factors.turn(summed, self.masses), problem.ridges(settings, ITEMS)
        factors.improve(ITEMS, self._entries[ITEMS], summed, spectrum, ridges, settings)
        spectrum, summed = factors.turn(items), self.situations.vectors(factors)
        scores = entry_scores(self._entries[USERS], summed, items, factors.n_threads)
        alpha, n_threads = np.float32(settings.confidence), factors.n_threads

        def step(
            column: _Column, vectors: np.ndarray, ridges: np.ndarray, prior: Any
        ) -> np.ndarray:
            """The kernel finds the change, with the present vectors as part of the offsets."""
            pulls = (-spectrum * (column.masses @ summed) - ridges[:, None] * vectors).ravel()
            pulls += prior if len(prior) else 0
            masses, changes = column.masses.sum(axis=1), aligned_zeros(vectors.shape)
            system = System(items, spectrum, alpha, ridges, pulls, masses, scores[column.order])
            solve(column.entries, system, changes, STEPS, n_threads)
            vectors += changes
            return changes

        (users, *columns), codes = self._columns, self.situations.codes[1:]
        for column, vectors, values in zip(columns, factors.contexts, codes, strict=True):
            # A value holds many users' worth of pairs, and as much noise.
            worth = 1 + np.diff(column.entries.starts) / problem.typical[USERS]
            ridges = (settings.context_l2 * settings.l2 * worth).astype(np.float32)
            changes = step(column, vectors, ridges, NOTHING)
            summed += changes[values]
            scores[column.order] += entry_scores(column.entries, changes, items, n_threads)
        ridges = problem.ridges(settings, USERS)
        prior = factors.prior_pulls(USERS, ridges, settings.feature_trust)
        step(users, factors.vectors[USERS], ridges, prior)

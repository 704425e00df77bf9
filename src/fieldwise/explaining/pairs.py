"""The pairwise parts of scores: what two columns do together beyond what each does alone.

The part of columns p and q is f(x) − f(p drawn) − f(q drawn) + f(both drawn), where a drawn column
takes its value from a background row of its own, and f is averaged over those rows. For a term in
two features it is s(i, j)(xᵢ − mᵢ)(xⱼ − mⱼ).
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.explaining.census import pair_matrices, slot_fields, slot_shape, slots_of
from fieldwise.explaining.cross_terms import CrossTerms, pair_rule
from fieldwise.explaining.players import Players, source_columns
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import spans
from fieldwise.model.background import Background
from fieldwise.model.model import Model, ScoreError
from fieldwise.model.terms.base import Factors

_CHUNK_NUMBERS = 1 << 21


def pair_grouping(model: Model) -> str:
    """A matrix may have too many columns to square."""
    return "column" if isinstance(model.encoder, TableEncoder) else "field"


class PairParts:
    """All that does not depend on the rows. `players` are by `pair_grouping`."""

    def __init__(self, model: Model, background: Background, players: Players) -> None:
        weights, n_players = model.weights, len(players.names)
        self.model, self.names = model, players.names
        self.shape = (weights.n_outputs, n_players, n_players)
        purpose = f"The pairs of {n_players:,} fields"
        require_memory(64 * math.prod(self.shape), purpose, "Fit with fewer fields.")
        self.crosses, self.add_terms = None, None
        if model.crosses:
            rule = pair_rule(n_players)
            self.crosses = CrossTerms.of(model, background, players.owners, rule, apart=True)
        if weights.term.has_factors or weights.term.has_pairs:
            kind = _Factors if weights.n_factors else _Poly2
            self.add_terms = kind(model, background.means, players)

    def chunks(self, rows: Rows) -> Iterator[np.ndarray]:
        """Of (rows, outputs, players, players) raw scores: symmetric, with a zero diagonal."""
        weights, longest = self.model.weights, int(np.diff(rows.starts).max())
        size = math.prod(self.shape) + weights.vectors[0].size * weights.n_fields
        size += longest**2 * weights.term.has_pairs
        for start, stop in spans(rows.n_rows, _CHUNK_NUMBERS // size):
            chunk = rows.take(np.arange(start, stop))
            parts = self._of_crosses(chunk)
            if self.add_terms:
                self.add_terms(chunk, parts)
            np.einsum("...ii->...i", parts)[:] = 0
            if not np.isfinite(parts).all():
                raise ValueError(f"a row {ScoreError.problem}")
            yield self.model.link.scale * parts

    def _of_crosses(self, rows: Rows) -> np.ndarray:
        n_outputs, n_players, _ = self.shape
        if not self.crosses:
            return np.zeros((rows.n_rows, *self.shape))
        upper = np.zeros((n_players**2, n_outputs, rows.n_rows))
        self.crosses.add_to(upper.reshape(-1, rows.n_rows), 0, rows, 1.0)
        for target, constant in self.crosses.constants.items():
            upper[target] += constant[:, None]
        parts = upper.T.reshape(rows.n_rows, *self.shape)
        return parts + parts.swapaxes(2, 3)


def _by_group(rows: Rows, groups: np.ndarray, n_groups: int, n_features: int) -> sparse.csr_array:
    """(rows * groups, features), given each entry's group."""
    owners = np.repeat(np.arange(rows.n_rows), np.diff(rows.starts))
    values = np.ones(len(groups), np.float32) if rows.values is None else rows.values
    places = (owners * n_groups + groups, rows.features)
    return sparse.csr_array((values, places), (rows.n_rows * n_groups, n_features))


def _mean_row(model: Model, means: np.ndarray) -> tuple[Rows, np.ndarray]:
    """With each entry's slot."""
    slots = np.flatnonzero(means)
    features = slots // slot_shape(model)[1]
    return Rows(np.array([0, len(slots)]), features, means[slots], slots[:0]), slots


class _Factors:
    def __init__(self, model: Model, means: np.ndarray, players: Players) -> None:
        encoder = model.encoder
        self.model, self.fields = model, slot_fields(model)
        numbers = np.arange(model.weights.n_fields)
        owners = source_columns(encoder) if isinstance(encoder, TableEncoder) else numbers
        self.by_player = sparse.csr_array((np.ones(len(numbers)), (owners, numbers)))
        self.mean = self._sums(*_mean_row(model, means))

    def _sums(self, rows: Rows, slots: np.ndarray) -> np.ndarray:
        """Each field's sum of xᵢ times factors: (rows, fields, outputs, ...)."""
        weights = self.model.weights
        summing = _by_group(rows, self.fields[slots], weights.n_fields, weights.n_features)
        sums = summing @ weights.vectors.reshape(weights.n_features, -1)
        shape = (rows.n_rows, weights.n_fields, *weights.vectors.shape[1:])
        return weights.term.factors_in(sums.reshape(shape))

    def __call__(self, rows: Rows, parts: np.ndarray) -> None:
        weights, by_player = self.model.weights, self.by_player
        fields, term = np.arange(weights.n_fields), weights.term
        for row, sums in enumerate(self._sums(rows, slots_of(self.model, rows)) - self.mean):
            for output, shared in enumerate(weights.shared):
                own = Factors(sums[:, output], fields)
                strengths = term.pair_strengths(own, own, shared)
                if by_player.shape[0] < len(fields):
                    strengths = by_player @ (by_player @ strengths).T
                parts[row, output] += strengths


class _Poly2:
    def __init__(self, model: Model, means: np.ndarray, players: Players) -> None:
        self.owners, self.n_players = players.owners.ravel(), len(players.names)
        self.pairs = pair_matrices(model.weights)
        mean = self._grouped(_mean_row(model, means)[0])
        self.with_mean = [pairs @ mean.T for pairs in self.pairs]
        self.of_mean = [(mean @ own).toarray() for own in self.with_mean]

    def _grouped(self, rows: Rows) -> sparse.csr_array:
        return _by_group(rows, self.owners[rows.features], self.n_players, len(self.owners))

    def __call__(self, rows: Rows, parts: np.ndarray) -> None:
        grouped, lengths = self._grouped(rows), np.diff(rows.starts)
        values = np.ones(len(rows.features)) if rows.values is None else rows.values
        # Each entry beside each entry of its row.
        owners = np.repeat(np.arange(rows.n_rows), lengths)
        first = np.repeat(np.arange(len(owners)), lengths[owners])
        runs = np.cumsum(lengths[owners]) - lengths[owners]
        second = rows.starts[owners[first]] + np.arange(len(first)) - runs[first]
        left, right = rows.features[first], rows.features[second]
        for output, pairs in enumerate(self.pairs):
            mixed = (grouped @ self.with_mean[output]).toarray().reshape(parts[:, 0].shape)
            parts[:, output] += self.of_mean[output] - mixed - mixed.swapaxes(1, 2)
            if len(first):
                places = (owners[first], self.owners[left], self.owners[right])
                products = values[first] * values[second]
                np.add.at(parts[:, output], places, pairs[left, right] * products)

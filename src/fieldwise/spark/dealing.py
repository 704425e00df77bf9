"""Encode a data frame once, and deal its rows at random into the slices of each round."""

import math
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark import RDD

from fieldwise.solvers.rounds.slices import Dealer, Hand, contents_of
from fieldwise.spark.labelled import IS_VALIDATION, Labelled
from fieldwise.spark.transport import Shipment, exchanged
from fieldwise.training.examples import Examples, concatenate_examples
from fieldwise.training.validation import default_validation_fraction

_MOST_SLICE_ENTRIES = 50_000_000
"""200 MB of encoded rows. One worker trains on that much sooner than many can agree."""
_LEAST_WORKER_ENTRIES = 10_000_000
_LEAST_SLICE_ROWS = 100
_DEALT_ENTRIES = 8_000_000
"""Rows are gathered before they are cut up, or hands would be tiny."""


class Layout(NamedTuple):
    """For each round, the numbers of its slices."""

    training: list[range]
    held: list[range]
    """Training rows that may be held out."""
    validation: list[range]
    held_share: float

    @classmethod
    def of(
        cls, data: Labelled, n_workers: int, n_rounds: int | None, held_share: float | None
    ) -> "Layout":
        """`held_share` None leaves the choice open. One worker gets all rows at once."""
        if n_workers == 1:
            return cls([range(1)], [], [range(1, 2)] * bool(data.n_validation_rows), 0)
        held_share = default_validation_fraction(data.n_rows) if held_share is None else held_share
        n_rounds = n_rounds or _default_rounds(data.n_rows)
        slice_rows = max(_LEAST_SLICE_ROWS, data.n_rows * (1 - held_share) / n_workers / n_rounds)
        most_rows = _MOST_SLICE_ENTRIES / data.row_length
        n_slices = 0

        def rounds(n_rows: float, slice_rows: float) -> list[range]:
            nonlocal n_slices
            first, n_own = n_slices, math.ceil(n_rows / min(slice_rows, most_rows) - 1e-6)
            n_slices += n_own
            edges = np.linspace(first, n_slices, math.ceil(n_own / n_workers) + 1).astype(int)
            return [range(*span) for span in pairwise(edges.tolist())]

        training = rounds(data.n_rows * (1 - held_share), slice_rows)
        held = rounds(data.n_rows * held_share, slice_rows)
        scored_rows = max(
            _LEAST_WORKER_ENTRIES / data.row_length, data.n_validation_rows / n_workers
        )
        return cls(training, held, rounds(data.n_validation_rows, scored_rows), held_share)

    @property
    def n_slices(self) -> int:
        return [*self.training, *self.held, *self.validation][-1].stop

    def slices_of(self, lots: np.ndarray, is_validation: bool) -> np.ndarray:
        """Ascending lots give ascending slices."""
        n_training, n_held = (sum(map(len, rounds)) for rounds in (self.training, self.held))
        if is_validation:
            places = np.interp(lots, [0, 1], [n_training + n_held, self.n_slices])
            return np.minimum(places.astype(int), self.n_slices - 1)
        places = np.interp(lots, [0, 1 - self.held_share, 1], [0, n_training, n_training + n_held])
        return np.minimum(places.astype(int), n_training + n_held - 1)


def _default_rounds(n_rows: int) -> int:
    """The fewer the rows, the further each of them moves the model."""
    return int(np.clip(16_000 / math.sqrt(n_rows), 8, 32))


def default_workers(data: Labelled) -> int:
    n_entries = (data.n_rows + data.n_validation_rows) * data.row_length
    if n_entries <= _MOST_SLICE_ENTRIES:
        return 1
    n_slots = data.frame.sparkSession.sparkContext.defaultParallelism
    return max(2, min(n_slots, math.ceil(n_entries / _LEAST_WORKER_ENTRIES)))


def dealt(data: Labelled, encoder: Shipment, with_fields: bool, layout: Layout, seed: int) -> RDD:
    """A partition of `Hand`s for each slice."""
    targets, n_hand_rows = data.targets, int(_DEALT_ENTRIES / data.row_length)

    def encoded(table: pa.Table) -> Examples:
        rows = encoder.item.encode(encoder.item.prepare(table), with_fields)
        return Examples(rows, *targets.of(table))

    def cut(examples: Examples, dealer: Dealer, is_validation: bool) -> Iterator[tuple[int, Hand]]:
        lots = dealer.lots(contents_of(examples))
        order = np.argsort(lots)
        examples, lots = examples.take(order), lots[order]
        keys, firsts = np.unique(layout.slices_of(lots, is_validation), return_index=True)
        for key, (start, stop) in zip(keys.tolist(), pairwise([*firsts, len(lots)]), strict=True):
            own = slice(start, stop)
            rows = examples.rows.slice(start, stop)
            yield (
                key,
                Hand(Examples(rows, examples.targets[own], examples.sample_weight[own]), lots[own]),
            )

    def deal(tables: Iterator[pa.Table], partition: int) -> Iterator[tuple[int, Hand]]:
        dealers = {flag: Dealer(seed, partition) for flag in (False, True)}
        waiting: dict[bool, list[Examples]] = {False: [], True: []}
        for table in chain(tables, [None]):
            for flag, own in waiting.items():
                if table is not None:
                    chosen = table[IS_VALIDATION].to_numpy() == flag
                    if chosen.any():
                        own.append(encoded(table if chosen.all() else table.filter(chosen)))
                if own and (table is None or sum(map(len, own)) >= n_hand_rows):
                    yield from cut(concatenate_examples(own), dealers[flag], flag)
                    own.clear()

    return exchanged(data.frame, deal, layout.n_slices)

"""What the executors do with a round's slices: train, measure, and sum up for explanations."""

from dataclasses import replace

import numpy as np

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.explaining.background import compute_background
from fieldwise.model.crosses import NO_COMBINATIONS
from fieldwise.model.model import Background, Model
from fieldwise.model.scoring import score
from fieldwise.model.terms.base import NO_FLOATS, Block
from fieldwise.model.weights import Weights, aligned_copy
from fieldwise.solvers.rounds.measuring import LossSums
from fieldwise.solvers.rounds.slices import Slice
from fieldwise.solvers.rounds.sums import Sparse
from fieldwise.solvers.rounds.turns import Report, Turn
from fieldwise.spark.traffic import Extract, Traffic
from fieldwise.spark.transport import collected
from fieldwise.training.job import Job

_BACKGROUND_ENTRIES = 2_000_000


class SparkRound(Traffic):
    def play(self, turn: Turn, features: Block) -> tuple[list[Sparse], list[Report]]:
        with self.extract(features) as extract:

            def work(part: Slice, number: int) -> tuple[Sparse, Report]:
                return turn.take(part, Block(*extract.rows(part.features)), number)

            return self.summed(work, features.cells[0].nbytes + features.vectors[0].nbytes)

    def loss_sums(self, job: Job, weights: Weights) -> list[LossSums]:
        bare, link, metric = _without_features(weights), job.link, job.settings.eval_metric
        with self.extract([weights.linear, weights.vectors]) as extract:

            def work(part: Slice) -> LossSums:
                scores = score(_weights_for(part, bare, extract), part.examples.rows)
                return LossSums.of(scores, part.examples, link, metric)

            return list(
                collected(self.slices.values().map(work), LossSums.most_bytes(link, metric))
            )

    def background(self, model: Model, n_rows: int) -> Background:
        """What explanations compare a row with, from the first rows of each slice."""
        weights, link, bare = model.weights, model.link, _without_features(model.weights)
        n_slices = self.slices.getNumPartitions()
        with self.extract([weights.linear, weights.vectors]) as extract:

            def work(part: Slice, _: int) -> tuple[Sparse, None]:
                starts = part.examples.rows.starts[:-1]
                n_used = int(np.searchsorted(starts, _BACKGROUND_ENTRIES / n_slices))
                rows = part.examples.rows.slice(0, n_used)
                if bare.term.uses_fields and not len(rows.fields):
                    fields = np.tile(np.arange(bare.n_fields, dtype=np.int16), n_used)
                    rows = rows._replace(fields=fields)
                own = Model(TableEncoder([]), _weights_for(part, bare, extract), link)
                found = compute_background(own, [rows], n_rows)
                return Sparse(part.features, np.column_stack([found.means, found.terms])), None

            sums = np.zeros((weights.n_features, 1 + weights.n_outputs), np.float32)
            for features, numbers in self.summed(work, sums[0].nbytes)[0]:
                sums[features] = numbers / n_slices
        means, terms = sums[:, 0].copy(), sums[:, 1:].copy()
        return Background(float(n_rows), means, terms, NO_FLOATS, NO_COMBINATIONS)


def _without_features(weights: Weights) -> Weights:
    return replace(weights, linear=weights.linear[:0], vectors=weights.vectors[:0])


def _weights_for(part: Slice, bare: Weights, extract: Extract) -> Weights:
    """On an executor: weights under the slice's own numbers."""
    linear, vectors = extract.rows(part.features)
    return replace(bare, linear=linear, vectors=aligned_copy(vectors))

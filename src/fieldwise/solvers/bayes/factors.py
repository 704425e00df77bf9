"""The factors of one output, with their priors.

In each column, factor t of a key is normal around its parents' regression with precision Λₜ. The
Λₜ are Gamma around one scale of the column, whose root is half-normal. So a column finds its own
scale, and factors that it does not need fade.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.kernels.vectors import padded_width
from fieldwise.solvers.bayes import factor_kernels as kernels
from fieldwise.solvers.bayes.design import Design
from fieldwise.solvers.bayes.factor_kernels import (
    FIRST_ENTITY,
    PRECISION,
    RESIDUAL,
    Entities,
    State,
)
from fieldwise.solvers.bayes.keyed import Prior
from fieldwise.solvers.bayes.likelihoods import Working
from fieldwise.solvers.bayes.noise import new_seed
from fieldwise.solvers.bayes.parents import Parents

_SHAPE = 3.0
_USUAL_SCALE = 0.5
_FIRST_INTERACTIONS = 0.3
"""The spread of the factors' part of the score, a priori, until priors are learned."""
_DRAWS_BEFORE_LEARNING = 6
"""Factors need to find something first, or their scale would collapse."""
_MOST_COLUMNS_WITHOUT_SUMS = 6
_CHUNK_WORK = 3e6


class _Precisions:
    """Λ for each of some groups of vectors."""

    def __init__(self, n_groups: int, n_factors: int, variance: float) -> None:
        self.n_factors = n_factors
        self.values = np.zeros((n_groups, padded_width(n_factors)), np.float32)
        self.scales = np.zeros(n_groups)
        self.fix(variance)

    def fix(self, variance: float) -> None:
        self.values[:, : self.n_factors] = 1 / variance
        self.scales[:] = variance

    def draw(self, squares: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> None:
        """`squares` (groups, width) sums the squared factors of `sizes` vectors each."""
        rates = _SHAPE * self.scales[:, None] + squares[:, : self.n_factors] / 2
        drawn = rng.standard_gamma(_SHAPE + sizes[:, None] / 2, rates.shape) / rates
        self.values[:, : self.n_factors] = drawn
        rates = _SHAPE * drawn.sum(axis=1) + 0.5 / _USUAL_SCALE**2
        scales = rng.standard_gamma(_SHAPE * self.n_factors + 0.5, len(rates)) / rates
        self.scales = np.maximum(scales, 1e-8)


@dataclass
class Run:
    """The entities of a column, or of a group of loose features, and their prior."""

    entities: Entities
    chunks: list[tuple[int, int]]
    precisions: _Precisions
    codes: np.ndarray | None = None
    parents: Parents | None = None
    coefficients: np.ndarray | None = None
    parent_precisions: _Precisions | None = None

    @property
    def place(self) -> slice:
        return slice(self.entities.first, self.entities.first + len(self.entities.starts) - 1)


class Factors:
    def __init__(
        self, design: Design, parents: list[Parents], n_factors: int, prior: Prior, n_threads: int
    ) -> None:
        self.n_factors, self.width = n_factors, padded_width(n_factors)
        self.n_threads, self.n_rows, self.prior = n_threads, design.n_rows, prior
        row_size = (
            len(design.factored) + np.vdot(design.loose.data, design.loose.data) / design.n_rows
        )
        n_pairs = max(1, row_size * (row_size - 1) / 2)
        self.first_variance = _FIRST_INTERACTIONS / (n_pairs * n_factors) ** 0.5
        self.runs: list[Run] = []
        for column, own in zip(design.factored, parents, strict=True):
            run = self._add_run(column.by_key.indptr, column.by_key.indices, None)
            run.codes, run.parents = column.keys.codes, own
            run.coefficients = aligned_zeros((own.n_columns, self.width))
            run.parent_precisions = _Precisions(len(own.groups), n_factors, self.first_variance / 4)
        loose, edges = design.loose, np.cumsum([0, design.n_dense, *design.sparse_group_sizes()])
        for first, stop in pairwise(edges):
            if stop > first:
                self._add_run(loose.indptr[first : stop + 1], loose.indices, loose.data)
        self.keeps_sums = loose.shape[1] > 0 or len(design.factored) > _MOST_COLUMNS_WITHOUT_SUMS
        self.state = self._blank_state()
        self.pair_scores = np.zeros(self.n_rows, np.float32)
        self.n_draws = 0

    def _add_run(self, starts: np.ndarray, rows: np.ndarray, values: np.ndarray | None) -> Run:
        first = self.runs[-1].place.stop if self.runs else 0
        entities = Entities(
            starts.astype(np.int64),
            rows.astype(np.int32, copy=False),
            values,
            first,
            len(self.runs),
        )
        work = (entities.starts - starts[0] + 40 * np.arange(len(starts))) * (
            16 + self.width**2 / 16
        )
        cuts = np.unique(
            [*np.searchsorted(work, np.arange(0, work[-1], _CHUNK_WORK)), len(starts) - 1]
        ).tolist()
        chunks = list(pairwise(cuts))
        self.runs.append(Run(entities, chunks, _Precisions(1, self.n_factors, self.first_variance)))
        return self.runs[-1]

    def _blank_state(self) -> State:
        shape = (self.runs[-1].place.stop, self.width)
        records = aligned_zeros(
            (self.n_rows, FIRST_ENTITY + (0 if self.keeps_sums else len(self.runs)))
        )
        for slot, run in enumerate([] if self.keeps_sums else self.runs, FIRST_ENTITY):
            assert run.codes is not None
            records.view(np.int32)[:, slot] = run.entities.first + run.codes
        return State(
            vectors=aligned_zeros(shape),
            prior_means=aligned_zeros(shape),
            earlier=np.zeros((0, 2, self.width), np.float32),
            strengths=aligned_zeros(shape),
            records=records,
            entities=records.view(np.int32),
            sums=aligned_zeros((self.n_rows if self.keeps_sums else 0, self.width)),
        )

    def draw(self, working: Working, rng: np.random.Generator, is_noisy: bool) -> None:
        """The first draw is always noisy: it is what starts the factors off."""
        if self.prior.l2 is not None and self.n_draws:
            for run in self.runs:
                run.precisions.fix(1 / max(self.prior.l2, 1e-3))
                if run.parent_precisions:
                    run.parent_precisions.fix(1 / max(self.prior.l2, 1e-3))
                    run.parent_precisions.values[0] = 1e12  # a plain ridge has no mean
        is_noisy = is_noisy or self.n_draws == 0
        learn = self.n_draws >= _DRAWS_BEFORE_LEARNING and self.prior.l2 is None
        self._exchange(working, inwards=True)
        for run in self.runs:
            self._draw_run(run, rng, is_noisy, learn)
        self._exchange(working, inwards=False)
        self.n_draws += 1

    def _row_spans(self) -> list[tuple[int, int]]:
        return split_range(self.n_rows, int(_CHUNK_WORK / (30 + self.width)))

    def _exchange(self, working: Working, inwards: bool) -> None:
        records = self.state.records
        if not self.keeps_sums:
            exchange = kernels.exchange_with_records(self.width)
            arrays = (self.state, self.pair_scores, working.residuals, working.precisions)
            run_all(
                lambda span: exchange(*span, *arrays, inwards), self._row_spans(), self.n_threads
            )
        elif inwards:
            records[:, RESIDUAL], records[:, PRECISION] = working.residuals, working.precisions
        else:
            self.pair_scores += working.residuals - records[:, RESIDUAL]
            working.residuals[:] = records[:, RESIDUAL]

    def _draw_run(self, run: Run, rng: np.random.Generator, is_noisy: bool, learn: bool) -> None:
        overlap, vectors = run.codes is None, self.state.vectors[run.place]
        draw = kernels.draw_vectors(self.width, self.keeps_sums, overlap)
        seed = new_seed(rng) if is_noisy else -1
        old = vectors.copy() if self.keeps_sums and not overlap else vectors

        def draw_chunk(chunk: tuple[int, int]) -> tuple[float, float]:
            prior = (run.precisions.values, self.n_factors)
            return draw(
                run.entities, *chunk, self.state, *prior, seed, kernels.new_scratch(self.width)
            )

        stretches = run_all(draw_chunk, run.chunks, 1 if overlap else self.n_threads)
        deviations = vectors - self.state.prior_means[run.place]
        if learn and not overlap and not len(self.state.earlier):
            precision, pull = np.sum(stretches, axis=0)
            self._stretch(run, deviations, precision, pull, rng)
        if self.keeps_sums and not overlap:
            replace = kernels.replace_in_rows(self.width)
            run_all(
                lambda span: replace(run.codes, *span, old, vectors, self.state),
                self._row_spans(),
                self.n_threads,
            )
        if not overlap:
            self._draw_parents(run, deviations, rng, is_noisy, learn)
        if learn:
            squares = np.einsum("ik,ik->k", deviations, deviations)[None]
            run.precisions.draw(squares, np.array([len(deviations)]), rng)

    def _stretch(
        self,
        run: Run,
        deviations: np.ndarray,
        precision: float,
        pull: float,
        rng: np.random.Generator,
    ) -> None:
        """Draw the column's scale with the deviations tied to it (Yu and Meng's interweaving).

        Given the deviations alone, the scale of ids with a row or two would barely move.
        """
        precision = abs(precision) + run.precisions.scales[0] / _USUAL_SCALE**2
        factor = pull / precision + rng.normal() / precision**0.5
        if 0.05 < abs(factor) < 20 and run.precisions.scales[0] * factor**2 > 1e-7:
            deviations *= np.float32(factor)
            np.add(self.state.prior_means[run.place], deviations, out=self.state.vectors[run.place])
            run.precisions.values /= np.float32(factor**2)
            run.precisions.scales *= factor**2

    def _draw_parents(
        self,
        run: Run,
        deviations: np.ndarray,
        rng: np.random.Generator,
        is_noisy: bool,
        learn: bool,
    ) -> None:
        assert run.parents and run.parent_precisions and run.coefficients is not None
        kernels.draw_parent_vectors(self.width)(
            run.parents.columns,
            run.coefficients,
            run.parent_precisions.values,
            deviations,
            run.precisions.values[0],
            new_seed(rng) if is_noisy else -1,
            np.empty(self.width, np.float32),
        )
        np.subtract(
            self.state.vectors[run.place], deviations, out=self.state.prior_means[run.place]
        )
        if learn:
            edges = run.parents.columns.group_starts
            run.parent_precisions.draw(
                np.add.reduceat(run.coefficients**2, edges[:-1]), np.diff(edges), rng
            )

    def for_new_rows(self) -> np.ndarray:
        """The vector of every entity as new rows see it, then those of the side features."""
        entities, sides = self.state.vectors.copy(), []
        for run in self.runs:
            if run.parents and run.coefficients is not None:
                entities[run.place.stop - 1] = self.state.prior_means[run.place.stop - 1]
                entities[run.place] += run.parents.shift_for_new_rows @ run.coefficients
                sides.append(run.coefficients[run.parents.side_features[0]])
        return np.concatenate([entities, *sides])[:, : self.n_factors]

    def posterior_precisions(self) -> np.ndarray:
        """(entities, width): the diagonal of each vector's, given all others."""
        precisions, earlier = self.state.strengths.copy(), self.state.earlier
        for run in self.runs:
            is_new = earlier[run.place, 0, :1] == 0 if len(earlier) else True
            precisions[run.place] += run.precisions.values * is_new
        return precisions

    def variances(self, total_precision: float) -> list[tuple[np.ndarray, float]]:
        """By run, what each vector, given all others, adds to a score's variance; and a priori."""
        precisions, by_run = self.posterior_precisions()[:, : self.n_factors], []
        for run in self.runs:
            ridges = run.precisions.values[0, : self.n_factors]
            squares = np.maximum(precisions[run.place] - ridges, 0).sum(axis=0) / total_precision
            by_run.append(((1 / precisions[run.place]) @ squares, float(squares @ (1 / ridges))))
        return by_run

"""The factors of one output, with their priors and hyperpriors.

In each column, factor t of a key is normal with precision Λₜ, around a regression on the key's
prior covariates. The Λₜ are Gamma around one scale of the column, whose root is half-normal. So a
column finds its own scale, and factors that it does not need fade (automatic relevance
determination). `factor_kernels.py` explains entities, records and cached sums.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import aligned_zeros, require_memory
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.kernels.vectors import padded_width
from fieldwise.solvers.gibbs.covariates import PriorCovariates
from fieldwise.solvers.gibbs.design import Design
from fieldwise.solvers.gibbs.factor_kernels import (
    FIRST_ENTITY,
    KNOT_RIDGE,
    PRECISION,
    RESIDUAL,
    Entities,
    FactorState,
    build_cache_kernel,
    build_covariate_kernel,
    build_record_kernel,
    build_vector_kernel,
    create_scratch,
)
from fieldwise.solvers.gibbs.likelihoods import WorkingResponse
from fieldwise.solvers.gibbs.random_numbers import draw_kernel_seed, gamma
from fieldwise.training.job import Job

_GAMMA_SHAPE = 3.0
_HALF_NORMAL_SCALE = 0.5
_INITIAL_PAIR_SCORE_STD = 0.3
"""The prior standard deviation of the factors' part of the score, until priors are learned."""
_DRAWS_BEFORE_LEARNING_PRIORS = 6
"""Factors need to find some signal first, or their scale would collapse."""
_MAX_COLUMNS_WITHOUT_CACHE = 6
_MIN_ROWS_PER_VECTOR = 8
_CHUNK_WORK = 3e6


def choose_n_factors(job: Job, design: Design) -> int:
    """The user's `n_factors` or a default, checked against the available memory.

    Longer rows get fewer, since a sweep costs more and each pair of columns tells less. So do ids
    that have too few rows to tell many factors apart.
    """
    columns, real_matrix = design.factored_columns, design.real_matrix
    row_length = len(columns) + real_matrix.nnz / design.n_rows
    default = 32 if row_length <= 3 else 16 if row_length <= 12 else 8
    n_keys = sum(column.keys.n_keys for column in columns)
    has_few_rows = design.n_rows < max(5000, _MIN_ROWS_PER_VECTOR * n_keys)
    n_factors = job.settings.n_factors or (8 if has_few_rows else default)
    n_entities = n_keys + real_matrix.shape[1]
    n_chains = 1 + (job.settings.solver == "mcmc")
    by_chain = 16 * n_entities + 2 * design.n_rows
    n_floats = (n_chains * by_chain + 4 * job.encoder.n_features) * n_factors
    purpose = f"{job.settings.solver} with {n_factors} factors for {n_entities:,} features"
    advice = "Lower n_factors, or use solver='adagrad'."
    require_memory(4 * n_floats * job.link.n_outputs, purpose, advice)
    return n_factors


class _PriorPrecisions:
    """Λ and its scale, for each of some groups of vectors."""

    def __init__(self, n_groups: int, n_factors: int, variance: float) -> None:
        self.n_factors = n_factors
        self.values = np.zeros((n_groups, padded_width(n_factors)), np.float32)
        self.scales = np.zeros(n_groups)
        self.set_variance(variance)

    def set_variance(self, variance: float) -> None:
        self.values[:, : self.n_factors] = 1 / variance
        self.scales[:] = variance

    def draw(self, squares: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> None:
        """`squares` (groups, width) sums the squared factors of `sizes` vectors each."""
        seed = draw_kernel_seed(rng)
        _draw_precisions(squares, sizes, self.n_factors, seed, self.values, self.scales)


@kernel
def _draw_precisions(
    squares: Any, sizes: Any, n_factors: int, seed: int, precisions: Any, scales: Any
) -> None:
    for group in range(len(scales)):
        first, total = group * (n_factors + 1), 0.0
        for factor in range(n_factors):
            rate = _GAMMA_SHAPE * scales[group] + squares[group, factor] / 2
            draw = gamma(_GAMMA_SHAPE + sizes[group] / 2, seed, first + factor)
            precisions[group, factor] = draw / rate
            total += draw / rate
        rate = _GAMMA_SHAPE * total + 0.5 / _HALF_NORMAL_SCALE**2
        draw = gamma(_GAMMA_SHAPE * n_factors + 0.5, seed, first + n_factors)
        scales[group] = max(draw / rate, 1e-8)


@dataclass
class _ColumnPrior:
    """The regression of a one-hot column's vectors on its prior covariates."""

    covariates: PriorCovariates
    coefficients: np.ndarray
    precisions: _PriorPrecisions
    """Of the coefficients."""


@dataclass
class _Block:
    """Entities that share a prior: a one-hot column's keys, or a group of real-valued features."""

    entities: Entities
    chunks: list[tuple[int, int]]
    """Ranges of entities, each a task for one thread."""
    precisions: _PriorPrecisions
    codes: np.ndarray | None = None
    """For a column, each row's key."""
    prior: _ColumnPrior | None = None

    @property
    def span(self) -> slice:
        """Its place among all entities."""
        return slice(self.entities.first, self.entities.first + len(self.entities.starts) - 1)


class Factors:
    """One output's factor vectors, and their priors.

    An `l2` that is not None replaces the learned priors by that ridge penalty.
    """

    def __init__(
        self,
        design: Design,
        covariates: list[PriorCovariates],
        n_factors: int,
        l2: float | None,
        n_threads: int,
    ) -> None:
        """`covariates` has those of each of the design's factored columns."""
        self.n_factors, self.width = n_factors, padded_width(n_factors)
        self.n_threads, self.n_rows, self.l2 = n_threads, design.n_rows, l2
        columns, matrix = design.factored_columns, design.real_matrix
        squared_row_norm = len(columns) + np.vdot(matrix.data, matrix.data) / design.n_rows
        n_pairs = max(1, squared_row_norm * (squared_row_norm - 1) / 2)
        variance = _INITIAL_PAIR_SCORE_STD / (n_pairs * n_factors) ** 0.5
        self.blocks: list[_Block] = []
        for column, column_covariates in zip(columns, covariates, strict=True):
            by_key = column.rows_by_key
            block = self._add_block(by_key.indptr, by_key.indices, None, variance)
            block.codes = column.keys.codes
            block.prior = _ColumnPrior(
                column_covariates,
                aligned_zeros((column_covariates.n_columns, self.width)),
                _PriorPrecisions(len(column_covariates.groups), n_factors, variance / 4),
            )
        sizes = [design.n_dense, *design.sparse_group_sizes]
        rows = matrix.indices.astype(np.int32, copy=False)
        for first, stop in pairwise(np.cumsum([0, *sizes])):
            if stop > first:
                starts = matrix.indptr[first : stop + 1]
                self._add_block(starts, rows, matrix.data, variance)
        for span in design.splines.values():
            starts = matrix.indptr[span.start : span.stop + 1]
            self._add_block(starts, rows, matrix.data, variance / 4, are_knots=True)
        self.caches_sums = matrix.shape[1] > 0 or len(columns) > _MAX_COLUMNS_WITHOUT_CACHE
        self.state = self._create_state()
        self.pair_scores = np.zeros(self.n_rows, np.float32)
        """The factors' part of each row's score."""
        self.n_draws = 0

    def _add_block(
        self,
        starts: np.ndarray,
        rows: np.ndarray,
        values: np.ndarray | None,
        variance: float,
        are_knots: bool = False,
    ) -> _Block:
        first, n_entities = self.blocks[-1].span.stop if self.blocks else 0, len(starts) - 1
        starts, rows = starts.astype(np.int64), rows.astype(np.int32, copy=False)
        # An entity's solve costs about as much as 40 of its rows.
        work = (starts - starts[0] + 40 * np.arange(len(starts))) * (16 + self.width**2 / 16)
        cuts = np.unique([*np.searchsorted(work, np.arange(0, work[-1], _CHUNK_WORK)), n_entities])
        block = _Block(
            Entities(starts, rows, values, first, len(self.blocks), are_knots),
            list(pairwise(cuts.tolist())),
            _PriorPrecisions(1, self.n_factors, variance),
        )
        self.blocks.append(block)
        return block

    def _create_state(self) -> FactorState:
        shape = (self.blocks[-1].span.stop if self.blocks else 0, self.width)
        recorded_blocks = [] if self.caches_sums else self.blocks
        records = aligned_zeros((self.n_rows, FIRST_ENTITY + len(recorded_blocks)))
        for slot, block in enumerate(recorded_blocks, FIRST_ENTITY):
            assert block.codes is not None
            records.view(np.int32)[:, slot] = block.entities.first + block.codes
        return FactorState(
            vectors=aligned_zeros(shape),
            prior_means=aligned_zeros(shape),
            previous_posteriors=np.zeros((0, 2, self.width), np.float32),
            data_precisions=aligned_zeros(shape),
            records=records,
            entities=records.view(np.int32),
            row_sums=aligned_zeros((self.n_rows if self.caches_sums else 0, self.width)),
        )

    def draw(self, response: WorkingResponse, rng: np.random.Generator, is_sampling: bool) -> None:
        """Draw all blocks in turn. ALS samples its first draw too, as its random initialisation."""
        if self.l2 is not None and self.n_draws:
            self._set_ridge(self.l2)
        is_sampling = is_sampling or self.n_draws == 0
        learns_priors = self.n_draws >= _DRAWS_BEFORE_LEARNING_PRIORS and self.l2 is None
        self._exchange_residuals(response, to_records=True)
        for block in self.blocks:
            self._draw_block(block, rng, is_sampling, learns_priors)
        self._exchange_residuals(response, to_records=False)
        self.n_draws += 1

    def _set_ridge(self, l2: float) -> None:
        variance = 1 / max(l2, 1e-3)
        for block in self.blocks:
            block.precisions.set_variance(variance)
            if block.prior:
                block.prior.precisions.set_variance(variance)
                block.prior.precisions.values[0] = 1e12  # a plain ridge has no constant

    def _split_rows(self) -> list[tuple[int, int]]:
        return split_range(self.n_rows, int(_CHUNK_WORK / (30 + self.width)))

    def _exchange_residuals(self, response: WorkingResponse, to_records: bool) -> None:
        records = self.state.records
        if not self.caches_sums:
            exchange = build_record_kernel(self.width)
            arguments = (self.state, self.pair_scores, response.residuals, response.precisions)
            spans = self._split_rows()
            run_all(lambda span: exchange(*span, *arguments, to_records), spans, self.n_threads)
        elif to_records:
            records[:, RESIDUAL], records[:, PRECISION] = response.residuals, response.precisions
        else:
            self.pair_scores += response.residuals - records[:, RESIDUAL]
            response.residuals[:] = records[:, RESIDUAL]

    def _draw_block(
        self, block: _Block, rng: np.random.Generator, is_sampling: bool, learns_priors: bool
    ) -> None:
        """Draw a block's vectors, then its prior means and precisions."""
        state, is_column = self.state, block.codes is not None
        vectors = state.vectors[block.span]
        updates_cache = self.caches_sums and is_column  # other blocks do so as they go
        old = vectors.copy() if updates_cache else vectors
        draw_vectors = build_vector_kernel(self.width, self.caches_sums, not is_column)
        seed = draw_kernel_seed(rng if is_sampling else None)
        arguments = (state, block.precisions.values, self.n_factors, is_sampling, seed)

        def draw_chunk(chunk: tuple[int, int]) -> tuple[float, float]:
            return draw_vectors(block.entities, *chunk, *arguments, create_scratch(self.width))

        scale_evidence = run_all(draw_chunk, block.chunks, self.n_threads if is_column else 1)
        deviations = vectors - state.prior_means[block.span]
        if learns_priors and is_column and not len(state.previous_posteriors):
            self._draw_scale(block, deviations, np.sum(scale_evidence, axis=0), rng)
        if updates_cache:
            update, spans = build_cache_kernel(self.width), self._split_rows()
            run_all(
                lambda span: update(block.codes, *span, old, vectors, state), spans, self.n_threads
            )
        if is_column:
            self._draw_prior_means(block, deviations, rng, is_sampling, learns_priors)
        if learns_priors:
            squares = np.einsum("ik,ik->k", deviations, deviations)[None]
            if block.entities.are_knots:
                squares = KNOT_RIDGE * squares + (np.diff(vectors, axis=0) ** 2).sum(axis=0)
            block.precisions.draw(squares, np.array([len(deviations)]), rng)

    def _draw_scale(
        self, block: _Block, deviations: np.ndarray, evidence: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Draw the column's scale with the deviations tied to it (Yu and Meng's interweaving).

        Given the deviations alone, the scale of ids with a row or two would barely move.
        """
        precision, information = evidence
        precision = abs(precision) + block.precisions.scales[0] / _HALF_NORMAL_SCALE**2
        ratio = information / precision + rng.normal() / precision**0.5
        if 0.05 < abs(ratio) < 20 and block.precisions.scales[0] * ratio**2 > 1e-7:
            deviations *= np.float32(ratio)
            state = self.state
            np.add(state.prior_means[block.span], deviations, out=state.vectors[block.span])
            block.precisions.values /= np.float32(ratio**2)
            block.precisions.scales *= ratio**2

    def _draw_prior_means(
        self,
        block: _Block,
        deviations: np.ndarray,
        rng: np.random.Generator,
        is_sampling: bool,
        learns_priors: bool,
    ) -> None:
        state, prior = self.state, block.prior
        assert prior
        build_covariate_kernel(self.width)(
            prior.covariates.columns,
            prior.coefficients,
            prior.precisions.values,
            deviations,
            block.precisions.values[0],
            is_sampling,
            draw_kernel_seed(rng if is_sampling else None),
            np.empty(self.width, np.float32),
        )
        np.subtract(state.vectors[block.span], deviations, out=state.prior_means[block.span])
        if learns_priors:
            starts = prior.covariates.columns.group_starts
            squares = np.add.reduceat(prior.coefficients**2, starts[:-1])
            prior.precisions.draw(squares, np.diff(starts), rng)

    def compute_prediction_vectors(self) -> np.ndarray:
        """The vector of every entity as new rows see it, then those of the side features."""
        vectors, side_vectors = self.state.vectors.copy(), []
        for block in self.blocks:
            if prior := block.prior:
                unseen_key = block.span.stop - 1
                vectors[unseen_key] = self.state.prior_means[unseen_key]
                vectors[block.span] += prior.covariates.prediction_shift @ prior.coefficients
                side_vectors.append(prior.coefficients[prior.covariates.side_columns])
        return np.concatenate([vectors, *side_vectors])[:, : self.n_factors]

    def compute_posterior_precisions(self) -> np.ndarray:
        """(entities, width): the diagonal of each vector's precision, given all others."""
        precisions, previous = self.state.data_precisions.copy(), self.state.previous_posteriors
        for block in self.blocks:
            is_new = previous[block.span, 0, :1] == 0 if len(previous) else True
            precisions[block.span] += block.precisions.values * is_new
        return precisions

    def compute_variances(self, total_precision: float) -> list[tuple[np.ndarray, float]]:
        """By block, what each vector adds to a score's variance: given all others, and a priori.

        `total_precision` is the sum of all rows' precisions.
        """
        precisions, variances = self.compute_posterior_precisions()[:, : self.n_factors], []
        for block in self.blocks:
            posterior, prior = precisions[block.span], block.precisions.values[0, : self.n_factors]
            # The mean square of d score / d factor, which is Rendle's h.
            mean_squares = np.maximum(posterior - prior, 0).sum(axis=0) / total_precision
            variances.append(((1 / posterior) @ mean_squares, float(mean_squares @ (1 / prior))))
        return variances

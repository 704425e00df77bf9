"""The parameters of a model, in the one layout that all solvers produce and kernels score."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import aligned_zeros, require_memory
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.model.terms import TERMS, Term
from fieldwise.model.terms.base import ParameterBlock, Parameters
from fieldwise.model.terms.poly2 import split_keys

MAX_FACTORS = 1024


@dataclass
class Weights:
    """Float32 arrays for d features, p pairs and c outputs; `terms/base.py` explains the layout."""

    kind: str
    """A key of `TERMS`."""
    n_factors: int
    n_fields: int
    intercept: np.ndarray
    """(c,)"""
    shared: np.ndarray
    """(c, size of the term's shared vector)"""
    linear: np.ndarray
    """(d, c)"""
    vectors: np.ndarray
    """(d, c, stride), starting on a cache line."""
    pairs: KeyIndex
    """Maps Poly2's pairs of features to rows of `pair_weights`."""
    pair_weights: np.ndarray
    """(p, c)"""

    @classmethod
    def zeros(
        cls, kind: str, n_factors: int, n_fields: int, n_features: int, n_outputs: int
    ) -> Self:
        term = TERMS[kind](n_factors, n_fields)
        require_weights_memory(term, n_features, n_outputs)
        return cls(
            kind,
            n_factors if term.has_factors else 0,
            n_fields,
            intercept=np.zeros(n_outputs, np.float32),
            shared=np.tile(term.initial_shared(), (n_outputs, 1)),
            linear=np.zeros((n_features, n_outputs), np.float32),
            vectors=aligned_zeros((n_features, n_outputs, term.stride)),
            pairs=KeyIndex(),
            pair_weights=np.zeros((0, n_outputs), np.float32),
        )

    @property
    def term(self) -> Term:
        return TERMS[self.kind](self.n_factors, self.n_fields)

    @property
    def n_features(self) -> int:
        return len(self.linear)

    @property
    def n_outputs(self) -> int:
        return len(self.intercept)

    @property
    def factors(self) -> np.ndarray:
        """A view of the factors without padding: (d, c, k) or (d, c, fields, k)."""
        return self.term.factors_in(self.vectors)

    def arrays(self) -> dict[str, np.ndarray]:
        names = ("intercept", "shared", "linear", "vectors", "pair_weights")
        return {name: getattr(self, name) for name in names}

    def to_parameters(self) -> Parameters:
        """Flat views of the arrays, as kernels take them."""
        return Parameters(
            ParameterBlock(self.linear.ravel(), self.vectors.ravel()),
            ParameterBlock(self.pair_weights.ravel()),
            ParameterBlock(self.intercept, self.shared.ravel()),
            self.pairs.slots,
            self.n_outputs,
            self.n_fields,
            self.term.stride,
        )

    def row_cost(self, rows: Rows) -> float:
        """Estimate the SIMD operations that scoring one of `rows` takes."""
        return self.n_outputs * (10 + self.term.cost(len(rows.features) / max(1, rows.n_rows)))

    def are_finite(self) -> bool:
        """Whether the weights are finite, and so small that sums of their products are too."""
        with np.errstate(all="ignore"):
            return all(np.vdot(array, array) < 1e16 for array in self.arrays().values())

    def copy(self, out: Weights | None = None, n_threads: int = 1) -> Weights:
        """Copy the arrays, into those of `out` if given. The pair index is shared."""
        if out is None:
            zeros = {name: aligned_zeros(array.shape) for name, array in self.arrays().items()}
            out = replace(self, **zeros)  # type: ignore[arg-type]
        chunks = [
            (getattr(out, name)[start:stop], array[start:stop])
            for name, array in self.arrays().items()
            for start, stop in split_range(len(array), 1 << 16)
        ]
        run_all(lambda chunk: np.copyto(*chunk), chunks, n_threads)  # page faults are slow
        return out

    def rescale(self, factor: float) -> Weights:
        """Return weights whose scores are `factor` times as large."""
        scaled = self.copy()
        for array in (scaled.intercept, scaled.linear, scaled.pair_weights):
            array *= factor
        scaled.vectors *= factor**0.5
        return scaled

    def reindex(self, new_to_old: np.ndarray) -> Weights:
        """Return a copy whose feature i has the weights of feature `new_to_old[i]`, or 0 for -1.

        If several new features come from one old feature, the first gets its pair weights.
        """
        require_weights_memory(self.term, len(new_to_old), self.n_outputs, copies=3)
        vectors = aligned_zeros((len(new_to_old), *self.vectors.shape[1:]))
        np.take(self.vectors, new_to_old, axis=0, out=vectors, mode="clip")
        linear = self.linear[new_to_old]
        vectors[new_to_old < 0] = linear[new_to_old < 0] = 0
        old_to_new = invert_index_map(new_to_old)
        first, second = split_keys(self.pairs.keys())
        return replace(
            self,
            linear=linear,
            vectors=vectors,
            pairs=KeyIndex(old_to_new[first] << 32 | old_to_new[second]),
        )

    def __setstate__(self, state: dict[str, object]) -> None:
        # Unpickled arrays may be unaligned, or read-only maps that kernels would compile anew for.
        self.__dict__.update(state)
        self.__dict__.update(self.copy().arrays())


def invert_index_map(new_to_old: np.ndarray) -> np.ndarray:
    """Return `old_to_new`: the first new feature that comes from each old one."""
    old_to_new = np.full(new_to_old.max(initial=-1) + 2, len(new_to_old))  # the last is for -1
    np.minimum.at(old_to_new, new_to_old, np.arange(len(new_to_old)))
    return old_to_new[:-1]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(array.shape)
    copy[...] = array
    return copy


def require_weights_memory(term: Term, n_features: int, n_outputs: int, copies: int = 1) -> None:
    """Raise `MemoryError` unless `copies` of such weights, and a solver's state, fit in memory."""
    floats = n_features * (copies * (term.stride + 1) + 4) + copies * term.scratch_sizes()[0]
    purpose = (
        f"A model of {n_features:,} features, {term.n_fields:,} fields and {term.n_factors} factors"
        + (f" for {n_outputs:,} classes" if n_outputs > 1 else "")
    )
    remedy = "Lower n_factors, raise min_frequency, set hash_size, or use model='fm'."
    require_memory(4 * n_outputs * floats, purpose, remedy)

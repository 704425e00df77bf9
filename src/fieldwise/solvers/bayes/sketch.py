"""The mean of many FMs as one FM.

Pair weights are V Vᵀ, so the mean over draws is that of the draws' factors stacked side by side. A
truncated SVD, repeated as draws arrive, keeps the stack to a few times the width of one draw.
"""

import numpy as np

from fieldwise.kernels.threads import run_all, split_range


class Sketch:
    def __init__(self, counts: np.ndarray, n_factors: int, rank: int, n_threads: int) -> None:
        """`counts` says how much each vector matters."""
        self.roots = np.sqrt(counts + 1, dtype=np.float32)[:, None]
        self.rank, self.n_threads = rank, n_threads
        self.stack = np.zeros((len(counts), rank + max(3 * n_factors, 32)), np.float32)
        self.n_filled = self.n_draws = 0

    def add(self, vectors: np.ndarray) -> None:
        width = vectors.shape[1]
        if self.n_filled + width > self.stack.shape[1]:
            self._compress()
        np.multiply(vectors, self.roots, out=self.stack[:, self.n_filled : self.n_filled + width])
        self.n_filled += width
        self.n_draws += 1

    def _compress(self) -> None:
        """Turn the stack to its principal directions, and keep the strongest."""
        blocks = [self.stack[start:stop] for start, stop in split_range(len(self.stack), 2048)]
        filled = slice(self.n_filled)
        grams = run_all(lambda block: block[:, filled].T @ block[:, filled], blocks, self.n_threads)
        _, directions = np.linalg.eigh(np.sum(grams, axis=0))
        kept = np.ascontiguousarray(directions[:, ::-1][:, : self.rank])
        self.n_filled = kept.shape[1]

        def turn(block: np.ndarray) -> None:
            block[:, : self.n_filled] = block[:, filled] @ kept

        run_all(turn, blocks, self.n_threads)

    def mean(self) -> np.ndarray:
        self._compress()
        return self.stack[:, : self.n_filled] / self.roots / np.float32(self.n_draws**0.5)


class AlignedMean:
    """The factors' mean and precision, with each draw first turned to match the draws so far."""

    def __init__(self) -> None:
        self.n_draws = 0
        self.vectors = self.precisions = np.zeros(1, np.float32)

    def add(self, vectors: np.ndarray, precisions: np.ndarray) -> None:
        if self.n_draws:
            turn = self._turn(vectors)
            vectors, precisions = vectors @ turn, precisions @ turn**2
        self.n_draws += 1
        self.vectors = self.vectors + (vectors - self.vectors) / self.n_draws
        self.precisions = self.precisions + (precisions - self.precisions) / self.n_draws

    def _turn(self, vectors: np.ndarray) -> np.ndarray:
        weighted = vectors * self.precisions.mean(axis=1, keepdims=True)
        overlap = weighted.T @ self.vectors
        tie_break = 1e-6 * np.eye(*overlap.shape)  # keeps unused lanes where they are
        left, _, right = np.linalg.svd(overlap + tie_break, full_matrices=False)
        return (left @ right).astype(np.float32)

    def evidence(self, sketched: np.ndarray | None) -> np.ndarray:
        """Centred on the mean vectors, or on the nearest to the `sketched` ones."""
        if sketched is None:
            return as_evidence(self.vectors, self.precisions)
        entities = sketched[: len(self.vectors)]
        return as_evidence(entities @ self._turn(entities), self.precisions)


def as_evidence(vectors: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    """In the form of `State.earlier`."""
    return np.stack([precisions, precisions * vectors], axis=1)

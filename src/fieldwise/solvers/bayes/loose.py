"""Weights of the features that are not one to a row: real values, and items of lists."""

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dtrtrs

from fieldwise.solvers.bayes.design import Departures
from fieldwise.solvers.bayes.keyed import KeyedWeights, Prior
from fieldwise.solvers.bayes.likelihoods import Working
from fieldwise.solvers.bayes.regression import VARIANCE, Coefficients, Columns, draw_regression

_USUAL_VARIANCE = 0.02


class SparseWeights:
    """Drawn one at a time, with a prior for each group of columns."""

    def __init__(self, matrix: sparse.csc_array, group_sizes: np.ndarray, prior: Prior) -> None:
        self.columns = Columns.of(matrix, group_sizes)
        variances = np.full(len(group_sizes), _USUAL_VARIANCE)
        self.coefficients = Coefficients.blank(matrix.shape[1], variances, prior.l2 is not None)
        if prior.l2 is not None:
            self.coefficients.priors[:, VARIANCE] = 1 / max(prior.l2, 1e-6)

    def draw(self, working: Working, seed: int, keep: bool) -> None:
        if len(self.coefficients.values):
            draw_regression(
                self.columns, self.coefficients, working.residuals, working.precisions, seed, keep
            )

    def forget_sweeps(self) -> None:
        self.coefficients.sums[:] = 0

    def means(self, n_kept: int) -> np.ndarray:
        return self.coefficients.sums[:, 0] / n_kept

    def variances(self, n_kept: int) -> np.ndarray:
        priors = np.repeat(
            self.coefficients.priors[:, VARIANCE], np.diff(self.columns.group_starts)
        )
        return 1 / (self.coefficients.sums[:, 1] / n_kept + 1 / priors)


class DepartureWeights(SparseWeights):
    """Side features' weights as they show within an id, around those that show between ids.

    The coefficients are the differences; `earlier` is evidence for the whole weights.
    """

    def __init__(self, departures: Departures, owner: KeyedWeights) -> None:
        super().__init__(departures.matrix, np.array([len(departures.features)]), Prior())
        self.features, self.owner = departures.features, owner
        places, features = owner.parents.side_features
        self.is_side = np.isin(self.features, features)
        order = np.argsort(features)
        self.places = places[order][np.searchsorted(features[order], self.features[self.is_side])]
        self.centres = np.zeros(len(self.features))
        self.earlier = np.zeros_like(self.coefficients.earlier)

    def draw(self, working: Working, seed: int, keep: bool) -> None:
        centres, own = np.zeros_like(self.centres), self.coefficients
        centres[self.is_side] = self.owner.coefficients.values[self.places]
        own.values[:] -= centres - self.centres
        self.centres = centres
        own.earlier[:] = self.earlier
        own.earlier[:, 1] -= self.earlier[:, 0] * centres
        before = own.sums[:, 1].copy()
        super().draw(working, seed, keep)
        own.sums[:, 2] += (own.sums[:, 1] - before) * centres


class DenseWeights:
    """The intercept and the dense real features, drawn at once, since they are often correlated.

    Weights are Student-t with 5 degrees of freedom around zero, on one learned scale.
    """

    def __init__(self, matrix: np.ndarray, prior: Prior) -> None:
        """`matrix` is float32 (features, rows); its first feature is the constant 1."""
        self.matrix, size = matrix, len(matrix)
        self.values = np.zeros(size)
        self.tails = np.ones(size - 1)
        self.earlier = np.zeros((size, size + 1))
        """The precision matrix that earlier rows gave, beside its product with their estimate."""
        self.sums, self.summed_means = np.zeros_like(self.earlier), np.zeros(size)
        self.variance = _USUAL_VARIANCE
        self.is_learned = prior.l2 is None
        if prior.l2 is not None:
            self.variance = 1 / max(prior.l2, 1e-6)

    def _evidence(self, working: Working) -> np.ndarray:
        evidence = np.zeros_like(self.earlier)
        for start in range(0, self.matrix.shape[1], 1 << 13):  # float32 sums stay short
            rows = slice(start, start + (1 << 13))
            weighted = self.matrix[:, rows] * working.precisions[rows]
            evidence[:, :-1] += weighted @ self.matrix[:, rows].T
            evidence[:, -1] += weighted @ working.residuals[rows]
        evidence[:, -1] += evidence[:, :-1] @ self.values
        return evidence + self.earlier

    def _factored(
        self, evidence: np.ndarray, variance: float
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The posterior precision's Cholesky factor, the whitened mean, and the log evidence."""
        priors = np.append(1e-4, 1 / (variance * self.tails))
        gram = evidence[:, :-1]
        root = np.linalg.cholesky(gram + np.diag(priors + 2e-6 * gram.diagonal()))
        whitened = dtrtrs(root, evidence[:, -1], lower=True)[0]
        fit = (whitened @ whitened + np.log(priors).sum()) / 2 - np.log(root.diagonal()).sum()
        # log τ is normal, with a spread of 1.5 around a usual weight's size.
        return root, whitened, fit - np.log(variance / _USUAL_VARIANCE) ** 2 / 18

    def draw(
        self, working: Working, rng: np.random.Generator | None, keep: bool, drift: float
    ) -> None:
        """Each effect knows the earlier rows apart, so together they would follow new rows too
        far. The intercept takes back their summed `drift`."""
        evidence = self._evidence(working)
        evidence[:, -1] -= self.earlier[:, 0] * drift
        root, whitened, fit = self._factored(evidence, self.variance)
        learns = self.is_learned and len(self.tails)
        if rng and learns:
            proposed = self.variance * np.exp(rng.normal() * 3 / np.sqrt(1 + len(self.tails)))
            *other, other_fit = self._factored(evidence, proposed)
            if np.log(rng.random()) < other_fit - fit:
                self.variance, (root, whitened) = proposed, other
        noise = 0 if rng is None else rng.normal(size=len(whitened))
        both = np.column_stack([whitened, whitened + noise])
        mean, values = dtrtrs(root.T, both)[0].T
        working.residuals -= np.dot((values - self.values).astype(np.float32), self.matrix)
        self.values = values
        if rng and learns:
            rates = 2.5 + values[1:] ** 2 / self.variance / 2
            self.tails = rates / rng.gamma(3, size=len(rates))
        if keep:
            self.sums += evidence
            self.summed_means += mean

    def forget_sweeps(self) -> None:
        self.sums[:] = self.summed_means[:] = 0

    def means(self, n_kept: int) -> np.ndarray:
        return self.summed_means / n_kept

    def variances(self, n_kept: int) -> np.ndarray:
        return 1 / (
            self.sums.diagonal() / n_kept + np.append(1e-4, 1 / (self.variance * self.tails))
        )

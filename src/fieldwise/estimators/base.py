"""What the classifier and the regressor share: they check their input and delegate."""

import os
from dataclasses import replace
from typing import Any, Self

import numpy as np

from fieldwise.estimators import uncertainty
from fieldwise.estimators.baseline import with_background
from fieldwise.estimators.embedding import EmbeddingMethods
from fieldwise.estimators.explaining import ExplainingMethods
from fieldwise.estimators.jobs import JobMethods
from fieldwise.estimators.serving import ServingMethods, require_training_state
from fieldwise.estimators.settings import checked_parameters
from fieldwise.estimators.summary import Summary, summarise
from fieldwise.estimators.tasks import Task
from fieldwise.estimators.top_n import TopN
from fieldwise.interrupts import interruptible
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.persistence.estimator import save
from fieldwise.progress import Progress, show_progress
from fieldwise.solvers.job import Fit
from fieldwise.solvers.table import SOLVERS


class FMEstimator(EmbeddingMethods, ExplainingMethods, ServingMethods, TopN, JobMethods):
    """The methods that `FMClassifier` and `FMRegressor` share."""

    _metrics: tuple[str, ...] = ("loss",)

    def _checked_parameters(self) -> dict[str, Any]:
        return checked_parameters(self.get_params(), self._metrics)

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        eval_set: Any = None,
        *,
        side_tables: Any = None,
        checkpoint: Any = None,
    ) -> Self:
        """Train from scratch.

        Parameters
        ----------
        X : table, matrix or files
            A pandas, polars or Arrow table of raw columns, or a NumPy or SciPy matrix of real
            features. Or a path, a glob or a list of them, of any size: see `Files`.
        y : array or str
            The targets, or the name of their column in `X`. libsvm and libffm files need none.
        sample_weight : array or str, optional
            How much each row counts against the others, or the name of that column.
        eval_set : tuple, table or files, optional
            Rows to measure each epoch on, and to stop early on: (X, y), (X, y, sample_weight), or
            X alone if it holds the target. They are held in memory. Without them, training rows
            are held out for that, and then trained on too.
        side_tables : dict, optional
            For a column of ids, a table or file with that column and what is known of each id. The
            model keeps them, so later rows need only the ids.
        checkpoint : path, optional
            A folder to save each epoch in. The same fit then goes on where a killed one stopped.
        """

        @interruptible
        def trained(progress: Progress) -> tuple[Fit, Task]:
            job, task, _ = self._job(
                X, y, sample_weight, eval_set, side_tables, progress, checkpoint=checkpoint
            )
            return with_background(SOLVERS[job.solver].fit(job), job), task

        with show_progress(self.verbose) as progress:
            self._fit, self._task = trained(progress)
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        eval_set: Any = None,
        classes: Any = None,
        *,
        side_tables: Any = None,
    ) -> Self:
        """Go on training on these rows, learning the ids that are new.

        A gradient solver makes one pass. MCMC and ALS add the rows to what earlier ones showed, so
        give them each row once. `side_tables` replace those that the model has.

        A classifier whose first rows lack some classes needs all of them as `classes`. If the call
        fails, the model stays as it was.
        """
        previous = self._fit if self.__sklearn_is_fitted__() else None
        if previous:
            require_training_state(previous)
            previous = replace(previous, model=self._model_with(side_tables))

        @interruptible
        def trained(progress: Progress) -> tuple[Fit, Task]:
            job, task, new_to_old = self._job(
                X, y, sample_weight, eval_set, side_tables, progress, True, classes, previous
            )
            fit = SOLVERS[job.solver].resume(job, previous, new_to_old)
            return with_background(fit, job, previous, new_to_old), task

        with show_progress(self.verbose) as progress:
            self._fit, self._task = trained(progress)
        return self

    def _scores_and_variances(self, X: Any, side_tables: Any) -> tuple[np.ndarray, np.ndarray]:
        model, n_threads = self._model_with(side_tables), resolve_n_jobs(self.n_jobs)
        if model.variance is None:
            raise ValueError(
                f"solver={self.solver_!r} does not know how unsure it is: fit with solver='mcmc'"
            )
        data = self._prepared(X, model.encoder)
        return model.scores(data, n_threads), model.variances(data, n_threads)

    def predict_interval(
        self, X: Any, level: float = 0.9, *, side_tables: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(lower, upper) bounds that hold with probability `level`, for a model from MCMC or ALS.

        A regressor bounds each row's target. A classifier bounds the probability of the positive
        class, or past two classes of each.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
        return uncertainty.interval(
            self._fitted.model.link, *self._scores_and_variances(X, side_tables), level
        )

    def summary(self) -> Summary:
        """What was fitted, how each column was read, and the validation figures."""
        return summarise(type(self).__name__, self._fitted, self._task)

    def save(self, path: str | os.PathLike[str], *, training_state: bool = True) -> None:
        """Write the model, vocabulary and settings included, to one file for `fieldwise.load`.

        Without `training_state` the file is smaller, and does all but `partial_fit`.
        """
        save(self, path, training_state)
